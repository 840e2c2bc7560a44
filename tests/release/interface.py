"""The public names and signatures as text, a line each. Annotations are left out: they may improve."""

import importlib
import inspect
import re
from pathlib import Path

import typer

from flatgrad import Flow, Layer, Vertex
from flatgrad.cli.app import app
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.layers.context import Context

FOLDER = Path(__file__).with_name("interface")
MACHINERY = {"as_flow", "before_loop", "custom_vjp", "follow", "record", "turn_last_loop"}
MACHINERY |= {"clock", "recount", "serve", "train"}
"""Methods by which the packages work together. The manual does not name them, and they may change."""
PARTS = (
    "flatgrad",
    "flatgrad.distributed",
    "flatgrad.sklearn",
    "flatgrad.spark",
    "flatgrad.torch",
    "commands",
    "recording",
)


def describe(part):
    special = {"commands": _commands, "recording": _recording}
    lines = special[part]() if part in special else _module(importlib.import_module(part), part)
    return "".join(f"{line}\n" for line in lines)


def _commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for parameter in command.params:
            yield f"flatgrad {name} {' / '.join([*parameter.opts, *parameter.secondary_opts])}"


def _recording():
    """What a user's layer is handed, and what it returns."""
    for kind in (Context, Flow, Ops, Tensor):
        yield from _class(kind, kind.__name__, [])


def _module(module, prefix):
    defined = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    public = {name: getattr(module, name) for name in sorted(getattr(module, "__all__", defined))}
    for name, value in public.items():
        if inspect.ismodule(value):
            yield from _module(value, f"{prefix}.{name}")
        elif inspect.isclass(value):
            yield from _class(value, f"{prefix}.{name}", list(public.values()))
        else:
            yield f"{prefix}.{name}{_signature(value)}"


def _class(kind, title, listed):
    """What a class shares with a base that is listed too stands there alone."""
    base = next((base for base in kind.__mro__[1:] if base in listed), None)
    yield f"{title}{_signature(kind, base)}" + (f" extends {base.__name__}" if base else "")
    if issubclass(kind, Vertex) and kind not in (Vertex, Layer):
        return  # a built-in layer is used through its settings alone
    for name in dir(kind):
        owner = next((owner for owner in kind.__mro__ if name in vars(owner)), object)
        is_ours = owner.__module__.startswith("flatgrad") and not name.startswith("_") and name not in MACHINERY
        if is_ours and not hasattr(base, name) and name not in getattr(kind, "__dataclass_fields__", ()):
            yield f"{title}.{name}{_signature(getattr(kind, name))}"


def _signature(value, base=None):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    inherited = [p for p in _parameters(base) if p.kind is p.KEYWORD_ONLY] if base else []
    own = inspect.Signature([p for p in _parameters(value) if p not in inherited])
    return re.sub(r" at 0x\w+", "", str(own))


def _parameters(function):
    return [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]

"""`compile`, and the backend for `torch.compile`."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from operator import attrgetter
from time import perf_counter
from types import FunctionType, MethodType
from typing import Any, TypeVar, overload

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import trace_rules
from torch._dynamo.symbolic_convert import InstructionTranslator

from flatgrad.errors import ConfigurationError
from flatgrad.torch import guards, intrinsics
from flatgrad.torch.dynamo import FrameCompiler, never_trace
from flatgrad.torch.fallback import EagerWatcher
from flatgrad.torch.memory import are_same
from flatgrad.torch.recording import refusal
from flatgrad.torch.runner import Runner
from flatgrad.torch.session import Session

F = TypeVar("F", bound=Callable[..., Any])
_TESTED_PYTORCH = "2.16"
_body_of = attrgetter("__code__", "__defaults__", "__kwdefaults__")


@overload
def compile(function: F, *, strict: bool = False, threads: int | None = None, precision: str | None = None) -> F: ...
@overload
def compile(*, strict: bool = False, threads: int | None = None, precision: str | None = None) -> Callable[[F], F]: ...
def compile(
    function: Any = None, *, strict: bool = False, threads: int | None = None, precision: str | None = None
) -> Any:
    """Run the tensor work of a function, method or module as native programs, and the rest of it as Python does.

    A whole training step becomes one program. Results that need a gradient come from one node of PyTorch's autograd.
    For a module, the result is a second handle on the same parameters, buffers, hooks and attributes.

    Args:
        strict: Raise `UnsupportedError` where tensor work would otherwise run in PyTorch, with a warning.
        threads: By default, `torch.get_num_threads()`.
        precision: "mixed" or "bfloat16" round the operands of large products to 16 bits, as for networks.
    """
    options: dict[str, Any] = {"strict": strict, "threads": threads, "precision": precision}
    if function is None:
        return functools.partial(compile, **options)
    if not callable(function):
        raise ConfigurationError(f"compile takes a function, a method or a module, but got {function!r:.60}.")
    if isinstance(function, torch.nn.Module):
        return _compiled_module(function, options)
    session = Session(**options)
    if not inspect.ismethod(function):
        return _closure_first(function, compiled_function(function, session))
    # A real method follows its object into a copy, and a scheduler can wrap it.
    return MethodType(
        _closure_first(function.__func__, compiled_function(function.__func__, session)), function.__self__
    )


class _Compilation:
    """What Dynamo needs for one function. cloudpickle takes a compiled method by value, and this then starts anew."""

    def __init__(self, function: Callable[..., Any], session: Session) -> None:
        self.function, self._session, self.entry = function, session, _with_own_code(function)
        self._body = _body_of(function) if inspect.isfunction(function) else ()
        self.watchers: dict[int, EagerWatcher] = {}
        self.watch = functools.partial(_watch, session, self.watchers)
        make_runner = functools.partial(Runner, session=session, is_guarded=True, can_restart=True)
        try:
            self.callback: FrameCompiler | None = FrameCompiler(session, make_runner, self.entry.__code__, self.watch)
        except (ImportError, AttributeError, KeyError) as error:
            advice = f"It is tested with PyTorch {_TESTED_PYTORCH}, and this one's Dynamo differs: {error}."
            session.fall_back(refusal(f"with PyTorch {torch.__version__}", advice))
            self.callback = None

    def is_for(self, function: Callable[..., Any]) -> bool:
        """Dynamo guards the functions that are called, but not this one, whose code a notebook may reload."""
        return function is self.function and (not self._body or are_same(_body_of(function), self._body))

    def __reduce__(self) -> tuple[type, tuple[Callable[..., Any], Session]]:
        return _Compilation, (self.function, self._session)


def _watch(session: Session, watchers: dict[int, EagerWatcher]) -> None:
    # Other modes and autograd's engine each take the stack of modes back to where they found it.
    is_free = not torch._C._len_torch_dispatch_stack() and torch._C._current_graph_task_id() == -1
    if is_free and threading.get_ident() not in watchers:
        watchers[threading.get_ident()] = EagerWatcher(session).__enter__()


def compiled_function(
    function: Callable[..., Any], session: Session, look_up: Callable[[], Callable[..., Any]] | None = None
) -> Callable[..., Any]:
    """`look_up` gives the function, if that may be replaced."""
    function = _plain(function)
    own = _Compilation(function, session)

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        nonlocal own
        started = perf_counter()
        if not own.is_for(current := look_up() if look_up else function) and not own.is_for(_plain(current)):
            own = _Compilation(_plain(current), session)
        if session.fallbacks and session.strict:  # cached code would now run in PyTorch unseen
            own.watch()
        outer = set_eval_frame(own.callback)
        try:
            return own.entry(*args, **kwargs)
        finally:
            set_eval_frame(None)
            session.calls += 1
            session.seconds += perf_counter() - started
            try:
                if own.watchers and (watcher := own.watchers.pop(threading.get_ident(), None)):
                    watcher.finish(has_returned=sys.exception() is None)
            finally:
                set_eval_frame(outer)

    never_trace(compiled)
    # Inside another compiled function, Dynamo traces the plain one.
    vars(compiled).update(_torchdynamo_inline=function, _flatgrad_plain=function, _flatgrad_session=session)
    return compiled


def _plain(function: Any) -> Any:
    """Goes by the code, since `functools.wraps` copies our attributes to the user's own wrappers."""
    is_compiled = inspect.isfunction(function) and function.__code__.co_filename == __file__
    return getattr(function, "_flatgrad_plain", function) if is_compiled else function


def _with_own_code(function: Callable[..., Any]) -> FunctionType:
    """Dynamo keeps its programs on the code object. With a copy of that, they go when the compiled function does."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    is_plain = inspect.isfunction(function) and not trace_rules.check(function)
    plain: Any = function if is_plain and not function.__code__.co_filename.startswith(torch.__path__[0]) else call
    copy = FunctionType(plain.__code__.replace(), plain.__globals__, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    torch._dynamo.eval_frame.always_optimize_code_objects[copy.__code__] = True
    return copy


def _closure_first(function: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`optimizer.step` alone is only the update. Lightning's closure is the whole rest of its loop."""
    if inspect.unwrap(function) not in intrinsics.STEPS:
        return compiled

    @functools.wraps(compiled)
    def step(*args: Any, closure: Any = None) -> Any:
        if args and not isinstance(args[-1], torch.optim.Optimizer):
            args, closure = args[:-1], args[-1]
        if closure is None:
            return compiled(*args)
        optimizer = args[0] if args else inspect.getclosurevars(function).nonlocals.get("opt_ref", lambda: None)()
        if optimizer is None or optimizer._optimizer_step_pre_hooks or _GLOBAL_PRE_HOOKS:  # these come before it
            return compiled(*args, closure=closure)
        with torch.enable_grad():
            loss = closure()
        compiled(*args)
        return loss

    return step


_GLOBAL_PRE_HOOKS = inspect.getmodule(torch.optim.Optimizer)._global_optimizer_pre_hooks  # type: ignore[union-attr]


def _compiled_module(module: torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
    kind = vars(type(module)).get("_flatgrad_class", type(module))
    name = "__call__" if "forward" in vars(module) else "forward"  # as where Accelerate has wrapped it
    session, look_up = Session(**options), functools.partial(getattr, kind, name)
    is_function = look_up() is look_up()  # a descriptor may give a new object each time

    def reduce(self: torch.nn.Module, protocol: int) -> Any:
        return _compiled_module, (_sharing_state(self, kind), options)

    members = {
        name: compiled_function(look_up(), session, look_up if is_function else None),
        "__reduce_ex__": reduce,
        "__module__": kind.__module__,
        "_flatgrad_class": kind,
        "_flatgrad_session": session,
    }
    return _sharing_state(module, type(kind)(kind.__name__, (kind,), members))


def _sharing_state(module: torch.nn.Module, kind: Any) -> torch.nn.Module:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def backend(module: torch.fx.GraphModule, example_inputs: list[Any], options: dict[str, Any] | None = None) -> Any:
    """`torch.compile(module, backend="flatgrad")`. Its `options` are the keywords of `compile`."""
    guards.add_hook_guards(output := InstructionTranslator.current_tx().output)
    guards.add_missing_guards(output)
    is_guarded = not torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags
    return Runner(module, Session(**options or {}), is_guarded=is_guarded).__call__

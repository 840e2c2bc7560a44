"""Dynamo often traces a function again and arrives at the same graph, as when the first call has set an attribute."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx
from torch._C._dynamo.guards import GlobalStateGuard

from flatgrad.torch.interpreter import place_of
from flatgrad.torch.runner import Runner


class _Operand(NamedTuple):
    number: int


class RunnerCache:
    """Equal graphs of one compiled function share their runner, and so their programs."""

    def __init__(self, make_runner: Callable[..., Runner]) -> None:
        self._make_runner = make_runner
        self._known: list[tuple[list[object], GlobalStateGuard, Runner]] = []

    def runner(self, module: fx.GraphModule, *, are_sizes_guessed: bool) -> Runner:
        nodes = {node: _Operand(number) for number, node in enumerate(module.graph.nodes)}
        key: list[object] = []
        for node in nodes:  # as text, in which 1 is not 1.0, and without Dynamo's names, which vary
            operands = repr(fx.node.map_arg((node.args, node.kwargs), nodes.__getitem__))
            key.append(_input(node) if node.op == "placeholder" else (node.op, node.target, operands, place_of(node)))
        for known, settings, runner in self._known:
            if known == key and settings.check():
                return runner
        runner = self._make_runner(module, are_sizes_guessed=are_sizes_guessed)
        if not any(node.op in ("get_attr", "call_module") for node in nodes):  # the key does not show what they hold
            self._known.append((key, GlobalStateGuard(), runner))
        return runner


def _input(node: fx.Node) -> object:
    """What Dynamo's guards hold an argument to."""
    x = node.meta.get("example_value")
    if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested:
        kind = type(x), getattr(x, "pytype", None), x.dtype, x.device, x.requires_grad, x.is_leaf
        return *kind, str(x.shape), str(x.stride()), str(getattr(x, "dispatch_keys", None))
    return str(x) if isinstance(x, torch.SymInt) else object()

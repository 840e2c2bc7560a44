"""How many elements a graph's masks will select, where that follows from comparing its arguments.

Graph networks drop self-loops so, and language models their unlabelled tokens. Each count is then one more open size.
It is only a forecast, made in PyTorch: the program checks it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

_SELECTING = {"getitem", "setitem", "nonzero", "masked_select"}
_VIEWS = {"getitem", "view", "reshape", "flatten", "contiguous", "t", "unsqueeze", "squeeze"}
_ON_INTEGERS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "invert", "logical_and", "logical_or", "logical_not"),
    *("isnan", "add", "sub", "mul", "bool", "long", "to", "size", "arange", "repeat", "cat", "stack", "clone"),
}
"""With a result of floats, such an operator would be part of the model's own work."""


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _dtype(node: fx.Node) -> torch.dtype:
    return getattr(node.meta.get("example_value"), "dtype", torch.int64)


def _is_fill(node: fx.Node) -> bool:
    """`x[mask] = 0` is a `where`."""
    return _name(node) == "setitem" and isinstance(node.args[1], fx.Node) and isinstance(node.args[2], int | float)


class MaskCounts:
    def __init__(self, module: fx.GraphModule) -> None:
        known: set[fx.Node] = set()
        masks: dict[fx.Node, None] = {}
        for node in module.graph.nodes:
            inputs, name = node.all_input_nodes, _name(node)
            is_cheap = name in _VIEWS or (name in _ON_INTEGERS and not _dtype(node).is_floating_point)
            is_pure = node.op in ("call_function", "call_method") and is_cheap and "out" not in node.kwargs
            if (node.op == "placeholder" or is_pure) and known >= set(inputs):
                known.add(node)
            if node.op != "placeholder" and name in _SELECTING and not _is_fill(node):
                indices = inputs if name == "nonzero" else inputs[1:]
                masks |= dict.fromkeys(x for x in indices if x in known and _dtype(x) == torch.bool)
        self.count = len(masks)
        if masks:
            self._masks = _computing(module, list(masks))

    def read(self, args: Sequence[Any]) -> tuple[int, ...]:
        try:
            with _disable_current_modes(), torch.no_grad():
                return tuple(int(mask.count_nonzero()) for mask in self._masks(*args))
        except (IndexError, RuntimeError):  # the call itself will raise
            return (0,) * self.count


def _computing(module: fx.GraphModule, results: list[fx.Node]) -> Any:
    """A function of the module's arguments that gives only these."""
    needed, graph, copies = set(results), fx.Graph(), dict[fx.Node, fx.Node]()
    for node in reversed(module.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    for node in module.graph.nodes:
        if node in needed or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
    graph.output([copies[node] for node in results])
    return fx.GraphModule(torch.nn.Module(), graph).forward

"""`x[mask]` with a count that keeps changing, as where a graph network drops the self-loops of each batch.

A program is made for one count. So PyTorch finds the mask's true elements first, and their number is an open size.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from flatgrad.torch.interpreter import place_of
from flatgrad.torch.recording import refusal
from flatgrad.torch.runner import Runner
from flatgrad.torch.session import Session

_FEW_COUNTS = 4
"""With fixed shapes, so many get programs of their own, such as the masks for training, validation and test."""
_PURE = {"getitem", "eq", "ne", "lt", "le", "gt", "ge", "invert", "and_", "or_", "bool", "view", "reshape", "flatten"}


class _Selection(NamedTuple):
    node: fx.Node
    mask: fx.Node
    count: torch.SymInt


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _follows_from_arguments(node: fx.Node) -> bool:
    """Whether it can be computed before the graph, with the same values."""
    value, name = _example(node), getattr(node.target, "__name__", node.target)
    if not isinstance(value, torch.Tensor) or value.is_inference() or value._version or free_unbacked_symbols(value):
        return False
    return node.op == "placeholder" or (name in _PURE and all(map(_follows_from_arguments, node.all_input_nodes)))


def _selections(graph: fx.Graph) -> Iterator[_Selection]:
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        source, masks, result = _example(node.args[0]), node.all_input_nodes[1:], _example(node)
        mask = _example(masks[0]) if len(masks) == 1 else None
        if not all(isinstance(x, torch.Tensor) for x in (source, mask)) or free_unbacked_symbols(source):
            continue
        counts = [size for size in result.shape if free_unbacked_symbols(size)]
        is_plain = mask.dtype == torch.bool and mask.ndim == 1 and len(counts) == 1  # type: ignore[union-attr]
        if is_plain and _follows_from_arguments(masks[0]):
            yield _Selection(node, masks[0], counts[0])


def _finder(module: fx.GraphModule, selections: Sequence[_Selection]) -> fx.GraphModule:
    """From the graph's arguments to the positions that each mask selects."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in module.graph.find_nodes(op="placeholder")}

    def copy(node: fx.Node) -> fx.Node:
        return copies.get(node) or copies.setdefault(node, graph.node_copy(node, copy))

    found = (graph.call_method("nonzero", (copy(each.mask),)) for each in selections)
    graph.output([graph.call_method("flatten", (positions,)) for positions in found])
    return fx.GraphModule(module, graph)


def _by_positions(module: fx.GraphModule, selections: Sequence[_Selection]) -> fx.GraphModule:
    """The graph with those positions as its first arguments."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    arguments = [graph.placeholder(f"positions_{number}") for number in range(len(selections))]
    graph.output(graph.graph_copy(module.graph, copies))
    for (node, mask, count), positions in zip(selections, arguments, strict=True):
        with _example(mask).fake_mode:
            positions.meta["example_value"] = torch.empty((count,), dtype=torch.long)
        copies[node].replace_input_with(copies[mask], positions)
    return fx.GraphModule(module, graph)


class _SelectingRunner:
    def __init__(self, module: fx.GraphModule, selections: list[_Selection], session: Session, **options: bool) -> None:
        self._session, self._whole = session, Runner(module, session, **options)
        self._find = _finder(module, selections).forward
        self._rest = Runner(_by_positions(module, selections), session, **options)
        self._spare = 0 if any(free_symbols(_example(each.mask)) for each in selections) else _FEW_COUNTS
        advice = "All else stays native, and this is little work. To avoid it, index with positions."
        self._reason = refusal("the search in a mask whose count keeps changing", advice, place_of(selections[0].node))

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._spare <= 0:
            self._session.fall_back(self._reason)
            with _disable_current_modes():
                positions = self._find(*args)
            if min(map(len, positions)) > 1:  # Dynamo's formulas need not hold for 0 and 1
                return self._rest(*positions, *args)
        programs = len(self._session.programs)
        results = self._whole(*args)
        self._spare -= len(self._session.programs) - programs
        return results


def make_runner(module: fx.GraphModule, session: Session, **options: bool) -> Runner | _SelectingRunner:
    """Takes the arguments of `Runner`."""
    if not session.strict and (selections := list(_selections(module.graph))):
        return _SelectingRunner(module, selections, session, **options)
    return Runner(module, session, **options)

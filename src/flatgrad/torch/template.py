"""A trace on symbolic sizes. It gives the graph for any range of them in which its guards hold."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch

from flatgrad.core.garbage import collector_paused
from flatgrad.core.sizes import Symbols
from flatgrad.torch.graph import Value
from flatgrad.torch.open_sizes import SYMBOLIC, evaluate
from flatgrad.torch.results import TracedCall

_LEAVES = {int, float, bool, str, type(None), torch.dtype}


class _Slot:
    """Where a tensor is among a call's objects. A template keeps no call's tensors alive."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass(eq=False)
class Template:
    """
    Attributes:
        variables, guards: As in `FakeTensors`.
        gather: That of its first program.
    """

    graph: TracedCall
    variables: Sequence[Any]
    guards: Sequence[Any]
    gather: Callable[[Sequence[Any]], list[Any] | None] = list

    @collector_paused()
    def release(self, args: Sequence[Any], gather: Callable[[Sequence[Any]], list[Any] | None]) -> None:
        """Let go of the tensors of the call that was traced."""
        places = {id(thing): _Slot(number) for number, thing in enumerate(gather(args) or ())}
        self.graph = _rebuilt(self.graph, lambda x: places[id(x)] if isinstance(x, torch.Tensor) else x, {})
        self.gather = gather

    def suits(self, sizes: Sequence[int], args: Sequence[Any]) -> bool:
        values = dict(zip(self.variables, sizes, strict=True))
        is_same = all(size == x for x, size in zip(self.variables, sizes, strict=True) if type(x) is int)
        try:
            return is_same and all(evaluate(guard, values) for guard in self.guards) and self.gather(args) is not None
        except ZeroDivisionError:
            return False

    @collector_paused()
    def sized(self, sizes: Sequence[int], args: Sequence[Any], *, is_open: bool) -> TracedCall:
        """The graph for the ranges of these sizes or, unless it `is_open`, for them alone. It must suit the call."""
        symbols, things = Symbols(), self.gather(args) or ()
        pairs = zip(self.variables, sizes, strict=True)
        values = {x: symbols.variable(size) if is_open else size for x, size in pairs if type(x) is not int}
        if not all(evaluate(guard, values) for guard in self.guards):  # the outcomes become the program's guards
            raise AssertionError("A guard fails for the sizes that it holds for.")
        known: dict[Any, Any] = {}

        def filled(x: Any) -> Any:
            if not isinstance(x, SYMBOLIC):
                return things[x.number] if type(x) is _Slot else x
            if (formula := x.node.expr) not in known:
                known[formula] = evaluate(formula, values)
            return known[formula]

        return replace(_rebuilt(self.graph, filled, {}), symbols=symbols if is_open else None)


def _rebuilt(x: Any, change: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """A deep copy, with its tensors and symbolic numbers changed."""
    if (kind := type(x)) in _LEAVES:
        return x
    if id(x) in copies:
        return copies[id(x)]
    if isinstance(x, list | tuple):
        items = [_rebuilt(item, change, copies) for item in x]
        return items if isinstance(x, list) else kind(*items) if hasattr(x, "_fields") else tuple(items)
    if isinstance(x, dict):
        return dict(_rebuilt(list(x.items()), change, copies))
    if kind is Value:
        twin = copies[id(x)] = copy.copy(x)
        twin.shape = _rebuilt(x.shape, change, copies)
        return twin
    if is_dataclass(x) and not isinstance(x, type):
        parts = _rebuilt([getattr(x, field.name) for field in fields(x)], change, copies)
        return copies.setdefault(id(x), kind(*parts))
    return change(x)

"""Tells from a program's formulas which buffers hold mostly zeros, as the gradient behind max pooling does.

Only speed depends on the answer.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

from flatgrad.core.expr import Call, Constant, Expr
from flatgrad.core.program import Instruction, Map
from flatgrad.core.sizes import typical
from flatgrad.core.tensor import Storage, Tensor

_Conditions = dict[Expr, bool]


class Densities:
    """For the scratch of a program, the largest share of elements that are not zero."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._instructions, self._known = instructions, dict[Storage, float]()

    def of(self, value: Expr) -> float:
        match value:
            case Tensor(storage=storage):
                if storage not in self._known:
                    self._known[storage] = 1  # for a formula that reads its own target
                    self._known[storage] = min(1, self._count(storage) / max(typical(storage.size), 1))
                return self._known[storage]
            case Constant():
                return float(typical(value.value) != 0)
            case Call(name="multiply"):
                return min(map(self.of, value.args))
            case Call(name="equal", args=(Tensor() as chosen, Tensor() as table)) if table.storage not in self._writers:
                # One number against a table of places, as in finding a maximum's position.
                is_outer = all(1 in sizes for sizes in zip(chosen.shape[::-1], table.shape[::-1], strict=False))
                return 1 / max(typical(table.size), 1) if is_outer else 1
        return 1

    @cached_property
    def _writers(self) -> dict[Storage, list[Instruction]]:
        writers: dict[Storage, list[Instruction]] = {}
        for instruction in self._instructions:
            for storage in {view.storage for view in instruction.writes}:
                writers.setdefault(storage, []).append(instruction)
        return writers

    def _count(self, storage: Storage) -> float:
        if not storage.is_scratch or storage not in self._writers:
            return math.inf
        choices: dict[tuple[Expr, int], list[_Conditions]] = {}
        for writer in self._writers[storage]:
            if not isinstance(writer, Map):
                return math.inf
            for target, value, _ in writer.statements:
                if target.storage is storage:
                    source, conditions = _selection(value)
                    choices.setdefault((source, typical(math.prod(writer.shape))), []).append(conditions)
        count = 0.0
        for (source, positions), uses in choices.items():
            shares = [min(map(self.of, [source, *(test for test, holds in use.items() if holds)])) for use in uses]
            count += positions * (max if all(_exclude(*pair) for pair in combinations(uses, 2)) else sum)(shares)
        return count


def _selection(value: Expr) -> tuple[Expr, _Conditions]:
    """A formula as another one that is kept if tests come out as given, and is zero otherwise."""
    conditions: _Conditions = {}
    while isinstance(value, Call) and value.name == "where":
        test, *sides = value.args
        is_zero = [isinstance(side, Constant) and typical(side.value) == 0 for side in sides]
        if not any(is_zero):
            break
        conditions[test], value = is_zero[1], sides[is_zero[0]]
    return value, conditions


def _exclude(first: _Conditions, second: _Conditions) -> bool:
    return any(second.get(test, holds) != holds for test, holds in first.items())

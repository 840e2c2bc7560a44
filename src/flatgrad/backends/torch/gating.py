"""Rewrites programs so that they stop without the host: after a `Stop`, all work goes on but leaves no trace."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from flatgrad.backends.torch.lowering import Workspace
from flatgrad.core.expr import equal, where
from flatgrad.core.program import Instruction, Load, Lookup, Loop, Map, Product, Random, Statement, Stop
from flatgrad.core.tensor import Tensor

_NEUTRAL = {"sum": 0, "max": -math.inf, "flag": 0}


class Gate:
    """Replaces each `Stop` by a note in `status`, and makes every write that outlives a step depend on that note.

    `status` has two elements, which start at 0: one more than the place in the program of the `Stop` that was taken,
    and the number of steps that ran to their end.
    """

    def __init__(self, status: Tensor) -> None:
        self._stopped_at, self._steps = status[0], status[1]
        self._running = equal(self._stopped_at, 0)
        self._workspace = Workspace()

    def rewrite(self, instructions: Sequence[Instruction]) -> list[Instruction]:
        gated = [part for place, whole in enumerate(instructions) for part in self._gated(whole, place)]
        return [*gated, Map((), (Statement(self._steps, self._running, "sum"),))]

    def _gated(self, instruction: Instruction, place: int) -> Iterator[Instruction]:
        if isinstance(instruction, Loop):
            body = (part for inner in instruction.body for part in self._gated(inner, place))
            yield replace(instruction, body=tuple(body))
        elif isinstance(instruction, Stop):
            note = where(self._running, where(instruction.flag, place + 1, 0), self._stopped_at)
            yield Map(instruction.flag.shape, (Statement(self._stopped_at, note),))
        elif all(target.storage.is_scratch for target in instruction.writes):
            yield instruction
        elif isinstance(instruction, Map):
            yield replace(instruction, statements=tuple(map(self._statement, instruction.statements)))
        elif isinstance(instruction, Lookup) and instruction.scatter:
            rows = self._workspace.take(instruction.rows)
            if instruction.combine == "set":
                yield replace(instruction, rows=rows, scatter=False, combine="sum")
            unchanged = _NEUTRAL.get(instruction.combine, rows)
            yield Map(rows.shape, (Statement(rows, where(self._running, instruction.rows, unchanged)),))
            yield replace(instruction, rows=rows)
        else:
            (target,) = instruction.writes
            result = self._workspace.take(target, target.order)
            yield _redirected(instruction, result)
            accumulates = isinstance(instruction, Product) and instruction.accumulate
            yield Map(target.shape, (self._statement(Statement(target, result, "sum" if accumulates else "set")),))

    def _statement(self, statement: Statement) -> Statement:
        target, value, combine = statement
        if target.storage.is_scratch:
            return statement
        return statement._replace(value=where(self._running, value, _NEUTRAL.get(combine, target)))


def _redirected(instruction: Instruction, result: Tensor) -> Instruction:
    if isinstance(instruction, Product):
        return replace(instruction, out=result, accumulate=False)
    if isinstance(instruction, Lookup):
        return replace(instruction, rows=result)
    assert isinstance(instruction, Load | Random)
    return replace(instruction, out=result)

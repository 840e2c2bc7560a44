"""The axes of a product, and the tables of offsets through which its kernels count several of them as one."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.backends.cpu.plan import Plan, cut

_TABLE_ENTRIES = 4096


class Axis(NamedTuple):
    size: int
    out: int
    a: int
    b: int


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


class Block(NamedTuple):
    """A range of an `Index`: for each operand, a shift in elements and the address of a table of offsets."""

    start: int
    size: int
    shift: dict[str, int]
    table: dict[str, int]


class Index:
    """Several axes, slowest first, counted as one. Its tables cover a bounded `period` and then repeat, shifted."""

    def __init__(self, plan: Plan, axes: Sequence[Axis], operands: Sequence[str]) -> None:
        self.axes = list(axes) or [Axis(1, 1, 1, 1)]
        self.size = math.prod(axis.size for axis in self.axes)
        self.item = self.size // self.axes[0].size
        self._items = min(self.axes[0].size, max(1, _TABLE_ENTRIES // self.item))
        self._period = self._items * self.item
        self._tables = {name: self._table(plan, name).ctypes.data for name in operands}

    def _table(self, plan: Plan, operand: str) -> np.ndarray:
        sizes = (self._items, *(axis.size for axis in self.axes[1:]))
        key = (sizes, tuple(getattr(axis, operand) for axis in self.axes))
        if key not in plan.tables:
            offsets = np.zeros(1, np.int64)
            for size, stride in zip(*key, strict=True):
                offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
            plan.tables[key] = offsets
        return plan.tables[key]

    def run(self, operand: str, step: int = 1) -> int:
        """How many positions in a row lie `step` apart."""
        length = 1
        for axis in reversed(self.axes):
            if getattr(axis, operand) != step * length:
                break
            length *= axis.size
        return length

    def is_contiguous(self, operand: str, step: int = 1) -> bool:
        return self.run(operand, step) == self.size and getattr(self.axes[-1], operand) == step

    def blocks(self, span: range, longest: int, grain: int = 1) -> Iterator[Block]:
        for period in range(span.start // self._period, -(-span.stop // self._period)):
            start, stop = (
                max(span.start - period * self._period, 0),
                min(span.stop - period * self._period, self._period),
            )
            shift = {name: period * self._items * getattr(self.axes[0], name) for name in self._tables}
            for part in cut(stop - start, -(-(stop - start) // longest), grain):
                yield Block(
                    period * self._period + start + part.start,
                    len(part),
                    shift,
                    {name: table + 8 * (start + part.start) for name, table in self._tables.items()},
                )

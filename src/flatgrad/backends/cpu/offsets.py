"""The axes of a product, and the tables of offsets through which its kernels count several of them as one."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.backends.cpu.plan import Plan
from flatgrad.core.sizes import Size, are_static, highest, larger, same, smaller
from flatgrad.core.spans import Span, cut

_TABLE_ENTRIES = 4096


class ProductAxis(NamedTuple):
    size: int
    out: int
    a: int
    b: int


def size_of(axes: Sequence[ProductAxis]) -> int:
    return math.prod(axis.size for axis in axes)


class IndexBlock(NamedTuple):
    """A range of an `Index`: for each operand, a shift in elements and the address of a table of offsets."""

    start: int
    size: int
    shift: dict[str, int]
    table: dict[str, int]


class Index:
    """Several axes, slowest first, counted as one. Its tables cover a bounded `period` and then repeat, shifted.

    If the length of the period would be symbolic, they cover everything.
    """

    def __init__(self, plan: Plan, axes: Sequence[ProductAxis], operands: Sequence[str]) -> None:
        self.axes = list(axes) or [ProductAxis(1, 1, 1, 1)]
        self.size = math.prod(axis.size for axis in self.axes)
        self.item, self._items = size_of(self.axes[1:]), self.axes[0].size
        if not isinstance(self.item, Size):
            self._items = min(highest(self._items), max(1, _TABLE_ENTRIES // self.item))
        self._repeats = highest(self._items) < highest(self.axes[0].size)
        self._period = self._items * self.item
        self._tables = {name: self._table(plan, name).ctypes.data for name in operands}

    def _table(self, plan: Plan, operand: str) -> np.ndarray:
        sizes = (self._items, *(axis.size for axis in self.axes[1:]))
        key = (sizes, tuple(getattr(axis, operand) for axis in self.axes))
        if key in plan.tables:
            return plan.tables[key]
        if are_static((*sizes, *key[1])):
            offsets = np.zeros(1, np.int64)
            for size, stride in zip(*key, strict=True):
                offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        else:  # filled when the sizes are bound
            offsets, entries = np.zeros(math.prod(map(highest, sizes)), np.int64), 1
            for size, stride in reversed(list(zip(*key, strict=True))):
                plan.registers.axes.append(
                    (offsets.ctypes.data, *map(plan.registers.of, (entries, entries * size, stride)))
                )
                entries *= size
        return plan.tables.setdefault(key, offsets)

    def run(self, operand: str, step: int = 1) -> int:
        """How many positions in a row lie `step` apart."""
        length = 1
        for axis in reversed(self.axes):
            if not same(getattr(axis, operand), step * length):
                break
            length *= axis.size
        return length

    def is_contiguous(self, operand: str, step: int = 1) -> bool:
        return same(self.run(operand, step), self.size) and same(getattr(self.axes[-1], operand), step)

    def blocks(self, span: Span, longest: int | None = None, grain: int = 1) -> Iterator[IndexBlock]:
        """The span, cut where a period ends and so that no block is longer than `longest`."""
        for period, own in self._periods(span):
            shift = {name: period * self._items * getattr(self.axes[0], name) for name in self._tables}
            for part in cut(own.size, 1 if longest is None else larger(-(-own.size // longest), 1), grain):
                start, size = own.start + part.start, part.size if longest is None else smaller(part.size, longest)
                tables = {name: table + 8 * start for name, table in self._tables.items()}
                yield IndexBlock(period * self._period + start, size, shift, tables)

    def _periods(self, span: Span) -> Iterator[tuple[int, Span]]:
        """Those that the span may reach, each with its part."""
        if not self._repeats:
            yield 0, span
            return
        first, length = span.start // self._period, self._period
        lead = span.start % length
        for i in range(-(-(highest(lead) + highest(span.size)) // length)):
            start = 0 if i else lead
            size = larger(smaller(lead + span.size - i * length, length) - start, 0)
            yield first + i, Span(start, start + size, size)

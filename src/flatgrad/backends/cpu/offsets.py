"""The axes of a product, and the tables of offsets through which its kernels count several of them as one."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from flatgrad.backends.cpu.binding import address_of
from flatgrad.backends.cpu.plan import Plan, Word
from flatgrad.core.sizes import Size, are_static, divide_up, highest, larger, same, smaller, typical
from flatgrad.core.spans import Span, cut

_TABLE_ENTRIES = 4096


class ProductAxis(NamedTuple):
    size: int
    out: int
    a: int
    b: int


def size_of(axes: Sequence[ProductAxis]) -> int:
    return math.prod([axis.size for axis in axes])


class IndexBlock(NamedTuple):
    """A range of an `Index`.

    Attributes:
        shift: For each operand, how many elements to add to the offsets in the table.
        table: For each operand, the address of its offsets.
        given_size: What kernels get as its size.
        reach: The end of the last block that is planned with this one.
    """

    start: int
    size: int
    shift: dict[str, int]
    table: dict[str, Any]
    given_size: Word
    reach: int

    def part(self, start: int, size: int, reach: int | None = None) -> "IndexBlock":
        tables = {name: 8 * start + table for name, table in self.table.items()}
        return IndexBlock(
            self.start + start, size, self.shift, tables, size, self.start + (start + size if reach is None else reach)
        )


class Index:
    """Several axes, slowest first, counted as one. Its tables cover a bounded `period` and then repeat, shifted.

    If the length of the period would be symbolic, they cover everything.
    """

    def __init__(self, plan: Plan, axes: Sequence[ProductAxis], operands: Sequence[str]) -> None:
        self.axes = list(axes) or [ProductAxis(1, 1, 1, 1)]
        self.size = size_of(self.axes)
        self.item, self._items = size_of(self.axes[1:]), self.axes[0].size
        if not isinstance(self.item, Size):
            self._items = min(highest(self._items), max(1, _TABLE_ENTRIES // self.item))
        self._repeats = highest(self._items) < highest(self.axes[0].size)
        self._period = self._items * self.item
        self._tables = {name: self._table(plan, name) for name in operands}
        self._runs: dict[tuple[str, int], int] = {}

    def _table(self, plan: Plan, operand: str) -> int:
        """Its address."""
        sizes = (self._items, *[axis.size for axis in self.axes[1:]])
        key = (sizes, tuple([getattr(axis, operand) for axis in self.axes]))
        if key in plan.tables:
            return address_of(plan.tables[key])
        if are_static((*sizes, *key[1])):
            steps = [np.arange(size, dtype=np.int64) * stride for size, stride in zip(*key, strict=True)]
            offsets = reduce(np.add.outer, steps).ravel()
        else:  # filled when the sizes are bound
            offsets, entries = np.zeros(math.prod(map(highest, sizes)), np.int64), 1
            for size, stride in reversed(list(zip(*key, strict=True))):
                plan.registers.axes += (
                    address_of(offsets),
                    *[plan.registers[each] for each in (entries, entries * size, stride)],
                )
                entries *= size
        return address_of(plan.tables.setdefault(key, offsets))

    def run(self, operand: str, step: int = 1) -> int:
        """How many positions in a row lie `step` apart."""
        if (length := self._runs.get((operand, step))) is None:
            length = 1
            for axis in reversed(self.axes):
                if not same(getattr(axis, operand), step * length):
                    break
                length *= axis.size
            self._runs[operand, step] = length
        return length

    def largest_stride(self, operand: str) -> int:
        return max([abs(typical(getattr(axis, operand))) for axis in self.axes])

    def is_contiguous(self, operand: str, step: int = 1) -> bool:
        return same(self.run(operand, step), self.size) and same(getattr(self.axes[-1], operand), step)

    def blocks(self, span: Span, longest: int, grain: int) -> Iterator[IndexBlock]:
        """The span, cut where a period ends and so that no block is longer than `longest`."""
        for period in self.periods(span):
            if highest(period.size) <= longest:
                yield period
                continue
            for part in cut(period.size, larger(divide_up(period.size, longest), 1), grain):
                yield period.part(part.start, smaller(part.size, longest))

    def periods(self, span: Span) -> list[IndexBlock]:
        """The span, cut where the tables end. They count from the item in which it starts."""
        first, lead = divmod(span.start, self.item) if self._repeats else (0, span.start)
        length, blocks = self._period, []
        for i in range(divide_up(highest(lead) + highest(span.size), length) if self._repeats else 1):
            start = 0 if i else lead
            size = larger(smaller(lead + span.size - i * length, length) - start, 0) if self._repeats else span.size
            item, before = first + i * self._items, span.start + (i * length - lead if i else 0)
            shift = {name: item * getattr(self.axes[0], name) for name in self._tables}
            tables = {name: 8 * start + table for name, table in self._tables.items()}
            blocks.append(IndexBlock(before, size, shift, tables, size, before + size))
        return [block for block in blocks if highest(block.size) > 0]

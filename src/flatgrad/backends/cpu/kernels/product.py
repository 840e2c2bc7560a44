"""Matrix products over tables of offsets, so that one kernel serves dense layers, their transposes and convolutions.

`out[i, j] = sum over k of a[i, k] * b[k, j]`. The columns j of `out` are contiguous; all other positions come from
tables. `b` is read as panels of `Tile.vectors` registers per k, and is mostly packed that way first.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import IntEnum
from functools import partial, reduce
from typing import Literal, NamedTuple

from flatgrad.backends.cpu.emitter import WORD, Emitter, IrValue, Pointer, transposed
from flatgrad.backends.cpu.host import CACHE_LINE, Processor
from flatgrad.backends.cpu.kernels.bfloat16 import HALF, Pairs, Rounding
from flatgrad.backends.cpu.kernels.scaled import ScaledStrips

MAX_DEPTH = 384
"""The most values of k in one call, or pairs of them."""

MANY_PANELS = 4
"""Beyond so many, a strip of `a` is used often enough to pay for copying and prefetching."""

Packing = Literal["straight", "transposed", "gathered"]
"""Whether `b` is contiguous along j, along k, or along neither."""


class Copy(IntEnum):
    """Whether a strip of `a` is copied before it is used, and along which of its contiguous axes."""

    NONE = 0
    ACROSS = 1
    """The rows are contiguous."""
    ALONG = 2
    """The values of k are contiguous."""
    PREFETCHED = 3
    """No copy, but `a` comes from main memory. The next strip is fetched early, however few the columns are."""


class Tile(NamedTuple):
    """The part of `out` that is summed in registers."""

    rows: int
    vectors: int

    @classmethod
    def of(cls, target: Processor) -> "Tile":
        return cls(6, target.vector_registers // 8)  # three quarters of the registers; the factors take the rest


def pack(e: Emitter, packing: Packing, rounding: Rounding | None) -> None:
    """Arguments: columns, depth; b, the panels to fill; b's offsets by j and by k."""
    columns, depth = e.words(2)
    b, panels = e.arrays(2)
    by_column, by_k = e.arrays(2, WORD)
    width = Tile.of(e.target).vectors * e.lanes
    pairs, step = (Pairs(e, rounding), 2) if rounding else (None, 1)
    height = (depth + (step - 1)) // step

    def slot(column: IrValue, k: IrValue) -> Pointer:
        return panels + (column // width * height + k // step) * width + column % width

    def rows_at(k: IrValue) -> Callable[[Callable[[Pointer], IrValue]], IrValue]:
        """Gives a panel's vector for k, from a way to read one row of `b`."""
        row = b + by_k[k]
        if pairs is None:
            return lambda read: read(row)
        following, exists = b + by_k[(k + 1).at_most(depth - 1)], k + 1 < depth
        return lambda read: pairs.zipped(read(row), exists.select(read(following), e.zeros))

    if packing == "straight":
        first, whole = by_column[0], columns & -width
        for k in e.range(depth, step=step):
            vector, ahead = rows_at(k), [b + by_k[(k + 4 + i).at_most(depth - 1)] + first for i in range(step)]
            for column in e.range(whole, step=width):
                for row in ahead:
                    (row + column).prefetch()
                for lane in range(0, width, e.lanes):
                    target = panels + column * height + k // step * width + lane
                    target.store(vector(partial(_load, at=first + column + lane)))
            for column in e.range(columns, start=whole, step=e.lanes):
                slot(column, k).store(vector(partial(_load, at=first + column, count=columns - column)))
        return
    for column in e.range(columns, step=e.lanes):
        offsets = [by_column[(column + lane).at_most(columns - 1)] for lane in range(e.lanes)]
        if packing == "gathered":
            for k in e.range(depth, step=step):
                slot(column, k).store(rows_at(k)(partial(Pointer.gather, offsets=offsets)))
            continue
        start, reach = b + by_k[0], step * e.lanes
        # The next columns are fetched early, but not beyond the last: those may be another core's.
        early = start + (columns - column - e.lanes).at_least(0).at_most(e.lanes) * (offsets[1] - offsets[0])
        for k in e.range(depth, step=reach):
            for is_whole in e.cases(k + reach <= depth):
                count = None if is_whole else depth - k
                for offset in offsets if is_whole else ():
                    for part in range(0, reach, e.lanes):
                        (early + offset + k + part).prefetch()
                for i, turned in enumerate(transposed([_along(start + at + k, count, pairs) for at in offsets])):
                    with nullcontext() if is_whole else e.when(k + step * i < depth):
                        slot(column, k + step * i).store(turned)


def _load(row: Pointer, at: IrValue, count: IrValue | None = None) -> IrValue:
    return (row + at).load(count)


def _along(source: Pointer, count: IrValue | None, pairs: Pairs | None) -> IrValue:
    """A vector of values, or of pairs, from up to `count` that are contiguous along k."""
    if pairs is None:
        return source.load(count)
    lanes = source.e.lanes
    return pairs.in_a_row(source.load(count), (source + lanes).load(None if count is None else count - lanes))


def multiply(e: Emitter, is_packed: bool, rounding: Rounding | None) -> None:
    """Arguments: rows, columns, depth, whether to add to `out`, a `Copy`, the step by k of a `b` that is not packed;
    a, b, out; a's offsets by i and by k, and out's by i. With `rounding`, also those of its strips.
    """
    rows, columns, depth, accumulates, copying, step = e.words(6)
    a, panels, out = e.arrays(3)
    a_by_row, a_by_k, out_by_row = e.arrays(3, WORD)
    tile = Tile.of(e.target)
    width, line = tile.vectors * e.lanes, CACHE_LINE // e.dtype.itemsize
    strips: _Strips | _RoundedStrips | ScaledStrips
    if rounding == "scaled":
        strips = ScaledStrips(e, copying.equals(Copy.ACROSS), a_by_k, (panels, columns, depth), tile.rows, width)
    elif rounding:
        strips = _RoundedStrips(e, copying, a_by_k, depth, tile, rounding)
    else:
        strips = _Strips(e, copying, a_by_k, depth, tile)
    panel_step, pitch = (depth if rounding == "scaled" else strips.terms, width) if is_packed else (1, step)
    targets = e.stack(WORD, tile.rows)

    is_prefetched = (columns > MANY_PANELS * width) | copying.equals(Copy.PREFETCHED)
    share = (columns + (tile.rows * width - 1)) // columns  # of a strip's rows, for each panel
    top = e.variable(0)
    with e.repeat(lambda: top.value < rows):
        row, left = top.value, rows - top.value
        # Two rows have too few sums to hide the latency, so eight are done as four and four.
        height = ((left > tile.rows) & (left <= tile.rows + 2)).select(tile.rows - 2, left.at_most(tile.rows))
        # With an odd height, the last row is computed twice and stored once.
        own_rows = [row + (height - 1).at_most(i) for i in range(tile.rows)]
        strip = strips.take([a + a_by_row[i] for i in own_rows], height)
        for i, own_row in enumerate(own_rows):
            targets[i] = (out + out_by_row[own_row]).address
        for computed in e.switch(height, range(2, tile.rows + 1, 2)):
            for column in e.range(columns, step=width):
                with e.when(is_prefetched):  # this tile of `out`, and a share of the next strip
                    for i in range(computed):
                        (targets[i].pointer(e.real) + column + (width - 1)).prefetch()
                    first = column // width * share
                    for later in e.range((first + share).at_most(tile.rows), start=first):
                        ahead = a + a_by_row[(row + height + later).at_most(rows - 1)]
                        for k in e.range(depth, step=line):
                            (ahead + a_by_k[k]).prefetch()
                for vectors in e.switch((columns - column + e.lanes - 1) // e.lanes, range(1, tile.vectors + 1)):
                    panel = panels + column * panel_step
                    sums = _sum_tile(e, strips, strip[:computed], panel, pitch, vectors)
                    if isinstance(strips, ScaledStrips):
                        sums = strips.finish(sums, column)
                    store_tile(e, sums, targets, column, height, columns - column, accumulates)
        top.value += height


class _Strips:
    """The rows of `a` that a tile uses, where they lie or copied to the stack.

    Attributes:
        terms: How many multiply-adds make a sum.
    """

    def __init__(self, e: Emitter, copying: IrValue, a_by_k: Pointer, depth: IrValue, tile: Tile) -> None:
        self._e, self._a_by_k, self._depth, self.terms = e, a_by_k, depth, depth
        self._is_across, self._is_along = copying.equals(Copy.ACROSS), copying.equals(Copy.ALONG)
        self._is_copied, self._line = self._is_across | self._is_along, CACHE_LINE // e.dtype.itemsize
        self._copy, copy_by_k = e.stack(e.real, (MAX_DEPTH + self._line) * tile.rows), e.stack(WORD, MAX_DEPTH)
        for k in e.range(self._is_copied.select(depth, 0)):
            copy_by_k[k] = self._is_across.select(k * tile.rows, k)
        self._by_k = self._is_copied.select(copy_by_k.address, a_by_k.address).pointer(WORD)

    def offset(self, term: IrValue) -> IrValue:
        """Within a row."""
        return self._by_k[term]

    def multiply_add(self, a: IrValue, b: IrValue, total: IrValue) -> IrValue:
        return self._e.math("fmuladd", a, b, total)

    def take(self, sources: Sequence[Pointer], height: IrValue) -> list[Pointer]:
        """Where to read the rows that start at `sources`."""
        e, pitch = self._e, self._is_across.select(self._e.word(1), MAX_DEPTH + self._line)
        copies = [self._copy + pitch * i for i in range(len(sources))]
        for k in e.range(self._is_across.select(self._depth, 0)):
            source, target = sources[0] + self._a_by_k[k], self._copy + k * len(sources)
            (source + self._line).prefetch()
            for start in range(0, len(sources), e.lanes):
                (target + start).store((source + start).load(height - start))
        for k, count in e.vectors(self._is_along.select(self._depth, 0)):
            for copy, source in zip(copies, sources, strict=True):
                (copy + k).store((source + self._a_by_k[k]).load(count))
        return [
            self._is_copied.select(copy.address, source.address).pointer(e.real)
            for copy, source in zip(copies, sources, strict=True)
        ]


class _RoundedStrips:
    """`_Strips` in pairs of bfloat16, which are always copies.

    Its arguments, for a copy along k, are the length of the contiguous runs of k, and that of the first one.
    """

    def __init__(
        self, e: Emitter, copying: IrValue, a_by_k: Pointer, depth: IrValue, tile: Tile, rounding: Rounding
    ) -> None:
        self._e, self._a_by_k, self._depth, self.terms = e, a_by_k, depth, (depth + 1) // 2
        self._run, self._first_run = e.words(2)
        self._pairs, self._is_across, self._row = (
            Pairs(e, rounding),
            copying.equals(Copy.ACROSS),
            MAX_DEPTH + 2 * e.lanes,
        )
        self._copy, self._step = e.stack(e.real, self._row * tile.rows), self._is_across.select(e.word(tile.rows), 1)
        self.multiply_add = self._pairs.multiply_add

    def offset(self, term: IrValue) -> IrValue:
        return term * self._step

    def take(self, sources: Sequence[Pointer], height: IrValue) -> list[Pointer]:
        for is_across in self._e.cases(self._is_across):
            self._copy_across(sources, height) if is_across else self._copy_along(sources)
        pitch = self._is_across.select(self._e.word(1), self._row)
        return [self._copy + pitch * i for i in range(len(sources))]

    def _copy_across(self, sources: Sequence[Pointer], height: IrValue) -> None:
        e, depth = self._e, self._depth
        gaps = [source.address - sources[0].address for source in sources]
        in_line = [gap.equals((height - 1).at_most(i) * e.dtype.itemsize) for i, gap in enumerate(gaps)]
        for is_contiguous in e.cases(reduce(operator.and_, in_line)):
            for k in e.range(depth, step=2):
                offsets = self._a_by_k[k], self._a_by_k[(k + 1).at_most(depth - 1)]
                for start in range(0, len(sources), e.lanes):
                    if is_contiguous:
                        first, second = ((sources[0] + offset + start).load(height - start) for offset in offsets)
                    else:
                        first, second = (e.vector_of([row[at] for row in sources[start:][: e.lanes]]) for at in offsets)
                    both = self._pairs.zipped(first, (k + 1 < depth).select(second, e.zeros))
                    (self._copy + k // 2 * len(sources) + start).store(both)
                for offset in offsets if is_contiguous else ():
                    (sources[0] + offset + CACHE_LINE // e.dtype.itemsize).prefetch()

    def _copy_along(self, sources: Sequence[Pointer]) -> None:
        """Whole vectors are stored in rising order, so what reaches past a run is overwritten by the next."""
        e, depth = self._e, self._depth
        copies = [(self._copy + self._row * i).address.pointer(HALF) for i in range(len(sources))]
        start, stop = e.variable(0), e.variable(self._first_run.at_most(depth))
        with e.repeat(lambda: start.value < depth):
            for k in e.range(stop.value, start=start.value, step=2 * e.lanes):
                for is_whole in e.cases(k + 2 * e.lanes <= stop.value):
                    offset, count = self._a_by_k[k], None if is_whole else stop.value - k
                    for copy, source in zip(copies, sources, strict=True):
                        (copy + k).store(_along(source + offset, count, self._pairs))
            start.value = stop.value
            stop.value = (stop.value + self._run).at_most(depth)
        for copy in copies:
            copy[depth] = 0


def _sum_tile(
    e: Emitter,
    strips: _Strips | _RoundedStrips | ScaledStrips,
    strip: Sequence[Pointer],
    panel: Pointer,
    pitch: IrValue | int,
    vectors: int,
) -> list[list[IrValue]]:
    depth, sums = strips.terms, [[e.variable(e.zeros) for _ in range(vectors)] for _ in strip]

    def add_terms(k: IrValue) -> None:
        offset, factors = strips.offset(k), [(panel + k * pitch + j * e.lanes).load() for j in range(vectors)]
        for source, totals in zip(strip, sums, strict=True):
            scalar = source[offset].splat()
            for total, factor in zip(totals, factors, strict=True):
                total.value = strips.multiply_add(scalar, factor, total.value)

    # With a pitch that is not a constant, unrolling would need more address registers than there are.
    # Unrolled sums of integers are regrouped by LLVM, until they no longer fit into the registers.
    unrolled = 4 if len(strip) > 2 and isinstance(pitch, int) and not isinstance(strips, ScaledStrips) else 1
    whole = depth & -unrolled
    for k in e.range(whole, step=unrolled):
        for i in range(unrolled):
            add_terms(k + i)
    for k in e.range(depth, start=whole):
        add_terms(k)
    return [[total.value for total in totals] for totals in sums]


def store_tile(
    e: Emitter,
    sums: Sequence[Sequence[IrValue]],
    targets: Pointer,
    column: IrValue,
    rows: IrValue,
    columns: IrValue,
    accumulates: IrValue,
) -> None:
    def store_row(i: int, count: IrValue | None, adds: bool) -> None:
        for j, total in enumerate(sums[i]):
            target, lanes = targets[i].pointer(e.real) + column + j * e.lanes, count if j == len(sums[i]) - 1 else None
            target.store(total + target.load(lanes) if adds else total, lanes)

    for is_whole in e.cases(columns >= len(sums[0]) * e.lanes):
        count = None if is_whole else columns % e.lanes
        for adds in e.cases(accumulates.differs(0)):
            for i in range(len(sums) - 1):
                store_row(i, count, adds)
            with e.when(rows >= len(sums)):
                store_row(len(sums) - 1, count, adds)


DOT_COLUMNS = 8


def dots(e: Emitter) -> None:
    """For so few rows that packing would not pay, where `a` and `b` are both contiguous along k.

    Arguments: rows, columns, depth, whether to add to `out`; a, b, out; a's offsets by i, b's by j, and out's by i.
    """
    rows, columns, depth, accumulates = e.words(4)
    a, b, out = e.arrays(3)
    a_by_row, b_by_column, out_by_row = e.arrays(3, WORD)
    for column in e.range(columns, step=DOT_COLUMNS):
        sources = [b + b_by_column[(column + j).at_most(columns - 1)] for j in range(DOT_COLUMNS)]
        for row in e.range(rows):
            sums, first = [e.variable(e.zeros) for _ in sources], a + a_by_row[row]
            for k, count in e.vectors(depth):
                factor = (first + k).load(count)
                for total, source in zip(sums, sources, strict=True):
                    total.value = e.math("fmuladd", factor, (source + k).load(count), total.value)
            target = out + out_by_row[row] + column
            for j, total in enumerate(sums):
                with e.when(column + j < columns):
                    result = total.value.fold(operator.add)
                    target[j] = accumulates.differs(0).select(result + target[j], result)

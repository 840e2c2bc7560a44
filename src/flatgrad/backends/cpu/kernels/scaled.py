"""Operands of products as scaled 16-bit integers, of which AVX2 multiplies and adds twice as many as of floats.

A plain scaled product rounds small features away beside large ones. So within a block of `DEPTH` values of k, each
column of `b` is divided by its largest value, and then each row k likewise. Column k of `a` takes the latter factor.

Then each row of `a` is scaled to the norm `_NORM_OF_A`, and each column of `b` to at most `_NORM_OF_B`. By the
Cauchy-Schwarz inequality no sum overflows 32 bits. A value that is not finite spoils its scale, and so its results.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from flatgrad.backends.cpu.emitter import INT32, Emitter, IrValue, Pointer, transposed

DEPTH = 256
_NORM_OF_A, _NORM_OF_B = 32700.0, 65000.0
_TINY = 1e-30
_LEAST_NORM = 1e-17
"""Below it, squares that were flushed to zero could be a real part of a norm."""
_HALF = ir.IntType(16)


def extra_size(columns: int, depth: int, lanes: int) -> int:
    """The room that `quantize` needs behind the panels of so many columns, padded to whole panels."""
    return columns + depth + 2 * lanes


def _factors(e: Emitter, panels: Pointer, columns: IrValue, depth: IrValue, width: int) -> tuple[Pointer, Pointer]:
    """The scale of each column, and the factor on each column of `a`."""
    padded = (columns + (width - 1)) & -width
    scales = panels + padded * depth
    return scales, scales + padded


def _size(x: IrValue) -> IrValue:
    return x.e.math("fabs", x)


def _greater(known: IrValue, new: IrValue) -> IrValue:
    """A NaN in `new` is passed over, so that it reaches no other column's results."""
    return (new > known).select(new, known)


def _greater_bits(known: IrValue, new: IrValue) -> IrValue:
    """Of sizes, where a NaN counts as the greatest."""
    words = known.e.vector_type(INT32)
    return known.cast("bitcast", words).at_least(new.cast("bitcast", words)).cast("bitcast", known.type)


def _whole(x: IrValue) -> IrValue:
    return x.e.intrinsic("x86.avx.cvt.ps2dq.256", x.e.vector_type(INT32), x)


def quantize(e: Emitter, width: int) -> None:
    """Arguments: columns, depth; packed panels of floats. The first half of each becomes pairs of integers."""
    columns, depth = e.words(2)
    (panels,) = e.arrays(1)
    scales, balance = _factors(e, panels, columns, depth, width)
    peaks, inverse = e.stack(e.real, DEPTH * e.lanes), e.stack(e.real, DEPTH)
    one, tiny, vectors = e.constant(1, e.vector), e.constant(_TINY, e.vector), range(0, width, e.lanes)
    largest = (e.constant(_NORM_OF_B, e.vector) / e.math("sqrt", depth.cast("sitofp", e.real).splat())).at_most(
        _NORM_OF_A
    )

    for gap in e.range(-columns & (width - 1) & -e.lanes, step=e.lanes):  # what packing has left unwritten
        for k in e.range(depth):
            (scales + ((k + 1 - depth) * width - e.lanes - gap)).store(e.zeros)
    for k in e.range(depth):
        (peaks + k * e.lanes).store(tiny)
    for column in e.range(columns, step=width):
        panel = panels + column * depth
        tops = [e.variable(tiny) for _ in vectors]
        for k in e.range(depth):
            for lane, top in zip(vectors, tops, strict=True):
                top.value = _greater_bits(top.value, _size((panel + k * width + lane).load()))
        factors = [one / top.value for top in tops]
        for lane, top in zip(vectors, tops, strict=True):
            (scales + column + lane).store(top.value / largest)
        for k in e.range(depth):
            sizes = (_size((panel + k * width + lane).load()) * x for lane, x in zip(vectors, factors, strict=True))
            (peaks + k * e.lanes).store(reduce(_greater, sizes, (peaks + k * e.lanes).load()))
    for k in e.range(depth, step=e.lanes):
        rows = [(peaks + (k + lane).at_most(depth - 1) * e.lanes).load() for lane in range(e.lanes)]
        (balance + k).store(row_peaks := reduce(_greater, transposed(rows)))
        (inverse + k).store(one / row_peaks)
    for lane in (0, e.lanes):
        (balance + depth + lane).store(e.zeros)

    for column in e.range(columns, step=width):
        panel, factors = panels + column * depth, [one / (scales + column + lane).load() for lane in vectors]

        def integers(k: IrValue, panel: Pointer = panel, factors: list[IrValue] = factors) -> list[IrValue]:
            values = ((panel + k * width + lane).load() for lane in vectors)
            return [_whole(x * factor * inverse[k].splat()) for x, factor in zip(values, factors, strict=True)]

        for term in e.range(depth // 2):
            for lane, first, second in zip(vectors, integers(2 * term), integers(2 * term + 1), strict=True):
                (panel + term * width + lane).store((first & 0xFFFF | second << 16).cast("bitcast", e.vector))
        with e.when((depth & 1).differs(0)):
            for lane, last in zip(vectors, integers(depth - 1), strict=True):
                (panel + depth // 2 * width + lane).store((last & 0xFFFF).cast("bitcast", e.vector))


class ScaledStrips:
    """The rows of `a` that a tile uses, as pairs of integers on the stack. Sums have the type of floats until `finish`.

    Its arguments, for a copy along k, are the length of the contiguous runs of k, and that of the first one.
    """

    def __init__(
        self,
        e: Emitter,
        is_across: IrValue,
        a_by_k: Pointer,
        block: tuple[Pointer, IrValue, IrValue],
        rows: int,
        width: int,
    ) -> None:
        _, _, depth = block
        self._e, self._is_across, self._a_by_k, self._depth = e, is_across, a_by_k, depth
        self.terms = (depth + 1) // 2
        self._run, self._first_run = e.words(2)
        self._column_scales, self._balance = _factors(e, *block, width)
        self._pitch = DEPTH + 4 * e.lanes
        self._copy, self._row_scales = e.stack(e.real, self._pitch * rows), e.stack(e.real, rows)

    def offset(self, term: IrValue) -> IrValue:
        return term

    def multiply_add(self, a: IrValue, b: IrValue, total: IrValue) -> IrValue:
        e = self._e
        words, halves = e.vector_type(INT32), ir.VectorType(_HALF, 2 * e.lanes)
        products = e.intrinsic("x86.avx2.pmadd.wd", words, a.cast("bitcast", halves), b.cast("bitcast", halves))
        return (total.cast("bitcast", words) + products).cast("bitcast", e.vector)

    def finish(self, sums: Sequence[Sequence[IrValue]], column: IrValue) -> list[list[IrValue]]:
        e = self._e
        return [
            [
                total.cast("bitcast", e.vector_type(INT32)).cast("sitofp", e.vector)
                * self._row_scales[i].splat()
                * (self._column_scales + column + j * e.lanes).load()
                for j, total in enumerate(row)
            ]
            for i, row in enumerate(sums)
        ]

    def take(self, sources: Sequence[Pointer], height: IrValue) -> list[Pointer]:
        e, copies = self._e, [self._copy + self._pitch * i for i in range(len(sources))]
        for is_across in e.cases(self._is_across):
            self._copy_across(sources, copies, height) if is_across else self._copy_along(sources, copies)
        for copy in copies:
            for lane in (0, e.lanes):
                (copy + self._depth + lane).store(e.zeros)

        def balanced(copy: Pointer, k: IrValue) -> IrValue:
            return (copy + k).load() * (self._balance + k).load()

        squares = [e.variable(e.zeros) for _ in copies]
        for k in e.range(self._depth, step=e.lanes):
            for total, x in zip(squares, (balanced(copy, k) for copy in copies), strict=True):
                total.value = e.math("fmuladd", x, x, total.value)
        sums = reduce(operator.add, transposed([*(total.value for total in squares), *[e.zeros] * e.lanes][: e.lanes]))
        scales = e.math("sqrt", sums).at_least(_LEAST_NORM) * (1 / _NORM_OF_A)
        factors = e.constant(1, e.vector) / scales
        for i in range(len(copies)):
            self._row_scales[i] = scales[i]
        for k in e.range(self._depth, step=2 * e.lanes):
            for i, copy in enumerate(copies):
                halves = [_whole(balanced(copy, at) * factors[i].splat()) for at in (k, k + e.lanes)]
                packed = e.intrinsic("x86.avx2.packssdw", ir.VectorType(_HALF, 2 * e.lanes), *halves)
                (copy + k // 2).store(packed.cast("bitcast", e.vector).shuffle([0, 1, 4, 5, 2, 3, 6, 7]))
        return copies

    def _copy_across(self, sources: Sequence[Pointer], copies: Sequence[Pointer], height: IrValue) -> None:
        e = self._e
        gaps = [source.address - sources[0].address for source in sources]
        in_line = [gap.equals((height - 1).at_most(i) * e.dtype.itemsize) for i, gap in enumerate(gaps)]
        for is_contiguous in e.cases(reduce(operator.and_, in_line)):
            for k in e.range(self._depth, step=e.lanes):
                offsets = [self._a_by_k[(k + lane).at_most(self._depth - 1)] for lane in range(e.lanes)]
                if is_contiguous:
                    rows = transposed([(sources[0] + offset).load(height) for offset in offsets])
                    for offset in offsets:
                        (sources[0] + offset + 2 * e.lanes).prefetch()
                else:
                    rows = [source.gather(offsets) for source in sources]
                for copy, row in zip(copies, rows, strict=False):
                    (copy + k).store(row)

    def _copy_along(self, sources: Sequence[Pointer], copies: Sequence[Pointer]) -> None:
        """Whole vectors are stored in rising order, so what reaches past a run is overwritten by the next."""
        e, depth = self._e, self._depth
        start, stop = e.variable(0), e.variable(self._first_run.at_most(depth))
        with e.repeat(lambda: start.value < depth):
            first = self._a_by_k[start.value]
            for k, count in e.vectors(stop.value - start.value):
                for copy, source in zip(copies, sources, strict=True):
                    (copy + start.value + k).store((source + first + k).load(count))
            start.value = stop.value
            stop.value = (stop.value + self._run).at_most(depth)

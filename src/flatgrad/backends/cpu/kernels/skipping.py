"""A matrix product that skips the zeros of `a`. It reads the panels of `product.pack`, and sums one row at a time."""

from llvmlite import ir

from flatgrad.backends.cpu.emitter import BIT, WORD, Emitter, IrValue, Pointer
from flatgrad.backends.cpu.kernels.product import Tile, store_tile

DEPTH = 64
"""The most values of k in one call: a word has a bit for each."""

VECTORS = 8
"""So many sums hide the latency of a multiply-add, and their panels stay in the first-level cache."""


def multiply(e: Emitter) -> None:
    """Arguments: rows, columns, depth, whether to add to `out`, whether `a` is contiguous along i (if not, it is along
    each vector of k); a, the panels, out; a's offsets by i and by k, and out's by i.
    """
    rows, columns, depth, accumulates, is_across = e.words(5)
    a, panels, out = e.arrays(3)
    a_by_row, a_by_k, out_by_row = e.arrays(3, WORD)
    per_panel, masks, target = Tile.of(e.target).vectors, e.stack(WORD, e.lanes), e.stack(WORD, 1)
    width = per_panel * e.lanes
    for column in e.range(columns, step=VECTORS * e.lanes):
        for top in e.range(rows, step=e.lanes):
            height = (rows - top).at_most(e.lanes)
            for across in e.cases(is_across.differs(0)):
                (_mark_across if across else _mark_along)(e, masks, a, a_by_row + top, height, a_by_k, depth)
            for vectors in e.switch((columns - column + e.lanes - 1) // e.lanes, range(1, VECTORS + 1)):
                starts = [panels + (column + first * e.lanes) * depth for first in range(0, vectors, per_panel)]
                for i in e.range(height):
                    row, mask = a + a_by_row[top + i], e.variable(masks[i])
                    sums = [e.variable(e.zeros) for _ in range(vectors)]
                    with e.repeat(lambda mask=mask: mask.value.differs(0)):  # type: ignore[misc]
                        k = e.intrinsic("cttz.i64", WORD, mask.value, e.constant(1, BIT))
                        mask.value &= mask.value - 1
                        scalar = row[a_by_k[k]].splat()
                        for j, total in enumerate(sums):
                            factor = (starts[j // per_panel] + k * width + j % per_panel * e.lanes).load()
                            total.value = e.math("fmuladd", scalar, factor, total.value)
                    target[0] = (out + out_by_row[top + i]).address
                    totals = [[total.value for total in sums]]
                    store_tile(e, totals, target, column, e.word(1), columns - column, accumulates)


def _mark_across(
    e: Emitter, masks: Pointer, a: Pointer, by_row: Pointer, rows: IrValue, by_k: Pointer, depth: IrValue
) -> None:
    """Set bit k of a row's mask where its value is not zero."""
    bits = e.variable(e.word(0).splat())
    for k in e.range(depth):
        is_set = (a + by_row[0] + by_k[k]).load(rows).differs(0)
        bits.value = is_set.select(bits.value | (e.word(1) << k).splat(), bits.value)
    masks.store(bits.value)


def _mark_along(
    e: Emitter, masks: Pointer, a: Pointer, by_row: Pointer, rows: IrValue, by_k: Pointer, depth: IrValue
) -> None:
    for i in e.range(rows):
        bits = e.variable(0)
        for k, count in e.vectors(depth):
            is_set = (a + by_row[i] + by_k[k]).load(count).differs(0)
            bits.value |= is_set.cast("bitcast", ir.IntType(e.lanes)).cast("zext", WORD) << k
        masks[i] = bits.value

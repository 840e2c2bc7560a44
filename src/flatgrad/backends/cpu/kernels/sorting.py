"""Kernels that walk along rows: sorting, and cumulative sums."""

import numpy as np
from llvmlite import ir

from flatgrad.backends.cpu.emitter import WORD, Emitter, IrValue, Pointer, element_type

_LARGEST = 2**63 - 1


def scratch_words(capacity: int) -> int:
    """Two buffers of keys and their indices. A merge looks one pair beyond its end."""
    return 4 * capacity + 2


def _widened(x: IrValue, dtype: np.dtype) -> IrValue:
    return x.cast("sext" if dtype.kind == "i" else "zext", WORD)


def _key(x: IrValue, dtype: np.dtype) -> IrValue:
    """A word in the same order. Both zeros are equal, and NaN is the largest."""
    if dtype.kind != "f":
        return _widened(x, dtype)
    width = 8 * dtype.itemsize
    bits = x.cast("bitcast", ir.IntType(width)).cast("sext", WORD)
    return x.differs(x).select(_LARGEST, (bits < 0).select(-(bits & (2 ** (width - 1) - 1)), bits))


def sort(e: Emitter, dtype: np.dtype) -> None:
    """Arguments: the numbers of rows, of keys in each, of indices wanted, and of keys sorted at once; -1 to descend or
    else 0; the strides of the keys; the keys, the row-major indices, and scratch.

    A merge sort. Once the best so far are known, only keys that beat the last of them are collected for the next
    sort, so that top-k takes one comparison for most keys.
    """
    rows, count, wanted, capacity, inversion, row_stride, step = e.words(7)
    (keys,), (order, scratch) = e.arrays(1, element_type(dtype)), e.arrays(2, WORD)
    for row in e.range(rows):
        seen, filled, bar, side = (e.variable(0) for _ in range(4))
        with e.repeat(lambda seen=seen: seen.value < count):  # type: ignore[misc]
            pairs = scratch + side.value
            with e.repeat(lambda seen=seen, filled=filled: (seen.value < count) & (filled.value < capacity)):  # type: ignore[misc]
                key = _key(keys[row * row_stride + seen.value * step], dtype) ^ inversion
                with e.when((key < bar.value) | (seen.value < capacity)):
                    pairs[2 * filled.value], pairs[2 * filled.value + 1] = key, seen.value
                    filled.value += 1
                seen.value += 1
            width = e.variable(1)
            with e.repeat(lambda width=width, filled=filled: width.value < filled.value):  # type: ignore[misc]
                source, side.value = scratch + side.value, 2 * capacity - side.value
                _merge_runs(e, source, scratch + side.value, filled.value, width.value)
                width.value *= 2
            filled.value = wanted
            bar.value = scratch[side.value + 2 * (wanted - 1)]
        for i in e.range(wanted):
            order[row * wanted + i] = scratch[side.value + 2 * i + 1]


def _merge_runs(e: Emitter, source: Pointer, target: Pointer, count: IrValue, width: IrValue) -> None:
    """Merge sorted runs of `width` pairs in twos. No branch depends on the keys, and on a tie the left is first."""
    left = e.variable(0)
    with e.repeat(lambda: left.value < count):
        middle, end = ((left.value + width * runs).at_most(count) for runs in (1, 2))
        right = e.variable(middle)
        for place in e.range(end, start=left.value):
            a, b = left.value, right.value
            is_right = (b < end) & ((a >= middle) | (source[2 * b] < source[2 * a]))
            chosen, taken = source + 2 * is_right.select(b, a), is_right.cast("zext", WORD)
            target[2 * place], target[2 * place + 1] = chosen[0], chosen[1]
            left.value, right.value = a + 1 - taken, b + taken
        left.value = end


def cumulative_sum(e: Emitter, dtype: np.dtype) -> None:
    """Arguments: the numbers of rows and columns, the strides of the values and of the totals, and those two."""
    rows, count, row_stride, step, total_stride, total_step = e.words(6)
    values, totals = e.arrays(2, element := element_type(dtype))
    is_float = dtype.kind == "f"
    for row in e.range(rows):
        total = e.variable(e.constant(0, ir.DoubleType() if is_float else WORD))
        for i in e.range(count):
            value = values[row * row_stride + i * step]
            total.value += value.cast("fpext", ir.DoubleType()) if is_float else _widened(value, dtype)
            totals[row * total_stride + i * total_step] = total.value.cast("fptrunc" if is_float else "trunc", element)

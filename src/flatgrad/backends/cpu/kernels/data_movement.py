"""Kernels that move or make numbers: batches in and out, table lookups, random draws and the stop test."""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir

from flatgrad.backends.cpu.emitter import BIT, BYTE, INT32, WORD, Emitter, IrValue, Pointer, element_type
from flatgrad.core.program import Random

_PREFETCH_ROWS = 4
_INDICES_AT_ONCE = 4096


def copy_rows(e: Emitter, is_store: bool) -> None:
    """Arguments: the first and the end row, the rows per step, the bytes per row; the tensor; the step number's
    address; the port, which holds the addresses of the feed's rows and of their order, or 0.
    """
    first, end, batch, row_bytes = e.words(4)
    (tensor,) = e.arrays(1, BYTE)
    step, port = e.arrays(2, WORD)
    feed, order, done = port[0].pointer(BYTE), port[1], step[0] * batch

    def copy(row: IrValue, feed_row: IrValue, count: IrValue | int) -> None:
        ends = [tensor + row * row_bytes, feed + feed_row * row_bytes]
        e.intrinsic(
            "memcpy.p0.p0.i64",
            ir.VoidType(),
            *(ends[::-1] if is_store else ends),
            row_bytes * count,
            e.constant(0, BIT),
        )

    for in_order in e.cases(order.equals(0)):
        if in_order:
            copy(first, done + first, end - first)
        else:
            chosen = order.pointer(WORD) + done
            for row in e.range(end, start=first):
                (feed + chosen[(row + _PREFETCH_ROWS).at_most(end - 1)] * row_bytes).prefetch()
                copy(row, chosen[row], 1)


def lookup(e: Emitter, scatters: bool, how: str, index_type: np.dtype, dtype: np.dtype) -> None:
    """Arguments: the numbers of indices, columns and entries; the strides of indices, rows and table; those three."""
    count, columns, limit, index_stride, row_stride, row_step, table_stride, table_step = e.words(8)
    (indices,), (rows, table) = e.arrays(1, element_type(index_type)), e.arrays(2, element_type(dtype))

    def joined(new: IrValue, old: Callable[[], IrValue]) -> IrValue:
        if not scatters or how == "set":
            return new
        if dtype.kind == "b":
            return new | old()
        if how == "sum":
            return new + old()
        if dtype.kind == "u":  # comparisons are signed
            return (new ^ -128).at_least(old() ^ -128) ^ -128
        return new.differs(new).select(new, old().at_least(new))

    def entry_of(i: IrValue) -> IrValue:
        index = indices[i * index_stride]
        if index.is_float:
            index = (index > 0).select(index, 0).at_most(2.0**62).cast("fptosi", WORD)
        index = index.cast("sext" if index_type.kind == "i" else "zext", WORD)
        return index.at_least(0).at_most(limit - 1) * table_stride

    def ends(row: Pointer, entry: Pointer) -> tuple[Pointer, Pointer]:
        return (row, entry) if scatters else (entry, row)

    entries = e.stack(WORD, _INDICES_AT_ONCE)
    for is_contiguous in e.cases(row_step.equals(1) & table_step.equals(1) & (columns > 1)):
        if is_contiguous:
            for i in e.range(count):
                source, target = ends(rows + i * row_stride, table + entry_of(i))
                for at, lanes in e.vectors(columns):
                    found = (source + at).load(lanes)
                    (target + at).store(joined(found, partial((target + at).load, lanes)), lanes)
            continue
        for first in e.range(count, step=_INDICES_AT_ONCE):
            size = (count - first).at_most(_INDICES_AT_ONCE)
            for i in e.range(size):
                entries[i] = entry_of(first + i)
            for j in e.range(columns):  # DL4J's tables are column-major, and one column stays in the cache
                ahead = (j + 1 < columns).select(table_step, 0)
                own_rows, column = rows + first * row_stride + j * row_step, table + j * table_step
                for i in e.range(size):
                    source, target = ends(own_rows + i * row_stride, entry := column + entries[i])
                    (entry + ahead).prefetch()
                    target[0] = joined(source[0], partial(target.__getitem__, 0))


def random(e: Emitter, key_type: np.dtype) -> None:
    """Arguments: the first and the end element, the salt; the output, the key. See `Random` for the formula."""
    first, end, salt = e.words(3)
    (out,), (key,) = e.arrays(1), e.arrays(1, element_type(key_type))
    whole = "fptosi" if key_type.kind == "f" else "sext"
    shift, mask = ((key[i].cast(whole, WORD) * 256 + salt * i).cast("trunc", INT32).splat() for i in range(2))

    def mix(x: IrValue) -> IrValue:
        for distance, factor in Random.MIX_ROUNDS:
            x = (x ^ (x >> distance)) * factor
        return x

    for at, count in e.vectors(end - first):
        bits = mix(mix(e.lane_numbers() + (first + at).cast("trunc", INT32).splat() + shift) ^ mask)
        (out + first + at).store(((bits >> 9).cast("sitofp", e.vector) + 0.5) * 2.0**-23, count)


def skip(e: Emitter) -> None:
    """Stands in for a call that has no work at the sizes that are bound."""


def stop(e: Emitter, dtype: np.dtype) -> None:
    """Argument: the flag. A kernel that returns anything but 0 ends the run."""
    (flag,) = e.arrays(1, element_type(dtype))
    with e.when(flag[0].differs(0)):
        e.leave(1)


def tick(e: Emitter) -> None:
    """Arguments: the address of the last reading of the processor's clock, and of a total to add the time since to."""
    last, total = e.arrays(2, WORD)
    now = e.intrinsic("readcyclecounter", WORD)
    total[0] += now - last[0]
    last[0] = now

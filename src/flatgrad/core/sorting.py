"""Operations that depend on order: sorting, binary search, cumulative sums, and the maximum of each group of rows."""

import math

import numpy as np

from flatgrad.core.dtypes import INT64, lowest_value
from flatgrad.core.expr import Expr, as_expr, maximum, minimum, where
from flatgrad.core.ops import Ops
from flatgrad.core.program import CumulativeSum, Lookup, Sort
from flatgrad.core.sizes import highest
from flatgrad.core.tensor import Tensor


def _lines(ops: Ops, x: Tensor) -> Tensor:
    return ops.reshape(x, math.prod(x.shape[:-1]), x.shape[-1])


def argsort(ops: Ops, x: Tensor, count: int, *, descending: bool = False) -> Tensor:
    """The indices of the first `count` values along the last axis. Ties keep their order, and NaN is the largest."""
    keys = _lines(ops, x)
    order = ops.empty((keys.shape[0], count), dtype=INT64)
    if order.size:
        ops.record(Sort(order, keys, descending))
    return order.reshape(*x.shape[:-1], count)


def searchsorted(ops: Ops, edges: Tensor, x: Tensor, *, right: bool = False) -> Expr:
    """How many `edges` lie below each value or, with `right`, not above it. A NaN lies above all.

    The edges are one ascending vector, or one for each line of `x` along its last axis. All values take each step of a
    binary search together.
    """
    count, table = edges.shape[-1], ops.reshape(edges, edges.size, 1)
    starts = None
    if edges.ndim > 1:
        starts = ops.compute(ops.arange(math.prod(edges.shape[:-1]), INT64) * count).reshape(*edges.shape[:-1], 1)
    found = as_expr(0)
    for bit in reversed(range(highest(count).bit_length())):
        tried = minimum(found + (1 << bit), count)
        place = ops.assign(ops.empty(x.shape, dtype=INT64), tried - 1 if starts is None else starts + tried - 1)
        edge = ops.take(table, place)[..., 0]
        found = ops.assign(ops.empty(x.shape, dtype=INT64), where(edge > x if right else edge >= x, found, tried))
    return found


def cumsum(ops: Ops, x: Tensor) -> Tensor:
    """Along the last axis, in the type of `x`."""
    start, values = len(ops.tape), _lines(ops, x)
    totals = ops.empty(x.shape, dtype=x.dtype)
    if x.size:
        ops.record(CumulativeSum(totals.reshape(*values.shape), values))
        ops.custom_vjp(start, [totals], [x], lambda dy: [cumsum(ops, _held(ops, dy, totals).flip(-1)).flip(-1)])
    return totals


def scatter_max(ops: Ops, rows: Tensor, indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A table of `count` rows, each the maximum of the `rows` that have its index, and how many of them tie for it.

    Ties share the gradient. A NaN is passed on, with no ties.
    """
    start = len(ops.tape)
    peaks = ops.assign(ops.empty((count, rows.shape[1]), dtype=rows.dtype), lowest_value(rows.dtype))
    ops.record(Lookup(rows, peaks, indices, scatter=True, combine="max"))
    is_peak = ops.compute(rows == ops.take(peaks, indices), np.result_type(rows.dtype, np.float32))
    ties = ops.scatter(is_peak, indices, count)

    def backward(dy: Expr) -> list[Expr]:
        return [where(is_peak, ops.take(_held(ops, dy / maximum(ties, 1), peaks), indices), 0)]

    ops.custom_vjp(start, [peaks], [rows], backward)
    return peaks, ties


def _held(ops: Ops, gradient: Expr, like: Tensor) -> Tensor:
    if isinstance(gradient, Tensor) and gradient.dtype == like.dtype:
        return gradient.broadcast_to(like.shape)
    return ops.assign(ops.empty(like.shape, dtype=like.dtype), gradient)

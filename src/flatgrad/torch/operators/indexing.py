"""Gathering and scattering. Each is a lookup of rows in a table, at indices that the program has checked."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from flatgrad.core.aliasing import collapsed
from flatgrad.core.dtypes import INT64, cast
from flatgrad.core.expr import Call, Expr, Sloped, maximum, where, with_slope
from flatgrad.core.program import Lookup
from flatgrad.core.recorder import shape_of
from flatgrad.core.sorting import scatter_max
from flatgrad.core.tensor import Tensor
from flatgrad.errors import UnsupportedError
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators.reductions import upwards

aten = torch.ops.aten


def _row_numbers(cx: Lowering, indices: Sequence[Expr], sizes: Sequence[int]) -> Tensor:
    number = indices[0] if len(indices) == 1 else cast(indices[0], INT64)
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        number = number * size + index
    if not isinstance(number, Tensor):
        number = cx.ops.assign(cx.ops.empty(shape_of(number), dtype=INT64), number)
    return cx.ops.reshape(number, number.size)


def _take(cx: Lowering, x: Tensor, indices: Sequence[Expr]) -> Tensor:
    """`x[indices]`, for indices into its first axes."""
    sizes, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    if not x.size:  # the result is empty too, or the check of the indices fails
        return cx.ops.constant(0, x.dtype).broadcast_to((*shape_of(*indices), *rest))
    table = cx.ops.reshape(x, math.prod(sizes), math.prod(rest))
    return cx.ops.take(table, _row_numbers(cx, indices, sizes)).reshape(*shape_of(*indices), *rest)


def _put(cx: Lowering, x: Tensor, indices: Sequence[Expr], values: Tensor, how: str, with_own: bool = True) -> Expr:
    """`x` after `values` have been combined into `x[indices]`. With "set", the last of equal indices wins.

    Args:
        how: "set", "sum", "mean", "amax" or "amin".
        with_own: Whether the old value takes part, where there is a new one.
    """
    ops, sizes, rest = cx.ops, x.shape[: len(indices)], x.shape[len(indices) :]
    numbers, count = _row_numbers(cx, indices, sizes), math.prod(sizes)
    values = cx.hold(values, x.dtype).broadcast_to((*shape_of(*indices), *rest))
    rows = ops.reshape(values, numbers.size, math.prod(rest))
    if how in ("amax", "amin"):
        return _put_extreme(cx, x, numbers, rows, 1 if how == "amax" else -1, with_own)
    sums = ops.scatter(rows, numbers, count).reshape(*x.shape)
    if how == "set":
        winners = ops.assign(ops.empty((count, 1), dtype=INT64), -1)
        ops.record(Lookup(ops.arange(numbers.size, INT64)[:, None], winners, numbers, scatter=True, combine="set"))
        is_written = winners.reshape(*sizes).with_rank(x.ndim) >= 0
        written = ops.take(rows, winners[:, 0]).reshape(*x.shape)
        return where(is_written, with_slope(written, sums, 1), x)  # in PyTorch, the losers get the gradient too
    is_zero = cx.is_zero(cx.node.args[0])
    total = x + sums if with_own and not is_zero else sums
    if how == "sum" and (with_own or is_zero):
        return total
    counts = ops.scatter(ops.constant([[1]], INT64), numbers, count).reshape(*sizes).with_rank(x.ndim)
    if how == "mean":
        shares = cx.hold(maximum(counts + int(with_own), 1), x.dtype if x.dtype.kind == "f" else INT64)
        total = total / shares if x.dtype.kind == "f" else Call("floor_divide", total, shares)
    return where(counts > 0, total, x)


def _put_extreme(cx: Lowering, x: Tensor, numbers: Tensor, rows: Tensor, sign: int, with_own: bool) -> Expr:
    """In PyTorch, an old value that equals the result takes a share of the gradient even if it takes no part."""
    count = x.size // rows.shape[1]
    peaks, ties = scatter_max(cx.ops, cx.hold(upwards(rows, sign)), numbers, count)
    new, ties = upwards(peaks.reshape(*x.shape), sign), ties.reshape(*x.shape)
    is_kept = (ties == 0) & (new == new)
    if with_own:
        is_kept = is_kept | (x > new if sign > 0 else x < new) | (x != x)
    if x.dtype.kind != "f":
        return where(is_kept, x, new)
    share = where(x == new, 1 / (ties + 1), 0)
    return where(is_kept, x, Sloped(new, new, 1 - share, x, share if with_own else 0))


def _as_rows(cx: Lowering, x: Tensor, dim: int, index: Tensor) -> tuple[list[int], list[Expr]]:
    """For `gather` and `scatter`: an order of the axes, and indices for the first of them.

    Along the others the index is only expanded, so they make up rows that move as a whole.
    """
    dim, index, full = dim % x.ndim, collapsed(index), index.shape
    free = [axis for axis in range(x.ndim) if axis != dim and index.shape[axis] == 1 and full[axis] == x.shape[axis]]
    indexed = [axis for axis in range(x.ndim) if axis not in free]
    shape = [full[axis] for axis in indexed]
    index = index.transpose(*indexed, *free)[(..., *[0] * len(free))].broadcast_to(shape)
    return indexed + free, [index if axis == dim else cx.positions(shape, i) for i, axis in enumerate(indexed)]


def _restored(cx: Lowering, result: Expr, order: Sequence[int]) -> Expr:
    """Undo a transposition."""
    return result if list(order) == sorted(order) else cx.hold(result, cx.dtype).transpose(*np.argsort(order))


def gathered(cx: Lowering, x: Tensor, dim: int, index: Tensor) -> Tensor:
    order, indices = _as_rows(cx, x, dim, index)
    return _take(cx, x.transpose(*order), indices).transpose(*np.argsort(order))


@lowers("gather")
def _gather(cx: Lowering, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    x, index = x.with_rank(max(x.ndim, 1)), index.with_rank(max(index.ndim, 1))
    cx.check_index(index, x.shape[dim])
    return gathered(cx, x, dim, index).reshape(*cx.result.shape)


@lowers("scatter scatter_add scatter_reduce")
def _scatter(
    cx: Lowering, x: Tensor, dim: int, index: Tensor, values: Any, reduce: str | None = None, include_self: bool = True
) -> Expr:
    how = "sum" if cx.node.name == "scatter_add" or reduce == "add" else reduce or "set"
    if how in ("multiply", "prod"):
        raise UnsupportedError(f"It does not know reduce={reduce!r}.")
    if not index.size:
        return x
    x, index = (each.with_rank(max(x.ndim, 1)) for each in (x, index))
    values = cx.hold(values, x.dtype)
    values = values[tuple(map(slice, index.shape))] if values.ndim else values.broadcast_to(index.shape)
    cx.check_index(index, x.shape[dim])
    order, indices = _as_rows(cx, x, dim, index)
    result = _restored(cx, _put(cx, x.transpose(*order), indices, values.transpose(*order), how, include_self), order)
    return result if cx.result.shape else cx.hold(result, x.dtype)[0]


@lowers("index_add")
def _index_add(cx: Lowering, x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Expr:
    if not values.size:
        return x
    x, values = (each.with_rank(max(x.ndim, 1)) for each in (x, values if alpha == 1 else cx.hold(values * alpha)))
    cx.check_index(index, x.shape[dim])
    order = [dim % x.ndim, *(axis for axis in range(x.ndim) if axis != dim % x.ndim)]
    result = _put(cx, x.transpose(*order), [index.with_rank(1)], values.transpose(*order), "sum")
    return _restored(cx, result, order) if cx.result.shape else cx.hold(result, x.dtype)[0]


@rewrites("index_reduce")
def _index_reduce(x: Any, dim: int, index: Any, values: Any, how: str, **options: Any) -> Any:
    spread = index.long().reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]).expand_as(values)
    return x.scatter_reduce(dim, spread, values, how, **options)


def _in_front(cx: Lowering, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[Expr], list[int]]:
    """The order of axes that has the indexed ones first, their indices, and the order that PyTorch gives the result."""
    axes, checked = [], []
    for axis, index in enumerate(indices):
        if index is not None:
            cx.check_index(index, x.shape[axis], wraps=True)
            axes.append(axis)
            checked.append(where(index < 0, cast(index, INT64) + x.shape[axis], index))
    rank, others = len(shape_of(*checked)), [axis for axis in range(x.ndim) if axis not in axes]
    before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rest = list(range(rank, rank + len(others)))
    return axes + others, checked, [*rest[:before], *range(rank), *rest[before:]]


@lowers("index _unsafe_index")
def _index(cx: Lowering, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    order, checked, outcome = _in_front(cx, x, indices)
    return _take(cx, x.transpose(*order), checked).transpose(*outcome)


@lowers("index_put _unsafe_index_put")
def _index_put(cx: Lowering, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Expr:
    if any(index is not None and not index.size for index in indices):
        return x
    order, checked, outcome = _in_front(cx, x, indices)
    while values.ndim > len(outcome):
        values = values[0]
    values = values[(None,) * (len(outcome) - values.ndim)].transpose(*np.argsort(outcome))
    return _restored(cx, _put(cx, x.transpose(*order), checked, values, "sum" if accumulate else "set"), order)


@lowers("index_select")
def _index_select(cx: Lowering, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = x.with_rank(max(x.ndim, 1))
    cx.check_index(index, x.shape[dim])
    rows = _take(cx, x.moveaxis(dim, 0), [index.with_rank(1)])
    return rows.moveaxis(0, dim).reshape(*cx.result.shape)


@lowers("embedding")
def _embedding(
    cx: Lowering, table: Tensor, index: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Expr:
    if by_frequency or sparse:
        raise UnsupportedError("Gradients are dense and unscaled. Leave out sparse and scale_grad_by_freq.")
    cx.check_index(index, table.shape[0])
    rows = _take(cx, table, [index])
    return rows if padding < 0 else with_slope(rows, rows, where(index[..., None] == padding, 0, 1))


@rewrites("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(table: Any, index: Any, starts: Any, by_frequency: bool = False, mode: int = 0, *rest: Any) -> Any:
    sparse, weights, has_end, padding = rest + (False, None, False, -1)[len(rest) :]
    count, places = starts.shape[0] - has_end, torch.arange(index.shape[0])
    is_sound = (starts[0] == 0) & (starts[-1] <= index.shape[0]) & (starts[1:] >= starts[:-1]).all()
    torch._assert_async(is_sound, "the offsets must start at 0, and ascend within the input.")
    bags = torch.searchsorted(starts[1:].long(), places, right=True)
    bags = torch.where(index == padding, count, bags)  # one more bag takes what belongs to none
    rows = aten.embedding(table, index, -1, by_frequency, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    empty, sizes = (
        table.new_zeros(count + 1, table.shape[1]),
        places.new_zeros(count + 1).index_add(0, bags, places * 0 + 1),
    )
    result = empty.index_add(0, bags, rows) / (sizes.clamp(min=1)[:, None] if mode == 1 else 1)
    if mode == 2:
        result = empty.scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax", include_self=False)
    return result[:count].clone(), bags, sizes, sizes.clone()


@rewrites("bincount")
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """With a `minlength` that is long enough, one program serves all batches."""
    count = int((x.max().long() + 1).clamp(min=minlength))
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(count).index_add(0, x.long(), weights)


@lowers("one_hot")
def _one_hot(cx: Lowering, index: Tensor, num_classes: int = -1) -> Expr:
    if num_classes < 0:
        raise UnsupportedError("Without num_classes, its shape depends on the data. Give num_classes.")
    cx.check_index(index, num_classes)
    return index[..., None] == cx.ops.arange(num_classes, INT64)

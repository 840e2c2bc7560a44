"""Gathering and scattering. Each is a lookup of rows in a table, at indices that the program has checked."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from flatgrad.core.dtypes import INT64, cast
from flatgrad.core.expr import Expr, stop_gradient, where, with_slope
from flatgrad.core.program import Lookup
from flatgrad.core.recorder import shape_of
from flatgrad.core.tensor import Tensor
from flatgrad.errors import UnsupportedError
from flatgrad.torch.lowering import Lowering, lowers, rewrites

aten = torch.ops.aten


def positions(cx: Lowering, shape: Sequence[int], axis: int) -> Tensor:
    """Each element's index along an axis, shaped to broadcast."""
    return cx.ops.arange(shape[axis], INT64).reshape(*(n if i == axis % len(shape) else 1 for i, n in enumerate(shape)))


def _checked(cx: Lowering, index: Expr, size: int, *, wraps: bool = False) -> Expr:
    low = -size if wraps else 0
    cx.forbid(~((index >= low) & (index < size)), f"an index lies outside {low} to {size - 1}. Nothing was updated.")
    return where(index < 0, index + size, index) if wraps else index


def _row_numbers(cx: Lowering, indices: Sequence[Expr], sizes: Sequence[int]) -> Tensor:
    number = indices[0] if len(indices) == 1 else cast(indices[0], INT64)
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        number = number * size + index
    return cx.ops.reshape(
        number if isinstance(number, Tensor) else cx.ops.assign(cx.ops.empty(shape_of(number), dtype=INT64), number), -1
    )


def _take(cx: Lowering, x: Tensor, indices: Sequence[Expr]) -> Tensor:
    """`x[indices]`, for indices into its first axes."""
    sizes, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    table = cx.ops.reshape(x, math.prod(sizes), -1)
    return cx.ops.take(table, _row_numbers(cx, indices, sizes)).reshape(*shape_of(*indices), *rest)


def _put(cx: Lowering, x: Tensor, indices: Sequence[Expr], values: Tensor, *, adds: bool) -> Expr:
    """`x` after `x[indices] += values` or, with the last of equal indices winning, `x[indices] = values`."""
    ops, sizes, rest = cx.ops, x.shape[: len(indices)], x.shape[len(indices) :]
    numbers, count = _row_numbers(cx, indices, sizes), math.prod(sizes)
    rows = ops.reshape(cx.hold(values, x.dtype).broadcast_to((*shape_of(*indices), *rest)), numbers.size, -1)
    sums = ops.scatter(rows, numbers, count).reshape(*x.shape)
    if adds:
        return x + sums
    winners = ops.assign(ops.empty((count, 1), dtype=INT64), -1)
    ops.record(Lookup(ops.arange(numbers.size, INT64)[:, None], winners, numbers, scatter=True, combine="set"))
    is_written = winners.reshape(*sizes).with_rank(x.ndim) >= 0
    written = ops.take(rows, winners[:, 0]).reshape(*x.shape)
    return where(is_written, with_slope(written, sums, 1), x)  # in PyTorch, the losers get the gradient too


def _everywhere(cx: Lowering, x: Tensor, dim: int, index: Tensor) -> list[Expr]:
    """For `gather` and `scatter`: an index for each axis."""
    return [index if axis == dim % x.ndim else positions(cx, index.shape, axis) for axis in range(x.ndim)]


def gathered(cx: Lowering, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _take(cx, x, _everywhere(cx, x, dim, index))


@lowers("gather")
def _gather(cx: Lowering, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    x, index = x.with_rank(max(x.ndim, 1)), index.with_rank(max(index.ndim, 1))
    _checked(cx, index, x.shape[dim])
    return gathered(cx, x, dim, index).reshape(*cx.result.shape)


@lowers("scatter scatter_add")
def _scatter(cx: Lowering, x: Tensor, dim: int, index: Tensor, values: Any, reduce: str | None = None) -> Expr:
    if reduce not in (None, "add"):
        raise UnsupportedError(f"It does not know reduce={reduce!r}.")
    if not index.size:
        return x
    x, index, values = (t.with_rank(max(x.ndim, 1)) for t in (x, index, cx.hold(values, x.dtype)))
    _checked(cx, index, x.shape[dim])
    part, adds = values[tuple(map(slice, index.shape))], cx.node.name == "scatter_add" or reduce == "add"
    result = _put(cx, x, _everywhere(cx, x, dim, index), part, adds=adds)
    return result if cx.result.shape else cx.hold(result)[0]


@rewrites("scatter_reduce")
def _scatter_reduce(x: Any, dim: int, index: Any, values: Any, how: str, *, include_self: bool = True) -> Any:
    if how == "prod" or not x.ndim:
        return NotImplemented
    values, zeros = values[tuple(map(slice, index.shape))], torch.zeros_like(x)
    counts = zeros.scatter_add(dim, index, torch.ones_like(values))
    if how in ("sum", "mean"):
        sums = (x if include_self else zeros).scatter_add(dim, index, values)
        mode = None if x.is_floating_point() else "floor"
        result = sums if how == "sum" else sums.div((counts + include_self).clamp(min=1), rounding_mode=mode)
    else:  # each place of the result looks at all values of its line
        sign, lines, places = 1 if how == "amax" else -1, x.movedim(dim, -1), index.movedim(dim, -1)
        if lines.shape[:-1] != places.shape[:-1]:
            return NotImplemented
        is_own = places[..., None, :] == torch.arange(lines.shape[-1])[:, None]
        offers = torch.where(is_own, (sign * values).movedim(dim, -1)[..., None, :], -math.inf)
        offers = torch.cat([offers, sign * lines[..., None]], -1) if include_self else offers
        result = sign * offers.amax(-1).movedim(-1, dim)
    return torch.where(counts > 0, result, x).to(x.dtype)


@rewrites("index_reduce")
def _index_reduce(x: Any, dim: int, index: Any, values: Any, how: str, **options: Any) -> Any:
    spread = index.long().reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]).expand_as(values)
    return x.scatter_reduce(dim, spread, values, how, **options)


def _in_front(cx: Lowering, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[Expr], list[int]]:
    """The order of axes that has the indexed ones first, their indices, and the order that PyTorch gives the result."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    checked = [
        _checked(cx, index, x.shape[axis], wraps=True) for axis, index in enumerate(indices) if index is not None
    ]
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
    result = _put(cx, x.transpose(*order), checked, values, adds=accumulate)
    return result if order == sorted(order) else cx.hold(result).transpose(*np.argsort(order))


@lowers("index_select")
def _index_select(cx: Lowering, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = x.with_rank(max(x.ndim, 1))
    rows = _take(cx, x.moveaxis(dim, 0), [_checked(cx, index.reshape(-1), x.shape[dim])])
    return rows.moveaxis(0, dim).reshape(*cx.result.shape)


@lowers("embedding")
def _embedding(
    cx: Lowering, table: Tensor, index: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Expr:
    if by_frequency or sparse:
        raise UnsupportedError("Gradients are dense and unscaled. Leave out sparse and scale_grad_by_freq.")
    rows = _take(cx, table, [_checked(cx, index, table.shape[0])])
    return rows if padding < 0 else with_slope(rows, rows, where(index[..., None] == padding, 0, 1))


@rewrites("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(table: Any, index: Any, starts: Any, by_frequency: bool = False, mode: int = 0, *rest: Any) -> Any:
    sparse, weights, has_end, padding = rest + (False, None, False, -1)[len(rest) :]
    count, places = len(starts) - has_end, torch.arange(len(index))
    bags = (places[:, None] >= starts[1:]).sum(1)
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


@lowers("one_hot")
def _one_hot(cx: Lowering, index: Tensor, num_classes: int = -1) -> Expr:
    if num_classes < 0:
        raise UnsupportedError("Without num_classes, its shape depends on the data. Give num_classes.")
    return _checked(cx, stop_gradient(index[..., None]), num_classes) == cx.ops.arange(num_classes, INT64)


# Masks. The number of true elements is a shape, so a program holds for one count.


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_indices(indices: Sequence[Any]) -> list[Any]:
    return [part for index in indices for part in (index.nonzero().unbind(1) if _is_mask(index) else [index])]


@rewrites("nonzero")
def _nonzero(x: Any) -> Any:
    is_true = (x != 0).reshape(-1)
    count = int(is_true.sum())
    slots = torch.where(is_true, is_true.cumsum(0) - 1, count)
    places = slots.new_zeros(count + 1).scatter(0, slots, torch.arange(len(slots)))[:count]
    return torch.ones(x.shape).nonzero()[places]


@rewrites("index _unsafe_index")
def _masked_index(x: Any, indices: Sequence[Any]) -> Any:
    return aten.index(x, _as_indices(indices)) if any(map(_is_mask, indices)) else NotImplemented


@rewrites("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[places].reshape(x.shape), x)


@rewrites("diagonal_scatter")
def _diagonal_scatter(x: Any, values: Any, *settings: Any) -> Any:
    result = x.clone()
    result.diagonal(*settings).copy_(values)
    return result


@rewrites("masked_select")
def _masked_select(x: Any, mask: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index(x.reshape(-1), [mask.reshape(-1)])


@rewrites("index_put _unsafe_index_put _index_put_impl")
def _masked_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False, *_: Any) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    if len(indices) == 1 and (values.numel() == 1 or values.ndim <= x.ndim - indices[0].ndim):
        mask = indices[0].bool().reshape(*indices[0].shape, *[1] * (x.ndim - indices[0].ndim))
        values = values.reshape(()) if values.numel() == 1 else values
        return torch.where(mask, x + values if accumulate else values, x)
    return aten.index_put(x, _as_indices(indices), values, accumulate)

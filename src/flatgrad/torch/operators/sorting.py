"""Sorting, order statistics and search."""

from typing import Any

import torch

from flatgrad.core.dtypes import INT64
from flatgrad.core.expr import Call, Expr, maximum, where, with_slope
from flatgrad.core.sorting import argsort, searchsorted
from flatgrad.core.tensor import Tensor
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators.indexing import gathered
from flatgrad.torch.operators.reductions import total


def _lines(x: Tensor, dim: int) -> Tensor:
    return x.moveaxis(dim, -1) if x.ndim else x[None]


def _chosen(cx: Lowering, lines: Tensor, order: Tensor, dim: int) -> list[Tensor]:
    """The values at some places of each line, and those places, in the result's shape."""
    return [each.moveaxis(-1, dim).reshape(*cx.result.shape) for each in (gathered(cx, lines, -1, order), order)]


@lowers("sort")
def _sort(cx: Lowering, x: Tensor, dim: int = -1, descending: bool = False, **options: Any) -> list[Tensor]:
    return _topk(cx, x, _lines(x, dim).shape[-1], dim, descending)


@lowers("topk")
def _topk(cx: Lowering, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return _chosen(cx, lines := _lines(x, dim), argsort(cx.ops, lines, k, descending=largest), dim)


@lowers("kthvalue")
def _kthvalue(cx: Lowering, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _chosen(cx, lines := _lines(x, dim), argsort(cx.ops, lines, k)[..., -1:], dim)


@lowers("median nanmedian")
def _median(cx: Lowering, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values. `median` gives the first NaN, if there is one."""
    lines = cx.ops.reshape(x, x.size) if dim is None else _lines(x, dim)
    count = lines.shape[-1]
    numbers = total(cx, cx.converted(lines == lines, INT64), -1)
    rank: Expr = Call("right_shift", maximum(numbers - 1, 0), 1)
    if cx.node.name == "median":
        rank = where(numbers < count, numbers, rank)
    value, index = _chosen(cx, lines, gathered(cx, argsort(cx.ops, lines, count), -1, cx.hold(rank, INT64)), dim or 0)
    if dim is not None or not cx.result.dtype.is_floating_point:
        return value, index
    ties = (lines == value) | ((lines != lines) & (value != value))  # they share the gradient
    return with_slope(value, cx.hold(total(cx, where(ties, lines, 0), 0) / total(cx, ties, 0)).reshape(), 1)


@lowers("searchsorted")
def _searchsorted(cx: Lowering, edges: Tensor, x: Any, *, right: bool = False, **options: Any) -> Expr:
    if (sorter := options.get("sorter")) is not None:
        cx.check_index(sorter, edges.shape[-1])
        edges = gathered(cx, edges, -1, sorter)
    if not isinstance(x, Tensor):
        x = cx.hold(x, INT64 if isinstance(x, int) else edges.dtype if edges.dtype.kind == "f" else None)
    return searchsorted(cx.ops, edges, x, right=right or options.get("side") == "right")


@lowers("bucketize")
def _bucketize(cx: Lowering, x: Any, edges: Tensor, **options: Any) -> Expr:
    return _searchsorted(cx, edges, x, **options)


@rewrites("repeat_interleave")
def _repeated_indices(repeats: torch.Tensor, *, output_size: int | None = None) -> torch.Tensor:
    ends = repeats.cumsum(0)
    count = int(ends[-1]) if output_size is None else output_size
    torch._assert_async((repeats >= 0).all() & (ends[-1] == count), "repeats must be positive and sum to the size.")
    return torch.searchsorted(ends, torch.arange(count), right=True).to(repeats.dtype)

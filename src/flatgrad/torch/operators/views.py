"""Operators that arrange values: views, joins, padding, and the writes through views."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from flatgrad.core.expr import Expr, where
from flatgrad.core.recorder import shape_of
from flatgrad.core.sizes import are_static
from flatgrad.core.tensor import Storage, Tensor
from flatgrad.errors import UnsupportedError
from flatgrad.torch.graph import Geometry
from flatgrad.torch.lowering import Lowering, lowers, rewrites


def along(x: Tensor, axis: int, index: Any) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), index)]


@lowers("detach alias clone", "formulas")
def _same(cx: Lowering, x: Expr, **options: Any) -> Expr:
    return x


@lowers("view _unsafe_view _reshape_alias squeeze unsqueeze", "shaped formulas")
def _reshaped(cx: Lowering, x: Expr, *args: Any) -> Expr:
    if args and isinstance(args[0], torch.dtype):
        raise UnsupportedError("It reads the bits of one type as another.")
    shape = cx.result.shape
    if shape_of(x) == shape:
        return x
    held = x if isinstance(x, Tensor) else cx.empty_like(x, shape_of(x), cx.dtype)
    if held.try_reshape(*shape) is None:
        held = cx.empty(held.shape)
    return (held if held is x else cx.ops.assign(held, x)).reshape(*shape)


@rewrites("as_strided")
def _restrided(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Any:
    """Global pooling marks its result as channels last, by the strides of axes of size 1."""
    if offset is not None or tuple(shape) != x.shape:
        return NotImplemented
    return x if all(n == 1 or a == b for n, a, b in zip(shape, strides, x.stride(), strict=True)) else NotImplemented


@lowers("expand")
def _expand(cx: Lowering, x: Tensor, size: Any, implicit: bool = False) -> Tensor:
    return x.broadcast_to(cx.result.shape)


@lowers("permute")
def _permute(cx: Lowering, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.transpose(*axes)


@lowers("transpose t")
def _transpose(cx: Lowering, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return x.transpose(*axes)


@lowers("slice")
def _slice(cx: Lowering, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return along(x, dim, slice(start, end, step))


@lowers("select")
def _select(cx: Lowering, x: Tensor, dim: int, index: int) -> Tensor:
    return along(x, dim, index)


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(cx: Lowering, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    ends = accumulate((part.shape[dim] for part in filter(None, cx.node.results)), initial=0)
    return [along(x, dim, slice(*span)) for span in pairwise(ends)]


@lowers("unbind")
def _unbind(cx: Lowering, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [along(x, dim, i) for i in range(x.shape[dim])]


@lowers("flip")
def _flip(cx: Lowering, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.flip(*dims) if x.ndim else x


@lowers("diagonal")
def _diagonal(cx: Lowering, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    kept = [stride for axis, stride in enumerate(x.strides) if axis not in (dim1 % x.ndim, dim2 % x.ndim)]
    shift = offset * x.strides[dim2] if offset > 0 else -offset * x.strides[dim1]
    return x.restride(cx.result.shape, (*kept, x.strides[dim1] + x.strides[dim2]), shift)


@lowers("unfold")
def _unfold(cx: Lowering, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x[None]
    strides = [stride * (step if axis == dim % x.ndim else 1) for axis, stride in enumerate(x.strides)]
    return x.restride(cx.result.shape, (*strides, x.strides[dim]))


@lowers("cat", "shaped formulas")
def _cat(cx: Lowering, parts: Sequence[Expr], dim: int = 0) -> Expr:
    parts = [part for part in parts if math.prod(shape_of(part))]
    if len(parts) == 1:
        return parts[0]
    y = cx.empty_like(parts[0], cx.result.shape, cx.dtype)
    for part, span in zip(parts, pairwise(accumulate((shape_of(x)[dim] for x in parts), initial=0)), strict=True):
        cx.ops.assign(along(y, dim, slice(*span)), part)
    return y


@lowers("repeat")
def _repeat(cx: Lowering, x: Tensor, counts: Sequence[int]) -> Tensor:
    x, y = x[(None,) * (len(counts) - x.ndim)], cx.empty(cx.result.shape)
    tiles = y.reshape(*chain(*zip(counts, x.shape, strict=True)))
    cx.ops.assign(tiles, x[(None, slice(None)) * x.ndim])
    return y


@lowers("constant_pad_nd")
def padded(cx: Lowering, x: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    margins = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    axes = list(zip(x.shape, margins, strict=True))
    y = cx.ops.assign(cx.empty_like(x, [size + sum(margin) for size, margin in axes]), cx.converted(value, x.dtype))
    kept = x[tuple(slice(max(-before, 0), max(size + min(after, 0), 0)) for size, (before, after) in axes)]
    starts = (max(before, 0) for before, _ in margins)
    cx.ops.assign(y[tuple(slice(start, start + n) for start, n in zip(starts, kept.shape, strict=True))], kept)
    return y


def _laid_out(cx: Lowering, base: Geometry, *views: Geometry) -> list[Tensor]:
    """Views on new memory that lies as PyTorch's does."""
    size = 1 + sum((n - 1) * stride for n, stride in zip(base.shape, base.strides, strict=True))
    storage = Storage(size, cx.dtype)
    return [Tensor(storage, view.shape, view.strides, view.offset - base.offset) for view in (base, *views)]


@lowers("viewed", "shaped formulas")
def _viewed(cx: Lowering, whole: Expr, base: Geometry, view: Geometry) -> Tensor:
    """A view that is read after a write to its memory."""
    home, result = _laid_out(cx, base, view)
    cx.ops.assign(home, whole)
    return result


@lowers("written", "shaped formulas")
def _written(cx: Lowering, whole: Expr, value: Expr, base: Geometry, view: Geometry) -> Expr:
    """A whole after a write through one of its views. Both stay as they were, since a gradient may need them."""
    home, part = _laid_out(cx, base, view)
    cx.ops.assign(home, 0)
    cx.ops.assign(part, value)
    if are_static((home.storage.size, part.offset, *part.shape, *part.strides)):
        known = np.zeros(home.storage.size, bool)
        np.ndarray(part.shape, bool, known, part.offset, part.strides)[...] = True
        marks = cx.ops.constant(known, bool)
    else:
        marks = cx.ops.assign(cx.ops.empty((home.storage.size,), dtype=bool), 0)
        cx.ops.assign(marks.restride(part.shape, part.strides, part.offset), 1)
    return where(marks.restride(home.shape, home.strides), home, whole)

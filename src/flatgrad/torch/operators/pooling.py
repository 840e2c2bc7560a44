"""Pooling, with fixed and with adaptive windows."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from flatgrad.core.convolution import MAX_UNROLLED_TAPS
from flatgrad.core.dtypes import INT64, lowest_value
from flatgrad.core.expr import Constant, Expr, maximum, where, with_slope
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Window
from flatgrad.errors import UnsupportedError
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators.products import per_axis
from flatgrad.torch.operators.reductions import first_extreme


def _pooling(cx: Lowering, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Window, Any]:
    """A window without padding, and the margins that give PyTorch's number of windows."""
    rank = 2 if "2d" in cx.node.name else 3
    kernel, stride, padding, dilation = (per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation))
    window = Window(kernel, stride, dilation, (0,) * rank)
    axes = zip(x.shape[-rank:], cx.result.shape[-rank:], stride, window.spans, padding, strict=True)
    return window, tuple(
        (before, (count - 1) * step + span - size - before) for size, count, step, span, before in axes
    )


@lowers("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    cx: Lowering, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[Expr, Expr]:
    ops, (window, margins) = cx.ops, _pooling(cx, x, kernel, stride, padding, dilation)
    padded, space = ops.pad(x, margins, lowest_value(x.dtype)), x.shape[-window.rank :]
    if not cx.is_used(cx.node.results[1]):
        return _peaks(ops, padded, window), Constant(0)
    taps = ops.reshape(window.view(padded), *cx.result.shape, -1)
    places = ops.pad(ops.arange(math.prod(space), INT64).reshape(1, 1, *space), margins)[0, 0]
    places = ops.reshape(window.view(places), *cx.result.shape[-window.rank :], -1)
    index = ops.sum(where(first_extreme(cx, taps, -1) == ops.arange(window.taps), places, 0), -1)
    return _peaks(ops, padded, window), index[..., 0]


def _peaks(ops: Ops, x: Tensor, window: Window) -> Expr:
    """Unlike `Ops.pool`, it passes on a NaN in any cell."""
    if x.dtype.kind != "f":
        return ops.pool(x, window, "max")
    if window.taps > MAX_UNROLLED_TAPS:
        return where(ops.pool(x != x, window, "max"), math.nan, ops.pool(x, window, "max"))
    taps = [window.view(x)[(..., *tap)] for tap in np.ndindex(window.kernel)]
    peak, has_nan = reduce(maximum, taps[1:], taps[0].formula), reduce(operator.or_, (tap != tap for tap in taps))
    y = ops.activations(taps[0].shape, dtype=x.dtype)
    return ops.assign(y, with_slope(where(has_nan, math.nan, peak), peak, 1))


@lowers("avg_pool2d avg_pool3d")
def _average_pool(cx: Lowering, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, *rest: Any) -> Expr:
    if x.dtype.kind != "f":
        raise UnsupportedError("It averages integers. Convert them to floats first.")
    _, counts_padding, divisor = rest + (False, True, None)[len(rest) :]
    window, margins = _pooling(cx, x, kernel, stride, padding, 1)
    counts = np.ones(())
    for size, n, step, span, (before, _) in zip(
        x.shape[-window.rank :], cx.result.shape[-window.rank :], window.stride, window.kernel, margins, strict=True
    ):
        starts, margin = np.arange(n) * step - before, before * counts_padding
        counts = np.multiply.outer(counts, np.minimum(starts + span, size + margin) - np.maximum(starts, -margin))
    factors, means = window.taps / (divisor or counts), cx.ops.pool(cx.ops.pad(x, margins), window, "mean")
    return means if np.all(factors == 1) else means * cx.ops.constant(factors, x.dtype)


def _adaptive_windows(size: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The cells of each window along one axis. A short window repeats its last cell, which is then marked False."""
    starts, ends = torch.arange(count)[:, None] * size // count, -(-torch.arange(1, count + 1)[:, None] * size // count)
    taps = starts + torch.arange(int((ends - starts).max()))
    return torch.minimum(taps, ends - 1), taps < ends


@rewrites("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Any, counts: Sequence[int]) -> Any:
    sizes = x.shape[-len(counts) :]
    if not any(size % count for size, count in zip(sizes, counts, strict=True)):
        pool = torch.ops.aten.avg_pool2d if len(counts) == 2 else torch.ops.aten.avg_pool3d
        return pool(x, [size // count for size, count in zip(sizes, counts, strict=True)])
    for axis, count in enumerate(counts, -len(counts)):
        taps, is_inside = _adaptive_windows(x.shape[axis], count)
        cells = x.movedim(axis, -1)[..., taps]
        x = (torch.where(is_inside, cells, 0).sum(-1) / is_inside.sum(-1)).movedim(-1, axis)
    return x


@rewrites("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_maximum(x: Any, counts: Sequence[int]) -> Any:
    sizes = x.shape[-len(counts) :]
    cells = torch.arange(math.prod(sizes)).reshape(sizes)
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        taps, _ = _adaptive_windows(size, count)
        cells = cells[(*[slice(None)] * axis, taps)].movedim(axis + 1, -1)
    cells = cells.flatten(len(counts))
    values, chosen = x.flatten(-len(counts))[..., cells].max(-1, keepdim=True)
    return values[..., 0].clone(), cells.expand(*chosen.shape[:-1], -1).gather(-1, chosen)[..., 0]

"""Matrix products, attention, convolution and pooling, on the paths that our own layers take."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from flatgrad.core.expr import Constant, Expr, where
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Window
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators.reductions import first_extreme


@lowers("mm bmm")
def _product(cx: Lowering, a: Tensor, b: Tensor) -> Tensor:
    return cx.ops.einsum("...ik,...kj->...ij", a, b, out=cx.empty((*a.shape[:-1], b.shape[-1])))


@lowers("addmm baddbmm")
def _added_product(cx: Lowering, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Expr:
    product = _product(cx, a, b) if alpha == 1 else _product(cx, a, b) * alpha
    return product + (c if beta == 1 else c * beta) if beta else product


def _per_axis(setting: Any, rank: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(setting, rank).tolist())


@lowers("convolution")
def _convolution(cx: Lowering, x: Tensor, filters: Tensor, bias: Tensor | None, *settings: Any) -> Expr:
    stride, padding, dilation, is_transposed, _, groups = settings
    ops, rank = cx.ops, x.ndim - 2
    stride, padding, dilation = (_per_axis(setting, rank) for setting in (stride, padding, dilation))
    window = Window(filters.shape[2:], stride, dilation, padding)
    if is_transposed:
        whole = ops.deconvolve(ops.arrange(x), filters, window.unpadded, groups)
        sizes = zip(padding, whole.shape[2:], cx.result.shape[2:], strict=True)
        y = ops.pad(whole, tuple((-before, wanted + before - size) for before, size, wanted in sizes))
    else:
        y = ops.convolve(x if window.is_padded else ops.arrange(x), filters, window, groups)
    return y if bias is None else y + bias[None].with_rank(y.ndim)


def _pooling(cx: Lowering, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Window, Any]:
    """A window without padding, and the margins that give PyTorch's number of windows."""
    rank = 2 if "2d" in cx.node.name else 3
    kernel, stride, padding, dilation = (
        _per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation)
    )
    window = Window(kernel, stride, dilation, (0,) * rank)
    axes = zip(x.shape[-rank:], cx.result.shape[-rank:], stride, window.spans, padding, strict=True)
    return window, tuple(
        (before, (count - 1) * step + span - size - before) for size, count, step, span, before in axes
    )


@lowers("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    cx: Lowering, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[Tensor, Expr]:
    ops, (window, margins) = cx.ops, _pooling(cx, x, kernel, stride, padding, dilation)
    padded, space = ops.pad(x, margins, -math.inf), x.shape[-window.rank :]
    if not cx.is_used(cx.node.results[1]):
        return ops.pool(padded, window, "max"), Constant(0)
    taps = ops.reshape(window.view(padded), *cx.result.shape, -1)
    places = ops.pad(ops.arange(math.prod(space)).reshape(1, 1, *space), margins)[0, 0]
    places = ops.reshape(window.view(places), *cx.result.shape[-window.rank :], -1)
    index = ops.sum(where(first_extreme(cx, taps, -1) == ops.arange(window.taps), places, 0), -1)
    return ops.pool(padded, window, "max"), index[..., 0]


@lowers("avg_pool2d avg_pool3d")
def _average_pool(cx: Lowering, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, *rest: Any) -> Expr:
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


@rewrites("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Any, counts: Sequence[int]) -> Any:
    sizes = x.shape[-len(counts) :]
    if not any(size % count for size, count in zip(sizes, counts, strict=True)):
        pool = torch.ops.aten.avg_pool2d if len(counts) == 2 else torch.ops.aten.avg_pool3d
        return pool(x, [size // count for size, count in zip(sizes, counts, strict=True)])
    for axis, count in enumerate(counts, -len(counts)):
        shares = torch.adaptive_avg_pool1d(torch.eye(x.shape[axis], dtype=x.dtype), count)
        x = (x.movedim(axis, -1) @ shares).movedim(-1, axis)
    return x


@rewrites("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_maximum(x: Any, counts: Sequence[int]) -> Any:
    sizes = x.shape[-len(counts) :]
    cells = torch.arange(math.prod(sizes)).reshape(sizes)
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):  # short windows repeat their last cell
        starts, ends = torch.arange(count) * size // count, -(-torch.arange(1, count + 1) * size // count)
        taps = torch.minimum(starts[:, None] + torch.arange(int((ends - starts).max())), ends[:, None] - 1)
        cells = cells[(*[slice(None)] * axis, taps)].movedim(axis + 1, -1)
    cells = cells.flatten(len(counts))
    values, chosen = x.flatten(-len(counts))[..., cells].max(-1, keepdim=True)
    return values[..., 0].clone(), cells.expand(*chosen.shape[:-1], -1).gather(-1, chosen)[..., 0]


@rewrites("_cdist_forward")
def _distances(a: Any, b: Any, order: float, mode: Any) -> Any:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], order, -1)


@rewrites("_pdist_forward")
def _distances_within(x: Any, order: float = 2) -> Any:
    rows, columns = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[rows] - x[columns], order, -1)


@rewrites("_euclidean_dist")
def _euclidean(a: Any, b: Any) -> Any:
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * (a @ b.mT)
    return torch.where(squares > 0, squares.sqrt(), 0)


@rewrites("_trilinear")
def _trilinear(a: Any, b: Any, c: Any, *settings: Any) -> Any:
    if settings[:4] != ([1, 3], [0], [1, 2], [2, 3]):  # those of `bilinear`
        return NotImplemented
    return ((a @ b.transpose(0, 1).flatten(1)).unflatten(1, (len(b), -1)) * c[:, None]).sum(-1)


@rewrites("linalg_solve_triangular")
def _substitution(a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    if not left:
        return _substitution(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        return _substitution(a.flip(-2, -1), b.flip(-2), upper=False, unitriangular=unitriangular).flip(-2)
    rows = []
    for i in range(a.shape[-1]):
        rows.append(
            b[..., :1, :] / (torch.ones_like(a[..., :1, :1]) if unitriangular else a[..., i : i + 1, i : i + 1])
        )
        b = b[..., 1:, :] - a[..., i + 1 :, i : i + 1] * rows[-1]
    return torch.cat(rows, -2)


@rewrites("linalg_cholesky_ex")
def _cholesky(a: Any, *, upper: bool = False, check_errors: bool = False) -> Any:
    rest, columns = (a + a.mT) / 2, []
    for i in range(a.shape[-1]):
        column = rest[..., :1] / rest[..., :1, :1].sqrt()
        rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
        columns.append(torch.nn.functional.pad(column, (0, 0, i, 0)))
    lower = torch.cat(columns, -1)
    return lower.mT if upper else lower, torch.zeros(a.shape[:-2], dtype=torch.int32)


@rewrites("addbmm")
def _addbmm(c: Any, a: Any, b: Any, **factors: Any) -> Any:
    return torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@rewrites("cholesky_solve")
def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    return _substitution(lower.mT, _substitution(lower, b, upper=False), upper=True)

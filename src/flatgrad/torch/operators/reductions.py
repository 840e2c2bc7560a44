"""Sums, extremes, softmax, running totals and sorting."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from flatgrad.core.expr import Constant, Expr, exp, is_finite, log, sqrt, stop_gradient, where, with_slope
from flatgrad.core.recorder import shape_of
from flatgrad.core.tensor import Tensor
from flatgrad.errors import UnsupportedError
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators import special
from flatgrad.torch.operators.indexing import gathered, positions
from flatgrad.torch.operators.views import along, padded

_LONGEST_SORT = 8192


def _axes(x: Expr, dim: Any) -> list[int]:
    rank = len(shape_of(x))
    return list(range(rank)) if dim in (None, [], ()) or not rank else [axis % rank for axis in np.atleast_1d(dim)]


def _count(x: Expr, dim: Any) -> int:
    return math.prod(shape_of(x)[axis] for axis in _axes(x, dim))


def total(cx: Lowering, x: Expr, dim: Any, how: Any = "sum") -> Tensor:
    """The sum or the maximum. The axes stay, with size 1."""
    axes, dtype = _axes(x, dim), cx.ops.dtype_of(x)
    shape = [1 if axis in axes else size for axis, size in enumerate(shape_of(x))]
    out = cx.empty_like(x, shape, np.int64 if how == "sum" and dtype.kind != "f" else dtype)
    return (cx.ops.sum if how == "sum" else cx.ops.max)(x, out=out)


def _shaped(cx: Lowering, x: Expr) -> Expr:
    return x if shape_of(x) == cx.result.shape else cx.hold(x).reshape(*cx.result.shape)


@lowers("sum", "shaped formulas")
def _sum(cx: Lowering, x: Expr, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return _shaped(cx, total(cx, cx.converted(x, cx.dtype), dim))


@lowers("mean", "shaped formulas")
def _mean(cx: Lowering, x: Expr, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    return _shaped(cx, total(cx, cx.converted(x, cx.dtype) * (1 / _count(x, dim)), dim))


@lowers("var_mean var")
def _moments(cx: Lowering, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    count = _count(x, dim)
    freedom = max(count - (1 if correction is None else correction), 0)
    mean = total(cx, x * (1 / count), dim)
    # The deviations sum to 0, so the variance's slope by the mean is 0 too.
    centre = mean if cx.has_inner_gradients else stop_gradient(mean)
    variance = total(cx, (x - centre) ** 2 * (1 / freedom if freedom else math.inf), dim)
    return _shaped(cx, variance), _shaped(cx, mean)


@rewrites("std")
def _deviation(x: Any, dim: Any = None, **options: Any) -> Any:
    variance = torch.ops.aten.var.correction(x, dim, **options)
    return torch.where(variance == 0, 0, variance.sqrt())


@lowers("linalg_vector_norm")
def _norm(cx: Lowering, x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    if math.isinf(order):
        return _shaped(cx, _shared_extreme(cx, cx.hold(abs(x)), dim, math.copysign(1, order)))
    if order in (0, 1):
        return _shaped(cx, total(cx, abs(x) if order else x != 0, dim))
    power = Constant(order)
    sums = cx.hold(_shaped(cx, total(cx, x * x if order == 2 else special.power(abs(x), power), dim)))
    return where(sums == 0, 0, sqrt(sums) if order == 2 else special.power(sums, Constant(1 / order)))


@lowers("any", "shaped formulas")
def _any(cx: Lowering, x: Expr, dim: Any = None, keepdim: bool = False) -> Expr:
    return x != 0 if dim in ([], ()) else _shaped(cx, total(cx, x != 0, dim)) > 0


@lowers("all", "shaped formulas")
def _all(cx: Lowering, x: Expr, dim: Any = None, keepdim: bool = False) -> Expr:
    return x != 0 if dim in ([], ()) else _shaped(cx, total(cx, x == 0, dim)) == 0


def _is_extreme(cx: Lowering, x: Tensor, dim: Any, sign: float) -> Expr:
    """A NaN counts as the extreme, as in PyTorch."""
    key = stop_gradient(where(x != x, math.inf, x * sign))
    return key == total(cx, key, dim, "max")


def _shared_extreme(cx: Lowering, x: Tensor, dim: Any, sign: float) -> Expr:
    """Values that tie share the gradient."""
    is_extreme = _is_extreme(cx, x, dim, sign)
    mean = total(cx, where(is_extreme, x, 0), dim) / total(cx, is_extreme, dim)
    return with_slope(where(mean != mean, mean, total(cx, stop_gradient(x * sign), dim, "max") * sign), mean, 1)


def first_extreme(cx: Lowering, x: Tensor, dim: Any, sign: float = 1) -> Tensor:
    """Its index, counted through the axes `dim`."""
    axes, count = _axes(x, dim), _count(x, dim)
    backwards = cx.ops.constant(np.arange(count, 0, -1).reshape([n if i in axes else 1 for i, n in enumerate(x.shape)]))
    return cx.hold(count - total(cx, where(_is_extreme(cx, x, dim, sign), backwards, 0), dim, "max"))


def _sign(cx: Lowering) -> int:
    return 1 if cx.node.name.endswith("max") else -1


@lowers("amax amin")
def _extreme(cx: Lowering, x: Tensor, dim: Any = None, keepdim: bool = False) -> Expr:
    return _shaped(cx, _shared_extreme(cx, x, dim, _sign(cx)))


@lowers("argmax argmin")
def _index_of_extreme(cx: Lowering, x: Tensor, dim: Any = None, keepdim: bool = False) -> Expr:
    return _shaped(cx, first_extreme(cx, x, dim, _sign(cx)))


@lowers("max min")
def _extreme_and_index(cx: Lowering, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None or not x.ndim:
        return _extreme(cx, x), 0
    index = first_extreme(cx, x, dim, _sign(cx))
    return _shaped(cx, total(cx, where(index == positions(cx, x.shape, dim), x, 0), dim)), _shaped(cx, index)


def _peak(cx: Lowering, x: Expr, dim: Any) -> Tensor:
    return total(cx, stop_gradient(x), dim, "max")


@lowers("_softmax _safe_softmax")
def _softmax(cx: Lowering, x: Tensor, dim: int, *_: Any, **options: Any) -> Any:
    if not x.ndim:
        return x * 0 + 1
    return safe_softmax(cx, x, dim) if cx.node.name == "_safe_softmax" else cx.ops.softmax(x, dim)


def safe_softmax(cx: Lowering, x: Expr, dim: int) -> Tensor:
    """With zeros where everything is masked."""
    start, peak = len(cx.ops.tape), _peak(cx, x, dim)
    scaled = cx.hold(exp(x - where(peak == -math.inf, 0, peak)))
    sums = total(cx, scaled, dim)
    a = cx.hold(scaled * cx.hold(1 / where(sums == 0, 1, sums)))
    cx.ops.custom_vjp(start, [a], [x], lambda da: [a * (da - total(cx, da * a, dim))])
    return a


@lowers("_log_softmax")
def _log_softmax(cx: Lowering, x: Tensor, dim: int, half_to_float: bool) -> Expr:
    shifted = x - _peak(cx, x, dim)
    return shifted - cx.hold(log(total(cx, exp(shifted), dim)))


@lowers("logsumexp")
def _logsumexp(cx: Lowering, x: Tensor, dim: Any, keepdim: bool = False) -> Expr:
    peak = _peak(cx, x, dim)
    shift = cx.hold(where(is_finite(peak), peak, 0))
    return _shaped(cx, log(total(cx, exp(x - shift), dim)) + shift)


def _running(cx: Lowering, x: Tensor, dim: int, join: Callable[[Any, Any], Expr], neutral: float) -> Tensor:
    """Each pass joins every value with the one twice as far back as the pass before."""
    for shift in (2**i for i in range((x.shape[dim] - 1).bit_length() if x.ndim else 0)):
        x = cx.hold(join(x, padded(cx, x, [0, 0] * (x.ndim - 1 - dim % x.ndim) + [shift, -shift], neutral)))
    return x


@lowers("cumsum")
def _cumsum(cx: Lowering, x: Tensor, dim: int, dtype: Any = None) -> Expr:
    return _running(cx, cx.hold(x, cx.dtype), dim, operator.add, 0)


@lowers("cumprod")
def _cumprod(cx: Lowering, x: Tensor, dim: int, dtype: Any = None) -> Expr:
    return _running(cx, cx.hold(x, cx.dtype), dim, operator.mul, 1)


@lowers("logcumsumexp")
def _logcumsumexp(cx: Lowering, x: Tensor, dim: int) -> Expr:
    return _running(cx, x, dim, special.logaddexp, -math.inf)


@lowers("prod")
def _prod(cx: Lowering, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    x, dim = (cx.ops.reshape(x, -1), 0) if dim is None or not x.ndim else (x, dim)
    return along(_running(cx, cx.hold(x, cx.dtype), dim, operator.mul, 1), dim, slice(-1, None)).reshape(
        *cx.result.shape
    )


@lowers("sort")
def _sort(cx: Lowering, x: Tensor, dim: int = -1, descending: bool = False, **options: Any) -> Any:
    return _topk(cx, x, x.shape[dim] if x.ndim else 1, dim, descending)


@lowers("topk")
def _topk(cx: Lowering, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.ndim:
        return x, 0
    index = sorting_order(cx, x.moveaxis(dim, -1), k, largest).moveaxis(-1, dim)
    return gathered(cx, x, dim, cx.hold(index, np.int64)), index


def sorting_order(cx: Lowering, x: Tensor, k: int, descending: bool) -> Tensor:
    """The first `k` indices along the last axis. A value's rank is the number of those that come before it."""
    if (count := x.shape[-1]) > _LONGEST_SORT:
        raise UnsupportedError(
            f"It compares all pairs of values, so it takes at most {_LONGEST_SORT:,}, not {count:,}."
        )
    key, places = cx.hold(stop_gradient(where(x != x, math.inf, x) * (-1 if descending else 1))), cx.ops.arange(count)
    own, other = key[..., None], key[..., None, :]
    ranks = total(cx, (other < own) | ((other == own) & (places < places[:, None])), -1)[..., 0]
    return total(cx, where(ranks[..., None, :] == places[:k, None], places, 0), -1)[..., 0]


@rewrites("searchsorted")
def _searchsorted(edges: Any, x: Any, *, right: bool = False, side: Any = None, **options: Any) -> Any:
    edges = edges if options.get("sorter") is None else edges.gather(-1, options["sorter"])
    edges, x = edges if edges.ndim == 1 else edges[..., None, :], torch.as_tensor(x)[..., None]
    is_after = edges > x if right or side == "right" else edges >= x
    return (~is_after).sum(-1).to(torch.int32 if options.get("out_int32") else torch.int64)


@rewrites("bucketize")
def _bucketize(x: Any, edges: Any, **options: Any) -> Any:
    return _searchsorted(edges, x, **options)


@rewrites("kthvalue")
def _kthvalue(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    if not x.ndim:
        return x.clone(), torch.tensor(0)
    parts = [part.narrow(dim, k - 1, 1) for part in x.topk(k, dim, largest=False)]
    return tuple((part if keepdim else part.squeeze(dim)).clone() for part in parts)


@rewrites("median")
def _median(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.reshape(-1), 0)[0]
    return _kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)


@rewrites("native_group_norm")
def _group_norm(x: Any, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float) -> Any:
    """With axes split and never merged, so that the channels may lie anywhere in memory."""
    split, ones = x.unflatten(1, (groups, -1)), [1] * (x.ndim - 2)
    variance, mean = torch.var_mean(split, list(range(2, split.ndim)), correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    y = (split - mean) * (scale if weight is None else scale * weight.reshape(groups, -1, *ones))
    y = y if bias is None else y + bias.reshape(groups, -1, *ones)
    return y.flatten(1, 2), mean.reshape(batch, groups), scale.reshape(batch, groups)

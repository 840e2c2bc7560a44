"""Sums, moments, extremes, softmax and running totals."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from flatgrad.core.dtypes import INT64, cast
from flatgrad.core.expr import Constant, Expr, exp, is_finite, log, minimum, sqrt, stop_gradient, where, with_slope
from flatgrad.core.ops import log_softmax, softmax
from flatgrad.core.recorder import shape_of
from flatgrad.core.sizes import highest
from flatgrad.core.sorting import cumsum
from flatgrad.core.tensor import Tensor
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators import special
from flatgrad.torch.operators.views import along, padded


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
    if not (count := _count(x, dim)):
        return Constant(math.nan)
    return _shaped(cx, total(cx, cx.converted(x, cx.dtype) * (1 / count), dim))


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
    x = cx.hold(x, cx.dtype)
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
    key = upwards(x, sign)
    if x.dtype.kind == "f":
        key = where(x != x, math.inf, minimum(key, float(np.finfo(x.dtype).max)))
    return key == total(cx, stop_gradient(key), dim, "max")


def upwards(x: Tensor, sign: float) -> Expr:
    """With a negative sign, in the opposite order. It is its own inverse, and never overflows."""
    return x if sign > 0 else -x if x.dtype.kind == "f" else -1 - cast(x, INT64)


def _shared_extreme(cx: Lowering, x: Tensor, dim: Any, sign: float) -> Expr:
    """Values that tie share the gradient."""
    value = upwards(total(cx, stop_gradient(upwards(x, sign)), dim, "max"), sign)
    if x.dtype.kind != "f":
        return value
    is_extreme = (x == value) | (x != x)
    mean = total(cx, where(is_extreme, x, 0), dim) / total(cx, is_extreme, dim)
    return with_slope(where(mean != mean, mean, value), mean, 1)


def first_extreme(cx: Lowering, x: Tensor, dim: Any, sign: float = 1) -> Tensor:
    """Its index, counted through the axes `dim`, in `Lowering.counting_type`."""
    axes, count = _axes(x, dim), _count(x, dim)
    dtype, shape = cx.counting_type(count), [n if i in axes else 1 for i, n in enumerate(x.shape)]
    backwards = cx.ops.constant(np.arange(highest(count), 0, -1), dtype)[:count].reshape(*shape)
    return cx.hold(highest(count) - total(cx, where(_is_extreme(cx, x, dim, sign), backwards, 0), dim, "max"), dtype)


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
    is_chosen = index == cx.positions(x.shape, dim, index.dtype)
    return _shaped(cx, total(cx, where(is_chosen, x, 0), dim)), _shaped(cx, index)


@lowers("_softmax _safe_softmax")
def _softmax(cx: Lowering, x: Tensor, dim: int, *_: Any, **options: Any) -> Expr:
    if not x.ndim:
        return x * 0 + 1
    return softmax(cx.ops, cx.hold(x, cx.dtype), dim, masked=cx.node.name == "_safe_softmax")


@lowers("_log_softmax")
def _log_softmax(cx: Lowering, x: Tensor, dim: int, half_to_float: bool) -> Expr:
    return log_softmax(cx.ops, x, dim) if x.ndim else x * 0


@lowers("logsumexp")
def _logsumexp(cx: Lowering, x: Tensor, dim: Any, keepdim: bool = False) -> Expr:
    peak = total(cx, stop_gradient(x), dim, "max")
    shift = cx.hold(where(is_finite(peak), peak, 0))
    return _shaped(cx, log(total(cx, exp(x - shift), dim)) + shift)


def _running(cx: Lowering, x: Tensor, dim: int, join: Callable[[Any, Any], Expr], neutral: float) -> Tensor:
    """Each pass joins every value with the one twice as far back as the pass before."""
    for shift in (2**i for i in range((highest(x.shape[dim]) - 1).bit_length() if x.ndim else 0)):
        x = cx.hold(join(x, padded(cx, x, [0, 0] * (x.ndim - 1 - dim % x.ndim) + [shift, -shift], neutral)))
    return x


@lowers("cumsum")
def _cumsum(cx: Lowering, x: Tensor, dim: int, dtype: Any = None) -> Expr:
    return cumsum(cx.ops, cx.hold(x, cx.dtype).moveaxis(dim, -1)).moveaxis(-1, dim) if x.ndim else x


@lowers("cumprod")
def _cumprod(cx: Lowering, x: Tensor, dim: int, dtype: Any = None) -> Expr:
    return _running(cx, cx.hold(x, cx.dtype), dim, operator.mul, 1)


@lowers("logcumsumexp")
def _logcumsumexp(cx: Lowering, x: Tensor, dim: int) -> Expr:
    return _running(cx, x, dim, special.logaddexp, -math.inf)


@lowers("prod")
def _prod(cx: Lowering, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Expr:
    if not x.size:
        return Constant(1)
    x, dim = (cx.ops.reshape(x, -1), 0) if dim is None or not x.ndim else (x, dim)
    return along(_running(cx, cx.hold(x, cx.dtype), dim, operator.mul, 1), dim, slice(-1, None)).reshape(
        *cx.result.shape
    )


@rewrites("native_group_norm")
def _group_norm(x: Any, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float) -> Any:
    """With axes split and never merged, so that the channels may lie anywhere in memory."""
    split, ones = x.unflatten(1, (groups, -1)), [1] * (x.ndim - 2)
    variance, mean = torch.var_mean(split, list(range(2, split.ndim)), correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    y = (split - mean) * (scale if weight is None else scale * weight.reshape(groups, -1, *ones))
    y = y if bias is None else y + bias.reshape(groups, -1, *ones)
    return y.flatten(1, 2), mean.reshape(batch, groups), scale.reshape(batch, groups)

"""Matrix products and convolution, on the paths that our own layers take."""

from typing import Any

import numpy as np
import torch

from flatgrad.core.expr import Constant, Expr
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Window
from flatgrad.errors import UnsupportedError
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators.reductions import total


@lowers("mm bmm")
def _product(cx: Lowering, a: Tensor, b: Tensor) -> Expr:
    if not a.shape[-1]:
        return Constant(0)
    if a.dtype.kind != "f":
        return total(cx, a[..., None] * b[..., None, :, :], -2)[..., 0, :]
    return cx.ops.einsum("...ik,...kj->...ij", a, b, out=cx.empty((*a.shape[:-1], b.shape[-1])))


@lowers("addmm baddbmm")
def _added_product(cx: Lowering, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Expr:
    product = _product(cx, a, b) if alpha == 1 else _product(cx, a, b) * alpha
    return product + (c if beta == 1 else c * beta) if beta else product


def per_axis(setting: Any, rank: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(setting, rank).tolist())


@lowers("convolution")
def _convolution(cx: Lowering, x: Tensor, filters: Tensor, bias: Tensor | None, *settings: Any) -> Expr:
    if x.dtype.kind != "f":
        raise UnsupportedError("It convolves integers. Convert them to floats first.")
    stride, padding, dilation, is_transposed, _, groups = settings
    ops, rank = cx.ops, x.ndim - 2
    stride, padding, dilation = (per_axis(setting, rank) for setting in (stride, padding, dilation))
    window = Window(filters.shape[2:], stride, dilation, padding)
    if is_transposed:
        whole = ops.deconvolve(ops.arrange(x), filters, window.unpadded, groups)
        sizes = zip(padding, whole.shape[2:], cx.result.shape[2:], strict=True)
        y = ops.pad(whole, tuple((-before, wanted + before - size) for before, size, wanted in sizes))
    else:
        y = ops.convolve(x if window.is_padded else ops.arrange(x), filters, window, groups)
    return y if bias is None else y + bias[None].with_rank(y.ndim)


@rewrites("_trilinear")
def _trilinear(a: Any, b: Any, c: Any, *settings: Any) -> Any:
    if settings[:4] != ([1, 3], [0], [1, 2], [2, 3]):  # those of `bilinear`
        return NotImplemented
    return ((a @ b.transpose(0, 1).flatten(1)).unflatten(1, (len(b), -1)) * c[:, None]).sum(-1)


@rewrites("addbmm")
def _addbmm(c: Any, a: Any, b: Any, **factors: Any) -> Any:
    return torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)

"""Pooling over sliding windows, and over whole sequences, images and volumes."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.expr import Constant, Expr, maximum, where
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Sizes
from flatgrad.errors import look_up
from flatgrad.layers.axes import as_axes, require_axes
from flatgrad.layers.base import Flow, Layer, Shape, require_rank
from flatgrad.layers.context import Context, count, example_mask, masked
from flatgrad.layers.spatial.base import Sliding

_LOWEST = float(np.finfo(np.float32).min)
"""Maxima over no cells end here or below. ONNX runtimes start theirs at this, not at minus infinity."""


def _without_masked(x: Tensor, mask: Tensor | None) -> Expr:
    return x if mask is None else where(mask > 0, x, -math.inf)


def _or_zero(peak: Tensor) -> Expr:
    return where(peak <= _LOWEST, 0, peak)


def _share(total: Expr, number: Expr) -> Expr:
    return total / number if isinstance(number, Constant) else total * where(number > 0, 1 / number, 0)


def _root(total: Expr, p: int) -> Expr:
    return where(total <= 0, 0, total ** (1 / p))


@dataclass(frozen=True)
class Pooling(Sliding):
    """One value per channel and window. `stride` is by default the kernel's size. See `Sliding` for the rest."""

    kernel_size: Sizes = 2
    stride: Sizes | None = None

    def __post_init__(self) -> None:
        if self.stride is None:
            normalize_fields(self, stride=self.kernel_size)
        super().__post_init__()

    def pool(self, ops: Ops, x: Tensor, mask: Tensor | None) -> Expr:
        """Padding and masked cells take no part, and an empty window gives 0."""
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *self.window.output_sizes(self.spatial_sizes(shape)))

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        counted, mask = self.input_mask(ctx, x), self.output_mask(ctx, x)
        is_stream = self.padding == "causal" and ctx.streams(x)
        y = self._streamed(ctx, x, counted) if is_stream else self.pool(ctx.ops, x, counted)
        return Flow(masked(y, mask if self.zeroes_masked_outputs else None), mask=mask)

    def _streamed(self, ctx: Context, x: Tensor, mask: Tensor | None) -> Tensor:
        """The steps before a stream's first are masked, so that they count as padding."""
        ops, (span,), (stride,) = ctx.ops, self.window.spans, self.window.stride
        windows = math.ceil((span - 1) / stride)
        real = ops.assign(ops.activations((x.shape[0], 1, x.shape[2])), 1 if mask is None else mask)
        joined = ctx.with_history(x, windows * stride), ctx.with_history(real, windows * stride, "mask")
        return ops.compute(self.pool(ops, *joined))[:, :, windows:]


class MaxPool(Pooling):
    """The greatest value of each window. Padding never wins, and on a tie the first cell gets the gradient."""

    def pool(self, ops: Ops, x: Tensor, mask: Tensor | None) -> Expr:
        window = self.window
        peak = ops.pool(_without_masked(x, mask), window, "max")
        is_never_empty = isinstance(window.padding, str) or all(map(operator.lt, window.padding, window.kernel))
        return peak if mask is None and is_never_empty and max(window.dilation) == 1 else _or_zero(peak)


@dataclass(frozen=True)
class AvgPool(Pooling):
    """The mean of each window's real cells. With `count_include_pad`, padding counts as zeros, as in PyTorch."""

    count_include_pad: bool = field(default=False, kw_only=True)

    def pool(self, ops: Ops, x: Tensor, mask: Tensor | None) -> Expr:
        mean = ops.pool(masked(x, mask), self.window, "mean")
        if self.count_include_pad or (mask is None and not self.window.is_padded):
            return mean
        present = ops.constant(1).with_rank(x.ndim) if mask is None else mask
        return _share(mean, ops.pool(present.broadcast_to((*present.shape[:2], *x.shape[2:])), self.window, "mean"))


@dataclass(frozen=True)
class PNormPool(Pooling):
    """(sum of |x|^p)^(1/p) over each window, for a whole number p."""

    p: int = field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, p=check_count(self.setting("p"), self.p))

    def pool(self, ops: Ops, x: Tensor, mask: Tensor | None) -> Expr:
        return _root(ops.pool(abs(masked(x, mask)) ** self.p, self.window, "mean") * self.window.taps, self.p)


class MaxPool1D(MaxPool):
    """`MaxPool` for `(C, T)` sequences."""

    rank = 1


class MaxPool2D(MaxPool):
    """`MaxPool` for `(C, H, W)` images."""

    rank = 2


class MaxPool3D(MaxPool):
    """`MaxPool` for `(C, D, H, W)` volumes."""

    rank = 3


class AvgPool1D(AvgPool):
    """`AvgPool` for `(C, T)` sequences."""

    rank = 1


class AvgPool2D(AvgPool):
    """`AvgPool` for `(C, H, W)` images."""

    rank = 2


class AvgPool3D(AvgPool):
    """`AvgPool` for `(C, D, H, W)` volumes."""

    rank = 3


class PNormPool1D(PNormPool):
    """`PNormPool` for `(C, T)` sequences."""

    rank = 1


class PNormPool2D(PNormPool):
    """`PNormPool` for `(C, H, W)` images."""

    rank = 2


@dataclass(frozen=True)
class GlobalPool(Layer):
    """One value per channel of a sequence, image or volume of any size, from `(C, ...)` to `(C,)`.

    Masked positions take no part.

    Attributes:
        kind: "max", "avg", "sum" or "pnorm".
        p: The whole exponent of "pnorm".
        axes: The axes to pool, where the batch is 0 and the channels are 1. By default, all after the channels.
        keep_dims: Keep the pooled axes, with size 1.
    """

    kind: Literal["max", "avg", "sum", "pnorm"] = "max"
    p: int = field(default=2, kw_only=True)
    axes: Sequence[int] | None = field(default=None, kw_only=True)
    keep_dims: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = {name: name for name in ("max", "avg", "sum", "pnorm")}
        normalize_fields(
            self,
            kind=look_up("kind of pooling", self.kind, kinds),
            p=check_count("GlobalPool's p", self.p),
            axes=as_axes("GlobalPool's axes", self.axes),
        )

    def pooled_axes(self, shape: Shape) -> Sequence[int]:
        return self.axes or range(2, len(shape) + 1)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2, 3, 4)
        require_axes(shape, "axes", self.axes)
        axes = self.pooled_axes(shape)
        if self.keep_dims:
            return tuple(1 if axis in axes else size for axis, size in enumerate(shape, 1))
        return tuple(size for axis, size in enumerate(shape, 1) if axis not in axes) or (1,)

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        ops, mask, axes = ctx.ops, ctx.mask_for(x), list(self.pooled_axes(x.shape[1:]))
        y: Expr
        if axes == [2] and ctx.streams(x):
            return Flow(self._running(ctx, x, mask), mask=None if self.dl4j_masks else example_mask(mask))
        if self.kind == "max":
            y = ops.max(x, axes) if mask is None else _or_zero(ops.max(_without_masked(x, mask), axes))
        elif self.kind == "pnorm":
            y = _root(ops.sum(abs(masked(x, mask)) ** self.p, axes), self.p)
        else:
            y = ops.sum(masked(x, mask), axes)
        if self.kind == "avg":
            # For an image, DL4J divides by the sum of the mask as given, even one of whole columns.
            as_given = self.dl4j_masks and x.ndim == 4
            y = _share(
                y, ops.sum(mask, [1, 2, 3]) if as_given and mask is not None else count(ops, mask, x.shape, axes)
            )
        pooled = ops.reshape(ops.compute(y), x.shape[0], *self.output_shape(x.shape[1:]))
        return Flow(pooled, mask=None if self.dl4j_masks else example_mask(mask))

    def _running(self, ctx: Context, x: Tensor, mask: Tensor | None) -> Tensor:
        """The pool of all steps of a stream so far."""
        ops, rows = ctx.ops, x.shape[0]
        total, seen = ctx.kept("total", (rows, x.shape[1], 1)), ctx.kept("count", (rows, 1, 1))
        y: Expr
        if self.kind == "max":
            peak = ops.max(_without_masked(x, mask), [2])
            y = _or_zero(ops.compute(where(seen > 0, maximum(peak, total), peak)))
        else:
            y = total + ops.sum(abs(masked(x, mask)) ** self.p if self.kind == "pnorm" else masked(x, mask), [2])
        y, steps = ops.compute(y), ops.compute(seen + count(ops, mask, x.shape, [2]))
        ops.assign(total, y)
        ops.assign(seen, steps)
        y = _share(y, steps) if self.kind == "avg" else _root(y, self.p) if self.kind == "pnorm" else y
        return ops.reshape(ops.compute(y), rows, *self.output_shape(x.shape[1:]))

"""Convolutions over sequences, images and volumes: plain, transposed, depthwise and separable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np

from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.expr import Expr
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Sizes, Window
from flatgrad.errors import ConfigurationError, ShapeError, look_up
from flatgrad.functions.activations import Activation
from flatgrad.layers.base import Flow, Shape
from flatgrad.layers.context import Context, masked
from flatgrad.layers.dense import bias_and_activate
from flatgrad.layers.spatial.base import Sliding, position_mask, resized_mask

Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass(frozen=True, kw_only=True)
class Filtering(Sliding):
    """activation(filtered input + b). As in DL4J, the bias comes first in the flat vector."""

    activation: Activation | str = "identity"
    has_bias: bool = True

    def output_channels(self, n_in: int) -> int:
        return vars(self)["n_out"]

    def weight_specs(self, n_in: int) -> Sequence[ParamSpec]:
        raise NotImplementedError

    def filtered(self, ctx: Context, x: Expr) -> Tensor:
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        sizes = self.window.output_sizes(self.spatial_sizes(shape))
        return (self.output_channels(shape[0]), *sizes)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        return [*[self.bias(self.output_channels(shape[0]))] * self.has_bias, *self.weight_specs(shape[0])]

    def filter_spec(self, shape: tuple[int, ...], n_in: int, n_out: int) -> ParamSpec:
        window = self.window
        return self.weight("W", shape, (n_in * window.taps, n_out * window.taps / math.prod(window.stride)), "C")

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        z, mask = self.filtered(ctx, masked(x, self.input_mask(ctx, x))), self.output_mask(ctx, x)
        y = bias_and_activate(ctx, z, z.ndim, self.activation, mask if self.zeroes_masked_outputs else None)
        return Flow(y, mask=mask)


@dataclass(frozen=True)
class Convolution(Filtering):
    """Cross-correlation with `n_out` filters over all input channels, as in DL4J and PyTorch. See `Sliding`.

    Attributes:
        groups: Cut the channels and the filters into so many runs, of which each sees only its own. That divides the
            second size of `filters`.
    """

    n_out: int
    kernel_size: Sizes
    stride: Sizes = 1
    groups: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, groups=check_count(self.setting("groups"), self.groups))

    def output_channels(self, n_in: int) -> int:
        if n_in % self.groups or self.n_out % self.groups:
            raise ShapeError(f"{self.groups} groups cannot share {n_in} channels and {self.n_out} filters evenly.")
        return self.n_out

    def weight_shape(self, n_in: int) -> tuple[int, ...]:
        return (self.n_out, n_in // self.groups, *self.window.kernel)

    def filters(self, weights: Array) -> Array:
        """A view of W as in PyTorch and ONNX: `(n_out, n_in, *kernel)`, or if transposed `(n_in, n_out, *kernel)`."""
        return weights

    def weight_specs(self, n_in: int) -> Sequence[ParamSpec]:
        return [self.filter_spec(self.weight_shape(n_in), n_in // self.groups, self.n_out // self.groups)]

    def filtered(self, ctx: Context, x: Expr) -> Tensor:
        return ctx.ops.convolve(x, self.filters(ctx.params["W"]), self.window, self.groups)


@dataclass(frozen=True)
class Conv1D(Convolution):
    """Convolution over time, from `(n_in, T)` to `(n_out, T')`. W has DL4J's shape, `(n_out, n_in, kernel, 1)`.

    Attributes:
        weight_layout: How the flat values of W are read: row-major as `(kernel, n_in, n_out)`, like DL4J 1.0.0-M2.1,
            or as `(n_out, n_in, kernel)`, like its older releases. `filters` gives the same view for both.
    """

    weight_layout: Literal["out_in_kernel", "kernel_in_out"] = field(default="kernel_in_out", kw_only=True)

    rank = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        layouts = {name: name for name in ("out_in_kernel", "kernel_in_out")}
        normalize_fields(self, weight_layout=look_up("weight_layout", self.weight_layout, layouts))

    def weight_shape(self, n_in: int) -> tuple[int, ...]:
        return (*super().weight_shape(n_in), 1)

    def filtered(self, ctx: Context, x: Expr) -> Tensor:
        if ctx.step.carried is None or self.padding == "same" or not ctx.streams(part := ctx.ops.compute(x)):
            return super().filtered(ctx, x)
        ((before, after),) = self.window.margins(part.shape[2:])  # earlier steps take the padding's place
        padded = ctx.ops.pad(ctx.with_history(part, before), ((0, after),))
        return ctx.ops.convolve(padded, self.filters(ctx.params["W"]), self.window.unpadded, self.groups)

    def filters(self, weights: Array) -> Array:
        if self.weight_layout == "out_in_kernel":
            return weights[..., 0]
        n_out, n_in, kernel, _ = weights.shape
        return weights.reshape(kernel, n_in, n_out).T


class Conv2D(Convolution):
    """Convolution over images, from `(n_in, H, W)` to `(n_out, H', W')`. W is `(n_out, n_in, *kernel_size)`."""

    rank = 2


class Conv3D(Convolution):
    """Convolution over volumes, from `(n_in, D, H, W)` to `(n_out, D', H', W')`. W is `(n_out, n_in, *kernel_size)`."""

    rank = 3


class Deconvolution(Convolution):
    """The adjoint of a convolution with the same window, which enlarges its input.

    An axis grows to stride * (size - 1) + the kernel's span - 2 * padding, or with "same" to stride * size.
    """

    def output_shape(self, shape: Shape) -> Shape:
        sizes = self.window.transposed_sizes(self.spatial_sizes(shape))
        return (self.output_channels(shape[0]), *sizes)

    def weight_shape(self, n_in: int) -> tuple[int, ...]:
        return (n_in, self.n_out // self.groups, *self.window.kernel)

    def output_mask(self, ctx: Context, x: Tensor) -> Tensor | None:
        if (mask := position_mask(ctx, x)) is None:
            return ctx.mask_for(x)
        window = self.window
        axes = zip(window.spans, window.stride, window.transposed_margins, strict=True)
        growth = [span - stride - sum(margin) for span, stride, margin in axes]
        return resized_mask(ctx.ops, ctx.ops.repeat(mask, window.stride), growth)

    def filtered(self, ctx: Context, x: Expr) -> Tensor:
        return ctx.ops.deconvolve(x, self.filters(ctx.params["W"]), self.window, self.groups)


class Deconv2D(Deconvolution):
    """Transposed convolution over images. W is `(n_in, n_out, *kernel_size)`."""

    rank = 2


class Deconv1D(Deconvolution):
    """Transposed convolution over time. W is `(n_in, n_out, kernel_size)`."""

    rank = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding == "causal":
            raise ConfigurationError('Deconv1D has no causal padding. Use "same" or a number.')


class Deconv3D(Deconvolution):
    """Transposed convolution over volumes. W is `(*kernel_size, n_out, n_in)`."""

    rank = 3

    def weight_shape(self, n_in: int) -> tuple[int, ...]:
        return (*self.window.kernel, self.n_out // self.groups, n_in)

    def filters(self, weights: Array) -> Array:
        return weights.transpose(4, 3, 0, 1, 2)


@dataclass(frozen=True, kw_only=True)
class Channelwise(Filtering):
    """Filters each channel alone, `depth_multiplier` = M times. Filter m of channel c gives channel c * M + m."""

    depth_multiplier: int = 1

    rank = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, depth_multiplier=check_count(self.setting("depth_multiplier"), self.depth_multiplier))

    def by_channel(self, weights: Array) -> Array:
        """The parameter W as `(n_in, depth_multiplier, *kernel)`."""
        raise NotImplementedError

    def filtered(self, ctx: Context, x: Expr) -> Tensor:
        weights = self.by_channel(ctx.params["W"])
        filters = ctx.ops.reshape(weights, math.prod(weights.shape[:2]), 1, *self.window.kernel)
        return ctx.ops.convolve(x, filters, self.window, groups=weights.shape[0])


@dataclass(frozen=True)
class DepthwiseConv2D(Channelwise):
    """One convolution per channel, from `(C, H, W)` to `(C * M, H', W')`. W is `(*kernel_size, C, M)`."""

    kernel_size: Sizes
    stride: Sizes = 1

    def output_channels(self, n_in: int) -> int:
        return n_in * self.depth_multiplier

    def weight_specs(self, n_in: int) -> Sequence[ParamSpec]:
        return [self.filter_spec((*self.window.kernel, n_in, self.depth_multiplier), n_in, self.depth_multiplier)]

    def by_channel(self, weights: Array) -> Array:
        return weights.transpose(2, 3, 0, 1)


@dataclass(frozen=True)
class SeparableConv2D(Channelwise):
    """A depthwise convolution, W of `(M, C, *kernel_size)`, then a pointwise one, pW of `(n_out, C * M, 1, 1)`."""

    n_out: int
    kernel_size: Sizes
    stride: Sizes = 1

    def weight_specs(self, n_in: int) -> Sequence[ParamSpec]:
        depth = n_in * self.depth_multiplier
        return [
            self.filter_spec((self.depth_multiplier, n_in, *self.window.kernel), n_in, self.depth_multiplier),
            self.weight("pW", (self.n_out, depth, 1, 1), (depth, depth), "C"),
        ]

    def by_channel(self, weights: Array) -> Array:
        return weights.transpose(1, 0, 2, 3)

    def filtered(self, ctx: Context, x: Expr) -> Tensor:
        return ctx.ops.convolve(super().filtered(ctx, x), ctx.params["pW"], Window.dense((1, 1)))

"""Layers without parameters that change the size of sequences, images and volumes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Margins, Sizes, Window, crop, per_axis
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.layers.base import Flow, Shape
from flatgrad.layers.context import Context, masked
from flatgrad.layers.spatial.base import Spatial, position_mask, resized_mask

Borders = int | Sequence[int | Sequence[int]]
"""One number for all sides, or for each spatial axis a number or a (before, after) pair. Stored as pairs."""


def _as_margins(name: str, value: Any, rank: int) -> Margins:
    axes = tuple(value) if isinstance(value, Iterable) else (value,) * rank
    if rank == 1 and len(axes) == 2:
        axes = (axes,)
    pairs = [tuple(axis) if isinstance(axis, Iterable) else (axis, axis) for axis in axes]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ConfigurationError(
            f"{name} must be one number, or a number or (before, after) pair for each of {rank} axes, but is {value!r}."
        )
    return tuple((check_count(name, before, 0), check_count(name, after, 0)) for before, after in pairs)


def _grown(sizes: Shape, growth: Sequence[int]) -> Shape:
    return tuple(None if size is None else size + change for size, change in zip(sizes, growth, strict=True))


def _block_counts(sizes: Shape, block: Sequence[int]) -> Shape:
    if any(size is not None and size % side for size, side in zip(sizes, block, strict=True)):
        raise ShapeError(f"Images of size {sizes} cannot be cut into blocks of {tuple(block)}. Pad or crop them.")
    return Window.blocks(block).output_sizes(sizes)


class Resizing(Spatial):
    """A linear map that moves cells. A mask is resized with the values, except with `dl4j_masks`."""

    def resize(self, ops: Ops, x: Tensor) -> Tensor:
        raise NotImplementedError

    def resize_mask(self, ops: Ops, mask: Tensor) -> Tensor:
        return self.resize(ops, mask)

    def output_mask(self, ctx: Context, x: Tensor) -> Tensor | None:
        if self.dl4j_masks or (mask := position_mask(ctx, x)) is None:
            return ctx.mask
        return self.resize_mask(ctx.ops, mask)

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        y = self.resize(ctx.ops, ctx.ops.compute(masked(x, self.input_mask(ctx, x))))
        return Flow(y, mask=self.output_mask(ctx, x))


@dataclass(frozen=True)
class Upsampling(Resizing):
    """Repeats every cell `size` times along each spatial axis."""

    size: Sizes = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, size=self.factors)

    @property
    def factors(self) -> tuple[int, ...]:
        return per_axis(self.setting("size"), self.size, self.rank)

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *Window.blocks(self.factors).transposed_sizes(self.spatial_sizes(shape)))

    def resize(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.repeat(x, self.factors)


@dataclass(frozen=True)
class ZeroPadding(Resizing):
    """Adds zeros around the input: `1`, `(1, 2)` or `((top, bottom), (left, right))`; in 1D also `(before, after)`."""

    padding: Borders = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, padding=self.margins)

    @property
    def margins(self) -> Margins:
        return _as_margins(self.setting("padding"), self.padding, self.rank)

    @property
    def growth(self) -> list[int]:
        return [before + after for before, after in self.margins]

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *_grown(self.spatial_sizes(shape), self.growth))

    def resize(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.pad(x, self.margins)

    def resize_mask(self, ops: Ops, mask: Tensor) -> Tensor:
        return resized_mask(ops, mask, self.growth)


@dataclass(frozen=True)
class Cropping(Resizing):
    """Cuts cells from the edges of the input. `cropping` is given like the `padding` of `ZeroPadding`."""

    cropping: Borders = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, cropping=self.margins)

    @property
    def margins(self) -> Margins:
        return _as_margins(self.setting("cropping"), self.cropping, self.rank)

    @property
    def growth(self) -> list[int]:
        return [-before - after for before, after in self.margins]

    def output_shape(self, shape: Shape) -> Shape:
        sizes = _grown(self.spatial_sizes(shape), self.growth)
        if any(size is not None and size < 1 for size in sizes):
            raise ShapeError(f"Cropping {self.margins} leaves nothing of an input of size {shape[1:]}. Crop less.")
        return (shape[0], *sizes)

    def resize(self, ops: Ops, x: Tensor) -> Tensor:
        return crop(x, self.margins)

    def resize_mask(self, ops: Ops, mask: Tensor) -> Tensor:
        return resized_mask(ops, mask, self.growth)


class Upsampling1D(Upsampling):
    """`Upsampling` for `(C, T)` sequences."""

    rank = 1


class Upsampling2D(Upsampling):
    """`Upsampling` for `(C, H, W)` images."""

    rank = 2


class Upsampling3D(Upsampling):
    """`Upsampling` for `(C, D, H, W)` volumes."""

    rank = 3


class ZeroPadding1D(ZeroPadding):
    """`ZeroPadding` for `(C, T)` sequences. In a stream, earlier steps take the place of the zeros in front."""

    rank = 1

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        if not ctx.streams(x):
            return super().forward(ctx, x)
        ((before, after),) = self.margins
        joined = ctx.with_history(masked(x, self.input_mask(ctx, x)), before)
        return Flow(ctx.ops.pad(joined, ((0, after),)), mask=self.output_mask(ctx, x))


class ZeroPadding2D(ZeroPadding):
    """`ZeroPadding` for `(C, H, W)` images."""

    rank = 2


class ZeroPadding3D(ZeroPadding):
    """`ZeroPadding` for `(C, D, H, W)` volumes."""

    rank = 3


class Cropping1D(Cropping):
    """`Cropping` for `(C, T)` sequences."""

    rank = 1


class Cropping2D(Cropping):
    """`Cropping` for `(C, H, W)` images."""

    rank = 2


class Cropping3D(Cropping):
    """`Cropping` for `(C, D, H, W)` volumes."""

    rank = 3


@dataclass(frozen=True)
class SpaceToDepth(Resizing):
    """Moves each block of B x B pixels into the channels, from `(C, H, W)` to `(B * B * C, H / B, W / B)`.

    Pixel (i, j) of a block goes to the channels from (i * B + j) * C, as in TensorFlow and unlike PyTorch.
    """

    block_size: int = 2

    rank = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, block_size=check_count(self.setting("block_size"), self.block_size))

    @property
    def window(self) -> Window:
        return Window.blocks([self.block_size] * 2)

    def output_shape(self, shape: Shape) -> Shape:
        sizes = _block_counts(self.spatial_sizes(shape), self.window.kernel)
        return (shape[0] * self.window.taps, *sizes)

    def resize(self, ops: Ops, x: Tensor) -> Tensor:
        blocks = _blocks(x, self.window).transpose(0, 2, 4, 3, 5, 1)
        return ops.reshape(blocks, *blocks.shape[:3], x.shape[1] * self.window.taps).moveaxis(-1, 1)

    def resize_mask(self, ops: Ops, mask: Tensor) -> Tensor:
        return ops.pool(mask, self.window, "max")


@dataclass(frozen=True)
class SpaceToBatch(Resizing):
    """Pads images with zeros, then makes one smaller image from each place in a block.

    Pixel (i, j) of the blocks of example n goes to row (i * block width + j) * N + n, so labels need those rows too.
    """

    block_size: Sizes = 2
    padding: Borders = 0

    rank = 2
    changes_batch = True

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, block_size=self.window.kernel, padding=self.margins)

    @property
    def window(self) -> Window:
        return Window.blocks(per_axis(self.setting("block_size"), self.block_size, self.rank))

    @property
    def margins(self) -> Margins:
        return _as_margins(self.setting("padding"), self.padding, self.rank)

    def output_shape(self, shape: Shape) -> Shape:
        padded = _grown(self.spatial_sizes(shape), [sum(margin) for margin in self.margins])
        return (shape[0], *_block_counts(padded, self.window.kernel))

    def resize(self, ops: Ops, x: Tensor) -> Tensor:
        blocks = _blocks(ops.pad(x, self.margins), self.window).transpose(3, 5, 0, 2, 4, 1)
        return ops.reshape(blocks, x.shape[0] * self.window.taps, *blocks.shape[3:]).moveaxis(-1, 1)

    def output_mask(self, ctx: Context, x: Tensor) -> Tensor | None:
        if self.dl4j_masks or (mask := ctx.mask_for(x)) is None:
            return ctx.mask
        return self.resize(ctx.ops, mask.broadcast_to((*mask.shape[:2], *x.shape[2:])))


def _blocks(x: Tensor, window: Window) -> Tensor:
    """Images as `(N, C, rows, block height, columns, block width)`."""
    height, width = window.kernel
    return x.reshape(*x.shape[:2], x.shape[2] // height, height, x.shape[3] // width, width)

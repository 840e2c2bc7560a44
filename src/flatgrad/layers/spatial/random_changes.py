"""Layers that change each image at random in training, as Keras's do. At inference they pass it on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from flatgrad.core.checks import check_number, normalize_fields
from flatgrad.core.expr import Expr, Operand, clip, cos, floor, sin, stop_gradient, where
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, look_up
from flatgrad.layers.base import Layer, Shape, require_rank
from flatgrad.layers.context import Context, count

Range = Sequence[float]
"""The least and the greatest value of a uniform draw, of which each image gets its own."""


@dataclass(frozen=True, kw_only=True)
class RandomChange(Layer):
    """From `(C, H, W)` to the same. A subclass defines `changed`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in fields(self):
            if setting.type in (Range, Range | None) and (ends := getattr(self, setting.name)) is not None:
                if len(ends) != 2:
                    raise ConfigurationError(f"{setting.name} must be two numbers, but is {ends!r}.")
                normalize_fields(self, **{setting.name: tuple(check_number(setting.name, end) for end in ends)})

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 3)
        return shape

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        def draw(ends: Range) -> Expr:
            return ends[0] + (ends[1] - ends[0]) * ctx.uniform(x[:, :1, :1, :1])

        return self.changed(ctx, x, draw) if ctx.training else x

    def changed(self, ctx: Context, x: Tensor, draw: Callable[[Range], Expr]) -> Expr:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class RandomFlip(RandomChange):
    """Mirrors half of the images, in the directions that are chosen."""

    horizontal: bool = True
    vertical: bool = False

    def changed(self, ctx: Context, x: Tensor, draw: Callable[[Range], Expr]) -> Expr:
        mirrored = x.flip(3) if self.horizontal else x
        return where(draw((0, 1)) < 0.5, mirrored.flip(2) if self.vertical else mirrored, x)


@dataclass(frozen=True, kw_only=True)
class RandomLevels(RandomChange):
    """Scales each channel's distance from its mean by `contrast`, adds `brightness`, and clips to `limits`."""

    contrast: Range | None = None
    brightness: Range = (0.0, 0.0)
    limits: Range = (0.0, 255.0)

    def changed(self, ctx: Context, x: Tensor, draw: Callable[[Range], Expr]) -> Expr:
        y: Expr = x
        if self.contrast:
            mean = ctx.ops.sum(x, (2, 3)) / count(ctx.ops, None, x.shape, (2, 3))
            y = (x - mean) * draw(self.contrast) + mean
        return clip(y + draw(self.brightness), *self.limits)


def _wrapped(index: Expr, size: Operand) -> Expr:
    return index - floor((index + 0.5) / size) * size


_FILLS: dict[str, Callable[[Expr, Operand], Expr]] = {
    "reflect": lambda index, size: size - 0.5 - abs(_wrapped(index, 2 * size) + 0.5 - size),
    "wrap": _wrapped,
    "nearest": lambda index, size: index,
    "constant": lambda index, size: index,
}
"""The pixel that stands for one beyond the edge, before it is clipped."""


@dataclass(frozen=True, kw_only=True)
class RandomWarp(RandomChange):
    """Rotates, zooms and shifts about the centre.

    Attributes:
        turns: The angle, in whole turns against the clock.
        height_zoom, width_zoom: How much of the image is shown, so above 1 it shrinks. The width follows the height.
        height_shift, width_shift: In shares of the image's size.
        fill: What lies beyond the edge: "reflect", "wrap", "nearest", or the "constant" `fill_value`.
        bilinear: Mix the four nearest pixels, and do not take the nearest alone.
    """

    turns: Range = (0.0, 0.0)
    height_zoom: Range = (1.0, 1.0)
    width_zoom: Range | None = None
    height_shift: Range = (0.0, 0.0)
    width_shift: Range = (0.0, 0.0)
    fill: str = "reflect"
    fill_value: float = 0.0
    bilinear: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, fill=look_up("fill", self.fill, {name: name for name in _FILLS}))
        check_number("fill_value", self.fill_value)

    def changed(self, ctx: Context, x: Tensor, draw: Callable[[Range], Expr]) -> Expr:
        ops, (rows, channels, height, width) = ctx.ops, x.shape
        angle, tall = 2 * math.pi * draw(self.turns), draw(self.height_zoom)
        sine, cosine = ops.compute(sin(angle)), ops.compute(cos(angle))
        down = (ops.arange(height)[None, None, :, None] - (height - 1) / 2) * tall
        across = (ops.arange(width)[None, None, None] - (width - 1) / 2) * (
            draw(self.width_zoom) if self.width_zoom else tall
        )
        row = ops.compute(sine * across + cosine * down + (height - 1) / 2 - draw(self.height_shift) * height)
        column = ops.compute(cosine * across - sine * down + (width - 1) / 2 - draw(self.width_shift) * width)
        pixels = ops.reshape(x.moveaxis(1, -1), rows * height * width, channels)
        first = ops.arange(rows, "int64")[:, None, None, None] * (height * width)

        def pixel(i: Expr, j: Expr) -> Expr:
            inside = (clip(_FILLS[self.fill](index, size), 0, size - 1) for index, size in ((i, height), (j, width)))
            i_inside, j_inside = (ops.compute(stop_gradient(index), "int64") for index in inside)
            values = ops.take(pixels, ops.compute(first + i_inside * width + j_inside)[:, 0]).moveaxis(-1, 1)
            is_inside = (i >= 0) & (i < height) & (j >= 0) & (j < width)
            return where(is_inside, values, self.fill_value) if self.fill == "constant" else values

        if not self.bilinear:
            return pixel(floor(row + 0.5), floor(column + 0.5))
        top, left = floor(row), floor(column)
        upper, lower = (
            pixel(i, left) * (left + 1 - column) + pixel(i, left + 1) * (column - left) for i in (top, top + 1)
        )
        return upper * (top + 1 - row) + lower * (row - top)

"""Resizing of images by interpolation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.expr import Expr, equal, floor, where
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import known
from flatgrad.errors import ConfigurationError, UnsupportedError, look_up
from flatgrad.layers.base import Flow, Layer, Shape, require_rank
from flatgrad.layers.context import Context

_MOST_WEIGHTS = 1 << 26


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys's kernel with a = -0.5."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))


def _lanczos(radius: int, x: np.ndarray) -> np.ndarray:
    return np.where(x < radius, np.sinc(x) * np.sinc(x / radius), 0)


KERNELS: dict[str, Callable[[np.ndarray], np.ndarray] | None] = {
    "nearest": None,
    "bilinear": lambda x: np.maximum(1 - x, 0),
    "bicubic": _cubic,
    "lanczos3": partial(_lanczos, 3),
    "lanczos5": partial(_lanczos, 5),
}


@dataclass(frozen=True)
class Resize(Layer):
    """From `(C, H, W)` to `(C, *size)`, with pixels as squares, as `jax.image.resize` and `tf.image.resize` have them.

    Attributes:
        method: One of `KERNELS`.
        antialias: When shrinking, widen the kernel so that every pixel counts.
        crop: Resize the largest central part that has the proportions of `size`.
        by_factor: `size` holds factors on the input's height and width.
        rounds: Give whole numbers, as for images of bytes.
    """

    size: Sequence[int]
    method: str = "bilinear"
    antialias: bool = field(default=False, kw_only=True)
    crop: bool = field(default=False, kw_only=True)
    by_factor: bool = field(default=False, kw_only=True)
    rounds: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        method = look_up("method", self.method, {name: name for name in KERNELS})
        normalize_fields(self, size=tuple(check_count("A size", size) for size in self.size), method=method)
        if len(self.size) != 2:
            raise ConfigurationError(f"Resize takes a height and a width, but its size is {self.size}.")

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 3)
        scaled = (have and have * factor for have, factor in zip(shape[1:], self.size, strict=True))
        return (shape[0], *(scaled if self.by_factor else self.size))

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        ops, have = ctx.ops, [size if size is None else int(size) for size in known(x.shape)[2:]]
        if have[0] is None or have[1] is None:
            raise UnsupportedError("Its weights depend on the size of the images. Give the network a fixed one.")
        height, width = have[0], have[1]
        rows, columns = (height * self.size[0], width * self.size[1]) if self.by_factor else self.size
        used = (width * rows // columns, height * columns // rows) if self.crop else (height, width)
        axes = zip(("ncyx,ay->ncax", "ncyx,ax->ncya"), (height, width), used, (rows, columns), strict=True)
        for spec, whole, part, wanted in axes:
            if not whole == wanted <= part:
                x = ops.einsum(spec, x, ops.constant(self._weights(whole, max(min(part, whole), 1), wanted)))
        return Flow(_rounded(x) if self.rounds else x, mask=None)

    def _weights(self, whole: int, part: int, wanted: int) -> np.ndarray:
        """For each pixel along one axis of the result, the share of each of the input's."""
        if whole * wanted > _MOST_WEIGHTS:
            raise UnsupportedError(f"Resizing {whole:,} pixels to {wanted:,} takes too large a table. Use fewer.")
        centres, scale = (np.arange(wanted)[:, None] + 0.5) * part / wanted, part / wanted
        if (kernel := KERNELS[self.method]) is None:
            weights = np.floor(centres) == np.arange(part)
        else:
            weights = kernel(np.abs(centres - 0.5 - np.arange(part)) / (max(scale, 1) if self.antialias else 1))
        before = (whole - part) // 2
        return np.pad(weights / weights.sum(1, keepdims=True), [(0, 0), (before, whole - part - before)])


def _rounded(x: Expr) -> Expr:
    """Halves go to the even neighbour."""
    up = floor(x + 0.5)
    return where(equal(up - x, 0.5), 2 * floor(up / 2), up)

"""Winograd's F(2 x 2, 3 x 3): a 2 x 2 tile of a convolution from 16 multiplications in place of 36."""

from collections.abc import Callable, Sequence
from itertools import product

from flatgrad.core.expr import Expr
from flatgrad.core.recorder import Recorder
from flatgrad.core.sizes import typical
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Window

_LEAST_CHANNELS, _LEAST_SIDE, _LEAST_TILES = 64, 4, 12
"""Below these, the passes over inputs, outputs and filters take longer than the multiplications that they save."""


def pays(images: int, sizes: Sequence[int], filters: Tensor, window: Window) -> bool:
    """`sizes` are those of one output image."""
    if filters.shape[2:] != (3, 3) or max(*window.stride, *window.dilation) > 1:
        return False
    is_wide = min(filters.shape[:2]) >= _LEAST_CHANNELS
    is_large = min(map(typical, sizes)) >= _LEAST_SIDE and typical(images * sizes[0] * sizes[1]) >= 4 * _LEAST_TILES
    return is_wide and is_large


def correlate(ops: Recorder, padded: Tensor, filters: Tensor) -> Tensor:
    """The unpadded cross-correlation of images whose sides are even."""
    tiles = padded.windows((4, 4), (2, 2), (1, 1))
    # Each of the 16 has a buffer of its own. As planes of one, they would fall on the same cache sets.
    inputs = [ops.activations(tiles.shape[:4], dtype=padded.dtype) for _ in range(16)]
    weights = [ops.empty(filters.shape[:2], dtype=padded.dtype) for _ in range(16)]
    ops.map(*zip(inputs, _both_ways(_of_inputs, _cells(tiles)), strict=True))
    ops.map(*zip(weights, _both_ways(_of_filters, _cells(filters)), strict=True))
    products = [ops.einsum("nixy,oi->noxy", *pair) for pair in zip(inputs, weights, strict=True)]
    y = ops.activations(
        (padded.shape[0], filters.shape[0], *(size - 2 for size in padded.shape[2:])), dtype=padded.dtype
    )
    ops.map(*zip(_cells(Window.blocks((2, 2)).view(y)), _both_ways(_of_products, products), strict=True))
    return y


def _cells(squares: Tensor) -> list[Tensor]:
    return [squares[..., row, column] for row, column in product(*map(range, squares.shape[-2:]))]


def _both_ways(transform: Callable[..., Sequence[Expr]], cells: Sequence[Expr]) -> list[Expr]:
    """Of the columns of a square that is given row by row, and then of its rows."""
    side = round(len(cells) ** 0.5)
    columns = (transform(*cells[start::side]) for start in range(side))
    return [cell for row in zip(*columns, strict=True) for cell in transform(*row)]


def _of_inputs(a: Expr, b: Expr, c: Expr, d: Expr) -> Sequence[Expr]:
    return a - c, b + c, c - b, b - d


def _of_filters(a: Expr, b: Expr, c: Expr) -> Sequence[Expr]:
    ends = a + c
    return a, (ends + b) * 0.5, (ends - b) * 0.5, c


def _of_products(a: Expr, b: Expr, c: Expr, d: Expr) -> Sequence[Expr]:
    return a + b + c, b - c - d

"""Padding, convolution and pooling as instructions on views.

Products read the windows of a channels-last input in place, so their scratch is no larger than the padded input.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Literal

import numpy as np

from flatgrad.core import winograd
from flatgrad.core.expr import Expr, maximum
from flatgrad.core.recorder import Recorder, shape_of
from flatgrad.core.sizes import typical
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Margins, Window, crop

MAX_UNROLLED_TAPS = 27
"""Up to here a window's taps fuse into one loop over the channels. Larger windows keep their axes, and are reduced."""


def _has_few_positions(positions: int, filters: Tensor) -> bool:
    """Whether a copy of the filters would take about as long as their product, as deep in a network on one image."""
    return 8 <= typical(positions) <= 64 and filters.shape[0] >= 128 and filters.size >= 2**18


class ConvolutionOps(Recorder):
    """The operations on the last axes of `(N, C, *space)` values."""

    def pad(self, value: Expr, margins: Margins, fill: float = 0) -> Tensor:
        """`value` with so many cells of `fill` before and after it. A negative margin cuts cells off instead."""
        if any(before < 0 or after < 0 for before, after in margins):
            value = crop(self.compute(value), tuple((max(-before, 0), max(-after, 0)) for before, after in margins))
            margins = tuple((max(before, 0), max(after, 0)) for before, after in margins)
        if not any(map(any, margins)):
            return self.compute(value)
        shape = shape_of(value)
        lead = len(shape) - len(margins)
        sizes = (size + sum(margin) for size, margin in zip(shape[lead:], margins, strict=True))
        padded = self.assign(self.activations((*shape[:lead], *sizes), dtype=self.dtype_of(value)), fill)
        self.assign(crop(padded, margins), value)
        return padded

    def repeat(self, value: Expr, factors: Sequence[int]) -> Tensor:
        """Every cell several times in a row."""
        x = self.compute(value)
        if max(factors) == 1:
            return x
        lead = x.ndim - len(factors)
        y = self.activations((*x.shape[:lead], *map(operator.mul, x.shape[lead:], factors)), dtype=x.dtype)
        self.assign(Window.blocks(factors).view(y), x.with_rank(x.ndim + len(factors)))
        return y

    def pool(self, value: Expr, window: Window, how: Literal["max", "mean"]) -> Tensor:
        """One value per window. Padding counts as 0 in a mean. On a tie, the first cell gets a maximum's gradient."""
        margins = window.margins(shape_of(value)[-window.rank :])
        windows = window.view(self.pad(value, margins, -math.inf if how == "max" else 0))
        if how == "max":
            return self._over_taps(window, how, lambda cells: cells, windows)
        return self._over_taps(window, "sum", lambda cells: cells, windows, factor=1 / window.taps)

    def convolve(self, value: Expr, filters: Tensor, window: Window, groups: int = 1) -> Tensor:
        """Cross-correlation with `(outputs, inputs / groups, *kernel)` filters."""
        start, x = len(self.tape), self.compute(value)
        margins, sizes = window.margins(x.shape[2:]), window.output_sizes(x.shape[2:])
        if groups == 1 and _has_few_positions(x.shape[0] * math.prod(sizes), filters):
            # With the positions as the product's columns, it reads the filters where they lie.
            y = self.empty((x.shape[0], filters.shape[0], *sizes), (1, 0, *range(2, x.ndim)), x.dtype)
            self._correlate(window, 1, window.view(self.pad(x, margins)), filters, y, result=2)
            return self.assign(self.activations(y.shape, dtype=y.dtype), y)
        if self.backend.trades_products and groups == 1 and winograd.pays(x.shape[0], sizes, filters, window):
            even = tuple((before, after + size % 2) for (before, after), size in zip(margins, sizes, strict=True))
            tiled = winograd.correlate(self, self.pad(x, even), filters)
            return tiled[:, :, : sizes[0], : sizes[1]]
        padded = self.pad(x, margins)
        if groups == x.shape[1] > 1:  # with nothing to sum over but the taps, these are formulas and no products
            windows = window.view(self.repeat(padded, (filters.shape[0] // groups, *[1] * window.rank)))
            weights = self._packed(filters)[(None, slice(None), 0, *[None] * window.rank)]
            return self._over_taps(window, "sum", operator.mul, windows, weights)
        y = self.activations((x.shape[0], filters.shape[0], *sizes), dtype=x.dtype)
        self._correlate(window, groups, window.view(padded), self._packed(filters), y, result=2)
        if groups == 1 == max(window.stride) and window.taps > 1 and not any(window.growth):
            # The derived gradient adds overlapping windows up. Gathering made steps with few channels 9 to 12% faster.
            def backward(dy: Expr) -> tuple[Tensor, Tensor]:
                dy = self.compute(dy).broadcast_to(y.shape)
                d_filters = self._correlate(window, 1, window.view(padded), self._like_packed(filters), dy, result=1)
                mirrored = filters.moveaxis(0, 1).flip(*range(2, filters.ndim))
                turned = self.pad(dy, tuple((after, before) for before, after in margins))
                return self.convolve(turned, mirrored, window.unpadded), d_filters

            self.custom_vjp(start, [y], [value, filters], backward)
        return y

    def deconvolve(self, value: Expr, filters: Tensor, window: Window, groups: int = 1) -> Tensor:
        """The adjoint of `convolve` with the same filters, which are now `(inputs, outputs / groups, *kernel)`."""
        x = self.compute(value)
        sizes = window.unpadded.transposed_sizes(x.shape[2:])
        whole = self.assign(self.activations((x.shape[0], filters.shape[1] * groups, *sizes), dtype=x.dtype), 0)
        self._correlate(window, groups, window.view(whole), self._packed(filters), x, result=0)
        return self.pad(whole, tuple((-before, -after) for before, after in window.transposed_margins))

    def _correlate(self, window: Window, groups: int, *views: Tensor, result: int) -> Tensor:
        """Of windows, filters and outputs, write the one that `result` numbers from the other two."""
        positions, taps = "xyz"[: window.rank], "uvw"[: window.rank]
        terms = [f"ngi{positions}{taps}", f"goi{taps}", f"ngo{positions}"]
        split = [
            view.reshape(*view.shape[:axis], groups, -1, *view.shape[axis + 1 :])
            for view, axis in zip(views, (1, 0, 1), strict=True)
        ]
        term, out = terms.pop(result), split.pop(result)
        self.einsum(f"{','.join(terms)}->{term}", *split, out=out, accumulate=result == 0)
        return views[result]

    def _like_packed(self, filters: Tensor) -> Tensor:
        """In the order `(*kernel, inputs, outputs)`, which matches channels-last activations."""
        return self.empty(filters.shape, (*range(2, filters.ndim), 1, 0), filters.dtype)

    def _packed(self, filters: Tensor) -> Tensor:
        return self.assign(self._like_packed(filters), filters)

    def _over_taps(
        self, window: Window, how: str, term: Callable[..., Expr], *arrays: Tensor, factor: float = 1
    ) -> Tensor:
        """The sum or maximum of a formula of arrays whose last axes are the kernel's."""
        y = self.activations(arrays[0].shape[: -window.rank], dtype=arrays[0].dtype)
        out = y.with_rank(arrays[0].ndim)
        if window.taps > MAX_UNROLLED_TAPS:
            getattr(self, how)(term(*arrays) * factor, out=out)
            return y
        taps = [(..., *(slice(i, i + 1) for i in tap)) for tap in np.ndindex(window.kernel)]
        total = reduce(maximum if how == "max" else operator.add, (term(*(x[tap] for x in arrays)) for tap in taps))
        self.assign(out, total if factor == 1 else total * factor)
        return y

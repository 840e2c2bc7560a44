"""The geometry of sliding windows, shared by convolution, pooling and resizing in any number of dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from flatgrad.core.checks import check_count
from flatgrad.core.sizes import Size
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, ShapeError, look_up

Shape: TypeAlias = tuple[Any, ...]
"""The shape of one example, channels first. Sizes after the first may be None: they are known per batch."""

Sizes: TypeAlias = int | Sequence[int]
"""One number for all spatial axes, or one for each."""

Margins: TypeAlias = tuple[tuple[int, int], ...]
"""Cells before and after the values, per axis."""

Padding: TypeAlias = tuple[int, ...] | Literal["same", "causal"]


def larger(a: Any, b: Any) -> Any:
    """`max` for sizes. In an export they may be open: they then have arithmetic, but cannot be compared."""
    return (a + b + abs(a - b)) // 2


def known(shape: Shape) -> Shape:
    """With None for the sizes that an export leaves open."""
    return tuple(size if isinstance(size, int | Size) else None for size in shape)


def crop(x: Tensor, margins: Margins) -> Tensor:
    """A view without the margins of the last axes."""
    return x[(..., *(slice(before, -after or None) for before, after in margins))]


def per_axis(name: str, value: object, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """Check a setting of type `Sizes`, and return one number per axis."""
    sizes = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,) * rank
    if len(sizes) != rank:
        raise ConfigurationError(f"{name} must be one number, or {rank} (one per spatial axis), but is {value!r}.")
    counts = tuple(check_count(name, size, minimum) for size in sizes)
    if any(count >= 2**31 for count in counts):  # products of these become offsets of 64 bits
        raise ConfigurationError(f"{name} must be below 2**31, but is {value!r:.60}.")
    return counts


def as_padding(name: str, value: object, rank: int) -> Padding:
    if not isinstance(value, str):
        return per_axis(name, value, rank, minimum=0)
    modes: dict[str, Padding] = {"valid": (0,) * rank, "same": "same"}
    if rank == 1:
        modes["causal"] = "causal"
    return look_up(f"padding for a {rank}D layer,", value, modes)


@dataclass(frozen=True)
class Window:
    """A kernel that slides over the last axes of an array. Sizes that are None stay None."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Padding
    strict: bool = False

    @classmethod
    def blocks(cls, sizes: Sequence[int]) -> Window:
        """Windows that lie side by side."""
        return cls(tuple(sizes), tuple(sizes), (1,) * len(sizes), (0,) * len(sizes))

    @classmethod
    def dense(cls, kernel: Sequence[int]) -> Window:
        """A window at every position where it fits."""
        return cls(tuple(kernel), (1,) * len(kernel), (1,) * len(kernel), (0,) * len(kernel))

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def taps(self) -> int:
        """The number of cells in one window."""
        return math.prod(self.kernel)

    @property
    def spans(self) -> tuple[int, ...]:
        """The extent of the dilated kernel."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation, strict=True))

    @property
    def growth(self) -> tuple[int, ...]:
        """How much longer than the input the output would be at stride 1; negative if it is shorter."""
        if isinstance(self.padding, str):
            return (0,) * self.rank
        return tuple(2 * pad - span + 1 for pad, span in zip(self.padding, self.spans, strict=True))

    @property
    def is_padded(self) -> bool:
        return isinstance(self.padding, str) or any(self.padding)

    @property
    def unpadded(self) -> Window:
        return replace(self, padding=(0,) * self.rank, strict=False)

    @property
    def transposed_margins(self) -> Margins:
        """What is cut off the whole result of a transposed convolution. Negative where "same" needs more cells."""
        margins = self.margins(self.stride)  # with "same", any multiple of the stride has these
        if self.padding != "same":
            return margins
        axes = zip(margins, self.spans, self.stride, strict=True)
        return tuple((before, span - stride - before) for (before, _), span, stride in axes)

    def output_sizes(self, sizes: Shape) -> Shape:
        """The number of windows along each axis."""
        counts: list[int | None] = []
        for size, growth, stride in zip(sizes, self.growth, self.stride, strict=True):
            if size is None:
                counts.append(None)
                continue
            moves, rest = divmod(size + growth - 1, stride)
            if moves < 0:
                raise ShapeError(
                    f"Its window spans {self.spans}, which does not fit into an input of size {tuple(sizes)} with "
                    f'padding {self.padding}. Use a smaller kernel, a larger input or padding="same".'
                )
            if rest and self.strict:
                raise ShapeError(
                    f"It is strict, but windows that span {self.spans} at stride {self.stride} leave the end of an "
                    f"input of size {tuple(sizes)} unused. Change the kernel, stride or padding, or set strict=False."
                )
            counts.append(moves + 1)
        return tuple(counts)

    def transposed_sizes(self, counts: Shape) -> Shape:
        """The size of the input that has `counts` windows: the output size of a transposed convolution."""
        sizes = []
        for count, growth, stride in zip(counts, self.growth, self.stride, strict=True):
            last = stride if isinstance(self.padding, str) else 1 - growth
            sizes.append(None if count is None else (count - 1) * stride + last)
        if any(size is not None and size < 1 for size in sizes):
            raise ShapeError(
                f"Padding {self.padding} cuts away the whole result for an input of size {tuple(counts)}. Use less."
            )
        return tuple(sizes)

    def margins(self, sizes: Sequence[int]) -> Margins:
        """The padding around an input. With "same", an odd cell goes after it.

        Where the stride is so long that "same" leaves cells over, DL4J skips half of them: `before` is then negative.
        """
        if self.padding == "causal":
            return tuple((span - 1, 0) for span in self.spans)
        if self.padding == "same":
            axes = zip(sizes, self.spans, self.stride, strict=True)
            totals = [span - 1 - (size - 1) % stride for size, span, stride in axes]
            counts = [(larger(total, 0), larger(0 - total, 0)) for total in totals]
            return tuple((missing // 2 - spare // 2, missing - missing // 2) for missing, spare in counts)
        return tuple((pad, pad) for pad in self.padding)

    def view(self, padded: Tensor) -> Tensor:
        """All windows without a copy: `(..., *sizes)` becomes `(..., *positions, *kernel)`."""
        return padded.windows(self.kernel, self.stride, self.dilation)

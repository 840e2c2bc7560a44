"""Strided views on memory that a backend may not have allocated yet."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from flatgrad.core.expr import Expr
from flatgrad.core.sizes import are_static, highest, typical
from flatgrad.core.spans import Span
from flatgrad.errors import ShapeError

DeviceArray: TypeAlias = Any
"""A NumPy array or, on a GPU, a PyTorch tensor. PyTorch is optional, so the type cannot be spelled out."""

_ALL = slice(None)


class Argument(NamedTuple):
    """Memory whose address comes with each call: the `number` among its addresses, and `offset` bytes further on."""

    number: int
    offset: int = 0


class Storage:
    """A run of numbers of one type: a backend's flat vector `array`, an `argument`, or else scratch.

    Scratch that is made in a loop has an equal part for each of its `rounds`.
    """

    __slots__ = ("argument", "array", "dtype", "is_scratch", "rounds", "size")

    def __init__(
        self, size: int, dtype: np.dtype, array: DeviceArray = None, rounds: int = 1, argument: Argument | None = None
    ) -> None:
        self.size, self.dtype, self.array, self.rounds, self.argument = size, dtype, array, rounds, argument
        self.is_scratch = array is None and argument is None


@dataclass(frozen=True)
class Counter:
    """The variable of an `Ops.loop`, for use as an index: `first`, then `increment` more in each of `count` rounds."""

    first: int
    increment: int
    count: int

    def __add__(self, shift: int) -> Counter:
        return Counter(self.first + shift, self.increment, self.count)

    def __sub__(self, shift: int) -> Counter:
        return self + -shift


AxisIndex: TypeAlias = int | slice | Counter | EllipsisType | None


class Tensor(Expr):
    """A view on a storage. Strides count elements; inside a loop, the view moves by `advance` each round."""

    __slots__ = ("advance", "offset", "shape", "storage", "strides")

    def __init__(
        self, storage: Storage, shape: Iterable[int], strides: Iterable[int], offset: int = 0, advance: int = 0
    ) -> None:
        self.storage = storage
        self.shape = tuple(shape)
        self.strides = tuple(strides)
        self.offset = offset
        self.advance = advance

    @classmethod
    def dense(cls, storage: Storage, shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
        """A view without gaps. `order` lists the axes from the slowest to the fastest; the default is row-major."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = stride
            stride *= shape[axis]
        return cls(storage, shape, strides)

    @classmethod
    def of(cls, vector: DeviceArray) -> Tensor:
        """The whole of a backend's flat vector."""
        dtype = np.dtype(str(vector.dtype).removeprefix("torch."))
        return cls.dense(Storage(len(vector), dtype, vector), (len(vector),))

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, strides={self.strides}, offset={self.offset})"

    @property
    def dtype(self) -> np.dtype:
        return self.storage.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the slowest in memory to the fastest."""
        return tuple(sorted(range(self.ndim), key=lambda axis: (-abs(self.strides[axis]), self.shape[axis] == 1)))

    @property
    def overlaps(self) -> bool:
        """Whether two positions of the view may be the same element, as in sliding windows."""
        if len(self.shape) == 1 and self.strides[0] == 1:
            return False
        extent, moves = 1, [(abs(s), n) for s, n in zip(self.strides, self.shape, strict=True) if highest(n) > 1]
        if len(moves) > 1:
            moves.sort(key=lambda move: typical(move[0]))
        for stride, size in moves:
            if stride is not extent and stride < extent:
                return True
            extent = stride * size if stride is extent else extent + stride * (size - 1)
        return False

    @property
    def extent(self) -> Span:
        first, last = ends(self)
        return Span(first, last + 1)

    @property
    def key(self) -> tuple[Hashable, ...]:
        """Equal for equal views."""
        return self.storage, self.offset, self.advance, self.shape, self.strides

    def lies_like(self, other: Tensor) -> bool:
        """Whether both have the same shape, and the same layout in memory."""
        axes = zip(self.shape, self.strides, other.strides, strict=False)
        return self.shape == other.shape and all(size == 1 or own == others for size, own, others in axes)

    @property
    def T(self) -> Tensor:
        return self.transpose(*reversed(range(self.ndim)))

    def restride(self, shape: Iterable[int], strides: Iterable[int], shift: int = 0) -> Tensor:
        """Any view on the same storage, `shift` elements further on. The caller keeps it inside the storage."""
        return Tensor(self.storage, shape, strides, self.offset + shift, self.advance)

    def transpose(self, *axes: int) -> Tensor:
        return self.restride([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def moveaxis(self, source: int, destination: int) -> Tensor:
        axes = list(range(self.ndim))
        axes.insert(destination % self.ndim, axes.pop(source))
        return self.transpose(*axes)

    def flip(self, *axes: int) -> Tensor:
        flipped = {axis % self.ndim for axis in axes}
        return self[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(self.ndim))]

    def with_rank(self, ndim: int) -> Tensor:
        """Add trailing axes of size 1: a `(1, C)` bias then lines up with `(N, C, H, W)` images."""
        return self[(..., *[None] * (ndim - self.ndim))]

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        return self.restride(shape, strides_over(self, shape))

    def try_reshape(self, *shape: int) -> Tensor | None:
        """A row-major reshape as a view, or None where that needs a copy. One size may be -1."""
        known = math.prod(size for size in shape if size != -1)
        shape = tuple(self.size // (known or 1) if size == -1 else size for size in shape)
        if math.prod(shape) != self.size or any(size < 0 for size in shape):
            raise ShapeError(f"An array of shape {self.shape} cannot be reshaped to {shape}.")
        if shape == self.shape or not self.size:
            return self.restride(
                shape, self.strides if shape == self.shape else Tensor.dense(self.storage, shape).strides
            )
        # From the fastest axis on, old axes are taken up as new ones need them. Those that merge must leave no gap.
        old = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides, stride, taken, used = [], old[-1][1] if old else 1, 1, 1
        end = stride
        for size in reversed(shape):
            while taken < used * size:
                count, step = old.pop()
                if taken == used:
                    stride = step
                elif step != end:
                    return None
                taken, end = taken * count, step * count
            strides.append(stride)
            stride, used = stride * size, used * size
        return self.restride(shape, strides[::-1])

    def reshape(self, *shape: int) -> Tensor:
        """A row-major reshape as a view. `Ops.reshape` also copies where it must."""
        view = self.try_reshape(*shape)
        if view is None:
            raise ShapeError(f"{self} cannot be viewed as {shape}. Use ops.reshape, which copies.")
        return view

    def windows(self, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
        """Sliding windows over the last axes: `(..., *sizes)` becomes `(..., *positions, *kernel)`."""
        lead = self.ndim - len(kernel)
        sizes, steps = self.shape[lead:], self.strides[lead:]
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        positions = [(n - span) // s + 1 for n, span, s in zip(sizes, spans, stride, strict=True)]
        if any(count < 1 for count in positions):
            raise ShapeError(f"A window that spans {tuple(spans)} does not fit into an input of size {sizes}.")
        moves = [step * factor for factors in (stride, dilation) for step, factor in zip(steps, factors, strict=True)]
        return self.restride((*self.shape[:lead], *positions, *kernel), (*self.strides[:lead], *moves))

    def __getitem__(self, key: AxisIndex | tuple[object, ...]) -> Tensor:
        """NumPy's basic indexing; a loop's `Counter` may stand for an integer."""
        items = cast("list[AxisIndex]", list(key)) if isinstance(key, tuple) else [key]
        kinds = list(map(type, items))
        at = kinds.index(EllipsisType) if EllipsisType in kinds else len(items)
        items[at : at + 1] = [_ALL] * (len(self.shape) - len(items) + kinds.count(NoneType) + (at < len(items)))
        axes = zip(self.shape, self.strides, strict=True)
        shape, strides, offset, advance = [], [], self.offset, self.advance
        for item in items:
            size, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                first, step, count = (0, 1, size) if item is None or item is _ALL else _sliced(size, item)
                shape.append(count)
                strides.append(stride * step)
                offset += stride * first
            elif isinstance(item, Counter):
                ends = (item.first, item.first + item.increment * (item.count - 1))
                if item.count and not all(0 <= end < size for end in ends):
                    raise IndexError(f"{item} leaves an axis of size {size}.")
                offset += stride * item.first
                advance += stride * item.increment
            elif item is not ...:
                if not -size <= item < size:
                    raise IndexError(f"The index {item} leaves an axis of size {size}.")
                offset += stride * (item + size if item < 0 else item)
        return Tensor(self.storage, shape, strides, offset, advance)


def ends(view: Tensor) -> tuple[int, int]:
    """The first element of the storage that a view touches, and the last."""
    before = after = 0
    for size, stride in zip(view.shape, view.strides, strict=True):
        if (move := (size - 1) * stride) < 0:
            before += move
        else:
            after += move
    return view.offset + before, view.offset + after


def strides_over(view: Tensor, shape: Sequence[int]) -> Sequence[int]:
    """A view's strides when it is broadcast to a shape."""
    if len(shape) == len(view.shape) and all(map(operator.is_, shape, view.shape)):
        return view.strides
    added = len(shape) - len(view.shape)
    if added >= 0:
        axes = zip(view.strides, view.shape, shape[added:], strict=True)
        kept = [stride if n == m else 0 for stride, n, m in axes if n in (m, 1)]
        if len(kept) == len(view.shape):
            return [0] * added + kept
    raise ShapeError(f"An array of shape {view.shape} does not broadcast to {tuple(shape)}.")


def _sliced(size: int, part: slice) -> tuple[int, int, int]:
    """The first index, the step and the count of `range(size)[part]`."""
    if are_static((size, part.start, part.stop, part.step)):
        chosen = range(size)[part]
        return chosen.start, chosen.step, len(chosen)
    step = 1 if part.step is None else part.step
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, stop = (
        default if end is None else max(end + size, low) if end < 0 else high if end > high else end
        for end, default in zip((part.start, part.stop), (low, high) if step > 0 else (high, low), strict=True)
    )
    return first, step, max(-((first - stop) // step), 0)


def broadcast_shapes(shapes: Iterable[Sequence[int]]) -> tuple[int, ...] | None:
    """As in NumPy, or None if they do not fit together."""
    result: list[int] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                return None
    return tuple(result)


def largest(tensors: Iterable[Tensor]) -> Tensor | None:
    return max(tensors, key=lambda tensor: typical(tensor.size), default=None)

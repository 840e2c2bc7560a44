"""The arrays of an exported network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from flatgrad.core.expr import Expr

Dimension: TypeAlias = Any
"""A whole number or, for an axis that is open, an object with the same arithmetic."""

FLOAT, INT64 = 1, 7
"""ONNX's numbers for the types that `Cast` converts to."""

END = 2**63 - 1
"""A `Slice` bound beyond the end of any axis."""


class ExportedArray(Expr):
    """An array of a builder. It has the views of a `Tensor`, and like one it can stand in formulas."""

    __slots__ = ("builder", "handle", "is_truth")

    def __init__(self, builder: Any, handle: Any) -> None:
        self.builder, self.handle, self.is_truth = builder, handle, False

    @property
    def shape(self) -> tuple[Dimension, ...]:
        return self.builder.shape_of(self.handle)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> ExportedArray:
        return self.transpose(*reversed(range(self.ndim)))

    def transpose(self, *axes: int) -> ExportedArray:
        return self if list(axes) == sorted(axes) else self.builder.op("Transpose", self, perm=list(axes))

    def moveaxis(self, source: int, destination: int) -> ExportedArray:
        axes = list(range(self.ndim))
        axes.insert(destination % self.ndim, axes.pop(source))
        return self.transpose(*axes)

    def flip(self, *axes: int) -> ExportedArray:
        count = len(axes)
        return self.builder.op("Slice", self, [-1] * count, [-END] * count, list(axes), [-1] * count, shape=self.shape)

    def with_rank(self, ndim: int) -> ExportedArray:
        return self[(..., *[None] * (ndim - self.ndim))]

    def broadcast_to(self, shape: Sequence[Dimension]) -> ExportedArray:
        return self.builder.op("Expand", self, list(shape), shape=shape)

    def reshape(self, *shape: Dimension) -> ExportedArray:
        if shape == self.shape and sum(not isinstance(size, int) for size in shape) < 2:
            return self
        return self.builder.op("Reshape", self, list(shape), shape=shape)

    def __getitem__(self, key: Any) -> ExportedArray:
        """NumPy's basic indexing, with steps that are positive."""
        items = list(key) if isinstance(key, tuple) else [key]
        if ... in items:
            at = items.index(...)
            items[at : at + 1] = [slice(None)] * (self.ndim - sum(item is not None for item in items) + 1)
        cuts, dropped = [], []
        for axis, item in enumerate(item for item in items if item is not None):
            if not isinstance(item, slice):
                cuts.append((item, item + 1 or END, axis, 1))
                dropped.append(axis)
            elif item != slice(None):
                cuts.append((item.start or 0, END if item.stop is None else item.stop, axis, item.step or 1))
        kept = [item for item in items if item is None or isinstance(item, slice)]
        added = [axis for axis, item in enumerate(kept) if item is None]
        result = self.builder.op("Slice", self, *map(list, zip(*cuts, strict=True))) if cuts else self
        result = self.builder.op("Squeeze", result, dropped) if dropped else result
        return self.builder.op("Unsqueeze", result, added) if added else result

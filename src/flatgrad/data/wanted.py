"""What a model asks of a source of data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from flatgrad.layers.base import Shape

_VALUES_PER_BATCH = 1 << 21


@dataclass(frozen=True)
class Wanted:
    """What a model takes. For one that is yet to be built, only the metadata need be known.

    Attributes:
        inputs, outputs: The shape of an example by name.
        chunk_rows: The most examples to hand over at a time.
    """

    metadata: Mapping[str, Any]
    inputs: Mapping[str, Shape] = field(default_factory=dict)
    outputs: Mapping[str, Shape] = field(default_factory=dict)
    channels_last: bool = False
    dtype: Any = np.float32
    chunk_rows: int | None = None

    @classmethod
    def by(cls, net: Any) -> Self:
        """What an existing network takes."""
        inputs, outputs = (
            {name: net.shape_of(name) for name in names} for names in (net.graph.inputs, net.graph.outputs)
        )
        return cls(net.metadata, inputs, outputs, net.channels_last, net.dtype)

    @property
    def class_names(self) -> list[str] | None:
        return [str(name) for name in self.metadata.get("class_names") or ()] or None

    @property
    def shape(self) -> Shape | None:
        """That of the only input."""
        return next(iter(self.inputs.values())) if len(self.inputs) == 1 else None

    def rows_per_batch(self, values_per_example: int) -> int:
        rows = max(_VALUES_PER_BATCH // values_per_example, 1)
        return min(rows, self.chunk_rows or rows)

    def shaped(self, x: np.ndarray) -> np.ndarray:
        """Rows as images, or images as rows, if the model takes them so. No axes are ever swapped."""
        shape = self.shape
        if shape is None or None in shape or math.prod(shape) != math.prod(x.shape[1:]):
            return x
        return x.reshape(len(x), *shape) if len(shape) == 1 or x.ndim == 2 else x

"""What a source of data offers, and what it is asked for."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.data.batching import Batch
from flatgrad.data.task import Task
from flatgrad.layers.base import Shape
from flatgrad.tables.reading.options import Roles, TableOptions

_VALUES_PER_BATCH = 1 << 21


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file or folder, as the command line's flags of the same names say.

    Attributes:
        read_binary: Reads the kinds of file that this package does not know: see `formats.data_files`.
    """

    target: Sequence[str] = ()
    ignore: Sequence[str] = ()
    labels: Path | None = None
    features: str | None = None
    image_size: int | None = None
    bgr: bool = False
    table: TableOptions = field(default_factory=TableOptions)
    read_binary: Callable[[Path, Limits], np.ndarray | Batch | None] | None = None

    @property
    def limits(self) -> Limits:
        return self.table.limits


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


KeptColumns = Mapping[str, Sequence[str]]
"""Columns of text that say which example is which, by their heading."""


class Source(Protocol):
    """A file or folder of examples. Batches hold raw values: the model's normalizer has yet to be applied."""

    def study(self, roles: Roles, task: Task | None) -> dict[str, Any]:
        """The metadata of a new model for this data. It has "class_names" unless the task is regression."""

    def batches(self, wanted: Wanted) -> Iterator[Batch]:
        """The examples that have labels, in order."""

    def features(self, wanted: Wanted, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, KeptColumns]]:
        """All examples in order, without labels, and the columns named in `keep`."""

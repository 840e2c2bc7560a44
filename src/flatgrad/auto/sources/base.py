"""What a source of data offers, and what it is asked for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.data.batching import Batch
from flatgrad.data.task import Task
from flatgrad.data.wanted import Wanted
from flatgrad.tables.reading.options import Roles, TableOptions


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

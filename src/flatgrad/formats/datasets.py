"""Files written by ND4J's `DataSet.save` and `MultiDataSet.save`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.data.batching import Batch
from flatgrad.formats.nd4j import take_array
from flatgrad.formats.sniffing import identify
from flatgrad.formats.streams import FieldReader, Readable, name_of, reading_seekable

_FEATURES, _LABELS, _LABELS_ARE_FEATURES, _FEATURE_MASK, _LABEL_MASK = 1, 2, 4, 8, 16

Arrays = Sequence[np.ndarray | None]


@dataclass(frozen=True, eq=False)
class DataSet:
    """Examples as DL4J stored them, with one list entry per network input or output. `fit` takes it as it is."""

    features: Arrays
    labels: Arrays
    feature_masks: Arrays
    label_masks: Arrays

    @property
    def x(self) -> Any:
        """The features: an array, or a list if there are several. `y`, `mask` and `label_mask` are alike, or None."""
        return _bare(self.features)

    @property
    def y(self) -> Any:
        return _bare(self.labels)

    @property
    def mask(self) -> Any:
        return _bare(self.feature_masks)

    @property
    def label_mask(self) -> Any:
        return _bare(self.label_masks)

    def to_batch(self) -> Batch:
        return Batch(self.x, self.y, self.mask, self.label_mask)


def _bare(arrays: Arrays) -> Any:
    if all(array is None for array in arrays):
        return None
    return arrays[0] if len(arrays) == 1 else list(arrays)


def load_dataset(source: Readable, *, limits: Limits = DEFAULT_LIMITS) -> DataSet:
    """Read a `DataSet` or `MultiDataSet` from a path, bytes or an open file. Example metadata is left unread."""
    with reading_seekable(source) as file:
        fields = FieldReader(file, f"{name_of(source)} as a DL4J data set")
        kind = identify(file)
        if kind.name == "dataset":
            return _take_single(fields, limits)
        if kind.name == "multi_dataset":
            return _take_multiple(fields, limits)
        raise fields.error(f"it is {kind.description}")


def _take_single(fields: FieldReader, limits: Limits) -> DataSet:
    flags = fields.number("B")

    def optional(flag: int) -> list[np.ndarray]:
        return [take_array(fields, limits)] if flags & flag else []

    features = optional(_FEATURES)
    labels = features if flags & _LABELS_ARE_FEATURES else optional(_LABELS)
    return DataSet(features, labels, optional(_FEATURE_MASK), optional(_LABEL_MASK))


def _take_multiple(fields: FieldReader, limits: Limits) -> DataSet:
    counts = [fields.number("I") for _ in range(4)]
    features, labels, *masks = ([take_array(fields, limits) for _ in range(count)] for count in counts)
    # A single -1 stands for "no mask".
    present = ([None if mask.size == 1 and mask.item() == -1 else mask for mask in group] for group in masks)
    return DataSet(features, labels, *present)

"""Examples that are arrays already."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from flatgrad.auto.sources.base import KeptColumns, ReadOptions, Wanted
from flatgrad.data.arrays import idx_labels_beside, is_idx, read_idx, read_numpy
from flatgrad.data.batching import Batch
from flatgrad.data.notices import notify, some_of
from flatgrad.data.rows import arrays_of, cut
from flatgrad.data.task import MOST_NUMBERED_CLASSES, Task
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.reading.options import Roles

ArrayData = np.ndarray | dict[str, np.ndarray] | Batch

_FEATURE_KEYS = ("x", "features", "images", "data", "inputs", "input", "x_train", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "target", "targets", "y_train", "arr_1")


def read_arrays(path: Path, options: ReadOptions) -> ArrayData | None:
    """What a file of arrays holds, or None for another kind of file."""
    if path.suffix.lower() in (".npy", ".npz"):
        return read_numpy(path, options.limits)
    if is_idx(path):
        return read_idx(path, options.limits)
    return options.read_binary(path, options.limits) if options.read_binary else None


def read_one_array(path: Path, options: ReadOptions) -> np.ndarray:
    """The only array of a file, or the cells of a text file as numbers."""
    arrays = read_arrays(path, options)
    if arrays is None:
        from flatgrad.auto.sources.tables import read_cells

        return read_cells(path, options.limits)
    if isinstance(arrays, dict) and len(arrays) == 1:
        (arrays,) = arrays.values()
    if not isinstance(arrays, np.ndarray):
        raise DataError(f"{path} must hold one array, but holds several. Save the one that is meant by itself.")
    return arrays


def _read_labels(path: Path, options: ReadOptions) -> np.ndarray:
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        from flatgrad.auto.sources.tables import read_class_names

        if (names := read_class_names(path, options.limits)) is not None:
            return names
    return read_one_array(path, options)


class ArraySource:
    def __init__(self, title: str, arrays: ArrayData, options: ReadOptions, labels: np.ndarray | None = None) -> None:
        self.title, self.arrays, self.options, self.labels = title, arrays, options, labels

    @classmethod
    def of_file(cls, path: Path, arrays: ArrayData, options: ReadOptions) -> Self:
        if options.ignore or (options.target and not isinstance(arrays, dict)):
            raise ConfigurationError(f"{path} is read as arrays, which have no columns for --target or --ignore.")
        labels = options.labels or idx_labels_beside(path)
        return cls(str(path), arrays, options, _read_labels(labels, options) if labels else None)

    def study(self, roles: Roles, task: Task | None) -> dict[str, Any]:
        batch = self.whole(Wanted({}), labelled=True)
        if task == Task.REGRESSION:
            return {}
        if _is_one_hot(batch.y):
            return {"class_names": [str(index) for index in range(batch.y.shape[1])]}
        values = np.unique(batch.y)
        if task is None and not _are_classes(batch, values):
            return {}
        if len(values) < 2:
            raise DataError(f"{self.title}: the label is always {values[0]}, so there is nothing to learn.")
        return {"class_names": [_name_of(value) for value in values.tolist()]}

    def batches(self, wanted: Wanted) -> Iterator[Batch]:
        whole = self.whole(wanted, labelled=True)
        if isinstance(y := whole.y, np.ndarray):
            if wanted.class_names and not _is_one_hot(y):
                y = self._class_indices(y[:, 0] if y.shape[1:] == (1,) else y, wanted.class_names)
            elif y.ndim == 1 and not wanted.outputs:
                y = y[:, None]
        return self._in_pieces(whole._replace(y=y), wanted)

    def features(self, wanted: Wanted, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, KeptColumns]]:
        if keep:
            raise ConfigurationError(f"--keep names columns of a table, but {self.title} holds arrays.")
        whole = self.whole(wanted, labelled=False)
        return ((batch, {}) for batch in self._in_pieces(Batch(whole.x, mask=whole.mask), wanted))

    def whole(self, wanted: Wanted, *, labelled: bool) -> Batch:
        if isinstance(self.arrays, Batch):
            names = (wanted.inputs, wanted.outputs) * 2
            batch = Batch(*map(self._named, self.arrays, names))
        elif isinstance(self.arrays, dict):
            batch = self._from_keys(self.arrays, wanted, labelled=labelled and self.labels is None)
        else:
            batch = Batch(self.arrays)
        if labelled and self.labels is not None:
            batch = batch._replace(y=self.labels)
        if labelled and batch.y is None:
            raise DataError(
                f"{self.title} has no labels. Give their file with --labels, or if they are a column, give --target."
            )
        shapes = [array.shape for array in arrays_of(batch)]
        if len({shape[:1] for shape in shapes}) > 1 or not all(shape and all(shape) for shape in shapes):
            raise DataError(f"{self.title}: all arrays must have one row per example, but their shapes are {shapes}.")
        return batch

    def _named(self, part: Any, names: Mapping[str, Any]) -> Any:
        """The several arrays of a `MultiDataSet` come in the order of a graph's inputs or outputs."""
        if not isinstance(part, list):
            return part
        if len(part) != len(names):
            raise DataError(f"{self.title} has {len(part)} arrays per example, so it needs a graph with as many.")
        return dict(zip(names, part, strict=True))

    def _from_keys(self, arrays: Mapping[str, np.ndarray], wanted: Wanted, *, labelled: bool) -> Batch:
        """A graph's several inputs, outputs and masks go by its names, as in "left" and "left_mask"."""
        keys = {key.lower(): key for key in arrays} | {key: key for key in arrays}

        def pick(given: str | None, usual: Sequence[str], flag: str) -> np.ndarray:
            key = next((keys[name] for name in ([given] if given else usual) if name in keys), None)
            if key is None:
                raise DataError(f"{self.title} has no array {given or usual[0]!r}, but {some_of(list(arrays))}.{flag}")
            if key.lower().endswith("_train") and not given:
                notify(f"{self.title}: using the array {key!r} of {some_of(list(arrays))}.{flag}")
            return arrays[key]

        def part(names: Mapping[str, Any], given: str | None, usual: Sequence[str], flag: str, mask: str) -> Any:
            if len(names) > 1:
                masks = {name: arrays[f"{name}_mask"] for name in names if f"{name}_mask" in arrays}
                return {name: pick(name, (), " The model's names are needed.") for name in names}, masks or None
            return pick(given, (*usual, *names), f" Choose one with {flag}."), arrays.get(mask)

        only = list(arrays) if len(arrays) == 1 else []
        x, mask = part(wanted.inputs, self.options.features, (*_FEATURE_KEYS, *only), "--features", "mask")
        if not labelled:
            return Batch(x, mask=mask)
        target = next(iter(self.options.target), None)
        y, label_mask = part(wanted.outputs, target, _LABEL_KEYS, "--target", "label_mask")
        return Batch(x, y, mask, label_mask, arrays.get("sample_weight"))

    def _class_indices(self, y: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
        values, inverse = np.unique(y, return_inverse=True)
        names = [_name_of(value) for value in values.tolist()]
        if unknown := [name for name in names if name not in class_names]:
            if y.dtype.kind not in "US" and not any(name.lstrip("-").isdecimal() for name in class_names):
                return y  # they are indices or probabilities, which the network checks
            raise DataError(f"{self.title}: the label {unknown[0]!r} is none of the classes, {some_of(class_names)}.")
        return np.array([class_names.index(name) for name in names])[inverse].reshape(y.shape)

    def _in_pieces(self, whole: Batch, wanted: Wanted) -> Iterator[Batch]:
        size = wanted.rows_per_batch(sum(array[0].size for array in arrays_of(whole)))
        for number, piece in enumerate(cut(whole, size)):
            for array in arrays_of(piece):
                if array.dtype.kind not in "biuf":
                    raise DataError(f"{self.title}: an array must hold numbers, but has the type {array.dtype}.")
                if not (is_finite := np.isfinite(array)).all():
                    row, *position = np.argwhere(~is_finite)[0].tolist()
                    raise DataError(
                        f"{self.title}: the value at index {[number * size + row, *position]} is "
                        f"{array[row, *position]}. Fill it in, or give the data as a table, whose gaps are filled."
                    )
            if isinstance(piece.x, np.ndarray):
                piece = piece._replace(x=wanted.shaped(piece.x[:, None] if piece.x.ndim == 1 else piece.x))
            yield piece


def _name_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _is_one_hot(y: np.ndarray) -> bool:
    """Along axis 1. The padded steps of sequences may be all zero."""
    if y.ndim < 2 or y.shape[1] < 2 or y.dtype.kind not in "biuf":
        return False
    sums = y.sum(axis=1)
    return bool(((y == 0) | (y == 1)).all() and sums.max() == 1 and (y.ndim > 2 or sums.min() == 1))


def _are_classes(batch: Batch, values: np.ndarray) -> bool:
    if batch.y.dtype.kind in "USb":
        return True
    is_per_step = batch.y.ndim == 2 and batch.x.ndim == 3 and batch.y.shape[1] == batch.x.shape[2]
    if not (batch.y.size == len(batch.y) or is_per_step) or (values != np.round(values)).any():
        return False
    counts_up = batch.y.dtype.kind in "iu" and np.array_equal(values, np.arange(len(values)))
    return len(values) <= MOST_NUMBERED_CLASSES or (counts_up and batch.y.size >= 10 * len(values))

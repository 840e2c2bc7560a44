"""Examples that are image files."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flatgrad.auto.sources.base import KeptColumns, ReadOptions, Wanted
from flatgrad.data.batching import Batch
from flatgrad.data.images import class_folders, find_images, read_image, typical_shape
from flatgrad.data.notices import notify, some_of
from flatgrad.data.task import Task
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.reading.cells import NameMatcher
from flatgrad.tables.reading.options import Roles


class ImageSource:
    def __init__(self, root: Path, options: ReadOptions) -> None:
        self.root, self.options, self.files = root, options, find_images(root)

    def study(self, roles: Roles, task: Task | None) -> dict[str, Any]:
        if task == Task.REGRESSION:
            raise ConfigurationError("A folder of images gives classes. For regression, save the images as arrays.")
        names = sorted(set(class_folders(self.root, self.files)), key=_natural_order)
        if len(names) < 2:
            raise DataError(f"{self.root} must have a subfolder for each of at least two classes, but has {names}.")
        is_nested = all(len(path.relative_to(self.root).parts) > 2 for path in self.files)
        if is_nested and len(names) <= 3 and {"train", "training"} & {name.lower() for name in names}:
            raise DataError(f"{names} in {self.root} are parts of the data, not classes. Give the one to train on.")
        shape = typical_shape(self.files, self.options.image_size, limits=self.options.limits)
        return {"class_names": names, "images": {"shape": list(shape), "bgr": self.options.bgr}}

    def batches(self, wanted: Wanted) -> Iterator[Batch]:
        folders = class_folders(self.root, self.files)
        index_of = self._class_indices(sorted(set(folders)), wanted)
        y = np.array([index_of[folder] for folder in folders])
        return (Batch(x, y[rows]) for rows, x in self._pixels(wanted))

    def features(self, wanted: Wanted, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, KeptColumns]]:
        if any(name.lower() != "file" for name in keep):
            raise ConfigurationError(f'For images, --keep takes only "file", but got {list(keep)}.')
        for rows, x in self._pixels(wanted):
            yield Batch(x), {"file": [str(path) for path in self.files[rows]]} if keep or self.root.is_dir() else {}

    def _class_indices(self, folders: Sequence[str], wanted: Wanted) -> dict[str, int]:
        if not (names := wanted.class_names):
            count = max(next(iter(wanted.outputs.values()))[0], 2)
            names = list(folders) if len(folders) == count else [str(index) for index in range(count)]
            notify(f"The model has no class names, so they are taken to be {some_of(names)}. Or give --classes.")
        found = dict(zip(folders, map(NameMatcher(names).find, folders), strict=True))
        if unknown := [folder for folder, index in found.items() if index is None]:
            raise DataError(f"{self.root}: the folder {unknown[0]!r} is none of the classes, {some_of(names, 10)}.")
        return {folder: index for folder, index in found.items() if index is not None}

    def _pixels(self, wanted: Wanted) -> Iterator[tuple[slice, np.ndarray]]:
        shape, recorded = self._shape(wanted), wanted.metadata.get("images")
        size = wanted.rows_per_batch(math.prod(shape))
        if not recorded:
            colours = ", as red, green and blue unless you give --bgr" * (shape[0] > 1)
            notify(f"Pixels go to the model's normalizer, or to --max-pixel, as values from 0 to 255{colours}.")
        for start in range(0, len(self.files), size):
            x = np.stack([read_image(path, shape, self.options.limits) for path in self.files[start : start + size]])
            if shape[0] > 1 and (self.options.bgr or (recorded and recorded.get("bgr"))):
                x[:, :3] = x[:, 2::-1].copy()
            yield slice(start, start + size), wanted.shaped(np.moveaxis(x, 1, -1) if wanted.channels_last else x)

    def _shape(self, wanted: Wanted) -> tuple[int, ...]:
        """Channels, height and width: what the model fixes, and for the rest what the images have."""
        shape = wanted.shape or ()
        if len(shape) == 3 and None not in shape:
            return (shape[-1], *shape[:-1]) if wanted.channels_last else shape
        if recorded := wanted.metadata.get("images"):
            return tuple(recorded["shape"])
        channels, height, width = typical_shape(
            self.files, self.options.image_size, shrink=False, limits=self.options.limits
        )
        if len(shape) == 3:
            return shape[-1 if wanted.channels_last else 0], height, width
        if len(shape) == 1 and "table" not in wanted.metadata:
            squares = [(count, math.isqrt(shape[0] // count), math.isqrt(shape[0] // count)) for count in (1, 3)]
            for candidate in ((channels, height, width), (1, height, width), *squares):
                if math.prod(candidate) == shape[0]:
                    return candidate
        raise DataError(f"{self.root} holds images, but the model does not take any: its inputs are {wanted.inputs}.")


def _natural_order(name: str) -> tuple[float, str]:
    return int(name) if name.isdecimal() else math.inf, name

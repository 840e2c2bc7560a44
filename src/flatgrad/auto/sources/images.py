"""Examples that are image files."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from flatgrad.auto.sources.base import KeptColumns, ReadOptions, Wanted
from flatgrad.data.batching import Batch
from flatgrad.data.image_folder import ImageFolder
from flatgrad.data.loading import in_order
from flatgrad.data.notices import notify
from flatgrad.data.streaming import Split, default_chunk_rows, split
from flatgrad.data.task import Task
from flatgrad.errors import ConfigurationError
from flatgrad.tables.reading.options import Roles


class ImageSource:
    def __init__(self, root: Path, options: ReadOptions) -> None:
        self.folder = ImageFolder(root, bgr=options.bgr, image_size=options.image_size, limits=options.limits)

    def study(self, roles: Roles, task: Task | None) -> dict[str, Any]:
        if task == Task.REGRESSION:
            raise ConfigurationError("A folder of images gives classes. For regression, save the images as arrays.")
        return self.folder.metadata_for(Wanted({}))

    @contextmanager
    def split(self, wanted: Wanted, fraction: float, seed: int) -> Iterator[Split]:
        """As `streaming.split`, with the copies of an image on one side."""
        chunk_rows = wanted.chunk_rows or default_chunk_rows(math.prod(self.folder.example_shape(wanted)))
        is_large = len(self.folder.files) > chunk_rows
        training, held_out = self.folder.split(min(fraction, chunk_rows / len(self.folder.files)), seed)
        with split(self._read(training, wanted, labelled=True), 0, seed, chunk_rows) as data:
            if held_out is not None:
                validation = _joined(in_order(held_out, wanted, labelled=True))
                everything = None if is_large or not data.everything else _joined([data.everything, validation])
                data = Split(data.training, validation, everything)
            yield data

    def batches(self, wanted: Wanted) -> Iterator[Batch]:
        return self._read(self.folder, wanted, labelled=True)

    def features(self, wanted: Wanted, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, KeptColumns]]:
        if any(name.lower() != "file" for name in keep):
            raise ConfigurationError(f'For images, --keep takes only "file", but got {list(keep)}.')
        names = map(str, self.folder.files)
        for batch in self._read(self.folder, wanted, labelled=False):
            yield batch, {"file": list(islice(names, len(batch.x)))} if keep or self.folder.root.is_dir() else {}

    def _read(self, folder: ImageFolder, wanted: Wanted, *, labelled: bool) -> Iterator[Batch]:
        batches = in_order(folder, wanted, labelled=labelled)
        if "images" not in wanted.metadata:
            colours = ", as red, green and blue unless you give --bgr" * (folder.example_shape(wanted)[0] > 1)
            notify(f"Pixels go to the model's normalizer, or to --max-pixel, as values from 0 to 255{colours}.")
        return iter(batches)


def _joined(batches: Iterable[Batch]) -> Batch:
    return Batch(*map(np.concatenate, zip(*((batch.x, batch.y) for batch in batches), strict=True)))

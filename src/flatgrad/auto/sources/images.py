"""Examples that are image files."""

import copy
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self

from flatgrad.auto.sources.base import KeptColumns, ReadOptions, Wanted
from flatgrad.data.batching import Batch
from flatgrad.data.image_folder import ImageFolder
from flatgrad.data.loading import in_order
from flatgrad.data.notices import notify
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

    def split(self, fraction: float, seed: int) -> tuple[Self, Self | None]:
        """As `ImageFolder.split`."""
        first, second = copy.copy(self), copy.copy(self)
        first.folder, held_out = self.folder.split(fraction, seed)
        second.folder = self.folder if held_out is None else held_out
        return first, None if held_out is None else second

    def batches(self, wanted: Wanted) -> Iterator[Batch]:
        return self._read(wanted, labelled=True)

    def features(self, wanted: Wanted, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, KeptColumns]]:
        if any(name.lower() != "file" for name in keep):
            raise ConfigurationError(f'For images, --keep takes only "file", but got {list(keep)}.')
        names = map(str, self.folder.files)
        for batch in self._read(wanted, labelled=False):
            yield batch, {"file": list(islice(names, len(batch.x)))} if keep or self.folder.root.is_dir() else {}

    def _read(self, wanted: Wanted, *, labelled: bool) -> Iterator[Batch]:
        batches = in_order(self.folder, wanted, labelled=labelled)
        if "images" not in wanted.metadata:
            colours = ", as red, green and blue unless you give --bgr" * (self.folder.example_shape(wanted)[0] > 1)
            notify(f"Pixels go to the model's normalizer, or to --max-pixel, as values from 0 to 255{colours}.")
        return iter(batches)

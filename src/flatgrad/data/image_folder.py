"""A folder of images, with one subfolder per class."""

import copy
import hashlib
import math
import os
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from flatgrad.core.checks import check_count, check_number
from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.data.batching import Batch
from flatgrad.data.image_files import find_images
from flatgrad.data.images import MODES, Levels, read_image, sample_of, typical_levels, typical_shape
from flatgrad.data.loading import DEFAULT_BATCH_SIZE, Batches, Loader, RowReader, batch_sizes, prefetched
from flatgrad.data.notices import has_flags, notify, option, some_of
from flatgrad.data.splitting import held_out_groups
from flatgrad.data.wanted import Wanted
from flatgrad.errors import ConfigurationError, DataError, FormatError

_THUMBNAIL = (3, 32, 32)
"""Images that are equal at this size count as copies."""

_Side = Annotated[int, msgspec.Meta(gt=0)]


class ImageRecord(msgspec.Struct):
    """A model's metadata "images": how its training images were read. Models of version 0.1 have no `levels`."""

    shape: tuple[_Side, _Side, _Side]
    bgr: bool = False
    levels: dict[str, tuple[float, float]] | None = None


class ImageFolder(Loader):
    """Image files for `fit`, `predict` and `evaluate`, decoded on threads as they are needed.

    Pixels run from 0 to 255. `fit` shuffles them, and has the network keep the class names and the way of reading.
    All other calls, and a loop over the folder, take the images in the order of `files`.

    Args:
        root: A folder with a subfolder for each class. For `predict`, also any folder of images, or one image.
        shape: `(channels, height, width)` or `(height, width, channels)`. By default, what the network takes, or
            else the images' usual size.
        batch_size: By default, that of `fit`.
        class_names: The classes in the order of the outputs, for a network that has no names.
        bgr: Give colours as blue, green, red, as DL4J's image loader does.
        levels: The values of 16-bit and float images that become 0 and 255. By default, the range that the
            network's training images used.
        image_size: The longer side, where neither `shape` nor the network sets it.

    Attributes:
        files: The paths of the images.
        image_shape: `shape`, as it was given.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        shape: Sequence[int] | None = None,
        batch_size: int | None = None,
        *,
        class_names: Sequence[str] | None = None,
        bgr: bool = False,
        levels: tuple[float, float] | None = None,
        image_size: int | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self.root, self.bgr, self.limits = Path(root), bgr, limits
        self.image_shape = None if shape is None else _checked_shape(shape)  # `shape` would pass for an array's
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.image_size = None if image_size is None else check_count("image_size", image_size)
        self._given_names = None if class_names is None else [str(name) for name in class_names]
        if self._given_names and len(set(self._given_names)) < len(self._given_names):
            raise ConfigurationError(f"class_names must all differ, but are {some_of(self._given_names, 20)}.")
        self._given_levels = {} if levels is None else dict.fromkeys(("integer", "float"), _checked_levels(levels))
        self.files = find_images(self.root)
        depth = len(self.root.parts)
        self._folders = np.array([path.parts[depth] if len(path.parts) > depth + 1 else "" for path in self.files])
        self._found_names = sorted(set(self._folders.tolist()) - {""}, key=_natural_order)
        self._usual_shapes: dict[bool, tuple[int, int, int]] = {}

    def __repr__(self) -> str:
        return f"<ImageFolder {self.root}: {len(self.files):,} images, {len(self.class_names)} classes>"

    @property
    def n_examples(self) -> int:
        return len(self.files)

    @property
    def has_raw_pixels(self) -> bool:
        return True

    @property
    def class_names(self) -> list[str]:
        """The given ones, or else the subfolders with images: numbers by their value, and then names."""
        return list(self._given_names or self._found_names)

    @property
    def labels(self) -> np.ndarray:
        """Each file's index in `class_names`. A network that has its own names goes by those."""
        return self._labels_among(self.class_names)

    def __iter__(self) -> Iterator[Batch]:
        is_last = self.image_shape is not None and _has_channels_last(self.image_shape)
        record = ImageRecord(self.example_shape(Wanted({}, channels_last=is_last)), self.bgr, dict(self._levels))
        metadata = {"class_names": self.class_names, "images": msgspec.to_builtins(record)}
        read = self.reader(Wanted(metadata, channels_last=is_last), labelled=bool(self._found_names))
        return iter(Batches(self, read, batch_sizes(len(self.files), self.batch_size or DEFAULT_BATCH_SIZE)))

    def reader(self, wanted: Wanted, *, labelled: bool) -> RowReader:
        record, shape = _record_of(wanted), self.example_shape(wanted)
        levels = self._given_levels or (record.levels if record else None)
        is_bgr = shape[0] > 1 and (self.bgr or (record is not None and record.bgr))
        labels = self._labels_among(self._names_of(wanted)) if labelled else None

        def read(rows: np.ndarray, rng: np.random.Generator | None) -> Batch:
            x = np.stack([read_image(self.files[row], shape, self.limits, levels) for row in rows])
            if is_bgr:
                x[:, :3] = x[:, 2::-1].copy()
            return Batch(np.moveaxis(x, 1, -1) if wanted.channels_last else x, None if labels is None else labels[rows])

        return read

    def metadata_for(self, wanted: Wanted) -> dict[str, Any]:
        names = wanted.class_names or self._names_to_learn(wanted)
        self._labels_among(names)
        record = _record_of(wanted) or ImageRecord((1, 1, 1), levels={})
        levels = None if record.levels is None else {**self._levels, **record.levels}
        record = ImageRecord(self.example_shape(wanted), self.bgr or record.bgr, self._given_levels or levels)
        plain = msgspec.json.decode(msgspec.json.encode(record))  # with lists, as a model file gives it back
        return {"images": plain} | ({} if wanted.class_names else {"class_names": names})

    def split(self, fraction: float, seed: int) -> tuple[Self, Self | None]:
        """Two folders, for training and for validation. Each image is decoded once, to find its copies."""
        if not fraction:
            return self, None
        levels = self._levels

        def digest(path: Path) -> bytes:
            return hashlib.sha256(read_image(path, _THUMBNAIL, self.limits, levels).tobytes()).digest()

        is_held = held_out_groups(prefetched(digest, self.files), self.labels, fraction, seed)
        return (self._part(~is_held), self._part(is_held)) if is_held.any() else (self, None)

    def _part(self, is_kept: np.ndarray) -> Self:
        part = copy.copy(self)
        part.files, part._folders = [self.files[row] for row in np.flatnonzero(is_kept)], self._folders[is_kept]
        return part

    def fingerprint_of_examples(self) -> str:
        """Of the names and sizes of all files, and the content of a sample. The folder may have moved."""
        listing = [(path.relative_to(self.root).as_posix(), path.stat().st_size) for path in self.files]
        settings = self.image_shape, self.image_size, self._given_names, self.bgr, self._given_levels
        checksum = zlib.crc32(ascii((listing, settings)).encode())
        for path in sample_of(self.files):
            with path.open("rb") as file:
                checksum = zlib.crc32(file.read(1 << 18), checksum)
        return f"{checksum:08x}"

    @cached_property
    def _levels(self) -> dict[str, tuple[float, float]]:
        found: Levels = self._given_levels or typical_levels(self.files, self.limits)
        return {kind: (low, high) for kind, (low, high) in found.items()}

    # Classes

    def _labels_among(self, names: Sequence[str]) -> np.ndarray:
        self._require_subfolders()
        exact, loose = {name: index for index, name in enumerate(names)}, dict[str, list[int]]()
        for index, name in enumerate(names):
            loose.setdefault(_folded(name), []).append(index)
        folders, places = np.unique(self._folders, return_inverse=True)
        indices = []
        for folder in folders.tolist():
            found = [exact[folder]] if folder in exact else loose.get(_folded(folder), [])
            if len(found) != 1:
                raise DataError(f"{self.root}: the folder {folder!r} is none of the classes, {some_of(names, 10)}.")
            indices += found
        return np.array(indices)[places]

    def _require_subfolders(self) -> None:
        if loose := [self.files[row].name for row in np.flatnonzero(self._folders == "")]:
            raise DataError(
                f"{self.root} must have one subfolder per class, but {some_of(loose)} is in none. Move it into one."
            )

    def _names_to_learn(self, wanted: Wanted) -> list[str]:
        self._require_subfolders()
        if len(names := self.class_names) < 2:
            raise DataError(f"{self.root} must have a subfolder for each of at least two classes, but has {names}.")
        is_nested = all(len(path.relative_to(self.root).parts) > 2 for path in self.files)
        if is_nested and len(names) <= 3 and {"train", "training"} & {name.lower() for name in names}:
            raise DataError(f"{names} in {self.root} are parts of the data, not classes. Give the one to train on.")
        return self._for_outputs(names, wanted)

    def _for_outputs(self, names: list[str], wanted: Wanted) -> list[str]:
        if (count := _class_count(wanted)) and count != len(names):
            raise DataError(
                f"The network tells {count} classes apart, but {self.root} has {len(names)}: {some_of(names, 10)}. "
                f"Give it an output layer for {len(names)}, as with fg.Transfer, or name all {count} with "
                f"{_names_option()}."
            )
        return names

    def _names_of(self, wanted: Wanted) -> list[str]:
        """Only a training folder shows the order of the classes: another may lack some, or be sorted otherwise."""
        if names := wanted.class_names:
            return names
        if self._given_names:
            return self._for_outputs(self._given_names, wanted)
        self._require_subfolders()
        digits = [str(index) for index in range(_class_count(wanted))]
        counts_from_zero = "0" in self._found_names or len(digits) == 10
        if len(digits) <= 10 and counts_from_zero and set(self._found_names) <= set(digits):
            notify("The model has no class names, so a folder's digit is taken for the index of its output.")
            return digits  # in the same order as numbers and as text
        raise DataError(
            f"The model has no class names, so nothing says which of its outputs is the folder {self._found_names[0]!r}"
            f" in {self.root}. List all classes in the order of the outputs, with {_names_option()}."
        )

    # Sizes

    def example_shape(self, wanted: Wanted) -> tuple[int, int, int]:
        """Channels, height and width: what is given, what the model fixes, and for the rest what the images have."""
        fixed, record = wanted.shape or (), _record_of(wanted)
        if given := self.image_shape:
            is_last = _has_channels_last(given) or (wanted.channels_last and given == fixed)
            return (given[2], given[0], given[1]) if is_last else given
        fixed = (fixed[-1], *fixed[:-1]) if wanted.channels_last and fixed else fixed
        if len(fixed) == 3 and None not in fixed:
            return fixed
        usual = record.shape if record else self._usual_shape(shrink=not wanted.inputs)
        if len(fixed) == 3:
            return fixed[0] or usual[0], fixed[1] or usual[1], fixed[2] or usual[2]
        if not wanted.inputs:
            return usual
        if len(fixed) == 1 and "table" not in wanted.metadata:
            squares = [(count, math.isqrt(fixed[0] // count), math.isqrt(fixed[0] // count)) for count in (1, 3)]
            for candidate in (usual, (1, *usual[1:]), *squares):
                if math.prod(candidate) == fixed[0]:
                    return candidate
        raise DataError(f"{self.root} holds images, but the model does not take any: its inputs are {wanted.inputs}.")

    def _usual_shape(self, *, shrink: bool) -> tuple[int, int, int]:
        if shrink not in self._usual_shapes:
            self._usual_shapes[shrink] = typical_shape(self.files, self.image_size, shrink=shrink, limits=self.limits)
        return self._usual_shapes[shrink]


def _record_of(wanted: Wanted) -> ImageRecord | None:
    try:
        record = msgspec.convert(wanted.metadata.get("images"), ImageRecord | None)
        for levels in (record.levels or {}).values() if record else ():
            _checked_levels(levels)
    except (msgspec.ValidationError, ConfigurationError) as error:
        raise FormatError(f'The model\'s metadata "images" does not describe images: {error}') from None
    return record


def _class_count(wanted: Wanted) -> int:
    """0 if it is not known yet. A single output tells two classes apart."""
    shape = next(iter(wanted.outputs.values()), ())
    return max(shape[-1 if wanted.channels_last else 0] or 0, 2) if shape else 0


def _checked_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    if np.shape(shape) != (3,) or not {shape[0], shape[-1]} & set(MODES):
        raise ConfigurationError(
            f"shape must be (channels, height, width) with 1, 3 or 4 channels, as in (3, 224, 224), but is {shape!r}."
        )
    first, second, third = (check_count("Each size of shape", size) for size in shape)
    return first, second, third


def _has_channels_last(shape: Sequence[int]) -> bool:
    return shape[0] not in MODES or (shape[0] == 4 and shape[2] in (1, 3))


def _checked_levels(levels: tuple[float, float]) -> tuple[float, float]:
    if np.shape(levels) != (2,) or check_number("levels", levels[0]) >= check_number("levels", levels[1]):
        raise ConfigurationError(f"levels must be a low and a high value, as in (0, 4095), but is {levels!r}.")
    return float(levels[0]), float(levels[1])


def _names_option() -> str:
    return option("classes" if has_flags() else "class_names")


def _natural_order(name: str) -> tuple[float, str]:
    return int(name) if name.isdecimal() else math.inf, name


def _folded(name: str) -> str:
    """File systems differ in case and in how they store accents, and Windows drops a last dot."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split()).rstrip(".")

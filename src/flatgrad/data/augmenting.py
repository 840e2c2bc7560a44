"""Images that are changed at random, anew in every epoch. The network stays one that DL4J can load."""

import secrets
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.core.checks import check_count, check_number
from flatgrad.data.batching import Batch
from flatgrad.data.fingerprints import fingerprint
from flatgrad.data.image_transforms import Placement, recoloured
from flatgrad.data.loading import Batches, Loader, RowReader
from flatgrad.data.splitting import held_out_groups
from flatgrad.data.wanted import Wanted
from flatgrad.errors import ConfigurationError, DataError, ShapeError

_LARGEST = {"rotate": 180, "brightness": 1, "contrast": 1, "saturation": 1, "hue": 0.5}


@dataclass(eq=False)
class Augmented(Loader):
    """Shuffled batches of images for `fit`, each image with its own random changes.

    In other calls of a network, and as validation data, the images keep their order and are only cropped, centrally.

    Attributes:
        x: An array of images in the network's axis order, or an `ImageFolder`, which needs no `y`.
        y: Labels per image, or per pixel: those move with their image, whose edges are then mirrored, not black.
        batch_size, seed: By default, those of `fit` and of the network.
        flip, flip_vertically: Mirror half of the images.
        padding: Pixels to put around each image before it is cropped, so the most that it shifts.
        crop: The height and width to cut out at a random place; by default the image's own.
        rotate: The largest angle, in degrees either way.
        scale: The least and the greatest magnification. A number `s` stands for `(1 - s, 1 + s)`.
        brightness, contrast, saturation: Each is multiplied by a factor up to this far from 1.
        hue: The largest shift either way, as a share of the colour wheel.
        label_mask: 0 for the pixels to leave out of the loss. It moves with the labels.
        channels_last: The axis order for a loop of your own. A network that reads the batches goes by its own.
    """

    x: Any
    y: Any = None
    batch_size: int | None = None
    _: KW_ONLY
    flip: bool = True
    flip_vertically: bool = False
    padding: int = 0
    crop: int | tuple[int, int] | None = None
    rotate: float = 0.0
    scale: float | tuple[float, float] = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    hue: float = 0.0
    label_mask: Any = None
    channels_last: bool = False
    seed: int | None = None

    _passes = 0  # of the user's own loop; not a field

    def __post_init__(self) -> None:
        if not isinstance(self.x, Loader):
            self.x, self.y, self.label_mask = (_array(part) for part in (self.x, self.y, self.label_mask))
            shapes = [part.shape for part in self._arrays]
            if self.y is None or len(shapes[0]) != 4 or not len(self.x) or len({shape[:1] for shape in shapes}) > 1:
                raise ShapeError(f"Augmented takes images with 4 axes and a label for each, but got {shapes}.")
        elif self.y is not None or self.label_mask is not None:
            raise DataError("An ImageFolder has its own labels, so give Augmented no y or label_mask with it.")
        elif self.batch_size is None:
            self.batch_size = self.x.batch_size
        for name, least in (("batch_size", 1), ("padding", 0), ("seed", -(2**63))):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        for name, largest in _LARGEST.items():
            check_number(name, getattr(self, name), 0, maximum=largest)
        if np.shape(self.scale) not in ((), (2,)) or not 0 < self._scales[0] <= self._scales[1] < np.inf:
            raise ConfigurationError(f"scale must be like 0.2 or (0.8, 1.2), and above 0, but is {self.scale!r}.")
        if self.crop is not None:
            if np.shape(self.crop) not in ((), (2,)):
                raise ConfigurationError(f"crop must be a size, or a height and a width, but is {self.crop!r}.")
            for size in np.ravel(self.crop):
                check_count("crop", size)

    @property
    def _arrays(self) -> list[np.ndarray]:
        return [part for part in (self.x, self.y, self.label_mask) if part is not None]

    @property
    def _scales(self) -> tuple[float, float]:
        scale = np.asarray(self.scale, float)
        return (scale[0], scale[1]) if scale.ndim else (1 - float(scale), 1 + float(scale))

    @property
    def n_examples(self) -> int:
        return self.x.n_examples if isinstance(self.x, Loader) else len(self.x)

    @property
    def has_raw_pixels(self) -> bool:
        return isinstance(self.x, Loader) and self.x.has_raw_pixels

    def example_shape(self, wanted: Wanted) -> tuple[int, ...]:
        return self.x.example_shape(wanted) if isinstance(self.x, Loader) else self.x.shape[1:]

    def metadata_for(self, wanted: Wanted) -> dict[str, Any]:
        return self.x.metadata_for(wanted) if isinstance(self.x, Loader) else {}

    def fingerprint_of_examples(self) -> str:
        data = self.x.fingerprint_of_examples() if isinstance(self.x, Loader) else fingerprint(self._numbers)
        changes = [self.flip, self.flip_vertically, self.padding, *(getattr(self, name) for name in _LARGEST)]
        settings = np.hstack([*changes, *self._scales, 0 if self.crop is None else self.crop], dtype=float)
        return f"{data} {fingerprint([settings])}"

    @property
    def _numbers(self) -> list[np.ndarray]:
        return [part.astype(float) if part.dtype == object else part for part in self._arrays]

    def split(self, fraction: float, seed: int) -> tuple[Self, Self | None]:
        if isinstance(self.x, Loader):
            training, validation = self.x.split(fraction, seed)
            return replace(self, x=training), None if validation is None else replace(self, x=validation)
        # Labels that repeat are classes, whether they are indices or one-hot rows.
        ranks = np.unique(self._numbers[1], return_inverse=True, axis=0)[1].ravel() if self.y.ndim < 3 else None
        has_classes = ranks is not None and ranks.max() < len(ranks) / 2
        classes = ranks if ranks is not None and has_classes else np.zeros(len(self.y), int)
        is_held = held_out_groups((sha256(image.tobytes()).digest() for image in self.x), classes, fraction, seed)
        return (self._part(~is_held), self._part(is_held)) if is_held.any() else (self, None)

    def _part(self, rows: np.ndarray) -> Self:
        mask = None if self.label_mask is None else self.label_mask[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], label_mask=mask)

    def __iter__(self) -> Iterator[Batch]:
        wanted = Wanted({}, channels_last=self.channels_last)
        read = self.reader(replace(wanted, metadata=self.metadata_for(wanted)), labelled=True)
        seed, self._passes = secrets.randbits(63) if self.seed is None else self.seed, self._passes + 1
        sizes = [len(rows) for rows in np.array_split(np.arange(self.n_examples), len(self))]  # none is tiny
        return Batches(self, read, sizes, training=True, shuffle=True, seed=seed).of_pass(self._passes - 1)

    def reader(self, wanted: Wanted, *, labelled: bool) -> RowReader:
        def stored(rows: np.ndarray, rng: np.random.Generator | None) -> Batch:
            return Batch(self.x[rows], self.y[rows], None, None if self.label_mask is None else self.label_mask[rows])

        source = self.x.reader(wanted, labelled=labelled) if isinstance(self.x, Loader) else stored
        return lambda rows, rng: self._changed(source(rows, rng), wanted.channels_last, rng)

    def _changed(self, batch: Batch, channels_last: bool, rng: np.random.Generator | None) -> Batch:
        axis = -1 if channels_last else 1
        images = np.moveaxis(batch.x, axis, -1)
        placement = self._placement(len(images), images.shape[1:3], rng)
        has_maps = np.ndim(batch.y) > 2
        if rng and (self.brightness or self.contrast or self.saturation or self.hue):
            spreads = [self.brightness, self.contrast, self.saturation, self.hue]
            brightness, contrast, saturation, hue = (rng.uniform(-1, 1, (len(images), 4)) * spreads).T
            images = recoloured(images, 1 + brightness, 1 + contrast, 1 + saturation, hue)

        def moved(labels: np.ndarray | None) -> np.ndarray | None:
            if labels is None or labels.ndim < 3:
                return labels
            maps = np.moveaxis(labels, axis, -1) if labels.ndim == 4 else labels[..., None]
            if maps.shape[:-1] != images.shape[:-1]:
                raise ShapeError(
                    f"Labels per pixel must have the height and width of their images, {images.shape[1:3]}, but have "
                    f"shape {labels.shape[1:]}. Give both with the channels {'last' if channels_last else 'first'}."
                )
            maps = placement.apply(maps, mirror=True, interpolate=labels is batch.y and self._has_soft_labels)
            return np.moveaxis(maps, -1, axis) if labels.ndim == 4 else maps[..., 0]

        x = np.moveaxis(placement.apply(images, mirror=has_maps, interpolate=True), -1, axis)
        return Batch(x, moved(batch.y), None, moved(batch.label_mask))

    @cached_property
    def _has_soft_labels(self) -> bool:
        """Classes must not be blended, but a depth map or a clean image should move as smoothly as its input."""
        return self.y.dtype.kind == "f" and any((labels != labels.round()).any() for labels in self.y)

    def _placement(self, count: int, own: tuple[int, ...], rng: np.random.Generator | None) -> Placement:
        size = np.broadcast_to(own if self.crop is None else self.crop, 2)
        if (room := np.add(own, 2 * self.padding) - size).min() < 0:
            raise ShapeError(f"A crop of {self.crop} does not fit into images of {list(own)} and their padding.")
        if rng is None:
            return Placement(size, np.tile(room // 2 - self.padding, (count, 1)), np.zeros((count, 2), bool))
        corners = rng.integers(room + 1, size=(count, 2)) - self.padding
        flips = (rng.random((count, 2)) < 0.5) & np.array([self.flip_vertically, self.flip], bool)
        if not self.rotate and self._scales == (1, 1):
            return Placement(size, corners, flips)
        angles = np.radians(rng.uniform(-self.rotate, self.rotate, count))
        return Placement(size, corners, flips, (angles, rng.uniform(*self._scales, count)))


def _array(values: ArrayLike | None) -> np.ndarray | None:
    return None if values is None else np.asarray(values)

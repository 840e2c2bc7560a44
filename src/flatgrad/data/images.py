"""Decodes an image file to pixels from 0 to 255."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.errors import DataError, FlatgradError, FormatError, import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

Levels = Mapping[str, Sequence[float]]
"""For "integer" and "float" images of more than 8 bits, the two values that become 0 and 255."""

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The shares of red, green and blue in grey (ITU-R 601)."""
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Pillow goes by a file's content, and for some other formats it starts a program, such as Ghostscript."""
_DEFAULT_SIDE = 64
_SAMPLED = 200
_DRAFT_GAP = 3
"""A JPEG is decoded at a fraction of its size while that leaves this many pixels for each one wanted."""
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}


def sample_of(images: Sequence[Path]) -> Sequence[Path]:
    return images[:: -(-len(images) // _SAMPLED)]


def typical_shape(
    images: Sequence[Path], side: int | None = None, *, shrink: bool = True, limits: Limits = DEFAULT_LIMITS
) -> tuple[int, int, int]:
    """Channels, height and width that suit the images: their usual size, made smaller if it is large."""
    found = []
    for path in sample_of(images):
        with _opened(path, limits) as image:
            is_on_its_side = _orientation(image) > 4
            size = image.size if is_on_its_side else image.size[::-1]
            found.append((image.mode not in ("1", "L", "LA") and not _is_deep_grey(image), *size))
    colours, heights, widths = zip(*found, strict=True)
    height, width = statistics.median_low(heights), statistics.median_low(widths)
    longest = max(height, width)
    factor = (side or (min(longest, _DEFAULT_SIDE) if shrink else longest)) / longest
    return 3 if any(colours) else 1, max(round(height * factor), 1), max(round(width * factor), 1)


def typical_levels(images: Sequence[Path], limits: Limits = DEFAULT_LIMITS) -> Levels:
    """The range of values in use. Most of a range such as 0 to 1,023, or 0 to 1, counts as all of it."""
    extremes: dict[str, list[float]] = {}
    for path in sample_of(images):
        with _opened(path, limits) as image:
            if (planes := _deep_planes(image, path, limits)) is not None:
                colours = planes[:3][np.isfinite(planes[:3])]
                extremes.setdefault(_kind(planes), []).extend((colours.min(), colours.max()) if colours.size else ())
    levels = {}
    for kind, values in extremes.items():
        low, high = float(min(values, default=0)), float(max(values, default=0))
        top = 2.0 ** max(int(high).bit_length(), 1) - 1
        is_nominal = low == high or (low >= 0 and top / 2 <= high - low and high <= top)
        levels[kind] = [0.0, top] if is_nominal else [low, high]
    return levels


def read_image(
    path: Path, shape: Sequence[int], limits: Limits = DEFAULT_LIMITS, levels: Levels | None = None
) -> np.ndarray:
    """Pixels from 0 to 255 as `(channels, height, width)`: upright, on white where transparent, and resized.

    They are bytes, unless there are `levels`: then they are float32, and neither rounded nor clipped.
    """
    channels, height, width = shape
    if channels not in MODES:
        raise DataError(f"Images have 1, 3 or 4 channels, but the model takes examples of shape {tuple(shape)}.")
    with _opened(path, limits) as image:
        from PIL import Image

        planes = _deep_planes(image, path, limits)
        least = _DRAFT_GAP * max(height, width)
        _, box = image.draft(None, (least, least)) or (None, None)
        image.load()
        orientation = _orientation(image)

        def fitted(picture: Image.Image) -> np.ndarray:
            size = (height, width) if orientation > 4 else (width, height)
            small = picture.resize(size, Image.Resampling.BILINEAR, box)
            return np.asarray(small.transpose(Image.Transpose[_UPRIGHT[orientation]]) if orientation > 1 else small)

        if planes is None:
            if image.has_transparency_data and channels != 4:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            pixels = np.moveaxis(fitted(image.convert(MODES[channels])).reshape(height, width, channels), -1, 0)
        else:
            scaled = _in_channels(_scaled(planes, levels or {}), channels)
            pixels = np.stack([fitted(Image.fromarray(plane)) for plane in scaled])
    if levels:
        return pixels.astype(np.float32)
    return pixels if planes is None else pixels.round().clip(0, 255).astype(np.uint8)


def _orientation(image: Image) -> int:
    """EXIF's number for how the decoded image lies: 1 is upright, and from 5 on it is on its side."""
    if image.format == "TIFF":
        image.load()  # which turns it, and removes its orientation
    try:
        value = image.getexif().get(_EXIF_ORIENTATION)
        return int(value) if value in _UPRIGHT else 1
    except Exception:  # Pillow raises errors of all kinds for faulty EXIF data, and the pixels may still be sound
        return 1


def _is_deep_grey(image: Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _kind(planes: np.ndarray) -> str:
    return "float" if planes.dtype.kind == "f" else "integer"


def _deep_planes(image: Image, path: Path, limits: Limits) -> np.ndarray | None:
    """The values of a freshly opened image as `(channels, height, width)`, or None if they have only 8 bits."""
    if _is_deep_grey(image):
        return np.asarray(image)[None]
    raw_modes = [tile[3][0] if isinstance(tile[3], tuple) and tile[3] else tile[3] for tile in image.tile or ()]
    if not raw_modes or not all(str(mode)[:-4] in ("RGB", "RGBA") and mode[-4:] in _OTHER_BYTE for mode in raw_modes):
        return None
    # Of 16-bit colour, Pillow keeps the high bytes. Told that the byte order is the other one, it gives the low ones.
    with _opened(path, limits) as again:
        for index, (tile, mode) in enumerate(zip(again.tile, raw_modes, strict=True)):
            other = mode[:-4] + _OTHER_BYTE[mode[-4:]]
            arguments = (other, *tile[3][1:]) if isinstance(tile[3], tuple) else other
            again.tile[index] = getattr(tile, "_make", tuple)((*tile[:3], arguments))
        return np.moveaxis(np.asarray(image).astype(np.uint16) << 8 | np.asarray(again), -1, 0)


def _scaled(planes: np.ndarray, levels: Levels) -> np.ndarray:
    """Without levels for its kind, an image goes by convention. A value that is not finite means no data: black."""
    is_finite = np.isfinite(planes)
    top = 65535 if _kind(planes) == "integer" else 1 if planes.max(where=is_finite, initial=0) < 2 else 255
    low, high = levels.get(_kind(planes), (0, top))
    scaled = np.where(is_finite, (planes - np.float64(low)) * (255 / (high - low)), 0)
    scaled[3:] = planes[3:] / 257
    return scaled.astype(np.float32)


def _in_channels(planes: np.ndarray, channels: int) -> np.ndarray:
    """What Pillow's `convert` does for bytes."""
    colours, alpha = planes[:3], planes[3:] if len(planes) == 4 else np.full_like(planes[:1], 255)
    if channels == 4:
        return np.concatenate([np.broadcast_to(colours, (3, *colours.shape[1:])), alpha])
    if len(planes) == 4:
        colours = colours * (alpha / 255) + (255 - alpha)
    if channels < len(colours):
        return np.tensordot(LUMA, colours, 1)[None]
    return colours.repeat(channels // len(colours), 0)


@contextmanager
def _opened(path: Path, limits: Limits) -> Iterator[Image]:
    pillow = import_extra("PIL.Image", "images")
    try:
        # Given a path, Pillow maps an uncompressed TIFF file into memory, and scrambles it if it lies on its side.
        with path.open("rb") as file, pillow.open(file, formats=_FORMATS) as image:
            limits.check("image_pixels", f"The number of pixels in {path}", image.width * image.height)
            yield image
    except FlatgradError:
        raise
    except pillow.UnidentifiedImageError:
        raise FormatError(
            f"{path} cannot be read as an image (its format is unknown). Whatever its name, it must be one of "
            f"{', '.join(_FORMATS)}. Convert or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, pillow.DecompressionBombError) as error:
        raise FormatError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None

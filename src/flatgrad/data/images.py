"""Folders of images, with one subfolder per class."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.data.notices import counted, notify, some_of
from flatgrad.errors import DataError, FlatgradError, FormatError, import_extra

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Pillow goes by a file's content, and for some other formats it starts a program, such as Ghostscript."""
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DEFAULT_SIDE = 64
_EXIF_ORIENTATION = 0x0112
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def find_images(root: Path) -> list[Path]:
    """An image file, or the images anywhere below a folder, in order of their paths."""
    if not root.is_dir():
        return [root]
    files = sorted(_files_below(root, frozenset()))
    images = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise DataError(f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}) and no Parquet files.")
    if others := [str(path.relative_to(root)) for path in files if path.suffix.lower() not in IMAGE_SUFFIXES]:
        notify(f"{root}: skipping {counted(len(others), 'file')} of other kinds than images: {some_of(others)}.")
    return images


def _files_below(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links to folders are followed, unless they lead back up."""
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name.lower() in _SYSTEM_FILES:
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _files_below(path, above | {folder.resolve()})


def class_folders(root: Path, images: Sequence[Path]) -> list[str]:
    """For each image, the name of the subfolder of `root` that it lies in."""
    if loose := [path.name for path in images if path == root or path.parent == root]:
        raise DataError(f"{root} must have one subfolder per class, but {some_of(loose)} is in none. Move it into one.")
    return [path.relative_to(root).parts[0] for path in images]


def typical_shape(
    images: Sequence[Path], side: int | None = None, *, shrink: bool = True, limits: Limits = DEFAULT_LIMITS
) -> tuple[int, int, int]:
    """Channels, height and width that suit the images: their usual size, made smaller if it is large."""
    found = []
    for path in images[:: -(-len(images) // 200)]:
        with _opened(path, limits) as image:
            found.append((image.mode not in ("1", "L", "LA", "I", "I;16", "F"), *_upright_size(image)))
    colours, heights, widths = zip(*found, strict=True)
    height, width = statistics.median_low(heights), statistics.median_low(widths)
    longest = max(height, width)
    factor = (side or (min(longest, _DEFAULT_SIDE) if shrink else longest)) / longest
    return 3 if any(colours) else 1, max(round(height * factor), 1), max(round(width * factor), 1)


def _upright_size(image: Any) -> tuple[int, int]:
    """Height and width, once the image is turned upright."""
    if image.format == "TIFF":
        image.load()  # which turns it, and removes its orientation
    is_on_its_side = image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
    return (image.width, image.height) if is_on_its_side else (image.height, image.width)


def read_image(path: Path, shape: Sequence[int], limits: Limits = DEFAULT_LIMITS) -> np.ndarray:
    """Pixels from 0 to 255 as `(channels, height, width)`: upright, on white where transparent, and resized."""
    channels, height, width = shape
    if channels not in _MODES:
        raise DataError(f"Images have 1, 3 or 4 channels, but the model takes examples of shape {tuple(shape)}.")
    with _opened(path, limits) as image:
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data and channels != 4:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        pixels = np.asarray(image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR))
    return np.moveaxis(pixels.reshape(height, width, channels), -1, 0)


@contextmanager
def _opened(path: Path, limits: Limits) -> Iterator[Any]:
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
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise FormatError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None

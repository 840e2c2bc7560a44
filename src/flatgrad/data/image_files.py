"""Finds the image files below a folder."""

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from flatgrad.data.notices import counted, notify, some_of
from flatgrad.errors import DataError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_SIGNATURE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|P[1-6]\s+(#|\d+\s+\d+\s)",
    re.DOTALL,
)
"""How the formats start. A table can so be told from an image without Pillow, which is optional."""
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def is_image(path: Path) -> bool:
    """Whether a file has the name or the content of an image."""
    if not path.is_file():
        return False
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return bool(_SIGNATURE.match(file.read(32)))
    except OSError:
        return False


def find_images(root: Path) -> list[Path]:
    """An image file, or the images anywhere below a folder, in order of their paths."""
    if not root.exists():
        raise DataError(f"There is no file or folder {root}.")
    if not root.is_dir():
        return [root]
    images: list[Path] = []
    others: list[Path] = []
    for path in sorted(file for entry in _entries(root) for file in _files_below(entry)):
        (images if is_image(path) else others).append(path)
    if not images:
        raise DataError(f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}) and no Parquet files.")
    if skipped := [str(path.relative_to(root)) for path in others]:
        notify(f"{root}: skipping {counted(len(skipped), 'file')} of other kinds than images: {some_of(skipped)}.")
    return images


def _entries(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_FILES]


def _files_below(top: Path) -> Iterator[Path]:
    """Each folder is read once, however many links lead to it, and never one that `top` lies in."""
    above = top.parent.resolve()
    seen, waiting = {above, *above.parents}, deque([top])
    while waiting:
        if not (path := waiting.popleft()).is_dir():
            yield path
        elif (real := path.resolve()) not in seen:
            seen.add(real)
            for entry in _entries(path):  # links wait, so that a file goes by its own path if it has one here
                (waiting.append if entry.is_symlink() else waiting.appendleft)(entry)

"""NumPy's files and MNIST's IDX files."""

import gzip
import math
import zipfile
import zlib
from pathlib import Path

import numpy as np

from flatgrad.errors import FormatError

_IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error)


def read_numpy(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """An npy file's array, mapped so that it need not fit in memory, or an npz file's arrays by name."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return {name: np.asarray(array) for name, array in loaded.items()}
    except _DAMAGE:
        raise FormatError(
            f"{path} is not a whole NumPy file of numbers or text. Python objects are not read, as that could run "
            "code: save the array again after astype(float) or astype(str)."
        ) from None


def is_idx(path: Path) -> bool:
    try:
        start = _content(path, 4)
    except _DAMAGE:
        return False
    return len(start) == 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and start[3] > 0


def read_idx(path: Path) -> np.ndarray:
    """Two zero bytes, the type, the rank, the sizes and the values, all big-endian and perhaps gzipped."""
    try:
        content = _content(path)
        dtype, rank = np.dtype(_IDX_TYPES[content[2]]), content[3]
        shape = np.frombuffer(content, ">u4", rank, 4).tolist()
        values = np.frombuffer(content, dtype, offset=4 + 4 * rank)
        if len(values) != math.prod(shape):
            raise ValueError(f"it promises {math.prod(shape):,} values, but holds {len(values):,}")
    except _DAMAGE as error:
        raise FormatError(f"{path} is a damaged IDX file: {error}. Copy it again.") from None
    return values.reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def idx_labels_beside(images: Path) -> Path | None:
    """The labels that go with "train-images-idx3-ubyte" and the like, if they are there."""
    labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
    return labels if "images" in images.name and labels.is_file() else None


def _content(path: Path, size: int = -1) -> bytes:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        return file.read(size)

"""NumPy's files and MNIST's IDX files."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.data.packed import GZIP_ERRORS, check_gzip, check_zip, open_unpacked
from flatgrad.errors import FlatgradError, FormatError

_IDX_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_EMPTY_ROWS = 1 << 20
_DAMAGE = (ValueError, OverflowError, zipfile.BadZipFile, *GZIP_ERRORS)


def read_numpy(path: Path, limits: Limits) -> np.ndarray | dict[str, np.ndarray]:
    """An npy file's array, mapped so that it need not fit in memory, or an npz file's arrays by name."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _backed(loaded, path)
        with loaded:
            check_zip(loaded.zip, path, limits)
            for entry in loaded.zip.infolist():
                with loaded.zip.open(entry) as file:
                    _check_header(file, entry.file_size)
            return {name: _backed(np.asarray(array), path) for name, array in loaded.items()}
    except FlatgradError:
        raise
    except _DAMAGE:
        raise FormatError(
            f"{path} is not a whole NumPy file of numbers or text. Python objects are not read, as that could run "
            "code: save the array again after astype(float) or astype(str)."
        ) from None


def _check_header(file: IO[bytes], size: int) -> None:
    """NumPy allocates what an entry's header claims before it reads the values."""
    if (magic := file.read(8)).startswith(np.lib.format.MAGIC_PREFIX):
        read = np.lib.format.read_array_header_1_0 if magic[6:7] == b"\1" else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
        if math.prod(shape) * dtype.itemsize > size:
            raise EOFError


def _backed(array: np.ndarray, path: Path) -> np.ndarray:
    """Rows without any bytes are free to claim, but not to go through."""
    if not array.nbytes and array.ndim and len(array) > _MOST_EMPTY_ROWS:
        raise FormatError(f"{path} has an array of shape {array.shape} that holds nothing. Save it again without that.")
    return array


def is_idx(path: Path) -> bool:
    try:
        start = _content(path, 4)
    except _DAMAGE:
        return False
    return len(start) == 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and start[3] > 0


def read_idx(path: Path, limits: Limits) -> np.ndarray:
    """Two zero bytes, the type, the rank, the sizes and the values, all big-endian and perhaps gzipped."""
    try:
        check_gzip(path, limits)
        content = _content(path)
        dtype, rank = np.dtype(_IDX_TYPES[content[2]]), content[3]
        shape = np.frombuffer(content, ">u4", rank, 4).tolist()
        values = np.frombuffer(content, dtype, offset=4 + 4 * rank)
        if len(values) != math.prod(shape):
            raise ValueError(f"it promises {math.prod(shape):,} values, but holds {len(values):,}")
    except FlatgradError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"{path} is a damaged IDX file: {error}. Copy it again.") from None
    return _backed(values.reshape(shape), path).astype(dtype.newbyteorder("="), copy=False)


def idx_labels_beside(images: Path) -> Path | None:
    """The labels that go with "train-images-idx3-ubyte" and the like, if they are there."""
    labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
    return labels if "images" in images.name and labels.is_file() else None


def _content(path: Path, size: int = -1) -> bytes:
    with open_unpacked(path) as file:
        return file.read(size)

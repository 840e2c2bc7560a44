"""DL4J's files of examples, for the readers of data."""

from pathlib import Path

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.data.batching import Batch
from flatgrad.errors import FormatError
from flatgrad.formats.datasets import load_dataset
from flatgrad.formats.nd4j import read_array
from flatgrad.formats.sniffing import identify

_UNREADABLE = {
    "zip": "a zip archive. Unpack it, or if it is a workbook or holds arrays, name it .xlsx or .npz",
    "lfs": "a Git LFS pointer. Fetch the file with: git lfs pull",
    "pickle": "a Python pickle, which could run code. Save the data as Parquet or npz",
    "hdf5": "an HDF5 file. Save the data as Parquet or npz",
    "html": "a web page. Download the raw file instead",
}


def read_binary(path: Path, limits: Limits) -> np.ndarray | Batch | None:
    """An ND4J array or data set, or None for a file that may be a table."""
    with path.open("rb") as file:
        kind = identify(file).name
    if kind in _UNREADABLE and not (kind == "zip" and path.suffix.lower().startswith((".xls", ".ods"))):
        raise FormatError(f"{path} is not data that flatgrad reads: it is {_UNREADABLE[kind]}.")
    if kind == "array":
        return read_array(path, limits=limits)
    return load_dataset(path, limits=limits).to_batch() if kind.endswith("dataset") else None

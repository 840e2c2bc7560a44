"""The kinds of data that a model takes. Each is imported when it is needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flatgrad.auto.sources.arrays import ArraySource, read_arrays
from flatgrad.auto.sources.base import ReadOptions, Source, Wanted
from flatgrad.data.image_files import is_image
from flatgrad.errors import DataError
from flatgrad.tables.reading.parquet import parquet_files

__all__ = ["ReadOptions", "Source", "Wanted", "open_data"]


def open_data(path: Path, options: ReadOptions, metadata: Mapping[str, Any]) -> Source:
    """The reader that suits a file or folder. `metadata` is that of the model which the data is for, if any."""
    if not path.exists():
        raise DataError(f"There is no file or folder {path}.")
    if not (path.is_dir() or path.is_file()):
        raise DataError(f"{path} is a pipe or a device, but data is read more than once. Save it to a file first.")
    if is_image(path) or (path.is_dir() and not parquet_files(path)):
        from flatgrad.auto.sources.images import ImageSource

        return ImageSource(path, options)
    if path.suffix.lower() in (".json", ".jsonl"):
        raise DataError(f"{path} is JSON, which is not read as data. Save it as CSV or Parquet.")
    arrays = None if path.is_dir() else read_arrays(path, options)
    picks_columns = options.target or options.ignore or "table" in metadata
    is_table = getattr(arrays, "ndim", 0) == 2 and not options.labels and picks_columns
    if arrays is not None and not is_table:
        return ArraySource.of_file(path, arrays, options)
    from flatgrad.auto.sources.tables import TableSource

    return TableSource.of_file(path, options, metadata, arrays)

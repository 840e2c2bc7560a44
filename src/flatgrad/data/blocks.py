"""Arrays that are too large to convert at once, such as mapped bytes and sparse matrices, in blocks of rows."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from flatgrad.data.batching import Batch, checked_sparse
from flatgrad.errors import DataError

BLOCK_VALUES = 1 << 23


def block_rows(batch: Batch, dtype: np.dtype, *, is_copied: bool = False) -> int | None:
    """How many rows to convert at a time, or None for all. With `is_copied`, arrays of `dtype` count too."""
    arrays = [array for part in batch for array in _arrays(part)]
    bulky = [
        array
        for array in arrays
        if hasattr(array, "tocsr")
        or (isinstance(array, np.ndarray) and (is_copied or array.dtype != dtype or not array.flags.c_contiguous))
    ]
    values = sum(math.prod(array.shape) for array in bulky)
    if values <= 2 * BLOCK_VALUES:
        return None
    counts = {array.shape[:1] if hasattr(array, "shape") else None for array in arrays}
    return max(BLOCK_VALUES * bulky[0].shape[0] // values, 1) if len(counts) == 1 else None


def row_count(batch: Batch) -> int:
    return _arrays(batch.x)[0].shape[0]


def indexable(batch: Batch) -> Batch:
    return _changed(
        batch, lambda array: checked_sparse("The data", array).tocsr() if hasattr(array, "tocsr") else array
    )


def take(batch: Batch, rows: slice | np.ndarray) -> Batch:
    return _changed(batch, lambda array: getattr(array, "iloc", array)[rows])


def in_blocks(batch: Batch, size: int | None, work: Callable[[Batch], Any]) -> Iterator[Any]:
    """The result of `work` on each block."""
    if size is None:
        yield work(batch)
        return
    batch = indexable(batch)
    for start in range(0, row_count(batch), size):
        with _counting_from(start):
            result = work(take(batch, slice(start, start + size)))
        yield result


@contextmanager
def _counting_from(start: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise type(error)(f"{error} Rows are counted here from row {start:,}." if start else str(error)) from None


def _arrays(part: Any) -> list[Any]:
    listed = part.values() if isinstance(part, Mapping) else [part]
    return [array for array in listed if array is not None]


def _changed(batch: Batch, change: Callable[[Any], Any]) -> Batch:
    def changed(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: changed(array) for name, array in part.items()}
        return None if part is None else change(part)

    return Batch(*map(changed, batch))

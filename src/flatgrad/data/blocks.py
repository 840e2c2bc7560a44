"""Arrays that are too large to convert at once, such as mapped bytes and sparse matrices, in blocks of rows."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from flatgrad.data.batching import Batch, checked_sparse
from flatgrad.data.rows import arrays_of, map_arrays, rows_of, spans, take
from flatgrad.errors import DataError

BLOCK_VALUES = 1 << 23


def block_rows(batch: Batch, dtype: np.dtype, *, is_copied: bool = False) -> int | None:
    """How many rows to convert at a time, or None for all. With `is_copied`, arrays of `dtype` count too."""
    arrays = arrays_of(batch)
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


def indexable(batch: Batch) -> Batch:
    return map_arrays(
        lambda array: checked_sparse("The data", array).tocsr() if hasattr(array, "tocsr") else array, batch
    )


def in_blocks(batch: Batch, size: int | None, work: Callable[[Batch], Any]) -> Iterator[Any]:
    """The result of `work` on each block."""
    if size is None:
        yield work(batch)
        return
    batch = indexable(batch)
    for span in spans(rows_of(batch), size):
        with _counting_from(span.start):
            result = work(take(batch, span))
        yield result


@contextmanager
def _counting_from(start: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise type(error)(f"{error} Rows are counted here from row {start:,}." if start else str(error)) from None

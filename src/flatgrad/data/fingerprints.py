"""Checksums that tell whether `fit` is given the same data again."""

import zlib
from collections.abc import Iterable, Mapping
from operator import length_hint

import numpy as np

_MOST_BYTES = 1 << 28
"""Of a larger array, evenly spaced rows are read, so that Ctrl-C need not wait for a pass over a mapped file."""


def fingerprint(arrays: Iterable[np.ndarray]) -> str:
    checksum = 0
    for array in arrays:
        sample = array[:: array.nbytes // _MOST_BYTES + 1]
        checksum = zlib.crc32(np.ascontiguousarray(sample).data, zlib.crc32(repr(array.shape).encode(), checksum))
    return f"{checksum:08x}"


def is_repeatable(batches: object) -> bool:
    """Whether an epoch's batches are the same whenever it is read.

    An object promises that by a method `fingerprint`, which describes its data and settings.
    """
    return isinstance(batches, list | tuple) or hasattr(batches, "fingerprint")


def fingerprint_of_batches(batches: Iterable[object]) -> str:
    """Reading other iterables than lists might use them up or advance their shuffling, so they go by their kind."""
    if isinstance(batches, list | tuple):
        return fingerprint(array for batch in batches for part in _parts(batch) for array in _arrays(part))
    if hasattr(batches, "fingerprint"):
        return batches.fingerprint()
    return f"{type(batches).__qualname__} of {length_hint(batches)}"


def _parts(batch: object) -> Iterable[object]:
    return batch.to_batch() if hasattr(batch, "to_batch") else batch if isinstance(batch, list | tuple) else [batch]


def _arrays(part: object) -> list[np.ndarray]:
    """The values of a batch's part as the user gave it, which may not have been checked yet."""
    if isinstance(part, Mapping):
        return [array for item in part.values() for array in _arrays(item)]
    if isinstance(part, list | tuple) and part and hasattr(part[0], "shape"):
        return [array for item in part for array in _arrays(item)]
    if hasattr(part, "tocsr"):
        rows = part.tocsr()
        return [rows.data, rows.indices, rows.indptr]
    try:
        array = np.atleast_1d(np.asarray(part))
        return [array.astype(float) if array.dtype.kind not in "biuf" else array]
    except (TypeError, ValueError):  # `fit` explains the fault when it gets there
        return []

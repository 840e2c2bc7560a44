"""Text as counts of hashed character n-grams. Model files depend on this hash, so it must never change."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

_LENGTHS = (3, 5)
_LONGEST = 4000
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def gram_weights(texts: Sequence[str], buckets: int) -> sparse.csr_array:
    """1 + log(count) for each text's buckets. All texts are hashed at once, ten times faster than one by one."""
    encoded = [f" {' '.join(text[:_LONGEST].casefold().split())} ".encode(errors="replace") for text in texts]
    data = np.frombuffer(b"".join(encoded) + bytes(max(_LENGTHS)), np.uint8).astype(np.uint64)
    owners = np.repeat(np.arange(len(texts) + 1), [*map(len, encoded), max(_LENGTHS)])
    count = len(data) - max(_LENGTHS)
    hashes, rows, columns = np.zeros(count, np.uint64), [], []
    for length in range(1, max(_LENGTHS) + 1):
        hashes = (hashes + data[length - 1 :][:count] + np.uint64(1)) * _FACTOR
        if length in _LENGTHS:
            is_whole = owners[:count] == owners[length - 1 :][:count]
            rows.append(owners[:count][is_whole])
            columns.append((hashes[is_whole] >> np.uint64(40)) % np.uint64(buckets))
    places = np.concatenate(rows), np.concatenate(columns).astype(np.int64)
    counts = sparse.csr_array((np.ones(len(places[0]), np.float32), places), (len(texts), buckets))
    counts.data = 1 + np.log(counts.data)
    return counts


def as_slots(weights: sparse.csr_array, slots: int) -> np.ndarray:
    """So many buckets for each row, and then their weights. A longer text keeps those of the lowest buckets."""
    lengths = np.diff(weights.indptr)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    places = np.arange(weights.nnz) - weights.indptr[rows]
    result, fits = np.zeros((len(lengths), 2, slots), np.float32), places < slots
    result[rows[fits], :, places[fits]] = np.column_stack([weights.indices, weights.data])[fits]
    return result.reshape(len(lengths), -1)

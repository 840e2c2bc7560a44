"""Counts, picks and joins the rows of a `Batch` or of a dict of arrays. Frames and sparse matrices count as arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from flatgrad.data.batching import Batch

Rows = TypeVar("Rows", Batch, dict[str, np.ndarray])


def arrays_of(data: object) -> list[Any]:
    if isinstance(data, Batch | Mapping):
        return [array for part in (data.values() if isinstance(data, Mapping) else data) for array in arrays_of(part)]
    return [] if data is None else [data]


def map_arrays(change: Callable[[Any], object], data: Rows) -> Rows:
    """The same structure, with each array changed."""
    parts: Any = data  # no recursive closure: that is a cycle, and would keep a whole chunk until the next collection
    if isinstance(parts, Batch):
        parts = Batch(*(map_arrays(change, part) for part in parts))
    elif isinstance(parts, Mapping):
        parts = {name: map_arrays(change, array) for name, array in parts.items()}
    elif parts is not None:
        parts = change(parts)
    return parts


def rows_of(data: Rows) -> int:
    return arrays_of(data)[0].shape[0]


def take(data: Rows, rows: slice | np.ndarray) -> Rows:
    return map_arrays(lambda array: getattr(array, "iloc", array)[rows], data)


def spans(rows: int, size: int) -> Iterator[slice]:
    """Consecutive runs of `size` rows. The last may be shorter."""
    return (slice(start, start + size) for start in range(0, rows, size))


def cut(data: Rows, size: int) -> Iterator[Rows]:
    return (take(data, span) for span in spans(rows_of(data), size))


def join(parts: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

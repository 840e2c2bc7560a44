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

    def changed(part: object) -> Any:
        if isinstance(part, Mapping):
            return {name: changed(array) for name, array in part.items()}
        return None if part is None else change(part)

    return Batch(*map(changed, data)) if isinstance(data, Batch) else changed(data)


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

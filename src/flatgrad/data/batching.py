"""Batches as users hand them over, and their conversion to checked arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.errors import DataError, ShapeError

_CHECKED_AT_ONCE = 1 << 17


class Batch(NamedTuple):
    """One batch for `fit`. Each part is an array or, for a graph with several inputs or outputs, a dict by name."""

    x: Any
    y: Any = None
    mask: Any = None
    label_mask: Any = None
    sample_weight: Any = None


def as_batch(item: Any) -> Batch:
    """A `Batch` from a tuple such as `(x, y)`, or from an object with a `to_batch` method."""
    if hasattr(item, "to_batch"):
        return item.to_batch()
    if isinstance(item, tuple | list) and 1 <= len(item) <= len(Batch._fields):
        return Batch(*item)
    raise DataError(
        f"Each batch must be a tuple (x, y) or a Batch, but one is of type {type(item).__name__}. "
        "To train on arrays, call fit(x, y)."
    )


def as_rows(name: str, values: Any, dtype: np.dtype) -> np.ndarray:
    """Finite, row-major values of `dtype` with one row per example. Nothing is copied if they are that already."""
    if type(values) is not np.ndarray or values.dtype != dtype:
        values = _converted(name, values, dtype)
    if not values.ndim:
        raise ShapeError(f"{name} must have one row per example, but is the single value {values}.")
    if len(values) and not values.size:
        raise ShapeError(f"{name} has shape {values.shape}, so its rows hold no values.")
    rows = values if values.flags.c_contiguous and values.flags.aligned else values.copy()
    flat = rows.reshape(-1)
    for start in range(0, len(flat), _CHECKED_AT_ONCE):
        if not (is_finite := np.isfinite(flat[start : start + _CHECKED_AT_ONCE])).all():
            index = np.unravel_index(start + is_finite.argmin(), rows.shape)
            raise DataError(
                f"{name} must be finite in {dtype}, but {_place(index)} is {rows[index]}. "
                "Fill in or remove such values."
            )
    return rows


def check_weights(name: str, weights: np.ndarray) -> None:
    """A negative weight would make training raise that example's loss, without bound."""
    if weights.size and weights.min() < 0:
        index = np.unravel_index((weights < 0).argmax(), weights.shape)
        raise DataError(
            f"{name} must not be negative, but {_place(index)} is {weights[index]:g}. A weight of 0 leaves it out."
        )


def _converted(name: str, values: Any, dtype: np.dtype) -> np.ndarray:
    try:
        array = values.toarray() if hasattr(values, "toarray") else np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its values are of type {array.dtype}")
        with np.errstate(all="ignore"):
            array = _from_objects(array, dtype) if array.dtype == object else array.astype(dtype, "C", copy=False)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{name} must be a rectangular array of real numbers, but is not: {error}. "
            "Encode text as numbers, and pad sequences to one length."
        ) from None
    # What lies under the mask of a masked array is no data.
    is_masked = type(values) is not np.ndarray and isinstance(values, np.ndarray) and np.ma.is_masked(values)
    return np.where(values.mask, np.nan, array) if is_masked else array


def _from_objects(cells: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Data frames with mixed or nullable columns arrive as Python objects."""
    try:
        return cells.astype(dtype, "C")
    except (TypeError, ValueError, OverflowError):
        for index, cell in np.ndenumerate(cells):
            if not _is_number(cell):
                raise TypeError(f"{_place(index) if index else 'it'} is {cell!r:.40}") from None
        raise


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _place(index: Sequence[Any]) -> str:
    row, *position = index
    return f"row {row}" + (f", position {', '.join(map(str, position))}" if position else "")

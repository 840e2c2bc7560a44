"""Batches as users hand them over, and their conversion to checked arrays."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flatgrad.core.tensor import Tensor
from flatgrad.errors import DataError, ShapeError

Values = TypeVar("Values", np.ndarray, Tensor)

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


def as_features(item: Any) -> Batch:
    """`as_batch`, where a batch may also be the features alone."""
    return Batch(item) if hasattr(item, "shape") else as_batch(item)


def labelled_data(call: str, given: Batch, inputs: Sequence[int]) -> Batch | Iterable[Any]:
    """The one meaning of a call's data arguments: a `Batch` of all examples, or an iterable of batches.

    Args:
        inputs: The rank of one example at each of the network's inputs.
    """
    x = given.x
    if given.y is not None:
        return given
    if not (hasattr(x, "to_batch") or isinstance(x, Iterable)) or hasattr(x, "shape") or isinstance(x, Mapping | str):
        found = repr(x) if np.isscalar(x) else f"a {type(x).__name__}"
        raise DataError(f"{call} needs labels: x and y, a tuple (x, y) or an iterable of batches, but is {found}.")
    if any(part is not None for part in given[2:]):
        raise DataError("With a tuple or an iterable of batches, put masks and weights into each batch: see Batch.")
    return as_batch(x) if _is_one_batch(x, inputs) else x


def feature_data(x: Any, mask: Any, inputs: int = 1) -> Batch | Iterable[Batch]:
    """`labelled_data` for calls that need no labels, where lists of numbers and of rows are features."""
    if isinstance(x, Batch) or hasattr(x, "to_batch"):
        data: Any = as_batch(x)
    elif hasattr(x, "shape") or hasattr(x, "__array__") or isinstance(x, Mapping | str) or not isinstance(x, Iterable):
        return Batch(x, mask=mask)
    elif not isinstance(x, list | tuple | range) or (x and _is_plainly_a_batch(x[0])):
        data = map(as_features, x)
    elif _is_plainly_a_batch(x) and (inputs == 1 or not hasattr(x[0], "shape")):
        data = as_batch(x)
    else:
        return Batch(x, mask=mask)
    if mask is not None:
        raise DataError("With a tuple or an iterable of batches, put the mask into each batch: see Batch.")
    return data


def _is_plainly_a_batch(item: Any) -> bool:
    """Features with a row per example, and then labels with as many rows but, in a list, another shape."""
    if isinstance(item, Batch) or hasattr(item, "to_batch"):
        return True
    if not (isinstance(item, tuple | list) and 1 <= len(item) <= len(Batch._fields)):
        return False
    shapes = [getattr(part, "shape", None) for part in item]
    return isinstance(item[0], Mapping) or (len(shapes[0] or ()) > 1 and len(set(shapes)) > 1)


def _is_one_batch(data: Any, inputs: Sequence[int]) -> bool:
    """Whether a sequence starts with features, and not with a batch."""
    if isinstance(data, Batch) or hasattr(data, "to_batch"):
        return True
    if not (isinstance(data, tuple | list) and 1 < len(data) <= len(Batch._fields)):
        return False
    first = data[0]
    if not isinstance(first, tuple | list):
        return not hasattr(first, "to_batch")
    if isinstance(first, Batch) or not first or isinstance(first[0], Mapping):
        return False
    if len(inputs) > 1:
        return not isinstance(first[0], tuple | list)
    if len(first) > len(Batch._fields):
        return True
    return not hasattr(first[0], "shape") and np.ndim(np.array(first[0], object)) <= inputs[0]


def as_rows(name: str, values: Any, dtype: np.dtype) -> np.ndarray:
    """Finite, row-major values of `dtype` with one row per example. Nothing is copied if they are that already."""
    return check_finite(name, as_numbers(name, values, dtype))


def as_numbers(name: str, values: Any, dtype: np.dtype) -> np.ndarray:
    """`as_rows`, where the values need not be finite."""
    if type(values) is not np.ndarray or values.dtype != dtype:
        values = _converted(name, values, dtype)
    if not values.ndim:
        raise ShapeError(f"{name} must have one row per example, but is the single value {values}.")
    if len(values) and not values.size:
        raise ShapeError(f"{name} has shape {values.shape}, so its rows hold no values.")
    return values if values.flags.c_contiguous and values.flags.aligned else values.copy()


def checked_sparse(name: str, matrix: Any) -> Any:
    """SciPy trusts the indices of a compressed matrix: wrong ones are dropped, or reach other memory."""
    if matrix.format not in ("csr", "csc", "bsr"):
        return matrix
    axis, word = (0, "row") if matrix.format == "csc" else (-1, "column")
    size, starts = matrix.shape[axis] // getattr(matrix, "blocksize", (1, 1))[axis], matrix.indptr
    if starts[0] or starts[-1] > min(len(matrix.indices), len(matrix.data)) or (starts[1:] < starts[:-1]).any():
        raise DataError(f"{name} is a damaged sparse matrix: its indptr must rise from 0 to the number of its entries.")
    indices = matrix.indices[: starts[-1]]
    if len(indices) and not 0 <= indices.min() <= indices.max() < size:
        raise DataError(
            f"{name} is a sparse matrix with {word}s from 0 to {size - 1}, but has an entry in {word} "
            f"{indices.min() if indices.min() < 0 else indices.max()}. If its indices count from 1, subtract 1."
        )
    return matrix


def check_finite(name: str, rows: np.ndarray) -> np.ndarray:
    flat = rows.reshape(-1)
    for start in range(0, len(flat), _CHECKED_AT_ONCE):
        if not (is_finite := np.isfinite(flat[start : start + _CHECKED_AT_ONCE])).all():
            index = np.unravel_index(start + is_finite.argmin(), rows.shape)
            raise DataError(
                f"{name} must be finite in {rows.dtype}, but {_place(index)} is {rows[index]}. "
                "Fill in, mask or remove such values."
            )
    return rows


def check_weights(name: str, weights: np.ndarray) -> None:
    """A negative weight would make training raise that example's loss, without bound."""
    if weights.size and weights.min() < 0:
        index = np.unravel_index((weights < 0).argmax(), weights.shape)
        raise DataError(
            f"{name} must not be negative, but {_place(index)} is {weights[index]:g}. A weight of 0 leaves it out."
        )


def check_mask(name: str, mask: np.ndarray) -> None:
    if mask.size and not 0 <= mask.min() <= mask.max() <= 1:
        index = np.unravel_index(((mask < 0) | (mask > 1)).argmax(), mask.shape)
        raise DataError(
            f"{name} must lie between 0 and 1, but {_place(index)} is {mask[index]:g}. The third item of a tuple is "
            "the mask of the features: give weights as sample_weight, or as Batch(x, y, sample_weight=...)."
        )


def hidden_by(mask: np.ndarray | None, shape: tuple[int, ...], channels_last: bool = False) -> np.ndarray | None:
    """Where a mask per example, step or value is 0, shaped to broadcast to `shape`. None if it does not fit."""
    if mask is None or mask.all() or (shaped := aligned_mask(mask, shape, channels_last)) is None:
        return None
    return shaped == 0


def aligned_mask(mask: Values, shape: tuple[int, ...], channels_last: bool) -> Values | None:
    """`hidden_by`'s view of a mask, also of one in a program."""
    if mask.ndim > len(shape):
        return None
    shaped = mask[:, None] if 1 < mask.ndim < len(shape) and not channels_last else mask
    while shaped.ndim < len(shape):
        shaped = shaped[..., None]
    sizes: Sequence[int] = shaped.shape
    return shaped if all(m in (1, n) for m, n in zip(sizes, shape, strict=True)) else None


def blanked(values: np.ndarray, hidden: np.ndarray | None) -> np.ndarray:
    """With 0 in the hidden places. Nothing is copied if that is so already."""
    if hidden is None or not np.any(values, where=hidden):
        return values
    return np.where(hidden, values.dtype.type(0), values)


def _converted(name: str, values: Any, dtype: np.dtype) -> np.ndarray:
    if hasattr(values, "tocsr"):
        checked_sparse(name, values)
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

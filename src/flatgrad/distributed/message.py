"""A whole model as one message."""

import io
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.errors import DataError, FormatError, ShapeError
from flatgrad.formats.nd4j import read_array, write_array


class ParameterVector:
    """A flat vector of float32 or float64 that converts to and from bytes and text, without losing a bit.

    It may start empty. It holds the array that it is given, not a copy, if that is a flat vector of either type.
    """

    def __init__(self, values: Any = None) -> None:
        self.values = values

    @property
    def values(self) -> np.ndarray:
        """The vector. It can be set from a row or a column too; other number types become float64."""
        return self._values

    @values.setter
    def values(self, values: Any) -> None:
        try:
            array = np.empty(0, np.float32) if values is None else np.asarray(values)
        except (TypeError, ValueError) as error:
            raise DataError(f"A ParameterVector holds a vector of real numbers, but got none: {error}") from None
        if array.dtype.kind not in "biuf":
            raise DataError(f"A ParameterVector holds real numbers, but the values are of type {array.dtype}.")
        if array.size not in array.shape:
            raise ShapeError(f"A ParameterVector holds a flat vector, but the values have shape {array.shape}.")
        is_single = array.dtype.kind == "f" and array.itemsize <= 4
        self._values = np.asarray(array if array.ndim == 1 else array.ravel(), np.float32 if is_single else np.float64)

    def to_bytes(self) -> bytes:
        """The vector as an ND4J array of shape `(1, n)`, which `Nd4j.read` takes."""
        file = io.BytesIO()
        write_array(self.values[None], file)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview, *, limits: Limits = DEFAULT_LIMITS) -> Self:
        """The inverse of `to_bytes`."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise FormatError(f"from_bytes takes bytes, but got {type(data).__name__}.")
        array = read_array(data, limits=limits)
        if array.size not in array.shape:
            raise FormatError(f"The message should hold a flat vector, but its array has shape {array.shape}.")
        return cls(array)

    def to_string(self) -> str:
        """The numbers with single spaces between them, in digits that read back exactly in either type."""
        words = " ".join(map(repr, self.values.tolist()))
        return words.replace("nan", "NaN").replace("inf", "Infinity")  # Java's spelling

    @classmethod
    def from_string(cls, text: str, dtype: DTypeLike = np.float64) -> Self:
        """Read numbers separated by white space. Text names no type, so `dtype` does: float32 or float64."""
        if not isinstance(text, str):
            raise FormatError(f"from_string takes numbers separated by spaces, but got {text!r:.40}.")
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise DataError(f"dtype must be float32 or float64, but is {np.dtype(dtype)}.")
        try:
            with np.errstate(over="raise"):
                return cls(np.array(text.removeprefix("\ufeff").split(), np.float64).astype(dtype))
        except (ValueError, FloatingPointError) as error:
            raise FormatError(f"The text must hold {np.dtype(dtype)} numbers separated by spaces: {error}.") from None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values, dtype) if copy is None else np.array(self.values, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParameterVector) and np.array_equal(self.values, other.values, equal_nan=True)

    def __repr__(self) -> str:
        return f"<ParameterVector: {len(self):,} values of {self.values.dtype}>"

"""ND4J's array format (`Nd4j.write`): a buffer that describes the shape, then a buffer of elements."""

import math
import struct
from typing import IO, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.errors import DataError
from flatgrad.formats.streams import Destination, FieldReader, Readable, name_of, reading, text_field, writing

CURRENT_MODE = "MIXED_DATA_TYPES"
COUNT_CODES = {CURRENT_MODE: "q", "LONG_SHAPE": "q", "JAVACPP": "i", "DIRECT": "i", "HEAP": "i"}
"""The word that a buffer starts with, which changed between releases, and the width of its element count."""

_MAX_RANK, _LONGEST_WORD = 32, 20
_EMPTY, _UNSIGNED = 8, 1 << 23
_WRITE_CHUNK = 1 << 20


class _ElementType(NamedTuple):
    dtype: str
    flag: int


_TYPES = {
    "HALF": _ElementType("f2", 1 << 12),
    "FLOAT": _ElementType("f4", 1 << 13),
    "DOUBLE": _ElementType("f8", 1 << 14),
    "BYTE": _ElementType("i1", 1 << 15),
    "SHORT": _ElementType("i2", 1 << 16),
    "INT": _ElementType("i4", 1 << 17),
    "LONG": _ElementType("i8", 1 << 18),
    "BOOL": _ElementType("b1", 1 << 19),
    "UBYTE": _ElementType("u1", 1 << 15 | _UNSIGNED),
    "UINT16": _ElementType("u2", 1 << 16 | _UNSIGNED),
    "UINT32": _ElementType("u4", 1 << 17 | _UNSIGNED),
    "UINT64": _ElementType("u8", 1 << 18 | _UNSIGNED),
    "BFLOAT16": _ElementType("u2", 1 << 11),
}


def read_array(source: Readable, *, limits: Limits = DEFAULT_LIMITS) -> np.ndarray:
    """Read one array from a path, bytes or an open file, as any release of ND4J wrote it.

    An open file is left at the end of the array, where another may follow. bfloat16 becomes float32.
    """
    with reading(source) as file:
        fields = FieldReader(file, f"{name_of(source)} as an ND4J array")
        array = take_array(fields, limits)
        if file is not source:
            fields.expect_end()
        return array


def write_array(array: ArrayLike, destination: Destination) -> None:
    """Write an array of numbers to a path or an open file, for `Nd4j.read` of 1.0.0-beta4 or later."""
    with writing(destination) as file:
        put_array(file, np.asarray(array))


def take_shape(fields: FieldReader, limits: Limits) -> tuple[list[int], list[int]]:
    """The shape and strides of the next array of a stream. An array marked as empty has shape [0]."""
    description = _take_buffer(fields, limits)
    rank = int(description[0]) if description.size and description.dtype.kind == "i" else -1
    if not 0 <= rank <= _MAX_RANK or description.size not in (2 * rank + 4, max(2 * rank, 2) + 4):
        raise fields.error("its shape information is damaged")
    shape, strides = description[1 : 1 + rank].tolist(), description[1 + rank : 1 + 2 * rank].tolist()
    if min(shape, default=0) < 0:
        raise fields.error(f"its shape is {shape}")
    limits.check("array_size", f"The size of an array of shape {shape}", math.prod(size or 1 for size in shape))
    return ([0], [1]) if not rank and int(description[-3]) & _EMPTY else (shape, strides)


def take_array(fields: FieldReader, limits: Limits) -> np.ndarray:
    """The next array of a stream, row-major."""
    shape, strides = take_shape(fields, limits)
    data = _take_buffer(fields, limits)
    if 0 in shape:
        return np.empty(shape, data.dtype)
    steps = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    last = sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    if min(steps, default=0) < 0 or max(last + 1, math.prod(shape)) > data.size:
        raise fields.error(f"its shape {shape} and strides {strides} do not fit its {data.size:,} values")
    return np.asarray(as_strided(data, shape, [step * data.itemsize for step in steps]), order="C")


def take_buffer_header(fields: FieldReader) -> tuple[int, str]:
    """The number of elements that follow, and the name of their type."""
    if (mode := fields.text(_LONGEST_WORD)) not in COUNT_CODES:
        raise fields.error(f"it should start with a word such as {CURRENT_MODE}, so it is something else or damaged")
    count, name = fields.number(COUNT_CODES[mode]), fields.text()
    if name not in _TYPES:
        raise fields.error(f"its element type is {name[:20]!r}, and only {', '.join(_TYPES)} can be read")
    if count < 0:
        raise fields.error(f"it claims {count} values")
    return count, name


def _take_buffer(fields: FieldReader, limits: Limits) -> np.ndarray:
    count, name = take_buffer_header(fields)
    limits.check("array_size", f"The number of values in {fields.subject}", count)
    dtype = np.dtype(_TYPES[name].dtype)
    values = np.frombuffer(fields.take(count * dtype.itemsize), dtype)
    if not dtype.newbyteorder(">").isnative:
        values.byteswap(inplace=True)
    if name == "BFLOAT16":  # the upper half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.view(np.uint8) != 0 if name == "BOOL" else values


def type_name(dtype: np.dtype) -> str:
    """ND4J's name for a NumPy type."""
    for name, element in _TYPES.items():
        if element.dtype == f"{dtype.kind}{dtype.itemsize}":
            return name
    raise DataError(f"ND4J arrays hold real numbers of up to 64 bits, but these values are of type {dtype}.")


def put_array(file: IO[bytes], array: np.ndarray) -> None:
    flag = _TYPES[type_name(array.dtype)].flag | (0 if array.size else _EMPTY)
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    if array.ndim == 2 and array.shape[0] == 1:  # as ND4J writes a row
        strides[0] = 1
    _put_buffer(file, np.array([array.ndim, *array.shape, *strides, flag, 1, ord("c")], np.int64))
    _put_buffer(file, array.ravel())


def _put_buffer(file: IO[bytes], values: np.ndarray) -> None:
    file.write(text_field(CURRENT_MODE) + struct.pack(">q", values.size) + text_field(type_name(values.dtype)))
    for start in range(0, values.size, _WRITE_CHUNK):
        file.write(values[start : start + _WRITE_CHUNK].astype(values.dtype.newbyteorder(">")).tobytes())

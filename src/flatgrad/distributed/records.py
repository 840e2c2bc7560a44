"""Dataclasses as MessagePack. The receiver says which type it expects, so no message can name code to run."""

from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from flatgrad import errors
from flatgrad.errors import ClusterError, FlatgradError

T = TypeVar("T")

_ERRORS = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, FlatgradError)
}
_Array = tuple[Literal["|b1", "<i4", "<i8", "<f4", "<f8"], list[int], bytes]


def encode(record: object) -> bytes:
    return msgspec.msgpack.encode(record, enc_hook=_flattened)


def decode(message: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(message, type=kind, dec_hook=_rebuilt)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ClusterError(
            f"Another process has sent something other than the expected {kind.__name__} ({error}). All must run the "
            "same version of flatgrad, and leave their group to fit_shared while it runs."
        ) from None


def _flattened(value: object) -> object:
    match value:
        case np.ndarray():
            return value.dtype.str, value.shape, value.tobytes()
        case np.generic():
            return value.item()
        case range():
            return value.start, value.stop, value.step
        case FlatgradError():
            return next(kind.__name__ for kind in type(value).__mro__ if kind in _ERRORS.values()), str(value)
    raise NotImplementedError(f"A record cannot hold a {type(value).__name__}.")


def _rebuilt(kind: type, value: Any) -> object:
    if kind is np.ndarray:
        dtype, shape, data = msgspec.convert(value, _Array)
        return np.frombuffer(data, dtype).reshape(shape).copy()
    if kind is range:
        return range(*value)
    if kind is FlatgradError:
        name, text = msgspec.convert(value, tuple[str, str])
        return _ERRORS.get(name, FlatgradError)(text)
    raise NotImplementedError(f"A record cannot hold a {kind.__name__}.")

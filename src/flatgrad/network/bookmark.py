"""What a run needs, beside the network and its counters, to go on as if it had not stopped."""

from typing import Any, Self

import msgspec
import numpy as np

from flatgrad.errors import ConfigurationError, FormatError

CallbackState = dict[str, Any]
"""JSON values and NumPy arrays of numbers, nested in any way."""

_ARRAY = 1


class EpochEnd(msgspec.Struct):
    """An epoch that is counted, but that some callbacks have yet to hear of.

    Attributes:
        waiting: The keys of those callbacks.
        validation: None until it is known.
        metrics: The last value of each series that `fit` and the callbacks before them have added.
    """

    waiting: list[str]
    score: float
    validation: float | None = None
    metrics: dict[str, float] = {}


class Bookmark(msgspec.Struct, kw_only=True):
    """Copies, pickles and model files hold it as MessagePack.

    Attributes:
        epoch_key: The data and the order that `net.position` refers to.
        score_sum, score_rows, metrics: Of the unfinished epoch so far.
        run_key: The data, weights and rates that `callbacks` and `epoch_end` belong to.
        callbacks: Their states, by their keys.
    """

    epoch_key: str = ""
    score_sum: float = 0.0
    score_rows: float = 0.0
    metrics: dict[str, Any] = {}
    run_key: str = ""
    callbacks: dict[str, CallbackState] = {}
    epoch_end: EpochEnd | None = None

    def to_bytes(self) -> bytes:
        """Empty if there is nothing to go on with."""
        try:
            return msgspec.msgpack.encode(self, enc_hook=_encoded) if self.epoch_key or self.run_key else b""
        except (TypeError, ValueError, OverflowError) as error:
            raise ConfigurationError(f"A callback's on_save must give JSON values and arrays, but {error}.") from None

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return msgspec.msgpack.decode(data, type=cls, ext_hook=_decoded) if data else cls()
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
            raise FormatError(
                f"The model's record of its unfinished training is damaged: {error}. Take another checkpoint, or "
                "start a new run from its weights with fg.Transfer(net).build()."
            ) from None


def without_callbacks(data: bytes) -> bytes:
    """The place in the epoch alone, as the callbacks' states may hold whole vectors."""
    return msgspec.structs.replace(Bookmark.from_bytes(data), run_key="", callbacks={}, epoch_end=None).to_bytes()


def _encoded(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise TypeError(f"one gave {value!r:.60}")
    return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode((value.dtype.str, value.shape, value.tobytes())))


def _decoded(code: int, data: memoryview) -> np.ndarray:
    dtype, shape, values = msgspec.msgpack.decode(data, type=tuple[str, tuple[int, ...], bytearray])
    return np.frombuffer(values, dtype).reshape(shape)

"""The mutable part of a network, which its updater and programs share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from flatgrad.core.params import Param
from flatgrad.core.program import Backend
from flatgrad.core.tensor import DeviceArray, Tensor
from flatgrad.errors import DataError, ShapeError, UnsupportedError
from flatgrad.graph.structure import Graph

_ALIGNMENT = 64


class UnfinishedBatch(msgspec.Struct):
    """Where truncated BPTT stands inside a batch.

    Attributes:
        place: The counters, the rows and the segment length that the rest belongs to.
        segments: How many are done.
        states: The layer, slot, shape and little-endian float64 values of each recurrent state.
    """

    place: list[int | None]
    segments: int
    states: list[tuple[str, str, list[int], bytes]]


@dataclass
class NetworkState:
    """The structure, two of the three flat vectors, and the counters.

    Attributes:
        position: In an unfinished pass, the rows or listed batches done and those in all; otherwise (0, 0).
        bookmark: What else `fit` needs to go on, encoded; during `fit`, the function that gives that.
        origin: What the reader of a DL4J file keeps for writing it again.
        is_imported: Whether the weights came from another library.
        metadata: The user's JSON values.
        records: Those of flatgrad's own packages, each of which is read through its `Record`.
        held_batch: A generator, the batch of it that truncated BPTT has not finished, and where it stands in that.
        lock: Held while a program runs, as programs share their buffers between calls.
        new_rate: A learning rate for all layers that programs use already, and that `graph` takes when it is read.
    """

    _graph: Graph
    backend: Backend
    params: Tensor
    gradients: Tensor
    seed: int
    minibatch: bool
    iteration: int = 0
    epoch: int = 0
    position: tuple[int, int] = (0, 0)
    lock: threading.RLock = field(default_factory=threading.RLock)
    new_rate: float | None = None
    bookmark: bytes | Callable[[], bytes] = b""
    unfinished_batch: UnfinishedBatch | None = None
    held_batch: tuple[Iterator[object], dict[str, np.ndarray], UnfinishedBatch] | None = None
    origin: object = None
    is_imported: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    records: dict[str, object] = field(default_factory=dict)

    @property
    def is_untrained(self) -> bool:
        """Whether it was built here and has made no update, so that it cannot expect any scale or order of its data."""
        return not (self.is_imported or self.origin or self.iteration)

    def encoded_bookmark(self) -> bytes:
        return self.bookmark() if callable(self.bookmark) else self.bookmark

    @property
    def graph(self) -> Graph:
        if self.new_rate is not None:
            with self.lock:
                if self.new_rate is not None:
                    self.graph = self._graph.with_learning_rate(self.new_rate)
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        self._graph, self.new_rate = graph, None


class ViewTable(Mapping[str, DeviceArray]):
    """Live views into a flat vector by parameter key. Assigning to a key copies values into its view."""

    def __init__(self, backend: Backend, params: Iterable[Param], flat: Tensor, lock: threading.RLock) -> None:
        self._backend, self._flat, self._lock = backend, flat, lock
        self._params = {param.key: param for param in params}

    def __getitem__(self, key: str) -> DeviceArray:
        return self._backend.view(self._params[key].view(self._flat))

    def __setitem__(self, key: str, values: ArrayLike) -> None:
        array, shape = self._backend.to_numpy(values), self._params[key].spec.shape
        try:
            array = np.broadcast_to(array, shape)
        except ValueError:
            raise ShapeError(f"Parameter {key!r} has shape {shape}, but the values have shape {array.shape}.") from None
        with self._lock:
            self[key][...] = self._backend.vector(np.array(array, self._backend.dtype, order="C"))

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __repr__(self) -> str:
        return f"<views {', '.join(f'{key}: {param.spec.shape}' for key, param in self._params.items())}>"


def flat_vectors(graph: Graph, backend: Backend, params: ArrayLike | None, seed: int) -> tuple[Tensor, Tensor]:
    """The parameters, which are drawn unless they are given, and a zeroed gradient."""
    if params is None:
        params, rng = aligned_zeros(graph.n_params, backend.dtype), np.random.default_rng(seed % 2**64)
        for param in graph.params:
            params[param.start : param.stop] = param.spec.initial_values(rng)
    values = flat_vector("params", backend.to_numpy(params), graph.n_params, backend.dtype)
    return Tensor.of(backend.vector(values)), Tensor.of(backend.vector(aligned_zeros(graph.n_params, backend.dtype)))


def aligned_zeros(size: int, dtype: np.dtype) -> np.ndarray:
    """A vector that starts on a cache line."""
    try:
        raw = np.zeros(size + _ALIGNMENT // dtype.itemsize, dtype)
    except (MemoryError, ValueError):
        raise UnsupportedError(f"There is no memory for a vector of {size:,} numbers. Use smaller layers.") from None
    start = -raw.ctypes.data % _ALIGNMENT // dtype.itemsize
    return raw[start : start + size]


def aligned_copy(vector: np.ndarray) -> np.ndarray:
    twin = aligned_zeros(len(vector), vector.dtype)
    twin[:] = vector
    return twin


def flat_vector(name: str, values: ArrayLike, size: int, dtype: np.dtype) -> np.ndarray:
    """`values` as a writable vector of `size` numbers: the same memory if it is that already."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} must hold real numbers, but its values are of type {array.dtype}.")
    if array.size != size or (array.size and array.size not in array.shape):
        raise ShapeError(
            f"{name} must be a vector of length {size}, but has length {array.size} (shape {array.shape})."
        )
    return np.require(array if array.ndim == 1 else array.reshape(-1), dtype, ["C", "A", "W"])

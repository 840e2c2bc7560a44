"""Keeps the place of truncated BPTT inside a batch in the network's state, so that every copy and file has it."""

import numpy as np

from flatgrad.layers.context import CarriedState
from flatgrad.runtime.state import NetworkState, UnfinishedBatch


def remember(state: NetworkState, segments_done: int, rows: int, length: int | None, carried: CarriedState) -> None:
    arrays = {key: state.backend.to_numpy(tensor.storage.array) for key, tensor in carried.tensors.items()}
    states = [(*key, list(carried.tensors[key].shape), array.astype("<f8").tobytes()) for key, array in arrays.items()]
    is_finite = all(np.isfinite(array).all() for array in arrays.values())
    state.unfinished_batch = UnfinishedBatch(_place(state, rows, length), segments_done, states) if is_finite else None


def resume(state: NetworkState, rows: int, length: int, carried: CarriedState) -> int:
    """Put the recurrent state back, if this batch was begun. Returns how many of its segments are done."""
    if (kept := state.unfinished_batch) is None or kept.place != _place(state, rows, length):
        return 0
    for layer, slot, shape, values in kept.states:
        array = np.frombuffer(values, "<f8").astype(state.backend.dtype)
        carried.tensor(layer, slot, shape).storage.array[...] = state.backend.vector(array)
    return kept.segments


def _place(state: NetworkState, rows: int, length: int | None) -> list[int | None]:
    return [state.epoch, state.iteration, *state.position, rows, length]

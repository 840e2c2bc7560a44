"""Where truncated BPTT stands inside a batch. It is kept in `net.metadata`, so every copy and file has it."""

import base64
from typing import Any

import numpy as np

from flatgrad.layers.context import CarriedState
from flatgrad.network.model import Model

KEY = "unfinished_batch"


def remember(net: Model, segments_done: int, rows: int, carried: CarriedState) -> None:
    states = [(*key, tensor.shape, net.to_numpy(tensor.storage.array)) for key, tensor in carried.tensors.items()]
    if all(np.isfinite(state[-1]).all() for state in states):
        listed = [
            [layer, slot, list(shape), base64.b64encode(values.astype("<f8").data).decode()]
            for layer, slot, shape, values in states
        ]
        net.metadata[KEY] = {"place": _place(net, rows), "segments": segments_done, "states": listed}
    else:
        forget(net)


def forget(net: Model) -> Any:
    return net.metadata.pop(KEY, None)


def resume(net: Model, rows: int, carried: CarriedState) -> int:
    """Put the recurrent state back, if this batch was begun. Returns how many of its segments are done."""
    kept = net.metadata.get(KEY)
    if not isinstance(kept, dict) or kept.get("place") != _place(net, rows):
        return 0
    for layer, slot, shape, values in kept["states"]:
        state = np.frombuffer(base64.b64decode(values), "<f8").astype(net.dtype)
        carried.tensor(layer, slot, shape).storage.array[...] = carried.backend.vector(state)
    return kept["segments"]


def _place(net: Model, rows: int) -> list[int | None]:
    return [net.epoch, net.iteration, *net.position, rows, net.tbptt_length]

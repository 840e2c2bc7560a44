"""What each worker keeps to itself under threshold encoding, and its place in a model file.

A worker's local state is one vector: its threshold, its residual and its updater state. All of them stay with the
network as an entry of `net.origin`, so that copies, pickles and checkpoints hold them.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flatgrad.distributed.encoding import ThresholdEncoder
from flatgrad.distributed.message import ParameterVector
from flatgrad.errors import FormatError
from flatgrad.formats.dl4j.contents import SHARING_STATE, Origin
from flatgrad.network.network import Network


def local_state_of(net: Network, encoder: ThresholdEncoder) -> np.ndarray:
    return np.concatenate([[encoder.threshold], encoder.residual, net.to_numpy(net.updater.state)], dtype=net.dtype)


def restore_local_state(net: Network, local_state: np.ndarray) -> ThresholdEncoder:
    """Give a worker's network its updater state, and return its encoder."""
    clock = net.updater.clock  # all workers go by the same ages
    threshold, residual, net.updater.state = np.split(local_state, [1, 1 + net.n_params])
    net.updater.clock = clock
    return ThresholdEncoder(float(threshold[0]), residual.copy())


def keep_local_states(net: Network, local_states: Sequence[np.ndarray], threshold: float) -> None:
    """Store the local states that belong to the network as it is now; without any, remove those that it has."""
    entry = b""
    if len(local_states):
        entry = _header(net, len(local_states), threshold) + ParameterVector(np.concatenate(local_states)).to_bytes()
    keep_entry(net, entry)


def kept_entry(net: Network) -> bytes:
    return net.origin.entries.get(SHARING_STATE, b"") if isinstance(net.origin, Origin) else b""


def keep_entry(net: Network, entry: bytes) -> None:
    origin = net.origin if isinstance(net.origin, Origin) else Origin()
    entries = {name: data for name, data in origin.entries.items() if name != SHARING_STATE}
    if entry:
        entries[SHARING_STATE] = entry
    if entries != origin.entries:
        net.origin = replace(origin, entries=entries)


def kept_local_states(net: Network, workers: int, threshold: float) -> np.ndarray:
    """A row per worker: the stored ones if they are from this iteration and these settings, or else fresh ones."""
    fresh = local_state_of(net, ThresholdEncoder(threshold, np.zeros(net.n_params, net.dtype)))
    data, header = kept_entry(net), _header(net, workers, threshold)
    if not data.startswith(header):
        return np.tile(fresh, (workers, 1))
    local_states = _read(data[len(header) :], workers, len(fresh)).astype(net.dtype)
    state = slice(1 + net.n_params, None)
    if not np.array_equal(local_states[0, state], fresh[state]):  # someone has changed that of worker 0, the network's
        local_states[:, state] = fresh[state]
    return local_states


def _read(message: bytes, workers: int, length: int) -> np.ndarray:
    try:
        values = ParameterVector.from_bytes(message).values
        if len(values) != workers * length or not np.isfinite(values).all():
            raise FormatError(f"It should hold {workers} times {length} finite values.")
    except FormatError as error:
        raise FormatError(
            f"The model's entry {SHARING_STATE} is damaged. {error} Take another checkpoint or, to go on with empty "
            f"residuals, delete net.origin.entries[{SHARING_STATE!r}]."
        ) from None
    return values.reshape(workers, length)


def _header(net: Network, workers: int, threshold: float) -> bytes:
    return struct.pack(">4qd", net.iteration, workers, net.n_params, len(net.updater.state), threshold)

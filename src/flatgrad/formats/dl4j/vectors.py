"""The one place where a file's flat vectors are not laid out as the network's: old 1-D convolutions."""

import numpy as np

from flatgrad.layers.convolution import Conv1D
from flatgrad.network.base import Network
from flatgrad.updaters.blocks import state_ranges


def in_other_layout(
    net: Network, params: np.ndarray, state: np.ndarray, *, for_file: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Both vectors as DL4J reads them from 1.0.0-M1 on, or back from that. They are copied only if they change."""
    old = {
        name
        for name, node in net.graph.nodes.items()
        if isinstance(node.core, Conv1D) and node.core.weight_layout == "out_in_kernel"
    }
    if old:
        params, state = params.copy(), state.copy()
    for param, slots in state_ranges(net.updater.blocks if old else ()):
        if param.layer in old and param.spec.role == "weight":
            shape = param.spec.shape[:3]
            for run in (params[param.start : param.stop], *(state[place] for place in slots.values())):
                run[:] = run.reshape(shape if for_file else shape[::-1]).T.ravel()
    return params, state

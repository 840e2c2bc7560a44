"""The masks that reach a network's outputs, after strides have thinned them and layers such as `MaskZero` made them."""

import numpy as np

from flatgrad.core.tensor import Tensor
from flatgrad.layers.base import Vertex, Wrapper
from flatgrad.layers.sequence.wrappers import MaskZero
from flatgrad.layers.vertices.tensors import MaskedBy
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.observing import arrived_mask
from flatgrad.runtime.recording import Pass
from flatgrad.runtime.validation import Examples


def makes_masks(vertex: Vertex) -> bool:
    return isinstance(vertex, MaskZero | MaskedBy) or (isinstance(vertex, Wrapper) and makes_masks(vertex.layer))


def head_masks(engine: Engine, features: Examples) -> dict[str, np.ndarray]:
    """For each output with a loss, the factor on its terms where there is no label mask, as `(N, 1, *space)`."""
    graph = engine.state.graph

    def record(recording: Pass) -> dict[str, Tensor]:
        recording.forward(training=False)
        found = {}
        for name in graph.heads:
            mask, (rows, _, *space) = arrived_mask(recording, name), recording.values[name].shape
            found[name] = recording.ops.constant(1).broadcast_to((rows, 1, *space)) if mask is None else mask
        return found

    return dict(zip(graph.heads, engine._results("head masks", record, features), strict=True))

"""What a variational autoencoder can do beside encoding."""

from typing import Any

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.data.batching import as_rows
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.graph.structure import Node
from flatgrad.layers.context import Context, NetworkStep
from flatgrad.layers.pretraining.variational import VariationalAutoencoder
from flatgrad.layers.vertices.flatten import Flatten
from flatgrad.network.network import Network
from flatgrad.runtime.normalizing import input_maps, normalized
from flatgrad.runtime.program_cache import Run
from flatgrad.runtime.recording import Pass


def _find(net: Network, layer: int | str | None) -> tuple[Node, VariationalAutoencoder]:
    nodes = net.graph.nodes.values() if layer is None else [net.graph.nodes[net.vertex_name(layer)]]
    found = [(node, node.core) for node in nodes if isinstance(node.core, VariationalAutoencoder)]
    if len(found) != 1:
        raise ConfigurationError(f"This needs one VariationalAutoencoder, but found {len(found)}. Name it with layer=.")
    return found[0]


def reconstruction_log_probability(
    net: Network, x: Any, samples: int = 16, layer: int | str | None = None, *, normalize: bool | None = None
) -> np.ndarray:
    """For each example, the mean of log p(x | code) over `samples` codes drawn for it. Anomalies have low values."""
    (node, autoencoder), engine, samples = _find(net, layer), net.engine, check_count("samples", samples)

    def record(recording: Pass) -> dict[str, Tensor]:
        recording.forward(training=False, until=node.name)
        ctx, (given,) = recording.enter(node, training=False)
        autoencoder.reconstruct(ctx, given, samples)
        return {"loss": recording.step.loss}

    examples = engine.validator.some_features(x)
    examples = normalized(examples, engine.validator) if net.preprocessing.should_normalize(normalize) else examples
    return -engine.row_by_row(("reconstruction", node.name, samples), record, examples)


def decode(net: Network, codes: Any, layer: int | str | None = None, *, normalize: bool | None = None) -> np.ndarray:
    """For each code, the mean of the data's distribution. Where the layer reads an input, it is in that one's units."""
    (node, autoencoder), engine, codes = _find(net, layer), net.engine, as_rows("codes", codes, net.dtype)
    if codes.shape[1:] != node.shape or not len(codes):
        raise ShapeError(f"codes must have a row of {node.shape[0]} numbers for each, but has shape {codes.shape}.")
    state, width = engine.state, node.input_shapes[0][0]

    def record() -> Run:
        step = NetworkStep(ops := Ops(state.backend), len(codes))
        params = {param.spec.key: param.view(state.params) for param in node.params}
        ctx = Context(step, node.name, False, params, {key: ops.empty_like(view) for key, view in params.items()})
        ops.store("means", autoencoder.decode(ctx, ops.load("codes", codes.shape), width))
        return Run(step)

    means = np.empty((len(codes), width), net.dtype)
    with state.lock:
        run = engine.runs.get(("decode", node.name, codes.shape), record)
        run.once(state, {"codes": state.backend.vector(codes), "means": means})
    return _unscaled(net, node, means) if net.preprocessing.should_normalize(normalize) else means


def _unscaled(net: Network, node: Node, rows: np.ndarray) -> np.ndarray:
    """Undo the normalizer on flat rows of the network input that `node` reads, if it reads one."""
    if (affine := input_maps(net.engine.validator, net.dtype).get(node.inputs[0])) is None:
        return rows
    channels, reshape = affine.scale.size, node.preprocessor
    is_last = isinstance(reshape, Flatten) and reshape.channels_last
    origin, scale, offset = ((np.tile if is_last else np.repeat)(v.ravel(), rows.shape[1] // channels) for v in affine)
    return ((rows - offset) / scale + origin).astype(net.dtype)

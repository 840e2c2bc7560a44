"""Whether `rnn_time_step` gives what `predict` gives for a network.

Reshapes, crops and users' own layers may or may not reach across steps, and some only cancel in pairs. So a network
with more than the layers that are known to stream is tried: a float64 copy runs random sequences whole and in parts.
"""

import math
from collections.abc import Mapping

import numpy as np

from flatgrad.core.ops import Ops
from flatgrad.errors import ShapeError, UnsupportedError
from flatgrad.graph.structure import Node
from flatgrad.layers.base import Shape, Vertex, Wrapper
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.context import CarriedState, Context, Step
from flatgrad.layers.dense import ActivationLayer, Dense, Dropout
from flatgrad.layers.embedding import EmbeddingSequence
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.output import Output, RnnLoss, RnnOutput
from flatgrad.layers.sequence.recurrent import GRU, LSTM, GravesLSTM, Recurrent, SimpleRnn
from flatgrad.layers.sequence.wrappers import LastTimeStep, MaskZero
from flatgrad.layers.spatial.base import Sliding
from flatgrad.layers.spatial.convolution import Conv1D
from flatgrad.layers.spatial.pooling import GlobalPool
from flatgrad.layers.spatial.resize import ZeroPadding1D
from flatgrad.layers.vertices.combine import Add, Merge
from flatgrad.layers.vertices.temporal import LastStep
from flatgrad.network.model import Model, engine_of
from flatgrad.runtime.validation import Examples

_STREAMING = {
    *(LSTM, GravesLSTM, GRU, SimpleRnn, LastTimeStep, MaskZero, Frozen, EmbeddingSequence),
    *(Dense, ActivationLayer, Dropout, BatchNormalization, Add, Merge, Output, RnnOutput, RnnLoss),
}
_ROWS, _FEWEST_STEPS, _MOST_STEPS = 4, 16, 4096


class StreamCheck:
    """Remembers with which lengths of a call, and which masks, a network has been found to stream."""

    def __init__(self, net: Model) -> None:
        self._suspects = [name for name, node in net.graph.nodes.items() if not _is_known_to_stream(node)]
        self._passed: list[tuple[dict[str, int], set[str]]] = []

    def require(self, net: Model, examples: Examples) -> None:
        """Raise unless calls with examples of this layout add up to `predict`."""
        if not self._suspects:
            return
        axis = 1 if net.channels_last else 2
        lengths = {port[2:]: x.shape[axis] for port, x in examples.items() if port[:2] == "x/" and x.ndim == 3}
        masked = {name for name in lengths if "mask/" + name in examples}
        if lengths and not any(masked <= masks and _is_multiple(lengths, tried) for tried, masks in self._passed):
            self._try(net, examples, lengths, masked)
            self._passed.append((lengths, masked))

    def _try(self, net: Model, examples: Examples, lengths: Mapping[str, int], masked: set[str]) -> None:
        twin, rng = net.copy(dtype="float64", precision=None, device="cpu", backend="cpu"), np.random.default_rng(0)
        twin.params = np.where(twin.params == 0, rng.uniform(0.01, 0.1, net.n_params), twin.params)  # 0 hides a path
        engine, calls = engine_of(twin), max(3, math.ceil(_reach(net) / min(lengths.values())))
        whole, axes = Examples(), {}
        for name in net.graph.inputs:
            shape, limit = [_ROWS, *examples["x/" + name].shape[1:]], engine.validator.index_limits.get(name)
            if name in lengths:
                axes["x/" + name] = 1 if net.channels_last else 2
                shape[axes["x/" + name]] *= calls
            whole["x/" + name] = rng.integers(limit, size=shape).astype(float) if limit else rng.normal(size=shape)
        for name in sorted(masked):
            axes["mask/" + name], is_real = 1, rng.random((_ROWS, calls * lengths[name])) < 0.7
            whole["mask/" + name] = is_real.astype(float)
        pieces = {port: np.split(whole[port], calls, axis) for port, axis in axes.items()}
        names, stream = (*net.graph.outputs, *self._suspects), CarriedState(engine.state.backend, is_stream=True)
        names = tuple(dict.fromkeys(names))
        try:
            wanted = engine.activations(whole, names)
            parts = [whole | {port: split[i].copy() for port, split in pieces.items()} for i in range(calls)]
            streamed = zip(*(engine.activations(part, names, stream) for part in parts), strict=True)
        except ShapeError as error:
            raise UnsupportedError(
                f"This network cannot take such parts of sequences, so call predict. {error}"
            ) from None
        wrong = {name for name, y, ys in zip(names, wanted, streamed, strict=True) if not _adds_up(ys, y)}
        if wrong.intersection(net.graph.outputs):
            nodes = [net.graph.nodes[name] for name in self._suspects if name in wrong]
            nodes.sort(key=lambda node: isinstance(node.core, ZeroPadding1D))  # a later layer may undo the padding
            subject = _title(nodes[0]) if nodes else "The network"
            raise UnsupportedError(
                f"{subject} reaches beyond the steps of a call, so with {min(lengths.values())} step(s) per call"
                f"{' and a mask' if masked else ''}, rnn_time_step would not give what predict gives. Call predict on "
                'whole sequences. Windows stream with padding="causal", in calls whose length the strides divide.'
            )


def _is_known_to_stream(node: Node) -> bool:
    vertex: Vertex = node.vertex
    while isinstance(vertex, Wrapper) and type(vertex) in _STREAMING:
        vertex = vertex.layer
    is_causal = type(vertex) is Conv1D and vertex.padding == "causal" and vertex.stride == (1,)
    return node.preprocessor is None and (is_causal or type(vertex) in _STREAMING)


def _title(node: Node) -> str:
    kinds = (type(part).__name__ for part in (node.preprocessor, node.core) if part)
    return f"Layer {node.name!r} ({', then '.join(kinds)})"


def _is_multiple(lengths: Mapping[str, int], tried: Mapping[str, int]) -> bool:
    ratio, *others = {lengths[name] / length for name, length in tried.items()}
    return ratio.is_integer() and not others


def _reach(net: Model) -> int:
    """So many steps that the outermost taps of each window meet real ones."""
    windows = [node.core.window for node in net.graph.nodes.values() if isinstance(node.core, Sliding)]
    windows = [window for window in windows if window.rank == 1]
    span = max((window.spans[0] for window in windows), default=0) * math.prod(window.stride[0] for window in windows)
    return min(_FEWEST_STEPS + span, _MOST_STEPS)


def _adds_up(parts: tuple[np.ndarray, ...], whole: np.ndarray) -> bool:
    """A result with steps is that of the calls in a row. One without is that of the last call."""
    axes = [axis for axis, (own, size) in enumerate(zip(parts[0].shape, whole.shape, strict=True)) if own != size]
    joined = np.concatenate(parts, axes[0]) if axes else parts[-1]
    return joined.shape == whole.shape and np.allclose(joined, whole, rtol=1e-7, atol=1e-9, equal_nan=True)


def state_shapes(net: Model, name: str) -> dict[str, Shape]:
    """What a stream keeps of each sequence in a layer, by slot. Recording the layer alone tells."""
    node, backend = net.graph.nodes[name], engine_of(net).state.backend
    if not isinstance(node.core, Recurrent | Sliding | ZeroPadding1D | GlobalPool | LastStep):
        return {}
    ops, stream = Ops(backend), CarriedState(backend, is_stream=True)
    flat = engine_of(net).state.params
    params = {param.spec.key: param.view(flat) for param in node.params}
    params |= {loan.param.spec.key: loan.seen(loan.param.view(flat)) for loan in node.loans}
    inputs = [ops.zeros(1, *(size or _reach(net) for size in shape)) for shape in node.input_shapes]
    step = Step(ops, 1, stream)
    step.input_masks = dict.fromkeys(net.graph.inputs)
    node.vertex.apply(Context(step, name, False, params, params, (None,) * len(inputs)), *inputs)
    return {slot: tensor.shape[1:] for (_, slot), tensor in stream.tensors.items()}

"""The state that `rnn_time_step` keeps between calls, and whether those calls give what `predict` gives.

Reshapes, crops and users' own layers may or may not reach across steps, and some only cancel in pairs. So a network
with more than the layers that are known to stream is tried: a float64 copy runs random sequences whole and in parts.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flatgrad.core.ops import Ops
from flatgrad.data.batching import as_rows
from flatgrad.errors import ShapeError, UnsupportedError
from flatgrad.graph.structure import Graph, Node
from flatgrad.layers.base import Shape, Vertex, Wrapper
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.context import CarriedState, Context, NetworkStep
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
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.validation import Examples, count_rows

_STREAMING = {
    *(LSTM, GravesLSTM, GRU, SimpleRnn, LastTimeStep, MaskZero, Frozen, EmbeddingSequence),
    *(Dense, ActivationLayer, Dropout, BatchNormalization, Add, Merge, Output, RnnOutput, RnnLoss),
}
_ROWS, _FEWEST_STEPS, _MOST_STEPS = 4, 16, 4096


class Streaming:
    """A network's recurrent state between calls, and the lengths and masks with which it has been found to stream."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._suspects = [name for name, node in engine.state.graph.nodes.items() if not _is_known_to_stream(node)]
        self._passed: list[tuple[dict[str, int], set[str]]] = []
        self._current: tuple[int, CarriedState] | None = None

    def step(self, examples: Examples, float64_copy: Callable[[], Engine]) -> list[np.ndarray]:
        """The outputs for the next steps."""
        engine, rows = self._engine, count_rows(examples)
        with engine.state.lock:
            self._require(examples, float64_copy)
            known_rows, stream = self._current or self._start(rows)
            if known_rows != rows:
                raise ShapeError(
                    f"The stored state is for {known_rows} sequences, but x has {rows}. Call rnn_clear_state() first."
                )
            outputs = engine.activations(examples, engine.state.graph.outputs, stream)
            self._current = rows, stream
        return outputs

    def get_state(self, name: str) -> dict[str, np.ndarray]:
        backend = self._engine.state.backend
        with self._engine.state.lock:
            held = self._current[1].tensors if self._current else {}
            views = {slot: backend.view(tensor) for (own, slot), tensor in held.items() if own == name}
            if "h" in views:
                views.pop("last", None)  # in LastTimeStep, it equals h
            return {slot: backend.to_numpy(view).copy() for slot, view in views.items()}

    def set_state(self, name: str, state: Mapping[str, Any]) -> None:
        backend = self._engine.state.backend
        arrays = {slot: as_rows(f"The state {slot!r}", values, backend.dtype) for slot, values in state.items()}
        with self._engine.state.lock:
            rows, stream = self._current or self._start(max(map(len, arrays.values()), default=1))
            wanted = {slot: (rows, *shape) for slot, shape in _state_shapes(self._engine, name).items()}
            if "h" in arrays and wanted.get("last") == arrays["h"].shape:
                arrays["last"] = arrays["h"]
            found = {slot: array.shape for slot, array in arrays.items()}
            if not wanted or found != wanted:
                shown = {slot: shape for slot, shape in wanted.items() if slot != "last" or "h" not in wanted}
                raise ShapeError(
                    f"Layer {name!r} has the states {list(shown)}, of the shapes {list(shown.values())}, "
                    f"but got {found}."
                )
            for slot, array in arrays.items():
                backend.view(stream.tensor(name, slot, array.shape))[...] = backend.vector(array)
            self._current = rows, stream

    def clear(self) -> None:
        with self._engine.state.lock:
            self._current = None

    def _start(self, rows: int) -> tuple[int, CarriedState]:
        return rows, CarriedState(self._engine.state.backend, is_stream=True)

    def _require(self, examples: Examples, float64_copy: Callable[[], Engine]) -> None:
        """Raise unless calls with examples of this layout add up to `predict`."""
        if not self._suspects:
            return
        axis = 1 if self._engine.validator.channels_last else 2
        lengths = {port[2:]: x.shape[axis] for port, x in examples.items() if port[:2] == "x/" and x.ndim == 3}
        masked = {name for name in lengths if "mask/" + name in examples}
        if lengths and not any(masked <= masks and _is_multiple(lengths, tried) for tried, masks in self._passed):
            self._try(float64_copy(), examples, lengths, masked)
            self._passed.append((lengths, masked))

    def _try(self, engine: Engine, examples: Examples, lengths: Mapping[str, int], masked: set[str]) -> None:
        graph, params, rng = engine.state.graph, engine.state.params.storage.array, np.random.default_rng(0)
        params[...] = np.where(params == 0, rng.uniform(0.01, 0.1, graph.n_params), params)  # 0 hides a path
        calls = max(3, math.ceil(_reach(graph) / min(lengths.values())))
        whole, axes = Examples(), {}
        for name in graph.inputs:
            shape, limit = [_ROWS, *examples["x/" + name].shape[1:]], engine.validator.index_limits.get(name)
            if name in lengths:
                axes["x/" + name] = 1 if engine.validator.channels_last else 2
                shape[axes["x/" + name]] *= calls
            whole["x/" + name] = rng.integers(limit, size=shape).astype(float) if limit else rng.normal(size=shape)
        for name in sorted(masked):
            axes["mask/" + name], is_real = 1, rng.random((_ROWS, calls * lengths[name])) < 0.7
            whole["mask/" + name] = is_real.astype(float)
        pieces = {port: np.split(whole[port], calls, axis) for port, axis in axes.items()}
        names, stream = (*graph.outputs, *self._suspects), CarriedState(engine.state.backend, is_stream=True)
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
        if wrong.intersection(graph.outputs):
            nodes = [graph.nodes[name] for name in self._suspects if name in wrong]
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


def _reach(graph: Graph) -> int:
    """So many steps that the outermost taps of each window meet real ones."""
    windows = [node.core.window for node in graph.nodes.values() if isinstance(node.core, Sliding)]
    windows = [window for window in windows if window.rank == 1]
    span = max((window.spans[0] for window in windows), default=0) * math.prod(window.stride[0] for window in windows)
    return min(_FEWEST_STEPS + span, _MOST_STEPS)


def _adds_up(parts: tuple[np.ndarray, ...], whole: np.ndarray) -> bool:
    """A result with steps is that of the calls in a row. One without is that of the last call."""
    axes = [axis for axis, (own, size) in enumerate(zip(parts[0].shape, whole.shape, strict=True)) if own != size]
    joined = np.concatenate(parts, axes[0]) if axes else parts[-1]
    return joined.shape == whole.shape and np.allclose(joined, whole, rtol=1e-7, atol=1e-9, equal_nan=True)


def _state_shapes(engine: Engine, name: str) -> dict[str, Shape]:
    """What a stream keeps of each sequence in a layer, by slot. Recording the layer alone tells."""
    graph, backend, flat = engine.state.graph, engine.state.backend, engine.state.params
    node = graph.nodes[name]
    if not isinstance(node.core, Recurrent | Sliding | ZeroPadding1D | GlobalPool | LastStep):
        return {}
    ops, stream = Ops(backend), CarriedState(backend, is_stream=True)
    params = {param.spec.key: param.view(flat) for param in node.params}
    params |= {tie.param.spec.key: tie.seen(tie.param.view(flat)) for tie in node.ties}
    inputs = [ops.zeros(1, *(size or _reach(graph) for size in shape)) for shape in node.input_shapes]
    step = NetworkStep(ops, 1, stream)
    step.input_masks = dict.fromkeys(graph.inputs)
    node.vertex.apply(Context(step, name, False, params, params, (None,) * len(inputs)), *inputs)
    return {slot: tensor.shape[1:] for (_, slot), tensor in stream.tensors.items()}

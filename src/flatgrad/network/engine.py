"""The programs of a network: what each kind records, and how its results are fetched."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flatgrad.errors import DataError, TrainingError
from flatgrad.expr import is_finite, where
from flatgrad.layers.base import Pretrainable, Shape
from flatgrad.layers.context import CarriedState, masked
from flatgrad.network.examples import Examples, Intake, Layout, count_rows, fits, layout_of
from flatgrad.network.executor import Pass
from flatgrad.network.graph import blaming
from flatgrad.network.runs import Run, RunCache
from flatgrad.network.state import NetworkState
from flatgrad.network.updaters import BAD_GRADIENT, NetworkUpdater
from flatgrad.ops import Ops
from flatgrad.program import Feed
from flatgrad.tensor import Tensor
from flatgrad.updaters.update import is_supervised

BAD_LOSS = "The loss is not finite"

_MAX_ROWS = 512
_MAX_ACTIVATIONS = 1 << 22


class _Shortcut(NamedTuple):
    """How to predict on one shape: programs, each with its number of steps and its first row. No parts means no way."""

    input_shape: tuple[int, ...] | None = None
    output_shape: tuple[int, ...] = ()
    parts: Sequence[tuple[Run, int, int]] = ()


class Engine:
    """Records programs on demand, for one graph and updater."""

    def __init__(self, state: NetworkState, updater: NetworkUpdater, channels_last: bool) -> None:
        self.state, self.updater = state, updater
        self.intake = Intake(state.graph, state.backend.dtype, channels_last)
        self.runs = RunCache()
        self._input_port, self._shortcut = "x/" + next(iter(state.graph.inputs)), _Shortcut()

    def _pass(self, layout: Layout, carried: CarriedState | None = None, gradients: Tensor | None = None) -> Pass:
        state = self.state
        gradients = state.gradients if gradients is None else gradients
        return Pass(
            Ops(state.backend),
            state.graph,
            state.params,
            gradients,
            layout,
            channels_last=self.intake.channels_last,
            carried=carried,
        )

    # Inference

    def activations(
        self, examples: Examples, names: tuple[str, ...], carried: CarriedState | None = None
    ) -> list[np.ndarray]:
        def record(layout: Layout) -> Run:
            recording = self._pass(layout, carried)
            recording.forward(training=False)
            return _storing(recording, {name: recording.outward(recording.values[name]) for name in names})

        if not count_rows(examples):
            shapes = self.intake.shapes(examples)
            return [np.empty((0, *self.intake.outer(shapes[name])), self.intake.dtype) for name in names]
        return self._in_pieces(("activations", names, carried), record, examples, whole=carried is not None)

    def predict_as_it_is(self, x: Any) -> np.ndarray | None:
        """The short way for an array that needs no conversion. On None, take the long way, which explains faults."""
        backend = self.state.backend
        if not (type(x) is np.ndarray and x.dtype == backend.dtype and x.flags.c_contiguous and x.flags.aligned):
            return None
        if x.shape != self._shortcut.input_shape:
            self._shortcut = self._find_shortcut(x)
        _, output_shape, parts = self._shortcut
        y = np.empty(output_shape, x.dtype)
        for run, steps, start in parts:
            source, target = (x[start:], y[start:]) if start else (x, y)
            try:
                run.complete(
                    self.state, steps, {self._input_port: Feed(backend.vector(source)), "result/y": Feed(target)}
                )
            except DataError:
                return None
        return y if parts else None

    def _find_shortcut(self, x: np.ndarray) -> _Shortcut:
        graph, intake = self.state.graph, self.intake
        shape, *others = graph.inputs.values()
        is_simple = not (others or graph.outputs[1:] or graph.changes_batch or intake.index_limits)
        if not (is_simple and x.size and fits(x.shape[1:], intake.outer(shape))):
            return _Shortcut(x.shape)

        def record(rows: int) -> Run:
            recording = self._pass(((self._input_port, (rows, *x.shape[1:])),))
            recording.step.forbid(~is_finite(recording.loaded[self._input_port]), DataError, "x is not finite.")
            recording.forward(training=False)
            return _storing(recording, {"y": recording.outward(recording.values[graph.outputs[0]])})

        piece = self._rows_per_piece(len(x), intake.shapes({self._input_port: x}))
        steps, rest = divmod(len(x), piece)
        parts = [
            (self.runs.get(("as it is", rows, x.shape[1:]), partial(record, rows)), count, start)
            for rows, count, start in ((piece, steps, 0), (rest, 1, len(x) - rest))
            if rows
        ]
        return _Shortcut(x.shape, (len(x), *parts[0][0].outputs["result/y"][1:]), parts)

    def _rows_per_piece(self, rows: int, shapes: Mapping[str, Shape]) -> int:
        if self.state.graph.changes_batch:
            return rows
        fitting = _MAX_ACTIVATIONS // sum(map(math.prod, shapes.values()))
        return min(rows, _MAX_ROWS, 1 << max(fitting, 8).bit_length() - 1)

    def score(self, examples: Examples) -> float:
        """The score at inference, over any number of rows."""

        def record(layout: Layout) -> Run:
            recording = self._pass(layout)
            recording.forward(training=False)
            return _storing(recording, {"loss": recording.step.loss, "penalty": self._penalty(recording)})

        rows = next(len(array) for port, array in examples.items() if port.startswith(("y/", "classes/")))
        losses, penalties = self._in_pieces("score", record, examples)
        return float(losses.sum(dtype=np.float64) / (rows if self.state.minibatch else 1) + penalties[0])

    def _in_pieces(
        self, kind: Hashable, record: Callable[[Layout], Run], examples: Examples, *, whole: bool = False
    ) -> list[np.ndarray]:
        """Run over all rows in pieces that suit the cache, and join what the pieces store."""
        rows = count_rows(examples)
        piece = self._rows_per_piece(rows, self.intake.shapes(examples))  # also checks the sizes that are left open
        piece = rows if whole else piece
        if piece == rows:
            return self._fetch(kind, record, examples, None, 1)
        steps, rest = divmod(rows, piece)
        results = self._fetch(kind, record, examples, piece, steps)
        if not rest:
            return results
        tails = self._fetch(kind, record, {port: array[-rest:] for port, array in examples.items()}, None, 1)
        return [np.concatenate(parts) for parts in zip(results, tails, strict=True)]

    def _fetch(
        self, kind: Hashable, record: Callable[[Layout], Run], examples: Examples, rows: int | None, steps: int
    ) -> list[np.ndarray]:
        layout, backend = layout_of(examples, rows), self.state.backend
        run = self.runs.get((kind, layout), lambda: record(layout))
        feeds = {port: Feed(backend.vector(array)) for port, array in examples.items()}
        results = []
        for port, shape in run.outputs.items():
            results.append(np.empty((steps * shape[0], *shape[1:]), backend.dtype))
            feeds[port] = Feed(results[-1])
        run.complete(self.state, steps, feeds)
        return results

    # Gradients

    def gradients(self, examples: Examples, *, training: bool) -> float:
        """Fill the gradient vector from one batch, and return its score."""

        def record(layout: Layout) -> Run:
            recording = self._pass(layout)
            recording.forward(training=training)
            recording.backward()
            share = 1 / recording.rows if self.state.minibatch else 1
            return _storing(
                recording, {"score": recording.ops.compute(recording.step.loss * share + self._penalty(recording))}
            )

        return float(self._fetch(("gradients", training), record, examples, None, 1)[0][0])

    def input_gradients(self, examples: Examples, *, training: bool, keep: bool) -> list[np.ndarray]:
        """The gradient at each input, of the loss or from "error/" ports. `keep` also fills the gradient vector."""

        def record(layout: Layout) -> Run:
            recording = self._pass(
                layout, gradients=None if keep else Ops(self.state.backend).empty(self.state.params.shape)
            )
            recording.forward(training=training)
            errors = {
                port.removeprefix("error/"): recording.inward(error)
                for port, error in recording.loaded.items()
                if port.startswith("error/")
            }
            return _storing(recording, {name: recording.outward(dx) for name, dx in recording.backward(errors).items()})

        return self._fetch(("input gradients", training, keep), record, examples, None, 1)

    def _penalty(self, recording: Pass) -> Tensor:
        penalty = recording.ops.assign(recording.ops.empty((1,)), 0)
        self.updater.recorder(recording.step).add_penalty(penalty)
        return penalty

    # Training

    def training(
        self,
        layout: Layout,
        *,
        carried: CarriedState | None = None,
        pretrain: str | None = None,
        by_weight: bool = False,
    ) -> Run:
        """One whole iteration, which stores its score in the port "score"."""
        key = ("training", layout, carried, pretrain, by_weight)
        return self.runs.get(key, lambda: self._record_training(self._pass(layout, carried), pretrain, by_weight))

    def _record_training(self, recording: Pass, pretrain: str | None, by_weight: bool) -> Run:
        ops, step = recording.ops, recording.step
        if pretrain is None:
            recording.forward(training=True)
        else:
            _record_pretraining(recording, pretrain)
        ops.label = "score"
        step.forbid(~is_finite(step.loss), TrainingError, BAD_LOSS)
        if pretrain is None:
            recording.backward(clear_frozen=False)

        ops.label = "update"
        targets = list(recording.targets.values())
        share: Tensor | None = None
        if by_weight:
            if targets[0].sample_weight is None:
                raise DataError("divide_by_weights needs a sample_weight. Give one, or leave the option off.")
            total = ops.sum(targets[0].sample_weight).reshape(1)
            share = ops.compute(where(total > 0, 1 / total, 0))
        elif self.state.minibatch:
            share = ops.constant([1 / recording.rows])
        fault, score = ops.constant([0]), ops.assign(ops.empty((1,)), masked(step.loss, share))
        chosen = is_supervised if pretrain is None else lambda param: param.layer == pretrain
        self.updater.recorder(step).apply(share, fault, chosen=chosen, penalty=score)
        ops.store("score", score)
        step.guard(fault, TrainingError, BAD_GRADIENT)
        return Run(step)


def _record_pretraining(recording: Pass, name: str) -> None:
    node = recording.graph.nodes[name]
    layer = node.vertex
    assert isinstance(layer, Pretrainable)
    recording.forward(training=False, until=name)
    recording.ops.label = f"{name} pretraining"
    with blaming(name, layer):
        ctx, (x,) = recording.enter(node, training=True)
        layer.pretrain(*layer.disturbed(ctx, x)[:2])


def _storing(recording: Pass, results: dict[str, Tensor]) -> Run:
    recording.ops.label = "results"
    for name, tensor in results.items():
        recording.ops.store("result/" + name, tensor)
    return Run(recording.step, {"result/" + name: tensor.shape for name, tensor in results.items()})

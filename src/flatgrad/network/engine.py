"""The programs of a network: what each kind records, and how its results are fetched."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from flatgrad.errors import DataError, TrainingError
from flatgrad.expr import is_finite, where
from flatgrad.layers.base import Pretrainable
from flatgrad.layers.context import CarriedState, masked
from flatgrad.network.examples import Examples, Intake, Layout, count_rows, fits, layout_of
from flatgrad.network.executor import Pass
from flatgrad.network.graph import blaming
from flatgrad.network.pieces import Pieces, rows_per_piece
from flatgrad.network.runs import Run, RunCache
from flatgrad.network.state import NetworkState
from flatgrad.network.updaters import BAD_GRADIENT, NetworkUpdater
from flatgrad.ops import Ops
from flatgrad.tensor import Tensor
from flatgrad.updaters.update import is_supervised

BAD_LOSS = "The loss is not finite"


class Engine:
    """Records programs on demand, for one graph and updater."""

    def __init__(self, state: NetworkState, updater: NetworkUpdater, channels_last: bool) -> None:
        self.state, self.updater = state, updater
        self.intake = Intake(state.graph, state.backend.dtype, channels_last)
        self.runs = RunCache()
        self._input_port = "x/" + next(iter(state.graph.inputs))
        self._shortcut: Pieces | None = None
        self._shortcut_shape: tuple[int, ...] | None = None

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
            return _inference(self._pass(layout, carried), names)

        if not count_rows(examples):
            shapes = self.intake.shapes(examples)
            return [np.empty((0, *self.intake.outer(shapes[name])), self.intake.dtype) for name in names]
        return self._fetch(("activations", names, carried), record, examples, whole=carried is not None)

    def predict_as_it_is(self, x: Any) -> np.ndarray | None:
        """The short way for an array that needs no conversion. On None, take the long way, which explains faults."""
        if not (type(x) is np.ndarray and x.dtype == self.intake.dtype and x.flags.c_contiguous and x.flags.aligned):
            return None
        examples = {self._input_port: x}
        if x.shape != self._shortcut_shape:
            self._shortcut, self._shortcut_shape = self._find_shortcut(examples), x.shape
        try:
            return self._shortcut.results(self.state, examples)[0] if self._shortcut else None
        except DataError:
            return None

    def _find_shortcut(self, examples: Examples) -> Pieces | None:
        graph, intake, x = self.state.graph, self.intake, examples[self._input_port]
        shape, *others = graph.inputs.values()
        is_simple = not (others or graph.outputs[1:] or intake.index_limits)
        if not (is_simple and x.size and fits(x.shape[1:], intake.outer(shape))):
            return None

        def record(layout: Layout) -> Run:
            recording = self._pass(layout)
            recording.step.forbid(~is_finite(recording.loaded[self._input_port]), DataError, "x is not finite.")
            return _inference(recording, graph.outputs)

        return self._pieces("as it is", record, examples)

    def score(self, examples: Examples) -> float:
        """The score at inference, over any number of rows."""

        def record(layout: Layout) -> Run:
            recording = self._pass(layout)
            recording.forward(training=False)
            return _storing(recording, {"loss": recording.step.loss, "penalty": self._penalty(recording)})

        rows = next(len(array) for port, array in examples.items() if port.startswith(("y/", "classes/")))
        losses, penalties = self._fetch("score", record, examples, whole=False)
        return float(losses.sum(dtype=np.float64) / (rows if self.state.minibatch else 1) + penalties[0])

    def _pieces(
        self, kind: Hashable, record: Callable[[Layout], Run], examples: Examples, *, whole: bool = False
    ) -> Pieces:
        def run_for(rows: int | None) -> Run:
            layout = layout_of(examples, rows)
            return self.runs.get((kind, layout), lambda: record(layout))

        rows = count_rows(examples)
        piece = rows_per_piece(self.intake.shapes(examples))  # also checks the sizes that are left open
        return Pieces(rows, rows if whole or self.state.graph.changes_batch else piece, run_for)

    def _fetch(
        self, kind: Hashable, record: Callable[[Layout], Run], examples: Examples, *, whole: bool
    ) -> list[np.ndarray]:
        return self._pieces(kind, record, examples, whole=whole).results(self.state, examples)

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

        return float(self._fetch(("gradients", training), record, examples, whole=True)[0][0])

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

        return self._fetch(("input gradients", training, keep), record, examples, whole=True)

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


def _inference(recording: Pass, names: Sequence[str]) -> Run:
    recording.forward(training=False)
    return _storing(recording, {name: recording.outward(recording.values[name]) for name in names})


def _storing(recording: Pass, results: dict[str, Tensor]) -> Run:
    recording.ops.label = "results"
    for name, tensor in results.items():
        recording.ops.store("result/" + name, tensor)
    return Run(recording.step, {"result/" + name: tensor.shape for name, tensor in results.items()})

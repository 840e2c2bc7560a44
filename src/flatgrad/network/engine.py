"""The programs of a network: what each kind records, and how its results are fetched."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from flatgrad.errors import DataError, TrainingError
from flatgrad.expr import Expr, is_finite, where
from flatgrad.layers.base import Pretrainable
from flatgrad.layers.context import CarriedState
from flatgrad.network.examples import Examples, Intake, Layout, count_rows, layout_of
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

_MAX_ROWS = 256
_MAX_ACTIVATIONS = 1 << 22


class Engine:
    """Records programs on demand, for one graph and updater."""

    def __init__(self, state: NetworkState, updater: NetworkUpdater, channels_last: bool) -> None:
        self.state, self.updater = state, updater
        self.intake = Intake(state.graph, state.backend.dtype, channels_last)
        self.runs = RunCache()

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

    def score(self, examples: Examples) -> float:
        """The score at inference, over any number of rows."""

        def record(layout: Layout) -> Run:
            recording = self._pass(layout)
            recording.forward(training=False)
            return _storing(recording, {"loss": recording.step.loss, "penalty": self._penalty(recording)})

        losses, penalties = self._in_pieces("score", record, examples)
        return float(
            losses.sum(dtype=np.float64) / (count_rows(examples) if self.state.minibatch else 1) + penalties[0]
        )

    def _in_pieces(
        self, kind: Hashable, record: Callable[[Layout], Run], examples: Examples, *, whole: bool = False
    ) -> list[np.ndarray]:
        """Run over all rows in pieces that suit the cache, and join what the pieces store."""
        rows = piece = count_rows(examples)
        shapes = self.intake.shapes(examples)  # also checks the sizes that the network leaves open
        if rows > 8 and not (whole or self.state.graph.changes_batch):
            fitting = _MAX_ACTIVATIONS // sum(map(math.prod, shapes.values()))
            piece = min(rows, _MAX_ROWS, max(8, fitting // 8 * 8))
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
            share = 1 / recording.step.batch_size if self.state.minibatch else 1
            return _storing(
                recording, {"score": recording.ops.compute(recording.step.loss * share + self._penalty(recording))}
            )

        return float(self._fetch(("gradients", training), record, examples, None, 1)[0][0])

    def input_gradients(self, examples: Examples, *, training: bool, keep: bool) -> list[np.ndarray]:
        """The gradient at each input, of the loss or from "error/" ports. With `keep`, also fill the gradient vector."""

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
        score: Expr = step.loss
        if by_weight:
            if targets[0].sample_weight is None:
                raise DataError("divide_by_weights needs a sample_weight. Give one, or leave the option off.")
            total = ops.sum(targets[0].sample_weight).reshape(1)
            share = ops.compute(where(total > 0, 1 / total, 0))
            score = score * share
        elif self.state.minibatch:
            share = ops.constant([1 / (targets[0].labels.shape[0] if targets else step.batch_size)])
            score = score / step.batch_size
        fault, score = ops.constant([0]), ops.assign(ops.empty((1,)), score)
        update = self.updater.recorder(step)
        if pretrain is None:
            update.apply(share, fault, chosen=is_supervised, penalty=score)
        else:
            update.add_penalty(score, lambda param: param.layer == pretrain)
            update.apply(share, fault, chosen=lambda param: param.layer == pretrain)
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

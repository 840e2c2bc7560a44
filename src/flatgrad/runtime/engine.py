"""The programs of a network: what each kind records, and how its results are fetched."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from flatgrad.core.ops import Ops
from flatgrad.core.sizes import Symbols
from flatgrad.core.step import Step
from flatgrad.core.tensor import Tensor
from flatgrad.data.batching import blanked, hidden_by
from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.layers.context import CarriedState
from flatgrad.layers.modes import fixed_mode
from flatgrad.runtime.micro_batches import MicroBatch, MicroBatches, choose_micro_batch
from flatgrad.runtime.observing import Observations, observe
from flatgrad.runtime.open_sizes import OpenLayout
from flatgrad.runtime.program_cache import ProgramCache, Run
from flatgrad.runtime.recording import Pass
from flatgrad.runtime.state import NetworkState
from flatgrad.runtime.statistics import check_sample, smallest_sample
from flatgrad.runtime.training_step import TrainingRecorder
from flatgrad.runtime.updater import NetworkUpdater
from flatgrad.runtime.validation import (
    BatchLayout,
    Examples,
    InputValidator,
    count_labelled,
    count_rows,
    layout_of,
)
from flatgrad.updaters.schedules import Scheduled

Recording = Callable[[Pass], dict[str, Tensor]]
"""Records some work, and names the results to fetch."""


class Engine:
    """Records a network's programs on demand, and runs them on checked `Examples`. It lives as long as the network.

    Calls that run a program take `state.lock`. Whoever runs what `training` returns must hold it.

    Attributes:
        writer: The training program that wrote the gradient vector last, if one did.
        latest_prediction: The fast path's, with the shape of its input.
    """

    updater: NetworkUpdater

    def __init__(self, state: NetworkState, channels_last: bool) -> None:
        self.state = state
        self.validator = InputValidator(state.graph, state.backend.dtype, channels_last)
        self.runs = ProgramCache()
        self._segmenting: dict[int, CarriedState] = {}
        self.writer: Run | None = None
        self._training = TrainingRecorder(state)
        nodes = state.graph.nodes.values()
        self.latest_prediction: tuple[tuple[int, ...] | None, MicroBatches | None] = None, None
        self.memory = CarriedState(state.backend)
        self._stateful_rows = max(getattr(node.core, "stateful_rows", None) or 0 for node in nodes)
        self._noisy_calls = itertools.count() if any(fixed_mode(node.vertex) for node in nodes) else None

    @property
    def is_stateless(self) -> bool:
        """Whether inference neither carries a state nor draws noise from call to call."""
        return not (self._noisy_calls or self._stateful_rows)

    def use(self, updater: NetworkUpdater) -> None:
        """Train with this updater from now on."""
        if getattr(updater, "_network", None) is not self.state:
            raise ConfigurationError(
                f"The updater must be a {type(self.updater).__name__} of this network, but is {updater!r}."
            )
        with self.state.lock:
            if former := getattr(self, "updater", None):
                former.serve(None)
            self.updater = updater
            updater.follow_network()
            updater.serve(self.runs)
            self.runs.clear()

    def drop_programs(self) -> None:
        """A loop moves the addresses in its program's table as it runs, so one that never ended leaves them wrong."""
        self.runs.clear()
        self.updater._runs.clear()
        self.writer, self.latest_prediction = None, (None, None)

    def set_learning_rate(self, rate: Scheduled, only: str | None) -> None:
        """Programs stay, unless blocks merge or split, or a schedule comes or goes."""
        state, updater = self.state, self.updater
        if only is None and updater._takes_common_rate(rate):
            state.new_rate = rate  # type: ignore[assignment]
            return
        form, state.graph = updater._form, state.graph.with_learning_rate(rate, only)
        updater.follow_network()
        if updater._form is not form:
            self.runs.clear()

    def _pass(
        self,
        layout: BatchLayout,
        carried: CarriedState | None = None,
        symbols: Symbols | None = None,
        independent: bool = False,
    ) -> Pass:
        state, channels_last = self.state, self.validator.channels_last
        ops = Ops(state.backend, independent=independent, symbols=symbols)
        recording = Pass(
            ops, state.graph, state.params, state.gradients, layout, channels_last=channels_last, carried=carried
        )
        recording.step.memory = self.memory
        return recording

    def bound_run(
        self,
        kind: Hashable,
        layout: BatchLayout,
        record: Callable[[Pass], Run],
        carried: CarriedState | None = None,
        independent: bool = False,
    ) -> Run:
        """Binds a program that was recorded for other sizes, if one holds for these."""

        def record_open(symbolic: BatchLayout, symbols: Symbols) -> Run:
            return record(self._pass(symbolic, carried, symbols, independent))

        if self.state.backend.binds_per_call:
            # A user's layer may need plain numbers. Any true error comes again below.
            with contextlib.suppress(Exception):
                sizes = OpenLayout.of(layout, self.state.graph.inputs, self.validator.channels_last)
                return self.runs.bound(kind, sizes, record_open)
        return record(self._pass(layout, carried, independent=independent))

    def micro_batches(
        self,
        kind: Hashable,
        record: Recording,
        examples: Examples,
        carried: CarriedState | None = None,
        *,
        whole: bool = False,
        micro: MicroBatch | None = None,
    ) -> MicroBatches:
        def run_for(micro: MicroBatch) -> Run:
            own, layout = (kind, carried, micro.independent), layout_of(examples, micro.rows)
            return self.runs.get(
                (own, layout), self.bound_run, own, layout, partial(_storing, record=record), carried, micro.independent
            )

        rows, shapes = count_rows(examples), self.validator.shapes(examples)  # also checks the sizes that are left open
        is_whole = whole or carried is not None or self.state.graph.changes_batch
        if rows > self._stateful_rows > 0 and not is_whole:
            micro = micro or MicroBatch(self._stateful_rows)
        is_whole = is_whole or self._stateful_rows > 0
        return MicroBatches(
            rows, micro or (MicroBatch() if is_whole else choose_micro_batch(self.state, shapes, rows)), run_for
        )

    def _results(
        self,
        kind: Hashable,
        record: Recording,
        examples: Examples,
        carried: CarriedState | None = None,
        *,
        whole: bool = False,
    ) -> list[np.ndarray]:
        with self.state.lock:
            state = self.state
            if self._noisy_calls and not whole:  # the iteration stands still, so the seed must move
                state = copy.copy(state)
                state.seed += next(self._noisy_calls)
            return self.micro_batches(kind, record, examples, carried, whole=whole).results(state, examples)

    def row_by_row(self, kind: Hashable, record: Recording, examples: Examples) -> np.ndarray:
        """The one result of a program that takes each example alone."""
        with self.state.lock:
            return self.micro_batches(kind, record, examples, micro=MicroBatch(1)).results(self.state, examples)[0]

    # Inference

    def activations(
        self, examples: Examples, names: tuple[str, ...], carried: CarriedState | None = None, *, training: bool = False
    ) -> list[np.ndarray]:
        """In training, the rows are one batch: its statistics and its noise are those of the passes with gradients."""
        if not count_rows(examples):
            shapes = self.validator.shapes(examples)
            return [np.empty((0, *self.validator.outer(shapes[name])), self.validator.dtype) for name in names]
        record = partial(forward_results, names=names, training=training)
        return self._results(("activations", names, training), record, examples, carried, whole=training)

    def has_training_mode(self, examples: Examples) -> bool:
        """Whether training adds work to the forward pass, as for noise or batch statistics."""
        passes = {training: self._pass(layout_of(examples)) for training in (False, True)}
        for training, recording in passes.items():
            recording.forward(training=training)
        return len(passes[False].ops.instructions) != len(passes[True].ops.instructions)

    def score(self, examples: Examples) -> float:
        """The score at inference, over any number of rows."""
        with self.state.lock:
            return self.loss(examples) + self.penalty()

    def penalty(self) -> float:
        """The regularization terms of the score, as the parameters stand."""
        return self.updater._penalty()

    def loss(self, examples: Examples) -> float:
        """The score without its regularization terms."""

        (losses,) = self._results("loss", _loss, examples)
        return float(losses.sum(dtype=np.float64)) / (count_labelled(examples) if self.state.minibatch else 1)

    def observations(self, examples: Examples, watched: tuple[str, ...]) -> Observations:
        """Those of a pass at inference, with the sums of its "loss"."""

        def record(recording: Pass) -> dict[str, Tensor]:
            return _loss(recording) | observe(recording, watched)

        kind = "observations", watched
        with self.state.lock:
            names = [port.removeprefix("result/") for port in self.micro_batches(kind, record, examples).ports]
            return dict(zip(names, self._results(kind, record, examples), strict=True))

    def losses(self, examples: Examples) -> np.ndarray:
        """One for each example."""
        if self.state.graph.changes_batch:
            raise UnsupportedError("This network mixes the rows of a batch, so an example has no loss of its own.")
        return self.row_by_row("loss", _loss, examples)

    # Gradients

    def gradients(self, examples: Examples, *, training: bool, carried: CarriedState | None = None) -> float:
        """Fill the gradient vector from one batch, and return its score."""

        def record(recording: Pass) -> dict[str, Tensor]:
            _forward_for_gradient(recording, training)
            recording.backward()
            ops, share = recording.ops, 1 / recording.rows if self.state.minibatch else 1
            score = ops.compute(recording.step.loss * share)
            self.updater.recorder(recording.step).add_penalty(score)
            return {"score": score}

        self.writer = None
        (score,) = self._results(("gradients", training), record, examples, carried, whole=True)
        return float(score[0])

    def input_gradients(self, examples: Examples, *, training: bool, keep: bool) -> list[np.ndarray]:
        """The gradient at each input, of the loss or from "error/" ports. `keep` also fills the gradient vector."""

        def record(recording: Pass) -> dict[str, Tensor]:
            _forward_for_gradient(recording, training)
            errors = {
                port.removeprefix("error/"): recording.inward(error)
                for port, error in recording.loaded.items()
                if port.startswith("error/")
            }
            found = recording.backward(errors, chosen=lambda param: keep)
            return {name: recording.outward(dx) for name, dx in found.items()}

        self.writer = None if keep else self.writer
        found = self._results(("input gradients", training, keep), record, examples, whole=True)
        graph, is_last = self.state.graph, self.validator.channels_last
        masks = [None if graph.reads_padding else examples.get("mask/" + name) for name in graph.inputs]
        return [blanked(dx, hidden_by(mask, dx.shape, is_last)) for dx, mask in zip(found, masks, strict=True)]

    # Training

    def training(
        self,
        layout: BatchLayout,
        *,
        carried: CarriedState | None = None,
        pretrain: str | None = None,
        by_weight: bool = False,
        watched: tuple[str, ...] | None = None,
    ) -> Run:
        """One whole iteration, which stores its score in the port "score", and with `watched`, its observations."""
        self.updater.train(pretrain)
        kind = "training", carried, pretrain, by_weight, watched
        record = partial(self.record_training, pretrain=pretrain, by_weight=by_weight, watched=watched)
        return self.hand_over(self.runs.get((kind, layout), self.bound_run, kind, layout, record, carried))

    def record_training(
        self, recording: Pass, pretrain: str | None, by_weight: bool, watched: tuple[str, ...] | None
    ) -> Run:
        return self._training.record(recording, self.updater, pretrain, by_weight, watched)

    def hand_over(self, run: Run) -> Run:
        """A program clears only those rows of a table's gradient that it wrote itself, so clear another's for it."""
        last, self.writer, backend = self.writer, run, self.state.backend
        for rows in run.sparse_rows if last is not run else ():
            known = [old.indices for old in (last.sparse_rows if last else ()) if old.table.key == rows.table.key]
            backend.view(rows.table)[backend.to_numpy(known[0].storage.array).astype(np.intp) if known else ...] = 0
        return run

    def constrain(self) -> None:
        """Apply the layers' constraints to the parameters, as every update does."""

        def record() -> Run:
            step = Step(Ops(self.state.backend))
            self.updater.recorder(step).constrain()
            return Run(step)

        if any(group.settings.constraints for group in self.updater.layers):
            with self.state.lock:
                self.runs.get("constraints", record).complete(self.state, 1, {})

    def segment_state(self, batch_size: int) -> CarriedState:
        """Zeroed recurrent state for the segments of one batch."""
        if batch_size not in self._segmenting:
            latest = dict(list(self._segmenting.items())[-1:])
            self._segmenting = latest | {batch_size: CarriedState(self.state.backend)}
        self._segmenting[batch_size].reset()
        return self._segmenting[batch_size]


def forward_results(recording: Pass, names: Sequence[str], training: bool = False) -> dict[str, Tensor]:
    recording.forward(training=training)
    return {name: recording.outward(recording.values[name]) for name in names}


def _forward_for_gradient(recording: Pass, training: bool) -> None:
    recording.forward(training=training)
    if training:
        check_sample(smallest_sample(recording.graph, recording.values), is_usual=False)


def _loss(recording: Pass) -> dict[str, Tensor]:
    recording.forward(training=False)
    return {"loss": recording.step.loss}


def _storing(recording: Pass, record: Recording) -> Run:
    results = {"result/" + name: tensor for name, tensor in record(recording).items()}
    recording.ops.label = "results"
    for port, tensor in results.items():
        recording.ops.store(port, tensor)
    return Run(recording.step, {port: tensor.shape for port, tensor in results.items()})

"""The fast path for plain arrays. On a small network, checking them in Python would take longer than the step."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.core.tensor import Tensor
from flatgrad.data.batching import Batch
from flatgrad.errors import DataError
from flatgrad.runtime.engine import Engine, forward_results
from flatgrad.runtime.labels import check_assumed_loss, with_checked_labels
from flatgrad.runtime.micro_batches import MicroBatches
from flatgrad.runtime.observing import ObservationBuffer
from flatgrad.runtime.open_sizes import OpenLayout
from flatgrad.runtime.program_cache import Run
from flatgrad.runtime.recording import Pass
from flatgrad.runtime.training_step import training_error
from flatgrad.runtime.validation import (
    BatchLayout,
    Examples,
    fits,
    layout_of,
)
from flatgrad.runtime.value_checks import DOUBT, check_in_program, has_advantages

_MOST_CONVERTED = 1 << 20
_NOT_STORED = -np.inf

_Shape = tuple[int, ...]


class FastPath:
    """Runs an engine's programs on unchecked arrays."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._state, self._validator, self._runs = engine, engine.state, engine.validator, engine.runs
        self._checked_shapes = CheckedShapes()
        self._score = np.empty(1, engine.state.backend.dtype)
        graph = engine.state.graph
        ignores_labels = any(head.ignore_class is not None for head in graph.heads.values())
        needs_validator = ignores_labels or bool(self._validator.integer_ports)
        self._trains_on_pairs = len(graph.inputs) == len(graph.heads) == 1 and not needs_validator
        source, head = next(iter(graph.inputs)), next(iter(graph.heads), "")
        self._input_port = "x/" + source
        self._label_ports = "y/" + head, "classes/" + head
        self._factor_ports = "mask/" + source, "label_mask/" + head, "sample_weight/" + head

    def predict(self, given: ArrayLike) -> np.ndarray | None:
        """The one output for one input. On None, take the checked path, which explains faults."""
        if getattr(given, "size", 0) > _MOST_CONVERTED and getattr(given, "dtype", None) != self._validator.dtype:
            return None
        if (x := unchecked(given, self._validator.dtype)) is None:
            return None
        examples = {self._input_port: x}
        with self._state.lock:
            shape, prediction = self._engine.latest_prediction
            if x.shape != shape:
                _, prediction = self._engine.latest_prediction = x.shape, self._find_prediction(examples)
            try:
                return prediction.results(self._state, examples)[0] if prediction else None
            except DataError:
                return None

    def _find_prediction(self, examples: Examples) -> MicroBatches | None:
        graph, validator, x = self._state.graph, self._validator, examples[self._input_port]
        shape, *others = graph.inputs.values()
        is_simple = self._engine.is_stateless and not (others or graph.outputs[1:])
        is_simple = is_simple and self._input_port not in validator.integer_ports
        if not (is_simple and x.size and fits(x.shape[1:], validator.outer(shape))):
            return None

        def record(recording: Pass) -> dict[str, Tensor]:
            check_in_program(recording, validator)
            return forward_results(recording, graph.outputs)

        return self._engine.micro_batches("fast prediction", record, examples)

    def train(
        self,
        features: ArrayLike,
        labels: ArrayLike,
        factors: Sequence[ArrayLike | None] = (),
        observed: ObservationBuffer | None = None,
    ) -> float | None:
        """One update, and its score. On None nothing has changed: take the checked path.

        Args:
            factors: What follows the labels in a `Batch`.
        """
        state, score = self._state, self._score
        x, y = unchecked(features, dtype := score.dtype), unchecked(labels, dtype)
        if x is None or y is None or not self._trains_on_pairs:
            return None
        dense, classes = self._label_ports  # the program reads one of them
        arrays = {self._input_port: x, dense: y, classes: y, "score": score}
        watched = observed.watched if observed else None
        key: tuple[object, ...] = x.shape, y.shape, watched
        if factors:
            for port, factor in zip(self._factor_ports, factors):  # noqa: B905
                if factor is not None:
                    if (factor := unchecked(factor, dtype)) is None:
                        return None
                    arrays[port], key = factor, (key, port, factor.shape)
        with state.lock:
            self._engine.updater.train(None)
            run = self._runs.get(key, self._training, arrays, factors, watched)
            if run is not self._engine.writer:
                self._engine.hand_over(run)
            if observed:
                arrays |= observed.space(run.outputs, 1)
            iteration, score[0] = state.iteration, _NOT_STORED
            try:
                guard = run.once(state, arrays)
            finally:  # Ctrl-C may come between the update and this
                state.iteration += (result := score.item()) != _NOT_STORED
        if guard and guard.message != DOUBT:
            raise training_error(guard, iteration)
        return None if guard else result

    def _training(self, arrays: Examples, factors: Sequence[ArrayLike | None], watched: tuple[str, ...] | None) -> Run:
        """The program checks the values. So where one holds for these sizes too, they need no look from Python."""
        use, validator, inputs = (watched, *arrays), self._validator, self._state.graph.inputs
        if not validator.loss_is_assumed and (guess := self._checked_shapes.like(use, arrays)):
            kind, layout = guess
            if run := self._runs.find(kind, OpenLayout.of(layout, inputs, validator.channels_last)):
                validator.shapes_for((validator.inner(layout[0][1][1:]),))  # a layer may refuse a length
                return run
        batch = Batch(arrays[self._input_port], arrays[self._label_ports[0]], *factors)
        examples = with_checked_labels(validator.labelled(batch), validator)
        check_assumed_loss(examples, self._validator)
        advantages = has_advantages(examples, self._validator)

        def record(recording: Pass) -> Run:
            check_in_program(recording, self._validator, advantages=advantages)
            return self._engine.record_training(recording, None, False, watched)

        kind, layout = ("fast training", watched, advantages), layout_of(examples)
        self._checked_shapes.note(use, arrays, kind, layout)
        return self._engine.bound_run(kind, layout, record)


def unchecked(array: object, dtype: np.dtype) -> np.ndarray | None:
    """An array of real numbers as row-major `dtype`, unchecked, or None for anything else."""
    if type(array) is not np.ndarray:
        return None
    if (given := array.dtype) is dtype and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    if given.kind not in "biuf":
        return None
    if given.kind != "f" or given.itemsize <= dtype.itemsize:
        return array.astype(dtype, "C")
    with np.errstate(over="ignore"):
        return array.astype(dtype, "C")


class CheckedShapes:
    """What validation made of the shapes of earlier batches. It gives the layout of one with other sizes."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Hashable, list[tuple[str, _Shape, _Shape]]]] = {}

    def note(self, use: Hashable, arrays: Examples, kind: Hashable, layout: BatchLayout) -> None:
        """The `arrays` have become a batch of this layout, for a program of this `kind`."""
        self._known[use] = kind, [(port, arrays[port].shape, shape) for port, shape in layout]

    def like(self, use: Hashable, arrays: Examples) -> tuple[Hashable, BatchLayout] | None:
        """A guess at the kind and the layout. It is right if a program that passed validation holds for it."""
        if use not in self._known:
            return None
        (kind, ports), layout = self._known[use], []
        for port, before, checked in ports:
            if (shape := _reshaped_alike(arrays[port].shape, before, checked)) is None:
                return None
            layout.append((port, shape))
        return kind, tuple(layout)


def _reshaped_alike(shape: _Shape, before: _Shape, after: _Shape) -> _Shape | None:
    """For reshapes that keep the rows, or that only add and drop axes of size 1."""
    if not shape or len(shape) != len(before):
        return None
    if shape[1:] == before[1:]:
        return shape[0], *after[1:]
    if [size == 1 for size in shape] != [size == 1 for size in before]:
        return None
    if before == after:
        return shape
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    sizes = (size for size in shape if size != 1)
    return tuple([1 if size == 1 else next(sizes) for size in after])

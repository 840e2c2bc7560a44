"""Training and inference, which `MultiLayerNetwork` and `ComputationGraph` share."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.data.batching import Batch, as_batch, as_features, as_rows, feature_data, labelled_data
from flatgrad.data.blocks import block_rows, in_blocks
from flatgrad.data.columns import has_frames
from flatgrad.data.fingerprints import fingerprint_of_batches
from flatgrad.data.normalizers import columns_of
from flatgrad.errors import ConfigurationError, DataError, FlatgradWarning, ShapeError, TrainingError
from flatgrad.layers.base import Pretrainable
from flatgrad.layers.context import CarriedState
from flatgrad.network.callback import Callback, History
from flatgrad.network.epochs import Validation, listed_callbacks
from flatgrad.network.fit import Trainer
from flatgrad.network.scaling import Scaled, is_untrained, record_normalizing, should_normalize
from flatgrad.network.streaming import StreamCheck, state_shapes
from flatgrad.runtime.labels import check_assumed_loss, with_checked_labels
from flatgrad.runtime.normalizing import input_maps, normalized, output_maps, pulled_back, restored
from flatgrad.runtime.validation import (
    Examples,
    by_name,
    count_labelled,
    count_rows,
    with_class_weights,
)


class Network(Scaled):
    """A network whose parameters, gradients and updater state are three flat vectors.

    Args:
        seed: Decides the starting weights, the shuffling and all noise. By default, a random one.
        dtype: float32 or float64.
        threads: CPU threads; by default all that the process may use. Results do not depend on it.
        device, backend: "cpu", or "cuda" through the "torch" backend, which also runs on the CPU.
        precision: "bfloat16" rounds the operands of large products, which are still summed in float32.
        channels_last: Take and return `(N, H, W, C)` and `(N, T, features)`; input shapes are given that way too.
        minibatch: Whether the gradient and the score are divided by the batch size.
        tbptt_length: Train on long sequences in segments of this many steps, carrying the recurrent state along.
        params, updater_state: Existing vectors to build on, without a copy if their type suits.
        iteration, epoch: The counts to go on from.
        settings: `LayerSettings` for the layers that do not have their own, such as `updater`, `l2` and `dropout`.

    Attributes:
        metadata: JSON values that are saved with the model, such as "class_names".
        normalizer: Saved with the model, and applied by `normalize=True`.
        normalizes: Whether the latest training went through the normalizer, or None if that is unknown. A call
            without `normalize` does the same.
        origin: What the reader of a model file keeps for writing it again.
        fit_notice: A warning for `fit` to give, about a loaded model that trains differently here.
    """

    # Training

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        mask: Any = None,
        label_mask: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | Sequence[float] | None = None,
        divide_by_weights: bool = False,
        validation_data: Any = None,
        callbacks: Iterable[Callback] = (),
        max_steps: int | None = None,
        normalize: bool | None = None,
    ) -> History:
        """Train on arrays `x` and `y`, on a tuple or `Batch` of them, or on an iterable `x` of batches.

        Args:
            y: Labels in the output's shape, or class indices.
            epochs: Passes over the data: 1 by default, or as many as `max_steps` needs. An unfinished pass over
                the same arrays or list of batches is taken up again, and counts as the first.
            mask, label_mask: 1 for real and 0 for padded steps, as `(N, T)`.
            sample_weight, class_weight: Factors on each example's loss.
            divide_by_weights: Divide by a batch's total weight instead of its size, as scikit-learn does.
            validation_data: A tuple `(x, y)`, a `Batch` or an iterable of batches, scored after each epoch,
                and at the end if `fit` stops within one.
            normalize: Apply `self.normalizer` to all data first. By default, as earlier training did.
        """
        normalize = should_normalize(self, normalize)

        def prepare(batch: Any) -> Examples:
            examples = self._to_train_on(as_batch(batch), normalize)
            return (
                examples if class_weight is None else with_class_weights(examples, class_weight, self._engine.validator)
            )

        if self.fit_notice:
            warnings.warn(self.fit_notice, FlatgradWarning, stacklevel=2)
        validate = None if validation_data is None else validator(self, validation_data, normalize, divide_by_weights)
        trainer = Trainer(self, epochs, max_steps, callbacks, validate=validate, by_weight=divide_by_weights)
        data = data_for(self, "fit", Batch(x, y, mask, label_mask, sample_weight))
        if isinstance(data, Batch):
            return trainer.fit_data(data, prepare, batch_size, shuffle, copies=normalize)
        return trainer.fit_batches(data, prepare, are_plain=class_weight is None and not normalize)

    def _to_train_on(self, batch: Batch, normalize: bool) -> Examples:
        validator = self._engine.validator
        with training_on(self, batch, normalize):
            examples = validator.labelled(batch, keep_sparse=not normalize)
            check_assumed_loss(examples, validator)
            return with_checked_labels(normalized(examples, validator) if normalize else examples, validator)

    def train_batch(
        self,
        x: Any,
        y: Any,
        *,
        mask: Any = None,
        label_mask: Any = None,
        sample_weight: Any = None,
        normalize: bool | None = None,
    ) -> float:
        """Make one update from these examples, and return their score before it. No epoch is counted.

        With `tbptt_length` there is an update for each segment, and the score is their mean.
        """
        is_plain = mask is None and label_mask is None and sample_weight is None and not self.tbptt_length
        if self.fit_notice:
            warnings.warn(self.fit_notice, FlatgradWarning, stacklevel=2)
        normalize = should_normalize(self, normalize)
        if is_plain and not normalize and (score := self._engine.train_as_they_are(x, y)) is not None:
            record_normalizing(self, False)
            return score
        trainer = Trainer(self, 1, None, ())
        trainer.train_batch(self._to_train_on(Batch(x, y, mask, label_mask, sample_weight), normalize))
        return float(trainer.history.scores.mean())

    def pretrain(
        self,
        x: Any,
        layer: int | str | None = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        mask: Any = None,
        callbacks: Iterable[Callback] = (),
        normalize: bool | None = None,
    ) -> History:
        """Train an autoencoder layer without labels, or all of them in turn. Returns the last one's history."""
        normalize, validator = should_normalize(self, normalize), self._engine.validator
        able = [name for name, node in self.graph.nodes.items() if isinstance(node.vertex, Pretrainable)]
        names = able if layer is None else [self.vertex_name(layer)]
        if not names or names[0] not in able:
            raise ConfigurationError(
                f"Only autoencoder layers that are not frozen can be pretrained. Here those are: {able}."
            )
        data, callbacks = feature_data(x, mask, len(self.graph.inputs)), listed_callbacks(callbacks)
        if not isinstance(data, Batch):
            data = _copied(data) if isinstance(x, Iterator) else x

        def prepare(item: Any) -> Examples:
            batch = as_features(item)
            with training_on(self, Batch(batch.x), normalize):
                examples = validator.some_features(batch.x, batch.mask)
                return normalized(examples, validator) if normalize else examples

        trainers = (Trainer(self, epochs, None, callbacks, pretrain=name) for name in names)
        if isinstance(data, Batch):
            return [trainer.fit_data(data, prepare, batch_size, shuffle, copies=normalize) for trainer in trainers][-1]
        return [trainer.fit_batches(data, prepare) for trainer in trainers][-1]

    def compute_gradients(
        self,
        x: Any,
        y: Any,
        *,
        mask: Any = None,
        label_mask: Any = None,
        sample_weight: Any = None,
        training: bool = True,
        normalize: bool | None = None,
    ) -> float:
        """Fill `gradients` with the sum over this one batch, and return its score. Noise is that of the next update."""
        normalize = self._normalized_gradients = should_normalize(self, normalize)
        examples = self._labelled(Batch(x, y, mask, label_mask, sample_weight), normalize)
        check_assumed_loss(examples, self._engine.validator)
        with self._lock:
            score = self._engine.gradients(examples, training=training)
            if training:
                self._accumulation.note_pass(count_labelled(examples))
        return score

    def apply_gradients(self, gradient: Any = None, batch_size: int = 1, *, batches: int | None = None) -> None:
        """Make and count one update from a flat gradient summed over `batch_size` examples; by default `gradients`.

        Args:
            batches: How many batches were summed, as running statistics move by their mean. By default it follows
                from the gradients that this network has computed.
        """
        batches = None if batches is None else check_count("batches", batches)
        check_count("batch_size", batch_size)
        with self._lock:
            if gradient is not None:
                self.gradients = gradient
            self._accumulation.average(batch_size, batches)
            if self._normalized_gradients is not None:
                record_normalizing(self, self._normalized_gradients)
                self._normalized_gradients = None
            try:
                self.updater.step(batch_size)
            except TrainingError:  # the finite elements have moved
                self._state.iteration += 1
                raise
            self._state.iteration += 1

    def backpropagate(
        self, x: Any, error: Any, *, mask: Any = None, training: bool | None = None, normalize: bool | None = None
    ) -> Any:
        """From the gradient `error` at the outputs, fill `gradients` and return the gradient at the inputs.

        The outputs meant are those of `predict` with the same `x`, `mask`, `training` and `normalize`. Without
        `training` it runs in training mode, and refuses an error that can only have come from other outputs.
        """
        validator, examples = self._engine.validator, self._engine.validator.some_features(x, mask)
        normalize = self._normalized_gradients = should_normalize(self, normalize)
        examples = normalized(examples, validator) if normalize else examples
        features = dict(examples)
        restoring = output_maps(validator, self.dtype) if normalize else {}
        for name, values in by_name("error", error, self.graph.outputs, required=True).items():
            given = as_rows("error", values, self.dtype)
            if given.shape[1:] != (wanted := validator.outer(validator.shapes(examples)[name])):
                raise ShapeError(
                    f"Output {name!r} has shape {wanted} per example, but its error has shape {given.shape}."
                )
            if not len(given) or (len(given) != count_rows(examples) and not self.graph.changes_batch):
                raise ShapeError(f"x has {count_rows(examples)} rows, but the error of {name!r} has {len(given)}.")
            examples["error/" + name] = pulled_back(given, restoring.get(name), validator)
        with self._lock:
            if training is None:
                self._pairing.check(features)
            training = training is None or training
            found = self._engine.input_gradients(examples, training=training, keep=True)
            if training:
                self._accumulation.note_pass(count_rows(examples))
        return self._by_input(found, normalize)

    def input_gradient(
        self, x: Any, y: Any, *, mask: Any = None, label_mask: Any = None, normalize: bool | None = None
    ) -> Any:
        """The gradient of each example's loss by its features, at inference. `gradients` stays as it is."""
        normalize = should_normalize(self, normalize)
        examples = self._labelled(Batch(x, y, mask, label_mask), normalize)
        return self._by_input(self._engine.input_gradients(examples, training=False, keep=False), normalize)

    def _by_input(self, gradients: Sequence[np.ndarray], normalize: bool) -> Any:
        """The gradients at the network's inputs, as those of the features that the user gave."""
        validator, names = self._engine.validator, self.graph.inputs
        maps = input_maps(validator, self.dtype) if normalize else {}
        pairs = zip(names, gradients, strict=True)
        return _unwrapped(names, [pulled_back(gradient, maps.get(name), validator) for name, gradient in pairs])

    def _features(self, x: Any, mask: Any, normalize: bool) -> Examples:
        examples = self._engine.validator.features(x, mask)
        return normalized(examples, self._engine.validator) if normalize else examples

    def _labelled(self, batch: Batch, normalize: bool) -> Examples:
        validator = self._engine.validator
        examples = validator.labelled(batch)
        return with_checked_labels(normalized(examples, validator) if normalize else examples, validator)

    @property
    def _bookmark(self) -> bytes:
        """What `fit` needs beside the counters to go on from this moment."""
        return self._state.encoded_bookmark()

    @_bookmark.setter
    def _bookmark(self, data: bytes) -> None:
        self._state.bookmark = data

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = super().__getstate__()
            state["attributes"]["_bookmark"] = self._bookmark
            return state

    # Inference

    def predict(self, x: Any, *, mask: Any = None, normalize: bool | None = None, training: bool = False) -> Any:
        """The outputs' activations.

        Args:
            normalize: Apply `self.normalizer` to `x`, and undo it on the result. By default, as training did.
            training: Take `x` as one training batch, with its own statistics and the noise of the next update, as
                `backpropagate` and `compute_gradients` do. The network does not change.
        """
        self._pairing.has_inferred |= not training
        normalize = should_normalize(self, normalize)
        if mask is None and not (normalize or training) and (y := self._engine.predict_as_it_is(x)) is not None:
            return y
        names = self._state.graph.outputs
        outputs = self._activations(x, mask, names, normalize, training)
        return _unwrapped(names, restored(outputs, self._engine.validator) if normalize else outputs)

    def _activations(self, x: Any, mask: Any, names: tuple[str, ...], normalize: bool, training: bool) -> Any:
        def work(batch: Batch) -> list[np.ndarray]:
            features = self._features(batch.x, batch.mask, normalize)
            if training:
                self._pairing.note_training_pass(features)
            return self._engine.activations(features, names, training=training)

        data = feature_data(x, mask, len(self.graph.inputs))
        parts = over_blocks(self, data, work, whole=training, is_copied=normalize)
        if not parts:
            raise DataError("The iterable gave no batches. Give at least one.")
        return parts[0] if len(parts) == 1 else [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def activations(
        self,
        x: Any,
        layer: int | str | None = None,
        *,
        mask: Any = None,
        normalize: bool | None = None,
        training: bool = False,
    ) -> Any:
        """One layer's output, or every layer's as a dict by name. The options are those of `predict`."""
        names = tuple(self.graph.nodes) if layer is None else (self.vertex_name(layer),)
        results = self._activations(x, mask, names, should_normalize(self, normalize), training)
        return dict(zip(names, results, strict=True)) if layer is None else results[0]

    def score(
        self,
        x: Any,
        y: Any = None,
        *,
        mask: Any = None,
        label_mask: Any = None,
        sample_weight: Any = None,
        normalize: bool | None = None,
    ) -> float:
        """The mean loss at inference, plus the regularization terms. Lower is better. Data is given as for `fit`."""
        normalize = should_normalize(self, normalize)

        def work(batch: Batch) -> tuple[float, int]:
            examples = self._labelled(batch, normalize)
            return self._engine.loss(examples), count_labelled(examples)

        data = data_for(self, "score", Batch(x, y, mask, label_mask, sample_weight))
        with self._lock:
            if not (parts := over_blocks(self, data, work, is_copied=normalize)):
                raise DataError("The iterable gave no batches. Give at least one.")
            losses, rows = np.array(parts).T
            return (
                float(losses @ (rows / rows.sum()) if self._state.minibatch else losses.sum()) + self._engine.penalty()
            )

    def score_examples(self, x: Any, y: Any = None, *, normalize: bool | None = None, **factors: Any) -> np.ndarray:
        """Each example's loss at inference, without the regularization terms. The arguments are those of `score`."""
        normalize = should_normalize(self, normalize)

        def work(batch: Batch) -> np.ndarray:
            return self._engine.losses(self._labelled(batch, normalize))

        data = data_for(self, "score_examples", Batch(x, y, **factors))
        return np.concatenate(over_blocks(self, data, work, is_copied=normalize) or [[]])

    def rnn_time_step(self, x: Any, *, mask: Any = None, normalize: bool | None = None) -> Any:
        """`predict` for the next steps of sequences, going on from the last call. `(N, features)` is a single step.

        A result without a time axis is that of all steps so far. A network that needs whole sequences is refused.
        """
        validator, time_axis = self._engine.validator, 1 if self.channels_last else 2
        named, normalize = by_name("x", x, self.graph.inputs, required=True), should_normalize(self, normalize)
        given = {name: validator.numbers("x", "x/" + name, values) for name, values in named.items()}
        single = [name for name, values in given.items() if values.ndim == len(self.graph.inputs[name]) == 2]
        given |= {name: np.expand_dims(given[name], time_axis) for name in single}
        examples = validator.some_features(given, mask, any_length=True)
        examples, rows = normalized(examples, validator) if normalize else examples, count_rows(examples)
        with self._lock:
            self._stream_check.require(self, examples)
            known_rows, stream = self._stepping or (rows, CarriedState(self._state.backend, is_stream=True))
            if known_rows != rows:
                raise ShapeError(
                    f"The stored state is for {known_rows} sequences, but x has {rows}. Call rnn_clear_state() first."
                )
            outputs = self._engine.activations(examples, self.graph.outputs, stream)
            self._stepping = rows, stream
        outputs = restored(outputs, validator) if normalize else outputs
        is_one_step = [single and y.ndim == 3 and y.shape[time_axis] == 1 for y in outputs]
        pairs = zip(outputs, is_one_step, strict=True)
        return _unwrapped(self.graph.outputs, [y.squeeze(time_axis) if is_step else y for y, is_step in pairs])

    @cached_property
    def _stream_check(self) -> StreamCheck:
        return StreamCheck(self)

    def rnn_get_state(self, layer: int | str) -> dict[str, np.ndarray]:
        """A copy of what `rnn_time_step` has left in a layer, which is nothing before the first step.

        That is "h", and for an LSTM "c"; for a causal window, "history", its latest inputs.
        """
        with self._lock:
            name, held = self.vertex_name(layer), self._stepping[1].tensors if self._stepping else {}
            views = {slot: self._state.backend.view(tensor) for (own, slot), tensor in held.items() if own == name}
            if "h" in views:
                views.pop("last", None)  # in LastTimeStep, it equals h
            return {slot: self.to_numpy(view).copy() for slot, view in views.items()}

    def rnn_set_state(self, layer: int | str, state: Mapping[str, Any]) -> None:
        """Make `rnn_time_step` go on from a state like that of `rnn_get_state`."""
        node, backend = self.graph.nodes[self.vertex_name(layer)], self._state.backend
        arrays = {slot: as_rows(f"The state {slot!r}", values, self.dtype) for slot, values in state.items()}
        with self._lock:
            rows = self._stepping[0] if self._stepping else max(map(len, arrays.values()), default=1)
            stream = self._stepping[1] if self._stepping else CarriedState(backend, is_stream=True)
            wanted = {slot: (rows, *shape) for slot, shape in state_shapes(self, node.name).items()}
            if "h" in arrays and wanted.get("last") == arrays["h"].shape:
                arrays["last"] = arrays["h"]
            found = {slot: array.shape for slot, array in arrays.items()}
            if not wanted or found != wanted:
                shown = {slot: shape for slot, shape in wanted.items() if slot != "last" or "h" not in wanted}
                raise ShapeError(
                    f"Layer {node.name!r} has the states {list(shown)}, of the shapes {list(shown.values())}, "
                    f"but got {found}."
                )
            for slot, array in arrays.items():
                backend.view(stream.tensor(node.name, slot, array.shape))[...] = backend.vector(array)
            self._stepping = rows, stream

    def rnn_clear_state(self) -> None:
        """Make the next `rnn_time_step` start new sequences."""
        with self._lock:
            self._stepping = None


@contextmanager
def training_on(net: Network, batch: Batch, normalize: bool) -> Iterator[None]:
    """Around the checks of a training batch. If they pass, the network records its columns and how it is scaled."""
    with net._engine.validator.learning_columns(batch, normalize=normalize, is_first=is_untrained(net)):
        yield
    record_normalizing(net, normalize)


def data_for(net: Network, call: str, given: Batch) -> Batch | Iterable[Any]:
    return labelled_data(call, given, [len(shape) for shape in net.graph.inputs.values()])


def validator(net: Network, validation_data: Any, normalize: bool, by_weight: bool = False) -> Validation:
    """The score is per example, or `by_weight` per unit of weight, as an epoch's is."""
    data, engine = data_for(net, "validation_data", Batch(validation_data)), net._engine

    def sums(examples: Examples) -> tuple[float, float]:
        rows = count_labelled(examples)
        weights = (array for port, array in examples.items() if by_weight and port.startswith("sample_weight/"))
        return engine.loss(examples) * (rows if engine.state.minibatch else 1), np.sum(next(weights, rows), dtype=float)

    checked = None
    if isinstance(data, Iterator):
        data = _copied(map(as_batch, data))
    elif isinstance(data, Batch) and block_rows(data, net.dtype, is_copied=normalize) is None:
        checked = net._labelled(data, normalize)
        if "column_names" not in net.metadata and (has_frames(data) or columns_of(net.normalizer)):
            checked = None  # training has yet to settle the columns' order

    def work(batch: Batch) -> tuple[float, float]:
        return sums(net._labelled(batch, normalize))

    def score() -> float:
        with net._lock:
            if not (parts := [sums(checked)] if checked else over_blocks(net, data, work, is_copied=normalize)):
                raise DataError("validation_data gave no batches. Give at least one, after every epoch.")
            loss, weight = np.sum(parts, axis=0)
            if not weight:
                raise DataError("The weights of validation_data are all 0. Give some example a weight.")
            return float(loss / weight) + engine.penalty()

    return Validation(score, partial(fingerprint_of_batches, [data] if isinstance(data, Batch) else data))


def _copied(batches: Iterable[Batch]) -> list[Batch]:
    """A generator's batches, to be read again. It may refill its buffers."""
    return [copy.deepcopy(batch) for batch in batches]


def over_blocks(
    net: Network, data: Batch | Iterable[Any], work: Callable[[Batch], Any], *, whole: bool = False, is_copied: bool
) -> list[Any]:
    """The result of `work` on each batch, and unless they must stay `whole`, on each block of a bulky one."""
    results: list[Any] = []
    for batch in [data] if isinstance(data, Batch) else map(as_batch, data):
        size = None if whole or net.graph.changes_batch else block_rows(batch, net.dtype, is_copied=is_copied)
        results += in_blocks(batch, size, work)
    return results


def _unwrapped(names: Iterable[str], arrays: Sequence[np.ndarray]) -> Any:
    return arrays[0] if len(arrays) == 1 else dict(zip(names, arrays, strict=True))

"""What `MultiLayerNetwork` and `ComputationGraph` share: the public face of a network, over its parts."""

from __future__ import annotations

import copy
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.backends import make_backend
from flatgrad.core.checks import check_count
from flatgrad.data.batching import Batch, as_batch, as_features, feature_data
from flatgrad.data.loading import Loader
from flatgrad.errors import ConfigurationError, DataError, FlatgradWarning, TrainingError
from flatgrad.graph.structure import Graph, Wiring
from flatgrad.layers.base import Layer, LayerSettings, Pretrainable, Shape, Vertex
from flatgrad.metrics.choosing import WantedMetrics, chosen_metrics
from flatgrad.metrics.tracking import MetricTracker
from flatgrad.network import summary
from flatgrad.network.callback import Callback, History
from flatgrad.network.epochs import Validation, listed_callbacks
from flatgrad.network.fit import Trainer
from flatgrad.network.holding_out import checked_fraction, split_loader, split_rows
from flatgrad.network.loading import start_training, training_batches
from flatgrad.network.preprocessing import Preprocessing
from flatgrad.network.records import restore_metadata, stored_metadata
from flatgrad.network.streaming import Streaming
from flatgrad.network.validating import copied, deferred, validation_of
from flatgrad.runtime.accumulation import Accumulation
from flatgrad.runtime.class_weights import ClassWeights, with_class_weights
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.fast_path import FastPath
from flatgrad.runtime.forking import repair_after_fork
from flatgrad.runtime.labels import check_assumed_loss
from flatgrad.runtime.normalizing import Normalizer, input_maps, pulled_back, restored, settle_normalizer
from flatgrad.runtime.pairing import Pairing
from flatgrad.runtime.state import NetworkState, ViewTable, aligned_copy, flat_vector, flat_vectors
from flatgrad.runtime.updater import NetworkUpdater
from flatgrad.runtime.validation import (
    Examples,
    by_name,
    count_labelled,
    count_rows,
)
from flatgrad.updaters.rules import Sgd
from flatgrad.updaters.schedules import Scheduled
from flatgrad.updaters.shifting import started_by


class Network:
    """A network whose parameters, gradients and updater state are three flat vectors.

    Args:
        seed: Decides the starting weights, the shuffling and all noise. By default, a random one.
        dtype: float32 or float64.
        threads: CPU threads; by default all that the process may use. Results do not depend on it.
        device, backend: "cpu", or "cuda" through the "torch" backend, which also runs on the CPU.
        precision: "mixed" runs large products in this processor's fastest 16 bits, and "bfloat16" in that type.
        channels_last: Take and return `(N, H, W, C)` and `(N, T, features)`; input shapes are given that way too.
        minibatch: Whether the gradient and the score are divided by the batch size.
        tbptt_length: Train on long sequences in segments of this many steps, carrying the recurrent state along.
        params, updater_state: Existing vectors to build on, without a copy if their type suits.
        iteration, epoch: The counts to go on from.
        settings: `LayerSettings` for the layers that do not have their own, such as `updater`, `l2` and `dropout`.

    Attributes:
        fit_notice: A warning for `fit` to give, about a loaded model that trains differently here.
        engine: Records and runs the programs. Its `state` has the vectors, counters and lock. Not a stable interface.
        preprocessing, fast_path: The checked and the fast way from the user's data to the engine. Not stable either.
    """

    updater_class: ClassVar[Callable[..., NetworkUpdater]]

    def __init__(
        self,
        inputs: Mapping[str, Any],
        wiring: Wiring,
        outputs: Sequence[str],
        order: Sequence[str] | None = None,
        *,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        threads: int | None = None,
        device: str = "cpu",
        backend: str | None = None,
        precision: str | None = None,
        channels_last: bool = False,
        minibatch: bool = True,
        tbptt_length: int | None = None,
        params: Any = None,
        updater_state: Any = None,
        iteration: int = 0,
        epoch: int = 0,
        **settings: Any,
    ) -> None:
        known = [setting.name for setting in fields(LayerSettings)]
        if unknown := [name for name in settings if name not in known]:
            raise ConfigurationError(f"Unknown network setting {unknown[0]!r}. Layers can inherit: {', '.join(known)}.")
        counts = _counter("iteration", iteration), _counter("epoch", epoch)
        self.defaults = started_by(LayerSettings(**settings), *counts)
        self.channels_last = channels_last
        self.tbptt_length = None if tbptt_length is None else check_count("tbptt_length", tbptt_length)
        self.fit_notice: str | None = None
        self._placement = {"threads": threads, "device": device, "backend": backend, "precision": precision}

        shapes = {name: _input_shape(name, shape, channels_last) for name, shape in inputs.items()}
        graph = Graph(shapes, self._started(wiring, *counts), outputs, order)
        seed = secrets.randbits(63) if seed is None else check_count("seed", seed, -(2**63))
        placed = make_backend(dtype, threads, device, backend, precision)
        self._state = NetworkState(graph, placed, *flat_vectors(graph, placed, params, seed), seed, minibatch, *counts)
        self.engine = Engine(self._state, channels_last)
        self.fast_path = FastPath(self.engine)
        self.preprocessing, self._streaming = Preprocessing(self.engine), Streaming(self.engine)
        self._pairing, self._accumulation = Pairing(self.engine), Accumulation(self._state)
        self.updater = type(self).updater_class(self, updater_state)
        repair_after_fork(self.engine)

    def _started(self, wiring: Wiring, iteration: int, epoch: int) -> Wiring:
        return {
            name: (started_by(self._resolved(name, vertex), iteration, epoch), sources)
            for name, (vertex, sources) in wiring.items()
        }

    def _resolved(self, name: str, vertex: Vertex) -> Vertex:
        if not isinstance(vertex, Vertex):
            raise ConfigurationError(f"{name!r} must be a layer or vertex, such as Dense(10), but is {vertex!r}.")
        return vertex.inherit(self.defaults) if isinstance(vertex, Layer) else vertex

    # What is saved with the model

    @property
    def metadata(self) -> dict[str, Any]:
        """JSON values, such as "class_names"."""
        return self._state.metadata

    @metadata.setter
    def metadata(self, values: dict[str, Any]) -> None:
        self._state.metadata = values

    @property
    def normalizer(self) -> Normalizer | None:
        """What `normalize=True` applies."""
        return self.engine.validator.normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer | None) -> None:
        self.engine.validator.normalizer = normalizer
        settle_normalizer(self.engine.validator)

    @property
    def normalizes(self) -> bool | None:
        """Whether the latest training went through the normalizer, or None if that is unknown.

        A call without `normalize` does the same.
        """
        return self.preprocessing.normalizes

    @normalizes.setter
    def normalizes(self, normalizes: bool | None) -> None:
        self.preprocessing.normalizes = normalizes

    @property
    def origin(self) -> Any:
        """What the reader of a model file keeps for writing it again."""
        return self._state.origin

    @origin.setter
    def origin(self, origin: Any) -> None:
        self._state.origin = origin

    # Structure

    @property
    def graph(self) -> Graph:
        return self._state.graph

    @property
    def defaults(self) -> LayerSettings:
        """What layers take from the network, unless they have their own."""
        rule = self._defaults.updater or Sgd()
        if self._default_rate is None or not rule.has_learning_rate:
            return self._defaults
        return replace(self._defaults, updater=rule.with_learning_rate(self._default_rate))

    @defaults.setter
    def defaults(self, settings: LayerSettings) -> None:
        self._defaults = settings
        self._default_rate: Scheduled | None = None

    @property
    def n_params(self) -> int:
        return self.graph.n_params

    @property
    def dtype(self) -> np.dtype:
        return self._state.backend.dtype

    @property
    def seed(self) -> int:
        return self._state.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        with self._state.lock:
            self._state.seed = check_count("seed", seed, -(2**63))

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that build another network like this one, from the same or other layers."""
        settings = {setting.name: getattr(self.defaults, setting.name) for setting in fields(LayerSettings)}
        own = {"seed": self.seed, "dtype": self.dtype, "minibatch": self._state.minibatch}
        return (
            settings | own | self._placement | {"channels_last": self.channels_last, "tbptt_length": self.tbptt_length}
        )

    def vertex_name(self, layer: int | str) -> str:
        """The key in `graph.nodes` of a layer, given by its name or, in a chain, by its index."""
        if isinstance(layer, str) and layer in self.graph.nodes:
            return layer
        raise ConfigurationError(f"There is no layer {layer!r}. The names are: {list(self.graph.nodes)}.")

    def shape_of(self, name: str) -> Shape:
        """The shape of one example at an input or after a vertex, in this network's axis order."""
        shape = self.graph.inputs[name] if name in self.graph.inputs else self.graph.nodes[self.vertex_name(name)].shape
        return self.engine.validator.outer(shape)

    def summary(self) -> str:
        """A table of the layers."""
        return summary.summary(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.graph.nodes)} layers, {self.n_params:,} parameters>"

    def _repr_html_(self) -> str:
        return summary.network_html(self)

    # The flat vectors and the counters

    @property
    def params(self) -> Any:
        """The flat parameters, live. Assigning copies values into them."""
        return self._state.params.storage.array

    @params.setter
    def params(self, values: Any) -> None:
        self._overwrite("params", self.params, values)

    @property
    def gradients(self) -> Any:
        """The flat gradient of the last batch, live: the sum over its examples, without regularization."""
        return self._state.gradients.storage.array

    @gradients.setter
    def gradients(self, values: Any) -> None:
        self._overwrite("The gradient", self.gradients, values)

    def _overwrite(self, name: str, vector: Any, values: Any) -> None:
        if values is not vector:
            checked = flat_vector(name, self.to_numpy(values), self.n_params, self.dtype)
            with self._state.lock:
                vector[...] = self._state.backend.vector(checked)

    @property
    def param_table(self) -> Mapping[str, Any]:
        """Live views into `params` by DL4J's keys, such as "0_W"."""
        return ViewTable(self._state.backend, self.graph.params, self._state.params, self._state.lock)

    @property
    def gradient_table(self) -> Mapping[str, Any]:
        return ViewTable(self._state.backend, self.graph.params, self._state.gradients, self._state.lock)

    def to_numpy(self, vector: Any) -> np.ndarray:
        """A flat vector or view of this network on the host: itself, unless the network is on a GPU."""
        return self._state.backend.to_numpy(vector)

    @property
    def updater(self) -> NetworkUpdater:
        return self.engine.updater

    @updater.setter
    def updater(self, updater: NetworkUpdater) -> None:
        self.engine.use(updater)

    @property
    def iteration(self) -> int:
        """The number of updates so far."""
        return self._state.iteration

    @iteration.setter
    def iteration(self, count: int) -> None:
        with self._state.lock:
            before = self.iteration
            self.updater.recount(_counter("iteration", count))
            if count < before:
                self._rewind_schedules()

    @property
    def epoch(self) -> int:
        """The number of finished passes over the data."""
        return self._state.epoch

    @epoch.setter
    def epoch(self, count: int) -> None:
        with self._state.lock:
            before, self._state.epoch = self.epoch, _counter("epoch", count)
            if count < before:
                self._rewind_schedules()

    def _rewind_schedules(self) -> None:
        """A schedule that began later than the counts now say begins now."""
        graph, counts = self.graph, (self.iteration, self.epoch)
        wiring = {name: (started_by(vertex, *counts), sources) for name, (vertex, sources) in graph.wiring.items()}
        self._defaults = started_by(self._defaults, *counts)
        if any(vertex is not graph.wiring[name][0] for name, (vertex, _) in wiring.items()):
            self._state.graph = Graph(graph.inputs, wiring, graph.outputs, graph.order)
            self.engine.use(self.updater)

    @property
    def position(self) -> tuple[int, int]:
        """In an unfinished epoch, the rows or listed batches done and in all. `fit` on the same data goes on there."""
        return self._state.position

    @position.setter
    def position(self, position: Sequence[int]) -> None:
        done = check_count("The rows done", position[0], 0)
        with self._state.lock:
            self._state.position = (done, check_count("The rows in all", position[1], done))

    def set_learning_rate(self, learning_rate: Scheduled, layer: int | str | None = None) -> None:
        """Set the rate or schedule of one layer's `updater`, or of all that have a rate. Bias updaters keep theirs."""
        with self._state.lock:
            self.engine.set_learning_rate(learning_rate, None if layer is None else self.vertex_name(layer))
            if layer is None:
                self._default_rate = learning_rate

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
        class_weight: ClassWeights | Mapping[str, ClassWeights] | None = None,
        divide_by_weights: bool = False,
        validation_data: Any = None,
        validation_split: float | None = None,
        metrics: WantedMetrics = None,
        callbacks: Iterable[Callback] = (),
        max_steps: int | None = None,
        steps_per_epoch: int | None = None,
        normalize: bool | None = None,
    ) -> History:
        """Train on arrays `x` and `y`, on a tuple or `Batch` of them, or on an iterable `x` of batches.

        Args:
            y: Labels in the output's shape, or class indices.
            epochs: Passes over the data: 1 by default, or as many as `max_steps` needs. An unfinished pass over
                the same arrays or list of batches is taken up again, and counts as the first.
            mask, label_mask: 1 for real and 0 for padded steps, as `(N, T)`.
            sample_weight, class_weight: Factors on each example's loss. In a dict by name, each output has its own.
            divide_by_weights: Divide by a batch's total weight instead of its size, as scikit-learn does.
            validation_data: A tuple `(x, y)`, a `Batch` or an iterable of batches, scored after each epoch,
                and at the end if `fit` stops within one.
            validation_split: The share of the rows to validate on instead, chosen by the seed, from each class alike.
            metrics: Names such as "accuracy", or functions of the labels and the outputs; for several outputs, also
                a dict of such lists by name. `History.metrics` gets them for training and for validation.
            steps_per_epoch: Make an epoch of so many batches. The data goes on where the last epoch left it.
            normalize: Apply `self.normalizer` to all data first. By default, as earlier training did.
        """
        engine, fraction = self.engine, checked_fraction(validation_split, validation_data)
        if isinstance(x, Loader):
            normalize = start_training(engine, x, normalize, self.normalizes)
            if fraction:
                (x, validation_data), fraction = split_loader(x, fraction, self.seed), 0
            x = training_batches(engine, x, batch_size, shuffle)
        normalize = self.preprocessing.should_normalize(normalize)
        chosen = chosen_metrics(self.graph, metrics, has_class_names=bool(self.metadata.get("class_names")))
        tracker = MetricTracker(engine.validator, chosen, normalize)

        def prepare(batch: Any) -> Examples:
            examples = self.preprocessing.to_train_on(as_batch(batch), normalize)
            if class_weight is None:
                return examples
            return with_class_weights(examples, class_weight, engine.validator, tracker.watched)

        def validation(held_out: Any) -> Validation:
            return validation_of(engine, self.preprocessing, held_out, normalize, divide_by_weights, chosen)

        if self.fit_notice:
            warnings.warn(self.fit_notice, FlatgradWarning, stacklevel=2)
        data = self.preprocessing.data_for("fit", Batch(x, y, mask, label_mask, sample_weight))
        rows, validate = None, None if validation_data is None else validation(validation_data)
        if fraction:
            rows, held_out = split_rows(engine, data, fraction)
            validate = deferred(lambda: validation(held_out()))
        trainer = Trainer(
            self,
            epochs,
            max_steps,
            callbacks,
            validate=validate,
            by_weight=divide_by_weights,
            tracker=tracker,
            steps_per_epoch=steps_per_epoch,
        )
        if isinstance(data, Batch):
            return trainer.fit_data(data, prepare, batch_size, shuffle, copies=normalize, only=rows)
        return trainer.fit_batches(data, prepare, are_plain=class_weight is None and not normalize)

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
        factors = (
            () if mask is None and label_mask is None and sample_weight is None else (mask, label_mask, sample_weight)
        )
        if self.fit_notice:
            warnings.warn(self.fit_notice, FlatgradWarning, stacklevel=2)
        normalize = self.preprocessing.should_normalize(normalize)
        if not (normalize or self.tbptt_length) and (score := self.fast_path.train(x, y, factors)) is not None:
            self.preprocessing.record_normalizing(False)
            return score
        trainer = Trainer(self, 1, None, ())
        trainer.train_batch(self.preprocessing.to_train_on(Batch(x, y, mask, label_mask, sample_weight), normalize))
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
        normalize, validator = self.preprocessing.should_normalize(normalize), self.engine.validator
        able = [name for name, node in self.graph.nodes.items() if isinstance(node.vertex, Pretrainable)]
        names = able if layer is None else [self.vertex_name(layer)]
        if not names or names[0] not in able:
            raise ConfigurationError(
                f"Only autoencoder layers that are not frozen can be pretrained. Here those are: {able}."
            )
        x = training_batches(self.engine, x, batch_size, shuffle, labelled=False) if isinstance(x, Loader) else x
        data, callbacks = feature_data(x, mask, len(self.graph.inputs)), listed_callbacks(callbacks)
        if not isinstance(data, Batch):
            data = copied(data) if isinstance(x, Iterator) else x

        def prepare(item: Any) -> Examples:
            batch = as_features(item)
            with self.preprocessing.training_on(Batch(batch.x), normalize):
                examples = validator.some_features(batch.x, batch.mask)
                return self.preprocessing.scaled(examples, normalize)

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
        normalize = self.preprocessing.gradients_normalized = self.preprocessing.should_normalize(normalize)
        examples = self.preprocessing.labelled(Batch(x, y, mask, label_mask, sample_weight), normalize)
        check_assumed_loss(examples, self.engine.validator)
        with self._state.lock:
            score = self.engine.gradients(examples, training=training)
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
        with self._state.lock:
            if gradient is not None:
                self.gradients = gradient
            self._accumulation.average(batch_size, batches)
            if self.preprocessing.gradients_normalized is not None:
                self.preprocessing.record_normalizing(self.preprocessing.gradients_normalized)
                self.preprocessing.gradients_normalized = None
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
        features = self.engine.validator.some_features(x, mask)
        normalize = self.preprocessing.gradients_normalized = self.preprocessing.should_normalize(normalize)
        features = self.preprocessing.scaled(features, normalize)
        examples = self.preprocessing.with_errors(features, error, normalize)
        with self._state.lock:
            if training is None:
                self._pairing.check(features)
            training = training is None or training
            found = self.engine.input_gradients(examples, training=training, keep=True)
            if training:
                self._accumulation.note_pass(count_rows(examples))
        return self._by_input(found, normalize)

    def input_gradient(
        self, x: Any, y: Any, *, mask: Any = None, label_mask: Any = None, normalize: bool | None = None
    ) -> Any:
        """The gradient of each example's loss by its features, at inference. `gradients` stays as it is."""
        normalize = self.preprocessing.should_normalize(normalize)
        examples = self.preprocessing.labelled(Batch(x, y, mask, label_mask), normalize)
        return self._by_input(self.engine.input_gradients(examples, training=False, keep=False), normalize)

    def _by_input(self, gradients: Sequence[np.ndarray], normalize: bool) -> Any:
        """The gradients at the network's inputs, as those of the features that the user gave."""
        validator, names = self.engine.validator, self.graph.inputs
        maps = input_maps(validator, self.dtype) if normalize else {}
        pairs = zip(names, gradients, strict=True)
        return _unwrapped(names, [pulled_back(gradient, maps.get(name), validator) for name, gradient in pairs])

    # Inference

    def predict(self, x: Any, *, mask: Any = None, normalize: bool | None = None, training: bool = False) -> Any:
        """The outputs' activations.

        Args:
            normalize: Apply `self.normalizer` to `x`, and undo it on the result. By default, as training did.
            training: Take `x` as one training batch, with its own statistics and the noise of the next update, as
                `backpropagate` and `compute_gradients` do. The network does not change.
        """
        self._pairing.has_inferred |= not training
        normalize = self.preprocessing.should_normalize(normalize)
        if mask is None and not (normalize or training) and (y := self.fast_path.predict(x)) is not None:
            return y
        names = self._state.graph.outputs
        outputs = self._activations(x, mask, names, normalize, training)
        return _unwrapped(names, restored(outputs, self.engine.validator) if normalize else outputs)

    def _activations(self, x: Any, mask: Any, names: tuple[str, ...], normalize: bool, training: bool) -> Any:
        def work(batch: Batch) -> list[np.ndarray]:
            features = self.preprocessing.features(batch.x, batch.mask, normalize)
            if training:
                self._pairing.note_training_pass(features)
            return self.engine.activations(features, names, training=training)

        data = self.preprocessing.features_for(x, mask)
        parts = self.preprocessing.over_blocks(data, work, whole=training, is_copied=normalize)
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
        results = self._activations(x, mask, names, self.preprocessing.should_normalize(normalize), training)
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
        normalize = self.preprocessing.should_normalize(normalize)

        def work(batch: Batch) -> tuple[float, int]:
            examples = self.preprocessing.labelled(batch, normalize)
            return self.engine.loss(examples), count_labelled(examples)

        data = self.preprocessing.data_for("score", Batch(x, y, mask, label_mask, sample_weight))
        with self._state.lock:
            if not (parts := self.preprocessing.over_blocks(data, work, is_copied=normalize)):
                raise DataError("The iterable gave no batches. Give at least one.")
            losses, rows = np.array(parts).T
            return (
                float(losses @ (rows / rows.sum()) if self._state.minibatch else losses.sum()) + self.engine.penalty()
            )

    def score_examples(self, x: Any, y: Any = None, *, normalize: bool | None = None, **factors: Any) -> np.ndarray:
        """Each example's loss at inference, without the regularization terms. The arguments are those of `score`."""
        normalize = self.preprocessing.should_normalize(normalize)

        def work(batch: Batch) -> np.ndarray:
            return self.engine.losses(self.preprocessing.labelled(batch, normalize))

        data = self.preprocessing.data_for("score_examples", Batch(x, y, **factors))
        return np.concatenate(self.preprocessing.over_blocks(data, work, is_copied=normalize) or [np.empty(0)])

    def rnn_time_step(self, x: Any, *, mask: Any = None, normalize: bool | None = None) -> Any:
        """`predict` for the next steps of sequences, going on from the last call. `(N, features)` is a single step.

        A result without a time axis is that of all steps so far. A network that needs whole sequences is refused.
        """
        validator, time_axis = self.engine.validator, 1 if self.channels_last else 2
        named, normalize = (
            by_name("x", x, self.graph.inputs, required=True),
            self.preprocessing.should_normalize(normalize),
        )
        given = {name: validator.numbers("x", "x/" + name, values) for name, values in named.items()}
        single = [name for name, values in given.items() if values.ndim == len(self.graph.inputs[name]) == 2]
        given |= {name: np.expand_dims(given[name], time_axis) for name in single}
        examples = validator.some_features(given, mask, any_length=True)
        outputs = self._streaming.step(self.preprocessing.scaled(examples, normalize), self._float64_engine)
        outputs = restored(outputs, validator) if normalize else outputs
        is_one_step = [single and y.ndim == 3 and y.shape[time_axis] == 1 for y in outputs]
        pairs = zip(outputs, is_one_step, strict=True)
        return _unwrapped(self.graph.outputs, [y.squeeze(time_axis) if is_step else y for y, is_step in pairs])

    def _float64_engine(self) -> Engine:
        return self.copy(dtype="float64", precision=None, device="cpu", backend="cpu").engine

    def rnn_get_state(self, layer: int | str) -> dict[str, np.ndarray]:
        """A copy of what `rnn_time_step` has left in a layer, which is nothing before the first step.

        That is "h", and for an LSTM "c"; for a causal window, "history", its latest inputs.
        """
        return self._streaming.get_state(self.vertex_name(layer))

    def rnn_set_state(self, layer: int | str, state: Mapping[str, Any]) -> None:
        """Make `rnn_time_step` go on from a state like that of `rnn_get_state`."""
        self._streaming.set_state(self.vertex_name(layer), state)

    def rnn_clear_state(self) -> None:
        """Make the next `rnn_time_step`, and the next batch of any stateful layer, start new sequences."""
        with self.engine.state.lock:
            self.engine.memory.reset()
        self._streaming.clear()

    # Copies

    def copy(self, **placement: Any) -> Self:
        """An independent network in the same state; `threads`, `device`, `dtype` and the like may differ."""
        state = self.__getstate__()
        state["attributes"] = copy.deepcopy(state["attributes"])
        state["options"] |= placement
        twin = object.__new__(type(self))
        twin.__setstate__(state)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        kept = ("iteration", "epoch", "position", "origin", "fit_notice", "normalizer", "normalizes")
        with self._state.lock:  # another thread may be training
            graph, vectors = self.graph, {"params": self.params, "updater_state": self.updater.state}
            shapes = {name: self.shape_of(name) for name in graph.inputs}
            return {
                "structure": (shapes, graph.wiring, graph.outputs, graph.order),
                "options": self.options | {name: aligned_copy(self.to_numpy(v)) for name, v in vectors.items()},
                "ages": self.updater.ages,
                "attributes": {name: getattr(self, name) for name in kept} | {"metadata": stored_metadata(self.engine)},
                "bookmark": self._state.encoded_bookmark(),
                "is_imported": self._state.is_imported,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        counts = {name: state["attributes"][name] for name in ("iteration", "epoch")}
        Network.__init__(self, *state["structure"], **counts | state["options"])
        self.updater.ages = state.get("ages", {})
        for name, value in state["attributes"].items():
            setattr(self, name, value)
        restore_metadata(self.engine, self.metadata)
        self._state.bookmark, self._state.is_imported = state.get("bookmark", b""), state.get("is_imported", False)


def _counter(name: str, count: int) -> int:
    """Schedules and noise count on from here in 64-bit integers."""
    if check_count(name, count, 0) >= 2**62:
        raise ConfigurationError(f"{name} must be below 2**62, but is {count}.")
    return int(count)


def _input_shape(name: str, shape: Any, channels_last: bool) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,) if isinstance(shape, Integral) else ()
    if not sizes:
        raise ConfigurationError(f"The shape of input {name!r} must be a tuple such as (20,), but is {shape!r}.")
    sizes = tuple(size if size is None else check_count(f"Each size of input {name!r}", size) for size in sizes)
    return (sizes[-1], *sizes[:-1]) if channels_last else sizes


def _unwrapped(names: Iterable[str], arrays: Sequence[np.ndarray]) -> Any:
    return arrays[0] if len(arrays) == 1 else dict(zip(names, arrays, strict=True))

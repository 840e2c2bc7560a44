"""What `MultiLayerNetwork` and `ComputationGraph` share, which is all but the way they are described."""

from __future__ import annotations

import copy
import os
import secrets
import threading
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.backends import make_backend
from flatgrad.data.batching import Batch, as_batch, as_rows
from flatgrad.errors import ConfigurationError, DataError, FlatgradWarning, ShapeError, TrainingError
from flatgrad.layers.base import Layer, LayerSettings, Pretrainable, Shape, Vertex
from flatgrad.layers.context import CarriedState
from flatgrad.network import display
from flatgrad.network.callback import Callback, History
from flatgrad.network.engine import Engine
from flatgrad.network.examples import Examples, by_name, count_rows, with_class_weights
from flatgrad.network.fit import Trainer, listed_callbacks
from flatgrad.network.graph import Graph, Wiring
from flatgrad.network.normalizing import Normalizer, normalized, restored
from flatgrad.network.state import NetworkState, ViewTable, aligned_copy, aligned_zeros, flat_vector
from flatgrad.network.updaters import NetworkUpdater
from flatgrad.settings import check_count
from flatgrad.tensor import Tensor
from flatgrad.updaters.rules import Sgd
from flatgrad.updaters.schedules import Scheduled

_networks: weakref.WeakSet[Network] = weakref.WeakSet()


def _renew_locks() -> None:
    """A forked child must not wait for a thread that only its parent has."""
    for network in _networks:
        network._state.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class Network:
    """A network whose parameters, gradients and updater state are three flat vectors.

    Args:
        seed: Decides the starting weights, the shuffling and all noise. By default, a random one.
        dtype: float32 or float64.
        threads: CPU threads; by default all that the process may use. Results do not depend on it.
        device, backend: "cpu", or "cuda" through the "torch" backend, which also runs on the CPU.
        channels_last: Take and return `(N, H, W, C)` and `(N, T, features)`; input shapes are given that way too.
        minibatch: Whether the gradient and the score are divided by the batch size.
        tbptt_length: Train on long sequences in segments of this many steps, carrying the recurrent state along.
        params, updater_state: Existing vectors to build on, without a copy if their type suits.
        settings: `LayerSettings` for the layers that do not have their own, such as `updater`, `l2` and `dropout`.

    Attributes:
        metadata: JSON values that are saved with the model, such as "class_names".
        normalizer: Saved with the model, and applied by `normalize=True`.
        origin: What the reader of a model file keeps for writing it again.
        fit_notice: A warning for `fit` to give, about a loaded model that trains differently here.
    """

    updater_class: ClassVar[type[NetworkUpdater]]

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
        channels_last: bool = False,
        minibatch: bool = True,
        tbptt_length: int | None = None,
        params: Any = None,
        updater_state: Any = None,
        **settings: Any,
    ) -> None:
        known = [setting.name for setting in fields(LayerSettings)]
        if unknown := [name for name in settings if name not in known]:
            raise ConfigurationError(f"Unknown network setting {unknown[0]!r}. Layers can inherit: {', '.join(known)}.")
        self.defaults = LayerSettings(**settings)
        self.channels_last = channels_last
        self.tbptt_length = None if tbptt_length is None else check_count("tbptt_length", tbptt_length)
        self.metadata: dict[str, Any] = {}
        self.normalizer: Normalizer | None = None
        self.origin: Any = None
        self.fit_notice: str | None = None
        self._placement = {"threads": threads, "device": device, "backend": backend}

        shapes = {name: _input_shape(name, shape, channels_last) for name, shape in inputs.items()}
        graph = Graph(
            shapes, {name: (self._resolved(name, v), sources) for name, (v, sources) in wiring.items()}, outputs, order
        )
        engine = make_backend(dtype, threads, device, backend)
        seed = secrets.randbits(63) if seed is None else check_count("seed", seed, -(2**63))
        if params is None:
            params, rng = aligned_zeros(graph.n_params, engine.dtype), np.random.default_rng(seed % 2**64)
            for param in graph.params:
                params[param.start : param.stop] = param.spec.initial_values(rng)
        vectors = (
            flat_vector("params", engine.to_numpy(params), graph.n_params, engine.dtype),
            aligned_zeros(graph.n_params, engine.dtype),
        )
        flat_params, gradients = (Tensor.of(engine.vector(vector)) for vector in vectors)
        self._state = NetworkState(graph, engine, flat_params, gradients, seed, minibatch)
        self._stepping: tuple[int, CarriedState] | None = None
        self._segmenting: dict[int, CarriedState] = {}
        self.updater = self.updater_class(self, updater_state)
        _networks.add(self)

    def _resolved(self, name: str, vertex: Vertex) -> Vertex:
        if not isinstance(vertex, Vertex):
            raise ConfigurationError(f"{name!r} must be a layer or vertex, such as Dense(10), but is {vertex!r}.")
        return vertex.inherit(self.defaults) if isinstance(vertex, Layer) else vertex

    @property
    def _lock(self) -> threading.RLock:
        return self._state.lock

    # Structure

    @property
    def graph(self) -> Graph:
        return self._state.graph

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
        return self._engine.intake.outer(shape)

    def summary(self) -> str:
        """A table of the layers."""
        return display.summary(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.graph.nodes)} layers, {self.n_params:,} parameters>"

    def _repr_html_(self) -> str:
        return display.network_html(self)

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
            vector[...] = self._state.backend.vector(
                flat_vector(name, self.to_numpy(values), self.n_params, self.dtype)
            )

    @property
    def param_table(self) -> Mapping[str, Any]:
        """Live views into `params` by DL4J's keys, such as "0_W"."""
        return ViewTable(self._state.backend, self.graph.params, self._state.params)

    @property
    def gradient_table(self) -> Mapping[str, Any]:
        return ViewTable(self._state.backend, self.graph.params, self._state.gradients)

    def to_numpy(self, vector: Any) -> np.ndarray:
        """A flat vector or view of this network on the host: itself, unless the network is on a GPU."""
        return self._state.backend.to_numpy(vector)

    @property
    def updater(self) -> NetworkUpdater:
        return self._engine.updater

    @updater.setter
    def updater(self, updater: NetworkUpdater) -> None:
        if getattr(updater, "_network", None) is not self._state:
            raise ConfigurationError(
                f"The updater must be a {self.updater_class.__name__} of this network, but is {updater!r}."
            )
        self._engine = Engine(self._state, updater, self.channels_last)

    @property
    def iteration(self) -> int:
        """The number of updates so far."""
        return self._state.iteration

    @iteration.setter
    def iteration(self, count: int) -> None:
        self._state.iteration = _counter("iteration", count)

    @property
    def epoch(self) -> int:
        """The number of finished passes over the data."""
        return self._state.epoch

    @epoch.setter
    def epoch(self, count: int) -> None:
        self._state.epoch = _counter("epoch", count)

    @property
    def position(self) -> tuple[int, int]:
        """In an unfinished pass over arrays, the rows done and the rows in all. `fit` on as many rows goes on there."""
        return self._state.position

    @position.setter
    def position(self, position: Sequence[int]) -> None:
        done = check_count("The rows done", position[0], 0)
        self._state.position = (done, check_count("The rows in all", position[1], done))

    def set_learning_rate(self, learning_rate: Scheduled, layer: int | str | None = None) -> None:
        """Set the rate or schedule of one layer's `updater`, or of all that have a rate. Bias updaters keep theirs."""
        with self._lock:
            graph, wiring = self.graph, dict(self.graph.wiring)
            for name in graph.nodes if layer is None else [self.vertex_name(layer)]:
                vertex, sources = wiring[name]
                if not isinstance(vertex, Layer):
                    if layer is not None:
                        raise ConfigurationError(f"Vertex {name!r} holds no layer, so it has no learning rate.")
                elif (rule := vertex.core.updater or Sgd()).has_learning_rate or layer is not None:
                    wiring[name] = vertex.with_core(updater=rule.with_learning_rate(learning_rate)), sources
            if layer is None and (rule := self.defaults.updater or Sgd()).has_learning_rate:
                self.defaults = replace(self.defaults, updater=rule.with_learning_rate(learning_rate))
            self._state.graph = Graph(graph.inputs, wiring, graph.outputs, graph.order)
            self.updater = self.updater
            self.updater.follow_network()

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
        normalize: bool = False,
    ) -> History:
        """Train on arrays `x` and `y`, or on an iterable `x` of batches such as `(x, y)` tuples.

        Args:
            y: Labels in the output's shape, or class indices.
            epochs: Passes over the data: 1 by default, or as many as `max_steps` needs. An unfinished pass is
                taken up again and counts as the first.
            mask, label_mask: 1 for real and 0 for padded steps, as `(N, T)`.
            sample_weight, class_weight: Factors on each example's loss.
            divide_by_weights: Divide by a batch's total weight instead of its size, as scikit-learn does.
            validation_data: A tuple `(x, y)` or a `Batch`, scored after each epoch.
            normalize: Apply `self.normalizer` to all data first.
        """

        def prepare(batch: Any, class_weight: Any = class_weight) -> Examples:
            examples = self._labelled(as_batch(batch), normalize)
            return examples if class_weight is None else with_class_weights(examples, class_weight, self._engine.intake)

        if self.fit_notice:
            warnings.warn(self.fit_notice, FlatgradWarning, stacklevel=2)
        if not (isinstance(validation_data, tuple | list | None) or hasattr(validation_data, "to_batch")):
            raise DataError(f"validation_data must be a tuple (x, y) or a Batch, but is {validation_data!r:.40}.")
        held_out = None if validation_data is None else prepare(validation_data, None)
        validate = None if held_out is None else lambda: self._score(held_out)
        trainer = Trainer(self, epochs, max_steps, callbacks, validate=validate, by_weight=divide_by_weights)
        if y is not None:
            return trainer.fit_arrays(prepare(Batch(x, y, mask, label_mask, sample_weight)), batch_size, shuffle)
        if isinstance(x, Batch) or hasattr(x, "to_batch"):
            return trainer.fit_arrays(prepare(x), batch_size, shuffle)
        if not isinstance(x, Iterable) or hasattr(x, "shape") or isinstance(x, Mapping):
            raise DataError("fit needs labels. Call fit(x, y), or pass an iterable of (x, y) batches.")
        if not (mask is None and label_mask is None and sample_weight is None):
            raise DataError("With an iterable of batches, put masks and weights into each batch: see Batch.")
        return trainer.fit_batches(x, prepare)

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
    ) -> History:
        """Train an autoencoder layer without labels, or all of them in turn. Returns the last one's history."""
        able = [name for name, node in self.graph.nodes.items() if isinstance(node.vertex, Pretrainable)]
        names = able if layer is None else [self.vertex_name(layer)]
        if not names or names[0] not in able:
            raise ConfigurationError(
                f"Only autoencoder layers that are not frozen can be pretrained. Here those are: {able}."
            )
        examples, callbacks = self._engine.intake.some_features(x, mask), listed_callbacks(callbacks)
        trainers = (Trainer(self, epochs, None, callbacks, pretrain=name) for name in names)
        return [trainer.fit_arrays(examples, batch_size, shuffle) for trainer in trainers][-1]

    def compute_gradients(
        self,
        x: Any,
        y: Any,
        *,
        mask: Any = None,
        label_mask: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> float:
        """Fill `gradients` with the sum over this one batch, and return its score. Noise is that of the next update."""
        examples = self._labelled(Batch(x, y, mask, label_mask, sample_weight))
        with self._lock:
            return self._engine.gradients(examples, training=training)

    def apply_gradients(self, gradient: Any = None, batch_size: int = 1) -> None:
        """Make and count one update from a flat gradient summed over `batch_size` examples; by default `gradients`."""
        check_count("batch_size", batch_size)
        with self._lock:
            if gradient is not None:
                self.gradients = gradient
            try:
                self.updater.step(batch_size)
            except TrainingError:  # the finite elements have moved
                self._state.iteration += 1
                raise
            self._state.iteration += 1

    def backpropagate(self, x: Any, error: Any, *, mask: Any = None, training: bool = True) -> Any:
        """From the gradient `error` at the outputs, fill `gradients` and return the gradient at the inputs."""
        intake, examples = self._engine.intake, self._engine.intake.some_features(x, mask)
        for name, values in by_name("error", error, self.graph.outputs, required=True).items():
            given = examples["error/" + name] = as_rows("error", values, self.dtype)
            if given.shape[1:] != (wanted := intake.outer(intake.shapes(examples)[name])):
                raise ShapeError(
                    f"Output {name!r} has shape {wanted} per example, but its error has shape {given.shape}."
                )
            if not len(given) or (len(given) != count_rows(examples) and not self.graph.changes_batch):
                raise ShapeError(f"x has {count_rows(examples)} rows, but the error of {name!r} has {len(given)}.")
        with self._lock:
            return _unwrapped(self.graph.inputs, self._engine.input_gradients(examples, training=training, keep=True))

    def input_gradient(self, x: Any, y: Any, *, mask: Any = None, label_mask: Any = None) -> Any:
        """The gradient of each example's loss by its features, at inference. `gradients` stays as it is."""
        examples = self._labelled(Batch(x, y, mask, label_mask))
        with self._lock:
            return _unwrapped(self.graph.inputs, self._engine.input_gradients(examples, training=False, keep=False))

    def _features(self, x: Any, mask: Any, normalize: bool) -> Examples:
        examples = self._engine.intake.features(x, mask)
        return normalized(examples, self.normalizer, self._engine.intake) if normalize else examples

    def _labelled(self, batch: Batch, normalize: bool = False) -> Examples:
        examples = self._engine.intake.labelled(batch)
        return normalized(examples, self.normalizer, self._engine.intake) if normalize else examples

    def _segment_state(self, batch_size: int) -> CarriedState:
        """Zeroed recurrent state for the segments of one batch."""
        if batch_size not in self._segmenting:
            self._segmenting = dict(list(self._segmenting.items())[-1:]) | {
                batch_size: CarriedState(self._state.backend)
            }
        self._segmenting[batch_size].reset()
        return self._segmenting[batch_size]

    # Inference

    def predict(self, x: Any, *, mask: Any = None, normalize: bool = False) -> Any:
        """The outputs' activations. `normalize` applies `self.normalizer` to `x`, and undoes it on the result."""
        if mask is None and not normalize:
            with self._lock:
                if (y := self._engine.predict_as_it_is(x)) is not None:
                    return y
        engine, names = self._engine, self._state.graph.outputs
        examples = self._features(x, mask, normalize)
        with self._lock:
            outputs = engine.activations(examples, names)
        return _unwrapped(
            names, restored(outputs, self.normalizer, engine.intake) if normalize and self.normalizer else outputs
        )

    def activations(self, x: Any, layer: int | str | None = None, *, mask: Any = None, normalize: bool = False) -> Any:
        """One layer's output at inference, or every layer's as a dict by name."""
        names = tuple(self.graph.nodes) if layer is None else (self.vertex_name(layer),)
        examples = self._features(x, mask, normalize)
        with self._lock:
            results = self._engine.activations(examples, names)
        return dict(zip(names, results, strict=True)) if layer is None else results[0]

    def score(
        self,
        x: Any,
        y: Any,
        *,
        mask: Any = None,
        label_mask: Any = None,
        sample_weight: Any = None,
        normalize: bool = False,
    ) -> float:
        """The mean loss at inference, plus the regularization terms. Lower is better."""
        return self._score(self._labelled(Batch(x, y, mask, label_mask, sample_weight), normalize))

    def _score(self, examples: Examples) -> float:
        with self._lock:
            return self._engine.score(examples)

    def rnn_time_step(self, x: Any) -> Any:
        """Predict the next steps of sequences, going on from the last call. `(N, features)` is a single step."""
        time_axis = 1 if self.channels_last else 2
        named = by_name("x", x, self.graph.inputs, required=True)
        given = {name: as_rows("x", values, self.dtype) for name, values in named.items()}
        single = [name for name, values in given.items() if values.ndim == len(self.graph.inputs[name]) == 2]
        examples = self._engine.intake.some_features(
            given | {name: np.expand_dims(given[name], time_axis) for name in single}
        )
        rows = count_rows(examples)
        with self._lock:
            self._stepping = self._stepping or (rows, CarriedState(self._state.backend))
            if self._stepping[0] != rows:
                raise ShapeError(
                    f"The stored state is for {self._stepping[0]} sequences, but x has {rows}. "
                    "Call rnn_clear_state() first."
                )
            outputs = self._engine.activations(examples, self.graph.outputs, self._stepping[1])
        return _unwrapped(self.graph.outputs, [y.squeeze(time_axis) if single and y.ndim == 3 else y for y in outputs])

    def rnn_clear_state(self) -> None:
        """Make the next `rnn_time_step` start new sequences."""
        self._stepping = None

    # Copies

    def copy(self, **placement: Any) -> Self:
        """An independent network in the same state; `threads`, `device`, `backend` or `dtype` may differ."""
        state = self.__getstate__()
        state["attributes"] = copy.deepcopy(state["attributes"])
        state["options"] |= placement
        twin = object.__new__(type(self))
        twin.__setstate__(state)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        kept = ("iteration", "epoch", "position", "metadata", "normalizer", "origin", "fit_notice")
        with self._lock:  # another thread may be training
            graph, vectors = self.graph, {"params": self.params, "updater_state": self.updater.state}
            shapes = {name: self.shape_of(name) for name in graph.inputs}
            return {
                "structure": (shapes, graph.wiring, graph.outputs, graph.order),
                "options": self.options | {name: aligned_copy(self.to_numpy(v)) for name, v in vectors.items()},
                "attributes": {name: getattr(self, name) for name in kept},
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Network.__init__(self, *state["structure"], **state["options"])
        for name, value in state["attributes"].items():
            setattr(self, name, value)


def _counter(name: str, count: int) -> int:
    """Schedules and noise count on from here in 64-bit integers."""
    if check_count(name, count, 0) >= 2**62:
        raise ConfigurationError(f"{name} must be below 2**62, but is {count}.")
    return int(count)


def _unwrapped(names: Iterable[str], arrays: Sequence[np.ndarray]) -> Any:
    return arrays[0] if len(arrays) == 1 else dict(zip(names, arrays, strict=True))


def _input_shape(name: str, shape: Any, channels_last: bool) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,) if isinstance(shape, Integral) else ()
    if not sizes:
        raise ConfigurationError(f"The shape of input {name!r} must be a tuple such as (20,), but is {shape!r}.")
    sizes = tuple(size if size is None else check_count(f"Each size of input {name!r}", size) for size in sizes)
    return (sizes[-1], *sizes[:-1]) if channels_last else sizes

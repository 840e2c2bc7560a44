"""What a network holds: its structure, the three flat vectors and the counters."""

from __future__ import annotations

import copy
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.backends import make_backend
from flatgrad.core.checks import check_count
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError
from flatgrad.graph.structure import Graph, Wiring
from flatgrad.layers.base import Layer, LayerSettings, Shape, Vertex
from flatgrad.layers.context import CarriedState
from flatgrad.network import summary
from flatgrad.runtime.accumulation import Accumulation
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.pairing import Pairing
from flatgrad.runtime.state import NetworkState, ViewTable, aligned_copy, aligned_zeros, flat_vector
from flatgrad.runtime.updater import NetworkUpdater
from flatgrad.updaters.rules import Sgd
from flatgrad.updaters.schedules import Scheduled
from flatgrad.updaters.shifting import started_by

_networks: weakref.WeakSet[Model] = weakref.WeakSet()


def _after_fork() -> None:
    """A child must not wait for a thread that only its parent has, nor use a program that one was in the middle of."""
    for network in _networks:
        inherited, network._state.lock = network._state.lock, threading.RLock()
        if inherited.acquire(blocking=False):
            inherited.release()
        else:
            network._engine.drop_programs()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Model:
    """The half of `Network` that builds, describes and copies it. `Network` documents the arguments."""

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
        self.origin: Any = None
        self.fit_notice: str | None = None
        self._placement = {"threads": threads, "device": device, "backend": backend, "precision": precision}

        shapes = {name: _input_shape(name, shape, channels_last) for name, shape in inputs.items()}
        graph = Graph(shapes, self._started(wiring, *counts), outputs, order)
        engine = make_backend(dtype, threads, device, backend, precision)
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
        self._state = NetworkState(graph, engine, flat_params, gradients, seed, minibatch, *counts)
        self._stepping: tuple[int, CarriedState] | None = None
        self._engine = Engine(self._state, channels_last)
        self._pairing, self._accumulation = Pairing(self._engine), Accumulation(self._state)
        self.updater = type(self).updater_class(self, updater_state)
        _networks.add(self)

    def _started(self, wiring: Wiring, iteration: int, epoch: int) -> Wiring:
        return {
            name: (started_by(self._resolved(name, vertex), iteration, epoch), sources)
            for name, (vertex, sources) in wiring.items()
        }

    def _resolved(self, name: str, vertex: Vertex) -> Vertex:
        if not isinstance(vertex, Vertex):
            raise ConfigurationError(f"{name!r} must be a layer or vertex, such as Dense(10), but is {vertex!r}.")
        return vertex.inherit(self.defaults) if isinstance(vertex, Layer) else vertex

    @property
    def _lock(self) -> threading.RLock:
        return self._state.lock

    @property
    def metadata(self) -> dict[str, Any]:
        return self._engine.validator.metadata

    @metadata.setter
    def metadata(self, values: dict[str, Any]) -> None:
        self._engine.validator.metadata = values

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
        with self._lock:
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
        return self._engine.validator.outer(shape)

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
            with self._lock:
                vector[...] = self._state.backend.vector(checked)

    @property
    def param_table(self) -> Mapping[str, Any]:
        """Live views into `params` by DL4J's keys, such as "0_W"."""
        return ViewTable(self._state.backend, self.graph.params, self._state.params, self._lock)

    @property
    def gradient_table(self) -> Mapping[str, Any]:
        return ViewTable(self._state.backend, self.graph.params, self._state.gradients, self._lock)

    def to_numpy(self, vector: Any) -> np.ndarray:
        """A flat vector or view of this network on the host: itself, unless the network is on a GPU."""
        return self._state.backend.to_numpy(vector)

    @property
    def updater(self) -> NetworkUpdater:
        return self._engine.updater

    @updater.setter
    def updater(self, updater: NetworkUpdater) -> None:
        self._engine.use(updater)

    @property
    def iteration(self) -> int:
        """The number of updates so far."""
        return self._state.iteration

    @iteration.setter
    def iteration(self, count: int) -> None:
        with self._lock:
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
        with self._lock:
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
            self._engine.use(self.updater)

    @property
    def position(self) -> tuple[int, int]:
        """In an unfinished epoch, the rows or listed batches done and in all. `fit` on the same data goes on there."""
        return self._state.position

    @position.setter
    def position(self, position: Sequence[int]) -> None:
        done = check_count("The rows done", position[0], 0)
        with self._lock:
            self._state.position = (done, check_count("The rows in all", position[1], done))

    def set_learning_rate(self, learning_rate: Scheduled, layer: int | str | None = None) -> None:
        """Set the rate or schedule of one layer's `updater`, or of all that have a rate. Bias updaters keep theirs."""
        with self._state.lock:
            self._engine.set_learning_rate(learning_rate, None if layer is None else self.vertex_name(layer))
            if layer is None:
                self._default_rate = learning_rate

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
        kept = ("iteration", "epoch", "position", "metadata", "origin", "fit_notice")
        with self._lock:  # another thread may be training
            graph, vectors = self.graph, {"params": self.params, "updater_state": self.updater.state}
            shapes = {name: self.shape_of(name) for name in graph.inputs}
            return {
                "structure": (shapes, graph.wiring, graph.outputs, graph.order),
                "options": self.options | {name: aligned_copy(self.to_numpy(v)) for name, v in vectors.items()},
                "ages": self.updater.ages,
                "attributes": {name: getattr(self, name) for name in kept},
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        counts = {name: state["attributes"][name] for name in ("iteration", "epoch")}
        Model.__init__(self, *state["structure"], **counts | state["options"])
        self.updater.ages = state.get("ages", {})
        for name, value in state["attributes"].items():
            setattr(self, name, value)


def engine_of(net: Model) -> Engine:
    """The way in for flatgrad's other packages: to the network's state and lock, its validator, and its programs."""
    return net._engine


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

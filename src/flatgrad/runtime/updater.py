"""The updater of a whole network: it owns the third flat vector, the updater state."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.core.checks import check_count
from flatgrad.core.ops import Ops
from flatgrad.core.program import Feed
from flatgrad.core.step import Step
from flatgrad.core.tensor import DeviceArray, Tensor
from flatgrad.errors import ConfigurationError, ShapeError, TrainingError
from flatgrad.runtime.program_cache import ProgramCache, Run
from flatgrad.runtime.state import NetworkState, aligned_zeros, flat_vector
from flatgrad.updaters.ages import Ages, Clock
from flatgrad.updaters.blocks import Block, form_blocks, state_ranges
from flatgrad.updaters.settings import ParamGroup
from flatgrad.updaters.update import Update, is_supervised

BAD_GRADIENT = "The gradient or its update is not finite"


@dataclass(frozen=True)
class TrainingSnapshot:
    """Copies of a network's parameters, and of their updater state in a form that does not depend on blocks.

    Attributes:
        params: The flat parameters.
        state: By parameter key, its state by slot.
        ages: By parameter key, the age of its state.
    """

    params: np.ndarray
    state: dict[str, dict[str, np.ndarray]]
    ages: dict[str, int]


class NetworkUpdater:
    """Groups a network's parameters into blocks, keeps their state, and turns gradients into steps."""

    def __init__(self, network: NetworkState, state: ArrayLike | None = None) -> None:
        self._network, self._runs = network, ProgramCache()
        self._graph, self._blocks = network.graph, form_blocks(network.graph.groups)
        size, backend = self._blocks[-1].state_stop if self._blocks else 0, network.backend
        values = (
            aligned_zeros(size, backend.dtype)
            if state is None
            else flat_vector("The updater state", backend.to_numpy(state), size, backend.dtype)
        )
        self._state = Tensor.of(backend.vector(values))
        self._rates = Tensor.of(backend.vector(np.zeros(len(network.graph.params) + 1, backend.dtype)))
        self._form: object = None
        self._note_blocks()
        self._ages = Ages(key for key, slots in self._places.items() if slots)
        self._supervised = frozenset(param.key for param in network.graph.params if is_supervised(param))
        self._programs: ProgramCache | None = None
        if state is None:
            self.reset()
        else:
            self._infer_ages()

    @property
    def blocks(self) -> tuple[Block, ...]:
        self.follow_network()
        return self._blocks

    @property
    def layers(self) -> list[ParamGroup]:
        """The layers in flat order."""
        return self._network.graph.groups

    @property
    def minibatch(self) -> bool:
        """Whether gradients are divided by the batch size."""
        return self._network.minibatch

    @property
    def state(self) -> DeviceArray:
        """The flat state vector, live. Assigning copies values into it.

        A vector has no ages. So where it holds a layer's fresh state, that is of age 0; where it replaces state of
        age 0, it takes the network's iteration; and other ages stay.
        """
        self.follow_network()
        return self._state.storage.array

    @state.setter
    def state(self, values: ArrayLike) -> None:
        backend = self._network.backend
        checked = flat_vector("The updater state", backend.to_numpy(values), self._state.size, backend.dtype)
        with self._network.lock:
            self.state[...] = backend.vector(checked)
            self._infer_ages()

    def state_of(self, key: str) -> dict[str, DeviceArray]:
        """Live views of one parameter's state by slot name, in its flat order, as in `state_of("0_W")["m"]`."""
        state = self.state
        if key not in self._places:
            raise ConfigurationError(f"There is no parameter {key!r}. The keys are: {list(self._places)}.")
        return {slot: state[place] for slot, place in self._places[key].items()}

    @property
    def ages(self) -> dict[str, int]:
        """By parameter key, the updates that its state has seen, which bias correction goes by. Assign to set some."""
        with self._network.lock:
            return self.clock.ages(self._network.iteration)

    @ages.setter
    def ages(self, ages: Mapping[str, int]) -> None:
        for key, age in ages.items():
            if key not in self._ages.cohorts:
                raise ConfigurationError(f"{key!r} is given an age, but is no parameter with updater state.")
            if check_count(f"The age of {key!r}", age, 0) >= 2**62:
                raise ConfigurationError(f"The age of {key!r} must be below 2**62, but is {age}.")
        with self._network.lock:
            self._show(self.ages | {key: int(age) for key, age in ages.items()})

    def snapshot(self) -> TrainingSnapshot:
        """The network's parameters with their state as they are now, for `restore`."""
        network = self._network
        with network.lock:
            params, state = (network.backend.to_numpy(v).copy() for v in (network.params.storage.array, self.state))
            by_key = {key: {slot: state[at] for slot, at in slots.items()} for key, slots in self._places.items()}
            return TrainingSnapshot(params, by_key, self.ages)

    def restore(self, snapshot: TrainingSnapshot) -> None:
        """Go back to a snapshot, however blocks have split or merged since. Rates and counters stay as they are."""
        network, backend = self._network, self._network.backend
        params = flat_vector("The snapshot's parameters", snapshot.params, network.params.size, backend.dtype)
        with network.lock:
            state = np.empty(len(self.state), backend.dtype)
            for key, slots in self._places.items():
                saved = snapshot.state.get(key, {})
                wanted = {slot: place.stop - place.start for slot, place in slots.items()}
                if (found := {slot: len(values) for slot, values in saved.items()}) != wanted:
                    raise ShapeError(
                        f"The state of {key!r} has the slots and sizes {wanted}, but the snapshot's has {found}. "
                        "Take the snapshot from a network with the same layers and kinds of rule."
                    )
                for slot, place in slots.items():
                    state[place] = saved[slot]
            self.ages = snapshot.ages
            network.params.storage.array[...], self.state[...] = backend.vector(params), backend.vector(state)

    def reset(self) -> None:
        """Go back to fresh state."""
        with self._network.lock:
            for block in self.blocks:
                self.state[block.state_start : block.state_stop] = block.updater.initial_state
            self._show(dict.fromkeys(self._ages.cohorts, 0))

    def fresh_copy(self) -> Self:
        """An updater for the same network with fresh state of its own."""
        fresh = copy.copy(self)
        NetworkUpdater.__init__(fresh, self._network)
        return fresh

    def update(
        self, gradient: ArrayLike, batch_size: int = 1, *, iteration: int | None = None, epoch: int | None = None
    ) -> np.ndarray:
        """The step to subtract for a flat summed gradient. The state advances; parameters and counters do not."""
        counters = copy.copy(self._network)
        counters.iteration = counters.iteration if iteration is None else check_count("iteration", iteration, 0)
        counters.epoch = counters.epoch if epoch is None else check_count("epoch", epoch, 0)
        backend, size = counters.backend, counters.params.size
        gradient = flat_vector("The gradient", backend.to_numpy(gradient), size, backend.dtype)
        steps = np.empty((1, size), backend.dtype)
        feeds = {"gradient": Feed(backend.vector(gradient[None])), "steps": Feed(steps)}
        with self._network.lock:
            self.train(None)
            if iteration is not None and min((ages := self.clock.ages(iteration)).values(), default=0) < 0:
                self._show({key: max(age, 0) for key, age in ages.items()}, iteration)  # the caller's own count
            self._run("steps", batch_size, counters, feeds)
        return steps[0]

    def step(self, batch_size: int) -> None:
        """Update the network's parameters from its own gradient vector. The caller counts the iteration."""
        with self._network.lock:
            self.train(None)
            self._run("params", batch_size, self._network, {})

    def recorder(self, step: Step, gradients: Tensor | None = None) -> Update:
        """What records this updater's part of a program."""
        network = self._network
        gradients = network.gradients if gradients is None else gradients
        return Update(
            step.ops,
            step.values,
            self.layers,
            self.blocks,
            network.params,
            gradients,
            self._state,
            self._rates,
            self._ages,
        )

    def _run(self, result: str, batch_size: int, counters: NetworkState, feeds: dict[str, Feed]) -> None:
        share = 1 / check_count("batch_size", batch_size) if self.minibatch else 1
        feeds["share"] = Feed(counters.backend.vector(np.array([[share]], counters.backend.dtype)))
        with self._network.lock:
            self.follow_network()
            _, guard = self._runs.get(result, lambda: self._record(result))(counters, 1, feeds)
        if guard:
            raise TrainingError(
                f"{BAD_GRADIENT} at iteration {counters.iteration}. The elements concerned kept their values."
            )

    def _record(self, result: str) -> Run:
        ops = Ops(self._network.backend)
        step, fault, size = Step(ops), ops.constant([0]), self._network.params.size
        share = ops.load("share", (1, 1))[0]
        if result == "steps":
            steps = ops.assign(ops.empty((1, size)), 0)
            self.recorder(step, ops.load("gradient", (1, size))[0]).apply(share, fault, steps=steps[0])
            ops.store("steps", steps)
        else:
            self.recorder(step).apply(share, fault)
        step.guard(fault, TrainingError, BAD_GRADIENT)
        return Run(step)

    def _penalty(self) -> float:
        def record() -> Run:
            ops = Ops(self._network.backend)
            step, total = Step(ops), ops.assign(ops.empty((1,)), 0)
            self.recorder(step).add_penalty(total)
            ops.store("penalty", total)
            return Run(step)

        result = np.empty(1, self._network.backend.dtype)
        with self._network.lock:
            self.follow_network()
            self._runs.get("penalty", record).complete(self._network, 1, {"penalty": Feed(result)})
        return float(result[0])

    # Ages. The callers hold the lock.

    @property
    def clock(self) -> Clock:
        """The ages in a form that goes on with the iteration, for a replica of the network."""
        return self._ages.clock

    @clock.setter
    def clock(self, clock: Clock) -> None:
        self._set_clock(clock._replace(running=self._supervised) if clock.running == self._supervised else clock)

    def serve(self, programs: ProgramCache | None) -> None:
        """Become the updater of these programs. With None, stand aside: the state no longer ages with the network."""
        self._programs = programs
        self._run_ages_of(frozenset() if programs is None else self._supervised)

    def train(self, pretrained: str | None) -> None:
        """The iterations to come update the one layer that is `pretrained`, or else all that train on labels."""
        if pretrained is not None:
            self._run_ages_of(frozenset(param.key for param in self._network.graph.nodes[pretrained].params))
        elif self._ages.clock.running is not self._supervised:
            self._run_ages_of(self._supervised)

    def recount(self, iteration: int) -> None:
        """Set the network's iteration. Ages move with it, unless it goes back to 0 or to before their state began."""
        network = self._network
        before, network.iteration = network.iteration, iteration
        if iteration < before:
            old, new = self.clock.ages(before), self.clock.ages(iteration)
            outdated = [key for key, age in new.items() if age <= 0 or not iteration]
            self._show(new | {key: max(old[key], 0) for key in outdated} | dict.fromkeys(self._fresh(outdated), 0))

    def _run_ages_of(self, keys: frozenset[str]) -> None:
        self._set_clock(Clock.showing(self.ages, keys, self._network.iteration))

    def _show(self, ages: Mapping[str, int], iteration: int | None = None) -> None:
        self._set_clock(
            Clock.showing(ages, self.clock.running, self._network.iteration if iteration is None else iteration)
        )

    def _set_clock(self, clock: Clock) -> None:
        if self._ages.set(clock, self._network.iteration):
            self._runs.clear()
            if self._programs is not None:
                self._programs.clear()

    def _fresh(self, keys: Iterable[str]) -> set[str]:
        """Those of the parameters whose state is as their rule starts it."""
        initial = {key: block.updater.initial_state for block in self.blocks for key in block.keys}
        return {key for key in keys if all((run == initial[key]).all() for run in self.state_of(key).values())}

    def _infer_ages(self) -> None:
        ages = self.ages
        fresh = self._fresh(ages)
        for group in self.layers:
            keys = [param.key for param in group.params if param.key in ages]
            is_fresh = fresh.issuperset(keys)
            ages |= {key: 0 if is_fresh else ages[key] or self._network.iteration for key in keys}
        self._show(ages)

    def follow_network(self) -> None:
        """After a change of learning rate, blocks may merge or split. Every parameter keeps its own state."""
        if self._graph is self._network.graph:
            return
        with self._network.lock:
            self._graph, self._blocks, places = self._network.graph, form_blocks(self.layers), self._places
            self._note_blocks()
            if self._places != places:
                backend, state = self._network.backend, self._state.storage.array
                old = backend.to_numpy(state)
                moved = np.empty_like(old)
                for key, slots in self._places.items():
                    for slot, place in slots.items():
                        moved[place] = old[places[key][slot]]
                state[...] = backend.vector(moved)

    def _note_blocks(self) -> None:
        self._places = {param.key: slots for param, slots in state_ranges(self._blocks)}
        form = [(block.start, block.unit_rule or block.updater, block.unit_rule is None) for block in self._blocks]
        if form != self._form:
            self._form = form
            self._runs.clear()
        rated = [block for block in self._blocks if block.updater.has_learning_rate]
        rates = {
            number: float(block.updater.rate_at(0)) for number, block in enumerate(self._blocks) if block.unit_rule
        }
        for number, rate in rates.items():
            self._rates.storage.array[number] = rate
        has_own = any(group.settings.bias_updater for group in self._graph.groups)
        self._has_common_rate = len(rates) == len(rated) and len(set(rates.values())) == 1 and not has_own

    def _takes_common_rate(self, rate: object) -> bool:
        """Give all blocks a new rate, if that changes nothing else. The caller tells the network."""
        if is_taken := self._has_common_rate and isinstance(rate, float) and 0 < rate < math.inf:
            self._rates.storage.array[...] = rate
        return is_taken

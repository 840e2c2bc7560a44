"""The updaters of the two kinds of network, which differ only in how they find a layer."""

from typing import Any

import numpy as np

from flatgrad.errors import ConfigurationError
from flatgrad.network.records import HasEngine
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.updater import NetworkUpdater
from flatgrad.updaters.settings import ParamGroup


class _Updater(NetworkUpdater):
    def __init__(self, network: HasEngine, state: Any = None) -> None:
        """
        Args:
            network: Whose parameters, settings and counters to use. Assign to `network.updater` to make `fit` use this.
            state: An existing state vector to build on, without a copy if its type suits. By default, fresh state.
                What is not fresh in it is as old as the network's own state.
        """
        if not isinstance(engine := getattr(network, "engine", None), Engine):
            raise ConfigurationError(f"{type(self).__name__} takes a network, but got {network!r:.40}.")
        super().__init__(engine.state, state)
        if state is not None and (current := getattr(engine, "updater", None)):
            self.ages = {
                key: age and (known or age)
                for (key, age), known in zip(self.ages.items(), current.ages.values(), strict=True)
            }


class MultiLayerUpdater(_Updater):
    """The updater of a `MultiLayerNetwork`, whose layers go by index."""

    def layer(self, index: int) -> ParamGroup:
        layers = self.layers
        if not (isinstance(index, int | np.integer) and -len(layers) <= index < len(layers)):
            raise ConfigurationError(f"There is no layer {index!r}. The layers are 0 to {len(layers) - 1}.")
        return layers[index]


class ComputationGraphUpdater(_Updater):
    """The updater of a `ComputationGraph`, whose layers go by name, in topological order."""

    def layer(self, name: str) -> ParamGroup:
        layers = {group.name: group for group in self.layers}
        if name not in layers:
            raise ConfigurationError(f"There is no layer {name!r}. The layers are: {list(layers)}.")
        return layers[name]

"""A network's normalizer, and its record of whether it was trained through it."""

from typing import Any

from flatgrad.errors import ConfigurationError
from flatgrad.network.model import Model
from flatgrad.runtime.normalizing import Normalizer

NORMALIZING = ("normalizer", "normalizes", "_is_imported")
"""The attributes that decide how data is scaled. They go wherever the weights go."""


class Scaled(Model):
    """The part of `Network` that holds them."""

    normalizes: bool | None = None
    _is_imported = False
    _normalized_gradients: bool | None = None  # how `gradients` were computed, until they are applied

    @property
    def normalizer(self) -> Normalizer | None:
        return self._engine.validator.normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer | None) -> None:
        self._engine.validator.normalizer = normalizer

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["attributes"] |= {name: getattr(self, name) for name in NORMALIZING}
        return state


def is_untrained(net: Scaled) -> bool:
    """Whether it was built here and has made no update, so that it cannot expect any scale or order of its data."""
    return not (net._is_imported or net.origin or net.iteration)


def should_normalize(net: Scaled, normalize: bool | None) -> bool:
    """What a call does with its argument `normalize`: without one, what training did."""
    if normalize is not None:
        return bool(normalize)
    if net.normalizer is None:
        return False
    if net.normalizes is None and not is_untrained(net):
        raise ConfigurationError(
            "This model has a normalizer, but no record of whether it was trained through it. Pass normalize=True "
            "for raw data, or normalize=False for data that is scaled already. To choose for all calls, set "
            "net.normalizes to True or False."
        )
    return bool(net.normalizes)


def record_normalizing(net: Scaled, normalize: bool) -> None:
    """Note how the network is being trained. Training says nothing about a normalizer that is assigned later."""
    if net.normalizer is not None:
        net.normalizes = normalize

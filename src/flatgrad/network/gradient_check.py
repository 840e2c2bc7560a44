"""A network's gradients against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.data.batching import Batch
from flatgrad.errors import ConfigurationError
from flatgrad.network.network import Network
from flatgrad.network.transfer import Transfer
from flatgrad.runtime.validation import Examples, count_labelled

GradientPairs = dict[str, tuple[np.ndarray, np.ndarray]]
"""By name, some entries of a gradient as the network computes them, and as differences measure them."""

_NUDGE = 1e-3


def check_gradients(
    net: Network,
    x: Any,
    y: Any,
    *,
    mask: Any = None,
    label_mask: Any = None,
    sample_weight: Any = None,
    samples: int = 12,
    inputs: bool = True,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> GradientPairs:
    """Raise unless the gradient of the mean loss on one batch agrees with central differences.

    A float64 copy is checked, in training mode and with fixed noise, so `net` stays as it is. A kink, such as ReLU's
    under a bias of 0, has no one slope, so what disagrees is tried again at a point nearby. Weight noise is left
    out: as in DL4J, a weight gets the gradient of its disturbed copy, which is not its own.

    Args:
        samples: How many entries of each trained parameter to try, beside the one with the largest gradient.
        inputs: Also try the features that get a gradient.
        step: How far an entry is moved to either side.

    Returns:
        The computed and the measured entries, by parameter key or "x/" and an input's name.
    """
    if not isinstance(net, Network):
        raise ConfigurationError(f"check_gradients takes a network first, but got {net!r:.60}.")
    twin = net.copy(dtype="float64", precision=None)
    if any(getattr(node.core, "weight_noise", None) for node in net.graph.nodes.values()):
        twin = Transfer(twin).configure(weight_noise=0).build()
    given = twin.preprocessing.labelled(
        Batch(x, y, mask, label_mask, sample_weight), bool(net.normalizer and net.normalizes)
    )
    examples = {port: array.copy() for port, array in given.items()}
    check = _Check(twin, examples, check_count("samples", samples), step)
    pairs = check.measure(inputs)
    atol = max(atol, 4 * np.finfo(np.float64).eps * abs(check.loss()) / step)  # what rounding does to a difference

    def faults() -> dict[str, str]:
        return {
            key: f"{key} (computed {computed[wrong][0]:.6g}, measured {measured[wrong][0]:.6g})"
            for key, (computed, measured) in pairs.items()
            if (wrong := ~np.isclose(computed, measured, rtol, atol)).any()
        }

    if suspects := [key for key in faults() if np.isfinite(pairs[key]).all()]:
        check.nudge()
        pairs |= {key: pair for key, pair in check.measure(inputs).items() if key in suspects}
    if found := faults():
        raise ConfigurationError(
            f"The gradient disagrees with finite differences for {', '.join(found.values())}. A fault spreads towards "
            "the inputs, so look at the last of these layers and at what follows it. A gradient that is stopped on "
            "purpose disagrees too."
        )
    return pairs


def slope(function: Callable[[], float], values: Any, index: int, step: float) -> float:
    """The central difference of a function that reads `values`."""
    original = float(values[index])
    values[index] = original + step
    above = function()
    values[index] = original - step
    below = function()
    values[index] = original
    return (above - below) / (2 * step)


class _Check:
    def __init__(self, net: Network, examples: Examples, samples: int, step: float) -> None:
        self.net, self.engine, self.examples = net, net.engine, examples
        self.samples, self.step, self.rng = samples, step, np.random.default_rng(0)
        self.rows = count_labelled(examples)
        self.trained = [param for param in net.graph.params if not (param.spec.frozen or param.spec.self_updating)]
        self.features: dict[str, np.ndarray] = {}

    def loss(self) -> float:
        total = self.engine.gradients(self.examples, training=True) - self.engine.penalty()
        return total if self.engine.state.minibatch else total / self.rows

    def measure(self, inputs: bool) -> GradientPairs:
        net, pairs = self.net, {}
        found = self.engine.input_gradients(self.examples, training=True, keep=False) if inputs else []
        for name, dx in zip(net.graph.inputs, found, strict=False):
            if len(places := np.flatnonzero(dx)):  # indices get none, and must not be moved
                self.features["x/" + name] = places
                pairs["x/" + name] = self._pair(dx.reshape(-1), self.examples["x/" + name].reshape(-1), places)
        net.gradients[:] = np.nan  # so that an entry which is never written shows
        self.loss()
        gradient = net.to_numpy(net.gradients).copy()
        if unknown := [p.key for p in net.graph.params if not np.isfinite(gradient[p.start : p.stop]).all()]:
            raise ConfigurationError(f"The gradient of {', '.join(unknown)} is never written, or is not finite.")
        return pairs | {p.key: self._pair(gradient, net.params, np.arange(p.start, p.stop)) for p in self.trained}

    def _pair(self, gradient: np.ndarray, values: Any, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chosen = np.union1d(self.rng.permutation(places)[: self.samples], places[np.abs(gradient[places]).argmax()])
        return gradient[chosen] / self.rows, np.array([slope(self.loss, values, i, self.step) for i in chosen])

    def nudge(self) -> None:
        params = self.net.to_numpy(self.net.params)
        for param in self.trained:
            params[param.start : param.stop] += self.rng.normal(0, _NUDGE, param.spec.size)
        self.net.params = params
        for port, places in self.features.items():
            self.examples[port].reshape(-1)[places] += self.rng.normal(0, _NUDGE, len(places))

"""Keras's update rules, where they are not those of DL4J. Slots are in Keras's order."""

from dataclasses import dataclass

import numpy as np

from flatgrad.core.checks import check_number
from flatgrad.core.expr import Expr, maximum, sign, sqrt
from flatgrad.updaters.rules import AdaDelta, AdaMax, RuleResult, Updater
from flatgrad.updaters.schedules import Scheduled, value_at

_LONGEST_PRODUCT = 4096
"""By then, the product of Nadam's momenta is as good as 0."""


@dataclass(frozen=True)
class KerasRmsProp(Updater):
    """Divides by sqrt(r + epsilon), where r is a decaying mean of g^2 that starts at 0.

    Attributes:
        momentum: The share of the last step that is added to this one.
        centered: Take the variance of g for r.
    """

    learning_rate: Scheduled = 1e-3
    rms_decay: float = 0.9
    epsilon: float = 1e-7
    momentum: Scheduled = 0.0
    centered: bool = False

    @property
    def slots(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("r", *["v"] * bool(self.momentum), *["m"] * self.centered)

    def coefficients(self, iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        return self.rate_at(iteration, epoch), value_at(self.momentum, iteration, epoch)

    def rule(self, grad: Expr, *others: Expr) -> RuleResult:
        (*values, rate, momentum), decay = others, self.rms_decay
        state = dict(zip(self.slots, values, strict=True))
        spread = state["r"] = decay * state["r"] + (1 - decay) * grad * grad
        if self.centered:
            mean = state["m"] = decay * state["m"] + (1 - decay) * grad
            spread = spread - mean * mean
        step = rate * grad / sqrt(spread + self.epsilon)
        if self.momentum:
            step = state["v"] = momentum * state["v"] + step
        return step, *state.values()


@dataclass(frozen=True)
class KerasNadam(Updater):
    """Dozat (2016), with the momentum beta1 * (1 - 0.96^(schedule_decay * t) / 2) in step t."""

    learning_rate: Scheduled = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7
    schedule_decay: float = 1.0
    slots = ("m", "v")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("schedule_decay", self.schedule_decay, 0)

    def coefficients(self, iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        def momentum(t: np.ndarray) -> np.ndarray:
            return self.beta1 * (1 - 0.96 ** (self.schedule_decay * t) / 2)

        with np.errstate(all="ignore"):
            products = np.cumprod(momentum(np.arange(1, _LONGEST_PRODUCT + 2)))
            product = products[np.minimum(iteration, _LONGEST_PRODUCT).astype(np.intp)]
            now, ahead = momentum(iteration + 1.0), momentum(iteration + 2.0)
            v_bias = 1 - self.beta2 ** (iteration + 1.0)
            return self.rate_at(iteration, epoch), ahead / (1 - product * ahead), (1 - now) / (1 - product), v_bias

    def rule(self, grad: Expr, m: Expr, v: Expr, rate: Expr, of_m: Expr, of_grad: Expr, v_bias: Expr) -> RuleResult:
        m, v = self.beta1 * m + (1 - self.beta1) * grad, self.beta2 * v + (1 - self.beta2) * grad * grad
        return rate * (of_m * m + of_grad * grad) / (sqrt(v / v_bias) + self.epsilon), m, v


class KerasAdaMax(AdaMax):
    """`AdaMax` with epsilon added to the maximum."""

    def rule(self, grad: Expr, m: Expr, w: Expr, alpha: Expr) -> RuleResult:
        m, w = self.beta1 * m + (1 - self.beta1) * grad, maximum(abs(grad), self.beta2 * w)
        return alpha * m / (w + self.epsilon), m, w


@dataclass(frozen=True)
class KerasAdaGrad(Updater):
    """Divides by sqrt(h + epsilon), where h is the sum of all g^2 so far and starts at `start`."""

    learning_rate: Scheduled = 1e-3
    epsilon: float = 1e-7
    start: float = 0.1
    slots = ("h",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("start", self.start, 0)

    @property
    def initial_state(self) -> float:
        return self.start

    def rule(self, grad: Expr, h: Expr, rate: Expr) -> RuleResult:
        h = h + grad * grad
        return rate * grad / sqrt(h + self.epsilon), h


@dataclass(frozen=True)
class KerasAdaDelta(Updater):
    """The step of `AdaDelta`, times a learning rate."""

    learning_rate: Scheduled = 1e-3
    rho: float = 0.95
    epsilon: float = 1e-7
    slots = AdaDelta.slots

    def rule(self, grad: Expr, a: Expr, d: Expr, rate: Expr) -> RuleResult:
        step, *state = AdaDelta(self.rho, self.epsilon).rule(grad, a, d)
        return rate * step, *state


@dataclass(frozen=True)
class Lion(Updater):
    """Steps by the sign of a mix of the momentum and g (Chen et al., 2023)."""

    learning_rate: Scheduled = 1e-3
    beta1: float = 0.9
    beta2: float = 0.99
    slots = ("m",)

    def rule(self, grad: Expr, m: Expr, rate: Expr) -> RuleResult:
        return rate * sign(self.beta1 * m + (1 - self.beta1) * grad), self.beta2 * m + (1 - self.beta2) * grad

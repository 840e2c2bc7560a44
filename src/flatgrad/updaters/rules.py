"""Update rules, with DL4J's names, defaults and formulas. Each is stated for one element; the engine fuses it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from flatgrad.core.checks import check_number, normalize_fields
from flatgrad.core.expr import Expr, equal, maximum, sqrt, where
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.updaters.schedules import Scheduled, check_scheduled, value_at

RuleResult = tuple[Expr, ...]
"""The amount to subtract from the parameter, then the new value of each slot."""

Norm = Callable[[Expr], Expr]
"""The L2 norm of a formula, over all the elements of one parameter."""


@dataclass(frozen=True)
class Updater:
    """A rule. A subclass names its state in `slots`, and defines `rule(grad, *state, *coefficients)`.

    A rule that declares the keyword-only argument `param` also gets the parameter's value, and for `norm`, a `Norm`.
    """

    slots: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = f"{type(self).__name__}'s {setting.name}", getattr(self, setting.name)
            if setting.name in ("learning_rate", "momentum"):
                normalize_fields(self, **{setting.name: check_scheduled(name, value)})
            elif setting.name in ("beta1", "beta2", "rho", "rms_decay", "epsilon"):
                check_number(name, value, 0, maximum=math.inf if setting.name == "epsilon" else 1)

    def rule(self, *args: Any, **kwargs: Any) -> RuleResult:
        raise NotImplementedError

    def asks_for(self, keyword: str) -> bool:
        argument = inspect.signature(self.rule).parameters.get(keyword)
        return argument is not None and argument.kind is argument.KEYWORD_ONLY

    def coefficients(self, iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        """The values that `rule` gets after the state, for an array of iterations. By default, the learning rate."""
        return (self.rate_at(iteration, epoch),)

    @property
    def initial_state(self) -> float:
        return 0.0

    @property
    def has_learning_rate(self) -> bool:
        return any(setting.name == "learning_rate" for setting in fields(self))

    def rate_at(self, iteration: np.ndarray | int, epoch: int = 0) -> np.ndarray:
        """The learning rate, or NaN if the rule has none."""
        return value_at(getattr(self, "learning_rate", math.nan), iteration, epoch)

    def with_learning_rate(self, learning_rate: Scheduled) -> Self:
        if not self.has_learning_rate:
            raise ConfigurationError(f"{type(self).__name__} has no learning rate to set. Use a rule such as Sgd.")
        changes: dict[str, Any] = {"learning_rate": learning_rate}
        return replace(self, **changes)

    def _without_rate(self) -> Self | None:
        """This rule at a rate of 1, if its first coefficient is just that one's times a fixed rate."""
        rate, is_ours = getattr(self, "learning_rate", None), type(self).__module__ == __name__
        has_limits = 1 in (getattr(self, "beta1", 0), getattr(self, "beta2", 0))  # those put epsilon in its place
        return (
            self.with_learning_rate(1.0)
            if is_ours and isinstance(rate, float) and rate > 0 and not has_limits
            else None
        )

    def state_size(self, n_params: int) -> int:
        return len(self.slots) * n_params

    def split_state(self, state: Any) -> dict[str, Any]:
        """Views of a block's state by slot name."""
        size = len(state) // max(len(self.slots), 1)
        if len(state) != self.state_size(size):
            raise ShapeError(
                f"{type(self).__name__} has the slots {self.slots}, so it cannot take {len(state)} values."
            )
        return {slot: state[i * size : (i + 1) * size] for i, slot in enumerate(self.slots)}

    def join_state(self, state: Mapping[str, Any]) -> np.ndarray:
        """A block's state from its slots."""
        if set(state) != set(self.slots):
            raise ConfigurationError(f"{type(self).__name__} has the slots {self.slots}, but got {tuple(state)}.")
        runs = [np.ravel(state[slot]) for slot in self.slots]
        if len({len(run) for run in runs}) > 1:
            raise ShapeError(f"Slots must be equally long, but {self.slots} have {[len(run) for run in runs]} values.")
        return np.concatenate(runs) if runs else np.empty(0)


@dataclass(frozen=True)
class Sgd(Updater):
    """step = rate * g."""

    learning_rate: Scheduled = 1e-3

    def rule(self, grad: Expr, rate: Expr) -> RuleResult:
        return (rate * grad,)


class NoOp(Updater):
    """step = g: the gradient is subtracted as it is. This does not freeze a layer; for that, use `Frozen`."""

    learning_rate = math.nan

    def __setattr__(self, name: str, value: object) -> None:
        raise ConfigurationError(f"NoOp has no {name} to set. Use a rule such as Sgd.")

    def coefficients(self, iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        return ()

    def rule(self, grad: Expr) -> RuleResult:
        return (grad,)


@dataclass(frozen=True)
class Nesterovs(Updater):
    """Momentum with look-ahead. The velocity includes the rate: it is -rate times PyTorch's buffer."""

    learning_rate: Scheduled = 0.1
    momentum: Scheduled = 0.9
    slots = ("v",)

    def coefficients(self, iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        return self.rate_at(iteration, epoch), value_at(self.momentum, iteration, epoch)

    def rule(self, grad: Expr, v: Expr, rate: Expr, momentum: Expr) -> RuleResult:
        v = momentum * v - rate * grad
        return rate * grad - momentum * v, v


class Momentum(Nesterovs):
    """Momentum without look-ahead: v = momentum * v - rate * g, and the step is -v."""

    def rule(self, grad: Expr, v: Expr, rate: Expr, momentum: Expr) -> RuleResult:
        v = momentum * v - rate * grad
        return -v, v


def _decay(average: Expr, value: Expr, beta: float) -> Expr:
    return beta * average + (1 - beta) * value


@dataclass(frozen=True)
class _AdamFamily(Updater):
    """The settings of Adam's family, whose coefficient is the rate with the bias corrections folded in."""

    learning_rate: Scheduled = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    slots: ClassVar[tuple[str, ...]] = ("m", "v")
    corrects_second_moment: ClassVar[bool] = True
    replaces_zero_rate: ClassVar[bool] = True

    def coefficients(self, iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        with np.errstate(all="ignore"):
            alpha = self.rate_at(iteration, epoch) / (1 - self.beta1 ** (iteration + 1.0))
            if self.corrects_second_moment:
                alpha = alpha * np.sqrt(1 - self.beta2 ** (iteration + 1.0))
        if self.replaces_zero_rate:  # as in DL4J, so a rate of 0 still moves parameters very slightly
            alpha = np.where(np.isfinite(alpha) & (alpha != 0), alpha, self.epsilon)
        return (alpha,)


class Adam(_AdamFamily):
    """Kingma and Ba (2015). Unlike in PyTorch, epsilon is added to the uncorrected sqrt(v)."""

    def rule(self, grad: Expr, m: Expr, v: Expr, alpha: Expr) -> RuleResult:
        m, v = _decay(m, grad, self.beta1), _decay(v, grad * grad, self.beta2)
        return alpha * m / (sqrt(v) + self.epsilon), m, v


class AdaMax(_AdamFamily):
    """Adam with a decaying maximum of |g| in place of sqrt(v). Epsilon is not in the formula."""

    slots = ("m", "w")
    corrects_second_moment = False

    def rule(self, grad: Expr, m: Expr, w: Expr, alpha: Expr) -> RuleResult:
        m, w = _decay(m, grad, self.beta1), maximum(abs(grad), self.beta2 * w) + 1e-32
        return alpha * m / w, m, w


class Nadam(_AdamFamily):
    """Adam with look-ahead. Unlike in Dozat (2016), v has no bias correction, so early steps are large."""

    corrects_second_moment = False
    replaces_zero_rate = False

    def rule(self, grad: Expr, m: Expr, v: Expr, alpha: Expr) -> RuleResult:
        m, v = _decay(m, grad, self.beta1), _decay(v, grad * grad, self.beta2)
        return alpha * _decay(m, grad, self.beta1) / (sqrt(v) + self.epsilon), m, v


class AMSGrad(_AdamFamily):
    """Adam that divides by the greatest v so far. Unlike in Reddi et al. (2018), it is bias-corrected."""

    slots = ("m", "v", "h")

    def rule(self, grad: Expr, m: Expr, v: Expr, h: Expr, alpha: Expr) -> RuleResult:
        m, v = _decay(m, grad, self.beta1), _decay(v, grad * grad, self.beta2)
        h = maximum(v, h)
        return alpha * m / (sqrt(h) + self.epsilon), m, v, h


@dataclass(frozen=True)
class AdaBelief(_AdamFamily):
    """Adam that divides by the deviation of g from m (Zhuang et al., 2020), without rectification."""

    epsilon: float = 1e-14
    slots = ("m", "s")

    def rule(self, grad: Expr, m: Expr, s: Expr, alpha: Expr) -> RuleResult:
        m = _decay(m, grad, self.beta1)
        s = _decay(s, (grad - m) ** 2, self.beta2) + self.epsilon
        return alpha * m / (sqrt(s) + self.epsilon), m, s


@dataclass(frozen=True)
class Lamb(_AdamFamily):
    """Adam whose step is scaled to `learning_rate` times the norm of its parameter (You et al., 2020).

    As in optax, u = m' / (sqrt(v') + epsilon) + weight_decay * w, with corrected moments, and the step is
    rate * u * |w| / |u|. If either norm is 0, it is rate * u.
    """

    epsilon: float = 1e-6
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("Lamb's weight_decay", self.weight_decay, 0)

    def coefficients(self, iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        return self.rate_at(iteration, epoch), *(1 - beta ** (iteration + 1.0) for beta in (self.beta1, self.beta2))

    def rule(
        self, grad: Expr, m: Expr, v: Expr, rate: Expr, m_bias: Expr, v_bias: Expr, *, param: Expr, norm: Norm
    ) -> RuleResult:
        m, v = _decay(m, grad, self.beta1), _decay(v, grad * grad, self.beta2)
        direction = m / (m_bias * (sqrt(v / v_bias) + self.epsilon)) + self.weight_decay * param
        size, length = norm(param), norm(direction)
        return rate * where(equal(size, 0) | equal(length, 0), 1, size / length) * direction, m, v


@dataclass(frozen=True)
class AdaGrad(Updater):
    """Divides by the root of the sum of all g^2 so far, which starts at 1e-6 (Duchi et al., 2011)."""

    learning_rate: Scheduled = 0.1
    epsilon: float = 1e-6
    slots = ("h",)

    @property
    def initial_state(self) -> float:
        return 1e-6

    def rule(self, grad: Expr, h: Expr, rate: Expr) -> RuleResult:
        h = h + grad * grad
        return rate * grad / (sqrt(h) + self.epsilon), h


@dataclass(frozen=True)
class AdaDelta(Updater):
    """Scales g by the ratio of recent step size to recent gradient size (Zeiler, 2012). It has no learning rate."""

    rho: float = 0.95
    epsilon: float = 1e-6
    slots = ("a", "d")
    learning_rate = math.nan

    def coefficients(self, iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
        return ()

    def rule(self, grad: Expr, a: Expr, d: Expr) -> RuleResult:
        a = _decay(a, grad * grad, self.rho)
        step = grad * sqrt(d + self.epsilon) / sqrt(a + self.epsilon)
        return step, a, _decay(d, step * step, self.rho)


@dataclass(frozen=True)
class RmsProp(Updater):
    """Divides by the root of a decaying mean of g^2, which starts at epsilon."""

    learning_rate: Scheduled = 0.1
    rms_decay: float = 0.95
    epsilon: float = 1e-8
    slots = ("r",)

    @property
    def initial_state(self) -> float:
        return self.epsilon

    def rule(self, grad: Expr, r: Expr, rate: Expr) -> RuleResult:
        r = _decay(r, grad * grad, self.rms_decay)
        return rate * grad / (sqrt(r) + self.epsilon), r

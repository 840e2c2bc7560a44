"""Activation functions, with DL4J's definitions and corner cases."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from flatgrad.core.derivatives import derivative, times
from flatgrad.core.expr import (
    Expr,
    Operand,
    as_expr,
    clip,
    cos,
    erf,
    exp,
    floor,
    log,
    maximum,
    minimum,
    rewritten,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
    with_slope,
)
from flatgrad.core.ops import Ops, log_softmax, softmax_gradient
from flatgrad.core.tensor import Tensor
from flatgrad.errors import UnsupportedError, look_up

Pullback = Callable[[Expr], Expr]
"""From the gradient at an activation's output to the gradient at its input."""

Draw = Callable[[Expr], Tensor]
"""Fresh uniform random numbers in the shape of its argument."""


def _single(constant: float) -> float:
    """A constant that DL4J keeps in single precision, even in a float64 network."""
    return float(np.float32(constant))


@dataclass(frozen=True)
class Activation:
    """An element-wise function. A subclass defines `value` with the functions of `flatgrad.expr`."""

    def value(self, z: Expr) -> Expr:
        raise NotImplementedError

    def slope(self, z: Expr, a: Expr) -> Operand:
        """The derivative at `z`, where `a` is `value(z)`. It is derived, unless a subclass decides it, as at a kink."""
        value = self.value(z)
        return rewritten([derivative(value, z)], lambda node: a if node is value else None)[0]

    def formula(self, z: Expr) -> Expr:
        """`value`, with `slope` as its derivative: for use inside larger formulas."""
        a = self.value(z)
        return a if type(self).slope is Activation.slope else with_slope(a, z, self.slope(z, a))

    def apply(self, ops: Ops, z: Expr, draw: Draw | None = None) -> tuple[Tensor, Pullback]:
        """Record the function of `(N, C, ...)` values. `draw` is given in training only."""
        a = ops.compute(self.value(z))
        return a, lambda da: times(da, as_expr(self.slope(z, a)))


class Identity(Activation):
    """z."""

    def value(self, z: Expr) -> Expr:
        return z


@dataclass(frozen=True)
class Softmax(Activation):
    """exp(z) / sum(exp(z)) along `axis`: by default over the features of each example, step or pixel."""

    axis: int = 1

    def value(self, z: Expr) -> Expr:
        raise UnsupportedError("Softmax is not element-wise, so it cannot be used here. Choose another activation.")

    def apply(self, ops: Ops, z: Expr, draw: Draw | None = None) -> tuple[Tensor, Pullback]:
        a = ops.softmax(z, self.axis)
        return a, lambda da: softmax_gradient(ops, a, da, self.axis)


class Sigmoid(Activation):
    """1 / (1 + exp(-z))."""

    def value(self, z: Expr) -> Expr:
        return sigmoid(z)


class Tanh(Activation):
    """tanh(z)."""

    def value(self, z: Expr) -> Expr:
        return tanh(z)


@dataclass(frozen=True)
class ReLU(Activation):
    """z from `threshold` up, else negative_slope * (z - threshold); then capped at `max`."""

    max: float | None = None
    threshold: float | None = None
    negative_slope: float | None = None

    @property
    def _is_plain(self) -> bool:
        return self.threshold is None and self.negative_slope is None

    def value(self, z: Expr) -> Expr:
        threshold = self.threshold or 0
        a = maximum(z, 0) if self._is_plain else where(z >= threshold, z, (self.negative_slope or 0) * (z - threshold))
        return a if self.max is None else minimum(a, self.max)

    def slope(self, z: Expr, a: Expr) -> Operand:
        slope = a > 0 if self._is_plain else where(z >= (self.threshold or 0), 1, self.negative_slope or 0)
        return slope if self.max is None else where(z >= self.max, 0, slope)


class ReLU6(Activation):
    """z clipped to [0, 6]."""

    def value(self, z: Expr) -> Expr:
        return clip(z, 0, 6)

    def slope(self, z: Expr, a: Expr) -> Operand:
        return (a > 0) & (a < 6)


@dataclass(frozen=True)
class LeakyReLU(Activation):
    """z from 0 up, else alpha * z."""

    alpha: float = 0.01

    def value(self, z: Expr) -> Expr:
        return where(z >= 0, z, self.alpha * z)


@dataclass(frozen=True)
class RReLU(Activation):
    """Leaky, with slopes drawn from [lower, upper] in training and their mean m at inference.

    DL4J infers max(z, m) instead; `floor_at_inference`, which is set for its files, does the same.
    """

    lower: float = 1 / 8
    upper: float = 1 / 3
    floor_at_inference: bool = False

    def value(self, z: Expr) -> Expr:
        mean = (self.lower + self.upper) / 2
        return maximum(z, mean) if self.floor_at_inference else where(z >= 0, z, mean * z)

    def apply(self, ops: Ops, z: Expr, draw: Draw | None = None) -> tuple[Tensor, Pullback]:
        if draw is None:
            return super().apply(ops, z)
        slope = where(z >= 0, 1, self.lower + (self.upper - self.lower) * draw(z))
        return ops.compute(z * slope), lambda da: da * slope


@dataclass(frozen=True)
class ThresholdedReLU(Activation):
    """z above theta, else 0."""

    theta: float = 1.0

    def value(self, z: Expr) -> Expr:
        return where(z <= self.theta, 0, z)


@dataclass(frozen=True)
class ELU(Activation):
    """z from 0 up, else alpha * (exp(z) - 1)."""

    alpha: float = 1.0

    def value(self, z: Expr) -> Expr:
        return where(z >= 0, z, self.alpha * (exp(z) - 1))


class SELU(Activation):
    """ELU scaled to keep zero mean and unit variance (Klambauer et al., 2017)."""

    SCALE = 1.0507009873554805
    ALPHA = 1.6732632423543772

    def value(self, z: Expr) -> Expr:
        return self.SCALE * where(z > 0, z, self.ALPHA * (exp(z) - 1))


@dataclass(frozen=True)
class GELU(Activation):
    """z * sigmoid(1.702 z), or with `precise` DL4J's tanh form, which cubes 0.044715 along with z."""

    precise: bool = False

    def value(self, z: Expr) -> Expr:
        scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715**3  # (1 + tanh w) / 2 is sigmoid(2 w)
        return z * sigmoid(scale * (z + cubic * z**3) if self.precise else 1.702 * z)


class Swish(Activation):
    """z * sigmoid(z), also called SiLU."""

    def value(self, z: Expr) -> Expr:
        return z * sigmoid(z)


class Mish(Activation):
    """z * tanh(softplus(z))."""

    def value(self, z: Expr) -> Expr:
        return z * tanh(softplus(z))


class SoftPlus(Activation):
    """log(1 + exp(z))."""

    def value(self, z: Expr) -> Expr:
        return softplus(z)


class SoftSign(Activation):
    """z / (1 + |z|)."""

    def value(self, z: Expr) -> Expr:
        return z / (1 + abs(z))


class Cube(Activation):
    """z ** 3."""

    def value(self, z: Expr) -> Expr:
        return z**3


class HardSigmoid(Activation):
    """0.2 z + 0.5, clipped to [0, 1]."""

    SLOPE = _single(0.2)

    def value(self, z: Expr) -> Expr:
        return clip(self.SLOPE * z + 0.5, 0, 1)

    def slope(self, z: Expr, a: Expr) -> Operand:
        return where(abs(z) <= 2.5, self.SLOPE, 0)


class HardTanh(Activation):
    """z clipped to [-1, 1]."""

    def value(self, z: Expr) -> Expr:
        return clip(z, -1, 1)


class RectifiedTanh(Activation):
    """max(0, tanh(z))."""

    def value(self, z: Expr) -> Expr:
        return where(z <= 0, 0, tanh(z))


class RationalTanh(Activation):
    """A rational approximation of 1.7159 tanh(2z / 3)."""

    SCALE = _single(1.7159)
    QUARTIC = _single(1.41645)

    def value(self, z: Expr) -> Expr:
        side = where(z < 0, -1, 1)
        u = side * z * (2 / 3)
        return self.SCALE * side * (1 - 1 / (1 + u + u**2 + self.QUARTIC * u**4))


@dataclass(frozen=True)
class ExactGELU(Activation):
    """z times the normal distribution function of z, as in PyTorch and Keras; with `tanh_form`, their approximation."""

    tanh_form: bool = False

    def value(self, z: Expr) -> Expr:
        if self.tanh_form:
            return z * sigmoid(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
        return z * (1 + erf(z / math.sqrt(2))) / 2


@dataclass(frozen=True)
class LogSoftmax(Activation):
    """The logarithm of `Softmax`, which stays finite where that rounds to 0."""

    axis: int = 1

    def value(self, z: Expr) -> Expr:
        raise UnsupportedError("LogSoftmax is not element-wise, so it cannot be used here. Choose another activation.")

    def apply(self, ops: Ops, z: Expr, draw: Draw | None = None) -> tuple[Tensor, Pullback]:
        a = ops.compute(log_softmax(ops, z, self.axis))
        return a, lambda da: da - exp(a) * ops.sum(ops.compute(da).broadcast_to(a.shape), self.axis)


FORMULAS: dict[str, Callable[[Expr], Expr]] = {
    **{function.__name__: function for function in (abs, cos, erf, exp, floor, log, sign, sin, sqrt)},
    "square": lambda z: z * z,
    "reciprocal": lambda z: 1 / z,
    "rsqrt": lambda z: 1 / sqrt(z),
    "log1p": lambda z: log(1 + z),
    "expm1": lambda z: exp(z) - 1,
    "log_sigmoid": lambda z: -softplus(-z),
    "relu6_sigmoid": lambda z: clip(z + 3, 0, 6) / 6,
    "hard_swish": lambda z: z * clip(z + 3, 0, 6) / 6,
    "tanh_shrink": lambda z: z - tanh(z),
    "soft_shrink": lambda z: z - clip(z, -0.5, 0.5),
    "hard_shrink": lambda z: where(abs(z) > 0.5, z, 0),
    "squareplus": lambda z: (z + sqrt(z * z + 4)) / 2,
}


@dataclass(frozen=True)
class Formula(Activation):
    """One of the small functions that DL4J lacks, by its name in `FORMULAS`, such as "exp" or "hard_swish"."""

    name: str

    def __post_init__(self) -> None:
        look_up("formula", self.name, FORMULAS)

    def value(self, z: Expr) -> Expr:
        return look_up("formula", self.name, FORMULAS)(z)


@dataclass(frozen=True)
class Bounded(Activation):
    """z, or with `exponential` exp(z), held between `low` and `high`."""

    low: float
    high: float
    exponential: bool = False

    def value(self, z: Expr) -> Expr:
        return clip(exp(minimum(z, 80)) if self.exponential else z, self.low, self.high)


ACTIVATIONS: dict[str, Callable[[], Activation]] = {
    "identity": Identity,
    "linear": Identity,
    "softmax": Softmax,
    "sigmoid": Sigmoid,
    "logistic": Sigmoid,
    "tanh": Tanh,
    "relu": ReLU,
    "relu6": ReLU6,
    "leaky_relu": LeakyReLU,
    "rrelu": RReLU,
    "thresholded_relu": ThresholdedReLU,
    "elu": ELU,
    "selu": SELU,
    "gelu": GELU,
    "gelu_precise": partial(GELU, precise=True),
    "gelu_exact": ExactGELU,
    "gelu_tanh": partial(ExactGELU, tanh_form=True),
    "log_softmax": LogSoftmax,
    "hard_swish": partial(Formula, "hard_swish"),
    "swish": Swish,
    "silu": Swish,
    "mish": Mish,
    "softplus": SoftPlus,
    "softsign": SoftSign,
    "cube": Cube,
    "hard_sigmoid": HardSigmoid,
    "hard_tanh": HardTanh,
    "rectified_tanh": RectifiedTanh,
    "rational_tanh": RationalTanh,
}


def as_activation(activation: Activation | str) -> Activation:
    return activation if isinstance(activation, Activation) else look_up("activation", activation, ACTIVATIONS)()

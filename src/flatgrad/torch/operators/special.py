"""Mathematical functions as formulas of the few that kernels have. Each is given its exact slope."""

import math
import operator
from functools import reduce

from flatgrad.core.expr import (
    Constant,
    Expr,
    Sloped,
    cos,
    erf,
    exp,
    floor,
    is_finite,
    log,
    maximum,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
    with_slope,
)

_SHIFT = 8
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)


def trunc(x: Expr) -> Expr:
    return where(x < 0, -floor(-x), floor(x))


def round_to_even(x: Expr) -> Expr:
    below = floor(x)
    is_odd = below != 2 * floor(below / 2)
    return below + where((x - below > 0.5) | ((x - below == 0.5) & is_odd), 1, 0)


def log1p(x: Expr) -> Expr:
    u = 1 + x
    return with_slope(where((u == 1) | (x == math.inf), x, log(u) * (x / (u - 1))), x, 1 / u)


def expm1(x: Expr) -> Expr:
    return with_slope(tanh(x / 2) * (exp(x) + 1), x, exp(x))


def logaddexp(a: Expr, b: Expr) -> Expr:
    gap = where(a == b, 0, a - b)  # also for two infinities
    return Sloped(maximum(a, b) + softplus(-abs(gap)), a, sigmoid(gap), b, sigmoid(-gap))


def power(base: Expr, exponent: Expr, orders: int = 2) -> Expr:
    """With exact slopes up to so many `orders`, also at a base of 0."""
    if isinstance(exponent, Constant) and (exponent.value == 0.5 or float(exponent.value).is_integer()):
        return base**exponent.value
    size = where(exponent == 0, 1, exp(exponent * log(abs(base))))
    is_odd, is_whole = exponent != 2 * floor(exponent / 2), exponent == floor(exponent)
    value = where(base < 0, where(is_whole, where(is_odd, -size, size), math.nan), size)
    if not orders:
        return value
    lower = Constant(exponent.value - 1) if isinstance(exponent, Constant) else exponent - 1
    by_base = where(exponent == 0, 0, exponent * power(base, lower, orders - 1))
    return Sloped(value, base, by_base, exponent, where((base == 0) & (exponent >= 0), 0, value * log(base)))


def atan2(y: Expr, x: Expr) -> Expr:
    """From the angle on a diamond, each step of `angle += tan(error)` triples the digits."""
    reach = abs(x) + abs(y)
    u, v = where(is_finite(x), x / reach, sign(x)), where(is_finite(y), y / reach, sign(y))
    angle = where(y < 0, -1, 1) * (1 - u) * (math.pi / 2)
    for _ in range(3):
        c, s = cos(angle), sin(angle)
        angle = angle + (v * c - u * s) / (u * c + v * s)
    squares = where(reach == 0, 1, x * x + y * y)
    return Sloped(where(reach == 0, 0, angle), y, x / squares, x, -y / squares)


def erfinv(x: Expr) -> Expr:
    """Winitzki's approximation, and two of Halley's steps."""
    tail = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + tail / 2
    y = sign(x) * sqrt(abs(sqrt(middle * middle - tail / 0.147) - middle))
    for _ in range(2):
        error = erf(y) - x
        y = y - error / (2 / math.sqrt(math.pi) * exp(-y * y) + y * error)
    y = where(abs(x) == 1, x * math.inf, y)
    return with_slope(y, x, math.sqrt(math.pi) / 2 * exp(y * y))


def _reflected(x: Expr) -> tuple[Expr, Expr]:
    """A positive argument for the gamma functions, and the angle in their reflection formulas."""
    return where(x < 0, 1 - x, x), math.pi * (x - round_to_even(x))


def _series(z: Expr, factors: list[float]) -> Expr:
    """The sum of factors[k] / z^(2k + 2)."""
    inverse = 1 / (z * z)
    return reduce(lambda total, factor: (total + factor) * inverse, factors[::-1], Constant(0))  # type: ignore[arg-type, return-value]


def lgamma(x: Expr) -> Expr:
    """Stirling's series, after a shift to where it converges."""
    a, angle = _reflected(x)
    z, skipped = where(a < _SHIFT, a + _SHIFT, a), reduce(operator.mul, (a + k for k in range(_SHIFT)))
    rest = z * _series(z, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    value = (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + rest - where(a < _SHIFT, log(skipped), 0)
    return with_slope(where(x < 0, log(math.pi / abs(sin(angle))) - value, value), x, digamma(x))


def digamma(x: Expr) -> Expr:
    a, angle = _reflected(x)
    z, rest = a + _SHIFT, _series(a + _SHIFT, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    value = log(z) - 0.5 / z - rest - reduce(operator.add, (1 / (a + k) for k in range(_SHIFT)))
    return with_slope(where(x < 0, value - math.pi * cos(angle) / sin(angle), value), x, _trigamma(x))


def _trigamma(x: Expr) -> Expr:
    a, angle = _reflected(x)
    z = a + _SHIFT
    value = (1 + 0.5 / z + _series(z, list(_BERNOULLI))) / z + sum((a + k) ** -2 for k in range(_SHIFT))
    return where(x < 0, (math.pi / sin(angle)) ** 2 - value, value)

"""Mathematical functions as formulas of the few that kernels have. Each is given its exact slope."""

import math
import operator
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from flatgrad.core.dtypes import cast
from flatgrad.core.expr import (
    Call,
    Constant,
    Expr,
    Sloped,
    as_expr,
    cos,
    erf,
    exp,
    floor,
    is_finite,
    log,
    maximum,
    minimum,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
    with_slope,
)

_HUGE = 1e9
"""Its square swallows 1, also in float64."""
_TAIL_MIDDLE = 3.75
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
        return base**exponent.value if exponent.value >= 0 else (1 / base) ** -exponent.value
    size = where((exponent == 0) | (abs(base) == 1), 1, exp(exponent * log(abs(base))))
    is_odd, is_whole = exponent != 2 * floor(exponent / 2), exponent == floor(exponent)
    value = where(base < 0, where(is_whole, where(is_odd, -size, size), where(is_finite(base), math.nan, size)), size)
    if not orders:
        return value
    lower = Constant(exponent.value - 1) if isinstance(exponent, Constant) else exponent - 1
    by_base = where(exponent == 0, 0, exponent * power(base, lower, orders - 1))
    return Sloped(value, base, by_base, exponent, where((base == 0) & (exponent >= 0), 0, value * log(base)))


def integer_power(base: Expr, exponent: Expr) -> Expr:
    """By repeated squaring. From an exponent of 64 on, only 0, 1 and -1 do not overflow."""
    if isinstance(exponent, Constant):
        return base ** int(exponent.value)
    parity = Call("bitwise_and", exponent, 1)
    bits, square, result = where((exponent < 0) | (exponent > 63), parity + 62, exponent), base, as_expr(1)
    for bit in range(6):
        result, square = where(Call("bitwise_and", bits, 1 << bit), result * square, result), square * square
    return where((exponent < 0) & (abs(base) != 1), 0, result)


def fmod(a: Expr, b: Expr) -> Expr:
    """Exact for quotients up to 2^100: in float64, and with Dekker's product, which loses no digit."""
    rest, size = abs(cast(a, "float64")), abs(cast(b, "float64"))
    high, low = _halves(size)
    for _ in range(2):
        quotient = trunc(rest / size)
        product, (upper, lower) = quotient * size, _halves(quotient)
        rest = (rest - product) - (((upper * high - product) + upper * low + lower * high) + lower * low)
    return where(abs(a) < abs(b), a, where(rest < 0, rest + size, rest) * sign(a))


def _halves(x: Expr) -> tuple[Expr, Expr]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def hypot(a: Expr, b: Expr) -> Expr:
    """Without squares, which would overflow."""
    long, short = maximum(abs(a), abs(b)), minimum(abs(b), abs(a))
    value = where(is_finite(long) & (long != 0), long * sqrt(1 + (short / long) ** 2), abs(a) + abs(b))
    value = where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, value)
    return Sloped(value, a, a / value, b, b / value)


def sinh(x: Expr) -> Expr:
    return (expm1(x) - expm1(-x)) / 2


def cosh(x: Expr) -> Expr:
    return with_slope((exp(x) + exp(-x)) / 2, x, sinh(x))


def asinh(x: Expr) -> Expr:
    root = hypot(x, Constant(1))
    size = where(abs(x) > _HUGE, log(abs(x)) + math.log(2), log1p(abs(x) + x * x / (1 + root)))
    return with_slope(sign(x) * size, x, 1 / root)


def acosh(x: Expr) -> Expr:
    root = sqrt(x - 1) * sqrt(x + 1)
    return with_slope(where(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + root)), x, 1 / root)


@cache
def _tail_polynomial() -> list[float]:
    import scipy.special  # which takes a tenth of a second

    def smooth(t: np.ndarray) -> Any:
        x = _TAIL_MIDDLE * (1 + t) / (1 - t)
        return scipy.special.erfcx(x) * (x + _TAIL_MIDDLE)

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, 21)).tolist()


def _scaled_tail(x: Expr) -> Expr:
    """erfc(x) exp(x^2) for x >= 0. Times x + K, it is smooth in (x - K) / (x + K) all the way to infinity."""
    inverse = 1 / (x + _TAIL_MIDDLE)
    return _polynomial(1 - 2 * _TAIL_MIDDLE * inverse, _tail_polynomial()) * inverse


def erfc(x: Expr) -> Expr:
    bell = exp(-x * x)
    tail = bell * _scaled_tail(abs(x))
    return with_slope(where(x < 0, 2 - tail, tail), x, -2 / math.sqrt(math.pi) * bell)


def erfcx(x: Expr) -> Expr:
    tail = _scaled_tail(abs(x))
    value = where(x < 0, 2 * exp(x * x) - tail, tail)
    return with_slope(value, x, 2 * x * value - 2 / math.sqrt(math.pi))


def _polynomial(x: Expr, factors: Sequence[float]) -> Expr:
    return reduce(lambda total, factor: total * x + factor, factors[-2::-1], as_expr(factors[-1]))


def atan2(y: Expr, x: Expr) -> Expr:
    """From the angle on a diamond, each step of `angle += tan(error)` triples the digits."""
    reach = abs(x) + abs(y)
    u, v = (where(abs(each) == math.inf, sign(each), each / reach) for each in (x, y))
    angle = where(y < 0, -1, 1) * (1 - u) * (math.pi / 2)
    for _ in range(3):
        c, s = cos(angle), sin(angle)
        angle = angle + (v * c - u * s) / (u * c + v * s)
    squares = where(reach == 0, 1, x * x + y * y)
    return Sloped(where((reach == 0) | (reach != reach), reach, angle), y, x / squares, x, -y / squares)


def erfinv(x: Expr) -> Expr:
    """Winitzki's approximation, and two of Halley's steps."""
    tail = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + tail / 2
    y = sqrt(abs(sqrt(middle * middle - tail / 0.147) - middle))
    for _ in range(2):
        error = where(y < 0.5, erf(y) - abs(x), 1 - abs(x) - erfc(y))
        y = y - error / (2 / math.sqrt(math.pi) * exp(-y * y) + y * error)
    y = sign(x) * where(abs(x) == 1, math.inf, y)
    return with_slope(y, x, math.sqrt(math.pi) / 2 * exp(y * y))


def _reflected(x: Expr) -> tuple[Expr, Expr]:
    """A positive argument for the gamma functions, and the angle in their reflection formulas."""
    return where(x < 0, 1 - x, x), math.pi * (x - round_to_even(x))


def _series(z: Expr, factors: list[float]) -> Expr:
    """The sum of factors[k] / z^(2k + 2)."""
    inverse = 1 / (z * z)
    return inverse * _polynomial(inverse, factors)


def lgamma(x: Expr) -> Expr:
    """Stirling's series, after a shift to where it converges."""
    a, angle = _reflected(x)
    z, skipped = where(a < _SHIFT, a + _SHIFT, a), reduce(operator.mul, (a + k for k in range(_SHIFT)))
    rest = z * _series(z, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    value = (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + rest - where(a < _SHIFT, log(skipped), 0)
    value = where(abs(x) == math.inf, math.inf, where(x < 0, log(math.pi / abs(sin(angle))) - value, value))
    return with_slope(value, x, digamma(x))


def digamma(x: Expr) -> Expr:
    a, angle = _reflected(x)
    z, rest = a + _SHIFT, _series(a + _SHIFT, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    value = log(z) - 0.5 / z - rest - reduce(operator.add, (1 / (a + k) for k in range(_SHIFT)))
    reflected = where(angle == 0, math.nan, value - math.pi * cos(angle) / sin(angle))
    return with_slope(where(x < 0, reflected, value), x, _trigamma(x))


def _trigamma(x: Expr) -> Expr:
    a, angle = _reflected(x)
    z = a + _SHIFT
    value = (1 + 0.5 / z + _series(z, list(_BERNOULLI))) / z + sum((a + k) ** -2 for k in range(_SHIFT))
    return where(x < 0, (math.pi / sin(angle)) ** 2 - value, value)

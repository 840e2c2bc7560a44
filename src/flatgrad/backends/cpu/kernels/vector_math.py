"""Elementary functions on whole vectors. They are polynomials, good to a few units in the last place."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir

from flatgrad.backends.cpu.emitter import IrValue

# log(2) in two parts; the first has few enough bits for its multiples to be exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.121944400546905827679e-4

_PI = Fraction("3.14159265358979323846264338327950288419716939937510")


def _fma(a: IrValue, b: IrValue | float, c: IrValue | float) -> IrValue:
    return a.e.math("fmuladd", a, a.like(b), a.like(c))


def _polynomial(x: IrValue, coefficients: Sequence[float]) -> IrValue:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = _fma(result, x, coefficient)
    return result


def _bits(x: IrValue) -> IrValue:
    return x.cast("bitcast", ir.VectorType(ir.IntType(8 * x.e.dtype.itemsize), x.e.lanes))


def _exp_parts(x: IrValue) -> tuple[IrValue, IrValue]:
    """(s, p) with exp(x) = s * (1 + p), where s is a power of 2. Beyond the range of floats, s is 0 or infinite."""
    info = np.finfo(x.e.dtype)
    bias = info.maxexp - 1
    x = x.at_least(-bias * math.log(2)).at_most((bias + 1) * math.log(2))
    # Adding this number rounds to a whole n, and leaves n + bias in the lowest bits.
    rounder = 1.5 * 2.0**info.nmant + bias
    shifted = _fma(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    rest = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(2, 8 if info.bits == 32 else 14)])
    return (_bits(shifted) << info.nmant).cast("bitcast", x.type), _fma(series, rest * rest, rest)


def exp(x: IrValue) -> IrValue:
    scale, excess = _exp_parts(x)
    return scale * (excess + 1)


def tanh(x: IrValue) -> IrValue:
    scale, excess = _exp_parts(2 * x.at_least(-20).at_most(20))
    exp_minus_one = _fma(scale, excess, scale - 1)
    return exp_minus_one / (exp_minus_one + 2)


def log(x: IrValue) -> IrValue:
    """From x = m * 2^n with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""
    info, bits = np.finfo(x.e.dtype), _bits(x)
    low, one, whole = (_bits(x.like(value)) for value in (math.sqrt(0.5), 1, 2.0**info.nmant))
    biased = (bits + (one - low)) >> info.nmant
    m = (bits + one - (biased << info.nmant)).cast("bitcast", x.type)
    n = (biased | whole).cast("bitcast", x.type) - (2.0**info.nmant + info.maxexp - 1)
    ratio = (m - 1) / (m + 1)
    series = _polynomial(ratio * ratio, [2 / k for k in range(1, 11 if info.bits == 32 else 23, 2)])
    result = _fma(n, _LN2_HIGH, _fma(ratio, series, n * _LN2_LOW))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def sine(x: IrValue, *, shift: float) -> IrValue:
    """sin(x + shift * pi), from the distance of x to the nearest zero. Digits are lost where |x| exceeds 6,000."""
    is_single = x.e.dtype.itemsize == 4
    n = x.e.math("floor", _fma(x, 1 / math.pi, shift + 0.5))
    rest, left = x, _PI
    for bits in (10, 21, 32, 60) if is_single else (24, 50, 76, 130):  # parts of pi whose multiples are exact
        part = Fraction(round(left * 2**bits), 2**bits)
        rest, left = _fma(n - shift, -float(part), rest), left - part
    rest = rest.at_least(-2).at_most(2)  # which only matters where no digit is left
    terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7 if is_single else 12)]
    result = _fma(rest * rest * rest, _polynomial(rest * rest, terms), rest)
    return (2 * x.e.math("floor", n * 0.5)).equals(n).select(result, -result)


def erf(x: IrValue) -> IrValue:
    """Taylor's series below 1. From there on, erfc(x) exp(x^2) is smooth in 1 / (x + 1), and is interpolated."""
    is_single, far = x.e.dtype.itemsize == 4, 6
    terms = [
        2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(11 if is_single else 19)
    ]
    middle, half = (1 / 2 + 1 / (far + 1)) / 2, (1 / 2 - 1 / (far + 1)) / 2

    def scaled_tail(positions: Any) -> Any:
        return np.array([math.erfc(at) * math.exp(at * at) for at in 1 / (middle + half * positions) - 1])

    fitted = np.polynomial.chebyshev.chebinterpolate(scaled_tail, 7 if is_single else 17)
    size = x.e.math("fabs", x).at_most(far)
    position = _fma(x.like(1 / half) / (size + 1), 1, -middle / half)
    tail = exp(-size * size) * _polynomial(position, np.polynomial.chebyshev.cheb2poly(fitted).tolist())
    return (size < 1).select(x * _polynomial(x * x, terms), (x < 0).select(tail - 1, 1 - tail))

"""The primitives of formulas on whole vectors. exp, log and tanh are polynomials, good to 4 units in the last place."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from flatgrad.backends.cpu.emitter import Value

# log(2) in two parts; the first has few enough bits for its multiples to be exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.121944400546905827679e-4


def as_number(x: Value) -> Value:
    return x if x.is_float else x.select(1, x.e.zeros)


def as_truth(x: Value) -> Value:
    return x.differs(0) if x.is_float else x


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.e.math("fmuladd", a, a.like(b), a.like(c))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = _fma(result, x, coefficient)
    return result


def _bits(x: Value) -> Value:
    return x.cast("bitcast", ir.VectorType(ir.IntType(8 * x.e.dtype.itemsize), x.e.lanes))


def _exp_parts(x: Value) -> tuple[Value, Value]:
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


def exp(x: Value) -> Value:
    scale, excess = _exp_parts(x)
    return scale * (excess + 1)


def tanh(x: Value) -> Value:
    scale, excess = _exp_parts(2 * x.at_least(-20).at_most(20))
    exp_minus_one = _fma(scale, excess, scale - 1)
    return exp_minus_one / (exp_minus_one + 2)


def log(x: Value) -> Value:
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


def _on_numbers(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: function(*map(as_number, args))


def _on_truths(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: function(*map(as_truth, args))


_NUMERIC: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": lambda x: x.e.math("fabs", x),
    "sqrt": lambda x: x.e.math("sqrt", x),
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "maximum": Value.at_least,
    "minimum": Value.at_most,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
}

PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{name: _on_numbers(function) for name, function in _NUMERIC.items()},
    "logical_and": _on_truths(operator.and_),
    "logical_or": _on_truths(operator.or_),
    "logical_not": _on_truths(operator.invert),
    "where": lambda test, a, b: as_truth(test).select(as_number(a), as_number(b)),
}

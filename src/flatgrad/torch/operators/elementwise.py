"""Operators that work on each element, as formulas."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flatgrad.core import expr
from flatgrad.core.expr import (
    Call,
    Constant,
    Expr,
    as_expr,
    erf,
    exp,
    floor,
    log,
    sigmoid,
    sqrt,
    tanh,
    where,
)
from flatgrad.torch.lowering import Lowering, lowers
from flatgrad.torch.operators import special


def _truth(x: Expr) -> Expr:
    return x != 0


def _either(a: Expr, b: Expr, first: Expr) -> Expr:
    """`a` where it is `first`. On a tie both get half of the gradient."""
    share = where(a == b, 0.5, where(first, 1, 0))
    return expr.Sloped(where(first, a, b), a, share, b, 1 - share)


def _larger(a: Expr, b: Expr) -> Expr:
    return _either(a, b, (a > b) | (a != a))


def _smaller(a: Expr, b: Expr) -> Expr:
    return _either(a, b, (a < b) | (a != a))


def _times_log(x: Expr, y: Expr, logarithm: Expr, argument: Expr) -> Expr:
    """0 where `x` is, but with the slope of the product wherever that has one."""
    by_x = where((x == 0) & (argument <= 0), 0, logarithm)
    return expr.Sloped(where((x == 0) & (y == y), 0, x * logarithm), x, by_x, y, x / argument)


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(expr, name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid", "sin", "cos", "erf", "floor")},
    **{name: getattr(special, name) for name in ("log1p", "expm1", "atan2", "erfinv", "lgamma", "digamma", "trunc")},
    **{name: getattr(special, name) for name in ("erfc", "sinh", "cosh", "asinh", "acosh", "hypot", "logaddexp")},
    "special_erfcx": special.erfcx,
    "neg": lambda x: -x,
    "abs": abs,
    "sign sgn": expr.sign,
    "ceil": lambda x: -floor(-x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "exp2": lambda x: exp(x * math.log(2)),
    "tan": lambda x: expr.sin(x) / expr.cos(x),
    "atan": lambda x: special.atan2(x, as_expr(1)),
    "asin": lambda x: special.atan2(x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: special.atan2(sqrt((1 - x) * (1 + x)), x),
    "atanh": lambda x: (special.log1p(x) - special.log1p(-x)) / 2,
    "relu": lambda x: where(x <= 0, 0, x),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(expr.softplus(x)),
    "hardtanh": lambda x, low=-1, high=1: where(x <= low, low, where(x >= high, high, x)),
    "hardsigmoid": lambda x: where(x <= -3, 0, where(x >= 3, 1, x / 6 + 0.5)),
    "hardswish": lambda x: where(x <= -3, 0, where(x >= 3, x, x * (x / 6 + 0.5))),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "elu": lambda x, alpha=1, scale=1, inner=1: scale * where(x > 0, x, alpha * special.expm1(x * inner)),
    "softplus": lambda x, beta=1, threshold=20: where(x * beta > threshold, x, expr.softplus(x * beta) / beta),
    "log_sigmoid_forward": lambda x: (-expr.softplus(-x), None),
    "maximum": _larger,
    "minimum": _smaller,
    "fmax": lambda a, b: _either(a, b, (a > b) | (b != b)),
    "fmin": lambda a, b: _either(a, b, (a < b) | (b != b)),
    "where": lambda test, a, b: where(_truth(test), a, b),
    "masked_fill": lambda x, test, value: where(_truth(test), value, x),
    "xlogy": lambda x, y: _times_log(x, y, log(y), y),
    "special_xlog1py": lambda x, y: _times_log(x, y, special.log1p(y), 1 + y),
    "lerp": lambda a, b, weight: where(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) != _truth(b),
    "bitwise_left_shift __lshift_": partial(Call, "left_shift"),
    "bitwise_right_shift __rshift_": partial(Call, "right_shift"),
}


def _formula(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cx, *args, **kwargs: function(*map(as_expr, (*args, *kwargs.values())))


for _names, _function in _FORMULAS.items():
    lowers(_names, "formulas")(_formula(_function))


@lowers("eq ne lt le gt ge", "formulas")
def _compare(cx: Lowering, a: Expr, b: Any) -> Expr:
    """A number is rounded as the tensor is, also where the pass computes in float64."""
    if isinstance(b, float) and cx.node.args[0].dtype == torch.float32:
        b = cx.converted(b, "float32")
    return getattr(operator, cx.node.name)(a, b)


def _scaled(x: Any, factor: Any) -> Expr:
    return as_expr(x) if isinstance(factor, int | float) and factor == 1 else as_expr(x) * factor


@lowers("add", "formulas")
def _add(cx: Lowering, a: Expr, b: Any, alpha: float = 1) -> Expr:
    return a + _scaled(b, alpha)


@lowers("sub", "formulas")
def _sub(cx: Lowering, a: Expr, b: Any, alpha: float = 1) -> Expr:
    return a - _scaled(b, alpha)


@lowers("rsub", "formulas")
def _rsub(cx: Lowering, a: Expr, b: Any, alpha: float = 1) -> Expr:
    return b - _scaled(a, alpha)


@lowers("mul", "formulas")
def _mul(cx: Lowering, a: Expr, b: Any) -> Expr:
    return _scaled(a, b)


@lowers("div", "formulas")
def _div(cx: Lowering, a: Expr, b: Any, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return as_expr(a) / b
    if rounding_mode == "trunc" and cx.dtype.kind == "f":
        return special.trunc(as_expr(a) / b)
    return _divided(cx, a, b, floors=rounding_mode == "floor")[0]


@lowers("floor_divide remainder fmod", "formulas")
def _divmod(cx: Lowering, a: Any, b: Any) -> Expr:
    return _divided(cx, a, b, floors=cx.node.name != "fmod")[cx.node.name != "floor_divide"]


def _divided(cx: Lowering, a: Any, b: Any, *, floors: bool) -> tuple[Expr, Expr]:
    """The quotient and the exact remainder, which has the sign of `b` if it `floors`, and else that of `a`."""
    a, b = cx.converted(a, cx.dtype), cx.converted(b, cx.dtype)
    if cx.dtype.kind != "f":
        if not (isinstance(b, Constant) and b.value):
            cx.forbid(b == 0, "an integer is divided by 0.")
        quotient: Expr = Call("floor_divide", a, b)
        if not floors:
            quotient = where((quotient < 0) & (quotient * b != a), quotient + 1, quotient)
        return quotient, a - quotient * b
    a, b = cx.hold(a, cx.dtype), cx.hold(b, cx.dtype)
    rest = cx.hold(expr.stop_gradient(special.fmod(a, b)), cx.dtype)
    is_short = (rest != 0) & ((rest < 0) != (b < 0)) & floors
    quotient = where(b == 0, a / b, floor((a - rest) / b + 0.5) - where(is_short, 1, 0))
    return quotient, expr.Sloped(where(is_short, rest + b, rest), a, 1, b, -quotient)


@lowers("pow", "formulas")
def _pow(cx: Lowering, base: Any, exponent: Any) -> Expr:
    base, exponent = cx.converted(base, cx.dtype), as_expr(exponent)
    return special.power(base, exponent) if cx.dtype.kind == "f" else special.integer_power(base, exponent)


@lowers("round", "formulas")
def _round(cx: Lowering, x: Expr, decimals: int = 0) -> Expr:
    if cx.dtype.kind != "f":
        return x
    scale = 10.0 ** abs(decimals)
    return special.round_to_even(x / scale) * scale if decimals < 0 else special.round_to_even(x * scale) / scale


@lowers("clamp clamp_min", "formulas")
def _clamp(cx: Lowering, x: Expr, min: Any = None, max: Any = None) -> Expr:
    """At a bound that is a number the slope is 0. A bound that is a tensor shares the gradient."""
    y = x
    if isinstance(min, Expr) or isinstance(max, Expr):
        y = y if min is None else _larger(y, as_expr(min))
        y = y if max is None else _smaller(y, as_expr(max))
        return y if min is None or max is None else where(min == max, where(x < min, min, where(x > max, max, x)), y)
    if min != min or max != max:
        return Constant(math.nan)
    y = y if min is None else where(y <= min, min, y)
    return y if max is None else where(y >= max, max, y)


@lowers("clamp_max", "formulas")
def _clamp_max(cx: Lowering, x: Expr, max: Any) -> Expr:
    return _clamp(cx, x, None, max)


@lowers("gelu", "formulas")
def _gelu(cx: Lowering, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))


@lowers("bitwise_not", "formulas")
def _inverted(cx: Lowering, x: Expr) -> Expr:
    return x == 0 if cx.dtype.kind == "b" else -1 - x


@lowers("bitwise_and bitwise_or bitwise_xor", "formulas")
def _bitwise(cx: Lowering, a: Any, b: Any) -> Expr:
    if cx.dtype.kind == "b":
        return _FORMULAS[cx.node.name.replace("bitwise", "logical")](as_expr(a), as_expr(b))
    return Call(cx.node.name, a, b)


@lowers("_to_copy", "formulas")
def _converted(cx: Lowering, x: Expr, **options: Any) -> Expr:
    return x


@lowers("copy fill", "formulas")
def _copy(cx: Lowering, target: Expr, source: Any, non_blocking: bool = False) -> Expr:
    return source

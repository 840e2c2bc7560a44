"""Operators that work on each element, as formulas."""

import math
from collections.abc import Callable
from typing import Any

import torch

from flatgrad.core import expr
from flatgrad.core.expr import Expr, as_expr, erf, exp, floor, log, maximum, minimum, sigmoid, sqrt, tanh, where
from flatgrad.errors import UnsupportedError
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators import special


def _truth(x: Expr) -> Expr:
    return x != 0


def _either(a: Expr, b: Expr, first: Expr) -> Expr:
    """`a` where it is `first`. On a tie both get half of the gradient, and a NaN is passed on."""
    return where(a == b, a / 2 + b / 2, where(first | (a != a), a, b))


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(expr, name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid", "sin", "cos", "erf", "floor")},
    **{name: getattr(special, name) for name in ("log1p", "expm1", "atan2", "erfinv", "lgamma", "digamma", "trunc")},
    "neg": lambda x: -x,
    "abs": abs,
    "sign sgn": expr.sign,
    "ceil": lambda x: -floor(-x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "exp2": lambda x: exp(x * math.log(2)),
    "erfc": lambda x: 1 - erf(x),
    "tan": lambda x: expr.sin(x) / expr.cos(x),
    "atan": lambda x: special.atan2(x, as_expr(1)),
    "asin": lambda x: special.atan2(x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: special.atan2(sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (special.expm1(x) - special.expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "asinh": lambda x: expr.with_slope(
        expr.sign(x) * special.log1p(abs(x) + x * x / (1 + sqrt(1 + x * x))), x, 1 / sqrt(1 + x * x)
    ),
    "acosh": lambda x: log(x + sqrt((x - 1) * (x + 1))),
    "atanh": lambda x: (special.log1p(x) - special.log1p(-x)) / 2,
    "hypot": lambda a, b: sqrt(a * a + b * b),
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
    "logaddexp": special.logaddexp,
    "maximum": lambda a, b: _either(a, b, a > b),
    "minimum": lambda a, b: _either(a, b, a < b),
    "fmax": lambda a, b: where((a >= b) | (b != b), a, b),
    "fmin": lambda a, b: where((a <= b) | (b != b), a, b),
    "clamp_min": lambda x, low: maximum(x, low),
    "clamp_max": lambda x, high: minimum(x, high),
    "where": lambda test, a, b: where(_truth(test), a, b),
    "masked_fill": lambda x, test, value: where(_truth(test), value, x),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) != _truth(b),
    "remainder": lambda a, b: a - b * floor(a / b),
    "fmod": lambda a, b: a - b * special.trunc(a / b),
    "floor_divide": lambda a, b: floor(a / b),
}


def _formula(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cx, *args, **kwargs: function(*map(as_expr, (*args, *kwargs.values())))


for _names, _function in _FORMULAS.items():
    lowers(_names, "formulas")(_formula(_function))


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
    return {None: as_expr, "floor": floor, "trunc": special.trunc}[rounding_mode](as_expr(a) / b)


@lowers("pow", "formulas")
def _pow(cx: Lowering, base: Any, exponent: Any) -> Expr:
    result = special.power(as_expr(base), as_expr(exponent))
    return result if cx.result.dtype.is_floating_point else special.round_to_even(result)


@lowers("round", "formulas")
def _round(cx: Lowering, x: Expr, decimals: int = 0) -> Expr:
    return special.round_to_even(_scaled(x, 10.0**decimals)) / 10.0**decimals


@lowers("clamp", "formulas")
def _clamp(cx: Lowering, x: Expr, min: Any = None, max: Any = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@lowers("gelu", "formulas")
def _gelu(cx: Lowering, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))


@rewrites("bitwise_not bitwise_and bitwise_or bitwise_xor")
def _bitwise(x: torch.Tensor, *others: Any) -> Any:
    return -1 - x if not others and x.dtype != torch.bool else NotImplemented


def _logical(name: str) -> Callable[..., Any]:
    def lower(cx: Lowering, *args: Any) -> Expr:
        if cx.result.dtype != torch.bool:
            raise UnsupportedError("It is known for Boolean tensors only. Use arithmetic for integers.")
        return _FORMULAS["logical_" + name](*map(as_expr, args))

    return lower


for _name in ("not", "and", "or", "xor"):
    lowers("bitwise_" + _name, "formulas")(_logical(_name))


@lowers("_to_copy", "formulas")
def _converted(cx: Lowering, x: Expr, **options: Any) -> Expr:
    return x


@lowers("copy fill", "formulas")
def _copy(cx: Lowering, target: Expr, source: Any, non_blocking: bool = False) -> Expr:
    return source


@lowers("zero", "formulas")
def _zero(cx: Lowering, target: Expr) -> float:
    return 0


@rewrites("binary_cross_entropy_with_logits")
def _logistic_loss(x: Any, y: Any, weight: Any = None, pos_weight: Any = None, reduction: int = 1) -> Any:
    scale = 1 if pos_weight is None else (pos_weight - 1) * y + 1
    terms = (1 - y) * x - scale * torch.nn.functional.logsigmoid(x)
    return _reduced(terms if weight is None else terms * weight, reduction)


@rewrites("binary_cross_entropy")
def _cross_entropy(p: Any, y: Any, weight: Any = None, reduction: int = 1) -> Any:
    if weight is None and not reduction:
        return NotImplemented
    terms = torch.ops.aten.binary_cross_entropy(p, y, None, 0)
    return _reduced(terms if weight is None else terms * weight, reduction)


@lowers("binary_cross_entropy", "formulas")
def _cross_entropy_terms(cx: Lowering, p: Expr, y: Expr, *_: Any) -> Expr:
    """With PyTorch's floors under the logarithms and under the slope's denominator."""
    yes, no = maximum(log(p), -100), maximum(special.log1p(-p), -100)
    return expr.Sloped((y - 1) * no - y * yes, p, (p - y) / maximum(p * (1 - p), 1e-12), y, no - yes)


def _reduced(terms: Any, reduction: int) -> Any:
    return (terms, terms.mean(), terms.sum())[reduction]

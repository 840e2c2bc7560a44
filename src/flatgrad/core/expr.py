"""Element formulas: their nodes, their functions, and ways to walk them. `flatgrad.expr` shows `__all__`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from flatgrad.core.sizes import Symbolic
from flatgrad.errors import ConfigurationError

__all__ = [
    "Call",
    "Constant",
    "Expr",
    "Operand",
    "as_expr",
    "clip",
    "cos",
    "equal",
    "erf",
    "evaluate",
    "exp",
    "floor",
    "is_finite",
    "log",
    "maximum",
    "minimum",
    "sigmoid",
    "sign",
    "sin",
    "softplus",
    "sqrt",
    "stop_gradient",
    "tanh",
    "walk",
    "where",
    "with_slope",
]

T = TypeVar("T")

_NUMPY_OPERATORS = {
    **{name: f"__r{word}__" for name, word in {"add": "add", "subtract": "sub", "multiply": "mul"}.items()},
    **{"divide": "__rtruediv__", "power": "__rpow__", "equal": "__eq__", "not_equal": "__ne__"},
    **{"less": "__gt__", "less_equal": "__ge__", "greater": "__lt__", "greater_equal": "__le__"},
}
"""What NumPy calls for `np.float32(2) * formula` and the like, and the formula's method that does it."""


def _not_computed_yet(attempt: str) -> NoReturn:
    raise ConfigurationError(
        f"{attempt} needs values, but a tensor has none while it is recorded. Use the functions of fg.expr and ctx.ops."
    )


def _is_operand(value: object) -> bool:
    return isinstance(value, Expr | Real)


def _operator(name: str, *, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda left, right: Call(name, right, left) if swap else Call(name, left, right)


class Expr:
    """A formula over tensors, which broadcast against each other as in NumPy."""

    __slots__ = ()
    __hash__ = object.__hash__

    __add__ = _operator("add")
    __radd__ = _operator("add", swap=True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", swap=True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", swap=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", swap=True)
    __lt__ = _operator("less")
    __gt__ = _operator("less", swap=True)
    __le__ = _operator("less_equal")
    __ge__ = _operator("less_equal", swap=True)
    __and__ = _operator("logical_and")
    __or__ = _operator("logical_or")

    def __neg__(self) -> Expr:
        return Call("negative", self)

    def __invert__(self) -> Expr:
        return Call("logical_not", self)

    def __abs__(self) -> Expr:
        return Call("abs", self)

    def __eq__(self, other: Any) -> Any:
        return _Comparison(equal(self, other), self is other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return _Comparison(~equal(self, other), self is not other) if _is_operand(other) else NotImplemented

    def __rpow__(self, base: float) -> Expr:
        return exp(self * math.log(base))

    def __pow__(self, exponent: Operand) -> Expr:
        """Whole numbers as exponents take any base; other exponents need a base that is not negative."""
        if isinstance(exponent, Expr) or exponent != int(exponent):
            return sqrt(self) if exponent == 0.5 else exp(exponent * log(self))
        if exponent < 0:
            return 1 / self**-exponent
        if exponent <= 1:
            return self if exponent else Constant(1)
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __bool__(self) -> bool:
        raise ConfigurationError("A formula has no truth value, as it runs later. Choose with where(test, a, b).")

    def __float__(self) -> float:
        _not_computed_yet("Python's float or math")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        _not_computed_yet("NumPy")

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **options: Any) -> Expr:
        if function.__name__ in _NUMPY_OPERATORS and method == "__call__" and inputs[1] is self and not options:
            return getattr(self, _NUMPY_OPERATORS[function.__name__])(as_expr(inputs[0]).value)  # type: ignore[attr-defined]
        _not_computed_yet(f"NumPy's {function.__name__}")

    @property
    def formula(self) -> Expr:
        """The node that stands for this in a formula."""
        return self


Operand: TypeAlias = Expr | float


class Constant(Expr):
    """A number in a formula. It takes the type of the tensors that it meets."""

    __slots__ = ("value",)

    def __init__(self, value: float | Symbolic) -> None:
        self.value: Any = (
            value
            if type(value) in (int, float) or isinstance(value, Symbolic)
            else int(value)
            if isinstance(value, Integral)
            else float(value)
        )


class Call(Expr):
    """A primitive, named as in NumPy, applied to formulas. Every backend implements the ones in this module."""

    __slots__ = ("args", "name")

    def __init__(self, name: str, *args: Operand) -> None:
        self.name = name
        self.args = tuple(map(as_expr, args))

    def __getitem__(self, key: object) -> NoReturn:
        raise ConfigurationError("A formula has no views or indices. Make it a tensor first, with ctx.ops.compute.")


class _Comparison(Call):
    """`==` or `!=`: a formula, whose truth in Python is that of identity, so that formulas can be kept in lists."""

    __slots__ = ("_truth",)

    def __init__(self, test: Expr, truth: bool) -> None:
        assert isinstance(test, Call)
        self.name, self.args, self._truth = test.name, test.args, truth

    def __bool__(self) -> bool:
        return self._truth


class Sloped(Call):
    """A value whose derivative is given: `slopes` holds pairs of a formula and the derivative by it, in one row."""

    __slots__ = ("slopes",)

    def __init__(self, value: Operand, *slopes: Operand) -> None:
        super().__init__("identity", value)
        self.slopes = tuple(map(as_expr, slopes))


def as_expr(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value.formula
    try:
        return Constant(value)
    except (TypeError, ValueError):
        raise ConfigurationError(
            f"A formula is made of tensors and numbers, but got {value!r:.40}. Pass an array through ctx.ops.constant."
        ) from None


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Yield every node of the formulas once, arguments before their users."""
    return _walk(roots, with_slopes=False)


def walk_with_slopes(roots: Iterable[Expr]) -> Iterator[Expr]:
    """`walk`, also through what is there only for the derivative."""
    return _walk(roots, with_slopes=True)


def _walk(roots: Iterable[Expr], *, with_slopes: bool) -> Iterator[Expr]:
    done: dict[Expr, None] = {}
    path: list[tuple[Expr, Iterator[Expr]]] = []
    parts = iter([root.formula for root in roots])
    while True:
        for node in parts:
            if isinstance(node, Call) and node not in done:
                path.append((node, parts))
                parts = iter(node.args + node.slopes if with_slopes and isinstance(node, Sloped) else node.args)
                break
            done[node] = None
        else:
            if not path:
                return iter(done)
            node, parts = path.pop()
            done[node] = None


def rewritten(roots: Iterable[Expr], change: Callable[[Expr], Expr | None]) -> list[Expr]:
    """The formulas, with each node replaced for which `change` gives another. What stays the same is shared."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    for node in walk_with_slopes(roots):
        if (replacement := change(node)) is None and isinstance(node, Call):
            parts = node.args + node.slopes if isinstance(node, Sloped) else node.args
            changed = [new[part] for part in parts]
            if any(map(operator.is_not, changed, parts)):
                replacement = Sloped(*changed) if isinstance(node, Sloped) else Call(node.name, *changed)
        new[node] = node if replacement is None else replacement
    return [new[root] for root in roots]


def evaluate(roots: Iterable[Expr], leaf: Callable[[Expr], T], primitives: Mapping[str, Callable[..., T]]) -> list[T]:
    """Interpret formulas, given the meaning of leaves and primitives. Shared parts are evaluated once."""
    roots = list(roots)
    values: dict[Expr, T] = {}
    for node in walk(roots):
        if isinstance(node, Call):
            values[node] = primitives[node.name](*(values[arg] for arg in node.args))
        else:
            values[node] = leaf(node)
    return [values[root] for root in roots]


def where(test: Expr, if_true: Operand, if_false: Operand) -> Expr:
    return Call("where", test, if_true, if_false)


def equal(a: Operand, b: Operand) -> Expr:
    return Call("equal", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """The greater value. Only a NaN in `a` is sure to be passed on. On a tie, `a` gets the gradient."""
    return Call("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller value. Only a NaN in `a` is sure to be passed on. On a tie, `a` gets the gradient."""
    return Call("minimum", a, b)


def sqrt(x: Operand) -> Expr:
    return Call("sqrt", x)


def exp(x: Operand) -> Expr:
    return Call("exp", x)


def log(x: Operand) -> Expr:
    return Call("log", x)


def tanh(x: Operand) -> Expr:
    return Call("tanh", x)


def sin(x: Operand) -> Expr:
    return Call("sin", x)


def cos(x: Operand) -> Expr:
    return Call("cos", x)


def erf(x: Operand) -> Expr:
    return Call("erf", x)


def floor(x: Operand) -> Expr:
    return Call("floor", x)


def clip(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -1, 0))


def sigmoid(x: Expr) -> Expr:
    return Call("sigmoid", x)


def softplus(x: Expr) -> Expr:
    return Call("softplus", x)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def stop_gradient(x: Operand) -> Expr:
    """The same value, through which no gradient passes."""
    return Sloped(x)


def with_slope(value: Operand, x: Expr, slope: Operand) -> Expr:
    """`value`, whose derivative is taken to be `slope` by `x`, and 0 by all else: a gradient by hand."""
    return Sloped(value, x, slope)

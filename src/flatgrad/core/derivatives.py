"""The derivatives of element formulas, as formulas."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from flatgrad.core.expr import (
    Call,
    Constant,
    Expr,
    Operand,
    Sloped,
    as_expr,
    cos,
    equal,
    exp,
    is_finite,
    sigmoid,
    sign,
    sin,
    walk_with_slopes,
    where,
)

_SLOPES: dict[str, Callable[..., Sequence[Operand]]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b.value if isinstance(b, Constant) and b.value else 1 / b, -y / b),
    "float32": lambda y, x: (1,),
    "float64": lambda y, x: (1,),
    "negative": lambda y, x: (-1,),
    "abs": lambda y, x: (sign(x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "log": lambda y, x: (1 / x,),
    "tanh": lambda y, x: (1 - y * y,),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "softplus": lambda y, x: (sigmoid(x),),
    "sin": lambda y, x: (cos(x),),
    "cos": lambda y, x: (-sin(x),),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * exp(-x * x),),
}
"""From a primitive's result and its arguments to its slope by each argument."""

_CHOICES: dict[str, Callable[..., tuple[Expr, Expr, Expr]]] = {
    "where": lambda test, a, b: (test, a, b),
    "maximum": lambda a, b: (a < b, b, a),
    "minimum": lambda a, b: (b < a, b, a),
}
"""The primitives that pass one argument on, as `where` would."""


def pull_back(seeds: Sequence[tuple[Expr, Expr]], is_variable: Callable[[Expr], object]) -> dict[Expr, Expr]:
    """The gradient at each variable that gets one, from pairs of a formula and the gradient at it."""
    nodes = list(walk_with_slopes(value for value, _ in seeds))
    variables = {node for node in nodes if is_variable(node)}
    active, unbounded = set(variables), set[Expr]()
    for node in nodes:
        if isinstance(node, Call) and node not in variables:
            if not active.isdisjoint(_sources(node)):
                active.add(node)
            if _may_overflow(node) or not unbounded.isdisjoint(node.args):
                unbounded.add(node)
    totals: dict[Expr, Expr] = {}

    def add(cotangents: Iterable[tuple[Expr, Expr]]) -> None:
        for node, cotangent in cotangents:
            if node in active:
                totals[node] = totals[node] + cotangent if node in totals else cotangent

    add((value.formula, gradient) for value, gradient in seeds)
    for node in reversed(nodes):
        if isinstance(node, Call) and node in totals and node not in variables:
            add(_cotangents(node, totals.pop(node), guarded=node in unbounded))
    return totals


def derivative(value: Operand, x: Expr) -> Expr:
    """The slope of a formula by one of its parts."""
    return pull_back([(as_expr(value), Constant(1))], lambda node: node is x).get(x, Constant(0))


def _sources(node: Call) -> Sequence[Expr]:
    if isinstance(node, Sloped):
        return node.slopes[::2]
    return node.args if node.name in _SLOPES else node.args[-2:] if node.name in _CHOICES else ()


def _may_overflow(node: Call) -> bool:
    return node.name in ("sqrt", "exp", "log") or (node.name == "divide" and not isinstance(node.args[1], Constant))


def _cotangents(node: Call, gradient: Expr, *, guarded: bool) -> Iterator[tuple[Expr, Expr]]:
    if node.name in _CHOICES:
        test, chosen, other = _CHOICES[node.name](*node.args)
        yield from ((chosen, where(test, gradient, 0)), (other, where(test, 0, gradient)))
        return
    slopes = node.slopes[1::2] if isinstance(node, Sloped) else _SLOPES[node.name](node, *node.args)
    for source, slope in zip(_sources(node), map(as_expr, slopes), strict=True):
        if guarded and not isinstance(slope, Constant) and not isinstance(gradient, Constant):
            # No gradient stays none, so that the unused side of a `where` may be infinite or undefined.
            slope = where(equal(gradient, 0) & ~is_finite(slope), 0, slope)
        yield source, times(gradient, slope)


def times(a: Expr, b: Expr) -> Expr:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return Constant(a.value * b.value)
    for factor, other in ((a, b), (b, a)):
        if isinstance(factor, Constant) and factor.value == 1:
            return other
    return a * b

"""Symbolic sizes, so that one program serves a range of batch sizes and lengths.

A `Size` computes like the number that it stands for, and remembers how. Where Python branches on one, the outcome
becomes a guard; where Python needs the number itself, the guard pins it. A program holds wherever its guards do.

Choices that affect only speed go by `typical`, which adds no guard. It depends on the range alone, so a result never
depends on which size of the range came first.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

N = TypeVar("N", bound=float)

Terms = dict[tuple[int, ...], int]
"""A polynomial: the coefficient of each product of atoms, which are given by their sorted numbers."""

_WIDTH = 4
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "floor_divide": lambda a, b: a // (b or 1),
    "minimum": min,
    "maximum": max,
    "identity": lambda a: a,
    "less": operator.lt,
    "equal": operator.eq,
    "float": float,
    "float_add": operator.add,
    "float_multiply": operator.mul,
    "float_divide": operator.truediv,
    "float_sqrt": math.sqrt,
    "float_less": operator.lt,
    "float_equal": operator.eq,
}


def range_of(size: int) -> tuple[int, int]:
    """The least and the largest size that share a program with this one: 1, 2 to 4, 5 to 16, 17 to 64, and so on."""
    if size <= 1:
        return size, size
    largest = _WIDTH ** (((size - 1).bit_length() + 1) // 2)
    return largest // _WIDTH + 1, largest


class Symbols:
    """The sizes of one recording, and what it has assumed of them.

    Attributes:
        variables: What a call must bind, in order.
        guards: Tests, each with the outcome that it must have.
        wanted: Sizes whose values the caller needs in each call, such as the shapes of results.
    """

    def __init__(self) -> None:
        self.variables: list[Size] = []
        self.guards: dict[Symbolic, bool] = {}
        self.wanted: list[int] = []
        self.atoms: list[Size] = []
        self._nodes: dict[tuple[Any, ...], Any] = {}
        self._polynomials: dict[frozenset[tuple[tuple[int, ...], int]], Size] = {}

    def variable(self, value: int) -> int:
        """A size that may be anything in `range_of(value)`, which must have more than one."""
        low, high = range_of(value)
        size = self._atom("variable", (), value, max(high // 2, low), low, high)
        self.variables.append(size)
        for test in (self.node("less", low - 1, size), self.node("less", size, high + 1)):
            self.guards[test] = True
        return cast(int, size)

    def require(self, name: str, a: Any, b: Any) -> bool:
        """The outcome of a comparison, which is a guard from now on."""
        test = self.node(name, a, b)
        return self.guards.setdefault(test, bool(test.value))

    def node(self, name: str, *args: Any) -> Any:
        """A float, or the outcome of a comparison."""
        if (key := (name, *args)) not in self._nodes:
            self._nodes[key] = Ratio(self, name, args, *_results(name, args))
        return self._nodes[key]

    def atom(self, name: str, args: tuple[Any, ...], low: int, high: int) -> Any:
        """A whole number that is no polynomial of others, and lies between two bounds."""
        if low == high:
            return low
        if (key := (name, *args)) not in self._nodes:
            self._nodes[key] = self._atom(name, args, *_results(name, args), low, high)
        return self._nodes[key]

    def _atom(self, name: str, args: tuple[Any, ...], value: int, typical: int, low: int, high: int) -> Size:
        size = Size(self, name, args, value, typical)
        size.terms, size.low, size.high = {(len(self.atoms),): 1}, low, high
        self.atoms.append(size)
        self._polynomials[frozenset(size.terms.items())] = size
        return size

    def polynomial(self, terms: Terms, low: float = -math.inf, high: float = math.inf) -> Any:
        """Equal polynomials are one object. The caller may know bounds that the terms do not show."""
        terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
        if not any(terms):
            return terms.get((), 0)
        if (size := self._polynomials.get(key := frozenset(terms.items()))) is None:
            size = self._polynomials[key] = Size(self, "polynomial", (), 0, 0)
            size.terms, size.low, size.high = terms, 0, 0
            for factors, coefficient in terms.items():
                value = typical = least = most = coefficient
                for atom in map(self.atoms.__getitem__, factors):
                    value, typical = value * atom.value, typical * atom.typical
                    if least >= 0 <= atom.low:
                        least, most = least * atom.low, most * atom.high
                    else:
                        least, most = _product_bounds(least, most, atom.low, atom.high)
                size.value, size.typical = size.value + value, size.typical + typical
                size.low, size.high = size.low + least, size.high + most
        size.low, size.high = cast(int, max(size.low, low)), cast(int, min(size.high, high))
        return size


def _results(name: str, args: tuple[Any, ...]) -> tuple[Any, Any]:
    operation = _OPERATIONS[name]
    value = operation(*map(current, args))
    try:
        return value, operation(*map(typical, args))
    except (ZeroDivisionError, ValueError):  # the guards need not hold for the typical sizes
        return value, 0


def _product_bounds(a_low: int, a_high: int, b_low: int, b_high: int) -> tuple[int, int]:
    corners = a_low * b_low, a_low * b_high, a_high * b_low, a_high * b_high
    return min(corners), max(corners)


def _as_float(number: Any) -> Any:
    if isinstance(number, Size):
        return number.symbols.node("float", number)
    return number if isinstance(number, Ratio) else float(number)


def _float_operator(name: str, *, swap: bool = False) -> Callable[[Symbolic, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, Real):
            return _with_array(getattr(np, name), self, other, swap)
        pair = _as_float(self), _as_float(other)
        return self.symbols.node("float_" + name, *(pair[::-1] if swap else pair))

    return method


def _with_array(operation: Callable[[Any, Any], Any], number: Symbolic, other: Any, swap: bool = False) -> Any:
    if not isinstance(other, np.ndarray):
        return NotImplemented
    return operation(other, number.pinned()) if swap else operation(number.pinned(), other)


class Symbolic:
    """A number that is known when a call binds its sizes.

    Attributes:
        name, args: The operation that gives it.
        value: What it is in the call that is being recorded.
        typical: What it is in the middle of the sizes' ranges.
    """

    __slots__ = ("args", "name", "symbols", "typical", "value")
    __hash__ = object.__hash__
    __array_priority__ = 1

    def __init__(self, symbols: Symbols, name: str, args: tuple[Any, ...], value: Any, typical: Any) -> None:
        self.symbols, self.name, self.args, self.value, self.typical = symbols, name, args, value, typical

    def pinned(self) -> Any:
        """The plain number. The program then holds for no other."""
        self.symbols.require("equal" if isinstance(self, Size) else "float_equal", self, self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __float__(self) -> float:
        return float(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.pinned(), dtype)

    def __bool__(self) -> bool:
        return self != 0

    __add__ = __radd__ = _float_operator("add")
    __mul__ = __rmul__ = _float_operator("multiply")
    __truediv__ = _float_operator("divide")
    __rtruediv__ = _float_operator("divide", swap=True)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if type(other) in _WHOLE or isinstance(other, Real | np.ndarray) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, Symbolic) and abs(exponent) == 0.5:
            root = self.symbols.node("float_sqrt", _as_float(self))
            return root if exponent > 0 else 1 / root
        return (
            math.prod([self] * exponent)
            if exponent in range(5) and type(exponent) is int
            else self.pinned() ** exponent
        )

    def _compare(self, name: str, a: Any, b: Any) -> Any:
        if not (isinstance(a, Real) and isinstance(b, Real)):
            return NotImplemented
        return self.symbols.require("float_" + name, _as_float(a), _as_float(b))

    def __eq__(self, other: Any) -> Any:
        return self is other or self._compare("equal", self, other)

    def __lt__(self, other: Any) -> Any:
        return self._compare("less", self, other)

    def __gt__(self, other: Any) -> Any:
        return self._compare("less", other, self)

    def __le__(self, other: Any) -> Any:
        return _negated(self._compare("less", other, self))

    def __ge__(self, other: Any) -> Any:
        return _negated(self._compare("less", self, other))


def _negated(outcome: Any) -> Any:
    return outcome if outcome is NotImplemented else not outcome


class Ratio(Symbolic):
    """A float that follows from sizes, such as one over the batch size."""

    __slots__ = ()


class Size(Symbolic):
    """A whole number between `low` and `high`. Signatures say `int` for it."""

    __slots__ = ("_products", "_quotients", "_sums", "high", "low", "terms")

    low: int
    high: int
    terms: Terms

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Planning repeats the same few operations many times.
        self._sums: dict[Any, Any] = {}
        self._products: dict[Any, Any] = {}
        self._quotients: dict[Any, Any] = {}

    __index__ = Symbolic.__int__

    def __add__(self, other: Any) -> Any:
        if type(other) not in _WHOLE:
            return self + int(other) if isinstance(other, Integral) else super().__add__(other)
        if (known := self._sums.get(other)) is None:
            terms = dict(self.terms)
            for factors, coefficient in _terms(other).items():
                terms[factors] = terms.get(factors, 0) + coefficient
            known = self._sums[other] = self.symbols.polynomial(
                terms, self.low + lowest(other), self.high + highest(other)
            )
        return known

    def __mul__(self, other: Any) -> Any:
        if type(other) not in _WHOLE:
            return self * int(other) if isinstance(other, Integral) else super().__mul__(other)
        if (known := self._products.get(other)) is None:
            terms: Terms = {}
            for own, a in self.terms.items():
                for others, b in _terms(other).items():
                    factors = tuple(sorted(own + others))
                    terms[factors] = terms.get(factors, 0) + a * b
            bounds = _product_bounds(self.low, self.high, lowest(other), highest(other))
            known = self._products[other] = self.symbols.polynomial(terms, *bounds)
        return known

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Any) -> Any:
        if type(other) not in _WHOLE and not isinstance(other, Integral):
            return self.pinned() // other
        if (known := self._quotients.get(other)) is None:
            known = self._quotients[other] = _floor_divide(self.symbols, self, other)
        return known

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(self.symbols, other, self) if isinstance(other, Integral) else other // self.pinned()

    def __mod__(self, other: Any) -> Any:
        return _remainder(self, other) if isinstance(other, Integral) else self.pinned() % other

    def __rmod__(self, other: Any) -> Any:
        return _remainder(other, self) if isinstance(other, Integral) else other % self.pinned()

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __abs__(self) -> Any:
        return self if self.low >= 0 else larger(cast(int, self), -self)

    def _compare(self, name: str, a: Any, b: Any) -> Any:
        if not (type(a) in _WHOLE and type(b) in _WHOLE):
            if isinstance(a, Integral) and isinstance(b, Integral):
                return self._compare(name, *(x if isinstance(x, Size) else int(x) for x in (a, b)))
            return super()._compare(name, a, b)
        if highest(a) < lowest(b):
            return name == "less"
        if lowest(a) > highest(b) - (name == "less"):
            return False
        if int in (type(a), type(b)):
            return self.symbols.require(name, a, b)
        gap = b - a
        if lowest(gap) > 0 or highest(gap) < (name == "less") or type(gap) is int:
            return lowest(gap) > 0 if name == "less" else same(gap, 0)
        return self.symbols.require(name, a, b)


_WHOLE = (int, Size)
if not TYPE_CHECKING:
    Integral.register(Size)
    Real.register(Ratio)


def _terms(size: int | Size) -> Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _floor_divide(symbols: Symbols, a: Any, b: Any) -> Any:
    """What divides exactly stays a polynomial."""
    a, b = (x if isinstance(x, Size) else int(x) for x in (a, b))
    if b <= 0:
        return -a // -b if b else current(a) // 0
    lead = max(_terms(b), key=_degree)
    quotient, rest, coefficient = 0, a, _terms(b)[lead]
    if not lead:  # a plain number
        quotient = symbols.polynomial({factors: own // b for factors, own in _terms(a).items() if own % b == 0})
        rest = a if same(quotient, 0) else a - quotient * b
    while lead and (
        found := [
            factors
            for factors, own in _terms(rest).items()
            if own and own % coefficient == 0 and Counter(lead) <= Counter(factors)
        ]
    ):
        factors = max(found, key=_degree)
        left = tuple(sorted((Counter(factors) - Counter(lead)).elements()))
        part = symbols.polynomial({left: _terms(rest)[factors] // coefficient})
        quotient, rest = quotient + part, rest - part * b
    if isinstance(b, Size) and not same(rest, 0):
        quotient, rest = 0, a
    corners = [x // max(y, 1) for x in (lowest(rest), highest(rest)) for y in (lowest(b), highest(b))]
    return quotient + symbols.atom("floor_divide", (rest, b), min(corners), max(corners))


def _degree(factors: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    return len(factors), factors[::-1]


def _remainder(a: Any, b: Any) -> Any:
    rest = a - a // b * b
    return rest.symbols.polynomial(rest.terms, 0, highest(b) - 1) if isinstance(rest, Size) and b > 0 else rest


# What follows adds no guard.


def current(number: N) -> N:
    """Its value in the call that is being recorded. Nothing in a program may depend on this."""
    return number.value if isinstance(number, Symbolic) else number


def typical(number: N) -> N:
    return number.typical if isinstance(number, Symbolic) else number


def lowest(size: int | Size) -> int:
    return size.low if isinstance(size, Size) else size


def highest(size: int | Size) -> int:
    return size.high if isinstance(size, Size) else size


def same(a: int, b: int) -> bool:
    """Whether two sizes are equal in every call."""
    return a is b or not (isinstance(a, Size) or isinstance(b, Size) or a != b)


def are_static(sizes: Iterable[int]) -> bool:
    return Size not in map(type, sizes)


def larger(a: int, b: int) -> int:
    return _extreme("maximum", a, b)


def smaller(a: int, b: int) -> int:
    return _extreme("minimum", a, b)


def _extreme(name: str, a: Any, b: Any) -> int:
    choose = _OPERATIONS[name]
    if not (isinstance(a, Size) or isinstance(b, Size)):
        return choose(a, b)
    if highest(a) <= lowest(b) or lowest(a) >= highest(b):
        return b if (highest(a) <= lowest(b)) == (name == "maximum") else a
    if isinstance(a, Size) and isinstance(b, Size) and (lowest(gap := b - a) >= 0 or highest(gap) <= 0):
        return b if (lowest(gap) >= 0) == (name == "maximum") else a  # type: ignore[return-value]
    symbols = (a if isinstance(a, Size) else b).symbols
    return symbols.atom(name, (a, b), choose(lowest(a), lowest(b)), choose(highest(a), highest(b)))


def opaque(size: int) -> int:
    """The same as one atom, which keeps a running total of many sizes short."""
    return size.symbols.atom("identity", (size,), size.low, size.high) if isinstance(size, Size) else size

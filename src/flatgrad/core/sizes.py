"""Symbolic sizes, so that one program serves a range of batch sizes and lengths.

A `Size` computes like the number that it stands for, and remembers how. Where Python branches on one, the outcome
becomes a guard; where Python needs the number itself, the guard pins it. A program holds wherever its guards do.

Choices that affect only speed go by `typical`, which adds no guard. It depends on the range alone, so a result never
depends on which size of the range came first.
"""

from __future__ import annotations

import math
import operator
import random
from collections.abc import Callable, Hashable, Iterable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np

N = TypeVar("N", bound=float)

Number: TypeAlias = "float | Symbolic"
Whole: TypeAlias = "int | Size"

Terms = dict[tuple[int, ...], int]
"""A polynomial: the coefficient of each product of atoms, which are given by their sorted numbers."""

_WIDTH = 4
_FINGERPRINT_BITS = 128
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
        polynomials: Equal ones are one object, which is found by its `Size.fingerprint`.
        memo: Results that planning asks for many times, by their arguments.
    """

    def __init__(self) -> None:
        self.variables: list[Size] = []
        self.guards: dict[Symbolic, bool] = {}
        self.wanted: list[int] = []
        self.atoms: list[Size] = []
        self.polynomials: dict[int, Any] = {}
        self.memo: dict[Hashable, Any] = {}
        self._nodes: dict[Hashable, Any] = {}
        self._points = random.Random(0)

    def release(self) -> None:
        """After the last use for arithmetic. Sizes that nothing else holds are then freed at once."""
        for table in (self.polynomials, self.memo, self._nodes):
            table.clear()

    def variable(self, value: int) -> int:
        """A size that may be anything in `range_of(value)`, which must have more than one."""
        low, high = range_of(value)
        size = self._atom("variable", (), value, max(high // 2, low), low, high)
        self.variables.append(size)
        for test in (self.node("less", low - 1, size), self.node("less", size, high + 1)):
            self.guards[test] = True
        return cast(int, size)

    def require(self, name: str, a: Number, b: Number) -> bool:
        """The outcome of a comparison, which is a guard from now on."""
        test = self.node(name, a, b)
        return self.guards.setdefault(test, bool(test.value))

    def node(self, name: str, *args: Number) -> Ratio:
        """A float, or the outcome of a comparison."""
        if (key := (name, *args)) not in self._nodes:
            self._nodes[key] = Ratio(self, name, args, *_results(name, args))
        return self._nodes[key]

    def atom(self, name: str, args: tuple[Whole, ...], low: int, high: int) -> Any:
        """A whole number that is no polynomial of others, and lies between two bounds."""
        if low == high:
            return low
        if (size := self._nodes.get(key := (name, *args))) is None:
            size = self._nodes[key] = self._atom(name, args, *_results(name, args), low, high)
        return size

    def _atom(self, name: str, args: tuple[Whole, ...], value: int, typical: int, low: int, high: int) -> Size:
        terms: Terms = {(len(self.atoms),): 1}
        point = self._points.getrandbits(_FINGERPRINT_BITS)
        self.atoms.append(size := Size(self, name, args, value, typical, low, high, terms, point))
        return size

    def sum(self, a: Size, factor: int, b: Whole, fingerprint: int) -> Whole:
        """The new polynomial `a * factor + b`."""
        terms = a.terms.copy() if factor == 1 else {atoms: own * factor for atoms, own in a.terms.items()}
        value, typical = a.value * factor, a.typical * factor
        low, high = (a.low * factor, a.high * factor) if factor > 0 else (a.high * factor, a.low * factor)
        if not isinstance(b, Size):
            if constant := terms.pop((), 0) + b:
                terms[()] = constant
            value, typical, low, high = value + b, typical + b, low + b, high + b
        else:
            value, typical, low, high = value + b.value, typical + b.typical, low + b.low, high + b.high
            cancels = False
            for atoms, other in b.terms.items():
                cancels |= (own := terms.pop(atoms, 0)) * other < 0
                if own + other:
                    terms[atoms] = own + other
            if not any(terms):
                return self.polynomials.setdefault(fingerprint, value)
            if cancels:
                least, most = self._bounds(terms)
                low, high = max(low, least), min(high, most)
        return Size(self, "multiply_add", (a, factor, b), value, typical, low, high, terms, fingerprint)

    def product(self, a: Size, b: Size, fingerprint: int) -> Size:
        """The new polynomial `a * b`."""
        terms: Terms = {}
        for atoms, own in a.terms.items():
            for others, other in b.terms.items():
                if total := terms.pop(both := tuple(sorted(atoms + others)), 0) + own * other:
                    terms[both] = total
        value, typical, bounds = a.value * b.value, a.typical * b.typical, _product_bounds(a.low, a.high, b.low, b.high)
        return Size(self, "multiply_add", (a, b, 0), value, typical, *bounds, terms, fingerprint)

    def term(self, coefficient: int, atoms: Iterable[int]) -> int:
        return math.prod(map(self.atoms.__getitem__, atoms)) * coefficient

    def _bounds(self, terms: Terms) -> tuple[int, int]:
        low = high = 0
        for atoms, coefficient in terms.items():
            least = most = coefficient
            for atom in map(self.atoms.__getitem__, atoms):
                least, most = _product_bounds(least, most, atom.low, atom.high)
            low, high = low + least, high + most
        return low, high


def _results(name: str, args: tuple[Any, ...]) -> tuple[Any, Any]:
    operation = _OPERATIONS[name]
    value = operation(*map(current, args))
    try:
        return value, operation(*map(typical, args))
    except (ZeroDivisionError, ValueError):  # the guards need not hold for the typical sizes
        return value, 0


def _product_bounds(a_low: int, a_high: int, b_low: int, b_high: int) -> tuple[int, int]:
    if a_low >= 0 and b_low >= 0:
        return a_low * b_low, a_high * b_high
    corners = a_low * b_low, a_low * b_high, a_high * b_low, a_high * b_high
    return min(corners), max(corners)


def _as_float(number: Real | Number) -> Number:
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


def _with_array(operation: np.ufunc, number: Symbolic, other: object, swap: bool = False) -> np.ndarray:
    if not isinstance(other, np.ndarray):
        return NotImplemented
    return operation(other, number.pinned()) if swap else operation(number.pinned(), other)


class Symbolic:
    """A number that is known when a call binds its sizes.

    Its operators give an int, a float, an array or their symbolic kin, by what they meet, so they are not typed.

    Attributes:
        name, args: The operation that gives it.
        value: What it is in the call that is being recorded.
        typical: What it is in the middle of the sizes' ranges.
    """

    __slots__ = ("args", "name", "symbols", "typical", "value")
    __hash__ = object.__hash__
    __array_priority__ = 1

    def __init__(self, symbols: Symbols, name: str, args: tuple[Number, ...], value: Any, typical: Any) -> None:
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

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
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
        return self + -other if isinstance(other, Real | np.ndarray) else NotImplemented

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

    def _compare(self, name: str, a: Any, b: Any) -> bool:
        if not (isinstance(a, Real) and isinstance(b, Real)):
            return NotImplemented
        return self.symbols.require("float_" + name, _as_float(a), _as_float(b))

    def __eq__(self, other: object) -> bool:
        return self is other or self._compare("equal", self, other)

    def __lt__(self, other: object) -> bool:
        return self._compare("less", self, other)

    def __gt__(self, other: object) -> bool:
        return self._compare("less", other, self)

    def __le__(self, other: object) -> bool:
        return _negated(self._compare("less", other, self))

    def __ge__(self, other: object) -> bool:
        return _negated(self._compare("less", self, other))


def _negated(outcome: bool) -> bool:
    return outcome if outcome is NotImplemented else not outcome


class Ratio(Symbolic):
    """A float that follows from sizes, such as one over the batch size."""

    __slots__ = ()


class Size(Symbolic):
    """A whole number between `low` and `high`. Signatures say `int` for it.

    Attributes:
        fingerprint: The polynomial's value at a random point. Arithmetic on those finds a known result without
            building its terms. Two polynomials of degree d share one with a chance of at most d in 2**128.
    """

    __slots__ = ("fingerprint", "high", "low", "terms")
    __hash__ = object.__hash__

    def __init__(
        self,
        symbols: Symbols,
        name: str,
        args: tuple[Whole, ...],
        value: int,
        typical: int,
        low: int,
        high: int,
        terms: Terms,
        fingerprint: int,
    ) -> None:
        self.symbols, self.name, self.args = symbols, name, args
        self.value, self.typical = value, typical
        self.low, self.high = low, high
        self.terms, self.fingerprint = terms, fingerprint
        symbols.polynomials[fingerprint] = self

    __index__ = Symbolic.__int__

    def within(self, low: int, high: int) -> Size:
        """Take note of bounds that the terms do not show."""
        self.low, self.high = max(self.low, low), min(self.high, high)
        return self

    def __add__(self, other: Any) -> Any:
        if type(other) is int:
            if not other:
                return self
            fingerprint = self.fingerprint + other
        elif type(other) is Size:
            fingerprint = self.fingerprint + other.fingerprint
        else:
            return self + int(other) if isinstance(other, Integral) else super().__add__(other)
        known = self.symbols.polynomials.get(fingerprint)
        return self.symbols.sum(self, 1, other, fingerprint) if known is None else known

    def __sub__(self, other: Any) -> Any:
        if type(other) is Size:
            return other.__rsub__(self)
        return self + -other if type(other) is int else super().__sub__(other)

    def __rsub__(self, other: Any) -> Any:
        if type(other) not in _WHOLE:
            return super().__rsub__(other)
        fingerprint = (other if type(other) is int else other.fingerprint) - self.fingerprint
        known = self.symbols.polynomials.get(fingerprint)
        return self.symbols.sum(self, -1, other, fingerprint) if known is None else known

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            if other in (0, 1):
                return self if other else 0
            known = self.symbols.polynomials.get(fingerprint := self.fingerprint * other)
            return self.symbols.sum(self, other, 0, fingerprint) if known is None else known
        if type(other) is not Size:
            return self * int(other) if isinstance(other, Integral) else super().__mul__(other)
        if (known := self.symbols.polynomials.get(fingerprint := self.fingerprint * other.fingerprint)) is None:
            return self.symbols.product(self, other, fingerprint)
        if len(known.terms) > 1:  # as a sum, it may have come by wider bounds
            known.within(*_product_bounds(self.low, self.high, other.low, other.high))
        return known

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Any) -> Any:
        if type(other) not in _WHOLE:
            return self // int(other) if isinstance(other, Integral) else self.pinned() // other
        if (known := self.symbols.memo.get((self, other))) is None:
            known = self.symbols.memo[self, other] = _floor_divide(self.symbols, self, other)
        return known

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(self.symbols, int(other), self) if isinstance(other, Integral) else other // self.pinned()

    def __mod__(self, other: Any) -> Any:
        is_whole = type(other) in _WHOLE or isinstance(other, Integral)
        return _remainder(self, other) if is_whole else self.pinned() % other

    def __rmod__(self, other: Any) -> Any:
        return _remainder(int(other), self) if isinstance(other, Integral) else other % self.pinned()

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __abs__(self) -> Any:
        return self if self.low >= 0 else larger(cast(int, self), -self)

    def __bool__(self) -> bool:
        return self.low > 0 or self != 0

    def __eq__(self, other: object) -> bool:
        if type(other) is int and not self.low <= other <= self.high:
            return False
        return self is other or self._compare("equal", self, other)

    def __lt__(self, other: object) -> bool:
        if type(other) is int and not self.low < other <= self.high:
            return self.high < other
        return self._compare("less", self, other)

    def __gt__(self, other: object) -> bool:
        if type(other) is int and not self.low <= other < self.high:
            return self.low > other
        return self._compare("less", other, self)

    def _compare(self, name: str, a: Any, b: Any) -> bool:
        if not (type(a) in _WHOLE and type(b) in _WHOLE):
            if isinstance(a, Integral) and isinstance(b, Integral):
                return self._compare(name, *(x if isinstance(x, Size) else int(x) for x in (a, b)))
            return super()._compare(name, a, b)
        a_low, a_high = (a, a) if type(a) is int else (a.low, a.high)
        b_low, b_high = (b, b) if type(b) is int else (b.low, b.high)
        is_less = name == "less"
        if a_high < b_low:
            return is_less
        if a_low > b_high - is_less:
            return False
        if type(a) is type(b):
            gap = b - a
            if lowest(gap) > 0 or highest(gap) < is_less or type(gap) is int:
                return lowest(gap) > 0 if is_less else same(gap, 0)
        return self.symbols.require(name, a, b)


_WHOLE = (int, Size)
if not TYPE_CHECKING:
    Integral.register(Size)
    Real.register(Ratio)


def _terms(size: Whole) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def _floor_divide(symbols: Symbols, a: Whole, b: Whole) -> int:
    """What divides exactly stays a polynomial."""
    if b <= 0:
        return -a // -b if b else lowest(a) // 0
    quotient, rest = _divide_polynomials(symbols, a, b) if isinstance(b, Size) else _divide_terms(symbols, a, b)
    least, most, low, high = lowest(rest), highest(rest), max(lowest(b), 1), max(highest(b), 1)
    bounds = least // (low if least < 0 else high), most // (high if most < 0 else low)
    return quotient + symbols.atom("floor_divide", (rest, b), *bounds)


def _divide_terms(symbols: Symbols, a: Whole, b: int) -> tuple[int, Whole]:
    """The quotient of the terms that `b` divides, and the others."""
    quotient = sum([symbols.term(own // b, atoms) for atoms, own in _terms(a).items() if own % b == 0])
    return quotient, a - quotient * b


def _divide_polynomials(symbols: Symbols, a: Whole, b: Size) -> tuple[int, Whole]:
    """The quotient and 0 if `b` divides `a`; otherwise 0 and `a`."""
    quotient, rest, lead = 0, a, max(b.terms, key=_degree)
    while not same(rest, 0):
        atoms = max(terms := _terms(rest), key=_degree)
        left = list(atoms)
        for atom in lead:
            if atom not in left:
                return 0, a
            left.remove(atom)
        if terms[atoms] % b.terms[lead]:
            return 0, a
        part = symbols.term(terms[atoms] // b.terms[lead], left)
        quotient, rest = quotient + part, rest - part * b
    return quotient, 0


def _degree(factors: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    return len(factors), factors[::-1]


def _remainder(a: Whole, b: Whole) -> Whole:
    rest = a - a // b * b
    return rest.within(0, highest(b) - 1) if isinstance(rest, Size) and b > 0 else rest


# What follows adds no guard.


def current(number: N) -> N:
    """Its value in the call that is being recorded. Nothing in a program may depend on this."""
    return number.value if isinstance(number, Symbolic) else number


def typical(number: N) -> N:
    return number.typical if isinstance(number, Symbolic) else number


def lowest(size: Whole) -> int:
    return size.low if isinstance(size, Size) else size


def highest(size: Whole) -> int:
    return size.high if isinstance(size, Size) else size


def same(a: Whole, b: Whole) -> bool:
    """Whether two sizes are equal in every call."""
    return a is b or not (isinstance(a, Size) or isinstance(b, Size) or a != b)


def are_static(sizes: Iterable[int]) -> bool:
    return Size not in map(type, sizes)


def larger(a: int, b: int) -> int:
    return _extreme(a, b, is_larger=True)


def smaller(a: int, b: int) -> int:
    return _extreme(a, b, is_larger=False)


def _extreme(a: Any, b: Any, *, is_larger: bool) -> int:
    a_low, a_high = (a.low, a.high) if isinstance(a, Size) else (a, a)
    b_low, b_high = (b.low, b.high) if isinstance(b, Size) else (b, b)
    if a_high <= b_low or a_low >= b_high:
        return b if (a_high <= b_low) == is_larger else a
    if type(a) is type(b) and (lowest(gap := b - a) >= 0 or highest(gap) <= 0):
        return b if (lowest(gap) >= 0) == is_larger else a
    symbols, (name, choose) = (
        (a if isinstance(a, Size) else b).symbols,
        ("maximum", max) if is_larger else ("minimum", min),
    )
    return symbols.atom(name, (a, b), choose(a_low, b_low), choose(a_high, b_high))


def divide_up(a: int, b: int) -> int:
    return a if same(b, 1) else (a + (b - 1)) // b


def opaque(size: int) -> int:
    """The same as one atom, which keeps a running total of many sizes short."""
    return size.symbols.atom("identity", (size,), size.low, size.high) if isinstance(size, Size) else size

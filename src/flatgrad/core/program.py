"""The backend seam: the instructions of a step program, and what a backend must do with them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from flatgrad.core.expr import Expr, rewritten, walk
from flatgrad.core.sizes import Symbols
from flatgrad.core.tensor import DeviceArray, Tensor

MAX_PROGRAMS = 1024
"""Of bound shapes in one cache."""
MAX_IDLE_BYTES = 256 << 20
"""What the programs of one cache may take, beside the two latest."""


@dataclass(frozen=True, eq=False)
class Tiling:
    """Marks neighbouring maps and products that share their first `axes` axes, and mix no two positions along them.

    A backend may take one position at a time through all of them. Their scratch is row-major and of one type.
    """

    axes: int


@dataclass(frozen=True, eq=False)
class Instruction:
    """One step of a program. `label` names the layer and phase that it came from, for profiles."""

    label: str = field(default="", kw_only=True)
    tiling: Tiling | None = field(default=None, kw_only=True)

    @property
    def reads(self) -> Sequence[Tensor]:
        return ()

    @property
    def writes(self) -> Sequence[Tensor]:
        return ()

    def with_views(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The same work on changed views."""
        views: dict[str, Any] = {name: change(view) for name, view in vars(self).items() if isinstance(view, Tensor)}
        return replace(self, **views)


class Statement(NamedTuple):
    """Store `value` in `target`, or combine it with what is there.

    A combining target may have axes of size 1, which are reduced, and may overlap itself. `flag` writes 1 wherever
    any value is true and leaves the target alone elsewhere.
    """

    target: Tensor
    value: Expr
    combine: Literal["set", "sum", "max", "flag"] = "set"


@dataclass(frozen=True, eq=False)
class Map(Instruction):
    """Run all statements in one pass over `shape`. At each position, every value is read before any is stored."""

    shape: tuple[int, ...]
    statements: tuple[Statement, ...]

    @cached_property
    def reads(self) -> Sequence[Tensor]:
        return [node for node in walk(s.value for s in self.statements) if isinstance(node, Tensor)]

    @property
    def writes(self) -> Sequence[Tensor]:
        return [statement.target for statement in self.statements]

    def with_views(self, change: Callable[[Tensor], Tensor]) -> Self:
        values = rewritten((s.value for s in self.statements), lambda x: change(x) if isinstance(x, Tensor) else None)
        pairs = zip(self.statements, values, strict=True)
        return replace(self, statements=tuple(Statement(change(s.target), value, s.combine) for s, value in pairs))


@dataclass(frozen=True, eq=False)
class Product(Instruction):
    """`out = a * b` (or `+=`), summed over the axes where `out` has size 1: any matrix product or convolution.

    The three views have the same rank. `out` may overlap itself only when accumulating.

    Attributes:
        cotangent: The operand that is a gradient, if one is. Its zeros may be skipped, whatever they multiply.
    """

    out: Tensor
    a: Tensor
    b: Tensor
    accumulate: bool
    cotangent: Literal["a", "b"] | None = None

    @property
    def swapped(self) -> Product:
        return Product(
            self.out, self.b, self.a, self.accumulate, self.cotangent and ("b" if self.cotangent == "a" else "a")
        )

    @property
    def reads(self) -> Sequence[Tensor]:
        return (self.a, self.b)

    @property
    def writes(self) -> Sequence[Tensor]:
        return (self.out,)


@dataclass(frozen=True, eq=False)
class Lookup(Instruction):
    """`rows = table[indices]`, or with `scatter`, `table[indices] += rows`. Indices are clamped to the table.

    A scatter may `combine` otherwise: with "set", the last of equal indices wins, except on a GPU; "max" passes NaN on.
    """

    rows: Tensor
    table: Tensor
    indices: Tensor
    scatter: bool
    combine: Literal["sum", "set", "max"] = "sum"

    @property
    def reads(self) -> Sequence[Tensor]:
        return (self.rows if self.scatter else self.table, self.indices)

    @property
    def writes(self) -> Sequence[Tensor]:
        return (self.table if self.scatter else self.rows,)


@dataclass(frozen=True, eq=False)
class Sort(Instruction):
    """Fill each row of the row-major `order` with the indices of the first values of that row of `keys`, once sorted.

    Equal keys keep their order, and NaN is the largest.
    """

    order: Tensor
    keys: Tensor
    descending: bool

    @property
    def reads(self) -> Sequence[Tensor]:
        return (self.keys,)

    @property
    def writes(self) -> Sequence[Tensor]:
        return (self.order,)


@dataclass(frozen=True, eq=False)
class CumulativeSum(Instruction):
    """The running totals along the rows of a matrix. Floats add up in float64."""

    totals: Tensor
    values: Tensor

    @property
    def reads(self) -> Sequence[Tensor]:
        return (self.values,)

    @property
    def writes(self) -> Sequence[Tensor]:
        return (self.totals,)


@dataclass(frozen=True, eq=False)
class Random(Instruction):
    """Fill the vector `out` with uniform draws from (0, 1), given a `key` of two whole numbers below 2**24.

    Element i is `((mix(mix(i + key[0] * 256) ^ (key[1] * 256 + salt)) >> 9) + 0.5) / 2**23` in 32-bit arithmetic,
    where `mix` applies `x = (x ^ (x >> shift)) * factor` for each of `MIX_ROUNDS`. All backends draw the same.
    """

    MIX_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))

    out: Tensor
    key: Tensor
    salt: int

    @property
    def reads(self) -> Sequence[Tensor]:
        return (self.key,)

    @property
    def writes(self) -> Sequence[Tensor]:
        return (self.out,)


@dataclass(frozen=True, eq=False)
class Load(Instruction):
    """In step s, fill the row-major `out`, of B rows, with rows s*B to (s+1)*B of the feed named `port`."""

    out: Tensor
    port: str

    @property
    def writes(self) -> Sequence[Tensor]:
        return (self.out,)


@dataclass(frozen=True, eq=False)
class Store(Instruction):
    """In step s, copy the row-major `value`, of B rows, to rows s*B to (s+1)*B of the feed named `port`."""

    value: Tensor
    port: str

    @property
    def reads(self) -> Sequence[Tensor]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Stop(Instruction):
    """End the run here, in the middle of the step, if the single element `flag` is not 0."""

    flag: Tensor

    @property
    def reads(self) -> Sequence[Tensor]:
        return (self.flag,)


@dataclass(frozen=True, eq=False)
class Loop(Instruction):
    """Run `body` `count` times, moving each of its views by its `advance`. Loops do not nest."""

    count: int
    body: tuple[Instruction, ...]

    @property
    def reads(self) -> Sequence[Tensor]:
        return [tensor for instruction in self.body for tensor in instruction.reads]

    @property
    def writes(self) -> Sequence[Tensor]:
        return [tensor for instruction in self.body for tensor in instruction.writes]

    def with_views(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, body=tuple(instruction.with_views(change) for instruction in self.body))


class Feed(NamedTuple):
    """Row-major rows for a port, in the type of its tensor. A `Load` visits them in `order`, if that is given."""

    rows: DeviceArray
    order: np.ndarray | None = None


class Program(Protocol):
    """Instructions that are ready to be replayed."""

    nbytes: int
    """The memory that the program keeps."""

    steps_at_once: int
    """How many steps it works on side by side."""

    def bind(self, sizes: Sequence[int]) -> Program | None:
        """The same work for other values of its symbolic sizes, or None if a guard fails. Both share their memory."""
        return None

    def resolve(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Their values in this program. Those that are symbolic must have been among `Symbols.wanted`."""
        return tuple(sizes)

    def call(self, addresses: Sequence[int]) -> int:
        """One step, given the address of each `Argument`. Nothing is checked."""
        raise NotImplementedError

    def run(self, steps: int = 1, feeds: Mapping[str, Feed] = ...) -> int:
        """Run up to `steps` times, and return how many ran to their end without a `Stop`."""

    def run_once(self, arrays: Mapping[str, DeviceArray]) -> int:
        """One step, given exactly its rows for each port. A backend may know a way with less overhead."""
        return self.run(1, {port: Feed(rows) for port, rows in arrays.items()})


class Backend(Protocol):
    """Owns memory on one device, and turns instructions into programs."""

    dtype: np.dtype
    """The float type of whatever asks for no other."""

    binds_per_call: bool
    """Whether its programs take symbolic sizes and arguments."""

    shares_out_steps: bool
    """Whether threads take whole steps of an `independent` program, so that many small ones run fastest."""

    runs_tiles: bool
    """Whether it gains from a `Tiling`."""

    trades_products: bool
    """Whether more additions for fewer multiplications are a gain, in time and at no cost in accuracy."""

    def vector(self, values: np.ndarray) -> DeviceArray:
        """The backend's form of a row-major array. On the CPU this is `values` itself."""

    def view(self, tensor: Tensor) -> DeviceArray:
        """A live array for a tensor whose storage has an array."""

    def to_numpy(self, array: DeviceArray) -> np.ndarray:
        """The values of a backend's array on the host, without a copy where possible."""

    def compile(
        self, instructions: Sequence[Instruction], *, independent: bool = False, symbols: Symbols | None = None
    ) -> Program:
        """The program, bound to the sizes with which it was recorded.

        `independent` steps leave nothing behind but stores and flags, so they may run in any order, or at once.
        """

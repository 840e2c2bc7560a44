"""Formulas as straight-line code, which both PyTorch calls and Triton kernels are made from."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from flatgrad.core.dtypes import COMPARISONS, DTYPES, LOGIC, integer_nodes, widest_float
from flatgrad.core.expr import Call, Constant, Expr, walk
from flatgrad.core.program import Map
from flatgrad.core.tensor import Tensor

ValueKind = Literal["truth", "number", "integer"]


class Operation(NamedTuple):
    """A primitive, or a conversion to a `ValueKind`, applied to earlier values."""

    name: str
    args: tuple[int, ...]


class Code:
    """The values that a `Map` needs, numbered: first `leaves`, then the result of each of `operations`.

    Attributes:
        dtype: The float type of its numbers.
        integers: The constants and primitives that compute on integers.
        results: The value of each statement: a truth value for a flag, otherwise of its target's kind.
    """

    def __init__(self, instruction: Map, default: np.dtype) -> None:
        nodes = list(walk(statement.value for statement in instruction.statements))
        self.dtype = widest_float((*nodes, *instruction.writes), default)
        self.integers = integer_nodes(nodes, (statement[:2] for statement in instruction.statements), default)
        self.leaves = [node for node in nodes if isinstance(node, Tensor | Constant)]
        self.operations: list[Operation] = []
        self._places: dict[Expr, dict[ValueKind | None, int]] = {
            leaf: {self._kind(leaf): i} for i, leaf in enumerate(self.leaves)
        }
        for node in nodes:
            if isinstance(node, Call):
                kind: ValueKind = "integer" if node in self.integers else "number"
                kinds = ["truth" if node.name in LOGIC or (node.name, i) == ("where", 0) else kind for i in range(3)]
                if node.name in DTYPES:
                    args = [next(iter(self._places[node.args[0]].values()))]
                else:
                    args = [self._place(arg, own) for arg, own in zip(node.args, kinds, strict=False)]
                own = None if node.name in DTYPES else "truth" if node.name in COMPARISONS | LOGIC else kind
                self._places[node] = {own: self._append(node.name, args)}
        self.results = [
            self._place(value, "truth" if combine == "flag" else _kind_of(target.dtype))
            for target, value, combine in instruction.statements
        ]

    def _kind(self, leaf: Tensor | Constant) -> ValueKind | None:
        """None for a type that must be widened first."""
        if isinstance(leaf, Constant):
            return "integer" if leaf in self.integers else "number"
        return _kind_of(leaf.dtype) if leaf.dtype in (self.dtype, np.int64, np.bool_) else None

    def _append(self, name: str, args: Iterable[int]) -> int:
        self.operations.append(Operation(name, tuple(args)))
        return len(self.leaves) + len(self.operations) - 1

    def _place(self, node: Expr, kind: ValueKind) -> int:
        if kind not in (places := self._places[node]):
            places[kind] = self._append(kind, [next(iter(places.values()))])
        return places[kind]


def _kind_of(dtype: np.dtype) -> ValueKind:
    return "number" if dtype.kind == "f" else "truth" if dtype.kind == "b" else "integer"


def padded(tensor: Tensor, ndim: int) -> Tensor:
    """With leading axes of size 1, as broadcasting adds them."""
    return tensor[(None,) * (ndim - tensor.ndim)] if ndim > tensor.ndim else tensor


def reduced_axes(target: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of a `Map` along which a statement combines values."""
    return tuple(axis for axis, size in enumerate(padded(target, len(shape)).shape) if size < shape[axis])

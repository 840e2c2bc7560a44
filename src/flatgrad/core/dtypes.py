"""The types of formulas. They are promoted as in PyTorch: from bool to integers to floats, and then by width.

A plain number is weak: it takes the type of the tensor that it meets. So do truth values in arithmetic.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.core.expr import Call, Constant, Expr, Operand, walk
from flatgrad.core.sizes import Size
from flatgrad.core.tensor import Tensor

DTYPES = {name: np.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")}
"""What a storage may hold. Each name is also the primitive that converts to it."""
BOOL, INT64 = DTYPES["bool"], DTYPES["int64"]

COMPARISONS = {"less", "less_equal", "equal"}
LOGIC = {"logical_and", "logical_or", "logical_not"}
INTEGER_ONLY = {"floor_divide", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"}
"""Primitives that take integers. `floor_divide` by 0 gives 0."""
_EXACT = {"add", "subtract", "multiply", "negative", "abs", "floor", "identity", "maximum", "minimum", "where"}
"""Primitives that keep integers. All others compute in floats."""

_Type: TypeAlias = np.dtype | type[int] | type[float]
"""`int` and `float` are the weak ones."""


def cast(x: Operand, dtype: DTypeLike) -> Expr:
    """Floats become integers by truncation. Integers are computed in 64 bits, and wrap when they are cast or stored."""
    return Call(np.dtype(dtype).name, x)


def lowest_value(dtype: np.dtype) -> float:
    """What a maximum starts from."""
    return -np.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else np.iinfo(dtype).min


def dtype_of(value: Expr, default: np.dtype) -> np.dtype:
    """The type to store a formula in. Weak results and those of tests take the `default` float type."""
    if isinstance(value := value.formula, Tensor):
        return value.dtype
    nodes = list(walk([value]))
    if _is_plain(nodes, default):
        return default
    found = _types(nodes)[0][value]
    is_test = isinstance(value, Call) and value.name in COMPARISONS | LOGIC
    return found if isinstance(found, np.dtype) and not is_test else default


def widest_float(nodes: Iterable[Expr], default: np.dtype) -> np.dtype:
    """What a pass over these tensors and primitives computes its floats in."""
    named = (node.dtype if isinstance(node, Tensor) else DTYPES.get(getattr(node, "name", "")) for node in nodes)
    return max((each for each in named if each is not None and each.kind == "f"), default=default, key=_width)


def integer_nodes(nodes: Sequence[Expr], results: Iterable[tuple[Tensor, Expr]], default: np.dtype) -> set[Expr]:
    """Of a `walk` through formulas that are stored in tensors, the constants and primitives that work on integers."""
    wanted = {value for target, value in results if target.dtype.kind != "f"}
    if not wanted and _is_plain(nodes, default):
        return set()
    types, operands = _types(nodes)
    integers = set()
    for node in reversed(nodes):
        own = operands.get(node, types[node])
        if _rank(own) == 1 and (own is not int or node in wanted) and not isinstance(node, Tensor):
            integers.add(node)
            wanted.update(getattr(node, "args", ()))
    return integers


def _is_plain(nodes: Iterable[Expr], default: np.dtype) -> bool:
    return all(
        node.dtype == default if isinstance(node, Tensor) else getattr(node, "name", "") not in _TYPED for node in nodes
    )


_TYPED = {*DTYPES, *INTEGER_ONLY}


def _types(nodes: Iterable[Expr]) -> tuple[dict[Expr, _Type], dict[Expr, _Type]]:
    """The type of each node, and for comparisons and casts, that in which they take their arguments."""
    types: dict[Expr, _Type] = {}
    operands: dict[Expr, _Type] = {}
    for node in nodes:
        if isinstance(node, Tensor):
            types[node] = node.dtype
        elif isinstance(node, Constant):
            types[node] = int if isinstance(node.value, int | Size) else float
        elif isinstance(node, Call):
            given = [types[arg] for arg in (node.args[1:] if node.name == "where" else node.args)]
            if node.name in DTYPES:
                types[node] = DTYPES[node.name]
            elif node.name in LOGIC:
                types[node] = BOOL
            elif node.name in COMPARISONS:
                types[node], operands[node] = BOOL, _promoted(given)
            elif node.name in INTEGER_ONLY:
                types[node] = found if isinstance(found := _promoted(given), np.dtype) and _rank(found) == 1 else INT64
            else:
                types[node] = _promoted(given if node.name in _EXACT else [*given, float])
    return types, operands


def _promoted(types: Sequence[_Type]) -> _Type:
    rank = max(1, *map(_rank, types))
    strong = [each for each in types if isinstance(each, np.dtype) and _rank(each) == rank]
    return np.result_type(*strong) if strong else int if rank == 1 else float


def _rank(kind: _Type) -> int:
    if isinstance(kind, np.dtype):
        return {"b": 0, "f": 2}.get(kind.kind, 1)
    return 1 if kind is int else 2


def _width(dtype: np.dtype) -> int:
    return dtype.itemsize

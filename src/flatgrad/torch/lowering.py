"""Turns a traced graph into instructions. Element-wise operators stay formulas until something needs a tensor."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils._pytree import tree_leaves

from flatgrad.core.aliasing import collapsed
from flatgrad.core.dtypes import COMPARISONS, DTYPES, INT64, LOGIC, cast
from flatgrad.core.expr import Call, Constant, Expr, Operand, as_expr, stop_gradient, walk
from flatgrad.core.recorder import shape_of
from flatgrad.core.sizes import Symbolic, are_static, highest, same, typical
from flatgrad.core.step import Step
from flatgrad.core.tensor import Tensor, largest
from flatgrad.errors import DataError, FlatgradError, UnsupportedError
from flatgrad.torch.fusion import fuse_cross_entropy
from flatgrad.torch.graph import AtenCall, Backward, Value, with_instances
from flatgrad.torch.recording import refusal

Operands = Literal["formulas", "shaped formulas", "tensors"]
"""What a lowering is given. Formulas may be plain numbers; shaped ones have the operand's shape."""

_LONGEST_FORMULA = 40
_FREE = {"identity", *DTYPES}
_EFFECTS = ("assume", "_assert_async", "_assert_scalar", "_linalg_check_errors")


class Rule(NamedTuple):
    lower: Callable[..., Any]
    takes: Operands
    is_random: bool


LOWERINGS: dict[str, Rule] = {}
"""By the name of an ATen operator. Each takes the `Lowering` and then the operator's own arguments."""

REWRITES: dict[str, Callable[..., Any]] = {}
"""Decompositions of our own, in PyTorch's operators. One may return NotImplemented."""


def lowers(names: str, takes: Operands = "tensors", *, is_random: bool = False) -> Callable[[Any], Any]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS.update(dict.fromkeys(names.split(), Rule(function, takes, is_random)))
        return function

    return register


def rewrites(names: str) -> Callable[[Any], Any]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def numpy_type(dtype: torch.dtype) -> np.dtype:
    if (found := DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise UnsupportedError(
            f'A compiled step has no tensors of {dtype}. Use float32, and for 16-bit products precision="mixed".'
        )
    return found


class Lowering:
    """The state of one graph's lowering. Each of its `values` has the type that it has in PyTorch.

    Args:
        random_key: Two whole numbers below 2**24, from which all draws of a call follow.

    Attributes:
        node: The operator at hand.
    """

    node = AtenCall("input", (), {}, [], "the start of the function")
    has_inner_gradients: bool

    def __init__(self, step: Step, random_key: Tensor) -> None:
        self.step, self.ops = step, step.ops
        self.values: dict[Value, Expr] = {}
        self._random_key = random_key
        self._checked: set[Hashable] = set()
        self._uses: Counter[Value] = Counter()

    @property
    def result(self) -> Value:
        return next(filter(None, self.node.results))

    @property
    def dtype(self) -> np.dtype:
        """That of the result."""
        return numpy_type(self.result.dtype)

    def needed(self, nodes: Sequence[AtenCall], wanted: Iterable[Value | None]) -> list[AtenCall]:
        """The nodes that the `wanted` values depend on."""
        self._uses.update(filter(None, wanted))
        self.has_inner_gradients = any(node.name == "grad" for node in nodes)
        return fuse_cross_entropy(self._needed(nodes), self._uses)

    def _needed(self, nodes: Sequence[AtenCall]) -> list[AtenCall]:
        needed = []
        for node in reversed(nodes):
            if node.name in _EFFECTS or any(self._uses[value] for value in filter(None, node.results)):
                needed.append(node)
                self._uses.update(node.inputs)
                if node.args and isinstance(backward := node.args[-1], Backward):
                    self._uses.update(filter(None, backward.shares * 2))
                    backward.nodes = self._needed(backward.nodes)
        return needed[::-1]

    def lower(self, nodes: Sequence[AtenCall]) -> None:
        for node in nodes:
            self.node, rule, start = node, LOWERINGS[node.name], len(self.ops.tape)
            self.ops.label = f"{node.name} forward"
            try:
                args, kwargs = with_instances(Value, partial(self.operand, takes=rule.takes), (node.args, node.kwargs))
                dtypes = {value: numpy_type(value.dtype) for value in filter(None, node.results)}
                results = tree_leaves(rule.lower(self, *args, **kwargs))
            except FlatgradError as error:
                raise refusal(f"this use of aten.{node.name}", str(error), node.place) from None
            if node.is_frozen:
                made = {view.storage for each in self.ops.tape[start:] for view in each.writes}
                del self.ops.tape[start:]
                results = [y if isinstance(y, Tensor) and y.storage in made else _stopped(y) for y in results]
            for value, result in zip(node.results, results, strict=False):
                if value is not None and self._uses[value] and math.prod(value.shape):
                    if result is None:
                        raise refusal(f"an inner result of aten.{node.name}", "Use its first result only.", node.place)
                    self.values[value] = self._settled(self.converted(result, dtypes[value]), value)

    def _settled(self, result: Expr, value: Value) -> Expr:
        if value.is_variable:
            return self.copy(result, value.shape, numpy_type(value.dtype))
        if isinstance(result, Constant) or value.is_inlined:
            return result
        length = sum(isinstance(part, Call) and part.name not in _FREE for part in walk([result]))
        if length > (1 if self._uses[value] > 1 else _LONGEST_FORMULA) or shape_of(result) != value.shape:
            return self.hold(result, numpy_type(value.dtype)).broadcast_to(value.shape)
        return result

    def operand(self, value: Value, takes: Operands = "tensors") -> Expr:
        if value not in self.values:
            self.values[value] = self._constant(value)
        result, dtype = self.values[value], numpy_type(value.dtype)
        if isinstance(result, Constant):
            return result if takes == "formulas" else self.hold(result, dtype).broadcast_to(value.shape)
        is_broadcast = takes == "formulas" and any(
            y and typical(math.prod(y.shape)) > typical(math.prod(value.shape)) for y in self.node.results
        )
        if takes == "tensors" or is_broadcast:
            result = self.hold(result, dtype)
            if not self.node.is_frozen and self.ops.rounds is None:
                self.values[value] = result
        return self.hold(result, np.float32) if takes == "formulas" and self._yields_to_float32(value) else result

    def _yields_to_float32(self, value: Value) -> bool:
        """A single float64 counts as a plain number. Unless it is rounded first, the whole pass runs in float64."""
        if value.shape or value.dtype != torch.float64:
            return False
        types = {each.dtype for each in self.node.inputs if each.shape}
        return torch.float32 in types and torch.float64 not in types

    def _constant(self, value: Value) -> Expr:
        if not math.prod(value.shape):
            return self.ops.constant(0, numpy_type(value.dtype)).broadcast_to(value.shape)
        assert value.constant is not None
        dtype, numbers = numpy_type(value.dtype), value.constant.numpy(force=True)
        if (numbers == numbers.flat[0]).all():
            return Constant(numbers.flat[0].item())
        return self.ops.constant(numbers, dtype)

    # For the lowerings

    def is_used(self, value: Value | None) -> bool:
        return value is not None and self._uses[value] > 0

    def converted(self, value: Operand, dtype: DTypeLike) -> Expr:
        """A formula of this type. A test counts as a bool, and arithmetic on narrow integers wraps."""
        value, dtype = as_expr(value), np.dtype(dtype)
        if isinstance(value, Constant):
            if isinstance(value.value, Symbolic):
                return Constant(value.value * 1.0) if dtype.kind == "f" else value
            with np.errstate(all="ignore"):
                number: Any = np.array(value.value).astype(dtype).item()
            return Constant(number)
        if isinstance(value, Call) and dtype.kind != "f" and value.name != dtype.name:
            if dtype.kind == "b" and value.name in COMPARISONS | LOGIC:
                return value
            if dtype.itemsize < 8:
                return cast(value, dtype)
        return value if self.ops.dtype_of(value) == dtype else cast(value, dtype)

    def hold(self, value: Operand, dtype: DTypeLike | None = None) -> Tensor:
        """The formula's values as a tensor, by default of its own type."""
        value = as_expr(value)
        if isinstance(value, Constant):
            return self.ops.constant(value.value, dtype)
        if isinstance(value, Tensor) and (dtype is None or value.dtype == dtype):
            return value
        return self.copy(value, shape_of(value), dtype)

    def copy(self, value: Expr, shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
        return self.ops.assign(self.empty_like(value, shape, dtype), value)

    def empty(self, shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
        """Scratch of the result's type."""
        return self.ops.empty(shape, order, self.dtype)

    def empty_like(self, value: Expr, shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
        """In the order of the formula's largest tensor, or else row-major as in PyTorch."""
        model = largest(x for x in walk([value]) if isinstance(x, Tensor) and x.ndim == len(shape) and not x.overlaps)
        is_whole = model is not None and all(n > 1 or size == 1 for n, size in zip(model.shape, shape, strict=True))
        order = model.order if model is not None and is_whole else None
        return self.ops.empty(shape, order, self.ops.dtype_of(value) if dtype is None else dtype)

    def forbid(self, violation: Expr, message: str) -> None:
        self.step.forbid(violation, DataError, f"In aten.{self.node.name} at {self.node.place}, {message}")

    def check_index(self, index: Tensor, size: int, *, wraps: bool = False) -> None:
        """A graph network uses the same indices many times, and they are checked once."""
        index, low = collapsed(index), -size if wraps else 0
        moves = tuple((count, stride) for count, stride in zip(index.shape, index.strides, strict=True) if stride)
        if (key := (index.storage, index.offset, moves, low, size)) not in self._checked:
            self._checked.add(key)
            bounds = f"{low} to {size - 1}" if are_static([size]) else "its axis"
            self.forbid((index < low) | (index >= size), f"an index lies outside {bounds}.")

    def positions(self, shape: Sequence[int], axis: int, dtype: DTypeLike = INT64) -> Tensor:
        """Each element's index along an axis, shaped to broadcast."""
        sizes = (n if i == axis % len(shape) else 1 for i, n in enumerate(shape))
        return self.ops.arange(shape[axis], dtype).reshape(*sizes)

    def counting_type(self, count: int) -> np.dtype:
        """One that holds the numbers up to `count`. Beside other floats, floats are the fastest."""
        return self.ops.backend.dtype if highest(count) <= 2**24 else INT64

    def is_zero(self, value: Value) -> bool:
        """Whether an operand is known to be all zeros."""
        return isinstance(held := self.values[value], Constant) and same(held.value, 0)

    def uniform(self, shape: Sequence[int] | None = None, like: Expr | None = None) -> Tensor:
        """Draws from (0, 1) with 23 random bits, by default in the result's shape."""
        shape, dtype = self.result.shape if shape is None else shape, self.dtype if self.dtype.kind == "f" else "f4"
        out = self.ops.empty(shape, dtype=dtype) if like is None else self.empty_like(like, shape, dtype)
        return self.ops.random(out, self._random_key, next(self.step.salts))


def _stopped(result: Any) -> Any:
    return stop_gradient(result) if isinstance(result, Expr) else result

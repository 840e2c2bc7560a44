"""The operations of `Ops` that write into no buffer, as ONNX's operators."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.core.expr import Call, Constant, Expr, Operand, Sloped, as_expr, walk
from flatgrad.core.ops import Step, as_tuple, packed_like, stepped
from flatgrad.core.window import Window
from flatgrad.formats.export.values import FLOAT, INT64, Size, Value

_ARITHMETIC = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg"}
_ARITHMETIC |= {"maximum": "Max", "minimum": "Min"}
"""The primitives whose operators do not just have the same name with a capital."""
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_not": "Not"}

Margins = Sequence[tuple[Size, Size]]

Round = Callable[[list[Value], list[Value]], list[Value]]
"""From the states and one step of each series to the next states and the outputs."""


class Builder(ABC):
    """Applies operators. See `Ops` for what the methods of the same names do."""

    has_peepholes: bool
    """Whether its LSTM operator takes peephole weights."""

    @abstractmethod
    def apply(self, name: str, inputs: list[Any], attributes: dict[str, Any], shape: Sequence[Size] | None) -> Any:
        """The handle of an operator's result. Inputs are handles, lists of sizes, or None."""

    @abstractmethod
    def shape_of(self, handle: Any) -> tuple[Size, ...]: ...

    @abstractmethod
    def constant(self, values: ArrayLike) -> Value: ...

    @abstractmethod
    def repeat_round(self, run: Round, states: Sequence[Value], series: Sequence[Value]) -> list[Value]:
        """Go along axis 0 of the series. Gives the last states, and then each output stacked."""

    def op(self, name: str, *inputs: Any, shape: Sequence[Size] | None = None, **attributes: Any) -> Value:
        """ONNX's operator `name`. `shape` states the result's, where that cannot be told from the inputs' shapes."""
        handles = [self._computed([item])[0].handle if isinstance(item, Expr) else item for item in inputs]
        return Value(self, self.apply(name, handles, attributes, shape))

    def forbid(self, violation: Expr, message: str) -> None:  # noqa: B027
        """Make a run fail if any element of `violation` is true. PyTorch's operators make their own checks."""

    # Formulas

    def compute(self, value: Operand) -> Value:
        return self._number(self._computed([as_expr(value)])[0])

    def _computed(self, formulas: Sequence[Expr]) -> list[Value]:
        values: dict[Expr, Any] = {}
        for node in walk(formulas):
            if isinstance(node, Sloped):
                value = values[node.args[0]]
                values[node] = value if node.slopes else self.op("Detach", self._number(value))
            elif isinstance(node, Call):
                values[node] = self._primitive(node.name, *(values[arg] for arg in node.args))
            else:
                values[node] = self.constant(node.value) if isinstance(node, Constant) else node
        return [values[formula.formula] for formula in formulas]

    def _primitive(self, name: str, *args: Value) -> Value:
        if name == "where":
            return self.op("Where", self._truth(args[0]), *map(self._number, args[1:]))
        if name in _LOGIC:
            result = self.op(_LOGIC[name], *map(self._truth, args))
        else:
            result = self.op((_ARITHMETIC | _COMPARISONS).get(name, name.capitalize()), *map(self._number, args))
        result.is_truth = name in _LOGIC | _COMPARISONS
        return result

    def _number(self, value: Value) -> Value:
        return self.op("Cast", value, to=FLOAT) if value.is_truth else value

    def _truth(self, value: Value) -> Value:
        return value if value.is_truth else self.op("Not", self.op("Equal", value, self.constant(0)))

    def sum(self, value: Expr, axis: Any = None) -> Value:
        return self._reduce("ReduceSum", self.compute(value), axis)

    def max(self, value: Expr, axis: Any = None) -> Value:
        return self._reduce("ReduceMax", self.compute(value), axis)

    def _reduce(self, name: str, x: Value, axis: Any) -> Value:
        return self.op(name, x, list(range(x.ndim)) if axis is None else np.atleast_1d(axis).tolist())

    def softmax(self, z: Expr, axis: int = 1) -> Value:
        return self.op("Softmax", self.compute(z), axis=axis)

    # Arrays

    def zeros(self, *shape: Size) -> Value:
        return self.constant(0).broadcast_to(shape)

    def arange(self, count: Size) -> Value:
        return self.compute(self.op("CumSum", self.constant(1).broadcast_to([count]), 0, shape=[count]) - 1)

    def arrange(self, value: Expr, order: object = None) -> Value:
        return self.compute(value)

    def reshape(self, x: Expr, *shape: Size) -> Value:
        return self.compute(x).reshape(*shape)

    def concat(self, values: Sequence[Expr], axis: int = 1) -> Value:
        return self.op("Concat", *map(self.compute, values), axis=axis)

    def take(self, table: Value, indices: Value) -> Value:
        return self.op("Gather", table, self.op("Cast", indices, to=INT64))

    def scatter(self, rows: Value, indices: Value, count: Size) -> Value:
        places = self.op("Cast", indices, to=INT64)[:, None].broadcast_to(rows.shape)
        return self.op("ScatterElements", self.zeros(count, rows.shape[1]), places, rows, reduction="add")

    def scan(self, step: Step, state: Any, xs: Any) -> tuple[Any, Any]:
        outputs = []

        def run(olds: list[Value], items: list[Value]) -> list[Value]:
            news, y = stepped(step, packed_like(state, olds), packed_like(xs, items))
            outputs.append(y)
            return list(map(self._number, self._computed([*news, *map(as_expr, as_tuple(y))])))

        states = list(map(self.compute, as_tuple(state)))
        results = self.repeat_round(run, states, [self.compute(x).moveaxis(-1, 0) for x in as_tuple(xs)])
        ys = [y.moveaxis(0, -1) for y in results[len(states) :]]
        return packed_like(state, results[: len(states)]), packed_like(outputs[0], ys)

    # Products

    def matmul(self, a: Expr, b: Expr) -> Value:
        return self.op("MatMul", a, b)

    def add_product(self, total: Expr, a: Expr, b: Expr) -> Value:
        return self.compute(total + self.matmul(a, b))

    def einsum(self, spec: str, a: Expr, b: Expr) -> Value:
        """As MatMul where that takes transposes alone: every runtime has a fast one, and some have no Einsum."""
        a, b = self.compute(a), self.compute(b)
        if spec == "ni...,io->no...":
            return self.matmul(a.moveaxis(1, -1), b).moveaxis(-1, 1)
        left, right, out = spec.replace("->", ",").split(",")
        batch = [name for name in out if name in left and name in right]
        row, inner, column = (
            [name for name in term if name not in absent]
            for term, absent in ((left, right), (left, out), (right, left))
        )
        if "." in spec or not len(row) == len(inner) == len(column) == 1 or not {*row, *column} <= set(out):
            return self.op("Einsum", a, b, equation=spec)
        product = self.matmul(
            a.transpose(*map(left.index, batch + row + inner)), b.transpose(*map(right.index, batch + inner + column))
        )
        return product.transpose(*map((batch + row + column).index, out))

    # Windows

    def pad(self, value: Expr, margins: Margins, fill: float = 0) -> Value:
        x = self.compute(value)
        if all(before == after == 0 for before, after in margins):
            return x
        every = [(0, 0)] * (x.ndim - len(margins)) + list(margins)
        shape = [size + before + after for size, (before, after) in zip(x.shape, every, strict=True)]
        return self.op("Pad", x, _pads(every), self.constant(fill), shape=shape)

    def repeat(self, value: Expr, factors: Sequence[int]) -> Value:
        x = self.compute(value)
        scales = np.array([1] * (x.ndim - len(factors)) + list(factors), np.float32)
        return self.op("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def pool(self, value: Expr, window: Window, how: str) -> Value:
        x = self.compute(value)
        if how == "mean" and max(window.dilation) > 1:
            filters = self.constant(np.full((x.shape[1], 1, *window.kernel), 1 / window.taps))
            return self.convolve(x, filters, window, x.shape[1])
        padded = self.pad(x, window.margins(x.shape[2:]), -math.inf if how == "max" else 0)
        if how == "max":
            return self.op("MaxPool", padded, **_moves(window))
        return self.op("AveragePool", padded, kernel_shape=list(window.kernel), strides=list(window.stride))

    def convolve(self, value: Expr, filters: Value, window: Window, groups: int = 1) -> Value:
        x = self.compute(value)
        margins: Margins = window.margins(x.shape[2:])
        if not all(isinstance(size, int) and size >= 0 for size in _pads(margins)):
            x, margins = self.pad(x, margins), [(0, 0)] * window.rank
        return self.op("Conv", x, filters, pads=_pads(margins), group=groups, **_moves(window))

    def deconvolve(self, value: Expr, filters: Value, window: Window, groups: int = 1) -> Value:
        whole = self.op("ConvTranspose", self.compute(value), filters, group=groups, **_moves(window))
        return self.pad(whole, [(-before, -after) for before, after in window.transposed_margins])


def _pads(margins: Margins) -> list[Size]:
    return [margin[side] for side in (0, 1) for margin in margins]


def _moves(window: Window) -> dict[str, Any]:
    return {"kernel_shape": list(window.kernel), "strides": list(window.stride), "dilations": list(window.dilation)}

"""The operations of `Ops` that write into no buffer, as ONNX's operators."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.core.expr import Call, Constant, Expr, Operand, Sloped, as_expr, walk
from flatgrad.core.ops import ScanStep, as_tuple, packed_like, stepped
from flatgrad.core.window import Window
from flatgrad.formats.export.values import FLOAT, INT64, Dimension, ExportedArray

_ARITHMETIC = {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg"}
_ARITHMETIC |= {"maximum": "Max", "minimum": "Min"}
"""The primitives whose operators do not just have the same name with a capital."""
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_not": "Not"}

OpenMargins = Sequence[tuple[Dimension, Dimension]]

ScanBody = Callable[[list[ExportedArray], list[ExportedArray]], list[ExportedArray]]
"""From the states and one step of each series to the next states and the outputs."""


class Builder(ABC):
    """Applies operators. See `Ops` for what the methods of the same names do."""

    has_peepholes: bool
    """Whether its LSTM operator takes peephole weights."""

    @abstractmethod
    def apply(self, name: str, inputs: list[Any], attributes: dict[str, Any], shape: Sequence[Dimension] | None) -> Any:
        """The handle of an operator's result. Inputs are handles, lists of sizes, or None."""

    @abstractmethod
    def shape_of(self, handle: Any) -> tuple[Dimension, ...]: ...

    @abstractmethod
    def constant(self, values: ArrayLike) -> ExportedArray: ...

    @abstractmethod
    def integer(self, value: int) -> ExportedArray: ...

    @abstractmethod
    def is_integer(self, value: ExportedArray) -> bool: ...

    @abstractmethod
    def repeat_round(
        self, run: ScanBody, states: Sequence[ExportedArray], series: Sequence[ExportedArray]
    ) -> list[ExportedArray]:
        """Go along axis 0 of the series. Gives the last states, and then each output stacked."""

    def op(self, name: str, *inputs: Any, shape: Sequence[Dimension] | None = None, **attributes: Any) -> ExportedArray:
        """ONNX's operator `name`. `shape` states the result's, where that cannot be told from the inputs' shapes."""
        handles = [self._computed([item])[0].handle if isinstance(item, Expr) else item for item in inputs]
        return ExportedArray(self, self.apply(name, handles, attributes, shape))

    def forbid(self, violation: Expr, message: str) -> None:  # noqa: B027
        """Make a run fail if any element of `violation` is true. PyTorch's operators make their own checks."""

    # Formulas

    def compute(self, value: Operand) -> ExportedArray:
        return self._number(self._computed([as_expr(value)])[0])

    def _computed(self, formulas: Sequence[Expr]) -> list[ExportedArray]:
        values: dict[Expr, Any] = {}
        for node in walk(formulas):
            if isinstance(node, Sloped):
                value = values[node.args[0]]
                values[node] = value if node.slopes else self.op("Detach", self._number(value))
            elif isinstance(node, Call):
                values[node] = self._primitive(node.name, *self._of_one_type(node, [values[arg] for arg in node.args]))
            else:
                values[node] = self.constant(node.value) if isinstance(node, Constant) else node
        return [values[formula.formula] for formula in formulas]

    def _of_one_type(self, node: Call, args: list[ExportedArray]) -> list[ExportedArray]:
        """Indices stay integers where they are compared with whole numbers, or replaced by them."""
        first = int(node.name == "where")
        if not any(map(self.is_integer, args[first:])):
            return args
        exact = [
            self.integer(part.value) if isinstance(part, Constant) and isinstance(part.value, int) else value
            for part, value in zip(node.args[first:], args[first:], strict=True)
        ]
        stays = (first or node.name in _COMPARISONS) and all(map(self.is_integer, exact))
        return [*args[:first], *(exact if stays else map(self.as_floats, args[first:]))]

    def as_floats(self, value: ExportedArray) -> ExportedArray:
        return self.op("Cast", value, to=FLOAT) if self.is_integer(value) else value

    def _primitive(self, name: str, *args: ExportedArray) -> ExportedArray:
        if name == "where":
            return self.op("Where", self._truth(args[0]), *map(self._number, args[1:]))
        if name in _LOGIC:
            result = self.op(_LOGIC[name], *map(self._truth, args))
        else:
            result = self.op((_ARITHMETIC | _COMPARISONS).get(name, name.capitalize()), *map(self._number, args))
        result.is_truth = name in _LOGIC | _COMPARISONS
        return result

    def _number(self, value: ExportedArray) -> ExportedArray:
        return self.op("Cast", value, to=FLOAT) if value.is_truth else value

    def _truth(self, value: ExportedArray) -> ExportedArray:
        return value if value.is_truth else self.op("Not", self.op("Equal", value, self.constant(0)))

    def sum(self, value: Expr, axis: Any = None) -> ExportedArray:
        return self._reduce("ReduceSum", self.compute(value), axis)

    def max(self, value: Expr, axis: Any = None) -> ExportedArray:
        return self._reduce("ReduceMax", self.compute(value), axis)

    def _reduce(self, name: str, x: ExportedArray, axis: Any) -> ExportedArray:
        return self.op(name, x, list(range(x.ndim)) if axis is None else np.atleast_1d(axis).tolist())

    def softmax(self, z: Expr, axis: int = 1) -> ExportedArray:
        return self.op("Softmax", self.compute(z), axis=axis)

    # Arrays

    def zeros(self, *shape: Dimension) -> ExportedArray:
        return self.constant(0).broadcast_to(shape)

    def arange(self, count: Dimension) -> ExportedArray:
        return self.compute(self.op("CumSum", self.constant(1).broadcast_to([count]), 0, shape=[count]) - 1)

    def arrange(self, value: Expr, order: object = None) -> ExportedArray:
        return self.compute(value)

    def reshape(self, x: Expr, *shape: Dimension) -> ExportedArray:
        return self.compute(x).reshape(*shape)

    def concat(self, values: Sequence[Expr], axis: int = 1) -> ExportedArray:
        return self.op("Concat", *map(self.compute, values), axis=axis)

    def take(self, table: ExportedArray, indices: ExportedArray) -> ExportedArray:
        return self.op("Gather", table, self.op("Cast", indices, to=INT64))

    def scatter(self, rows: ExportedArray, indices: ExportedArray, count: Dimension) -> ExportedArray:
        places = self.op("Cast", indices, to=INT64)[:, None].broadcast_to(rows.shape)
        return self.op("ScatterElements", self.zeros(count, rows.shape[1]), places, rows, reduction="add")

    def scan(self, step: ScanStep, state: Any, xs: Any) -> tuple[Any, Any]:
        outputs = []

        def run(olds: list[ExportedArray], items: list[ExportedArray]) -> list[ExportedArray]:
            news, y = stepped(step, packed_like(state, olds), packed_like(xs, items))
            outputs.append(y)
            return list(map(self._number, self._computed([*news, *map(as_expr, as_tuple(y))])))

        states = list(map(self.compute, as_tuple(state)))
        results = self.repeat_round(run, states, [self.compute(x).moveaxis(-1, 0) for x in as_tuple(xs)])
        ys = [y.moveaxis(0, -1) for y in results[len(states) :]]
        return packed_like(state, results[: len(states)]), packed_like(outputs[0], ys)

    # Products

    def matmul(self, a: Expr, b: Expr) -> ExportedArray:
        return self.op("MatMul", a, b)

    def add_product(self, total: Expr, a: Expr, b: Expr) -> ExportedArray:
        return self.compute(total + self.matmul(a, b))

    def einsum(self, spec: str, a: Expr, b: Expr) -> ExportedArray:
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

    def pad(self, value: Expr, margins: OpenMargins, fill: float = 0) -> ExportedArray:
        x = self.compute(value)
        if all(before == after == 0 for before, after in margins):
            return x
        every = [(0, 0)] * (x.ndim - len(margins)) + list(margins)
        shape = [size + before + after for size, (before, after) in zip(x.shape, every, strict=True)]
        return self.op("Pad", x, _pads(every), self.constant(fill), shape=shape)

    def repeat(self, value: Expr, factors: Sequence[int]) -> ExportedArray:
        x = self.compute(value)
        scales = np.array([1] * (x.ndim - len(factors)) + list(factors), np.float32)
        return self.op("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def pool(self, value: Expr, window: Window, how: str) -> ExportedArray:
        x = self.compute(value)
        if how == "mean" and max(window.dilation) > 1:
            filters = self.constant(np.full((x.shape[1], 1, *window.kernel), 1 / window.taps))
            return self.convolve(x, filters, window, x.shape[1])
        padded = self.pad(x, window.margins(x.shape[2:]), -math.inf if how == "max" else 0)
        if how == "max":
            return self.op("MaxPool", padded, **_moves(window))
        return self.op("AveragePool", padded, kernel_shape=list(window.kernel), strides=list(window.stride))

    def convolve(self, value: Expr, filters: ExportedArray, window: Window, groups: int = 1) -> ExportedArray:
        x = self.compute(value)
        margins: OpenMargins = window.margins(x.shape[2:])
        if not all(isinstance(size, int) and size >= 0 for size in _pads(margins)):
            x, margins = self.pad(x, margins), [(0, 0)] * window.rank
        return self.op("Conv", x, filters, pads=_pads(margins), group=groups, **_moves(window))

    def deconvolve(self, value: Expr, filters: ExportedArray, window: Window, groups: int = 1) -> ExportedArray:
        whole = self.op("ConvTranspose", self.compute(value), filters, group=groups, **_moves(window))
        return self.pad(whole, [(-before, -after) for before, after in window.transposed_margins])


def _pads(margins: OpenMargins) -> list[Dimension]:
    return [margin[side] for side in (0, 1) for margin in margins]


def _moves(window: Window) -> dict[str, Any]:
    return {"kernel_shape": list(window.kernel), "strides": list(window.stride), "dilations": list(window.dilation)}

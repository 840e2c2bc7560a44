"""Collects the nodes of an ONNX graph. Operators on constants alone, such as transposed weights, are worked out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from flatgrad.core.expr import Expr, minimum
from flatgrad.errors import UnsupportedError
from flatgrad.formats.export.builder import Builder, ScanBody
from flatgrad.formats.export.values import FLOAT, INT64, Dimension, ExportedArray

OPSET = 18

OnnxDims = tuple[int | str | None, ...]
"""A shape as ONNX states it. An open axis has a name, or nothing."""


def check_size(size: int) -> None:
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedError(f"An ONNX file holds 2 GB, but this model needs at least {size:,} bytes.")


def as_utf8(text: str) -> str:
    """Bytes that a file's reader could not decode become escapes, since protobuf takes only valid text."""
    return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True, eq=False)
class Edge:
    """A tensor of the graph. A constant has `values`."""

    name: str
    kind: int
    dims: OnnxDims
    values: np.ndarray | None = None

    @property
    def info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, self.kind, self.dims)


def _arithmetic(name: str, *, swap: bool = False) -> Any:
    def apply(size: OpenSize, other: Dimension) -> Dimension:
        if not swap and (name, other) in (("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1)):
            return size
        return size.derived(name, *((other, size) if swap else (size, other)))

    return apply


@dataclass(frozen=True, eq=False)
class OpenSize:
    """A size that is known only when the graph runs. Any two count as equal: the runtime checks that they agree."""

    builder: OnnxBuilder
    edge: Edge
    label: str | None = None

    __add__ = __radd__ = _arithmetic("Add")
    __mul__ = __rmul__ = _arithmetic("Mul")
    __sub__ = _arithmetic("Sub")
    __rsub__ = _arithmetic("Sub", swap=True)
    __floordiv__ = _arithmetic("Div")
    __rfloordiv__ = _arithmetic("Div", swap=True)

    def __mod__(self, divisor: int) -> Dimension:
        return 0 if divisor == 1 else self.derived("Mod", self, divisor)

    def __abs__(self) -> OpenSize:
        return self.derived("Abs", self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSize)

    def derived(self, name: str, *sizes: Dimension) -> OpenSize:
        return OpenSize(self.builder, self.builder.apply(name, [[size] for size in sizes], {}, None))


class OnnxBuilder(Builder):
    """`prefix` starts the names of new tensors and nodes, so that a viewer shows which layer they belong to."""

    has_peepholes = True

    def __init__(self, reserved: Iterable[str]) -> None:
        self.prefix = "input"
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, Edge] = {}
        self._gate: ExportedArray | None = None
        self._reserved, self._numbers = set(reserved), itertools.count()

    def input(self, name: str, dims: OnnxDims, kind: int = FLOAT) -> ExportedArray:
        return ExportedArray(self, Edge(name, kind, dims))

    def graph(self, name: str, inputs: Sequence[ExportedArray], outputs: dict[str, ExportedArray]) -> onnx.GraphProto:
        """All that the outputs need, and nothing else."""
        graph = self._subgraph(name, inputs, outputs)
        used = _names_read(graph.node)
        constants = [edge for edge in self._constants.values() if edge.name in used]
        check_size(sum(edge.values.nbytes for edge in constants if edge.values is not None))
        graph.initializer.extend(numpy_helper.from_array(edge.values, edge.name) for edge in constants)
        return graph

    def constant(self, values: ArrayLike, name: str = "constant") -> ExportedArray:
        return ExportedArray(self, self._constant(np.array(values, np.float32), name))

    def integer(self, value: int) -> ExportedArray:
        return ExportedArray(self, self._constant(np.array(value, np.int64), "constant"))

    def is_integer(self, value: ExportedArray) -> bool:
        return value.handle.kind == INT64

    def shared(self, values: ArrayLike, name: str) -> ExportedArray:
        """A constant on which no operator is worked out, so that the file holds it once, whatever its uses."""
        return ExportedArray(self, replace(self.constant(values, name).handle, values=None))

    def forbid(self, violation: Expr, message: str) -> None:
        """ONNX has no assertion, so a violation reads beyond a table that holds a single 1.

        ONNX Runtime's error quotes the node's name, which is the message. All outputs are divided by what was read,
        so a runtime that reads 0 there gives no finite answer.
        """
        index = self.op("Cast", minimum(self.op("ReduceSum", self.compute(violation), keepdims=0), 1), to=INT64)
        prefix, self.prefix = self.prefix, message
        gate = self.op("Gather", self.constant([1]), index)
        self.prefix = prefix
        self._gate = gate if self._gate is None else self.op("Mul", self._gate, gate)

    def require_equal(self, size: OpenSize, other: OpenSize, message: str) -> None:
        """A runtime does not compare open sizes of the same name, and would broadcast a size of 1."""
        self.forbid(self.op("Cast", ExportedArray(self, size.derived("Sub", size, other).edge), to=FLOAT) != 0, message)

    def shape_of(self, handle: Edge) -> tuple[Dimension, ...]:
        return tuple(
            size if isinstance(size, int) else self._open_size(handle, axis, size)
            for axis, size in enumerate(handle.dims)
        )

    def apply(
        self, name: str, inputs: list[Any], attributes: dict[str, Any], shape: Sequence[Dimension] | None
    ) -> Edge:
        if name == "Detach":  # a graph that only predicts has no gradient to stop
            return inputs[0]
        edges = [self._edge(item) for item in inputs]
        present = {edge.name: edge for edge in edges if edge is not None}
        node = self._node(name, [edge.name if edge else "" for edge in edges], **attributes)
        if all(edge.values is not None for edge in present.values()):
            evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
            (values,) = evaluator.run(None, {name: edge.values for name, edge in present.items()})
            return self._constant(np.asarray(values), name)
        self._nodes.append(node)
        if shape is not None:
            dims = (size.label if isinstance(size, OpenSize) else None if size == -1 else size for size in shape)
            return Edge(node.output[0], next(iter(present.values())).kind, tuple(dims))
        return _inferred(node, present.values())

    def repeat_round(
        self, run: ScanBody, states: Sequence[ExportedArray], series: Sequence[ExportedArray]
    ) -> list[ExportedArray]:
        outer, gate, self._nodes, self._gate = self._nodes, self._gate, [], None
        olds = [self.input(self._name("state"), state.handle.dims) for state in states]
        items = [self.input(self._name("item"), values.handle.dims[1:]) for values in series]
        results = run(olds, items)
        outputs = {self._name("next"): result for result in results}
        body, self._nodes = self._subgraph(self._name("step"), [*olds, *items], outputs), outer
        self._gate = gate
        names = [value.handle.name for value in (*states, *series)]
        node = self._node("Scan", names, len(outputs), body=body, num_scan_inputs=len(series))
        outer.append(node)
        stacked = [(series[0].handle.dims[0], *y.handle.dims) for y in results[len(states) :]]
        return list(map(self.input, node.output, [*(state.handle.dims for state in states), *stacked]))

    def _subgraph(
        self, name: str, inputs: Sequence[ExportedArray], outputs: dict[str, ExportedArray]
    ) -> onnx.GraphProto:
        kind, gates = ("Identity", []) if self._gate is None else ("Div", [self._gate.handle.name])
        ends = [helper.make_node(kind, [value.handle.name, *gates], [end]) for end, value in outputs.items()]
        needed, kept = set(outputs), []
        for node in reversed([*self._nodes, *ends]):
            if needed.intersection(node.output):
                needed |= _names_read([node])
                kept.append(node)
        results = [Edge(end, FLOAT, value.handle.dims).info for end, value in outputs.items()]
        return helper.make_graph(kept[::-1], name, [value.handle.info for value in inputs], results)

    def _name(self, kind: str) -> str:
        names = (as_utf8(f"{self.prefix}/{kind}_{number}") for number in self._numbers)
        return next(name for name in names if name not in self._reserved)

    def _node(self, kind: str, inputs: list[str], n_outputs: int = 1, **attributes: Any) -> onnx.NodeProto:
        while not inputs[-1]:
            inputs = inputs[:-1]
        outputs = [self._name(kind) for _ in range(n_outputs)]
        return helper.make_node(kind, inputs, outputs, outputs[0], **attributes)

    def _constant(self, values: np.ndarray, name: str) -> Edge:
        edge = Edge(self._name(name), helper.np_dtype_to_tensor_dtype(values.dtype), values.shape, values)
        self._constants[edge.name] = edge
        return edge

    def _open_size(self, edge: Edge, axis: int, label: str | None) -> OpenSize:
        node = self._node("Shape", [edge.name], start=axis, end=axis + 1)
        self._nodes.append(node)
        return OpenSize(self, Edge(node.output[0], INT64, (1,)), label)

    def _edge(self, item: Any) -> Edge | None:
        if item is None or isinstance(item, Edge):
            return item
        if isinstance(item, np.ndarray):
            return self._constant(item, "constant")
        if isinstance(item, list) and any(isinstance(size, OpenSize) for size in item):
            parts = [size.edge if isinstance(size, OpenSize) else [size] for size in item]
            return self.apply("Concat", parts, {"axis": 0}, None) if len(parts) > 1 else item[0].edge
        return self._constant(np.array(item, np.int64), "sizes")


def _names_read(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        names.update(node.input, *(_names_read(attribute.g.node) for attribute in node.attribute))
    return names


def _inferred(node: onnx.NodeProto, inputs: Iterable[Edge]) -> Edge:
    """A node's result, by ONNX's own shape inference, which needs the values of constant axes, sizes and scales."""
    types, data = {}, {}
    for edge in inputs:
        types[edge.name] = edge.info.type
        if edge.values is not None and edge.values.ndim < 2:
            data[edge.name] = numpy_helper.from_array(edge.values)
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    result = onnx.shape_inference.infer_node_outputs(schema, node, types, data)[node.output[0]].tensor_type
    dims = (dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in result.shape.dim)
    return Edge(node.output[0], result.elem_type, tuple(dims))

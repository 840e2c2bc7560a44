"""Puts the encoding of a table's columns in front of a model, so that it takes them by name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from flatgrad.data.notices import option
from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.tables.reading import dates
from flatgrad.tables.reading.cells import TRUTH
from flatgrad.tables.reading.columns import CategoryColumn, Column, DateColumn, NumberColumn, TextColumn
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.table import ParseOptions


def take_raw_columns(model: onnx.ModelProto, metadata: Any) -> onnx.ModelProto:
    """Each input is a vector: float for numbers, string for categories, and double Unix seconds for dates.

    Numbers whose range is too narrow for float are double too.
    """
    if (encoder := TableEncoder.from_metadata(metadata)) is None:
        raise ConfigurationError("Raw columns need a model that was trained on a table. Export it without that option.")
    if texts := [column.name for column in encoder.columns if isinstance(column, TextColumn)]:
        raise UnsupportedError(
            f"ONNX cannot hash the text of the column {texts[0]!r}. Train with {option('ignore', texts[:1])}, or "
            "serve the model with predict_table."
        )
    names = [column.name for column in encoder.columns]
    outputs = [output.name for output in model.graph.output]
    prefix = "flatgrad/"
    while any(name.startswith(prefix) for name in names):
        prefix += "/"
    model = onnx.compose.add_prefix(model, prefix, rename_outputs=bool(set(outputs) & set(names)))
    graph, front = model.graph, _Front(prefix, encoder.parse_options)
    features = [part for column in encoder.columns for part in front.features(column)]
    front.nodes.append(helper.make_node("Concat", features, [graph.input[0].name], axis=1))
    nodes = [*front.nodes, *graph.node]
    for field, items in ((graph.node, nodes), (graph.input, front.inputs)):
        copies = [type(item).FromString(item.SerializeToString()) for item in items]
        del field[:]
        field.extend(copies)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model


@dataclass(frozen=True)
class _Doubles:
    """A column of the graph, with the operators that the columns' formulas use."""

    front: _Front
    name: str

    def _with(self, kind: str, other: _Doubles | float) -> _Doubles:
        operand = other.name if isinstance(other, _Doubles) else float(other)
        return _Doubles(self.front, self.front.node(kind, self.name, operand))

    def __add__(self, other: _Doubles | float) -> _Doubles:
        return self._with("Add", other)

    def __sub__(self, other: _Doubles | float) -> _Doubles:
        return self._with("Sub", other)

    def __mul__(self, other: float) -> _Doubles:
        return self._with("Mul", other)

    def __truediv__(self, other: float) -> _Doubles:
        return self._with("Div", other)

    def __floordiv__(self, other: float) -> _Doubles:
        return _Doubles(self.front, self.front.node("Floor", (self / other).name))

    def __mod__(self, other: float) -> _Doubles:
        return self - self // other * other


class _Front:
    """The nodes from the inputs to the features. It is the `FeatureOps` of the graph."""

    def __init__(self, prefix: str, parse_options: ParseOptions) -> None:
        self.prefix, self.parse_options = prefix, parse_options
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []

    def node(self, kind: str, *inputs: object, **attributes: Any) -> str:
        names = [
            x if isinstance(x, str) else self.node("Constant", value=numpy_helper.from_array(np.asarray(x)))
            for x in inputs
        ]
        self.nodes.append(
            helper.make_node(kind, names, [name := f"{self.prefix}column/{len(self.nodes)}"], **attributes)
        )
        return name

    def doubles(self, name: str) -> _Doubles:
        return _Doubles(self, self.node("Cast", name, to=TensorProto.DOUBLE))

    def isnan(self, values: _Doubles) -> _Doubles:
        return self.doubles(self.node("IsNaN", values.name))

    def filled(self, values: _Doubles, fill: float) -> _Doubles:
        return _Doubles(self, self.node("Where", self.node("IsNaN", values.name), float(fill), values.name))

    def one_hot(self, codes: _Doubles, count: int) -> list[_Doubles]:
        whole = self.node("Cast", codes.name, to=TensorProto.INT64)
        return [self.doubles(self.node("Equal", whole, np.arange(count, dtype=np.int64)))]

    def features(self, column: Column) -> list[str]:
        is_double = isinstance(column, DateColumn) or (isinstance(column, NumberColumn) and column.origin != 0)
        kind = TensorProto.DOUBLE if is_double else TensorProto.FLOAT
        kind = TensorProto.STRING if isinstance(column, CategoryColumn) else kind
        self.inputs.append(helper.make_tensor_value_info(column.name, kind, ["batch"]))
        given = self.node("Unsqueeze", column.name, [1])
        if isinstance(column, CategoryColumn):
            codes = {
                text: column.read_cell(text, self.parse_options, lambda *_: None) for text in self._spellings(column)
            }
            keys = [text for text, code in codes.items() if code >= 0]
            table = {"keys_strings": keys, "values_int64s": [codes[key] for key in keys], "default_int64": -1}
            given = self.node("LabelEncoder", given, domain="ai.onnx.ml", **table)
        values = self.doubles(given)
        if isinstance(column, DateColumn):
            values = values / 86_400 - dates.UNIX_DAYS
        return [self.node("Cast", part.name, to=TensorProto.FLOAT) for part in column.formula(self, values)]

    def _spellings(self, column: CategoryColumn) -> Iterator[str]:
        """ONNX compares strings exactly, so it gets a list: those of training, and the usual ones of other programs."""
        for text in (*column.values, *column.spellings, *TRUTH, *self.parse_options.missing, "NaN", "NaT"):
            yield from (text, text.lower(), text.upper(), text.title())
            if text.isascii() and text.isdecimal():
                yield from (f"{text}.0", text.lstrip("0") or "0")

"""Puts the encoding of a table's columns in front of a model, so that it takes them by name."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.tables.reading import dates
from flatgrad.tables.reading.columns import CategoryColumn, Column, DateColumn, NumberColumn, TextColumn
from flatgrad.tables.reading.encoder import TableEncoder


def take_raw_columns(model: onnx.ModelProto, metadata: Any) -> onnx.ModelProto:
    """Each input is a vector: float for numbers, string for categories, and double Unix seconds for dates."""
    if (encoder := TableEncoder.from_metadata(metadata)) is None:
        raise ConfigurationError("Raw columns need a model that was trained on a table. Export it without that option.")
    if texts := [column.name for column in encoder.columns if isinstance(column, TextColumn)]:
        raise UnsupportedError(
            f"ONNX cannot hash the text of the column {texts[0]!r}. Train with --ignore {texts[0]!r}, or serve the "
            "model with predict_table."
        )
    names = [column.name for column in encoder.columns]
    outputs = [output.name for output in model.graph.output]
    prefix = "flatgrad/"
    while any(name.startswith(prefix) for name in names):
        prefix += "/"
    model = onnx.compose.add_prefix(model, prefix, rename_outputs=bool(set(outputs) & set(names)))
    graph, front = model.graph, _Front(prefix)
    features = [part for column in encoder.columns for part in front.features(column)]
    front.nodes.append(helper.make_node("Concat", features, [graph.input[0].name], axis=1))
    nodes = [*front.nodes, *graph.node]
    for field, items in ((graph.node, nodes), (graph.input, front.inputs)):
        copies = [type(item).FromString(item.SerializeToString()) for item in items]
        del field[:]
        field.extend(copies)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return model


class _Front:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [
            x if isinstance(x, str) else self.node("Constant", value=numpy_helper.from_array(np.asarray(x)))
            for x in inputs
        ]
        self.nodes.append(
            helper.make_node(kind, names, [name := f"{self.prefix}column/{len(self.nodes)}"], **attributes)
        )
        return name

    def features(self, column: Column) -> list[str]:
        kind = {NumberColumn: TensorProto.FLOAT, CategoryColumn: TensorProto.STRING}.get(
            type(column), TensorProto.DOUBLE
        )
        self.inputs.append(helper.make_tensor_value_info(column.name, kind, ["batch"]))
        given = self.node("Unsqueeze", column.name, [1])
        parts = self._category(column, given) if isinstance(column, CategoryColumn) else self._quantity(column, given)
        return [self.node("Cast", part, to=TensorProto.FLOAT) for part in parts]

    def _category(self, column: CategoryColumn, given: str) -> list[str]:
        """An empty string is a missing value."""
        keys = [*column.values, *[""] * column.marks_missing]
        numbers = list(range(1, len(keys) + 1))
        code = self.node(
            "LabelEncoder", given, domain="ai.onnx.ml", keys_strings=keys, values_int64s=numbers, default_int64=0
        )
        return [code if column.as_index else self.node("Equal", code, numbers)]

    def _quantity(self, column: Any, given: str) -> list[str]:
        """NaN is a missing value."""
        is_missing, value = self.node("IsNaN", given), self.node("Cast", given, to=TensorProto.DOUBLE)
        if isinstance(column, DateColumn):
            value = self.node(
                "Sub", self.node("Div", value, 86400.0), float(dates.UNIX_DAYS * (column.parts != ["hour"]))
            )
        value = value if column.fill is None else self.node("Where", is_missing, float(column.fill), value)
        parts = [self._calendar(value, part) for part in column.parts] if isinstance(column, DateColumn) else [value]
        return parts + [is_missing] * column.marks_missing

    def _calendar(self, days: str, part: str) -> str:
        """As `dates.calendar`."""

        def rest(value: str, period: float) -> str:
            return self.node(
                "Sub", value, self.node("Mul", self.node("Floor", self.node("Div", value, period)), period)
            )

        if part == "weekday":
            return rest(self.node("Add", self.node("Floor", days), 5.0), 7.0)
        if part == "month":
            return self.node("Mul", rest(days, dates.DAYS_PER_YEAR), 12 / dates.DAYS_PER_YEAR)
        return self.node("Mul", rest(days, 1.0), 24.0) if part == "hour" else days

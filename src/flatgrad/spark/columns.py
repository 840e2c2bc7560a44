"""From the columns of a DataFrame, through Arrow, to a network's batches."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types

from flatgrad.data.batching import Batch
from flatgrad.errors import ConfigurationError, DataError, ShapeError
from flatgrad.layers.base import Shape
from flatgrad.network.network import Network
from flatgrad.runtime.validation import InputValidator

ColumnNames = str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
"""A column, or a list of number columns that form a vector; for a graph, also a dict of those by input or output."""


class BatchColumns:
    """The columns that hold each part of a `Batch`.

    Features and labels default to "features" and "label" or, where a graph has several, to its own names for them.
    """

    def __init__(
        self,
        net: Network,
        features_col: ColumnNames = None,
        mask_col: ColumnNames = None,
        label_col: ColumnNames = None,
        label_mask_col: ColumnNames = None,
        weight_col: ColumnNames = None,
        *,
        labelled: bool = True,
    ) -> None:
        inputs, heads = list(net.graph.inputs), list(net.graph.heads)
        fields = {
            "x": _by_name("features_col", features_col, inputs, default="features"),
            "mask": _by_name("mask_col", mask_col, inputs),
            "y": _by_name("label_col", label_col, heads, default="label") if labelled else {},
            "label_mask": _by_name("label_mask_col", label_mask_col, heads),
            "sample_weight": _by_name("weight_col", weight_col, heads),
        }
        self._sources = [(field, name, source) for field, named in fields.items() for name, source in named.items()]
        self._structure = net.graph, net.dtype, net.channels_last

    def __len__(self) -> int:
        return len(self._sources)

    def select(self, frame: DataFrame) -> list[Column]:
        """Expressions for `batch` to read. Their names and types are checked here, before any job runs."""
        return [_numeric(frame, source).alias(f"flatgrad_{i}") for i, (*_, source) in enumerate(self._sources)]

    def batch(self, arrays: Sequence[pa.Array]) -> Batch:
        """The selected columns as a batch, with flat arrays in the shapes that the network wants."""
        validator = InputValidator(*self._structure)
        fields: dict[str, dict[str, np.ndarray]] = {field: {} for field in Batch._fields}
        for (field, name, source), array in zip(self._sources, arrays, strict=True):
            values = _to_numpy(source, array)
            if field == "x":
                values = _as_input(source, values, validator.outer(validator.graph.inputs[name]))
            elif field != "mask":
                shape = validator.shapes(validator.features(fields["x"]))[name]
                values = _as_first_fitting(values, [validator.outer(shape), shape[1:]])
            fields[field][name] = values
        return Batch(**{field: named or None for field, named in fields.items()})


def _by_name(option: str, given: ColumnNames, names: list[str], default: str | None = None) -> dict[str, Any]:
    if given is None:
        return {} if default is None else {name: default if len(names) == 1 else name for name in names}
    if not isinstance(given, Mapping):
        if len(names) == 1 or default is None:
            return dict.fromkeys(names, given)
    elif set(given) == set(names) or (default is None and set(given) < set(names)):
        return {name: given[name] for name in names if name in given}
    raise ConfigurationError(f"{option} must be a dict with the keys {names}, but is {given!r}.")


def _numeric(frame: DataFrame, source: str | Sequence[str], *, single: bool = False) -> Column:
    from pyspark.ml.functions import vector_to_array
    from pyspark.ml.linalg import VectorUDT

    if isinstance(source, list | tuple):
        return functions.array(*(_numeric(frame, name, single=True).cast("double") for name in source))
    if not isinstance(source, str) or source not in frame.columns:
        raise DataError(f"There is no column {source!r}. The columns are: {frame.columns}.")
    column, kind = column_named(source), frame.schema[source].dataType
    if isinstance(kind, VectorUDT) and not single:
        return vector_to_array(column)
    element = kind
    while isinstance(element, types.ArrayType) and not single:
        element = element.elementType
    if not isinstance(element, types.NumericType | types.BooleanType):
        wanted = "numbers" if single else "numbers, arrays of numbers or ML vectors"
        raise DataError(
            f"Column {source!r} must hold {wanted}, but its type is {kind.simpleString()}. "
            "Cast it, or encode text with StringIndexer."
        )
    return column


def column_named(name: str) -> Column:
    """The column of exactly this name, in which Spark would otherwise read a dot as a field access."""
    return functions.col("`" + name.replace("`", "``") + "`")


def _to_numpy(source: Any, array: pa.Array) -> np.ndarray:
    shape = [len(array)]
    while not array.null_count and isinstance(array, pa.ListArray | pa.LargeListArray):
        lengths = np.diff(array.offsets)
        if lengths.min() != lengths.max() or not lengths.min():
            raise ShapeError(
                f"The arrays in column {source!r} must have one length above 0, but have {lengths.min()} to "
                f"{lengths.max()} values. Pad sequences to one length, and give a mask column."
            )
        shape.append(lengths[0])
        array = array.flatten()
    if array.null_count:
        raise DataError(f"Column {source!r} has null values. Fill them in, or remove their rows.")
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _as_input(source: Any, values: np.ndarray, shape: Shape) -> np.ndarray:
    """One size that the network leaves open, such as time, follows from the length of a flat array."""
    if values.ndim > 2:
        return values
    length, known = values[0].size, math.prod(size for size in shape if size)
    sizes = [size or length // known for size in shape]
    if math.prod(sizes) != length or shape.count(None) > 1:
        raise ShapeError(
            f"The network takes examples of shape {shape}, but column {source!r} has {length} values per row. "
            "Give flat arrays that fill this shape in exactly one way, or arrays nested in this shape."
        )
    return values.reshape(len(values), *sizes)


def _as_first_fitting(values: np.ndarray, shapes: Iterable[tuple[Any, ...]]) -> np.ndarray:
    for shape in shapes:
        if values.ndim == 2 and math.prod(shape) == values.shape[1]:
            return values.reshape(len(values), *shape)
    return values

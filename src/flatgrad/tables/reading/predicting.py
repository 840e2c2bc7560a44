"""Predictions for a table, from a model that the command line trained."""

import copy
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from flatgrad.data.predictions import ClassScores, class_columns, joined, value_columns
from flatgrad.errors import ConfigurationError
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.intervals import interval_columns
from flatgrad.tables.reading.options import TableOptions
from flatgrad.tables.reading.table import NoRowsError, Table
from flatgrad.tables.reading.values import few_rows

_readers = weakref.WeakKeyDictionary[Any, tuple[Any, TableEncoder]]()


def predict_table(
    net: Any, table: Any, *, probabilities: bool = False, interval: float | None = None, **options: Any
) -> pl.DataFrame:
    """What `flatgrad predict` gives: the table is encoded and scaled as in training, and classes come by name.

    Args:
        net: A network that `flatgrad train` made from a table.
        table: A path, a Polars or pandas frame, a pandas row, a dict of columns or a list of dicts.
        probabilities: Add a column "p(name)" for each class, or "score(name)" if the model gives no probabilities.
        interval: Add the columns "<target> low" and "<target> high", which hold this share of new rows.
        options: `header_row`, `separator`, `decimal`, `date_order`, `encoding`, `sheet`, `missing` or `limits`.
    """
    outputs, targets = table_outputs(net, table, **options), net.metadata["table"]["targets"]
    if class_names := net.metadata.get("class_names"):
        reading = ClassScores.of(net.graph.wiring, net.graph.outputs[0])
        columns = class_columns(targets[0], outputs, class_names, reading, probabilities=probabilities)
    else:
        columns = value_columns("prediction", outputs, targets)
    if interval is not None:
        columns = joined(columns, interval_columns(columns, net.metadata, interval).items())
    kinds = {name: pl.String if values.dtype == object else pl.Float64 for name, values in columns.items()}
    return pl.DataFrame({name: values.tolist() for name, values in columns.items()}, kinds)


def table_outputs(net: Any, table: Any, **options: Any) -> np.ndarray:
    features = table_features(net, table, **options)
    shape, normalize = net.shape_of(next(iter(net.graph.inputs))), net.normalizer is not None
    return np.concatenate([net.predict(x.reshape(len(x), *shape), normalize=normalize) for x in features])


def table_features(net: Any, table: Any, **options: Any) -> Iterable[np.ndarray]:
    """The encoded rows, in at least one chunk."""
    encoder = _encoder_of(net)
    if not options and (few := encoder.encode_rows(few_rows(table))) is not None:
        return [few]
    try:
        return (x for _, x in encoder.examples(Table(table, TableOptions(**options), habits=encoder.habits)))
    except NoRowsError:
        return [np.empty((0, len(encoder.features)))]


def _encoder_of(net: Any) -> TableEncoder:
    if not hasattr(net, "metadata"):
        raise ConfigurationError(f"predict_table takes a network, but got {net!r:.60}. Open a model file with load.")
    if net not in _readers or _readers[net][0] != net.metadata.get("table"):
        if (encoder := TableEncoder.from_metadata(net.metadata)) is None:
            raise ConfigurationError(
                "This network was not trained on a table, so it knows no columns. Use net.predict."
            )
        _readers[net] = copy.deepcopy(net.metadata["table"]), encoder
    return _readers[net][1]

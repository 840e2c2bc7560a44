"""A table model's answers as the columns of a table."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from flatgrad.data.predictions import ClassScores, OutputColumns, class_columns, joined, value_columns
from flatgrad.errors import ConfigurationError
from flatgrad.network.network import Network
from flatgrad.tables.answers.explanations import contributions
from flatgrad.tables.answers.intervals import Intervals
from flatgrad.tables.answers.thresholds import class_scores
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.predicting import table_features


def predict_table(
    net: Any,
    table: Any,
    *,
    probabilities: bool = False,
    interval: float | None = None,
    explain: bool = False,
    **options: Any,
) -> pl.DataFrame:
    """What `flatgrad predict` gives: the table is encoded and scaled as in training, and classes come by name.

    Args:
        net: A network that `flatgrad train` made from a table.
        table: A path, a Polars or pandas frame, a pandas row, a dict of columns or a list of dicts.
        probabilities: Add a column "p(name)" for each class, or "score(name)" if the model gives no probabilities.
        interval: Add the columns "<target> low" and "<target> high", which hold this share of new rows.
        explain: Add a column "effect(name)" for each input, and "baseline". They add up to the answer: a number, the
            probability of the second of two classes, or that of the chosen one of more.
        options: `header_row`, `separator`, `decimal`, `date_order`, `encoding`, `sheet`, `missing` or `limits`.
    """
    parts = [_columns(net, x, probabilities, interval, explain) for x in table_features(net, table, **options)]
    kinds = {name: pl.String if values.dtype == object else pl.Float64 for name, values in parts[0].items()}
    return pl.DataFrame({name: np.concatenate([part[name] for part in parts]).tolist() for name in kinds}, kinds)


def _columns(net: Network, x: np.ndarray, probabilities: bool, interval: float | None, explain: bool) -> OutputColumns:
    outputs, targets = outputs_for(net, x), net.metadata["table"]["targets"]
    if class_names := net.metadata.get("class_names"):
        reading = class_scores(net, net.graph.outputs[0])
        columns = class_columns(targets[0], outputs, class_names, reading, probabilities=probabilities)
    else:
        columns = value_columns("prediction", outputs, targets)
    return with_extras(columns, net, x, interval, explain)


def outputs_for(net: Network, x: np.ndarray) -> np.ndarray:
    """The network's outputs for rows of features."""
    shape = net.shape_of(next(iter(net.graph.inputs)))
    return net.predict(x.reshape(len(x), *shape), normalize=net.normalizer is not None)


def answers_for(net: Network, x: np.ndarray) -> np.ndarray:
    """A probability or score for each class, or a number for each target."""
    outputs = outputs_for(net, x)
    reading = ClassScores.of(net.graph.wiring, net.graph.outputs[0])
    return reading.per_class(outputs) if net.metadata.get("class_names") else outputs


def with_extras(
    columns: OutputColumns, net: Network, x: np.ndarray, interval: float | None, explain: bool
) -> OutputColumns:
    """The columns of predictions for the features `x`, and then those of any intervals and explanations."""
    if interval is not None:
        intervals, predicted = Intervals.of(net), dict(columns)
        ends = intervals.ends(x, np.column_stack(list(predicted.values())), interval)
        for name, (low, high) in zip(predicted, ends.transpose(1, 2, 0), strict=True):
            columns = joined(columns, [(f"{name} low", low), (f"{name} high", high)])
    if explain:
        parts, names = explained(net, x), [column["name"] for column in net.metadata["table"]["columns"]]
        headings = [*(f"effect({name})" for name in names), "baseline"]
        prefixes = [f"{target} " for target in net.metadata["table"]["targets"]] if parts.shape[2] > 1 else [""]
        for prefix, own in zip(prefixes, parts.T, strict=True):
            columns = joined(columns, zip((prefix + heading for heading in headings), own, strict=True))
    return columns


def explained(net: Network, x: np.ndarray, output: int | None = None) -> np.ndarray:
    """The input columns' `contributions` to one output.

    By default, that is to every target, to the second of two classes, or to the likeliest of more.
    """
    if (encoder := TableEncoder.from_metadata(net.metadata)) is None:
        raise ConfigurationError("Explanations are by column, so they need a model that was trained on a table.")
    parts = contributions(net, partial(answers_for, net), encoder, x.reshape(len(x), len(encoder.features)))
    if output is not None:
        parts = parts[..., [output]]
    elif net.metadata.get("class_names"):
        chosen = np.ones(len(x), int) if parts.shape[2] == 2 else answers_for(net, x).argmax(1)
        parts = np.take_along_axis(parts, chosen[:, None, None], 2)
    return parts

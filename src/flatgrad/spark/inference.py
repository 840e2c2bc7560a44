"""Prediction and evaluation where the data is."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, types

from flatgrad.data.batching import as_batch
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.metrics.accumulators import accumulated
from flatgrad.monitoring.evaluation import NOTHING_TO_EVALUATE, NamesByOutput, cases_of, names_of, task_of, threshold_of
from flatgrad.network.network import Network
from flatgrad.spark.cluster import session_of
from flatgrad.spark.columns import BatchColumns, ColumnNames
from flatgrad.spark.jobs import raising, reduce_partitions
from flatgrad.spark.replicas import ShippedNetwork
from flatgrad.spark.source import SparkSource, is_frame

Accumulators = dict[str, Any]


def predict(
    net: Network,
    frame: DataFrame,
    *,
    features_col: ColumnNames = None,
    mask_col: ColumnNames = None,
    output_col: str = "prediction",
    normalize: bool | None = None,
) -> DataFrame:
    """`frame` with one more column: each row's output activations as a flat array.

    A graph with several outputs adds a column `<output_col>_<name>` for each. The result is lazy, and uses the network
    as it is now.
    """
    if not is_frame(frame):
        raise DataError(f"predict takes a Spark DataFrame, but got {type(frame).__name__}.")
    outputs, normalize = net.graph.outputs, net.preprocessing.should_normalize(normalize)
    added = [output_col] if len(outputs) == 1 else [f"{output_col}_{name}" for name in outputs]
    if taken := [name for name in added if name in frame.columns]:
        raise ConfigurationError(f"The DataFrame already has a column {taken[0]!r}. Choose another output_col.")
    columns, kept = BatchColumns(net, features_col, mask_col, labelled=False), len(frame.columns)
    # mapInArrow looks its input up by name, which fails for names with dots and for repeated ones.
    extended = frame.select("*", *columns.select(frame)).toDF(*(f"c{i}" for i in range(kept + len(columns))))
    shipped, names = ShippedNetwork(frame.sparkSession, net), [*frame.columns, *added]

    def with_outputs(tables: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for table in filter(len, tables):
            batch = columns.batch(table.columns[kept:])
            result = shipped.replica().predict(batch.x, mask=batch.mask, normalize=normalize)
            arrays = map(_flat_arrays, result.values() if isinstance(result, dict) else [result])
            yield pa.record_batch([*table.columns[:kept], *arrays], names)

    kind = types.ArrayType(types.FloatType() if net.dtype == np.float32 else types.DoubleType())
    schema = types.StructType([*frame.schema, *(types.StructField(name, kind) for name in added)])
    return extended.mapInArrow(with_outputs, schema)


def _flat_arrays(rows: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(len(rows) + 1) * rows[0].size, rows.ravel())


def evaluate(
    net: Network,
    data: Any,
    *,
    features_col: ColumnNames = None,
    label_col: ColumnNames = None,
    mask_col: ColumnNames = None,
    label_mask_col: ColumnNames = None,
    weight_col: ColumnNames = None,
    normalize: bool | None = None,
    task: str | None = None,
    names: NamesByOutput = None,
) -> Any:
    """`flatgrad.evaluate` on a DataFrame or an RDD of batches, with columns as for `fit`.

    Only sums reach the driver, so the result has no `roc_auc`, `log_loss` or single predictions.
    """
    normalize = net.preprocessing.should_normalize(normalize)
    source = SparkSource.of(data, BatchColumns(net, features_col, mask_col, label_col, label_mask_col, weight_col))
    tasks = {output: task_of(net, output, task) for output in net.graph.heads}
    shipped = ShippedNetwork(session_of(source.batches), net)

    def accumulators_of(item: Any) -> Accumulators:
        replica = shipped.replica()
        return {
            output: accumulated(tasks[output], cases, threshold_of(replica, output))
            for output, cases in cases_of(replica, as_batch(raising(item)), normalize, task).items()
            if len(cases.labels)
        }

    try:
        totals = reduce_partitions(source.batches, lambda _, items: _added(map(accumulators_of, items)), _added)
    finally:
        shipped.close()
    if not totals or len(totals) < len(tasks):
        raise DataError(NOTHING_TO_EVALUATE)
    results = {output: totals[output].evaluation(names_of(net, output, kind, names)) for output, kind in tasks.items()}
    return results if len(results) > 1 else next(iter(results.values()))


def _added(parts: Iterable[Accumulators]) -> Accumulators:
    totals: Accumulators = {}
    for part in parts:
        totals |= {output: totals[output] + more if output in totals else more for output, more in part.items()}
    return totals

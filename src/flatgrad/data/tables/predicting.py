"""Predictions for a table, from a model that the command line trained."""

from typing import Any

import numpy as np
import polars as pl

from flatgrad.data.predictions import class_columns, value_columns
from flatgrad.data.tables.encoder import TableEncoder
from flatgrad.data.tables.options import TableOptions
from flatgrad.data.tables.table import Table
from flatgrad.errors import ConfigurationError


def predict_table(net: Any, table: Any, *, probabilities: bool = False, **options: Any) -> pl.DataFrame:
    """What `flatgrad predict` gives: the table is encoded and scaled as in training, and classes come by name.

    Args:
        net: A network that `flatgrad train` made from a table.
        table: A path, a Polars or pandas frame, a dict of columns or a list of dicts.
        probabilities: Add a column "p(name)" for each class.
        options: `header_row`, `separator`, `decimal`, `encoding`, `sheet` or `missing`, as on the command line.
    """
    if not hasattr(net, "metadata"):
        raise ConfigurationError(f"predict_table takes a network, but got {net!r:.60}. Open a model file with load.")
    if hasattr(table, "iloc"):
        table = pl.DataFrame([_from_pandas(name, column) for name, column in table.items()])
    if (encoder := TableEncoder.from_metadata(net.metadata)) is None:
        raise ConfigurationError("This network was not trained on a table, so it knows no columns. Use net.predict.")
    shape, class_names = net.shape_of(next(iter(net.graph.inputs))), net.metadata.get("class_names")
    examples = encoder.examples(Table(table, TableOptions(**options), encoder.header))
    normalize = net.normalizer is not None
    outputs = np.concatenate([net.predict(x.reshape(-1, *shape), normalize=normalize) for _, x in examples])
    if class_names:
        columns = class_columns(encoder.targets[0], outputs, class_names, probabilities=probabilities)
    else:
        columns = value_columns("prediction", outputs, encoder.targets)
    return pl.DataFrame({name: values.tolist() for name, values in columns.items()})


def _from_pandas(name: Any, column: Any) -> pl.Series:
    """Polars' own conversion needs PyArrow for text, and refuses a column of mixed types."""
    return pl.Series(str(name), column.astype(object).where(column.notna(), None).tolist(), strict=False)

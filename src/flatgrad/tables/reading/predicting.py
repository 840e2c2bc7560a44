"""The features of new rows, for a model that was trained on a table."""

import copy
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from flatgrad.errors import ConfigurationError
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.options import TableOptions
from flatgrad.tables.reading.table import NoRowsError, Table
from flatgrad.tables.reading.values import few_rows

_readers = weakref.WeakKeyDictionary[Any, tuple[Any, TableEncoder]]()


def table_features(net: Any, table: Any, **options: Any) -> Iterable[np.ndarray]:
    """The encoded rows, in at least one chunk."""
    encoder = _encoder_of(net)
    if not options and (few := encoder.encode_rows(few_rows(table))) is not None:
        return [few]
    try:
        return (
            x for _, x in encoder.examples(Table(table, TableOptions(**options), parse_options=encoder.parse_options))
        )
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

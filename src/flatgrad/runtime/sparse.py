"""Sparse features that stay sparse: each row of a batch as its columns and their values, padded to one length."""

from typing import TYPE_CHECKING

import numpy as np

from flatgrad.graph.structure import Graph
from flatgrad.layers.dense import Dense
from flatgrad.layers.output import Output
from flatgrad.runtime.indices import index_dtype

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_COLUMNS_PER_ENTRY = 100
"""An entry that is looked up costs about as much as so many in a matrix product."""


def stays_sparse(graph: Graph, name: str) -> bool:
    """Whether all that reads an input multiplies it by weights, as it is."""
    readers = [node for node in graph.nodes.values() if name in node.inputs]
    return len(graph.inputs[name]) == 1 and all(
        type(node.core) in (Dense, Output) and not (node.preprocessor or getattr(node.core, "dropout", None))
        for node in readers
    )


def sparse_ports(name: str, batch: "csr_array", dtype: np.dtype) -> dict[str, np.ndarray]:
    """The ports for a batch in SciPy's CSR form. One with a crowded row is faster dense."""
    counts = np.diff(batch.indptr)
    grain = 1 << max(int(counts.max()).bit_length() - 4, 3)  # few lengths, so few programs
    length = max(-(-int(counts.max()) // grain), 1) * grain
    if length * _COLUMNS_PER_ENTRY > batch.shape[1]:
        return {"x/" + name: batch.astype(dtype).toarray()}
    is_entry = np.arange(length) < counts[:, None]
    columns, values = (
        np.tile(np.arange(length, dtype=index_dtype(batch.shape[1], dtype)), (len(counts), 1)),
        np.zeros(is_entry.shape, dtype),
    )
    columns[is_entry], values[is_entry] = batch.indices, batch.data
    return {"columns/" + name: columns, "values/" + name: values}

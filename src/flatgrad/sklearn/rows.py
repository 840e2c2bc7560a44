"""Validated data as the engine takes it. A large sparse matrix is never made dense all at once."""

from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from flatgrad.data.batching import check_weights
from flatgrad.errors import DataError, ShapeError
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.runtime.labels import check_range
from flatgrad.runtime.sparse import sparse_ports, stays_sparse
from flatgrad.runtime.validation import Examples, check_single_output

MAX_DENSE_VALUES = 1 << 23


def dense_if_small(x: Any) -> Any:
    return x.toarray() if sparse.issparse(x) and x.shape[0] * x.shape[1] <= MAX_DENSE_VALUES else x


def dense_rows(x: Any) -> int:
    """How many rows of x may be made dense at once."""
    return max(MAX_DENSE_VALUES // x.shape[1], 1)


def read_weights(sample_weight: Any, x: Any) -> np.ndarray:
    """One weight per row of x, in its type. A single number stands for all rows."""
    rows = x.shape[0]
    given = np.full(rows, sample_weight) if isinstance(sample_weight, Number) else sample_weight
    weights = check_array(given, ensure_2d=False, dtype=x.dtype, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ShapeError(f"sample_weight must have one number per row, shape {(rows,)}, but has shape {weights.shape}.")
    check_weights("sample_weight", weights)
    if not weights.any():
        raise DataError("Every sample_weight is zero, so there is nothing to learn from.")
    return weights


class TrainingRows:
    """Features, dense targets and optional weights for one network.

    Attributes:
        whole: All rows, or None if they must be taken in blocks.
    """

    def __init__(self, net: MultiLayerNetwork, x: Any, targets: np.ndarray, weights: np.ndarray | None) -> None:
        self.x, self.targets, self.weights = dense_if_small(x), targets, weights
        self._dtype, self._output = net.dtype, net.graph.outputs[0]
        check_single_output(self._output, net.graph.heads[self._output], net.output_shape[0], targets)
        check_range(self._output, net.graph.heads[self._output], targets, [] if weights is None else [weights])
        self._for_port = net.engine.validator.for_port
        self._stays_sparse = stays_sparse(net.graph, net.INPUT)
        self.whole = None if sparse.issparse(self.x) else self.take(slice(None))

    def __len__(self) -> int:
        return len(self.targets)

    def block(self, order: np.ndarray, batch_size: int) -> tuple[Examples, Examples, np.ndarray]:
        """A `BlockReader`. Rows that stay sparse are padded batch by batch."""
        if self.whole:
            return self.whole, self.whole, order
        chosen = order[: batch_size * (1 if self._stays_sparse else max(dense_rows(self.x) // batch_size, 1))]
        examples = self.take(chosen, keep_sparse=self._stays_sparse)
        return examples, examples, np.arange(len(chosen))

    def take(self, chosen: slice | np.ndarray, *, keep_sparse: bool = False) -> Examples:
        x, name = self.x[chosen], MultiLayerNetwork.INPUT
        arrays = (
            sparse_ports(name, x.tocsr(), self._dtype)
            if keep_sparse
            else {f"x/{name}": x.toarray() if sparse.issparse(x) else x}
        )
        arrays[f"y/{self._output}"] = self.targets[chosen]
        if self.weights is not None:
            arrays[f"sample_weight/{self._output}"] = self.weights[chosen, None]
        return {port: np.require(self._for_port(port, array), requirements="A") for port, array in arrays.items()}

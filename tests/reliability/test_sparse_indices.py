"""SciPy does not check the indices of compressed matrices, so every way in does."""

import numpy as np
import pytest
from scipy.sparse import csc_matrix, csr_matrix

import flatgrad as fg
from flatgrad.sklearn import FlatClassifier


@pytest.mark.parametrize(
    ("kind", "shape", "index", "word"),
    [
        (csr_matrix, (4, 2000), 2000, "column 2000"),
        (csr_matrix, (4, 5), -1, "column -1"),
        (csr_matrix, (4, 5_000_000), 5_000_000, "column 5000000"),  # converted in blocks
        (csc_matrix, (4, 4), 10**8, "row 100000000"),
    ],
)
def test_an_entry_outside_the_matrix_is_refused(kind, shape, index, word):
    x, y = kind((np.ones(4), [0, 1, index, 2], np.arange(5)), shape=shape), [0, 1, 0, 1]
    net = fg.MultiLayerNetwork([fg.Output(1, "sigmoid", "xent")], shape[1:], weight_init="zero")
    for call in (net.fit, net.train_batch, net.score, lambda x, y: net.predict(x), FlatClassifier().fit):
        with pytest.raises(fg.DataError, match=word):
            call(x, np.array(y))
    assert not net.params.any()

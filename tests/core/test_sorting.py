"""Sorting, search, cumulative sums and scatter-max, against NumPy."""

import numpy as np
import pytest

from flatgrad.backends import make_backend
from flatgrad.core.ops import Ops
from flatgrad.core.sorting import argsort, cumsum, scatter_max, searchsorted
from tests.core.test_dtypes import check

RNG = np.random.default_rng(0)


@pytest.fixture
def ops(backend):
    return Ops(make_backend("float32", backend=backend))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u1"])
def test_sorting_is_stable_for_any_count(ops, dtype):
    values = RNG.integers(-100, 100, (301, 40)).astype(dtype)
    values[:, 0], values[:, 1] = np.sort(values[:, 0]), np.sort(values[:, 1])[::-1]
    x, keys = ops.constant(values, dtype).T, values.T.astype(int)
    for count in (1, 5, 100, 301):
        up, down = (np.argsort(sign * keys, stable=True)[:, :count] for sign in (1, -1))
        check(ops, (argsort(ops, x, count), up), (argsort(ops, x, count, descending=True), down))
        ops.instructions.clear()


def test_nan_is_the_largest_and_zeros_are_equal(ops):
    x = ops.constant([0.0, -np.nan, np.inf, -0.0, -np.inf, np.nan, 0.0, -1])
    check(
        ops,
        (argsort(ops, x, 8), np.array([4, 7, 0, 3, 6, 2, 1, 5])),
        (argsort(ops, x, 3, descending=True), np.array([1, 5, 2])),
    )


@pytest.mark.parametrize("count", [1, 8, 13])
def test_search(ops, count):
    edges, values = np.sort(RNG.integers(9, size=(2, count))), np.array([[*range(-1, 10), np.nan]] * 2)
    table, x = ops.constant(edges), ops.constant(values)
    check(
        ops,
        (searchsorted(ops, table[0], x), np.searchsorted(edges[0], values)),
        (searchsorted(ops, table, x, right=True), np.array([np.searchsorted(e, values[0], "right") for e in edges])),
    )


def test_cumulative_sums_and_their_gradient(ops):
    values, weights = RNG.integers(9, size=(2, 3, 7)).astype("f4")
    x, big = ops.constant(values.T).T, np.array([2**60, 1, -3])
    gradient = ops.grad((totals := cumsum(ops, x)) * ops.constant(weights), x)
    check(
        ops,
        (totals, values.cumsum(1)),
        (gradient, weights[:, ::-1].cumsum(1)[:, ::-1]),
        (cumsum(ops, ops.constant(big, "i8")), big.cumsum()),
    )


@pytest.mark.parametrize("width", [1, 11])
def test_scatter_max_shares_ties_and_passes_nan_on(ops, width):
    def wide(*column):
        return np.tile(np.array(column, "f4")[:, None], width)

    rows = ops.constant(wide(-2, 5, -2, -3, 1, np.nan, 2))
    peaks, _ = scatter_max(ops, rows, ops.constant([0, 3, 0, 0, 1, 1, 1], "i8"), 4)
    check(ops, (peaks, wide(-2, np.nan, -np.inf, 5)), (ops.grad(peaks * 3, rows), wide(1.5, 3, 1.5, 0, 0, 0, 0)))

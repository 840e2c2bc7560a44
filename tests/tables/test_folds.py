"""Which rows validate a table model."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import flatgrad as fg
from flatgrad.auto.folds import NEVER, copies, draws_by_content, drifting_rows, make_folds, tame_rows
from flatgrad.data.batching import Batch
from flatgrad.data.rows import cut
from flatgrad.data.streaming import split
from flatgrad.tables.reading.options import Roles
from flatgrad.tables.reading.schema_inference import infer_schema
from flatgrad.tables.reading.table import Table


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("share", "sizes"), [(0.2, [200] * 5), (0.3, [300] * 3), (0.9, [900]), (0.01, [10] * 10)])
def test_each_fold_has_its_share_of_each_class(rng, share, sizes):
    y = (np.arange(1000) % 10 == 0).astype(int)
    folds = make_folds(rng.random((1000, 2)), y, share, 0)
    assert np.bincount(folds[folds != NEVER]).tolist() == sizes
    assert np.bincount(folds[(folds != NEVER) & (y == 1)]).tolist() == [size // 10 for size in sizes]


@pytest.mark.parametrize("kind", ["appended", "oversampled", "regression", "categories"])
def test_copies_stay_in_one_fold(rng, kind):
    x = rng.integers(6, size=(500, 10)) if kind == "categories" else rng.random((500, 4))
    y = rng.random((500, 1)) if kind == "regression" else (rng.random(500) < 0.1).astype(int)
    rows = np.r_[:500, np.tile(np.flatnonzero(y), 8) if kind == "oversampled" else np.arange(500)]
    folds = make_folds(x[rows], y[rows], 0.2, 0)
    assert (folds == folds[rows]).all()
    assert set(folds) == set(range(5))


@pytest.mark.parametrize("kind", ["few values", "a lookup", "shops and their attributes"])
def test_rows_that_agree_by_chance_are_no_copies(rng, kind):
    shop = rng.integers(300 if kind.startswith("shops") else 12, size=2000)
    y = shop % 2 if kind == "a lookup" else (rng.random(2000) < 0.2 + 0.6 * (shop % 2)).astype(int)
    assert (copies(rng.random((300, 5))[shop], y) == np.arange(2000)).all()


@pytest.mark.parametrize(
    ("target", "column", "drifts"),
    [
        (lambda t, a, noise: a + noise, "day", False),
        (lambda t, a, noise: a + noise + 5 * (np.arange(len(t)) % 7 == 0), "day", False),
        (lambda t, a, noise: noise.cumsum(), "day", True),
        (lambda t, a, noise: 100 * a + noise + 3 * t, "day", True),  # hidden behind a stronger column
        (lambda t, a, noise: a * (3 - 4 * t) + noise, "day", True),  # the relation drifts, and the mean stays
        (lambda t, a, noise: np.where(noise + 2 * t > 1, "yes", "no"), "day", True),
        (lambda t, a, noise: noise + 3 * t, "date_of_birth", False),
    ],
)
def test_drift_is_found_where_there_is_some(rng, target, column, drifts):
    a, noise = rng.normal(size=(2, 600))
    columns = {column: pd.date_range("2020-01-01", periods=600), "a": a, "y": target(np.arange(600) / 600, a, noise)}
    table = Table(pd.DataFrame(columns))
    encoder, names, *_ = infer_schema(table, Roles(targets=["y"]))
    (batch,) = encoder.batches(table, names)
    later = drifting_rows(encoder, batch.x, batch.y, 0.2)
    assert (later and np.flatnonzero(later.chosen).tolist()) == (list(range(480, 600)) if drifts else None)


def test_only_targets_beyond_a_wide_gap_are_left_out(rng):
    claims = np.where(np.arange(1000) % 200 == 0, 1e5, 0)
    for y in (rng.lognormal(0, 2, 1000), claims):
        assert tame_rows(y[:, None], ["y"]).all()
    y = rng.normal(50, 5, (1000, 1))
    y[[3, 4, 5]] = [[99999], [99999], [-99999]]
    with pytest.warns(fg.FlatgradWarning, match="3 outliers"):
        assert np.flatnonzero(~tame_rows(y, ["y"])).tolist() == [3, 4, 5]


def split_in_parts(x, y, chunk_rows):
    """The rows that train and those that are held out."""
    with split(cut(Batch(x, y), 70), 0.2, 0, chunk_rows, partial(draws_by_content, seed=0)) as data:
        chunks = [data.training] if data.everything else data.training.chunks(np.random.default_rng(0))
        return np.concatenate([chunk.x for chunk in chunks]), data.validation.x


@pytest.mark.parametrize(("chunk_rows", "held"), [(300, 300), (1000, 600), (None, 600)])
def test_copies_stay_together_in_a_table_that_streams(chunk_rows, held):
    rng = np.random.default_rng(0)
    x, y, rows = rng.random((1000, 3)), rng.integers(2, size=1000), rng.permutation(3000) % 1000
    training, held_out = split_in_parts(x[rows], y[rows], chunk_rows)
    assert len(training) + len(held_out) == 3000
    assert len(held_out) == pytest.approx(held, rel=0.15)
    assert not np.isin(held_out[:, 0], training[:, 0]).any()


def test_rows_that_agree_by_chance_are_on_both_sides_in_a_table_that_streams():
    x = np.random.default_rng(0).integers(3, size=(3000, 2)).astype(np.float32)
    training, held_out = split_in_parts(x, (x.sum(1) > 1).astype(int), 1000)
    assert len(np.unique(training, axis=0)) == len(np.unique(held_out, axis=0)) == 9

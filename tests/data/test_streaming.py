import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flatgrad.data.batching import Batch
from flatgrad.data.rows import cut
from flatgrad.data.streaming import split
from flatgrad.errors import DataError


def numbered(rows, classes=2):
    """Sorted by class. Each example holds its own number, in two inputs of different types."""
    ids = np.arange(rows)
    return Batch(
        {"a": ids[:, None].astype(np.float32), "b": np.tile(ids[:, None, None], (2, 3))}, ids * classes // rows
    )


def ids_of(batch, rows):
    ids = batch.x["a"][:, 0].astype(int)
    assert (batch.x["b"] == ids[:, None, None]).all()
    assert (batch.y == ids * 2 // rows).all()
    return ids.tolist()


@given(st.integers(2, 200), st.integers(1, 50), st.integers(2, 60), st.sampled_from([0, 0.2, 0.9]))
def test_every_example_is_used_once_and_stays_whole(rows, piece, chunk_rows, fraction):
    with split(cut(numbered(rows), piece), fraction, 0, chunk_rows) as data:
        assert (data.everything is None) == (rows > chunk_rows)
        chunks = [data.training] if data.everything else list(data.training.chunks(np.random.default_rng(0), 7))
        held_out = ids_of(data.validation, rows) if data.validation else []
    assert sorted(held_out + [index for chunk in chunks for index in ids_of(chunk, rows)]) == list(range(rows))
    assert all(len(chunk.y) % 7 == 0 for chunk in chunks[:-1])
    assert len(held_out) <= min(chunk_rows, fraction * rows + 1)


def test_chunks_of_sorted_data_are_mixed_and_differ_between_epochs():
    with split(cut(numbered(1000), 70), 0.1, 0, 100) as data:
        first, second = (list(data.training.chunks(np.random.default_rng(seed))) for seed in (0, 1))
        assert data.validation.y.mean() == 0.5
    assert [chunk.y.mean() for chunk in first] == [0.5] * 10
    assert first[0].y.tolist() != sorted(first[0].y)
    assert set(ids_of(first[0], 1000)) != set(ids_of(second[0], 1000))


def test_classes_keep_their_shares_and_a_lone_example_is_trained_on():
    y = np.array([0] * 79 + [1] + [2] * 20)
    with split([Batch(np.zeros((100, 1)), y)], 0.2, 3) as data:
        assert np.bincount(data.validation.y).tolist() == [15, 0, 4]


def test_no_examples_is_an_error():
    with pytest.raises(DataError, match="no rows"), split([], 0.2, 0):
        pass

"""`validation_split` and `steps_per_epoch`."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

import flatgrad as fg
from flatgrad.data import blocks

X = np.random.default_rng(0).normal(size=(100, 4)).astype("f4")
SORTED = np.repeat([0, 1, 2], [70, 20, 10])
BATCHES = [(X[start::10], SORTED[start::10]) for start in range(7)]


def network(seed=0):
    return fg.MultiLayerNetwork([fg.Dense(8, "tanh"), fg.Output(3, dropout=0.1)], (4,), updater=fg.Adam(), seed=seed)


def rows_seen(seed=0, **options):
    """For each epoch, the rows of training and then those of validation, which are told by their labels."""
    seen = []

    def rows(labels, outputs):
        seen.append(labels.astype(int).tolist())
        return 0

    net = fg.MultiLayerNetwork([fg.Output(1, loss="mae")], (4,), seed=seed)
    net.fit(X, np.arange(100), metrics=[rows], **options)
    return seen


def test_the_split_is_seeded_and_the_same_in_every_epoch():
    training, held_out, again, held_again = rows_seen(validation_split=0.2, epochs=2)
    assert sorted(training + held_out) == list(range(100))
    assert (len(held_out), held_again, sorted(again)) == (20, held_out, sorted(training))
    assert np.ptp(held_out) > 70
    assert rows_seen(validation_split=0.2)[1] == held_out != rows_seen(1, validation_split=0.2)[1]


@pytest.mark.parametrize("form", ["arrays", "lists", "frames", "one-hot", "bulky"])
def test_sorted_classes_are_held_out_alike_whatever_their_form(form, monkeypatch):
    def rarest(labels, outputs, sample_weight):
        return np.sum(labels == 2)

    if form == "bulky":
        monkeypatch.setattr(blocks, "BLOCK_VALUES", 64)
    x, y = {
        "lists": (X.tolist(), SORTED.tolist()),
        "frames": (pd.DataFrame(X, range(100, 0, -1), list("abcd")), pd.Series(SORTED, range(100, 0, -1))),
        "one-hot": (X, np.eye(3)[SORTED]),
        "bulky": (X.astype(float), SORTED),
    }.get(form, (X, SORTED))
    options = {"validation_split": 0.2, "sample_weight": 1 + abs(X[:, 0]), "epochs": 2}
    history = network().fit(x, y, metrics=[rarest], **options)
    assert history.metrics == {"rarest": [8, 8], "validation_rarest": [2, 2]}
    assert history.validation_scores == pytest.approx(network().fit(X, SORTED, **options).validation_scores)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, SORTED), {"validation_split": 20}, "a share of the rows"),
        ((X, SORTED), {"validation_split": 0.2, "validation_data": (X, SORTED)}, "Give one of them"),
        ((BATCHES,), {"validation_split": 0.2}, "needs arrays"),
        ((X[:3], SORTED[:3]), {"validation_split": 0.2}, "holds out none"),
        ((X, SORTED[1:]), {"validation_split": 0.2}, "one row per example"),
        ((np.where(np.arange(100)[:, None] == 77, np.nan, X), SORTED), {"validation_split": 0.9}, "row 77"),
        ((X, SORTED), {"steps_per_epoch": 0}, "steps_per_epoch"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(fg.FlatgradError, match=message):
        network().fit(*data, **options)


def test_short_epochs_go_through_all_rows_before_any_comes_again():
    epochs = rows_seen(steps_per_epoch=3, batch_size=8, epochs=9)
    assert {len(rows) for rows in epochs} == {24}
    first, second = np.concatenate(epochs)[:200].reshape(2, 100)
    assert sorted(first) == sorted(second) == list(range(100))
    assert (first != second).any()


class Reread:
    def __iter__(self):
        return iter(BATCHES)


@pytest.mark.parametrize("source", [lambda: BATCHES, Reread, lambda: itertools.cycle(BATCHES)])
def test_epochs_of_batches_go_on_where_the_last_one_ended(source):
    net, twin = network(), network()
    history = net.fit(source(), epochs=4, steps_per_epoch=5)
    scores = [twin.train_batch(*batch) for batch in (BATCHES * 3)[:20]]
    assert history.epoch_scores == pytest.approx(np.reshape(scores, (4, 5)).mean(1))
    assert (net.epoch, history.expected_steps) == (4, 20)


@pytest.mark.parametrize("data", [(X, SORTED), (BATCHES,)], ids=["arrays", "list"])
def test_short_epochs_resume_exactly(data):
    whole, cut = network(), network()
    expected = whole.fit(*data, epochs=4, steps_per_epoch=5).epoch_scores
    cut.fit(*data, max_steps=8, steps_per_epoch=5)
    resumed = pickle.loads(pickle.dumps(cut))
    assert resumed.fit(*data, epochs=3, steps_per_epoch=5).epoch_scores == pytest.approx(expected[1:])
    np.testing.assert_array_equal(resumed.params, whole.params)


def test_a_generator_is_read_no_further_than_needed_and_may_end():
    stream, net = (batch for batch in BATCHES), network()
    net.fit(stream, epochs=2, steps_per_epoch=2)
    with pytest.warns(fg.FlatgradWarning, match="ended after 1 of the 2 batches of epoch 2") as caught:
        history = net.fit(stream, epochs=9, steps_per_epoch=2)
    assert (net.iteration, len(history.epoch_scores), caught[0].filename) == (7, 2, __file__)

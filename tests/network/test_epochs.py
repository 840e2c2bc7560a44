"""Which rows an epoch visits, when it is validated, and the scale of its score."""

import io
import pickle
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import flatgrad as fg
from flatgrad.data import blocks

rng = np.random.default_rng(0)
ROWS, ZEROS = np.arange(1.0, 13)[:, None], np.zeros((12, 1))
X, Y = rng.normal(size=(24, 4)).astype(np.float32), rng.integers(3, size=24)
SERIES = rng.normal(size=(8, 1, 23)).astype(np.float32)


def tracer():
    """With batches of one, its scores are the rows that it visits."""
    return fg.MultiLayerNetwork([fg.LossLayer(loss="l1")], (1,), seed=0)


def classifier(**options):
    return fg.MultiLayerNetwork([fg.Dense(8, "tanh"), fg.Output(3)], (4,), seed=0, **options)


def recurrent(**options):
    return fg.MultiLayerNetwork(
        [fg.LSTM(4), fg.RnnOutput(1, "identity", "mse")], (1, None), tbptt_length=5, seed=0, **options
    )


def reloaded(net):
    fg.save(net, file := io.BytesIO())
    return fg.load(file.getvalue())


def listed(x, y, size=1):
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]


def refilled(x, y, size):
    features, labels = x[:size].copy(), y[:size].copy()
    for batch in listed(x, y, size):
        features[:], labels[:] = batch
        yield features, labels


@pytest.mark.parametrize("carry", [lambda net: net, reloaded, lambda net: pickle.loads(pickle.dumps(net))])
@pytest.mark.parametrize(
    "form", [lambda x: (x, ZEROS), lambda x: (sparse.csr_array(x), ZEROS), lambda x: listed(x, ZEROS)]
)
def test_only_the_same_data_goes_on_in_mid_epoch(carry, form, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 4)
    net, edited = tracer(), np.where(ROWS == 7, 99, ROWS)
    seen = net.fit(form(ROWS), batch_size=1, max_steps=5).scores.tolist()
    assert sorted(carry(net.copy()).fit(form(edited), batch_size=1).scores) == sorted(edited.ravel())
    rest = carry(net).fit(form(ROWS.copy()), batch_size=1)
    assert sorted([*seen, *rest.scores]) == ROWS.ravel().tolist()
    assert rest.epoch_scores == [6.5]


@pytest.mark.parametrize("change", ["shuffle", "seed", "epoch", "buffer"])
def test_an_epoch_in_another_order_starts_afresh(change):
    net, x = tracer(), ROWS.astype(np.float32)
    net.fit(x, ZEROS, batch_size=1, max_steps=5)
    if change == "buffer":
        x += 1
    elif change != "shuffle":
        setattr(net, change, 3)
    assert sorted(net.fit(x, ZEROS, batch_size=1, shuffle=change != "shuffle").scores) == x.ravel().tolist()


def test_a_pass_whose_rows_were_all_seen_is_counted():
    class Interrupt(fg.Callback):
        step_interval = 12

        def on_step(self, net, history):
            copies.append(net.copy())
            raise KeyboardInterrupt

    copies = [net := tracer()]
    with suppress(KeyboardInterrupt):
        net.fit(ROWS, ZEROS, batch_size=1, callbacks=[Interrupt()])
    assert (net.epoch, net.position) == (1, (0, 0))
    for twin in copies:
        assert (len(twin.fit(ROWS, ZEROS, batch_size=1).scores), twin.epoch) == (12, 2)


@pytest.mark.parametrize("form", ["arrays", "list", "generator"])
def test_truncated_bptt_goes_on_within_a_batch(form):
    def data():
        return {
            "arrays": (SERIES, SERIES),
            "list": listed(SERIES, SERIES, 4),
            "generator": refilled(SERIES, SERIES, 4),
        }[form]

    whole, net, same = recurrent(updater=fg.Adam()), recurrent(updater=fg.Adam()), data()
    whole.fit(data(), batch_size=4)
    for steps in (2, 5, 1):
        net.fit(same, batch_size=4, max_steps=steps)
        net = net if form == "generator" else reloaded(net)
    net.fit(same, batch_size=4)
    assert (net.iteration, net.epoch, net.metadata) == (10, 1, whole.metadata)
    assert_array_equal(net.params, whole.params)


def test_generators_may_refill_their_buffers():
    net = classifier()
    assert net.fit(X, Y, epochs=2, validation_data=refilled(X, Y, 8)).validation_scores[1] == pytest.approx(
        net.score(X, Y)
    )
    twins = [fg.MultiLayerNetwork([fg.AutoEncoder(2), fg.Output(3)], (4,), seed=0) for _ in range(2)]
    twins[0].pretrain(refilled(X, Y, 8), epochs=2)
    twins[1].pretrain(listed(X, Y, 8), epochs=2)
    assert_array_equal(twins[0].params, twins[1].params)


def test_a_fit_that_ends_within_an_epoch_is_validated():
    net, stream = classifier(), iter(lambda: (X, Y), None)
    assert net.fit(stream, max_steps=3, validation_data=(X, Y)).validation_scores == [pytest.approx(net.score(X, Y))]
    with pytest.raises(fg.ConfigurationError, match="generator makes only one"):
        net.fit(stream, max_steps=3, validation_data=(X, Y), callbacks=[fg.EarlyStopping()])


@pytest.mark.parametrize("minibatch", [True, False])
@pytest.mark.parametrize("form", [(SERIES, SERIES), listed(SERIES, SERIES, 3)])
def test_segments_add_up_to_the_score_of_whole_sequences(minibatch, form):
    net = recurrent(updater=fg.Sgd(1e-12), l2=0.5, minibatch=minibatch)
    penalty = 0.25 * sum(np.sum(view**2) for key, view in net.param_table.items() if key.endswith("W"))
    expected = np.sum((net.predict(SERIES) - SERIES) ** 2) / len(SERIES) + penalty
    history = net.fit(form, batch_size=3, validation_data=(SERIES, SERIES), callbacks=[curves := fg.UpdateRatios()])
    assert [*history.epoch_scores, *history.validation_scores] == pytest.approx([expected] * 2, rel=1e-5)
    assert np.mean([score for _, score in curves.curves.score]) == pytest.approx(expected, rel=0.3)


def test_validation_divides_by_its_weights_if_training_does():
    net, weights = classifier(updater=fg.Sgd(1e-12)), rng.uniform(5, 50, 24)
    expected = np.average(-np.log(net.predict(X)[np.arange(24), Y]), weights=weights)
    data = fg.Batch(X, Y, sample_weight=weights)
    history = net.fit(data, divide_by_weights=True, validation_data=data)
    assert [*history.epoch_scores, *history.validation_scores] == pytest.approx([expected] * 2, rel=1e-5)

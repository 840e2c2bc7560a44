"""Training one batch per call, new learning rates between calls, and tables of which a batch touches few rows."""

import pickle

import numpy as np
import pytest

import flatgrad as fg

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(24, 4)), RNG.integers(3, size=24)


def network(**options):
    options = {"updater": fg.Adam(0.01), "seed": 0, "dtype": "float64"} | options
    return fg.MultiLayerNetwork([fg.Dense(5, "tanh", dropout=0.2), fg.Output(3)], 4, **options)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, np.asfortranarray])
def test_train_batch_is_a_step_of_fit(convert, backend):
    net, expected = network(backend=backend), network()
    scores = [net.train_batch(convert(X[i : i + 8]), convert(Y[i : i + 8])) for i in (0, 8, 16)]
    np.testing.assert_allclose(scores, expected.fit(X, Y, batch_size=8, shuffle=False).scores)
    np.testing.assert_allclose(net.params, expected.params)
    assert (net.iteration, net.epoch) == (3, 0)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("roles", [["mask"], ["label_mask", "sample_weight"], ["mask", "label_mask"]], ids="+".join)
@pytest.mark.parametrize("is_dense", [False, True])
def test_the_short_way_clears_what_masks_hide_as_the_long_way_does(roles, channels_last, is_dense):
    steps = np.arange(5) < np.array([[5], [2], [3], [1]])
    x, y = RNG.normal(size=(4, 5, 2)), RNG.normal(size=(4, 5, 3)) if is_dense else RNG.integers(3, size=(4, 5))
    x[~steps], y[~steps] = np.nan if "mask" in roles else 7, -100 if "label_mask" in roles else 1
    x, y = (array if channels_last or array.ndim == 2 else array.swapaxes(1, 2) for array in (x, y))
    layers = [fg.Conv1D(3, 3, padding="same"), fg.RnnOutput(3, loss="cosine_proximity" if is_dense else None)]
    net = fg.MultiLayerNetwork(layers, x.shape[1:], channels_last=channels_last, updater=fg.Sgd(0.1))
    given, expected = {role: RNG.uniform(size=4) if role == "sample_weight" else steps for role in roles}, net.copy()
    score = net.fast_path.train(x, y, fg.Batch(x, y, **given)[2:])
    assert score == expected.fit(x, y, shuffle=False, **given).scores[0]
    np.testing.assert_array_equal(net.params, expected.params)


@pytest.mark.parametrize(("role", "wrong"), [("mask", 2), ("label_mask", np.nan), ("sample_weight", -1)])
def test_a_later_batchs_factors_are_checked_too(role, wrong):
    net = network()
    net.train_batch(X, Y, **{role: np.ones(24)})
    with pytest.raises(fg.DataError, match=f"{role} must"):
        net.train_batch(X, Y, **{role: np.where(Y, 1, wrong)})
    assert net.iteration == 1


def test_advantages_take_the_short_way_and_are_still_checked():
    net, expected, advantages = network(), network(), np.eye(3)[Y] * 5 * X[:, :1]
    assert net.fast_path.train(X, advantages) == expected.fit(X, advantages, shuffle=False).scores[0]
    with pytest.raises(fg.DataError, match="shares from 0 to 1"):
        net.train_batch(X, advantages + 0.1)


def test_train_batch_takes_weights():
    net, expected = network(), network()
    net.train_batch(X, Y, sample_weight=Y + 1.0)
    expected.fit(X, Y, sample_weight=Y + 1.0, shuffle=False)
    np.testing.assert_array_equal(net.params, expected.params)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X * np.where(Y == 2, np.nan, 1)[:, None], Y, "finite"),
        (X, Y + 1, "0 to 2"),
        (X, Y / 2, "whole"),
        (X * 1e300, Y, "finite"),
    ],
)
def test_a_later_batch_is_checked_as_the_first_is(x, y, message):
    net = network(dtype="float32")
    net.train_batch(X, Y)
    before = net.params.copy()
    for train in (lambda: net.train_batch(x, y), lambda: net.fit([(x, y)])):
        with pytest.raises(fg.DataError, match=message):
            train()
    assert net.iteration == 1
    np.testing.assert_array_equal(net.params, before)


@pytest.mark.parametrize("rule", [fg.Adam, fg.Nesterovs, fg.RmsProp])
def test_rates_set_by_hand_are_a_schedule_and_need_no_new_program(rule):
    rates = [0.01, 0.03, 0.002, 0.02]
    net = network(updater=rule(0.5), weight_decay=0.1)
    expected = network(updater=rule(fg.MapSchedule(dict(enumerate(rates)))), weight_decay=0.1)
    programs = set()
    for rate in rates:
        net.set_learning_rate(rate)
        assert net.train_batch(X, Y) == pytest.approx(expected.train_batch(X, Y), rel=1e-12)
        programs |= set(net.engine.runs._runs.values())
        assert rate == 0.03 or pickle.loads(pickle.dumps(net)).layers[0].updater == net.defaults.updater == rule(rate)
    np.testing.assert_allclose(net.params, expected.params, rtol=1e-12)
    assert len(programs) == 1


def test_one_layers_rate_after_all_layers_rates():
    net = network(updater=fg.Sgd(0.1))
    net.train_batch(X, Y)
    net.set_learning_rate(0.2)
    net.set_learning_rate(0.0, layer=0)
    before = net.params.copy()
    net.train_batch(X, Y)
    np.testing.assert_allclose(before - net.params, np.repeat([0, 0.2], [25, 18]) * net.gradients / 24, atol=1e-15)


def embedding(rule, **options):
    layers = [fg.EmbeddingSequence(500, 3, lazy_updates=options.pop("lazy", False)), fg.GlobalPool("avg"), fg.Output(3)]
    return fg.MultiLayerNetwork(layers, (None,), updater=rule, seed=0, dtype="float64", **options)


BATCHES = [(RNG.integers(20, size=(4, steps)) * 20, Y[:4]) for steps in (3, 3, 5, 3, 2)]


@pytest.mark.parametrize("rule", [fg.Sgd(0.5), fg.AdaGrad(0.5)], ids=str)
def test_updating_touched_rows_alone_changes_no_number(rule, backend):
    net, dense = embedding(rule, backend=backend), embedding(rule)
    net.compute_gradients(np.arange(12).reshape(4, 3), Y[:4])
    for x, y in BATCHES:
        net.train_batch(x, y)
        dense.compute_gradients(x, y)
        dense.apply_gradients(batch_size=4)
        np.testing.assert_allclose(net.gradients, dense.gradients, atol=1e-14)
    np.testing.assert_allclose(net.params, dense.params, atol=1e-14)
    np.testing.assert_allclose(net.updater.state, dense.updater.state, atol=1e-14)
    assert net.engine.writer.sparse_rows


def test_lazy_updates_hold_the_momentum_of_other_rows(backend):
    net, dense = embedding(fg.Adam(0.1), lazy=True, backend=backend, l2=0.01), embedding(fg.Adam(0.1), l2=0.01)
    for x, y in BATCHES:
        others = np.setdiff1d(np.arange(500), x)
        views = [dense.param_table["0_W"], *(slot.reshape(3, 500).T for slot in dense.updater.state_of("0_W").values())]
        before = [view[others] for view in views]
        assert net.train_batch(x, y) == pytest.approx(dense.train_batch(x, y))
        for view, kept in zip(views, before, strict=True):
            view[others] = kept
    np.testing.assert_allclose(net.params, dense.params, atol=1e-14)

"""Inputs at the edges that must give the right numbers, or a message."""

import pickle
import threading
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import flatgrad as fg
from flatgrad.data import blocks
from flatgrad.sklearn import FlatClassifier, FlatRegressor

rng = np.random.default_rng(0)
X, CLASSES = rng.normal(size=(40, 4)), rng.integers(3, size=40)


def chain(*layers, shape=(4,), **options):
    return fg.MultiLayerNetwork(list(layers) or [fg.Dense(5, "tanh"), fg.Output(3)], shape, seed=0, **options)


def normalizing():
    return chain(fg.Dense(5), fg.BatchNormalization(), fg.Output(3))


@pytest.mark.parametrize(("rows", "cuts"), [(33, [16]), (39, [16]), (40, [16, 32]), (18, [])])
def test_a_few_last_rows_join_the_batch_before_them_under_batch_statistics(rows, cuts):
    ours, by_hand = normalizing(), normalizing()
    history = ours.fit(X[:rows], CLASSES[:rows], batch_size=16, shuffle=False)
    by_hand.fit(list(zip(np.split(X[:rows], cuts), np.split(CLASSES[:rows], cuts), strict=True)))
    np.testing.assert_array_equal(ours.params, by_hand.params)
    assert history.expected_steps == len(cuts) + 1


@pytest.mark.parametrize("extra", [1, 2, 5])
def test_a_few_more_rows_do_not_spoil_a_regression(extra):
    x = rng.normal(size=(400, 4))
    model = FlatRegressor((16,), batch_norm=True, batch_size=100, learning_rate_init=0.01, random_state=0, max_iter=400)
    assert model.fit(x[: 200 + extra], x[: 200 + extra].sum(1)).score(x[300:], x[300:].sum(1)) > 0.97


def test_a_batch_that_is_too_small_is_named():
    with pytest.raises(fg.DataError, match="batch of 1"):
        normalizing().train_batch(X[:1], CLASSES[:1])


def test_a_batch_that_is_all_masked_leaves_the_running_statistics():
    net = normalizing()
    net.train_batch(X, CLASSES, mask=np.zeros(40))
    np.testing.assert_array_equal(net.param_table["1_log10stdev"], 0)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e30, -100])
def test_what_lies_under_a_mask_does_not_matter(junk, channels_last):
    x, y, mask = rng.normal(size=(6, 2, 5)), rng.integers(3, size=(6, 5)), np.arange(5) < np.arange(6)[:, None] % 4 + 2

    def results(fill):
        layers = fg.Conv1D(3, kernel_size=3, padding="same"), fg.LSTM(3), fg.RnnOutput(3)
        net = chain(*layers, shape=(5, 2) if channels_last else (2, 5), channels_last=channels_last)
        features, labels = np.where(mask[:, None], x, fill), np.where(mask, y, fill)
        scaler = fg.Standardizer().fit(features, mask=mask)
        features = features.transpose(0, 2, 1) if channels_last else features
        net.fit(features, labels, mask=mask)
        figures = net.score(features, labels, mask=mask, label_mask=mask), fg.evaluate(net, features, labels, mask=mask)
        return net.params, net.predict(features, mask=mask), figures[0], figures[1].log_loss, scaler.std

    for got, expected in zip(results(junk), results(0), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_a_gap_beside_a_mask_is_still_refused():
    y = np.ones((40, 2))
    y[0] = np.nan
    with pytest.raises(fg.DataError, match="row 0, position 1"):
        chain(fg.Output(2, "identity", "mse")).fit(X, y, label_mask=np.tile([0, 1], (40, 1)))


FORMS = {
    "tuple": lambda: (X, CLASSES),
    "batch": lambda: fg.Batch(X, CLASSES),
    "list of batches": lambda: [(X[:10], CLASSES[:10]), (X[10:], CLASSES[10:])],
    "tuple of batches": lambda: ((X[:10], CLASSES[:10]), (X[10:], CLASSES[10:])),
    "loader": lambda: [[X[:20], CLASSES[:20]], [X[20:], CLASSES[20:]]],
    "generator": lambda: ((X[i : i + 8], CLASSES[i : i + 8]) for i in range(0, 40, 8)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_call_takes_every_form_of_data(form):
    net = chain(l2=0.1)
    scores = net.fit(X, CLASSES, epochs=2, validation_data=form()).validation_scores
    assert scores[-1] == pytest.approx(net.score(X, CLASSES)) == pytest.approx(net.score(form()))
    assert fg.evaluate(net, form()).log_loss == pytest.approx(fg.evaluate(net, X, CLASSES).log_loss)
    np.testing.assert_allclose(net.predict(form()), net.predict(X), rtol=1e-5)
    np.testing.assert_allclose(fg.Standardizer().fit(form()).std, X.std(0))
    assert len(net.fit(form()).epoch_scores) == 1
    assert len(chain(fg.AutoEncoder(2), fg.Output(3)).pretrain(form()).epoch_scores) == 1


def test_lists_of_numbers_are_features():
    net, x, y = chain(), X[:2].tolist(), np.eye(3)[:2].tolist()
    assert net.score((x, y)) == net.score(X[:2], [0, 1])
    np.testing.assert_array_equal(net.predict(list(X[:2])), net.predict(X[:2]))


@pytest.mark.parametrize("value", [2, -1])
def test_weights_in_place_of_a_mask_are_refused(value):
    with pytest.raises(fg.DataError, match="sample_weight"):
        chain().fit([(X, CLASSES, np.full(40, value))])


@pytest.mark.parametrize("library", [pd, pl])
def test_columns_are_matched_by_name_also_after_saving(library, tmp_path):
    frame, net = library.DataFrame(dict(zip("abcd", X.T, strict=True))), chain()
    net.fit(frame, CLASSES)
    fg.save(net, tmp_path / "net.zip")
    for other in (net, fg.load(tmp_path / "net.zip"), pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(other.predict(frame[list("dbac")]), net.predict(X))
    with pytest.warns(fg.FlatgradWarning, match="by position"):
        renamed = net.predict(library.DataFrame(dict(zip("wxyz", X.T, strict=True))))
    np.testing.assert_array_equal(renamed, net.predict(X))
    scaler = fg.MinMaxScaler().fit(frame)
    np.testing.assert_array_equal(scaler.transform(frame[list("dbac")]), scaler.transform(X))


def test_early_stopping_watches_the_loss_without_the_penalty():
    net, stopping = chain(l2=0.5), fg.EarlyStopping(3)
    history = net.fit(X, CLASSES, epochs=5, validation_data=(X, CLASSES), callbacks=[stopping])
    assert stopping.best_score == pytest.approx(-np.log(net.predict(X)[np.arange(40), CLASSES]).mean(), rel=1e-5)
    assert min(history.validation_scores) > stopping.best_score + 0.1


def test_a_monitor_must_give_a_number():
    with pytest.raises(fg.ConfigurationError, match="gave None"):
        chain().fit(X, CLASSES, callbacks=[fg.EarlyStopping(monitor=lambda net: None, mode="min")])


def test_a_rare_class_is_named_by_its_label():
    with pytest.raises(fg.DataError, match=r"\['odd'\]"):
        FlatClassifier(early_stopping=True).fit(X, ["odd"] + ["usual"] * 39)


CHANGES = {
    "params": lambda net: setattr(net, "params", np.zeros(net.n_params)),
    "gradients": lambda net: setattr(net, "gradients", np.zeros(net.n_params)),
    "table": lambda net: net.param_table.__setitem__("0_b", 1),
    "state": lambda net: setattr(net.updater, "state", np.zeros(2 * net.n_params)),
    "reset": lambda net: net.updater.reset(),
    "iteration": lambda net: setattr(net, "iteration", 3),
    "seed": lambda net: setattr(net, "seed", 3),
    "rate": lambda net: net.set_learning_rate(0.5),
    "recurrent state": lambda net: net.rnn_clear_state(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_waits_for_its_turn(change):
    net = chain(updater=fg.Adam())
    thread = threading.Thread(target=change, args=[net])
    with net.engine.state.lock:
        thread.start()
        thread.join(0.05)
        assert thread.is_alive()
    thread.join()


def test_an_evaluation_grows_with_the_rows_and_not_with_pairs_of_classes():
    net = chain(fg.Output(20_000))
    fg.evaluate(chain(), X, CLASSES)
    tracemalloc.start()
    result = fg.evaluate(net, X, CLASSES)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6
    assert result.confusions.sum() == 40


@pytest.mark.parametrize("convert", [lambda x: x.astype(np.uint8), sparse.coo_array, np.asfortranarray])
def test_bulky_arrays_go_in_blocks_with_the_same_result(convert, monkeypatch):
    x = (rng.random((70, 900)) < 0.003).astype(np.float32)
    y, weights = rng.integers(3, size=70), rng.random(70)
    whole, ours = chain(shape=(900,)), chain(shape=(900,))
    whole.fit(x, y, sample_weight=weights, batch_size=8, epochs=2)
    expected = whole.predict(x), whole.score(x, y)
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 20_000)
    ours.fit(convert(x), y, sample_weight=weights, batch_size=8, epochs=2)
    np.testing.assert_allclose(ours.params, whole.params, atol=1e-6)
    np.testing.assert_allclose(ours.predict(convert(x)), expected[0], atol=1e-6)
    assert ours.score(convert(x), y) == pytest.approx(expected[1])


@pytest.mark.parametrize(("join", "reference"), [(fg.Maximum(), np.max), (fg.Multiply(), np.prod)])
def test_many_inputs_of_a_vertex(join, reference):
    towers = {f"d{i}": (fg.Dense(3, "sigmoid"), "x") for i in range(9)}
    vertices = towers | {"join": (join, *towers), "out": (fg.Output(3), "join")}
    net = fg.ComputationGraph({"x": (4,)}, vertices, ["out"], seed=0, dtype="float64")
    values = net.activations(X)
    np.testing.assert_allclose(values["join"], reference([values[name] for name in towers], axis=0))
    fg.check_gradients(net, X[:4], CLASSES[:4])


@pytest.mark.parametrize("kind", [fg.Standardizer, fg.MinMaxScaler])
def test_a_constant_column_keeps_its_units(kind):
    assert kind().fit(np.full((7, 1), 0.1)).transform([[2.1]]).item() == pytest.approx(2)


def test_a_ramp_counts_epochs_if_it_is_told_to():
    assert fg.RampSchedule(1.0, 4, by="epoch").value_at(100, 1) == 0.5


@pytest.mark.parametrize("steps", range(1, 8))
def test_truncated_bptt_goes_on_in_the_middle_of_a_batch(steps, tmp_path):
    x, y = rng.normal(size=(8, 2, 12)), rng.integers(3, size=(8, 12))
    straight, cut = (chain(fg.LSTM(3), fg.RnnOutput(3), shape=(2, None), tbptt_length=3) for _ in "ab")
    straight.fit(x, y, batch_size=4)
    cut.fit(x, y, batch_size=4, max_steps=steps)
    fg.save(cut, tmp_path / "net.zip")
    resumed = fg.load(tmp_path / "net.zip")
    resumed.fit(x, y, batch_size=4)
    np.testing.assert_array_equal(resumed.params, straight.params)
    assert resumed.metadata == {}


def test_one_hinge_output_takes_labels_of_zero_for_minus_one():
    net = chain(fg.Output(1, "identity", "hinge"))
    twin = net.copy()
    assert net.train_batch(X, CLASSES % 2) == twin.train_batch(X, 2 * (CLASSES % 2) - 1)
    np.testing.assert_array_equal(net.params, twin.params)
    assert fg.evaluate(net, X, CLASSES % 2).accuracy == ((net.predict(X)[:, 0] > 0) == CLASSES % 2).mean()

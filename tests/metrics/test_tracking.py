"""The metrics of `fit` are scikit-learn's, of the outputs that its own steps and its validation computed."""

import io
import pickle

import numpy as np
import pytest
from sklearn import metrics as sk

import flatgrad as fg

rng = np.random.default_rng(0)
X = rng.normal(size=(150, 4)).astype("f4")
CLASSES, SIZES, WEIGHTS = (X[:, :3] + rng.normal(size=(150, 3))).argmax(1), 50 + 9 * X[:, :2], rng.uniform(size=150)


def network(head, rate=0.0, **options):
    return fg.MultiLayerNetwork([fg.Dense(8, "tanh"), head], (4,), updater=fg.Sgd(rate), seed=0, **options)


def two_heads(**options):
    vertices = {
        "trunk": (fg.Dense(8, "tanh"), "x"),
        "kind": (fg.Output(3), "trunk"),
        "size": (fg.Output(2, loss="mse", loss_weight=0.01), "trunk"),
    }
    return fg.ComputationGraph({"x": (4,)}, vertices, ["kind", "size"], seed=0, **options)


def batches(y, **factors):
    parts = [slice(start, start + 32) for start in range(0, len(X), 32)]
    return [fg.Batch(X[part], y[part], **{name: a[part] for name, a in factors.items()}) for part in parts]


def assert_figures(history, expected, prefixes=("", "validation_")):
    for prefix in prefixes:
        assert {name: history.metrics[prefix + name][-1] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("as_list", [False, True])
def test_classes(as_list, backend):
    def brier(labels, outputs, sample_weight):
        return np.average(((np.eye(3)[labels] - outputs) ** 2).sum(1), weights=sample_weight)

    net, data = network(fg.Output(3), backend=backend), fg.Batch(X, CLASSES, sample_weight=WEIGHTS)
    p, options = net.predict(X), {"sample_weight": WEIGHTS}
    expected = {
        "accuracy": sk.accuracy_score(CLASSES, p.argmax(1), **options),
        "f1": sk.f1_score(CLASSES, p.argmax(1), average="macro", **options),
        "log_loss": sk.log_loss(CLASSES, p, **options),
        "top_2_accuracy": sk.top_k_accuracy_score(CLASSES, p, k=2, **options),
        "roc_auc": sk.roc_auc_score(CLASSES, p, multi_class="ovr", **options),
    }
    training = batches(CLASSES, **options) if as_list else data
    history = net.fit(training, epochs=2, validation_data=data, metrics=[*expected, brier])
    assert_figures(history, expected | {"brier": brier(CLASSES, p, WEIGHTS)})
    assert {len(series) for series in history.metrics.values()} == {2}


def test_training_figures_are_of_each_step_with_its_dropout_and_before_its_update():
    net = network(fg.Output(3, dropout=0.3), 0.3)
    twin, said = net.copy(), []
    for x, y, *_ in batches(CLASSES):
        said.append(twin.predict(x, training=True).argmax(1))
        twin.train_batch(x, y)
    history = net.fit(X, CLASSES, shuffle=False, metrics="accuracy")
    assert history.metrics == {"accuracy": [pytest.approx(np.mean(np.concatenate(said) == CLASSES))]}
    np.testing.assert_array_equal(net.params, twin.params)


def test_class_weights_change_no_metric():
    net = network(fg.Output(3))
    history = net.fit(X, CLASSES, class_weight=[1, 9, 0], metrics=["accuracy"])
    assert_figures(history, {"accuracy": np.mean(net.predict(X).argmax(1) == CLASSES)}, [""])


def test_quantities_are_in_the_units_of_the_labels():
    net = network(fg.Output(2, loss="mse"))
    net.normalizer = fg.Standardizer().fit(X, SIZES)
    said = net.predict(X, normalize=True)
    history = net.fit(X, SIZES, validation_data=(X, SIZES), metrics=["mae", "r2"], normalize=True)
    assert_figures(history, {"mae": sk.mean_absolute_error(SIZES, said), "r2": sk.r2_score(SIZES, said)})


@pytest.mark.parametrize("width", [1, 3])
def test_yes_or_no_from_logits(width):
    net, y = network(fg.Output(width, loss="logit_xent")), X[:, :width] > 0
    logits, history = net.predict(X), net.fit(X, y, validation_data=(X, y), metrics=["accuracy", "roc_auc"])
    assert_figures(history, {"accuracy": sk.accuracy_score(y, logits > 0), "roc_auc": sk.roc_auc_score(y, logits)})


@pytest.mark.parametrize("options", [{}, {"channels_last": True}, {"tbptt_length": 4}], ids=str)
def test_padded_steps_are_no_cases(options):
    shape = (None, 2) if "channels_last" in options else (2, None)
    net = fg.MultiLayerNetwork([fg.SimpleRnn(4), fg.RnnOutput(3)], shape, updater=fg.Sgd(0), seed=0, **options)
    x, y = rng.normal(size=(9, *(size or 6 for size in shape))), rng.integers(3, size=(9, 6))
    mask = np.arange(6) < rng.integers(1, 7, (9, 1))
    history = net.fit(x, y, mask=mask, batch_size=4, validation_data=(x, y, mask), metrics=["accuracy"])
    said = net.predict(x, mask=mask).argmax(-1 if net.channels_last else 1)
    assert_figures(history, {"accuracy": np.mean(said[mask] == y[mask])})


def test_each_head_has_its_loss_and_the_metrics_of_its_task():
    net, y = two_heads(updater=fg.Sgd(0)), {"kind": CLASSES, "size": SIZES}
    said, history = net.predict(X), net.fit(X, y, validation_data=(X, y), metrics=["accuracy", "mae"])
    expected = {
        "kind_loss": sk.log_loss(CLASSES, said["kind"]),
        "size_loss": sk.mean_squared_error(SIZES, said["size"]),
        "kind_accuracy": np.mean(said["kind"].argmax(1) == CLASSES),
        "size_mae": sk.mean_absolute_error(SIZES, said["size"]),
    }
    assert_figures(history, expected)
    assert len(history.metrics) == 2 * len(expected)
    assert history.epoch_scores[0] == pytest.approx(expected["kind_loss"] + 0.01 * expected["size_loss"], rel=1e-5)
    assert list(pickle.loads(pickle.dumps(net.fit(X, y))).metrics) == ["kind_loss", "size_loss"]


def test_class_weights_by_head():
    y = {"kind": CLASSES, "size": SIZES}
    found = two_heads().fit(X, y, class_weight={"kind": {1: 3}}).scores
    np.testing.assert_array_equal(found, two_heads().fit(X, y, sample_weight={"kind": 1 + 2 * (CLASSES == 1)}).scores)
    with pytest.raises(fg.DataError, match="labels of 'size' are quantities"):
        two_heads().fit(X, y, class_weight={"size": [1, 2]})


@pytest.mark.parametrize("steps", [2, 5])
def test_an_epoch_that_was_saved_within_ends_with_the_same_figures(steps):
    def fit(net, **options):
        return net.fit(X, {"kind": CLASSES, "size": SIZES}, metrics=["f1", "roc_auc", "log_loss", "r2"], **options)

    class Saving(fg.Callback):
        def on_step(self, net, history):
            if net.iteration == 5 + steps:
                fg.save(net, file)

    file = io.BytesIO()
    with pytest.warns(fg.FlatgradWarning, match="loss_weight"):
        whole = fit(two_heads(updater=fg.Adam(0.05), dropout=0.1), epochs=3, callbacks=[Saving()])
    resumed = fit(fg.load(io.BytesIO(file.getvalue())), epochs=2 - (steps == 5))
    for name, series in whole.metrics.items():
        assert resumed.metrics[name] == pytest.approx(series[1 + (steps == 5) :], rel=1e-9)


def test_early_stopping_checkpoints_and_the_progress_line_see_the_metrics(tmp_path, capsys):
    net, stopper = network(fg.Output(3), 0.5), fg.EarlyStopping(2, monitor="validation_accuracy")
    callbacks = [stopper, fg.Checkpoint(tmp_path), fg.Progress()]
    history = net.fit(
        X[:99],
        CLASSES[:99],
        epochs=99,
        validation_data=(X[99:], CLASSES[99:]),
        metrics=["accuracy"],
        callbacks=callbacks,
    )
    best = np.mean(fg.load(fg.Checkpoint.best(tmp_path)).predict(X[99:]).argmax(1) == CLASSES[99:])
    assert stopper.stopped_early
    assert best == pytest.approx(max(history.metrics["validation_accuracy"])) == stopper.best_score
    assert f"  accuracy {history.metrics['accuracy'][-1]:.4g}  validation_accuracy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (["acc"], "Unknown metric 'acc'"),
        (["accuracy"], "is for regression. Choose from: r2"),
        ({"size": ["mae"]}, "may have the keys"),
        ([lambda y, said: 0, lambda y, said: 1], "is taken"),
    ],
)
def test_metrics_that_cannot_be_had_are_refused_before_training(metrics, message):
    net = network(fg.Output(2, loss="mse"))
    with pytest.raises(fg.ConfigurationError, match=message):
        net.fit(X, SIZES, metrics=metrics)
    assert net.iteration == 0

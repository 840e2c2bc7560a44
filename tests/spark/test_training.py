import os
import signal
import threading
import time

import numpy as np
import pytest

import flatgrad as fg
from tests.spark.support import X, Y, classifier, executor_above
from tests.support import SHARED, needs_shared

pytest.importorskip("pyspark", reason="PySpark is not installed")


from pyspark.ml.linalg import Vectors

from flatgrad.spark import ParameterAveraging, evaluate, jobs, predict
from flatgrad.spark.jobs import reduce_partitions, reduce_some
from flatgrad.spark.replicas import ShippedNetwork

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("spark")]


class AfterRound(fg.Callback):
    def __init__(self, iteration, action):
        self.iteration, self.action = iteration, action

    def on_step(self, net, history):
        if net.iteration == self.iteration:
            self.action(net, history)


@pytest.fixture(scope="module")
def frame(make_frame):
    return make_frame(features=X, label=Y)


def test_one_step_per_round_equals_one_machine_on_the_joined_batch(spark, frame):
    """Six workers need a tree, and five of them have no data in the second round."""
    net, alone = (classifier(fg.Sgd(fg.ExponentialSchedule(0.5, 0.8))) for _ in range(2))
    options = {"epochs": 2, "shuffle": False, "callbacks": [AfterRound(3, lambda net, _: net.set_learning_rate(0.01))]}
    history = ParameterAveraging(6, 10, 1).fit(net, frame, validation_data=frame, **options)
    expected = alone.fit(X, Y, batch_size=60, validation_data=(X, Y), **options)
    np.testing.assert_allclose(net.params, alone.params, rtol=1e-11)
    np.testing.assert_allclose(history.scores, expected.scores, rtol=1e-11)
    np.testing.assert_allclose(history.validation_scores, expected.validation_scores, rtol=1e-11)
    assert (net.iteration, net.epoch) == (4, 2)
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_a_graph_keeps_its_branches_apart(spark):
    vertices = {
        "zebra": (fg.Dense(5, activation="tanh"), "b"),
        "apple": (fg.Dense(5, activation="tanh"), "a"),
        "gap": (fg.Subtract(), "apple", "zebra"),
        "kind": (fg.Output(3), "gap"),
        "size": (fg.Output(1, activation="identity", loss="mse"), "gap"),
    }
    net, alone = (
        fg.ComputationGraph({"a": 2, "b": 2}, vertices, ["kind", "size"], updater=fg.Sgd(0.1), seed=0, dtype="float64")
        for _ in range(2)
    )
    x, y, weights = {"a": X[:, :2], "b": X[:, 2:]}, {"kind": Y, "size": X.sum(1)}, 1 + Y / 2
    records = [
        (Vectors.dense(a, b), c, d, int(kind), a + b + c + d, float(weight))
        for (a, b, c, d), kind, weight in zip(X.tolist(), Y, weights, strict=True)
    ]
    frame = spark.createDataFrame(records, ["vector", "c", "d.cm", "kind", "size", "weight"])
    features = {"a": "vector", "b": ["c", "d.cm"]}
    ParameterAveraging(2, 16, 1).fit(net, frame, features_col=features, weight_col="weight", shuffle=False)
    alone.fit(x, y, sample_weight=weights, batch_size=32, shuffle=False)
    predicted = predict(net, frame, features_col=features).collect()
    for name, expected in alone.predict(x).items():
        np.testing.assert_allclose([row[f"prediction_{name}"] for row in predicted], expected, rtol=1e-9)
    assert [row.vector for row in predicted] == [record[0] for record in records]


def test_flat_sequences_get_their_shape_and_mask(make_frame):
    rng = np.random.default_rng(0)
    x, y, mask = rng.normal(size=(12, 2, 5)), rng.integers(3, size=(12, 5)), np.arange(5) < rng.integers(1, 6, (12, 1))
    net, alone = (fg.MultiLayerNetwork([fg.RnnOutput(3)], (2, None), updater=fg.Sgd(0.5), seed=0) for _ in range(2))
    frame = make_frame(features=x, label=y, mask=mask)
    ParameterAveraging(2, 6).fit(net, frame, mask_col="mask", label_mask_col="mask")
    alone.fit(x, y, mask=mask, label_mask=mask)
    np.testing.assert_allclose(net.params, alone.params, atol=1e-6)


def test_an_rdd_of_batches_with_the_plain_mean_and_a_local_layer_class(spark):
    class Own(fg.Dense):
        """Executors cannot import this."""

    batches = [(X[:30], Y[:30]), (X[30:40], Y[30:40]), fg.Batch(X[40:], Y[40:])]
    net = fg.MultiLayerNetwork([Own(3), fg.Output(3)], (4,), updater=fg.Adam(0.01), seed=0, dtype="float64")
    first, second = net.copy(), net.copy()
    first.fit(batches[::2])
    second.fit(batches[1:2])
    ParameterAveraging(2, weighted=False).fit(net, spark.sparkContext.parallelize(batches, 2), shuffle=False)
    np.testing.assert_allclose(net.params, (first.params + second.params) / 2)
    np.testing.assert_allclose(net.updater.state, (first.updater.state + second.updater.state) / 2)


@needs_shared
def test_two_workers_learn_mnist_about_as_well_as_one_machine(make_frame):
    with np.load(SHARED / "recordings" / "mnist-1664.npz") as data:
        x, y = data["images"].reshape(-1, 1, 28, 28).astype(np.float32) / 255, data["labels"].astype(int)
    layers = [fg.Flatten(), fg.Dense(64, activation="relu"), fg.Output(10)]
    net, alone = (fg.MultiLayerNetwork(layers, (1, 28, 28), updater=fg.Adam(3e-3), seed=0) for _ in range(2))
    ParameterAveraging(workers=2).fit(net, make_frame(features=x[:1200], label=y[:1200]), epochs=10)
    alone.fit(x[:1200], y[:1200], epochs=10)
    single = (alone.predict(x[1200:]).argmax(1) == y[1200:]).mean()
    distributed = evaluate(net, make_frame(features=x[1200:], label=y[1200:])).accuracy
    print(f"accuracy: {single:.4f} on one machine, {distributed:.4f} on two workers")
    assert single > 0.85
    assert distributed > single - 0.02


def test_a_diverging_worker_stops_the_run_and_leaves_the_last_good_model(make_frame):
    x = X.astype(np.float32)
    x[41] = 1e30
    net, good = (fg.MultiLayerNetwork([fg.Output(1, activation="identity", loss="mse")], 4, seed=0) for _ in range(2))
    with pytest.raises(fg.TrainingError, match=r"Worker 1 failed.*iteration 1\b"):
        ParameterAveraging(2, 16, 1).fit(net, make_frame(features=x, label=Y), shuffle=False)
    good.fit(x[:32], Y[:32])
    np.testing.assert_allclose(net.params, good.params, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "schema", "error", "message"),
    [
        ([], "features array<double>, label int", fg.DataError, "no rows"),
        ([([1.0] * 4, 7)], "features array<double>, label int", fg.DataError, "partition 1.*from 0 to 2"),
        ([([1.0] * 4, None)], "features array<double>, label int", fg.DataError, "'label' has null"),
        ([([1.0] * 4, "cat")], "features array<double>, label string", fg.DataError, "StringIndexer"),
        ([([1.0] * 4, 0)], "x array<double>, label int", fg.DataError, r"no column 'features'.*\['x', 'label'\]"),
    ],
)
def test_bad_data_is_one_clear_error_before_any_training(spark, rows, schema, error, message):
    net = classifier()
    with pytest.raises(error, match=message):
        ParameterAveraging(2).fit(net, spark.createDataFrame(rows, schema))
    assert net.iteration == 0


def test_bad_arguments():
    with pytest.raises(fg.ConfigurationError, match="workers"):
        ParameterAveraging(workers=0)
    with pytest.raises(fg.DataError, match=r"call net\.fit"):
        ParameterAveraging().fit(classifier(), X)


def test_the_tree_is_fixed_and_narrow(spark):
    tree = reduce_partitions(spark.sparkContext.parallelize(range(9), 9), lambda _, items: next(items), list)
    assert tree == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


@pytest.mark.parametrize("result_bytes", [1, jobs._FETCHED_BYTES])
def test_some_partitions_make_the_same_tree_and_run_once_each(spark, tmp_path, result_bytes):
    def visit(index, items):
        (tmp_path / str(number := next(items))).touch(exist_ok=False)
        return index, number

    tree = reduce_some(spark.sparkContext.parallelize(range(15), 15), range(5, 10), visit, list, result_bytes)
    assert tree == [[(0, 5), (1, 6), (2, 7), (3, 8)], [(4, 9)]]
    assert len(list(tmp_path.iterdir())) == 5


def test_replicas_outlive_their_tasks_and_use_the_tasks_cores(spark):
    shipped = ShippedNetwork(spark, classifier(threads=7))

    def visit(*_):
        replica = shipped.replica()
        replica.epoch += 1
        return [(os.getpid(), replica.epoch, replica.options["threads"])]

    visits = reduce_partitions(spark.sparkContext.parallelize(range(16), 16), visit, np.concatenate).tolist()
    assert len({(pid, count) for pid, count, _ in visits}) == 16
    assert max(count for _, count, _ in visits) > 1
    assert {threads for *_, threads in visits} == {1}


SHORT_ROUNDS = ParameterAveraging(workers=2, batch_size=8, averaging_frequency=2)


def noisy_classifier():
    return classifier(fg.Adam(0.01), dropout=0.2)


@pytest.fixture(scope="module")
def undisturbed(frame):
    """A run with shuffling, dropout and updater state, all of which must be repeated exactly."""
    net = noisy_classifier()
    SHORT_ROUNDS.fit(net, frame, epochs=2)
    return net


def test_a_run_resumes_from_a_checkpoint_on_other_partitions(frame, undisturbed, tmp_path):
    callbacks = [fg.Checkpoint(tmp_path, every_steps=1), AfterRound(6, lambda _, history: history.stop())]
    SHORT_ROUNDS.fit(noisy_classifier(), frame, epochs=2, callbacks=callbacks)
    net = fg.load(fg.Checkpoint.latest(tmp_path))
    assert (net.iteration, net.epoch) == (6, 1)
    SHORT_ROUNDS.fit(net, frame.coalesce(1))
    np.testing.assert_array_equal(net.params, undisturbed.params)


def test_killing_an_executor_changes_nothing(spark, frame, undisturbed):
    context = spark.sparkContext

    victim = executor_above(context.parallelize([0], 1).map(lambda _: os.getpid()).collect()[0], spark)
    finished, killed = threading.Event(), threading.Event()

    def kill_during_the_next_job():
        while not finished.is_set() and not context.statusTracker().getActiveStageIds():
            time.sleep(0.002)
        if not finished.is_set():
            os.kill(victim, signal.SIGKILL)
            killed.set()

    net, killer = noisy_classifier(), threading.Thread(target=kill_during_the_next_job)
    try:
        SHORT_ROUNDS.fit(net, frame, epochs=2, callbacks=[AfterRound(2, lambda *_: killer.start())])
    finally:
        finished.set()
    assert killed.is_set()
    np.testing.assert_array_equal(net.params, undisturbed.params)
    np.testing.assert_array_equal(net.updater.state, undisturbed.updater.state)
    assert net.iteration == undisturbed.iteration == 8

"""Gradient sharing on executors. tests/distributed has what does not depend on Spark."""

import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import flatgrad as fg
from tests.spark.support import X, Y, classifier, executor_above

pytest.importorskip("pyspark", reason="PySpark is not installed")
pytest.importorskip("torch", reason="PyTorch is not installed")

from pyspark import TaskContext

from flatgrad.spark import GradientSharing, NetworkEstimator, sharing
from flatgrad.spark.cluster import require_barrier_mode, task_slots
from flatgrad.spark.strategies import chosen_training

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("spark")]


@pytest.fixture(scope="module")
def frame(make_frame):
    return make_frame(features=X, label=Y, weight=1 + Y / 2)


def test_the_workers_equal_one_machine_on_the_joined_batch(spark, frame):
    """The last step has a row for one of the two workers."""
    net, alone = classifier(fg.Adam(0.01)), classifier(fg.Adam(0.01))
    options = {"epochs": 2, "shuffle": False, "class_weight": [1, 2, 3]}
    history = GradientSharing(batch_size=10).fit(net, frame, weight_col="weight", validation_data=frame, **options)
    held_out = fg.Batch(X, Y, sample_weight=1 + Y / 2)
    expected = alone.fit(held_out, batch_size=20, validation_data=held_out, **options)
    np.testing.assert_allclose(net.params, alone.params, rtol=1e-10)
    np.testing.assert_allclose(history.scores, expected.scores, rtol=1e-10)
    np.testing.assert_allclose(history.validation_scores, expected.validation_scores, rtol=1e-10)
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_an_rdd_with_empty_partitions_and_a_worker_without_data(spark):
    """The batch and the model are each larger than a cell."""
    x = np.random.default_rng(0).normal(size=(5, 3000))
    net, alone = (fg.MultiLayerNetwork([fg.Output(3)], 3000, seed=0, dtype="float64") for _ in range(2))
    GradientSharing(2).fit(net, spark.sparkContext.parallelize([(x, Y[:5])], 2))
    alone.fit(x, Y[:5])
    np.testing.assert_allclose(net.params, alone.params, rtol=1e-9)


def test_the_estimator_can_choose_it(frame):
    alone = classifier(fg.Adam(0.01))
    model = NetworkEstimator(alone, strategy="sharing", batchSize=10, shuffle=False).fit(frame)
    alone.fit(X, Y, batch_size=20, shuffle=False)
    np.testing.assert_allclose(model.network.params, alone.params, rtol=1e-10)


def test_a_strategy_refuses_the_settings_of_the_other():
    assert chosen_training(None, 2, 8, None, 1e-3) == GradientSharing(2, 8, 1e-3)
    for arguments in (("sharing", 2, 8, 5, None), ("averaging", 2, 8, None, 1e-3), ("gossip", 2, 8, None, None)):
        with pytest.raises(fg.ConfigurationError, match="strategy"):
            chosen_training(*arguments)


def test_bad_settings(frame, monkeypatch):
    for wrong in ({"workers": 0}, {"batch_size": 0.5}, {"threshold": 0}, {"threshold": "high"}, {"timeout": -1}):
        with pytest.raises(fg.ConfigurationError, match=next(iter(wrong))):
            GradientSharing(**wrong)
    with pytest.raises(fg.ConfigurationError, match=r"all 3 workers at once.*2 task slots"):
        GradientSharing(3).fit(classifier(), frame)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(fg.MissingExtraError, match=r"\[torch\]"):
        GradientSharing(2).fit(classifier(), frame)


@pytest.mark.parametrize(
    ("cores", "settings", "slots"),
    [
        (8, {"master": "local[8]", "task.cpus": 3}, 2),
        (1, {"master": "local[1]", "task.cpus": 0.1}, 10),
        (6, {"master": "local-cluster[2, 3, 1024]", "task.cpus": 0.4}, 14),
        (6, {"master": "yarn", "executor.cores": 3, "task.cpus": 0.1}, 60),
        (99, {"master": "local[4, 2]", "default.parallelism": 99}, 4),
        (6, {"master": "local[*]", "executor.cores": 4}, 6),
        (12, {"master": "spark://cluster:7077", "task.cpus": 2}, 6),
        (15, {"master": "yarn", "executor.cores": 5, "task.cpus": 2}, 6),
        (200, {"master": "yarn", "default.parallelism": 200, "executor.instances": 3, "executor.cores": 4}, 12),
        (200, {"master": "spark://cluster:7077", "default.parallelism": 200, "cores.max": 10}, 10),
        (16, {"executor.cores": 8, "executor.resource.gpu.amount": 2, "task.resource.gpu.amount": 1}, 4),
    ],
)
def test_task_slots_follow_from_the_settings(cores, settings, slots):
    conf = {f"spark.{name}": str(value) for name, value in settings.items()}
    assert task_slots(SimpleNamespace(conf=conf, sparkContext=SimpleNamespace(defaultParallelism=cores))) == slots


@pytest.mark.parametrize("master", ["yarn", "k8s://cluster", "local-cluster[2,1,1024]", ""])
def test_dynamic_allocation_is_named_unless_the_master_ignores_it(master):
    conf = {"spark.master": master, "spark.dynamicAllocation.enabled": "True"}
    with pytest.raises(fg.ConfigurationError, match=r"spark\.dynamicAllocation\.enabled=false"):
        require_barrier_mode(SimpleNamespace(conf=conf))
    for change in (
        {"spark.master": "local[*]"},
        {"spark.master": "local"},
        {"spark.dynamicAllocation.enabled": "false"},
    ):
        require_barrier_mode(SimpleNamespace(conf=conf | change))


def test_slots_that_never_come_free_are_an_error_in_time(spark, frame, monkeypatch, tmp_path):
    def occupy(_):
        (tmp_path / "busy").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.05)

    other_job = threading.Thread(target=spark.sparkContext.parallelize([0], 1).foreach, args=[occupy])

    class Rival(fg.Callback):
        def on_fit_begin(self, net, history):
            other_job.start()
            while not (tmp_path / "busy").exists():
                time.sleep(0.05)

    monkeypatch.setattr(sharing, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(sharing, "_LOADS_ALLOWED", 0)
    try:
        with pytest.raises(fg.ClusterError, match=r"not answered in 1 s.*task slots.*iteration 0"):
            GradientSharing(2, timeout=1).fit(classifier(), frame, callbacks=[Rival()])
    finally:
        (tmp_path / "done").touch()
        other_job.join()


def meddling(action):
    """A rate of 0.01, whose schedule calls `action` in the workers, in the second epoch."""
    driver = os.getpid()

    class Meddling(fg.Schedule):
        def formula(self, epoch):
            if os.getpid() != driver and (epoch == 1).all():
                action()
            return np.full_like(epoch, 0.01)

    return Meddling(by="epoch")


def test_a_task_that_keeps_failing_is_one_clear_error(frame, monkeypatch):
    def fail():
        raise OSError("the disk is full")

    monkeypatch.setattr(sharing, "_ATTEMPTS", 1)
    with pytest.raises(fg.ClusterError, match=r"failed: OSError: the disk is full\. The network stays"):
        GradientSharing(2, 8).fit(classifier(fg.Sgd(meddling(fail))), frame, epochs=2)


def test_killing_an_executor_changes_no_bit(spark, frame, tmp_path, monkeypatch):
    """With shuffling, dropout, updater state and residuals. The first epoch is a segment that the driver keeps."""

    def wait_for_the_end():
        if TaskContext.get().partitionId() == 1 and not (tmp_path / "killed").exists():
            (tmp_path / f"{os.getpid()}.pid").touch()
            time.sleep(60)

    def kill():
        while not (workers := list(tmp_path.glob("*.pid"))):
            if finished.wait(0.05):
                return
        victim = executor_above(int(workers[0].stem), spark)
        (tmp_path / "killed").touch()
        os.kill(victim, signal.SIGKILL)

    training, finished, killer = GradientSharing(2, 8, 1e-3), threading.Event(), threading.Thread(target=kill)
    undisturbed, net = (classifier(fg.Adam(rate), dropout=0.2) for rate in map(meddling, (int, wait_for_the_end)))
    training.fit(undisturbed, frame, epochs=2)
    monkeypatch.setattr("flatgrad.distributed.sharing._REPORTED_BYTES", 1)
    killer.start()
    try:
        training.fit(net, frame, epochs=2)
    finally:
        finished.set()
    assert (tmp_path / "killed").exists()
    np.testing.assert_array_equal(net.params, undisturbed.params)
    np.testing.assert_array_equal(net.updater.state, undisturbed.updater.state)
    assert net.origin.entries == undisturbed.origin.entries
    assert net.iteration == 8

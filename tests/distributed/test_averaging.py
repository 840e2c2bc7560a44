"""Parameter averaging with all workers in this process."""

import pickle
from collections import defaultdict

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.distributed.averaging import Contribution, Snapshot, average
from flatgrad.distributed.chunks import DatasetStatistics, Preparation
from flatgrad.distributed.plan import WorkPlan, assemble
from flatgrad.distributed.scoring import score_sums, total_score
from flatgrad.distributed.trainer import AveragingTrainer


def classifier(updater=None, dtype="float64", **options):
    layers = [fg.Dense(6, activation="tanh"), fg.Output(3)]
    return fg.MultiLayerNetwork(layers, (4,), updater=updater or fg.Sgd(0.1), seed=1, dtype=dtype, **options)


def rows(count):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, 4)), rng.integers(3, size=count)


def fit(net, batches, plan, epochs=1, *, whole=False, attempts=1, spy=None, callbacks=(), weighted=True):
    """Train as a cluster would, with one replica that plays every worker."""
    preparation, parts, first = Preparation(net), defaultdict(list), 0
    for batch in batches:
        chunk = preparation.chunk(fg.Batch(*batch), whole=whole)
        for part, dealt in plan.deal(chunk, first):
            parts[part].append(dealt)
        first += preparation.statistics(chunk).items
    replica = net.copy()

    def run_round(assignment):
        assignment, results = pickle.loads(pickle.dumps(assignment)), []
        for worker, part in enumerate(plan.parts_of(assignment.round.block)):
            if parts[part]:
                tries = [assignment.carry_out(replica, worker, assemble(parts[part])) for _ in range(attempts)]
                results.append(tries[-1])
        if spy is not None:
            spy.append(results)
        return average([result for result in results if result])

    return AveragingTrainer(net, epochs, callbacks).fit_rounds(plan, run_round, weighted=weighted)


def contribution(params, weight, scores=(0.0,)):
    message = fg.ParameterVector(np.asarray(params)).to_bytes()
    return Contribution(Snapshot(message, message), weight, weight, 0, np.array(scores), np.full(len(scores), weight))


def values(message):
    return fg.ParameterVector.from_bytes(message).values


def test_the_mean_is_weighted_and_can_be_taken_in_stages():
    a, b, c = contribution([1.0, 0.0], 1, [6, 2]), contribution([4.0, 3.0], 2, [3]), contribution([0.0, 8.0], 3, [0, 4])
    for mean in (average([a, b, c]), average([a, average([b, c])])):
        np.testing.assert_allclose(values(mean.snapshot.params), [1.5, 5])
        np.testing.assert_allclose(values(mean.snapshot.state), [1.5, 5])
        np.testing.assert_allclose(mean.step_scores, [2, 3.5])
        assert mean.examples == 6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_that_no_worker_changed_keep_every_bit(dtype):
    frozen = np.random.default_rng(0).normal(size=1000).astype(dtype)
    mean = values(average([contribution(frozen, weight) for weight in (7, 13, 3)]).snapshot.params)
    assert mean.dtype == dtype
    np.testing.assert_array_equal(mean, frozen)


@pytest.mark.parametrize(("count", "rounds_per_block"), [(48, 1), (53, 2), (49, 100)])
@pytest.mark.parametrize("updater", [fg.Sgd(fg.ExponentialSchedule(0.5, 0.8)), fg.Nesterovs(0.1)], ids=repr)
def test_one_step_per_round_equals_one_machine_on_the_joined_batch(count, rounds_per_block, updater):
    """It holds for any linear rule. With 49 rows, two of the three workers have no data in the last round."""
    (x, y), net, alone = rows(count), classifier(updater, l2=0.01), classifier(updater, l2=0.01)
    history = fit(net, [(x[:20], y[:20]), (x[20:], y[20:])], WorkPlan(count, 3, 4, 1, rounds_per_block), epochs=2)
    expected = alone.fit(x, y, batch_size=12, epochs=2, shuffle=False)
    np.testing.assert_allclose(net.params, alone.params, rtol=1e-11)
    np.testing.assert_allclose(net.updater.state, alone.updater.state, rtol=1e-9)
    np.testing.assert_allclose(history.scores, expected.scores, rtol=1e-11)
    np.testing.assert_allclose(history.epoch_scores, expected.epoch_scores, rtol=1e-11)
    assert (net.iteration, net.epoch, history.expected_steps) == (alone.iteration, 2, alone.iteration)


@pytest.mark.parametrize(("weighted", "weights"), [(True, [14, 6]), (False, [1, 1])])
def test_a_round_is_the_mean_of_independent_fits(weighted, weights):
    x, y = rows(20)
    batches = [(x[a:b], y[a:b]) for a, b in [(0, 8), (8, 12), (12, 18), (18, 20)]]
    net = classifier(fg.Adam(0.01))
    copies = [net.copy(), net.copy()]
    for worker, copy in enumerate(copies):
        copy.fit(batches[worker::2])
    fit(net, batches, WorkPlan(4, 2, 1, 2), whole=True, weighted=weighted)
    np.testing.assert_allclose(net.params, np.average([copy.params for copy in copies], 0, weights))
    np.testing.assert_allclose(net.updater.state, np.average([copy.updater.state for copy in copies], 0, weights))
    assert net.iteration == 2


def test_schedules_move_across_rounds_and_epochs():
    for unit, change in (("iteration", 4), ("epoch", 1)):
        stopping, steady = classifier(fg.Sgd(fg.MapSchedule({0: 0.1, change: 0.0}, by=unit))), classifier()
        fit(stopping, [rows(32)], WorkPlan(32, 2, 4, 2), epochs=3)
        fit(steady, [rows(32)], WorkPlan(32, 2, 4, 2), epochs=1)
        np.testing.assert_allclose(stopping.params, steady.params, rtol=1e-12)
        assert stopping.iteration == 12


def test_workers_without_data_are_left_out_of_the_plain_mean():
    (x, y), net, alone = rows(2), classifier(), classifier()
    fit(net, [(x, y)], WorkPlan(2, 5, 4, 1), weighted=False)
    alone.fit(x, y)
    np.testing.assert_allclose(net.params, alone.params, rtol=1e-12)


def test_each_worker_has_its_own_noise_and_a_second_attempt_repeats_it():
    x, y = (np.repeat(array, 2, axis=0) for array in rows(8))  # both workers get the same rows

    def messages(attempts, **options):
        spy = []
        fit(classifier(**options), [(x, y)], WorkPlan(16, 2, 4, 2), attempts=attempts, spy=spy)
        return [result.snapshot.params for result in spy[0]]

    assert len(set(messages(1))) == 1
    assert len(set(messages(1, dropout=0.5))) == 2
    assert messages(1, dropout=0.5) == messages(2, dropout=0.5)


class Recorder(fg.Callback):
    def __init__(self, step_interval=1, stop_at=None):
        self.step_interval, self.stop_at, self.events = step_interval, stop_at, []

    def on_step(self, net, history):
        self.events.append(net.iteration)
        if net.iteration == self.stop_at:
            history.stop()

    def on_epoch_end(self, net, history):
        self.events.append("epoch")

    def on_fit_end(self, net, history):
        self.events.append("end")


def test_callbacks_run_after_the_round_that_passes_their_interval():
    every, sparse = Recorder(), Recorder(step_interval=5)
    fit(classifier(), [rows(64)], WorkPlan(64, 2, 4, 3), epochs=2, callbacks=[every, sparse])
    assert every.events == [3, 6, 8, "epoch", 11, 14, 16, "epoch", "end"]
    assert sparse.events == [6, "epoch", 11, 16, "epoch", "end"]


@pytest.mark.parametrize("stop_at", [2, 8, 12])
def test_a_stopped_run_goes_on_bit_for_bit(stop_at):
    plan = WorkPlan(64, 2, 4, 2, rounds_per_block=2, shuffle_seed=1)
    whole, stopped = (classifier(fg.Adam(0.01), "float32", dropout=0.2) for _ in range(2))
    fit(whole, [rows(64)], plan, epochs=2)
    fit(stopped, [rows(64)], plan, epochs=2, callbacks=[Recorder(stop_at=stop_at)])
    assert stopped.iteration == stop_at
    resumed = pickle.loads(pickle.dumps(stopped))
    fit(resumed, [rows(64)], plan, epochs=2 - resumed.epoch)
    np.testing.assert_array_equal(resumed.params, whole.params)
    assert (resumed.iteration, resumed.epoch, resumed.position) == (16, 2, (0, 0))


def test_a_diverging_worker_leaves_the_last_good_model():
    def regressor():
        return fg.MultiLayerNetwork([fg.Output(1, activation="identity", loss="mse")], (4,), seed=0)

    x, y = rows(32)
    x[21] = 1e30  # in the second worker's share of the third round
    net, good, recorder = regressor(), regressor(), Recorder()
    with pytest.raises(fg.TrainingError, match=r"Worker 1 failed.*iteration 2\b.*not finite"):
        fit(net, [(x, y)], WorkPlan(32, 2, 4, 1), callbacks=[recorder])
    fit(good, [(x[:16], y[:16])], WorkPlan(16, 2, 4, 1))
    np.testing.assert_array_equal(net.params, good.params)
    assert recorder.events == [1, 2, "end"]


def test_truncated_sequences_count_an_iteration_per_segment():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8, 2, 6)), rng.integers(2, size=(8, 6))
    layers, options = [fg.SimpleRnn(3), fg.RnnOutput(2)], {"tbptt_length": 2, "seed": 0}
    net, alone = (fg.MultiLayerNetwork(layers, (2, None), **options) for _ in range(2))
    fit(net, [(x, y)], WorkPlan(8, 1, 4, 1))
    alone.fit(x, y, batch_size=4, shuffle=False)
    np.testing.assert_array_equal(net.params, alone.params)
    assert net.iteration == 6


def test_rows_of_different_shapes_are_refused():
    preparation = Preparation(fg.MultiLayerNetwork([fg.RnnOutput(2)], (2, None)))
    batches = [fg.Batch(np.zeros((3, 2, steps)), np.zeros((3, steps))) for steps in (4, 5)]
    whole = sum(
        (preparation.statistics(preparation.chunk(batch, whole=True)) for batch in batches), DatasetStatistics()
    )
    assert (whole.items, whole.multiply_adds) == (2, 6 * 3 * 9)
    with pytest.raises(fg.ShapeError, match="Pad sequences"):
        sum((preparation.statistics(preparation.chunk(batch, whole=False)) for batch in batches), DatasetStatistics())


@pytest.mark.parametrize("minibatch", [True, False])
@pytest.mark.parametrize("l2", [0, fg.ExponentialSchedule(0.5, 0.8)], ids=["plain", "regularized"])
def test_the_score_of_parts_is_that_of_the_whole(minibatch, l2, backend):
    net, (x, y) = classifier(minibatch=minibatch, l2=l2, backend=backend), rows(20)
    net.iteration = 3
    chunks = [
        Preparation(net).chunk(fg.Batch(x[part], y[part]), whole=False) for part in np.split(np.arange(20), [3, 9])
    ]
    sums = score_sums(net, chunks[:2]) + score_sums(net, []) + score_sums(net, chunks[2:])
    assert total_score(net, sums) == pytest.approx(net.score(x, y), rel=1e-12)

import signal
import threading

import numpy as np
import pytest

import flatgrad as fg
from benchmarks.peers.flatgrad_ import build
from benchmarks.workloads import WORKLOADS, random_workload
from flatgrad.backends.cpu import jit
from flatgrad.runtime import program_cache

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(50, 4)).astype(np.float32), rng.integers(3, size=50)


def network(**options):
    options = {"updater": fg.Adam(0.01), "seed": 0} | options
    return fg.MultiLayerNetwork([fg.Dense(8, "relu"), fg.Output(3)], input_shape=(4,), **options)


def same_state(a, b):
    vectors = np.array_equal(a.params, b.params) and np.array_equal(a.updater.state, b.updater.state)
    return vectors and (a.iteration, a.epoch, a.position) == (b.iteration, b.epoch, b.position)


def test_arrays_and_batches_train_alike_with_a_short_last_batch(backend):
    on_arrays, on_batches = network(backend=backend), network(backend=backend)
    history = on_arrays.fit(X, Y, epochs=2, batch_size=16, shuffle=False)
    on_batches.fit([(X[i : i + 16], Y[i : i + 16]) for i in range(0, 50, 16)], epochs=2)
    assert same_state(on_arrays, on_batches)
    assert (len(history.scores), on_arrays.iteration, on_arrays.epoch) == (8, 8, 2)
    assert history.epoch_scores[0] == pytest.approx(np.average(history.scores[:4], weights=[16, 16, 16, 2]))


def test_shuffling_visits_every_row_once_in_a_new_order():
    net = fg.MultiLayerNetwork([fg.LossLayer(loss="l1")], input_shape=(1,), seed=0)
    first, second = net.fit(np.arange(40), np.zeros(40), batch_size=1, epochs=2).scores.reshape(2, 40).tolist()
    assert sorted(first) == sorted(second) == list(range(40))
    assert sorted(first) != first != second


def test_max_steps_stops_and_goes_on_in_the_middle_of_a_pass():
    whole, pieces = network(dropout=0.2), network(dropout=0.2)
    whole.fit(X, Y, batch_size=8, epochs=3)
    for steps in (3, 4, 9, 5):
        assert len(pieces.fit(X, Y, batch_size=8, max_steps=steps).scores) == steps
    assert same_state(whole, pieces)


def test_a_generator_is_read_once_and_no_further_than_needed():
    batches = ((X, Y) for _ in range(5))
    with pytest.raises(fg.DataError, match="only once"):
        network().fit(batches, epochs=2)
    assert len(network().fit(batches, max_steps=2).scores) == 2
    assert len(list(batches)) == 3


def test_validation_and_callbacks():
    events = []

    class Recorder(fg.Callback):
        step_interval = 3

        def on_step(self, net, history):
            events.append(net.iteration)

        def on_epoch_end(self, net, history):
            events.append(history.validation_scores[-1] == net.score(X[:9], Y[:9]))
            if net.epoch == 2:
                history.stop()

        def on_fit_end(self, net, history):
            events.append("end")

    network().fit(X, Y, batch_size=10, epochs=9, validation_data=(X[:9], Y[:9]), callbacks=[Recorder()])
    assert events == [3, True, 6, 9, True, "end"]


def test_ctrl_c_leaves_a_state_that_an_undisturbed_run_passes_through(backend):
    class Interrupter(fg.Callback):
        def on_epoch_end(self, net, history):
            if net.epoch == 1:
                threading.Timer(0.05, signal.raise_signal, (signal.SIGINT,)).start()

    x, y = np.tile(X, (8, 1)), np.tile(Y, 8)
    net, undisturbed, handler = network(backend=backend), network(backend=backend), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        net.fit(x, y, epochs=10**9, batch_size=4, callbacks=[Interrupter()])
    assert signal.getsignal(signal.SIGINT) is handler
    net.fit(x, y, batch_size=4, max_steps=1)
    undisturbed.fit(x, y, batch_size=4, max_steps=net.iteration)
    assert same_state(net, undisturbed)


@pytest.mark.parametrize("workload", [*WORKLOADS.values(), *map(random_workload, range(6))], ids=lambda w: w.name)
def test_results_do_not_depend_on_the_threads(workload):
    x, y = (array[: workload.batch_size + 3] for array in workload.data())
    nets = [
        build(workload, threads=threads, l2=1e-4, gradient_normalization="clip_l2_per_layer") for threads in (1, 2, 3)
    ]
    scores = [net.fit(x, y, batch_size=workload.batch_size).scores.tolist() for net in nets]
    assert scores[0] == scores[1] == scores[2]
    assert all(same_state(nets[0], net) for net in nets)


@pytest.mark.parametrize("name", ["mnist", "lenet", "lstm"])
def test_other_batch_sizes_and_lengths_compile_nothing(name):
    workload = WORKLOADS[name]
    x, y = workload.data()
    net = fg.ComputationGraph(
        {"x": (77, None) if name == "lstm" else workload.shape}, (source := build(workload)).vertices, source.outputs
    )

    def use(rows, steps):
        batch = (x[:rows, :, :steps], y[:rows, :steps]) if name == "lstm" else (x[:rows], y[:rows])
        net.fit([batch])
        net.predict(batch[0])

    use(5, 7)
    loaded = len(jit._addresses)
    for rows, steps in ((2, 2), (3, 50), (17, 9), (64, 3), (131, 11)):
        use(rows, steps)
    assert len(jit._addresses) == loaded


def test_programs_for_past_shapes_are_bounded(monkeypatch):
    net = network()
    monkeypatch.setattr(program_cache, "MAX_PROGRAMS", 32)
    for rows in range(1, 50):
        net.predict(X[:rows])
    assert len(net.engine.runs) == program_cache.MAX_PROGRAMS
    monkeypatch.setattr(program_cache, "MAX_IDLE_BYTES", 0)
    net.predict(np.tile(X, (3, 1))[:100])
    assert len(net.engine.runs.programs()) == 2


def test_convolution_needs_no_scratch_that_grows_beyond_its_activations():
    def bytes_for(rows):
        net = fg.MultiLayerNetwork([fg.Conv2D(4, 7), fg.Conv2D(4, 7), fg.CnnLoss()], input_shape=(4, 32, 32))
        net.fit(np.zeros((rows, 4, 32, 32)), np.zeros((rows, 4, 20, 20)), batch_size=rows)
        return max(run.program.scratch_bytes for run in net.engine.runs.programs())

    image = 4 * 32 * 32 * 4
    assert (bytes_for(200) - bytes_for(20)) / 180 < 6 * image  # the windows alone would be 32 images


def test_predict_joins_its_pieces():
    net, x = network(dtype="float64"), rng.normal(size=(1000, 4))
    hidden = np.maximum(x @ net.param_table["0_W"], 0)
    odds = np.exp(hidden @ net.param_table["1_W"])
    np.testing.assert_allclose(net.predict(x), odds / odds.sum(1, keepdims=True))


def test_profile_accounts_for_every_layer_and_changes_nothing():
    net = network()
    profile = fg.profile(net, X, Y, steps=3)
    assert {"0 forward", "1 backward", "update"} <= {timing.label for timing in profile.timings}
    assert "product 50 x 4 x 8" in [timing.operation for timing in profile.timings]
    assert str(profile).endswith("100.0%")
    assert same_state(net, network())

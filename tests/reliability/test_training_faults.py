"""Divergence, interrupts and long runs never cost a trained model."""

import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.backends.cpu.backend import CpuProgram
from flatgrad.runtime import program_cache
from tests.reliability.support import X, Y, network, run_python, snapshot


def regression(**options):
    return fg.MultiLayerNetwork([fg.Output(1, "identity", "mse")], input_shape=(4,), seed=0, **options)


def is_finite(net):
    return np.isfinite(net.to_numpy(net.params)).all() and np.isfinite(net.to_numpy(net.updater.state)).all()


def test_a_loss_that_is_not_finite_stops_before_its_update(backend):
    net, before = (regression(updater=fg.Adam(), backend=backend) for _ in range(2))
    y = np.where(np.arange(40) == 25, 1e30, 1)  # finite, but its square is not
    with pytest.raises(fg.TrainingError, match=r"loss is not finite at iteration 6.*learning rate"):
        net.fit(X, y, batch_size=4, shuffle=False)
    before.fit(X, y, batch_size=4, shuffle=False, max_steps=6)
    assert snapshot(net) == snapshot(before)
    assert np.isfinite(net.fit(X, np.ones(40), batch_size=4).scores).all()


def test_a_gradient_that_is_not_finite_stops_right_after_its_update(backend):
    net = regression(updater=fg.Adam(), backend=backend)
    net.params[0] = 0  # so the huge feature spoils its weight's gradient, but not the loss
    x, start = np.array([[3e38, 1, 1, 1]] * 3), net.to_numpy(net.params).copy()
    with pytest.raises(fg.TrainingError, match=r"gradient .* not finite at iteration 0"):
        net.fit(x, [100] * 3, batch_size=1)
    assert net.iteration == 1
    assert is_finite(net)
    assert (net.to_numpy(net.params) != start).tolist() == [False, True, True, True, True]


@pytest.mark.parametrize("updater", [fg.Sgd(10), fg.Nesterovs(10), fg.Adam(1e37)], ids=str)
def test_divergence_leaves_parameters_and_state_finite(updater):
    net = regression(updater=updater)
    with pytest.raises(fg.TrainingError):
        net.fit(X, Y, epochs=1000)
    assert is_finite(net)


def test_an_external_gradient_that_is_not_finite_spoils_nothing():
    net = network()
    with pytest.raises(fg.TrainingError, match="iteration 0"):
        net.apply_gradients(np.full(net.n_params, np.nan))
    assert snapshot(net) == (*snapshot(network())[:2], 1)


def test_a_callback_may_train_the_same_network_on_other_data():
    class Rehearsal(fg.Callback):
        def on_step(self, net, history):
            assert len(history.scores) <= 5, "the pass started over"
            net.fit(X[:8], Y[:8])

    assert len(network().fit(X, Y, batch_size=8, callbacks=[Rehearsal()]).scores) == 5


@pytest.fixture
def call_seconds(monkeypatch):
    """The length of each native call, on a clock by which a row takes a millisecond and the first call ten seconds."""
    lengths, run = [], CpuProgram.run

    def timed(program, steps, feeds):
        rows = next(batch for name, _, _, batch, _ in program._ports if name == "x/input")
        lengths.append(steps * rows / 1000 if lengths else 10)
        return run(program, steps, feeds)

    monkeypatch.setattr(CpuProgram, "run", timed)
    monkeypatch.setattr(program_cache, "time", SimpleNamespace(perf_counter=lambda: sum(lengths)))
    return lengths


def test_ctrl_c_never_waits_long_for_fit_or_predict(call_seconds):
    """Python hears a signal between native calls. A quick last batch of one row must not make the next call long."""
    net, x, y = network(), np.tile(X, (126, 1))[:5001], np.tile(Y, 126)[:5001]
    net.fit(x, y, batch_size=200, epochs=3)
    np.testing.assert_array_equal(net.predict(x)[-41:-1], net.predict(X))
    assert max(call_seconds[1:]) < 1


def test_quick_steps_share_a_call_after_a_slow_start(call_seconds):
    network().fit(np.tile(X, (25, 1)), np.tile(Y, 25), batch_size=1)
    assert len(call_seconds) < 30


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_handler_that_exits_finds_the_counters_in_step_with_the_weights(number, monkeypatch):
    run = CpuProgram.run

    def signalled(program, steps, feeds):
        done = run(program, steps, feeds)
        signal.raise_signal(number)
        return done

    def leave(number, frame):
        raise SystemExit

    net, undisturbed, previous = network(), network(), signal.signal(number, leave)
    undisturbed.fit(X, Y, batch_size=4, max_steps=1)
    monkeypatch.setattr(CpuProgram, "run", signalled)
    try:
        with pytest.raises(SystemExit):
            net.fit(X, Y, batch_size=4)
    finally:
        assert signal.signal(number, previous) is leave
    assert (snapshot(net), net.position) == (snapshot(undisturbed), undisturbed.position)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_a_million_steps_and_many_calls_and_networks_leak_no_memory():
    growth = run_python("""
        def work(steps, calls, networks):
            for _ in range(steps // 50_000):
                net.fit(x, y, batch_size=1, max_steps=50_000)
            for rows in range(calls):
                net.fit([(X, Y)])
                net.predict(X[: 1 + rows % 4])
            for _ in range(networks):
                network(threads=1).fit(X, Y, batch_size=40)
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        net, x, y = network(threads=1), np.tile(X, (100, 1)), np.tile(Y, 100)
        before = work(100_000, 500, 10)
        print(work(1_000_000, 5000, 40) - before)
    """)
    assert int(growth) < 2 << 20

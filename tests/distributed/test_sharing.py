"""Gradient sharing against one machine, and threshold encoding against its rule written out."""

import pickle
import signal
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import flatgrad as fg

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from flatgrad.distributed import fit_shared, sharing  # noqa: E402
from flatgrad.distributed.encoding import ThresholdEncoder  # noqa: E402
from flatgrad.distributed.process_group import listen, rendezvous  # noqa: E402
from tests.distributed.threads import fit  # noqa: E402

X = np.random.default_rng(0).normal(size=(50, 4))
Y = X[:, :3].argmax(1)
UPDATERS = [kind for name in dir(fg) if isinstance(kind := getattr(fg, name), type) and fg.Updater in kind.__mro__[1:]]


def classifier(updater=None, hidden=(), **options):
    layers = [fg.Dense(6, activation="tanh"), *hidden, fg.Output(3)]
    options = {"dtype": "float64", "threads": 1} | options
    return fg.MultiLayerNetwork(layers, (4,), updater=updater or fg.Adam(0.01), seed=1, **options)


def assert_close(net, alone):
    np.testing.assert_allclose(net.params, alone.params, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(net.updater.state, alone.updater.state, rtol=1e-9, atol=1e-12)
    assert (net.iteration, net.epoch, net.position) == (alone.iteration, alone.epoch, alone.position)


def assert_same_bits(net, other):
    np.testing.assert_array_equal(net.params, other.params)
    np.testing.assert_array_equal(net.updater.state, other.updater.state)
    assert (net.iteration, net.epoch) == (other.iteration, other.epoch)


class At(fg.Callback):
    def __init__(self, iteration, action):
        self.step_interval, self.action = iteration, action

    def on_step(self, net, history):
        if net.iteration == self.step_interval:
            self.action(net, history)


def test_all_updaters_are_found():
    assert {fg.Sgd, fg.Adam, fg.Nesterovs, fg.AdaDelta, fg.RmsProp} <= set(UPDATERS)


@pytest.mark.parametrize("updater", UPDATERS)
def test_workers_equal_one_machine_on_the_joined_batch(updater):
    """The last step has two rows for three workers."""
    net, alone = (classifier(updater(), l2=0.01) for _ in range(2))
    history, expected = fit(net, (X, Y), 3, 4, epochs=2), alone.fit(X, Y, batch_size=12, epochs=2, shuffle=False)
    assert_close(net, alone)
    np.testing.assert_allclose(history.scores, expected.scores, rtol=1e-9)
    np.testing.assert_allclose(history.epoch_scores, expected.epoch_scores, rtol=1e-9)
    assert history.expected_steps == 10


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_normalization": "clip_l2_per_layer", "gradient_normalization_threshold": 0.1},
        {"minibatch": False, "l1": 0.01},
        {"updater": fg.Sgd(fg.ExponentialSchedule(0.5, 0.8)), "weight_decay": 0.1},
        {"hidden": [fg.Frozen(fg.Dense(5, activation="tanh"))]},
        {"constraints": [fg.MaxNorm(0.5)]},
        {"backend": "torch"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_settings_act_on_the_joined_gradient(options):
    net, alone = classifier(**options), classifier(**options)
    history, expected = fit(net, (X, Y), 2, 8), alone.fit(X, Y, batch_size=16, shuffle=False)
    assert_close(net, alone)
    np.testing.assert_allclose(history.scores, expected.scores, rtol=1e-9)


def test_more_workers_than_rows():
    net, alone = classifier(), classifier()
    fit(net, (X[:2], Y[:2]), 4, 8, epochs=2)
    alone.fit(X[:2], Y[:2], epochs=2)
    assert_close(net, alone)


@pytest.mark.parametrize("tbptt_length", [None, 2])
def test_masked_and_weighted_sequences(tbptt_length):
    rng = np.random.default_rng(0)
    x, y, mask = rng.normal(size=(9, 2, 5)), rng.integers(3, size=(9, 5)), np.arange(5) < rng.integers(1, 6, (9, 1))
    options = {"updater": fg.Adam(0.01), "seed": 0, "dtype": "float64", "tbptt_length": tbptt_length}
    net, alone = (fg.MultiLayerNetwork([fg.LSTM(3), fg.RnnOutput(3)], (2, None), **options) for _ in range(2))
    weights = rng.random(9)
    fit(net, (x, y, mask, mask, weights), 2, 2)
    alone.fit(x, y, mask=mask, label_mask=mask, sample_weight=weights, batch_size=4, shuffle=False)
    assert_close(net, alone)


def test_whole_batches_of_different_sizes():
    net, alone = classifier(), classifier()
    fit(net, [(X[:30], Y[:30]), (X[30:35], Y[30:35]), (X[35:], Y[35:])], 2)
    alone.fit([(X[:35], Y[:35]), (X[35:], Y[35:])])
    assert_close(net, alone)


@pytest.mark.parametrize("threshold", [None, 1e-3])
def test_running_means_follow_all_rows(threshold):
    net = fg.MultiLayerNetwork([fg.BatchNormalization(decay=0.9), fg.Output(3)], (4,), seed=0, dtype="float64")
    fit(net, (X[:7], Y[:7]), 2, 4, threshold=threshold)
    np.testing.assert_allclose(net.param_table["0_mean"].ravel(), 0.1 * X[:7].mean(0))


def test_callbacks_and_validation_see_each_state_without_stopping_the_workers():
    class Diary(fg.Callback):
        step_interval = 3

        def __init__(self):
            self.seen = []

        def on_step(self, net, history):
            self.seen.append([net.iteration, net.epoch, len(history.scores), *net.params])

        on_epoch_end = on_step

    net, alone, ours, theirs, segments = classifier(), classifier(), Diary(), Diary(), []
    history = fit(net, (X, Y), 2, 5, epochs=3, callbacks=[ours], validate=lambda: net.score(X, Y), segments=segments)
    expected = alone.fit(X, Y, batch_size=10, epochs=3, shuffle=False, callbacks=[theirs], validation_data=(X, Y))
    np.testing.assert_allclose(ours.seen, theirs.seen, rtol=1e-9)
    np.testing.assert_allclose(history.validation_scores, expected.validation_scores, rtol=1e-9)
    assert len(segments) == 1


@pytest.mark.parametrize(
    "action",
    [
        lambda net, _: net.set_learning_rate(0.2, 0),
        lambda net, _: net.params.fill(0.25),
        lambda net, _: net.updater.reset(),
        lambda _, history: history.stop(),
    ],
    ids=["rate", "params", "state", "stop"],
)
def test_a_callback_acts_as_if_the_workers_had_waited(action):
    net, alone = classifier(), classifier()
    fit(net, (X, Y), 2, 5, epochs=3, callbacks=[At(7, action)])
    alone.fit(X, Y, batch_size=10, epochs=3, shuffle=False, callbacks=[At(7, action)])
    assert_close(net, alone)


@pytest.mark.parametrize("threshold", [None, 1e-3])
def test_neither_segments_nor_checkpoints_change_a_bit(threshold, tmp_path, monkeypatch):
    options = {"threshold": threshold, "shuffle": True}
    whole, stepwise, stopped = (classifier(dropout=0.2, dtype="float32") for _ in range(3))
    fit(whole, (X, Y), 3, 4, epochs=2, **options)

    callbacks = [fg.Checkpoint(tmp_path, every_steps=7), At(7, lambda _, history: history.stop())]
    fit(stopped, (X, Y), 3, 4, epochs=2, callbacks=callbacks, **options)
    for resumed in (fg.load(fg.Checkpoint.latest(tmp_path)), pickle.loads(pickle.dumps(stopped))):
        assert (resumed.iteration, resumed.epoch) == (7, 1)
        fit(resumed, (X, Y), 3, 4, **options)
        assert_same_bits(resumed, whole)

    monkeypatch.setattr(sharing, "_LONGEST_SEGMENT", 0)
    fit(stepwise, (X, Y), 3, 4, epochs=2, seconds=0, segments=(segments := []), **options)
    assert len(segments) == 10
    assert_same_bits(stepwise, whole)


@pytest.mark.parametrize("threshold", [None, 1e-3])
def test_states_on_the_way_are_sent_only_if_something_looks_at_them(threshold, monkeypatch):
    monkeypatch.setattr(sharing, "_REPORTED_BYTES", 2000)  # room for a state or so
    watched, unwatched = classifier(), classifier()
    options = {"epochs": 4, "threshold": threshold}
    expected = fit(watched, (X, Y), 3, 4, callbacks=[fg.Callback()], segments=(many := []), **options)
    history = fit(unwatched, (X, Y), 3, 4, segments=(few := []), **options)
    assert (len(many), len(few)) == (4, 1)
    assert_same_bits(unwatched, watched)
    np.testing.assert_array_equal(history.scores, expected.scores)
    assert history.epoch_scores == expected.epoch_scores
    assert history.metrics == expected.metrics


def test_ctrl_c_waits_until_the_counters_match_the_parameters(monkeypatch):
    net, whole = classifier(), classifier()
    fit(whole, (X, Y), 3, 4, epochs=3)
    monkeypatch.setattr(sharing.SharingTrainer, "count_scores", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(net, (X, Y), 3, 4, epochs=3)
    np.testing.assert_array_equal(net.params, whole.params)
    assert net.iteration == 15


@pytest.mark.parametrize("threshold", [None, 1e-3])
def test_a_diverging_worker_leaves_the_last_good_step(threshold):
    x = X.astype(np.float32)
    x[41] = 1e30
    net, good = (fg.MultiLayerNetwork([fg.Output(1, activation="identity", loss="mse")], 4, seed=0) for _ in range(2))
    with pytest.raises(fg.TrainingError, match=r"Worker 1 failed.*not finite"):
        fit(net, (x, Y), 2, 8, threshold=threshold)
    fit(good, (x[:32], Y[:32]), 2, 8, threshold=threshold)
    np.testing.assert_array_equal(net.params, good.params)
    assert (net.iteration, net.position) == (2, (32, 50))


@pytest.mark.parametrize("start", [1e-3, 0.3])
def test_threshold_encoding_follows_the_rule(start):
    """A low threshold rises and makes bitmaps; a high one falls and makes lists."""
    net, model = (classifier(fg.Nesterovs(0.1, 0.9), hidden=[fg.Dense(20, activation="tanh")]) for _ in range(2))
    history = fit(net, (X[:48], Y[:48]), 2, 4, epochs=2, threshold=start)

    thresholds, (velocities, residuals) = [start, start], np.zeros((2, 2, net.n_params))
    for iteration in range(12):
        total = np.zeros(net.n_params)
        for worker, (velocity, residual) in enumerate(zip(velocities, residuals, strict=True)):
            rows, tau = slice(iteration % 6 * 8 + worker, iteration % 6 * 8 + 8, 2), thresholds[worker]
            model.compute_gradients(X[rows], Y[rows])
            velocity[:] = 0.9 * velocity - 0.1 * model.gradients / 4
            residual += 0.1 * model.gradients / 4 - 0.9 * velocity
            sent = np.where(abs(residual) >= tau, tau * np.sign(residual), 0)
            residual -= sent
            total += sent
            if iteration in (5, 10):
                residual[:] = residual.clip(-5 * tau, 5 * tau)
            share = (sent != 0).mean()
            thresholds[worker] *= 0.5 ** (1 / 20 if share < 1e-4 else -1 / 20 if share > 1e-2 else 0)
        model.params -= total
    assert (model.params != classifier(hidden=[fg.Dense(20)]).params).any()
    np.testing.assert_allclose(net.params, model.params, rtol=1e-9, atol=1e-12)
    assert history.metrics["threshold"][-1] == pytest.approx(np.mean(thresholds))


@pytest.mark.parametrize(("count", "words"), [(0, 0), (1, 1), (62, 62), (63, 63), (64, 63), (1000, 63)])
def test_a_message_is_a_list_or_a_bitmap_whichever_is_shorter(count, words):
    update, total = np.zeros(1000, np.float32), np.zeros(1000, np.float32)
    update[np.random.default_rng(0).permutation(1000)[:count]] = np.resize([0.75, -2], count)
    encoder = ThresholdEncoder(0.5, np.zeros(1000, np.float32))
    message = encoder.encode(update, 0)
    message.add_to(total)
    assert len(message.words) == words
    np.testing.assert_array_equal(total, 0.5 * np.sign(update))
    np.testing.assert_array_equal(total + encoder.residual, update)


def test_residuals_are_kept_only_while_they_are_of_use(tmp_path):
    def entries(**options):
        fg.save(net, tmp_path / "model.zip", **options)
        with zipfile.ZipFile(tmp_path / "model.zip") as archive:
            return archive.namelist()

    net = classifier()
    fit(net, (X, Y), 2, 8, threshold=1e-3)
    assert "sharingState.bin" in entries()
    assert "sharingState.bin" not in entries(save_updater=False)

    damaged = net.copy()
    damaged.origin = replace(net.origin, entries={name: data[:-8] for name, data in net.origin.entries.items()})
    with pytest.raises(fg.FormatError, match=r"sharingState\.bin is damaged"):
        fit(damaged, (X, Y), 2, 8, threshold=1e-3)

    fit(net, (X, Y), 3, 8, threshold=1e-3)  # other workers start afresh
    fit(net, (X, Y), 2, 8)
    assert "sharingState.bin" not in entries()


def test_a_worker_that_never_comes_or_falls_silent_is_an_error():
    hosts, cpu = ["127.0.0.1"] * 2, torch.device("cpu")
    with pytest.raises(fg.ClusterError, match="could not reach"), rendezvous(0, hosts, listen(hosts[0]), cpu, 0.2):
        pass

    def work(rank, endpoint):
        with rendezvous(rank, hosts, endpoint, cpu, 2) as group:
            return group.all_reduce(torch.ones(3)) if rank == 0 else waiting.exception()

    listener = listen(hosts[0])
    port = listener.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(work, 0, listener)
        pool.submit(work, 1, port)
        with pytest.raises(fg.ClusterError, match="Worker 0 has lost touch"):
            waiting.result()


SCRIPT = """
import os, sys
import numpy as np
import flatgrad as fg
from flatgrad.distributed import fit_shared

class Slower(fg.Callback):
    def on_epoch_end(self, net, history):
        net.set_learning_rate(0.001, 0)

folder, rank = sys.argv[1], int(os.environ["RANK"])
net, (x, y) = fg.load(f"{folder}/start.zip"), np.load(f"{folder}/data.npz").values()
net.params += rank
history = fit_shared(net, x, y, epochs=2, batch_size=8, shuffle=False, validation_data=(x, y), callbacks=[Slower()])
net.metadata["validation"] = history.validation_scores
try:
    fit_shared(net, x + rank, y)
except fg.DataError as error:
    net.metadata["error"] = str(error)
fg.save(net, f"{folder}/{rank}.zip")
"""

# torchrun's store would listen on every interface, unless its process has one on that port already.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


@pytest.mark.thorough
def test_the_same_trainer_runs_under_torchrun(tmp_path, monkeypatch):
    alone = classifier()
    fg.save(alone, tmp_path / "start.zip")
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    subprocess.run([sys.executable, "-c", TORCHRUN, tmp_path / "train.py", tmp_path], check=True, timeout=300)

    slower = At(4, lambda net, _: net.set_learning_rate(0.001, 0))
    expected = alone.fit(X, Y, epochs=2, batch_size=16, shuffle=False, validation_data=(X, Y), callbacks=[slower])
    first, second = (fg.load(tmp_path / f"{rank}.zip") for rank in range(2))
    assert_close(first, alone)
    assert_same_bits(second, first)
    assert second.graph.wiring == first.graph.wiring
    np.testing.assert_allclose(second.metadata["validation"], expected.validation_scores)
    assert "process 1 differs" in second.metadata["error"]


def test_a_process_on_its_own_is_told_how_to_start(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(fg.ConfigurationError, match="torchrun"):
        fit_shared(classifier(), X, Y)
    with pytest.raises(fg.ConfigurationError, match="threshold must be above 0"):
        fit_shared(classifier(), X, Y, threshold=0)


def test_a_checkpoint_keeps_early_stopping_and_knows_its_data(tmp_path):
    def run(net, x, epochs, *callbacks):
        stopper = fg.EarlyStopping(2, monitor=lambda net: abs(net.epoch - 2), mode="min")
        return fit(net, (x, Y), 2, 5, epochs=epochs, callbacks=[*callbacks, stopper])

    whole, checkpoint = classifier(), fg.Checkpoint(tmp_path, every_steps=17, keep=None)
    run(whole, X, 9, checkpoint)
    resumed, other = (fg.load(checkpoint.paths[0]) for _ in range(2))
    assert (resumed.epoch, resumed.position) == (3, (20, 50))
    assert len(run(resumed, X, 9).scores) == 3
    np.testing.assert_array_equal(resumed.params, whole.params)
    assert len(run(other, X[::-1], 1).scores) == 5


def test_shared_segments_add_up_to_the_score_of_whole_sequences():
    x = np.random.default_rng(0).normal(size=(6, 1, 7))
    layers = [fg.SimpleRnn(3), fg.RnnOutput(1, "identity", "mse")]
    net = fg.MultiLayerNetwork(layers, (1, None), tbptt_length=3, updater=fg.Sgd(1e-12), l2=0.5)
    assert fit(net, (x, x), 2, 2).epoch_scores == [pytest.approx(net.score(x, x), rel=1e-5)]

import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tensorboardX.proto.event_pb2 import Event

import flatgrad as fg
from flatgrad.monitoring.curves import MAX_POINTS, Curves, add_point
from tests.monitoring.support import X, Y, classifier


class Interrupt(fg.Callback):
    step_interval = 5

    def on_step(self, net, history):
        raise KeyboardInterrupt


def scripted(*scores):
    remaining = iter(scores)
    return lambda net: next(remaining)


def test_watching_does_not_change_training(tmp_path):
    plain, watched = classifier(dropout=0.2), classifier(dropout=0.2)
    plain.fit(X, Y, epochs=6, batch_size=10)
    callbacks = [fg.Progress(), fg.UpdateRatios(), fg.TensorBoard(tmp_path), fg.Checkpoint(tmp_path, every_steps=9)]
    watched.fit(X, Y, epochs=6, batch_size=10, callbacks=callbacks)
    assert_array_equal(watched.params, plain.params)


def test_early_stopping_restores_the_best_epoch(backend):
    net, stopper = classifier(backend=backend), fg.EarlyStopping(3)
    validation = (X, np.where(np.arange(64) % 3, Y, (Y + 1) % 3))
    history = net.fit(X, Y, epochs=500, validation_data=validation, callbacks=[stopper])
    assert stopper.stopped_early
    assert stopper.best_epoch == np.argmin(history.validation_scores) + 1 == net.epoch - 3
    assert net.score(*validation) == stopper.best_score == min(history.validation_scores)
    best = classifier(backend=backend)
    best.fit(X, Y, epochs=stopper.best_epoch)
    assert_array_equal(net.params, best.params)
    assert_array_equal(net.updater.state, best.updater.state)


def test_small_gains_are_kept_but_do_not_renew_the_patience():
    stopper = fg.EarlyStopping(2, min_delta=0.1, monitor=scripted(0.1, np.nan, 0.5, 0.55, 0.58, 9), mode="max")
    history = classifier().fit(X, Y, epochs=6, callbacks=[stopper])
    assert (len(history.epoch_scores), stopper.best_epoch, stopper.best_score) == (5, 5, 0.58)


def test_early_stopping_without_validation_data():
    stopper = fg.EarlyStopping()
    history = classifier().fit(X, Y, epochs=3, callbacks=[stopper])
    assert stopper.best_score == min(history.epoch_scores)
    with pytest.raises(fg.ConfigurationError, match="Give fit validation_data"):
        classifier().fit(X, Y, callbacks=[fg.EarlyStopping(monitor="validation_score")])


def test_checkpoints_keep_the_newest_and_spare_other_files(tmp_path):
    assert fg.Checkpoint.latest(tmp_path / "absent") is None
    (tmp_path / "checkpoint-0002-iteration-99.zip").write_text("an earlier run")
    net = classifier()
    net.fit(X, Y, epochs=5, callbacks=[fg.Checkpoint(tmp_path, keep=2)])
    names = ["checkpoint-0002-iteration-99.zip", "checkpoint-0006-iteration-8.zip", "checkpoint-0007-iteration-10.zip"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert_array_equal(fg.load(fg.Checkpoint.latest(tmp_path)).params, net.params)


@pytest.mark.parametrize(
    ("when", "iterations"),
    [
        ({"every_steps": 3}, [3, 6, 9, 12]),
        ({"every_epochs": 2}, [8, 12]),
        ({"every_steps": 8, "every_epochs": 1}, [4, 8, 12]),
        ({"every_seconds": 1e6}, [12]),
    ],
)
def test_when_checkpoints_are_written(tmp_path, when, iterations):
    checkpoint = fg.Checkpoint(tmp_path, keep=None, **when)
    classifier().fit(X, Y, epochs=3, batch_size=16, callbacks=[checkpoint])
    assert [fg.load(path).iteration for path in checkpoint.paths] == iterations


def test_training_resumes_exactly_from_the_checkpoint_of_an_interrupt(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        classifier().fit(X, Y, epochs=3, batch_size=16, callbacks=[fg.Checkpoint(tmp_path), Interrupt()])
    resumed, whole = fg.load(fg.Checkpoint.latest(tmp_path)), classifier()
    assert resumed.iteration == 5
    resumed.fit(X, Y, epochs=2, batch_size=16)
    whole.fit(X, Y, epochs=3, batch_size=16)
    assert_array_equal(resumed.params, whole.params)


def test_progress_in_a_log_is_plain_lines_on_standard_error(capsys):
    history = classifier().fit(X, Y, epochs=3, validation_data=(X, Y), callbacks=[fg.Progress(log_seconds=0)])
    out, err = capsys.readouterr()
    assert not out
    expected = f"epoch 2/3  step 4  score {history.epoch_scores[1]:.4g}  validation {history.validation_scores[1]:.4g}"
    assert err.splitlines()[1] == expected


def test_progress_in_a_terminal_gives_the_cursor_back(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("flatgrad.monitoring.callbacks.progress._SECONDS_PER_FRAME", 0)
    with pytest.raises(KeyboardInterrupt):
        classifier().fit(X, Y, epochs=9, callbacks=[fg.Progress(), Interrupt()])
    err = capsys.readouterr().err
    assert err.index("\x1b[?25l") < err.index("\x1b[?25h") < err.index("epoch 3/9  step 5")


def read_events(folder):
    """Each record is a length, its checksum, the message, and another checksum."""
    for path in folder.iterdir():
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event = Event.FromString(data[12 : 12 + size])
            yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)
            data = data[16 + size :]


def test_tensorboard_logs_two_fits_in_a_row(tmp_path):
    net, board = classifier(), fg.TensorBoard(tmp_path, every_steps=3, histograms=True)
    first, second = (net.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=[board]) for _ in range(2))
    logged = {(tag, step): value for tag, step, value in read_events(tmp_path)}
    assert sorted(step for tag, step in logged if tag == "score/steps") == [3, 4, 7, 8]
    assert logged["score/steps", 3] == pytest.approx(first.scores[:3].mean())
    assert logged["score/validation", 8] == pytest.approx(second.validation_scores[-1])
    assert logged["learning_rate/0_W", 2] == pytest.approx(0.01)
    assert ("parameters/1_b", 8) in logged


def test_update_ratios_are_those_of_single_updates():
    net, twin, recorder = classifier(), classifier(), fg.UpdateRatios()
    history = net.fit(X, Y, max_steps=12, callbacks=[recorder])
    expected = []
    for _ in range(12):
        before = twin.param_table["1_W"].copy()
        twin.fit(X, Y, max_steps=1)
        expected.append(np.abs(twin.param_table["1_W"] - before).mean() / np.abs(before).mean())
    assert list(recorder.curves.ratios) == ["0_W", "1_W"]
    assert_allclose(recorder.curves.ratios["1_W"], [(i, expected[i - 1]) for i in (1, 6, 11)], rtol=1e-4)
    assert recorder.curves.score[1] == pytest.approx((6, history.scores[1:6].mean()), rel=1e-4)


def test_curves_are_saved_with_the_model_and_extended(tmp_path):
    net = classifier()
    net.fit(X, Y, epochs=3, validation_data=(X, Y), callbacks=[fg.UpdateRatios()])
    fg.save(net, tmp_path / "model.zip")
    net = fg.load(tmp_path / "model.zip")
    net.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=[fg.UpdateRatios()])
    assert [iteration for iteration, _ in Curves.of(net).validation] == [2, 4, 6, 8, 10]
    json.dumps(net.metadata, allow_nan=False)


def test_a_long_curve_stays_small_and_keeps_its_shape():
    curve = []
    for i in range(20_000):
        add_point(curve, i, np.nan if i == 7 else 2.0 * i)
    iterations, values = np.array(curve).T
    assert len(curve) <= MAX_POINTS
    assert np.diff(iterations, prepend=0).max() < 400
    assert_allclose(values, 2 * iterations, rtol=1e-3, atol=10)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fg.EarlyStopping(0),
        lambda: fg.EarlyStopping(mode="lowest"),
        lambda: fg.Checkpoint("folder", keep=0),
        lambda: fg.TensorBoard("folder", every_steps=0.5),
        lambda: classifier().fit(X, Y, callbacks=[fg.Checkpoint(__file__)]),
    ],
)
def test_bad_settings(make):
    with pytest.raises(fg.ConfigurationError):
        make()


def test_a_checkpoint_folder_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    classifier().fit(X, Y, callbacks=[fg.Checkpoint("~/run")])
    assert fg.Checkpoint.latest("~/run").parent == tmp_path / "run"
    assert not (tmp_path / "~").exists()

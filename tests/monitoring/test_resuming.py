"""A run that is killed anywhere, and resumed from its last checkpoint, against one that is left alone."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import flatgrad as fg

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 12)).astype(np.float32)
Y = (X[:, 0] + rng.normal(size=200) > 0).astype(int)
TRAIN, HELD_OUT = (X[:64], Y[:64]), (X[64:], Y[64:])
EPOCHS = 40


def network():
    layers = [fg.Dense(32, "relu"), fg.Output(2, dropout=0.1)]
    return fg.MultiLayerNetwork(layers, (12,), updater=fg.Adam(0.01), l2=1e-3, seed=0)


def fit(net, callbacks, data=TRAIN, validation=HELD_OUT):
    return net.fit(data, epochs=EPOCHS - net.epoch, batch_size=16, validation_data=validation, callbacks=callbacks)


class Accuracy(fg.Callback):
    def on_epoch_end(self, net, history):
        history.metrics.setdefault("accuracy", []).append(np.mean(net.predict(HELD_OUT[0]).argmax(1) == HELD_OUT[1]))


class Decay(fg.Callback):
    """Has state of its own, and changes the network."""

    def on_fit_begin(self, net, history):
        self.rates = np.array([0.01])

    def on_epoch_end(self, net, history):
        self.rates = self.rates * 0.9
        net.set_learning_rate(float(self.rates[0]), layer=0)

    def on_save(self, net, history):
        return {"rates": self.rates}

    def on_resume(self, net, history, state):
        self.rates = state["rates"]


class Interrupt(fg.Callback):
    def __init__(self, iteration):
        self.step_interval = iteration

    def on_step(self, net, history):
        raise KeyboardInterrupt


def assert_same(net, whole):
    assert (net.iteration, net.epoch, net.position) == (whole.iteration, whole.epoch, whole.position)
    assert_array_equal(net.params, whole.params)
    assert_array_equal(net.updater.state, whole.updater.state)


@pytest.mark.parametrize(
    ("monitor", "place", "data"),
    [
        (None, 0, TRAIN),
        ("accuracy", 1, TRAIN),
        (None, 3, [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 64, 16)]),
    ],
)
def test_every_checkpoint_leads_to_the_end_of_the_unbroken_run(tmp_path, monitor, place, data):
    def callbacks(checkpoint):
        listed = [Accuracy(), Decay(), fg.EarlyStopping(3, monitor=monitor)]
        return listed[-1], [*listed[:place], checkpoint, *listed[place:]]

    whole, checkpoint = network(), fg.Checkpoint(tmp_path, every_steps=6, keep=None)
    expected, listed = callbacks(checkpoint)
    history = fit(whole, listed, data)
    assert 1 < expected.best_epoch == whole.epoch - 3
    for path in checkpoint.paths:
        net = fg.load(path)
        stopper, listed = callbacks(fg.Checkpoint(tmp_path / "resumed", every_epochs=99))
        epoch, resumed = net.epoch, fit(net, listed, data)
        assert_same(net, whole)
        assert (stopper.best_epoch, stopper.best_score) == (expected.best_epoch, expected.best_score)
        assert resumed.epoch_scores == pytest.approx(history.epoch_scores[epoch:], rel=1e-12)
        assert_array_equal(fg.load(fg.Checkpoint.best(tmp_path / "resumed")).params, whole.params)


@pytest.mark.parametrize("steps_before_the_end", [3, 4])
def test_ctrl_c_saves_the_latest_weights_though_early_stopping_comes_first(tmp_path, steps_before_the_end):
    whole, net = network(), network()
    fit(whole, [fg.EarlyStopping(3)])
    with pytest.raises(KeyboardInterrupt):
        fit(net, [fg.EarlyStopping(3), fg.Checkpoint(tmp_path), Interrupt(whole.iteration - steps_before_the_end)])
    assert_array_equal(net.params, whole.params)
    assert net.position == (0, 0)
    resumed = fg.load(fg.Checkpoint.latest(tmp_path))
    fit(resumed, [fg.EarlyStopping(3)])
    assert_same(resumed, whole)


def test_the_best_weights_are_on_disk_as_soon_as_they_are_known(tmp_path):
    class Kill(fg.Callback):
        def on_epoch_end(self, net, history):
            if stopper.best_epoch == net.epoch:
                shutil.rmtree(tmp_path / "killed", ignore_errors=True)
                shutil.copytree(tmp_path / "live", tmp_path / "killed")

    net, stopper = network(), fg.EarlyStopping(3)
    fit(net, [fg.Checkpoint(tmp_path / "live", every_epochs=99), stopper, Kill()])
    best = fg.load(fg.Checkpoint.best(tmp_path / "killed"))
    assert_array_equal(best.params, net.params)
    assert best.epoch == stopper.best_epoch
    assert len(list((tmp_path / "live").glob("best*"))) == 1


@pytest.mark.parametrize("change", ["training data", "validation data", "weights", "rate", "monitor"])
def test_another_run_does_not_inherit_the_best_epoch(tmp_path, change):
    fit(network(), [fg.EarlyStopping(3), fg.Checkpoint(tmp_path)])
    net = fg.load(fg.Checkpoint.latest(tmp_path))
    stopper = fg.EarlyStopping(3, monitor="loss" if change == "monitor" else None)
    if change == "weights":
        net.param_table["0_W"][0] = 0
    if change == "rate":
        net.set_learning_rate(1e-3)
    first, flipped = net.epoch, {"training data": (X[:64], 1 - Y[:64]), "validation data": (X[64:], 1 - Y[64:])}
    data = [flipped[name] if name == change else own for name, own in zip(flipped, (TRAIN, HELD_OUT), strict=True)]
    fit(net, [stopper], *data)
    assert stopper.best_epoch > first


def test_the_losses_of_two_generators_are_not_compared(tmp_path):
    network().fit(iter([(X, 0 * Y)] * 50), callbacks=[fg.EarlyStopping(), fg.Checkpoint(tmp_path)])
    net, stopper = fg.load(fg.Checkpoint.latest(tmp_path)), fg.EarlyStopping()
    net.fit(iter([(X, 1 + 0 * Y)]), callbacks=[stopper])
    assert stopper.best_epoch == 2


def test_ctrl_c_during_validation_loses_no_epoch_of_the_patience(tmp_path):
    class HeldOut:
        def __init__(self, interrupted_epoch=None):
            self.interrupted_epoch = interrupted_epoch

        def __iter__(self):
            if net.epoch == self.interrupted_epoch:
                raise KeyboardInterrupt
            yield HELD_OUT

    net = whole = network()
    fit(whole, [stopper := fg.EarlyStopping(3)], validation=HeldOut())
    net = network()
    with pytest.raises(KeyboardInterrupt):
        fit(net, [fg.EarlyStopping(3), fg.Checkpoint(tmp_path)], validation=HeldOut(stopper.best_epoch))
    net = fg.load(fg.Checkpoint.latest(tmp_path))
    fit(net, [fg.EarlyStopping(3)], validation=HeldOut())
    assert_same(net, whole)


def test_a_monitor_of_unknown_direction_needs_a_mode():
    for monitor in ("reward", lambda net: 0.0):
        with pytest.raises(fg.ConfigurationError, match='mode="max"'):
            fg.EarlyStopping(monitor=monitor)
    stopper = fg.EarlyStopping(3, monitor="accuracy")
    accuracies = fit(network(), [Accuracy(), stopper]).metrics["accuracy"]
    assert stopper.best_score == max(accuracies) > min(accuracies)


def test_the_steps_after_the_last_whole_epoch_may_be_the_best(tmp_path):
    net, plain = network(), network()
    history = net.fit(
        *TRAIN, max_steps=3, validation_data=TRAIN, callbacks=[fg.Checkpoint(tmp_path), fg.EarlyStopping()]
    )
    plain.fit(*TRAIN, max_steps=3)
    assert history.validation_scores[0] > history.validation_scores[1] == pytest.approx(plain.score(*TRAIN))
    assert_same(net, plain)
    assert_array_equal(fg.load(fg.Checkpoint.best(tmp_path)).params, plain.params)


def test_a_damaged_record_is_named():
    net = network()
    with suppress(KeyboardInterrupt):
        fit(net, [Interrupt(1)])
    net.engine.state.bookmark = net.engine.state.bookmark[:-3]
    with pytest.raises(fg.FormatError, match="unfinished training"):
        fit(net, [])

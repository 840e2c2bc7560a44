"""`ReduceOnPlateau`."""

import numpy as np
import pytest

import flatgrad as fg

X = np.random.default_rng(0).normal(size=(40, 4))
Y = X[:, :3].argmax(1)
CURVE = [5, 4, 4, 4.5, 3.95, 4, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3, 3]


def network(first=None, rate=0.1):
    return fg.MultiLayerNetwork([first or fg.Dense(8, "tanh"), fg.Output(3)], (4,), updater=fg.Adam(rate), seed=0)


def plateau(**options):
    return fg.ReduceOnPlateau(2, monitor=lambda net: CURVE[net.epoch - 1], mode="min", min_delta=0.1, **options)


def rates(net):
    return [layer.core.updater.learning_rate for layer in net.layers]


@pytest.mark.parametrize("cooldown", [0, 2])
def test_the_rates_are_those_of_pytorchs_scheduler(cooldown):
    torch = pytest.importorskip("torch")
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.1), []
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(  # its patience is the epochs that it lets pass
        optimizer, factor=0.5, patience=1, threshold=0.1, threshold_mode="abs", cooldown=cooldown, min_lr=0.004
    )
    for value in CURVE:
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step(value)
    history = network().fit(X, Y, epochs=len(CURVE), callbacks=[plateau(cooldown=cooldown, min_rate=0.004)])
    assert history.metrics["learning_rate"] == pytest.approx(expected)


def test_layers_keep_the_ratio_of_their_rates():
    net = network(fg.Dense(8, "tanh", updater=fg.Adam(0.001)))
    net.fit(X, Y, epochs=6, callbacks=[plateau()])
    assert rates(net) == pytest.approx([0.00025, 0.025])


@pytest.mark.parametrize("epochs", [3, 4])
@pytest.mark.parametrize("order", [1, -1])
def test_a_resumed_run_ends_as_the_unbroken_one(epochs, order, tmp_path):
    whole = network()
    whole.fit(X, Y, epochs=10, callbacks=[plateau()])
    network().fit(X, Y, epochs=epochs, callbacks=[plateau(), fg.Checkpoint(tmp_path)][::order])
    resumed = fg.load(fg.Checkpoint.latest(tmp_path))
    resumed.fit(X, Y, epochs=10 - epochs, callbacks=[plateau()])
    assert rates(resumed) == rates(whole)
    np.testing.assert_array_equal(resumed.params, whole.params)


def test_a_schedule_is_refused_before_training():
    with pytest.raises(fg.ConfigurationError, match="follows a MapSchedule"):
        network(rate=fg.MapSchedule({0: 0.1})).fit(X, Y, callbacks=[fg.ReduceOnPlateau()])

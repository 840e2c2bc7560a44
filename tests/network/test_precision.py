import io
import warnings

import numpy as np
import pytest
from sklearn.datasets import load_digits

import flatgrad as fg
from flatgrad import backends
from flatgrad.backends.cpu import host
from tests.support import SHARED, needs_shared


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    if not host.bfloat16_rounding():
        monkeypatch.setenv("FLATGRAD_BFLOAT16", "emulate")


def final_scores(layers, shape, x, y, epochs, held_out=200):
    nets = [fg.MultiLayerNetwork(layers, shape, updater=fg.Adam(3e-3), seed=0, precision=p) for p in (None, "bfloat16")]
    before = nets[0].score(x[:held_out], y[:held_out])
    for net in nets:
        net.fit(x[held_out:], y[held_out:], epochs=epochs)
    single, rounded = (net.score(x[:held_out], y[:held_out]) for net in nets)
    assert single != rounded
    assert single < before / 3
    return single, rounded


@needs_shared
def test_real_mnist_learns_as_well():
    with np.load(SHARED / "recordings" / "mnist-1664.npz") as data:
        x, y = (data[name] for name in data.files[:2])
    layers = [fg.Conv2D(16, 5, activation="relu"), fg.MaxPool2D(), fg.Dense(64, "relu"), fg.Output(10)]
    single, rounded = final_scores(layers, (1, 28, 28), x.reshape(-1, 1, 28, 28) / x.max(), y, epochs=3)
    assert rounded < 1.1 * single


def test_a_character_lstm_learns_as_well():
    text = np.frombuffer(" ".join(map(bin, range(900))).encode(), np.uint8)
    codes = np.unique(text, return_inverse=True)[1][:9000].reshape(-1, 18)
    x, y = np.eye(4)[codes[:, 1:]].transpose(0, 2, 1), codes[:, :-1]
    single, rounded = final_scores([fg.LSTM(32), fg.RnnOutput(4)], (4, None), x, y, epochs=12, held_out=50)
    assert rounded < 1.1 * single


def test_a_regression_learns_as_well():
    x, y = load_digits(return_X_y=True)
    single, rounded = final_scores([fg.Dense(64, "tanh"), fg.Output(1, "identity", "mse")], 64, x / 16, y, epochs=20)
    assert rounded < 1.1 * single


@pytest.mark.skipif(host.fastest_rounding() != "scaled", reason="the processor has no scaled integer products")
def test_mixed_precision_learns_from_raw_features_as_float32_does():
    rng, sizes = np.random.default_rng(0), np.geomspace(0.1, 3e5, 128)
    z = rng.normal(size=(2560, 128))
    x, y, scores = z * sizes, z[:, :8].sum(1), []
    for precision in (None, "mixed"):
        layers = [fg.Dense(256, "tanh", updater=fg.Sgd(0)), fg.Dense(256, "relu"), fg.Output(1, "identity")]
        net = fg.MultiLayerNetwork(layers, 128, updater=fg.Adam(), seed=0, precision=precision)
        net.param_table["0_W"] = net.param_table["0_W"] / sizes[:, None]
        net.fit(x[512:], y[512:], epochs=6, batch_size=128)
        scores.append(net.score(x[:512], y[:512]))
    assert 0 < abs(scores[1] / scores[0] - 1) < 0.02
    assert scores[0] < y.var() / 4


def test_the_file_stays_float32_and_the_loader_chooses():
    net, file, x = fg.MultiLayerNetwork([fg.Output(40)], 40, precision="bfloat16"), io.BytesIO(), np.eye(40) / 3
    fg.save(net, file)
    np.testing.assert_array_equal(fg.load(file.getvalue()).params, net.params)
    np.testing.assert_array_equal(fg.load(file.getvalue(), precision="bfloat16").predict(x), net.copy().predict(x))
    assert 0 < np.abs(fg.load(file.getvalue()).predict(x) - net.predict(x)).max() < 1e-3


def test_other_processors_say_so_once(monkeypatch):
    monkeypatch.setattr(host, "bfloat16_rounding", lambda: None)
    backends._announce_float32.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as told:
        for _ in range(2):
            fg.MultiLayerNetwork([fg.Output(2)], 2, precision="bfloat16")
    assert ["runs in float32" in str(warning.message) for warning in told] == [True]


@pytest.mark.parametrize("options", [{"precision": "half"}, {"precision": "bfloat16", "dtype": "float64"}])
def test_what_cannot_be_is_refused(options):
    with pytest.raises(fg.ConfigurationError, match="precision"):
        fg.MultiLayerNetwork([fg.Output(2)], 2, **options)

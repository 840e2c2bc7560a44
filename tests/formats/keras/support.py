"""Real Keras, on PyTorch, and the comparisons with it."""

import os

import numpy as np
import pytest

import flatgrad as fg

os.environ.setdefault("KERAS_BACKEND", "torch")
pytest.importorskip("torch")
keras = pytest.importorskip("keras")
L = keras.layers


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def assert_close(ours, theirs, bound=1e-5):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound * max(np.abs(theirs).max(), 1))


def chain(shape, *layers, optimizer="sgd", loss="mse"):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), *layers])
    model.compile(optimizer, loss)
    return model


def assert_follows(model, x, y, net=None, steps=3):
    """The same scores, and predictions that end within a thousandth of the way that they moved."""
    net, start = net or fg.from_keras(model), model.predict_on_batch(x)
    assert_close(net.predict(x), start)
    for _ in range(steps):
        model.reset_metrics()
        assert net.train_batch(x, y) == pytest.approx(model.train_on_batch(x, y), rel=1e-4)
    end = model.predict_on_batch(x)
    moved = np.abs(end - start).max()
    assert moved > 1e-3
    np.testing.assert_allclose(net.predict(x), end, rtol=0, atol=1e-3 * moved + 1e-6)
    return net

"""Layers at the edges of what float32 can hold."""

import numpy as np
import pytest

import flatgrad as fg


@pytest.mark.parametrize("use_log_std", [True, False])
def test_batch_normalization_outlasts_a_constant_feature(use_log_std):
    layers = [fg.BatchNormalization(use_log_std=use_log_std), fg.Output(2)]
    net = fg.MultiLayerNetwork(layers, (2,), updater=fg.Sgd(0.1), seed=0)
    x, y = np.array([[0.0, -1.0], [0.0, 1.0]] * 2), [0, 1] * 2
    net.fit(x, y, max_steps=1200)
    assert net.predict(x).argmax(axis=1).tolist() == y

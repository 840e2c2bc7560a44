"""Rules that take norms of their own parameter."""

import io

import numpy as np
import pytest

import flatgrad as fg

RNG = np.random.default_rng(0)


def network(rule, **options):
    return fg.MultiLayerNetwork([fg.Dense(5, "tanh"), fg.Output(3)], (4,), updater=rule, seed=0, **options)


def test_lamb_follows_algorithm_2_of_its_paper_for_each_parameter(backend):
    net = network(fg.Lamb(0.05, 0.8, 0.95, 1e-3, weight_decay=0.1), backend=backend)
    expected = net.to_numpy(net.params).astype(float)
    m = v = np.zeros(net.n_params)
    for t in range(1, 8):
        g = RNG.normal(size=net.n_params)
        net.apply_gradients(4 * g, batch_size=4)
        m, v = 0.8 * m + 0.2 * g, 0.95 * v + 0.05 * g * g
        u = m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-3) + 0.1 * expected
        for w, own in zip(np.split(expected, [20, 25, 40]), np.split(u, [20, 25, 40]), strict=True):
            w -= 0.05 * (np.linalg.norm(w) / np.linalg.norm(own) if w.any() else 1) * own
        np.testing.assert_allclose(net.to_numpy(net.params), expected, rtol=1e-4, atol=1e-6)


def test_lamb_goes_on_from_a_file_that_dl4j_reads_as_adam():
    x, y, net = RNG.normal(size=(64, 4)), RNG.integers(3, size=64), network(fg.Lamb(0.02), dropout=0.1)
    net.fit(x, y, epochs=2)
    with pytest.warns(fg.FlatgradWarning, match="DL4J trains with Adam in place of Lamb"):
        fg.save(net, file := io.BytesIO())
    loaded = fg.load(io.BytesIO(file.getvalue()))
    for each in (net, loaded):
        each.fit(x, y, epochs=2)
    np.testing.assert_array_equal(loaded.params, net.params)


def test_a_norm_that_is_not_finite_spares_its_whole_parameter():
    net, gradient = network(fg.Lamb()), np.r_[np.inf, np.ones(42)]
    before = net.param_table["0_W"].copy()
    with pytest.raises(fg.TrainingError):
        net.apply_gradients(gradient)
    np.testing.assert_array_equal(net.param_table["0_W"], before)


def test_lazy_updates_cannot_take_norms():
    net = fg.MultiLayerNetwork([fg.Embedding(9, 2, lazy_updates=True), fg.Output(3)], (1,), updater=fg.Lamb())
    with pytest.raises(fg.ConfigurationError, match="takes norms of the whole"):
        net.train_batch(np.arange(3), np.arange(3))

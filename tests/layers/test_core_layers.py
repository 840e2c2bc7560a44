"""The dense family: values by hand, gradients by finite differences, noise by its statistics."""

import numpy as np
import pytest

import flatgrad as fg
from tests.support import check_gradients, check_input_gradient, randomize

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(7, 4)), rng.integers(3, size=7)


def network(*layers, shape=(4,), **options):
    return randomize(fg.MultiLayerNetwork(layers, input_shape=shape, **{"dtype": "float64", "seed": 0} | options))


LAYERS = [
    fg.Dense(5, "tanh"),
    fg.Dense(5, has_bias=False),
    fg.Dense(5, "sigmoid", layer_norm=True),
    fg.ElementWiseMultiplication("tanh"),
    fg.ActivationLayer("softmax"),
    fg.PReLU(),
    fg.PReLU(shared_axes=(1,)),
    fg.BatchNormalization(),
    fg.BatchNormalization(use_log_std=False, lock_gamma_beta=True, gamma=2.0, beta=0.5),
    fg.Dropout(0.3),
    fg.Dropout(fg.AlphaDropout(0.3)),
    fg.Dropout(fg.GaussianDropout(0.3)),
    fg.Dropout(fg.GaussianNoise(0.3)),
    fg.Dense(5, dropout=fg.SpatialDropout(0.3)),
    fg.Dense(5, weight_noise=fg.WeightNoise(fg.initializers.Normal(0, 0.1), apply_to_biases=True)),
    fg.Frozen(fg.Dense(5, "tanh")),
    fg.Frozen(fg.BatchNormalization()),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
@pytest.mark.parametrize("masks", [{}, {"mask": [1, 1, 0, 1, 1, 0, 1]}], ids=["plain", "masked"])
def test_gradients(layer, masks, backend):
    net = network(fg.Dense(4, "tanh"), layer, fg.Output(3), backend=backend)
    check_gradients(net, X, Y, samples=6, **masks)
    check_input_gradient(net, X, Y, samples=4, **masks)
    assert type(layer).__name__ in net.summary()


@pytest.mark.parametrize(
    ("vertex", "expected"),
    [
        (fg.Add(), np.add),
        (fg.Subtract(), np.subtract),
        (fg.Multiply(), np.multiply),
        (fg.Average(), lambda a, b: (a + b) / 2),
        (fg.Maximum(), np.maximum),
        (fg.Merge(), lambda a, b: np.c_[a, b]),
    ],
)
@pytest.mark.parametrize("width", [5, 1])
def test_joining_vertices(vertex, expected, width, backend):
    vertices = {"a": (fg.Dense(5), "x"), "b": (fg.Dense(width), "x"), "v": (vertex, "a", "b"), "y": (fg.Output(3), "v")}
    net = randomize(fg.ComputationGraph({"x": (4,)}, vertices, ["y"], dtype="float64", backend=backend))
    values = net.activations(X)
    np.testing.assert_allclose(values["v"], expected(values["a"], values["b"]))
    check_gradients(net, X, Y, samples=6)


def test_dense_is_column_major_then_bias_then_gain(backend):
    net = network(fg.Dense(3, "tanh", layer_norm=True), backend=backend)
    u, bias, gain = X @ net.params[:12].reshape(3, 4).T, net.params[12:15], net.params[15:]
    np.testing.assert_allclose(net.predict(X), np.tanh(gain * (u - u.mean(1)[:, None]) / u.std(1)[:, None] + bias))
    np.testing.assert_allclose(net.predict(np.zeros((1, 4)))[0], np.tanh(bias))


def test_embedding(backend):
    net, indices = (
        network(fg.Embedding(6, 4, has_bias=True), fg.Output(3), shape=(1,), backend=backend),
        [5, 0, 2, 2, 5, 1, 2],
    )
    np.testing.assert_allclose(net.activations(indices, 0), net.param_table["0_W"][indices] + net.param_table["0_b"])
    check_gradients(net, indices, Y, samples=24)
    with pytest.raises(fg.DataError, match="0 to 5, but row 1 has 6"):
        net.predict([0, 6])


def test_embedding_refuses_a_computed_index_out_of_range(backend):
    net = network(fg.ActivationLayer("cube"), fg.Embedding(6, 4), fg.Output(3), shape=(1,), backend=backend)
    before = net.params.copy()
    with pytest.raises(fg.DataError, match="indices from 0 to 5"):
        net.fit([1, 2], [0, 0])
    assert np.array_equal(net.params, before)
    assert net.predict([1]).shape == (1, 3)


@pytest.mark.parametrize("use_log_std", [True, False])
def test_batch_norm_statistics_are_not_divided_by_the_batch_size(use_log_std, backend):
    layers = [fg.BatchNormalization(decay=0.75, use_log_std=use_log_std), fg.LossLayer()]
    net = fg.MultiLayerNetwork(layers, input_shape=(4,), dtype="float64", updater=fg.Sgd(0), l2=1.0, backend=backend)
    score = net.fit(X, np.zeros_like(X)).scores[0]
    mean, variance = 0.25 * X.mean(0), 0.75 + 0.25 * X.var(0)
    assert score == pytest.approx(np.mean(X.var(0) / (X.var(0) + 1e-5)))
    np.testing.assert_allclose(net.params[8:], np.r_[mean, np.log10(variance) / 2 if use_log_std else variance])
    np.testing.assert_allclose(net.predict(X), (X - mean) / np.sqrt(variance + 1e-5))


def test_prelu_slopes_are_column_major_and_summed_over_shared_axes(backend):
    shared = [2]
    net = network(fg.PReLU(shared_axes=shared), shape=(3, 4, 2), backend=backend)
    x, slopes = rng.normal(size=(5, 3, 4, 2)), net.params.reshape(3, 1, 2, order="F")
    assert list(net.param_table) == ["0_W"]
    assert shared == [2]
    np.testing.assert_allclose(net.predict(x), np.where(x > 0, x, slopes * x))
    net.backpropagate(x, np.ones_like(x))
    np.testing.assert_allclose(net.gradient_table["0_W"], x.clip(max=0).sum((0, 2))[:, None])


def test_prelu_starts_as_relu_whatever_the_network_initializes_with():
    assert not fg.MultiLayerNetwork([fg.PReLU()], input_shape=(3,), weight_init="xavier").params.any()


@pytest.mark.parametrize("axes", [(0,), (2,)])
def test_prelu_refuses_axes_that_an_example_does_not_have(axes):
    with pytest.raises(fg.FlatgradError, match="shared_axes"):
        network(fg.PReLU(shared_axes=axes))


def disturbed(noise, x, **options):
    """What a layer sees in training: the weight gradient of a summing output, one example at a time."""
    net = fg.MultiLayerNetwork(
        [fg.ElementWiseMultiplication(dropout=noise)], input_shape=x.shape[1:], seed=0, **options
    )
    net.backpropagate(x, np.ones_like(x))
    return net.gradient_table["0_W"][0].copy()


@pytest.mark.parametrize(
    ("noise", "mean", "variance"),
    [
        (0.2, 1, 0.25),
        (fg.GaussianDropout(0.2), 1, 0.25),
        (fg.GaussianNoise(0.3), 1, 0.09),
        (fg.FixedSchedule(0.5), 1, 1),
    ],
)
def test_noise_statistics(noise, mean, variance, backend):
    seen = disturbed(noise, np.ones((1, 100_000)), backend=backend)
    np.testing.assert_allclose([seen.mean(), seen.var()], [mean, variance], rtol=0.02)


def test_alpha_dropout_keeps_mean_and_variance():
    seen = disturbed(fg.AlphaDropout(0.2), np.random.default_rng(1).normal(size=(1, 200_000)))
    np.testing.assert_allclose([seen.mean(), seen.var()], [0, 1], atol=0.01)


def test_spatial_dropout_drops_whole_channels():
    ones = np.ones((30, 40, 3, 3))
    factors = network(fg.Dropout(fg.SpatialDropout(0.25)), shape=ones.shape[1:]).backpropagate(ones, ones)
    assert (factors == factors[:, :, :1, :1]).all()
    assert (factors == 0).mean() == pytest.approx(0.25, abs=0.04)


def test_dropout_is_new_in_each_iteration_and_off_at_inference():
    net, ones = network(fg.Dropout(0.5), shape=(2000,)), np.ones((2, 2000))
    first = net.backpropagate(ones, ones)
    net.iteration += 1
    second = net.backpropagate(ones, ones)
    assert abs(np.corrcoef(np.r_[first, second]) - np.eye(4)).max() < 0.1
    assert np.array_equal(net.predict(ones), ones)


@pytest.mark.parametrize(
    ("noise", "mean", "variance"),
    [
        (fg.DropConnect(0.2), 0.8, 0.16),
        (fg.WeightNoise(fg.initializers.Uniform(0, 6)), 4, 3),
        (fg.WeightNoise(fg.initializers.Normal(2, 0.5), additive=False), 2, 0.25),
        (fg.WeightNoise(fg.initializers.TruncatedNormal(0, 1)), 1, 0.7737),
        (fg.WeightNoise(fg.initializers.LogNormal(0, 0.25)), 2.0317, 0.06866),
        (fg.WeightNoise(fg.initializers.Binomial(4, 0.5)), 3, 1),
    ],
)
def test_weight_noise_statistics(noise, mean, variance):
    layer, ones = fg.ElementWiseMultiplication(weight_init="ones", weight_noise=noise), np.ones((1, 100_000))
    net = fg.MultiLayerNetwork([layer], input_shape=ones.shape[1:], seed=0)
    weights = net.backpropagate(ones, ones)
    np.testing.assert_allclose([weights.mean(), weights.var()], [mean, variance], rtol=0.02)
    assert np.array_equal(net.gradient_table["0_W"], ones)
    assert np.array_equal(net.predict(ones), ones)

import numpy as np
import pytest
from scipy.special import expit, log_softmax, ndtr, softmax

import flatgrad as fg
from flatgrad.functions import activations
from tests.support import check_gradients, randomize

Z = np.linspace(-7.01, 7.03, 57)


def rational_tanh(z):
    u = 2 * z / 3
    return np.float32(1.7159) * np.sign(u) * (1 - 1 / (1 + abs(u) + u**2 + np.float32(1.41645) * u**4))


VALUES = {
    "identity": Z,
    "softmax": softmax(Z),
    "sigmoid": expit(Z),
    "tanh": np.tanh(Z),
    "relu": np.maximum(Z, 0),
    "relu6": Z.clip(0, 6),
    "leaky_relu": np.maximum(Z, 0.01 * Z),
    "rrelu": np.maximum(Z, 11 / 48 * Z),
    "thresholded_relu": Z * (Z > 1),
    "elu": np.where(Z > 0, Z, np.expm1(Z)),
    "selu": 1.0507009873554805 * np.where(Z > 0, Z, 1.6732632423543772 * np.expm1(Z)),
    "gelu": Z * expit(1.702 * Z),
    "gelu_precise": Z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (Z + (0.044715 * Z) ** 3))),
    "gelu_exact": Z * ndtr(Z),
    "gelu_tanh": Z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (Z + 0.044715 * Z**3))),
    "log_softmax": log_softmax(Z),
    "hard_swish": Z * (Z + 3).clip(0, 6) / 6,
    "swish": Z * expit(Z),
    "mish": Z * np.tanh(np.logaddexp(0, Z)),
    "softplus": np.logaddexp(0, Z),
    "softsign": Z / (1 + abs(Z)),
    "cube": Z**3,
    "hard_sigmoid": (np.float32(0.2) * Z + 0.5).clip(0, 1),
    "hard_tanh": Z.clip(-1, 1),
    "rectified_tanh": np.maximum(np.tanh(Z), 0),
    "rational_tanh": rational_tanh(Z),
    activations.ELU(0.3): np.where(Z > 0, Z, 0.3 * np.expm1(Z)),
    activations.ReLU(max=2.0, threshold=0.5, negative_slope=0.1): np.where(Z >= 0.5, Z, 0.1 * (Z - 0.5)).clip(max=2),
}


def applying(activation, **options):
    return fg.MultiLayerNetwork([fg.ActivationLayer(activation)], input_shape=Z.shape, **options)


def test_the_table_covers_every_activation():
    covered = {type(activations.as_activation(name)) for name in VALUES}
    assert covered == {type(make()) for make in activations.ACTIVATIONS.values()}


@pytest.mark.parametrize("activation", VALUES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-13)])
def test_value(activation, dtype, tolerance, backend):
    actual = applying(activation, dtype=dtype, backend=backend).predict([Z])[0]
    np.testing.assert_allclose(actual, VALUES[activation], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("activation", VALUES, ids=str)
def test_gradient(activation, backend):
    rng = np.random.default_rng(0)
    layers = [fg.Dense(6, activation), fg.LossLayer()]
    net = randomize(fg.MultiLayerNetwork(layers, input_shape=(3,), dtype="float64", backend=backend, seed=0), scale=1.5)
    check_gradients(net, rng.normal(size=(7, 3)) / (4 if activation == "cube" else 1), rng.normal(size=(7, 6)))


@pytest.mark.parametrize("activation", [name for name in VALUES if name != "cube"], ids=str)
def test_large_inputs_stay_finite(activation):
    net, x = applying(activation), [Z * 1e3]
    assert np.isfinite(net.predict(x)).all()
    assert np.isfinite(net.backpropagate(x, np.ones((1, len(Z))), training=True)).all()


@pytest.mark.parametrize(
    ("activation", "at", "slope"),
    [("relu", 0, 0), ("leaky_relu", 0, 1), ("relu6", 6, 0), ("hard_tanh", 1, 1), ("hard_sigmoid", 2.5, 0.2)],
)
def test_slope_at_corners(activation, at, slope):
    ones = np.ones((1, len(Z)))
    np.testing.assert_allclose(applying(activation).backpropagate(at * ones, ones), slope * ones)


def test_rrelu_draws_its_slopes_in_training():
    ones = np.ones((200, len(Z)))
    slopes = applying("rrelu", seed=0).backpropagate(-ones, ones)
    np.testing.assert_allclose([slopes.min(), slopes.mean(), slopes.max()], [1 / 8, 11 / 48, 1 / 3], atol=2e-3)


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(fg.ConfigurationError, match=r"Unknown activation 'rellu'.*relu"):
        fg.Dense(3, activation="rellu")


def test_branching_on_a_formula_is_explained():
    class Branchy(activations.Activation):
        def value(self, z):
            return z if z > 0 else 0

    with pytest.raises(fg.ConfigurationError, match=r"Layer '0'.*where"):
        applying(Branchy()).predict([Z])

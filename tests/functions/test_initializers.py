from math import sqrt

import numpy as np
import pytest
from scipy import stats

import flatgrad as fg
from flatgrad.functions import initializers

FAN_IN, FAN_OUT = 300, 100


def within(limit):
    return stats.uniform(-limit, 2 * limit)


def truncated(std, mean=0):
    return stats.truncnorm(-2, 2, mean, std)


EXPECTED = {
    "xavier": stats.norm(0, sqrt(2 / 400)),
    "xavier_uniform": within(sqrt(6 / 400)),
    "xavier_legacy": stats.norm(0, 1 / 20),
    "sigmoid_uniform": within(4 * sqrt(6 / 400)),
    "normal": stats.norm(0, 1 / sqrt(300)),
    "LECUN_NORMAL": stats.norm(0, 1 / sqrt(300)),
    "relu": stats.norm(0, sqrt(2 / 300)),
    "relu_uniform": within(sqrt(6 / 300)),
    "uniform": within(1 / sqrt(300)),
    "lecun_uniform": within(3 / sqrt(300)),
    "var_scaling_normal_fan_in": truncated(1 / sqrt(300)),
    "var_scaling_normal_fan_out": truncated(1 / 10),
    "var_scaling_normal_fan_avg": truncated(1 / sqrt(200)),
    "var_scaling_uniform_fan_in": within(3 / sqrt(300)),
    "var_scaling_uniform_fan_out": within(3 / 10),
    "var_scaling_uniform_fan_avg": within(3 / sqrt(200)),
    initializers.Scheme("var_scaling_normal_fan_out", scale=4): truncated(2 / 10),
    initializers.Uniform(-1, 3): stats.uniform(-1, 4),
    initializers.Normal(1, 2): stats.norm(1, 2),
    initializers.TruncatedNormal(1, 2): truncated(2, 1),
    initializers.LogNormal(0, 0.5): stats.lognorm(0.5),
}


def weights(init, n_in=FAN_IN, n_out=FAN_OUT):
    return fg.MultiLayerNetwork([fg.Dense(n_out)], input_shape=(n_in,), weight_init=init, seed=1).param_table["0_W"]


def test_the_table_covers_every_scheme():
    assert set(initializers.SCHEMES) <= set(EXPECTED)


@pytest.mark.parametrize("init", EXPECTED, ids=str)
def test_distribution(init):
    assert stats.kstest(weights(init).ravel(), EXPECTED[init].cdf).pvalue > 1e-3


def test_fixed_patterns():
    assert not weights("zero").any()
    assert (weights("ones") == 1).all()
    assert np.array_equal(weights(initializers.IdentityMatrix(2), 5, 5), 2 * np.eye(5))
    assert weights(initializers.Binomial(10, 0.3)).mean() == pytest.approx(3, abs=0.03)
    orthogonal = weights(initializers.Orthogonal(2))
    np.testing.assert_allclose(orthogonal.T @ orthogonal, 4 * np.eye(FAN_OUT), atol=1e-5)


def test_impossible_settings_of_a_distribution_are_named():
    with pytest.raises(fg.ConfigurationError, match=r"Normal\(mean=0, std=-1\)"):
        fg.MultiLayerNetwork([fg.Dense(2, weight_init=initializers.Normal(0, -1))], 3)


def test_identity_needs_a_square():
    with pytest.raises(fg.ConfigurationError, match=r"\(300, 100\)"):
        weights("identity")


def test_biases_and_gains():
    net = fg.MultiLayerNetwork([fg.Dense(3, layer_norm=True)], input_shape=(2,), bias_init=0.25, gain_init=2.0)
    assert net.params[6:].tolist() == [0.25] * 3 + [2] * 3

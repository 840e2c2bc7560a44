"""Noise and starting weights, whose random streams differ from DL4J's, compared by their distributions."""

import numpy as np
import pytest
from scipy.stats import ks_2samp

import flatgrad as fg
from conformance.expressions import java, layer
from tests.conformance.agreement import twins
from tests.conformance.cases.case import dense, output, rnn, stack
from tests.conformance.cases.feed_forward import variational
from tests.conformance.cases.sequences import attention
from tests.conformance.cases.spatial import conv2d, conv3d, depthwise

DRAWS = 20_000
SCHEDULE = java.MapSchedule("ITERATION", {0: 0.7})
DISTRIBUTIONS = {
    "normal": java.NormalDistribution(0.5, 2.0),
    "uniform": java.UniformDistribution(-1.0, 3.0),
    "truncated_normal": java.TruncatedNormalDistribution(0.5, 2.0),
    "log_normal": java.LogNormalDistribution(0.5, 0.25),
    "binomial": java.BinomialDistribution(5, 0.3),
    "constant": java.ConstantDistribution(0.25),
}
NOISES = {
    "dropout": {"dropOut": 0.8},
    "dropout_scheduled": {"dropOut": java.Dropout(SCHEDULE)},
    "alpha_dropout": {"dropOut": java.AlphaDropout(0.8)},
    "gaussian_dropout": {"dropOut": java.GaussianDropout(0.2)},
    "gaussian_dropout_scheduled": {"dropOut": java.GaussianDropout(SCHEDULE)},
    "gaussian_noise": {"dropOut": java.GaussianNoise(0.3)},
    "drop_connect": {"weightNoise": java.DropConnect(0.8)},
    "drop_connect_scheduled": {"weightNoise": java.DropConnect(SCHEDULE)},
    "weight_noise_multiplied": {"weightNoise": java.WeightNoise(DISTRIBUTIONS["uniform"], False)},
    **{f"weight_noise_{name}": {"weightNoise": java.WeightNoise(law)} for name, law in DISTRIBUTIONS.items()},
}


def assert_same_distribution(ours, theirs, what=""):
    """Both sides are seeded. Rounding keeps the last bits from telling equal discrete values apart."""
    if len(distinct := np.unique(theirs)) > 0.9 * np.size(theirs):
        theirs = distinct  # DL4J's truncated normal gives one fixed value for a draw in fifty
    assert ks_2samp(np.ravel(ours).round(6), np.ravel(theirs).round(6), method="asymp").pvalue > 1e-4, what


def linear_head(**settings):
    """With a label of 1, the loss is the output, so the gradient at the weights is the layer's noisy input."""
    return output(1, "IDENTITY", lossFunction=java.LossWasserstein(), weightInit="ONES", hasBias=False, **settings)


def gradients(jvm, case, folder):
    ours, theirs = twins(jvm, case.configuration, folder)
    x, y = np.full((1, *case.shapes[0]), -1.5), np.ones((1, 1))
    ours.compute_gradients(x, y)
    return ours.gradients, theirs.gradients(x, y)[1]


def scaling(activation="IDENTITY"):
    return layer("ElementWiseMultiplicationLayer", nIn=DRAWS, nOut=DRAWS, weightInit="ONES", activation=activation)


@pytest.mark.parametrize("name", NOISES)
def test_noise_forwards_and_backwards(name, jvm, tmp_path):
    noisy = dense(1, activation="IDENTITY", weightInit="ONES", hasBias=False, **NOISES[name])
    case = stack((DRAWS,), scaling(), noisy, layer("LossLayer", java.LossWasserstein(), activation="IDENTITY"))
    ours, theirs = (vector.reshape(3, DRAWS) for vector in gradients(jvm, case, tmp_path))
    assert_same_distribution(ours[2], theirs[2], "the noisy input")
    assert_same_distribution(ours[1], theirs[1], "the gradient at the input")


def test_rrelu_slopes(jvm, tmp_path):
    case = stack((DRAWS,), scaling(java.ActivationRReLU(0.1, 0.4)), linear_head())
    ours, theirs = (vector.reshape(3, DRAWS) for vector in gradients(jvm, case, tmp_path))
    assert_same_distribution(ours[2], theirs[2])


def test_spatial_dropout_drops_whole_channels(jvm, tmp_path):
    case = stack((DRAWS, 2, 2), layer("DropoutLayer", java.SpatialDropout(0.7)), linear_head())
    assert_same_distribution(*(vector.reshape(DRAWS, 4).mean(axis=1) for vector in gradients(jvm, case, tmp_path)))


def assert_same_start(jvm, case, folder):
    theirs, _ = twins(jvm, case.configuration, folder)
    ours = fg.MultiLayerNetwork(theirs.layers, theirs.input_shape, seed=0, dtype="float64")
    for key, values in ours.param_table.items():
        assert_same_distribution(values, theirs.param_table[key], key)


SCHEMES = [
    *["ZERO", "ONES", "NORMAL", "LECUN_NORMAL", "LECUN_UNIFORM", "UNIFORM", "SIGMOID_UNIFORM", "RELU", "RELU_UNIFORM"],
    *["XAVIER", "XAVIER_UNIFORM", "XAVIER_FAN_IN", "XAVIER_LEGACY"],
    *(f"VAR_SCALING_{law}_FAN_{fan}" for law in ("NORMAL", "UNIFORM") for fan in ("IN", "OUT", "AVG")),
]


@pytest.mark.parametrize("name", [*SCHEMES, *DISTRIBUTIONS])
def test_initializers(name, jvm, tmp_path):
    assert_same_start(jvm, stack((400,), dense(100, weightInit=DISTRIBUTIONS.get(name, name), biasInit=0.5)), tmp_path)


WIDE_LAYERS = {
    "embedding": ((200,), layer("EmbeddingLayer", nOut=40)),
    "conv2d": ((60, 8, 8), conv2d(nOut=20, stride=(2, 1))),
    "conv3d": ((60, 8, 8, 8), conv3d(nOut=20, stride=(2, 1, 2))),
    "deconv2d": ((60, 8, 8), conv2d("Deconvolution2D", nOut=20, stride=(2, 1))),
    "deconv3d": ((60, 8, 8, 8), conv3d("Deconvolution3D", nOut=20, stride=(2, 1, 2))),
    "depthwise": ((600, 8, 8), depthwise(stride=(2, 1))),
    "separable": ((600, 8, 8), conv2d("SeparableConvolution2D", nOut=8, depthMultiplier=2, stride=(2, 1))),
    "simple_rnn": ((200, 4), rnn(70)),
    "lstm": ((100, 4), rnn(40, "LSTM", forgetGateBiasInit=2.0)),
    "graves_lstm": ((100, 4), rnn(40, "GravesLSTM")),
    "self_attention": ((100, 4), attention(nIn=100, nOut=60, nHeads=4, headSize=20)),
    "recurrent_attention": ((100, 4), attention("RecurrentAttentionLayer", nIn=100, nOut=60, nHeads=4, headSize=15)),
    "autoencoder": ((200,), layer("AutoEncoder", nOut=40, visibleBiasInit=0.25)),
    "variational": ((200,), variational(nOut=50, encoderLayerSizes=90, decoderLayerSizes=120)),
}


@pytest.mark.parametrize("scheme", ["VAR_SCALING_UNIFORM_FAN_IN", "VAR_SCALING_UNIFORM_FAN_OUT"])
@pytest.mark.parametrize("name", WIDE_LAYERS)
def test_fans(name, scheme, jvm, tmp_path):
    assert_same_start(jvm, stack(*WIDE_LAYERS[name], weightInit=scheme), tmp_path)

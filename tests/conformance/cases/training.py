"""Updaters, schedules, regularization, gradient normalization, constraints, noise and initializers."""

from conformance.expressions import java, layer
from tests.conformance.cases.case import (
    FLAT,
    IMAGE,
    SEQUENCE,
    cnn_loss,
    dense,
    output,
    pointwise,
    rnn,
    rnn_output,
    stack,
)
from tests.conformance.cases.feed_forward import RANDOM, batch_norm, between, variational
from tests.conformance.cases.sequences import BETA7, attention

_RULES = {
    "sgd": java.Sgd(0.1),
    "no_op": java.NoOp(),
    "nesterovs": java.Nesterovs(0.1, 0.8),
    "adam": java.Adam(0.02, 0.8, 0.95, 1e-3),
    "ada_max": java.AdaMax(0.02, 0.8, 0.95, 1e-3),
    "nadam": java.Nadam(0.02, 0.8, 0.95, 1e-3),
    "ams_grad": java.AMSGrad(0.02, 0.8, 0.5, 1e-3),
    "ada_belief": java.AdaBelief(0.02, 0.8, 0.95, 1e-3),
    "ada_grad": java.AdaGrad(0.05, 1e-3),
    "ada_delta": java.AdaDelta(0.8, 1e-3),
    "rms_prop": java.RmsProp(0.02, 0.8, 1e-3),
}


def separable(**settings):
    return layer("SeparableConvolution2D", 2, 2, nOut=2, **settings)


UPDATERS = {
    **{name: between(updater=rule) for name, rule in _RULES.items()},
    "adam_rate_zero": between(updater=java.Adam(0.0, 0.9, 0.999, 1e-3)),
    "mixed": stack(
        FLAT, dense(), dense(2, updater=_RULES["nesterovs"]), dense(2, updater=_RULES["ams_grad"]), output()
    ),
    "mixed_rates": between(dense(updater=java.Adam(0.02))),
    "bias_sgd": between(biasUpdater=java.Sgd(0.1)),
    "bias_adam": between(dense(biasUpdater=java.Adam(0.05))),
    "bias_convolution": stack(IMAGE, pointwise(), pointwise(), cnn_loss(), biasUpdater=java.Nesterovs(0.01)),
    "bias_separable": stack(IMAGE, separable(), cnn_loss(), biasUpdater=java.Nesterovs(0.01)),
    "bias_layer_norm": between(dense(4, hasLayerNorm=True), biasUpdater=java.Nesterovs(0.01)),
    "bias_batch_norm": between(batch_norm(), biasUpdater=java.Nesterovs(0.01)),
    "bias_bidirectional": stack(SEQUENCE, java.Bidirectional(rnn()), rnn_output(), biasUpdater=java.Nesterovs(0.01)),
    "summed_not_averaged": between(batch_norm(), miniBatch=False, updater=java.Nesterovs(0.01)),
    "l1": between(l1=0.01),
    "l2": between(l2=0.1),
    "l1_l2_bias": between(l1Bias=0.01, l2Bias=0.1),
    "weight_decay": between(weightDecay=0.5, weightDecayBias=0.25),
    "weight_decay_without_rate": between(weightDecay=(0.05, False)),
    "weight_decay_ada_delta": between(weightDecay=0.05, updater=_RULES["ada_delta"]),
    "l2_scheduled": between(
        dense(regularization=[java.L2Regularization(java.ExponentialSchedule("ITERATION", 0.2, 0.5))])
    ),
    "l2_other_parameters": between(
        batch_norm(),
        dense(4, hasLayerNorm=True),
        layer("PReLULayer", inputShape=4),
        layer("AutoEncoder", nOut=2),
        l2=0.1,
        l2Bias=0.05,
    ),
    "l2_recurrent": stack(
        SEQUENCE, rnn(1, "GravesLSTM"), java.Bidirectional(rnn(1)), rnn_output(), l2=0.1, l1Bias=0.01
    ),
    "l2_variational": between(variational(), l2=0.1, l2Bias=0.05),
    "bias_pretrained": between(layer("AutoEncoder", nOut=2), variational(), biasUpdater=java.Nesterovs(0.01)),
    "bias_attention": stack(
        SEQUENCE, attention("RecurrentAttentionLayer", headSize=2), rnn_output(), biasUpdater=java.Nesterovs(0.01)
    ).having(release=BETA7),
    "l2_separable": stack(IMAGE, separable(), cnn_loss(), l2=0.1),
}
UPDATERS["ada_belief"] = UPDATERS["ada_belief"].having(release="1.0.0-M2")

_SCHEDULES = {
    "fixed": java.FixedSchedule(0.05),
    "map": java.MapSchedule("ITERATION", {0: 0.1, 3: 0.02}),
    "exponential": java.ExponentialSchedule("ITERATION", 0.1, 0.7),
    "exponential_by_epoch": java.ExponentialSchedule("EPOCH", 0.1, 0.7),
    "inverse": java.InverseSchedule("ITERATION", 0.1, 0.5, 1.5),
    "poly": java.PolySchedule("ITERATION", 0.1, 2.0, 5),
    "sigmoid": java.SigmoidSchedule("ITERATION", 0.1, 0.7, 3),
    "step": java.StepSchedule("ITERATION", 0.1, 0.5, 1.5),
    "cycle": java.CycleSchedule("ITERATION", 0.02, 0.1, 6, 2, 0.5),
}
SCHEDULES = {name: between(updater=java.Nesterovs(schedule)) for name, schedule in _SCHEDULES.items()}
SCHEDULES["momentum"] = between(updater=java.Nesterovs(0.1, java.ExponentialSchedule("ITERATION", 0.9, 0.8)))
SCHEDULES["weight_decay"] = between(updater=java.Adam(_SCHEDULES["exponential"]), weightDecay=0.5)

_MODES = (
    "RenormalizeL2PerLayer RenormalizeL2PerParamType ClipElementWiseAbsoluteValue ClipL2PerLayer ClipL2PerParamType"
)
NORMALIZATIONS = {
    **{
        mode: between(batch_norm(), gradientNormalization=mode, gradientNormalizationThreshold=0.0625, l2=0.1)
        for mode in _MODES.split()
    },
    "bidirectional": stack(
        SEQUENCE, java.Bidirectional(rnn()), rnn_output(), gradientNormalization="RenormalizeL2PerLayer"
    ),
}

CONSTRAINTS = {
    "non_negative": between(constrainWeights=java.NonNegativeConstraint()),
    "unit_norm": between(constrainWeights=java.UnitNormConstraint(0)),
    "unit_norm_bias": between(constrainBias=java.UnitNormConstraint(0)),
    "unit_norm_convolution": stack(
        IMAGE, layer("ConvolutionLayer", 2, 2, nOut=2, constrainWeights=java.UnitNormConstraint(1, 2, 3)), cnn_loss()
    ),
    "non_negative_recurrent": stack(
        SEQUENCE, rnn(2, "LSTM", constrainRecurrent=java.NonNegativeConstraint()), rnn_output()
    ),
    "non_negative_all": between(dense(constrainAllParameters=java.NonNegativeConstraint())),
    "non_negative_gamma": between(batch_norm(constrainGamma=java.NonNegativeConstraint())),
    "max_norm": between(constrainWeights=java.MaxNormConstraint(0.6, 0)),
    "min_max_norm": between(constrainWeights=java.MinMaxNormConstraint(0.7, 0.9, 0)),
    "min_max_norm_rate": between(constrainWeights=java.MinMaxNormConstraint(0.7, 0.9, 0.9, [0])),
}

_KEEP = java.MapSchedule("ITERATION", {0: 0.8, 3: 0.6})
_NOISY_LAYERS = {
    "dropout": dense(dropOut=0.8),
    "dropout_layer": layer("DropoutLayer", 0.8),
    "dropout_scheduled": dense(dropOut=java.Dropout(_KEEP)),
    "alpha_dropout": dense(dropOut=java.AlphaDropout(0.8)),
    "gaussian_dropout": dense(dropOut=java.GaussianDropout(0.2)),
    "gaussian_dropout_scheduled": dense(dropOut=java.GaussianDropout(_KEEP)),
    "gaussian_noise": dense(dropOut=java.GaussianNoise(0.3)),
    "gaussian_noise_scheduled": dense(dropOut=java.GaussianNoise(_KEEP)),
    "drop_connect": dense(weightNoise=java.DropConnect(0.8)),
    "drop_connect_scheduled": dense(weightNoise=java.DropConnect(_KEEP)),
    "weight_noise": dense(weightNoise=java.WeightNoise(java.NormalDistribution(0.0, 0.1))),
    "weight_noise_multiplied": dense(weightNoise=java.WeightNoise(java.UniformDistribution(0.9, 1.1), False)),
}
NOISE = {name: between(noisy).having(untrainable=RANDOM) for name, noisy in _NOISY_LAYERS.items()}
NOISE["spatial_dropout"] = stack(IMAGE, pointwise(dropOut=java.SpatialDropout(0.8)), cnn_loss()).having(
    untrainable=RANDOM
)

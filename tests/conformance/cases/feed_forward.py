"""Dense-like layers, activations and losses. A layer under test has another in front, which checks its way back."""

import numpy as np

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

RANDOM = "training draws random numbers"
CRASH = "DL4J throws an exception"
SMALL_IMAGE = (2, 3, 2)  # DL4J trains a PReLU only with at most 64 values per slope in a batch


def between(*layers, **settings):
    return stack(FLAT, dense(), *layers, output(), **settings)


def batch_norm(**settings):
    return layer("BatchNormalization", **settings)


def variational(distribution=None, **settings):
    if distribution is not None:
        settings["reconstructionDistribution"] = distribution
    return layer("VariationalAutoencoder", **{"nOut": 2, "encoderLayerSizes": 2, "decoderLayerSizes": 2} | settings)


def embedding(**settings):
    return stack((1,), layer("EmbeddingLayer", nIn=5, nOut=3, **settings), output(nIn=3), input_type=None).having(
        indices=5
    )


COMPOSITE = (
    java.CompositeReconstructionDistribution.Builder()
    .addDistribution(1, java.BernoulliReconstructionDistribution())
    .addDistribution(2, java.GaussianReconstructionDistribution("IDENTITY"))
    .build()
)
WEIGHTS = np.array([[0.5, 2.0, 1.25]])

LAYERS = {
    "dense": between(),
    "dense_without_bias": stack(FLAT, dense(hasBias=False), output(hasBias=False)),
    "dense_layer_norm": between(dense(4, hasLayerNorm=True)),
    "dense_row_mask": between().having(mask="rows"),
    "dense_label_mask": between().having(label_mask="rows"),
    "dense_label_weights": between().having(label_mask="weights"),
    "element_wise_multiplication": between(layer("ElementWiseMultiplicationLayer", nIn=3, nOut=3)),
    "activation_layer": between(layer("ActivationLayer", activation="SOFTSIGN")),
    "loss_layer": stack(FLAT, dense(), layer("LossLayer", java.LossMCXENT(), activation="SOFTMAX")),
    "loss_layer_row_mask": stack(FLAT, dense(), layer("LossLayer", java.LossMCXENT(), activation="SOFTMAX")).having(
        mask="rows"
    ),
    "loss_layer_sigmoid": stack(FLAT, dense(), layer("LossLayer", java.LossMSE(), activation="SIGMOID")),
    "center_loss": stack(
        FLAT, dense(), layer("CenterLossOutputLayer", nOut=2, alpha=0.3, **{"lambda": 0.2}, activation="SOFTMAX")
    ),
    "embedding": embedding(),
    "embedding_with_bias": embedding(hasBias=True, activation="TANH"),
    "embedding_row_mask": embedding(hasBias=True, activation="SIGMOID").having(mask="rows"),
    "batch_norm": between(batch_norm()),
    "batch_norm_variance": between(batch_norm(useLogStd=False, decay=0.7, eps=1e-2)),
    "batch_norm_locked": between(batch_norm(lockGammaBeta=True, gamma=1.5, beta=0.25)),
    "batch_norm_locked_gamma_only": between(batch_norm(lockGammaBeta=True, gamma=1.5)),
    "batch_norm_locked_beta_only": between(batch_norm(lockGammaBeta=True, beta=0.25)),
    "batch_norm_row_mask": between(batch_norm()).having(mask="rows"),
    "batch_norm_images": stack(IMAGE, pointwise(), batch_norm(), cnn_loss()),
    "batch_norm_nhwc": stack(IMAGE, pointwise(), batch_norm(), output(), channels_last=True),
    "batch_norm_after_flattening": stack(SEQUENCE, rnn(), dense(), batch_norm(), rnn_output()),
    "prelu": between(layer("PReLULayer", inputShape=3)),
    "prelu_images": stack(IMAGE, pointwise(), layer("PReLULayer", inputShape=IMAGE), cnn_loss()),
    **{
        f"prelu_shared_{'_'.join(map(str, axes))}": stack(
            SMALL_IMAGE, pointwise(), layer("PReLULayer", inputShape=SMALL_IMAGE, sharedAxes=axes), cnn_loss()
        )
        for axes in [(1,), (2,), (2, 3), (1, 2, 3)]
    },
    "prelu_per_channel": stack(
        IMAGE, pointwise(), layer("PReLULayer", inputShape=IMAGE, sharedAxes=(2, 3)), cnn_loss()
    ).having(untrainable=CRASH),
    "prelu_nhwc": stack(
        IMAGE, pointwise(), layer("PReLULayer", inputShape=(5, 4, 2), sharedAxes=1), output(), channels_last=True
    ),
    "prelu_sequences": stack(SEQUENCE, rnn(), layer("PReLULayer", inputShape=SEQUENCE, sharedAxes=2), rnn_output()),
    "autoencoder": between(layer("AutoEncoder", nOut=2, corruptionLevel=0.25, sparsity=0.125)),
    "variational": between(variational(encoderLayerSizes=(3, 2), pzxActivationFunction="SOFTSIGN", numSamples=2)),
    "variational_bernoulli": between(variational(java.BernoulliReconstructionDistribution())),
    "variational_exponential": between(variational(java.ExponentialReconstructionDistribution())),
    "variational_composite": between(variational(COMPOSITE)),
    "variational_loss": between(variational(lossFunction=("TANH", "MSE"))),
    "frozen_first": stack(FLAT, java.FrozenLayer(dense()), dense(), output()),
    "frozen_between": between(java.FrozenLayer(dense())),
    "frozen_between_regularized": between(java.FrozenLayer(dense()), l2=0.1),
    "frozen_with_backprop": between(java.FrozenLayerWithBackprop(dense())),
    "frozen_batch_norm": between(java.FrozenLayerWithBackprop(batch_norm()), trainingWorkspaceMode="NONE"),
    "frozen_regularized": between(java.FrozenLayerWithBackprop(dense()), l2=0.1),
    "frozen_output": stack(FLAT, dense(), java.FrozenLayerWithBackprop(output())),
    "frozen_dropout": between(java.FrozenLayerWithBackprop(dense(dropOut=0.5))),
}

_PLAIN = """Cube ELU GELU HardSigmoid HardTanH Identity LReLU Mish RationalTanh ReLU ReLU6 RectifiedTanh SELU Sigmoid
SoftPlus SoftSign Softmax Swish TanH"""
_ACTIVATIONS = {
    **{name.lower(): getattr(java, f"Activation{name}")() for name in _PLAIN.split()},
    "relu_capped": java.ActivationReLU(0.75, None, None),
    "relu_threshold": java.ActivationReLU(None, 0.25, None),
    "relu_slope": java.ActivationReLU(None, None, 0.125),
    "relu_all_settings": java.ActivationReLU(1.0, 0.25, 0.125),
    "lrelu_alpha": java.ActivationLReLU(0.3),
    "thresholded_relu": java.ActivationThresholdedReLU(0.3),
    "elu_alpha": java.ActivationELU(0.5),
    "gelu_precise": java.ActivationGELU(True),
    "rrelu": java.ActivationRReLU(0.1, 0.4),
}
ACTIVATIONS = {name: stack(FLAT, dense(activation=f), output()) for name, f in _ACTIVATIONS.items()}
ACTIVATIONS["rrelu"] = ACTIVATIONS["rrelu"].having(untrainable=RANDOM)
ACTIVATIONS["softmax_sequences"] = stack(SEQUENCE, rnn(), layer("ActivationLayer", activation="SOFTMAX"), rnn_output())
ACTIVATIONS["softmax_images"] = stack(IMAGE, pointwise(activation="SOFTMAX"), cnn_loss())


def judged(loss, activation="SIGMOID", labels="positive", n_out=3):
    head = output(n_out, activation, lossFunction=loss)
    return stack(FLAT, head, after={"validateOutputLayerConfig": False}).having(labels=labels)


LOSSES = {
    **{
        name.lower(): judged(getattr(java, f"Loss{name}")())
        for name in ["L1", "L2", "MAE", "MAPE", "MSE", "MSLE", "KLD", "Poisson", "Wasserstein", "CosineProximity"]
    },
    **{
        f"{name.lower()}_weighted": judged(getattr(java, f"Loss{name}")(WEIGHTS))
        for name in ["L1", "L2", "MAE", "MAPE", "MSE", "MSLE"]
    },
    "mse_softmax": judged(java.LossMSE(), "SOFTMAX"),
    "mse_output_mask": judged(java.LossMSE()).having(label_mask="outputs"),
    "mse_label_weights": judged(java.LossMSE()).having(label_mask="weights"),
    "mcxent_soft_labels": judged(java.LossMCXENT(), "SOFTMAX"),
    "mcxent_weighted": judged(java.LossMCXENT(WEIGHTS), "SOFTMAX", "one_hot"),
    "mcxent_clipped": judged(java.LossMCXENT(0.25, None), "SOFTMAX", "one_hot"),
    "mcxent_sigmoid": judged(java.LossMCXENT(WEIGHTS)),
    "negative_log_likelihood": judged(java.LossNegativeLogLikelihood(), "SOFTMAX", "one_hot"),
    "sparse_mcxent": judged(java.LossSparseMCXENT(), "SOFTMAX", "classes"),
    "xent": judged(java.LossBinaryXENT(), labels="binary"),
    "xent_weighted": judged(java.LossBinaryXENT(WEIGHTS), labels="binary"),
    "xent_clipped": judged(java.LossBinaryXENT(0.3, None), labels="binary"),
    "xent_softmax": judged(java.LossBinaryXENT(), "SOFTMAX", "one_hot"),
    "xent_output_mask": judged(java.LossBinaryXENT(), labels="binary").having(label_mask="outputs"),
    "kld_one_hot": judged(java.LossKLD(), "SOFTMAX", "one_hot"),
    "hinge": judged(java.LossHinge(), "IDENTITY", "signs"),
    "squared_hinge": judged(java.LossSquaredHinge(), "IDENTITY", "signs"),
    "f_measure": judged(java.LossFMeasure(), labels="binary", n_out=1),
    "f_measure_two_outputs": judged(java.LossFMeasure(2.0), "SOFTMAX", "one_hot", n_out=2),
    "multi_label": judged(java.LossMultiLabel(), "TANH", "binary"),
    "mixture_density": judged(
        java.LossMixtureDensity.builder().gaussians(2).labelWidth(2).build(), "IDENTITY", "two_columns", 8
    ),
}

"""Every row of the tables, written and read again: exactly through flatgrad's entry, and through DL4J's JSON alone."""

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.formats.dl4j import functions, training
from flatgrad.formats.dl4j.layers import LAYERS, nested
from flatgrad.formats.dl4j.schema import Reading, Writing
from flatgrad.formats.dl4j.vertices import VERTICES
from flatgrad.functions import activations, initializers, keras_losses, losses
from flatgrad.layers.noise import TiedDropout
from flatgrad.layers.pretraining import reconstructions
from flatgrad.layers.vertices.temporal import CnnToRnn, RnnToCnn, RnnToFeedForward
from flatgrad.updaters import keras_rules, rules
from tests.formats.dl4j.support import as_from_java, configuration, outputs, random_inputs, saved
from tests.support import randomize

FLAT, SEQUENCE, IMAGE, VOLUME = (4,), (3, 6), (2, 6, 4), (2, 4, 4, 2)
MIXED = reconstructions.Composite(
    [(1, "bernoulli"), (1, "exponential"), (1, "gaussian"), (1, reconstructions.LossReconstruction("tanh", "mae"))]
)

CHAINS = {
    "dense": (
        FLAT,
        fg.Dense(3, "tanh", layer_norm=True),
        fg.ElementWiseMultiplication("relu"),
        fg.Output(2, has_bias=False),
    ),
    "plain": (
        FLAT,
        fg.Dropout(0.3),
        fg.ActivationLayer("elu"),
        fg.MaskLayer(),
        fg.BatchNormalization(use_log_std=False),
        fg.LossLayer(),
    ),
    "encoders": (
        FLAT,
        fg.VariationalAutoencoder(3, encoder_sizes=(2,), decoder_sizes=(2, 2), distribution=MIXED),
        fg.AutoEncoder(2),
        fg.CenterLossOutput(2),
    ),
    "frozen": (FLAT, fg.Frozen(fg.Dense(3), backprop=False), fg.Frozen(fg.Dense(3)), fg.PReLU(), fg.Output(2)),
    "embedding": ((1,), fg.Embedding(3, 2), fg.RepeatVector(3), fg.RnnLoss()),
    "embedded sequence": ((1, 5), fg.EmbeddingSequence(3, 2, has_bias=True), fg.GravesLSTM(2), fg.RnnOutput(2)),
    "cells": (
        SEQUENCE,
        fg.SimpleRnn(3, layer_norm=True),
        fg.GravesBidirectionalLSTM(2),
        fg.LastTimeStep(fg.LSTM(2)),
        fg.Output(2),
    ),
    "wrappers": (
        SEQUENCE,
        fg.Bidirectional(fg.LSTM(2), "mul"),
        fg.MaskZero(fg.SimpleRnn(2)),
        fg.TimeDistributed(fg.Dense(3)),
        fg.GlobalPool("avg"),
    ),
    "dense on steps": (
        SEQUENCE,
        fg.Dense(4),
        fg.BatchNormalization(),
        fg.ActivationLayer("softmax"),
        fg.Frozen(fg.Dense(2)),
        fg.LossLayer(),
    ),
    "ends on steps": (SEQUENCE, fg.Dense(4), fg.Dense(2)),
    "attention": (
        SEQUENCE,
        fg.SelfAttention(4, n_heads=2),
        fg.RecurrentAttention(2, "softsign"),
        fg.LearnedSelfAttention(2, n_queries=3),
        fg.RnnOutput(2),
    ),
    "convolution 1d": (
        SEQUENCE,
        fg.ZeroPadding1D((1, 2)),
        fg.Conv1D(2, 2, padding="causal"),
        fg.Upsampling1D(),
        fg.Cropping1D(),
        fg.Conv1D(2, 3, weight_layout="out_in_kernel"),
        fg.Flatten(),
        fg.Output(2),
    ),
    "pooling 1d": ((2, 16), fg.MaxPool1D(), fg.AvgPool1D(), fg.PNormPool1D(), fg.RnnOutput(2)),
    "convolution 2d": (
        IMAGE,
        fg.Conv2D(2, (3, 2), padding=1),
        fg.DepthwiseConv2D(2, depth_multiplier=2),
        fg.SeparableConv2D(2, 2, padding="same"),
        fg.Deconv2D(2, 2, 2),
        fg.Output(2),
    ),
    "pooling 2d": (
        (2, 8, 8),
        fg.MaxPool2D(),
        fg.AvgPool2D(padding=1),
        fg.PNormPool2D(2, 1),
        fg.Conv2D(2, 1),
        fg.GlobalPool("pnorm"),
        fg.Output(2),
    ),
    "resizing 2d": (
        IMAGE,
        fg.SpaceToDepth(),
        fg.Upsampling2D((2, 3)),
        fg.ZeroPadding2D(((1, 0), (2, 1))),
        fg.Cropping2D(),
        fg.LocalResponseNormalization(),
        fg.BatchNormalization(),
        fg.CnnLoss(),
    ),
    "space to batch": (IMAGE, fg.SpaceToBatch(2, (1, 0)), fg.PReLU((2,)), fg.Conv2D(2, 1)),
    "volumes": (
        VOLUME,
        fg.ZeroPadding3D(),
        fg.Conv3D(2, 2),
        fg.MaxPool3D(2, 1),
        fg.AvgPool3D(),
        fg.Upsampling3D(),
        fg.Deconv3D(2, 2),
        fg.Cropping3D((1, 1, 0)),
        fg.Cnn3DLoss(),
    ),
    "flat images": ((24,), fg.Unflatten((2, 3, 4)), fg.Conv2D(2, 2), fg.Flatten(channels_last=True), fg.Output(2)),
    "local in time": (SEQUENCE, fg.LocallyConnected1D(2, 2), fg.RnnOutput(2)),
    "local": (IMAGE, fg.LocallyConnected2D(2, (6, 4)), fg.OneClassOutput(3)),
    "capsules": (IMAGE, fg.PrimaryCapsules(2, 2, 2, 2), fg.Capsules(3, 2), fg.CapsuleStrength(), fg.Output(2)),
    "detection": (IMAGE, fg.Conv2D(7, 1), fg.Yolo2Output([[1, 2]])),
    "flat volumes": ((24,), fg.Unflatten((2, 3, 2, 2)), fg.Conv3D(2, 2), fg.Output(2)),
    "flat sequences": ((12,), fg.Unflatten((3, 4)), fg.LSTM(2), fg.RnnOutput(2)),
    "video": ((12, 3), RnnToCnn((2, 3, 2)), fg.Conv2D(2, 2), CnnToRnn(), fg.LSTM(2), RnnToFeedForward(), fg.Output(2)),
}


def branches(vertex, shape, count=2, **others):
    first = fg.Conv2D(3, 1) if len(shape) == 3 else fg.Dense(3)
    sources = {f"branch{i}": (first, "x") for i in range(count)}
    return {"x": shape}, sources | {"v": (vertex, *sources), **others}


GRAPHS = {
    **{kind.__name__: branches(kind(), FLAT) for kind in (fg.Add, fg.Subtract, fg.Multiply, fg.Average, fg.Maximum)},
    "merge": branches(fg.Merge(), IMAGE),
    "merge in time": branches(fg.Merge(2), SEQUENCE),
    "attention vertex": branches(fg.AttentionVertex(2), SEQUENCE, 3, w=(fg.RnnOutput(2), "v")),
    "attention as output": branches(fg.AttentionVertex(2), SEQUENCE, 3),
    "distance": branches(fg.L2Distance(), FLAT),
    "stack": branches(fg.Stack(), FLAT, w=(fg.Unstack(1, 2), "v")),
    "no gradient": branches(fg.StopGradient(fg.Add()), SEQUENCE),
    "arithmetic": branches(fg.Scale(2), FLAT, 1, w=(fg.Shift(3), "v"), z=(fg.L2Normalize(), "w")),
    "images": branches(
        fg.Subset(1, 3), IMAGE, 1, w=(fg.PoolHelper(), "v"), y=(fg.Flatten(), "w"), z=(fg.Output(2), "y")
    ),
    "reshape": branches(fg.Reshape((3, 1, 1)), FLAT, 1, w=(fg.Output(2), "v")),
    "time": branches(fg.ReverseTimeSeries(), SEQUENCE, 1, w=(fg.LastStep(), "v"), y=(fg.Dense(2), "w")),
    "vertex before a layer": branches(fg.Dense(2, preprocessor=fg.Scale(3)), FLAT, 1),
    "sliced input": (
        {"x": FLAT},
        {"a": (fg.Subset(0, 1), "x"), "b": (fg.Subset(1, 4), "x"), "out": (fg.Output(2), "b", "a")},
    ),
    "merged inputs": ({"a": (2,), "b": (3,)}, {"out": (fg.Output(2), "a", "b")}),
    "duplicate": (
        {"a": (2,), "s": SEQUENCE},
        {
            "code": (fg.Dense(2), "a"),
            "d": (fg.DuplicateToTimeSeries(), "code", "s"),
            "out": (fg.RnnOutput(2), "d", "s"),
        },
    ),
}


def build(name, channels_last=False):
    def outer(shape):
        return (*shape[1:], shape[0]) if channels_last else shape

    options = {"updater": fg.Adam(), "seed": 1, "channels_last": channels_last, "dtype": "float64"}
    if name in CHAINS:
        return randomize(fg.MultiLayerNetwork(CHAINS[name][1:], outer(CHAINS[name][0]), **options))
    inputs, vertices = GRAPHS[name]
    shapes = {key: outer(shape) for key, shape in inputs.items()}
    return randomize(fg.ComputationGraph(shapes, vertices, list(vertices)[-1:], **options))


def test_the_networks_use_every_row():
    nodes = [node for name in (*CHAINS, *GRAPHS) for node in build(name).graph.nodes.values()]
    layers = [part for node in nodes if isinstance(node.vertex, fg.Layer) for part in nested(node.vertex)]
    layers = [layer for layer in layers if not isinstance(layer, fg.AttentionVertex)]  # a vertex in DL4J
    assert {LAYERS.row_of(layer).java for layer in layers} == {row.java for row in LAYERS.rows}
    assert {type(node.vertex) for node in nodes} >= {row.python for row in VERTICES.rows}
    assert {type(layer) for layer in layers} == {row.python for row in LAYERS.rows}


@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("name", [*CHAINS, *GRAPHS])
def test_networks_come_back_equal(name, channels_last):
    net = build(name, channels_last)
    net.updater.state = np.arange(len(net.updater.state))
    again = fg.load(saved(net))
    assert type(again) is type(net)
    assert (again.graph.wiring, again.graph.order, again.graph.inputs) == (
        net.graph.wiring,
        net.graph.order,
        net.graph.inputs,
    )
    assert again.options == net.options
    np.testing.assert_array_equal(again.params, net.params)
    np.testing.assert_array_equal(again.updater.state, net.updater.state)


# DL4J cannot give these channels last, or takes their softmax over time; save says so.
INEXPRESSIBLE = {("duplicate", True), ("attention as output", True), ("dense on steps", False)}


@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("name", [*CHAINS, *GRAPHS])
def test_the_configuration_alone_computes_the_same(name, channels_last, tmp_path):
    net = build(name, channels_last)
    if (name, channels_last) in INEXPRESSIBLE:
        with pytest.warns(fg.FlatgradWarning, match="another axis|another order|channels-first"):
            fg.save(net, tmp_path / "model.zip")
        return
    x = random_inputs(net)
    x = {key: np.floor(3 * values) for key, values in x.items()} if name.startswith("embed") else x
    plain = fg.load(as_from_java(saved(net)), conv1d_layout="kernel_in_out")
    for ours, theirs in zip(outputs(net, x).values(), outputs(plain, x).values(), strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-12)


SCHEDULES = [
    fg.FixedSchedule(0.3),
    fg.MapSchedule({0: 0.1, 7: 0.2}, by="epoch"),
    fg.ExponentialSchedule(0.1, 0.9),
    fg.InverseSchedule(0.1, 0.2, 0.3),
    fg.StepSchedule(0.1, 0.5, 2.5),
    fg.PolySchedule(0.1, -1, 10),
    fg.SigmoidSchedule(0.1, -0.5, 4),
    fg.CycleSchedule(0.1, 0.2, 10, 2, 0.3),
]
MOMENTS = (fg.Adam, fg.AdaMax, fg.Nadam, fg.AMSGrad, fg.AdaBelief)
OWN = (activations.ExactGELU, activations.Formula, activations.LogSoftmax)
"""These have no row: DL4J cannot compute them."""
STAND_INS = (
    fg.Momentum,
    TiedDropout,
    losses.LogitCrossEntropy,
    losses.LogitBinaryXENT,
    losses.Huber,
    losses.LogCosh,
    losses.Quantile,
    losses.Tweedie,
    *(keras_losses.NormalizedXENT, keras_losses.FocalXENT, keras_losses.CategoricalHinge),
    *(keras_losses.ClippedBinaryXENT, keras_losses.FocalBinaryXENT, keras_losses.Tversky),
    *(rules.Lamb, keras_rules.Lion, keras_rules.KerasNadam, keras_rules.KerasAdaMax),
    *(keras_rules.KerasAdaGrad, keras_rules.KerasAdaDelta, keras_rules.KerasRmsProp),
)
NEAR_TWINS = (keras_losses.ClippedKLD, keras_losses.ClippedMSLE, keras_losses.PaddedPoisson)
"""Java gets the class that these derive from, which predicts the same, without a note."""
"""DL4J's JSON holds something else for these, and `save` says so."""
DESCRIPTIONS = {
    training.SCHEDULES: SCHEDULES,
    training.UPDATERS: [
        fg.Sgd(SCHEDULES[1]),
        fg.NoOp(),
        fg.Nesterovs(0.2, SCHEDULES[2]),
        *(kind(0.2, 0.3, 0.4, 0.5) for kind in MOMENTS),
        fg.Momentum(0.2, 0.3),
        fg.AdaGrad(0.2, 0.3),
        fg.AdaDelta(0.2, 0.3),
        fg.RmsProp(0.2, 0.3, 0.4),
        *(kind(0.2, 0.3, 0.4, 0.5) for kind in (rules.Lamb, keras_rules.KerasNadam, keras_rules.KerasAdaMax)),
        *(kind(0.2, 0.3) for kind in (keras_rules.Lion, keras_rules.KerasAdaGrad, keras_rules.KerasAdaDelta)),
        keras_rules.KerasRmsProp(0.2, 0.3),
    ],
    training.CONSTRAINTS: [
        fg.NonNegative(params="b"),
        fg.UnitNorm(params="W", axes=(0, 1)),
        fg.MaxNorm(2, params="W", epsilon=0.1),
        fg.MinMaxNorm(1, 2, 0.5, params=("W", "b")),
    ],
    training.DROPOUTS: [
        fg.BernoulliDropout(0.1),
        fg.SpatialDropout(SCHEDULES[1]),
        fg.AlphaDropout(0.3, 1.5, 1.25),
        fg.GaussianDropout(SCHEDULES[2]),
        fg.GaussianNoise(0.3),
        TiedDropout(0.1, (2,)),
    ],
    training.WEIGHT_NOISES: [
        fg.DropConnect(0.3, apply_to_biases=True),
        fg.WeightNoise(initializers.Uniform(1, 2), additive=False, apply_to_biases=True),
    ],
    functions.ACTIVATIONS: [
        *(make() for name, make in activations.ACTIVATIONS.items() if name != "rrelu" and type(make()) not in OWN),
        activations.ReLU(3, 1, 0.5),
        activations.LeakyReLU(0.3),
        activations.ELU(0.3),
        activations.ThresholdedReLU(0.3),
        activations.RReLU(0.1, 0.2, floor_at_inference=True),
    ],
    functions.LOSSES: [
        *(make() for make in losses.LOSSES.values()),
        losses.MCXENT(0.1, weights=(1, 2)),
        losses.BinaryXENT(0.1),
        losses.FMeasure(2),
        losses.MixtureDensity(2, 3),
        *(kind() for kind in (*STAND_INS, *NEAR_TWINS) if kind.__module__ == keras_losses.__name__),
    ],
    functions.DISTRIBUTIONS: [
        *(kind(1, 2) for kind in (initializers.Normal, initializers.TruncatedNormal, initializers.LogNormal)),
        initializers.Uniform(1, 2),
        initializers.Constant(2),
        initializers.Orthogonal(2),
        initializers.Binomial(3, 0.2),
    ],
    functions.RECONSTRUCTIONS: [MIXED, *(kind for _, kind in MIXED.parts)],
}


@pytest.mark.parametrize("table", DESCRIPTIONS, ids=lambda table: table.noun)
def test_settings_survive_dl4js_json(table):
    assert {type(item) for item in DESCRIPTIONS[table]} == {row.python for row in table.rows}
    for item in DESCRIPTIONS[table]:
        writing = Writing()
        again = table.read(table.write(item, writing), Reading())
        assert bool(writing.notes) == (type(item) in STAND_INS)
        assert (again != item) == (type(item) in (*STAND_INS, *NEAR_TWINS))


def test_initializers_survive_dl4js_json():
    others = [initializers.Scheme("var_scaling_normal_fan_in", 3), initializers.IdentityMatrix(2)]
    for item in (*initializers.INITIALIZERS.values(), *others):
        assert functions.INITIALIZER.read(functions.INITIALIZER.write(item, Writing()), Reading()) == item


def test_training_settings_survive_dl4js_json():
    settings = {
        "updater": fg.Adam(0.1),
        "bias_updater": fg.Sgd(0.2),
        "l1": 0.1,
        "l2": SCHEDULES[2],
        "weight_decay": 0.3,
        "l1_bias": 0.4,
        "l2_bias": 0.5,
        "weight_decay_bias": 0.6,
        "decay_by_rate": False,
        "gradient_normalization": "clip_l2_per_param_type",
        "gradient_normalization_threshold": 0.7,
        "constraints": [fg.MaxNorm(2, params="W")],
        "weight_init": "relu",
        "bias_init": 0.8,
        "gain_init": 0.9,
        "dropout": 0.1,
        "weight_noise": fg.DropConnect(0.2),
    }
    net = fg.MultiLayerNetwork([fg.Output(2, name="out")], (3,), minibatch=False, tbptt_length=7, seed=-5, **settings)
    data = saved(net)
    assert configuration(data)["confs"][0]["layer"]["idropout"]["p"] == 0.9
    plain = fg.load(as_from_java(data))
    assert plain.layers == [fg.Output(2, name="out", dl4j_masks=True, **settings)]
    assert (plain.updater.minibatch, plain.tbptt_length, plain.seed) == (False, 7, -5)

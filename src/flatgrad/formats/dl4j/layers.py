"""The table of layers, with the rows of the feed-forward, recurrent and wrapping ones."""

from dataclasses import fields, replace
from typing import Any

from flatgrad.formats.dl4j.functions import (
    ACTIVATION,
    ACTIVATION_NAME,
    ACTIVATIONS,
    INITIALIZER,
    LOSS_NAME,
    LOSSES,
    RECONSTRUCTIONS,
)
from flatgrad.formats.dl4j.layer_parts import (
    ALWAYS_FIRST,
    HAS_BIAS,
    HEADS,
    LAYER_NORM,
    LOSS,
    N_OUT,
    NO_ACTIVATION,
    PER_STEP,
    VOXELS,
    LayerRow,
    pixels,
    plain_row,
    steps,
    trained_row,
    untrained_row,
)
from flatgrad.formats.dl4j.schema import (
    ClassTable,
    FieldCodec,
    Json,
    Reading,
    Writing,
    choice,
    fillers,
    get,
    key,
    numbers,
    own_fields,
    written,
)
from flatgrad.formats.dl4j.spatial_layers import SPATIAL_ROWS
from flatgrad.formats.dl4j.special_layers import SPECIAL_ROWS
from flatgrad.formats.dl4j.training import SAMEDIFF_TRAINING, SCHEDULES
from flatgrad.layers import dense, embedding, output
from flatgrad.layers.activity import ActivityPenalty
from flatgrad.layers.base import Layer, Wrapper
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.center_loss import CenterLossOutput
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.modes import FixedMode, FrozenParams
from flatgrad.layers.prelu import PReLU
from flatgrad.layers.pretraining.autoencoder import AutoEncoder
from flatgrad.layers.pretraining.variational import VariationalAutoencoder
from flatgrad.layers.sequence import attention, recurrent, wrappers
from flatgrad.layers.spatial.random_changes import RandomChange

# Feed-forward layers


def _read_locked_scale(source: Json, reading: Reading) -> dict[str, Any]:
    """DL4J applies a locked gamma and beta only if both differ from their defaults."""
    is_ignored = get(source, "gamma", float, 1.0) == 1 or get(source, "beta", float, 0.0) == 0
    return {"gamma": 1.0, "beta": 0.0} if is_ignored and get(source, "lockGammaBeta", bool, False) else {}


def _note_locked_scale(layer: BatchNormalization, writing: Writing) -> Json:
    if layer.lock_gamma_beta and (layer.gamma == 1) != (layer.beta == 0):
        writing.note("DL4J ignores a locked gamma and beta unless both differ from their defaults")
    return {}


def _write_slopes(layer: PReLU, writing: Writing) -> Json:
    return {"inputShape": layer.slope_shape(writing.shape), "sharedAxes": layer.shared_axes or None}


def _judged_by(activation: str, loss: str) -> tuple[FieldCodec, FieldCodec]:
    """In a file, a missing activation or loss is a fixed one, and does not follow from the other."""
    return key("activationFn", "activation", ACTIVATIONS, activation), key("lossFn", "loss", LOSSES, loss)


_OUTPUT = (N_OUT, *_judged_by("softmax", "mcxent"), HAS_BIAS)
_LOSS_ALONE = _judged_by("identity", "mse")
_EMBEDDING = (key("nin", "n_in", int), N_OUT, ACTIVATION, HAS_BIAS)

_FEED_FORWARD = [
    trained_row("DenseLayer", dense.Dense, N_OUT, ACTIVATION, HAS_BIAS, LAYER_NORM, rank=1),
    trained_row("misc.ElementWiseMultiplicationLayer", dense.ElementWiseMultiplication, ACTIVATION, rank=1),
    trained_row("OutputLayer", output.Output, *_OUTPUT, rank=1),
    trained_row("RnnOutputLayer", output.RnnOutput, *_OUTPUT, rank=2, layout=steps()),
    trained_row(
        "CenterLossOutputLayer",
        CenterLossOutput,
        *_OUTPUT,
        key("alpha", "alpha"),
        key("lambda", "lambda_"),
        key("gradientCheck", "gradient_check", bool),
        rank=1,
    ),
    untrained_row("LossLayer", output.LossLayer, *_LOSS_ALONE, rank=1),
    untrained_row("RnnLossLayer", output.RnnLoss, *_LOSS_ALONE, rank=2, layout=steps()),
    untrained_row("CnnLossLayer", output.CnnLoss, *_LOSS_ALONE, rank=3, layout=pixels("format")),
    untrained_row("Cnn3DLossLayer", output.Cnn3DLoss, *_LOSS_ALONE, rank=4, layout=VOXELS),
    plain_row("ActivationLayer", dense.ActivationLayer, ACTIVATION),
    untrained_row("DropoutLayer", dense.Dropout, NO_ACTIVATION, drops=True),
    trained_row("EmbeddingLayer", embedding.Embedding, *_EMBEDDING, rank=1),
    trained_row(
        "EmbeddingSequenceLayer",
        embedding.EmbeddingSequence,
        *_EMBEDDING,
        fillers(inputLength=1, inferInputLength=True),
        layout=steps("outputFormat"),
    ),
    trained_row(
        "BatchNormalization",
        BatchNormalization,
        *numbers("decay", "eps", "gamma", "beta"),
        key("lockGammaBeta", "lock_gamma_beta", bool),
        key("useLogStd", "use_log_std", bool, absent=False),
        FieldCodec(_read_locked_scale, _note_locked_scale),
        fillers(minibatch=True),
        NO_ACTIVATION,
        layout=pixels("cnn2DFormat"),
        width="nout",
        drops=False,
    ),
    trained_row(
        "PReLULayer",
        PReLU,
        key("sharedAxes", "shared_axes", tuple[int, ...])._replace(write=_write_slopes),
        NO_ACTIVATION,
        width=None,
        layout=ALWAYS_FIRST,
    ),
    trained_row(
        "AutoEncoder",
        AutoEncoder,
        N_OUT,
        key("activationFn", "activation", ACTIVATIONS, "identity"),
        key("corruptionLevel", "corruption"),
        key("lossFunction", "loss", LOSS_NAME),
        *numbers("sparsity", "visible_bias_init"),
        rank=1,
    ),
    trained_row(
        "variational.VariationalAutoencoder",
        VariationalAutoencoder,
        N_OUT,
        ACTIVATION,
        key("encoderLayerSizes", "encoder_sizes", tuple[int, ...]),
        key("decoderLayerSizes", "decoder_sizes", tuple[int, ...]),
        key("pzxActivationFn", "latent_activation", ACTIVATIONS),
        key("outputDistribution", "distribution", RECONSTRUCTIONS),
        key("numSamples", "n_samples", int),
        fillers(lossFunction="RECONSTRUCTION_CROSSENTROPY", visibleBiasInit=0.0),
        rank=1,
        drops=False,
    ),
]

# Recurrence and attention

_RECURRENT = (N_OUT, ACTIVATION, key("weightInitFnRecurrent", "recurrent_weight_init", INITIALIZER))
_GATES = (key("gateActivationFn", "gate_activation", ACTIVATIONS), key("forgetGateBiasInit", "forget_bias"))


def _attention(java: str, python: type, *parts: FieldCodec) -> LayerRow:
    return trained_row(
        java, python, *HEADS, *parts, training=SAMEDIFF_TRAINING, rank=2, layout=ALWAYS_FIRST, drops=False
    )


def _write_steps(layer: Layer, writing: Writing) -> Json:
    if writing.shape[1] is None:
        writing.note("DL4J runs RecurrentAttention on one length of sequences only, and here it is open")
    return {"timeSteps": writing.shape[1] or 0}


_SEQUENTIAL = [
    trained_row("LSTM", recurrent.LSTM, *_RECURRENT, *_GATES, rank=2, layout=steps()),
    trained_row("GravesLSTM", recurrent.GravesLSTM, *_RECURRENT, *_GATES, rank=2, layout=steps()),
    trained_row(
        "GravesBidirectionalLSTM",
        recurrent.GravesBidirectionalLSTM,
        *_RECURRENT,
        *_GATES,
        rank=2,
        layout=steps(),
        drops=False,
    ),
    trained_row("recurrent.SimpleRnn", recurrent.SimpleRnn, *_RECURRENT, LAYER_NORM, rank=2, layout=steps()),
    untrained_row(
        "misc.RepeatVector",
        wrappers.RepeatVector,
        key("n", "n", int),
        NO_ACTIVATION,
        rank=1,
        layout=steps("dataFormat"),
        drops=True,
    ),
    plain_row("util.MaskLayer", wrappers.MaskLayer),
    _attention("SelfAttentionLayer", attention.SelfAttention),
    _attention("LearnedSelfAttentionLayer", attention.LearnedSelfAttention, key("nqueries", "n_queries", int)),
    _attention(
        "RecurrentAttentionLayer",
        attention.RecurrentAttention,
        key("activation", "activation", ACTIVATION_NAME),
        HAS_BIAS,
        written(_write_steps),
    ),
]

# Wrappers


def as_dl4j_layer(layer: Layer, shape: tuple[Any, ...]) -> Layer:
    """The layer that does the same in DL4J, where classes are particular about the kind of their input."""
    if isinstance(layer, FixedMode | FrozenParams):
        inner = as_dl4j_layer(layer.layer, shape)
        return Frozen(inner) if isinstance(layer, FrozenParams) and layer.keys is None else inner
    if isinstance(layer, ActivityPenalty | RandomChange):
        return dense.ActivationLayer("identity")
    if isinstance(layer, PER_STEP) and len(shape) == 2:
        return wrappers.TimeDistributed(layer)
    if type(layer) is output.LossLayer:
        kind = (output.LossLayer, output.RnnLoss, output.CnnLoss, output.Cnn3DLoss)[min(len(shape), 4) - 1]
        return kind(**vars(layer))
    return layer


def _inner(*names: str) -> FieldCodec:
    """The wrapped layer, which is written under each of the keys."""

    def write(wrapper: Wrapper, writing: Writing) -> Json:
        layer = wrapper.layer
        if isinstance(wrapper, wrappers.TimeDistributed):
            writing = replace(writing, shape=writing.shape[:1], last=False)
        if isinstance(wrapper, Frozen) and not layer.core.dl4j_masks:  # or DL4J would let the weights drift
            layer = layer.with_core(l1=0, l2=0, weight_decay=0, l1_bias=0, l2_bias=0, weight_decay_bias=0)
        return dict.fromkeys(names, LAYERS.write(as_dl4j_layer(layer, writing.shape), writing))

    return key(names[0], "layer", LAYERS)._replace(write=write)


def _custom_row(java: str, python: Any) -> LayerRow:
    names = {setting.name for setting in fields(python)}
    known = {"activation": ACTIVATION, "loss": LOSS}
    inherited = [setting.name for setting in fields(output.Head if issubclass(python, output.Head) else Layer)]
    own = own_fields(python, [*known, *inherited], [ACTIVATIONS, LOSSES, SCHEDULES])
    return trained_row(java, python, *(part for name, part in known.items() if name in names), *own)


LAYERS = ClassTable(
    "layer", "org.deeplearning4j.nn.conf.layers.", Layer, [*_FEED_FORWARD, *SPATIAL_ROWS, *_SEQUENTIAL, *SPECIAL_ROWS]
)
LAYERS.custom_row = _custom_row
LAYERS.rows += [
    plain_row("misc.FrozenLayer", Frozen, _inner("layer"), only={"backprop": False}),
    plain_row("misc.FrozenLayerWithBackprop", Frozen, _inner("underlying"), only={"backprop": True}),
    plain_row(
        "recurrent.Bidirectional",
        wrappers.Bidirectional,
        _inner("fwd", "bwd"),
        key("mode", "mode", choice({mode.upper(): mode for mode in wrappers.JOINS})),
        rank=2,
    ),
    plain_row("recurrent.LastTimeStep", wrappers.LastTimeStep, _inner("underlying"), rank=2),
    plain_row("util.MaskZeroLayer", wrappers.MaskZero, _inner("underlying"), key("maskingValue", "value"), rank=2),
    plain_row("recurrent.TimeDistributed", wrappers.TimeDistributed, _inner("underlying"), rank=2, layout=steps()),
]

INNER_KEYS = ("layer", "underlying", "fwd")


def unwrapped(source: Json) -> list[Json]:
    """A layer's JSON object, and those of the layers inside it."""
    chain = [source]
    while inner := next((chain[-1][name] for name in INNER_KEYS if isinstance(chain[-1].get(name), dict)), None):
        chain.append(inner)
    return chain


def nested(layer: Layer) -> list[Layer]:
    """A layer, and the layers inside it."""
    return [layer, *nested(layer.layer)] if isinstance(layer, Wrapper) else [layer]

"""The rows of the layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from flatgrad.errors import FormatError
from flatgrad.formats.dl4j.functions import (
    ACTIVATION,
    ACTIVATION_NAME,
    ACTIVATIONS,
    INITIALIZER,
    LOSS_NAME,
    LOSSES,
    RECONSTRUCTIONS,
    activation_named,
)
from flatgrad.formats.dl4j.schema import (
    Codec,
    Filler,
    Json,
    Part,
    Reading,
    Row,
    Table,
    Writing,
    choice,
    converted,
    fillers,
    get,
    key,
    numbers,
    own_fields,
    written,
)
from flatgrad.formats.dl4j.training import DROPOUT, SAMEDIFF_TRAINING, SCHEDULES, TRAINING
from flatgrad.layers import attention, convolution, dense, embedding, output, pooling, recurrent, resize, sequence
from flatgrad.layers.autoencoder import AutoEncoder, Encoder
from flatgrad.layers.base import Layer, Wrapper
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.center_loss import CenterLossOutput
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.prelu import PReLU
from flatgrad.layers.response_norm import LocalResponseNormalization
from flatgrad.layers.variational import VariationalAutoencoder

PER_STEP = (dense.Dense, dense.ElementWiseMultiplication, BatchNormalization, Encoder)
"""The layers that take sequences step by step here, and only flat rows in DL4J."""


class Layout(NamedTuple):
    """The key that says whether DL4J holds a layer's arrays channels first or last, and its two values."""

    key: str
    first: Any
    last: Any

    def is_last(self, source: Json) -> bool:
        return source.get(self.key) == self.last

    def keys(self, last: bool) -> Json:
        return {self.key: self.last if last else self.first} if self.key else {}


def steps(name: str = "rnnDataFormat") -> Layout:
    return Layout(name, "NCW", "NWC")


def pixels(name: str) -> Layout:
    return Layout(name, "NCHW", "NHWC")


VOXELS = Layout("dataFormat", "NCDHW", "NDHWC")
ALWAYS_FIRST = Layout("", None, object())


@dataclass(frozen=True)
class LayerRow(Row):
    """A layer or vertex.

    Attributes:
        rank: The number of axes of an input example, if only one number will do.
        layout: None if it works alike in both orders of axes.
        gives: The layout of its output, if that is another one.
        width: The key that holds the number of input features or channels. Without one, the output has as many.
        drops: Whether DL4J applies dropout to its input.
    """

    rank: int | None = field(default=None, kw_only=True)
    layout: Layout | None = field(default=None, kw_only=True)
    gives: Layout | None = field(default=None, kw_only=True)
    width: str | None = field(default=None, kw_only=True)
    drops: bool = field(default=True, kw_only=True)

    def write(self, item: Any, writing: Writing) -> Json:
        layouts = [layout.keys(writing.last) for layout in (self.layout, self.gives) if layout]
        return super().write(item, writing) | {name: value for keys in layouts for name, value in keys.items()}


def _sizes(layer: Layer, writing: Writing) -> Json:
    n_in = getattr(layer, "n_in", writing.shape[0])
    return {"nin": n_in or 0, "nout": layer.output_shape(writing.shape)[0] or 0}


def _name(layer: Layer, writing: Writing) -> Json:
    return {"layerName": writing.name}


_NAME = Part(lambda source, _: {"name": get(source, "layerName", str, None)}, _name)
_N_OUT = key("nout", "n_out", int)
_HAS_BIAS = key("hasBias", "has_bias", bool, absent=True)
_LAYER_NORM = key("hasLayerNorm", "layer_norm", bool)
_LOSS = key("lossFn", "loss", LOSSES)
_NO_ACTIVATION = fillers(activationFn=activation_named("identity"))


def _plain(java: str, python: type, *parts: Part, drops: bool = False, **options: Any) -> LayerRow:
    """A layer without training keys."""
    return LayerRow(java, python, [_NAME, *parts, DROPOUT if drops else fillers(idropout=None)], drops=drops, **options)


def _trained(java: str, python: type, *parts: Part, training: Sequence[Part] = TRAINING, **options: Any) -> LayerRow:
    """A layer with parameters."""
    defaults: dict[str, Any] = {"width": "nin", "drops": True}
    return _plain(java, python, *training, *parts, written(_sizes), **defaults | options)


def _untrained(java: str, python: type, *parts: Part, **options: Any) -> LayerRow:
    """A layer without parameters that has training keys in DL4J all the same."""
    return _plain(java, python, written(_unused_training_keys), *parts, written(_sizes), **options)


def _unused_training_keys(layer: Layer, writing: Writing) -> Json:
    return {name: Filler(value) for part in TRAINING for name, value in part.write(Layer(), writing).items()}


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


_OUTPUT = (_N_OUT, ACTIVATION, _LOSS, _HAS_BIAS)
_EMBEDDING = (key("nin", "n_in", int), _N_OUT, ACTIVATION, _HAS_BIAS)

_FEED_FORWARD = [
    _trained("DenseLayer", dense.Dense, _N_OUT, ACTIVATION, _HAS_BIAS, _LAYER_NORM, rank=1),
    _trained("misc.ElementWiseMultiplicationLayer", dense.ElementWiseMultiplication, ACTIVATION, rank=1),
    _trained("OutputLayer", output.Output, *_OUTPUT, rank=1),
    _trained("RnnOutputLayer", output.RnnOutput, *_OUTPUT, rank=2, layout=steps()),
    _trained(
        "CenterLossOutputLayer",
        CenterLossOutput,
        *_OUTPUT,
        key("alpha", "alpha"),
        key("lambda", "lambda_"),
        key("gradientCheck", "gradient_check", bool),
        rank=1,
    ),
    _untrained("LossLayer", output.LossLayer, ACTIVATION, _LOSS, rank=1),
    _untrained("RnnLossLayer", output.RnnLoss, ACTIVATION, _LOSS, rank=2, layout=steps()),
    _untrained("CnnLossLayer", output.CnnLoss, ACTIVATION, _LOSS, rank=3, layout=pixels("format")),
    _untrained("Cnn3DLossLayer", output.Cnn3DLoss, ACTIVATION, _LOSS, rank=4, layout=VOXELS),
    _plain("ActivationLayer", dense.ActivationLayer, ACTIVATION),
    _untrained("DropoutLayer", dense.Dropout, _NO_ACTIVATION, drops=True),
    _trained("EmbeddingLayer", embedding.Embedding, *_EMBEDDING, rank=1),
    _trained(
        "EmbeddingSequenceLayer",
        embedding.EmbeddingSequence,
        *_EMBEDDING,
        fillers(inputLength=1, inferInputLength=True),
        layout=steps("outputFormat"),
    ),
    _trained(
        "BatchNormalization",
        BatchNormalization,
        *numbers("decay", "eps", "gamma", "beta"),
        key("lockGammaBeta", "lock_gamma_beta", bool),
        key("useLogStd", "use_log_std", bool, absent=False),
        Part(_read_locked_scale, _note_locked_scale),
        fillers(minibatch=True),
        _NO_ACTIVATION,
        layout=pixels("cnn2DFormat"),
        width="nout",
        drops=False,
    ),
    _trained(
        "PReLULayer",
        PReLU,
        Part(key("sharedAxes", "shared_axes", tuple[int, ...]).read, _write_slopes),
        _NO_ACTIVATION,
        width=None,
        layout=ALWAYS_FIRST,
    ),
    _trained(
        "AutoEncoder",
        AutoEncoder,
        _N_OUT,
        ACTIVATION,
        key("corruptionLevel", "corruption"),
        key("lossFunction", "loss", LOSS_NAME),
        *numbers("sparsity", "visible_bias_init"),
        rank=1,
    ),
    _trained(
        "variational.VariationalAutoencoder",
        VariationalAutoencoder,
        _N_OUT,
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

# Layers over sequences, images and volumes


def _per_axis(rank: int, spare: int) -> Codec:
    """One number per axis. In one dimension DL4J has a second number that means nothing; old files, a single one."""
    return converted(
        int | tuple[int, ...],
        lambda sizes: sizes if isinstance(sizes, int) else sizes[:rank],
        lambda sizes: [*sizes, spare] if rank == 1 else list(sizes),
    )


def _window(rank: int, *, can_be_causal: bool = True) -> list[Part]:
    padding = key("padding", "padding", _per_axis(rank, 0))

    def read(source: Json, reading: Reading) -> dict[str, Any]:
        mode = get(source, "convolutionMode", str, "Truncate")
        if mode in ("Truncate", "Strict") or (mode == "Causal" and not can_be_causal):
            return padding.read(source, reading) | {"strict": mode == "Strict"}
        return {"padding": mode.lower()}

    def write(layer: Any, writing: Writing) -> Json:
        if layer.padding == "causal" and not can_be_causal:
            writing.note("DL4J pools without causal padding")
        if isinstance(layer.padding, str):
            return {"convolutionMode": layer.padding.capitalize(), "padding": Filler([0] * max(rank, 2))}
        return {"convolutionMode": "Strict" if layer.strict else "Truncate"} | padding.write(layer, writing)

    sizes = {"kernelSize": "kernel_size", "stride": "stride", "dilation": "dilation"}
    return [*(key(name, attribute, _per_axis(rank, 1)) for name, attribute in sizes.items()), Part(read, write)]


_SPATIAL_LAYOUTS = {1: steps(), 2: pixels("cnn2dDataFormat"), 3: VOXELS}


def _filtering(java: str, python: Any, *parts: Part) -> LayerRow:
    rank = python.rank
    window = (*_window(rank), ACTIVATION, _HAS_BIAS, *parts)
    return _trained(java, python, *window, rank=rank + 1, layout=_SPATIAL_LAYOUTS[rank])


def _pooling(kind: str, python: Any, *parts: Part) -> LayerRow:
    rank = python.rank
    java = {1: "Subsampling1DLayer Pooling1D", 2: "SubsamplingLayer Pooling2D", 3: "Subsampling3DLayer"}[rank]
    layout = pixels("cnn2dDataFormat") if rank == 1 else _SPATIAL_LAYOUTS[rank]
    options = {"when": {"poolingType": kind}, "rank": rank + 1, "layout": layout, "drops": rank == 3}
    return _plain(java, python, *_window(rank, can_be_causal=False), *parts, **options)


def _note_padded_average(layer: pooling.AvgPool3D, writing: Writing) -> Json:
    if layer.count_include_pad and layer.padding != (0, 0, 0):
        writing.note("DL4J leaves the padding out of a 3-D average")
    return {}


def _pairs(flat: tuple[int, ...]) -> list[tuple[int, ...]]:
    if len(flat) % 2:
        raise FormatError(f"Expected a number before and after each axis, but got {list(flat)}.")
    return list(zip(flat[::2], flat[1::2], strict=True))


_MARGINS = converted(tuple[int, ...], _pairs, lambda pairs: [cells for pair in pairs for cells in pair])
_WEIGHT_LAYOUT = Part(lambda _, reading: {"weight_layout": reading.conv1d_layout}, lambda layer, _: {})
_MULTIPLIER = key("depthMultiplier", "depth_multiplier", int)
_PADDING_COUNTS = key("avgPoolIncludePadInDivisor", "count_include_pad", bool, absent=True)
_P_NORM = (key("pnorm", "p", int), fillers(eps=1e-8))
_PADDING, _CROPPING = key("padding", "padding", _MARGINS), key("cropping", "cropping", _MARGINS)


def _resizing(java: str, python: Any, *parts: Part, layout: Layout = ALWAYS_FIRST, **options: Any) -> LayerRow:
    return _plain(java, python, *parts, rank=python.rank + 1, layout=layout, **options)


def _upsampling(python: Any, layout: Layout) -> LayerRow:
    size = key("size", "size", _per_axis(python.rank, 1))
    return _resizing(python.__name__, python, size, layout=layout, drops=True)


_SPATIAL = [
    _filtering("Convolution1DLayer Convolution1D", convolution.Conv1D, _N_OUT, _WEIGHT_LAYOUT),
    _filtering("ConvolutionLayer Convolution2D", convolution.Conv2D, _N_OUT),
    _filtering("Convolution3D", convolution.Conv3D, _N_OUT),
    _filtering("Deconvolution2D", convolution.Deconv2D, _N_OUT),
    _filtering("Deconvolution3D", convolution.Deconv3D, _N_OUT),
    _filtering("DepthwiseConvolution2D", convolution.DepthwiseConv2D, _MULTIPLIER),
    _filtering("SeparableConvolution2D", convolution.SeparableConv2D, _N_OUT, _MULTIPLIER),
    *(_pooling("MAX", python) for python in (pooling.MaxPool1D, pooling.MaxPool2D, pooling.MaxPool3D)),
    *(_pooling("AVG", python, _PADDING_COUNTS) for python in (pooling.AvgPool1D, pooling.AvgPool2D)),
    _pooling("AVG", pooling.AvgPool3D, written(_note_padded_average)),
    *(_pooling("PNORM", python, *_P_NORM) for python in (pooling.PNormPool1D, pooling.PNormPool2D)),
    _plain(
        "GlobalPoolingLayer",
        pooling.GlobalPool,
        key("poolingType", "kind", choice({name.upper(): name for name in ("max", "avg", "sum", "pnorm")})),
        key("pnorm", "p", converted(int, lambda p: max(p, 1), int)),
        key("poolingDimensions", "axes", tuple[int, ...]),
        key("collapseDimensions", "keep_dims", converted(Any, lambda flag: not flag, lambda flag: not flag)),
        layout=ALWAYS_FIRST,
    ),
    _upsampling(resize.Upsampling1D, ALWAYS_FIRST),
    _upsampling(resize.Upsampling2D, pixels("format")),
    _upsampling(resize.Upsampling3D, VOXELS),
    _resizing("ZeroPadding1DLayer", resize.ZeroPadding1D, _PADDING),
    _resizing("ZeroPaddingLayer", resize.ZeroPadding2D, _PADDING, layout=pixels("dataFormat")),
    _resizing("ZeroPadding3DLayer", resize.ZeroPadding3D, _PADDING),
    _resizing("convolutional.Cropping1D", resize.Cropping1D, _CROPPING),
    _resizing("convolutional.Cropping2D", resize.Cropping2D, _CROPPING, layout=pixels("dataFormat")),
    _resizing("convolutional.Cropping3D", resize.Cropping3D, _CROPPING),
    _resizing(
        "SpaceToDepthLayer",
        resize.SpaceToDepth,
        key("blockSize", "block_size", int),
        layout=pixels("dataFormat"),
        drops=True,
    ),
    _resizing(
        "SpaceToBatchLayer",
        resize.SpaceToBatch,
        key("blocks", "block_size", tuple[int, ...]),
        key("padding", "padding", list[tuple[int, int]]),
        layout=pixels("format"),
        drops=True,
    ),
    _resizing(
        "LocalResponseNormalization",
        LocalResponseNormalization,
        *numbers("k", "alpha", "beta"),
        key("n", "n", converted(float, int, float)),
        layout=pixels("dataFormat"),
    ),
]

# Recurrence and attention

_RECURRENT = (_N_OUT, ACTIVATION, key("weightInitFnRecurrent", "recurrent_weight_init", INITIALIZER))
_GATES = (key("gateActivationFn", "gate_activation", ACTIVATIONS), key("forgetGateBiasInit", "forget_bias"))


def _attention(java: str, python: type, *parts: Part) -> LayerRow:
    heads = [
        _N_OUT,
        key("nheads", "n_heads", converted(int, lambda count: count or 1, int)),
        Part(
            lambda source, _: {"head_size": get(source, "headSize", int, 0) or None},
            lambda layer, _: {"headSize": layer.head_width},
        ),
        key("projectInput", "project_input", bool, absent=False),
    ]
    return _trained(java, python, *heads, *parts, training=SAMEDIFF_TRAINING, rank=2, layout=ALWAYS_FIRST, drops=False)


def _write_steps(layer: Layer, writing: Writing) -> Json:
    if writing.shape[1] is None:
        writing.note("DL4J runs RecurrentAttention on one length of sequences only, and here it is open")
    return {"timeSteps": writing.shape[1] or 0}


_SEQUENTIAL = [
    _trained("LSTM", recurrent.LSTM, *_RECURRENT, *_GATES, rank=2, layout=steps()),
    _trained("GravesLSTM", recurrent.GravesLSTM, *_RECURRENT, *_GATES, rank=2, layout=steps()),
    _trained(
        "GravesBidirectionalLSTM",
        recurrent.GravesBidirectionalLSTM,
        *_RECURRENT,
        *_GATES,
        rank=2,
        layout=steps(),
        drops=False,
    ),
    _trained("recurrent.SimpleRnn", recurrent.SimpleRnn, *_RECURRENT, _LAYER_NORM, rank=2, layout=steps()),
    _untrained(
        "misc.RepeatVector",
        sequence.RepeatVector,
        key("n", "n", int),
        _NO_ACTIVATION,
        rank=1,
        layout=steps("dataFormat"),
        drops=True,
    ),
    _plain("util.MaskLayer", sequence.MaskLayer),
    _attention("SelfAttentionLayer", attention.SelfAttention),
    _attention("LearnedSelfAttentionLayer", attention.LearnedSelfAttention, key("nqueries", "n_queries", int)),
    _attention(
        "RecurrentAttentionLayer",
        attention.RecurrentAttention,
        key("activation", "activation", ACTIVATION_NAME),
        _HAS_BIAS,
        written(_write_steps),
    ),
]

# Wrappers


def as_dl4j_layer(layer: Layer, shape: tuple[Any, ...]) -> Layer:
    """The layer that does the same in DL4J, where classes are particular about the kind of their input."""
    if isinstance(layer, PER_STEP) and len(shape) == 2:
        return sequence.TimeDistributed(layer)
    if type(layer) is output.LossLayer:
        kind = (output.LossLayer, output.RnnLoss, output.CnnLoss, output.Cnn3DLoss)[min(len(shape), 4) - 1]
        return kind(**vars(layer))
    return layer


def _inner(*names: str) -> Part:
    """The wrapped layer, which is written under each of the keys."""

    def write(wrapper: Wrapper, writing: Writing) -> Json:
        layer = wrapper.layer
        if isinstance(wrapper, sequence.TimeDistributed):
            writing = replace(writing, shape=writing.shape[:1], last=False)
        if isinstance(wrapper, Frozen) and not layer.core.dl4j_masks:  # or DL4J would let the weights drift
            layer = layer.with_core(l1=0, l2=0, weight_decay=0, l1_bias=0, l2_bias=0, weight_decay_bias=0)
        return dict.fromkeys(names, LAYERS.write(as_dl4j_layer(layer, writing.shape), writing))

    return Part(key(names[0], "layer", LAYERS).read, write)


def _custom_row(java: str, python: Any) -> LayerRow:
    names = {setting.name for setting in fields(python)}
    known = {"activation": ACTIVATION, "loss": _LOSS}
    own = own_fields(python, [*known, *(setting.name for setting in fields(Layer))], [ACTIVATIONS, LOSSES, SCHEDULES])
    return _trained(java, python, *(part for name, part in known.items() if name in names), *own)


LAYERS = Table("layer", "org.deeplearning4j.nn.conf.layers.", Layer, [*_FEED_FORWARD, *_SPATIAL, *_SEQUENTIAL])
LAYERS.custom_row = _custom_row
LAYERS.rows += [
    _plain("misc.FrozenLayer", Frozen, _inner("layer"), only={"backprop": False}),
    _plain("misc.FrozenLayerWithBackprop", Frozen, _inner("underlying"), only={"backprop": True}),
    _plain(
        "recurrent.Bidirectional",
        sequence.Bidirectional,
        _inner("fwd", "bwd"),
        key("mode", "mode", choice({mode.upper(): mode for mode in sequence.JOINS})),
        rank=2,
    ),
    _plain("recurrent.LastTimeStep", sequence.LastTimeStep, _inner("underlying"), rank=2),
    _plain("util.MaskZeroLayer", sequence.MaskZero, _inner("underlying"), key("maskingValue", "value"), rank=2),
    _plain("recurrent.TimeDistributed", sequence.TimeDistributed, _inner("underlying"), rank=2, layout=steps()),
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

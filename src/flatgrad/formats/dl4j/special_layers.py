"""The rows of locally connected, capsule, one-class and detection layers, and of the vertex for attention."""

import base64
from typing import Any

import numpy as np

from flatgrad.errors import FormatError
from flatgrad.formats.dl4j.functions import ACTIVATION, ACTIVATION_NAME, LOSSES
from flatgrad.formats.dl4j.layer_parts import (
    ALWAYS_FIRST,
    HAS_BIAS,
    HEADS,
    N_OUT,
    DataFormat,
    LayerRow,
    pixels,
    plain_row,
    trained_row,
)
from flatgrad.formats.dl4j.schema import (
    Codec,
    FieldCodec,
    Json,
    Reading,
    Writing,
    fillers,
    get,
    key,
    numbers,
    written,
)
from flatgrad.formats.dl4j.spatial_layers import window_parts
from flatgrad.formats.dl4j.training import SAMEDIFF_TRAINING
from flatgrad.formats.nd4j import read_array
from flatgrad.functions.activations import Identity, LeakyReLU, ReLU
from flatgrad.layers.capsules import Capsules, CapsuleStrength, PrimaryCapsules
from flatgrad.layers.one_class import OneClassOutput
from flatgrad.layers.sequence.attention import AttentionVertex
from flatgrad.layers.spatial.detection import Yolo2Output
from flatgrad.layers.spatial.local import LocallyConnected, LocallyConnected1D, LocallyConnected2D


def _samediff_row(
    java: str, python: type, *parts: FieldCodec, layout: DataFormat = ALWAYS_FIRST, **options: Any
) -> LayerRow:
    return trained_row(java, python, *parts, training=SAMEDIFF_TRAINING, layout=layout, drops=False, **options)


def _write_positions(layer: LocallyConnected, writing: Writing) -> Json:
    window, sizes = layer.window, writing.shape[1:]
    counts, (before, after) = window.output_sizes(sizes), zip(*window.margins(sizes), strict=True)
    if not layer.dl4j_windows and (max(window.dilation) > 1 or sum(count > 1 for count in counts) > 1):
        writing.note("DL4J computes something else: it takes other windows, which dl4j_windows=True gives here too")
    lists = {"kernel": window.kernel, "stride": window.stride, "dilation": window.dilation, "padding": before}
    lists |= {"paddingR" if layer.rank == 1 else "paddingBr": after, "inputSize": sizes, "outputSize": counts}
    keys = {name: values[0] if layer.rank == 1 else values for name, values in lists.items()}
    return keys | {"featureDim": writing.shape[0] * window.taps} | ({"cm": "Same"} if layer.padding == "causal" else {})


def _local(python: Any, layout: DataFormat) -> LayerRow:
    return _samediff_row(
        python.__name__,
        python,
        N_OUT,
        HAS_BIAS,
        key("activation", "activation", ACTIVATION_NAME),
        *window_parts(python.rank, kernel="kernel", mode="cm"),
        FieldCodec(lambda source, _: {"dl4j_windows": True}, _write_positions, ("dl4j_windows",)),
        rank=python.rank + 1,
        layout=layout,
    )


def _read_rectifier(source: Json, reading: Reading) -> dict[str, Any]:
    leak = get(source, "leak", float, 0.0)
    return {"activation": (LeakyReLU(leak) if leak else ReLU()) if get(source, "useRelu", bool, False) else Identity()}


def _write_primary(layer: PrimaryCapsules, writing: Writing) -> Json:
    if layer.activation not in (Identity(), ReLU()) and not isinstance(layer.activation, LeakyReLU):
        writing.note("DL4J computes something else, as its primary capsules take only a plain or leaky ReLU")
    sizes = {"inputChannels": writing.shape[0], "capsules": layer.output_shape(writing.shape)[0] or 0}
    return sizes | {"useRelu": layer.activation != Identity(), "leak": getattr(layer.activation, "alpha", 0.0)}


def _read_priors(value: Any, reading: Reading) -> list[list[float]]:
    """Old files have the array in ND4J's binary form, as text."""
    if isinstance(value, str) or "array" in value:
        return _binary(value if isinstance(value, str) else get(value, "array", str)).tolist()
    sizes = get(value, "data", list[float])
    return [sizes[start : start + 2] for start in range(0, len(sizes), 2)]


def _binary(text: str) -> np.ndarray:
    try:
        return read_array(base64.b64decode(text))
    except ValueError as error:
        raise FormatError(f"Its boundingBoxes are no array: {error}") from None


def _write_priors(priors: Any, writing: Writing) -> Json:
    return {
        "dataType": writing.data_type,
        "shape": [len(priors), 2],
        "data": [size for pair in priors for size in pair],
    }


_SIZE = key("capsuleDimensions", "size", int)

SPECIAL_ROWS = [
    _local(LocallyConnected1D, ALWAYS_FIRST),
    _local(LocallyConnected2D, pixels("format")),
    _samediff_row(
        "PrimaryCapsules",
        PrimaryCapsules,
        _SIZE,
        key("channels", "channels", int),
        key("capsules", "count", int),
        HAS_BIAS,
        *window_parts(2),
        FieldCodec(_read_rectifier, _write_primary, ("activation",)),
        rank=3,
        width="inputChannels",
    ),
    _samediff_row(
        "CapsuleLayer",
        Capsules,
        key("capsules", "count", int),
        _SIZE,
        key("routings", "routings", int),
        key("hasBias", "has_bias", bool),
        written(lambda _, writing: dict(zip(("inputCapsules", "inputCapsuleDimensions"), writing.shape, strict=True))),
        rank=2,
        width="inputCapsules",
    ),
    plain_row("CapsuleStrengthLayer", CapsuleStrength, fillers(layerParams=None), rank=2, layout=ALWAYS_FIRST),
    trained_row(
        "org.deeplearning4j.nn.conf.ocnn.OCNNOutputLayer",
        OneClassOutput,
        key("hiddenSize", "hidden_size", int),
        ACTIVATION,
        *numbers("nu"),
        key("initialRValue", "initial_r"),
        fillers(configureR=True, windowSize=10_000, lastEpochSinceRUpdated=0, hasBias=True),
        rank=1,
    ),
    plain_row(
        "objdetect.Yolo2OutputLayer",
        Yolo2Output,
        key("boundingBoxes", "priors", Codec(dict | str, _read_priors, _write_priors)),
        *numbers("lambda_coord"),
        key("lambdaNoObj", "lambda_no_object"),
        key("lossPositionScale", "box_loss", LOSSES),
        key("lossClassPredictions", "class_loss", LOSSES),
        rank=3,
        layout=pixels("format"),
    ),
]

ATTENTION_WIDTHS = ("ninQueries", "ninKeys", "ninValues")


def _write_attention(layer: AttentionVertex, writing: Writing) -> Json:
    widths = (shape[0] for shape in (writing.shape, *writing.more_shapes))
    return dict(zip(ATTENTION_WIDTHS, widths, strict=True)) | {"name": writing.name, "dataType": writing.data_type}


ATTENTION_VERTEX = LayerRow(
    "AttentionVertex",
    AttentionVertex,
    [*SAMEDIFF_TRAINING, *HEADS, written(_write_attention)],
    rank=2,
    layout=ALWAYS_FIRST,
    drops=False,
)

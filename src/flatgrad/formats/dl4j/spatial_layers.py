"""The rows of convolution, pooling and resizing layers."""

from typing import Any

from flatgrad.errors import FormatError
from flatgrad.formats.dl4j.functions import ACTIVATION
from flatgrad.formats.dl4j.layer_parts import (
    ALWAYS_FIRST,
    HAS_BIAS,
    N_OUT,
    VOXELS,
    DataFormat,
    LayerRow,
    pixels,
    plain_row,
    steps,
    trained_row,
)
from flatgrad.formats.dl4j.schema import (
    Codec,
    FieldCodec,
    Filler,
    Json,
    Reading,
    Writing,
    choice,
    converted,
    fillers,
    get,
    key,
    numbers,
    written,
)
from flatgrad.layers.spatial import convolution, pooling, resize
from flatgrad.layers.spatial.response_norm import LocalResponseNormalization


def _per_axis(rank: int, spare: int) -> Codec:
    """One number per axis. In one dimension DL4J has a second number that means nothing; old files, a single one."""
    return converted(
        int | tuple[int, ...],
        lambda sizes: sizes if isinstance(sizes, int) else sizes[:rank],
        lambda sizes: [*sizes, spare] if rank == 1 else list(sizes),
    )


def window_parts(
    rank: int, *, can_be_causal: bool = True, kernel: str = "kernelSize", mode: str = "convolutionMode"
) -> list[FieldCodec]:
    padding = key("padding", "padding", _per_axis(rank, 0))

    def read(source: Json, reading: Reading) -> dict[str, Any]:
        name = get(source, mode, str, "Truncate")
        if name in ("Truncate", "Strict") or (name == "Causal" and not can_be_causal):
            return padding.read(source, reading) | {"strict": name == "Strict"}
        return {"padding": name.lower()}

    def write(layer: Any, writing: Writing) -> Json:
        if layer.padding == "causal" and not can_be_causal:
            writing.note("DL4J pools without causal padding")
        if isinstance(layer.padding, str):
            return {mode: layer.padding.capitalize(), "padding": Filler([0] * max(rank, 2))}
        return {mode: "Strict" if layer.strict else "Truncate"} | padding.write(layer, writing)

    sizes = {kernel: "kernel_size", "stride": "stride", "dilation": "dilation"}
    return [
        *(key(name, attribute, _per_axis(rank, 1)) for name, attribute in sizes.items()),
        FieldCodec(read, write, ("padding", "strict")),
    ]


_SPATIAL_LAYOUTS = {1: steps(), 2: pixels("cnn2dDataFormat"), 3: VOXELS}


def _filtering(java: str, python: Any, *parts: FieldCodec) -> LayerRow:
    rank = python.rank
    window = (*window_parts(rank), ACTIVATION, HAS_BIAS, *parts)
    return trained_row(java, python, *window, rank=rank + 1, layout=_SPATIAL_LAYOUTS[rank])


def _pooling(kind: str, python: Any, *parts: FieldCodec) -> LayerRow:
    rank = python.rank
    java = {1: "Subsampling1DLayer Pooling1D", 2: "SubsamplingLayer Pooling2D", 3: "Subsampling3DLayer"}[rank]
    layout = pixels("cnn2dDataFormat") if rank == 1 else _SPATIAL_LAYOUTS[rank]
    options = {"when": {"poolingType": kind}, "rank": rank + 1, "layout": layout, "drops": rank == 3}
    return plain_row(java, python, *window_parts(rank, can_be_causal=False), *parts, **options)


def _note_padded_average(layer: pooling.AvgPool3D, writing: Writing) -> Json:
    if layer.count_include_pad and layer.padding != (0, 0, 0):
        writing.note("DL4J leaves the padding out of a 3-D average")
    return {}


def _pairs(flat: tuple[int, ...]) -> list[tuple[int, ...]]:
    if len(flat) % 2:
        raise FormatError(f"Expected a number before and after each axis, but got {list(flat)}.")
    return list(zip(flat[::2], flat[1::2], strict=True))


_MARGINS = converted(tuple[int, ...], _pairs, lambda pairs: [cells for pair in pairs for cells in pair])
_WEIGHT_LAYOUT = FieldCodec(
    lambda _, reading: {"weight_layout": reading.conv1d_layout}, lambda layer, _: {}, ("weight_layout",)
)
_MULTIPLIER = key("depthMultiplier", "depth_multiplier", int)
_PADDING_COUNTS = key("avgPoolIncludePadInDivisor", "count_include_pad", bool, absent=True)
_P_NORM = (key("pnorm", "p", int), fillers(eps=1e-8))
_PADDING, _CROPPING = key("padding", "padding", _MARGINS), key("cropping", "cropping", _MARGINS)


def _resizing(
    java: str, python: Any, *parts: FieldCodec, layout: DataFormat = ALWAYS_FIRST, **options: Any
) -> LayerRow:
    return plain_row(java, python, *parts, rank=python.rank + 1, layout=layout, **options)


def _upsampling(python: Any, layout: DataFormat) -> LayerRow:
    size = key("size", "size", _per_axis(python.rank, 1))
    return _resizing(python.__name__, python, size, layout=layout, drops=True)


SPATIAL_ROWS = [
    _filtering("Convolution1DLayer Convolution1D", convolution.Conv1D, N_OUT, _WEIGHT_LAYOUT),
    _filtering("ConvolutionLayer Convolution2D", convolution.Conv2D, N_OUT),
    _filtering("Convolution3D", convolution.Conv3D, N_OUT),
    _filtering("Deconvolution2D", convolution.Deconv2D, N_OUT),
    _filtering("Deconvolution3D", convolution.Deconv3D, N_OUT),
    _filtering("DepthwiseConvolution2D", convolution.DepthwiseConv2D, _MULTIPLIER),
    _filtering("SeparableConvolution2D", convolution.SeparableConv2D, N_OUT, _MULTIPLIER),
    *(_pooling("MAX", python) for python in (pooling.MaxPool1D, pooling.MaxPool2D, pooling.MaxPool3D)),
    *(_pooling("AVG", python, _PADDING_COUNTS) for python in (pooling.AvgPool1D, pooling.AvgPool2D)),
    _pooling("AVG", pooling.AvgPool3D, written(_note_padded_average, "count_include_pad")),
    *(_pooling("PNORM", python, *_P_NORM) for python in (pooling.PNormPool1D, pooling.PNormPool2D)),
    plain_row(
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

"""The rows of graph vertices and of preprocessors."""

import math
from collections.abc import Sequence
from typing import Any

from flatgrad.errors import FormatError
from flatgrad.formats.dl4j.layer_parts import ALWAYS_FIRST, DataFormat, LayerRow, pixels, steps
from flatgrad.formats.dl4j.schema import (
    ClassTable,
    FieldCodec,
    Filler,
    Json,
    Reading,
    Writing,
    choice,
    converted,
    get,
    implied,
    key,
    numbers,
    own_fields,
    written,
)
from flatgrad.formats.dl4j.special_layers import ATTENTION_VERTEX
from flatgrad.layers.base import Shape, Vertex
from flatgrad.layers.vertices import basic, combine, temporal
from flatgrad.layers.vertices.adapters import Transpose
from flatgrad.layers.vertices.flatten import Flatten, Unflatten

GRAPH_PREFIX = "org.deeplearning4j.nn.conf.graph."
LAYER_VERTEX, PREPROCESSOR_VERTEX = GRAPH_PREFIX + "LayerVertex", GRAPH_PREFIX + "PreprocessorVertex"
FROZEN_VERTEX = GRAPH_PREFIX + "FrozenVertex"
COMPOSED = "org.deeplearning4j.nn.conf.preprocessor.ComposableInputPreProcessor"


def _read_reshape(source: Json, reading: Reading) -> dict[str, Any]:
    rows, *shape = get(source, "newShape", list[int]) or [0]
    return {"shape": tuple(shape), "rows": rows}


def _write_reshape(vertex: basic.Reshape, writing: Writing) -> Json:
    shape = vertex.output_shape(writing.shape)
    if vertex.rows is None and None in shape:
        writing.note("DL4J cannot run a Reshape that leaves both the batch and another size open")
    return {"newShape": [vertex.rows or -1, *(size or -1 for size in shape)], "maskShape": Filler(None)}


_MASK_NAME = FieldCodec(
    lambda source, _: {"mask": get(source, "maskArrayInputName", str, False)},
    lambda vertex, _: {"maskArrayInputName": vertex.mask or None},
    ("mask",),
)
# Keras models count it from the end. The reader settles that, as it knows the rank.
_MERGE_AXIS = converted(int, lambda axis: 1 if axis < 0 else axis, int)
_OPERATIONS = {
    "Add": combine.Add,
    "Subtract": combine.Subtract,
    "Product": combine.Multiply,
    "Average": combine.Average,
    "Max": combine.Maximum,
}

VERTICES = ClassTable(
    "vertex",
    GRAPH_PREFIX,
    Vertex,
    [
        LayerRow("MergeVertex", combine.Merge, [key("mergeAxis", "axis", _MERGE_AXIS)]),
        *(LayerRow("ElementWiseVertex", python, when={"op": name}) for name, python in _OPERATIONS.items()),
        LayerRow(
            "SubsetVertex",
            basic.Subset,
            [key("from", "start", int), key("to", "stop", converted(int, lambda to: to + 1, lambda stop: stop - 1))],
            layout=ALWAYS_FIRST,
        ),
        ATTENTION_VERTEX,
        LayerRow("StackVertex", basic.Stack),
        LayerRow("UnstackVertex", basic.Unstack, [key("from", "index", int), key("stackSize", "count", int)]),
        LayerRow("ScaleVertex", basic.Scale, [key("scaleFactor", "factor")]),
        LayerRow("ShiftVertex", basic.Shift, [key("shiftFactor", "offset", absent=0.0)]),
        LayerRow(
            "L2NormalizeVertex",
            basic.L2Normalize,
            [
                key("dimension", "axes", list[int])._replace(write=lambda vertex, _: {"dimension": vertex.axes or []}),
                *numbers("eps"),
                implied(dl4j_masks=True),
            ],
            layout=ALWAYS_FIRST,
        ),
        LayerRow("L2Vertex", basic.L2Distance, [*numbers("eps"), implied(dl4j_masks=True)]),
        LayerRow(
            "ReshapeVertex",
            basic.Reshape,
            [
                FieldCodec(_read_reshape, _write_reshape, ("shape", "rows")),
                key("reshapeOrder", "order", choice({"c": "C", "f": "F"})),
            ],
            layout=ALWAYS_FIRST,
        ),
        LayerRow("PoolHelperVertex", basic.PoolHelper, rank=3, layout=ALWAYS_FIRST),
        LayerRow("rnn.LastTimeStepVertex", temporal.LastStep, [_MASK_NAME], rank=2, layout=ALWAYS_FIRST),
        LayerRow(
            "rnn.ReverseTimeSeriesVertex",
            temporal.ReverseTimeSeries,
            [_MASK_NAME],
            rank=2,
            layout=ALWAYS_FIRST,
        ),
        LayerRow("rnn.DuplicateToTimeSeriesVertex", temporal.DuplicateToTimeSeries, rank=1, layout=ALWAYS_FIRST),
    ],
)

# Preprocessors

_IMAGE = ("numChannels", "inputHeight", "inputWidth")
_VOLUME = ("numChannels", "inputDepth", "inputHeight", "inputWidth")
_IS_NCDHW = DataFormat("ncdhw", True, False)


def _sizes(names: Sequence[str], *, of_input: bool) -> FieldCodec:
    """The `shape` of a reshape: that of its input, or of its output. Old files may have zeros for unknown sizes."""

    def read(source: Json, reading: Reading) -> dict[str, Any]:
        shape = tuple(get(source, name, int, 0) for name in names)
        return {"shape": shape if min(shape) > 0 or not of_input else None}

    def write(vertex: Any, writing: Writing) -> Json:
        shape = _closed(writing.shape, vertex.shape, writing) if of_input else vertex.shape
        return dict(zip(names, shape, strict=True))

    return FieldCodec(read, write, ("shape",))


def _closed(shape: Shape, stated: Shape | None, writing: Writing) -> Shape:
    """An input's shape with no open size."""
    if None not in shape:
        return shape
    if stated and len(stated) == len(shape):
        return stated
    # Only the number of values is known, as in old files without preprocessors.
    cells, axes = math.prod(stated or [0]) // (shape[0] or 1), len(shape) - 1
    side = round(cells ** (1 / axes))
    if side**axes != cells:
        writing.note("DL4J needs the sizes of a flattened image, and they are open here. Load with input_shape=")
    return (shape[0], *[side] * axes)


def _flatten(java: str, names: Sequence[str], layout: DataFormat, *parts: FieldCodec) -> LayerRow:
    order = FieldCodec(
        lambda source, _: {"channels_last": layout.is_last(source)}, lambda vertex, _: {}, ("channels_last",)
    )
    return LayerRow(java, Flatten, [_sizes(names, of_input=True), order, *parts], rank=len(names), layout=layout)


def _read_volume(source: Json, reading: Reading) -> dict[str, Any]:
    channels, *space = _sizes(_VOLUME, of_input=False).read(source, reading)["shape"]
    return {"shape": (*space, channels) if _IS_NCDHW.is_last(source) else (channels, *space)}


def _write_volume(vertex: Unflatten, writing: Writing) -> Json:
    return dict(zip(_VOLUME, vertex.shape, strict=True)) | {"ncdhw": True, "isNCDHW": True}


def _read_target(source: Json, reading: Reading) -> dict[str, Any]:
    shape = get(source, "targetShape", tuple[int, ...])
    return {"shape": shape[1:] if get(source, "hasMiniBatchDimension", bool, False) else shape}


def _write_target(vertex: Unflatten, writing: Writing) -> Json:
    source = _closed(writing.shape, None, writing)
    return {"inputShape": source, "targetShape": vertex.shape, "hasMiniBatchDimension": False}


def _axes(indices: tuple[int, ...]) -> tuple[int, ...]:
    """Once it has run, DL4J lists the batch axis too."""
    if not any(indices):
        raise FormatError(f"A permutation needs axes, but has {list(indices)}.")
    return indices if indices[0] else indices[1:]


def _own(name: str) -> str:
    return f"nn.conf.preprocessor.{name}PreProcessor"


def _from_keras(name: str) -> str:
    """These moved between packages."""
    return f"preprocessors.{name} nn.modelimport.keras.preprocessors.{name}"


PREPROCESSORS = ClassTable(
    "preprocessor",
    "org.deeplearning4j.",
    Vertex,
    [
        _flatten(_own("CnnToFeedForward"), _IMAGE, pixels("format")),
        _flatten(
            _own("Cnn3DToFeedForward"), _VOLUME, _IS_NCDHW, written(lambda _, writing: {"isNCDHW": not writing.last})
        ),
        LayerRow(
            _from_keras("TensorFlowCnnToFeedForwardPreProcessor"),
            Flatten,
            [_sizes(_IMAGE, of_input=True), implied(channels_last=True)],
            rank=3,
            layout=ALWAYS_FIRST,
        ),
        _flatten(_from_keras("KerasFlattenRnnPreprocessor"), ("depth", "tsLength"), ALWAYS_FIRST),
        LayerRow(_own("FeedForwardToCnn"), Unflatten, [_sizes(_IMAGE, of_input=False)], rank=1, gives=ALWAYS_FIRST),
        LayerRow(
            _own("FeedForwardToCnn3D"),
            Unflatten,
            [FieldCodec(_read_volume, _write_volume, ("shape",))],
            rank=1,
            gives=ALWAYS_FIRST,
        ),
        LayerRow(
            _from_keras("ReshapePreprocessor"),
            Unflatten,
            [FieldCodec(_read_target, _write_target, ("shape",))],
            layout=ALWAYS_FIRST,
        ),
        LayerRow(_own("RnnToFeedForward"), temporal.RnnToFeedForward, rank=2, layout=steps()),
        LayerRow(_own("FeedForwardToRnn"), temporal.FeedForwardToRnn, rank=1, layout=steps()),
        LayerRow(
            _own("RnnToCnn"),
            temporal.RnnToCnn,
            [_sizes(_IMAGE, of_input=False)],
            rank=2,
            layout=steps(),
            gives=ALWAYS_FIRST,
        ),
        LayerRow(
            _own("CnnToRnn"),
            temporal.CnnToRnn,
            [_sizes(_IMAGE, of_input=True)],
            rank=3,
            layout=ALWAYS_FIRST,
            gives=steps(),
        ),
        LayerRow(
            _from_keras("PermutePreprocessor"),
            Transpose,
            [key("permutationIndices", "axes", converted(tuple[int, ...], _axes, list))],
        ),
    ],
)

for _table in (VERTICES, PREPROCESSORS):
    _table.custom_row = lambda java, python: LayerRow(java, python, own_fields(python), layout=ALWAYS_FIRST)

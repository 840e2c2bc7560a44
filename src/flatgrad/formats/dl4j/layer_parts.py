"""What the rows of all layers are made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flatgrad.formats.dl4j.functions import LOSSES, activation_named
from flatgrad.formats.dl4j.schema import (
    ClassCodec,
    FieldCodec,
    Filler,
    Json,
    Writing,
    converted,
    fillers,
    get,
    key,
    written,
)
from flatgrad.formats.dl4j.training import DROPOUT, TRAINING
from flatgrad.layers import dense
from flatgrad.layers.base import Layer
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.pretraining.autoencoder import Encoder

PER_STEP = (dense.Dense, dense.ElementWiseMultiplication, BatchNormalization, Encoder)
"""The layers that take sequences step by step here, and only flat rows in DL4J."""


class DataFormat(NamedTuple):
    """The key that says whether DL4J holds a layer's arrays channels first or last, and its two values."""

    key: str
    first: Any
    last: Any

    def is_last(self, source: Json) -> bool:
        return source.get(self.key) == self.last

    def keys(self, last: bool) -> Json:
        return {self.key: self.last if last else self.first} if self.key else {}


def steps(name: str = "rnnDataFormat") -> DataFormat:
    return DataFormat(name, "NCW", "NWC")


def pixels(name: str) -> DataFormat:
    return DataFormat(name, "NCHW", "NHWC")


VOXELS = DataFormat("dataFormat", "NCDHW", "NDHWC")
ALWAYS_FIRST = DataFormat("", None, object())


@dataclass(frozen=True)
class LayerRow(ClassCodec):
    """A layer or vertex.

    Attributes:
        rank: The number of axes of an input example, if only one number will do.
        layout: None if it works alike in both orders of axes.
        gives: The layout of its output, if that is another one.
        width: The key that holds the number of input features or channels. Without one, the output has as many.
        drops: Whether DL4J applies dropout to its input.
    """

    rank: int | None = field(default=None, kw_only=True)
    layout: DataFormat | None = field(default=None, kw_only=True)
    gives: DataFormat | None = field(default=None, kw_only=True)
    width: str | None = field(default=None, kw_only=True)
    drops: bool = field(default=True, kw_only=True)

    def write(self, item: Any, writing: Writing) -> Json:
        layouts = [layout.keys(writing.last) for layout in (self.layout, self.gives) if layout]
        return super().write(item, writing) | {name: value for keys in layouts for name, value in keys.items()}


def _sizes(layer: Layer, writing: Writing) -> Json:
    n_in = getattr(layer, "n_in", writing.shape[0])
    return {"nin": n_in or 0, "nout": layer.output_shape(writing.shape, *writing.more_shapes)[0] or 0}


def _name(layer: Layer, writing: Writing) -> Json:
    return {"layerName": writing.name}


_NAME = FieldCodec(lambda source, _: {"name": get(source, "layerName", str, None)}, _name)
N_OUT = key("nout", "n_out", int)
HAS_BIAS = key("hasBias", "has_bias", bool, absent=True)
LAYER_NORM = key("hasLayerNorm", "layer_norm", bool)
LOSS = key("lossFn", "loss", LOSSES)
HEADS = [
    N_OUT,
    key("nheads", "n_heads", converted(int, lambda count: count or 1, int)),
    FieldCodec(
        lambda source, _: {"head_size": get(source, "headSize", int, 0) or None},
        lambda layer, _: {"headSize": layer.head_width},
        ("head_size",),
    ),
    key("projectInput", "project_input", bool, absent=False),
]
NO_ACTIVATION = fillers(activationFn=activation_named("identity"))


def plain_row(java: str, python: type, *parts: FieldCodec, drops: bool = False, **options: Any) -> LayerRow:
    """A layer without training keys."""
    return LayerRow(java, python, [_NAME, *parts, DROPOUT if drops else fillers(idropout=None)], drops=drops, **options)


def trained_row(
    java: str, python: type, *parts: FieldCodec, training: Sequence[FieldCodec] = TRAINING, **options: Any
) -> LayerRow:
    """A layer with parameters."""
    defaults: dict[str, Any] = {"width": "nin", "drops": True}
    return plain_row(java, python, *training, *parts, written(_sizes), **defaults | options)


def untrained_row(java: str, python: type, *parts: FieldCodec, **options: Any) -> LayerRow:
    """A layer without parameters that has training keys in DL4J all the same."""
    return plain_row(java, python, written(_unused_training_keys), *parts, written(_sizes), **options)


def _unused_training_keys(layer: Layer, writing: Writing) -> Json:
    return {name: Filler(value) for part in TRAINING for name, value in part.write(Layer(), writing).items()}

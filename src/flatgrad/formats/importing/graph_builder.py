"""The network that grows while a model of PyTorch or Keras is followed, and the tensors of that model."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flatgrad.core.params import ParamSpec
from flatgrad.core.window import Margins
from flatgrad.errors import ShapeError, UnsupportedError
from flatgrad.layers.base import Layer, Shape, Vertex
from flatgrad.layers.spatial import resize
from flatgrad.layers.spatial.convolution import Convolution
from flatgrad.layers.vertices.adapters import Transpose
from flatgrad.layers.vertices.basic import Reshape
from flatgrad.layers.vertices.flatten import Flatten, Unflatten

AxisOrder = tuple[int | None, ...]

BATCH = "batch"
"""The size of the batch axis in a traced shape."""


class AxisOrderError(UnsupportedError):
    """A tensor's axes are not where a layer needs them. Reading the input the other way round may help."""


@dataclass(frozen=True)
class SymbolicTensor:
    """A tensor of the model: the output of the vertex `name`, of this `shape`, seen in the model's axis order.

    Attributes:
        axes: For each of the model's axes, the vertex's axis: 0 for the batch and 1 for the channels. None is an axis
            of size 1 that the vertex does not have. So transposing and squeezing add nothing to the network.
    """

    name: str
    shape: Shape
    axes: AxisOrder

    @property
    def sizes(self) -> tuple[Any, ...]:
        return tuple(1 if axis is None else (BATCH, *self.shape)[axis] for axis in self.axes)

    @property
    def long_axes(self) -> list[int]:
        """Those that are not of size 1. Their order decides where each value lies."""
        return [axis for axis, size in zip(self.axes, self.sizes, strict=True) if axis is not None and size != 1]


def channels_first(rank: int) -> AxisOrder:
    """The axes of a tensor whose examples have this rank."""
    return tuple(range(rank + 1))


def channels_last(rank: int) -> AxisOrder:
    return (0, *range(2, rank + 1), 1)


@dataclass
class PendingVertex:
    """A vertex of a graph that is being built. Weights with equal `origins` are one in the model, and become shared.

    Attributes:
        specs: Those of its parameters.
        frozen_keys: The parameters that do not train, in a layer that otherwise runs as usual.
        part: What it stands for in the model.
    """

    vertex: Vertex
    sources: tuple[str, ...]
    shape: Shape
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    origins: Mapping[str, Hashable] = field(default_factory=dict)
    is_frozen: bool = False
    specs: Sequence[ParamSpec] = ()
    frozen_keys: tuple[str, ...] = ()
    part: Hashable = None


class GraphBuilder:
    """Vertices by name, in the order of the trace. New ones are named after `hint`.

    Without `may_transpose`, the channels stay the same axis from layer to layer, however the model orders the axes.
    """

    def __init__(self, inputs: Sequence[str], *, may_transpose: bool) -> None:
        self.inputs, self.may_transpose = inputs, may_transpose
        self.entries: dict[str, PendingVertex] = {}
        self._suffixes: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.begin("")

    def begin(
        self, hint: str, part: Hashable = None, tied: Mapping[str, Hashable] | None = None, *, is_frozen: bool = False
    ) -> None:
        """Say which `part` of the model the next vertices stand for. `tied` identifies weights that others may have."""
        self.hint, self._part, self._tied, self._is_frozen = hint, part or object(), tied or {}, is_frozen
        self._numbers = itertools.count()

    def add(
        self, vertex: Vertex, *inputs: SymbolicTensor, axes: AxisOrder | None = None, **weights: np.ndarray
    ) -> SymbolicTensor:
        """By default the result keeps the axis order of the first input."""
        names = (f"{self.hint}_{number}" if number else self.hint for number in self._suffixes[self.hint])
        name = next(name for name in names if name not in self.entries and name not in self.inputs)
        shape = tuple(vertex.output_shape(*(x.shape for x in inputs)))
        specs = vertex.param_specs(*(x.shape for x in inputs)) if isinstance(vertex, Layer) else ()
        for spec in specs:
            if spec.key in weights and weights[spec.key].size != spec.size:
                raise ShapeError(
                    f"Its {spec.key} has shape {weights[spec.key].shape}, but its settings call for {spec.shape}."
                )
        own = self._part, next(self._numbers) if specs else None
        origins = {spec.key: (self._tied.get(spec.key, own), spec.key, tuple(sorted(spec.shape))) for spec in specs}
        sources = tuple(x.name for x in inputs)
        is_frozen = self._is_frozen and bool(specs)
        self.entries[name] = PendingVertex(vertex, sources, shape, weights, origins, is_frozen, specs, part=self._part)
        return SymbolicTensor(name, shape, inputs[0].axes if axes is None else axes)

    def arranged(self, x: SymbolicTensor, axes: AxisOrder, complaint: str) -> SymbolicTensor:
        """The same tensor as the output of a vertex with these `axes`. Where that cannot be, `complaint` says why."""
        if x.axes == axes:
            return x
        if not self.may_transpose or set(x.axes) != set(axes) or x.axes.index(0) != axes.index(0):
            raise AxisOrderError(complaint)
        old_axes: dict[Any, Any] = dict(zip(axes, x.axes, strict=True))
        return self.add(Transpose(tuple(old_axes[axis] for axis in range(1, len(axes)))), x, axes=axes)

    def with_channels_at(self, x: SymbolicTensor, position: int, count: int | None = None) -> SymbolicTensor:
        """`x` with an axis of the vertex for each of the model's, and with `count` channels at `position`."""
        x = self.settled(x, is_last=position == -1)
        swapped = {1: x.axes[position], x.axes[position]: 1}
        axes = tuple(swapped.get(axis, axis) for axis in x.axes)
        x = self.arranged(x, axes, f"It works along axis {position}, which in {x.sizes} does not hold the features.")
        if count not in (None, x.shape[0]):
            raise ShapeError(
                f"It takes {count} features or channels, but its input is {x.sizes}. "
                "Check input_shape, which leaves out the batch."
            )
        return x

    def spatial(self, x: SymbolicTensor, rank: int | None = None) -> SymbolicTensor:
        """`x` as `(N, C, *space)`, with `rank` spatial axes."""
        x = self.settled(x)
        axes = channels_first(len(x.shape) if rank is None else rank + 1)
        return self.arranged(x, axes, f"It takes the batch, the channels and then space, but its input is {x.sizes}.")

    def settled(self, x: SymbolicTensor, *, is_last: bool = False) -> SymbolicTensor:
        """Make the squeezed and unsqueezed axes real. With `is_last`, a last axis of size 1 becomes the channels."""
        if set(x.axes) == set(channels_first(len(x.shape))):
            return x
        sizes = x.sizes[1:] or (1,)
        if is_last and sizes[-1] == 1:
            return replace(self.reshaped(x, (1, *sizes[:-1])), axes=channels_last(len(sizes)))
        return self.reshaped(x, sizes)

    def reshaped(self, x: SymbolicTensor, sizes: Shape) -> SymbolicTensor:
        """A row-major reshape of each example, as the model sees it, to `sizes` with the channels first."""
        is_first = x.long_axes == sorted(x.long_axes)
        is_last = x.axes == channels_last(len(x.shape))
        if not (is_first or (is_last and len(sizes) == 1)):
            complaint = f"It reshapes {x.sizes}, but each example must stay one row."
            x, is_first = self.arranged(x, channels_first(len(x.shape)), complaint), True
        axes = channels_first(len(sizes))
        if is_first and sizes == x.shape:
            return replace(x, axes=axes)
        if len(sizes) == 1:
            return self.add(Flatten(channels_last=not is_first), x, axes=axes)
        if len(x.shape) == 1 and len(sizes) > 2 and None not in sizes:
            return self.add(Unflatten(sizes), x, axes=axes)
        return self.add(Reshape(tuple(size or -1 for size in sizes)), x, axes=axes)

    def convolution(
        self, layer: Convolution, x: SymbolicTensor, filters: np.ndarray, **bias: np.ndarray
    ) -> SymbolicTensor:
        """`filters` are in the order of `Convolution.filters`."""
        shape = layer.weight_shape(x.shape[0])
        weights = np.zeros(shape) if math.prod(shape) == filters.size else None
        if weights is None or (view := layer.filters(weights)).shape != filters.shape:
            raise ShapeError(f"Its filters have shape {filters.shape}, which does not suit its settings and its input.")
        view[...] = filters
        return self.add(layer, x, W=weights, axes=None, **bias)

    def deconvolution(
        self, layer: Convolution, x: SymbolicTensor, filters: np.ndarray, margins: Margins, **bias: np.ndarray
    ) -> SymbolicTensor:
        """A transposed convolution with any `margins` cut off its whole result. One at the end may be negative."""
        for padding in (tuple(max(before, 0) for before, _ in margins), "same"):
            if (padded := replace(layer, padding=padding)).window.transposed_margins == margins:
                return self.convolution(padded, x, filters, **bias)
        strides = layer.window.stride
        extra = [max(-(after // stride), 0) for (_, after), stride in zip(margins, strides, strict=True)]
        if any(extra):
            x = self.add(getattr(resize, f"ZeroPadding{layer.rank}D")([(0, cells) for cells in extra]), x)
        cuts = [(cut[0], cut[1] + cells * stride) for cut, cells, stride in zip(margins, extra, strides, strict=True)]
        return self.add(getattr(resize, f"Cropping{layer.rank}D")(cuts), self.convolution(layer, x, filters, **bias))

"""Each vertex of a configuration as a list of stages, and the input shapes that follow from those.

DL4J's files do not store the shapes of a network's inputs. What is known of them is traced back from the layers.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from flatgrad.formats.dl4j.axes import in_order, is_last, order_for
from flatgrad.formats.dl4j.document import Configuration, VertexEntry
from flatgrad.formats.dl4j.layer_parts import LayerRow
from flatgrad.formats.dl4j.layers import LAYERS, unwrapped
from flatgrad.formats.dl4j.schema import ClassTable, Json, Reading, get, located
from flatgrad.formats.dl4j.special_layers import ATTENTION_WIDTHS
from flatgrad.formats.dl4j.vertices import PREPROCESSORS, VERTICES
from flatgrad.layers.base import Layer, Shape, Vertex
from flatgrad.layers.capsules import Capsules, PrimaryCapsules
from flatgrad.layers.embedding import Embedding, EmbeddingSequence
from flatgrad.layers.one_class import OneClassOutput
from flatgrad.layers.prelu import PReLU
from flatgrad.layers.sequence.attention import AttentionVertex, RecurrentAttention
from flatgrad.layers.spatial.local import LocallyConnected
from flatgrad.layers.spatial.pooling import GlobalPool
from flatgrad.layers.spatial.resize import SpaceToDepth
from flatgrad.layers.vertices import basic, combine
from flatgrad.layers.vertices.adapters import Transpose
from flatgrad.layers.vertices.flatten import Flatten, Unflatten
from flatgrad.layers.vertices.temporal import CnnToRnn, DuplicateToTimeSeries, RnnToCnn


class Need(NamedTuple):
    """What is known of an input: its number of axes, its sizes, and whether DL4J holds it channels last."""

    rank: int | None = None
    channels: int | None = None
    space: Shape | None = None
    last: bool | None = None

    @classmethod
    def of(cls, shape: Shape, last: bool | None = None) -> "Need":
        return cls(len(shape), shape[0], shape[1:], last)

    def otherwise(self, other: "Need") -> "Need":
        """This, with its gaps filled from `other`."""
        return Need._make(theirs if mine is None else mine for mine, theirs in zip(self, other, strict=True))

    def shape(self, rank: int | None = None) -> Shape:
        """Channels first, with None for what is open."""
        axes = (rank or self.rank or 1) - 1
        return (self.channels, *(self.space if self.space and len(self.space) == axes else [None] * axes))

    @property
    def dl4j_shape(self) -> Shape:
        return in_order(self.shape(), order_for(self.rank or 1, bool(self.last)))


@dataclass(frozen=True)
class ChainLink:
    """A preprocessor, layer or vertex with what it asks of its input.

    Attributes:
        gives_last: Whether DL4J holds its output channels last; None if that is as for its input.
        keeps_channels: Whether its output has as many channels as its input.
    """

    vertex: Vertex
    need: Need
    gives_last: bool | None
    keeps_channels: bool
    is_preprocessor: bool = False

    def need_given(self, after: Need) -> Need:
        """What it asks of its input, once that is known of its output."""
        if isinstance(self.vertex, Transpose):
            return _before_permuting(after._replace(rank=len(self.vertex.axes)), self.vertex)
        if isinstance(self.vertex, SpaceToDepth) and after.channels:
            return self.need._replace(channels=after.channels // self.vertex.block_size**2 or None)
        # Two stages that disagree on the order of axes mean different things by channels.
        is_alike = after.rank == 1 or None in (self.gives_last, after.last) or self.gives_last == after.last
        channels = after.channels if self.keeps_channels and is_alike else None
        return self.need.otherwise(Need(after.rank, channels, None, after.last))


def _before_permuting(after: Need, permutation: Transpose) -> Need:
    rank = len(permutation.axes)
    back = tuple(permutation.axes.index(axis + 1) for axis in range(rank))
    order = in_order(order_for(rank, bool(after.last)), back)
    if order in (order_for(rank, last=False), order_for(rank, last=True)):
        return after._replace(last=is_last(order))
    return Need.of(in_order(after.dl4j_shape, back), last=False)


def _with_joined_permutations(stages: list[ChainLink]) -> list[ChainLink]:
    joined: list[ChainLink] = []
    for stage in stages:
        first, second = joined[-1].vertex if joined else None, stage.vertex
        if isinstance(first, Transpose) and isinstance(second, Transpose) and len(first.axes) == len(second.axes):
            stage = replace(joined.pop(), vertex=Transpose(second.output_shape(first.axes)))
        joined.append(stage)
    return joined


def stages_of(entry: VertexEntry, reading: Reading) -> list[ChainLink]:
    with located(entry.title):
        stages = [replace(_stage(PREPROCESSORS, [part], reading), is_preprocessor=True) for part in entry.preprocessors]
        stages = _with_joined_permutations(stages)
        if entry.body is None:
            return stages
        table, chain = (VERTICES, [entry.body]) if entry.conf is None else (LAYERS, unwrapped(entry.body))
        return [*stages, _stage(table, chain, reading)]


def _stage(table: ClassTable, chain: Sequence[Json], reading: Reading) -> ChainLink:
    """`chain` is an object, followed by the layers inside it."""
    vertex = table.read(chain[0], reading)
    core = vertex.core if isinstance(vertex, Layer) else vertex
    rows: list[tuple[LayerRow, Json]] = [(table.reading_row(source, reading), source) for source in chain]
    last = next((row.layout.is_last(source) for row, source in rows if row.layout), None)
    rank = next((row.rank for row, _ in rows if row.rank), None)
    row, source = rows[-1]
    width = get(source, row.width, int, 0) if row.width else 0
    need = Need(rank, width if width > 0 else None, None, last if rank != 1 else None)
    own = _own_need(core, source, len(chain) > 1 and rank == 2)
    keeps_channels = not (hasattr(core, "n_out") or hasattr(core, "shape") or isinstance(core, _RESIZING))
    gives_last = row.gives.is_last(source) if row.gives else last
    return ChainLink(vertex, own.otherwise(need), gives_last, keeps_channels and row.width in (None, "nout"))


_RESIZING = (combine.Merge, basic.Subset, basic.L2Distance, SpaceToDepth, PrimaryCapsules, Capsules, OneClassOutput)


def _own_need(core: Any, source: Json, is_per_step: bool) -> Need:
    """What a vertex's own settings say of its input, beyond its row."""
    match core:
        case EmbeddingSequence():
            return Need(2, 1)
        case Embedding():
            return Need(channels=1)
        case Flatten(shape=tuple() as shape) | CnnToRnn(shape=tuple() as shape):
            return Need.of(shape)
        case Unflatten(shape=shape) | RnnToCnn(shape=shape):
            stated = get(source, "inputShape", tuple[int, ...], ())[get(source, "hasMiniBatchDimension", bool, False) :]
            return (
                Need.of(stated)
                if min(stated, default=0) > 0
                else Need(1 + isinstance(core, RnnToCnn), math.prod(shape))
            )
        case basic.Reshape() | basic.L2Distance():
            return Need(1)
        case RecurrentAttention() if (length := get(source, "timeSteps", int, 0)) > 0:
            return Need(space=(length,))
        case GlobalPool(axes=axes):
            return Need(3, last=True) if axes == (1, 2) else Need(min(max(axes or [2]), 4))
        case LocallyConnected():
            stated_sizes = get(source, "inputSize", int | tuple[int, ...], 0)
            space = (stated_sizes,) if isinstance(stated_sizes, int) else stated_sizes
            return Need(space=space if min(space, default=0) > 0 else None)
        case Capsules():
            return Need(space=(max(get(source, "inputCapsuleDimensions", int, 0), 0) or None,))
        case PReLU() if not is_per_step and (sizes := get(source, "inputShape", list[int], [])):
            return Need.of(tuple(None if axis in core.shared_axes else size for axis, size in enumerate(sizes, 1)))
    return Need()


def trace_needs(
    plan: Configuration, stages: Mapping[str, Sequence[ChainLink]]
) -> tuple[dict[str, Need], dict[str, list[Need]]]:
    """What all that follows asks of each network input and vertex, and of the input of each stage."""
    asked: dict[str, Need] = dict.fromkeys(plan.order, Need())
    before: dict[str, list[Need]] = {}
    for entry in reversed(plan.flat):
        need, before[entry.name] = asked[entry.name], []
        for stage in reversed(stages[entry.name]):
            before[entry.name].insert(0, need := stage.need_given(need))
        for source, width in zip(entry.sources, _input_widths(entry, stages[entry.name]), strict=False):
            asked[source] = Need(channels=width).otherwise(need).otherwise(asked[source])
        if (model := time_source(entry, stages[entry.name])) in asked:
            asked[model] = asked[model].otherwise(Need(2))
    for name in plan.inputs:
        if asked[name].channels is None:
            readers = (entry for entry in plan.flat if name in entry.sources and not entry.preprocessors)
            guesses = [_likely_width(entry, stages[entry.name], asked[name]) for entry in readers]
            asked[name] = asked[name]._replace(channels=max(guesses, default=0) or None)
    return asked, before


def _input_widths(entry: VertexEntry, stages: Sequence[ChainLink]) -> Iterator[int | None]:
    """For a vertex that states the width of each of its inputs."""
    if stages and isinstance(stages[-1].vertex, AttentionVertex):
        with located(entry.title):
            yield from [max(get(entry.body, name, int, 0), 0) or None for name in ATTENTION_WIDTHS]
    yield from itertools.repeat(None)


def _likely_width(entry: VertexEntry, stages: Sequence[ChainLink], need: Need) -> int:
    """The last resort for an input's width: where a slice of it ends, or what a layer without weights has noted."""
    if stages and isinstance(subset := stages[0].vertex, basic.Subset):
        return subset.stop
    noted = (entry.body or {}).get("nin")
    return max(noted, 0) if isinstance(noted, int) and need.rank in (None, 1) else 0


def time_source(entry: VertexEntry, stages: Sequence[ChainLink]) -> Any:
    """The network input that a vertex takes its number of steps from. DL4J does not count that as a connection."""
    is_duplicate = stages and isinstance(stages[-1].vertex, DuplicateToTimeSeries)
    return get(entry.body, "inputName", str) if is_duplicate else None

"""From a configuration in the current dialect to the structure of a network that computes the same."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from flatgrad.errors import ConfigurationError, FormatError, ShapeError, UnsupportedError
from flatgrad.formats.dl4j.axes import Permutation, is_last, order_for, reinterpretation
from flatgrad.formats.dl4j.document import Configuration, VertexEntry
from flatgrad.formats.dl4j.layer_parts import PER_STEP
from flatgrad.formats.dl4j.layers import nested
from flatgrad.formats.dl4j.schema import Json, Reading, get, located
from flatgrad.formats.dl4j.stages import ChainLink, Need, stages_of, time_source, trace_needs
from flatgrad.functions.activations import Softmax
from flatgrad.graph.structure import Graph
from flatgrad.layers.base import Layer, Shape, Vertex
from flatgrad.layers.dense import ActivationLayer, Dropout
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.spatial.convolution import Filtering
from flatgrad.layers.spatial.pooling import GlobalPool
from flatgrad.layers.vertices.adapters import Expect, Transpose
from flatgrad.layers.vertices.basic import Reshape, Scale, StopGradient
from flatgrad.layers.vertices.combine import Merge
from flatgrad.layers.vertices.flatten import Flatten, Unflatten
from flatgrad.layers.vertices.temporal import Composed, FeedForwardToRnn, RnnToFeedForward
from flatgrad.network.chain_and_graph import ComputationGraph, MultiLayerNetwork
from flatgrad.network.network import Network


@dataclass
class Structure:
    """All that describes a network. `inputs` is in the order of axes that `options` names."""

    is_graph: bool
    inputs: dict[str, Shape]
    wiring: dict[str, tuple[Vertex, tuple[str, ...]]]
    outputs: list[str]
    order: list[str]
    options: dict[str, Any] = field(default_factory=dict)

    def graph(self) -> Graph:
        """The checked shapes and the layout of the parameters, which take no memory yet."""
        if not all(shape and all(size is None or size > 0 for size in shape) for shape in self.inputs.values()):
            raise FormatError(f"The shapes of the inputs must have positive sizes, but are {self.inputs}.")
        return Graph(_channels_first(self.inputs, self.options["channels_last"]), self.wiring, self.outputs, self.order)

    def build(self, **options: Any) -> Network:
        options = self.options | options
        if self.is_graph:
            vertices = {name: (vertex, *sources) for name, (vertex, sources) in self.wiring.items()}
            return ComputationGraph(self.inputs, vertices, self.outputs, order=self.order, **options)
        layers = [layer for layer, _ in self.wiring.values()]
        return MultiLayerNetwork(layers, self.inputs.get(MultiLayerNetwork.INPUT, ()), **options)


def _channels_first(shapes: Mapping[str, Shape], channels_last: bool) -> dict[str, Shape]:
    return {name: (shape[-1], *shape[:-1]) if channels_last else shape for name, shape in shapes.items()}


def read_structure(document: Json, plan: Configuration, reading: Reading, shapes: Mapping[str, Shape]) -> Structure:
    """`shapes` are those of the inputs that the user gave, as DL4J's arrays have them."""
    stages = {entry.name: stages_of(entry, reading) for entry in plan.flat}
    needs, stage_needs = trace_needs(plan, stages)
    inputs = {name: shapes.get(name, needs[name].dl4j_shape) for name in plan.inputs}
    # A network has one order of axes for all its arrays. Inputs can be adapted to it, but outputs cannot.
    likely = any(needs[name].last for name, shape in inputs.items() if len(shape) > 1)
    for channels_last in (likely, not likely):
        assembly = _Assembly(plan, stages, stage_needs, inputs, channels_last)
        orders = [assembly.edges[name].order for name in plan.outputs]
        if all(order == order_for(len(order), channels_last) for order in orders):
            break
    else:
        raise UnsupportedError(f"Its outputs, {plan.outputs}, mix channels first and channels last.")
    if widths := _merged_widths(assembly, needs):
        inputs |= {name: needs[name]._replace(channels=width).dl4j_shape for name, width in widths.items()}
        assembly = _Assembly(plan, stages, stage_needs, inputs, channels_last)
    is_truncated = get(document, "backpropType", str, "Standard") == "TruncatedBPTT"
    options = {
        "channels_last": channels_last,
        "seed": get(plan.shared, "seed", int, 0),
        "minibatch": get(plan.shared, "miniBatch", bool, True),
        "tbptt_length": get(document, "tbpttFwdLength", int, 20) if is_truncated else None,
        "dl4j_masks": True,
    }
    declared = [name for entry in plan.entries for name in (*assembly.helpers.get(entry, ()), entry)]
    wiring = {name: assembly.wiring[name] for name in declared}
    return Structure(plan.is_graph, inputs, wiring, plan.outputs, [*plan.inputs, *assembly.wiring], options)


def _merged_widths(assembly: "_Assembly", needs: Mapping[str, Need]) -> dict[str, int]:
    """The width of each input that is the only open part of a concatenation, as a decoder's input often is."""
    widths = {}
    for name, (vertex, sources) in assembly.wiring.items():
        if vertex == Merge() and (total := needs[name].channels):
            known = [assembly.edges[source].shape[0] for source in sources]
            rest = total - sum(filter(None, known))
            if known.count(None) == 1 and rest > 0 and (source := sources[known.index(None)]) in assembly.plan.inputs:
                widths[source] = rest
    return widths


class _Edge(NamedTuple):
    """A vertex's output. With `as_rows`, DL4J has a row for each step of what is a sequence here."""

    shape: Shape
    order: Permutation
    as_rows: bool = False


class _Assembly:
    """Turns stages into vertices, following shapes and orders of axes. `wiring` is in flat order."""

    def __init__(
        self,
        plan: Configuration,
        stages: Mapping[str, Sequence[ChainLink]],
        needs: Mapping[str, Sequence[Need]],
        inputs: Mapping[str, Shape],
        channels_last: bool,
    ) -> None:
        self.plan, self.stages, self.needs = plan, stages, needs
        self.wiring: dict[str, tuple[Vertex, tuple[str, ...]]] = {}
        self.helpers: dict[str, list[str]] = {}
        self.edges = {
            name: _Edge(shape, order_for(len(shape), channels_last))
            for name, shape in _channels_first(inputs, channels_last).items()
        }
        self.step_by_step = _step_by_step(plan, stages)
        self.aliases = [(entry.body or {}).get("layerName") for entry in plan.flat]
        for entry in plan.flat:
            with located(entry.title):
                self.add(entry)

    def add(self, entry: VertexEntry) -> None:
        stages, needs, sources = self.stages[entry.name], self.needs[entry.name], list(entry.sources)
        if len(sources) > 1 and (entry.conf is not None or entry.preprocessors or not stages):
            raise FormatError(f"It takes one input, but has {sources}.")
        steps: list[Vertex] = []
        edge = self.edges[sources[0]]
        for stage, need in zip(stages, needs, strict=True):
            if stage.is_preprocessor:
                edge = self.preprocess(entry, stage, need, edge, steps)
        if entry.body is None:
            vertex, result = _joined(steps) or Scale(1), edge
        elif entry.conf is not None:
            vertex, result = self.layer(stages[-1], needs[-1], edge, steps)
        else:
            vertex, result = self.vertex(entry, stages[-1], needs[-1], sources)
        if entry.is_frozen:
            vertex = Frozen(vertex, backprop=False) if isinstance(vertex, Layer) else StopGradient(vertex)
        self.wiring[entry.name] = vertex, tuple(sources)
        self.edges[entry.name] = result

    def preprocess(self, entry: VertexEntry, stage: ChainLink, need: Need, edge: _Edge, steps: list[Vertex]) -> _Edge:
        vertex, rank = stage.vertex, len(edge.shape)
        if isinstance(vertex, Transpose):  # only DL4J's array changes
            vertex.output_shape(edge.shape)
            return edge._replace(order=tuple(edge.order[axis - 1] for axis in vertex.axes))
        if edge.as_rows:
            is_back = isinstance(vertex, FeedForwardToRnn)
            return _Edge(edge.shape, order_for(2, bool(stage.gives_last))) if is_back else edge
        if _passes(stage, rank):
            return edge
        edge = _prepared(stage.need.last, need, edge, steps)
        if isinstance(vertex, RnnToFeedForward) and entry.name in self.step_by_step and rank == 2:
            return _Edge(edge.shape, order_for(2, last=False), as_rows=True)
        if isinstance(vertex, Flatten) and stage is [None, *self.stages[entry.name]][-2]:
            # Old files can have no sizes here, or wrong ones. The layer's weights decide.
            after = self.stages[entry.name][-1].need
            if after.rank == 1 and after.channels and after.channels != math.prod(vertex.shape or [0]):
                vertex = replace(vertex, shape=(after.channels,))
        return _after(vertex, stage, edge, steps)

    def layer(self, stage: ChainLink, need: Need, edge: _Edge, steps: list[Vertex]) -> tuple[Vertex, _Edge]:
        layer: Any = stage.vertex
        edge = _bridged(stage, edge, steps)
        if type(layer) is GlobalPool and is_last(edge.order) and layer.axes == tuple(range(1, len(edge.shape))):
            layer, stage = replace(layer, axes=None), replace(stage, need=Need(last=True), gives_last=True)
        elif type(layer) is GlobalPool:
            stage = replace(stage, need=Need(last=False))
        if not edge.as_rows:
            edge = _prepared(stage.need.last, need, edge, steps)
        if not (edge.as_rows or stage.need.rank == 1 != len(edge.shape)) or len(edge.shape) == 2:
            edge = _checked(stage.need, edge, steps)
        if isinstance(layer.core, ActivationLayer | Filtering) and layer.core.activation == Softmax():
            # DL4J normalizes over the last axis of its array.
            layer = layer.with_core(activation=Softmax(1 if edge.as_rows else edge.order[-1] + 1))
        alias = layer.name or layer.core.name
        alias = None if self.plan.is_graph or self.aliases.count(alias) > 1 else alias
        layer = replace(_unnamed(layer), name=alias, preprocessor=_joined(steps))
        if not steps and (automatic := layer.default_preprocessor(edge.shape)):
            edge = _after(automatic, stage, edge, [])
        return layer, _after(layer, stage, edge, [])

    def vertex(self, entry: VertexEntry, stage: ChainLink, need: Need, sources: list[str]) -> tuple[Vertex, _Edge]:
        vertex, order = stage.vertex, self.edges[sources[0]].order
        wanted = order if stage.need.last is None else order_for(len(order), stage.need.last)
        for index, source in enumerate(sources):
            edge = self.edges[source]
            steps: list[Vertex] = []
            if len(edge.order) == len(wanted) and edge.order != wanted:
                edge = _turned(edge, wanted, steps)
            if len(sources) == 1:
                edge = _prepared(None, need, edge, steps)
            if helper := _joined(steps):
                sources[index] = self.insert(entry.name, helper, source, edge)
        if (model := time_source(entry, [stage])) is not None:
            if model not in self.plan.inputs:
                raise FormatError(f"It takes its length from {model!r}, which is not an input of the network.")
            sources.append(model)
        if vertex.n_inputs not in (None, len(sources)):
            raise FormatError(f"It takes {vertex.n_inputs} input(s), but has {sources}.")
        if isinstance(vertex, Merge) and (axis := get(entry.body, "mergeAxis", int, 1)) < 0:
            vertex = Merge(axis + len(wanted) + 1)
        if isinstance(vertex, Merge) and len(wanted) == 1:
            vertex = Merge()
        elif isinstance(vertex, Merge) and vertex.axis <= len(wanted):
            vertex = Merge(wanted[vertex.axis - 1] + 1)
        shapes = [self.edges[source].shape for source in sources]
        if isinstance(vertex, Reshape) and _keeps_examples(vertex, shapes[0]):
            vertex = replace(vertex, rows=None)
        shape = tuple(vertex.output_shape(*shapes))
        return vertex, _Edge(shape, wanted if len(shape) == len(wanted) else order_for(len(shape), last=False))

    def insert(self, consumer: str, vertex: Vertex, source: str, edge: _Edge) -> str:
        """Add a vertex that DL4J has no need of."""
        name = f"{consumer}-input"
        while name in self.edges or name in self.plan.entries:
            name += "'"
        self.wiring[name], self.edges[name] = (vertex, (source,)), edge
        self.helpers.setdefault(consumer, []).append(name)
        return name


def _step_by_step(plan: Configuration, stages: Mapping[str, Sequence[ChainLink]]) -> set[str]:
    """The layers that can keep a sequence as it is, as can all after them until DL4J makes its rows one again."""
    found: set[str] = set()
    blocked = set(plan.outputs)
    for entry in reversed(plan.flat):
        own = [stage.vertex for stage in stages[entry.name]]
        others = [vertex for vertex in own if not isinstance(vertex, RnnToFeedForward)]
        if entry.name not in blocked and len(others) == 1 and _takes_steps(others[0]):
            found.add(entry.name)
        elif not (own and isinstance(own[0], FeedForwardToRnn)):
            blocked.update(entry.sources)
    return found


def _takes_steps(vertex: Vertex) -> bool:
    if not isinstance(vertex, Layer):
        return False
    *wrappers, core = nested(vertex)
    return isinstance(core, (*PER_STEP, ActivationLayer, Dropout)) and all(type(w) is Frozen for w in wrappers)


def _passes(stage: ChainLink, rank: int) -> bool:
    """Whether a preprocessor gets what it would make, which DL4J lets through."""
    match stage.vertex:
        case Flatten() | RnnToFeedForward():
            return rank == 1
        case FeedForwardToRnn():
            return rank == 2
        case Unflatten(shape=shape):
            return stage.need.last is None and rank == len(shape)
    return False


def _bridged(stage: ChainLink, edge: _Edge, steps: list[Vertex]) -> _Edge:
    """Add the preprocessor that old files leave out."""
    if stage.need.rank == 1 and len(edge.shape) > 2:
        edge = _prepared(False, Need(), edge, steps)
        width = stage.need.channels
        return _after(Flatten((width,) if width else None), stage, edge, steps)
    if stage.need.rank == 2 and len(edge.shape) == 1 and stage.need.channels != 1:
        return _after(FeedForwardToRnn(), replace(stage, gives_last=stage.need.last), edge, steps)
    return edge


def _turned(edge: _Edge, wanted: Permutation, steps: list[Vertex]) -> _Edge:
    steps.append(transpose := reinterpretation(edge.order, wanted))
    return _Edge(transpose.output_shape(edge.shape), wanted)


def _prepared(last: bool | None, need: Need, edge: _Edge, steps: list[Vertex]) -> _Edge:
    """An edge in the order that a stage reads, with its number of channels filled in from what follows."""
    if last is not None and (wanted := order_for(len(edge.shape), last)) != edge.order:
        edge = _turned(edge, wanted, steps)
    is_alike = need.rank in (None, len(edge.shape)) and need.last in (None, is_last(edge.order))
    if edge.shape[0] is None and need.channels and is_alike:
        return _checked(Need(channels=need.channels), edge, steps)
    return edge


def _checked(need: Need, edge: _Edge, steps: list[Vertex]) -> _Edge:
    """Compare an edge with the sizes that a layer declares, and take over those that were open."""
    if need.channels == 1 and need.rank == 2 and len(edge.shape) == 1:  # a row of indices is a sequence too
        return edge
    expect = Expect(need.shape(len(edge.shape)))
    if (shape := expect.output_shape(edge.shape)) != edge.shape:
        steps.append(expect)
    return edge._replace(shape=shape)


def _after(vertex: Vertex, stage: ChainLink, edge: _Edge, steps: list[Vertex]) -> _Edge:
    steps.append(vertex)
    try:
        shape = tuple(vertex.output_shape(edge.shape))
    except (ShapeError, ConfigurationError) as error:
        advice = " The file does not store the shapes of the inputs: pass input_shape=." if None in edge.shape else ""
        raise FormatError(f"{error}{advice}") from None
    if len(shape) == len(edge.shape) and (stage.gives_last is None or edge.as_rows):
        return edge._replace(shape=shape)
    return _Edge(shape, order_for(len(shape), bool(stage.gives_last)))


def _joined(steps: Sequence[Vertex]) -> Vertex | None:
    return None if not steps else steps[0] if len(steps) == 1 else Composed(steps)


def _unnamed(layer: Any) -> Any:
    inner = {"layer": _unnamed(layer.layer)} if layer.core is not layer else {}
    return replace(layer, name=None, **inner)


def _keeps_examples(vertex: Reshape, shape: Shape) -> bool:
    """Whether each row of the result is one example, as far as can be told."""
    if vertex.rows != -1:
        return False
    try:
        return None not in shape and bool(replace(vertex, rows=None).output_shape(shape))
    except ShapeError:
        return False

"""From a network to a configuration with which DL4J 1.0.0-M2.1 takes, computes and gives the same."""

from dataclasses import replace
from typing import Any, NamedTuple

from flatgrad.formats.dl4j.axes import Permutation, is_last, order_for, swaps
from flatgrad.formats.dl4j.layer_parts import ALWAYS_FIRST, PER_STEP
from flatgrad.formats.dl4j.layers import LAYERS, as_dl4j_layer, nested
from flatgrad.formats.dl4j.schema import CLASS, ClassTable, Filler, Json, Writing
from flatgrad.formats.dl4j.vertices import (
    COMPOSED,
    FROZEN_VERTEX,
    LAYER_VERTEX,
    PREPROCESSOR_VERTEX,
    PREPROCESSORS,
    VERTICES,
)
from flatgrad.functions.activations import Softmax
from flatgrad.graph.structure import Node
from flatgrad.layers.base import Layer, Shape, Vertex
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.dense import ActivationLayer
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.sequence.wrappers import TimeDistributed
from flatgrad.layers.spatial.convolution import Filtering
from flatgrad.layers.vertices.adapters import Expect, Transpose
from flatgrad.layers.vertices.basic import Reshape, Scale, StopGradient
from flatgrad.layers.vertices.combine import Merge
from flatgrad.layers.vertices.flatten import Flatten, Unflatten
from flatgrad.layers.vertices.temporal import Composed, DuplicateToTimeSeries, FeedForwardToRnn, RnnToFeedForward
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.network.network import Network


class _WrittenEdge(NamedTuple):
    """A vertex's output as DL4J has it.

    Attributes:
        source: The vertex of the file that gives it.
        timeline: The network input whose steps and mask it follows.
        as_rows: Whether it is a sequence here, but a row for each step in DL4J.
        pending: Preprocessors that have yet to be put in front of a vertex.
    """

    source: str
    shape: Shape
    order: Permutation
    timeline: str | None
    as_rows: bool = False
    pending: tuple[Json, ...] = ()


def write_document(net: Network, writing: Writing) -> Json:
    """The configuration, still with `Filler`s in it. `writing.notes` gains what DL4J would do differently."""
    writer = _Writer(net, writing)
    for node in net.graph.nodes.values():
        writer.add(node)
    length = net.tbptt_length
    common = {
        "backpropType": "TruncatedBPTT" if length else "Standard",
        "tbpttFwdLength": length or Filler(20),
        "tbpttBackLength": Filler(length or 20),
        "iterationCount": net.iteration,
        "epochCount": net.epoch,
        "dataType": writing.data_type,
        "cacheMode": Filler("NONE"),
        "trainingWorkspaceMode": Filler("NONE" if _trains_through_frozen_statistics(net) else "ENABLED"),
        "inferenceWorkspaceMode": Filler("NONE" if writer.ends_step_by_step else "ENABLED"),
        "validateOutputLayerConfig": Filler(False),
    }
    return common | (writer.graph_keys() if writer.is_graph else writer.chain_keys())


def _trains_through_frozen_statistics(net: Network) -> bool:
    """Whether gradients pass a frozen batch normalization, on which DL4J's workspaces throw an exception."""
    layers = (node.vertex for node in net.graph.nodes.values() if isinstance(node.core, BatchNormalization))
    return any(isinstance(layer, Frozen) and layer.backprop for layer in layers)


class _Writer:
    """Collects the file's vertices in flat order. A chain is written like a graph, and folded up at the end."""

    def __init__(self, net: Network, writing: Writing) -> None:
        self.net, self.writing, self.is_graph = net, writing, not isinstance(net, MultiLayerNetwork)
        self.vertices: dict[str, Json] = {}
        self.sources: dict[str, list[str]] = {}
        self.edges = {
            name: _WrittenEdge(name, shape, order_for(len(shape), net.channels_last), name)
            for name, shape in net.graph.inputs.items()
        }

    @property
    def ends_step_by_step(self) -> bool:
        """Whether an output of a graph is a TimeDistributed layer, on which DL4J's workspaces throw an exception."""
        nodes = (self.net.graph.nodes[name] for name in self.net.graph.outputs)
        parts = (
            as_dl4j_layer(part, n.shape) for n in nodes if isinstance(n.vertex, Layer) for part in nested(n.vertex)
        )
        return self.is_graph and any(isinstance(part, TimeDistributed) for part in parts)

    def chain_keys(self) -> Json:
        preprocessors = {name: vertex["preProcessor"] for name, vertex in self.vertices.items()}
        return {
            "confs": [vertex["layerConf"] for vertex in self.vertices.values()],
            "inputPreProcessors": {name: entry for name, entry in preprocessors.items() if entry},
        }

    def graph_keys(self) -> Json:
        graph = self.net.graph
        declared = [*graph.wiring, *(name for name in self.vertices if name not in graph.wiring)]
        numbers = {name: number for number, name in enumerate([*graph.inputs, *declared])}
        order = [*graph.inputs, *self.vertices]
        return {
            "networkInputs": list(graph.inputs),
            "networkOutputs": list(graph.outputs),
            "vertices": {name: self.vertices[name] for name in declared},
            "vertexInputs": {name: self.sources[name] for name in declared},
            "defaultConfiguration": self.conf(None, [param.key for param in graph.params]),
            "topologicalOrder": [numbers[name] for name in order],
            "topologicalOrderStr": order,
        }

    def conf(self, layer: Json | None, variables: list[str]) -> Json:
        return {
            "layer": layer,
            "variables": variables,
            "seed": (self.net.seed + 2**63) % 2**64 - 2**63,
            "miniBatch": self.net.updater.minibatch,
            "dataType": self.writing.data_type,
            "optimizationAlgo": Filler("STOCHASTIC_GRADIENT_DESCENT"),
            "maxNumLineSearchIterations": Filler(5),
            "minimize": Filler(True),
            "cacheMode": Filler("NONE"),
        }

    def add(self, node: Node) -> None:
        alias = None if self.is_graph else getattr(node.vertex, "name", None)
        self.writing = replace(self.writing, name=alias or (node.name if self.is_graph else f"layer{node.name}"))
        edges = [self.edges[source] for source in node.inputs]
        if isinstance(node.vertex, Layer) and not VERTICES.row_of(node.core):
            edge = self.layer(node, node.vertex, self.steps(node.preprocessor, edges[0]))
        else:
            edge = self.vertex(node.name, node.vertex, edges)
        if node.name in self.net.graph.outputs and edge.order != order_for(len(edge.shape), self.net.channels_last):
            self.writing.note("DL4J gives this output with its axes in another order")
        self.edges[node.name] = edge

    # Layers

    def layer(self, node: Node, layer: Layer, edge: _WrittenEdge) -> _WrittenEdge:
        *wrappers, core = nested(layer)
        is_output = node.name in self.net.graph.outputs
        by_rows = isinstance(core, PER_STEP) and all(type(wrapper) is Frozen for wrapper in wrappers)
        if by_rows and len(edge.shape) == 2 and not is_output:
            edge = edge if edge.as_rows else self.preprocess(RnnToFeedForward(), edge)._replace(shape=edge.shape)
            shape, edge = edge.shape[:1], edge._replace(as_rows=True)
            last, result = False, edge._replace(shape=node.shape)
        else:
            shape, layer = edge.shape, as_dl4j_layer(layer, edge.shape)
            rows = [LAYERS.row_of(as_dl4j_layer(part, shape)) for part in nested(layer)]
            layout = next((row.layout if row else ALWAYS_FIRST for row in rows if not row or row.layout), None)
            edge, last = self.arranged(self.as_sequence(edge), layout, is_output=is_output)
            order = edge.order if layout is None and len(node.shape) == len(shape) else order_for(len(node.shape), last)
            result = edge._replace(shape=node.shape, order=order)
            self.check_softmax(core, edge.order)
        # DL4J lists a convolution's bias last, although it stores it first.
        keys = sorted((p.spec.key for p in node.params), key=lambda key: isinstance(core, Filtering) and key == "b")
        writing = replace(self.writing, shape=shape, last=last, more_shapes=node.input_shapes[1:])
        conf = self.conf(LAYERS.write(layer, writing), keys)
        vertex = {
            CLASS: LAYER_VERTEX,
            "layerConf": conf,
            "preProcessor": _composed(edge.pending),
            "outputVertex": False,
        }
        self.put(node.name, vertex, [edge.source, *(self.edges[name].source for name in node.inputs[1:])])
        return result._replace(source=node.name, pending=())

    def check_softmax(self, core: Any, order: Permutation) -> None:
        activation = getattr(core, "activation", None)
        if isinstance(activation, Softmax):
            theirs = order[-1] if isinstance(core, ActivationLayer | Filtering) else 0
            if activation.axis % (len(order) + 1) != theirs + 1:
                self.writing.note("DL4J takes this softmax over another axis")

    # Preprocessors

    def steps(self, vertex: Vertex | None, edge: _WrittenEdge) -> _WrittenEdge:
        """An edge after the reshape in front of a layer."""
        if vertex is None:
            return edge
        if isinstance(vertex, Composed):
            for part in vertex.parts:
                edge = self.steps(part, edge)
            return edge
        if isinstance(vertex, Expect) or (isinstance(vertex, Flatten) and len(edge.shape) == 1):
            return edge._replace(shape=vertex.output_shape(edge.shape))
        edge = self.as_sequence(edge)
        if isinstance(vertex, Transpose):  # only our tensor changes
            order = tuple(vertex.axes.index(axis + 1) for axis in edge.order)
            return edge._replace(shape=vertex.output_shape(edge.shape), order=order)
        if isinstance(vertex, Reshape) and not self.is_graph and vertex.order == "C" and vertex.rows is None:
            shape = vertex.output_shape(edge.shape)
            vertex = vertex if None in shape else Unflatten(shape)
        if self.is_graph and not _is_preprocessor(vertex):
            return self.vertex(self.spare_name(), vertex, [edge])
        return self.preprocess(vertex, edge)

    def preprocess(self, vertex: Vertex, edge: _WrittenEdge) -> _WrittenEdge:
        shape, given = tuple(vertex.output_shape(edge.shape)), edge.shape
        if isinstance(vertex, Unflatten) and len(given) > 1:
            if len(given) == len(shape) and all(a in (None, b) for a, b in zip(given, shape, strict=True)):
                return edge._replace(shape=shape)
            return self.preprocess(vertex, self.preprocess(Flatten(vertex.shape if None in given else None), edge))
        row = _row_for(vertex, given)
        if isinstance(vertex, Flatten):
            edge = self.turned(edge, order_for(len(given), vertex.channels_last))
            last = vertex.channels_last
            if row.layout is ALWAYS_FIRST and last:
                given = (*given[1:], given[0])
        else:
            edge, last = self.arranged(edge, row.layout if row else ALWAYS_FIRST)
            last = last or (bool(row and row.gives and row.gives.key) and self.net.channels_last)
        entry = _written(PREPROCESSORS, vertex, replace(self.writing, shape=given, last=last), row)
        gives_last = last and bool(row and (row.gives or row.layout).key)
        return edge._replace(shape=shape, order=order_for(len(shape), gives_last), pending=(*edge.pending, entry))

    def as_sequence(self, edge: _WrittenEdge) -> _WrittenEdge:
        if not edge.as_rows:
            return edge
        rows = edge._replace(shape=edge.shape[:1], order=(0,), as_rows=False)
        return self.preprocess(FeedForwardToRnn(), rows)._replace(shape=edge.shape)

    def arranged(self, edge: _WrittenEdge, layout: Any, *, is_output: bool = False) -> tuple[_WrittenEdge, bool]:
        """An edge in an order that a vertex with this layout can read, and whether that is channels last."""
        if layout is None and not is_output:
            return edge, False
        is_free = is_output or len(edge.shape) == 1
        last = layout is not ALWAYS_FIRST and (self.net.channels_last if is_free else is_last(edge.order))
        return self.turned(edge, order_for(len(edge.shape), last)), last

    def turned(self, edge: _WrittenEdge, order: Permutation) -> _WrittenEdge:
        entries = [PREPROCESSORS.write(swap, self.writing) for swap in swaps(edge.order, order)]
        return edge._replace(order=order, pending=(*edge.pending, *entries))

    # Other vertices

    def vertex(self, name: str, vertex: Vertex, edges: list[_WrittenEdge]) -> _WrittenEdge:
        if isinstance(vertex, StopGradient | Frozen):
            edge = self.vertex(name, vertex.layer if isinstance(vertex, Frozen) else vertex.vertex, edges)
            self.vertices[name] = {CLASS: FROZEN_VERTEX, "underlying": self.vertices[name]}
            return edge
        edges, is_output = [self.as_sequence(edge) for edge in edges], name in self.net.graph.outputs
        if _is_preprocessor(vertex) or isinstance(vertex, Composed | Expect):
            edge, _ = self.arranged(self.steps(vertex, edges[0]), None, is_output=is_output)
            return self.settled(edge, name)
        row, shapes = VERTICES.row_of(vertex), [edge.shape for edge in edges]
        shape, keys = tuple(vertex.output_shape(*shapes)), {}
        timeline = next((edge.timeline for edge in edges if len(edge.shape) == 2), edges[0].timeline)
        if isinstance(vertex, DuplicateToTimeSeries):
            keys = {"inputName": timeline}
            self.check_timeline(edges.pop())
        order = self.arranged(edges[0], row.layout if row else ALWAYS_FIRST, is_output=is_output)[0].order
        if isinstance(vertex, Merge):
            vertex = Merge(order.index(vertex.axis - 1) + 1)
        elif getattr(vertex, "mask", None) is True:
            vertex = replace(vertex, mask=timeline)  # type: ignore[call-arg]
        turned = [self.turned(edge, order) for edge in edges]
        sources = [(self.settled(edge, self.spare_name()) if edge.pending else edge).source for edge in turned]
        self.put(
            name,
            VERTICES.write(vertex, replace(self.writing, shape=shapes[0], more_shapes=(*shapes[1:],))) | keys,
            sources,
        )
        return _WrittenEdge(
            name, shape, order if len(shape) == len(order) else order_for(len(shape), last=False), timeline
        )

    def check_timeline(self, model: _WrittenEdge) -> None:
        shape = self.net.graph.inputs[str(model.timeline)]
        if self.net.channels_last or len(shape) != 2 or shape[-1] != model.shape[-1]:
            self.writing.note("DL4J can repeat features only for the steps of a channels-first input of the network")

    def settled(self, edge: _WrittenEdge, name: str) -> _WrittenEdge:
        """An edge whose pending preprocessors have become a vertex."""
        entry = {CLASS: PREPROCESSOR_VERTEX, "preProcessor": _composed(edge.pending)}
        self.put(name, entry if edge.pending else VERTICES.write(Scale(1), self.writing), [edge.source])
        return edge._replace(source=name, pending=())

    def spare_name(self) -> str:
        name = f"{self.writing.name}-input"
        while name in self.vertices or name in self.edges or name in self.net.graph.nodes:
            name += "'"
        return name

    def put(self, name: str, vertex: Json, sources: list[str]) -> None:
        self.vertices[name], self.sources[name] = vertex, sources


def _is_preprocessor(vertex: Vertex) -> bool:
    return any(row.python is type(vertex) for row in PREPROCESSORS.rows)


def _row_for(vertex: Vertex, shape: Shape) -> Any:
    """Flatten has a class for each kind of input, and Unflatten one for each kind of output, the last for any."""
    rows = [row for row in PREPROCESSORS.rows if row.python is type(vertex)]
    if isinstance(vertex, Flatten | Unflatten):
        rank = len(shape if isinstance(vertex, Flatten) else vertex.shape)
        return rows[{3: 0, 4: 1}.get(rank, -1)]
    return rows[0] if rows else None


def _written(table: ClassTable, vertex: Vertex, writing: Writing, row: Any) -> Json:
    if row is None:
        return table.write(vertex, writing)
    return {CLASS: table.prefix + row.java.split()[0]} | row.write(vertex, writing)


def _composed(preprocessors: tuple[Json, ...]) -> Json | None:
    if len(preprocessors) > 1:
        return {CLASS: COMPOSED, "inputPreProcessors": list(preprocessors)}
    return preprocessors[0] if preprocessors else None

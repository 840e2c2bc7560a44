"""A network's structure: its vertices in DL4J's order, their shapes, and the layout of their parameters."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from flatgrad.core.params import Param
from flatgrad.errors import ConfigurationError, ShapeError, UnsupportedError
from flatgrad.layers.base import Layer, Shape, Vertex
from flatgrad.layers.output import Head, LossLayer, Wiring, core_of, last_activation
from flatgrad.layers.shared import Shared, sharing
from flatgrad.updaters.rules import Sgd
from flatgrad.updaters.schedules import Scheduled
from flatgrad.updaters.settings import ParamGroup


class TiedParameter(NamedTuple):
    """Another vertex's parameter, which a `Shared` layer uses under the same key."""

    param: Param
    transposed: bool

    def seen(self, values: Any) -> Any:
        return values.T if self.transposed else values


@dataclass(frozen=True)
class Node:
    """A vertex in its place. `input_shapes` are those after the preprocessor."""

    name: str
    vertex: Vertex
    inputs: tuple[str, ...]
    preprocessor: Vertex | None
    input_shapes: tuple[Shape, ...]
    shape: Shape
    params: tuple[Param, ...]
    ties: tuple[TiedParameter, ...] = ()

    @property
    def core(self) -> Vertex:
        return core_of(self.vertex)

    @property
    def head(self) -> Head | None:
        """The layer with a loss, if this is one."""
        return self.core if isinstance(self.core, Head) else None


_LAYER_ERRORS = ShapeError, ConfigurationError, UnsupportedError


@contextmanager
def blaming(name: str, vertex: Vertex) -> Iterator[None]:
    """Say which vertex an error came from."""
    try:
        yield
    except _LAYER_ERRORS as error:
        raise _blamed(name, vertex, error) from None


def _blamed(name: str, vertex: Vertex, error: Exception) -> Exception:
    alias = getattr(vertex, "name", None)
    kind = type(vertex).__name__ + (f" {alias!r}" if alias not in (None, name) else "")
    return type(error)(f"{'Layer' if isinstance(vertex, Layer) else 'Vertex'} {name!r} ({kind}): {error}")


def needs_merge(vertex: Vertex, sources: Sequence[str]) -> bool:
    """Whether it is a layer for one input that is given several, which are then concatenated."""
    return isinstance(vertex, Layer) and vertex.n_inputs == 1 and len(sources) > 1


def topological_order(inputs: Sequence[str], sources: Mapping[str, Sequence[str]]) -> list[str]:
    """The order of DL4J, inputs included. It decides the flat layout, so its tie-breaking must be the same."""
    number = {name: i for i, name in enumerate([*inputs, *sources])}
    waiting = {name: set(names) for name, names in sources.items()}
    consumers: dict[str, list[str]] = {name: [] for name in number}
    for name, names in waiting.items():
        for source in names:
            consumers[source].append(name)
    order, ready = [], deque(name for name in number if not waiting.get(name))
    while ready:
        order.append(source := ready.popleft())
        # DL4J visits the consumers as a Java hash set lists their numbers.
        buckets = 16
        while len(consumers[source]) > 0.75 * buckets:
            buckets *= 2
        for name in sorted(consumers[source], key=lambda name: (number[name] % buckets, number[name])):
            waiting[name].remove(source)
            if not waiting[name]:
                ready.append(name)
    if stuck := [name for name, names in waiting.items() if names]:
        path = [stuck[0]]
        while path[-1] not in path[:-1]:
            path.append(min(waiting[path[-1]]))
        cycle = " -> ".join(map(repr, reversed(path[path.index(path[-1]) :])))
        raise ConfigurationError(f"The graph has a cycle: {cycle}. Remove one of these connections.")
    return order


class Graph:
    """Checked structure. `nodes` is in flat order, `wiring` in the order of declaration; shapes are channels first."""

    def __init__(
        self, inputs: Mapping[str, Shape], wiring: Wiring, outputs: Sequence[str], order: Sequence[str] | None = None
    ) -> None:
        self.inputs, self.wiring, self.outputs = dict(inputs), dict(wiring), tuple(outputs)
        self._check_names()
        sources = {name: names for name, (_, names) in wiring.items()}
        computed = topological_order(list(inputs), sources)
        self.order = tuple(computed if order is None else self._checked_order(order))
        self.nodes: dict[str, Node] = {}
        self.n_params = 0
        shapes = dict(inputs)
        for name in self.order:
            if name in wiring:
                self._settle_activation(name, shapes)
                self.nodes[name] = self._place(name, shapes)
                shapes[name] = self.nodes[name].shape
        for name, node in self.nodes.items():
            if shared := sharing(node.vertex):
                with blaming(name, node.vertex):
                    self.nodes[name] = replace(node, ties=self._ties(node, shared))
        self.heads = {name: head for name in self.outputs if (head := self.nodes[name].head)}
        self.reads_padding = any(getattr(node.core, "dl4j_masks", False) for node in self.nodes.values())
        self.changes_batch = any(
            vertex and vertex.changes_batch
            for node in self.nodes.values()
            for vertex in (node.vertex, node.preprocessor)
        )

    @property
    def params(self) -> list[Param]:
        return [param for node in self.nodes.values() for param in node.params]

    @property
    def groups(self) -> list[ParamGroup]:
        """The layers in flat order, without the vertices that hold none."""
        return [
            ParamGroup(name, node.core, node.params)
            for name, node in self.nodes.items()
            if isinstance(node.core, Layer)
        ]

    def shapes_for(self, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shapes of all inputs and vertices once a batch has fixed the open sizes."""
        shapes, folded = dict(inputs), dict.fromkeys(inputs, 1)
        for name, node in self.nodes.items():
            try:  # this runs for every new length, where `blaming` would take longer than the work
                steps, given = folded[node.inputs[0]], [shapes[source] for source in node.inputs]
                if node.preprocessor:
                    steps, given[0] = node.preprocessor.batch_shape(steps, given[0])
                folded[name], shapes[name] = node.vertex.batch_shape(steps, *given)
            except _LAYER_ERRORS as error:
                raise _blamed(name, node.vertex, error) from None
        return shapes

    def with_learning_rate(self, learning_rate: Scheduled, only: str | None = None) -> "Graph":
        """With a new rate for `only` one layer's `updater`, or for all that have a rate."""
        wiring = dict(self.wiring)
        for name in self.nodes if only is None else [only]:
            vertex, sources = wiring[name]
            if not isinstance(vertex, Layer):
                if only is not None:
                    raise ConfigurationError(f"Vertex {name!r} holds no layer, so it has no learning rate.")
            elif (rule := vertex.core.updater or Sgd()).has_learning_rate or only is not None:
                wiring[name] = vertex.with_core(updater=rule.with_learning_rate(learning_rate)), sources
        return Graph(self.inputs, wiring, self.outputs, self.order)

    def _check_names(self) -> None:
        if not (self.inputs and self.wiring and self.outputs):
            raise ConfigurationError("A network needs at least one input, one layer and one output.")
        known = [*self.inputs, *self.wiring]
        for name, (vertex, sources) in self.wiring.items():
            if name in self.inputs:
                raise ConfigurationError(f"{name!r} names both an input and a vertex. Rename one of them.")
            for source in sources:
                if source not in self.inputs and source not in self.wiring:
                    raise ConfigurationError(
                        f"Vertex {name!r} has the unknown input {source!r}. The names are: {known}."
                    )
            if not sources or vertex.n_inputs not in (None, len(sources)):
                wanted = vertex.n_inputs or "at least 1"
                raise ConfigurationError(f"Vertex {name!r} takes {wanted} input(s), but is given {list(sources)}.")
        for name in self.outputs:
            if name not in self.wiring or self.outputs.count(name) > 1:
                raise ConfigurationError(
                    f"Output {name!r} must be named once, and be one of the vertices {list(self.wiring)}."
                )

    def _checked_order(self, order: Sequence[str]) -> Sequence[str]:
        place = {name: i for i, name in enumerate(order)}
        if len(place) != len(order) or place.keys() != {*self.inputs, *self.wiring}:
            raise ConfigurationError(f"The order must list every input and vertex once, but is {list(order)}.")
        for name, (_, sources) in self.wiring.items():
            if any(place[source] > place[name] for source in sources):
                raise ConfigurationError(f"The order lists vertex {name!r} before one of its inputs, {list(sources)}.")
        return order

    def _settle_activation(self, name: str, shapes: Mapping[str, Shape]) -> None:
        vertex, sources = self.wiring[name]
        if isinstance(vertex, Layer) and isinstance(core := vertex.core, LossLayer) and core.activation is None:
            width = sum(shapes[source][0] or 0 for source in sources)
            activation = core.activation_after(last_activation(self.wiring, sources[0]), width)
            self.wiring[name] = vertex.with_core(activation=activation), sources

    def _place(self, name: str, shapes: Mapping[str, Shape]) -> Node:
        vertex, sources = self.wiring[name]
        given, preprocessor, params = tuple(shapes[source] for source in sources), None, []
        with blaming(name, vertex):
            if isinstance(vertex, Layer):
                preprocessor = vertex.preprocessor or vertex.default_preprocessor(given[0])
                given = (preprocessor.output_shape(given[0]), *given[1:]) if preprocessor else given
            shape = tuple(vertex.output_shape(*given))
            if isinstance(vertex, Layer):
                if isinstance(vertex.core, Head):
                    vertex.core.loss_function.label_width(shape[0])
                for spec in vertex.param_specs(*given):
                    params.append(Param(name, spec, self.n_params))
                    self.n_params += spec.size
        return Node(name, vertex, sources, preprocessor, given, shape, tuple(params))

    def _ties(self, node: Node, shared: Shared) -> tuple[TiedParameter, ...]:
        aliases = {getattr(other.vertex, "name", None): other for other in self.nodes.values()}
        if (source := self.nodes.get(shared.source) or aliases.get(shared.source)) is None:
            raise ConfigurationError(f"It shares the parameters of {shared.source!r}, but no layer has that name.")
        owned, ties = {param.spec.key: param for param in source.params}, []
        for spec in shared.borrowed_specs(*node.input_shapes):
            if spec.key not in owned:
                raise ConfigurationError(
                    f"It shares {spec.key!r} with {shared.source!r}, whose own parameters are {list(owned)}. "
                    "Name the layer that stores them, and list those to share in keys."
                )
            if (shape := owned[spec.key].spec.shape)[:: -1 if shared.transposed else 1] != spec.shape:
                raise ShapeError(
                    f"Its {spec.key} has shape {spec.shape}, but that of {shared.source!r} has {shape}, with "
                    f"transposed={shared.transposed}. Give both layers the same sizes."
                )
            ties.append(TiedParameter(owned[spec.key], shared.transposed))
        return tuple(ties)

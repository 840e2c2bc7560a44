"""Structural edits to a graph, applied all at once so that their order cannot matter. A chain is a graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from flatgrad.errors import ConfigurationError
from flatgrad.graph.structure import Graph, needs_merge, topological_order
from flatgrad.layers.base import Layer, Shape, Vertex
from flatgrad.layers.shared import unshared
from flatgrad.layers.vertices.combine import Merge
from flatgrad.layers.vertices.flatten import Flatten

WiredVertex = tuple[Vertex, tuple[str, ...]]
"""A vertex with the names of its inputs."""


@dataclass
class Rewiring:
    """Edits by the names in `graph`. The keys of `inserted` are ("before", name) or ("after", name)."""

    graph: Graph
    replaced: dict[str, WiredVertex] = field(default_factory=dict)
    inserted: dict[tuple[str, str], tuple[Vertex, ...]] = field(default_factory=dict)
    added: dict[str, WiredVertex] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)

    def keeps(self, name: str) -> bool:
        """Whether the vertex of this name is still the source's."""
        return name in self.graph.nodes and name not in self.replaced and name not in self.removed

    @property
    def changes_connections(self) -> bool:
        return bool(self.inserted or self.added or self.removed or any(names for _, names in self.replaced.values()))

    def with_new_vertices(self, change: Callable[[Vertex], Vertex]) -> "Rewiring":
        """The same edits, with a change to each vertex that they bring."""
        return replace(
            self,
            replaced={name: (change(vertex), sources) for name, (vertex, sources) in self.replaced.items()},
            inserted={place: tuple(map(change, layers)) for place, layers in self.inserted.items()},
            added={name: (change(vertex), sources) for name, (vertex, sources) in self.added.items()},
        )

    def apply(self, vertices: Mapping[str, Vertex]) -> tuple[dict[str, WiredVertex], list[str]]:
        """The new wiring and outputs, where `vertices` stands in for the graph's own."""
        if both := sorted(self.removed & self.replaced.keys()):
            raise ConfigurationError(f"Layer {both[0]!r} is both replaced and removed. Keep one of these edits.")
        wiring: dict[str, WiredVertex] = {}
        ends = {name: self._insert(wiring, "after", name, name) for name in self.graph.inputs}
        ends |= {name: (self._names("after", name) or [name])[-1] for name in self.graph.wiring}
        for name, (_, sources) in self.graph.wiring.items():
            vertex, new_sources = self.replaced.get(name, (vertices[name], ()))
            if name in self.replaced:
                vertex = self._in_place_of(name, vertex)
            sources = tuple(ends.get(source, source) for source in new_sources or sources)
            if ("before", name) in self.inserted:
                sources = (self._insert(wiring, "before", name, _only(name, sources, "insert a layer before")),)
            _connect(wiring, name, vertex, sources)
            self._insert(wiring, "after", name, name)
        for name in sorted(self.added):
            vertex, sources = self.added[name]
            _connect(wiring, name, vertex, tuple(ends.get(source, source) for source in sources))
        self._check_sources(wiring)
        outputs = self._outputs(wiring, [ends[name] for name in self.graph.outputs])
        if self.changes_connections:
            wiring = self._bridged(wiring, outputs)
        return self._refitted(wiring), outputs

    def _names(self, side: str, anchor: str) -> list[str]:
        layers = self.inserted.get((side, anchor), ())
        return [getattr(layer, "name", None) or f"{side}-{anchor}-{i}" for i, layer in enumerate(layers, 1)]

    def _insert(self, wiring: dict[str, WiredVertex], side: str, anchor: str, source: str) -> str:
        """Connect a row of new layers to `source`, and return the name of its end."""
        for name, layer in zip(self._names(side, anchor), self.inserted.get((side, anchor), ()), strict=True):
            _connect(wiring, name, layer, (source,))
            source = name
        return source

    def _in_place_of(self, name: str, new: Vertex) -> Vertex:
        """A replacement takes over the old layer's name and reshape, unless it has its own."""
        old = self.graph.nodes[name].vertex
        if not (isinstance(old, Layer) and isinstance(new, Layer)):
            return new
        return replace(self._with_reshape_of(name, new), name=new.name or new.core.name or old.name)

    def _with_reshape_of(self, name: str, layer: Layer) -> Layer:
        node = self.graph.nodes[name]
        reshape = getattr(node.vertex, "preprocessor", None)
        if isinstance(reshape, Flatten):
            source = node.inputs[0]
            shape = self.graph.inputs[source] if source in self.graph.inputs else self.graph.nodes[source].shape
            reshape = reshape if layer.default_preprocessor(shape) else None
        return replace(layer, preprocessor=layer.preprocessor or reshape)

    def _check_sources(self, wiring: Mapping[str, WiredVertex]) -> None:
        known = dict.fromkeys([*self.graph.inputs, *wiring])
        for name, (_, sources) in wiring.items():
            if not sources or not all(source in known for source in sources):
                raise ConfigurationError(f"Vertex {name!r} needs inputs from {[*known]}, but is given {list(sources)}.")

    def _outputs(self, wiring: Mapping[str, WiredVertex], old_outputs: list[str]) -> list[str]:
        """The outputs that remain and the new vertices that nothing reads, or else what fed the removed outputs."""
        read = {source for _, sources in wiring.values() for source in sources}
        outputs = [name for name in old_outputs if name not in self.removed]
        outputs += [name for name in sorted(self.added) if name not in read]
        outputs = outputs or list(dict.fromkeys(self._survivor(wiring, name) for name in old_outputs))
        if any(name in self.graph.inputs for name in outputs):
            raise ConfigurationError("These edits leave no layer between an input and an output. Remove fewer layers.")
        return outputs

    def _survivor(self, wiring: Mapping[str, WiredVertex], name: str) -> str:
        while name in self.removed:
            name = _only(name, wiring[name][1], "close the gap of")
        return name

    def _bridged(self, wiring: Mapping[str, WiredVertex], outputs: list[str]) -> dict[str, WiredVertex]:
        """The vertices that the outputs need, connected past the removed ones."""
        needed: dict[str, WiredVertex] = {}
        waiting = list(outputs)
        while waiting:
            if (name := waiting.pop()) in wiring and name not in needed:
                vertex, sources = wiring[name]
                gap = sources[0]
                while gap in self.removed and isinstance(vertex, Layer):
                    vertex, gap = self._with_reshape_of(gap, vertex), wiring[gap][1][0]
                needed[name] = vertex, tuple(self._survivor(wiring, source) for source in sources)
                waiting += needed[name][1]
        return {name: needed[name] for name in wiring if name in needed}

    def _refitted(self, wiring: Mapping[str, WiredVertex]) -> dict[str, WiredVertex]:
        """Bring the shapes that `Flatten` states, as it does in loaded models, up to date."""
        shapes, result = dict(self.graph.inputs), dict(wiring)
        order = topological_order(list(shapes), {name: sources for name, (_, sources) in wiring.items()})
        for name in filter(wiring.__contains__, order):
            vertex, sources = wiring[name]
            if isinstance(vertex, Layer) and isinstance(vertex.preprocessor, Flatten):
                vertex = replace(vertex, preprocessor=_fitted(vertex.preprocessor, shapes[sources[0]]))
            elif isinstance(vertex, Flatten):
                vertex = _fitted(vertex, shapes[sources[0]]) or Flatten()
            result[name] = vertex, sources
            alone = Graph({source: shapes[source] for source in sources}, {name: (unshared(vertex), sources)}, [name])
            shapes[name] = alone.nodes[name].shape
        return result


def _connect(wiring: dict[str, WiredVertex], name: str, vertex: Vertex, sources: tuple[str, ...]) -> None:
    if name in wiring:
        raise ConfigurationError(f"Two layers are named {name!r}. Rename the new one, or use replace.")
    if needs_merge(vertex, sources):
        merge = f"{name}-merge"
        while merge in wiring:  # that of a replaced layer, which other vertices may still read
            merge += "-new"
        wiring[merge], sources = (Merge(), sources), (merge,)
    wiring[name] = vertex, sources


def _only(name: str, sources: tuple[str, ...], action: str) -> str:
    if len(sources) != 1:
        raise ConfigurationError(
            f"There is no one way to {action} {name!r}, which has the inputs {list(sources)}. Use replace and add."
        )
    return sources[0]


def _fitted(flatten: Flatten, shape: Shape) -> Flatten | None:
    if flatten.shape is None:
        return flatten
    if len(shape) != len(flatten.shape):
        return flatten if shape == flatten.output_shape(flatten.shape) else None
    return replace(flatten, shape=tuple(size or stated for size, stated in zip(shape, flatten.shape, strict=True)))

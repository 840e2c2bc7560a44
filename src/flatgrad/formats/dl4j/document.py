"""DL4J's `configuration.json` as text, and as a list of vertices whichever kind of network it describes."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from flatgrad.core.limits import Limits
from flatgrad.errors import FormatError
from flatgrad.formats.dl4j.schema import CLASS, Filler, Json, get, located
from flatgrad.formats.dl4j.vertices import COMPOSED, FROZEN_VERTEX, LAYER_VERTEX, PREPROCESSOR_VERTEX
from flatgrad.graph.structure import topological_order
from flatgrad.network.chain_and_graph import MultiLayerNetwork

_FROZEN_LAYER = "org.deeplearning4j.nn.conf.layers.misc.FrozenLayer"


def parse(data: bytes, limits: Limits) -> Json:
    """A JSON object. Java wrote it in its platform's character set, so bytes that are not UTF-8 stay as escapes."""
    try:
        document = json.loads(data.decode("utf-8-sig", "surrogateescape"))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"It is not valid JSON: {error}") from None
    limits.check("json_depth", "The nesting of the JSON", depth_of(document))
    if not isinstance(document, dict):
        raise FormatError(f"It should be a JSON object, but is {document!r:.40}.")
    return document


def depth_of(document: object) -> int:
    level, depth = [document], 0
    while level := [child for value in level for child in children_of(value)]:
        depth += 1
    return depth


def children_of(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def merged(fresh: Any, old: Any) -> Any:
    """Freshly written JSON, with the keys that only `old` has, wherever the two describe the same kind of object."""
    if isinstance(fresh, Filler):
        return merged(fresh.value, None) if old is None else old
    if isinstance(fresh, dict):
        kept = old if isinstance(old, dict) and old.get(CLASS) == fresh.get(CLASS) else {}
        return {name: merged(value, kept.get(name)) for name, value in fresh.items()} | {
            name: value for name, value in kept.items() if name not in fresh
        }
    if isinstance(fresh, list | tuple):
        olds = old if isinstance(old, list) and len(old) == len(fresh) else [None] * len(fresh)
        return [merged(*pair) for pair in zip(fresh, olds, strict=True)]
    if hasattr(fresh, "item"):  # a NumPy number
        fresh = fresh.item()
    return json.dumps(fresh) if isinstance(fresh, float) and not math.isfinite(fresh) else fresh


def in_java_order(value: Any, *, keeps_order: bool = False) -> Any:
    """JSON with its keys sorted as DL4J writes them. Some of its setters fail in another order."""
    if isinstance(value, list):
        return [in_java_order(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    names = value if keeps_order else sorted(value, key=lambda name: (name != CLASS, name))
    # The order of a graph's vertices gives them their numbers.
    return {name: in_java_order(value[name], keeps_order=name == "vertices" and not keeps_order) for name in names}


@dataclass(frozen=True)
class VertexEntry:
    """One vertex of a configuration.

    Attributes:
        conf: For a layer, the object around it, which holds its seed and the names of its parameters.
        body: The layer or vertex; None for a vertex that only preprocesses.
        is_frozen: Whether it is a vertex without a layer that passes no gradient.
    """

    name: str
    sources: tuple[str, ...]
    preprocessors: tuple[Json, ...]
    body: Json | None
    conf: Json | None = None
    is_frozen: bool = False

    @property
    def title(self) -> str:
        """What to call it in a message."""
        if self.body is None or self.conf is None:
            return f"Vertex {self.name!r}"
        alias = self.body.get("layerName")
        return f"Layer {self.name!r}" + (f" ({alias!r:.60})" if alias not in (None, self.name) else "")


@dataclass(frozen=True)
class Configuration:
    """A configuration's structure. `entries` is in the order of declaration; `shared` is the network-wide conf."""

    is_graph: bool
    inputs: list[str]
    outputs: list[str]
    entries: dict[str, VertexEntry]
    order: list[str]
    shared: Json

    @property
    def flat(self) -> list[VertexEntry]:
        return [self.entries[name] for name in self.order if name in self.entries]


def blueprint(document: Json, limits: Limits) -> Configuration:
    """The structure of a configuration in the current dialect."""
    if "confs" not in document and "vertices" not in document:
        raise FormatError("It has neither the key 'confs' nor 'vertices', so it describes no DL4J network.")
    members = get(document, "confs", list[dict]) if "confs" in document else get(document, "vertices", dict[str, dict])
    limits.check("vertices", "The number of layers and vertices", len(members))
    if not members:
        raise FormatError("It has no layers.")
    return _chain(document, members) if "confs" in document else _graph(document, members, limits)


def _chain(document: Json, confs: list[Json]) -> Configuration:
    names = [MultiLayerNetwork.INPUT, *map(str, range(len(confs)))]
    preprocessors, entries = get(document, "inputPreProcessors", dict, {}), {}
    for source, name, conf in zip(names, names[1:], confs, strict=False):
        with located(f"Layer {name!r}"):
            entries[name] = VertexEntry(
                name, (source,), _parts(preprocessors.get(name)), get(conf, "layer", dict), conf
            )
    return Configuration(False, names[:1], names[-1:], entries, names, confs[0])


def _graph(document: Json, vertices: dict[str, Json], limits: Limits) -> Configuration:
    inputs, outputs = (get(document, name, list[str]) for name in ("networkInputs", "networkOutputs"))
    limits.check("vertices", "The number of inputs", len(inputs))
    sources, entries = get(document, "vertexInputs", dict), {}
    known = {*inputs, *vertices}
    if len(known) != len(inputs) + len(vertices) or not outputs or not set(outputs) <= set(vertices):
        raise FormatError(f"Its inputs {inputs!r:.80} must differ from its vertices, and its outputs be among those.")
    for name, vertex in vertices.items():
        with located(f"Vertex {name!r}"):
            entries[name] = _entry(name, get(sources, name, tuple[str, ...]), vertex)
            if not entries[name].sources or not set(entries[name].sources) <= known:
                raise FormatError(f"Its inputs, {sources[name]!r:.80}, must be inputs or vertices of the graph.")
    order = topological_order(inputs, {name: entry.sources for name, entry in entries.items()})
    if document.get("topologicalOrder") and (stored := get(document, "topologicalOrderStr", list[str], None)):
        order = _checked(stored, order, entries)
    return Configuration(True, inputs, outputs, entries, order, get(document, "defaultConfiguration", dict, {}))


def _checked(stored: list[str], computed: list[str], entries: dict[str, VertexEntry]) -> list[str]:
    place = {name: index for index, name in enumerate(stored)}
    if sorted(stored) != sorted(computed) or any(
        place[source] > place[name] for name, entry in entries.items() for source in entry.sources
    ):
        raise FormatError("Its topologicalOrderStr does not list every vertex once, after its inputs.")
    return stored


def _entry(name: str, sources: tuple[str, ...], vertex: Json) -> VertexEntry:
    is_frozen = False
    while vertex.get(CLASS) == FROZEN_VERTEX:
        vertex, is_frozen = get(vertex, "underlying", dict), True
    preprocessors = _parts(vertex.get("preProcessor"))
    if vertex.get(CLASS) == LAYER_VERTEX:
        conf = get(vertex, "layerConf", dict)
        layer = get(conf, "layer", dict)
        return VertexEntry(
            name, sources, preprocessors, {CLASS: _FROZEN_LAYER, "layer": layer} if is_frozen else layer, conf
        )
    body = None if vertex.get(CLASS) == PREPROCESSOR_VERTEX else vertex
    return VertexEntry(name, sources, preprocessors, body, is_frozen=is_frozen)


def _parts(preprocessor: Any) -> tuple[Json, ...]:
    def walk(source: Any) -> Iterator[Json]:
        if get(source, CLASS) != COMPOSED:
            yield source
            return
        for part in get(source, "inputPreProcessors", list[dict]):
            yield from walk(part)

    return () if preprocessor is None else tuple(walk(preprocessor))

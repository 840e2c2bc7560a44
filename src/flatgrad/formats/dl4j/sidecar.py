"""`flatgrad.json`, the entry that DL4J ignores: the network exactly as it is here, and where training stands."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import msgspec

import flatgrad
from flatgrad.core.limits import Limits
from flatgrad.data.normalizers import columns_of, name_columns
from flatgrad.errors import ConfigurationError, FormatError, UnsupportedError
from flatgrad.formats.dl4j.descriptions import decode, encode
from flatgrad.formats.dl4j.reader import Structure
from flatgrad.formats.dl4j.schema import Json, get, located
from flatgrad.layers.base import LayerSettings, Vertex
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.network.network import Network
from flatgrad.network.records import stored_metadata
from flatgrad.runtime.normalizing import normalizer_of

ENTRY = "flatgrad.json"
FORMAT_VERSION = 2


class _Vertex(msgspec.Struct):
    name: str
    inputs: tuple[str, ...]
    description: dict[str, Any]


class Sidecar(msgspec.Struct, kw_only=True):
    """The entry's content.

    Attributes:
        configuration_sha256: Ties the rest to the configuration beside it, which someone may have edited since.
        normalizes: Whether training went through the normalizer, or None if that is unknown.
        normalizer_columns: The names that its scalers were fitted on, with the role and index of each scaler.
        java_classes: The Java names of user-defined classes that came from DL4J, by their Python names.
        ages: By parameter key, the number of updates that its updater state has seen.
    """

    format_version: int = FORMAT_VERSION
    flatgrad_version: str = flatgrad.__version__
    configuration_sha256: str
    metadata: dict[str, Any]
    seed: int
    position: tuple[int, int]
    input_shapes: dict[str, tuple[int | None, ...]]
    channels_last: bool
    minibatch: bool
    tbptt_length: int | None
    is_graph: bool
    defaults: dict[str, Any]
    vertices: list[_Vertex]
    outputs: list[str]
    order: list[str]
    fit_notice: str | None = None
    java_classes: dict[str, str] = {}
    ages: dict[str, int] = {}
    normalizes: bool | None = None
    normalizer_columns: list[tuple[str, int, list[str]]] = []

    def name_columns(self, normalizer: object) -> None:
        name_columns(normalizer, {(role, index): names for role, index, names in self.normalizer_columns})

    def describes(self, document: Json) -> bool:
        return self.configuration_sha256 == _digest(document)

    def structure(self, custom: Mapping[str, type], limits: Limits) -> Structure:
        limits.check("vertices", "The number of layers and vertices", len(self.vertices) + len(self.input_shapes))
        wiring = {}
        for entry in self.vertices:
            alias = entry.description.get("name")
            with located(f"Layer {entry.name!r}" + (f" ({alias!r:.60})" if alias else "")):
                if not isinstance(vertex := decode(entry.description, custom), Vertex):
                    raise FormatError(f"Expected a layer or vertex, but got {vertex!r:.60}.")
            wiring[entry.name] = vertex, entry.inputs
        # As a layer's, so that their types are checked.
        defaults = decode(self.defaults | {"@type": "vertex.Layer"}, custom)
        options = {name: getattr(defaults, name, None) for name in _SETTINGS}
        options |= {name: getattr(self, name) for name in ("seed", "channels_last", "minibatch", "tbptt_length")}
        return Structure(self.is_graph, dict(self.input_shapes), wiring, self.outputs, self.order, options)


_SETTINGS = [setting.name for setting in fields(LayerSettings)]


def _digest(document: Json) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def read_sidecar(source: Json) -> Sidecar:
    if (version := get(source, "format_version", int)) > FORMAT_VERSION:
        raise UnsupportedError(
            f"It is in format version {version}, but this flatgrad reads up to {FORMAT_VERSION}. Upgrade flatgrad."
        )
    return msgspec.convert(source, Sidecar)


def sidecar_bytes(net: Network, document: Json, java_classes: Mapping[str, str]) -> bytes:
    graph, vertices = net.graph, []
    for name, (vertex, sources) in graph.wiring.items():
        with located(f"Layer {name!r}"):
            vertices.append(_Vertex(name, sources, encode(vertex)))
    columns = {} if net.normalizer is None else columns_of(normalizer_of(net.engine.validator))
    sidecar = Sidecar(
        configuration_sha256=_digest(document),
        metadata=stored_metadata(net.engine),
        seed=net.seed,
        position=net.position,
        input_shapes={name: net.shape_of(name) for name in graph.inputs},
        channels_last=bool(net.channels_last),
        minibatch=bool(net.updater.minibatch),
        tbptt_length=net.tbptt_length,
        is_graph=not isinstance(net, MultiLayerNetwork),
        defaults={name: encode(value) for name in _SETTINGS if (value := getattr(net.defaults, name)) is not None},
        vertices=vertices,
        outputs=list(graph.outputs),
        order=list(graph.order),
        fit_notice=net.fit_notice,
        normalizes=None if net.normalizes is None else bool(net.normalizes),
        normalizer_columns=[(*place, names) for place, names in columns.items()],
        java_classes=dict(java_classes),
        ages=net.updater.ages,
    )
    try:
        return json.dumps(sidecar, default=_plain, indent=1).encode()
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"net.metadata must be a dict of JSON values, but {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    raise TypeError(f"holds a {type(value).__name__}")

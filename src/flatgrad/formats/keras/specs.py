"""A Keras configuration of any release as one kind of tree: layers, and the calls that connect them in a model."""

from __future__ import annotations

import graphlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.errors import FormatError, UnsupportedError
from flatgrad.formats.dl4j.document import children_of
from flatgrad.formats.dl4j.schema import Json, construct, get, located
from flatgrad.formats.keras.legacy import upgraded

KerasShape = tuple[int | None, ...]

_KERAS_MODULE = re.compile(r"(tensorflow\.|tf_)?keras(\.|$)")
_CONSTANT = "_CONSTANT_VALUE"


class Ref(NamedTuple):
    """Output number `tensor` of call number `call` of a layer."""

    layer: str
    call: int = 0
    tensor: int = 0


class LayerCall(NamedTuple):
    """One call of a layer. Its arguments hold a `Ref` for each tensor."""

    spec: Spec
    args: list[Any]
    kwargs: Json


@dataclass
class Topology:
    """The inside of a model.

    Attributes:
        layers: In Keras's order, by which its weights are stored.
        nodes: By layer name and number of the call, each after those that it reads.
        inputs, outputs: By the name that Keras's users know them by.
        shapes: Of one example, by the name of the input.
    """

    layers: list[Spec] = field(default_factory=list)
    nodes: dict[tuple[str, int], LayerCall] = field(default_factory=dict)
    inputs: dict[str, Ref] = field(default_factory=dict)
    outputs: dict[str, Ref] = field(default_factory=dict)
    shapes: dict[str, KerasShape | None] = field(default_factory=dict)


@dataclass(eq=False)
class Spec:
    """A layer, an operation or a model, in the terms of today's Keras.

    Attributes:
        saved_as: The class that the file names.
        is_foreign: Whether the file says that the class is not Keras's own.
        wrapped: The layers inside a wrapper, by the attribute under which Keras keeps their weights.
        weights: By name, once they have been found.
        paths: Where the file has each, if it goes by paths.
    """

    kind: str
    saved_as: str
    name: str
    config: Json
    is_foreign: bool = False
    wrapped: dict[str, Spec] = field(default_factory=dict)
    topology: Topology | None = None
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)

    @property
    def batch_size(self) -> int | None:
        """That of an input, if it is fixed."""
        shapes = (get(self.config, key, KerasShape, None) for key in ("batch_shape", "batch_input_shape"))
        return next((shape[0] for shape in shapes if shape), None)

    @property
    def title(self) -> str:
        return f"Layer {self.name!r} ({self.saved_as})"

    @property
    def children(self) -> list[Spec]:
        return self.topology.layers if self.topology else list(self.wrapped.values())

    def walk(self) -> Iterator[Spec]:
        """This and all that is inside it, in Keras's order, with a shared layer once."""
        seen, pending = set(), [self]
        while pending:
            if (spec := pending.pop()) not in seen:
                seen.add(spec)
                yield spec
                pending.extend(reversed(spec.children))


def refs_in(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    for child in children_of(value):
        yield from refs_in(child)


def with_refs(value: Any, replacement: Any) -> Any:
    """Arguments in which `replacement(ref)` stands for each `Ref`."""
    if isinstance(value, dict):
        return {key: with_refs(item, replacement) for key, item in value.items()}
    if isinstance(value, list):
        return [with_refs(item, replacement) for item in value]
    return replacement(value) if isinstance(value, Ref) else value


def decoded(value: Any) -> Any:
    """A JSON value with Keras's tagged objects as what they stand for. Tuples become lists."""
    if isinstance(value, list):
        return [decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get("class_name"):
        case "__keras_tensor__":
            return Ref(*get(get(value, "config"), "keras_history", tuple[str, int, int]))
        case "__tuple__":
            return decoded(get(value, "items", list) if "items" in value else get(get(value, "config"), "value", list))
        case "__numpy__" | "__tensor__":
            return get(get(value, "config"), "value")
        case "__slice__":
            return slice(*(get(get(value, "config"), key, int, None) for key in ("start", "stop", "step")))
        case "__ellipsis__":
            return ...
    return {key: decoded(item) for key, item in value.items()}


def as_array(value: Any) -> np.ndarray:
    """A number, or nested lists of them."""
    array = construct(np.array, {"object": value})
    if array.dtype.kind not in "fiub" or not array.size:
        raise FormatError(f"Expected numbers, but got {value!r:.60}.")
    return array.astype(np.float64)


class SpecReader:
    """Reads the configuration of one file."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.count = limits, 0
        self.shared: dict[int, Spec] = {}

    def read(self, source: Any) -> Spec:
        saved_as, identity = get(source, "class_name", str), get(source, "shared_object_id", int, None)
        self.count += 1
        self.limits.check("vertices", "The number of layers", self.count)
        if identity in self.shared:
            return self.shared[identity]
        stated = get(source, "config", dict | list)
        config = {"layers": stated} if isinstance(stated, list) else stated
        name = get(config, "name", str, None) or get(source, "name", str, saved_as.lower())
        module = get(source, "module", str, "keras")
        spec = Spec(saved_as, saved_as, name, {}, is_foreign=not _KERAS_MODULE.match(module))
        with located(spec.title):
            if saved_as == "Sequential":
                spec.topology = self._sequential(
                    config, get(get(source, "build_config", dict, {}), "input_shape", Any, None)
                )
            elif "input_layers" in config:
                spec.topology = self._functional(config)
            else:
                # Keras 3 leaves the module out of an .h5 file, but only a layer can be trainable.
                is_bare = "trainable" not in config and any(
                    isinstance(n, dict) for n in source.get("inbound_nodes", ())
                )
                kind = f"ops.{saved_as}" if is_bare or re.match(r"keras(\.src)?\.ops\b", module) else saved_as
                spec.kind, spec.config = upgraded(kind, decoded({k: v for k, v in config.items() if k != "layers"}))
                spec.wrapped = self._wrapped(saved_as, config)
        if spec.topology:
            spec.kind, spec.config = "Model", {"trainable": get(config, "trainable", bool, True)}
        if identity is not None:
            self.shared[identity] = spec
        return spec

    def _wrapped(self, kind: str, config: Json) -> dict[str, Spec]:
        if kind == "TimeDistributed":
            return {"layer": self.read(get(config, "layer"))}
        if kind != "Bidirectional":
            return {}
        forward = self.read(get(config, "layer"))
        if config.get("backward_layer"):
            return {"forward_layer": forward, "backward_layer": self.read(config["backward_layer"])}
        turned = forward.config | {"go_backwards": not forward.config.get("go_backwards")}
        backward = Spec(forward.kind, forward.saved_as, f"backward_{forward.name}", turned, forward.is_foreign)
        return {"forward_layer": forward, "backward_layer": backward}

    def _sequential(self, config: Json, built_for: Any) -> Topology:
        topology, by_name = Topology(), dict[str, Spec]()
        last = self._chain(topology, by_name, Counter(), config, config.get("build_input_shape") or built_for)
        topology.layers = list(by_name.values())
        topology.outputs = {last.layer: last}
        return topology

    def _chain(
        self, topology: Topology, by_name: dict[str, Spec], calls: Counter[str], config: Json, built_for: Any
    ) -> Ref:
        """Add the layers of a `Sequential`. In Keras 1, the first may be a `Merge` of others."""
        if not (sources := get(config, "layers", list[dict])):
            raise FormatError("It has no layers.")
        given: Any = None
        for source in sources:
            spec = self.read(source)
            spec = by_name.get(spec.name, spec)
            if given is None and spec.saved_as == "Merge":
                branches = get(source["config"], "layers", list[dict])
                if any(branch.get("class_name") != "Sequential" for branch in branches):
                    raise UnsupportedError("A Sequential that starts with a Merge can merge Sequential models only.")
                given = [self._chain(topology, by_name, calls, {"layers": b.get("config")}, None) for b in branches]
            elif given is None:
                given = Ref(spec.name if spec.kind == "InputLayer" else f"{spec.name}_input")
                topology.inputs[given.layer] = given
                topology.shapes[given.layer] = _stated_shape(spec) or _example({"shape": decoded(built_for)}, "shape")
            by_name.setdefault(spec.name, spec)
            if spec.kind != "InputLayer":
                call = calls[spec.name]
                calls[spec.name] += 1
                topology.nodes[spec.name, call], given = LayerCall(spec, [given], {}), Ref(spec.name, call)
        return given

    def _functional(self, config: Json) -> Topology:
        topology, nodes, is_recent = Topology(), {}, False
        by_name: dict[str, Spec] = {}
        for source in get(config, "layers", list[dict]):
            spec = self.read(source)
            by_name[name := get(source, "name", str, spec.name)] = spec
            for call, stated in enumerate(get(source, "inbound_nodes", list[dict | list], [])):
                is_recent |= isinstance(stated, dict)
                with located(spec.title):
                    nodes[name, call] = LayerCall(spec, *_arguments(stated))
                self.limits.check("vertices", "The number of calls of layers", len(nodes))
        topology.layers = list(by_name.values())
        inputs, outputs = (
            _named_refs(get(config, key, dict | list), self.limits) for key in ("input_layers", "output_layers")
        )
        for name, ref in inputs.items():
            if ref.layer not in by_name:
                raise FormatError(f"It has no input layer {ref.layer!r}.")
            topology.inputs[name], topology.shapes[name] = Ref(ref.layer), _stated_shape(by_name[ref.layer])

        # Some releases count the making of a nested model as its first call.
        inner = [ref for node in nodes.values() for ref in refs_in([node.args, node.kwargs])]
        witnesses = inner if is_recent else [*inner, *outputs.values()]
        early = {ref.layer for ref in witnesses if ref.call and (ref.layer, ref.call) not in nodes}
        models = {name for name, spec in by_name.items() if spec.topology and spec.saved_as != "Sequential"}

        def counted(ref: Ref, shifted: set[str] = early) -> Ref:
            return ref._replace(call=ref.call - (ref.layer in shifted))

        nodes = {
            key: LayerCall(n.spec, with_refs(n.args, counted), with_refs(n.kwargs, counted)) for key, n in nodes.items()
        }
        topology.outputs = {name: counted(ref, models if is_recent else early) for name, ref in outputs.items()}
        needs = {key: [ref[:2] for ref in refs_in([node.args, node.kwargs])] for key, node in nodes.items()}
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise FormatError(f"Its layers form a cycle: {[name for name, _ in error.args[1]]}.") from None
        topology.nodes = {key: nodes[key] for key in order if key in nodes}
        return topology


def _example(config: Json, key: str) -> KerasShape | None:
    return shape[1:] if (shape := get(config, key, KerasShape, None)) else None


def _stated_shape(spec: Spec) -> KerasShape | None:
    """The input's shape as the first layer of a model has it, or the first one inside that."""
    if spec.topology:
        return next(iter(spec.topology.shapes.values()), None)
    for part in (spec, *spec.wrapped.values()):
        for key in ("batch_shape", "batch_input_shape"):
            if (shape := _example(part.config, key)) is not None:
                return shape
    return None


def _is_ref(value: Any) -> bool:
    return isinstance(value, list) and [type(item) for item in value[:3]] == [str, int, int]


def _older(value: Any) -> Any:
    """Arguments as Keras 1 and 2 write them, with a list for a tensor."""
    if _is_ref(value):
        return value[2] if value[0] == _CONSTANT else Ref(*value[:3])
    if isinstance(value, list) and value[:1] == [_CONSTANT] and len(value) > 2:
        return value[2]
    if isinstance(value, dict):
        return {key: _older(item) for key, item in value.items()}
    return [_older(item) for item in value] if isinstance(value, list) else value


def _arguments(node: Json | list[Any]) -> tuple[list[Any], Json]:
    if isinstance(node, dict):
        return decoded(get(node, "args", list)), {k: decoded(v) for k, v in get(node, "kwargs", dict, {}).items()}
    entries = decoded([node] if node and isinstance(node[0], str) else node)
    if not entries or not all(isinstance(entry, list) for entry in entries):
        raise FormatError(f"Expected a list of its inputs, but got {node!r:.60}.")
    tensors = [_older(entry) for entry in entries]
    kwargs = entries[0][3] if len(entries[0]) > 3 and isinstance(entries[0][3], dict) else {}
    return [tensors[0] if len(tensors) == 1 else tensors], _older(kwargs)


def _named_refs(structure: Any, limits: Limits) -> dict[str, Ref]:
    """A model's inputs or outputs in Keras's order. They are named by the keys of a dict, or else by their layers."""

    def flat(value: Any, key: str | None) -> Iterator[tuple[str, Ref]]:
        if _is_ref(value):
            yield key or value[0], Ref(*value[:3])
        elif isinstance(value, dict | list):
            for name, item in sorted(value.items()) if isinstance(value, dict) else ((None, item) for item in value):
                yield from flat(item, name)
        else:
            raise FormatError(f"Expected a layer's name and two numbers, but got {value!r:.60}.")

    named: dict[str, Ref] = {}
    repeats: Counter[str] = Counter()
    for name, ref in flat(decoded(structure), None):
        named[unused(name, named, repeats[name])] = ref
        repeats[name] += 1
        limits.check("vertices", "The number of inputs or outputs", len(named))
    return named


def unused(name: str, taken: Any, first: int = 0) -> str:
    """`name`, with a number after it if it is taken. Those below `first` are known to be."""
    candidates = (f"{name}_{number}" if number else name for number in range(first, first + len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)

"""Follows a Keras model from its inputs to its outputs, and builds the network."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.errors import FlatgradError, FormatError, UnsupportedError
from flatgrad.formats.dl4j.schema import Json, located
from flatgrad.formats.importing.assembly import build, fused, loss_layer, needed, suited, with_loss
from flatgrad.formats.importing.graph_builder import (
    GraphBuilder,
    PendingVertex,
    SymbolicTensor,
    channels_first,
    channels_last,
)
from flatgrad.formats.keras import basic, sequences, spatial  # noqa: F401
from flatgrad.formats.keras.call_context import CONVERTERS, CallContext, Import, Seen
from flatgrad.formats.keras.compiled import optimizer_settings, output_loss
from flatgrad.formats.keras.files import Saved, read_saved
from flatgrad.formats.keras.legacy import KERAS_1
from flatgrad.formats.keras.operations import operation_name
from flatgrad.formats.keras.specs import Ref, Spec, SpecReader, Topology, refs_in, unused, with_refs
from flatgrad.formats.keras.weights import attach
from flatgrad.formats.streams import Readable, name_of
from flatgrad.functions.activations import Identity, as_activation
from flatgrad.layers.base import Layer, Vertex
from flatgrad.layers.dense import Dense
from flatgrad.layers.vertices.basic import Scale
from flatgrad.network.network import Network

_MASK_ARGUMENTS = ("mask", "query_mask", "value_mask", "key_mask")
_MASK_OPERATIONS = {
    f"ops.{name}"
    for name in ("NotEqual", "Any", "All", "LogicalOr", "LogicalAnd", "ZerosLike", "OnesLike", "BroadcastTo")
}


def convert(
    source: Readable, weights: Any, custom: Mapping[str, Any], loss: Any, shape: Any, limits: Limits, options: Json
) -> Network:
    saved = read_saved(source, weights, limits)
    with located(f"Cannot read {name_of(source)}"):
        return convert_saved(saved, custom, loss, shape, limits, options)


def convert_saved(
    saved: Saved, custom: Mapping[str, Any], loss: Any, shape: Any, limits: Limits, options: Json
) -> Network:
    assert saved.weights is not None
    with _odd_settings():
        model = SpecReader(limits).read(saved.model)
        if model.topology is None:
            raise UnsupportedError(
                f"The model is of the class {model.saved_as}, whose layers are connected in Python code. "
                "Save a Sequential or functional model."
            )
        specs = list(model.walk())
        for spec in specs:
            _require_known(spec, custom)
        attach(model, saved.weights, lambda spec: _replacement(spec, custom) is not None)
        _check_unfolded(model, limits, {})
        shapes = _input_shapes(model.topology, shape)
        is_first = [spec.config["data_format"] == "channels_first" for spec in specs if spec.config.get("data_format")]
        is_keras_1 = any(spec.config.get(KERAS_1) for spec in specs)
        file = Import(
            GraphBuilder(list(shapes), may_transpose=True),
            custom,
            limits,
            version=saved.version,
            major=int(saved.version[0])
            if saved.version[:1].isdecimal()
            else 3 - ("batch_shape" not in str(saved.model)),
            is_theano=saved.backend == "theano" or (is_keras_1 and not saved.backend and any(is_first)),
            is_last=not (is_first and is_first[0]),
            scalars={name for name, sizes in shapes.items() if not sizes},
        )
        return _network(file, model, shapes, saved.training or {}, loss, options)


@contextmanager
def _odd_settings() -> Iterator[None]:
    """A configuration is free-form JSON, so any value may be of any type."""
    try:
        with np.errstate(all="ignore"):
            yield
    except FlatgradError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"Its settings, weights and inputs do not fit together ({error!r:.200}).") from error


def _check_unfolded(spec: Spec, limits: Limits, known: dict[Spec, tuple[int, int]]) -> tuple[int, int]:
    """The calls and weights in one call of `spec`. Each call is converted anew, so nested, shared models multiply."""
    if spec not in known:
        inner = [node.spec for node in spec.topology.nodes.values()] if spec.topology else spec.children
        parts = [_check_unfolded(part, limits, known) for part in inner]
        calls = 1 + sum(calls for calls, _ in parts)
        weights = sum(array.size for array in spec.weights.values()) + sum(weights for _, weights in parts)
        limits.check("vertices", f"{spec.title}: the number of calls of layers in it", calls - 1)
        limits.check("parameters", f"{spec.title}: the number of weights over all calls in it", weights)
        known[spec] = calls, weights
    return known[spec]


def _replacement(spec: Spec, custom: Mapping[str, Any]) -> Any:
    return custom.get(spec.name, custom.get(spec.saved_as))


def _converter(spec: Spec) -> Any:
    return CONVERTERS.get(operation_name(spec.kind) if spec.kind.startswith(("ops.", "tf.")) else spec.kind)


def _require_known(spec: Spec, custom: Mapping[str, Any]) -> None:
    # Older files do not say whose a class is, and many users have called theirs Attention.
    is_foreign = spec.is_foreign or (spec.kind == "Attention" and "use_scale" not in spec.config)
    if not (
        spec.topology
        or spec.kind in _MASK_OPERATIONS
        or _replacement(spec, custom) is not None
        or (_converter(spec) and not is_foreign)
    ):
        reason = (
            "holds Python code, which is never run"
            if spec.kind == "Lambda"
            else "is a custom layer, or one that is not supported"
        )
        raise UnsupportedError(
            f"{spec.title} {reason}. Supply a layer for it, as in custom={{{spec.name!r}: flatgrad.Scale(2)}}."
        )


def _input_shapes(topology: Topology, given: Any) -> dict[str, Any]:
    named = given if isinstance(given, Mapping) else {} if given is None else dict.fromkeys(topology.shapes, given)
    shapes = {name: named.get(name, shape) for name, shape in topology.shapes.items()}
    if None in shapes.values():
        raise FormatError("It does not tell the shape of its input. Give one example's as input_shape=.")
    return {name: (shape,) if isinstance(shape, int) else tuple(shape) for name, shape in shapes.items()}


class _Walk:
    def __init__(self, file: Import) -> None:
        self.file, self.is_frozen = file, False

    def model(self, topology: Topology, inputs: list[Seen]) -> list[Seen]:
        values = {ref[:2]: [x] for ref, x in zip(topology.inputs.values(), inputs, strict=True)}

        def value(ref: Ref) -> Seen:
            return values[ref[:2]][ref.tensor]

        for key, (spec, args, kwargs) in topology.nodes.items():
            # Masks follow their tensors here, so the operations that Keras 3 records for them are not needed.
            kwargs = {name: item for name, item in kwargs.items() if name not in (*_MASK_ARGUMENTS, "training")}
            if spec.kind not in _MASK_OPERATIONS and all(ref[:2] in values for ref in refs_in([args, kwargs])):
                values[key] = self.call(spec, with_refs(args, value), with_refs(kwargs, value))
        if missing := [ref.layer for ref in topology.outputs.values() if ref[:2] not in values]:
            raise UnsupportedError(f"The output {missing[0]!r} depends on a comparison, or on a layer that is missing.")
        return list(map(value, topology.outputs.values()))

    def call(self, spec: Spec, args: list[Any], kwargs: Json) -> list[Seen]:
        outer, self.is_frozen = self.is_frozen, self.is_frozen or spec.config.get("trainable") is False
        with located(spec.title), _odd_settings():
            self.file.draft.begin(spec.name.replace("/", "_"), spec, is_frozen=self.is_frozen)
            site = CallContext(self.file, spec, self.call)
            if (replacement := _replacement(spec, self.file.custom)) is not None:
                result: Any = _custom(site, replacement, _tensors([args, kwargs]))
            elif spec.topology:
                result = self.model(spec.topology, _tensors([args, kwargs]))
            else:
                result = _converter(spec)(site, *args, **kwargs)
        self.is_frozen = outer
        return (
            [Seen(result)] if isinstance(result, SymbolicTensor) else [result] if isinstance(result, Seen) else result
        )


def _tensors(value: Any) -> list[Seen]:
    if isinstance(value, Seen):
        return [value]
    parts = (
        [value[key] for key in sorted(value)] if isinstance(value, dict) else value if isinstance(value, list) else []
    )
    return [tensor for part in parts for tensor in _tensors(part)]


def _custom(site: CallContext, replacement: Any, inputs: list[Seen]) -> Seen:
    made = (
        replacement
        if isinstance(replacement, Vertex)
        else replacement(site.spec.config, list(site.spec.weights.values()))
    )
    vertex, weights = made if isinstance(made, tuple) else (made, {})
    wires = [site.laid(x.wire, first=not site.file.is_last) for x in inputs]
    shapes = [wire.shape for wire in wires]
    if isinstance(vertex, Layer) and site.spec.weights and not weights:
        weights = {spec.key: w for spec, w in zip(vertex.param_specs(*shapes), site.spec.weights.values(), strict=True)}
    axes = (channels_last if site.file.is_last else channels_first)(len(vertex.output_shape(*shapes)))
    y = site.add(vertex, *wires, axes=axes, **weights)
    return Seen(y, inputs[0].mask if y.shape[1:] == shapes[0][1:] else None)


def _network(file: Import, model: Spec, shapes: dict[str, Any], training: Json, loss: Any, options: Json) -> Network:
    assert model.topology is not None
    order, walk, draft = channels_last if file.is_last else channels_first, _Walk(file), file.draft
    shapes = {name: shape or (1,) for name, shape in shapes.items()}
    inputs = [
        Seen(SymbolicTensor(name, (*s[-1:], *s[:-1]) if file.is_last else s, order(len(s))))
        for name, s in shapes.items()
    ]
    site, ends = CallContext(file, model, walk.call), list[str]()
    for y in walk.model(model.topology, inputs):
        draft.begin("output")
        wire = site.like(y.wire, order(len(y.wire.shape)))
        ends.append((site.add(Scale(1), wire) if wire.name in shapes or wire.name in ends else wire).name)
        if y.mask:
            file.notices.add("the loss counts masked steps too, unless you give label_mask")
    entries, ends = fused(needed(draft.entries, ends), ends)
    entries, outputs = _with_losses(file, entries, dict(zip(model.topology.outputs, ends, strict=True)), training, loss)
    net = build(
        shapes, entries, outputs, optimizer_settings(file, training) | options | {"channels_last": file.is_last}
    )
    if loss is None and "loss" not in training:
        net.engine.validator.loss_is_assumed = True
    if file.notices:
        net.fit_notice = f"This model trains differently than in Keras: {'; '.join(sorted(file.notices))}."
    return net


def _with_losses(
    file: Import, entries: dict[str, PendingVertex], ends: dict[str, str], training: Json, given: Any
) -> tuple[dict[str, PendingVertex], list[str]]:
    """Each output gets Keras's name for it, and its loss."""
    read = {source for entry in entries.values() for source in entry.sources}
    for number, (name, end) in enumerate(list(ends.items())):
        entry = entries[end]
        activation = as_activation(getattr(entry.vertex, "activation", Identity()))
        loss = given or output_loss(file, training, name, number, activation, entry.shape)
        if loss is not None and isinstance(entry.vertex, Dense) and end not in read:
            entries[end] = with_loss(entry, loss)
        elif loss is not None and len(entry.shape) <= 4:
            ends[name] = unused(f"{end}_loss", entries)
            entries[ends[name]] = PendingVertex(
                loss_layer(len(entry.shape))("identity", suited(loss, activation)), (end,), entry.shape
            )
    renamed = {end: name for name, end in ends.items() if end != name and name not in file.draft.inputs}
    renamed |= {
        name: unused(f"{name}_value", entries) for name in renamed.values() if name in entries and name not in renamed
    }
    for entry in entries.values():
        entry.sources = tuple(renamed.get(source, source) for source in entry.sources)
    return {renamed.get(name, name): entry for name, entry in entries.items()}, [
        renamed.get(end, end) for end in ends.values()
    ]

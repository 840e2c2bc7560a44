"""Builds the network for a Keras model: its layers, its losses, and its optimizer where that stopped."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from flatgrad.core.limits import Limits
from flatgrad.core.params import ParamSpec
from flatgrad.errors import FormatError, UnsupportedError
from flatgrad.formats.dl4j.absent import Absent, lacking
from flatgrad.formats.dl4j.schema import Json, located
from flatgrad.formats.importing.assembly import build, fused, loss_layer, needed, suited, with_loss
from flatgrad.formats.importing.graph_builder import (
    GraphBuilder,
    PendingVertex,
    SymbolicTensor,
    channels_first,
    channels_last,
)
from flatgrad.formats.keras import losses, variables
from flatgrad.formats.keras.call_context import CallContext, Import, Seen
from flatgrad.formats.keras.files import Saved
from flatgrad.formats.keras.legacy import KERAS_1
from flatgrad.formats.keras.optimizers import Optimizer, OptimizerState, compiled_optimizer, saved_state
from flatgrad.formats.keras.specs import KerasShape, Spec, SpecReader, Topology, unused
from flatgrad.formats.keras.variables import Origins, WeightOrigin
from flatgrad.formats.keras.walk import Walk, odd_settings, replacement_for, require_supported
from flatgrad.formats.keras.weights import attach
from flatgrad.functions.activations import Identity, Softmax, as_activation
from flatgrad.functions.losses import usual_loss
from flatgrad.layers.activity import WithLabelMask
from flatgrad.layers.base import Layer
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.dense import ActivationLayer, Dense
from flatgrad.layers.modes import FixedMode
from flatgrad.layers.spatial.random_changes import RandomChange
from flatgrad.layers.vertices.basic import Scale
from flatgrad.network.network import Network

Entries = dict[str, PendingVertex]

_NOISES = ("dropout", "recurrent_dropout", "attention_dropout")


def convert_saved(
    saved: Saved, custom: Mapping[str, Any], loss: Any, shape: Any, limits: Limits, options: Json
) -> Network:
    with odd_settings():
        return Conversion(saved, custom, loss, shape, limits).network(options)


class Conversion:
    """A model with its weights, checked for all that would change its predictions."""

    def __init__(self, saved: Saved, custom: Mapping[str, Any], loss: Any, shape: Any, limits: Limits) -> None:
        assert saved.weights is not None
        self.saved, self.stored, self.loss = saved, saved.weights, loss
        self.model = model = SpecReader(limits).read(saved.model)
        if model.topology is None:
            raise UnsupportedError(
                f"The model is of the class {model.saved_as}, whose layers are connected in Python code. "
                "Save a Sequential or functional model."
            )
        self.topology, specs = model.topology, list(model.walk())
        for spec in specs:
            require_supported(spec, custom)
        guessed = 3 if "batch_shape" in str(saved.model) else 2
        release = tuple(map(int, re.findall(r"\d{1,4}", saved.version)[:2])) or (guessed,)
        attach(model, saved.weights, lambda spec: replacement_for(spec, custom) is not None, release[0])
        _check_unfolded(model, limits, {})
        self.shapes = _input_shapes(model.topology, shape)
        is_first = [spec.config["data_format"] == "channels_first" for spec in specs if spec.config.get("data_format")]
        self.is_keras_1 = any(spec.config.get(KERAS_1) for spec in specs)
        inputs = [spec for spec in model.children if spec.kind == "InputLayer"]
        self.file = Import(
            GraphBuilder([], may_transpose=True),
            custom,
            limits,
            saved.training or {},
            version=saved.version,
            release=release,
            is_theano=saved.backend == "theano" or (self.is_keras_1 and not saved.backend and any(is_first)),
            is_last=not (is_first and is_first[0]),
            scalars={name for name, sizes in self.shapes.items() if not sizes},
            integers={
                name
                for name, ref in model.topology.inputs.items()
                if any(spec.name == ref.layer and "int" in str(spec.config.get("dtype")) for spec in inputs)
            },
            batch_size=next((size for spec in specs if (size := spec.batch_size)), None),
            frozen=_frozen(model, is_inherited=release < (3,)),
            stepped={spec.wrapped["layer"] for spec in specs if spec.kind == "TimeDistributed"},
        )

    # The vertices

    def vertices(self) -> tuple[Entries, list[str]]:
        """With the weights that the model has now. Each call gives the same names, those of the outputs among them."""
        shapes = {name: shape or (1,) for name, shape in self.shapes.items()}
        file = replace(self.file, builder=GraphBuilder(list(shapes), may_transpose=True), calls={})
        order, walk, builder = channels_last if file.is_last else channels_first, Walk(file), file.builder
        inputs = [
            Seen(SymbolicTensor(name, (*s[-1:], *s[:-1]) if file.is_last else s, order(len(s))))
            for name, s in shapes.items()
        ]
        context, ends, masks = CallContext(file, self.model, walk.call, None), list[str](), list[str | None]()
        for y in walk.model(self.topology, inputs):
            builder.begin("output")
            tensor = context.like(y.tensor, order(len(y.tensor.shape)))
            ends.append(
                (context.add(Scale(1), tensor) if tensor.name in shapes or tensor.name in ends else tensor).name
            )
            masks.append(y.mask.name if y.mask else None)
        kept = [*ends, *filter(None, masks)]
        entries, kept = fused(needed(builder.entries, kept), kept)
        named = dict(zip(self.topology.outputs, kept, strict=False))
        self._add_losses(entries, named, masks)
        for name, (spec, mode) in file.calls.items():
            if name in entries:
                with located(spec.title):
                    entries[name] = _in_mode(entries[name], mode)
        return _named_as_in_keras(needed(entries, list(named.values())), named, list(shapes))

    def _add_losses(self, entries: Entries, ends: dict[str, str], masks: list[str | None]) -> None:
        """An output whose loss is a layer of its own then ends there."""
        read, training = {source for entry in entries.values() for source in entry.sources}, self.file.training
        for number, ((name, end), mask) in enumerate(zip(list(ends.items()), masks, strict=True)):
            entry = entries[end]
            activation = as_activation(getattr(entry.vertex, "activation", Identity()))
            if len(entry.shape) > 4 or entry.shape[0] is None:
                continue
            is_softmax = entry.vertex == ActivationLayer(Softmax())
            is_own = end not in read and (isinstance(entry.vertex, Dense) or is_softmax)
            if self.loss is not None or "loss" not in training:
                settings = {"loss": suited(self.loss or usual_loss(activation), activation)}
            elif given := losses.compiled_loss(training, name, number):
                seen = activation if is_own or activation != Softmax() else Identity()
                settings = losses.head_settings(self.file, given, seen, entry.shape, mask is not None)
            else:
                continue
            settings["loss_weight"] = losses.loss_weight(training, name, number)
            if is_own and not is_softmax:
                head = with_loss(entry, "mse")
            else:
                layer = loss_layer(len(entry.shape))(activation if is_own else "identity", "mse")
                head = replace(entry, vertex=layer) if is_own else PendingVertex(layer, (end,), entry.shape)
            head.vertex = replace(head.vertex, **settings)
            if mask and self.file.is_last:
                head.vertex, head.sources = WithLabelMask(head.vertex), (*head.sources, mask)  # type: ignore[arg-type]
            ends[name] = end if is_own else unused(f"{end}_loss", entries)
            entries[ends[name]] = head

    @cached_property
    def origins(self) -> Origins:
        return variables.find_origins(self.model, lambda: self.vertices()[0])

    # Training

    def network(self, options: Json) -> Network:
        entries, outputs = self.vertices()
        has_settings = variables.has_settings_per_weight(self.model)
        for name, entry in entries.items():
            if entry.specs and not entry.is_frozen:
                origins = {spec: self.origins.get((name, spec.key)) for spec in entry.specs if has_settings}
                _add_weight_settings(name, entry, {spec: origin for spec, origin in origins.items() if origin})
        optimizer, state = compiled_optimizer(self.file), None
        if "updater" not in options:
            optimizer, state = self._resumed(optimizer)
        settings = optimizer.settings | ({"iteration": state.iteration} if state else {}) | options
        shapes = {name: shape or (1,) for name, shape in self.shapes.items()}
        net = build(shapes, entries, outputs, settings | {"channels_last": self.file.is_last})
        if state and "updater_state" not in options:
            self._put_state(net, optimizer, state)
        if self.loss is None and "loss" not in self.file.training:
            net.engine.validator.loss_is_assumed = True
        return net

    @cached_property
    def _trained(self) -> list[variables.KerasWeight]:
        return variables.trained_variables(self.model, self.file.frozen.__contains__)

    def _resumed(self, optimizer: Optimizer) -> tuple[Optimizer, OptimizerState | None]:
        """An optimizer that cannot go on where it stopped refuses."""
        rule, shapes = optimizer.settings.get("updater"), [variable.values.shape for variable in self._trained]
        if isinstance(rule, Absent) or any(variable.spec.config.get("lora_rank") for variable in self._trained):
            return optimizer, None
        if self.saved.trained_shapes not in (None, shapes):
            return optimizer.refusing("Some weights are not as trainable as their layer, and would train here."), None
        if rule is None:
            return optimizer, None
        if rule.asks_for("norm") and any(variable.spec.config.get("reset_after") for variable in self._trained):
            return optimizer.refusing("It takes one norm of the two biases of a GRU."), None
        state = saved_state(optimizer, self.stored.optimizer, shapes)
        if self.is_keras_1 and (state is None or state.slots):
            return optimizer.refusing("Keras 1 does not tell which weights its state is for."), None
        if state is None:
            why = "Its state is for other weights than those that train, as after freezing without another compile."
            return optimizer.refusing(why), None
        return optimizer, state

    def _put_state(self, net: Network, optimizer: Optimizer, state: OptimizerState) -> None:
        net.updater.state[...] = optimizer.start
        if state.slots:
            slots = dict(zip(self._trained, state.slots, strict=True))
            for node in net.graph.nodes.values():
                name = getattr(node.vertex, "name", None) or node.name
                for param in node.params:
                    origin = self.origins.get((name, param.spec.key))
                    arrays = slots.get(origin.variable, ()) if origin else ()
                    for view, array in zip(net.updater.state_of(param.key).values(), arrays, strict=False):
                        assert origin is not None
                        view[...] = net.engine.state.backend.vector(
                            array.ravel()[origin.of(param.spec)].astype(net.dtype)
                        )
        net.updater.ages = dict.fromkeys(net.updater.ages, state.iteration)


def _add_weight_settings(name: str, entry: PendingVertex, origins: Mapping[ParamSpec, WeightOrigin]) -> None:
    """What we lack becomes a constraint that refuses, so it is no obstacle once the layer is frozen or replaced."""
    assert isinstance(entry.vertex, Layer)
    assert isinstance(entry.part, Spec)
    try:
        if entry.part.config.get("lora_rank"):
            raise UnsupportedError("Its lora_rank is not supported: all of its kernel would train, from fresh state.")
        settings = variables.weight_settings(origins)
    except UnsupportedError as error:
        reason = (
            f"The model predicts, but cannot train as in Keras. {entry.part.title}: {error} Freeze or replace it "
            f"with Transfer, or train it plainly: Transfer(net).configure({name!r}, constraints=()).build()."
        )
        settings = {"constraints": [lacking("constraint", entry.part.name, reason)]}
    entry.vertex = entry.vertex.with_core(**settings) if settings else entry.vertex


def _in_mode(entry: PendingVertex, mode: bool | None) -> PendingVertex:
    """As Keras runs a layer that is called with this `training`. Freezing stops its statistics, but not its noise."""
    if not isinstance(layer := entry.vertex, Layer):
        return entry
    if isinstance(layer.core, BatchNormalization):
        if mode and not entry.is_frozen:
            raise UnsupportedError("With training=True, what it predicts for an example depends on the whole batch.")
        return entry if mode is None or entry.is_frozen else replace(entry, vertex=FixedMode(layer, False))
    has_noise = isinstance(layer, RandomChange) or any(getattr(layer.core, name, None) for name in _NOISES)
    if not has_noise or (entry.is_frozen and mode is False):
        return entry
    if entry.is_frozen:
        entry = replace(entry, is_frozen=False, frozen_keys=tuple(spec.key for spec in entry.specs))
    return entry if mode is None else replace(entry, vertex=FixedMode(layer, mode))


def _frozen(model: Spec, *, is_inherited: bool) -> set[Spec]:
    """Keras 3 goes by each layer's own flag, so that part of a frozen base can train."""
    frozen: set[Spec] = set()
    for spec in model.walk():
        if spec.config.get("trainable") is False and spec not in frozen:
            frozen.update(spec.walk() if is_inherited or spec is model else [spec])
    return frozen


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


def _input_shapes(topology: Topology, given: Any) -> dict[str, KerasShape]:
    named = given if isinstance(given, Mapping) else {} if given is None else dict.fromkeys(topology.shapes, given)
    shapes: Json = {name: named.get(name, shape) for name, shape in topology.shapes.items()}
    if None in shapes.values():
        raise FormatError("It does not tell the shape of its input. Give one example's as input_shape=.")
    return {name: (shape,) if isinstance(shape, int) else tuple(shape) for name, shape in shapes.items()}


def _named_as_in_keras(entries: Entries, ends: Mapping[str, str], inputs: list[str]) -> tuple[Entries, list[str]]:
    """`ends` has the vertex of each output, by Keras's name for that."""
    renamed = {end: name for name, end in ends.items() if end != name and name not in inputs}
    renamed |= {
        name: unused(f"{name}_value", entries) for name in renamed.values() if name in entries and name not in renamed
    }
    for entry in entries.values():
        entry.sources = tuple(renamed.get(source, source) for source in entry.sources)
    outputs = [renamed.get(end, end) for end in ends.values()]
    return {renamed.get(name, name): entry for name, entry in entries.items()}, outputs

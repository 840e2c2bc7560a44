"""Transfer learning: a new network made from a trained one, with the weights and updater state of what is unchanged."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.core.params import Param
from flatgrad.data.normalizers import MultiNormalizer, Scaler
from flatgrad.errors import ConfigurationError
from flatgrad.graph.rewiring import Rewiring, WiredVertex
from flatgrad.graph.structure import Node, blaming
from flatgrad.layers.base import Layer, LayerSettings, Vertex, Wrapper
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.shared import sharing
from flatgrad.network.chain_and_graph import ComputationGraph, MultiLayerNetwork
from flatgrad.network.network import Network
from flatgrad.network.records import restore_metadata, stored_metadata
from flatgrad.updaters.schedules import Schedule
from flatgrad.updaters.shifting import has_run_out, starting_at

_SHARED_SETTINGS = [setting.name for setting in fields(LayerSettings)]


class Transfer:
    """Collects edits to a network, and builds the edited copy. The source is never changed.

    Layers go by their index or name in the source, so the order of the edits does not matter; two edits that
    contradict each other are an error. Every edit returns the `Transfer`:

        Transfer(net).freeze_through("features").replace(-1, Output(5)).configure(updater=Adam(1e-4)).build()
    """

    def __init__(self, net: Network) -> None:
        if not isinstance(net, MultiLayerNetwork | ComputationGraph):
            raise ConfigurationError(f"Transfer takes a network, but got {net!r}. Open a model file with load first.")
        self._source = net
        self._rewiring = Rewiring(net.graph)
        self._frozen: dict[str, bool] = {}
        self._shared_settings: dict[str, Any] = {}
        self._settings: dict[str, dict[str, Any]] = {name: {} for name in net.graph.nodes}

    # Settings

    def freeze(self, layer: int | str, *more: int | str) -> Self:
        """Keep these layers' parameters as they are in training. See `Frozen`."""
        return self._set_frozen((layer, *more), True)

    def freeze_through(self, layer: int | str) -> Self:
        """Freeze this layer and all that feed it in the source. New layers among them still train."""
        nodes = self._source.graph.nodes
        names = {self._source.vertex_name(layer)}
        for name in reversed(nodes):
            if name in names:
                names.update(source for source in nodes[name].inputs if source in nodes)
        return self.freeze(*names)

    def unfreeze(self, *layers: int | str) -> Self:
        """Let these frozen layers train again; with none given, all of them."""
        return self._set_frozen(layers or tuple(self._source.graph.nodes), False)

    def _set_frozen(self, layers: tuple[int | str, ...], frozen: bool) -> Self:
        for name in map(self._source.vertex_name, layers):
            _set_once(self._frozen, name, frozen, f"Whether layer {name!r} is frozen")
        return self

    def configure(self, *layers: int | str, **settings: Any) -> Self:
        """Change fields of these layers, such as `updater`, `l2` or `activation`. 0 turns a setting off.

        With no layers given, the settings replace those of the network and of all its layers. Settings for one layer,
        and those that a new layer brings, go before them. An `updater` is for the biases too, unless a `bias_updater`
        is also given. A schedule starts at its beginning when the new network starts to train.
        """
        if not layers:
            _check_fields("All layers together", settings, _SHARED_SETTINGS)
        for name in map(self._source.vertex_name, layers):
            core = self._source.graph.nodes[name].core
            _check_fields(f"Layer {name!r} ({type(core).__name__})", settings, [field.name for field in fields(core)])
        for edits in [self._settings[self._source.vertex_name(layer)] for layer in layers] or [self._shared_settings]:
            for key, value in settings.items():
                _set_once(edits, key, value, f"The setting {key!r}")
        return self

    def resize(self, layer: int | str, n_out: int) -> Self:
        """Give a layer another width. It starts afresh, and so do the layers whose parameters change shape with it."""
        return self.configure(layer, n_out=n_out)

    # Structure

    def replace(self, layer: int | str, new: Vertex, *inputs: str) -> Self:
        """Put a new layer with fresh weights in a layer's place. In a graph, it may take other `inputs`."""
        if inputs and not isinstance(self._source, ComputationGraph):
            raise ConfigurationError("Giving a layer other inputs needs a ComputationGraph. In a chain, use insert.")
        name = self._source.vertex_name(layer)
        _set_once(self._rewiring.replaced, name, (_checked(new), inputs), f"The replacement of layer {name!r}")
        return self

    def insert(self, *layers: Vertex, after: int | str | None = None, before: int | str | None = None) -> Self:
        """Put new layers, in a row, `after` a layer or input (for all that read it) or `before` a layer."""
        anchor = before if after is None else after
        if anchor is None or not layers or None not in (after, before):
            raise ConfigurationError("insert takes layers and one place, as in insert(Dense(10), after=0).")
        name = str(after) if after in self._source.graph.inputs else self._source.vertex_name(anchor)
        place = ("before" if after is None else "after", name)
        _set_once(self._rewiring.inserted, place, tuple(map(_checked, layers)), f"What goes {place[0]} {name!r}")
        return self

    def remove(self, layer: int | str, *more: int | str) -> Self:
        """Take layers out and close the gaps. What then feeds no output goes too."""
        self._rewiring.removed.update(map(self._source.vertex_name, (layer, *more)))
        return self

    def add(self, name: str, vertex: Vertex, *inputs: int | str) -> Self:
        """Add a vertex. If nothing reads it, it becomes an output. A chain thereby becomes a `ComputationGraph`."""
        source = self._source
        aliases = [layer.name for layer in source.layers] if isinstance(source, MultiLayerNetwork) else []
        if name in aliases:
            raise ConfigurationError(f"Two layers are named {name!r}. Rename the new one, or use replace.")
        sources = (
            each if isinstance(each, str) and each not in aliases else source.vertex_name(each) for each in inputs
        )
        _set_once(self._rewiring.added, name, (_checked(vertex), tuple(sources)), f"The new vertex {name!r}")
        return self

    # The result

    def build(self, **options: Any) -> Any:
        """The edited network, with the source's counters, normalizer and metadata. After `add`, it is a graph.

        Args:
            options: Network options to change, such as `seed`, `dtype`, `device`, `iteration` or `epoch`.
        """
        if wrong := [name for name in options if name in _SHARED_SETTINGS]:
            raise ConfigurationError(f"{wrong[0]} is a setting of the layers. Call configure({wrong[0]}=...) first.")
        source = self._source
        iteration = check_count("iteration", options.pop("iteration", source.iteration), 0)
        epoch = check_count("epoch", options.pop("epoch", source.epoch), 0)
        begun: Callable[[Any], Any] = partial(starting_at, iteration=iteration, epoch=epoch)
        shared = {name: begun(value) for name, value in _reaching_biases(self._shared_settings).items()}
        kept = {name: self._edited(node, shared, begun) for name, node in source.graph.nodes.items()}
        wiring, outputs = self._rewiring.with_new_vertices(begun).apply(kept)
        options = (
            source.options | self._inferred_settings() | shared | options | {"iteration": iteration, "epoch": epoch}
        )
        net: Network
        if isinstance(source, MultiLayerNetwork) and not self._rewiring.added:
            net = MultiLayerNetwork([vertex for vertex, _ in wiring.values()], source.input_shape, **options)
            names = [name for name, (vertex, _) in wiring.items() if isinstance(vertex, Layer)]
        else:
            inputs = {name: source.shape_of(name) for name in source.graph.inputs}
            new = {name: name for name in (*inputs, *wiring)}
            new |= _own_names(wiring) if isinstance(source, MultiLayerNetwork) else {}
            vertices = {new[name]: (vertex, *map(new.get, sources)) for name, (vertex, sources) in wiring.items()}
            order = None if self._rewiring.changes_connections else source.graph.order
            net = ComputationGraph(inputs, vertices, [new[name] for name in outputs], order=order, **options)
            former = {now: name for name, now in new.items()}
            names = [former.get(name, name) for name in net.graph.nodes]
        carried = {
            name: pairs
            for name, node in zip(names, net.graph.nodes.values(), strict=True)
            if self._rewiring.keeps(name) and (pairs := _kept_params(source.graph.nodes[name], node)) is not None
        }
        _carry_over(source, net, [pair for pairs in carried.values() for pair in pairs])
        for name, node in zip(names, net.graph.nodes.values(), strict=True):
            if name not in carried:
                _revive_rate(net, node)
        self._carry_attributes(net, [name if name in carried else None for name in outputs])
        return net

    def _edited(self, node: Node, shared: dict[str, Any], begun: Callable[[Any], Any]) -> Vertex:
        vertex, own = node.vertex, {name: begun(value) for name, value in self._settings[node.name].items()}
        with blaming(node.name, vertex):
            if own and not self._rewiring.keeps(node.name):
                raise ConfigurationError(f"It is replaced or removed, so {next(iter(own))} cannot be set on it.")
            if not isinstance(vertex, Layer):
                return replace(vertex, **own)
            if "updater" in own and "bias_updater" not in own | self._shared_settings:
                # Unset, it would be the network's, which goes before the layer's updater.
                inherited = shared.get("bias_updater", self._source.defaults.bias_updater)
                own["bias_updater"] = own["updater"] if inherited else None
            layer = vertex.with_core(**shared | own)
        if node.name not in self._frozen:
            return layer
        if not self._frozen[node.name]:
            return _unfrozen(layer)
        if isinstance(layer, Frozen):
            return layer
        return Frozen(replace(layer, preprocessor=None), name=layer.name, preprocessor=layer.preprocessor)

    def _inferred_settings(self) -> dict[str, Any]:
        """A model file states the updater layer by layer, but new layers should not fall back to plain descent."""
        rules = [group.settings.updater for group in self._source.graph.groups if group.params]
        return {"updater": rules[-1]} if self._source.defaults.updater is None and rules and all(rules) else {}

    def _carry_attributes(self, net: Network, outputs: list[str | None]) -> None:
        """`outputs` has the source's name for each output of `net`, or None for one that starts afresh."""
        source = self._source
        same_outputs = outputs == list(source.graph.outputs)
        net.normalizer, net.normalizes = copy.deepcopy(source.normalizer), source.normalizes
        net.engine.state.is_imported = source.engine.state.is_imported
        if not same_outputs:  # the scale of the old labels says nothing about new ones
            if isinstance(net.normalizer, MultiNormalizer):
                scalers = dict(zip(source.graph.outputs, net.normalizer.labels, strict=False))
                kept = [scalers.get(name) if name else None for name in outputs]
                net.normalizer.labels = kept if any(kept) else []
            elif isinstance(scaler := net.normalizer, Scaler) and not all(outputs):
                kept, scaler.labels = [scaler.labels if name else None for name in outputs], None
                if any(kept):
                    net.normalizer = MultiNormalizer([copy.deepcopy(scaler) for _ in net.graph.inputs], kept)
        outdated = ("training_curves",) if same_outputs else ("training_curves", "class_names")
        kept_entries = {key: value for key, value in stored_metadata(source.engine).items() if key not in outdated}
        restore_metadata(net.engine, copy.deepcopy(kept_entries))
        ports = {f"x/{name}": f"x/{name}" for name in net.graph.inputs}  # a new output has no label columns yet
        ports |= {f"y/{old}": f"y/{new}" for old, new in zip(outputs, net.graph.outputs, strict=True) if old}
        validator = net.engine.validator
        validator.column_names = {ports[port]: names for port, names in validator.column_names.items() if port in ports}


def _own_names(wiring: Mapping[str, WiredVertex]) -> dict[str, str]:
    """In a graph, a chain's layer goes by its `name`, unless that is taken or a `Shared` knows it by its index."""
    shared = {found.source for vertex, _ in wiring.values() if (found := sharing(vertex))}
    named = {index: getattr(vertex, "name", None) for index, (vertex, _) in wiring.items() if index.isdecimal()}
    taken = {*wiring, MultiLayerNetwork.INPUT}
    return {index: name for index, name in named.items() if name and name not in taken and index not in shared}


def _set_once(edits: dict[Any, Any], key: Any, value: Any, subject: str) -> None:
    if edits.setdefault(key, value) != value:
        raise ConfigurationError(f"{subject} is given twice, as {edits[key]!r} and as {value!r}. Keep one of them.")


def _reaching_biases(settings: dict[str, Any]) -> dict[str, Any]:
    return {"bias_updater": None} | settings if "updater" in settings else settings


def _checked(vertex: Vertex) -> Vertex:
    if not isinstance(vertex, Vertex):
        raise ConfigurationError(f"A new layer must be one such as Dense(10), but is {vertex!r}.")
    return vertex


def _check_fields(subject: str, settings: dict[str, Any], known: list[str]) -> None:
    if unknown := [name for name in settings if name not in known]:
        raise ConfigurationError(f"{subject}: there is no setting {unknown[0]!r}. Choose from: {', '.join(known)}.")


def _unfrozen(layer: Layer) -> Layer:
    if not isinstance(layer, Wrapper):
        return layer
    inner = _unfrozen(layer.layer)
    if isinstance(layer, Frozen):
        return replace(inner, name=layer.name, preprocessor=layer.preprocessor or inner.preprocessor)
    return replace(layer, layer=inner)


def _kept_params(old: Node, new: Node) -> list[tuple[Param, Param]] | None:
    """A layer's parameters before and after the edits, or None if it starts afresh as one has changed shape."""
    old_params = {param.spec.key: param for param in old.params}
    pairs = [(old_params[param.spec.key], param) for param in new.params if param.spec.key in old_params]
    if any(before.spec.shape != after.spec.shape for before, after in pairs):
        if any(param.spec.frozen for param in new.params):
            raise ConfigurationError(
                f"Layer {old.name!r} is frozen, but the edits change its shape, so it would keep random weights. "
                "Leave it unfrozen, or keep its width and that of its input."
            )
        return None
    return pairs


def _carry_over(source: Network, net: Network, pairs: list[tuple[Param, Param]]) -> None:
    """Copy parameters, and where the kind of rule is the same, their state with its age."""
    snapshot, ages = source.updater.snapshot(), {}
    old_rules, new_rules = ({key: type(b.updater) for b in n.updater.blocks for key in b.keys} for n in (source, net))
    for before, after in pairs:
        net.params[after.start : after.stop] = _moved(snapshot.params[before.start : before.stop], net)
        old_state, new_state = snapshot.state[before.key], net.updater.state_of(after.key)
        if new_state and old_rules[before.key] is new_rules[after.key] and old_state.keys() == new_state.keys():
            ages[after.key] = snapshot.ages[before.key]
            for slot, view in new_state.items():
                view[...] = _moved(old_state[slot], net)
    net.updater.ages = ages


def _revive_rate(net: Network, node: Node) -> None:
    """Under an inherited schedule that has run out, a layer would keep its random weights."""
    rate = getattr(getattr(node.core, "updater", None), "learning_rate", None)
    if node.params and isinstance(rate, Schedule) and has_run_out(rate, net.iteration, net.epoch):
        net.set_learning_rate(starting_at(rate, net.iteration, net.epoch), node.name)


def _moved(values: np.ndarray, net: Network) -> Any:
    """In the type and on the device of `net`."""
    return net.engine.state.backend.vector(values.astype(net.dtype))

"""Turns a finished `GraphBuilder` into a network as one would write it by hand."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from flatgrad.formats.importing.graph_builder import PendingVertex
from flatgrad.functions.activations import Identity, LogSoftmax, as_activation
from flatgrad.functions.losses import MCXENT, BinaryXENT, LogitBinaryXENT, LogitCrossEntropy, Loss, as_loss, usual_loss
from flatgrad.layers.base import Layer, Shape
from flatgrad.layers.dense import ActivationLayer, Dense
from flatgrad.layers.embedding import Embedding
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.modes import FrozenParams
from flatgrad.layers.output import Cnn3DLoss, CnnLoss, LossLayer, Output, RnnLoss, RnnOutput
from flatgrad.layers.sequence.recurrent import Recurrent
from flatgrad.layers.sequence.wrappers import Bidirectional, LastTimeStep
from flatgrad.layers.shared import Shared
from flatgrad.layers.spatial.convolution import Filtering
from flatgrad.layers.vertices.flatten import Flatten, Unflatten
from flatgrad.layers.vertices.temporal import LastStep
from flatgrad.network.chain_and_graph import ComputationGraph, MultiLayerNetwork
from flatgrad.network.network import Network


def assemble(
    inputs: Mapping[str, Shape],
    entries: Mapping[str, PendingVertex],
    outputs: Sequence[str],
    loss: Loss | str | None,
    options: Mapping[str, Any],
) -> Network:
    """The vertices that the outputs need. Each end gets `loss`; without one, a dense layer gets the usual one."""
    kept, outputs = fused(needed(entries, outputs), outputs)
    read = {source for entry in kept.values() for source in entry.sources}
    for number, name in enumerate(outputs):
        end = kept[name]
        if name not in read and isinstance(end.vertex, Dense):
            kept[name] = with_loss(end, loss)
        elif loss is not None:
            own = suited(loss, getattr(end.vertex, "activation", Identity()))
            outputs[number] = f"{name} loss"
            kept[outputs[number]] = PendingVertex(loss_layer(len(end.shape))("identity", own), (name,), end.shape)
    return build(inputs, kept, outputs, options)


def build(
    inputs: Mapping[str, Shape],
    entries: Mapping[str, PendingVertex],
    outputs: Sequence[str],
    options: Mapping[str, Any],
) -> Network:
    """A network of exactly these vertices, with their weights."""
    kept = with_sharing(entries)

    net: Network
    if len(inputs) == len(outputs) == 1 and _is_chain(kept, *inputs):
        chain = [replace(e.vertex, name=name) if isinstance(e.vertex, Layer) else e.vertex for name, e in kept.items()]
        net = MultiLayerNetwork(chain, *inputs.values(), **options)
        names = {layer.name: str(index) for index, layer in enumerate(net.layers)}
    else:
        net = ComputationGraph(inputs, {name: (e.vertex, *e.sources) for name, e in kept.items()}, outputs, **options)
        names = {name: name for name in kept}
    net.engine.state.is_imported = True
    table: Any = net.param_table
    for name, entry in kept.items():
        for key, values in entry.weights.items():
            table[f"{names[name]}_{key}"] = values.reshape(table[f"{names[name]}_{key}"].shape)
    return net


def needed(entries: Mapping[str, PendingVertex], outputs: Sequence[str]) -> dict[str, PendingVertex]:
    read = set(outputs)
    for name, entry in reversed(list(entries.items())):
        if name in read:
            read.update(entry.sources)
    return {name: entry for name, entry in entries.items() if name in read}


def with_sharing(entries: Mapping[str, PendingVertex]) -> dict[str, PendingVertex]:
    """With `Shared` around the layers whose weights an earlier one has, and `Frozen` around the frozen ones."""
    owners: dict[Hashable, str] = {}
    result = {}
    for name, entry in entries.items():
        layer: Any = entry.vertex
        source = next((owners[origin] for origin in entry.origins.values() if origin in owners), None)
        keys = [key for key, origin in entry.origins.items() if source and owners.get(origin) == source]
        owners |= {origin: name for origin in entry.origins.values() if origin not in owners}
        if source:
            transposed = isinstance(layer, Embedding) != isinstance(entries[source].vertex, Embedding)
            layer = Shared(layer, source, keys=None if len(keys) == len(entry.origins) else keys, transposed=transposed)
        weights = {key: values for key, values in entry.weights.items() if key not in keys}
        if entry.frozen_keys and not entry.is_frozen:
            layer = FrozenParams(layer, keys=None if len(entry.frozen_keys) == len(entry.specs) else entry.frozen_keys)
        result[name] = replace(entry, vertex=Frozen(layer) if entry.is_frozen else layer, weights=weights)
    return result


def fused(entries: Mapping[str, PendingVertex], outputs: Sequence[str]) -> tuple[dict[str, PendingVertex], list[str]]:
    """Fold activations and last steps into the layer before them, where nothing else reads that."""
    readers = Counter([*outputs, *(source for entry in entries.values() for source in entry.sources)])
    kept: dict[str, PendingVertex] = {}
    renamed: dict[str, str] = {}
    for name, entry in entries.items():
        sources = tuple(renamed.get(source, source) for source in entry.sources)
        before = kept.get(sources[0]) if readers[entry.sources[0]] == 1 else None
        if before and (layer := _joined(before.vertex, entry.vertex)):
            kept[sources[0]], renamed[name] = replace(before, vertex=layer, shape=entry.shape), sources[0]
        else:
            kept[name] = replace(entry, sources=sources)
    return kept, [renamed.get(name, name) for name in outputs]


def _joined(first: object, second: object) -> Layer | None:
    if isinstance(second, LastStep) and isinstance(first, Recurrent | Bidirectional):
        return LastTimeStep(first)
    if isinstance(second, ActivationLayer) and isinstance(first, Dense | Filtering) and first.activation == Identity():
        return replace(first, activation=second.activation)
    return None


def with_loss(entry: PendingVertex, loss: Loss | str | None) -> PendingVertex:
    if not isinstance(dense := entry.vertex, Dense):
        return entry
    settings = {name: value for name, value in vars(dense).items() if name != "layer_norm"}
    kind = Output if len(entry.shape) == 1 else RnnOutput
    return replace(entry, vertex=kind(loss=suited(loss or usual_loss(dense.activation), dense.activation), **settings))


def loss_layer(rank: int) -> type[LossLayer]:
    return (LossLayer, RnnLoss, CnnLoss, Cnn3DLoss)[rank - 1]


def suited(loss: Any, activation: Any) -> Any:
    """Cross-entropy of outputs that are no probabilities takes them for logits."""
    given, activation = as_loss(loss), as_activation(activation)
    if isinstance(given, MCXENT) and activation in (Identity(), LogSoftmax()):
        return LogitCrossEntropy(weights=given.weights)
    return (
        LogitBinaryXENT(weights=given.weights) if isinstance(given, BinaryXENT) and activation == Identity() else loss
    )


def _is_chain(entries: Mapping[str, PendingVertex], source: str) -> bool:
    """Whether these are layers in a row, with at most one reshape in front of each."""
    has_reshape = False
    for name, entry in entries.items():
        is_reshape = isinstance(entry.vertex, Flatten | Unflatten) and not has_reshape
        if entry.sources != (source,) or not (is_reshape or isinstance(entry.vertex, Layer)):
            return False
        source, has_reshape = name, is_reshape
    return not has_reshape

"""Where flatgrad and DL4J do different things with the same network."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

from flatgrad.formats.dl4j.contents import Origin
from flatgrad.formats.dl4j.layers import LAYERS, nested
from flatgrad.formats.dl4j.schema import Writing
from flatgrad.functions.activations import ELU
from flatgrad.layers.autoencoder import AutoEncoder
from flatgrad.layers.base import Layer
from flatgrad.layers.convolution import Channelwise, Conv1D
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.recurrent import LSTM, GravesBidirectionalLSTM, Recurrent
from flatgrad.layers.response_norm import LocalResponseNormalization
from flatgrad.layers.sequence import Bidirectional, LastTimeStep, MaskZero
from flatgrad.network.base import Network
from flatgrad.updaters.rules import AdaBelief

Test = Callable[[Any, Network], Any]
"""Whether something touches a layer, given with its wrappers, of a network."""


def _has(layer: Layer, *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in nested(layer))


def _penalties(core: Layer, suffix: str) -> list[Any]:
    return [getattr(core, name + suffix) or 0 for name in ("l1", "l2", "weight_decay")]


def _has_scaled_elu(layer: Layer, net: Network) -> bool:
    values = [getattr(layer.core, setting.name) for setting in fields(layer.core)]
    return any(isinstance(value, ELU) and value.alpha != 1 for value in values)


def _treats_biases_apart(layer: Layer, net: Network) -> bool:
    core = layer.core
    is_apart = core.bias_updater not in (None, core.updater) or _penalties(core, "") != _penalties(core, "_bias")
    return isinstance(core, Channelwise) and core.has_bias and is_apart


def _drifts(layer: Layer, net: Network) -> bool:
    return (
        isinstance(layer, Frozen)
        and layer.backprop
        and any(_penalties(layer.core, "") + _penalties(layer.core, "_bias"))
    )


def _drops_here_only(layer: Layer, net: Network) -> bool:
    return bool(layer.core.dropout and (row := LAYERS.row_of(layer.core)) and not row.drops)


_DELIBERATE: dict[str, Test] = {
    "Truncated BPTT takes gradients from the state carried between segments; DL4J takes them from a zero state": (
        lambda layer, net: net.tbptt_length and _has(layer, Recurrent)
    ),
    "ELU has its true gradient; DL4J's assumes that alpha is 1": _has_scaled_elu,
    "Local response normalization has its true gradient, which DL4J's is not": (
        lambda layer, net: _has(layer, LocalResponseNormalization)
    ),
    "Frozen parameters stay as they are; in DL4J, regularization still moves them": _drifts,
    "Constraints are applied once after each update; DL4J applies them twice": lambda layer, net: (
        layer.core.constraints
    ),
    "Regularization and bias updaters reach the parameters they are meant for; DL4J shifts them by the bias's length": (
        _treats_biases_apart
    ),
    "Pretraining follows the true gradient of the autoencoder's loss, which DL4J's does not": (
        lambda layer, net: _has(layer, AutoEncoder)
    ),
    "Masked steps get no gradient; DL4J's LSTM lets it leak into them": (
        lambda layer, net: type(layer.core) is LSTM and _has(layer, LastTimeStep, MaskZero)
    ),
    "Dropout acts on this layer's input; DL4J ignores it there": _drops_here_only,
    "The 1-D convolution weights are read as DL4J did up to 1.0.0-beta7; later releases misread such a file": (
        lambda layer, net: isinstance(layer.core, Conv1D) and layer.core.weight_layout == "out_in_kernel"
    ),
}

_SURPRISES: dict[str, Test] = {
    "With masked sequences, DL4J computes something else: its backward direction does not skip the padding": (
        lambda layer, net: _has(layer, Bidirectional, GravesBidirectionalLSTM) and not layer.core.dl4j_masks
    ),
    "DL4J computes something else at masked steps, and does not pass the mask of MaskZero on": (
        lambda layer, net: _has(layer, MaskZero) and not layer.core.dl4j_masks
    ),
    "DL4J 1.0.0-M2.1 cannot set up AdaBelief, although M2 can": (
        lambda layer, net: any(isinstance(rule, AdaBelief) for rule in (layer.core.updater, layer.core.bias_updater))
    ),
}
"""What `save` warns of, besides what the file cannot express."""


def _touched(net: Network, tests: dict[str, Test]) -> Iterator[tuple[str, list[str]]]:
    layers = {name: node.vertex for name, node in net.graph.nodes.items() if isinstance(node.vertex, Layer)}
    for text, touches in tests.items():
        if names := [layer.name or name for name, layer in layers.items() if touches(layer, net)]:
            yield text, names


def note_surprises(net: Network, writing: Writing) -> None:
    for text, names in _touched(net, _SURPRISES):
        for name in names:
            replace(writing, name=f"layer{name}" if name.isdecimal() else name).note(text)


def differences(net: Network) -> list[str]:
    """The deliberate differences from DL4J that touch this network, as sentences."""
    found = [f"{text} (layer {', '.join(names)})." for text, names in _touched(net, _DELIBERATE)]
    if (
        isinstance(net.origin, Origin)
        and net.origin.has_old_state
        and any(len(b.updater.slots) > 1 for b in net.updater.blocks)
    ):
        found.append("The updater state was read in the layout of DL4J 0.8 and earlier, which later releases scramble.")
    return [*found, *filter(None, [net.fit_notice])]

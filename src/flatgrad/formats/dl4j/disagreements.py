"""Where flatgrad and DL4J do different things with the same network."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from itertools import dropwhile
from typing import Any

import numpy as np

from flatgrad.formats.dl4j.contents import Origin
from flatgrad.formats.dl4j.layers import LAYERS, nested
from flatgrad.formats.dl4j.schema import Writing
from flatgrad.functions.activations import ELU, GELU, Identity, Sigmoid, Softmax
from flatgrad.functions.losses import MCXENT, BinaryXENT
from flatgrad.layers.activity import ActivityPenalty
from flatgrad.layers.base import Layer
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.capsules import Capsules, CapsuleStrength, PrimaryCapsules
from flatgrad.layers.frozen import Frozen
from flatgrad.layers.modes import FixedMode, FrozenParams
from flatgrad.layers.one_class import OneClassOutput
from flatgrad.layers.output import CnnLoss, Head, LossLayer
from flatgrad.layers.pretraining.autoencoder import AutoEncoder
from flatgrad.layers.sequence.attention import Attention, LearnedSelfAttention
from flatgrad.layers.sequence.recurrent import LSTM, GravesBidirectionalLSTM, Recurrent, SimpleRnn
from flatgrad.layers.sequence.wrappers import Bidirectional, LastTimeStep, MaskZero
from flatgrad.layers.shared import Shared
from flatgrad.layers.spatial.convolution import Channelwise, Conv1D, Convolution
from flatgrad.layers.spatial.local import LocallyConnected
from flatgrad.layers.spatial.random_changes import RandomChange
from flatgrad.layers.spatial.response_norm import LocalResponseNormalization
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.network.network import Network
from flatgrad.updaters.rules import AdaBelief, Adam, AdaMax, AMSGrad, Nadam
from flatgrad.updaters.update import is_supervised

Test = Callable[[Any, Network], Any]
"""Whether something touches a layer, given with its wrappers, of a network."""


def _has(layer: Layer, *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in nested(layer))


def _penalties(core: Layer, suffix: str) -> list[Any]:
    return [getattr(core, name + suffix) or 0 for name in ("l1", "l2", "weight_decay")]


def _is_regularized(layer: Layer) -> bool:
    return any(_penalties(layer.core, "") + _penalties(layer.core, "_bias"))


def _settings(layer: Layer) -> list[Any]:
    return [getattr(layer.core, setting.name) for setting in fields(layer.core)]


def _has_scaled_elu(layer: Layer, net: Network) -> bool:
    return any(isinstance(value, ELU) and value.alpha != 1 for value in _settings(layer))


def _treats_biases_apart(layer: Layer, net: Network) -> bool:
    core = layer.core
    is_apart = core.bias_updater not in (None, core.updater) or _penalties(core, "") != _penalties(core, "_bias")
    return isinstance(core, Channelwise) and core.has_bias and is_apart


def _passes_gradients(layer: Layer) -> bool:
    return isinstance(layer, Frozen) and layer.backprop


def _thaws_backwards(layer: Layer, net: Network) -> bool:
    core = layer.core
    return _passes_gradients(layer) and bool(isinstance(core, BatchNormalization) or core.dropout or core.weight_noise)


def _is_cut_off(layer: Layer, net: Network) -> bool:
    """Whether it is a trainable layer of a chain, and gradients end at a later one."""
    if not isinstance(net, MultiLayerNetwork) or isinstance(layer, Frozen):
        return False
    node, *later = dropwhile(lambda node: node.vertex is not layer, net.graph.nodes.values())
    return bool(node.params) and any(isinstance(n.vertex, Frozen) and not n.vertex.backprop for n in later)


def _leaks(layer: Layer, net: Network) -> bool:
    """Whether it is an LSTM that sees masks in DL4J."""
    return _has(layer, LSTM) and _has(layer, GravesBidirectionalLSTM, LastTimeStep, MaskZero)


def _misreports_score(layer: Layer, net: Network) -> bool:
    core: Any = layer.core
    if not isinstance(core, Head):
        return isinstance(core, Attention) and _is_regularized(layer)
    activation, loss = vars(core).get("activation"), core.loss_function
    is_softmax = isinstance(activation, Softmax)
    # The backward pass of DL4J's LossLayer overwrites the input that its score is then taken from.
    is_overwritten = not (activation == Identity() or (is_softmax and isinstance(loss, MCXENT)))
    return (
        (is_softmax and isinstance(loss, BinaryXENT))
        or (type(core) is LossLayer and is_overwritten)
        or (isinstance(core, CnnLoss) and net.channels_last and is_softmax)
    )


def _drops_here_only(layer: Layer, net: Network) -> bool:
    return bool(layer.core.dropout and (row := LAYERS.row_of(layer.core)) and not row.drops)


_DELIBERATE: dict[str, Test] = {
    "Truncated BPTT takes gradients from the state carried between segments; DL4J takes them from a zero state": (
        lambda layer, net: net.tbptt_length and _has(layer, Recurrent)
    ),
    "After a sigmoid, cross-entropy has the gradient a - y; DL4J's fades where the output is clipped": (
        lambda layer, net: isinstance(vars(layer.core).get("loss"), BinaryXENT) and Sigmoid() in _settings(layer)
    ),
    "ELU has its true gradient; DL4J's assumes that alpha is 1": _has_scaled_elu,
    "The precise GELU has its true gradient; DL4J's is off by up to 1e-4": (
        lambda layer, net: GELU(precise=True) in _settings(layer)
    ),
    "Attention has its true gradient; DL4J 1.0.0-M2.1 doubles it, for the layers before it too": (
        lambda layer, net: _has(layer, Attention)
    ),
    "Locally connected and capsule layers have their true gradient; DL4J 1.0.0-M2.1 doubles it at each": (
        lambda layer, net: _has(layer, LocallyConnected, PrimaryCapsules, Capsules, CapsuleStrength)
    ),
    "The threshold r follows its gradient alone; DL4J also resets it to a quantile of recent scores in each epoch": (
        lambda layer, net: _has(layer, OneClassOutput)
    ),
    "The layers before a one-class output get their true gradient, which DL4J's is not": (
        lambda layer, net: _has(layer, OneClassOutput) and len(net.graph.nodes) > 1
    ),
    "Local response normalization has its true gradient, which DL4J's is not": (
        lambda layer, net: _has(layer, LocalResponseNormalization)
    ),
    "Frozen parameters stay as they are; in DL4J, regularization still moves them": (
        lambda layer, net: _passes_gradients(layer) and _is_regularized(layer)
    ),
    "Gradients pass through a frozen layer as it ran, at inference; DL4J takes them as if it had run in training": (
        _thaws_backwards
    ),
    "A layer that no gradient reaches has a gradient of 0; DL4J takes its last step for its next gradient": _is_cut_off,
    "Constraints are applied once after each update; DL4J applies them twice": lambda layer, net: (
        layer.core.constraints
    ),
    "Regularization and bias updaters reach the parameters they are meant for; DL4J shifts them by the bias's length": (
        _treats_biases_apart
    ),
    "Pretraining follows the true gradient of the autoencoder's loss, which DL4J's does not": (
        lambda layer, net: _has(layer, AutoEncoder)
    ),
    "Masked steps get no gradient; DL4J's LSTM lets it leak into them": _leaks,
    "The score is the loss that training follows; DL4J reports another number": _misreports_score,
    "Dropout acts on this layer's input; DL4J ignores it there": _drops_here_only,
    "The 1-D convolution weights are read as DL4J did up to 1.0.0-beta7; later releases misread such a file": (
        lambda layer, net: isinstance(layer.core, Conv1D) and layer.core.weight_layout == "out_in_kernel"
    ),
}

_SURPRISES: dict[str, Test] = {
    "DL4J predicts the same, but trains without random changes of images": lambda layer, net: _has(layer, RandomChange),
    "DL4J has no FixedMode: it runs the layer as in training in fit, and as at inference elsewhere": (
        lambda layer, net: _has(layer, FixedMode)
    ),
    "DL4J predicts the same, but freezes a layer as a whole and with its dropout, or not at all": (
        lambda layer, net: _has(layer, FrozenParams)
    ),
    "DL4J predicts the same, but trains without penalties on activations or on single parameters": (
        lambda layer, net: _has(layer, ActivityPenalty) or layer.core.param_penalties
    ),
    "DL4J predicts the same, but applies penalties and weight decay its own way, not Keras's": (
        lambda layer, net: layer.core.keras_updates and _is_regularized(layer)
    ),
    "DL4J gets copies of the shared parameters: it predicts the same, but trains each copy apart": (
        lambda layer, net: _has(layer, Shared)
    ),
    "DL4J gets grouped filters as full ones among zeros: it predicts the same, but trains the zeros too": (
        lambda layer, net: isinstance(layer.core, Convolution) and layer.core.groups > 1
    ),
    "DL4J has no lazy updates, so it would train all rows of an embedding in every step": (
        lambda layer, net: getattr(layer.core, "lazy_updates", False)
    ),
    "DL4J trains the row of padding_index too": (
        lambda layer, net: getattr(layer.core, "padding_index", None) is not None
    ),
    "With masked sequences, DL4J computes something else: its backward direction does not skip the padding": (
        lambda layer, net: _has(layer, Bidirectional, GravesBidirectionalLSTM) and not layer.core.dl4j_masks
    ),
    "DL4J computes something else at masked steps, and does not pass the mask of MaskZero on": (
        lambda layer, net: _has(layer, MaskZero) and not layer.core.dl4j_masks
    ),
    "DL4J 1.0.0-M2.1 cannot set up AdaBelief, although M2 can": (
        lambda layer, net: any(isinstance(rule, AdaBelief) for rule in (layer.core.updater, layer.core.bias_updater))
    ),
    "DL4J 1.0.0-M2.1 cannot run LearnedSelfAttention, although beta7 can": (
        lambda layer, net: _has(layer, LearnedSelfAttention)
    ),
    "DL4J 1.0.0-M2.1 predicts with a loaded OneClassOutput, but cannot train it after its first epoch": (
        lambda layer, net: _has(layer, OneClassOutput) and net.epoch
    ),
    "DL4J 1.0.0-M2.1 cannot run SimpleRnn with layer_norm": (
        lambda layer, net: isinstance(layer.core, SimpleRnn) and layer.core.layer_norm
    ),
    "DL4J cannot train Bidirectional around LastTimeStep, and loads it only without updater state": (
        lambda layer, net: isinstance(layer, Bidirectional) and _has(layer, LastTimeStep)
    ),
}
"""What `save` warns of, besides what the file cannot express."""


def _touched(net: Network, tests: dict[str, Test]) -> Iterator[tuple[str, list[str]]]:
    layers = {name: node.vertex for name, node in net.graph.nodes.items() if isinstance(node.vertex, Layer)}
    for text, touches in tests.items():
        if names := [layer.name or name for name, layer in layers.items() if touches(layer, net)]:
            yield text, names


_OWN_AGE = "Bias correction goes by the age of each parameter's updater state; DL4J's by the network's iteration"


def _miscorrected(net: Network) -> list[str]:
    """The layers that DL4J would step by over a tenth more or less, as it knows no ages."""
    ages, ahead, names = net.updater.ages, np.arange(20), {}
    for block in net.updater.blocks:
        if isinstance(block.updater, Adam | AdaBelief | AdaMax | AMSGrad | Nadam):
            rule = block.updater.with_learning_rate(1.0)
            for param in block.params:
                if not param.spec.frozen and ages[param.key] != net.iteration:
                    (ours,), (theirs,) = (rule.coefficients(t + ahead, 0) for t in (ages[param.key], net.iteration))
                    if not np.allclose(theirs, ours, rtol=0.1, atol=0):
                        names[param.layer] = getattr(net.graph.nodes[param.layer].vertex, "name", None) or param.layer
    return list(names.values())


def _has_renewed_state(net: Network) -> bool:
    """Going back to a best epoch also leaves state younger than the network, but all of it, and not by much."""
    ages = net.updater.ages
    trained = {ages[param.key] for param in filter(is_supervised, net.graph.params) if param.key in ages}
    return len(trained) > 1 or any(10 * age < net.iteration for age in trained)


def note_surprises(net: Network, writing: Writing, *, with_state: bool = True) -> None:
    surprises = list(_touched(net, _SURPRISES))
    if with_state and _has_renewed_state(net):
        text = "DL4J predicts the same, but takes updater state to be as old as the network, so its next steps differ"
        surprises.append((text, _miscorrected(net)))
    for text, names in surprises:
        for name in names:
            replace(writing, name=f"layer{name}" if name.isdecimal() else name).note(text)


def differences(net: Network) -> list[str]:
    """The deliberate differences from DL4J that touch this network, as sentences."""
    found = [f"{text} (layer {', '.join(names)})." for text, names in _touched(net, _DELIBERATE)]
    if names := _miscorrected(net):
        found.append(f"{_OWN_AGE} (layer {', '.join(names)}).")
    if (
        isinstance(net.origin, Origin)
        and net.origin.has_old_state
        and any(len(b.updater.slots) > 1 for b in net.updater.blocks)
    ):
        found.append("The updater state was read in the layout of DL4J 0.8 and earlier, which later releases scramble.")
    return [*found, *filter(None, [net.fit_notice])]

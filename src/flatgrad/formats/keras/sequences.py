"""Recurrent layers and their wrappers."""

from typing import Any

import numpy as np

from flatgrad.errors import UnsupportedError
from flatgrad.formats.importing.graph_builder import SymbolicTensor, channels_first, channels_last
from flatgrad.formats.keras.call_context import CallContext, Seen, converts
from flatgrad.formats.keras.operations import arithmetic, joined
from flatgrad.layers.base import Layer
from flatgrad.layers.noise import SpatialDropout
from flatgrad.layers.sequence.recurrent import GRU, LSTM, SimpleRnn
from flatgrad.layers.sequence.wrappers import LastTimeStep, WithState
from flatgrad.layers.vertices.basic import Reshape, Subset
from flatgrad.layers.vertices.temporal import LastStep, ReverseTimeSeries
from flatgrad.layers.vertices.tensors import Differs, MaskedBy, Reduce

_FLAT, _SEQUENCE = channels_first(1), channels_last(2)
_PER_STEP = ("Dense", "Activation", "Dropout", "ReLU", "LeakyReLU", "ELU")


def _cell(context: CallContext) -> tuple[Any, dict[str, np.ndarray]]:
    kind, units, given = context.spec.kind, context.get("units", int), context.spec.weights
    settings: Any = {"activation": context.activation(absent="tanh")}
    settings["recurrent_dropout"] = context.get("recurrent_dropout", float, 0.0)
    if rate := context.get("dropout", float, 0):
        settings["dropout"] = SpatialDropout(rate)  # the same features in every step
    if context.get("stateful", bool, False):
        if context.file.batch_size is None:
            raise UnsupportedError("It is stateful, which is supported for inputs with a fixed batch size.")
        settings["stateful_rows"] = context.file.batch_size
    kernel = given["cell/kernel"]
    bias = given.get("cell/bias", np.zeros(kernel.shape[-1]))
    weights = {"W": kernel, "RW": given["cell/recurrent_kernel"], "b": bias}
    if kind == "SimpleRNN":
        return SimpleRnn(units, **settings), weights
    settings["gate_activation"] = context.activation("recurrent_activation", "sigmoid")
    if kind == "LSTM":  # from input, forget, candidate, output
        return LSTM(units, **settings), {key: w.reshape(-1, 4, units)[:, [2, 1, 3, 0]] for key, w in weights.items()}
    if is_after := context.get("reset_after", bool, False):
        weights["b"], weights["rb"] = np.broadcast_to(bias, (2, 3 * units))
    return GRU(units, reset_after=is_after, **settings), weights


@converts("SimpleRNN LSTM GRU")
def _recurrent(context: CallContext, x: Any, initial_state: Any = None, mask: Any = None) -> list[Seen]:
    x, *states = [x] if isinstance(x, Seen) else x
    states = states or ([initial_state] if isinstance(initial_state, Seen) else initial_state or [])
    (layer, weights), tensor = _cell(context), context.laid(x.tensor, rank=1)
    steps = _mask_seen(context, x, initial_state, mask)
    if states and layer.stateful_rows:
        raise UnsupportedError("It is supported as stateful or with an initial_state, but not with both.")

    def add(vertex: Layer, *tensors: SymbolicTensor, **axes: Any) -> SymbolicTensor:
        y = context.add(vertex, *tensors, **axes, **weights)
        if "cell/bias" not in context.spec.weights:  # ours always have biases
            context.file.builder.entries[y.name].frozen_keys = tuple(key for key in weights if key.endswith("b"))
        return y

    gives_all, gives_state = (context.get(key, bool, False) for key in ("return_sequences", "return_state"))
    if context.get("go_backwards", bool, False):
        tensor, steps = _reversed(context, tensor), steps and _reversed(context, steps)
    if not (steps or states or gives_state):
        return [Seen(add(layer, tensor, axes=_SEQUENCE) if gives_all else add(LastTimeStep(layer), tensor, axes=_FLAT))]
    inputs = [tensor, *(state.tensor for state in states), *filter(None, [steps])]
    whole = add(MaskedBy(WithState(layer)) if steps else WithState(layer), *inputs)
    parts = [context.add(Subset(i * layer.n_out, (i + 1) * layer.n_out), whole) for i in range(layer.n_states)]
    y = parts[0]
    if steps and context.get("zero_output_for_mask", bool, False):
        y = arithmetic(context, "multiply", y, steps)
    elif steps and (states or layer.stateful_rows):  # there is no output to repeat before the first real step
        counts = context.add(SimpleRnn(1, "relu"), steps, W=np.ones(1), RW=np.ones(1), b=np.zeros(1))
        context.file.builder.entries[counts.name].is_frozen = True
        y = arithmetic(context, "multiply", y, context.add(Differs(0), counts))
    lasts = [Seen(context.add(LastStep(mask=False), part, axes=_FLAT)) for part in (y, *parts)]
    return [Seen(y, _passed_on(context, x)) if gives_all else lasts[0], *lasts[1:] * gives_state]


def _mask_seen(context: CallContext, x: Seen, initial_state: object, given: object) -> SymbolicTensor | None:
    """Unless it is `given` by name, Keras 3 passes a mask to a lone argument only."""
    return None if initial_state and context.file.major >= 3 and not given else x.mask


def _passed_on(context: CallContext, x: Seen) -> SymbolicTensor | None:
    """The mask behind a recurrent layer or its wrappers. One release of Keras ends it there."""
    return None if context.file.release == (3, 16) else x.mask


def _reversed(context: CallContext, x: SymbolicTensor) -> SymbolicTensor:
    return context.add(ReverseTimeSeries(mask=False), x)


@converts("Bidirectional")
def _bidirectional(context: CallContext, x: Any, initial_state: Any = None, mask: Any = None) -> list[Seen]:
    x, *states = [x] if isinstance(x, Seen) else x
    x = Seen(x.tensor, _mask_seen(context, x, initial_state, mask))
    states, halves = states or initial_state or [], []
    for number, inner in enumerate(context.spec.wrapped.values()):
        own = states[number * len(states) // 2 :][: len(states) // 2]
        if inner.config.get("return_sequences"):
            inner.config["zero_output_for_mask"] = True
        halves.append(context.call(inner, [[x, *own]], {}, context.mode))
    (ahead, *first), (behind, *second) = halves
    tensors = [ahead.tensor, _reversed(context, behind.tensor) if len(behind.tensor.shape) == 2 else behind.tensor]
    if (mode := context.spec.config.get("merge_mode", "concat")) is not None:
        kind = {"concat": "Concatenate", "sum": "Add", "mul": "Multiply", "ave": "Average"}[mode]
        tensors = [joined(context, kind, tensors)]
    return [*(Seen(tensor, ahead.mask) for tensor in tensors), *first, *second]


@converts("TimeDistributed")
def _time_distributed(context: CallContext, x: Seen, mask: Any = None) -> Seen:
    inner, (steps, *sizes) = context.spec.wrapped["layer"], x.tensor.sizes[1:]
    if inner.kind in _PER_STEP:
        return Seen(context.call(inner, [x], {}, context.mode)[0].tensor, _passed_on(context, x))
    if None in (steps, *sizes):
        raise UnsupportedError("Its steps become rows, so all sizes must be fixed. Give input_shape.")
    tensor = context.laid(x.tensor, first=True)
    learning = (spec for spec in inner.walk() if spec not in context.file.frozen)
    if context.file.major >= 3 and any(spec.kind == "BatchNormalization" for spec in learning):
        tensor = context.lacking(tensor, "batch normalization of each step apart")

    def as_rows(tensor: SymbolicTensor) -> SymbolicTensor:
        shape = tensor.sizes[2:]
        return context.add(Reshape(shape, rows=-1), context.laid(tensor, first=True), axes=channels_first(len(shape)))

    # A mask with more axes than the steps is for the layer inside. Beyond it, a step counts if any part of it does.
    inner_mask = context.laid(as_rows(x.mask)) if x.mask and len(x.mask.shape) > 2 else None
    y = context.laid(context.call(inner, [Seen(as_rows(tensor), inner_mask)], {}, context.mode)[0].tensor, first=True)
    y, kept = (
        context.add(Reshape((steps, *y.shape), rows=-1), y, axes=channels_first(len(y.shape) + 1)),
        _passed_on(context, x),
    )
    if kept and len(kept.shape) > len(y.shape) == 2:
        counts = context.add(Reduce("max", range(3, len(kept.axes))), kept)
        return context.with_mask(Seen(y), Seen(context.reshaped(counts, (steps,))))
    return Seen(y, kept)

"""Recurrent layers, their wrappers, and attention."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from flatgrad.errors import UnsupportedError
from flatgrad.formats.importing.graph_builder import SymbolicTensor, channels_first, channels_last
from flatgrad.formats.keras.call_context import CallContext, Seen, converts
from flatgrad.formats.keras.compiled import layer_settings
from flatgrad.formats.keras.operations import arithmetic, joined
from flatgrad.functions.activations import Softmax, Tanh
from flatgrad.layers.dense import Dropout
from flatgrad.layers.sequence.recurrent import GRU, LSTM, SimpleRnn
from flatgrad.layers.sequence.transformer import MultiHeadAttention
from flatgrad.layers.sequence.wrappers import LastTimeStep, WithState
from flatgrad.layers.vertices.basic import Reshape, Subset
from flatgrad.layers.vertices.temporal import LastStep, ReverseTimeSeries
from flatgrad.layers.vertices.tensors import Contract, Differs, MaskedBy, Reduce

_FLAT, _SEQUENCE = channels_first(1), channels_last(2)
_PER_STEP = ("Dense", "Activation", "Dropout", "ReLU", "LeakyReLU", "ELU")


def _cell(site: CallContext) -> tuple[Any, dict[str, np.ndarray]]:
    kind, units, given = site.spec.kind, site.get("units", int), site.spec.weights
    site.require(time_major=False)
    for key, notice in (("recurrent_dropout", "is left out"), ("stateful", "layers start each batch from zero")):
        if site.spec.config.get(key):
            site.file.notices.add(f"{key} {notice}")
    settings: Any = layer_settings(site) | {"activation": site.activation(absent="tanh")}
    if rate := site.get("dropout", float, 0):
        settings["dropout"] = rate
    kernel = given["cell/kernel"]
    bias = given.get("cell/bias", np.zeros(kernel.shape[-1]))
    if "cell/bias" not in given:
        site.file.notices.add("recurrent layers learn a bias")
    weights = {"W": kernel, "RW": given["cell/recurrent_kernel"], "b": bias}
    if kind == "SimpleRNN":
        return SimpleRnn(units, **settings), weights
    settings["gate_activation"] = site.activation("recurrent_activation", "sigmoid")
    if kind == "LSTM":  # from input, forget, candidate, output
        return LSTM(units, **settings), {key: w.reshape(-1, 4, units)[:, [2, 1, 3, 0]] for key, w in weights.items()}
    if is_after := site.get("reset_after", bool, False):
        weights["b"], weights["rb"] = np.broadcast_to(bias, (2, 3 * units))
    return GRU(units, reset_after=is_after, **settings), weights


@converts("SimpleRNN LSTM GRU")
def _recurrent(
    site: CallContext, x: Any, initial_state: Any = None, mask: Any = None, *, zeroes: bool = False
) -> list[Seen]:
    x, *states = [x] if isinstance(x, Seen) else x
    states = states or ([initial_state] if isinstance(initial_state, Seen) else initial_state or [])
    (layer, weights), wire = _cell(site), site.laid(x.wire, rank=1)
    steps = None if initial_state and site.file.major >= 3 else x.mask  # Keras 3 passes a mask to a lone argument only
    gives_all, gives_state = (site.get(key, bool, False) for key in ("return_sequences", "return_state"))
    if site.get("go_backwards", bool, False):
        wire, steps = _reversed(site, wire), steps and _reversed(site, steps)
    if not (steps or states or gives_state):
        return [
            Seen(
                site.add(
                    layer if gives_all else LastTimeStep(layer), wire, axes=_SEQUENCE if gives_all else _FLAT, **weights
                )
            )
        ]
    inputs = [wire, *(state.wire for state in states), *filter(None, [steps])]
    whole = site.add(MaskedBy(WithState(layer)) if steps else WithState(layer), *inputs, **weights)
    parts = [site.add(Subset(i * layer.n_out, (i + 1) * layer.n_out), whole) for i in range(layer.n_states)]
    y = parts[0]
    if steps and (zeroes or site.get("zero_output_for_mask", bool, False)):
        y = arithmetic(site, "multiply", y, steps)
    elif steps and states:  # there is no output to repeat before the first real step
        counts = site.add(SimpleRnn(1, "relu"), steps, W=np.ones(1), RW=np.ones(1), b=np.zeros(1))
        site.file.draft.entries[counts.name].is_frozen = True
        y = arithmetic(site, "multiply", y, site.add(Differs(0), counts))
    lasts = [Seen(site.add(LastStep(mask=False), part, axes=_FLAT)) for part in (y, *parts)]
    return [Seen(y, _passed_on(site, x)) if gives_all else lasts[0], *lasts[1:] * gives_state]


def _passed_on(site: CallContext, x: Seen) -> SymbolicTensor | None:
    """The mask behind a recurrent layer or its wrappers. One release of Keras ends it there."""
    return None if site.file.version.startswith("3.16.") else x.mask


def _reversed(site: CallContext, x: SymbolicTensor) -> SymbolicTensor:
    return site.add(ReverseTimeSeries(mask=False), x)


@converts("Bidirectional")
def _bidirectional(site: CallContext, x: Any, initial_state: Any = None, mask: Any = None) -> list[Seen]:
    x, *states = [x] if isinstance(x, Seen) else x
    x = Seen(x.wire) if initial_state and site.file.major >= 3 else x
    states, halves = states or initial_state or [], []
    for number, inner in enumerate(site.spec.wrapped.values()):
        own = states[number * len(states) // 2 :][: len(states) // 2]
        halves.append(site.call(inner, [[x, *own]], {"zeroes": bool(inner.config.get("return_sequences"))}))
    (ahead, *first), (behind, *second) = halves
    wires = [ahead.wire, _reversed(site, behind.wire) if len(behind.wire.shape) == 2 else behind.wire]
    if (mode := site.spec.config.get("merge_mode", "concat")) is not None:
        kind = {"concat": "Concatenate", "sum": "Add", "mul": "Multiply", "ave": "Average"}[mode]
        wires = [joined(site, kind, wires)]
    return [*(Seen(wire, ahead.mask) for wire in wires), *first, *second]


@converts("TimeDistributed")
def _time_distributed(site: CallContext, x: Seen, mask: Any = None) -> Seen:
    inner, (steps, *sizes) = site.spec.wrapped["layer"], x.wire.sizes[1:]
    if inner.kind in _PER_STEP:
        return Seen(site.call(inner, [x], {})[0].wire, _passed_on(site, x))
    if None in (steps, *sizes):
        raise UnsupportedError("Its steps become rows, so all sizes must be fixed. Give input_shape.")
    rows = site.add(Reshape(tuple(sizes), rows=-1), site.laid(x.wire, first=True), axes=channels_first(len(sizes)))
    y = site.laid(site.call(inner, [Seen(rows)], {})[0].wire, first=True)
    return Seen(
        site.add(Reshape((steps, *y.shape), rows=-1), y, axes=channels_first(len(y.shape) + 1)), _passed_on(site, x)
    )


@converts("MultiHeadAttention")
def _multi_head(site: CallContext, query: Seen, value: Seen, key: Seen | None = None, **options: Any) -> Seen:
    _require_plain(options, "attention_mask")
    if site.sizes("attention_axes", 1, 1) not in ((1,), (-2,)):
        site.require(attention_axes=[1])
    inputs, weights = [query, key or value, value], {}
    for part in ("query", "key", "value", "output"):
        weights["W" + part[0]] = site.weight(f"{part}_dense/kernel")
        if (bias := site.spec.weights.get(f"{part}_dense/bias")) is not None:
            weights["b" + part[0]] = bias
    layer = MultiHeadAttention(
        weights["Wo"].shape[-1],
        site.get("num_heads", int),
        head_size=site.get("key_dim", int),
        value_size=site.get("value_dim", int, None),
        causal=bool(options.get("use_causal_mask")),
        has_bias="bq" in weights,
        attention_dropout=site.get("dropout", float, 0.0),
        **layer_settings(site) | {"constraints": None},
    )
    masks = {number: seen.mask for number, seen in enumerate(inputs) if seen.mask}
    wires = [site.laid(seen.wire, rank=1) for seen in inputs]
    return Seen(
        site.add(MaskedBy(layer, list(masks)) if masks else layer, *wires, *masks.values(), **weights), query.mask
    )


def _require_plain(options: dict[str, Any], *more: str) -> None:
    if wrong := [name for name in ("return_attention_scores", *more) if options.get(name)]:
        raise UnsupportedError(f"It is supported without {wrong[0]} only.")


@converts("Attention AdditiveAttention")
def _attention(site: CallContext, inputs: list[Seen], **options: Any) -> Seen:
    """Scores are indexed by key and then by query, so that softmax runs over the channels."""
    _require_plain(options)
    if len(inputs[0].wire.shape) == 1:
        raise UnsupportedError(
            "On inputs without steps it attends across the batch, but each example must stay one row."
        )
    query, value, key = (site.laid(seen.wire, rank=1) for seen in [*inputs, inputs[-1]][:3])
    weights, scores = site.spec.weights, site.add(Contract("cq,ck->kq"), query, key)

    def learned(name: str, x: SymbolicTensor) -> SymbolicTensor:
        return arithmetic(site, "multiply", x, site.constant(weights[name], x, learns=True)) if name in weights else x

    if site.spec.kind == "AdditiveAttention" or site.get("score_mode", str, "dot") == "concat":
        width = query.shape[0]
        rows, columns = site.reshaped(query, (query.shape[1], 1, width)), site.reshaped(key, (1, key.shape[1], width))
        pairs = arithmetic(site, "add", rows, columns)
        is_additive = site.spec.kind == "AdditiveAttention"
        pairs = (
            learned("scale", site.activated(pairs, Tanh()))
            if is_additive
            else site.activated(learned("scale", pairs), Tanh())
        )
        sums = site.reshaped(site.add(Reduce("sum", (3,)), pairs), (query.shape[1], key.shape[1]))
        scores = learned("concat_score_weight", site.laid(sums))
    else:
        scores = learned("scale", scores)
    allowed: Any = inputs[1].mask and site.permuted(inputs[1].mask, (0, 2, 1))
    if options.get("use_causal_mask") or site.get("causal", bool, False):
        site.file.limits.check("array_size", "The size of its mask", math.prod(scores.shape))
        earlier = site.constant(np.tri(*scores.sizes[1:]), scores)
        allowed = arithmetic(site, "multiply", earlier, allowed) if allowed else earlier
    if allowed:
        penalty = arithmetic(site, "multiply", arithmetic(site, "add", allowed, -1), 1e9)
        scores = arithmetic(site, "add", scores, penalty)
    shares = site.activated(scores, Softmax())
    if rate := site.get("dropout", float, 0):
        shares = site.add(Dropout(dropout=rate), shares)
    y = replace(site.add(Contract("kq,ck->cq"), shares, value), axes=_SEQUENCE)
    return Seen(arithmetic(site, "multiply", y, mask), mask) if (mask := inputs[0].mask) else Seen(y)

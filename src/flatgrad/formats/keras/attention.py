"""Attention. Scores are indexed by key first and by query last, so that softmax runs over the channels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from flatgrad.errors import UnsupportedError
from flatgrad.formats.importing.graph_builder import SymbolicTensor, channels_last
from flatgrad.formats.keras.call_context import CallContext, Seen, converts
from flatgrad.formats.keras.operations import arithmetic, masked_softmax
from flatgrad.functions.activations import Tanh
from flatgrad.layers.dense import Dense, Dropout
from flatgrad.layers.sequence.band import AttentionBand
from flatgrad.layers.sequence.transformer import MultiHeadAttention
from flatgrad.layers.vertices.basic import Reshape, Scale
from flatgrad.layers.vertices.tensors import Contract, Differs, MaskedBy, Reduce

_SEQUENCE = channels_last(2)


def _shares(
    context: CallContext, scores: SymbolicTensor, allowed: Sequence[SymbolicTensor], zeroes: bool
) -> SymbolicTensor:
    """The attention weights, with dropout, under all the masks in `allowed`."""
    mask = reduce(partial(arithmetic, context, "multiply"), allowed) if allowed else None
    return masked_softmax(context, scores, mask, -1, zeroes=zeroes)


def _dropped(context: CallContext, shares: SymbolicTensor) -> SymbolicTensor:
    return context.add(Dropout(dropout=rate), shares) if (rate := context.get("dropout", float, 0)) else shares


@converts("MultiHeadAttention")
def _multi_head(
    context: CallContext,
    query: Seen,
    value: Seen,
    key: Seen | None = None,
    query_mask: Seen | None = None,
    value_mask: Seen | None = None,
    key_mask: Seen | None = None,
    attention_mask: Seen | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[Seen]:
    if context.sizes("attention_axes", 1, 1) not in ((1,), (-2,)):
        context.require(attention_axes=[1])
    if context.weight("output_dense/kernel").ndim != 3:
        raise UnsupportedError("It is supported with an output_shape of one axis.")
    if value_mask and key is None:
        value = Seen(value.tensor)
    given = [
        context.with_mask(query, query_mask),
        context.with_mask(key or value, key_mask),
        context.with_mask(value, value_mask),
    ]
    inputs = [Seen(context.laid(seen.tensor, rank=1), seen.mask) for seen in given]
    masks = {number: seen.mask for number, seen in enumerate(inputs) if seen.mask}
    rate = context.get("dropout", float, 0.0)
    # Where Keras takes its own softmax, a query that may attend to nothing gets zeros. Elsewhere it gets a mean.
    zeroes = context.file.zeroes_masked_softmax and bool(rate or return_attention_scores)
    zeroes |= context.get("softmax_robust_masking", bool, False)
    is_special = context.get("use_gate", bool, False) or context.get("sliding_window", int, 0) or attention_mask
    if is_special or return_attention_scores or (zeroes and masks):
        y, shares = _head_by_head(context, inputs, attention_mask, use_causal_mask, zeroes)
        return [Seen(y, query.mask), *[Seen(shares)] * return_attention_scores]
    weights = {}
    for part in ("query", "key", "value", "output"):
        weights["W" + part[0]] = context.weight(f"{part}_dense/kernel")
        if bias := context.bias(f"{part}_dense/bias"):
            weights["b" + part[0]] = bias["b"]
    layer = MultiHeadAttention(
        weights["Wo"].shape[-1],
        context.get("num_heads", int),
        head_size=context.get("key_dim", int),
        value_size=context.get("value_dim", int, None),
        causal=bool(use_causal_mask),
        has_bias="bq" in weights,
        attention_dropout=rate,
    )
    tensors = [*(seen.tensor for seen in inputs), *masks.values()]
    return [Seen(context.add(MaskedBy(layer, list(masks)) if masks else layer, *tensors, **weights), query.mask)]


def _head_by_head(
    context: CallContext, inputs: Sequence[Seen], pairs: Seen | None, is_causal: bool, zeroes: bool
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Multi-head attention from its parts, for what our layer has no setting for. Also gives the weights."""
    heads = context.get("num_heads", int)

    def projected(part: str, x: SymbolicTensor, activation: str = "identity") -> SymbolicTensor:
        kernel, bias = context.weight(f"{part}_dense/kernel"), context.bias(f"{part}_dense/bias")
        layer = Dense(kernel.size // (x.shape[0] or 1), activation, has_bias=bool(bias))
        return context.add(layer, x, axes=_SEQUENCE, W=kernel, **bias)

    def by_head(part: str, seen: Seen) -> SymbolicTensor:
        width, steps = (y := projected(part, seen.tensor)).shape
        return context.add(Reshape((heads, (width or 0) // heads, steps or -1)), y, axes=(0, 1, 2, 3))

    q, k, v = map(by_head, ("query", "key", "value"), inputs)
    products = context.add(Contract("hdq,hdk->khq"), q, k, axes=(0, 2, 3, 1))
    scores = context.add(Scale(context.get("key_dim", int) ** -0.5), products)
    allowed = [
        context.reshaped(mask, (1, mask.shape[1], 1) if number == 0 else (1, 1, mask.shape[1]))
        for number, (_, mask) in enumerate(inputs)
        if mask
    ]
    if pairs:
        allowed.append(context.add(Differs(0), pairs.tensor))
    if is_causal or context.get("sliding_window", int, 0):
        allowed.append(context.add(AttentionBand(bool(is_causal), context.get("sliding_window", int, None)), scores))
    shares = _shares(context, scores, allowed, zeroes)
    mixed = context.add(Contract("khq,hdk->hdq"), _dropped(context, shares), v)
    joined = context.add(Reshape((heads * (v.shape[1] or 0), mixed.shape[2] or -1)), mixed, axes=_SEQUENCE)
    if context.get("use_gate", bool, False):
        joined = arithmetic(context, "multiply", joined, projected("gate", inputs[0].tensor, "sigmoid"))
    return projected("output", joined), shares


@converts("Attention AdditiveAttention")
def _attention(
    context: CallContext,
    inputs: list[Seen],
    mask: object = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> list[Seen]:
    if len(inputs[0].tensor.shape) == 1:
        raise UnsupportedError(
            "On inputs without steps it attends across the batch, but each example must stay one row."
        )
    query, value, key = (context.laid(seen.tensor, rank=1) for seen in [*inputs, inputs[-1]][:3])
    weights, scores = context.spec.weights, context.add(Contract("cq,ck->kq"), query, key)

    def learned(name: str, x: SymbolicTensor) -> SymbolicTensor:
        return (
            arithmetic(context, "multiply", x, context.constant(weights[name], x, learns=True))
            if name in weights
            else x
        )

    if context.spec.kind == "AdditiveAttention" or context.get("score_mode", str, "dot") == "concat":
        width = query.shape[0]
        rows, columns = (
            context.reshaped(query, (query.shape[1], 1, width)),
            context.reshaped(key, (1, key.shape[1], width)),
        )
        pairs = arithmetic(context, "add", rows, columns)
        is_additive = context.spec.kind == "AdditiveAttention"
        pairs = (
            learned("scale", context.activated(pairs, Tanh()))
            if is_additive
            else context.activated(learned("scale", pairs), Tanh())
        )
        sums = context.reshaped(context.add(Reduce("sum", (3,)), pairs), (query.shape[1], key.shape[1]))
        scores = learned("concat_score_weight", context.laid(sums))
    else:
        scores = learned("scale", scores)
    allowed = [context.permuted(keys, (0, 2, 1))] if (keys := inputs[1].mask) else []
    if use_causal_mask or context.get("causal", bool, False):
        allowed.append(context.add(AttentionBand(causal=True), scores))
    shares = _dropped(context, _shares(context, scores, allowed, zeroes=context.file.release >= (3, 16)))
    y = replace(context.add(Contract("kq,ck->cq"), shares, value), axes=_SEQUENCE)
    result = Seen(arithmetic(context, "multiply", y, queries), queries) if (queries := inputs[0].mask) else Seen(y)
    return [result, *[Seen(shares)] * return_attention_scores]

"""PyTorch's attention modules as layers, and the tables of positions that go with them.

Any attention mask is taken to be the causal one. The comparison with the module at the end shows whether it was.
"""

from typing import Any

import numpy as np
from torch import nn

from flatgrad.errors import UnsupportedError
from flatgrad.formats.importing.graph_builder import GraphBuilder, SymbolicTensor
from flatgrad.formats.torch.from_modules import (
    ACTIVATIONS,
    MODULES,
    Stored,
    affine,
    array,
    converts,
    require,
    sequences,
)
from flatgrad.layers.sequence.transformer import MultiHeadAttention, PositionEmbedding, TransformerBlock

_FUNCTIONS = {"relu": "relu", "gelu": "gelu_exact", "silu": "swish"}


class AttentionWeights:
    """The second result of `nn.MultiheadAttention`, which no layer puts out."""


def _is_causal(mask: Any, padding_mask: Any) -> bool:
    if isinstance(mask, SymbolicTensor) or padding_mask is not None:
        raise UnsupportedError("Only a causal mask is supported. For padding, give the network mask= instead.")
    return mask is not None


def _projections(module: Any, prefix: str = "") -> dict[str, Any]:
    require(module, bias_k=None, add_zero_attn=False)
    apart = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
    matrices = map(array, apart) if module.in_proj_weight is None else np.split(array(module.in_proj_weight), 3)
    weights = {f"W{part}": w.T for part, w in zip("qkvo", [*matrices, array(module.out_proj.weight)], strict=True)}
    if module.in_proj_bias is not None:
        biases = [*np.split(array(module.in_proj_bias), 3), array(module.out_proj.bias)]
        weights |= {f"b{part}": b for part, b in zip("qkvo", biases, strict=True)}
    return {prefix + key: values for key, values in weights.items()}


@converts(nn.MultiheadAttention)
def _attention(
    builder: GraphBuilder,
    module: Any,
    query: SymbolicTensor,
    key: SymbolicTensor,
    value: SymbolicTensor,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    **_: Any,
) -> tuple[SymbolicTensor, AttentionWeights]:
    given = [query] if query == key == value else [query, key] if key == value else [query, key, value]
    widths = (module.embed_dim, module.kdim, module.vdim)
    layer = MultiHeadAttention(
        module.embed_dim,
        module.num_heads,
        causal=_is_causal(attn_mask, key_padding_mask),
        has_bias=module.in_proj_bias is not None,
        attention_dropout=module.dropout,
    )
    tensors = [sequences(builder, module, x, width) for x, width in zip(given, widths, strict=False)]
    return builder.add(layer, *tensors, **_projections(module)), AttentionWeights()


@converts(nn.TransformerEncoderLayer)
def _block(
    builder: GraphBuilder,
    module: Any,
    src: SymbolicTensor,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> SymbolicTensor:
    function, attention = module.activation, module.self_attn
    known = ACTIVATIONS.get(type(function), lambda _: _FUNCTIONS.get(getattr(function, "__name__", "")))
    if (activation := known(function)) is None:
        raise UnsupportedError(f"Its activation, {function!r}, is not supported.")
    layer = TransformerBlock(
        attention.num_heads,
        module.linear1.out_features,
        activation,
        causal=_is_causal(src_mask, src_key_padding_mask),
        norm_first=module.norm_first,
        has_bias=module.linear1.bias is not None,
        eps=module.norm1.eps,
        inner_dropout=module.dropout.p,
    )
    weights = _projections(attention, "attention_") | affine(module.norm1, "norm1_") | affine(module.norm2, "norm2_")
    for name, linear in (("hidden", module.linear1), ("out", module.linear2)):
        weights |= {f"{name}_W": array(linear.weight).T} | ({f"{name}_b": array(linear.bias)} if layer.has_bias else {})
    return builder.add(layer, sequences(builder, attention, src, attention.embed_dim), **weights)


@converts(nn.TransformerEncoder)
def _encoder(
    builder: GraphBuilder,
    module: Any,
    src: SymbolicTensor,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> SymbolicTensor:
    for block in module.layers:
        src = _block(builder, block, src, mask, src_key_padding_mask)
    if module.norm is not None and type(module.norm) not in MODULES:
        raise UnsupportedError(f"Its norm, {module.norm!r}, is not supported.")
    return src if module.norm is None else MODULES[type(module.norm)](builder, module.norm, src)


def with_positions(builder: GraphBuilder, x: SymbolicTensor, table: Stored) -> SymbolicTensor:
    """The sum of sequences and the first rows of a table. A buffer stays as it is in training."""
    values = array(table.tensor).squeeze()
    if values.ndim != 2 or len(x.axes) != 3:
        raise UnsupportedError(f"The tensor {table.name!r} cannot be converted: it is no table of positions.")
    builder.begin(table.name.replace(".", "_"), id(table.tensor), is_frozen=not table.tensor.requires_grad)
    return builder.add(PositionEmbedding(len(values)), builder.with_channels_at(x, -1, values.shape[1]), W=values)

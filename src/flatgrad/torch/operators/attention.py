"""Scaled dot-product attention."""

from typing import Any

import numpy as np

from flatgrad.core.expr import Expr
from flatgrad.core.tensor import Tensor
from flatgrad.torch.lowering import Lowering, lowers
from flatgrad.torch.operators.reductions import safe_softmax


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    cx: Lowering, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0, is_causal: bool = False, **options: Any
) -> tuple[Tensor, None]:
    """Scores are indexed `(batch, key, group, head, query)`, so that softmax runs along whole vectors."""
    ops, (batch, heads, queries, width), (_, groups, keys, _) = cx.ops, q.shape, k.shape
    shape, scale = (batch, keys, groups, heads // groups, queries), options.get("scale")
    scores: Expr = ops.einsum("nghqd,ngkd->nkghq", q.reshape(batch, groups, -1, queries, width), k, out=cx.empty(shape))
    scores = scores * (width**-0.5 if scale is None else scale)
    if (mask := options.get("attn_mask")) is not None:
        scores = scores + mask.broadcast_to((batch, heads, queries, keys)).moveaxis(-1, 1).reshape(*shape)
    if is_causal:
        scores = scores + ops.constant(np.where(np.tri(queries, keys).T, 0, -np.inf), q.dtype)[:, None, None]
    mixed = cx.empty((batch, queries, groups, heads // groups, v.shape[-1]))
    ops.einsum("nkghq,ngkd->nqghd", safe_softmax(cx, scores, 1), v, out=mixed)
    return mixed.reshape(batch, queries, heads, -1).transpose(0, 2, 1, 3), None

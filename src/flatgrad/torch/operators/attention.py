"""Scaled dot-product attention."""

from typing import Any

from flatgrad.core.attention import attend
from flatgrad.core.expr import Expr, where
from flatgrad.core.tensor import Tensor
from flatgrad.torch.lowering import Lowering, lowers


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    cx: Lowering, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0, is_causal: bool = False, **options: Any
) -> tuple[Tensor, None]:
    """Heads that share their keys and values get an axis of their own."""
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    split = (heads,) if groups == heads else (groups, heads // groups)
    if groups != heads:
        k, v = (x[:, :, None].broadcast_to((batch, *split, *x.shape[2:])) for x in (k, v))
    bias: Expr | None = None
    if (mask := options.get("attn_mask")) is not None:
        bias = mask.broadcast_to((batch, heads, queries, keys)).moveaxis(-1, -2).reshape(batch, *split, keys, queries)

    def factors(like: Tensor) -> Expr:
        return where(cx.uniform(like.shape, like) < dropout_p, 0, 1 / (1 - dropout_p))

    scale = width**-0.5 if options.get("scale") is None else options["scale"]
    settings: dict[str, Any] = {
        "causal": is_causal,
        "dropout": factors if dropout_p else None,
        "masked": bias is not None,
    }
    mixed = attend(cx.ops, q.reshape(batch, *split, queries, width), k, v, scale, bias=bias, **settings)
    return cx.ops.reshape(mixed, batch, heads, queries, v.shape[-1]), None

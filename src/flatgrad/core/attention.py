"""Scaled dot-product attention. Long sequences run in tiles, as in FlashAttention (Dao et al., 2022).

A tile is one head and a block of its queries. Its scores stay in the cache, and the backward pass computes them again,
so no more than one tile's are in memory at a time. Under a causal mask, a tile leaves out the keys after it.
"""

import math
from collections.abc import Callable, Sequence

from flatgrad.core.expr import Expr, exp, rewritten, stop_gradient, where
from flatgrad.core.ops import Ops, softmax
from flatgrad.core.program import Statement
from flatgrad.core.sizes import smaller, typical
from flatgrad.core.spans import Span, cut
from flatgrad.core.tensor import Tensor

_LEAST_SCORES = 96 * 96
"""With fewer for each head, keeping the weights is faster than computing them again."""
_SCORES_PER_TILE, _QUERIES_PER_TILE = 1 << 15, (32, 64)
_GRAIN = 16
_MOST_BLOCKS = 32
"""Each is planned on its own."""


def attend(
    ops: Ops,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    bias: Expr | None = None,
    causal: bool = False,
    dropout: Callable[[Tensor], Expr] | None = None,
    masked: bool = False,
) -> Tensor:
    """softmax(scale q k' + bias) v, for views of shape `(examples, *heads, steps, features)`.

    Args:
        bias: A formula whose tensors have the rank of the scores, which are indexed `(examples, *heads, key, query)`.
        causal: A query sees the keys up to its own position.
        dropout: Gives the factors on weights that lie like its argument.
        masked: The bias may hide all keys from a query with -inf. That query then gets zeros.
    """
    has_tiles = isinstance(ops, Ops) and ops.backend.runs_tiles and ops.rounds is None  # an export has none
    if has_tiles and typical(q.shape[-2] * k.shape[-2]) >= _LEAST_SCORES:
        return _Tiles(ops, q, k, v, scale, bias, causal, dropout).forward()
    # A new result has axis 1 fastest. So softmax runs along whole vectors, and a step's heads end up side by side.
    heads = "hg"[: q.ndim - 3]
    order = (0, *range(3, q.ndim), 2, 1)
    scores: Expr = ops.einsum(f"n{heads}qd,n{heads}kd->nqk{heads}", q, k).transpose(*order) * scale
    scores = scores if bias is None else scores + bias
    if causal:
        scores = _hiding_later(scores, ops.arange(k.shape[-2]), ops.arange(q.shape[-2]))
    weights = softmax(ops, scores, q.ndim - 2, masked=True) if masked else ops.softmax(scores, q.ndim - 2)
    kept = weights if dropout is None else weights * dropout(weights)
    return ops.einsum(f"n{heads}kq,n{heads}kd->ndq{heads}", kept, v).transpose(*order)


def _hiding_later(scores: Expr, keys: Tensor, queries: Tensor) -> Expr:
    return where(keys[:, None] > queries, -math.inf, scores)


class _Tiles:
    def __init__(
        self,
        ops: Ops,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        bias: Expr | None,
        causal: bool,
        dropout: Callable[[Tensor], Expr] | None,
    ) -> None:
        self.ops, self.q, self.k, self.v, self.scale, self.causal = ops, q, k, v, scale, causal
        self.heads, self.queries, self.keys = q.shape[:-2], q.shape[-2], k.shape[-2]
        self.bias = None if bias is None else rewritten([bias], self._along_queries)[0]
        self.factors = None if dropout is None else dropout(self._empty(self.keys, self.queries))
        self.peaks, self.shares = self._empty(1, self.queries), self._empty(1, self.queries)
        self.places = (ops.arange(self.keys), ops.arange(self.queries)) if causal else None

    def _empty(self, *sizes: int) -> Tensor:
        return self.ops.empty((*self.heads, *sizes), dtype=self.q.dtype)

    def _by_step(self, like: Tensor, width: int | None = None) -> Tensor:
        """With the heads of a step side by side, as the products around attention want them."""
        rank = like.ndim
        shape = (*like.shape[:-1], like.shape[-1] if width is None else width)
        return self.ops.empty(shape, (0, rank - 2, *range(1, rank - 2), rank - 1), like.dtype)

    def _along_queries(self, node: Expr) -> Expr | None:
        """A tile's vectors run along the queries, so its part of a mask should too."""
        if not isinstance(node, Tensor) or node.shape[-1] == 1 or node.strides[-1] in (0, 1):
            return None
        own = node.restride((n if s else 1 for n, s in zip(node.shape, node.strides, strict=True)), node.strides)
        return self.ops.arrange(own, range(node.ndim))

    def _blocks(self) -> list[tuple[Span, Span]]:
        """The keys and the queries of each."""
        least, most = _QUERIES_PER_TILE
        width = min(max(_SCORES_PER_TILE // typical(self.keys), least), most)
        spans = cut(self.queries, min(-(-typical(self.queries) // width), _MOST_BLOCKS), _GRAIN)
        return [(Span(0, smaller(own.stop, self.keys) if self.causal else self.keys), own) for own in spans if own.size]

    def _scores(self, keys: Span, queries: Span) -> Expr:
        scores: Expr = self._products(_steps(self.k, keys), _steps(self.q, queries)) * self.scale
        if self.bias is not None:
            scores = scores + _part(self.bias, keys, queries)
        if self.places is None:
            return scores
        return _hiding_later(scores, _along(self.places[0], -1, keys), _along(self.places[1], -1, queries))

    def _products(self, of_keys: Tensor, of_queries: Tensor) -> Tensor:
        out = self._empty(of_keys.shape[-2], of_queries.shape[-2])
        return self.ops.einsum("...kd,...qd->...kq", of_keys, of_queries, out=out)

    def _dropped(self, weights: Expr, keys: Span, queries: Span) -> Expr:
        return weights if self.factors is None else weights * _part(self.factors, keys, queries)

    def forward(self) -> Tensor:
        ops, start, y = self.ops, len(self.ops.tape), self._by_step(self.q, self.v.shape[-1])
        with ops.tiled(len(self.heads)):
            for keys, queries in self._blocks():
                scores, v = self._scores(keys, queries), _steps(self.v, keys)
                count = queries.size
                top = ops.max(stop_gradient(scores), out=self._empty(1, count))
                peaks = ops.assign(_along(self.peaks, -1, queries), where(top == -math.inf, 0, top))
                kept, sums = self._empty(v.shape[-2], count), ops.assign(self._empty(1, count), 0)
                weights = exp(scores - peaks)
                ops.map(Statement(kept, self._dropped(weights, keys, queries)), Statement(sums, weights, "sum"))
                shares = ops.assign(_along(self.shares, -1, queries), where(sums == 0, 0, 1 / sums))
                mixed = ops.einsum("...kq,...kd->...qd", kept, v, out=self._empty(count, v.shape[-1]))
                ops.assign(_steps(y, queries), mixed * shares[..., 0, :, None])
        inputs = [self.q, self.k, self.v, *([] if self.bias is None else [self.bias])]
        ops.custom_vjp(start, [y], inputs, lambda dy: self._backward(y, dy)[: len(inputs)])
        return y

    def _backward(self, y: Tensor, gradient: Expr) -> Sequence[Tensor]:
        ops, dy = self.ops, self.ops.compute(gradient, y.dtype).broadcast_to(y.shape)
        dq, dk, dv = map(self._by_step, (self.q, self.k, self.v))
        d_bias = ops.assign(self._empty(self.keys, self.queries), 0)  # dead code, unless the bias is trained
        with ops.tiled(len(self.heads)):
            sums = [ops.assign(self._empty(*x.shape[-2:]), 0) for x in (dk, dv)]
            expected = ops.sum(dy * y, out=self._empty(self.queries, 1))[..., None, :, 0]
            for keys, queries in self._blocks():
                own, peaks, shares = (
                    _steps(dy, queries),
                    _along(self.peaks, -1, queries),
                    _along(self.shares, -1, queries),
                )
                weights = exp(self._scores(keys, queries) - peaks) * shares
                d_weights = self._products(_steps(self.v, keys), own)
                d_scores = weights * (self._dropped(d_weights, keys, queries) - _along(expected, -1, queries))
                kept, d_products = (self._empty(*d_weights.shape[-2:]) for _ in range(2))
                ops.map(
                    (kept, self._dropped(weights, keys, queries)),
                    (d_products, d_scores * self.scale),
                    (_block(d_bias, keys, queries), d_scores),
                )
                ops.einsum("...kq,...kd->...qd", d_products, _steps(self.k, keys), out=_steps(dq, queries))
                for total, a, b in zip(sums, (d_products, kept), (_steps(self.q, queries), own), strict=True):
                    ops.einsum("...kq,...qd->...kd", a, b, out=_steps(total, keys), accumulate=True)
            ops.map((dk, sums[0]))
            ops.map((dv, sums[1]))
        return dq, dk, dv, d_bias


def _along(x: Tensor, axis: int, span: Span) -> Tensor:
    """Unlike a slice, it keeps what is known of the span's size."""
    if x.shape[axis] == 1:
        return x
    shape = list(x.shape)
    shape[axis] = span.size
    return x.restride(shape, x.strides, span.start * x.strides[axis])


def _steps(x: Tensor, span: Span) -> Tensor:
    return _along(x, -2, span)


def _block(x: Tensor, keys: Span, queries: Span) -> Tensor:
    return _along(_steps(x, keys), -1, queries)


def _part(formula: Expr, keys: Span, queries: Span) -> Expr:
    return rewritten([formula], lambda x: _block(x, keys, queries) if isinstance(x, Tensor) and x.ndim > 1 else None)[0]

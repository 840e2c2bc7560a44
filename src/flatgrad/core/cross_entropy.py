"""Softmax cross-entropy together with the product that gives its logits, in tiles of classes.

The logits of a real vocabulary are a step's largest buffer. Here only one tile of them exists at a time, and the
backward pass computes each again. That costs a third more multiplications, so it is for logits that would be large.
"""

import math
from collections.abc import Iterator

from flatgrad.core.expr import Expr, exp, log, stop_gradient, where
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor

MOST_STORED_LOGITS = 1 << 26
_CLASSES_PER_TILE = 2048


def linear_cross_entropy(ops: Ops, x: Tensor, weights: Tensor, bias: Tensor | None, labels: Tensor) -> Expr:
    """The loss of each row of `x @ weights + bias`, as `(rows, 1)`. `labels` is a vector of classes."""
    own = ops.sum(x * ops.take(weights.T, labels), 1)
    return _log_sum_exp(ops, x, weights, bias) - (own if bias is None else own + ops.take(bias[:, None], labels))


def _log_sum_exp(ops: Ops, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    start, rows, classes = len(ops.tape), x.shape[0], weights.shape[1]
    firsts = range(0, classes, _CLASSES_PER_TILE)

    def tiles() -> Iterator[tuple[slice, Expr]]:
        for first in firsts:
            part = slice(first, first + _CLASSES_PER_TILE)
            logits = ops.matmul(x, weights[:, part])
            yield part, logits if bias is None else logits + bias[part]

    peaks, sums = (ops.empty((len(firsts), rows, 1), dtype=x.dtype) for _ in range(2))
    for number, (_, logits) in enumerate(tiles()):
        peak = ops.max(stop_gradient(logits), out=peaks[number])
        ops.sum(exp(logits - where(peak == -math.inf, 0, peak)), out=sums[number])
    top = ops.max(peaks, 0)
    result = ops.compute(top + log(ops.sum(sums * exp(peaks - top), 0)))[0]

    def backward(gradient: Expr) -> list[Tensor]:
        dx, dw = ops.empty_like(x, dtype=x.dtype), ops.empty_like(weights, dtype=x.dtype)
        db = ops.empty((classes,), dtype=x.dtype)
        for part, logits in tiles():
            d_logits = ops.compute(exp(logits - result) * gradient)
            ops.matmul(d_logits, weights[:, part].T, out=dx, accumulate=part.start > 0)
            ops.matmul(x.T, d_logits, out=dw[:, part])
            ops.sum(d_logits, out=db[part])
        return [dx, dw, db][: len(inputs)]

    inputs = [x, weights] if bias is None else [x, weights, bias]
    ops.custom_vjp(start, [result], inputs, backward)
    return result

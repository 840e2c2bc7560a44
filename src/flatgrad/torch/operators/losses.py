"""Losses that are faster as a whole, or that check their arguments."""

from typing import Any

import torch

from flatgrad.core.cross_entropy import linear_cross_entropy
from flatgrad.core.expr import Expr, Sloped, log, maximum, where
from flatgrad.core.recorder import shape_of
from flatgrad.core.tensor import Tensor
from flatgrad.torch.lowering import Lowering, lowers, rewrites
from flatgrad.torch.operators import special
from flatgrad.torch.operators.reductions import total

_NONE, _MEAN = 0, 1
"""PyTorch's numbers for reductions. The third is the sum."""


@lowers("nll_loss_forward nll_loss2d_forward", "shaped formulas")
def _negative_log_likelihood(
    cx: Lowering, log_probs: Expr, target: Expr, weight: Expr | None, reduction: int, ignored: int
) -> tuple[Expr, Expr | float]:
    """Each label picks its term from the formula, so the log-probabilities are never stored."""
    shape, labels = shape_of(log_probs), cx.hold(target)
    axis = min(len(shape) - 1, 1)
    labels = labels.reshape(*shape[:axis], 1, *shape[axis + 1 :])
    counts, classes = (
        _counted(cx, labels, shape[axis], ignored),
        cx.positions(shape, axis, cx.counting_type(shape[axis])),
    )
    picked = total(cx, where(cx.hold(where(counts, labels, -1), classes.dtype) == classes, -log_probs, 0), axis)
    return _weighted(cx, picked, labels, counts, weight, reduction)


@lowers("linear_cross_entropy")
def _linear_cross_entropy(
    cx: Lowering, x: Tensor, weights: Tensor, bias: Tensor | None, target: Tensor, *settings: Any
) -> tuple[Expr, Expr | float]:
    """What `fusion` makes of a product, a log-softmax and the operator above."""
    (weight, reduction, ignored), labels = settings, target[:, None]
    counts = _counted(cx, labels, weights.shape[1], ignored)
    picked = where(counts, linear_cross_entropy(cx.ops, x, weights, bias, target), 0)
    return _weighted(cx, picked, labels, counts, weight, reduction)


def _counted(cx: Lowering, labels: Tensor, classes: int, ignored: int) -> Expr:
    counts = labels != ignored
    cx.forbid(counts & ((labels < 0) | (labels >= classes)), "a target is out of bounds.")
    return counts


def _weighted(
    cx: Lowering, picked: Expr, labels: Tensor, counts: Expr, weight: Expr | None, reduction: int
) -> tuple[Expr, Expr | float]:
    shares = where(counts, 1 if weight is None else cx.ops.take(cx.hold(weight)[:, None], labels)[..., 0], 0)
    terms = picked if weight is None else picked * shares
    if reduction == _NONE:
        return cx.hold(terms).reshape(*cx.result.shape), 0
    sums, weights = (total(cx, cx.converted(each, cx.dtype), None).reshape() for each in (terms, shares))
    return sums / weights if reduction == _MEAN else sums, weights


@rewrites("binary_cross_entropy_with_logits")
def _logistic_loss(x: Any, y: Any, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN) -> Any:
    scale = 1 if pos_weight is None else (pos_weight - 1) * y + 1
    terms = (1 - y) * x - scale * torch.nn.functional.logsigmoid(x)
    return _reduced(terms if weight is None else terms * weight, reduction)


@rewrites("binary_cross_entropy")
def _cross_entropy(p: Any, y: Any, weight: Any = None, reduction: int = _MEAN) -> Any:
    if weight is None and reduction == _NONE:
        return NotImplemented
    terms = torch.ops.aten.binary_cross_entropy(p, y, None, _NONE)
    return _reduced(terms if weight is None else terms * weight, reduction)


@lowers("binary_cross_entropy")
def _cross_entropy_terms(cx: Lowering, p: Tensor, y: Tensor, *_: Any) -> Expr:
    """With PyTorch's floors under the logarithms and under the slope's denominator."""
    cx.forbid(~((p >= 0) & (p <= 1) & (y >= 0) & (y <= 1)), "all elements of input and target must be between 0 and 1.")
    yes, no = maximum(log(p), -100), maximum(special.log1p(-p), -100)
    return Sloped((y - 1) * no - y * yes, p, (p - y) / maximum(p * (1 - p), 1e-12), y, no - yes)


def _reduced(terms: torch.Tensor, reduction: int) -> torch.Tensor:
    return terms if reduction == _NONE else terms.mean() if reduction == _MEAN else terms.sum()

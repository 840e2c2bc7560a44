"""Clipping of gradients by their joint norm."""

from collections.abc import Iterable

from flatgrad.core.expr import Expr, Operand, sqrt, where
from flatgrad.core.recorder import Recorder


def global_norm(ops: Recorder, gradients: Iterable[Expr]) -> Expr:
    """The Euclidean norm of all their elements together."""
    squares = ops.assign(ops.empty((1,)), 0)
    for gradient in gradients:
        ops.add_to(squares, gradient * gradient)
    return sqrt(squares)


def clip_factor(norm: Expr, threshold: Operand) -> Expr:
    """What brings a norm down to the threshold. A NaN is passed on."""
    return where(norm <= threshold, 1, threshold / norm)

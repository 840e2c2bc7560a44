"""What a loss says about its own gradient, and what its program takes for granted."""

from collections.abc import Sequence
from typing import Any

from flatgrad.core.autodiff import derive
from flatgrad.core.expr import Expr, as_expr, stop_gradient, with_slope
from flatgrad.core.tensor import Tensor
from flatgrad.errors import FlatgradError
from flatgrad.torch.graph import Backward
from flatgrad.torch.lowering import Lowering, lowers


class OutdatedError(FlatgradError):
    """A program met other values than those for which it was traced. Its step is traced again."""


@lowers("assume", "formulas")
def _assume(
    cx: Lowering, value: Expr, answer: float, error: type[FlatgradError] = OutdatedError, message: str | None = None
) -> list[Expr]:
    cx.step.forbid(as_expr(value) != answer, error, message or cx.node.place)
    return []


@lowers("stop leaf", "formulas")
def _stop(cx: Lowering, x: Expr) -> Expr:
    return stop_gradient(x)


@lowers("replaced", "formulas")
def _replaced(cx: Lowering, old: Expr, new: Expr) -> Expr:
    return with_slope(new, old, 1)


@lowers("grad")
def _grad(cx: Lowering, values: Sequence[Tensor], weights: Sequence[Any], variables: Sequence[Tensor]) -> list[Any]:
    seeds = [(value, 1 if weight is None else weight) for value, weight in zip(values, weights, strict=True)]
    return [0 if dx is None else dx for dx in derive(cx.ops, cx.ops.tape, seeds, variables)]


@lowers("function")
def _function(cx: Lowering, value: Tensor, inputs: Sequence[Tensor | None], backward: Backward) -> Tensor:
    def shares(gradient: Expr) -> list[Any]:
        cx.values[backward.gradient] = cx.hold(gradient).broadcast_to(value.shape)
        cx.lower(backward.nodes)
        found = (share for share, x in zip(backward.shares, inputs, strict=True) if x is not None)
        return [share and cx.operand(share) for share in found]

    start, result = len(cx.ops.tape), cx.copy(stop_gradient(value), value.shape)
    cx.ops.custom_vjp(start, [result], [x for x in inputs if x is not None], shares)
    return result

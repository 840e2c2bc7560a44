"""What scikit-learn's MLP minimizes, where that differs from DL4J's definitions."""

from dataclasses import dataclass, field

from flatgrad.core.expr import Expr, log, where, with_slope
from flatgrad.core.ops import Ops
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.functions.activations import Formula
from flatgrad.functions.losses import BinaryXENT, Loss, Outputs
from flatgrad.layers.base import Flow, Wrapper
from flatgrad.layers.context import Context, masked


class Exp:
    """The name under which stored pickles hold the inverse of Poisson regression's link."""

    def __new__(cls) -> Formula:  # type: ignore[misc]
        return Formula("exp")


class _Canonical(Loss):
    """A loss whose gradient before its own activation is a - y, which does not fade where the activation saturates."""

    def apply(self, ops: Ops, outputs: Outputs, y: Tensor, mask: Expr | None) -> tuple[Expr, Expr]:
        terms = self.term(outputs.a, y)
        terms = terms / y.shape[1] if self.averaged else terms
        weight = None if mask is None else ops.compute(mask)
        return masked(terms, weight), masked(outputs.a - y, weight)


@dataclass(frozen=True)
class LogisticLoss(_Canonical, BinaryXENT):
    """Cross-entropy after a sigmoid."""


class HalfSquaredError(_Canonical):
    """As in `MLPRegressor`, the score is a mean over the outputs, but the gradient is that of their sum."""

    averaged = True

    def term(self, a: Expr, y: Expr) -> Expr:
        return (a - y) ** 2 / 2


class HalfPoissonDeviance(_Canonical):
    """y log(y / a) - y + a, after exp."""

    def term(self, a: Expr, y: Expr) -> Expr:
        return where(y > 0, y * log(y / a), 0) - y + a


def is_penalized(spec: ParamSpec) -> bool:
    return spec.role == "weight" and not (spec.frozen or spec.pretrain_only)


@dataclass(frozen=True)
class Penalized(Wrapper):
    """Adds alpha / 2 |W|^2 to the batch's summed loss. Unlike `l2`, it is then divided by the batch's total weight."""

    alpha: float = field(kw_only=False)

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        flow = self.layer.apply(ctx, x)
        alpha = ctx.ops.constant([self.alpha])  # in a buffer, so that a search over alpha compiles once
        for spec in filter(is_penalized, self.layer.param_specs(x.shape[1:])) if ctx.training else ():
            weights = ctx.params[spec.key]
            ctx.ops.add_to(ctx.step.loss, with_slope(alpha * weights * weights / 2, weights, alpha * weights))
        return flow

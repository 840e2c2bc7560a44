"""Batch normalization."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flatgrad.core.checks import check_number
from flatgrad.core.expr import Expr, Operand, exp, log, maximum, sqrt, stop_gradient, where
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.layers.base import Layer, Shape, require_rank
from flatgrad.layers.context import Context, count, masked

_LOG_VARIANCE_PER_LOG10_STDEV = 2 * math.log(10)
_LEAST_VARIANCE = 1e-30
"""Where the running variance of a constant feature stops falling, before its logarithm would fail."""


@dataclass(frozen=True, kw_only=True)
class BatchNormalization(Layer):
    """gamma * (x - mean) / sqrt(variance + eps) + beta, per feature or channel (Ioffe and Szegedy, 2015).

    Training uses the batch's mean and biased variance; inference uses their running averages. Those are parameters:
    their gradient entries hold the wanted change, which NoOp subtracts.

    Attributes:
        decay: The share of the running averages that each step keeps.
        gamma, beta: Starting values, or with `lock_gamma_beta`, fixed numbers that are not parameters.
        use_log_std: Store `log10stdev` instead of `var`.
    """

    decay: float = 0.9
    eps: float = 1e-5
    gamma: float = 1.0
    beta: float = 0.0
    lock_gamma_beta: bool = False
    use_log_std: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("decay", self.decay, 0, maximum=1)
        check_number("eps", self.eps, 0)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 1, 2, 3, 4)
        return shape

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        row = (1, shape[0])
        learned = {} if self.lock_gamma_beta else {"gamma": self.gamma, "beta": self.beta}
        running = {"mean": 0.0} | ({"log10stdev": 0.0} if self.use_log_std else {"var": 1.0})
        return [
            *(ParamSpec(key, row, start) for key, start in learned.items()),
            *(ParamSpec(key, row, start, self_updating=True, averaged=False) for key, start in running.items()),
        ]

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        ops, params = ctx.ops, {key: view.with_rank(x.ndim) for key, view in ctx.params.items()}
        mask = None if self.dl4j_masks else ctx.mask_for(x)
        mean, variance = stop_gradient(params["mean"]), stop_gradient(self.running_variance(params))
        if ctx.training:
            axes = [0, *range(2, x.ndim)]
            sample = count(ops, None if mask is None else mask[:, :1], x.shape, axes)
            share = 1 / maximum(sample, 1)
            mean = ops.compute(ops.sum(masked(x, mask), axes) * share)
            variance = ops.compute(ops.sum(masked((x - mean) ** 2, mask), axes) * share)
        gain = ops.compute(params.get("gamma", self.gamma) / sqrt(variance + self.eps))
        y = ops.compute(masked((x - mean) * gain + params.get("beta", self.beta), None if ctx.shows_masked else mask))
        if ctx.training:
            rate = (1 - self.decay) * (1 if mask is None else ops.reshape(where(sample > 1, 1, 0), -1, 1))
            self._follow_batch(ctx, y, rate, *(ops.compute(value).reshape(1, x.shape[1]) for value in (mean, variance)))
        return y

    def running_variance(self, params: Mapping[str, Tensor]) -> Expr:
        return exp(_LOG_VARIANCE_PER_LOG10_STDEV * params["log10stdev"]) if self.use_log_std else params["var"]

    def _follow_batch(self, ctx: Context, y: Tensor, rate: Operand, mean: Tensor, variance: Tensor) -> None:
        """The `rate` is 0 where a mask leaves one value or none, which have no variance."""
        old = self.running_variance(ctx.params)
        ctx.move("mean", rate * (mean - ctx.params["mean"]), y)
        if self.use_log_std:
            ratio = maximum((1 - rate) * old + rate * variance, _LEAST_VARIANCE) / maximum(old, _LEAST_VARIANCE)
            ctx.move("log10stdev", log(ratio) / _LOG_VARIANCE_PER_LOG10_STDEV, y)
        else:
            ctx.move("var", rate * (variance - old), y)

"""What a graph's own values add to its loss, or hide from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flatgrad.core.checks import check_number
from flatgrad.core.expr import Expr
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.layers.base import Flow, Layer, Shape, Wrapper
from flatgrad.layers.context import Context, NetworkStep, fit_mask, masked


@dataclass(frozen=True)
class ActivityPenalty(Layer):
    """Passes its input on, and adds `absolute` * |x| + `square` * x^2, summed over each example, to its loss.

    Attributes:
        per_batch: Count the batch's sum, and not its mean.
    """

    absolute: float = 0.0
    square: float = 0.0
    per_batch: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("absolute", "square"):
            check_number(name, getattr(self, name), 0)

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        if isinstance(ctx.step, NetworkStep):  # an export has no loss
            terms = masked(self.absolute * abs(x) + self.square * x * x, ctx.mask_for(x))
            ctx.ops.add_to(ctx.step.loss, terms * ctx.step.batch_size if self.per_batch else terms)
        return x


class WithLabelMask(Wrapper):
    """An output layer whose second input is a mask for its loss. Its predictions are not masked."""

    n_inputs = 2

    def output_shape(self, shape: Shape, mask: Shape) -> Shape:
        return self.layer.output_shape(shape)

    def param_specs(self, shape: Shape, mask: Shape) -> Sequence[ParamSpec]:
        return self.layer.param_specs(shape)

    def forward(self, ctx: Context, x: Tensor, mask: Tensor) -> Flow:
        ctx = ctx.with_mask(ctx.mask)
        if target := ctx.target:
            given = None if target.mask is None else fit_mask(target.mask, target.labels.shape)
            ctx = replace(ctx, target=target._replace(mask=ctx.ops.compute(masked(mask, given))))
        return self.layer.apply(ctx, x)

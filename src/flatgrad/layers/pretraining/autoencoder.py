"""The denoising autoencoder, and what it shares with the variational one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flatgrad.core.checks import check_number, normalize_fields
from flatgrad.core.expr import Expr, maximum, where
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.functions.activations import Activation
from flatgrad.functions.losses import LossLike, as_loss
from flatgrad.layers.base import Flow, Pretrainable, Shape, Vertex, require_rank
from flatgrad.layers.context import Context, count
from flatgrad.layers.dense import Dense, add_bias, linear
from flatgrad.layers.pretraining.reconstructions import LossReconstruction
from flatgrad.layers.vertices.flatten import into_features


@dataclass(frozen=True)
class Encoder(Pretrainable):
    """A layer from `(n_in,)` to a code `(n_out,)`. Sequences are taken step by step; images are flattened."""

    n_out: int
    activation: Activation | str = "identity"

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return into_features(shape)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 1, 2)
        return (self.n_out, *shape[1:])

    def encode(self, ctx: Context, x: Tensor) -> Expr:
        raise NotImplementedError

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        return Flow(self.encode(ctx.with_mask(None) if self.dl4j_masks else ctx, x), mask=ctx.mask)


@dataclass(frozen=True)
class AutoEncoder(Encoder):
    """A dense layer, h = activation(x W + b), that `pretrain` teaches to rebuild x as activation(h Wᵀ + vb).

    Attributes:
        activation: By default the one that follows from `loss`, such as "sigmoid" from "xent".
        corruption: The probability with which pretraining sets each input to 0 (Vincent et al., 2008).
        loss: Compares the reconstruction with the input as it was before that.
        sparsity: If not 0, the mean activation to aim at. Each example's loss gains the squared distances of the
            units' means over the batch from it.
        visible_bias_init: Where vb starts.
    """

    activation: Activation | str | None = None  # type: ignore[assignment]
    corruption: float = field(default=0.3, kw_only=True)
    loss: LossLike = field(default="mse", kw_only=True)
    sparsity: float = field(default=0.0, kw_only=True)
    visible_bias_init: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        normalize_fields(self, activation=self._reconstruction.activation)
        super().__post_init__()
        normalize_fields(
            self,
            corruption=check_number("corruption", self.corruption, 0, maximum=1),
            loss=as_loss(self.loss),
            sparsity=check_number("sparsity", self.sparsity),
            visible_bias_init=check_number("visible_bias_init", self.visible_bias_init),
        )

    @property
    def _reconstruction(self) -> LossReconstruction:
        return LossReconstruction(self.activation, self.loss)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        matrix, width = (shape[0], self.n_out), self._reconstruction.width(shape[0])
        visible_bias = ParamSpec("vb", (1, width), self.visible_bias_init, pretrain_only=True)  # no bias to DL4J
        return [self.weight("W", matrix, matrix), self.bias(self.n_out), visible_bias]

    def encode(self, ctx: Context, x: Tensor) -> Expr:
        return Dense(self.n_out, vars(self)["activation"]).forward(ctx, x)

    def pretrain(self, ctx: Context, x: Tensor) -> None:
        ops, mask = ctx.ops, ctx.mask_for(x)
        corrupted = ops.compute(where(ctx.uniform(x) < self.corruption, 0, x)) if self.corruption else x
        code = ops.compute(self.encode(ctx, corrupted))
        z = ops.compute(add_bias(ctx, linear(ctx, code, ctx.params["W"].T), x.ndim, "vb"))
        self._reconstruction.add_loss(ctx, z, ctx.target.labels if ctx.target else x, mask)
        if self.sparsity:
            axes = [0, *range(2, code.ndim)]
            rows = count(ops, mask, code.shape, axes)
            ops.add_to(ctx.step.loss, rows * (ops.sum(code, axes) / maximum(rows, 1) - self.sparsity) ** 2)

"""The variational autoencoder (Kingma and Welling, 2014)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.expr import Expr, as_expr, exp
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.functions.activations import Activation, as_activation
from flatgrad.layers.axes import as_counts
from flatgrad.layers.base import Flow, Shape
from flatgrad.layers.context import Context, masked
from flatgrad.layers.dense import Dense
from flatgrad.layers.pretraining.autoencoder import Encoder
from flatgrad.layers.pretraining.reconstructions import Reconstruction, add_loss, as_reconstruction
from flatgrad.layers.scope import in_series, scoped


class _Stage(NamedTuple):
    """One of the dense layers inside. Its keys are `prefix` followed by "W" and "b"."""

    prefix: str
    n_out: int
    activation: Activation | str

    def apply(self, ctx: Context, x: Tensor) -> Flow:
        return Dense(self.n_out, self.activation).apply(scoped(ctx, {key: self.prefix + key for key in "Wb"}), x)


def _through(ctx: Context, stages: Sequence[_Stage], x: Tensor) -> Tensor:
    return in_series(ctx, x, [stage.apply for stage in stages]).value


@dataclass(frozen=True)
class VariationalAutoencoder(Encoder):
    """Encodes `(n_in,)` as the mean `(n_out,)` of a Gaussian code, with no sampling.

    `pretrain` also trains the code's variance and a decoder. Its loss is the code's Kullback-Leibler divergence from
    the standard normal, plus the negative log-likelihood of the input. `fit` trains the way to the mean alone.

    Attributes:
        activation: That of the hidden layers, whose widths are `encoder_sizes` and `decoder_sizes`.
        latent_activation: Applied to the code's mean and log variance.
        distribution: Of the data: "gaussian", "bernoulli", "exponential" or a `Reconstruction`.
        n_samples: The codes drawn for each example in pretraining.
    """

    encoder_sizes: Sequence[int] = field(default=(100,), kw_only=True)
    decoder_sizes: Sequence[int] = field(default=(100,), kw_only=True)
    latent_activation: Activation | str = field(default="identity", kw_only=True)
    distribution: Reconstruction | str = field(default="gaussian", kw_only=True)
    n_samples: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(
            self,
            encoder_sizes=as_counts("encoder_sizes", self.encoder_sizes),
            decoder_sizes=as_counts("decoder_sizes", self.decoder_sizes),
            latent_activation=as_activation(self.latent_activation),
            distribution=as_reconstruction(self.distribution),
            n_samples=check_count("n_samples", self.n_samples),
        )

    @property
    def _encoder(self) -> list[_Stage]:
        return [_Stage(f"e{i}", size, self.activation) for i, size in enumerate(self.encoder_sizes)]

    @property
    def _mean(self) -> _Stage:
        return _Stage("pZXMean", self.n_out, self.latent_activation)

    @property
    def _log_variance(self) -> _Stage:
        return _Stage("pZXLogStd2", self.n_out, self.latent_activation)

    def _decoder(self, n_in: int) -> list[_Stage]:
        hidden = [_Stage(f"d{i}", size, self.activation) for i, size in enumerate(self.decoder_sizes)]
        return [*hidden, _Stage("pXZ", as_reconstruction(self.distribution).width(n_in), "identity")]

    def _specs(self, n_in: int, stages: Sequence[_Stage]) -> list[ParamSpec]:
        specs = []
        for prefix, n_out, _ in stages:
            specs += [self.weight(prefix + "W", (n_in, n_out), (n_in, n_out)), self.bias(n_out, prefix + "b")]
            n_in = n_out
        return specs

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        hidden = (shape[0], *self.encoder_sizes)[-1]
        unsupervised = self._specs(hidden, [self._log_variance, *self._decoder(shape[0])])
        return [
            *self._specs(shape[0], [*self._encoder, self._mean]),
            *(replace(spec, pretrain_only=True) for spec in unsupervised),
        ]

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        return _through(ctx, [*self._encoder, self._mean], x)

    def pretrain(self, ctx: Context, x: Tensor) -> None:
        mean, log_variance = self.reconstruct(ctx, x, self.n_samples)
        # A masked row has mean 0 and variance 1, so it adds nothing.
        ctx.ops.add_to(ctx.step.loss, (mean * mean + exp(log_variance) - 1 - log_variance) / 2)

    def decode(self, ctx: Context, codes: Tensor, n_in: int) -> Expr:
        """The mean of the data's distribution."""
        return as_reconstruction(self.distribution).mean(ctx, _through(ctx, self._decoder(n_in), codes), n_in)

    def reconstruct(self, ctx: Context, x: Tensor, samples: int) -> tuple[Tensor, Tensor]:
        """Add the input's mean negative log-likelihood to the loss. Returns the code's mean and log variance."""
        ops, mask = ctx.ops, ctx.mask_for(x)
        hidden = _through(ctx, self._encoder, x)
        mean, log_variance = (_through(ctx, [stage], hidden) for stage in (self._mean, self._log_variance))

        # The samples get a last axis of their own, and go through the decoder together.
        noise = ctx.normal(ops.activations((*mean.shape, samples)))
        codes = ops.arrange(mean[..., None] + noise * exp(log_variance[..., None] / 2))
        decoded = _through(ctx.with_mask(None), self._decoder(x.shape[1]), codes)
        weight = masked(as_expr(1 / samples), None if mask is None else mask[..., None])
        original = ctx.target.labels if ctx.target else x
        add_loss(self.distribution, ctx, decoded, original[..., None], weight)
        return mean, log_variance

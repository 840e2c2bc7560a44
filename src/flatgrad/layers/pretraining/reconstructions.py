"""How an autoencoder's decoder describes the data, and what a bad description costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.expr import Expr, exp, softplus
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, DataError, ShapeError, look_up
from flatgrad.functions.activations import Activation, Sigmoid, as_activation
from flatgrad.functions.labels import SIGNS
from flatgrad.functions.losses import BinaryXENT, Loss, LossLike, Poisson, as_loss
from flatgrad.layers.context import Context, masked

__all__ = ["Bernoulli", "Composite", "Exponential", "Gaussian", "LossReconstruction", "Reconstruction"]


@dataclass(frozen=True)
class Reconstruction:
    """A distribution of the data, whose parameters the decoder computes."""

    def width(self, n_in: int) -> int:
        """The number of decoder outputs for `n_in` features."""
        return n_in

    def add_loss(self, ctx: Context, z: Tensor, x: Tensor, weight: Expr | None) -> None:
        """Add the weighted negative log-likelihood of `x`, given the decoder's `z`, to the step's loss."""
        raise NotImplementedError

    def mean(self, ctx: Context, z: Tensor, n_in: int) -> Expr:
        """Of the `n_in` features, given the decoder's `z`."""
        return ctx.activate(getattr(self, "activation", "identity"), z)[:, :n_in]

    def judge(self, ctx: Context, z: Tensor, x: Tensor, weight: Expr | None, dz: Tensor) -> None:
        """`add_loss`, which also fills `dz` with the gradient. A subclass defines either."""
        own = ctx.ops.assign(ctx.ops.empty_like(z), z)
        self.add_loss(ctx, own, x, weight)
        ctx.ops.assign(dz, ctx.ops.grad(ctx.step.loss, own))


def add_loss(kind: Reconstruction | str, ctx: Context, z: Tensor, x: Tensor, weight: Expr | None) -> None:
    """A distribution's `add_loss`, or its `judge` if it gives the gradient by hand."""
    distribution, start = as_reconstruction(kind), len(ctx.ops.tape)
    if type(distribution).judge is Reconstruction.judge:
        distribution.add_loss(ctx, z, x, weight)
    else:
        distribution.judge(ctx, z, x, weight, dz := ctx.ops.empty_like(z))
        ctx.ops.custom_vjp(start, [ctx.step.loss], [z], lambda d_loss: [d_loss * dz])


def _check_features(ctx: Context, loss: Loss, x: Tensor, weight: Expr | None) -> None:
    """The features are the labels here. They may come from earlier layers, so the program checks them."""
    if ctx.training and (wanted := loss.label_range) and wanted is not SIGNS:
        is_wrong = wanted.doubtful(x) if weight is None else wanted.doubtful(x) & (weight > 0)
        message = (
            f"Layer {ctx.name!r} can only rebuild {wanted.wanted}, but its input has others. "
            'Scale the input, or use the loss "mse" or the distribution "gaussian".'
        )
        ctx.step.forbid(is_wrong, DataError, message)


@dataclass(frozen=True)
class _Activated(Reconstruction):
    activation: Activation | str = "identity"

    def __post_init__(self) -> None:
        normalize_fields(self, activation=as_activation(self.activation))


class Gaussian(_Activated):
    """For real numbers. After `activation`, the decoder gives all means and then all log variances."""

    def width(self, n_in: int) -> int:
        return 2 * n_in

    def add_loss(self, ctx: Context, z: Tensor, x: Tensor, weight: Expr | None) -> None:
        a, n_in = ctx.activate(self.activation, z), x.shape[1]
        error, log_variance = a[:, :n_in] - x, a[:, n_in:]
        terms = (math.log(2 * math.pi) + log_variance + error * error * exp(-log_variance)) / 2
        ctx.ops.add_to(ctx.step.loss, masked(terms, weight))


@dataclass(frozen=True)
class Bernoulli(_Activated):
    """For values from 0 to 1. After `activation`, the decoder gives the probability of a 1."""

    activation: Activation | str = "sigmoid"

    def add_loss(self, ctx: Context, z: Tensor, x: Tensor, weight: Expr | None) -> None:
        _check_features(ctx, BinaryXENT(), x, weight)
        if self.activation == Sigmoid():  # this form stays exact where the probability rounds to 0 or 1
            ctx.ops.add_to(ctx.step.loss, masked(softplus(z) - x * z, weight))
        else:
            LossReconstruction(self.activation, BinaryXENT()).add_loss(ctx, z, x, weight)


class Exponential(_Activated):
    """For values from 0 up. After `activation`, the decoder gives the log of the rate."""

    def mean(self, ctx: Context, z: Tensor, n_in: int) -> Expr:
        return exp(-super().mean(ctx, z, n_in))

    def add_loss(self, ctx: Context, z: Tensor, x: Tensor, weight: Expr | None) -> None:
        _check_features(ctx, Poisson(), x, weight)
        log_rate = ctx.activate(self.activation, z)
        ctx.ops.add_to(ctx.step.loss, masked(x * exp(log_rate) - log_rate, weight))


@dataclass(frozen=True)
class LossReconstruction(_Activated):
    """An ordinary `loss` in place of a likelihood. A missing `activation` follows from it."""

    activation: Activation | str | None = None  # type: ignore[assignment]
    loss: LossLike = "mse"

    def __post_init__(self) -> None:
        normalize_fields(self, activation=self.activation or as_loss(self.loss).usual_activation or "identity")
        super().__post_init__()
        normalize_fields(self, loss=as_loss(self.loss))

    def width(self, n_in: int) -> int:
        if as_loss(self.loss).label_width(n_in) != n_in:
            raise ShapeError(f"{self.loss} does not compare outputs with as many labels. Choose another loss.")
        return n_in

    def add_loss(self, ctx: Context, z: Tensor, x: Tensor, weight: Expr | None) -> None:
        _check_features(ctx, as_loss(self.loss), x, weight)
        ctx.judge(z, vars(self)["activation"], as_loss(self.loss), x.broadcast_to(z.shape), weight)


@dataclass(frozen=True)
class Composite(Reconstruction):
    """A distribution for each run of features, as in `Composite([(3, "gaussian"), (10, "bernoulli")])`."""

    parts: Sequence[tuple[int, Reconstruction | str]]

    def __post_init__(self) -> None:
        if not all(isinstance(part, tuple | list) and len(part) == 2 for part in self.parts):
            raise ConfigurationError(f'Composite takes pairs such as (3, "gaussian"), but got {self.parts!r}.')
        parts = tuple((check_count("A part's size", size), as_reconstruction(kind)) for size, kind in self.parts)
        normalize_fields(self, parts=parts)

    def width(self, n_in: int) -> int:
        if (covered := sum(size for size, _ in self.parts)) != n_in:
            raise ShapeError(f"The distribution's parts cover {covered} features, but there are {n_in}. Resize them.")
        return sum(as_reconstruction(kind).width(size) for size, kind in self.parts)

    def add_loss(self, ctx: Context, z: Tensor, x: Tensor, weight: Expr | None) -> None:
        for size, kind in self.parts:
            part = as_reconstruction(kind)
            width = part.width(size)
            add_loss(part, ctx, z[:, :width], x[:, :size], weight)
            z, x = z[:, width:], x[:, size:]

    def mean(self, ctx: Context, z: Tensor, n_in: int) -> Expr:
        means = []
        for size, kind in self.parts:
            width = as_reconstruction(kind).width(size)
            means.append(as_reconstruction(kind).mean(ctx, z[:, :width], size))
            z = z[:, width:]
        return ctx.ops.concat(means)


RECONSTRUCTIONS: dict[str, Callable[[], Reconstruction]] = {
    "gaussian": Gaussian,
    "bernoulli": Bernoulli,
    "exponential": Exponential,
}


def as_reconstruction(kind: Reconstruction | str) -> Reconstruction:
    return kind if isinstance(kind, Reconstruction) else look_up("distribution", kind, RECONSTRUCTIONS)()

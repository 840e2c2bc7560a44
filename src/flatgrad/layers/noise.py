"""Dropout and its variants, which disturb a layer's input, and noise on its weights. All act in training only."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.expr import Expr, Operand, as_expr, exp, sqrt, where
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError
from flatgrad.functions import initializers
from flatgrad.functions.activations import SELU
from flatgrad.layers.context import Context
from flatgrad.updaters.schedules import Scheduled, check_scheduled


@dataclass(frozen=True)
class InputNoise:
    """A random change of the form x * factor + shift."""

    def draw(self, ctx: Context, x: Tensor) -> tuple[Operand, Operand | None]:
        """This step's factor and shift."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Rated:
    rate: Scheduled = 0.5

    def __post_init__(self) -> None:
        normalize_fields(self, rate=check_scheduled("The probability of dropping", self.rate, below=1))

    def _rate(self, ctx: Context) -> Expr:
        return as_expr(ctx.step.values.scheduled(self.rate))


@dataclass(frozen=True)
class BernoulliDropout(_Rated, InputNoise):
    """Drops each value with probability `rate` and scales the others up. A plain number for `dropout` means this."""

    def _draws(self, ctx: Context, x: Tensor) -> Tensor:
        return ctx.uniform(x)

    def draw(self, ctx: Context, x: Tensor) -> tuple[Operand, Operand | None]:
        rate = self._rate(ctx)
        return where(self._draws(ctx, x) < rate, 0, 1 / (1 - rate)), None


class SpatialDropout(BernoulliDropout):
    """Drops whole channels of each example."""

    def _draws(self, ctx: Context, x: Tensor) -> Tensor:
        return ctx.uniform(x[:, :, *[0] * (x.ndim - 2)]).with_rank(x.ndim)


@dataclass(frozen=True)
class TiedDropout(BernoulliDropout):
    """Drops all values along `axes` together, where the batch is axis 0 and the features are 1."""

    axes: Sequence[int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, axes=tuple(check_count("An axis", axis, 0) for axis in self.axes))

    def _draws(self, ctx: Context, x: Tensor) -> Tensor:
        return ctx.uniform(x[tuple(slice(1 if axis in self.axes else None) for axis in range(x.ndim))])


@dataclass(frozen=True)
class AlphaDropout(_Rated, InputNoise):
    """Dropout that keeps the mean and variance of SELU activations (Klambauer et al., 2017)."""

    alpha: float = SELU.ALPHA
    scale: float = SELU.SCALE

    def draw(self, ctx: Context, x: Tensor) -> tuple[Operand, Operand | None]:
        rate, floor = self._rate(ctx), -self.scale * self.alpha
        gain = 1 / sqrt((1 - rate) * (1 + floor**2 * rate))
        dropped = ctx.uniform(x) < rate
        return where(dropped, 0, gain), gain * floor * (dropped - rate)


@dataclass(frozen=True)
class GaussianDropout(_Rated, InputNoise):
    """Multiplies by normal noise with mean 1 and the variance of dropout at `rate`."""

    def draw(self, ctx: Context, x: Tensor) -> tuple[Operand, Operand | None]:
        rate = self._rate(ctx)
        return 1 + sqrt(rate / (1 - rate)) * ctx.normal(x), None


@dataclass(frozen=True)
class GaussianNoise(InputNoise):
    """Adds normal noise."""

    stddev: Scheduled

    def __post_init__(self) -> None:
        normalize_fields(self, stddev=check_scheduled("stddev", self.stddev))

    def draw(self, ctx: Context, x: Tensor) -> tuple[Operand, Operand | None]:
        return 1, ctx.normal(x) * ctx.step.values.scheduled(self.stddev)


@dataclass(frozen=True, kw_only=True)
class ParamNoise:
    """A random change of the weights for one step. Their gradient is applied to the stored weights as it is."""

    apply_to_biases: bool = False

    def disturb(self, ctx: Context, param: Tensor) -> Expr:
        raise NotImplementedError


@dataclass(frozen=True)
class DropConnect(_Rated, ParamNoise):
    """Drops each weight with probability `rate`. As in DL4J, the others are not scaled up."""

    def disturb(self, ctx: Context, param: Tensor) -> Expr:
        return where(ctx.uniform(param) < self._rate(ctx), 0, param)


def _truncated_normal(ctx: Context, like: Tensor) -> Expr:
    value: Operand = 0.0
    for _ in range(5):  # all five draws miss once in five million times
        draw = ctx.normal(like)
        value = where(abs(draw) <= 2, draw, value)
    return as_expr(value)


_SAMPLERS: dict[type, Callable[..., Operand]] = {
    initializers.Constant: lambda d, ctx, like: d.value,
    initializers.Uniform: lambda d, ctx, like: d.lower + (d.upper - d.lower) * ctx.uniform(like),
    initializers.Normal: lambda d, ctx, like: d.mean + d.std * ctx.normal(like),
    initializers.LogNormal: lambda d, ctx, like: exp(d.mean + d.std * ctx.normal(like)),
    initializers.TruncatedNormal: lambda d, ctx, like: d.mean + d.std * _truncated_normal(ctx, like),
    initializers.Binomial: lambda d, ctx, like: sum(ctx.uniform(like) < d.probability for _ in range(d.trials)),
}


@dataclass(frozen=True)
class WeightNoise(ParamNoise):
    """Adds draws from `distribution` to the weights, or multiplies by them."""

    distribution: initializers.Distribution
    additive: bool = True

    def __post_init__(self) -> None:
        if type(self.distribution) not in _SAMPLERS:
            choices = ", ".join(kind.__name__ for kind in _SAMPLERS)
            raise ConfigurationError(f"WeightNoise cannot draw from {self.distribution!r}. Choose one of: {choices}.")

    def disturb(self, ctx: Context, param: Tensor) -> Expr:
        noise = _SAMPLERS[type(self.distribution)](self.distribution, ctx, param)
        return param + noise if self.additive else param * noise

"""Loss functions, with DL4J's definitions. Axis 1 holds the C outputs of each example, step or pixel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from flatgrad.core.checks import check_count, check_number, normalize_fields
from flatgrad.core.derivatives import derivative
from flatgrad.core.expr import Expr, clip, equal, exp, log, maximum, softplus, sqrt, stop_gradient, where, with_slope
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, DataError, FlatgradError, ShapeError, look_up
from flatgrad.functions.activations import (
    Activation,
    HardSigmoid,
    LogSoftmax,
    Pullback,
    Sigmoid,
    Softmax,
    as_activation,
)
from flatgrad.functions.labels import (
    ABOVE_MINUS_ONE,
    AMOUNTS,
    DISTRIBUTIONS,
    NON_ZERO,
    PROBABILITIES,
    SIGNS,
    LabelRange,
)

FLOOR = 1e-5
"""DL4J's guard against dividing by zero."""


class Outputs(NamedTuple):
    """What a loss judges: the activations `a`, the function that made them, and the way back through it.

    `are_classes` says that the labels came as class indices, so that each row of them adds up to 1. With
    `dl4j_masks`, padding can reach the result as in DL4J, where a row of labels that is all 0 has a gradient.
    `forbid` stops the step with an error if a formula is true anywhere.
    """

    a: Tensor
    activation: Activation
    pullback: Pullback
    are_classes: bool = False
    dl4j_masks: bool = False
    forbid: Callable[[Expr, type[FlatgradError], str], None] | None = None


def _weighted(value: Expr, *weights: Expr | None) -> Expr:
    for weight in weights:
        if weight is not None:
            value = where(equal(weight, 0), 0, value * weight)  # what is left out need not be finite
    return value


@dataclass(frozen=True)
class Loss:
    """A subclass defines `term`, a formula for one output, or `per_example`, which sees whole tensors.

    Attributes:
        weights: One factor per output, such as class weights.
    """

    weights: Sequence[float] | None = field(default=None, kw_only=True)

    averaged: ClassVar[bool] = False
    """Whether the terms are divided by C."""

    negative_label: ClassVar[float] = 0
    """What the other classes get when labels come as class indices."""

    usual_activation: ClassVar[str | None] = None
    """What an output layer gets if it is given this loss alone."""

    label_range: ClassVar[LabelRange | None] = None
    """The labels that it can take, if not all."""

    def __post_init__(self) -> None:
        if self.weights is not None:
            normalize_fields(self, weights=tuple(check_number("A loss weight", w) for w in self.weights))

    def term(self, a: Expr, y: Expr) -> Expr:
        raise NotImplementedError

    def per_example(self, ops: Ops, output: Tensor, label: Tensor) -> Expr:
        """From `(N, C, *space)` tensors to each example's loss, `(N, 1)`. The gradient is derived.

        The result may also keep the axes of the outputs, steps or pixels, and is then weighed and summed over those.
        What a mask hides is 0 in both tensors.
        """
        raise NotImplementedError

    @property
    def _sees_whole(self) -> bool:
        return type(self).per_example is not Loss.per_example

    def _computes_as(self, kind: type[Loss]) -> bool:
        """Whether a subclass has left the formula of `kind` as it is, so that its shortcuts hold."""
        return type(self).term is kind.term and not self._sees_whole

    def slope(self, a: Expr, y: Expr) -> Expr:
        """The derivative of `term` by `a`. It is derived, unless a subclass gives it."""
        return derivative(self.term(a, y), a)

    def label_width(self, n_out: int) -> int:
        """The number of label columns that go with `n_out` outputs."""
        if self.weights is not None and len(self.weights) != n_out:
            raise ShapeError(f"The loss has {len(self.weights)} weights for {n_out} outputs. Give one per output.")
        return n_out

    def terms_and_slopes(self, ops: Ops, a: Tensor, y: Tensor) -> tuple[Expr, Expr]:
        """Terms that add up to the loss, and its derivative by `a`. Losses that mix outputs override this."""
        term, slope = self.term(a, y), self.slope(a, y)
        return (term / a.shape[1], slope / a.shape[1]) if self.averaged else (term, slope)

    def apply(self, ops: Ops, outputs: Outputs, y: Tensor, mask: Expr | None) -> tuple[Expr, Expr]:
        """Terms that add up to the loss, and its gradient before the activation. `mask` weighs the terms."""
        try:
            if self._sees_whole:
                terms = self._whole_terms(ops, outputs, y, mask)
                return terms, outputs.pullback(ops.grad(terms, outputs.a))
            terms, slopes = self.terms_and_slopes(ops, outputs.a, y)
        except AttributeError as error:
            if not isinstance(error.obj, Expr):
                raise
            raise ConfigurationError(
                f"Its loss asks a formula for {error.name!r}, which it does not have. Element functions are in "
                "fg.expr. To sum or compare outputs, subclass fg.losses.Loss, define per_example(self, ops, output, "
                "label), and use ops.sum(formula, axis) or ops.max there."
            ) from error
        weights = self._weights(ops, y.ndim)
        return _weighted(terms, weights, mask), outputs.pullback(_weighted(slopes, weights, mask))

    def _whole_terms(self, ops: Ops, outputs: Outputs, y: Tensor, mask: Expr | None) -> Expr:
        """The result of `per_example`, under the mask and the weights."""
        a, name = outputs.a, f"{type(self).__name__}.per_example"
        factor = None if mask is None else ops.compute(mask)
        if factor is not None and any(size != 1 for size in factor.shape[1:]):
            a, y = (ops.compute(where(equal(factor, 0), 0, values)) for values in (a, y))
        if not isinstance(result := self.per_example(ops, a, y), Expr):
            raise ConfigurationError(f"{name} must return a formula, but gave {result!r:.60}.")
        terms = (given := ops.compute(result)).with_rank(a.ndim)
        sizes = list(zip(terms.shape, a.shape, strict=False))
        if terms.ndim != a.ndim or terms.shape[0] != a.shape[0] or any(own not in (1, full) for own, full in sizes):
            raise ShapeError(
                f"{name} must give shape ({a.shape[0]}, 1) for outputs of shape {a.shape}, but gave {given.shape}. "
                "Sum over all axes but the first, as in ops.sum(formula, axis=1)."
            )
        if self.weights is not None and terms.shape[1] != len(self.weights):
            raise ShapeError(f"The loss has weights, so {name} must give a column for each, but gave {given.shape}.")
        if factor is not None and (summed := [i for i, (own, _) in enumerate(sizes) if own == 1 != factor.shape[i]]):
            finer, factor = factor, ops.max(factor, summed)
            if outputs.forbid:
                outputs.forbid(
                    (finer > 0) & (finer < factor),
                    DataError,
                    f"{name} gives one figure for outputs, steps or pixels whose weights differ. Use a mask of 0 and "
                    "1 and one weight per example, or let its result keep those axes.",
                )
        return _weighted(terms, self._weights(ops, a.ndim), factor)

    def _weights(self, ops: Ops, ndim: int) -> Tensor | None:
        return None if self.weights is None else ops.constant([self.weights]).with_rank(ndim)


class L2(Loss):
    """(a - y)^2."""

    usual_activation = "identity"

    def term(self, a: Expr, y: Expr) -> Expr:
        return (a - y) ** 2


class MSE(L2):
    """(a - y)^2 / C."""

    averaged = True


class L1(Loss):
    """|a - y|."""

    usual_activation = "identity"

    def term(self, a: Expr, y: Expr) -> Expr:
        return abs(a - y)


class MAE(L1):
    """|a - y| / C."""

    averaged = True


class MAPE(Loss):
    """100 |(y - a) / y| / C."""

    usual_activation = "identity"
    label_range = NON_ZERO
    averaged = True

    def term(self, a: Expr, y: Expr) -> Expr:
        return 100 * abs((y - a) / y)


class MSLE(Loss):
    """log((1 + a) / (1 + y))^2 / C."""

    usual_activation = "softplus"
    label_range = ABOVE_MINUS_ONE
    averaged = True

    def term(self, a: Expr, y: Expr) -> Expr:
        return log((1 + a) / (1 + y)) ** 2


@dataclass(frozen=True)
class MCXENT(Loss):
    """Cross-entropy, -y log(a).

    After softmax the gradient is a sum(y) - y, and only the score clips a by `clip_eps`.
    """

    clip_eps: float = 1e-10

    usual_activation = "softmax"
    label_range = DISTRIBUTIONS

    def term(self, a: Expr, y: Expr) -> Expr:
        return -y * log(a)

    def apply(self, ops: Ops, outputs: Outputs, y: Tensor, mask: Expr | None) -> tuple[Expr, Expr]:
        if outputs.activation != Softmax() or not self._computes_as(MCXENT):
            return super().apply(ops, outputs, y, mask)
        a, weights = outputs.a, self._weights(ops, y.ndim)
        terms = self.term(clip(a, self.clip_eps, 1 - self.clip_eps), y)
        mask = None if mask is None else ops.compute(mask)
        per_row, per_output = (mask, None) if mask is None or mask.shape[1] == 1 else (None, mask)
        counted = _weighted(y, weights, per_output)
        if outputs.are_classes and counted is y:
            delta = a - y
        else:
            total = ops.sum(counted, 1)
            delta = a * (where(equal(total, 0), 1, total) if outputs.dl4j_masks and counted is y else total) - counted
        return _weighted(terms, weights, mask), _weighted(delta, per_row)


class NegativeLogLikelihood(MCXENT):
    """DL4J's other name for MCXENT."""


class SparseMCXENT(MCXENT):
    """MCXENT for which DL4J expects class indices. Here every loss takes them."""


@dataclass(frozen=True)
class BinaryXENT(Loss):
    """-y log(a) - (1 - y) log(1 - a), with a clipped by `clip_eps`.

    After a sigmoid the gradient is a - y. DL4J's fades past the clip, so that a confident mistake stays.
    """

    clip_eps: float = 1e-5

    usual_activation = "sigmoid"
    label_range = PROBABILITIES

    def term(self, a: Expr, y: Expr) -> Expr:
        a = with_slope(clip(a, self.clip_eps, 1 - self.clip_eps), a, 1)
        return -y * log(a) - (1 - y) * log(1 - a)

    def apply(self, ops: Ops, outputs: Outputs, y: Tensor, mask: Expr | None) -> tuple[Expr, Expr]:
        terms, delta = super().apply(ops, outputs, y, mask)
        is_canonical = outputs.activation == Sigmoid() and self._computes_as(BinaryXENT)
        return terms, _weighted(outputs.a - y, self._weights(ops, y.ndim), mask) if is_canonical else delta


class KLD(Loss):
    """y log(y / a), with both clipped to [1e-5, 1] in the score. As in DL4J, the gradient knows no clipping."""

    usual_activation = "softmax"
    label_range = PROBABILITIES

    def term(self, a: Expr, y: Expr) -> Expr:
        clipped = clip(y, FLOOR, 1)
        return with_slope(clipped * log(clipped / clip(a, FLOOR, 1)), log(a), -y)


class Poisson(Loss):
    """a - y log(a)."""

    usual_activation = "softplus"
    label_range = AMOUNTS

    def term(self, a: Expr, y: Expr) -> Expr:
        return a - y * log(a)


def _margin(a: Expr, y: Expr) -> Expr:
    return where(equal(y, 0), -a, y * a)


class Hinge(Loss):
    """max(0, 1 - y a), for labels of -1 and 1. As in Keras, 0 counts as -1."""

    usual_activation = "identity"
    label_range = SIGNS
    negative_label = -1

    def term(self, a: Expr, y: Expr) -> Expr:
        return where(_margin(a, y) >= 1, 0, 1 - _margin(a, y))


class SquaredHinge(Loss):
    """The square of `Hinge`."""

    usual_activation = "identity"
    label_range = SIGNS
    negative_label = -1

    def term(self, a: Expr, y: Expr) -> Expr:
        return maximum(1 - _margin(a, y), 0) ** 2


class Wasserstein(Loss):
    """y a / C."""

    usual_activation = "identity"
    averaged = True

    def term(self, a: Expr, y: Expr) -> Expr:
        return y * a


class _Mixing(Loss):
    """A loss in which a term depends on several outputs."""

    def _terms(self, ops: Ops, a: Tensor, y: Tensor, mask: Expr | None) -> Expr:
        raise NotImplementedError

    def terms_and_slopes(self, ops: Ops, a: Tensor, y: Tensor, mask: Expr | None = None) -> tuple[Expr, Expr]:
        terms = self._terms(ops, a, y, mask)
        return terms, ops.grad(terms, a)

    def apply(self, ops: Ops, outputs: Outputs, y: Tensor, mask: Expr | None) -> tuple[Expr, Expr]:
        if self._sees_whole:
            return super().apply(ops, outputs, y, mask)
        terms, slopes = self.terms_and_slopes(ops, outputs.a, y, mask)
        return terms, outputs.pullback(slopes)


class CosineProximity(_Mixing):
    """Minus the cosine of the angle between a and y. `weights` and masks weigh the dot product, not the norms."""

    usual_activation = "identity"

    def _terms(self, ops: Ops, a: Tensor, y: Tensor, mask: Expr | None) -> Expr:
        squares = ops.sum(a * a, 1)
        damped = ops.compute(with_slope(a, a, squares / maximum(squares, FLOOR)))  # DL4J's gradient fades near a = 0
        own, others = (maximum(sqrt(ops.sum(x * x, 1)), FLOOR) for x in (damped, y))
        return -damped * _weighted(y, self._weights(ops, y.ndim), mask) / ops.compute(own * others)


@dataclass(frozen=True)
class FMeasure(_Mixing):
    """One minus the batch's F-measure, from soft counts. It takes one output, or two with the second positive.

    Of two outputs, `weights` count each example by its class. The weight of one output is a factor on the loss.
    """

    beta: float = 1.0

    usual_activation = "softmax"
    label_range = PROBABILITIES

    def label_width(self, n_out: int) -> int:
        if n_out > 2:
            raise ShapeError(f"FMeasure takes one or two outputs, but there are {n_out}. Use mcxent for more classes.")
        return n_out

    def _terms(self, ops: Ops, a: Tensor, y: Tensor, mask: Expr | None) -> Expr:
        weights, has_two = self._weights(ops, y.ndim), y.shape[1] == 2
        is_positive = ops.constant([[0, 1][-y.shape[1] :]]).with_rank(y.ndim)
        counted = _weighted(is_positive, mask, ops.sum(weights * y, 1) if has_two and weights is not None else None)
        hits = ops.sum(counted * (1 + self.beta**2) * y * a)
        total = ops.sum(counted * (self.beta**2 * y + a))
        return _weighted(where(total > 0, 1 - hits / total, 0), None if has_two else weights)


class MultiLabel(_Mixing):
    """The mean of exp(a_negative - a_positive) over all pairs of labels (Zhang and Zhou, 2006).

    With `weights` or a mask, a pair has the factor of its positive label. A masked output is in no pair.
    """

    usual_activation = "identity"
    label_range = PROBABILITIES

    def _terms(self, ops: Ops, a: Tensor, y: Tensor, mask: Expr | None) -> Expr:
        counts = None if mask is None else where(mask > 0, 1, 0)
        positive = _weighted(y * exp(-a), self._weights(ops, y.ndim), mask)
        pairs = ops.sum(_weighted(y, counts), 1) * ops.sum(_weighted(1 - y, counts), 1)
        return positive * ops.sum(_weighted((1 - y) * exp(a), counts), 1) / maximum(pairs, 1)


@dataclass(frozen=True)
class MixtureDensity(_Mixing):
    """Negative log-likelihood of labels of `width` columns under a mixture of isotropic Gaussians (Bishop, 1994).

    The outputs are `mixtures` logits, as many log standard deviations, and then each component's mean.
    """

    mixtures: int
    width: int

    usual_activation = "identity"

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, mixtures=check_count("mixtures", self.mixtures), width=check_count("width", self.width))

    def label_width(self, n_out: int) -> int:
        if self.weights is not None:
            raise ShapeError("MixtureDensity has one term for all outputs, so it takes no weights. Use sample_weight.")
        if n_out != (needed := self.mixtures * (self.width + 2)):
            raise ShapeError(f"{self} needs mixtures * (width + 2) = {needed} outputs, but there are {n_out}.")
        return self.width

    def _terms(self, ops: Ops, a: Tensor, y: Tensor, mask: Expr | None) -> Expr:
        def log_sum_exp(x: Tensor) -> Tensor:
            peak = ops.max(stop_gradient(x), 1)
            return ops.compute(peak + log(ops.sum(exp(x - peak), 1)))

        m = self.mixtures  # below, all are indexed (example, component, label column, ...)
        logits, log_sigma = a[:, :m, None], a[:, m : 2 * m, None]
        means = a[:, 2 * m :].reshape(a.shape[0], m, self.width, *a.shape[2:])
        distance = ops.sum((means - y[:, None]) ** 2, 2) * exp(-2 * log_sigma)
        log_prior = logits - log_sum_exp(logits)
        log_joint = ops.compute(log_prior - distance / 2 - self.width * (log_sigma + math.log(2 * math.pi) / 2))
        return _weighted(-log_sum_exp(log_joint)[:, 0], mask)


class LogitCrossEntropy(Loss):
    """-y log(softmax(a)), for outputs that are logits or the logarithms of probabilities."""

    usual_activation = "identity"
    label_range = DISTRIBUTIONS

    def apply(self, ops: Ops, outputs: Outputs, y: Tensor, mask: Expr | None) -> tuple[Expr, Expr]:
        if self._sees_whole:
            return super().apply(ops, outputs, y, mask)
        log_p, pullback = LogSoftmax().apply(ops, outputs.a)
        counted = _weighted(-y, self._weights(ops, y.ndim), mask)
        return counted * log_p, outputs.pullback(pullback(counted))


class LogitBinaryXENT(Loss):
    """`BinaryXENT` of sigmoid(a), for outputs that are logits."""

    usual_activation = "identity"
    label_range = PROBABILITIES

    def term(self, a: Expr, y: Expr) -> Expr:
        return softplus(a) - y * a


@dataclass(frozen=True)
class Huber(Loss):
    """(a - y)^2 / 2 up to a distance of `delta`, and growing in a straight line from there; divided by C."""

    delta: float = 1.0

    usual_activation = "identity"
    averaged = True

    def term(self, a: Expr, y: Expr) -> Expr:
        distance = abs(a - y)
        return where(distance <= self.delta, distance * distance / 2, self.delta * (distance - self.delta / 2))


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, divided by C. It is least where the share `level` of the labels lies below the output."""

    level: float = 0.5

    usual_activation = "identity"
    averaged = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("level", self.level, 0, maximum=1)

    def term(self, a: Expr, y: Expr) -> Expr:
        return (y - a) * where(y < a, self.level - 1, self.level)


@dataclass(frozen=True)
class Tweedie(Loss):
    """Half the Tweedie deviance, divided by C, for positive outputs and for amounts that are often 0.

    `power` lies between 1, where it nears Poisson's, and 2, where it nears the gamma distribution's.
    """

    power: float = 1.5

    usual_activation = "softplus"
    label_range = AMOUNTS
    averaged = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("power", self.power, 1.001, maximum=1.999)

    def term(self, a: Expr, y: Expr) -> Expr:
        one, two = 1 - self.power, 2 - self.power
        return where(y > 0, y**two, 0) / (one * two) - y * a**one / one + a**two / two


class LogCosh(Loss):
    """log(cosh(a - y)) / C."""

    usual_activation = "identity"
    averaged = True

    def term(self, a: Expr, y: Expr) -> Expr:
        return a - y + softplus(2 * (y - a)) - math.log(2)


@dataclass(frozen=True)
class FunctionLoss(Loss):
    """What a plain function `loss(output, label)` becomes. It gives a formula per output, and those are summed.

    A model file holds the `name` alone, which is the function's own by default.
    """

    function: Callable[[Expr, Expr], Expr] | None = None
    name: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, name=self.name or getattr(self.function, "__name__", type(self.function).__name__))

    def term(self, a: Expr, y: Expr) -> Expr:
        if self.function is None:
            raise ConfigurationError(
                f"Its loss is the function {self.name!r}, which a model file does not hold. To train or score, "
                f"load the model with custom={{{self.name!r}: your_function}}."
            )
        if not isinstance(term := self.function(a, y), Expr):
            raise ConfigurationError(f"The loss {self.name!r} must return a formula, but gave {term!r:.60}.")
        return term


LossLike = Loss | str | Callable[[Expr, Expr], Expr]


LOSSES: dict[str, Callable[[], Loss]] = {
    "mcxent": MCXENT,
    "cross_entropy": MCXENT,
    "negative_log_likelihood": NegativeLogLikelihood,
    "sparse_mcxent": SparseMCXENT,
    "xent": BinaryXENT,
    "binary_xent": BinaryXENT,
    "logit_cross_entropy": LogitCrossEntropy,
    "logit_xent": LogitBinaryXENT,
    "huber": Huber,
    "quantile": Quantile,
    "tweedie": Tweedie,
    "log_cosh": LogCosh,
    "mse": MSE,
    "l2": L2,
    "mae": MAE,
    "l1": L1,
    "mape": MAPE,
    "msle": MSLE,
    "kld": KLD,
    "poisson": Poisson,
    "hinge": Hinge,
    "squared_hinge": SquaredHinge,
    "wasserstein": Wasserstein,
    "cosine_proximity": CosineProximity,
    "f_measure": FMeasure,
    "multi_label": MultiLabel,
}


def usual_loss(activation: Activation | str) -> str:
    """Cross-entropy where the outputs are probabilities or their logarithms, and otherwise the mean squared error."""
    known = {Softmax: "mcxent", Sigmoid: "xent", HardSigmoid: "xent"}
    activation = as_activation(activation)
    return "logit_cross_entropy" if activation == LogSoftmax() else known.get(type(activation), "mse")


def as_loss(loss: LossLike) -> Loss:
    if callable(loss) and not isinstance(loss, Loss | type):
        return FunctionLoss(loss)
    return loss if isinstance(loss, Loss) else look_up("loss", loss, LOSSES)()

"""Keras's losses, where they are not those of DL4J: it clips before every logarithm, and has some more."""

from dataclasses import dataclass

from flatgrad.core.checks import check_number
from flatgrad.core.expr import Expr, clip, exp, log, maximum, sigmoid
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.functions.labels import DISTRIBUTIONS, PROBABILITIES
from flatgrad.functions.losses import KLD, MCXENT, MSLE, BinaryXENT, Loss, Poisson

EPSILON = 1e-7


def _clipped(p: Expr) -> Expr:
    return clip(p, EPSILON, 1 - EPSILON)


def _shares(ops: Ops, a: Tensor) -> Expr:
    return _clipped(a / ops.sum(a, 1))


def _binary_cross_entropy(a: Expr, y: Expr) -> Expr:
    return -y * log(_clipped(a)) - (1 - y) * log(1 - _clipped(a))


def _focus(error: Expr, gamma: float) -> Expr:
    return exp(gamma * log(maximum(error, 1e-30)))


class NormalizedXENT(MCXENT):
    """Cross-entropy of the outputs divided by their sum, so that classes compete without a softmax."""

    def per_example(self, ops: Ops, output: Tensor, label: Tensor) -> Expr:
        return -label * log(_shares(ops, output))


class ClippedBinaryXENT(BinaryXENT):
    """`BinaryXENT` without a gradient for outputs that are no probabilities."""

    def term(self, a: Expr, y: Expr) -> Expr:
        return _binary_cross_entropy(a, y)


class ClippedKLD(KLD):
    """`KLD` without a gradient for outputs that are no probabilities."""

    def term(self, a: Expr, y: Expr) -> Expr:
        return clip(y, EPSILON, 1) * log(clip(y, EPSILON, 1) / clip(a, EPSILON, 1))


class ClippedMSLE(MSLE):
    """`MSLE` that takes negative values for 0."""

    label_range = None  # type: ignore[assignment]

    def term(self, a: Expr, y: Expr) -> Expr:
        return super().term(maximum(a, EPSILON), maximum(y, EPSILON))


class PaddedPoisson(Poisson):
    """`Poisson` that is finite for an output of 0."""

    def term(self, a: Expr, y: Expr) -> Expr:
        return a - y * log(a + EPSILON)


class CategoricalHinge(Loss):
    """max(0, 1 + the best wrong class's output - the right one's)."""

    usual_activation = "identity"

    def per_example(self, ops: Ops, output: Tensor, label: Tensor) -> Expr:
        return maximum(ops.max((1 - label) * output, 1) - ops.sum(label * output, 1) + 1, 0)


@dataclass(frozen=True)
class FocalXENT(MCXENT):
    """`NormalizedXENT` times alpha (1 - p)^gamma (Lin et al., 2017)."""

    alpha: float = 0.25
    gamma: float = 2.0
    from_logits: bool = False

    label_range = DISTRIBUTIONS

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("alpha", "gamma"):
            check_number(name, getattr(self, name), 0)

    def per_example(self, ops: Ops, output: Tensor, label: Tensor) -> Expr:
        p = ops.compute(_shares(ops, ops.softmax(output) if self.from_logits else output))
        return -self.alpha * _focus(1 - p, self.gamma) * label * log(p)


@dataclass(frozen=True)
class FocalBinaryXENT(BinaryXENT):
    """`BinaryXENT` times (1 - p)^gamma, for the probability p of the label. `alpha` is the share of the positives."""

    alpha: float | None = None
    gamma: float = 2.0
    from_logits: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha or 0, 0, maximum=1)
        check_number("gamma", self.gamma, 0)

    def term(self, a: Expr, y: Expr) -> Expr:
        a = sigmoid(a) if self.from_logits else a
        term = _focus(1 - y * a - (1 - y) * (1 - a), self.gamma) * _binary_cross_entropy(a, y)
        return term if self.alpha is None else term * (y * self.alpha + (1 - y) * (1 - self.alpha))


@dataclass(frozen=True)
class Tversky(Loss):
    """1 - hits / (hits + alpha * false alarms + beta * misses), from soft counts. With both at 0.5, it is Dice's loss.

    Attributes:
        over_batch: Count over the whole batch, and not over each example.
    """

    alpha: float = 0.5
    beta: float = 0.5
    over_batch: bool = False

    usual_activation = "sigmoid"
    label_range = PROBABILITIES

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("alpha", "beta"):
            check_number(name, getattr(self, name), 0)

    def per_example(self, ops: Ops, output: Tensor, label: Tensor) -> Expr:
        axes = range(not self.over_batch, output.ndim)
        hits = ops.sum(output * label, axes)
        errors = ops.sum(self.alpha * (1 - label) * output + self.beta * label * (1 - output), axes)
        return ops.compute(1 - hits / (hits + errors + EPSILON)).broadcast_to((output.shape[0], *hits.shape[1:]))

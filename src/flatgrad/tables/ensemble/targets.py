"""What the members predict, their loss, and the way from their outputs to an answer."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

import flatgrad as fg
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.functions import activations, losses
from flatgrad.tables.ensemble.trends import Trend, total_rise

_LOSSES = {"mse": losses.MSE, "huber": losses.Huber, "quantile": losses.Quantile, "tweedie": losses.Tweedie}


class TargetTransform(msgspec.Struct, frozen=True):
    """Members give logits, or standardized numbers, or for Tweedie's loss the logarithm of a number over the mean.

    Attributes:
        loss: "classes", or as `--loss` takes it.
        start: For each output, the best constant.
        span: What holds the answers.
        trends: Are added to the members' numbers.
    """

    loss: str
    start: list[float]
    centre: list[float] = []
    spread: list[float] = []
    span: tuple[float, float] = (0, 0)
    trends: list[Trend] = []

    @classmethod
    def of(cls, y: np.ndarray, weights: Any, classes: int, loss: str | None) -> "TargetTransform":
        if classes:
            if loss:
                raise ConfigurationError(f"The loss {loss!r} is for regression, but the task is classification.")
            return cls("classes", np.log((np.bincount(y, weights, classes) + 0.5) / len(y)).tolist())
        kind, mean, span = _loss_from(loss or "mse"), np.average(y, 0, weights), (float(y.min()), float(y.max()))
        if isinstance(kind, losses.Tweedie):
            if y.min() < 0 or not mean.all():
                raise DataError(f"Tweedie's loss needs amounts from 0 up, but the target runs from {span[0]:g}.")
            return cls(str(loss), [0.0] * len(mean), [0.0] * len(mean), mean.tolist(), (1e-9 * span[1], span[1]))
        spread = y.std(0)
        if isinstance(kind, losses.Huber):  # its threshold is then one robust deviation
            mean, robust = np.median(y, 0), np.ptp(np.percentile(y, [25, 75], 0), 0) / 1.35
            spread = np.where(robust > 0, robust, spread)
        return cls(loss or "mse", [0.0] * len(mean), mean.tolist(), np.where(spread > 0, spread, 1).tolist(), span)

    def with_drift(self, trends: list[Trend], x: np.ndarray, y: np.ndarray, weights: Any) -> "TargetTransform":
        """Members learn what these trends leave."""
        rest = TargetTransform.of(y - total_rise(trends, x), weights, 0, self.loss)
        return replace(rest, span=self.span, trends=trends)

    def continued(self, trends: Sequence[Trend]) -> "TargetTransform":
        """With trends past the range of training. They may leave the targets' span, but not turn an amount negative."""
        if not trends:
            return self
        rises = np.array([trend.rise for trend in trends])
        low, high = self.span[0] + rises.clip(max=0).sum(0).min(), self.span[1] + rises.clip(min=0).sum(0).max()
        span = float(max(low, 0) if self.span[0] >= 0 else low), float(high)
        return replace(self, span=span, trends=[*self.trends, *trends])

    def covering(self, y: np.ndarray) -> "TargetTransform":
        """For a resumed model, whose new targets may lie outside the old span."""
        if self.classifies:
            return self
        low, high = TargetTransform.of(y, None, 0, self.loss).span
        return replace(self, span=(min(low, self.span[0]), max(high, self.span[1])))

    @property
    def loss_function(self) -> losses.Loss:
        return _loss_from(self.loss)

    @property
    def is_linear(self) -> bool:
        return not (self.classifies or self.is_logarithmic)

    @property
    def classifies(self) -> bool:
        return self.loss == "classes"

    @property
    def is_logarithmic(self) -> bool:
        return self.loss.lower().startswith("tweedie")

    def labels(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (
            y if self.classifies else ((y - total_rise(self.trends, x) - self.centre) / self.spread).astype(np.float32)
        )

    def member_head(self, kind: Any = fg.Output) -> Any:
        width = [len(self.start)] * (kind is fg.Output)
        if self.classifies:
            return kind(*width, "identity", "logit_cross_entropy")
        return kind(
            *width, activations.Bounded(1e-12, 1e12, True) if self.is_logarithmic else "identity", _loss_from(self.loss)
        )

    def head(self) -> tuple[fg.Output, np.ndarray, np.ndarray]:
        """The model's output layer, and the factor and the shift from blended outputs to what that takes."""
        width = len(self.start)
        if self.classifies:
            return fg.Output(width), np.ones(width), np.zeros(width)
        head = fg.Output(width, activations.Bounded(*self.span, self.is_logarithmic), _loss_from(self.loss))
        if self.is_logarithmic:
            return head, np.ones(width), np.log(self.spread)
        return head, np.array(self.spread), np.array(self.centre)

    def answers(self, x: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Probabilities, or numbers in the target's unit."""
        head, factor, shift = self.head()
        layer = fg.LossLayer(head.activation)
        return fg.MultiLayerNetwork([layer], (len(factor),), dtype="float64", threads=1).predict(
            outputs * factor + shift + total_rise(self.trends, x)
        )


def _loss_from(text: str) -> losses.Loss:
    name, _, setting = text.lower().partition(":")
    try:
        return _LOSSES[name](*[float(setting)] if setting else [])
    except (KeyError, TypeError, ValueError):
        raise ConfigurationError(
            f'The loss must be "mse", "huber", "quantile:0.9" with a level from 0 to 1, or "tweedie:1.5" with a power '
            f"between 1 and 2, but is {text!r}."
        ) from None

"""The labels that each kind of loss can take."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from flatgrad.core.expr import Expr

Values = TypeVar("Values", np.ndarray, Expr)

_ROUNDING = 1e-5


@dataclass(frozen=True)
class LabelRange:
    """Labels from `low` to `high`. `wanted` and `advice` are for the message that refuses others."""

    low: float
    high: float
    wanted: str
    advice: str

    def doubtful(self, y: Values) -> Values:
        """The elements that call for a closer look. A step program can compute this too."""
        return (y < self.low) | (y > self.high)

    def refused(self, y: np.ndarray, counts: np.ndarray, axis: int) -> np.ndarray:
        """The wrong elements among those that count. The outputs run along `axis`."""
        return self.doubtful(y) & counts


class _Distributions(LabelRange):
    """A row with a single entry may have any value there, such as an action's advantage in a policy gradient."""

    def refused(self, y: np.ndarray, counts: np.ndarray, axis: int) -> np.ndarray:
        return super().refused(y, counts, axis) & ((y != 0).sum(axis, keepdims=True) > 1)


class _Signs(LabelRange):
    """0 stands for -1, but beside -1 it would have to mean something else."""

    def doubtful(self, y: Values) -> Values:
        return abs(abs(y) - 1) > _ROUNDING

    def refused(self, y: np.ndarray, counts: np.ndarray, axis: int) -> np.ndarray:
        return super().refused(y, counts, axis) & ((y != 0) | ((y < 0) & counts).any())


class _NonZero(LabelRange):
    def doubtful(self, y: Values) -> Values:
        return abs(y) <= 0


_FOR_QUANTITIES = 'For quantities, use the loss "mse".'

PROBABILITIES = LabelRange(
    -_ROUNDING,
    1 + _ROUNDING,
    "values from 0 to 1",
    f"Number two classes 0 and 1, or scale the values. {_FOR_QUANTITIES}",
)
DISTRIBUTIONS = _Distributions(
    -_ROUNDING,
    1 + _ROUNDING,
    "class indices, or shares from 0 to 1",
    f"Divide counts by their row's sum, and give that as sample_weight. {_FOR_QUANTITIES}",
)
SIGNS = _Signs(-1, 1, "labels of -1 and 1, or else of 0 and 1", "To leave a label out, use label_mask.")
AMOUNTS = LabelRange(0, math.inf, "values of 0 or more", 'For values of either sign, use the loss "mse".')
ABOVE_MINUS_ONE = LabelRange(-1 + _ROUNDING, math.inf, "values above -1", AMOUNTS.advice)
NON_ZERO = _NonZero(-math.inf, math.inf, "values other than 0, as it divides by them", 'Use the loss "mae".')

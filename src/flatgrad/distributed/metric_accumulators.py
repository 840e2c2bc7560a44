"""Evaluation in sums that can be added up over parts of the data, so that no machine needs all predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import coo_array

from flatgrad.monitoring.evaluation import Cases
from flatgrad.monitoring.metrics import Classification, Evaluation, MultiLabel, Regression

ClassNames = Sequence[Any] | None


@dataclass(frozen=True)
class ClassAccumulator:
    """A sparse confusion matrix, with a row per true class."""

    count: int
    matrix: Any

    @classmethod
    def of(cls, cases: Cases, threshold: float) -> Self:
        labels, outputs, weights = cases
        size = max(outputs.shape[1], 2)
        true, predicted = (a[:, 0] > threshold if a.shape[1] == 1 else a.argmax(1) for a in (labels, outputs))
        counts = np.ones(len(labels), np.int64) if _unless_ones(weights) is None else weights
        return cls(len(labels), coo_array((counts, (true.astype(int), predicted.astype(int))), (size, size)).tocsr())

    def __add__(self, other: Self) -> Self:
        return type(self)(self.count + other.count, self.matrix + other.matrix)

    def evaluation(self, names: ClassNames) -> Evaluation:
        result = Classification.from_confusion(self.matrix, names)
        return Classification(self.count, result.metrics, result.details, self.matrix)


@dataclass(frozen=True)
class LabelAccumulator:
    """A tally for each yes-or-no label, the weight of the cases whose known labels are all right, and that of all."""

    labels: list[ClassAccumulator]
    all_right: float
    weight: float

    @classmethod
    def of(cls, cases: Cases, threshold: float) -> Self:
        labels, outputs, weights = cases.labels, cases.outputs, cases.by_column()
        columns = (Cases(labels[:, [i]], outputs[:, [i]], weights[:, i]) for i in range(labels.shape[1]))
        is_right, of_rows = (((labels > threshold) == (outputs > threshold)) | (weights == 0)).all(1), weights.max(1)
        return cls(
            [ClassAccumulator.of(column, threshold) for column in columns], of_rows[is_right].sum(), of_rows.sum()
        )

    def __add__(self, other: Self) -> Self:
        labels = [mine + theirs for mine, theirs in zip(self.labels, other.labels, strict=True)]
        return type(self)(labels, self.all_right + other.all_right, self.weight + other.weight)

    def evaluation(self, names: ClassNames) -> Evaluation:
        matrices = np.array([label.matrix.toarray() for label in self.labels])
        return MultiLabel.from_counts(self.labels[0].count, matrices, self.all_right / self.weight, names)


@dataclass(frozen=True)
class ErrorAccumulator:
    """Weighted sums per output column. The labels' `spread` is taken around their `mean`, so large offsets are safe."""

    count: int
    weight: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    absolute_error: np.ndarray
    squared_error: np.ndarray

    @classmethod
    def of(cls, cases: Cases, threshold: float) -> Self:
        labels, weights = cases.labels.astype(np.float64), cases.by_column()
        mean, errors = _ratio((weights * labels).sum(0), weights.sum(0)), cases.outputs - labels
        sums = ((weights * values).sum(0) for values in ((labels - mean) ** 2, np.abs(errors), errors**2))
        return cls(len(labels), weights.sum(0), mean, *sums)

    def __add__(self, other: Self) -> Self:
        weight, gap = self.weight + other.weight, other.mean - self.mean
        return type(self)(
            self.count + other.count,
            weight,
            self.mean + gap * _ratio(other.weight, weight),
            self.spread + other.spread + gap**2 * self.weight * _ratio(other.weight, weight),
            self.absolute_error + other.absolute_error,
            self.squared_error + other.squared_error,
        )

    def evaluation(self, names: ClassNames) -> Evaluation:
        weight = np.where(self.weight > 0, self.weight, np.nan)  # a column that is never known has no figures
        mse = self.squared_error / weight
        # For constant labels, r2 is 1 if they are hit and otherwise 0, as in scikit-learn.
        unexplained = np.divide(self.squared_error, self.spread, out=np.sign(mse), where=self.spread > 0)
        columns = {"r2": 1 - unexplained, "rmse": np.sqrt(mse), "mae": self.absolute_error / weight, "mse": mse}
        return Regression.from_columns(self.count, columns, names, self.weight)


def tally(task: str, cases: Cases, threshold: float) -> Any:
    """The tally that suits a task, of at least one case."""
    if task == Regression.task:
        return ErrorAccumulator.of(cases, threshold)
    is_multilabel = task == MultiLabel.task and cases.outputs.shape[1] > 1
    return (LabelAccumulator if is_multilabel else ClassAccumulator).of(cases, threshold)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)


def _unless_ones(weights: np.ndarray) -> np.ndarray | None:
    return None if (weights == 1).all() else weights

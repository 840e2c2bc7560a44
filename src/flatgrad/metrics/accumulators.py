"""Evaluation in sums that can be added up over parts of the data, so that nobody needs all predictions at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from flatgrad.metrics.cases import Cases
from flatgrad.metrics.results import Classification, Evaluation, MultiLabel, Regression
from flatgrad.metrics.sums import ErrorSums, class_figures, confusion_counts, label_counts, label_figures

if TYPE_CHECKING:
    from scipy.sparse import csr_array

ClassNames = Sequence[Any] | None


@dataclass(frozen=True)
class ClassAccumulator:
    """A sparse confusion matrix, with a row per true class."""

    count: int
    matrix: "csr_array"

    @classmethod
    def of(cls, cases: Cases, threshold: float) -> Self:
        return cls(len(cases.labels), confusion_counts(*cases.as_classes(threshold), cases.unequal_weights))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.count + other.count, self.matrix + other.matrix)

    def figures(self) -> dict[str, float]:
        return class_figures(self.matrix)[0]

    def evaluation(self, names: ClassNames) -> Evaluation:
        result = Classification.from_confusion(self.matrix, names)
        return Classification(self.count, result.metrics, result.details, self.matrix)

    def to_values(self) -> list[Any]:
        return [self.count, self.matrix.data, self.matrix.indices, self.matrix.indptr]

    @classmethod
    def from_values(cls, count: int, *arrays: np.ndarray) -> Self:
        from scipy.sparse import csr_array

        matrix = csr_array(arrays, shape=(len(arrays[-1]) - 1,) * 2)
        matrix.check_format()  # SciPy trusts the indices
        return cls(count, matrix)


@dataclass(frozen=True)
class LabelAccumulator:
    """What `label_counts` gives."""

    count: int
    matrices: np.ndarray
    all_right: float
    weight: float

    @classmethod
    def of(cls, cases: Cases, threshold: float) -> Self:
        counts = label_counts(cases.labels > threshold, cases.outputs > threshold, cases.unequal_weights)
        return cls(len(cases.labels), *counts)

    def __add__(self, other: Self) -> Self:
        return type(self)(*(mine + theirs for mine, theirs in zip(self.to_values(), other.to_values(), strict=True)))

    def figures(self) -> dict[str, float]:
        return {"accuracy": self.all_right / self.weight} | label_figures(self.matrices)[0]

    def evaluation(self, names: ClassNames) -> Evaluation:
        return MultiLabel.from_counts(self.count, self.matrices, self.all_right / self.weight, names)

    def to_values(self) -> list[Any]:
        return [self.count, self.matrices, self.all_right, self.weight]

    @classmethod
    def from_values(cls, *values: Any) -> Self:
        return cls(*values)


@dataclass(frozen=True)
class ErrorAccumulator:
    count: int
    sums: ErrorSums

    @classmethod
    def of(cls, cases: Cases, threshold: float) -> Self:
        return cls(len(cases.labels), ErrorSums.of(*cases))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.count + other.count, self.sums.merged(other.sums))

    def figures(self) -> dict[str, float]:
        return self.sums.figures()[0]

    def evaluation(self, names: ClassNames) -> Evaluation:
        return Regression.from_sums(self.count, self.sums, names)

    def to_values(self) -> list[Any]:
        return [self.count, *self.sums]

    @classmethod
    def from_values(cls, count: int, *sums: np.ndarray) -> Self:
        return cls(count, ErrorSums(*sums))


Accumulator = ClassAccumulator | LabelAccumulator | ErrorAccumulator


def accumulator_for(task: str, width: int) -> type[Accumulator]:
    if task == Regression.task:
        return ErrorAccumulator
    return LabelAccumulator if task == MultiLabel.task and width > 1 else ClassAccumulator


def accumulated(task: str, cases: Cases, threshold: float) -> Accumulator:
    """The sums that suit a task, of at least one case."""
    return accumulator_for(task, cases.outputs.shape[1]).of(cases, threshold)

"""The results of an evaluation, from labels and predictions with one row per case.

The figures are scikit-learn's. Its functions take milliseconds for each class, so the sums behind them are taken here.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.display.tables import html_table, text_table
from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.metrics.sums import (
    ErrorSums,
    class_figures,
    confusion_counts,
    label_counts,
    label_figures,
    log_losses,
    mean_auc,
    ranks,
)

Metrics = dict[str, Any]
"""Numbers by name. One that the data leaves undefined is None."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """How well predictions match labels. Each of `metrics` is also an attribute, as in `result.accuracy`.

    Attributes:
        count: The examples, steps or pixels that were judged.
        metrics: The overall figures.
        details: The figures of each class or output column, by its name.
    """

    task: ClassVar[str]
    subject: ClassVar[str]

    count: int
    metrics: Metrics
    details: dict[str, Metrics]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["metrics"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no {name!r}.") from None

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return {"task": self.task, "count": self.count, **self.metrics, f"per_{self.subject}": self.details}

    def tables(self) -> list[list[Sequence[str]]]:
        """The overall figures and the details as text, each table with its headings first."""
        overall = {"count": self.count, **self.metrics}
        tables: list[list[Sequence[str]]] = [[list(overall), [format_number(value) for value in overall.values()]]]
        if len(self.details) > 1:
            headings = [self.subject, *next(iter(self.details.values()))]
            rows = [[name, *map(format_number, figures.values())] for name, figures in self.details.items()]
            tables.append([headings, *rows])
        return tables

    def __repr__(self) -> str:
        return "\n\n".join(
            text_table(rows, numeric=range(bool(i), len(rows[0]))) for i, rows in enumerate(self.tables())
        )

    def _repr_html_(self) -> str:
        return "".join(html_table(rows, numeric=range(bool(i), len(rows[0]))) for i, rows in enumerate(self.tables()))


class _DenseOnDemand:
    """A field that is kept as a sparse matrix: with many classes, a dense one outgrows the data."""

    def __get__(self, result: Any, owner: type | None = None) -> np.ndarray:
        if result is None:
            raise AttributeError("confusion_matrix")  # tells dataclass that there is no default
        return result.confusions.toarray()

    def __set__(self, result: Any, matrix: Any) -> None:
        vars(result)["confusion_matrix"] = matrix


@dataclass(frozen=True, repr=False, eq=False)
class Classification(Evaluation):
    """One class per case: accuracy, log_loss, and precision, recall, f1 and roc_auc as means over the classes seen.

    Attributes:
        confusion_matrix: Counts, or sums of weights, with a row per true class and a column per predicted class.
        cases: The true classes, the outputs and any weights, unless only counts were kept.
    """

    task = "classification"
    subject = "class"
    MAX_PRINTED_CLASSES: ClassVar[int] = 20
    MAX_LISTED_CLASSES: ClassVar[int] = 5000

    confusion_matrix: _DenseOnDemand = _DenseOnDemand()
    cases: tuple[np.ndarray, np.ndarray, Any] | None = None

    def top_n_accuracy(self, n: int) -> float:
        """The share of cases whose class is among the `n` highest outputs. Of equal ones, the first is higher."""
        classes, outputs, weights = self._cases()
        return float(np.average(ranks(classes, outputs) < check_count("n", n), weights=weights))

    def roc_curve(self, label: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """False and true positive rates and thresholds, of a class against the rest: by default the last class."""
        return self._curve("roc_curve", label)

    def precision_recall_curve(self, label: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Precisions, recalls and thresholds. See `roc_curve`."""
        return self._curve("precision_recall_curve", label)

    def _curve(self, name: str, label: Any) -> Any:
        from sklearn import metrics

        (classes, outputs, weights), names = self._cases(), list(self.details)
        index = len(names) - 1 if label is None else names.index(str(label)) if str(label) in names else label
        if index not in range(len(names)):
            raise ConfigurationError(f"There is no class {label!r}. Give an index, or one of {names!r:.200}.")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # on a class that has no cases
            return getattr(metrics, name)(classes == index, outputs[:, index], sample_weight=weights)

    def _cases(self) -> tuple[np.ndarray, np.ndarray, Any]:
        if self.cases is None:
            raise UnsupportedError("This result has counts only. Call flatgrad.evaluate on arrays to keep the outputs.")
        return self.cases

    @property
    def confusions(self) -> Any:
        """`confusion_matrix` as a sparse array in coordinate form."""
        from scipy.sparse import coo_array

        return coo_array(vars(self)["confusion_matrix"])

    @classmethod
    def of(
        cls,
        classes: np.ndarray,
        outputs: np.ndarray,
        names: Sequence[Any] | None = None,
        weights: Any = None,
        chosen: np.ndarray | None = None,
    ) -> Self:
        """From class indices `(N,)`, scores `(N, classes)` and the classes `chosen`: by default the likeliest."""
        votes = outputs if chosen is None else chosen[:, None] == np.arange(outputs.shape[1])
        matrix = confusion_counts(classes, votes, weights)
        truth = classes[:, None] == np.arange(outputs.shape[1])
        figures = {"roc_auc": mean_auc(truth, outputs, weights), "log_loss": None}
        if outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=1e-3):
            figures["log_loss"] = np.average(log_losses(classes, outputs), weights=weights)
        result = cls.from_confusion(matrix, names)
        return cls(len(classes), result.metrics | _plain(figures), result.details, matrix, (classes, outputs, weights))

    @classmethod
    def from_confusion(cls, matrix: Any, names: Sequence[Any] | None = None) -> Self:
        """From a confusion matrix alone, which can be summed over parts of the data. It has no roc_auc or log_loss."""
        figures, columns = class_figures(matrix)
        details = _by_name(checked_names("class", names, matrix.shape[0]), columns)
        return cls(round(matrix.sum()), _plain(figures), details, matrix)

    def to_dict(self) -> dict[str, Any]:
        """Beyond `MAX_LISTED_CLASSES`, "confusion_matrix" is None."""
        is_listed = len(self.details) <= self.MAX_LISTED_CLASSES
        return super().to_dict() | {"confusion_matrix": self.confusion_matrix.tolist() if is_listed else None}

    def tables(self) -> list[list[Sequence[str]]]:
        if len(self.details) > self.MAX_PRINTED_CLASSES:
            return super().tables()
        counts = zip(self.details, self.confusion_matrix.tolist(), strict=True)
        rows = [[name, *map(format_number, row)] for name, row in counts]
        return [*super().tables(), [["true \\ predicted", *self.details], *rows]]


class MultiLabel(Evaluation):
    """Several yes-or-no labels per case. `accuracy` wants all labels of a case right; `label_accuracy` does not."""

    task = "multilabel"
    subject = "label"

    @classmethod
    def of(
        cls,
        truth: np.ndarray,
        outputs: np.ndarray,
        names: Sequence[Any] | None = None,
        weights: Any = None,
        threshold: float = 0.5,
    ) -> Self:
        """From booleans, and scores that mean "yes" above `threshold`, both `(N, labels)`. So may `weights` be."""
        matrices, all_right, total = label_counts(truth, outputs > threshold, weights)
        result = cls.from_counts(len(truth), matrices, all_right / total, names)
        return replace(result, metrics=result.metrics | {"roc_auc": mean_auc(truth, outputs, weights)})

    @classmethod
    def from_counts(cls, count: int, matrices: np.ndarray, accuracy: float, names: Sequence[Any] | None = None) -> Self:
        """From each label's confusion matrix, `(labels, 2, 2)`. A label that was never known is in no mean."""
        figures, columns = label_figures(matrices)
        details = _by_name(checked_names("label", names, len(matrices)), columns)
        return cls(count, _plain({"accuracy": accuracy} | figures), details)


@dataclass(frozen=True, repr=False)
class Regression(Evaluation):
    """Numbers: r2, rmse, mae and mse, as means over the output columns, each weighted by how much of it is known.

    Attributes:
        targets, predictions: What was compared, as `(N, columns)`, unless only sums were kept. Unknown targets are NaN.
    """

    task = "regression"
    subject = "output"

    targets: np.ndarray | None = field(default=None, compare=False)
    predictions: np.ndarray | None = field(default=None, compare=False)

    @classmethod
    def of(cls, targets: Any, predictions: Any, names: Sequence[Any] | None = None, weights: Any = None) -> Self:
        """From two arrays `(N,)` or `(N, columns)`, with a weight per row or per value."""
        targets, predictions = (np.asarray(a, np.float64).reshape(len(a), -1) for a in (targets, predictions))
        sums = ErrorSums.of(targets, predictions, np.ones(len(targets)) if weights is None else np.asarray(weights))
        result = cls.from_sums(len(targets), sums, names)
        targets = np.where(weights > 0, targets, np.nan) if np.ndim(weights) == 2 else targets
        return replace(result, targets=targets, predictions=predictions)

    @classmethod
    def from_sums(cls, count: int, sums: ErrorSums, names: Sequence[Any] | None = None) -> Self:
        figures, columns = sums.figures()
        if count < 2:  # as in scikit-learn
            figures["r2"], columns["r2"] = math.nan, np.full(1, math.nan)
        return cls(count, _plain(figures), _by_name(checked_names("output", names, len(sums.weight)), columns))


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    if 0.1 <= value <= 1 and isinstance(value, float):
        return f"{value:.4f}"
    return f"{value:,.0f}" if isinstance(value, int) or 1e4 <= abs(value) < 1e12 else f"{value:#.4g}".rstrip(".")


def checked_names(subject: str, given: Sequence[Any] | None, count: int) -> list[str]:
    names = [str(name) for name in (range(count) if given is None else given)]
    if len(set(names)) != count or len(names) != count:
        raise ConfigurationError(f"There must be {count} different {subject} names, but they are {names}.")
    return names


def _by_name(names: list[str], columns: dict[str, Any]) -> dict[str, Metrics]:
    full = {key: np.broadcast_to(values, len(names)) for key, values in columns.items()}
    return {name: _plain({key: values[i] for key, values in full.items()}) for i, name in enumerate(names)}


def _plain(figures: Metrics) -> Metrics:
    return {
        name: None if value is None or not math.isfinite(value) else np.asarray(value).item()
        for name, value in figures.items()
    }

"""scikit-learn's figures for all classes or columns at once, most from sums that add up over parts of the data."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Figures = tuple[dict[str, float], dict[str, np.ndarray]]
"""By name, the overall figures and those of each class or column. NaN stands for undefined."""

_COLUMNS_AT_ONCE = 64


def confusion_counts(classes: np.ndarray, scores: np.ndarray, weights: np.ndarray | None) -> csr_array:
    """A row per true class, and a column per predicted one."""
    from scipy.sparse import coo_array

    counts = np.ones(len(classes), np.int64) if weights is None else np.asarray(weights)
    return coo_array((counts, (classes, scores.argmax(1))), shape=(scores.shape[1],) * 2).tocsr()


def class_figures(matrix: csr_array | np.ndarray) -> Figures:
    """The means are over the classes that were true or predicted."""
    hits, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    means, columns = _retrieval(hits, true, predicted, true + predicted > 0)
    return {"accuracy": hits.sum() / true.sum()} | means, columns


def label_counts(
    truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, float, float]:
    """Each label's confusion matrix, the weight of the cases whose known labels are all right, and that of all."""
    weights = _by_column(np.ones(len(truth), np.int64) if weights is None else np.asarray(weights), truth.shape)
    counts = [[weights.sum(0, where=(truth == true) & (predicted == said)) for said in (0, 1)] for true in (0, 1)]
    is_right, of_rows = ((truth == predicted) | (weights == 0)).all(1), weights.max(1)
    return np.moveaxis(np.array(counts), 2, 0), float(of_rows[is_right].sum()), float(of_rows.sum())


def label_figures(matrices: np.ndarray) -> Figures:
    (rejected, false_alarms), (misses, hits) = np.moveaxis(matrices, 0, 2)
    means, columns = _retrieval(hits, hits + misses, hits + false_alarms, np.any(matrices, (1, 2)))
    return {"label_accuracy": (hits + rejected).sum() / matrices.sum()} | means, columns


def _retrieval(hits: np.ndarray, true: np.ndarray, predicted: np.ndarray, counted: np.ndarray) -> Figures:
    with np.errstate(invalid="ignore"):
        columns = {"precision": hits / predicted, "recall": hits / true, "f1": 2 * hits / (true + predicted)}
    means = {name: np.nan_to_num(values[counted]).mean() for name, values in columns.items()}
    return means, columns | {"support": true}


def log_losses(classes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    eps = np.finfo(probabilities.dtype).eps
    return -np.log(probabilities[np.arange(len(classes)), classes].clip(eps, 1 - eps), dtype=np.float64)


def ranks(classes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each case, how many classes score higher than its own. Of equal ones, the first is higher."""
    own = scores[np.arange(len(classes)), classes][:, None]
    return ((scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < classes[:, None]))).sum(1)


def mean_auc(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray | None) -> float | None:
    """The area under the ROC curve of each column against the rest, over those that have cases on both sides."""
    areas = []
    for start in range(0, truth.shape[1], _COLUMNS_AT_ONCE):
        block = np.s_[:, start : start + _COLUMNS_AT_ONCE]
        sides, values = truth[block].T.astype(bool, "C"), np.ascontiguousarray(scores[block].T)
        shares = [None] * len(sides) if weights is None else _by_column(np.asarray(weights), truth.shape)[block].T
        areas += [area for column in zip(sides, values, shares, strict=True) if (area := _auc(*column)) is not None]
    return float(np.mean(areas)) if areas else None


def _auc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray | None) -> float | None:
    """The share of pairs in which the positive case scores higher. A tie counts half."""
    positives, negatives = scores[is_positive], scores[~is_positive]
    if weights is None:
        negatives.sort()
        own, below = np.ones(len(positives)), np.arange(len(negatives) + 1)
    else:
        order = negatives.argsort()
        own, below = weights[is_positive], np.append(0, weights[~is_positive][order].cumsum())
        negatives = negatives[order]
    if not (pairs := own.sum() * below[-1]):
        return None
    beaten = below[negatives.searchsorted(positives, "left")] + below[negatives.searchsorted(positives, "right")]
    return float((own * beaten).sum() / 2 / pairs)


class ErrorSums(NamedTuple):
    """Weighted sums per output column. The labels' `spread` is taken around their `mean`, so large offsets are safe."""

    weight: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    absolute_error: np.ndarray
    squared_error: np.ndarray

    @staticmethod
    def of(labels: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> ErrorSums:
        labels, weights = labels.astype(np.float64), _by_column(weights, labels.shape)
        # From a known label, so that equal ones have no spread at all.
        origin = labels[weights.argmax(0), np.arange(labels.shape[1])]
        mean, errors = origin + _ratio((weights * (labels - origin)).sum(0), weights.sum(0)), outputs - labels
        sums = ((weights * values).sum(0) for values in ((labels - mean) ** 2, np.abs(errors), errors**2))
        return ErrorSums(weights.sum(0), mean, *sums)

    def merged(self, other: ErrorSums) -> ErrorSums:
        weight, gap = self.weight + other.weight, other.mean - self.mean
        return ErrorSums(
            weight,
            self.mean + gap * _ratio(other.weight, weight),
            self.spread + other.spread + gap**2 * self.weight * _ratio(other.weight, weight),
            self.absolute_error + other.absolute_error,
            self.squared_error + other.squared_error,
        )

    def figures(self) -> Figures:
        """The means weigh each column by how much of it is known."""
        known = self.weight > 0
        weight = np.where(known, self.weight, np.nan)
        mse = self.squared_error / weight
        # For constant labels, r2 is 1 if they are hit and otherwise 0, as in scikit-learn.
        unexplained = np.divide(self.squared_error, self.spread, out=np.sign(mse), where=self.spread > 0)
        columns = {"r2": 1 - unexplained, "rmse": np.sqrt(mse), "mae": self.absolute_error / weight, "mse": mse}
        return {name: np.average(values[known], weights=weight[known]) for name, values in columns.items()}, columns


def _by_column(weights: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(weights if weights.ndim == 2 else weights[:, None], shape)


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)

"""What the out-of-fold answers say about a table model. It is kept in the metadata, for the summary and the report."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flatgrad.data.notices import notify, shorten
from flatgrad.monitoring.metrics import Classification, Regression
from flatgrad.tables.ensemble.features import spans
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.intervals import error_quantiles

_ROWS_FOR_IMPORTANCE = 1000
_BINS = 10
_GIVEN_AWAY = 0.02


def figures_of(y: np.ndarray, answers: np.ndarray, weights: Any, class_names: Any) -> dict[str, Any]:
    """Beside those of a constant guess."""
    if not class_names:
        own, constant = (
            Regression.of(y, a, None, weights).metrics for a in (answers, y * 0 + np.average(y, 0, weights))
        )
        keys = ("rmse", "mae", "r2")
        return {
            "figures": {k: own[k] for k in keys},
            "constant": {k: constant[k] for k in keys},
            "errors": error_quantiles(y, answers),
        }
    shares = np.bincount(y, weights, len(class_names))
    result = Classification.of(y, answers, class_names, weights)
    constant = Classification.of(y, np.tile(shares / shares.sum(), (len(y), 1)), class_names, weights).metrics
    keys = ("accuracy", "log_loss", "roc_auc")
    return {
        "figures": {key: result.metrics[key] for key in keys},
        "constant": {key: constant[key] for key in keys},
        "recall": {name: figures["recall"] for name, figures in result.details.items()},
        "calibration": _calibration(y, answers),
    }


def _calibration(y: np.ndarray, answers: np.ndarray) -> list[list[float]]:
    """For each tenth of the probabilities that were given, their mean and how often they came true."""
    given, is_true = answers.ravel(), (y[:, None] == np.arange(answers.shape[1])).ravel()
    bins = np.minimum(given * _BINS, _BINS - 1).astype(int)
    return [[float(given[bins == b].mean()), float(is_true[bins == b].mean())] for b in np.unique(bins)]


def importance_of(
    predict: Callable[[np.ndarray], np.ndarray], encoder: TableEncoder, x: np.ndarray, y: np.ndarray, classifies: bool
) -> dict[str, float]:
    """How much the loss grows when a column is shuffled, as a share of a constant guess's. Warns of a giveaway."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(x))[:_ROWS_FOR_IMPORTANCE]
    x, y, other = x[chosen], y[chosen], np.roll(x[chosen], 1, 0)

    def loss(answers: np.ndarray) -> float:
        truth = y[:, None] == np.arange(answers.shape[1]) if classifies else y
        return float(np.mean(((answers - truth) / (1 if classifies else y.std(0) + 1e-30)) ** 2))

    def mixed(first: np.ndarray, second: np.ndarray, span: range) -> np.ndarray:
        return np.hstack([first[:, : span.start], second[:, span.start : span.stop], first[:, span.stop :]])

    answers = predict(x)
    own, constant = loss(answers), loss(answers * 0 + answers.mean(0)) or 1
    places = dict(zip((column.name for column in encoder.columns), spans(encoder), strict=True))
    growth = {name: (loss(predict(mixed(x, other, span))) - own) / constant for name, span in places.items()}
    ranked = dict(sorted(growth.items(), key=lambda entry: -entry[1]))
    for name in list(ranked)[:1] if len(places) > 1 and len(x) >= 20 else ():
        if loss(predict(mixed(other, x, places[name]))) < _GIVEN_AWAY * constant:
            notify(
                f"Column {shorten(name)} alone all but gives the target away. If it is not known at the time of a "
                f"prediction, leave it out with --ignore {name!r}."
            )
    return ranked

"""What held-out rows say about a table model: its figures, its errors, and which columns matter, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from msgspec.structs import replace

from flatgrad.data.notices import notify, option, shorten
from flatgrad.metrics.results import Classification, Regression
from flatgrad.network.network import Network
from flatgrad.tables.answers.columns import answers_for
from flatgrad.tables.answers.explanations import Predict, feature_spans
from flatgrad.tables.answers.findings import FINDINGS, Effect, ValidationFindings
from flatgrad.tables.answers.intervals import INTERVALS, Horizon, Intervals, KnownRange, TargetErrors, in_order
from flatgrad.tables.answers.thresholds import THRESHOLD, choose_threshold, class_scores
from flatgrad.tables.reading.columns import CategoryColumn, Column, DateColumn, NumberColumn, TextColumn
from flatgrad.tables.reading.encoder import TableEncoder

_ROWS_FOR_IMPORTANCE, _ROWS_FOR_EFFECTS = 1024, 32
_MAIN_COLUMNS, _POINTS, _MOST_CATEGORIES, _MOST_LINES = 6, 16, 12, 8
_BINS = 10
_GIVEN_AWAY = 0.02


@dataclass(frozen=True)
class HeldOut:
    """Rows, and the answers of a model that had not trained on them.

    Attributes:
        later_by: The column by which they came after that model's training rows, or None.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    answers: np.ndarray
    later_by: str | None = None


def record_findings(
    net: Network,
    encoder: TableEncoder,
    held_out: HeldOut,
    importance: dict[str, float],
    *,
    later: HeldOut | None = None,
    horizon: Horizon | None = None,
    ranges: Sequence[KnownRange] = (),
    threshold_for: str | None = None,
) -> None:
    """Save the findings in the model, with its intervals or its threshold. `later` rows give the figures, if any."""
    judged, class_names = later or held_out, net.metadata.get("class_names")
    if not class_names:
        sources = _plain_features(encoder)
        errors = [
            TargetErrors.of(held_out.x, sources, *pair) for pair in zip(held_out.y.T, held_out.answers.T, strict=True)
        ]
        if later:
            errors = [
                own.with_later(later.x, *pair) for own, *pair in zip(errors, later.y.T, later.answers.T, strict=True)
            ]
        INTERVALS.put(net, Intervals(errors, list(ranges), horizon))
    elif threshold_for and (
        chosen := choose_threshold(threshold_for, judged.y, judged.answers, judged.weights, class_names)
    ):
        THRESHOLD.put(net, chosen)
    main = [name for name, growth in importance.items() if growth > 0]
    effects = _effects(net, encoder, held_out.x, main)
    within = _figures(net, held_out).figures if later else {}
    found = _figures(net, judged)
    FINDINGS.put(net, replace(found, importance=importance, effects=effects, later_by=judged.later_by, within=within))


def _plain_features(encoder: TableEncoder) -> list[int]:
    """Those that are no tokens."""
    pairs = zip(encoder.columns, feature_spans(encoder).values(), strict=True)
    plain = (
        span for column, span in pairs if not (isinstance(column, TextColumn) or getattr(column, "as_index", False))
    )
    return [index for span in plain for index in range(span.start, span.stop)]


def _figures(net: Network, held_out: HeldOut) -> ValidationFindings:
    y, answers, class_names = held_out.y, held_out.answers, net.metadata.get("class_names")
    weights = held_out.weights if held_out.weights is not None and held_out.weights.any() else None
    if not class_names:
        results = (Regression.of(y, a, None, weights) for a in (answers, y * 0 + np.average(y, 0, weights)))
        own, constant = ({key: result.metrics[key] for key in ("rmse", "mae", "r2")} for result in results)
        return ValidationFindings(own, constant, len(y), errors=[in_order(each) for each in np.abs(y - answers).T])
    shares, chosen = np.bincount(y, weights, len(class_names)), class_scores(net, net.graph.outputs[0]).chosen(answers)
    result = Classification.of(y, answers, class_names, weights, chosen)
    guess = Classification.of(y, np.tile(shares / shares.sum(), (len(y), 1)), class_names, weights)
    own, constant = (
        {key: each.metrics[key] for key in ("accuracy", "log_loss", "roc_auc")} for each in (result, guess)
    )
    recall = {name: figures["recall"] for name, figures in result.details.items()}
    calibration = [] if own["log_loss"] is None else _calibration(y, answers)
    return ValidationFindings(own, constant, len(y), recall=recall, calibration=calibration)


def _calibration(y: np.ndarray, answers: np.ndarray) -> list[list[float]]:
    given, is_true = answers.ravel(), (y[:, None] == np.arange(answers.shape[1])).ravel()
    bins = np.minimum(given * _BINS, _BINS - 1).astype(int)
    return [[float(given[bins == b].mean()), float(is_true[bins == b].mean())] for b in np.unique(bins)]


def padded(predict: Predict, x: np.ndarray, multiple: int = 512) -> np.ndarray:
    """Predicts whole micro-batches only. Planning a program for the rows left over would take longer."""
    return predict(x[np.arange(len(x) + -len(x) % multiple) % max(len(x), 1)])[: len(x)]


def importance_of(predict: Predict, encoder: TableEncoder, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """How much the loss grows when a column is shuffled, as a share of a constant guess's. Warns of a giveaway."""
    chosen = np.random.default_rng(0).permutation(len(x))[:_ROWS_FOR_IMPORTANCE]
    x, y, other = x[chosen], y[chosen], np.roll(x[chosen], 1, 0)

    def loss(answers: np.ndarray) -> float:
        truth, unit = (y[:, None] == np.arange(answers.shape[1]), 1) if y.ndim == 1 else (y, y.std(0) + 1e-30)
        return float(np.mean(((answers - truth) / unit) ** 2))

    def mixed(first: np.ndarray, second: np.ndarray, span: slice) -> np.ndarray:
        return np.hstack([first[:, : span.start], second[:, span], first[:, span.stop :]])

    predict = partial(padded, predict)
    answers, places = predict(x), feature_spans(encoder)
    own, constant = loss(answers), loss(answers * 0 + answers.mean(0)) or 1
    growth = {name: (loss(predict(mixed(x, other, span))) - own) / constant for name, span in places.items()}
    ranked = dict(sorted(growth.items(), key=lambda entry: -entry[1]))
    for name in list(ranked)[:1] if len(places) > 1 and len(x) >= 20 else ():
        if loss(predict(mixed(other, x, places[name]))) < _GIVEN_AWAY * constant:
            notify(
                f"Column {shorten(name)} alone all but gives the target away. If it is not known at the time of a "
                f"prediction, leave it out with {option('ignore', [name])}."
            )
    return ranked


def partial_dependence(predict: Predict, x: np.ndarray, features: Any, values: np.ndarray) -> np.ndarray:
    """For each row of `values`, the mean answers for a sample of `x` with that row in place of some `features`."""
    sample = x[np.random.default_rng(0).permutation(len(x))[:_ROWS_FOR_EFFECTS]]
    changed = np.repeat(sample[None], len(values), 0)
    changed[:, :, features] = values[:, None]
    answers = padded(predict, changed.reshape(-1, x.shape[1]))
    return answers.reshape(len(values), len(sample), -1).mean(1, dtype=np.float64)


def _effects(net: Network, encoder: TableEncoder, x: np.ndarray, ranked: Sequence[str]) -> dict[str, Effect]:
    columns: Mapping[str, Column] = {c.name: c for c in encoder.columns if not isinstance(c, TextColumn)}
    classes, places, effects = net.metadata.get("class_names", ()), feature_spans(encoder), {}
    lines = list(enumerate([f"p({name})" for name in classes] or encoder.targets))[len(classes) == 2 :][:_MOST_LINES]
    for name in islice((name for name in ranked if name in columns), _MAIN_COLUMNS):
        kind, labels, varied, values = _grid(columns[name], x[:, places[name]])
        if len(labels) > 1:
            means = partial_dependence(partial(answers_for, net), x, places[name].start + varied, values[:, varied])
            effects[name] = Effect(kind, labels, {line: means[:, index].tolist() for index, line in lines})
    return effects


def _grid(column: Any, features: np.ndarray) -> tuple[Any, list[Any], np.ndarray, np.ndarray]:
    """A column's kind of effect, some typical values, which of its features vary with them, and all its features."""
    varied = np.arange(features.shape[1])
    if isinstance(column, CategoryColumn):
        codes = features[:, 0].astype(int) - 1 if column.as_index else features.argmax(1) - (features.max(1) == 0)
        counts = np.bincount(codes[codes >= 0])
        common = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MOST_CATEGORIES)]
        names = [*column.values, "(missing)"]
        return "category", [names[code] for code in common], varied, column.features_of(common)
    present = features[features[:, -1] == 0] if column.marks_missing else features
    places = (np.linspace(0.02, 0.98, min(_POINTS, len(present))) * len(present)).astype(int)
    values = present[np.argsort(present[:, 0])[places]]
    values = values[np.unique(values[:, 0], return_index=True)[1]]
    if isinstance(column, DateColumn) and column.parts[0] == "day":  # weekdays and hours would make the line jump
        slow = [index for index, part in enumerate(column.parts) if part in ("day", "month")]
        return "date", in_own_units(column, values[:, 0]).tolist(), np.array(slow), values
    return "number", in_own_units(column, values[:, 0]).tolist(), varied, values


def in_own_units(column: NumberColumn | DateColumn, feature: np.ndarray) -> np.ndarray:
    """A column's numbers or days, from its first feature."""
    return feature.astype(np.float64) * (column.scale if isinstance(column, NumberColumn) else 1) + column.origin

"""Straight lines beside a regression's members, which themselves stay level outside the range that they trained on."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from flatgrad.auto.findings import partial_dependence
from flatgrad.tables.answers.explanations import Predict
from flatgrad.tables.answers.intervals import KnownRange
from flatgrad.tables.ensemble.features import Feature, FeatureRange
from flatgrad.tables.reading.dates import DAYS_PER_YEAR

_SAMPLE, _MOST_FEATURES, _MOST_PIECES = 20_000, 100, 8


class Trend(msgspec.Struct, frozen=True):
    """Adds up to `rise` to each target, as the feature `source` goes from `start` to `stop`."""

    source: int
    start: float
    stop: float
    rise: list[float]

    def progress(self, x: np.ndarray) -> np.ndarray:
        return ((x[:, self.source].astype(np.float64) - self.start) / (self.stop - self.start)).clip(0, 1)

    @property
    def feature(self) -> Feature:
        """`progress`, as an output of `Ramps`."""
        middle, scale = (self.start + self.stop) / 2, 1 / (self.stop - self.start)
        return Feature(self.source, centre=middle, scale=scale, cap=0.5, shift=0.5)


def total_rise(trends: Sequence[Trend], x: np.ndarray) -> np.ndarray | float:
    return sum((np.outer(trend.progress(x), trend.rise) for trend in trends), 0.0)


def drift_of(x: np.ndarray, y: np.ndarray, source: int, others: Sequence[int], has_seasons: bool) -> list[Trend]:
    """The targets' slow change with the time in `source`, in pieces of a year, beside seasons and other features.

    Members learn what is left. They would otherwise take the month for a part of the trend, and fall back at New Year.
    """
    step = -(-len(x) // _SAMPLE)
    x, y, times = x[::step], y[::step].clip(*np.quantile(y, [0.005, 0.995], 0)), x[::step, source].astype(np.float64)
    count = int(np.clip(np.ptp(times) / DAYS_PER_YEAR + 0.1, 1, _MOST_PIECES)) if has_seasons else 2
    pieces = [
        Trend(source, *ends, [])
        for ends in pairwise(np.unique(np.quantile(times, np.linspace(0, 1, count + 1))).tolist())
    ]
    angles = 2 * np.pi / DAYS_PER_YEAR * times[:, None] * np.arange(1, 1 + 2 * has_seasons)
    beside = np.hstack([np.sin(angles), np.cos(angles), x[:, others[: min(_MOST_FEATURES, len(x) // 10)]]])
    beside /= np.where(beside.std(0) > 0, beside.std(0), 1)
    design = np.column_stack([*(piece.progress(x) for piece in pieces), beside])
    design -= design.mean(0)
    ridge = np.where(np.arange(design.shape[1]) < len(pieces), 1e-6, 0.01 * len(x))  # in doubt, it is the trend
    rises = np.linalg.solve(design.T @ design + np.diag(ridge), design.T @ y)
    return [msgspec.structs.replace(piece, rise=rise.tolist()) for piece, rise in zip(pieces, rises, strict=False)]


def beyond(predict: Predict, x: np.ndarray, span: FeatureRange) -> tuple[KnownRange, list[Trend]]:
    """How much the answers move over a feature's range, and how they go on for one more width at either end.

    They go on at the gentlest of the slopes between quartiles, if those agree in sign: the two nearest for a number,
    and all four for a date, since a level that merely wanders has no trend.
    """
    knots = np.quantile(x[:, span.source], [0, 0.25, 0.5, 0.75, 1]).astype(np.float64)
    knots[[0, -1]], width = (span.low, span.high), span.high - span.low
    knots = np.unique(knots.clip(span.low, span.high))
    means = partial_dependence(predict, x, [span.source], knots[:, None])
    slopes, trends, count = np.diff(means, axis=0) / np.diff(knots)[:, None], [], 4 if span.is_time else 2
    for near, start, direction in ((slopes[:count], span.low, -1), (slopes[-count:], span.high, 1)):
        steady = near.min(0).clip(min=0) + near.max(0).clip(max=0)
        if len(near) > 1 and steady.any():
            trends.append(Trend(span.source, start, start + direction * width, (steady * direction * width).tolist()))
    return KnownRange(span.source, span.low, span.high, np.ptp(means, axis=0).tolist()), trends

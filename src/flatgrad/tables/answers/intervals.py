"""Conformal prediction intervals, from the errors that a model made on rows that it had not seen.

An error is measured in units of its row's scale, which is a product of a few factors. Each fifth of the predictions
has its own quantiles of these (normalized and Mondrian conformal prediction).
"""

import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from flatgrad.core.checks import check_number
from flatgrad.errors import ConfigurationError
from flatgrad.network.records import HasEngine, Record
from flatgrad.tables.answers.findings import FINDINGS

_PREDICTION = -1
_KEPT, _GROUPS, _ROWS_PER_GROUP = 500, 5, 80
_BINS, _ROWS_PER_BIN, _MOST_FACTORS, _SAMPLE = 8, 40, 4, 10_000


class ScaleFactor(msgspec.Struct, frozen=True):
    """A piecewise-linear function of the feature `source`, or of the prediction."""

    source: int
    knots: list[float]
    factors: list[float]

    def at(self, x: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return np.interp(predictions if self.source == _PREDICTION else x[:, self.source], self.knots, self.factors)


class TargetErrors(msgspec.Struct, frozen=True):
    """One target's errors, each over its row's scale, in order.

    Attributes:
        groups: Those of the rows whose predictions lie between two of `cuts`.
        later: Those of a model that was trained on earlier rows alone.
    """

    errors: list[float]
    scale: list[ScaleFactor] = []
    cuts: list[float] = []
    groups: list[list[float]] = []
    later: list[float] = []
    never_negative: bool = False

    @classmethod
    def of(cls, x: np.ndarray, sources: Sequence[int], y: np.ndarray, predictions: np.ndarray) -> "TargetErrors":
        """`sources` are the features that the size of an error may depend on."""
        step = -(-len(y) // _SAMPLE)
        scale = list(_scale_factors(x[::step], sources, predictions[::step], np.abs(y - predictions)[::step]))
        errors = np.abs(y - predictions) / cls([], scale).scale_at(x, predictions)
        count = min(len(y) // _ROWS_PER_GROUP, _GROUPS)
        cuts = np.unique(np.quantile(predictions, np.arange(1, count) / max(count, 1)))
        places = np.searchsorted(cuts, predictions)
        groups = [in_order(errors[places == place]) for place in range(len(cuts) + 1)]
        return cls(in_order(errors), scale, cuts.tolist(), groups, never_negative=bool(y.min() >= 0))

    def with_later(self, x: np.ndarray, y: np.ndarray, predictions: np.ndarray) -> "TargetErrors":
        return msgspec.structs.replace(self, later=in_order(np.abs(y - predictions) / self.scale_at(x, predictions)))

    def scale_at(self, x: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return math.prod((factor.at(x, predictions) for factor in self.scale), start=np.ones(len(x)))

    def quantile_at(self, predictions: np.ndarray, coverage: float) -> np.ndarray:
        """A group that has too few rows for this coverage takes the quantile of all."""
        of_groups = np.array([_quantile(errors, coverage) for errors in self.groups or [self.errors]])
        of_groups[np.isinf(of_groups)] = _quantile(self.errors, coverage)
        return of_groups[np.searchsorted(self.cuts, predictions)]


class KnownRange(msgspec.Struct, frozen=True):
    """What training saw of the feature `source`, and how much each answer moved over that range."""

    source: int
    low: float
    high: float
    swings: list[float]

    def doubt(self, x: np.ndarray) -> np.ndarray:
        """Beyond the range, an answer may move as much again for each further width of it."""
        excess = np.abs(x[:, self.source] - x[:, self.source].clip(self.low, self.high))
        return np.outer(excess / (self.high - self.low), self.swings)


class Horizon(msgspec.Struct, frozen=True):
    """The feature that tells the time, the `last` time in training, and the `length` of the later rows' period."""

    source: int
    last: float
    length: float


class Intervals(msgspec.Struct, frozen=True):
    """Without a `horizon`, the errors on later rows hold for every row."""

    targets: list[TargetErrors]
    ranges: list[KnownRange] = []
    horizon: Horizon | None = None

    @staticmethod
    def of(net: HasEngine) -> "Intervals":
        if intervals := INTERVALS.of(net):
            return intervals
        if (found := FINDINGS.of(net)) and found.errors:
            return Intervals([TargetErrors(errors) for errors in found.errors])
        raise ConfigurationError("Intervals need a table's regression model that was trained with rows held out.")

    def ends(self, x: np.ndarray, predictions: np.ndarray, coverage: float) -> np.ndarray:
        """`(rows, targets, 2)`: the two ends between which that share of new rows falls."""
        check_number("coverage", coverage, 0, below=1)
        x = x.reshape(len(x), math.prod(x.shape[1:])).astype(np.float32)  # as the model sees it
        doubt = sum((known.doubt(x) for known in self.ranges), np.zeros(predictions.shape))
        ahead = (x[:, self.horizon.source] - self.horizon.last) / self.horizon.length if self.horizon else 1
        ends = []
        for target, own, more in zip(self.targets, predictions.T, doubt.T, strict=True):
            scale = target.scale_at(x, own)
            reach = scale * target.quantile_at(own, coverage) + more
            if target.later:  # a level that wanders strays by the root of the time
                later = scale * min(_quantile(target.later, coverage), target.later[-1]) * np.sqrt(np.maximum(ahead, 1))
                reach = np.where(ahead > 0, np.maximum(reach, later), reach)
            ends.append(np.stack([own - reach, own + reach], -1).clip(0 if target.never_negative else -np.inf))
        return np.stack(ends, 1)


INTERVALS = Record("intervals", Intervals)


def in_order(errors: np.ndarray) -> list[float]:
    """All of them or, of many, evenly spaced ones."""
    return np.sort(errors)[np.linspace(0, len(errors) - 1, min(len(errors), _KEPT)).round().astype(int)].tolist()


def _quantile(errors: Sequence[float], coverage: float) -> float:
    rank = max(math.ceil((len(errors) + 1) * coverage), 1)
    return errors[rank - 1] if rank <= len(errors) else math.inf


def _scale_factors(
    x: np.ndarray, sources: Sequence[int], predictions: np.ndarray, errors: np.ndarray
) -> Iterator[ScaleFactor]:
    """Greedily, for as long as one explains clearly more of the errors' sizes than chance would."""
    if len(errors) < 2 * _ROWS_PER_BIN:
        return
    candidates = {source: _binned(x[:, source]) for source in sources} | {_PREDICTION: _binned(predictions)}
    for _ in range(_MOST_FACTORS):
        sizes = np.minimum(errors, np.quantile(errors, 0.98))
        if not (candidates and sizes.std() > 0):
            return
        fits = {source: _fit(sizes / sizes.mean(), source, *bins) for source, bins in candidates.items()}
        gain, factor = max(fits.values(), key=lambda fit: fit[0])
        if gain < 2 * math.log(len(fits)) + 4:
            return
        yield factor
        errors = errors / factor.at(x, predictions)
        del candidates[factor.source]


def _binned(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values, and the bin of each. A frequent value has a bin of its own."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, min(len(values) // _ROWS_PER_BIN, _BINS) + 1)[1:-1]))
    return values, np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")


def _fit(sizes: np.ndarray, source: int, values: np.ndarray, bins: np.ndarray) -> tuple[float, ScaleFactor]:
    """The mean of `sizes` in each bin, shrunk towards 1, and its chi-squared statistic less a price for each bin."""
    counts = np.bincount(bins)
    full = counts >= _ROWS_PER_BIN / 2
    knots, sums = (np.bincount(bins, each)[full] for each in (values, sizes))
    counts = counts[full]
    gain = np.sum((sums - counts) ** 2 / counts) / sizes.var() - 2 * (len(counts) - 1)
    return float(gain), ScaleFactor(source, (knots / counts).tolist(), ((sums + 5) / (counts + 5)).tolist())

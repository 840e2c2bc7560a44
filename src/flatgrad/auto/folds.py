"""Which rows of a table validate a model, so that its figures are what new rows get. Both trainers split by this."""

import hashlib
import re
import warnings
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy import stats
from sklearn.model_selection import KFold, StratifiedKFold

from flatgrad.data.batching import Batch
from flatgrad.data.notices import counted, notify, shorten
from flatgrad.tables.answers.explanations import feature_spans
from flatgrad.tables.reading.columns import DateColumn
from flatgrad.tables.reading.encoder import TableEncoder

NEVER = -1
"""The fold of a row that is never held out."""

_LEAST_HELD_OUT, _MOST_FOLDS = 2, 10
_SAMPLE, _MOST_FEATURES = 20_000, 100
_PERIODS, _LEAST_ROWS_FOR_DRIFT, _LEAST_DRIFT = 10, 50, 0.03
_BIRTH = re.compile(r"birth|born|(?<![a-z])dob(?![a-z])", re.IGNORECASE)


class LaterRows(NamedTuple):
    """The latest rows by a column. `source` is the feature that tells their time, if it is one."""

    column: str
    chosen: np.ndarray
    source: int | None


def make_folds(x: np.ndarray, y: np.ndarray, share: float, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """For each row, the fold that holds it out, or `NEVER`. Each fold has `share` of the groups, and of each class.

    Args:
        y: Class indices `(N,)`, or numbers `(N, targets)`.
        groups: Rows that agree in this stay together; by default, a row and its copies.
    """
    _, firsts, owners = np.unique(copies(x, y) if groups is None else groups, return_index=True, return_inverse=True)
    if len(x) * share < _LEAST_HELD_OUT or len(firsts) < 2:
        return np.full(len(x), NEVER)
    # A share of 3/10 takes ten parts, and makes three folds of three parts each.
    ratio = Fraction(share).limit_denominator(max(20, int(1 / share + 1)))
    count = min(ratio.denominator, len(firsts))
    size, strata = int(np.clip(round(share * count), 1, count - 1)), y[firsts] if y.ndim == 1 else None
    kind = StratifiedKFold if strata is not None and np.bincount(strata).max() >= count else KFold
    parts = np.empty(len(firsts), int)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of classes with fewer rows than parts
        for part, (_, held) in enumerate(kind(count, shuffle=True, random_state=seed % 2**32).split(firsts, strata)):
            parts[held] = part
    folds = np.where(parts // size < min(count // size, _MOST_FOLDS), parts // size, NEVER)
    if strata is not None and groups is None:
        folds[np.bincount(strata)[strata] == 1] = NEVER  # nothing else could teach its class
    return folds[owners]


def draws_by_content(rows: Batch, seed: int) -> np.ndarray:
    """For a table that is split in parts: a number from 0 to 1 that a row shares with its copies in every part."""
    x, y, key = rows.x.reshape(len(rows.x), -1), rows.y, (seed % 2**64).to_bytes(8, "little")
    hashes = (hashlib.blake2b(a.tobytes() + b.tobytes(), digest_size=6, key=key) for a, b in zip(x, y, strict=True))
    draws = np.array([int.from_bytes(each.digest(), "little") for each in hashes]) / 2**48
    _, twins, sizes = np.unique(draws, return_inverse=True, return_counts=True)
    owners = copies(x, y)
    by_chance = (sizes[twins] > 1) & (np.bincount(owners)[owners] == 1)
    return np.where(by_chance, np.random.default_rng([seed % 2**64, int(draws[0] * 2**48)]).random(len(x)), draws)


def copies(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, the first row of which it is a copy, or itself.

    Rows may also agree by chance, as in a table of a few categories. New rows will then agree with them too, so they
    are no copies, and holding them out together would distort what is left.
    """
    own, targets = np.arange(len(x)), _first_equal(y)
    features = _first_equal(x := x.reshape(len(x), -1))
    if np.array_equal(features, own):
        return own
    twins = _first_equal(np.column_stack([features, targets]))
    sizes, target_share = np.bincount(twins)[twins], np.bincount(targets)[targets] / len(x)
    chance = target_share.copy()
    for column in x.T[np.argsort(-(x != x[0]).sum(0), kind="stable")[:_MOST_FEATURES]]:
        _, places, counts = np.unique(column, return_inverse=True, return_counts=True)
        chance *= counts[places] / len(x)
    is_copy = (len(x) * chance < 0.05 * sizes) & (sizes <= max(len(x) / 30, 4))
    # Columns that follow from each other make chance look smaller. But only copies agree in a common target, too.
    repeats = is_copy[features] & (features != own) | is_copy & (features != own)
    if (targets != targets[features])[repeats].sum() > 0.3 * (1 - target_share[repeats]).sum():
        is_copy &= target_share < 0.01
    return np.where(is_copy, twins, own)


def _first_equal(rows: np.ndarray) -> np.ndarray:
    firsts: dict[int, int] = {}
    return np.array([firsts.setdefault(hash(row.tobytes()), number) for number, row in enumerate(rows)])


def later_rows(column: str, times: np.ndarray, share: float, source: int | None) -> LaterRows | None:
    """None if there are too few. A row without a time is not among them."""
    chosen = times > np.nanquantile(times, 1 - share, method="lower")
    if not chosen.any():  # the last time alone has more than that share
        chosen = (times == np.nanmax(times)) & (times > np.nanmin(times))
    return LaterRows(column, chosen, source) if share and chosen.sum() >= _LEAST_HELD_OUT else None


def day_features(encoder: TableEncoder) -> dict[str, int]:
    """For each column of dates, the feature that counts its days."""
    places = feature_spans(encoder)
    return {c.name: places[c.name].start for c in encoder.columns if isinstance(c, DateColumn) and c.parts[0] == "day"}


def drifting_rows(encoder: TableEncoder, x: np.ndarray, y: np.ndarray, share: float) -> LaterRows | None:
    """The latest rows by the date with which the target drifts most, if it does. New rows are not born later."""
    days = {name: source for name, source in day_features(encoder).items() if not _BIRTH.search(name)}
    if not (days and share) or len(x) < _LEAST_ROWS_FOR_DRIFT:
        return None
    x, step, places = x.reshape(len(x), -1), -(-len(x) // _SAMPLE), feature_spans(encoder)
    others = np.delete(np.arange(x.shape[1]), np.r_[tuple(places[name] for name in days)])
    signals = _signals(x[::step, others[: min(_MOST_FEATURES, len(x) // 10)]], y[::step])
    times = {}
    for column in encoder.columns:
        if isinstance(column, DateColumn) and column.name in days:
            is_gap = x[:, places[column.name].stop - 1] * column.marks_missing > 0
            times[column.name] = np.where(is_gap, np.nan, x[:, days[column.name]])
    drifts = {name: _drift(signals, own[::step]) for name, own in times.items()}
    name = max(drifts, key=drifts.__getitem__)
    return later_rows(name, times[name], share, days[name]) if drifts[name] > _LEAST_DRIFT else None


def _signals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """What may drift: the targets, what a linear model of the other columns leaves of them, and that model's slope."""
    y = (y[:, None] == np.argsort(-np.bincount(y))[:10] if y.ndim == 1 else y).astype(np.float64)
    x, y = x - x.mean(0, dtype=np.float64), y - y.mean(0)
    x /= np.where(x.std(0) > 0, x.std(0), 1)
    fitted = x @ np.linalg.lstsq(x, y, rcond=1e-6)[0]
    residuals = np.where(np.abs(y - fitted) > 1e-5 * y.std(0), y - fitted, 0)
    return np.hstack([y, residuals, residuals * fitted])


def _drift(signals: np.ndarray, times: np.ndarray) -> float:
    """The largest share of a signal's variance, in ranks, that the period explains (Kruskal-Wallis), if it is sure."""
    signals, times = signals[np.isfinite(times)], times[np.isfinite(times)]
    if len(np.unique(times)) < 3 or not (varied := np.ptp(signals, axis=0) > 0).any():
        return 0
    periods = np.searchsorted(np.quantile(times, np.arange(1, _PERIODS) / _PERIODS), times)
    if len(groups := [signals[periods == period][:, varied] for period in np.unique(periods)]) < 2:
        return 0
    test = stats.kruskal(*groups)
    return float(np.max((test.statistic - len(groups) + 1) / len(times) * (test.pvalue < 1e-3 / varied.sum())))


def tame_rows(y: np.ndarray, targets: list[str]) -> np.ndarray:
    """Marks the rows to keep. A few targets beyond a wide gap, such as 99999999 for "unknown", would spoil the rest.

    The rows before the gap must spread over many values, so that rare claims among zeros are not wild.
    """
    kept = np.ones(len(y), bool)
    for name, values in zip(targets, y.T if y.ndim == 2 and len(y) >= 30 else (), strict=False):
        distances = np.abs(values - np.median(values))
        largest = np.sort(distances)[::-1][: max(len(y) // 50, 2) + 1]
        counts = np.arange(1, len(largest))
        gaps = np.where(counts <= max(len(y) // 1000, 1), 8, 100)
        if not (found := np.flatnonzero(largest[:-1] > gaps * largest[1:])).size:
            continue
        is_wild = distances > largest[found[-1] + 1]
        if len(np.unique(values[~is_wild])) >= 10:
            kept &= ~is_wild
            notify(
                f"The target {shorten(name)} runs from {values[~is_wild].min():.6g} to {values[~is_wild].max():.6g}, "
                f"but for {counted(int(is_wild.sum()), 'outlier')} of up to {values[distances.argmax()]:.10g}. Such "
                "rows would spoil the other predictions, so they are left out of training and of its figures."
            )
    return kept

"""Why a row got its answer: Shapley values of its columns, sampled along orders (Strumbelj and Kononenko, 2014).

Starting from a background row, the columns take the row's values one by one, and each is credited with the change that
it makes. The changes add up to the row's answer less the background's, whatever the order.
"""

from collections.abc import Callable

import numpy as np

from flatgrad.network.records import HasEngine, Record
from flatgrad.tables.reading.columns import DateColumn, NumberColumn, TextColumn
from flatgrad.tables.reading.encoder import TableEncoder

Predict = Callable[[np.ndarray], np.ndarray]
"""From rows of features to a probability for each class, or a number for each target."""

BACKGROUND = Record("background", list[list[float]])

_BACKGROUND_ROWS = 16
_VALUES_AT_ONCE = 1 << 21


def feature_spans(encoder: TableEncoder) -> dict[str, slice]:
    """Where each column's features lie in the matrix."""
    widths = [len(column.features) for column in encoder.columns]
    ends = np.cumsum(widths).tolist()
    return {
        column.name: slice(end - width, end) for column, width, end in zip(encoder.columns, widths, ends, strict=True)
    }


def background_of(encoder: TableEncoder, x: np.ndarray) -> list[list[float]]:
    """Rows made up of each column's quantiles, shuffled apart. So a model file holds no training row, and no text."""
    rng, rows = np.random.default_rng(0), np.zeros((_BACKGROUND_ROWS, x.shape[1]))
    places = ((np.arange(_BACKGROUND_ROWS) + 0.5) / _BACKGROUND_ROWS * len(x)).astype(int)
    for column, span in zip(encoder.columns, feature_spans(encoder).values(), strict=True):
        if not isinstance(column, TextColumn):
            rows[:, span] = x[rng.permutation(np.lexsort(x[:, span].T[::-1])[places]), span]
    return rows.tolist()


def _background(net: HasEngine, encoder: TableEncoder) -> np.ndarray:
    """A model that has none gets one row, of what stands in for gaps."""
    if rows := BACKGROUND.of(net):
        return np.array(rows)
    row = np.zeros((1, len(encoder.features)))
    for column, span in zip(encoder.columns, feature_spans(encoder).values(), strict=True):
        if isinstance(column, NumberColumn | DateColumn):
            row[:, span] = column.features_of(np.array([column.fill or 0.0]))
    return row


def contributions(net: HasEngine, predict: Predict, encoder: TableEncoder, x: np.ndarray) -> np.ndarray:
    """`(rows, columns + 1, outputs)`: what each column adds to an answer and, last, the baseline."""
    background, count = _background(net, encoder), len(encoder.columns)
    owners = np.repeat(np.arange(count), [span.stop - span.start for span in feature_spans(encoder).values()])
    baselines, rng = predict(background).astype(np.float64), np.random.default_rng(0)
    result, size = np.zeros((len(x), count + 1, baselines.shape[1])), max(_VALUES_AT_ONCE // (count * len(owners)), 1)
    turns = np.arange(count)
    for number in range(_BACKGROUND_ROWS):
        turns = count - 1 - turns if number % 2 else rng.permutation(count)  # an order and its reverse cancel errors
        start, baseline = background[number % len(background)], baselines[number % len(background)]
        is_taken = turns[owners] <= np.arange(count)[:, None]
        for rows in (slice(first, first + size) for first in range(0, len(x), size)):
            mixed = np.where(is_taken, x[rows, None], start)
            answers = predict(mixed.reshape(-1, len(owners))).reshape(len(mixed), count, -1).astype(np.float64)
            result[rows, :count] += np.diff(answers - baseline, axis=1, prepend=0)[:, turns]
        result[:, count] += baseline
    return result / _BACKGROUND_ROWS

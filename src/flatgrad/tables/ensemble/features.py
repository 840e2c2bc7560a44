"""What the members see of a table's matrix: clipped numbers, ramps between their quantiles, flags and tokens."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from flatgrad.layers.tabular import RAMP_KEYS
from flatgrad.tables.reading.columns import CategoryColumn, DateColumn, TextColumn
from flatgrad.tables.reading.encoder import TableEncoder

_RAMPS, _RAMPS_IN_TIME, _ROWS_PER_RAMP, _MOST_RAMPS = 16, 48, 50, 1024
_UNCAPPED, _CAP, _SOFTNESS = 1e30, 1e6, 1 / 3
_SAMPLE = 20_000


class Bag(msgspec.Struct, frozen=True):
    """A run of features that holds tokens and then their weights, out of `size` possible ones."""

    start: int
    stop: int
    size: int


class FeatureLayout(msgspec.Struct, frozen=True):
    """Where the features end: the clipped `numbers`, the flags at `plain`, the ramps at `dense`, and then the bags."""

    numbers: int
    plain: int
    dense: int
    bags: list[Bag]

    @property
    def width(self) -> int:
        return self.bags[-1].stop if self.bags else self.dense


class Feature(NamedTuple):
    """The parameters of one output of `Ramps`."""

    source: int
    other: int = 0
    share: float = 0
    centre: float = 0
    scale: float = 1
    cap: float = _UNCAPPED
    softness: float = 0
    shift: float = 0


_ONE = Feature(0, scale=0, shift=1)


def spans(encoder: TableEncoder) -> list[range]:
    """Where each column's features lie in the matrix."""
    ends = itertools.accumulate((len(column.features) for column in encoder.columns), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def choose_features(encoder: TableEncoder, x: np.ndarray) -> tuple[FeatureLayout, dict[str, np.ndarray]]:
    """The layout, and the parameters of the `Ramps` that gives it."""
    sample = x[:: -(-len(x) // _SAMPLE)].astype(np.float64)
    quantities, flags, days, bags = list[Feature](), list[Feature](), list[int](), []
    for column, span in zip(encoder.columns, spans(encoder), strict=True):
        if isinstance(column, TextColumn):
            bags.append((list(map(Feature, span)), column.buckets))
        elif isinstance(column, CategoryColumn) and column.as_index:
            bags.append(([Feature(span[0]), _ONE], len(column.values) + 2))
        else:
            for index in span:
                (flags if np.isin(sample[:, index], (0, 1)).all() else quantities).append(Feature(index))
            days += [span[0]] * (isinstance(column, DateColumn) and column.parts[0] == "day")
    quantities += [Feature(a, b, 1) for a, b in itertools.combinations(days[:6], 2)]
    most = min(len(x) // _ROWS_PER_RAMP, _MOST_RAMPS // max(len(quantities), 1))
    numbers, ramps = [], list[Feature]()
    for feature in quantities:
        values = sample[:, feature.source] - feature.share * sample[:, feature.other]
        numbers.append(_clipped(feature, values))
        ramps += _ramps(feature, values, min(most, _RAMPS_IN_TIME if feature.source in days else _RAMPS))
    features = [*numbers, *flags, *ramps] or [Feature(0, scale=0)]
    layout = FeatureLayout(len(numbers), len(numbers) + len(flags), len(features), [])
    for own, size in bags:
        layout.bags.append(Bag(len(features), len(features) + len(own), size))
        features += own
    return layout, dict(zip(RAMP_KEYS, np.array(features).T, strict=True))


def _clipped(feature: Feature, values: np.ndarray) -> Feature:
    """Scaled by the median and the interquartile range or, where that is 0, by half of the whole range."""
    least, low, median, high, most = np.percentile(values, [0, 25, 50, 75, 100])
    spread = (high - low) or (most - least) / 2
    return feature._replace(centre=median, scale=1 / spread if spread > 1e-30 else 0, cap=_CAP, softness=_SOFTNESS)


def _ramps(feature: Feature, values: np.ndarray, count: int) -> Iterator[Feature]:
    """Each rises from -0.5 to 0.5 between two quantiles or, if the values are few, between two of them."""
    distinct = np.unique(values)
    edges = (
        distinct if len(distinct) <= 1.5 * count + 1 else np.unique(np.quantile(values, np.linspace(0, 1, count + 1)))
    )
    for low, high in itertools.pairwise(edges if len(edges) > 2 else ()):
        yield feature._replace(centre=(low + high) / 2, scale=1 / max(high - low, 1e-30), cap=0.5)


def rarities(features: np.ndarray, bag: Bag) -> np.ndarray:
    """The inverse document frequency of each token."""
    tokens, weights = np.split(features[:, bag.start : bag.stop], 2, axis=1)
    counts = np.bincount(tokens[weights > 0].astype(np.intp), minlength=bag.size)
    return (np.log((1 + len(features)) / (1 + counts)) + 1) * (counts > 1)

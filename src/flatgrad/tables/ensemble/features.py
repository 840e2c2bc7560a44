"""What the members see of a table's matrix: clipped numbers, ramps between their quantiles, flags and tokens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from flatgrad.tables.answers.explanations import feature_spans
from flatgrad.tables.reading.columns import CategoryColumn, DateColumn, TextColumn
from flatgrad.tables.reading.encoder import TableEncoder

_RAMPS, _RAMPS_IN_TIME, _ROWS_PER_RAMP, _MOST_RAMPS = 16, 48, 50, 192
_CALENDAR_RAMPS, _ROWS_FOR_CALENDAR = {"monthday": 30, "weekday": 6}, 100
_UNCAPPED, _CAP, _SOFTNESS = 1e30, 1e6, 1 / 3
_SAMPLE = 20_000


class Bag(msgspec.Struct, frozen=True):
    """A run of features that holds tokens and then their weights, out of `size` possible ones."""

    start: int
    stop: int
    size: int


class FeatureRange(msgspec.Struct, frozen=True):
    """The least and the greatest value that training saw in a column of the matrix. Members see no others."""

    source: int
    low: float
    high: float
    is_time: bool = False


class FeatureLayout(msgspec.Struct, frozen=True):
    """Where the features end: the clipped `numbers`, the flags at `plain`, the ramps at `dense`, and then the bags."""

    numbers: int
    plain: int
    dense: int
    bags: list[Bag]
    spans: list[FeatureRange] = []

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
    low: float = -np.finfo(np.float32).max.item()
    high: float = np.finfo(np.float32).max.item()


_ONE = Feature(0, scale=0, shift=1)


def choose_features(encoder: TableEncoder, x: np.ndarray) -> tuple[FeatureLayout, list[Feature]]:
    sample = x[:: -(-len(x) // _SAMPLE)].astype(np.float64)
    spans, flags, parts, bags = list[FeatureRange](), list[Feature](), dict[int, str](), []
    for column, place in zip(encoder.columns, feature_spans(encoder).values(), strict=True):
        sources = range(place.start, place.stop)
        if isinstance(column, TextColumn):
            bags.append((list(map(Feature, sources)), column.buckets))
        elif isinstance(column, CategoryColumn) and column.as_index:
            bags.append(([Feature(sources[0]), _ONE], len(column.values) + 2))
        else:
            parts |= dict(zip(sources, column.parts, strict=False)) if isinstance(column, DateColumn) else {}
            for source in sources:
                if isinstance(column, CategoryColumn) or np.isin(x[:, source], (0, 1)).all():
                    flags.append(Feature(source))
                else:
                    spans.append(
                        FeatureRange(
                            source, float(x[:, source].min()), float(x[:, source].max()), parts.get(source) == "day"
                        )
                    )
    days = [span.source for span in spans if span.is_time]
    # A part of the calendar has no range to leave, so January is January even if training ended in December.
    cyclic = [Feature(span.source) for span in spans if span.source in parts and not span.is_time]
    spans = [span for span in spans if span.source not in parts or span.is_time]
    quantities = [*(Feature(span.source, low=span.low, high=span.high) for span in spans), *cyclic]
    quantities += [Feature(a, b, 1) for a, b in itertools.combinations(days[:6], 2)]
    most = min(len(x) // _ROWS_PER_RAMP, _MOST_RAMPS // max(len(quantities), 1))
    numbers, ramps = [], list[Feature]()
    for feature in quantities:
        values = sample[:, feature.source] - feature.share * sample[:, feature.other]
        numbers.append(_clipped(feature, values))
        count = min(most, _RAMPS_IN_TIME if feature.source in days else _RAMPS)
        count = _CALENDAR_RAMPS.get(parts.get(feature.source, ""), count) if len(x) >= _ROWS_FOR_CALENDAR else count
        ramps += _ramps(feature, values, count)
    features = [*numbers, *flags, *ramps] or [Feature(0, scale=0)]
    layout = FeatureLayout(len(numbers), len(numbers) + len(flags), len(features), [], spans)
    for own, size in bags:
        layout.bags.append(Bag(len(features), len(features) + len(own), size))
        features += own
    return layout, features


def widened(layout: FeatureLayout, features: Sequence[Feature], x: np.ndarray) -> tuple[FeatureLayout, list[Feature]]:
    """For a resumed model: more ramps, after the flags, where new rows lie outside the old spans."""
    spans, ramps = [], list[Feature]()
    for span in layout.spans:
        values, low, high = x[:, span.source].astype(np.float64), span.low, span.high
        for edge, outside in ((span.low, values[values < span.low]), (span.high, values[values > span.high])):
            if len(outside) and np.abs(outside - edge).max() > 0.02 * (span.high - span.low):
                count = int(np.clip(len(outside) // _ROWS_PER_RAMP, 1, _RAMPS // 2))
                edges = np.unique(np.quantile(np.append(outside, edge), np.linspace(0, 1, count + 1)))
                ramps += (_ramp(Feature(span.source), *ends) for ends in itertools.pairwise(edges))
                low, high = min(low, float(edges[0])), max(high, float(edges[-1]))
        spans.append(FeatureRange(span.source, low, high, span.is_time))
    more = len(ramps)
    bags = [Bag(bag.start + more, bag.stop + more, bag.size) for bag in layout.bags]
    wider = FeatureLayout(layout.numbers, layout.plain + more, layout.dense + more, bags, spans)
    return wider, [*features[: layout.plain], *ramps, *features[layout.plain :]]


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
        yield _ramp(feature, low, high)


def _ramp(feature: Feature, low: float, high: float) -> Feature:
    return feature._replace(centre=(low + high) / 2, scale=1 / max(high - low, 1e-30), cap=0.5)


def rarities(features: np.ndarray, bag: Bag) -> np.ndarray:
    """The inverse document frequency of each token."""
    tokens, weights = np.split(features[:, bag.start : bag.stop], 2, axis=1)
    counts = np.bincount(tokens[weights > 0].astype(np.intp), minlength=bag.size)
    return (np.log((1 + len(features)) / (1 + counts)) + 1) * (counts > 1)

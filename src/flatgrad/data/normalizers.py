"""Feature scaling with DL4J's formulas. Assign one to `net.normalizer` to keep it with the model.

Statistics are per channel, pooled over examples, time and space. The channels are axis 1, unless a scaler is told
otherwise, or its network shows that its data had them last.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from flatgrad.core.checks import check_number
from flatgrad.data.batching import Batch, as_numbers, blanked, check_finite, feature_data
from flatgrad.data.blocks import block_rows, in_blocks
from flatgrad.data.columns import ColumnNames, column_names, in_order, positions
from flatgrad.errors import ConfigurationError, DataError, ShapeError
from flatgrad.layers.base import Shape

SMALLEST_SPREAD = 1e-5
"""DL4J's floor under what a feature is divided by. `fit` gives a constant feature a spread of 1."""


AnyNormalizer = TypeVar("AnyNormalizer")


class _Map(NamedTuple):
    """x becomes (x - origin) / spread + low."""

    origin: Any
    spread: Any
    low: float = 0.0


def _numbers(values: Any, mask: Any = None) -> np.ndarray:
    is_single = getattr(values, "dtype", None) == np.float32
    x = as_numbers("The data", values, np.dtype(np.float32 if is_single else np.float64))
    return check_finite("The data", x if mask is None else blanked(x, ~_mask_for(mask, x)))


def _mask_for(mask: Any, x: np.ndarray) -> np.ndarray:
    """A mask per example, per step or per value, shaped to broadcast against `x`."""
    given = np.asarray(mask) != 0
    shaped = given[:, None] if 0 < given.ndim < x.ndim else given
    shaped = shaped.reshape(shaped.shape + (1,) * (x.ndim - shaped.ndim))
    if shaped.ndim != x.ndim or any(m not in (1, n) for m, n in zip(shaped.shape, x.shape, strict=True)):
        raise ShapeError(f"A mask of shape {given.shape} does not fit data of shape {x.shape}.")
    return shaped


class _Moments(NamedTuple):
    """Of each feature, over the unmasked positions. `squares` sums the squared distances from the mean."""

    rows: Any
    mean: Any
    squares: Any
    low: Any
    high: Any

    @classmethod
    def of_block(cls, batch: Batch) -> _Moments | None:
        x = _numbers(batch.x, batch.mask)
        x = x[:, None] if x.ndim == 1 else x
        counts = np.broadcast_to(True if batch.mask is None else _mask_for(batch.mask, x), x.shape)
        if not counts.any():
            return None
        x, axes = x.astype(np.float64, copy=False), (0, *range(2, x.ndim))
        rows = counts.sum(axes)
        mean = x.sum(axes, where=counts) / np.maximum(rows, 1)
        squares = np.sum((x - mean.reshape(-1, *[1] * (x.ndim - 2))) ** 2, axes, where=counts)
        extremes = x.min(axes, where=counts, initial=np.inf), x.max(axes, where=counts, initial=-np.inf)
        return cls(rows, mean, squares, *extremes)

    @classmethod
    def of_blocks(cls, batch: Batch) -> list[_Moments]:
        return list(filter(None, in_blocks(batch, block_rows(batch, np.dtype(float), is_copied=True), cls.of_block)))

    @classmethod
    def joined(cls, parts: Sequence[_Moments]) -> _Moments:
        if not parts:
            raise DataError("There are no values to fit the normalizer on. Give at least one unmasked example.")
        if len(widths := {len(part.mean) for part in parts}) > 1:
            raise ShapeError(f"All batches must have the same features, but they have {sorted(widths)}.")
        rows, means, squares, lows, highs = map(np.array, zip(*parts, strict=True))
        total = np.maximum(rows.sum(0), 1)
        mean = (rows * means).sum(0) / total
        between = (rows * (means - mean) ** 2).sum(0)
        return cls(total, mean, squares.sum(0) + between, *np.where(rows.any(0), [lows.min(0), highs.max(0)], 0))

    @property
    def is_constant(self) -> np.ndarray:
        return self.high == self.low


def _channels_first(values: Any, mask: Any) -> tuple[Any, Any]:
    """From an array with its channels last. Only a mask per value has them too."""
    if np.ndim(values) < 3:
        return values, mask
    is_per_value = np.ndim(mask) == np.ndim(values)
    return np.moveaxis(np.asanyarray(values), -1, 1), np.moveaxis(np.asarray(mask), -1, 1) if is_per_value else mask


def _moments_by_layout(batches: Iterable[Batch], channels_last: bool | None) -> dict[bool, _Moments]:
    """In one pass, for the given layout or else for each that fits the data, by whether its channels are last."""
    parts: dict[bool, list[_Moments]] = {last: [] for last in (False, True) if channels_last in (None, last)}
    for batch in batches:
        if not hasattr(batch.x, "shape"):
            batch = batch._replace(x=as_numbers("The data", batch.x, np.dtype(float)))
        if len(parts) > 1 and len(batch.x.shape) < 3:
            del parts[True]
        for last in list(parts)[::-1]:
            try:
                x, mask = _channels_first(batch.x, batch.mask) if last else (batch.x, batch.mask)
                parts[last] += _Moments.of_blocks(Batch(x, mask=mask))
                if parts[last] and len(parts[last][0].mean) != len(parts[last][-1].mean):
                    _Moments.joined(parts[last])  # which says so
            except ShapeError:
                if len(parts) == 1:
                    raise
                del parts[last]
    return {last: _Moments.joined(found) for last, found in parts.items()}


@dataclass(eq=False)
class Scaler:
    """A linear map of each feature.

    Attributes:
        labels: Another scaler for the labels, which predictions are mapped back through; None if they stay as they are.
    """

    labels: Scaler | None = field(default=None, kw_only=True)
    _columns = cast(list[str] | None, None)  # those of the frame that it was fitted on; not a field
    _channels_last = False  # the layout of the arrays that `transform` takes
    _if_channels_last = cast("Scaler | None", None)  # what `fit` found for that layout, until a network decides

    def _measure(self, moments: _Moments) -> None:
        raise NotImplementedError

    def _map(self) -> _Map | None:
        """None before `fit`."""
        raise NotImplementedError

    def fit(
        self, x: Any, y: Any = None, *, mask: Any = None, label_mask: Any = None, channels_last: bool | None = None
    ) -> Self:
        """Take the statistics of `x`: an array, or the features of a tuple, a `Batch` or an iterable of batches.

        Give `y` only if labels are to be scaled too, as for regression.

        Args:
            channels_last: The layout of images and sequences. By default, that of the network which gets the scaler.
        """
        labels = None if y is None else replace(self).fit(y, mask=label_mask, channels_last=channels_last)
        data, columns = feature_data(x, mask), None

        def features(batch: Batch) -> Batch:
            nonlocal columns
            columns = columns or column_names(batch.x)
            return Batch(in_order("The data", batch.x, columns), mask=batch.mask)

        moments = _moments_by_layout(map(features, [data] if isinstance(data, Batch) else data), channels_last)
        self._channels_last, self._if_channels_last = False not in moments, None
        self._measure(moments[self._channels_last])
        if len(moments) > 1:
            self._if_channels_last = replace(self, labels=None)
            self._if_channels_last._measure(moments[True])
        self.labels, self._columns = labels, columns
        return self

    def _settle_layout(self, channels: int | None, channels_last: bool) -> None:
        """Data for a network with its channels last had them last too, unless their number says otherwise."""
        other, self._if_channels_last = self._if_channels_last, None
        if other and channels_last and (found := other._map()) and np.size(found.origin) == channels:
            vars(self).update(vars(other), labels=self.labels, _channels_last=True)

    def transform(self, x: Any, mask: Any = None) -> np.ndarray:
        """A scaled copy of `x`, with 0 at masked positions."""
        if self._channels_last and np.ndim(x) > 2:
            return np.moveaxis(self._scaled(*_channels_first(x, mask)), 1, -1)
        return self._scaled(x, mask)

    def inverse_transform(self, x: Any) -> np.ndarray:
        if self._channels_last and np.ndim(x) > 2:
            return np.moveaxis(self._unscaled(_channels_first(x, None)[0]), 1, -1)
        return self._unscaled(x)

    def _scaled(self, x: Any, mask: Any) -> np.ndarray:
        x = _numbers(in_order("The data", x, self._columns), mask)
        origin, spread, low = self._map_for(x)
        scaled = (x - origin) / spread + low
        return scaled if mask is None else scaled * _mask_for(mask, x)

    def _unscaled(self, x: Any) -> np.ndarray:
        x = _numbers(in_order("The data", x, self._columns))
        origin, spread, low = self._map_for(x)
        return (x - low) * spread + origin

    def _map_for(self, x: np.ndarray) -> _Map:
        if (fitted := self._map()) is None:
            raise ConfigurationError(f"This {type(self).__name__} has no statistics yet. Call its fit first.")
        origin, spread = np.asarray(fitted.origin, x.dtype), np.asarray(fitted.spread, x.dtype)
        if not origin.ndim:
            return _Map(origin, spread, fitted.low)
        if origin.size != (x.shape[1] if x.ndim > 1 else 1):
            raise ShapeError(
                f"The normalizer was fitted on {origin.size} features along axis 1, but the data has shape {x.shape}."
            )
        along_features = (-1, *[1] * (x.ndim - 2))
        return _Map(origin.reshape(along_features), spread.reshape(along_features), fitted.low)

    # What a network asks of its normalizer, always with the channels first

    def normalize_input(self, index: int, x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return self._scaled(x, mask) if self._channels_last else self.transform(x, mask)

    def normalize_label(self, index: int, y: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return y if self.labels is None else self.labels.normalize_input(0, y, mask)

    def restore_label(self, index: int, y: np.ndarray) -> np.ndarray:
        return y if self.labels is None else self.labels._restored(y)

    def _restored(self, y: np.ndarray) -> np.ndarray:
        return self._unscaled(y) if self._channels_last else self.inverse_transform(y)


@dataclass(eq=False)
class Standardizer(Scaler):
    """(x - mean) / std, with the population's deviation: DL4J's NormalizerStandardize."""

    mean: Any = None
    std: Any = None

    def _measure(self, moments: _Moments) -> None:
        deviation = np.maximum(np.sqrt(moments.squares / moments.rows), SMALLEST_SPREAD)
        self.mean, self.std = moments.mean, np.where(moments.is_constant, 1, deviation)

    def _map(self) -> _Map | None:
        if self.mean is None or self.std is None:
            return None
        return _Map(self.mean, np.maximum(self.std, SMALLEST_SPREAD))


@dataclass(eq=False)
class _Ranged(Scaler):
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        if check_number("low", self.low) == check_number("high", self.high):
            raise ConfigurationError(f"low and high must differ, but both are {self.low}.")
        self.low, self.high = float(self.low), float(self.high)


@dataclass(eq=False)
class MinMaxScaler(_Ranged):
    """Maps each feature's `[min, max]` to `[low, high]`, without clipping: DL4J's NormalizerMinMaxScaler."""

    min: Any = None
    max: Any = None

    def _measure(self, moments: _Moments) -> None:
        self.min, self.max = moments.low, moments.high + moments.is_constant

    def _map(self) -> _Map | None:
        if self.min is None or self.max is None:
            return None
        spread = np.maximum(np.subtract(self.max, self.min), SMALLEST_SPREAD)
        return _Map(self.min, spread / (self.high - self.low), self.low)


@dataclass(eq=False)
class ImageScaler(_Ranged):
    """Maps pixels from `[0, max_pixel]` to `[low, high]`: DL4J's ImagePreProcessingScaler. It needs no `fit`."""

    max_pixel: float = 255.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("max_pixel", self.max_pixel, SMALLEST_SPREAD)

    def fit(
        self, x: Any, y: Any = None, *, mask: Any = None, label_mask: Any = None, channels_last: bool | None = None
    ) -> Self:
        return self

    def _map(self) -> _Map:
        return _Map(0, self.max_pixel / (self.high - self.low), self.low)


@dataclass(eq=False)
class MultiNormalizer:
    """One scaler, or None, for each input of a graph and for each of its outputs, in the graph's order."""

    inputs: Sequence[Scaler | None]
    labels: Sequence[Scaler | None] = ()

    def __post_init__(self) -> None:
        self.inputs, self.labels = list(self.inputs), list(self.labels)
        for scaler in (*self.inputs, *self.labels):
            if not isinstance(scaler, Scaler | None):
                raise ConfigurationError(f"Each entry must be a scaler such as Standardizer(), or None: {scaler!r}.")

    def fit(
        self,
        x: Sequence[Any],
        y: Sequence[Any] = (),
        *,
        mask: Any = None,
        label_mask: Any = None,
        channels_last: bool | None = None,
    ) -> Self:
        """Take statistics from lists of arrays, and of masks or Nones, in the order of the scalers."""
        self.inputs = _fitted("x", self.inputs, x, mask, channels_last)
        self.labels = _fitted("y", self.labels, y, label_mask, channels_last) if self.labels else []
        return self

    def normalize_input(self, index: int, x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return scaler.normalize_input(0, x, mask) if (scaler := _entry(self.inputs, index)) else x

    def normalize_label(self, index: int, y: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return scaler.normalize_input(0, y, mask) if (scaler := _entry(self.labels, index)) else y

    def restore_label(self, index: int, y: np.ndarray) -> np.ndarray:
        return scaler._restored(y) if (scaler := _entry(self.labels, index)) else y


def scalers_of(normalizer: object) -> dict[tuple[str, int], Scaler]:
    """A normalizer's scalers by role and index, as in `ColumnNames`. One of the user's own kind has none."""
    sides: dict[str, Sequence[Scaler | None]] = {}
    if isinstance(normalizer, Scaler):
        sides = {"x": [normalizer], "y": [normalizer.labels]}
    elif isinstance(normalizer, MultiNormalizer):
        sides = {"x": normalizer.inputs, "y": normalizer.labels}
    return {(role, index): scaler for role, side in sides.items() for index, scaler in enumerate(side) if scaler}


def settle_layout(normalizer: object, inputs: Sequence[Shape], outputs: Sequence[Shape], channels_last: bool) -> None:
    """Tell freshly fitted scalers the layout of their network. The shapes have their channels first."""
    for (role, index), scaler in scalers_of(normalizer).items():
        if scaler._if_channels_last and index < len(shapes := inputs if role == "x" else outputs):
            scaler._settle_layout(shapes[index][0], channels_last)


def columns_of(normalizer: object) -> ColumnNames:
    """The names of the frames that a normalizer was fitted on."""
    return {place: scaler._columns for place, scaler in scalers_of(normalizer).items() if scaler._columns}


def name_columns(normalizer: object, columns: ColumnNames) -> None:
    """The inverse of `columns_of`, for a normalizer from a file."""
    for place, scaler in scalers_of(normalizer).items():
        scaler._columns = columns.get(place)


def for_columns(normalizer: AnyNormalizer, columns: ColumnNames) -> AnyNormalizer:
    """The normalizer for arrays with these columns: itself, or a copy with its statistics in their order."""
    orders = {
        place: order
        for place, own in columns_of(normalizer).items()
        if (order := positions("The normalizer's data", own, columns.get(place)))
    }
    result = copy.deepcopy(normalizer) if orders else normalizer
    for place, order in orders.items():
        scaler = scalers_of(result)[place]
        statistics = {name: values for name, values in vars(scaler).items() if np.shape(values) == (len(order),)}
        vars(scaler).update({name: np.asarray(values)[order] for name, values in statistics.items()})
        scaler._columns = columns[place]
    return result


def _entry(scalers: Sequence[Scaler | None], index: int) -> Scaler | None:
    return scalers[index] if index < len(scalers) else None


def _fitted(
    role: str, scalers: Sequence[Scaler | None], arrays: Any, masks: Any, channels_last: bool | None
) -> list[Scaler | None]:
    masks = [None] * len(scalers) if masks is None else masks
    if not all(isinstance(part, list | tuple) and len(part) == len(scalers) for part in (arrays, masks)):
        raise DataError(f"{role} and its masks must be lists with one entry for each of the {len(scalers)} scalers.")
    # Copies, because the same scaler object may be listed for several arrays.
    return [
        scaler and replace(scaler).fit(array, mask=mask, channels_last=channels_last)
        for scaler, array, mask in zip(scalers, arrays, masks, strict=True)
    ]

"""A table's rows as arrays, with their weights and their folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flatgrad.auto.options import TableModelOptions
from flatgrad.data.batching import Batch, check_weights
from flatgrad.data.notices import notify, shorten
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.reading.cells import tidy
from flatgrad.tables.reading.columns import DateColumn
from flatgrad.tables.reading.dates import read_days
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.table import Table

NEVER = -1
"""The fold of a row that is never held out."""

_LEAST_HELD_OUT = 2
_GOLDEN = (5**0.5 - 1) / 2


@dataclass
class TableRows:
    """Features, labels and weights.

    Attributes:
        folds: For each row, the fold in which it is held out.
        is_outside: Marks the rows of separate validation data, which nothing trains on.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    folds: np.ndarray
    is_outside: np.ndarray


def read_rows(
    table: Table, encoder: TableEncoder, class_names: Any, options: TableModelOptions, share: float, seed: int
) -> TableRows:
    """`share` of them are held out in each fold."""
    names = [options.weight, options.split_by_time, options.split_by_group]
    places = [None if name is None else table.index(name) for name in names]
    batches, weights, times, groups = list[Batch](), [], [], list[Any]()
    for chunk, batch in encoder.labelled(table, class_names):
        batches.append(Batch(batch.x.astype(np.float32), batch.y))
        weights += [] if places[0] is None else [table.numbers(chunk, places[0])]
        times += [] if places[1] is None else [_times(table, encoder, chunk, places[1])]
        groups += [] if places[2] is None else map(tidy, chunk.columns[places[2]].fill_null(""))
    if not batches:
        raise DataError(f"{table.title} has no row with a target.")
    x, y = np.concatenate([batch.x for batch in batches]), np.concatenate([batch.y for batch in batches])
    for name, parts in zip(names, (weights, times), strict=False):
        if parts and np.isnan(np.concatenate(parts)).any():
            raise DataError(f"{table.title}: column {shorten(name)} needs a number or a date in every row. Fill it in.")
    rng = np.random.default_rng(seed % 2**64)
    if times and groups:
        raise ConfigurationError("Validation goes by time or by group, but both are given. Leave one out.")
    if not share or len(x) * share < _LEAST_HELD_OUT:
        folds = np.full(len(x), NEVER)
    elif times:
        moments = np.concatenate(times)
        folds = np.where(moments > np.quantile(moments, 1 - share, method="lower"), 0, NEVER)
    else:
        folds = _by_group(groups, share, rng) if groups else _stratified(y, bool(class_names), share, rng)
    if share and (folds == NEVER).all():
        notify(f"{table.title} has too few rows, times or groups to hold any out, so nothing validates the model.")
    factors = _weights(np.concatenate(weights) if weights else None, y, class_names, options.class_weight)
    return TableRows(x, y, factors, folds, np.zeros(len(x), bool))


def _times(table: Table, encoder: TableEncoder, chunk: Any, index: int) -> np.ndarray:
    column = next((column for column in encoder.columns if column.name == table.names[index]), None)
    days = read_days(chunk.columns[index].fill_null(""), isinstance(column, DateColumn) and column.day_first)
    return days if np.isfinite(days).any() else table.numbers(chunk, index)


def _deal(count: int, share: float) -> np.ndarray:
    """Folds in turn. If the shares do not come out even, what is left over is never held out."""
    turns = np.arange(count) * _GOLDEN % 1 if (1 / share) % 1 > 1e-6 else np.arange(count) % round(1 / share) * share
    folds = (turns / share + 1e-6).astype(int)
    return np.where(folds < min(int(1 / share + 1e-6), 10), folds, NEVER)


def _stratified(y: np.ndarray, classifies: bool, share: float, rng: np.random.Generator) -> np.ndarray:
    shuffled = rng.permutation(len(y))
    order = shuffled[np.argsort(y[shuffled], kind="stable")] if classifies else shuffled
    folds = np.empty(len(y), int)
    folds[order] = _deal(len(y), share)
    return np.where(np.bincount(y)[y] > 1, folds, NEVER) if classifies else folds


def _by_group(groups: list[str], share: float, rng: np.random.Generator) -> np.ndarray:
    names, numbers = np.unique(groups, return_inverse=True)
    return rng.permutation(_deal(len(names), share))[numbers] if len(names) > 1 else np.full(len(groups), NEVER)


def _weights(given: np.ndarray | None, y: np.ndarray, class_names: Any, class_weight: Any) -> np.ndarray | None:
    if class_weight is not None:
        if not class_names:
            raise ConfigurationError("Class weights need classes, but the task is regression. Weigh the rows instead.")
        given = _class_factors(class_weight, y, class_names)[y] * (1 if given is None else given)
    if given is None:
        return None
    check_weights("Each row's weight", given)
    if not given.any():
        raise DataError("Every row's weight is zero, so there is nothing to learn from.")
    return (given / given.mean()).astype(np.float32)


def _class_factors(wishes: list[str], y: np.ndarray, names: list[str]) -> np.ndarray:
    if wishes == ["balanced"]:
        return 1 / np.maximum(np.bincount(y, minlength=len(names)), 1)
    factors = np.ones(len(names))
    for wish in wishes:
        name, _, number = wish.rpartition("=")
        try:
            factors[names.index(name)] = float(number)
        except ValueError:
            raise ConfigurationError(
                f'A class weight must be "balanced", or a class and a number as in "{names[0]}=2", but is {wish!r}.'
            ) from None
    return factors

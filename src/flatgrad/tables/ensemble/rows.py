"""A table's rows as arrays, with their weights and their folds."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.auto.folds import NEVER, LaterRows, drifting_rows, later_rows, make_folds, tame_rows
from flatgrad.auto.options import TableModelOptions, TrainingOptions
from flatgrad.data.batching import check_weights
from flatgrad.data.notices import notify, shorten
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.answers.explanations import feature_spans
from flatgrad.tables.reading.cells import tidy
from flatgrad.tables.reading.columns import CategoryColumn, TextColumn
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.table import Table


@dataclass(frozen=True)
class TableRows:
    """Features, labels and weights.

    Attributes:
        folds: For each row, the fold in which it is held out.
        is_outside: Marks the rows of separate validation data, which nothing trains on.
        later: The latest rows, if the target drifts with time or the user asked for them.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    folds: np.ndarray
    is_outside: np.ndarray
    later: LaterRows | None = None

    def take(self, chosen: np.ndarray) -> "TableRows":
        weights = None if self.weights is None else self.weights[chosen]
        later = self.later and self.later._replace(chosen=self.later.chosen[chosen])
        return TableRows(self.x[chosen], self.y[chosen], weights, self.folds[chosen], self.is_outside[chosen], later)

    def validated_on(self, other: "TableRows") -> Self:
        is_outside = np.arange(len(self.x) + len(other.x)) >= len(self.x)
        weights = None if self.weights is None else np.append(self.weights, np.ones(len(other.x), np.float32))
        x, y = np.concatenate([self.x, other.x]), np.concatenate([self.y, other.y])
        later = self.later and self.later._replace(chosen=is_outside)
        folds = np.where(is_outside, 0, NEVER)
        return replace(self, x=x, y=y, weights=weights, folds=folds, is_outside=is_outside, later=later)


def read_rows(
    table: Table,
    encoder: TableEncoder,
    class_names: list[str] | None,
    options: TableModelOptions,
    share: float,
    seed: int,
    validation: Table | None = None,
) -> TableRows:
    """Each fold holds out `share` of them, unless there is a table for `validation`."""
    if options.split_by_time and options.split_by_group:
        raise ConfigurationError("Validation goes by time or by group, but both are given. Leave one out.")
    x, y, given, times, groups = _read(table, encoder, class_names, options)
    if not (kept := tame_rows(y, encoder.targets)).all():
        x, y, given, times, groups = (part[kept] if len(part) else part for part in (x, y, given, times, groups))
    if options.split_by_time:
        name = table.names[table.index(options.split_by_time)]
        is_feature = any(c.name == name and not isinstance(c, CategoryColumn | TextColumn) for c in encoder.columns)
        later = later_rows(name, times, share, feature_spans(encoder)[name].start if is_feature else None)
    else:
        later = drifting_rows(encoder, x, y, share or TrainingOptions.validation)
    weights = _weights(given if len(given) else None, y, class_names, options.class_weight)
    rows = TableRows(x, y, weights, np.full(len(x), NEVER), np.zeros(len(x), bool), later)
    if validation:
        x, y, *_ = _read(validation, encoder, class_names, TableModelOptions())
        return rows.validated_on(replace(rows, x=x, y=y))
    if share:
        rows = replace(rows, folds=make_folds(x, y, share, seed, groups if len(groups) else None))
        if (rows.folds == NEVER).all() or (options.split_by_time and not later):
            notify(f"{table.title} has too few rows, times or groups to hold any out, so nothing validates the model.")
            return replace(rows, folds=np.full(len(x), NEVER))
    return rows


def _read(
    table: Table, encoder: TableEncoder, class_names: list[str] | None, options: TableModelOptions
) -> list[np.ndarray]:
    """Features, labels, weights, times and groups. The last three are empty unless the options name their columns."""
    names = [options.weight, options.split_by_time, options.split_by_group]
    weight, time, group = (None if name is None else table.index(name) for name in names)
    parts: list[tuple[ArrayLike, ...]] = [
        (
            batch.x.astype(np.float32),
            batch.y,
            [] if weight is None else table.numbers(chunk, weight),
            [] if time is None else encoder.times(table, chunk, time),
            [] if group is None else list(map(tidy, chunk.text(group).fill_null(""))),
        )
        for chunk, batch in encoder.labelled(table, class_names)
    ]
    if not parts:
        raise DataError(f"{table.title} has no row with a target.")
    arrays = [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]
    for name, values in zip(names, arrays[2:4], strict=False):
        if np.isnan(values).any():
            raise DataError(f"{table.title}: column {shorten(name)} needs a number or a date in every row. Fill it in.")
    return arrays


def _weights(
    given: np.ndarray | None, y: np.ndarray, class_names: list[str] | None, class_weight: list[str] | None
) -> np.ndarray | None:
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

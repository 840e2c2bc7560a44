"""An ensemble from a frame whose targets and weights come beside it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

import flatgrad as fg
from flatgrad.auto.options import TableModelOptions, TrainingOptions
from flatgrad.data.task import Task
from flatgrad.errors import ShapeError
from flatgrad.tables.ensemble.rows import read_rows
from flatgrad.tables.ensemble.run import train_table_model
from flatgrad.tables.reading.options import Roles
from flatgrad.tables.reading.schema_inference import infer_schema
from flatgrad.tables.reading.table import Table

_WEIGHT = "the row's weight"
Labelled = tuple[pl.DataFrame, dict[str, np.ndarray]]
"""Inputs, and each target's numbers or class indices by its name."""


def train_on_frame(
    training: Labelled,
    weights: np.ndarray | None,
    validation: Labelled | None,
    class_names: Sequence[str] | None,
    roles: Roles,
    options: TableModelOptions,
    plan: TrainingOptions,
    threads: int | None,
) -> fg.Network:
    started, (frame, given), seed = time.monotonic(), training, plan.seed or 0
    targets = {name + " (target)" * (name in frame.columns): values for name, values in given.items()}
    extra = {} if weights is None else {_WEIGHT: weights}
    table, options = _table("X", frame, targets | extra), replace(options, weight=next(iter(extra), None))
    ignore = [*roles.ignore, *extra, *filter(None, [options.split_by_group])]
    categorical = [*roles.categorical, *(targets if class_names else ())]
    roles = Roles(targets=list(targets), ignore=ignore, categorical=categorical, numeric=roles.numeric)
    encoder = infer_schema(table, roles, Task.CLASSIFICATION if class_names else Task.REGRESSION).compact
    other = None
    if validation:
        other = _table(
            "eval_set",
            validation[0],
            dict(zip(targets, validation[1].values(), strict=True)),
            parse_options=encoder.parse_options,
        )
    names, codes = (list(class_names), list(map(str, range(len(class_names))))) if class_names else (None, None)
    rows = read_rows(table, encoder, codes, options, plan.validation, seed, other)
    placement = {"seed": seed, "threads": threads, "device": "cpu", "precision": None}
    return train_table_model(rows, encoder, names, options, plan, placement, started)[0]


def _table(title: str, frame: pl.DataFrame, more: dict[str, np.ndarray], **options: Any) -> Table:
    if wrong := {len(values) for values in more.values()} - {len(frame)}:
        raise ShapeError(f"{title} has {len(frame)} rows, but its y has {wrong.pop()}.")
    return Table(frame.with_columns(pl.Series(name, values) for name, values in more.items()), title=title, **options)

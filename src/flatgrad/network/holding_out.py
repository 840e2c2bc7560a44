"""`fit`'s `validation_split`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flatgrad.core.checks import check_number
from flatgrad.data.batching import Batch, as_numbers
from flatgrad.data.blocks import indexable
from flatgrad.data.loading import Loader
from flatgrad.data.rows import rows_of, take
from flatgrad.data.splitting import held_out_rows
from flatgrad.errors import ConfigurationError, DataError, ShapeError
from flatgrad.metrics.cases import usual_task
from flatgrad.metrics.results import Classification
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.validation import by_name


class RowSplit(NamedTuple):
    """The rows to train on, which are not copied, and what copies the others."""

    training_rows: np.ndarray
    validation_data: Callable[[], Batch]


def checked_fraction(validation_split: float | None, validation_data: object) -> float:
    fraction = 0.0 if validation_split is None else check_number("validation_split", validation_split, 0)
    if fraction >= 1:
        raise ConfigurationError(f"validation_split is a share of the rows, such as 0.2, but is {validation_split}.")
    if fraction and validation_data is not None:
        raise ConfigurationError("fit got both validation_split and validation_data. Give one of them.")
    return fraction


def split_loader(loader: Loader, fraction: float, seed: int) -> tuple[Loader, Loader]:
    training, held_out = loader.split(fraction, seed if loader.seed is None else loader.seed)
    if held_out is None:
        raise _too_few(fraction, loader.n_examples)
    return training, held_out


def split_rows(engine: Engine, data: object, fraction: float) -> RowSplit:
    """At random, by the network's seed, and with the same share of each class of the first output that has classes."""
    if not isinstance(data, Batch):
        raise DataError("validation_split needs arrays, but fit got batches. Pass some of them as validation_data.")
    graph, state = engine.state.graph, engine.state

    def named(role: str, given: object) -> dict[str, Any] | None:
        parts = by_name(
            role, given, graph.inputs if role in ("x", "mask") else graph.heads, required=role in ("x", "y")
        )
        return {
            name: array if getattr(array, "shape", ()) else as_numbers(role, array, state.backend.dtype)
            for name, array in parts.items()
        } or None

    arrays = Batch(*map(named, Batch._fields, data))
    rows = rows_of(arrays)
    if counts := {labels.shape[0] for labels in (arrays.y or {}).values()} - {rows}:
        raise ShapeError(f"All arrays must have one row per example, but x has {rows} and y has {counts.pop()}.")
    is_held = held_out_rows(_classes(engine, arrays.y, rows), fraction, np.random.default_rng(state.seed % 2**64))
    if not is_held.any():
        raise _too_few(fraction, rows)
    return RowSplit(np.flatnonzero(~is_held), lambda: take(indexable(arrays), np.flatnonzero(is_held)))


def _classes(engine: Engine, labels: dict[str, Any], rows: int) -> np.ndarray:
    graph, has_names = engine.state.graph, bool(engine.state.metadata.get("class_names"))
    for head in graph.heads:
        width, *space = graph.nodes[head].shape
        if not space and usual_task(graph, head, has_class_names=has_names) == Classification.task:
            y = as_numbers("y", labels[head], engine.validator.dtype).reshape(rows, -1)
            return y.argmax(1) if y.shape[1] > 1 else y[:, 0] > 0.5 if width == 1 else y[:, 0]
    return np.zeros(rows)


def _too_few(fraction: float, examples: int) -> DataError:
    return DataError(
        f"validation_split={fraction} holds out none of the {examples} examples, as each class keeps one to train on. "
        "Give a larger share, or validation_data."
    )

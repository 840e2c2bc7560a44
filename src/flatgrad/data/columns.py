"""The columns of data frames, matched by name."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from flatgrad.data.notices import some_of
from flatgrad.errors import DataError, FlatgradWarning

ColumnNames = dict[tuple[str, int], list[str]]
"""Column names by role, "x" or "y", and by the index of the input or output."""


def column_names(values: Any) -> list[str] | None:
    """Those of a pandas or Polars frame, or None for other data."""
    return [str(name) for name in values.columns] if hasattr(values, "columns") and hasattr(values, "shape") else None


def has_frames(data: Any) -> bool:
    """Whether this is a frame, or a batch, dict or list with one. Of a long list of rows, the first few tell."""
    parts = list(data.values()) if isinstance(data, Mapping) else data[:64] if isinstance(data, list | tuple) else ()
    return hasattr(data, "columns") or any(map(has_frames, parts))


def in_order(subject: str, values: Any, known: Sequence[str] | None) -> Any:
    """A frame with the `known` names, in their order. See `positions` for other frames."""
    order = positions(subject, column_names(values), known) if known else None
    return values if order is None else values[[values.columns[index] for index in order]]


def positions(subject: str, names: Sequence[str] | None, known: Sequence[str] | None) -> list[int] | None:
    """Where each of the `known` columns is among `names`, or None if they go by position.

    Names that partly match are refused: the columns have probably moved too. Other names tell nothing of order.
    """
    if not names or not known or list(names) == list(known):
        return None
    index = {name: position for position, name in enumerate(names)}
    if len(index) == len(names) == len(known) and index.keys() == set(known):
        return [index[name] for name in known]
    if any(list(columns) == [str(i) for i in range(len(columns))] for columns in (names, known)):
        return None  # pandas' default labels are no names
    if {name.strip().casefold() for name in names} & {name.strip().casefold() for name in known}:
        missing, new = [name for name in known if name not in index], sorted(index.keys() - set(known))
        faults = [f"{words} {some_of(some)}" for words, some in (("lacks", missing), ("also has", new)) if some]
        raise DataError(
            f"{subject} must have the columns of fitting, {some_of(known)}, but it "
            f"{' and '.join(faults) or 'repeats a name, so they cannot be told apart'}. "
            "Rename or select its columns, or give an array to have them taken by position."
        )
    if len(names) == len(known):
        warnings.warn(
            f"{subject} has the columns {some_of(names)}, but those in fitting were {some_of(known)}. "
            "They are taken by position. Rename them to have them matched.",
            FlatgradWarning,
            stacklevel=3,
        )
    return None

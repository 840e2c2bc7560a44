"""Folders with one table for each sequence."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.notices import collected_notes, counted, notify
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.reading.encoder import NumberColumn, TableEncoder
from flatgrad.tables.reading.options import TableOptions
from flatgrad.tables.reading.plain import PlainFormat
from flatgrad.tables.reading.table import Table

_SUFFIXES = (".csv", ".tsv", ".txt")
_ROWS_COMPARED = 50
_KINDS_SHOWN = 10


def read_sequences(
    folder: str | os.PathLike[str],
    labels: str | os.PathLike[str] | None = None,
    *,
    target: str | int | None = None,
    channels_last: bool = False,
    **options: Any,
) -> Batch:
    """Tables of numbers with a row per step, in the order of their names, padded at the end and masked.

    A single column of labels loses its axis, so that it serves as class indices too.

    Args:
        labels: A folder with a file of the same name for each sequence: one row, or one for each step.
        target: In place of `labels`, the column that holds each step's label, by its name or its index from 0.
        options: Those of `TableOptions`, such as `separator`.
    """
    if labels is not None and target is not None:
        raise ConfigurationError("Give read_sequences either a folder of labels or a target column.")
    files = [path for path in Path(folder).glob("[!.]*") if path.suffix.lower() in _SUFFIXES]
    files.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.name))
    if not files:
        raise DataError(
            f"{folder} must be a folder with a file for each sequence ({', '.join(_SUFFIXES)}), but has none."
        )
    names, features = _read_all(files, TableOptions(**options))
    answers = labels and _read_all([Path(labels, path.name) for path in files], TableOptions(**options))[1]
    if target is not None:
        column: Any = names.index(str(target)) if target in names else target
        if column not in range(-len(names), len(names)):
            raise DataError(f"{files[0]} has no column {target!r}. Its columns are {names}.")
        answers, features = [x[:, [column]] for x in features], [np.delete(x, column, 1) for x in features]
    lengths = np.array([len(x) for x in features])
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.float32)

    def padded(tables: list[np.ndarray]) -> np.ndarray:
        joined = np.zeros((*mask.shape, tables[0].shape[1]), np.float32)
        joined[mask > 0] = np.concatenate(tables)
        return joined if channels_last else joined.transpose(0, 2, 1).copy()

    if not answers:
        return Batch(padded(features), mask=mask)
    is_single = answers[0].shape[1] == 1
    if target is None and all(len(y) == 1 for y in answers):
        return Batch(padded(features), np.concatenate(answers)[:, 0 if is_single else slice(None)], mask)
    for path, length, y in zip(files, lengths, answers, strict=True):
        if len(y) != length:
            raise DataError(
                f"{path} has {length} steps, but {len(y)} rows of labels. Give one in all, or one per step."
            )
    return Batch(padded(features), padded(answers).reshape(mask.shape) if is_single else padded(answers), mask, mask)


def _read_all(files: list[Path], options: TableOptions) -> tuple[list[str], list[np.ndarray]]:
    """The first file shows the form of the others, whose columns are matched to its own."""
    with collected_notes() as notes:
        first = Table(files[0], options)
        names = first.names
        encoder = TableEncoder([NumberColumn(name) for name in names], [], names)
        plain = PlainFormat.of(files[0], first, next(encoder.examples(first, _ROWS_COMPARED))[1])

        def read(path: Path) -> np.ndarray:
            if plain and (matrix := plain.read(path)) is not None:
                return matrix
            table = Table(path, options, names)
            if len(table.names) != len(names):
                raise DataError(f"{path} has {len(table.names)} columns, but {files[0].name} has {len(names)}.")
            return np.concatenate([x for _, x in encoder.examples(table)])

        matrices = [read(path) for path in files]
    if notes:
        notify(_summary(notes, files[0].parent))
    return names, matrices


def _summary(notes: list[str], folder: Path) -> str:
    """The first note of each kind. Notes of one kind differ in their file and their numbers."""
    kinds: dict[str, list[str]] = {}
    particulars = re.compile(rf"(?i){re.escape(str(folder / '_')[:-1])}.*?\.(csv|tsv|txt)|\d+")
    for note in dict.fromkeys(notes):
        kinds.setdefault(particulars.sub("", note), []).append(note)
    lines = [first + f" ({counted(len(rest), 'more note')} like this.)" * bool(rest) for first, *rest in kinds.values()]
    others = [f"And {counted(len(lines) - _KINDS_SHOWN, 'other kind')} of notes."] * (len(lines) > _KINDS_SHOWN)
    return "\n".join(lines[:_KINDS_SHOWN] + others)

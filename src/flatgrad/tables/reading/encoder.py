"""A model's record of how table columns become its features and labels. It is saved with the model as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from numbers import Real
from typing import Any

import msgspec
import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.notices import counted, has_flags, notify, shorten, some_of
from flatgrad.errors import DataError, FormatError
from flatgrad.tables.reading.cells import NumberStyle, fold, is_missing, tidy
from flatgrad.tables.reading.columns import (
    UNKNOWN_CODE,
    CategoryColumn,
    Column,
    DateColumn,
    NeedsTable,
    Note,
    NumberColumn,
    TextColumn,
    Vocabulary,
)
from flatgrad.tables.reading.dates import read_days
from flatgrad.tables.reading.frames import RowChunk
from flatgrad.tables.reading.table import ParseOptions, Table
from flatgrad.tables.reading.totals import LABEL
from flatgrad.tables.reading.values import plain

VERSION = 2
"""That of new encodings. A change in what a cell means needs a new one, so that saved models answer as before."""


class _Findings:
    """Counts the cells that got special treatment, to give one notice per column and treatment."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._found: dict[tuple[str, str], tuple[int, str, int]] = {}

    def add(self, name: str, treatment: str, row: int, cell: str, count: int = 1) -> None:
        row, cell, before = self._found.get((name, treatment), (row, cell, 0))
        self._found[name, treatment] = row, cell, before + count

    def add_all(self, name: str, chunk: RowChunk, index: int, affected: np.ndarray, treatment: str) -> None:
        if affected.any():
            at = int(affected.argmax())
            self.add(name, treatment, int(chunk.rows[at]), chunk.cell(index, at), int(affected.sum()))

    def __bool__(self) -> bool:
        return bool(self._found)

    def of_column(self, table: Table, chunk: RowChunk, index: int) -> Note:
        return partial(self.add_all, table.names[index], chunk, index)

    def report(self) -> None:
        for (name, treatment), (row, cell, count) in self._found.items():
            shown = shorten(cell) if cell else "the empty cell"
            others = f" Likewise in {counted(count - 1, 'more row')}." if count > 1 else ""
            notify(f"{self._title}, row {row}, column {shorten(name)}: {shown} {treatment}.{others}")


class TableEncoder(msgspec.Struct, frozen=True, dict=True):
    """Turns tables into arrays. Scaling them is the job of the model's normalizer.

    Attributes:
        columns: Those that give features, in the features' order.
        targets: The names of the columns to predict.
        header: All columns of the training table. A table without a header is matched to them by position.
        has_header: Whether the training table named its columns.
        decimal_marks: By column, where the training table could have been read with either.
        missing: The further spellings of a missing value that training was given.
    """

    columns: list[Column]
    targets: list[str]
    header: list[str]
    has_header: bool = True
    decimal_marks: dict[str, str] = msgspec.field(default_factory=dict)
    missing: list[str] = []
    version: int = 1

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any]) -> TableEncoder | None:
        table = metadata.get("table")
        if isinstance(table, Mapping) and table.get("version", 1) not in range(VERSION + 1):
            raise FormatError("The model's table columns were saved by a later flatgrad. Upgrade it.")
        try:
            return msgspec.convert(table, TableEncoder | None)
        except msgspec.ValidationError as error:
            raise FormatError(f'The model\'s metadata "table" does not describe table columns: {error}.') from None

    def to_metadata(self) -> dict[str, Any]:
        return {"table": msgspec.to_builtins(self)}

    @property
    def features(self) -> list[str]:
        return [feature for column in self.columns for feature in column.features]

    @cached_property
    def parse_options(self) -> ParseOptions:
        """What `Table` needs to read new data as the training table was read."""
        units = dict.fromkeys(self.targets, "") | {c.name: c.unit for c in self.columns if isinstance(c, NumberColumn)}
        styles = {name: NumberStyle(self.decimal_marks.get(name), unit) for name, unit in units.items()}
        values = (value for column in self.columns if isinstance(column, CategoryColumn) for value in column.values)
        return ParseOptions(self.header, styles, set(map(fold, values)), self.missing, self.version == 1)

    def examples(self, table: Table, rows: int | None = None) -> Iterator[tuple[RowChunk, np.ndarray]]:
        """Every row of the table with its features, in chunks."""
        places, findings = self._locate(table, [column.name for column in self.columns]), _Findings(table.title)
        for chunk in table.chunks(rows):
            yield chunk, self._encode(table, chunk, places, findings)
        findings.report()

    def encode_rows(self, rows: Sequence[Mapping[str, object]]) -> np.ndarray | None:
        """What `examples` gives, for a few rows in memory and without Polars. None if they need a `Table`."""
        findings, parse_options, features = _Findings("The table"), self.parse_options, list[float]()

        def note(is_affected: bool, treatment: str) -> None:
            if is_affected:
                findings.add(column.name, treatment, number, "" if cell is None else str(cell).strip())

        try:
            for number, row in enumerate(rows, 1):  # noqa: B007
                for column in self.columns:
                    value = column.read_cell(cell := plain(row[column.name]), parse_options, note)
                    column.point_out(value, note)
                    features += column.features_of_one(value)
        except (NeedsTable, KeyError):
            return None
        if parse_options.is_version_1 and not self._reads_alone_in_version_1(rows, is_clean=not findings):
            return None
        findings.report()
        return np.array(features, np.float64).reshape(len(rows), -1) if rows else None

    def _reads_alone_in_version_1(self, rows: Sequence[Mapping[str, object]], is_clean: bool) -> bool:
        """It left it to Polars to spell other objects than plain ones, and to place a zoned time among unclean rows."""
        cells = [(column, row[column.name]) for row in rows for column in self.columns]
        names = (cell for column, cell in cells if isinstance(column, CategoryColumn | TextColumn))
        is_plain = all(isinstance(name, str | Real) or plain(name) is None for name in names)
        return is_plain and (is_clean or not any(getattr(cell, "tzinfo", None) for _, cell in cells))

    def batches(self, table: Table, class_names: Sequence[str] | None, rows: int | None = None) -> Iterator[Batch]:
        """Features and labels of the rows that have a target: indices in `class_names`, or else the numbers."""
        return (batch for _, batch in self.labelled(table, class_names, rows))

    def labelled(
        self, table: Table, class_names: Sequence[str] | None, rows: int | None = None
    ) -> Iterator[tuple[RowChunk, Batch]]:
        """`batches`, each with its cells."""
        places = self._locate(table, [*(column.name for column in self.columns), *self.targets])
        places, targets, findings = places[: len(self.columns)], places[len(self.columns) :], _Findings(table.title)
        known_values = [getattr(column, "values", ()) for column in self.columns] + [class_names or ()] * len(targets)
        with_totals = [i for i, own in zip(places + targets, known_values, strict=True) if any(map(LABEL.match, own))]
        for chunk in table.examples(rows, with_totals):
            notes = [findings.of_column(table, chunk, index) for index in targets]
            y = np.column_stack(
                [_labels(table, chunk, *pair, class_names) for pair in zip(targets, notes, strict=True)]
            )
            for note, missing in zip(notes, np.isnan(y).T, strict=True):
                note(missing, "is a missing target, so the row is left out")
            if (known := ~np.isnan(y).any(axis=1)).any():
                x = self._encode(table, kept := chunk.filter(known), places, findings)
                yield kept, Batch(x, y[known, 0].astype(np.int64) if class_names else y[known])
        findings.report()

    def times(self, table: Table, chunk: RowChunk, index: int) -> np.ndarray:
        """A column of dates as days, or else of numbers, with NaN for gaps. It need not be one of `columns`."""
        column = next((column for column in self.columns if column.name == table.names[index]), None)
        cells = chunk.columns[index]
        if isinstance(column, DateColumn):
            return table.days(chunk, index, column.day_first)
        if cells.dtype.is_temporal() or (
            not cells.dtype.is_numeric() and np.isfinite(read_days(chunk.text(index), True)).any()
        ):
            return table.days(chunk, index, None)
        return table.numbers(chunk, index)

    def _encode(self, table: Table, chunk: RowChunk, places: Sequence[int], findings: _Findings) -> np.ndarray:
        parts = []
        for column, index in zip(self.columns, places, strict=True):
            values = column.read(table, chunk, index, note := findings.of_column(table, chunk, index))
            column.point_out(values, note)
            parts.append(column.features_of(values))
        return np.concatenate(parts, axis=1, dtype=np.float64)

    def _locate(self, table: Table, names: Sequence[str]) -> list[int]:
        """Where the table has the columns with these names."""
        if (table.has_header and self.has_header) or table.names == self.header:
            found = [table.find(name) for name in names]
            if absent := [name for name, index in zip(names, found, strict=True) if index is None]:
                raise DataError(
                    f"{table.title} lacks {counted(len(absent), 'column')} that the model needs: {some_of(absent)}. "
                    f"Its columns are {some_of(table.names, 30)}."
                )
            places = [index for index in found if index is not None]
            for index in places:
                if f"{tidy(table.names[index])} (2)" not in self.header:  # or else it was repeated in training too
                    table.require_single(index)
            return places
        without_targets = [name for name in self.header if name not in self.targets]
        for order in (self.header, without_targets, [name for name in self.header if name in names]):
            if len(order) == len(table.names) and set(names) <= set(order):
                if self.has_header or table.has_header:
                    notify(f"{table.title}: the columns are matched by position, as {some_of(order, 10)}.")
                return [order.index(name) for name in names]
        raise DataError(
            f"{table.title} has {counted(len(table.names), 'column')}, and one of the two tables has no header to "
            f"match them by. Give the {len(self.header)} columns of the training table in their order."
        )


def _labels(table: Table, chunk: RowChunk, index: int, note: Note, class_names: Sequence[str] | None) -> np.ndarray:
    if not class_names:
        advice = "Correct the cell, or if it is a class, name all classes with --classes." if has_flags() else ""
        return table.numbers(chunk, index, advice)
    codes = Vocabulary(class_names).codes(chunk.text(index), table.no_class, note)
    if (unknown := codes == UNKNOWN_CODE).any():
        unknown &= ~is_missing(chunk.text(index), table.missing).to_numpy()
    if unknown.any():
        at = int(unknown.argmax())
        raise DataError(
            f"{table.place(chunk.rows[at], index)}: {shorten(chunk.cell(index, at))} is none of the model's "
            f"classes, {some_of(class_names, 10)}. Correct the cell, or train a new model."
        )
    return np.where(codes < 0, np.nan, codes)

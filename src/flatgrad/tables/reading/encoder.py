"""A model's record of how table columns become its features and labels. It is saved with the model as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.notices import counted, notify, shorten, some_of
from flatgrad.errors import DataError, FormatError
from flatgrad.tables.reading.cells import NumberStyle, fold, is_missing, tidy
from flatgrad.tables.reading.columns import (
    UNKNOWN_CODE,
    CategoryColumn,
    Column,
    DateColumn,
    Findings,
    NumberColumn,
    codes_of,
)
from flatgrad.tables.reading.dates import read_days
from flatgrad.tables.reading.frames import RowChunk
from flatgrad.tables.reading.table import ParseOptions, Table


class TableEncoder(msgspec.Struct, frozen=True):
    """Turns tables into arrays. Scaling them is the job of the model's normalizer.

    Attributes:
        columns: Those that give features, in the features' order.
        targets: The names of the columns to predict.
        header: All columns of the training table. A table without a header is matched to them by position.
        has_header: Whether the training table named its columns.
        decimal_marks: By column, where the training table could have been read with either.
    """

    columns: list[Column]
    targets: list[str]
    header: list[str]
    has_header: bool = True
    decimal_marks: dict[str, str] = msgspec.field(default_factory=dict)

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any]) -> TableEncoder | None:
        try:
            return msgspec.convert(metadata.get("table"), TableEncoder | None)
        except msgspec.ValidationError as error:
            raise FormatError(f'The model\'s metadata "table" does not describe table columns: {error}.') from None

    def to_metadata(self) -> dict[str, Any]:
        return {"table": msgspec.to_builtins(self)}

    @property
    def features(self) -> list[str]:
        return [feature for column in self.columns for feature in column.features]

    @property
    def habits(self) -> ParseOptions:
        """What `Table` needs to read new data as the training table was read."""
        units = dict.fromkeys(self.targets, "") | {c.name: c.unit for c in self.columns if isinstance(c, NumberColumn)}
        styles = {name: NumberStyle(self.decimal_marks.get(name), unit) for name, unit in units.items()}
        values = (value for column in self.columns if isinstance(column, CategoryColumn) for value in column.values)
        return ParseOptions(self.header, styles, set(map(fold, values)))

    def examples(self, table: Table, rows: int | None = None) -> Iterator[tuple[RowChunk, np.ndarray]]:
        """Every row of the table with its features, in chunks."""
        places, findings = self._locate(table, [column.name for column in self.columns]), Findings(table)
        for chunk in table.chunks(rows):
            yield chunk, self._encode(chunk, places, findings)
        findings.report()

    def batches(self, table: Table, class_names: Sequence[str] | None, rows: int | None = None) -> Iterator[Batch]:
        """Features and labels of the rows that have a target: indices in `class_names`, or else the numbers."""
        return (batch for _, batch in self.labelled(table, class_names, rows))

    def labelled(
        self, table: Table, class_names: Sequence[str] | None, rows: int | None = None
    ) -> Iterator[tuple[RowChunk, Batch]]:
        """`batches`, each with its cells."""
        places = self._locate(table, [*(column.name for column in self.columns), *self.targets])
        places, targets, findings = places[: len(self.columns)], places[len(self.columns) :], Findings(table)
        for chunk in table.chunks(rows):
            y = np.column_stack([_labels(findings, chunk, index, class_names) for index in targets])
            for index, missing in zip(targets, np.isnan(y).T, strict=True):
                findings.add(chunk, index, missing, "is a missing target, so the row is left out")
            if (known := ~np.isnan(y).any(axis=1)).any():
                x = self._encode(kept := chunk.filter(known), places, findings)
                yield kept, Batch(x, y[known, 0].astype(np.int64) if class_names else y[known])
        findings.report()

    def times(self, table: Table, chunk: RowChunk, index: int) -> np.ndarray:
        """A column of dates as days, or else of numbers, with NaN for gaps. It need not be one of `columns`."""
        column = next((column for column in self.columns if column.name == table.names[index]), None)
        days = read_days(chunk.text(index).fill_null(""), isinstance(column, DateColumn) and column.day_first)
        return days if np.isfinite(days).any() else table.numbers(chunk, index)

    def _encode(self, chunk: RowChunk, places: Sequence[int], findings: Findings) -> np.ndarray:
        parts = [column.encode(chunk, index, findings) for column, index in zip(self.columns, places, strict=True)]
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


def _labels(findings: Findings, chunk: RowChunk, index: int, class_names: Sequence[str] | None) -> np.ndarray:
    table = findings.table
    if not class_names:
        return table.numbers(chunk, index, "Correct the cell, or if it is a class, name all classes with --classes.")
    codes = codes_of(chunk, index, class_names, table.no_class, findings)
    if (unknown := codes == UNKNOWN_CODE).any():
        unknown &= ~is_missing(chunk.columns[index], table.missing).to_numpy()
    if unknown.any():
        at = int(unknown.argmax())
        raise DataError(
            f"{table.place(chunk.rows[at], index)}: {shorten(chunk.columns[index][at])} is none of the model's "
            f"classes, {some_of(class_names, 10)}. Correct the cell, or train a new model."
        )
    return np.where(codes < 0, np.nan, codes)

"""A table in a file or a data frame, read in chunks of text cells."""

from __future__ import annotations

import difflib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from flatgrad.data.notices import shorten, some_of
from flatgrad.data.tables.cells import MISSING, NO_CLASS, Names, Numbers, NumberStyle, number_styles, read_numbers, tidy
from flatgrad.data.tables.files import WORKBOOK_SUFFIXES, Row, TextFile, Workbook
from flatgrad.data.tables.layout import data_rows, find_layout, is_empty
from flatgrad.data.tables.options import TableOptions
from flatgrad.errors import DataError, FormatError

_HEAD_ROWS = 1000
_CHUNK_ROWS, _CHUNK_CELLS = 10_000, 2_000_000
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Chunk:
    """Some rows: their numbers in the file, and their cells as text by column."""

    rows: np.ndarray
    columns: Sequence[pl.Series]

    def filter(self, keep: np.ndarray) -> Chunk:
        return self if keep.all() else Chunk(self.rows[keep], [cells.filter(keep) for cells in self.columns])


class Table:
    """A CSV, TSV, Parquet or workbook file, a folder of Parquet files, or anything that makes a Polars frame.

    Args:
        expected: Names of columns that the table probably has. They help to find its header.
        title: What messages call a table that has no path.

    Attributes:
        names: One per column. A column without a name is called "column 1" and so on.
        missing, no_class: The spellings of a missing value, and the fewer ones of a missing class.
        file, layout: For text files and workbooks, where the rows come from and which of them are the table.
    """

    def __init__(
        self, source: Any, options: TableOptions | None = None, expected: Iterable[str] = (), title: str = "The table"
    ) -> None:
        self.options = options = options or TableOptions()
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.title = title if path is None else str(path)
        if path is not None and not path.exists():
            raise DataError(f"There is no file or folder {path}.")
        given = [spelling.strip().lower() for spelling in options.missing]
        self.missing, self.no_class = (*MISSING, *given), (*NO_CLASS, *given)
        self.file: TextFile | Workbook | None = None
        header: list[str] | None
        if path is None or path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
            self._frames = _Frames(self.title, path or source)
            header, width = None if options.header_row == 0 else self._frames.names, len(self._frames.names)
        else:
            is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
            self.file = (
                Workbook(path, options.sheet) if is_workbook else TextFile(path, options.encoding, options.separator)
            )
            head = list(islice(filterfalse(is_empty, self.file.rows()), _HEAD_ROWS))
            self.layout = find_layout(self.title, head, options.header_row, expected)
            header, width = self.layout.header, len(self.layout.columns)
        self.has_header = header is not None
        self.names = [name.strip() or f"column {index + 1}" for index, name in enumerate(header or [""] * width)]
        self._names = Names(self.names)
        self._repeated = {name for name, count in Counter(map(tidy, self.names)).items() if count > 1}
        self.styles = self._find_styles()

    def _find_styles(self) -> list[NumberStyle]:
        head = next(self.chunks(_HEAD_ROWS), None)
        if head is None:
            raise DataError(f"{self.title} has no rows of data.")
        semicolons = self.file is not None and self.file.separator == ";"
        styles = number_styles(head.columns, self.missing, self.options.decimal, semicolons=semicolons)
        typed = self._frames.numeric if self.file is None else ()
        return [NumberStyle() if index in typed else style for index, style in enumerate(styles)]

    def chunks(self, rows: int | None = None) -> Iterator[Chunk]:
        """All rows of data, from the start."""
        size = min(rows or _CHUNK_ROWS, _CHUNK_ROWS, max(_CHUNK_CELLS // len(self.names), 1))
        if self.file is None:
            yield from self._frames.chunks(size)
            return
        remaining = data_rows(self.title, self.file.rows(), self.layout)
        while part := list(islice(remaining, size)):
            yield _chunk_of(part)

    def find(self, name: str) -> int | None:
        """The index of a column, whatever its case and outer spaces."""
        index = self._names.find(name)
        if index is not None and (known := tidy(self.names[index])) in self._repeated:
            raise DataError(f"{self.title} has several columns called {known!r}. Rename all but one.")
        return index

    def index(self, column: str) -> int:
        """The index of a column that a user gave by its name, by its position from 1, or as "last"."""
        if (index := self.find(column)) is not None:
            return index
        if column.lower() == "last":
            return len(self.names) - 1
        if column.isdecimal() and 1 <= int(column) <= len(self.names):
            return int(column) - 1
        if not self.has_header:
            raise DataError(
                f"{self.title} seems to have no header, so there is no column {column!r}. Give a position from 1 to "
                f'{len(self.names)} or "last", or say where the names are with --header-row.'
            )
        guess = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(column, self.names, 1))
        if len(self.names) == 1:
            guess = " If its fields were not told apart, give --separator."
        elif all(self._names.find(part) is not None for part in column.split(",")):
            guess = " For several columns, repeat the option."
        raise DataError(f"{self.title} has no column {column!r}.{guess} Its columns are {some_of(self.names, 30)}.")

    def place(self, row: int, index: int) -> str:
        return f"{self.title}, row {row}, column {shorten(self.names[index])}"

    def try_numbers(self, chunk: Chunk, index: int) -> Numbers:
        return read_numbers(chunk.columns[index], self.styles[index], self.missing)

    def numbers(self, chunk: Chunk, index: int, advice: str = "") -> np.ndarray:
        """A column that must hold numbers, with NaN for missing values. `advice` is for a cell that holds none."""
        numbers = self.try_numbers(chunk, index)
        if (wrong := numbers.unreadable | (np.abs(numbers.values) > _LARGEST)).any():
            at = int(wrong.argmax())
            place, cell = self.place(chunk.rows[at], index), shorten(chunk.columns[index][at].strip())
            if numbers.ambiguous[at]:
                raise DataError(
                    f"{place}: the mark in {cell} could be a decimal mark or separate thousands. "
                    'Say which is the decimal mark, with --decimal "." or --decimal ",".'
                )
            problem = "is not a number" if numbers.unreadable[at] else "is too large to compute with"
            advice = advice or f"Correct the cell, or treat it as missing: --missing {cell}."
            raise DataError(f"{place}: {cell} {problem}. {advice}")
        if self.styles[index].unit == "%":
            self._check_percentages(chunk, index, numbers.values)
        return numbers.values

    def _check_percentages(self, chunk: Chunk, index: int, values: np.ndarray) -> None:
        """Among percentages, 0.07 is a fraction, but 7 has probably lost its sign."""
        cells = chunk.columns[index]
        if (bare := ~cells.str.contains("%").fill_null(True).to_numpy() & (np.abs(values) > 1)).any():
            at = int(bare.argmax())
            raise DataError(
                f"{self.place(chunk.rows[at], index)}: {shorten(cells[at].strip())} has no percent sign, though most "
                f"cells of the column do, so it would count as {values[at]:.0%}. Add the sign."
            )


def _chunk_of(rows: Sequence[Row]) -> Chunk:
    schema = {str(index): pl.String for index in range(len(rows[0].cells))}
    frame = pl.DataFrame([row.cells for row in rows], schema=schema, orient="row")
    return Chunk(np.array([row.number for row in rows]), frame.get_columns())


class _Frames:
    """Typed tables. Their cells become text too, without loss, so that every table is understood in one way."""

    def __init__(self, title: str, source: Any) -> None:
        self.title = title
        try:
            if isinstance(source, Path):
                files = sorted(source.rglob("*.parquet")) if source.is_dir() else [source]
                self._parts = [pl.scan_parquet(file, glob=False) for file in files]
            else:
                self._parts = [(source if isinstance(source, pl.DataFrame) else pl.DataFrame(source)).lazy()]
            self._parts = list(map(_with_vectors_spread, self._parts))
            schemas = [part.collect_schema() for part in self._parts]
        except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
            raise self._unreadable(error) from None
        if not schemas or not schemas[0] or any(schema.names() != schemas[0].names() for schema in schemas):
            raise FormatError(f"{title} must hold at least one column, and the same columns in all of its parts.")
        self.names = schemas[0].names()
        self.numeric = {index for index, kind in enumerate(schemas[0].dtypes()) if kind.is_numeric()}

    def chunks(self, size: int) -> Iterator[Chunk]:
        done = 0
        try:
            for part in self._parts:
                for start in range(0, part.select(pl.len()).collect().item(), size):
                    frame = part.slice(start, size).collect()
                    columns = [_as_text(values.alias("cells")) for values in frame.get_columns()]
                    yield Chunk(np.arange(frame.height) + done + 1, columns)
                    done += frame.height
        except pl.exceptions.PolarsError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> FormatError:
        return FormatError(f"{self.title} cannot be read as a Parquet file or data frame: {str(error).splitlines()[0]}")


def _with_vectors_spread(frame: pl.LazyFrame) -> pl.LazyFrame:
    """A column of equally long lists of numbers becomes one column per element."""
    columns = []
    for index, (name, kind) in enumerate(frame.collect_schema().items()):
        column = pl.nth(index)
        if isinstance(kind, pl.List | pl.Array) and kind.inner.is_numeric():
            lists = column.cast(pl.List(kind.inner))
            width = frame.select(lists.list.len().drop_nulls().first()).collect().item() or 0
            columns += [lists.list.to_array(width).arr.get(i).alias(f"{name}[{i}]") for i in range(width)]
        else:
            columns.append(column)
    return frame.select(columns)


def _as_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Duration:
        return values.dt.total_seconds(fractional=True).cast(pl.String)
    if values.dtype.is_nested() or values.dtype in (pl.Binary, pl.Object):
        return pl.Series([None if value is None else repr(value) for value in values.to_list()], dtype=pl.String)
    return values.cast(pl.String)

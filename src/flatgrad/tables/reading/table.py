"""A table in a file or a data frame, read in chunks of rows."""

from __future__ import annotations

import difflib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, filterfalse, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from flatgrad.data.notices import has_flags, notify, option, shorten, some_of
from flatgrad.errors import DataError
from flatgrad.tables.reading.body import data_rows
from flatgrad.tables.reading.cells import (
    ABBREVIATED,
    LARGEST,
    MISSING,
    MISSING_IN_VERSION_1,
    NO_CLASS,
    NameMatcher,
    Numbers,
    NumberStyle,
    is_missing,
    number_styles,
    read_numbers,
    tidy,
    typed_in,
)
from flatgrad.tables.reading.dates import read_days
from flatgrad.tables.reading.files import Row, TextFile
from flatgrad.tables.reading.forks import require_polars_threads
from flatgrad.tables.reading.frames import Frames, RowChunk
from flatgrad.tables.reading.layout import find_layout, is_empty
from flatgrad.tables.reading.options import TableOptions
from flatgrad.tables.reading.parquet import PARQUET_SUFFIXES
from flatgrad.tables.reading.totals import Totals
from flatgrad.tables.reading.typed_text import Libsvm, read_typed_text
from flatgrad.tables.reading.workbooks.book import WORKBOOK_SUFFIXES, Workbook

_HEAD_ROWS = 1000
_CHUNK_ROWS, _CHUNK_CELLS = 10_000, 2_000_000
_EUROSTAT = re.compile(r"(?i).*\\time(_period)?")
_IN_A_FRAME = {
    "missing": "replace it by None or NaN",
    "decimal": "convert the column to numbers",
    "date_order": "convert the column to dates",
}
"""What to do for a table in memory, in place of an option that the estimators lack."""


class NoRowsError(DataError):
    """A table has its columns, but no examples."""


@dataclass(frozen=True)
class ParseOptions:
    """What a model's training table was like, so that new data is read in the same way.

    Attributes:
        names: Its columns.
        styles: By name, how its columns of numbers wrote them.
        categories: The values of its other columns, folded.
        given: The user's spellings of a missing value.
        is_version_1: That encoding has fewer spellings of its own, and learned from what is now passed over, such
            as Eurostat's flags and the offsets of times.
    """

    names: Sequence[str] = ()
    styles: Mapping[str, NumberStyle] = field(default_factory=dict)
    categories: Collection[str] = ()
    given: Sequence[str] = ()
    is_version_1: bool = False

    @property
    def usual(self) -> Sequence[str]:
        return MISSING_IN_VERSION_1 if self.is_version_1 else MISSING

    @cached_property
    def missing(self) -> tuple[str, ...]:
        return (*self.usual, *self.given)

    @cached_property
    def has_decimal_comma(self) -> bool:
        return any(style.decimal == "," for style in self.styles.values())


class Table:
    """A text, Parquet or workbook file, a folder of Parquet files, or a table in memory that `Frames` takes.

    Args:
        expected: Names of columns that the table probably has. They help to find its header.
        title: What messages call a table that has no path.
        parse_options: For new data, those of the training table.

    Attributes:
        names: One per column. A column without a name is "column 1" and so on, and a second "age" is "age (2)".
        repeated: The names that several columns have in the file.
        nominal: The columns that the file declares to be categories.
        missing, no_class: The spellings of a missing value, and the fewer ones of a missing class.
        given: Those of them that the user named.
        file, layout: For text files and workbooks, where the rows come from and which of them are the table.
    """

    def __init__(
        self,
        source: Any,
        options: TableOptions | None = None,
        expected: Iterable[str] = (),
        title: str = "The table",
        parse_options: ParseOptions | None = None,
    ) -> None:
        require_polars_threads()
        self.options = options = options or TableOptions()
        path, parse_options = (
            Path(source) if isinstance(source, str | os.PathLike) else None,
            parse_options or ParseOptions(),
        )
        self.title = title if path is None else str(path)
        if path is not None and not path.exists():
            raise DataError(f"There is no file or folder {path}.")
        self.given = list(dict.fromkeys([*parse_options.given, *(text.strip().lower() for text in options.missing)]))
        self.missing, self.no_class = (*parse_options.usual, *self.given), (*NO_CLASS, *self.given)
        self._is_in_memory = path is None
        expected = [*expected, *parse_options.names]
        content = self._open(path, source, expected, parse_options)
        self.file: TextFile | Workbook | None = None
        self.nominal: Collection[int] = ()
        header: list[str] | None
        if isinstance(content, TextFile | Workbook):
            self.file = content
            head = self._head(content)
            self.layout = find_layout(self.title, head, options.header_row, expected, parse_options.categories)
            header, width = self.layout.names, len(self.layout.columns)
        else:
            self._frames, self.nominal = content, content.nominal
            header, width = None if options.header_row == 0 else content.names, len(content.names)
        self.has_header = header is not None
        names = [name.strip() or f"column {index + 1}" for index, name in enumerate(header or [""] * width)]
        self.repeated = {name for name, times in Counter(map(tidy, names)).items() if times > 1}
        self.names = self._numbered(names)
        self._names = NameMatcher(self.names)
        self._has_flags = bool(self.file and _EUROSTAT.fullmatch(self.names[0]) and not parse_options.is_version_1)
        if self._has_flags:
            notify(f"{self.title}: Eurostat's flags, such as the 'b' in '78115 b', are passed over.")
        self.styles = self._find_styles(parse_options)
        self._totals = Totals(self.chunks, self.try_numbers)

    def _open(
        self, path: Path | None, source: Any, expected: Sequence[str], parse_options: ParseOptions
    ) -> Frames | Libsvm | TextFile | Workbook:
        if path is None or path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
            return Frames(
                self.title, path or source, self.options.limits, parse_options.names, parse_options.is_version_1
            )
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return Workbook(path, self.options.sheet, self.options.limits, keeps_margin=parse_options.is_version_1)
        file = TextFile(path, self.options.encoding, self.options.separator, self.options.limits, expected)
        return file if self.options.separator else read_typed_text(file, expected) or file

    def _head(self, file: TextFile | Workbook) -> list[Row]:
        """The first rows that are not empty."""
        head, cells = [], 0
        for row in islice(filterfalse(is_empty, file.rows()), _HEAD_ROWS):
            self.options.limits.check(
                "columns", f"{self.title}, row {row.number}: the number of fields", len(row.cells)
            )
            head.append(row)
            if (cells := cells + len(row.cells)) > _CHUNK_CELLS:
                break
        return head

    def _numbered(self, names: Sequence[str]) -> list[str]:
        result: list[str] = []
        taken, seen = set(map(tidy, names)), dict[str, Iterator[int]]()
        for name in names:
            if (known := tidy(name)) in seen:
                name = next(other for number in seen[known] if (other := f"{known} ({number})") not in taken)
                taken.add(name)
                notify(
                    f"{self.title}: column {len(result) + 1} has the name of an earlier one, so it is {name!r} here."
                )
            seen.setdefault(known, count(2))
            result.append(name)
        return result

    def _find_styles(self, parse_options: ParseOptions) -> list[NumberStyle]:
        head = next(self.chunks(_HEAD_ROWS), None)
        if head is None:
            raise NoRowsError(f"{self.title} has no rows of data.")
        trained = [parse_options.styles.get(name) for name in self._trained_names(parse_options)]
        columns = list(map(typed_in, head.columns))
        semicolons = self.file is not None and self.file.separator == ";"
        styles = number_styles(columns, self.missing, self.options.decimal, trained, semicolons=semicolons)
        # A column of typed numbers tells nothing of how new data will write them.
        return [
            style._replace(is_stated=False) if (cells == "0").all() else style
            for cells, style in zip(columns, styles, strict=True)
        ]

    def _trained_names(self, parse_options: ParseOptions) -> list[str]:
        """What the training table called each column, or "". Without names to go by, they stand in its order."""
        known = NameMatcher(parse_options.names)
        places = [known.find(name) for name in self.names]
        if not (self.has_header and any(place is not None for place in places)):
            return [*parse_options.names, *[""] * len(self.names)][: len(self.names)]
        return ["" if place is None else parse_options.names[place] for place in places]

    def chunks(self, rows: int | None = None) -> Iterator[RowChunk]:
        """All rows of data, from the start."""
        require_polars_threads()
        size = min(rows or _CHUNK_ROWS, _CHUNK_ROWS, max(_CHUNK_CELLS // len(self.names), 1))
        if self.file is None:
            yield from self._frames.chunks(size)
            return
        remaining = data_rows(self.title, self.file.rows(), self.layout)
        while part := list(islice(remaining, size)):
            numbers = np.array([row.number for row in part])
            is_typed = isinstance(self.file, Workbook) and not self._has_flags
            columns = self.file.columns(numbers, self.layout.columns) if is_typed else _columns_of(part)  # type: ignore[union-attr]
            if self._has_flags:
                columns[1:] = [cells.str.replace(r"^(\S+) [a-z]{1,4}\s*$", "$1") for cells in columns[1:]]
            yield RowChunk(numbers, columns)

    def examples(self, rows: int | None = None, kept: Collection[int] = ()) -> Iterator[RowChunk]:
        """`chunks` without the rows that add up others. In the `kept` columns, "Total" is a category like any."""
        skipped = list[int]()
        for chunk, is_total in self._totals.marked(rows, kept):
            skipped += chunk.rows[is_total].tolist()
            if not is_total.all():
                yield chunk.filter(~is_total)
        if skipped:
            labels = [self.names[index] for index in self._totals.label_columns or () if index not in kept]
            advice = f" To train on such rows, give {option('categorical', labels)}." if labels else ""
            notify(f"{self.title}: row {some_of(skipped)} is left out, as it is a total of other rows.{advice}")

    def remedy(self, name: str, *values: str | list[str]) -> str:
        """How to settle a doubt through the interface in use: an option with one of these values, or a change."""
        if self._is_in_memory and not has_flags():
            return _IN_A_FRAME[name]
        return "give " + " or ".join(option(name, value) for value in values)

    def find(self, name: str) -> int | None:
        """The index of a column, whatever its case and outer spaces."""
        return self._names.find(name)

    def require_single(self, index: int) -> None:
        if (name := tidy(self.names[index])) in self.repeated:
            raise DataError(
                f"{self.title} has several columns called {name!r}. Rename all but one, or in an option, "
                f"give the column's position, such as {index + 1}."
            )

    def indices(self, column: str) -> list[int]:
        """As `index`, or all the fields or elements of a column that was spread."""
        parts = [index for index, name in enumerate(self.names) if name.startswith((f"{column}.", f"{column}["))]
        return parts if parts and self.file is None and self.find(column) is None else [self.index(column)]

    def index(self, column: str) -> int:
        """The index of a column that a user gave by its name, by its position from 1, or as "last"."""
        if (index := self.find(column)) is not None:
            self.require_single(index)
            return index
        if column.lower() == "last":
            return len(self.names) - 1
        if column.isdecimal() and 1 <= int(column) <= len(self.names):
            return int(column) - 1
        if not self.has_header:
            raise DataError(
                f"{self.title} seems to have no header, so there is no column {column!r}. Give a position from 1 to "
                f'{len(self.names)} or "last", or say where the names are with {option("header_row")}.'
            )
        guess = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(column, self.names, 1))
        if len(self.names) == 1 and isinstance(self.file, TextFile):
            guess = f" If its fields were not told apart, give {option('separator')}."
        elif all(self._names.find(part) is not None for part in column.split(",")):
            guess = " For several columns, repeat the option." if has_flags() else " For several columns, give a list."
        raise DataError(f"{self.title} has no column {column!r}.{guess} Its columns are {some_of(self.names, 30)}.")

    def place(self, row: int, index: int) -> str:
        return f"{self.title}, row {row}, column {shorten(self.names[index])}"

    def try_numbers(self, chunk: RowChunk, index: int) -> Numbers:
        return read_numbers(chunk.columns[index], self.styles[index], self.missing)

    def numbers(self, chunk: RowChunk, index: int, advice: str = "") -> np.ndarray:
        """A column that must hold numbers, with NaN for missing values. `advice` is for a cell that holds none."""
        numbers = self.try_numbers(chunk, index)
        if (wrong := numbers.unreadable | (np.abs(numbers.values) > LARGEST)).any():
            at = int(wrong.argmax())
            place, cell = self.place(chunk.rows[at], index), chunk.cell(index, at)
            if numbers.ambiguous[at]:
                raise DataError(
                    f"{place}: the mark in {shorten(cell)} could be a decimal mark or separate thousands. "
                    f"To say which is the decimal mark, {self.remedy('decimal', '.', ',')}."
                )
            problem = "is not a number" if numbers.unreadable[at] else "is too large to compute with"
            advice = advice or f"Correct the cell, or if it is a missing value, {self.remedy('missing', [cell])}."
            raise DataError(f"{place}: {shorten(cell)} {problem}{why_no_number(cell)}. {advice}")
        if self.styles[index].unit == "%":
            self._check_percentages(chunk, index, numbers.values)
        return numbers.values

    def days(self, chunk: RowChunk, index: int, day_first: bool | None) -> np.ndarray:
        """A column that must hold dates, with NaN for missing values. `day_first` is as in training."""
        if chunk.columns[index].dtype.is_temporal():
            return read_days(chunk.columns[index], None)
        cells, stated = chunk.text(index), self.options.date_order
        day_first = stated == "dmy" if stated else day_first
        missing = is_missing(cells, self.missing)
        days = read_days(cells.set(missing, None), day_first)
        if (wrong := np.isnan(days) & ~missing.to_numpy()).any():
            at = int(wrong.argmax())
            cell, problem = chunk.cell(index, at), "is no date"
            advice = f"if it is a missing value, {self.remedy('missing', [cell])}"
            if orders := [
                order for order in ("dmy", "mdy") if np.isfinite(read_days(cells[at : at + 1], order == "dmy"))
            ]:
                first = "day" if day_first else "month"
                problem = f"is no date with the {first} first, as the others are read"
                problem = "could start with the day or the month" if day_first is None else problem
                advice = self.remedy("date_order", *orders)
            raise DataError(
                f"{self.place(chunk.rows[at], index)}: {shorten(cell)} {problem}. Write it as 2024-12-31, or {advice}."
            )
        return days

    def _check_percentages(self, chunk: RowChunk, index: int, values: np.ndarray) -> None:
        """Among percentages, 0.07 is a fraction, but 7 has probably lost its sign."""
        cells = chunk.text(index)
        if (bare := ~cells.str.contains("%").fill_null(True).to_numpy() & (np.abs(values) > 1)).any():
            at = int(bare.argmax())
            raise DataError(
                f"{self.place(chunk.rows[at], index)}: {shorten(cells[at].strip())} has no percent sign, though most "
                f"cells of the column do, so it would count as {values[at]:.0%}. Add the sign."
            )


def why_no_number(cell: str) -> str:
    if ABBREVIATED.fullmatch(cell.strip()):
        return " (suffixes such as K and M count only after a currency sign: write such numbers out)"
    return ""


def _columns_of(rows: Sequence[Row]) -> list[pl.Series]:
    schema = {str(index): pl.String for index in range(len(rows[0].cells))}
    return pl.DataFrame([row.cells for row in rows], schema=schema, orient="row").get_columns()

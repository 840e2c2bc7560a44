"""The kinds of column. Each reads its cells as values, and has one formula from a value to its features.

A formula is written in operators and `FeatureOps`, so that it serves NumPy's arrays, a single row and ONNX alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from datetime import date, datetime
from functools import cached_property
from typing import Any, Protocol

import msgspec
import numpy as np
import polars as pl

from flatgrad.data.notices import notify, shorten
from flatgrad.errors import DataError
from flatgrad.tables.reading import dates
from flatgrad.tables.reading import text as grams
from flatgrad.tables.reading.cells import (
    LARGEST,
    PLAIN_NUMBER,
    TRUTH,
    NameMatcher,
    Synonyms,
    fold,
    is_missing,
    missing_codes,
)
from flatgrad.tables.reading.frames import RowChunk
from flatgrad.tables.reading.table import ParseOptions, Table

MISSING_CODE, UNKNOWN_CODE = -1, -2

Values = Any
"""A float or a text, a vector of them, or a value in an ONNX graph."""
Note = Callable[[Values, str], None]
"""Takes which cells got a special treatment, and the words for it."""

_RESPELLED = "is taken for the value that training spelled in another way"


class NeedsTable(Exception):
    """A cell cannot be read alone: its meaning depends on other cells, or it needs the message of a whole table."""


class FeatureOps(Protocol):
    def isnan(self, values: Values) -> Values: ...

    def filled(self, values: Values, fill: float) -> Values:
        """With `fill` for NaN."""

    def one_hot(self, codes: Values, count: int) -> list[Values]:
        """Parts that hold `count` features together."""


class _Scalars:
    isnan = staticmethod(math.isnan)

    def filled(self, values: float, fill: float) -> float:
        return values if values == values else fill

    def one_hot(self, codes: int, count: int) -> list[float]:
        return [0.0] * count if codes < 0 else [0.0] * codes + [1.0] + [0.0] * (count - codes - 1)


class _Arrays:
    isnan = staticmethod(np.isnan)

    def filled(self, values: np.ndarray, fill: float) -> np.ndarray:
        return np.where(np.isnan(values), fill, values)

    def one_hot(self, codes: np.ndarray, count: int) -> list[np.ndarray]:
        return [codes[:, None] == np.arange(count)]


_SCALARS: FeatureOps = _Scalars()
_ARRAYS: FeatureOps = _Arrays()


class _Column(msgspec.Struct, frozen=True, dict=True):
    name: str

    def read(self, table: Table, chunk: RowChunk, index: int, note: Note) -> Values:
        """The values of a chunk's cells."""
        raise NotImplementedError

    def read_cell(self, cell: object, parse_options: ParseOptions, note: Note) -> Values:
        """The value of one plain cell, without Polars. Raises `NeedsTable` in doubt."""
        raise NotImplementedError

    def point_out(self, values: Values, note: Note) -> None:
        """Say which values the model has to guess at."""

    def formula(self, ops: FeatureOps, values: Values) -> list[Values]:
        raise NotImplementedError

    def features_of(self, values: Values) -> np.ndarray:
        """A row for each value."""
        return np.column_stack(self.formula(_ARRAYS, values))

    def features_of_one(self, value: Values) -> list[float]:
        return self.formula(_SCALARS, value)


def _is_far(values: Values, span: tuple[float, float]) -> Values:
    low, high = span
    return (high > low) & ((values < 2 * low - high) | (values > 2 * high - low))


def _far_words(low: str, high: str) -> str:
    return f"lies far outside the training range, {low} to {high}, so the answer is a guess"


class NumberColumn(_Column, frozen=True, tag="number"):
    """One feature, with `fill` for a missing value, and if `marks_missing` a second one that is 1 there.

    `unit` is the one that the cells of the training table carried. `is_flag` says that they were 0 or 1,
    so that yes and no will do. `span` is their least and their greatest value. The feature is the value less
    `origin`, over `scale`: that is worked out in float64, for a span that float32 would blur.
    """

    fill: float | None = None
    marks_missing: bool = False
    unit: str = ""
    is_flag: bool = False
    span: tuple[float, float] | None = None
    origin: float = 0.0
    scale: float = 1.0

    @property
    def features(self) -> list[str]:
        name = f"({self.name} - {self.origin!r}) / {self.scale!r}" if self.origin or self.scale != 1 else self.name
        return [name, *[f"{self.name} is missing"] * self.marks_missing]

    def formula(self, ops: FeatureOps, values: Values) -> list[Values]:
        value = values if self.fill is None else ops.filled(values, self.fill)
        if self.origin or self.scale != 1:
            value = (value - self.origin) / self.scale
        return [value, ops.isnan(values)] if self.marks_missing else [value]

    def read(self, table: Table, chunk: RowChunk, index: int, note: Note) -> np.ndarray:
        values = table.numbers(_with_truth_as_digits(chunk, index) if self.is_flag else chunk, index)
        self._explain_unit(table, index, values)
        if self.fill is None and (missing := np.isnan(values)).any():
            raise DataError(
                f"{table.place(chunk.rows[missing.argmax()], index)}: the value is missing, and the model does "
                "not say what to put there. Fill it in."
            )
        return values

    def read_cell(self, cell: object, parse_options: ParseOptions, note: Note) -> float:
        if isinstance(cell, str):
            if cell.strip().lower() in parse_options.missing:
                cell = None
            elif cell.isascii() and PLAIN_NUMBER.fullmatch(cell) and not parse_options.has_decimal_comma:
                cell = float(cell)
            elif self.is_flag:
                cell = TRUTH.get(fold(cell), cell)
        if cell is None and self.fill is not None:
            return math.nan
        if isinstance(cell, float | int) and abs(cell) <= LARGEST and (self.is_flag or not isinstance(cell, bool)):
            is_code = parse_options.given and cell in missing_codes(parse_options.given)
            if not is_code and (self.unit != "%" or abs(cell) <= 1):
                return cell
        raise NeedsTable

    def point_out(self, values: Values, note: Note) -> None:
        if self.span:
            note(_is_far(values, self.span), self._words[0])
        note(values != values, self._words[1])

    @cached_property
    def _words(self) -> tuple[str, str]:
        digits = 15 if self.origin else 6
        low, high, fill = (f"{number:.{digits}g}" for number in (*(self.span or (0, 0)), self.fill or 0))
        return _far_words(low, high), f"is a missing value, so the training mean, {fill}, stands in"

    def _explain_unit(self, table: Table, index: int, values: np.ndarray) -> None:
        unit = table.styles[index].unit
        subject = f"{table.title}: the numbers in column {shorten(table.names[index])}"
        if unit and self.unit and fold(unit) != fold(self.unit):
            raise DataError(
                f"{subject} are in {unit!r}, but the model was trained on {self.unit!r}. "
                "Convert them, or if the two mean the same, remove the unit."
            )
        if unit == "%":
            notify(f"{subject} are read as fractions, so that 50% is 0.5.")
        elif unit:
            notify(f"{subject} are read without their unit, {unit!r}.")
        elif self.unit == "%" and (np.abs(values) > 1).any():
            notify(f"{subject} had percent signs in training. Here they have none, so 50 counts as 5000%.")


def _with_truth_as_digits(chunk: RowChunk, index: int) -> RowChunk:
    columns = list(chunk.columns)
    if columns[index].dtype == pl.Boolean:
        columns[index] = columns[index].cast(pl.UInt8)
    elif not columns[index].dtype.is_numeric():
        cells = chunk.text(index)
        if digits := {text: str(TRUTH[fold(text)]) for text in cells.drop_nulls().unique() if fold(text) in TRUTH}:
            columns[index] = cells.replace(digits)
    return RowChunk(chunk.rows, columns)


class Vocabulary:
    """Finds the code of a cell: its index among categories or classes, `MISSING_CODE` or `UNKNOWN_CODE`."""

    def __init__(self, values: Sequence[str]) -> None:
        self._values, self._exact = values, {value: code for code, value in enumerate(values)}

    @cached_property
    def _finders(self) -> tuple[NameMatcher, Synonyms]:
        return NameMatcher(self._values), Synonyms(self._values)

    def find(self, text: str | None, missing: Sequence[str]) -> tuple[int, bool]:
        """The code, and whether a synonym gave it."""
        if text is None:
            return MISSING_CODE, False
        if (code := self._exact.get(text)) is not None or (code := self._finders[0].find(text)) is not None:
            return code, False
        if text.strip().lower() in missing:
            return MISSING_CODE, False
        return (UNKNOWN_CODE, False) if (code := self._finders[1].find(text)) is None else (code, True)

    def codes(self, cells: pl.Series, missing: Sequence[str], note: Note) -> np.ndarray:
        found = {text: self.find(text, missing) for text in cells.drop_nulls().unique()}
        if respelled := [text for text, (_, is_synonym) in found.items() if is_synonym]:
            note(cells.is_in(respelled).fill_null(False).to_numpy(), _RESPELLED)
        codes = {text: code for text, (code, _) in found.items()}
        return cells.replace_strict(codes, default=MISSING_CODE, return_dtype=pl.Int64).to_numpy(writable=True)


def _text_of(cell: object) -> str | None:
    """As `RowChunk.text` spells it."""
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, int) or type(cell) is date or (isinstance(cell, float) and 1e-4 <= abs(cell or 1) < 1e15):
        return str(cell).lower()
    raise NeedsTable


class CategoryColumn(_Column, frozen=True, tag="category"):
    """One feature per value, 1 where the cell has it, and if `marks_missing` a last one for missing cells.

    With `as_index` there is one feature instead: 0 for an unknown value, and from 1 on the number of the others.
    `pools_rare` says that rare values were left out of `values`, so that an unknown one is no news.
    `spellings` are the other ways in which the training table wrote the values and gaps, for ONNX.
    """

    values: list[str]
    marks_missing: bool = False
    as_index: bool = False
    pools_rare: bool = False
    spellings: list[str] = []

    @property
    def features(self) -> list[str]:
        if self.as_index:
            return [self.name]
        return [
            *(f"{self.name} is {value}" for value in self.values),
            *[f"{self.name} is missing"] * self.marks_missing,
        ]

    def formula(self, ops: FeatureOps, values: Values) -> list[Values]:
        """`values` are codes from 0, or -1 for none."""
        return [values + 1] if self.as_index else ops.one_hot(values, len(self.values) + self.marks_missing)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.values)

    def _placed(self, codes: Values) -> Values:
        """A gap gets its own code, if it has one."""
        return codes + (codes == UNKNOWN_CODE) + (codes == MISSING_CODE) * self.marks_missing * (len(self.values) + 1)

    def read(self, table: Table, chunk: RowChunk, index: int, note: Note) -> np.ndarray:
        return self._placed(self._vocabulary.codes(chunk.text(index), table.missing, note))

    def read_cell(self, cell: object, parse_options: ParseOptions, note: Note) -> int:
        code, is_synonym = self._vocabulary.find(_text_of(cell), parse_options.missing)
        if code == UNKNOWN_CODE and isinstance(cell, float) and not cell.is_integer():
            raise NeedsTable  # it may come from a column of float32, which is spelled with fewer digits
        note(is_synonym, _RESPELLED)
        return self._placed(code)

    def point_out(self, values: Values, note: Note) -> None:
        if not self.pools_rare:
            note(values < 0, "was not seen in training, so it counts as none of the known categories")


class DateColumn(_Column, frozen=True, tag="date"):
    """A feature for each of its `parts`, with the day `fill` for a missing date, and if `marks_missing` one more.

    `day_first` says how to read 03/04/2024. It is None if training had no such dates. `span` is the first and the
    last day of training. The part "day" counts from the day `origin`.
    """

    parts: list[str]
    day_first: bool | None
    fill: float
    marks_missing: bool = False
    span: tuple[float, float] | None = None
    origin: float = 0.0

    @property
    def features(self) -> list[str]:
        return [*(f"{part} of {self.name}" for part in self.parts), *[f"{self.name} is missing"] * self.marks_missing]

    def formula(self, ops: FeatureOps, values: Values) -> list[Values]:
        days = ops.filled(values, self.fill)
        parts = [days - self.origin if part == "day" else dates.calendar(days, part) for part in self.parts]
        return [*parts, ops.isnan(values)] if self.marks_missing else parts

    def read(self, table: Table, chunk: RowChunk, index: int, note: Note) -> np.ndarray:
        return table.days(chunk, index, self.day_first)

    def read_cell(self, cell: object, parse_options: ParseOptions, note: Note) -> float:
        if cell is None or (isinstance(cell, str) and cell.strip().lower() in parse_options.missing):
            return math.nan
        if math.isnan(days := dates.day_of(cell, self.day_first)):
            raise NeedsTable
        return days

    def point_out(self, values: Values, note: Note) -> None:
        if self.span:
            note(_is_far(values, self.span), self._far_words)
        note(values != values, "is a missing value, so a typical date stands in")

    @cached_property
    def _far_words(self) -> str:
        moments = (np.datetime64(datetime(2000, 1, 1), "s") + round(days * 86_400) for days in self.span or (0, 0))
        return _far_words(*(str(moment).replace("T", " ").removesuffix(" 00:00:00") for moment in moments))


class TextColumn(_Column, frozen=True, tag="text"):
    """A weight for each of so many `buckets` of character n-grams or, with `slots`, that many pairs of both."""

    buckets: int
    slots: int = 0

    @property
    def features(self) -> list[str]:
        return [f"{self.name} #{number}" for number in range(2 * self.slots or self.buckets)]

    def features_of(self, values: Values) -> np.ndarray:
        weights = grams.gram_weights(values, self.buckets)
        return grams.as_slots(weights, self.slots) if self.slots else weights.toarray()

    def features_of_one(self, value: Values) -> list[float]:
        return self.features_of([value])[0].tolist()

    def read(self, table: Table, chunk: RowChunk, index: int, note: Note) -> list[str]:
        cells = chunk.text(index)
        return cells.set(is_missing(cells, table.missing), "").to_list()

    def read_cell(self, cell: object, parse_options: ParseOptions, note: Note) -> str:
        text = _text_of(cell) or ""
        return "" if text.strip().lower() in parse_options.missing else text


Column = NumberColumn | CategoryColumn | DateColumn | TextColumn

"""The kinds of column, and how each turns its cells into features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import polars as pl

from flatgrad.data.notices import counted, notify, shorten
from flatgrad.errors import DataError
from flatgrad.tables.reading import dates
from flatgrad.tables.reading import text as grams
from flatgrad.tables.reading.cells import TRUTH, NameMatcher, Synonyms, fold, is_missing
from flatgrad.tables.reading.frames import RowChunk
from flatgrad.tables.reading.table import Table

MISSING_CODE, UNKNOWN_CODE = -1, -2


@dataclass
class _Finding:
    count: int
    row: int
    cell: str | None


class Findings:
    """Counts the cells that got special treatment, to give one notice per column and treatment."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._found: dict[tuple[int, str], _Finding] = {}

    def add(self, chunk: RowChunk, index: int, affected: np.ndarray, treatment: str) -> None:
        if affected.any():
            at = int(affected.argmax())
            first = _Finding(0, int(chunk.rows[at]), chunk.columns[index][at])
            self._found.setdefault((index, treatment), first).count += int(affected.sum())

    def report(self) -> None:
        for (index, treatment), found in self._found.items():
            cell = shorten(found.cell.strip()) if found.cell and found.cell.strip() else "the empty cell"
            others = f" Likewise in {counted(found.count - 1, 'more row')}." if found.count > 1 else ""
            notify(f"{self.table.place(found.row, index)}: {cell} {treatment}.{others}")


class NumberColumn(msgspec.Struct, frozen=True, tag="number"):
    """One feature, with `fill` for a missing value, and if `marks_missing` a second one that is 1 there.

    `unit` is the one that the cells of the training table carried. `is_flag` says that they were 0 or 1,
    so that yes and no will do. `span` is their least and their greatest value.
    """

    name: str
    fill: float | None = None
    marks_missing: bool = False
    unit: str = ""
    is_flag: bool = False
    span: tuple[float, float] | None = None

    @property
    def features(self) -> list[str]:
        return [self.name, *[f"{self.name} is missing"] * self.marks_missing]

    def encode(self, chunk: RowChunk, index: int, findings: Findings) -> np.ndarray:
        table = findings.table
        values = table.numbers(_with_truth_as_digits(chunk, index) if self.is_flag else chunk, index)
        self._explain_unit(table, index, values)
        if self.span:
            range_ = f"the training range, {self.span[0]:.6g} to {self.span[1]:.6g}"
            findings.add(chunk, index, self.is_far(values), f"lies far outside {range_}, so the answer is a guess")
        if (missing := np.isnan(values)).any():
            if self.fill is None:
                raise DataError(
                    f"{table.place(chunk.rows[missing.argmax()], index)}: the value is missing, and the model does "
                    "not say what to put there. Fill it in."
                )
            findings.add(chunk, index, missing, f"is a missing value, so the training mean, {self.fill:.6g}, stands in")
            values[missing] = self.fill
        return np.column_stack([values, missing]) if self.marks_missing else values[:, None]

    def is_far(self, values: Any) -> Any:
        low, high = self.span or (0, 0)
        return (high > low) & ((values < 2 * low - high) | (values > 2 * high - low))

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
    digits = {text: str(TRUTH[fold(text)]) for text in columns[index].drop_nulls().unique() if fold(text) in TRUTH}
    columns[index] = columns[index].replace(digits)
    return RowChunk(chunk.rows, columns)


class CategoryColumn(msgspec.Struct, frozen=True, tag="category"):
    """One feature per value, 1 where the cell has it, and if `marks_missing` a last one for missing cells.

    With `as_index` there is one feature instead: 0 for an unknown value, and from 1 on the number of the others.
    `pools_rare` says that rare values were left out of `values`, so that an unknown one is no news.
    """

    name: str
    values: list[str]
    marks_missing: bool = False
    as_index: bool = False
    pools_rare: bool = False

    @property
    def features(self) -> list[str]:
        if self.as_index:
            return [self.name]
        return [
            *(f"{self.name} is {value}" for value in self.values),
            *[f"{self.name} is missing"] * self.marks_missing,
        ]

    def encode(self, chunk: RowChunk, index: int, findings: Findings) -> np.ndarray:
        codes = codes_of(chunk, index, self.values, findings.table.missing, findings)
        if self.marks_missing:
            codes[codes == MISSING_CODE] = len(self.values)
        if not self.pools_rare:
            treatment = "was not seen in training, so it counts as none of the known categories"
            findings.add(chunk, index, codes < 0, treatment)
        return self.of_codes(codes)

    def of_codes(self, codes: np.ndarray) -> np.ndarray:
        if self.as_index:
            return np.maximum(codes + 1, 0)[:, None]
        return codes[:, None] == np.arange(len(self.values) + self.marks_missing)


def codes_of(
    chunk: RowChunk, index: int, values: Sequence[str], missing: Sequence[str], findings: Findings
) -> np.ndarray:
    """Each cell's index in `values`, `MISSING_CODE` or `UNKNOWN_CODE`."""
    cells, names, synonyms = chunk.columns[index], NameMatcher(values), Synonyms(values)
    distinct, codes, respelled = cells.drop_nulls().unique(), {}, []
    for text, absent in zip(distinct, is_missing(distinct, missing), strict=True):
        if (found := names.find(text)) is None and not absent and (found := synonyms.find(text)) is not None:
            respelled.append(text)
        codes[text] = found if found is not None else MISSING_CODE if absent else UNKNOWN_CODE
    if respelled:
        affected = cells.is_in(respelled).fill_null(False).to_numpy()
        findings.add(chunk, index, affected, "is taken for the value that training spelled in another way")
    return cells.replace_strict(codes, default=MISSING_CODE, return_dtype=pl.Int64).to_numpy(writable=True)


class DateColumn(msgspec.Struct, frozen=True, tag="date"):
    """A feature for each of its `parts`, with the day `fill` for a missing date, and if `marks_missing` one more.

    `day_first` says how to read 03/04/2024. It is None if training had no such dates.
    """

    name: str
    parts: list[str]
    day_first: bool | None
    fill: float
    marks_missing: bool = False

    @property
    def features(self) -> list[str]:
        return [*(f"{part} of {self.name}" for part in self.parts), *[f"{self.name} is missing"] * self.marks_missing]

    def encode(self, chunk: RowChunk, index: int, findings: Findings) -> np.ndarray:
        cells, table = chunk.columns[index], findings.table
        texts, places = np.unique(np.array(cells.fill_null("").to_list(), object), return_inverse=True)
        days, missing = dates.read_days(texts, self.day_first)[places], is_missing(cells, table.missing).to_numpy()
        if (wrong := np.isnan(days) & ~missing).any():
            text, problem = cells[int(wrong.argmax())], "is no date"
            if self.day_first is not None:
                problem += f", with the {'day' if self.day_first else 'month'} first as in training"
            elif np.isfinite(dates.days_of(text, day_first=True)):
                problem = "could start with the day or the month"
            raise DataError(
                f"{table.place(chunk.rows[wrong.argmax()], index)}: {shorten(text)} {problem}. "
                f"Write it as 2024-12-31, or treat it as missing: --missing {shorten(text)}."
            )
        findings.add(chunk, index, missing, "is a missing value, so a typical date stands in")
        return self.of_days(days)

    def of_days(self, days: np.ndarray) -> np.ndarray:
        parts = [dates.calendar(np.nan_to_num(days, nan=self.fill), part) for part in self.parts]
        return np.column_stack([*parts, *[np.isnan(days)] * self.marks_missing])


class TextColumn(msgspec.Struct, frozen=True, tag="text"):
    """A weight for each of so many `buckets` of character n-grams or, with `slots`, that many pairs of both."""

    name: str
    buckets: int
    slots: int = 0

    @property
    def features(self) -> list[str]:
        return [f"{self.name} #{number}" for number in range(2 * self.slots or self.buckets)]

    def encode(self, chunk: RowChunk, index: int, findings: Findings) -> np.ndarray:
        cells = chunk.columns[index]
        return self.of_texts(cells.set(is_missing(cells, findings.table.missing), "").to_list())

    def of_texts(self, texts: Sequence[str]) -> np.ndarray:
        weights = grams.gram_weights(texts, self.buckets)
        return grams.as_slots(weights, self.slots) if self.slots else weights.toarray()


Column = NumberColumn | CategoryColumn | DateColumn | TextColumn

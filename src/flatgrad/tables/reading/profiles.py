"""What one pass over a table learns about a column."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from flatgrad.data.notices import shorten
from flatgrad.errors import DataError
from flatgrad.tables.reading.cells import ABBREVIATED, fold, tidy
from flatgrad.tables.reading.dates import read_days
from flatgrad.tables.reading.frames import RowChunk
from flatgrad.tables.reading.table import Table, why_no_number

MOST_CATEGORIES, _MOST_NUMBERS, _MOST_CHARACTERS = 100_000, 5000, 4_000_000
_SAMPLE = 2000
_FEW_DIRTY = 10
_MANY_NUMBERS, _FEW_MARKS = 40, 2
IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|index|idx|key|row|no\.?|nr\.?|#|unnamed: \d+)|.*[a-z]I[Dd]")


class ColumnProfile:
    """Running facts about one column. Their size hardly grows with the table.

    Attributes:
        spellings: How often each text occurs, or None if there are too many.
        first_text: The row of the first cell that is neither missing nor a number.
        texts: A sample of the cells that are no numbers.
        days: A sample of the cells that are typed as dates, with the first and the last.
        date_limits: The greatest first and second number in dates such as 03/04/2024.
        padded: A cell with leading zeros, or None.
    """

    def __init__(self, table: Table, index: int, *, keeps_all_spellings: bool, may_be_dates: bool) -> None:
        self.table, self.index, self.name = table, index, table.names[index]
        self.rows = self.missing = self.numbers = 0
        self.total, self.low, self.high = 0.0, np.inf, -np.inf
        self.texts: list[str] = []
        self.days: list[float] = []
        self.date_limits = np.full(2, np.nan)
        self.padded: str | None = None
        self.is_whole = self.counts_rows = True
        self.spellings: Counter[str] | None = Counter()
        self.first_text: RowChunk | None = None
        self._keeps_all, self._may_be_dates, self._characters = keeps_all_spellings, may_be_dates, 0

    def add(self, chunk: RowChunk) -> None:
        cells = chunk.columns[self.index]
        if cells.dtype.is_temporal() and self._may_be_dates:
            self.rows, self.missing = self.rows + len(cells), self.missing + cells.null_count()
            if len(days := read_days(cells.drop_nulls(), None)):
                self.days += [days.min(), days.max(), *days[:: self._stride(len(days), len(cells))]]
            return
        cells = cells if cells.dtype.is_numeric() else chunk.text(self.index)
        numbers = self.table.try_numbers(chunk, self.index)
        values = numbers.values[np.isfinite(numbers.values)]
        if len(values):
            self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
            self.total += values.sum()
            self.is_whole &= bool((values == values.round()).all())
        self.counts_rows &= np.array_equal(values, self.low + self.rows + np.arange(len(cells)))
        self.rows += len(cells)
        if self.is_whole and not self.padded and cells.dtype == pl.String:
            self.padded = cells.filter(cells.str.contains(r"^0\d+$")).first()  # type: ignore[assignment]
        self.missing += int(numbers.missing.sum())
        self.numbers += int((~numbers.unreadable & ~numbers.missing | numbers.ambiguous).sum())
        if (text := numbers.unreadable & ~numbers.ambiguous).any():
            words = cells.filter(text).str.strip_chars()
            self.texts += words.gather_every(self._stride(len(words), len(cells))).to_list()
            orders = words.str.extract_groups(r"^(\d\d?)[-/.](\d\d?)[-/.]").struct.unnest().cast(pl.Int32).max()
            self.date_limits = np.fmax(self.date_limits, orders.to_numpy()[0])
            self.first_text = self.first_text or chunk.filter(np.arange(len(cells)) == text.argmax())
        if self.spellings is not None:
            self._count_spellings(self.spellings, cells.drop_nulls().alias("cells"))

    def _stride(self, count: int, rows: int) -> int:
        """Samples thin out as the table grows."""
        return -(-count * self.rows // (rows * _SAMPLE))

    def _count_spellings(self, spellings: Counter[str], cells: pl.Series) -> None:
        counts = cells.value_counts()
        may_be_codes = self.first_text or (self.is_whole and IDENTIFIER.fullmatch(self.name))
        limit = np.inf if self._keeps_all else MOST_CATEGORIES if may_be_codes else _MOST_NUMBERS
        if len(counts) <= limit:
            found = dict(zip(counts[:, 0].cast(pl.String).to_list(), counts[:, 1].to_list(), strict=True))
            self._characters += sum(map(len, found.keys() - spellings.keys()))
            spellings.update(found)
        is_bulky = self._characters > _MOST_CHARACTERS and len(spellings) > _MOST_NUMBERS and not self._keeps_all
        if max(len(counts), len(spellings)) > limit or is_bulky:
            self.spellings = None

    @property
    def present(self) -> int:
        return self.rows - self.missing

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers, but for a few dirty cells at most. Many kinds among whole numbers are codes."""
        texts = self.present - self.numbers
        are_codes = self.is_whole and sum(not ABBREVIATED.fullmatch(text) for text in set(self.texts)) > _FEW_DIRTY
        is_mostly = self.numbers >= max(texts, 1) and texts <= max(2, self.present / 10)
        return (is_mostly and not are_codes) or self._has_gap_marks

    @property
    def _has_gap_marks(self) -> bool:
        """Whether one or two marks, such as "x", stand among many different numbers, however often."""
        marks = set(self.texts)
        is_varied = self.spellings is None or len(self.spellings) > _MANY_NUMBERS
        return is_varied and 0 < len(marks) <= _FEW_MARKS and not any(re.search(r"\d", mark) for mark in marks)

    @property
    def seldom_repeats(self) -> bool:
        distinct = self.present if self.spellings is None else len(set(map(fold, self.values(self.table.missing))))
        return self.spellings is None or distinct > max(self.present / 2, 10) or distinct == self.present > 3

    def has_too_many(self, limit: int) -> bool:
        return self.spellings is None or (len(self.spellings) > limit and not self._keeps_all)

    def values(self, missing: Sequence[str], spelling: Callable[[str], str] = tidy) -> Counter[str]:
        counts: Counter[str] = Counter()
        for text, count in (self.spellings or {}).items():
            if text.strip().lower() not in missing:
                counts[spelling(text)] += count
        return counts

    def describe_first_text(self) -> str:
        assert self.first_text
        cell = self.first_text.cell(self.index, 0)
        place = self.table.place(self.first_text.rows[0], self.index)
        return f"{place}: {shorten(cell)} is not a number{why_no_number(cell)}"

    def is_narrow(self, share: float) -> bool:
        """Whether its range is under this share of its size. Below 1e-14, the range is rounding."""
        return bool(1e-14 * abs(self.high) < self.high - self.low < share * abs(self.high))

    def refuse_as_target(self, advice: str) -> DataError:
        return DataError(
            f"{self.table.title}: the target, column {shorten(self.name)}, only runs from {self.low:.15g} to "
            f"{self.high:.15g}, which is too narrow for the network to resolve. {advice}"
        )

    def require_numbers(self, otherwise: str) -> None:
        if self.first_text and not self.numbers:
            raise DataError(f"{self.describe_first_text()}, nor is any other value of the column, but all must be.")
        if self.first_text:
            remedy = self.table.remedy("missing", [self.first_text.cell(self.index, 0)])
            raise DataError(
                f"{self.describe_first_text()}, though {self.numbers:,} of the column's {self.present:,} values are. "
                f"Correct the cell, or if it is a missing value, {remedy}. Otherwise {otherwise}."
            )

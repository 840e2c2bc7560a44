"""What one pass over a table learns about a column."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from flatgrad.data.notices import notify, shorten
from flatgrad.errors import DataError
from flatgrad.tables.reading.cells import ABBREVIATED, fold, tidy
from flatgrad.tables.reading.frames import RowChunk
from flatgrad.tables.reading.table import Table, why_no_number

_MOST_CATEGORIES = 5000
_SAMPLE = 2000
_FEW_DIRTY = 10
_TOTAL = r"(?i)^(\S+ )?(sub-?)?total:?$"


class ColumnProfile:
    """Running facts about one column. Their size hardly grows with the table.

    Attributes:
        spellings: How often each text occurs, or None if there are too many.
        first_text: The row of the first cell that is neither missing nor a number.
        first_total: The number of the first row that is labelled as a total, or 0.
        last: The number in the last row, or NaN.
        texts: A sample of the cells that are no numbers.
        date_limits: The greatest first and second number in dates such as 03/04/2024.
        padded: A cell with leading zeros, or None.
    """

    def __init__(self, table: Table, index: int, keeps_all_spellings: bool) -> None:
        self.table, self.index, self.name = table, index, table.names[index]
        self.rows = self.missing = self.numbers = self.totals = self.first_total = 0
        self.total, self.low, self.high, self.last = 0.0, np.inf, -np.inf, np.nan
        self.texts: list[str] = []
        self.date_limits = np.full(2, np.nan)
        self.padded: str | None = None
        self.is_whole = self.counts_rows = True
        self.spellings: Counter[str] | None = Counter()
        self.first_text: RowChunk | None = None
        self._limit = np.inf if keeps_all_spellings else _MOST_CATEGORIES

    def add(self, chunk: RowChunk) -> None:
        cells, numbers = chunk.columns[self.index], self.table.try_numbers(chunk, self.index)
        values = numbers.values[np.isfinite(numbers.values)]
        if len(values):
            self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
            self.total += values.sum()
            self.is_whole &= bool((values == values.round()).all())
        self.counts_rows &= np.array_equal(values, self.low + self.rows + np.arange(len(cells)))
        self.rows += len(cells)
        self.last = numbers.values[-1]
        if self.is_whole and not self.padded:
            self.padded = cells.filter(cells.str.contains(r"^0\d+$")).first()  # type: ignore[assignment]
        self.missing += int(numbers.missing.sum())
        self.numbers += int((~numbers.unreadable & ~numbers.missing | numbers.ambiguous).sum())
        if (text := numbers.unreadable & ~numbers.ambiguous).any():
            words = cells.filter(text).str.strip_chars()
            self.texts += words.gather_every(-(-len(words) * self.rows // (len(cells) * _SAMPLE))).to_list()
            orders = words.str.extract_groups(r"^(\d\d?)[-/.](\d\d?)[-/.]").struct.unnest().cast(pl.Int32).max()
            self.date_limits = np.fmax(self.date_limits, orders.to_numpy()[0])
            if (is_total := words.str.contains(_TOTAL).to_numpy()).any():
                self.totals += int(is_total.sum())
                self.first_total = self.first_total or int(chunk.rows[text][is_total][0])
            self.first_text = self.first_text or chunk.filter(np.arange(len(cells)) == text.argmax())
        if self.spellings is not None:
            self.spellings.update(dict(cells.drop_nulls().value_counts().iter_rows()))
            if len(self.spellings) > self._limit:
                self.spellings = None

    @property
    def present(self) -> int:
        return self.rows - self.missing

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers, but for a few dirty cells at most. Many kinds among whole numbers are codes."""
        texts = self.present - self.numbers
        are_codes = self.is_whole and sum(not ABBREVIATED.fullmatch(text) for text in set(self.texts)) > _FEW_DIRTY
        return not are_codes and self.numbers >= max(texts, 1) and texts <= max(2, self.present / 10)

    @property
    def ends_on_sum(self) -> bool:
        is_varied = self.spellings is None or len(self.spellings) > 4
        return is_varied and self.last != 0 and math.isclose(self.last, self.total - self.last, rel_tol=1e-4)

    @property
    def seldom_repeats(self) -> bool:
        distinct = self.present if self.spellings is None else len(set(map(fold, self.values(self.table.missing))))
        return self.spellings is None or distinct > max(self.present / 2, 10) or distinct == self.present > 3

    def has_too_many(self, limit: int) -> bool:
        return self.spellings is None or (len(self.spellings) > limit and self._limit < np.inf)

    def values(self, missing: Sequence[str], spelling: Callable[[str], str] = tidy) -> Counter[str]:
        counts: Counter[str] = Counter()
        for text, count in (self.spellings or {}).items():
            if text.strip().lower() not in missing:
                counts[spelling(text)] += count
        return counts

    def describe_first_text(self) -> str:
        assert self.first_text
        cell = self.first_text.columns[self.index][0].strip()
        place = self.table.place(self.first_text.rows[0], self.index)
        return f"{place}: {shorten(cell)} is not a number{why_no_number(cell)}"

    def point_out_narrow_range(self) -> None:
        """Training is in float32, with seven digits, and a normalizer magnifies by 100,000 at most."""
        if 0 < self.high - self.low < 1e-6 * max(1, 10 * abs(self.high)):
            notify(
                f"{self.table.title}: column {shorten(self.name)} only runs from {self.low:.12g} to {self.high:.12g}, "
                "which is too narrow to learn much from. Subtract its smallest value, or use a smaller unit."
            )

    def require_numbers(self, otherwise: str) -> None:
        if self.first_text and not self.numbers:
            raise DataError(f"{self.describe_first_text()}, nor is any other value of the column, but all must be.")
        if self.first_text:
            raise DataError(
                f"{self.describe_first_text()}, though {self.numbers:,} of the column's {self.present:,} values are. "
                f"Correct the cell, name its text with --missing, or {otherwise}."
            )

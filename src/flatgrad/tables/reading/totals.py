"""Rows that add up other rows. They are no examples, and their large numbers would spoil a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, pairwise

import numpy as np
import polars as pl

from flatgrad.tables.reading.cells import MIXED, Numbers
from flatgrad.tables.reading.frames import RowChunk

TOTAL = r"(grand |sub-?|sous-)?totals?|total général|sum|(zwischen)?summe|(gesamt)?ergebnis|(ins)?gesamt(summe)?|totale|totaal|итого|合计|合計|总计|小计|小計"  # noqa: E501
LABEL = re.compile(rf"(?i)^\s*(?:(?:.{{0,50}}\s)?(?:{TOTAL})|(?:{TOTAL})[ :(].{{0,50}}):?\s*$")
"""Such as "Total", "North total" and "Total for North"."""

_ROWS_JUDGED = 50


class Totals:
    """Finds those of one table. What a pass has found out holds for the next, whatever the size of its chunks.

    Attributes:
        label_columns: The columns whose labels mark subtotals, once the first rows are read.
    """

    def __init__(
        self, chunks: Callable[[int | None], Iterator[RowChunk]], numbers: Callable[[RowChunk, int], Numbers]
    ) -> None:
        self._chunks, self._numbers = chunks, numbers
        self.label_columns: Collection[int] | None = None
        self._ends_on_sums: bool | None = None

    def marked(self, rows: int | None, kept: Collection[int]) -> Iterator[tuple[RowChunk, np.ndarray]]:
        """Each chunk, and which of its rows are totals. The labels in the `kept` columns do not count."""
        for chunk, following in pairwise(chain(self._chunks(rows), [None])):
            assert chunk is not None
            if self.label_columns is None:
                self.label_columns = self._find_label_columns(next(self._chunks(None)) if rows and following else chunk)
            is_total = self._labelled(chunk, kept)
            if following is None and not is_total[-1]:
                if self._ends_on_sums is None:
                    self._ends_on_sums = self._is_last_row_large(chunk) and self._is_last_row_a_sum()
                is_total[-1] = self._ends_on_sums
            yield chunk, is_total

    def _labelled(self, chunk: RowChunk, kept: Collection[int] = ()) -> np.ndarray:
        marks = (_labelled_as_total(chunk, index) for index in self.label_columns or () if index not in kept)
        return np.any([np.zeros(len(chunk.rows), bool), *marks], axis=0)

    def _matrix(self, chunk: RowChunk) -> np.ndarray:
        values = np.column_stack([self._numbers(chunk, index).values for index in range(len(chunk.columns))])
        return np.where(np.isinf(values), np.nan, values)

    def _find_label_columns(self, chunk: RowChunk) -> Collection[int]:
        """A name alone proves nothing, as a brand may be called Total."""
        marks = {i: marked for i in range(len(chunk.columns)) if (marked := _labelled_as_total(chunk, i)).any()}
        if not marks:
            return ()
        is_marked, columns = np.any(list(marks.values()), axis=0), np.nan_to_num(self._matrix(chunk)).T
        return [
            index
            for index, marked in marks.items()
            if _are_plainly_subtotals(chunk.text(index), marked)
            or any(np.mean(list(_are_sums(values, is_marked, marked))) > 0.5 for values in columns)
        ]

    def _is_last_row_large(self, chunk: RowChunk) -> bool:
        """A glance at the last rows spares most tables another pass."""
        is_near = np.arange(len(chunk.rows)) >= len(chunk.rows) - _ROWS_JUDGED
        sizes = np.abs(self._matrix(chunk.filter(is_near & ~self._labelled(chunk) | (chunk.rows == chunk.rows[-1]))))
        return _holds_widely(sizes[-1] > np.nan_to_num(sizes[:-1]).max(axis=0, initial=0), sizes[-1])

    def _is_last_row_a_sum(self) -> bool:
        sums, terms = np.zeros(1), np.zeros(1)
        for chunk in self._chunks(None):
            values = self._matrix(chunk)
            last, parts = values[-1], np.nan_to_num(values[~self._labelled(chunk)])
            sums, terms = sums + parts.sum(axis=0), terms + (parts != 0).sum(axis=0)
        return _holds_widely(np.isclose(last, sums - last, rtol=1e-4, atol=0) & (terms > 4) & (last != 0), last)


def _holds_widely(by_column: np.ndarray, last: np.ndarray) -> bool:
    """In a third of the columns in which the last row has a number, since years and rates are not added up."""
    return bool(by_column.sum() >= max(np.isfinite(last).sum() / 3, 1))


def _labelled_as_total(chunk: RowChunk, index: int) -> np.ndarray:
    if chunk.columns[index].dtype not in (pl.String, MIXED):
        return np.zeros(len(chunk.rows), bool)
    return chunk.text(index).str.contains(LABEL.pattern).fill_null(False).to_numpy()


def _are_plainly_subtotals(cells: pl.Series, marked: np.ndarray) -> bool:
    """Whether they say so, or several each stand once beside their group, as "North total" does."""
    labels, groups = cells.filter(marked).str.strip_chars(), cells.filter(~marked).str.strip_chars().drop_nulls()
    if labels.str.contains(r"(?i)^(.* )?(sub-?|sous-)total|zwischensumme").any():
        return True
    own = labels.str.replace(rf"(?i)^(?:{TOTAL}):? (?:for |of )?| (?:{TOTAL}):?$", "")
    own = own.filter(own.is_in(groups.implode()))
    return own.n_unique() == len(own) > 1


def _are_sums(values: np.ndarray, is_marked: np.ndarray, marked: np.ndarray) -> Iterator[bool]:
    """For the first marked rows, whether each is the sum of the examples between it and another, above or below."""
    parts = np.where(is_marked, 0, values)
    sums, counts = (np.concatenate([[0], np.cumsum(terms)]) for terms in (parts, parts != 0))
    ends = np.concatenate([[0], np.flatnonzero(is_marked), [len(values)]])
    for at in np.flatnonzero(marked)[:_ROWS_JUDGED]:
        runs = ((sums[ends] - sums[at]) * np.sign(ends - at + 0.5))[np.abs(counts[ends] - counts[at]) > 1]
        yield bool(values[at] and np.isclose(runs, values[at], rtol=1e-3, atol=0).any())

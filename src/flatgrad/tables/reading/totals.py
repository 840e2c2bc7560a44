"""Rows that add up other rows. They are no examples, and their large numbers would spoil a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator

import numpy as np
import polars as pl

from flatgrad.tables.reading.cells import MIXED
from flatgrad.tables.reading.frames import RowChunk

TOTAL = r"(grand |sub-?|sous-)?totals?|total général|sum|(zwischen)?summe|(gesamt)?ergebnis|(ins)?gesamt(summe)?|totale|totaal|итого|合计|合計|总计|小计|小計"  # noqa: E501
LABEL = re.compile(rf"(?i)^\s*(?:(?:.{{0,50}}\s)?(?:{TOTAL})|(?:{TOTAL})[ :(].{{0,50}}):?\s*$")
"""Such as "Total", "North total" and "Total for North"."""

_ROWS_JUDGED = 50


def labelled_as_total(chunk: RowChunk, index: int) -> np.ndarray:
    if chunk.columns[index].dtype not in (pl.String, MIXED):
        return np.zeros(len(chunk.rows), bool)
    return chunk.text(index).str.contains(LABEL.pattern).fill_null(False).to_numpy()


def find_label_columns(chunk: RowChunk, numbers: Callable[[int], np.ndarray]) -> Collection[int]:
    """The columns whose labels mark subtotals. A name alone proves nothing, as a brand may be called Total."""
    marks = {i: marked for i in range(len(chunk.columns)) if (marked := labelled_as_total(chunk, i)).any()}
    if not marks:
        return ()
    is_marked = np.any(list(marks.values()), axis=0)
    found = {index for index, marked in marks.items() if _are_plainly_subtotals(chunk.text(index), marked)}
    for index in range(len(chunk.columns)):
        values = np.nan_to_num(numbers(index), posinf=0, neginf=0)
        for label, marked in marks.items():
            if label not in found and np.mean(list(_are_sums(values, is_marked, marked))) > 0.5:
                found.add(label)
    return found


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

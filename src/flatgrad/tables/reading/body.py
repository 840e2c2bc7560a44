"""Tells the examples below a table's header from the titles, repeated headers, totals and notes among them."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from flatgrad.data.notices import has_flags, notify, option, shorten, some_of
from flatgrad.errors import DataError
from flatgrad.tables.reading.cells import fold, looks_like_number
from flatgrad.tables.reading.files import Row
from flatgrad.tables.reading.layout import NOTE, TableRegion, is_empty, is_present
from flatgrad.tables.reading.totals import TOTAL

_SUMMARY = re.compile(rf"(?i)\s*({TOTAL}|average|mean)( ?\(.*\))?:?\s*")
_MOST_HELD_BACK, _REMEMBERED, _MOST_NOTICES = 10_000, 10, 10


def data_rows(title: str, rows: Iterable[Row], layout: TableRegion) -> Iterator[Row]:
    """The rows of data, cut to the table's columns."""
    start, stop = layout.columns.start, layout.columns.stop
    for row in _Body(title, layout).examples(row for row in rows if row.number >= layout.first_row):
        if start == 0 and len(row.cells) == stop:
            yield row
        elif not _fits(row, layout):
            spaces = option("separator", "space" if has_flags() else " ")
            advice = f" If runs of tabs line the columns up, give {spaces}." * ("" in row.cells[start:stop])
            raise DataError(
                f"{title}, row {row.number}: the table has {stop - start} columns, but this row has "
                f"{len(row.cells) - start} fields: {some_of(row.cells, 12)}. Add or remove separators, "
                f"or put quotes around a value that holds one.{advice if len(row.cells) > stop else ''}"
            )
        else:
            yield Row(row.number, row.cells[start:stop])


def _fits(row: Row, layout: TableRegion) -> bool:
    start, stop = layout.columns.start, layout.columns.stop
    return len(row.cells) >= stop and not any(map(str.strip, (*row.cells[:start], *row.cells[stop:])))


class _Body:
    """A row that may be no example is held back, until the next rows show whether it ends a block of the table."""

    def __init__(self, title: str, layout: TableRegion) -> None:
        self.title, self.layout = title, layout
        self._recent: deque[Row] = deque(maxlen=_REMEMBERED)
        self._held: list[Row] = []
        self._gaps: deque[int] = deque(maxlen=_MOST_HELD_BACK)
        self._notes: list[tuple[int, str]] = []
        names = layout.header or []
        can_tell = len(names) > 1 and not all(map(looks_like_number, names))
        self._headers = [names, *layout.subheaders] if can_tell else []

    def examples(self, rows: Iterable[Row]) -> Iterator[Row]:
        start, stop = self.layout.columns.start, self.layout.columns.stop
        last_names, repeats = {header[-1] for header in self._headers if header}, []
        may_be_missing = stop - start == 1  # in a single column, an empty row may be a missing value
        for row in rows:
            cells = row.cells[start:stop]
            if is_empty(row):
                self._gaps.append(row.number)
            elif cells and cells[-1].strip() in last_names and [c.strip("\ufeff ") for c in cells] in self._headers:
                repeats.append(row.number)
                yield from self._release(ends_block=True)
            elif self._recent and len(self._held) < _MOST_HELD_BACK and self._is_doubtful(row):
                self._held.append(row)
            elif not self._recent and self._is_note(row, ends_block=False):
                self._skip(row)
            else:
                if self._held:
                    yield from self._release(ends_block=False)
                if self._gaps and may_be_missing:
                    may_be_missing, first = False, self._gaps[0]
                    notify(f"{self.title}: empty rows are skipped, first row {first}. For a missing value, write NA.")
                self._recent.append(row)
                yield row
        yield from self._release(ends_block=True)
        self._report(repeats)

    def _is_doubtful(self, row: Row) -> bool:
        """Whether it starts with text, and has another form than an example. Most rows are cleared at a glance."""
        for index, cell in enumerate(row.cells):
            if cell.strip():
                if _SUMMARY.fullmatch(cell):
                    return True
                is_odd = len(row.cells) != self.layout.columns.stop or not row.cells[-1].strip()
                return (is_odd or index > 0 or index in self.layout.numeric) and not _is_plainly_a_number(cell)
        return False

    def _release(self, *, ends_block: bool) -> Iterator[Row]:
        """Totals and the vaguer notes are skipped only where no example follows them."""
        held, self._held = self._held, []
        end = len(held)
        while ends_block and end and self._is_note(held[end - 1], ends_block=True):
            end -= 1
        for index, row in enumerate(held):
            if index >= end or self._is_note(row, ends_block=False):
                self._skip(row)
            else:
                self._recent.append(row)
                yield row

    def _is_note(self, row: Row, *, ends_block: bool) -> bool:
        layout = self.layout
        filled = [(index, cell.strip()) for index, cell in enumerate(row.cells) if cell.strip()]
        words = [(index, cell) for index, cell in filled if is_present(cell) and not looks_like_number(cell)]
        if not words or words[0] != filled[0] or any(self._is_known(cell) for _, cell in words):
            return False
        (index, text), is_alone = words[0], len(filled) == 1
        if len(words) == 1 and _SUMMARY.fullmatch(text):
            return ends_block
        reads_as_note = NOTE.match(text if _fits(row, layout) else " ".join(cell for _, cell in filled)) is not None
        reads_as_note = (reads_as_note and index not in layout.prose) or (ends_block and self._is_set_apart(row))
        if not _fits(row, layout):
            has_numbers = len(words) < len(filled)
            is_cut_short = has_numbers and not (ends_block and (NOTE.match(text) or self._is_set_apart(row)))
            return (reads_as_note and not is_cut_short) or (is_alone and len(layout.columns) > 2)
        if len(layout.columns) == 1:
            return False
        if index in layout.numeric:
            return is_alone or (reads_as_note and len(words) == len(filled))
        return is_alone and ends_block and reads_as_note and len(layout.columns) > 2

    def _is_known(self, text: str) -> bool:
        return fold(text) in self.layout.categories or any(text in row.cells for row in self._recent)

    def _is_set_apart(self, row: Row) -> bool:
        """Whether an empty row comes before it, and none between the last examples."""
        if not self._recent:
            return False
        gaps = list(takewhile(lambda gap: gap > self._recent[0].number, reversed(self._gaps)))
        return bool(gaps) and self._recent[-1].number < gaps[-1] < row.number

    def _skip(self, row: Row) -> None:
        self._notes.append((row.number, next(filter(None, map(str.strip, row.cells)))))

    def _report(self, repeats: Sequence[int]) -> None:
        if repeats:
            notify(f"{self.title}: row {some_of(repeats)} is skipped, as it repeats the header.")
        for number, text in self._notes[:_MOST_NOTICES]:
            notify(f"{self.title}: row {number} is skipped, as it is a title, a total or a note ({shorten(text)}).")
        if others := [number for number, _ in self._notes[_MOST_NOTICES:]]:
            notify(f"{self.title}: so is row {some_of(others)}.")


def _is_plainly_a_number(cell: str) -> bool:
    return cell[-1].isdigit() and cell[0].isdigit() and " " not in cell

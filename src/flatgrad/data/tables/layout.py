"""Finds the table among the rows of a file: below titles, above totals, and between empty columns."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from flatgrad.data.notices import notify, shorten, some_of
from flatgrad.data.tables.cells import MISSING, fold, looks_like_number
from flatgrad.data.tables.files import Row
from flatgrad.errors import ConfigurationError, DataError

_HEADER_WITHIN = 50
_FOOTER_WITHIN = 10
_TOTALS = r"(grand |sub-?)?totals?|total général|sum|summe|gesamt(summe|ergebnis)?|totale|totaal|итого|合计|合計|总计"
_SUMMARY = re.compile(rf"(?i)({_TOTALS}|average|mean)( ?\(.*\))?")
_NOTE = re.compile(r"[^\w]|.*: |(\S+ ){3}")  # "* estimated", "Source: ours", or a sentence


@dataclass(frozen=True)
class Layout:
    """Where a table lies.

    Attributes:
        header: The name above each column, "" where there is none, or None for a table without a header.
        first_row: The number of the first row of data.
        columns: The fields of a row that belong to the table.
    """

    header: list[str] | None
    first_row: int
    columns: range


def is_empty(row: Row) -> bool:
    return not any(map(str.strip, row.cells))


def find_layout(title: str, head: Sequence[Row], header_row: int | None, expected: Iterable[str]) -> Layout:
    """The layout from the first rows that are not empty. `expected` names columns that the table probably has."""
    rows = [Row(number, [cell.strip() for cell in cells]) for number, cells in head]
    if not rows:
        raise DataError(f"{title} is empty. Export or copy it again.")
    shape = _Shape(rows)
    if header_row is None:
        header = shape.find_header({fold(name) for name in expected if not looks_like_number(name)})
    else:
        header = next((row for row in rows if row.number == header_row), None)
        if header is None and header_row:
            raise ConfigurationError(f"{title} has no column names in row {header_row}. Check --header-row.")

    start = header or (rows[0] if header_row == 0 else shape.first_data_row or rows[0])
    if header_row is None and (above := [row.number for row in rows if row.number < start.number]):
        notify(f"{title}: the table starts at row {start.number}, so the text in row {some_of(above)} is skipped.")
    if header_row is None and header is None:
        notify(f"{title} seems to have no header, so row {start.number} is data. If not, give --header-row.")
    body = [row for row in rows if row.number >= start.number + (header is not None)]
    if not body:
        raise DataError(f"{title} has column names, but no rows of data. Export it again.")
    if header and len(body) > 2 and shape.holds_units(body[0]):
        notify(f"{title}: row {body[0].number} is skipped, as it holds units or notes, and no numbers.")
        body = body[1:]
    used = [index for row in (start, *body) for index, cell in enumerate(row.cells[: len(start.cells)]) if cell]
    columns = range(min(used), max(used) + 1)
    return Layout(header and list(header.cells[columns.start : columns.stop]), body[0].number, columns)


class _Shape:
    """What the rows of data look like, judging by the later of the first rows."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.top, later = rows[:_HEADER_WITHIN], rows[len(rows) // 2 :][-50:]
        filled = Counter(index for row in later for index, cell in enumerate(row.cells) if _is_present(cell))
        numbers = Counter(index for row in later for index, cell in enumerate(row.cells) if looks_like_number(cell))
        self.width = len(filled)
        self._words = Counter(entry for row in rows for entry in _words_of(row))
        self.numeric = {index for index, count in numbers.items() if count > filled[index] / 2}
        self.first_data_row = next((row for row in self.top if self._is_data(row)), None)

    def _is_wide(self, row: Row) -> bool:
        return sum(map(bool, row.cells)) > self.width / 2

    def _in_numeric_columns(self, row: Row) -> list[str]:
        return [cell for index, cell in enumerate(row.cells) if index in self.numeric]

    def _is_data(self, row: Row) -> bool:
        cells = [cell for cell in self._in_numeric_columns(row) if _is_present(cell)]
        return self._is_wide(row) and sum(map(looks_like_number, cells)) > len(cells) / 2

    def _recurs(self, row: Row) -> bool:
        """Whether most of the row's text is found again in the same columns, as categories are and names are not."""
        words = [entry for entry in _words_of(row) if entry[0] not in self.numeric]
        return sum(self._words[entry] > 1 for entry in words) > len(words) / 2

    def holds_units(self, row: Row) -> bool:
        cells = [] if self._recurs(row) else self._in_numeric_columns(row)
        names_something = any(index not in self.numeric for index, _ in _words_of(row))
        is_dirty_example = names_something and len(set(filter(_is_present, cells))) == 1
        return (
            not is_dirty_example
            and any(map(_is_present, cells))
            and not any(re.search(r"(?<![^\W_])\d", cell) for cell in cells)
        )

    def find_header(self, expected: set[str]) -> Row | None:
        """The row with the most expected names, or else the one with the most names above the data."""
        wide = [row for row in self.top if self._is_wide(row)] or list(self.top)

        def rank(row: Row) -> tuple[int, int]:
            names = set(map(fold, filter(None, row.cells)))
            return len(names & expected), len(names)

        if rank(best := max(wide, key=rank))[0]:
            return best
        if self.first_data_row is None:
            first = max(wide[:5], key=lambda row: sum(map(bool, row.cells)))
            return None if self._recurs(first) else first
        if _counts_columns(self.first_data_row):
            return self.first_data_row
        for row in [row for row in self.top if row.number < self.first_data_row.number][-1:]:
            if rank(row)[0]:  # most of its names are blank
                return row
        above = [row for row in wide if row.number < self.first_data_row.number]
        return max(
            (row for row in above if any(map(_is_present, self._in_numeric_columns(row)))), key=rank, default=None
        )


def _words_of(row: Row) -> list[tuple[int, str]]:
    return [(index, cell) for index, cell in enumerate(row.cells) if cell[:1].isalpha() and _is_present(cell)]


def _is_present(cell: str) -> bool:
    return cell.lower() not in MISSING


def _counts_columns(row: Row) -> bool:
    """Whether this is 0, 1, 2, ..., the header that pandas writes for an array."""
    numbers = [cell for cell in row.cells if looks_like_number(cell)]
    return len(numbers) > 3 and numbers == [str(index) for index in range(len(numbers))]


def data_rows(title: str, rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    """The rows of data, cut to the table's columns."""
    start, stop = layout.columns.start, layout.columns.stop
    body = _without_empty_rows(title, (row for row in rows if row.number >= layout.first_row), layout)
    for row in _without_footer(title, _without_repeated_header(title, body, layout), layout):
        if start == 0 and len(row.cells) == stop:
            yield row
        elif len(row.cells) < stop or any(map(str.strip, (*row.cells[:start], *row.cells[stop:]))):
            raise DataError(
                f"{title}, row {row.number}: the table has {stop - start} columns, but this row has "
                f"{len(row.cells) - start} fields: {some_of(row.cells, 12)}. Add or remove separators, "
                "or put quotes around a value that holds one."
            )
        else:
            yield Row(row.number, row.cells[start:stop])


def _without_empty_rows(title: str, rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    """In a table of one column, an empty row between others may be a missing value, so that is pointed out."""
    first_empty, is_told = 0, len(layout.columns) > 1
    for row in rows:
        if is_empty(row):
            first_empty = first_empty or row.number
            continue
        if first_empty and not is_told:
            notify(f"{title}: empty rows are skipped, first row {first_empty}. For a missing value, write NA.")
            is_told = True
        yield row


def _without_repeated_header(title: str, rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    """Files that were joined end to end repeat their header."""
    header, (start, stop) = layout.header or [], (layout.columns.start, layout.columns.stop)
    can_tell = len(header) > 1 and not all(map(looks_like_number, header))
    repeats = []
    for row in rows:
        cells = row.cells[start:stop]
        if (
            can_tell
            and cells
            and cells[-1].strip() == header[-1]
            and [cell.strip("\ufeff ") for cell in cells] == header
        ):
            repeats.append(row.number)
        else:
            yield row
    if repeats:
        notify(f"{title}: row {some_of(repeats)} is skipped, as it repeats the header.")


def _without_footer(title: str, rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    last: deque[Row] = deque()
    for row in rows:
        last.append(row)
        if len(last) > _FOOTER_WITHIN:
            yield last.popleft()
    while len(last) > 1 and (label := _footer_label(last, layout)):
        notify(f"{title}: row {last.pop().number} is skipped, as it is a total or a note ({shorten(label)}).")
    yield from last


def _footer_label(rows: Sequence[Row], layout: Layout) -> str | None:
    """The text that marks the last row as a total or a footnote."""
    *others, row = rows
    filled = [cell.strip() for cell in row.cells if cell.strip()]
    words = [cell for cell in filled if not looks_like_number(cell) and _is_present(cell)]
    if not words or words[0] != filled[0] or any(words[0] in other.cells for other in others):
        return None
    is_total = len(words) == 1 and _SUMMARY.fullmatch(words[0].rstrip(":"))
    return words[0] if is_total or _is_note(row, others, layout) else None


def _is_note(row: Row, others: Sequence[Row], layout: Layout) -> bool:
    """Whether a row that starts with text is a note, and not an example that lacks most of its values."""
    (index, text), *rest = ((index, cell.strip()) for index, cell in enumerate(row.cells) if cell.strip())
    is_set_apart = sum(below.number > above.number + 1 for above, below in pairwise([*others, row])) == 1
    reads_as_note = is_set_apart or _NOTE.match(text) is not None
    if len(row.cells) < layout.columns.stop:
        return reads_as_note or (not rest and len(layout.columns) > 2)
    is_below_numbers = any(looks_like_number(other.cells[index].strip()) for other in others if other.cells[index:])
    return not rest and len(layout.columns) > 2 and (reads_as_note or is_below_numbers)

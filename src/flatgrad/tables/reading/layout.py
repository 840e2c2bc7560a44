"""Finds the table among the rows of a file: below titles and between empty columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from flatgrad.data.notices import notify, option, some_of
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.tables.reading.cells import MISSING, fold, looks_like_number
from flatgrad.tables.reading.files import Row
from flatgrad.tables.reading.headers import joined_names

NOTE = re.compile(r"[^\w]|.*: |(\S+ ){3}")
"""How a note starts: "* estimated", "Source: ours", or a sentence."""

_YEAR = re.compile(r"(1[89]|20)\d\d(\.0)?")
_ROWS_JUDGED, _MOST_LEVELS = 50, 4


@dataclass(frozen=True)
class TableRegion:
    """Where a table lies.

    Attributes:
        header: The name above each column, "" where there is none, or None for a table without a header.
        names: The same, completed from the other rows of the header.
        first_row: The number of the first row of data.
        columns: The fields of a row that belong to the table.
        subheaders: The rows of units or second names below the header.
        numeric, prose: The fields that hold numbers, and those that hold text which reads like notes.
        categories: Values that a model knows, folded. A row with one of them is an example.
    """

    header: list[str] | None
    names: list[str] | None
    first_row: int
    columns: range
    subheaders: list[list[str]]
    numeric: Collection[int]
    prose: Collection[int]
    categories: Collection[str]


def is_empty(row: Row) -> bool:
    return not any(map(str.strip, row.cells))


def is_present(cell: str) -> bool:
    return cell.lower() not in MISSING


def find_layout(
    title: str, head: Sequence[Row], header_row: int | None, expected: Iterable[str], categories: Collection[str]
) -> TableRegion:
    """The layout from the first rows that are not empty. `expected` names columns that the table probably has."""
    rows = [Row(number, [cell.strip() for cell in cells]) for number, cells in head]
    if not rows:
        raise DataError(f"{title} is empty. Export or copy it again.")
    shape, names = _Shape(rows, categories), set(map(fold, expected))
    if header_row is None:
        header = shape.find_header(names)
        if header and not shape.numeric and shape.width > 1 and names.isdisjoint(map(fold, header.cells)):
            advice = f"If it is data, give {option('header_row', 0)}."
            notify(f"{title}: row {header.number} is taken for the header. {advice}")
    else:
        header = next((row for row in rows if row.number == header_row), None)
        if header is None and header_row:
            raise ConfigurationError(f"{title} has no column names in row {header_row}. Check {option('header_row')}.")

    start = header or (rows[0] if header_row == 0 else shape.first_data_row or shape.wide[0])
    if header_row is None and (above := [row.number for row in rows if row.number < start.number]):
        notify(f"{title}: the table starts at row {start.number}, so the text in row {some_of(above)} is skipped.")
    if header_row is None and header is None:
        notify(f"{title} seems to have no header, so row {start.number} is data. If not, give {option('header_row')}.")
    body = [row for row in rows if row.number >= start.number + (header is not None)]
    if not body:
        raise DataError(f"{title} has column names, but no rows of data. Export it again.")
    below = list(takewhile(shape.is_subheader, body[:-2])) if header else []
    index_name = shape.index_name(header, below, body[len(below) : -2]) if header else ""
    below = body[: len(below) + bool(index_name)]
    if below:
        skipped = some_of([row.number for row in below])
        notify(f"{title}: row {skipped} is skipped, as it holds units, notes or further names, and no example.")
    body = body[len(below) :]
    used = [index for row in (start, *body) for index, cell in enumerate(row.cells[: len(start.cells)]) if cell]
    columns = range(min(used), max(used) + 1)
    names_row, *subheaders = (list(row.cells[columns.start : columns.stop]) for row in (start, *below))
    full = None
    if header:
        levels = [list(row.cells[columns.start : columns.stop]) for row in shape.groups_above(header)]
        whole = [row for row in subheaders if len(row) == len(names_row)]
        full = joined_names(names_row, levels, whole, names)
        if index_name and fold(names_row[0] or "column 1") not in names:
            full[0] = index_name
        if changed := [new for new, old in zip(full, names_row, strict=True) if new != old]:
            notify(f"{title}: the rows of the header together give the names {some_of(changed)}.")
    return TableRegion(
        header and names_row, full, body[0].number, columns, subheaders, shape.numeric, shape.prose, categories
    )


def _typical(rows: Sequence[Row]) -> list[Row]:
    """Some rows that are data for certain: the later ones of the length that holds the most, numbers above all."""
    groups: dict[tuple[int, bool], list[Row]] = defaultdict(list)
    for row in rows:
        groups[len(row.cells), sum(map(bool, row.cells)) > 1].append(row)

    def content(group: list[Row]) -> float:
        cells = [cell for cell in group[len(group) // 2].cells if cell]
        return len(group) * (len(cells) ** 2 + 20 * sum(map(looks_like_number, cells))) if group[1:] else 0

    best = max(groups.values(), key=content)
    best = best if best[1:] else list(rows)
    return best[len(best) // 2 :][-_ROWS_JUDGED:]


class _Shape:
    """What the rows of data look like.

    Attributes:
        wide: The rows that fill most columns, as titles do not.
    """

    def __init__(self, rows: Sequence[Row], categories: Collection[str]) -> None:
        self.rows, self._later, self._categories = rows, _typical(rows), categories
        cells = [(index, cell) for row in self._later for index, cell in enumerate(row.cells) if is_present(cell)]
        filled = Counter(index for index, _ in cells)
        numbers = Counter(index for index, cell in cells if looks_like_number(cell))
        notes = Counter(index for index, cell in cells if NOTE.match(cell) and not looks_like_number(cell))
        self.width = len(filled)
        self.numeric = {index for index, count in numbers.items() if count > filled[index] / 2}
        self.prose = {index for index, count in notes.items() if count > filled[index] / 4} - self.numeric
        self._words = Counter(entry for row in rows for entry in enumerate(row.cells))
        distinct = Counter(index for index, _ in set(cells))
        self._repeating = {index for index in filled if distinct[index] <= filled[index] / 3} - self.numeric
        self._length = len(self._later[-1].cells)
        self.wide = [row for row in rows if self._is_wide(row)] or list(rows)
        self.first_data_row = next(filter(self._is_data, self._fitting(self.wide)), None)

    def _is_wide(self, row: Row) -> bool:
        return sum(map(bool, row.cells)) > self.width / 2

    def _fitting(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Without the sentences that the separator cuts into another number of fields, unless no other row is left."""
        return [row for row in rows if len(row.cells) == self._length or not NOTE.match(" ".join(row.cells))] or rows

    def _in_numeric_columns(self, row: Row) -> list[str]:
        return [cell for index, cell in enumerate(row.cells) if index in self.numeric and is_present(cell)]

    def _is_data(self, row: Row) -> bool:
        cells = self._in_numeric_columns(row)
        return self._is_wide(row) and sum(map(looks_like_number, cells)) > len(cells) / 2

    def _text_of(self, row: Row) -> list[tuple[int, str]]:
        return [(index, cell) for index, cell in enumerate(row.cells) if index not in self.numeric and is_present(cell)]

    def _recurs(self, row: Row) -> bool:
        """Whether most of the row's text is found again in the same columns, as categories are and names are not."""
        words = self._text_of(row)
        return sum(self._words[entry] > 1 or fold(entry[1]) in self._categories for entry in words) > len(words) / 2

    def is_subheader(self, row: Row) -> bool:
        """Whether a row below the header holds units, or second names as in the export of a survey."""
        cells, words = self._in_numeric_columns(row), self._text_of(row)
        if any(map(looks_like_number, cells)) or (self._recurs(row) and len(set(cells)) < 2):
            return False
        labels = [entry for entry in words if entry[0] in self._repeating]
        is_new = all(self._words[entry] == 1 and fold(entry[1]) not in self._categories for entry in labels)
        if is_new and len(labels) > 1 and len({cell for _, cell in labels}) < len(labels):
            return True
        if len(set(cells)) > 1:
            return not all(re.match(r"\W*\d", cell) for cell in cells)
        if not cells or re.search(r"(?<![^\W_])\d", cells[0]):
            return False
        # One unit for all columns, beside a label such as "Time": in a row of data, its cells would have their like.
        is_single = all(self._words[entry] == 1 for entry in enumerate(row.cells) if is_present(entry[1]))
        return not words or (len(cells) > 1 and is_single and not any(re.search(r"\d", cell) for _, cell in words))

    def groups_above(self, header: Row) -> list[Row]:
        """The rows right above the header that are as long as it is, nearest first."""
        by_number = {row.number: row for row in self.rows}
        above = (by_number.get(header.number - distance) for distance in range(1, _MOST_LEVELS))
        return [row for row in takewhile(lambda row: row and len(row.cells) == len(header.cells), above) if row]

    def index_name(self, header: Row, below: Sequence[Row], body: Sequence[Row]) -> str:
        """Under several levels of names, pandas gives the name of its index a row of its own."""
        levels = [*self.groups_above(header)[:1], *below]
        if not (body and levels and all(all(row.cells[1:]) for row in (header, *levels))) or len(header.cells) < 3:
            return ""
        name, *others = body[0].cells
        is_label = not re.search(r"\d", name) and self._words[0, name] == 1 and fold(name) not in self._categories
        return name if is_label and not any(others) else ""

    def _names_years(self, row: Row, expected: set[str]) -> bool:
        """Whether the row's numbers are years in their order, above numbers of another kind."""
        years = list(filter(looks_like_number, self._in_numeric_columns(row)))
        if not all(map(_YEAR.fullmatch, years)) or len({a < b for a, b in pairwise(years) if a != b}) > 1:
            return False
        places = [index for index, cell in enumerate(row.cells) if cell in years]
        below = [cell for other in self._later if other is not row for i in places for cell in other.cells[i : i + 1]]
        is_told = len(set(years)) > 1 or not expected.isdisjoint(years)
        return is_told and sum(bool(_YEAR.fullmatch(cell)) for cell in below) < len(below) / 4

    def find_header(self, expected: set[str]) -> Row | None:
        """The row with the most expected names, or else the one with the most names above the data."""
        words = {name for name in expected if not looks_like_number(name)}
        first = self.first_data_row
        end = first.number if first else 0
        fitting = self._fitting(self.wide)
        top = [row for row in fitting if row.number < end] + [row for row in fitting if row.number >= end][
            :_ROWS_JUDGED
        ]

        def rank(row: Row) -> tuple[int, int]:
            names = set(map(fold, filter(None, row.cells)))
            return len(names & words), len(names)

        if rank(best := max(top, key=rank))[0]:
            return best
        if first is None:
            best = max(top[:5], key=lambda row: sum(map(bool, row.cells)))
            return None if self._recurs(best) else best
        if _counts_columns(first) or self._names_years(first, expected):
            return first
        for row in [row for row in self.rows if row.number < end][-1:]:
            if rank(row)[0]:  # most of its names are blank
                return row
        return max((row for row in top if row.number < end and self._in_numeric_columns(row)), key=rank, default=None)


def _counts_columns(row: Row) -> bool:
    """Whether this is 0, 1, 2, ..., the header that pandas writes for an array."""
    numbers = [cell for cell in row.cells if looks_like_number(cell)]
    return len(numbers) > 3 and numbers == [str(index) for index in range(len(numbers))]

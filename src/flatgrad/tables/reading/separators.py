"""What separates the fields of a text file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from flatgrad.tables.reading.cells import fold

BLANKS = " "
"""As a separator, a space stands for any run of spaces and tabs."""

_SEPARATORS = "\t;|,"  # the comma loses a tie, as it may be a decimal mark
_NONE = "\x1f"
"""For a single column: a control character that no text holds."""
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_ONE_VALUE = re.compile(r"[-+]?\d{1,3}( \d{3})+([.,]\d+)?|\d\d? [^\W\d]+\.? \d{4}")  # "1 200", "3 May 2024"


def split(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    """A `csv.reader` of the lines."""
    if separator == BLANKS:  # NumPy puts "# " in front of the names
        lines = (line.replace("\t", " ").strip().removeprefix("# ") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def find_separator(lines: Sequence[str], expected: Collection[str] = ()) -> str:
    """The one that cuts most lines into the same number of fields. Spaces are in all text, so they must show more."""
    if _is_one_column(lines, set(map(fold, expected))):
        return _NONE
    even = {separator: _even_rows(lines, separator) for separator in (*_SEPARATORS, BLANKS)}
    best = max(_SEPARATORS, key=lambda mark: (len(even[mark]), bool(even[mark]) and not _has_quotes(even[mark])))
    marked, aligned = even[best], even[BLANKS]
    if len(marked) > len(aligned) / 2:
        crowded = sum(any(map(_holds_several_numbers, row)) for row in marked)
        return BLANKS if best == "\t" and min(crowded, len(aligned)) > 0.8 * len(marked) else best
    filled = [line for line in lines if line.strip()]
    with_numbers = [row for row in aligned if any(map(_NUMBER.fullmatch, row)) and not _ONE_VALUE.match(" ".join(row))]
    if len(with_numbers) < max(sum(bool(re.search(r"\d", line)) for line in filled) / 2, 1):
        return best
    # "Room 5" and "5 kg" are one value each, unless the first line has as many words.
    is_table = len(filled[0].split()) == len(aligned[0]) or sum(map(bool, map(_NUMBER.fullmatch, with_numbers[-1]))) > 1
    return BLANKS if is_table else best


def _is_one_column(lines: Sequence[str], expected: Collection[str]) -> bool:
    """Whether the first line is one expected name, and no title above a header that has several fields."""
    first, *others = [line for line in lines if line.strip()][:20] or [""]
    if fold(first.strip().strip('"')) not in expected:
        return False
    rows = (re.split(f"[{_SEPARATORS}]", line) for line in others)
    headers = [row for row in rows if len(row) > 1] + [row for row in map(str.split, others[:1]) if len(row) > 1]
    counts = (sum(fold(cell.strip().strip('"')) in expected for cell in row) for row in headers)
    return max(counts, default=0) < min(len(expected), 2)


def _even_rows(lines: Sequence[str], separator: str) -> list[list[str]]:
    """The rows that have the most common number of fields, if that is more than one."""
    try:
        rows = [row for row in split(lines, separator) if len(row) > 1]
    except csv.Error:
        return []
    width = next((width for width, _ in Counter(map(len, rows)).most_common(1)), 0)
    return [row for row in rows if len(row) == width]


def _has_quotes(rows: Iterable[Sequence[str]]) -> bool:
    return any('"' in cell for row in rows for cell in row)


def _holds_several_numbers(cell: str) -> bool:
    words = cell.split()
    return len(words) > 1 and all(map(_NUMBER.fullmatch, words)) and not _ONE_VALUE.fullmatch(cell.strip())

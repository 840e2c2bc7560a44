"""The places of the cells in xlsx and ods files. Readers ignore the prefixes of names, and so does this."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from xml.parsers import expat
from zipfile import ZipFile

from flatgrad.tables.reading.workbooks.strays import FAR_COLUMNS, FAR_ROWS, Cells

ODS_CONTENT = "content.xml"
Attributes = dict[str, str]

_CELL_TAG = re.compile(rb"[<:]c[\s/>]")
_USUAL_CELL = re.compile(rb'<c r="([A-Z]{1,3})\d{1,7}"(?: (?:s|t|cm|vm)="\w+")* ?/?>')
_ROW_OF_CELL = re.compile(rb'<c r="[A-Z]+(\d+)')
_INDEX = re.compile(rb"<[^>]*>(\d{1,10})<")
_TEXT_TAG = re.compile(rb"[<:]si[\s/>]")
_REFERENCE = re.compile(r"([A-Za-z]{1,6})(\d+)")
_CELL = re.compile(rb"<([^\s/>]+).*?</\1\s*>", re.DOTALL)
_START_TAG = re.compile(rb"""<([^\s/>]+)(?:[^>"']|"[^"]*"|'[^']*')*>""")
_PLACING = re.compile(rb"""\s(?:r|table:number-columns-repeated)\s*=\s*["']\w+["']""")


def _visit(xml: bytes, start: Callable[[str, Attributes, int], None]) -> None:
    """Call `start` with each element's name, attributes and offset."""

    def refuse(*_: object) -> None:
        raise ValueError("its XML declares a document type")

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = refuse
    parser.StartElementHandler = lambda tag, named: start(tag.rpartition(":")[2], named, parser.CurrentByteIndex)
    parser.Parse(xml, True)


def _elements(xml: bytes, wanted: str) -> list[Attributes]:
    found = []

    def start(tag: str, named: Attributes, offset: int) -> None:
        if tag == wanted:
            found.append({key.rpartition(":")[2]: value for key, value in named.items()})

    _visit(xml, start)
    return found


def entry_named(archive: ZipFile, ending: str) -> str | None:
    """The names in a workbook's zip have any case, and either kind of slash."""
    endings = ending.lower().lstrip("/"), "/" + ending.lower().lstrip("/")
    names = {name: name.replace("\\", "/").lower() for name in archive.namelist()}
    return min(
        (n for n, usual in names.items() if usual == endings[0] or usual.endswith(endings[1])), key=len, default=None
    )


def parts_by_id(archive: ZipFile, workbook: str) -> dict[str, str]:
    """The entries that the part `workbook` refers to."""
    folder, _, name = workbook.replace("\\", "/").lower().rpartition("/")
    entries = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
    parts = {}
    for link in _elements(archive.read(entries[f"{folder}/_rels/{name}.rels".lstrip("/")]), "Relationship"):
        target = link["Target"].lower().lstrip("/")
        if part := entries.get(f"{folder}/{target}", entries.get(target)):
            parts[link["Id"]] = part
    return parts


def xlsx_sheets(archive: ZipFile, workbook: str) -> Iterator[tuple[str, str]]:
    """The name and the part of each sheet."""
    parts = parts_by_id(archive, workbook)
    for sheet in _elements(archive.read(workbook), "sheet"):
        if sheet.get("id") in parts:
            yield sheet["name"], parts[sheet["id"]]


def xlsx_text_lengths(xml: bytes) -> list[int]:
    """Those of the shared texts, with their markup."""
    return list(map(len, _TEXT_TAG.split(xml)[1:]))


@lru_cache(maxsize=1 << 14)
def _column(letters: str) -> int:
    return reduce(lambda number, letter: number * 26 + ord(letter) - ord("A") + 1, letters.upper(), 0) - 1


def is_compact(xml: bytes, most_cells: int) -> bool:
    """Whether an xlsx sheet is plainly without wide gaps. This is far quicker than parsing it."""
    letters = _USUAL_CELL.findall(xml)
    if not 0 < len(letters) <= most_cells or len(letters) != len(_CELL_TAG.findall(xml)):
        return False
    columns, rows = {_column(name.decode()) for name in set(letters)}, set(map(int, set(_ROW_OF_CELL.findall(xml))))
    height, width = max(rows), max(columns) + 1
    return height - len(rows) < FAR_ROWS and width - len(columns) < FAR_COLUMNS and height * width <= 4 * len(letters)


def xlsx_cells(xml: bytes, cells: Cells) -> Cells:
    row = next_row = column = 0
    unfilled: tuple[int, int, int] | None = None
    is_shared = False

    def start(tag: str, named: Attributes, offset: int) -> None:
        nonlocal row, next_row, column, unfilled, is_shared
        if tag == "c":
            is_shared = named.get("t") == "s"
            if "r" not in named:
                unfilled = row, column, offset
            elif place := _REFERENCE.fullmatch(named["r"]):
                unfilled = int(place[2]) - 1, _column(place[1]), offset
            else:
                raise ValueError(f"{named['r']!r:.20} is not the name of a cell")
            column = unfilled[1] + 1
        elif tag in ("v", "is") and unfilled:
            cells.add(*unfilled)
            unfilled = None
            if is_shared:
                cells.shared.append(int(index[1]) if (index := _INDEX.match(xml, offset)) else -1)
        elif tag == "row":
            row = int(named["r"]) - 1 if "r" in named else next_row
            next_row, column = row + 1, 0

    _visit(xml, start)
    return cells


def ods_cells(xml: bytes) -> list[Cells]:
    sheets: list[Cells] = []
    row = height = column = copies = last = 0

    def start(tag: str, named: Attributes, offset: int) -> None:
        nonlocal row, height, column, copies, last
        if copies:
            sheets[-1].characters += copies * (offset - last + max(int(named.get("text:c", 0)), 0))
        last, copies = offset, 0 if "table" in tag else copies
        if tag in ("table-cell", "covered-table-cell"):
            width = max(int(named.get("table:number-columns-repeated", 1)), 1)
            if any(key.endswith(("value", "value-type", "formula")) for key in named):
                sheets[-1].add(row, column, offset, height, width)
                copies = height * width
            column += width
        elif tag == "table-row":
            row, height, column = row + height, max(int(named.get("table:number-rows-repeated", 1)), 1), 0
        elif tag == "table":
            sheets.append(Cells(named.get("table:name", "")))
            row = height = column = 0

    _visit(xml, start)
    start("end of table", {}, len(xml))
    return sheets


def without_cells(xml: bytes, offsets: list[int]) -> bytes:
    """The cells that start there are emptied. They stay, as the places of their neighbours may count on them."""
    pieces, done = [], 0
    for offset in sorted(offsets):
        tag = _START_TAG.match(xml, offset)
        whole = tag if not tag or tag[0].endswith(b"/>") else _CELL.match(xml, offset)
        if not (tag and whole) or offset < done:
            raise ValueError("its cells are not in UTF-8, or lie inside each other")
        pieces += [xml[done:offset], b"<", tag[1], *_PLACING.findall(tag[0]), b"/>"]
        done = whole.end()
    return b"".join([*pieces, xml[done:]])

"""Makes a workbook safe to read.

fastexcel allocates the whole rectangle around a sheet's cells, and aborts the process if it cannot. So it gets a copy
without the stray cells, and only if the rest is within the limits.
"""

import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

import olefile

from flatgrad.core.limits import Limits
from flatgrad.data.packed import check_zip
from flatgrad.tables.reading.cells import NEWER_SHEET_ERRORS
from flatgrad.tables.reading.workbooks import binary_sheets, xml_sheets
from flatgrad.tables.reading.workbooks.strays import Cells, cell_name, find_strays, span

_NEWER_ERROR = re.compile(f">(?:{'|'.join(NEWER_SHEET_ERRORS)})<".encode())
"""One such cell, on any sheet, would make fastexcel refuse the workbook."""


class VettedCopy:
    """A workbook's kind is told by its content, as fastexcel does with bytes.

    Attributes:
        strays: By sheet, the names of the cells that `content` lacks.
    """

    def __init__(self, path: Path, limits: Limits) -> None:
        self.path, self.limits = path, limits
        self.strays: dict[str, list[str]] = {}
        self._spanned = self._filled = self._characters = 0
        self._text_lengths: list[int] = []
        original = path.read_bytes()
        self.content = self._of_xls(original) if original.startswith(olefile.MAGIC) else self._of_zip(original)

    def _of_xls(self, original: bytes) -> bytes:
        with olefile.OleFileIO(copy := io.BytesIO(original), write_mode=True) as container:
            if not (names := [name for name in ("Workbook", "Book") if container.exists(name)]):
                raise ValueError("it holds no sheets that can be read")
            if container.get_size(names[0]) > len(original):
                raise ValueError("it is cut short")
            stream = bytearray(container.openstream(names[0]).read())
            self._text_lengths = binary_sheets.xls_text_lengths(stream)
            sheets = binary_sheets.xls_cells(stream)
            container.write_stream(names[0], self._cleared(bytes(stream), sheets, binary_sheets.xls_without_cells))
            return copy.getvalue()

    def _of_zip(self, original: bytes) -> bytes:
        with zipfile.ZipFile(io.BytesIO(original)) as archive:
            check_zip(archive, self.path, self.limits)
            parts = self._sheet_parts(archive)
            # Writing every entry anew also holds it to the size that it declares.
            with zipfile.ZipFile(copy := io.BytesIO(), "w") as written:
                for name in dict.fromkeys(archive.namelist()):
                    written.writestr(name, parts.pop(name) if name in parts else archive.read(name))
        return copy.getvalue()

    def _sheet_parts(self, archive: zipfile.ZipFile) -> dict[str, bytes]:
        kinds = ("workbook.xml", "workbook.bin", xml_sheets.ODS_CONTENT)
        xlsx, xlsb, ods = (xml_sheets.entry_named(archive, name) for name in kinds)
        parts: dict[str, bytes] = {}

        def read(part: str) -> bytes:
            if part in parts:
                raise ValueError("its sheets overlap")
            return archive.read(part)

        if not (xlsx or xlsb or ods):
            raise ValueError("it holds no sheets")
        if texts := xml_sheets.entry_named(archive, "sharedStrings.bin" if xlsb else "sharedStrings.xml"):
            measure = binary_sheets.xlsb_text_lengths if xlsb else xml_sheets.xlsx_text_lengths
            self._text_lengths = measure(archive.read(texts))
        # So many cells are within the limits even if each shows the longest text.
        allowed = max(self.limits.unpacked_bytes, self.limits.compression_ratio * self.path.stat().st_size)
        sheets = list(xml_sheets.xlsx_sheets(archive, xlsx)) if xlsx else []
        most_cells = allowed // max([1, *self._text_lengths]) // max(len(sheets), 1)
        for sheet, part in sheets:
            parts[part] = xml = _NEWER_ERROR.sub(b">#N/A<", read(part))
            if not xml_sheets.is_compact(xml, most_cells):
                cells = xml_sheets.xlsx_cells(xml, Cells(sheet))
                parts[part] = self._cleared(xml, [cells], xml_sheets.without_cells)
        for sheet, part in binary_sheets.xlsb_sheets(archive, xlsb) if xlsb else ():
            cells = binary_sheets.xlsb_cells(records := bytearray(read(part)), Cells(sheet))
            parts[part] = self._cleared(bytes(records), [cells], binary_sheets.xlsb_without_cells)
        if ods:
            xml = read(ods)
            parts[ods] = self._cleared(xml, xml_sheets.ods_cells(xml), xml_sheets.without_cells)
        return parts

    def _cleared(self, part: bytes, sheets: list[Cells], erase: Callable[[bytes, list[int]], bytes]) -> bytes:
        offsets, lengths = [], self._text_lengths
        longest = max(lengths, default=0)
        for sheet in sheets:
            cells = sheet.as_matrix()
            is_stray = find_strays(cells)
            self.strays[sheet.sheet] = [cell_name(*place) for place in cells[is_stray, :2].tolist()]
            offsets += cells[is_stray, 4].tolist()
            self._spanned += span(cells[~is_stray])
            self._filled += len(cells) - int(is_stray.sum())
            advice = "Delete the cells that lie far from the table, or save it as CSV."
            self.limits.check_sparse(f"{self.path}, up to sheet {sheet.sheet!r},", self._spanned, self._filled, advice)
            # Each cell gets its own copy of a text that the file holds once.
            texts = (lengths[i] if 0 <= i < len(lengths) else longest for i in sheet.shared)
            self._characters += sheet.characters + sum(texts)
            self.limits.check_unpacked(str(self.path), self._characters, self.path.stat().st_size)
        return erase(part, offsets) if offsets else part

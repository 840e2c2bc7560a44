"""The places of the cells in xls and xlsb files, which are series of records: a type, a length and the content."""

import struct
from bisect import bisect_left
from collections.abc import Iterator
from zipfile import ZipFile

from flatgrad.tables.reading.workbooks.strays import Cells
from flatgrad.tables.reading.workbooks.xml_sheets import parts_by_id

# The types of records, from [MS-XLS] 2.3 and [MS-XLSB] 2.3.
_XLS_END, _XLS_SHEET, _XLS_SEVERAL, _XLS_DIMENSIONS, _XLS_BLANK = 0x0A, 0x85, 0xBD, 0x200, 0x201
_XLS_VALUES = {0x06, 0xD6, 0xFD, 0x203, 0x204, 0x205, 0x27E}
_XLS_TEXT_RESULT, _XLS_TEXTS, _XLS_CONTINUE, _XLS_SHARED = 0x207, 0xFC, 0x3C, 0xFD
_XLSB_ROW, _XLSB_BLANK, _XLSB_SHEET, _XLSB_DIMENSIONS = 0, 1, 156, 148
_XLSB_VALUES, _XLSB_SHARED, _XLSB_TEXT = range(2, 12), 7, 19


def _xls_records(stream: bytearray, offset: int) -> Iterator[tuple[int, int, int]]:
    """The type, offset and length of each, up to the end of the sheet."""
    while offset + 4 <= len(stream):
        kind, length = struct.unpack_from("<HH", stream, offset)
        if kind == _XLS_END:
            return
        yield kind, offset, length
        offset += 4 + length


def xls_cells(stream: bytearray) -> list[Cells]:
    """Also erases the size that each sheet claims, for which the reader would reserve memory."""
    sheets, unread = [], len(stream)
    is_unicode = stream[4:6] == b"\x00\x06"
    for kind, at, length in _xls_records(stream, 0):
        if kind != _XLS_SHEET:
            continue
        encoding = "utf-16-le" if is_unicode and stream[at + 11] & 1 else "latin-1"
        sheets.append(cells := Cells(stream[at + 11 + is_unicode : at + 4 + length].decode(encoding, "replace")))
        for kind, offset, length in _xls_records(stream, *struct.unpack_from("<I", stream, at + 4)):
            if (unread := unread - 4 - length) < 0:
                raise ValueError("its sheets overlap")
            if kind in _XLS_VALUES or kind == _XLS_SEVERAL:
                row, column = struct.unpack_from("<HH", stream, offset + 4)
                cells.add(row, column, offset, width=max(length // 6 - 1, 1) if kind == _XLS_SEVERAL else 1)
                if kind == _XLS_SHARED:
                    cells.shared.extend(struct.unpack_from("<I", stream, offset + 10))
            elif kind == _XLS_DIMENSIONS:
                struct.pack_into("<H", stream, offset, _XLS_BLANK)
    return sheets


def xls_text_lengths(stream: bytearray) -> list[int]:
    """Those of the shared texts. Where one goes on in the next record, a byte tells its characters' width anew."""
    content, ends = bytearray(), list[int]()
    for kind, at, length in _xls_records(stream, 0):
        if kind == (_XLS_CONTINUE if ends else _XLS_TEXTS):
            content += stream[at + 4 : at + 4 + length]
            ends.append(len(content))
        elif ends:
            break
    lengths, at = [], 8
    while at + 3 <= len(content):
        left, flags = struct.unpack_from("<HB", content, at)
        lengths.append(left)
        runs_end = at + 3 + 2 * bool(flags & 8)
        text_start = runs_end + 4 * bool(flags & 4)
        trailing = 4 * int.from_bytes(content[at + 3 : runs_end], "little")
        trailing += int.from_bytes(content[runs_end:text_start], "little")
        at, width = text_start, 1 + (flags & 1)
        while (end := ends[min(bisect_left(ends, at), len(ends) - 1)]) < min(at + left * width, len(content)):
            left, at, width = left - (end - at) // width, end + 1, 1 + (content[end] & 1)
        at += left * width + trailing
    return lengths


def xls_without_cells(stream: bytes, offsets: list[int]) -> bytes:
    edited = bytearray(stream)
    for offset in offsets:
        for kind, at, _ in _xls_records(edited, offset):  # a formula's text follows in a record of its own
            if at > offset and (kind in _XLS_VALUES or kind == _XLS_SEVERAL):
                break
            if at == offset or kind == _XLS_TEXT_RESULT:
                struct.pack_into("<H", edited, at, _XLS_BLANK)
    return bytes(edited)


def _xlsb_records(part: bytes | bytearray) -> Iterator[tuple[int, int, int]]:
    """The type and offset of each, and the offset of its content. Type and length have 7 bits in each byte."""
    at = 0
    while at < len(part):
        offset, numbers = at, []
        for most_bytes in (2, 4):
            number = 0
            for index in range(most_bytes):
                byte, at = part[at], at + 1
                number |= (byte & 0x7F) << 7 * index
                if byte < 0x80:
                    break
            numbers.append(number)
        yield numbers[0], offset, at
        at += numbers[1]


def xlsb_sheets(archive: ZipFile, workbook: str) -> Iterator[tuple[str, str]]:
    """The name and the part of each sheet."""
    parts, content = parts_by_id(archive, workbook), archive.read(workbook)

    def text(at: int) -> tuple[str, int]:
        end = at + 4 + 2 * max(*struct.unpack_from("<i", content, at), 0)
        return content[at + 4 : end].decode("utf-16-le", "replace"), end

    for kind, _, at in _xlsb_records(content):
        if kind == _XLSB_SHEET:
            link, at = text(at + 8)
            if link in parts:
                yield text(at)[0], parts[link]


def xlsb_text_lengths(part: bytes) -> list[int]:
    return [struct.unpack_from("<I", part, at + 1)[0] for kind, _, at in _xlsb_records(part) if kind == _XLSB_TEXT]


def xlsb_cells(part: bytearray, cells: Cells) -> Cells:
    """Also erases the size that the sheet claims."""
    row = 0
    for kind, offset, at in _xlsb_records(part):
        if kind == _XLSB_ROW:
            (row,) = struct.unpack_from("<I", part, at)
        elif kind in _XLSB_VALUES:
            cells.add(row, struct.unpack_from("<I", part, at)[0], offset)
            if kind == _XLSB_SHARED:
                cells.shared.extend(struct.unpack_from("<I", part, at + 8))
        elif kind == _XLSB_DIMENSIONS:
            struct.pack_into("16x", part, at)
    return cells


def xlsb_without_cells(part: bytes, offsets: list[int]) -> bytes:
    edited = bytearray(part)
    for offset in offsets:
        edited[offset] = _XLSB_BLANK | edited[offset] & 0x80
    return bytes(edited)

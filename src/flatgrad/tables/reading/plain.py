"""The short way through text files that hold nothing but numbers, in the form of one that was read with care."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from flatgrad.tables.reading.separators import BLANKS
from flatgrad.tables.reading.table import Table

_BOM = b"\xef\xbb\xbf"
_LARGEST = np.finfo(np.float32).max


@dataclass(frozen=True)
class PlainFormat:
    """A form of file.

    Attributes:
        header: The first line, or None without a header.
        decimal: The decimal mark, or "" if only whole numbers are beyond doubt.
    """

    header: bytes | None
    separator: str
    decimal: str
    columns: int

    @classmethod
    def of(cls, path: Path, table: Table, first_rows: np.ndarray) -> Self | None:
        """The form of a table's file, if reading it the short way gives the same `first_rows`."""
        separator, options = table.file and table.file.separator, table.options
        if not separator or not separator.isascii() or options.missing or options.header_row not in (None, 0, 1):
            return None
        header, body = _header_and_body(path, table.has_header)
        if (decimal := options.decimal) is None:
            has_commas = separator != "," and b"," in body
            decimal = "," if has_commas else "." if separator != ";" or b"." in body else ""
        form = cls(header, separator, decimal, len(table.names))
        matrix = form._parsed(body)
        return form if matrix is not None and np.array_equal(matrix[: len(first_rows)], first_rows) else None

    def read(self, path: Path) -> np.ndarray | None:
        """None for a file with anything else than this header and whole rows of numbers that float32 can hold."""
        try:
            header, body = _header_and_body(path, self.header is not None)
        except OSError:
            return None
        return self._parsed(body) if header == self.header else None

    def _parsed(self, body: bytes) -> np.ndarray | None:
        separator = self.separator.encode()
        # This also keeps compressed files from Polars, which would unpack them without a limit.
        if not body or body.translate(None, b'0123456789eE+-" \t\r\n' + separator + self.decimal.encode()):
            return None
        if self.separator == BLANKS:
            body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
        if body.count(separator) != (self.columns - 1) * (rows := body.count(b"\n") + 1):
            return None
        schema = {str(index): pl.Float64 for index in range(self.columns)}
        try:
            matrix = pl.read_csv(
                body, has_header=False, separator=self.separator, schema=schema, decimal_comma=self.decimal == ","
            ).to_numpy()
        except pl.exceptions.PolarsError:
            return None
        return matrix if len(matrix) == rows and (np.abs(matrix) <= _LARGEST).all() else None  # a gap is NaN


def _header_and_body(path: Path, has_header: bool) -> tuple[bytes | None, bytes]:
    text = path.read_bytes().removeprefix(_BOM).strip(b"\r\n")
    if not has_header:
        return None, text
    header, _, body = text.partition(b"\n")
    return header.rstrip(b"\r"), body

"""The rows of a workbook's sheet."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

import numpy as np
import polars as pl

from flatgrad.core.limits import Limits
from flatgrad.data.notices import notify, option, some_of
from flatgrad.errors import ConfigurationError, FlatgradError, FormatError
from flatgrad.tables.reading.cells import mixed
from flatgrad.tables.reading.files import Row
from flatgrad.tables.reading.workbooks.strays import FEW

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    ExpatError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    LookupError,
    OverflowError,
)


class Workbook:
    """One sheet of a workbook: the named one, or else the visible one with the most cells."""

    separator = None

    def __init__(self, path: Path, sheet: str | None, limits: Limits, *, keeps_margin: bool = False) -> None:
        import fastexcel

        from flatgrad.tables.reading.workbooks.vetting import VettedCopy

        try:
            copy = VettedCopy(path, limits)
            book = fastexcel.read_excel(copy.content)
            name = _choose_sheet(book, path, sheet)
            text, numbers, truths = (
                book.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind).to_polars()
                for kind in ("string", "float", "boolean")
            )
        except (FlatgradError, PermissionError):
            raise
        except BaseException as error:
            # A panic in Rust is no Exception, and its class cannot be imported.
            if not isinstance(error, (fastexcel.FastExcelError, *_DAMAGE)) and type(error).__name__ != "PanicException":
                raise
            reason = str(error).partition("\n")[0]
            raise FormatError(
                f"{path} cannot be read as a workbook ({reason}). Save it again as .xlsx, without a password."
            ) from None
        if strays := copy.strays.get(name):
            notify(f"{path}: cell {some_of(strays)} is skipped, as it lies far from the table.")
        self._cells = pl.DataFrame([_exact(*pair) for pair in zip(text, numbers, strict=True)])
        # As floats, fastexcel also parses text. As booleans, it gives only the cells that are typed.
        self._numbers = [
            values.set(truth.is_null() | words.is_in(["true", "false"]).fill_null(True), None)
            for words, values, truth in zip(text, numbers, truths, strict=True)
        ]
        if not keeps_margin:
            self._drop_margin(path)

    def _drop_margin(self, path: Path) -> None:
        """Leave out a few cells to the right of the table, beyond an empty column and below where names would be."""
        if self._cells.is_empty():
            return
        filled = self._cells.select(pl.all() != "").to_numpy()
        per_row, per_column = filled.sum(axis=1), filled.sum(axis=0)
        wide = np.flatnonzero(per_row > per_row.max() / 2)
        beyond = np.cumsum(per_column[::-1])[::-1]
        for edge in np.flatnonzero((per_column == 0) & (beyond > 0) & (beyond <= min(FEW, len(wide) // 10))):
            rows = np.flatnonzero(filled[:, edge:].any(axis=1))
            if rows[0] > wide[1]:
                notify(
                    f"{path}: what stands to the right of the table in row {some_of((rows + 1).tolist())} is skipped."
                )
                self._cells = self._cells[:, : int(edge)]
                return

    def rows(self) -> Iterator[Row]:
        return (Row(number, cells) for number, cells in enumerate(self._cells.iter_rows(), 1))

    def columns(self, rows: np.ndarray, places: range) -> list[pl.Series]:
        """The cells of the rows with these numbers, with their types."""
        return [
            mixed(self._cells[:, place].gather(rows - 1), self._numbers[place].gather(rows - 1)) for place in places
        ]


def _choose_sheet(book: Any, path: Path, wanted: str | None) -> str:
    names = book.sheet_names
    if wanted is not None:
        for name in names:
            if name.strip().casefold() == wanted.strip().casefold():
                return name
        raise ConfigurationError(f"{path} has no sheet {wanted!r}. Its sheets are: {names}.")
    if len(names) == 1:
        return names[0]
    sheets = (book.load_sheet(name, header_row=None, dtypes="string") for name in names)
    ranks = {sheet.name: (sheet.visible == "visible", sheet.width * sheet.height) for sheet in sheets}
    largest = max(ranks, key=ranks.__getitem__)
    if others := [name for name, (_, cells) in ranks.items() if cells and name != largest]:
        notify(f"{path}: reading the largest sheet, {largest!r}, and not {others}. To choose, give {option('sheet')}.")
    return largest


def _exact(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """A column's text with all digits of its numbers, which fastexcel rounds to nine decimals."""
    rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(rounded, text).fill_null("")

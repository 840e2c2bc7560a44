"""The rows of text files, with the numbers that an editor shows beside them."""

import codecs
import csv
import io
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from flatgrad.core.limits import Limits
from flatgrad.data.notices import option
from flatgrad.data.packed import GZIP_ERRORS, check_gzip, open_unpacked
from flatgrad.errors import ConfigurationError, FormatError
from flatgrad.tables.reading.separators import find_separator, split

_LINES_JUDGED = 1000
_ROWS_AT_ONCE = 250
_CHARACTERS_AT_ONCE = 1 << 21
_LONG_ROW = "Is a quote left open, or is it no table?"
_DECLARATION = re.compile(r'(?i)"?sep=([^"\r\n])"?[,;]*[\r\n]+')
_limit_lock = threading.Lock()


class Row(NamedTuple):
    number: int
    cells: Sequence[str]


class TextFile:
    """CSV, TSV or columns between runs of spaces, perhaps gzipped.

    The standard library splits the fields, as it keeps line numbers and the true length of each row.

    Args:
        expected: Names that the header probably has.

    Attributes:
        start: The first lines.
    """

    def __init__(
        self, path: Path, encoding: str, separator: str | None, limits: Limits, expected: Collection[str] = ()
    ) -> None:
        self.path, self.encoding, self.limits = path, encoding, limits
        self.start: list[str] = []
        with self.open() as stream:
            check_gzip(path, limits)
            for line in islice(lines := _Lines(self, stream), _LINES_JUDGED):
                self.start.append(line)
                lines.row_start, lines.row_number = lines.characters, lines.row_number + 1
                if lines.characters > _CHARACTERS_AT_ONCE and len(self.start) > 2:
                    break
        text = "".join(self.start)
        if "\0" * 2 in text or text.count("\0") > len(text) / 4:
            advice = f"If it is UTF-16, give {option('encoding', 'utf-16-le')}."
            raise FormatError(f"{path} is not a text table in {encoding}. {advice}")
        self._declared = _DECLARATION.fullmatch(self.start[0]) if self.start else None
        with _cells_of_any_length():
            self.separator = separator or (
                self._declared[1] if self._declared else find_separator(self.start, expected)
            )

    def rows(self) -> Iterator[Row]:
        with self.open() as stream:
            lines = _Lines(self, stream)
            reader = split(lines, self.separator, strict=True)
            try:
                while True:
                    part, before = list[Row](), lines.characters
                    with _cells_of_any_length():
                        for cells in islice(reader, _ROWS_AT_ONCE):
                            if self._declared and lines.row_number == 1:
                                cells.clear()
                            if cells or not part or part[-1].cells:  # one empty line stands for a run of them
                                part.append(Row(lines.row_number, cells))
                            lines.row_start, lines.row_number = lines.characters, reader.line_num + 1
                            if lines.characters - before > _CHARACTERS_AT_ONCE:
                                break
                    if not part:
                        return
                    yield from part
            except csv.Error as error:
                raise FormatError(
                    f"{self.path}, row {lines.row_number}: the fields cannot be told apart ({error}). "
                    "Close each quote right before the separator, and double the quotes inside a field."
                ) from None

    @contextmanager
    def open(self, errors: str = "strict") -> Iterator[IO[str]]:
        try:
            with open_unpacked(self.path) as file, io.TextIOWrapper(file, self.encoding, errors, newline="") as stream:
                yield stream
        except UnicodeError as error:
            raise self._undecodable(error) from None
        except LookupError:
            raise ConfigurationError(f"Unknown encoding {self.encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        except GZIP_ERRORS as error:
            raise FormatError(f"{self.path} is not a whole gzip file ({error}). Copy or compress it again.") from None

    def _undecodable(self, error: UnicodeError) -> FormatError:
        place, tried = str(self.path), codecs.lookup(self.encoding).name.removesuffix("-sig")
        if isinstance(error, UnicodeDecodeError) and not tried.startswith(("utf-16", "utf-32")):
            with self.open("replace") as stream:
                lines = iter(lambda: stream.readline(self.limits.row_length), "")
                place += next((f", row {number}," for number, line in enumerate(lines, 1) if "\ufffd" in line), "")
        others = " or ".join(option("encoding", name) for name in ("utf-8", "cp1252", "utf-16") if name != tried)
        return FormatError(
            f"{place} is not text in the encoding {tried} ({getattr(error, 'reason', error)}). "
            f'Save it as "CSV UTF-8", or name its encoding, as in {others}. '
            f"{option('encoding', 'latin-1')} takes any bytes."
        )


class _Lines:
    """The lines of a stream, within the limit on a row. A row may have many, so its reader says where one starts."""

    def __init__(self, file: TextFile, stream: IO[str]) -> None:
        self._file, self._stream = file, stream
        self.characters, self.row_start, self.row_number = 0, 0, 1

    def __iter__(self) -> Iterator[str]:
        limits, read = self._file.limits, self._stream.readline
        longest = limits.row_length
        while line := read(2 * longest):  # more than is allowed, so that the refusal suggests a useful limit
            self.characters += len(line)
            if (length := self.characters - self.row_start) > longest:
                subject = f"{self._file.path}, row {self.row_number}: its length, as far as it was read,"
                limits.check("row_length", subject, length, _LONG_ROW)
            yield line


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """The csv module has one limit for the whole process, so it is put back."""
    with _limit_lock:
        before = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(before)

"""Where bytes come from and go to: paths, open files, and the fields of Java's data streams."""

import io
import os
import secrets
import shutil
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, TypeAlias

from flatgrad.errors import ConfigurationError, FlatgradError, FormatError

Destination: TypeAlias = str | os.PathLike[str] | IO[bytes]
Readable: TypeAlias = Destination | bytes | bytearray | memoryview

_CHUNK = 1 << 22
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1)
_NOT_IN_NAMES = set('<>:"|?*' if sys.platform == "win32" else "")


class FileError(FlatgradError, OSError):
    """The system could not read or write a file."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


@contextmanager
def _system_errors(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"Cannot {action} {path}: {error.strerror or error}.") from error


def name_of(place: Readable) -> str:
    """What to call a source or destination in a message."""
    name = os.fspath(place) if isinstance(place, str | os.PathLike) else getattr(place, "name", None)
    return repr(name) if isinstance(name, str) else "the data"


def _binary(file: Any, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise ConfigurationError(f"Expected a path or a file opened in binary mode, but got {type(file).__name__}.")
    return file


@contextmanager
def reading(source: Readable) -> Iterator[IO[bytes]]:
    """A binary file for `source`. One that was open already stays open."""
    with _system_errors("read", name_of(source)):
        if isinstance(source, bytes | bytearray | memoryview):
            yield io.BytesIO(source)
        elif isinstance(source, str | os.PathLike):
            with Path(source).expanduser().open("rb") as file:
                yield file
        else:
            yield _binary(source, "read")


@contextmanager
def reading_seekable(source: Readable) -> Iterator[IO[bytes]]:
    """`reading`, for formats that look ahead. A pipe or a download is read into memory first."""
    with reading(source) as file:
        yield file if hasattr(file, "seekable") and file.seekable() else io.BytesIO(file.read())


@contextmanager
def writing(destination: Destination) -> Iterator[IO[bytes]]:
    """A binary file for `destination`. A path gets its new content all at once, or keeps the old on any failure."""
    with _system_errors("write", name_of(destination)):
        if not isinstance(destination, str | os.PathLike):
            yield _binary(destination, "write")
            return
        path = Path(destination).expanduser()
        # A device or a pipe cannot be replaced; a link must go on pointing to the file.
        is_special = path.exists() and not path.is_file()
        with path.open("wb") if is_special else _replacing(path.resolve()) as file:
            yield file


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    if refused := _NOT_IN_NAMES.intersection(path.name):  # after a colon, NTFS would take the rest for a hidden stream
        raise OSError(f"Windows allows no {' or '.join(sorted(refused))} in a file's name")
    draft = path.with_name(f".{path.name[:50]}.{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists() and sys.platform != "win32":  # there, all it would do is make the draft undeletable
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _put_in_place(draft: Path, path: Path) -> None:
    """Windows replaces no file that is open. A virus scanner or a reader lets go soon, but Excel does not."""
    for pause in (0, *_PAUSES):
        time.sleep(pause)
        with suppress(PermissionError):
            draft.replace(path)
            return
    names = (path.with_stem(f"{path.stem}.new{f'-{number}' * (number > 1)}") for number in count(1))
    spare = draft.rename(next(name for name in names if not name.exists()))
    raise PermissionError(
        f"it is open in a program, or protected. It is unchanged, and the new content is in {spare.name!r} beside it. "
        "Close it and try again, or use that file"
    )


class FieldReader:
    """Reads big-endian fields from a file. `subject` names it in errors."""

    def __init__(self, file: IO[bytes], subject: str) -> None:
        self.file, self.subject = file, subject

    def error(self, problem: str) -> FormatError:
        return FormatError(f"Cannot read {self.subject}: {problem}.")

    def take(self, size: int) -> bytearray:
        """Exactly `size` bytes. Memory grows with what the file holds, not with what it claims."""
        data = bytearray()
        while len(data) < size:
            if not (chunk := self.file.read(min(size - len(data), _CHUNK))):
                raise self.error(f"it ends {size - len(data):,} byte(s) too early, so it is cut short or damaged")
            data += chunk
        return data

    def number(self, code: str) -> Any:
        """One value, by its `struct` code."""
        return struct.unpack(">" + code, self.take(struct.calcsize(">" + code)))[0]

    def text(self, longest: int = 2**16) -> str:
        """Text after its length. If that is above `longest`, these bytes are no text, and "" is returned."""
        return self.take(size).decode(errors="replace") if (size := self.number("H")) <= longest else ""

    def expect_end(self) -> None:
        if self.file.read(1):
            raise self.error("more bytes follow where it should end")


def text_field(text: str) -> bytes:
    """The counterpart of `FieldReader.text`."""
    encoded = text.encode()
    return struct.pack(">H", len(encoded)) + encoded

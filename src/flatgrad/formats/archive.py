"""Reading a zip within limits."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from flatgrad.core.limits import Limits
from flatgrad.errors import FlatgradError, FormatError
from flatgrad.formats.streams import FieldReader

# What zipfile and its decompressors raise for damaged, encrypted or exotic archives.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)


class Archive:
    """The files of a zip by name, without its folders. `title` names it in errors."""

    def __init__(self, file: IO[bytes], title: str, limits: Limits) -> None:
        self.title, self.limits = title, limits
        packed = file.seek(0, io.SEEK_END)
        with self._damage():
            self._zip = zipfile.ZipFile(file)
        self.entries = {info.filename: info for info in self._zip.infolist() if not info.filename.endswith("/")}
        for name, info in self.entries.items():
            limits.check("entry_bytes", f"The size of entry {name!r} in {title}", info.file_size)
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
                raise FormatError(f"Entry {name!r} of {title} is not stored or deflated, as a model file's must be.")
        if (unpacked := sum(info.file_size for info in self.entries.values())) > limits.json_bytes:
            limits.check("compression_ratio", f"The compression ratio of {title}", -(-unpacked // packed))

    def enter_folder_of(self, name: str) -> None:
        """If `name` is in a folder, as after unpacking a model and zipping it again, keep only that folder."""
        folders = [entry.removesuffix(name) for entry in self.entries if entry.endswith("/" + name)]
        if name not in self.entries and len(folders) == 1:
            inside = {entry: info for entry, info in self.entries.items() if entry.startswith(folders[0])}
            self.entries = {entry.removeprefix(folders[0]): info for entry, info in inside.items()}

    def size(self, name: str) -> int:
        """The unpacked size of an entry; 0 if there is none."""
        return self.entries[name].file_size if name in self.entries else 0

    @contextmanager
    def open(self, name: str) -> Iterator[FieldReader]:
        if name not in self.entries:
            raise FormatError(f"Cannot read {self.title}: it has no entry {name!r}.")
        with self._damage(), self._zip.open(self.entries[name]) as file:
            yield FieldReader(file, f"{name} in {self.title}")

    def read(self, name: str) -> bytes:
        with self.open(name) as fields:
            data = fields.take(self.size(name))
            fields.expect_end()
            return bytes(data)

    @contextmanager
    def _damage(self) -> Iterator[None]:
        try:
            yield
        except FlatgradError:
            raise
        except _ZIP_ERRORS as error:
            raise FormatError(
                f"Cannot read {self.title}: the zip is cut short or damaged ({error}). Copy or download it again."
            ) from None

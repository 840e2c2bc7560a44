"""Files of data that are gzipped or zipped. What they unpack to is checked before any of it is kept."""

import gzip
import zipfile
import zlib
from pathlib import Path
from typing import IO, cast

from flatgrad.core.limits import Limits
from flatgrad.errors import FormatError

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
_BEST_DEFLATE_RATIO = 1032
_BLOCK = 1 << 20


def open_unpacked(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def check_gzip(path: Path, limits: Limits) -> None:
    """A gzip file does not tell its size, so it is unpacked for a trial, unless it is too small to matter."""
    if path.suffix.lower() != ".gz" or path.stat().st_size * _BEST_DEFLATE_RATIO <= limits.unpacked_bytes:
        return
    with path.open("rb") as packed, gzip.open(packed) as file:
        while file.read(_BLOCK):
            limits.check_unpacked(f"{path}, as far as it was read,", file.tell(), packed.tell())


def check_zip(archive: zipfile.ZipFile, path: Path, limits: Limits) -> None:
    """`zipfile` gives no more of a deflated entry than it declares, so the declared sizes can be trusted."""
    for entry in archive.infolist():
        limits.check("entry_bytes", f"The size of entry {entry.filename!r} in {path}", entry.file_size)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"Entry {entry.filename!r} of {path} is not stored or deflated. Save the file again.")
    limits.check_unpacked(str(path), sum(entry.file_size for entry in archive.infolist()), path.stat().st_size)

"""Machine code on disk. Whoever can write there can run code in this process, so only the user and root may."""

import contextlib
import hashlib
import os
import secrets
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import platformdirs

from flatgrad.errors import FlatgradWarning

_WRITABLE_BY_OTHERS = 0o022


def read(name: str) -> bytes | None:
    """None for an entry that is absent, damaged, or open to other users."""
    if (folder := _folder()) is None:
        return None
    try:
        with _opened(folder, name, "rb") as file:
            stored = file.read() if _is_trusted(file.fileno()) else b""
    except OSError:
        return None
    seal, code = stored[:32], stored[32:]
    return code if seal == _seal(name, code) else None


def write(name: str, code: bytes) -> None:
    """Without a writable folder, every process compiles for itself."""
    if (folder := _folder()) is None:
        return
    draft = folder / f"{name}.{secrets.token_hex(8)}.tmp"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with _opened(folder, draft.name, "xb") as file:
                file.write(_seal(name, code) + code)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)


def _folder() -> Path | None:
    """None for a user without a home folder."""
    if chosen := os.environ.get("FLATGRAD_CACHE_DIR"):
        return Path(chosen)
    try:
        folder = platformdirs.user_cache_path("flatgrad", appauthor=False)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None  # older releases of platformdirs leave the "~" in


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _is_trusted(descriptor: int) -> bool:
    if sys.platform == "win32":  # it has access lists instead, which keep a user's cache folder private
        return True
    status = os.fstat(descriptor)
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & _WRITABLE_BY_OTHERS


@contextlib.contextmanager
def _opened(folder: Path, name: str, mode: str) -> Iterator[IO[bytes]]:
    """A file in the very folder that was checked, even if the owner of a folder above swaps it meanwhile."""
    if sys.platform == "win32":
        with (folder / name).open(mode) as file:
            yield file
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_trusted(descriptor):
            if os.environ.get("FLATGRAD_CACHE_DIR"):
                warnings.warn(
                    f"Other users can write to FLATGRAD_CACHE_DIR, {folder}, so no machine code is kept there and "
                    "every process compiles its own. Name a folder of your own, such as a new one inside it.",
                    FlatgradWarning,
                    stacklevel=1,
                )
            raise PermissionError(folder)
        with open(name, mode, opener=partial(os.open, mode=0o644, dir_fd=descriptor)) as file:
            yield file
    finally:
        os.close(descriptor)

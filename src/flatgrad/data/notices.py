"""Tells the user what was done with their data, in the words of the interface that they use."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from flatgrad.errors import FlatgradWarning

_log = logging.getLogger("flatgrad")
_has_flags = ContextVar("has_flags", default=False)
_collected = ContextVar[list[str] | None]("collected", default=None)


def notify(message: str) -> None:
    """Log a note at the level INFO, and raise it as a warning at the user's own line."""
    if (notes := _collected.get()) is not None:
        notes.append(message)
        return
    _log.info("%s", message)
    frame: FrameType | None = sys._getframe(1)
    level = 2
    while frame and frame.f_globals.get("__name__", "").startswith("flatgrad."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FlatgradWarning, stacklevel=level)


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Within this, notes go into a list, for the caller to sum up."""
    notes: list[str] = []
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Within this, messages name the flags of the command line, and not Python's arguments."""
    token = _has_flags.set(True)
    try:
        yield
    finally:
        _has_flags.reset(token)


def has_flags() -> bool:
    return _has_flags.get()


def option(name: str, value: str | int | list[str] | None = None) -> str:
    """An option as the user would give it: `--header-row 0`, or `header_row=0`. A list is a repeated flag."""
    if not has_flags():
        return f"{name}=" + ("" if value is None else repr(value))
    flag = "--" + name.replace("_", "-")
    if isinstance(value, list):
        return " ".join(f"{flag} {shorten(item)}" for item in value)
    return flag if value is None else f"{flag} {value}"


def some_of(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(shorten(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def shorten(item: object) -> str:
    return repr(item[:57] + "..." if isinstance(item, str) and len(item) > 60 else item)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)

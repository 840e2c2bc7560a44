"""Tells the user what was done with their data."""

import warnings
from collections.abc import Sequence

from flatgrad.errors import FlatgradWarning


def notify(message: str) -> None:
    warnings.warn(message, FlatgradWarning, stacklevel=2)


def some_of(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(shorten(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def shorten(item: object) -> str:
    return repr(item[:57] + "..." if isinstance(item, str) and len(item) > 60 else item)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)

"""What the commands print. Text from users' files is never taken for markup or for terminal codes."""

import json
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from flatgrad.data.notices import naming_flags
from flatgrad.errors import FlatgradWarning

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _write(text: str, stream: TextIO) -> None:
    visible = _CONTROL_CODES.sub(lambda match: repr(match[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    print(visible.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def tell(text: str) -> None:
    """Progress and messages, for people."""
    _write(text, sys.stderr)


def show(text: str) -> None:
    """Results."""
    _write(text, sys.stdout)


def show_json(value: Any) -> None:
    show(json.dumps(value, allow_nan=False))


@contextmanager
def showing_notices() -> Iterator[None]:
    """Print each of flatgrad's warnings once, as a line of its own."""
    shown: set[str] = set()
    show_other = warnings.showwarning

    def show_notice(message: Warning | str, category: type[Warning], *place: Any, **options: Any) -> None:
        if not issubclass(category, FlatgradWarning):
            show_other(message, category, *place, **options)
        elif str(message) not in shown:
            shown.add(str(message))
            tell(f"Note: {message}")

    with naming_flags(), warnings.catch_warnings(action="always", category=FlatgradWarning):
        warnings.showwarning = show_notice
        yield


def as_typed(words: Sequence[str]) -> str:
    """A command for this system's shell. On Windows, double quotes keep "&" and the like as text in both its shells."""
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w./:\\=+-]+", word) else _in_quotes(word) for word in words)


def _in_quotes(word: str) -> str:
    return '"' + re.sub(r'(\\*)("|$)', lambda found: found[1] * 2 + found[2] * 2, word) + '"'

"""Polars' threads do not survive a fork, and a child that needs them would wait for ever."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import polars as pl

from flatgrad.errors import UnsupportedError

_PROCESS = Path("/proc/self")
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC."""

_owner: int | None = None
"""The process in which Polars is known to have its threads."""


def require_polars_threads() -> None:
    """Call this before Polars is given more to do than to build a frame or to list its rows."""
    global _owner
    if _owner == os.getpid():
        return
    if _owner is not None or (_is_forked() and not _pool_is_alive()):
        raise UnsupportedError(
            "Reading this table needs Polars' threads, but this process was forked after its parent had used Polars, "
            'and threads do not survive a fork. Start processes with multiprocessing.get_context("spawn"), run '
            "gunicorn without --preload, or let the parent only load the model. Up to 16 rows in memory whose cells "
            "are typed or plainly written can be predicted even here."
        )
    _owner = os.getpid()


def _is_forked() -> bool:
    """As far as Linux tells. A fork hook would miss a child that is the first to import flatgrad."""
    try:
        return bool(int((_PROCESS / "stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def _pool_is_alive() -> bool:
    before = _thread_names()
    pl.thread_pool_size()  # which starts the pool, unless that was done here or in the parent
    if _thread_names().keys() - before.keys():
        return True
    pattern = re.escape(os.environ.get("POLARS_THREAD_NAME", "polars")) + r"-\d+"
    for _ in range(10):  # a thread takes its name only once it runs
        if any(re.fullmatch(pattern, name) for name in _thread_names().values()):
            return True
        time.sleep(0.01)
    return False


def _thread_names() -> dict[str, str]:
    names = {}
    for task in (_PROCESS / "task").iterdir():
        with suppress(OSError):  # it has just ended
            names[task.name] = os.fsdecode((task / "comm").read_bytes()).strip()
    return names

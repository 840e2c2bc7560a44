"""Keeps networks usable in a child process that was forked while another thread used them."""

import os
import threading
import weakref

from flatgrad.runtime.engine import Engine

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def repair_after_fork(engine: Engine) -> None:
    _engines.add(engine)


def _after_fork() -> None:
    """A child must not wait for a thread that only its parent has, nor use a program that one was in the middle of."""
    for engine in _engines:
        inherited, engine.state.lock = engine.state.lock, threading.RLock()
        if inherited.acquire(blocking=False):
            inherited.release()
        else:
            engine.drop_programs()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""Holding signals back for a moment, without disturbing the program that handles them."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_Action = ctypes.c_int64 * 64
"""Room for any system's `struct sigaction`."""

# `signal.signal` also resets flags, and drops the hooks that native libraries such as Polars put in front of Python's.
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0


class DeferredInterrupts:
    """Within this block, Python's handlers of Ctrl-C and SIGTERM wait. They run as it ends."""

    def __enter__(self) -> None:
        self._held: list[tuple[int, Callable[..., Any], Any]] = []
        self._received: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    _sigaction(number, None, action := _Action())
                    self._held.append((number, handler, action))
                    signal.signal(number, self._received.__setitem__)
        except BaseException:  # a signal that was not held yet
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        if not self._held:
            return
        number, handler, action = self._held.pop()
        try:
            try:
                signal.signal(number, handler)
            finally:
                _sigaction(number, action, None)
            if number in self._received:
                handler(number, self._received[number])
        finally:
            self.__exit__()

"""The worker threads. One pool serves the whole process, and ends when the last program that uses it is dropped."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import weakref
from types import BuiltinFunctionType

import numpy as np

from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.kernels import runtime

MAX_THREADS = 256
Kernel = ctypes.CFUNCTYPE(ctypes.c_int64)
"""Takes a ctypes array, which passes quicker undeclared. Calls through this type release the GIL."""
BriefKernel = ctypes.PYFUNCTYPE(ctypes.c_int64)
"""The same for work that takes less time than handing the GIL over."""

ANY_FLOAT = np.dtype(np.float32)


class _Worker(threading.Thread):
    """Serves one slot in native code while there is work, and sleeps in Python while there is none."""

    def __init__(self, queue: ctypes.Array[ctypes.c_int64], index: int) -> None:
        super().__init__(name=f"flatgrad-{index}", daemon=True)
        self.queue, self.wanted, self.retired = queue, threading.Event(), False
        address = ctypes.addressof(queue)
        self._args = (ctypes.c_int64 * 2)(address, address + 8 * runtime.SLOT_WORDS * index)
        self._serve = Kernel(jit.kernel(runtime.serve, ANY_FLOAT))

    def run(self) -> None:
        while not self.retired:
            self._serve(self._args)
            self.wanted.clear()
            if not (self.queue[runtime.IS_RUNNING] or self.retired):
                self.wanted.wait()


def _retire(workers: list[_Worker]) -> None:
    alive = [worker for worker in workers if worker.is_alive()]  # after a fork, the others may hold their event's lock
    for worker in alive:
        worker.retired = True
        worker.wanted.set()
    for worker in alive:
        if worker is not threading.current_thread():  # a collection may start in any thread
            worker.join(timeout=1)


def _ways_to_wait() -> list[int]:
    """The addresses of the system's functions that yield and that sleep, and what to pass to the second."""
    if sys.platform == "win32":
        # Its shortest sleep can last 16 ms, which is many steps. With 0, it gives way to any thread that is ready.
        system = ctypes.WinDLL("kernel32")
        functions, length = (system.SwitchToThread, system.Sleep), 0
    else:
        system = ctypes.CDLL(None)
        functions, length = (system.sched_yield, system.usleep), 30
    return [*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions), length]


class Pool:
    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._start_over()
        weakref.finalize(self, _retire, self._workers)

    def _start_over(self) -> None:
        self._workers.clear()
        self._lock = threading.Lock()
        self._queue = (ctypes.c_int64 * (runtime.SLOT_WORDS * MAX_THREADS))()
        self._queue[runtime.YIELD_FUNCTION : runtime.SLEEP_LENGTH + 1] = [*_ways_to_wait()]

    def run(self, drive: ctypes._FuncPointer, args: ctypes.Array[ctypes.c_int64], threads: int) -> None:
        """Call the driver with this pool's work queue, or without one if its threads are taken or cannot be had."""
        # gevent and eventlet replace `get_ident` as they turn threads into greenlets. A worker would never yield.
        if self._lock.locked() or type(threading.get_ident) is not BuiltinFunctionType:
            args[0] = 0
            drive(args)
            return
        with self._lock:
            try:
                self._queue[runtime.IS_RUNNING], args[0] = 1, ctypes.addressof(self._queue)
                if len(self._workers) < threads - 1:
                    self._hire(threads - 1)
                for worker in self._workers[: threads - 1]:
                    if not worker.wanted.is_set():
                        worker.wanted.set()
                drive(args)
            finally:
                self._queue[runtime.IS_RUNNING] = 0

    def _hire(self, count: int) -> None:
        """Where the system allows no more threads, the driver does their share."""
        with contextlib.suppress(RuntimeError):
            while len(self._workers) < count:
                self._workers.append(_Worker(self._queue, len(self._workers) + 1))
                self._workers[-1].start()


_shared: weakref.WeakSet[Pool] = weakref.WeakSet()


def shared_pool() -> Pool:
    pool = next(iter(_shared), None) or Pool()
    _shared.add(pool)
    return pool


def _forget_parents_threads() -> None:
    for pool in _shared:
        pool._start_over()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)

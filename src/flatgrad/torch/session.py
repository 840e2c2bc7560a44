"""What the programs of one compiled function share, and the record that `explain` shows."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from flatgrad.backends import make_backend
from flatgrad.core.program import Backend
from flatgrad.errors import FlatgradError, FlatgradWarning, UnsupportedError
from flatgrad.torch.memory import GradientPool, Layout

T = TypeVar("T")
Repeat = Callable[[], bool]
"""Says whether the program ran. If not, it has written nothing."""

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _after_fork() -> None:
    """As for networks: a function that another thread was in the middle of gets a new lock."""
    for session in _sessions:
        if session.lock.acquire(blocking=False):
            session.lock.release()
        else:
            session.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@dataclass
class ProgramRecord:
    """Times are in seconds.

    Attributes:
        ranges: Those of its open sizes.
        why_fixed: What kept it from leaving open the sizes that have changed.
    """

    place: str
    shapes: list[tuple[int, ...]]
    contents: list[str] = field(default_factory=list)
    ranges: list[tuple[int, int]] = field(default_factory=list)
    why_fixed: str = ""
    instructions: int = 0
    is_node: bool = False
    calls: int = 0
    seconds: float = 0
    backward_seconds: float = 0
    compile_seconds: float = 0


class Session:
    """Its programs share scratch, so they run one at a time.

    Attributes:
        raises: The errors that a program's own checks raise as they are. Others run the call in PyTorch, which raises.
        key: The key of the random draws in the call at hand.
        fallbacks: Why tensor work ran in PyTorch, and how often that was seen.
        is_pure: Whether the function has been one graph so far, and has changed nothing in Python.
        repeats: While it is a list, each program that runs adds a way to run again on the same tensors, or None.
        breaks: By the user's line, why Dynamo ended a graph there.
    """

    def __init__(
        self,
        *,
        strict: bool = False,
        threads: int | None = None,
        precision: str | None = None,
        raises: tuple[type[FlatgradError], ...] = (),
    ) -> None:
        make_backend(np.float32, threads, precision=precision)  # a bad option raises here, and not in a call
        self.strict, self.threads, self.precision, self.raises = strict, threads, precision, raises
        self.lock, self.key = threading.RLock(), np.zeros(2, np.float32)
        self._key = torch.from_numpy(self.key)
        self._backends: dict[Hashable, Backend] = {}
        self._pools = weakref.WeakValueDictionary[Hashable, GradientPool]()
        self.programs: list[ProgramRecord] = []
        self.fallbacks: dict[str, int] = {}
        self.breaks: dict[str, str] = {}
        self.is_pure = True
        self.repeats: list[Repeat | None] | None = None
        self.calls, self.seconds, self.dynamo_seconds = 0, 0.0, 0.0
        _sessions.add(self)

    def __reduce__(self) -> tuple[Callable[[], "Session"], tuple[()]]:
        """A copy has the options, and no programs."""
        options = {name: getattr(self, name) for name in ("strict", "threads", "precision", "raises")}
        return functools.partial(Session, **options), ()

    def repeatable(self, call: Callable[[], T]) -> tuple[T, Repeat | None]:
        """Make a call. If that was one program and nothing else, it can be repeated until other Python runs."""
        with self.lock:
            self.repeats = repeats = list[Repeat | None]()
            try:
                return call(), repeats[0] if self.is_pure and len(repeats) == 1 else None
            finally:
                self.repeats = None

    def draw_key(self) -> None:
        """From PyTorch's generator, so that seeding or restoring that repeats a run."""
        self._key.random_(1 << 24)

    def backend(self, tensors: Sequence[torch.Tensor]) -> Backend:
        types = {tensor.dtype for tensor in tensors if tensor.ndim}
        is_double = torch.float64 in types and torch.float32 not in types
        if (key := (is_double, self.threads or torch.get_num_threads())) not in self._backends:
            dtype, precision = (np.float64, None) if is_double else (np.float32, self.precision)
            self._backends[key] = make_backend(dtype, key[1], precision=precision)
        return self._backends[key]

    def pool(self, owners: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> GradientPool:
        """Programs for several shapes of batch write the same gradients."""
        key = (*map(id, owners), *layouts)
        return self._pools.get(key) or self._pools.setdefault(key, GradientPool(layouts))

    def fall_back(self, reason: UnsupportedError) -> None:
        """Tensor work is about to run in PyTorch."""
        self.is_pure = False
        is_first, text = not self.fallbacks, str(reason)
        self.fallbacks[text] = self.fallbacks.get(text, 0) + 1
        if self.strict:
            raise UnsupportedError(text)
        if is_first:
            advice = "It runs in PyTorch; flatgrad.torch.explain lists all that does."
            warnings.warn(f"{text} {advice}", FlatgradWarning, stacklevel=2)

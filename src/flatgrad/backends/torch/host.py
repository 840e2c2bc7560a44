"""Programs on the CPU, where a step can read its feeds and flags directly."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from flatgrad.backends.torch.kernels import Kernels, TorchKernel
from flatgrad.backends.torch.lowering import lower
from flatgrad.backends.torch.memory import DeviceMemory
from flatgrad.core.program import Feed, Instruction, Load, Program, Stop, Store

_IMPORTED_IN = os.getpid()


@contextmanager
def _alone_after_fork() -> Iterator[None]:
    """OpenMP would wait for ever for the threads that only the parent has."""
    if os.getpid() == _IMPORTED_IN:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Stopped(Exception):
    pass


@dataclass
class _Cursor:
    """The feeds of a run and the step that it has reached."""

    memory: DeviceMemory
    feeds: Mapping[str, Feed] = field(default_factory=dict)
    step: int = 0

    def kernel(self, instruction: Load | Store | Stop, turn: int) -> TorchKernel:
        (tensor,) = (*instruction.reads, *instruction.writes)
        array = self.memory.view(tensor, turn).data.numpy()
        if isinstance(instruction, Stop):
            return partial(self._stop, array)
        return partial(self._load if isinstance(instruction, Load) else self._store, instruction.port, array)

    def _batch(self, array: np.ndarray) -> slice:
        return slice(self.step * len(array), (self.step + 1) * len(array))

    def _load(self, port: str, out: np.ndarray) -> None:
        rows, order = self.feeds[port]
        out[...] = rows[self._batch(out) if order is None else order[self._batch(out)]].reshape(out.shape)

    def _store(self, port: str, value: np.ndarray) -> None:
        rows = self.feeds[port].rows[self._batch(value)]
        rows[...] = value.reshape(rows.shape)

    @staticmethod
    def _stop(flag: np.ndarray) -> None:
        if flag.any():
            raise _Stopped


class HostProgram(Program):
    steps_at_once = 1

    @torch.inference_mode()
    @_alone_after_fork()
    def __init__(self, instructions: Sequence[Instruction], dtype: np.dtype) -> None:
        memory = DeviceMemory(dtype, torch.device("cpu"))
        self._cursor = _Cursor(memory)
        self._kernels = list(Kernels(memory, self._cursor.kernel).unrolled(lower(instructions)))
        self.nbytes = memory.nbytes

    @torch.inference_mode()
    @_alone_after_fork()
    def run(self, steps: int = 1, feeds: Mapping[str, Feed] = {}) -> int:
        cursor = self._cursor
        cursor.feeds = feeds
        try:
            for cursor.step in range(steps):
                for kernel in self._kernels:
                    kernel()
        except _Stopped:
            return cursor.step
        finally:
            cursor.feeds = {}  # a cached program must not keep a data set alive
        return steps

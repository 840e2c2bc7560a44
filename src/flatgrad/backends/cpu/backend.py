"""The CPU backend and its programs."""

import ctypes
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.autotuner import ThreadAutotuner
from flatgrad.backends.cpu.binding import Arena, Binder, Registers, address_of
from flatgrad.backends.cpu.cores import default_threads
from flatgrad.backends.cpu.kernels import data_movement, runtime
from flatgrad.backends.cpu.kernels.bfloat16 import Rounding
from flatgrad.backends.cpu.link import Executable
from flatgrad.backends.cpu.plan import KernelCall, Plan, Section, share
from flatgrad.backends.cpu.plan_program import Planner
from flatgrad.backends.cpu.pool import ANY_FLOAT, MAX_THREADS, Kernel, shared_pool
from flatgrad.backends.cpu.sparsity import Densities
from flatgrad.core.program import Feed, Instruction, Loop
from flatgrad.core.sizes import Symbols
from flatgrad.core.tensor import Tensor

_Progress = ctypes.c_int64 * 3
_set_progress = struct.Struct("q16x").pack_into  # the steps wanted, and none started or done


class CpuBackend:
    """Flat vectors are NumPy arrays. With `timed` set, new programs read the clock after every instruction."""

    shares_out_steps = runs_tiles = binds_per_call = True

    def __init__(self, dtype: np.dtype, threads: int | None = None, rounding: Rounding | None = None) -> None:
        self.dtype, self.rounding, self.trades_products = dtype, rounding, rounding in (None, "scaled")
        self.arena = Arena()
        self.threads = min(threads or default_threads(), MAX_THREADS)
        self.timed = False

    def vector(self, values: np.ndarray) -> np.ndarray:
        return values

    def view(self, tensor: Tensor) -> np.ndarray:
        size = tensor.dtype.itemsize
        strides = [stride * size for stride in tensor.strides]
        return np.ndarray(tensor.shape, tensor.dtype, tensor.storage.array, tensor.offset * size, strides)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array)

    def compile(
        self, instructions: Sequence[Instruction], *, independent: bool = False, symbols: Symbols | None = None
    ) -> "CpuProgram":
        return CpuProgram(self, instructions, independent, symbols or Symbols())


class CpuProgram:
    """A table of kernel calls, bound to sizes. A backend's programs share scratch, so they run one at a time.

    Threads share each stage of a step or, if steps are independent, take whole steps with buffers of their own.

    Attributes:
        executables: The table that a run starts, and then one for each thread that takes whole steps.
        clock: In a timed program, the processor's ticks so far for each of `timed_instructions`.
    """

    def __init__(
        self, backend: CpuBackend, instructions: Sequence[Instruction], independent: bool, symbols: Symbols
    ) -> None:
        flat = [inner for outer in instructions for inner in (outer.body if isinstance(outer, Loop) else [outer])]
        self.timed_instructions = flat if backend.timed else []
        self._ticks = np.zeros(len(flat) + 2 if backend.timed else 0, np.int64)
        self.clock = self._ticks[2:]

        written = {tensor.storage for each in flat for tensor in each.writes}
        storages = written | {tensor.storage for each in flat for tensor in each.reads}
        registers = Registers(symbols, max((each.argument.number + 1 for each in storages if each.argument), default=0))
        threads, prologue = (1, list[KernelCall]()) if independent else (backend.threads, None)
        plan = Plan(backend.dtype, threads, written, Densities(instructions), registers, prologue, backend.rounding)
        ports = Planner(plan, instructions, self._ticks).ports
        self._kept = [*plan.tables.values(), *(each.array for each in storages if each.array is not None)]
        for kernel in (runtime.serve, data_movement.skip):  # a larger batch may need them, and must not have to compile
            jit.kernel(kernel, ANY_FLOAT)
        drive = jit.kernel(runtime.drive, ANY_FLOAT)
        self._drive, self._progress, self._launch = Kernel(drive), _Progress(), _Progress()
        self.steps_at_once = backend.threads if independent else 1

        if plan.prologue is None:
            self.executables = [Executable(plan.sections)]
        else:
            packing = [list(calls) for calls in share(plan.prologue, backend.threads)]
            self.executables = [first := Executable([Section(1, [packing] if packing else [])])]
            for _ in range(backend.threads):
                self.executables.append(Executable(plan.sections, self.executables[-1].end, first.places))
                self.executables[-1].write(registers)
            first.append(
                [[[drive, *executable.drive_arguments(self._progress)]] for executable in self.executables[1:]]
            )
        self.executables[0].write(registers)
        self._args = (ctypes.c_int64 * 4)(
            *self.executables[0].drive_arguments(self._launch if independent else self._progress)
        )
        self._threads = self.executables[0].threads
        self._pool = shared_pool() if self._threads > 1 else None

        port_sizes = [size for port in ports.values() for size in (port.batch, port.row_bytes)]
        self._scratch_bytes = self.executables[-1].end
        self._binder = Binder(registers, [self._scratch_bytes, *port_sizes, *symbols.wanted])
        self._arena, self._arguments = backend.arena, len(registers.argument_slots)
        self._feeds = ports
        arrays = (*(executable.table for executable in self.executables), *plan.tables.values())
        self.nbytes = self._binder.nbytes + sum(array.nbytes for array in arrays)
        if not self._take(tuple(size.value for size in symbols.variables)):
            raise AssertionError("A guard fails for the sizes that it was recorded with.")

    def bind(self, sizes: Sequence[int]) -> Self | None:
        bound = object.__new__(type(self))  # `copy.copy` would take as long as the binding
        vars(bound).update(vars(self))
        return bound if bound._take(tuple(sizes)) else None

    def _take(self, sizes: tuple[int, ...]) -> bool:
        if not self._binder.bind(self._arena.address, sizes):
            return False
        self._sizes, self._autotuner = sizes, ThreadAutotuner()
        values = self._values = self._binder.wanted()
        (self.scratch_bytes,) = self.resolve([self._scratch_bytes])
        self._ports = [
            (name, addresses, dtype, values.get(batch, batch), values.get(row_bytes, row_bytes))
            for name, (addresses, dtype, batch, row_bytes) in self._feeds.items()
        ]
        return True

    def resolve(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self._values.get, sizes, sizes))

    def run(self, steps: int = 1, feeds: Mapping[str, Feed] = {}) -> int:
        for name, addresses, dtype, batch, row_bytes in self._ports:
            rows, order = feeds[name]
            # The kernels check nothing. The values in `order` are the caller's promise.
            available = rows.nbytes // row_bytes if order is None else len(order)
            if available < steps * batch or rows.dtype != dtype or not rows.flags.c_contiguous:
                raise ValueError(f"The feed {name!r} does not suit {steps} steps of {batch} rows.")
            addresses[0], addresses[1] = address_of(rows), 0 if order is None else address_of(order)
        return self._start(steps)

    def run_once(self, arrays: Mapping[str, np.ndarray]) -> int:
        for name, addresses, _, batch, row_bytes in self._ports:
            rows = arrays[name]
            if rows.nbytes != batch * row_bytes or not rows.flags.c_contiguous:
                raise ValueError(f"The array {name!r} does not suit a step of {batch} rows.")
            addresses[0], addresses[1] = address_of(rows), 0
        return self._start(1)

    def call(self, addresses: Sequence[int]) -> int:
        return self._start(1, addresses[: self._arguments])

    def _start(self, steps: int, addresses: Sequence[int] = ()) -> int:
        binder, arena = self._binder, self._arena
        if binder.sizes is not self._sizes or binder.arena != arena.address or arena.size < self.scratch_bytes:
            arena.reserve(self.scratch_bytes)
            binder.bind(arena.address, self._sizes)
        if self._arguments:
            binder.pass_arguments(addresses)
        _set_progress(self._progress, 0, steps)
        if len(self.executables) > 1:
            _set_progress(self._launch, 0, 1)
        if self._pool is None:
            self._drive(self._args)
            return self._progress[runtime.DONE]
        started, self._args[0] = time.perf_counter(), 0
        if self._autotuner.shares:
            self._pool.run(self._drive, self._args, self._threads)
        else:
            self._drive(self._args)
        self._autotuner.record(time.perf_counter() - started, done := self._progress[runtime.DONE])
        return done

"""The CPU backend and its programs."""

import ctypes
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flatgrad.backends.cpu import jit, link
from flatgrad.backends.cpu.host import CACHE_LINE, default_threads
from flatgrad.backends.cpu.kernels import runtime, traffic
from flatgrad.backends.cpu.plan import Plan, Section, Stage, cut, shifted
from flatgrad.backends.cpu.plan_map import plan_map
from flatgrad.backends.cpu.plan_product import plan_product
from flatgrad.backends.cpu.pool import ANY_FLOAT, MAX_THREADS, Kernel, shared_pool
from flatgrad.backends.cpu.teamwork import Teamwork
from flatgrad.errors import UnsupportedError
from flatgrad.program import Feed, Instruction, Load, Lookup, Loop, Map, Product, Random, Stop, Store
from flatgrad.tensor import Tensor

_first_byte = ctypes.c_char.from_buffer


class CpuBackend:
    """Flat vectors are NumPy arrays. With `timed` set, new programs read the clock after every instruction."""

    def __init__(self, dtype: np.dtype, threads: int | None = None) -> None:
        self.dtype = dtype
        self.threads = min(threads or default_threads(), MAX_THREADS)
        self.timed = False

    def vector(self, values: np.ndarray) -> np.ndarray:
        return values

    def view(self, tensor: Tensor) -> np.ndarray:
        size = self.dtype.itemsize
        strides = [stride * size for stride in tensor.strides]
        return np.ndarray(tensor.shape, self.dtype, tensor.storage.array, tensor.offset * size, strides)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def compile(self, instructions: Sequence[Instruction]) -> "CpuProgram":
        return CpuProgram(self, instructions)


class CpuProgram:
    """A table of kernel calls on fixed buffers. It is not for two threads to run at once.

    Attributes:
        clock: In a timed program, the processor's ticks so far for each of `timed_instructions`.
    """

    def __init__(self, backend: CpuBackend, instructions: Sequence[Instruction]) -> None:
        self._dtype = backend.dtype
        self._step_number = ctypes.c_int64()
        self._ports: dict[str, tuple[ctypes.Array[ctypes.c_int64], int, int]] = {}
        flat = [inner for outer in instructions for inner in (outer.body if isinstance(outer, Loop) else [outer])]
        self.timed_instructions = flat if backend.timed else []
        self._ticks = np.zeros(len(self.timed_instructions) + 2, np.int64)
        self.clock = self._ticks[2:]
        self._tick_slots = iter(range(1, len(self._ticks)))

        plan = Plan(backend.dtype, backend.threads, {tensor.storage for each in flat for tensor in each.writes})
        self._tick(plan)
        for instruction in instructions:
            self._plan(plan, instruction)
        self._link(plan)

    def run(self, steps: int = 1, feeds: Mapping[str, Feed] = {}) -> int:
        for name, (port, batch, row_bytes) in self._ports.items():
            rows, order = feeds[name]
            # The kernels check nothing. The values in `order` are the caller's promise.
            available = rows.nbytes // row_bytes if order is None else len(order)
            if available < steps * batch or rows.dtype != self._dtype or not rows.flags.c_contiguous:
                raise ValueError(f"The feed {name!r} does not suit {steps} steps of {batch} rows.")
            port[0], port[1] = _address(rows), 0 if order is None else _address(order)
        self._args[0] = steps
        if self._pool is None:
            return self._drive(self._args)
        started, self._args[1] = time.perf_counter(), 0
        shares = self._teamwork.shares
        done = self._pool.run(self._drive, self._args, self._threads) if shares else self._drive(self._args)
        self._teamwork.record(time.perf_counter() - started, done)
        return done

    def _link(self, plan: Plan) -> None:
        size, spans = self._dtype.itemsize, link.lifetimes(plan.sections)
        offsets, total = link.place({storage: span for storage, span in spans.items() if storage.array is None}, size)
        try:
            self.arena = np.empty(total + CACHE_LINE, np.uint8)
        except MemoryError:
            raise UnsupportedError(
                f"One step needs {total / 2**30:.1f} GiB, which is not there. Use smaller batches."
            ) from None
        base = -(-self.arena.ctypes.data // CACHE_LINE) * CACHE_LINE
        addresses = {s: base + offsets[s] if s.array is None else s.array.ctypes.data for s in spans}
        self._table = link.write_table(plan.sections, addresses, size)
        self._kept_alive = [*plan.tables.values(), *(storage.array for storage in spans)]
        self.nbytes = self.arena.nbytes + self._table.nbytes + sum(table.nbytes for table in plan.tables.values())
        self._threads = max((len(stage) for section in plan.sections for stage in section.stages), default=1)
        self._pool = shared_pool() if self._threads > 1 else None
        self._teamwork = Teamwork()
        jit.kernel(runtime.serve, ANY_FLOAT)  # a larger batch may need it, and must not have to compile
        self._drive = Kernel(jit.kernel(runtime.drive, ANY_FLOAT))
        self._args = (ctypes.c_int64 * 4)(0, 0, self._table.ctypes.data, ctypes.addressof(self._step_number))

    def _plan(self, plan: Plan, instruction: Instruction) -> None:
        match instruction:
            case Map():
                plan_map(plan, instruction)
            case Product():
                plan_product(plan, instruction)
            case Load(out, port):
                self._plan_copy(plan, out, port, is_store=False)
            case Store(value, port):
                self._plan_copy(plan, value, port, is_store=True)
            case Lookup():
                _plan_lookup(plan, instruction)
            case Random(out, key, salt):
                spans = cut(out.size, plan.tasks_for(out.size), CACHE_LINE)
                plan.add([[[plan.kernel(traffic.random), span.start, span.stop, salt, out, key]] for span in spans])
            case Stop(flag):
                plan.add([[[plan.kernel(traffic.stop), flag]]])
            case Loop(count, body):
                plan.sections.append(Section(count, []))
                plan.changing = {tensor.storage for tensor in instruction.writes}
                for inner in body:
                    self._plan(plan, inner)
                plan.sections.append(Section(1, []))
                plan.changing = None
                return
        plan.note_writes(instruction.writes)
        self._tick(plan)

    def _tick(self, plan: Plan) -> None:
        if self.timed_instructions:
            last = self._ticks.ctypes.data
            plan.add([[[plan.kernel(traffic.tick), last, last + 8 * next(self._tick_slots)]]])

    def _plan_copy(self, plan: Plan, tensor: Tensor, name: str, *, is_store: bool) -> None:
        batch, port = tensor.shape[0], (ctypes.c_int64 * 2)()
        row_bytes = tensor.size // batch * self._dtype.itemsize
        self._ports[name] = port, batch, row_bytes
        kernel = jit.kernel(traffic.copy_rows, ANY_FLOAT, is_store)
        rest = (batch, row_bytes, tensor, ctypes.addressof(self._step_number), ctypes.addressof(port))
        plan.add([[[kernel, span.start, span.stop, *rest]] for span in cut(batch, plan.tasks_for(tensor.size))])


def _address(array: Any) -> int:
    """`array.ctypes.data` takes three times as long, which shows in a prediction on one row."""
    return ctypes.addressof(_first_byte(array)) if array.flags.writeable else array.ctypes.data


def _plan_lookup(plan: Plan, lookup: Lookup) -> None:
    """Threads share the columns, so repeated indices add up in one order."""
    rows, table, indices = lookup.rows, lookup.table, lookup.indices
    kernel, strides = plan.kernel(traffic.lookup, lookup.scatter), (*indices.strides, *rows.strides, *table.strides)
    stage: Stage = []
    for span in cut(table.shape[1], plan.tasks_for(2 * rows.size), CACHE_LINE // plan.dtype.itemsize):
        parts = (shifted(matrix, span.start * matrix.strides[1]) for matrix in (rows, table))
        stage.append([[kernel, indices.size, len(span), table.shape[0], *strides, indices, *parts]])
    plan.add(stage)

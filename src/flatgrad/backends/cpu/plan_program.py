"""Plans a whole program, instruction by instruction. Formulas and products have planners of their own."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.host import CACHE_LINE
from flatgrad.backends.cpu.kernels import data_movement
from flatgrad.backends.cpu.plan import STEP_NUMBER, Plan, Section, Stage, cut, shifted
from flatgrad.backends.cpu.plan_loop import plan_by_rows, shares_of_rows
from flatgrad.backends.cpu.plan_map import plan_map
from flatgrad.backends.cpu.plan_product import plan_product
from flatgrad.backends.cpu.pool import ANY_FLOAT
from flatgrad.core.program import Instruction, Load, Lookup, Loop, Map, Product, Random, Stop, Store
from flatgrad.core.sizes import typical
from flatgrad.core.tensor import Tensor

CACHED_TABLE_BYTES = 4 << 20


class Port(NamedTuple):
    """Where a run puts the addresses of a feed's rows and of their order, and how much one step takes of them."""

    addresses: "ctypes.Array[ctypes.c_int64]"
    dtype: np.dtype
    batch: int
    row_bytes: int


class Planner:
    """Fills a plan.

    Args:
        ticks: If not empty, receives the last reading of the clock, and then a total before and for each instruction.
    """

    def __init__(self, plan: Plan, instructions: Sequence[Instruction], ticks: np.ndarray) -> None:
        self.ports: dict[str, Port] = {}
        self._plan, self._ticks, self._tick_slots = plan, ticks, iter(range(1, len(ticks)))
        self._tick()
        for instruction in instructions:
            self._add(instruction)

    def _add(self, instruction: Instruction) -> None:
        plan = self._plan
        match instruction:
            case Map():
                plan_map(plan, instruction)
            case Product():
                plan_product(plan, instruction)
            case Load(out, port):
                self._add_copy(out, port, is_store=False)
            case Store(value, port):
                self._add_copy(value, port, is_store=True)
            case Lookup():
                self._add_lookup(instruction)
            case Random(out, key, salt):
                spans = cut(out.size, plan.tasks_for(out.size), CACHE_LINE)
                kernel = jit.kernel(data_movement.random, out.dtype, key.dtype)
                plan.add([[[kernel, span.start, span.stop, salt, out, key]] for span in spans])
            case Stop(flag):
                plan.add([[[plan.kernel(data_movement.stop, flag.dtype), flag]]])
            case Loop(count, body):
                plan.changing = {tensor.storage for tensor in instruction.writes}
                # A profile reads the clock between instructions, so it needs the stages.
                if not len(self._ticks) and (spans := shares_of_rows(plan, instruction)):
                    plan_by_rows(plan, instruction, spans)
                else:
                    plan.sections.append(Section(count, []))
                    for inner in body:
                        self._add(inner)
                    plan.sections.append(Section(1, []))
                plan.changing = None
                return
        plan.note_writes(instruction.writes)
        self._tick()

    def _tick(self) -> None:
        if len(self._ticks):
            last = self._ticks.ctypes.data
            self._plan.add([[[self._plan.kernel(data_movement.tick), last, last + 8 * next(self._tick_slots)]]])

    def _add_copy(self, tensor: Tensor, name: str, *, is_store: bool) -> None:
        plan, batch = self._plan, tensor.shape[0]
        port = self.ports[name] = Port(
            (ctypes.c_int64 * 2)(), tensor.dtype, batch, math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
        )
        kernel = jit.kernel(data_movement.copy_rows, ANY_FLOAT, is_store)
        rest = (batch, port.row_bytes, tensor, STEP_NUMBER, ctypes.addressof(port.addresses))
        plan.add([[[kernel, span.start, span.stop, *rest]] for span in cut(batch, plan.tasks_for(tensor.size))])

    def _add_lookup(self, lookup: Lookup) -> None:
        """Threads share the columns, so repeated indices add up in one order."""
        plan, rows, table, indices = self._plan, lookup.rows, lookup.table, lookup.indices
        kernel, strides = (
            plan.kernel(data_movement.lookup, lookup.scatter, lookup.overwrites, indices.dtype, table.dtype),
            (*indices.strides, *rows.strides, *table.strides),
        )
        # Each element of a large column-major table is in a cache line of its own, and a core waits for few at a time.
        misses = table.strides[1] != 1 and typical(table.size) * table.dtype.itemsize > CACHED_TABLE_BYTES
        stage: Stage = []
        for span in cut(
            table.shape[1], plan.tasks_for(rows.size * (16 if misses else 2)), CACHE_LINE // table.dtype.itemsize
        ):
            parts = (shifted(matrix, span.start * matrix.strides[1]) for matrix in (rows, table))
            stage.append([[kernel, indices.size, span.size, table.shape[0], *strides, indices, *parts]])
        plan.add(stage)

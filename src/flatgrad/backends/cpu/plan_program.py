"""Plans a whole program, instruction by instruction. Formulas and products have planners of their own."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.host import CACHE_LINE
from flatgrad.backends.cpu.kernels import data_movement, sorting
from flatgrad.backends.cpu.plan import STEP_NUMBER, Plan, Section, Stage, shifted
from flatgrad.backends.cpu.plan_loop import plan_by_rows, shares_of_rows
from flatgrad.backends.cpu.plan_map import plan_map
from flatgrad.backends.cpu.plan_product import plan_product
from flatgrad.backends.cpu.plan_tiles import plan_tiles
from flatgrad.backends.cpu.pool import ANY_FLOAT
from flatgrad.core.program import (
    CumulativeSum,
    Instruction,
    Load,
    Lookup,
    Loop,
    Map,
    Product,
    Random,
    Sort,
    Stop,
    Store,
    Tiling,
)
from flatgrad.core.sizes import highest, larger, smaller, typical
from flatgrad.core.spans import cut
from flatgrad.core.tensor import Storage, Tensor

CACHED_TABLE_BYTES = 4 << 20
LEAST_SORTED = 16
"""Top-k collects at least so many keys before it sorts them."""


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
        users: dict[Storage, set[Tiling | None]] = defaultdict(set)
        for instruction in instructions if any(each.tiling for each in instructions) else ():
            for view in (*instruction.reads, *instruction.writes):
                users[view.storage].add(instruction.tiling)
        for tiling, (*body,) in groupby(instructions, key=attrgetter("tiling")):
            if tiling is None:
                for instruction in body:
                    self._add(instruction)
                continue
            private = {storage for storage, own in users.items() if storage.is_scratch and own == {tiling}}
            plan_tiles(plan, body, tiling.axes, private)
            for _ in body:  # a profile gives the time to the first
                self._tick()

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
            case Sort():
                self._add_sort(instruction)
            case CumulativeSum(totals, values):
                kernel = jit.kernel(sorting.cumulative_sum, ANY_FLOAT, values.dtype)
                sizes = (values.shape[1], *values.strides, *totals.strides)
                spans = cut(values.shape[0], plan.tasks_for(values.size * 4))
                plan.add([[[kernel, span.size, *sizes, *_from_row(span.start, values, totals)]] for span in spans])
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
        """In a scatter, threads share the columns, so repeated indices add up in one order."""
        plan, rows, table, indices = self._plan, lookup.rows, lookup.table, lookup.indices
        kernel, strides = (
            plan.kernel(data_movement.lookup, lookup.scatter, lookup.combine, indices.dtype, table.dtype),
            (*indices.strides, *rows.strides, *table.strides),
        )
        # Each element of a large column-major table is in a cache line of its own, and a core waits for few at a time.
        misses = table.strides[1] != 1 and typical(table.size) * table.dtype.itemsize > CACHED_TABLE_BYTES
        stage: Stage = []
        tasks = plan.tasks_for(rows.size * (16 if misses else 2))
        if not lookup.scatter and table.strides[1] == 1:
            for span in cut(indices.size, tasks):
                own = _from_row(span.start, indices, rows)
                stage.append([[kernel, span.size, *table.shape[::-1], *strides, *own, table]])
        else:
            for span in cut(table.shape[1], tasks, CACHE_LINE // table.dtype.itemsize):
                parts = (shifted(matrix, span.start * matrix.strides[1]) for matrix in (rows, table))
                stage.append([[kernel, indices.size, span.size, table.shape[0], *strides, indices, *parts]])
        plan.add(stage)

    def _add_sort(self, sort: Sort) -> None:
        plan, order, keys = self._plan, sort.order, sort.keys
        (rows, count), wanted = keys.shape, order.shape[1]
        capacity = smaller(count, larger(2 * wanted, LEAST_SORTED))
        kernel, words = jit.kernel(sorting.sort, ANY_FLOAT, keys.dtype), sorting.scratch_words(highest(capacity))
        sizes = (count, wanted, capacity, -sort.descending, *keys.strides)
        stage: Stage = []
        for span in cut(rows, plan.tasks_for(keys.size * 4 + order.size * 64)):
            scratch = Tensor.dense(Storage(words, order.dtype), (words,))
            stage.append([[kernel, span.size, *sizes, *_from_row(span.start, keys, order), scratch]])
        plan.add(stage)


def _from_row(row: int, *tensors: Tensor) -> list[Tensor]:
    return [shifted(tensor, row * tensor.strides[0]) for tensor in tensors]

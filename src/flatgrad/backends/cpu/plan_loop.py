"""Plans a `Loop` whose examples never meet: each thread takes some of them through all rounds, without waiting."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from operator import attrgetter

from flatgrad.backends.cpu.plan import CYCLES_PER_TASK, Plan, Section, ThreadTask
from flatgrad.backends.cpu.plan_map import plan_map
from flatgrad.backends.cpu.plan_product import plan_product
from flatgrad.core.program import Instruction, Loop, Map, Product
from flatgrad.core.sizes import typical
from flatgrad.core.spans import Span, cut
from flatgrad.core.tensor import Storage, Tensor, ends

_LEAST_ROWS = 4
"""With fewer, a thread takes longer to read all the weights than to multiply by them."""


def shares_of_rows(plan: Plan, loop: Loop) -> list[Span]:
    """Each thread's rows, or none if the loop is better shared stage by stage, or must be."""
    rows = next((view.shape[0] for view in loop.writes if view.ndim), 0)
    if loop.count < 2 or typical(rows) < 2 * _LEAST_ROWS or not _keeps_rows_apart(loop, rows):
        return []
    cycles = (
        sum(typical(math.prod(_shape(each))) * (0.5 if isinstance(each, Product) else 16) for each in loop.body)
        / plan.lanes
    )
    tasks = min(plan.tasks_for(cycles * typical(loop.count)), typical(rows) // _LEAST_ROWS)
    in_stages = cycles / plan.threads + len(loop.body) * CYCLES_PER_TASK
    return cut(rows, tasks, 2) if tasks > 1 and cycles / tasks < in_stages else []


def plan_by_rows(plan: Plan, loop: Loop, spans: list[Span]) -> None:
    plan.sections.append(rounds := Section(loop.count, []))
    alone, tasks = replace(plan, threads=1, writers={}), [ThreadTask() for _ in spans]
    for each in loop.body:
        if isinstance(each, Product):
            plan_product(plan, each, spans)
        elif isinstance(each, Map):
            for span in spans:
                part = each.with_views(partial(_rows_of, rank=len(each.shape), span=span))
                plan_map(alone, replace(part, shape=(span.size, *each.shape[1:])))
        for task, calls in zip(tasks, (calls for stage in rounds.stages for calls in stage), strict=True):
            task += calls
        rounds.stages.clear()
    plan.sections.pop()
    plan.add([plan.repeated(loop.count, task, attrgetter("advance")) for task in tasks])
    plan.note_writes(loop.writes)


def _rows_of(view: Tensor, rank: int, span: Span) -> Tensor:
    if view.ndim < rank or view.shape[0] == 1:
        return view
    return view.restride((span.size, *view.shape[1:]), view.strides, span.start * view.strides[0])


def _shape(instruction: Instruction) -> tuple[int, ...]:
    if isinstance(instruction, Product):
        return tuple(map(max, instruction.a.shape, instruction.b.shape))
    return instruction.shape if isinstance(instruction, Map) else ()


def _keeps_rows_apart(loop: Loop, rows: int) -> bool:
    """Whether every element that the loop writes belongs to one row, and is touched for that row alone."""
    pitches: dict[Storage, int] = {view.storage: view.strides[0] if view.ndim else 0 for view in loop.writes}
    views: dict[Hashable, Tensor] = {}
    for each in loop.body:
        own = [view for view in (*each.reads, *each.writes) if view.storage in pitches]
        if (shape := _shape(each))[:1] != (rows,) or not _is_plain(each) or any(x.ndim != len(shape) for x in own):
            return False
        views |= {view.key: view for view in own}
    return all(_stays_in_its_row(view, rows, pitches[view.storage]) for view in views.values())


def _is_plain(instruction: Instruction) -> bool:
    """A formula that reduces nothing, or rows times a matrix. Those give the same bits however their rows are cut."""
    if not all(_shape(instruction)) or any(view.overlaps for view in instruction.writes):
        return False
    if not isinstance(instruction, Product):
        return all(view.shape == _shape(instruction) for view in instruction.writes)
    out, (rows, matrix) = instruction.out, sorted(instruction.reads, key=lambda view: -typical(view.shape[0]))
    columns = [(out.strides[axis], rows.shape[axis]) for axis in range(1, out.ndim) if out.shape[axis] > 1]
    return matrix.shape[0] == 1 and columns == [(1, 1)]


def _stays_in_its_row(view: Tensor, rows: int, pitch: int) -> bool:
    """The element at an offset belongs to row `offset // pitch % rows`."""
    if pitch <= 0 or (view.shape[0], view.strides[0]) != (rows, pitch) or view.advance % (rows * pitch):
        return False
    first, last = ends(Tensor(view.storage, view.shape[1:], view.strides[1:], view.offset % (rows * pitch)))
    return first >= 0 and last < pitch

"""Plans instructions of one `Tiling`: each thread takes some positions through all of them, one position at a time.

The body is planned once, for one position and one thread. Scratch that nothing else uses shrinks to one position's.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import product

from flatgrad.backends.cpu.plan import Plan, Section, ThreadTask, share, with_addresses
from flatgrad.backends.cpu.plan_map import plan_map
from flatgrad.backends.cpu.plan_product import plan_product
from flatgrad.core.program import Instruction, Map, Product
from flatgrad.core.sizes import larger, same, typical
from flatgrad.core.spans import Span, cut
from flatgrad.core.tensor import Storage, Tensor, broadcast_shapes

_EXAMPLES_PER_TASK = 4


def plan_tiles(plan: Plan, body: Sequence[Instruction], axes: int, private: Set[Storage]) -> None:
    """The first `axes` axes of every instruction are the positions. `private` scratch is used by the body alone."""
    sizes = _shape(body[0])[:axes]
    slots = _slots(body, axes, private)
    stand_ins: dict[tuple[Storage, tuple[int, ...]], Storage] = {}

    def first_position(view: Tensor, rank: int) -> Tensor:
        """Views that move alike share a stand-in for their storage."""
        view = view[(None,) * (rank - view.ndim)]
        if (storage := slots.get(view.storage)) is None:
            moves = tuple(
                0 if same(n, 1) else stride for n, stride in zip(view.shape[:axes], view.strides, strict=False)
            )
            # Its size is 0, so that no plan counts on what lies behind the view.
            storage = stand_ins.setdefault((view.storage, moves), Storage(0, view.dtype))
        return Tensor(storage, view.shape[axes:], view.strides[axes:], view.offset)

    alone = replace(plan, threads=1, sections=[Section(1, [])], prologue=None, writers={}, task_scratch={})
    for instruction in body:
        shape = _shape(instruction)
        own = instruction.with_views(partial(first_position, rank=len(shape)))
        if isinstance(own, Map):
            plan_map(alone, replace(own, shape=shape[axes:]))
        elif isinstance(own, Product):
            plan_product(alone, own)
    calls = [call for stage in alone.sections[0].stages for task in stage for call in task]
    origins = {stand_in: origin for origin, stand_in in stand_ins.items()}

    def stride(view: Tensor, axis: int) -> int:
        return origins[view.storage][1][axis] if view.storage in origins else 0

    def task_for(boxes: Sequence[Sequence[Span]]) -> ThreadTask:
        scratch: dict[Storage, Storage] = {}

        def placed(view: Tensor, box: Sequence[Span]) -> Tensor:
            if view.storage not in origins:
                if view.storage not in scratch:
                    scratch[view.storage] = Storage(view.storage.size, view.dtype)
                return Tensor(scratch[view.storage], (), (), view.offset)
            storage, moves = origins[view.storage]
            start = sum([span.start * move for span, move in zip(box, moves, strict=True)])
            return Tensor(storage, (), (), view.offset + start)

        def nested(box: Sequence[Span]) -> ThreadTask:
            task = calls
            for axis in reversed(range(axes)):
                task = plan.repeated(box[axis].size, task, partial(stride, axis=axis))
            return with_addresses(task, partial(placed, box=box))

        return [call for box in boxes for call in nested(box)]

    plan.add([task_for(boxes) for boxes in share(_boxes(sizes, plan.threads), plan.threads)])
    plan.note_writes(view for instruction in body for view in instruction.writes)


def _shape(instruction: Instruction) -> tuple[int, ...]:
    if isinstance(instruction, Map):
        return instruction.shape
    return broadcast_shapes(view.shape for view in (*instruction.writes, *instruction.reads)) or ()


def _boxes(sizes: Sequence[int], tasks: int) -> list[tuple[Span, ...]]:
    """Examples are cut first, as in the stages around, unless they are too few to share out evenly."""
    order = list(range(len(sizes)))
    if typical(sizes[0]) < _EXAMPLES_PER_TASK * tasks and not same(sizes[0] % tasks, 0):
        order = [*order[1:], 0]
    spans, count = [[Span(0, size)] for size in sizes], 1
    for axis in order:
        spans[axis] = cut(sizes[axis], -(-tasks // count))
        count *= len(spans[axis])
    return list(product(*spans))


def _slots(body: Sequence[Instruction], axes: int, private: Set[Storage]) -> dict[Storage, Storage]:
    """One position's memory for each private storage. A formula may write over what it is the last to read."""
    last_use = {view.storage: time for time, each in enumerate(body) for view in (*each.reads, *each.writes)}
    slots: dict[Storage, Storage] = {}
    busy_until: dict[Storage, int] = {}
    for time, instruction in enumerate(body):
        for target in instruction.writes:
            if target.storage in slots or target.storage not in private:
                continue
            free = [slot for slot, until in busy_until.items() if until < time]
            if isinstance(instruction, Map) and target.shape == instruction.shape:
                read = [view for view in instruction.reads if busy_until.get(slots.get(view.storage)) == time]  # type: ignore[arg-type]
                unlike = {
                    view.storage for view in read if not (view.lies_like(target) and view.offset == target.offset)
                }
                free[:0] = [slots[view.storage] for view in read if view.storage not in unlike]
            slot = slots[target.storage] = free[0] if free else Storage(0, target.dtype)
            slot.size = larger(slot.size, target.strides[axes - 1])
            busy_until[slot] = max(last_use[target.storage], time + 1)
    return slots

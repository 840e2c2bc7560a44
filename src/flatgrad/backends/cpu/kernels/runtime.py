"""The loops that walk a program's table and share its stages among threads.

A table is a run of stages that ends with 0. A stage is its number of tasks, their lengths, and the tasks. A task is a
run of calls that ends with 0. A call is its length, a kernel's address, and the arguments. A negative
number of tasks skips so many words.

Threads meet at a work queue with one slot each. The driver offers task i of a stage by writing its address into slot i,
runs task 0, and then takes back whatever no worker has claimed. So a worker that is asleep or has lost its core holds
nobody up.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from flatgrad.backends.cpu.emitter import INT32, WORD, Emitter, IrValue, Pointer, Variable

SLOT_WORDS = 16
"""Slots lie two cache lines apart. In place of slot 0, the queue holds the following four words."""
IS_RUNNING, YIELD_FUNCTION, SLEEP_FUNCTION, SLEEP_LENGTH = range(4)

WANTED, STARTED, DONE = range(3)
"""The words of a run's progress, which count steps. Drivers that share them take turns. A stop sets `WANTED` to 0."""

_FREE, _CLAIMED = 0, 1
_SPINS, _YIELDS = 500, 1000
_X86_FLUSH_DENORMALS, _ARM_FLUSH_DENORMALS = 0x8040, 1 << 24


def drive(e: Emitter) -> None:
    """Arguments: the queue or 0; the table, the step number's address, the progress."""
    (queue,) = e.words(1)
    table, step_number, progress = e.arrays(3, WORD)

    def takes_a_step() -> IrValue:
        step_number[0] = _count(progress + STARTED)
        return step_number[0] < _peek(progress + WANTED)

    with _without_denormals(e), e.repeat(takes_a_step):
        position, goes_on = e.variable(0), e.variable(1)
        with e.repeat(lambda: table[position.value].differs(0) & goes_on.value.differs(0)):
            stage = table + position.value
            is_shared = (stage[0] > 1) & queue.differs(0)
            with e.when(is_shared):
                for slot, task in _tasks(e, stage, queue, first=1):
                    _post(slot, task.address)
            for slot, task in _tasks(e, stage, queue, first=0, position=position):
                is_mine = e.variable(~is_shared | slot.address.equals(queue))
                with e.when(~is_mine.value):
                    is_mine.value = _replace(slot, task.address, _FREE)
                with e.when(is_mine.value), e.when(run_task(e, task).differs(0)):
                    goes_on.value = e.word(0)
            with e.when(is_shared):
                for slot, _ in _tasks(e, stage, queue, first=1):
                    waited = e.variable(0)
                    with e.repeat(lambda slot=slot: _peek(slot).differs(_FREE)):  # type: ignore[misc]
                        _wait(e, queue.pointer(WORD), waited)
        for is_whole in e.cases(goes_on.value.differs(0)):
            if is_whole:
                _count(progress + DONE)
            else:
                _post(progress + WANTED, e.word(0))


def serve(e: Emitter) -> None:
    """Arguments: the queue, this worker's slot. Returns when it has been idle for a while and no program is running."""
    queue, slot = e.arrays(2, WORD)
    waited = e.variable(0)
    with (
        _without_denormals(e),
        e.repeat(lambda: (waited.value < _SPINS + _YIELDS) | _peek(queue + IS_RUNNING).differs(0)),
    ):
        offer = _peek(slot)
        with e.when(offer > _CLAIMED), e.when(_replace(slot, offer, _CLAIMED)):
            run_task(e, offer.pointer(WORD))
            _post(slot, e.word(_FREE))
            waited.value = e.word(0)
        _wait(e, queue, waited)


def repeat(e: Emitter) -> None:
    """Arguments: a count; the length of a task, the task, and what each of its words gains each time."""
    count, length = e.words(2)
    task = e.args

    def move(times: IrValue | int) -> None:
        for i in e.range(length):
            task[i] += task[length + i] * times

    for _ in e.range(count):
        run_task(e, task)
        move(1)
    move(0 - count)


def _tasks(
    e: Emitter, stage: Pointer, queue: IrValue, first: int, position: Variable | None = None
) -> Iterator[tuple[Pointer, Pointer]]:
    """Each task from `first` on, with its slot. Afterwards `position` has moved past the stage."""
    start = e.variable(1 + stage[0].at_least(-stage[0]) + (stage[1] if first else 0))
    for i in e.range(stage[0], start=first):
        yield queue.pointer(WORD) + i * SLOT_WORDS, stage + start.value
        start.value += stage[1 + i]
    if position:
        position.value += start.value


def run_task(e: Emitter, task: Pointer) -> IrValue:
    position, result = e.variable(0), e.variable(0)
    with e.repeat(lambda: task[position.value].differs(0) & result.value.equals(0)):
        call = task + position.value
        result.value = e.call(call[1], WORD, call + 2)
        position.value += call[0]
    return result.value


def _wait(e: Emitter, queue: Pointer, waited: Variable) -> None:
    """Spin at first, then give the core to whoever wants it, then sleep."""
    for limit in e.switch(waited.value, (_SPINS, _SPINS + _YIELDS, -1)):
        if limit == -1:
            e.call(queue[SLEEP_FUNCTION], INT32, queue[SLEEP_LENGTH].cast("trunc", INT32))
        elif limit > _SPINS:
            e.call(queue[YIELD_FUNCTION], INT32)
        elif e.target.is_x86:
            e.intrinsic("x86.sse2.pause", ir.VoidType())
        elif e.target.is_arm:  # its own hint, YIELD, takes no time on most cores
            e.intrinsic("aarch64.isb", ir.VoidType(), e.constant(15, INT32))
    waited.value += 1


def _peek(cell: Pointer) -> IrValue:
    return IrValue(cell.e, cell.e.builder.load_atomic(cell.ir, "acquire", 8, typ=WORD))


def _post(cell: Pointer, value: IrValue) -> None:
    cell.e.spell("store atomic {}, {} release, align 8", ir.VoidType(), value, cell)


def _count(cell: Pointer) -> IrValue:
    """Add 1, and return what the cell held."""
    return IrValue(cell.e, cell.e.builder.atomic_rmw("add", cell.ir, WORD(1), "monotonic"))


def _replace(cell: Pointer, expected: IrValue, new: int) -> IrValue:
    """Whether the cell held `expected`, and now holds `new`."""
    builder = cell.e.builder
    return IrValue(
        cell.e, builder.extract_value(builder.cmpxchg(cell.ir, expected.ir, WORD(new), "acq_rel", "acquire"), 1)
    )


@contextmanager
def _without_denormals(e: Emitter) -> Iterator[None]:
    """Decaying momentum ends in denormal numbers, which x86 handles very slowly. ARM flushes them to agree with it.

    The caller's mode is restored.
    """
    if e.target.is_x86:
        mode = e.stack(INT32, 2)
        e.intrinsic("x86.sse.stmxcsr", ir.VoidType(), mode)
        mode[1] = mode[0] | _X86_FLUSH_DENORMALS
        e.intrinsic("x86.sse.ldmxcsr", ir.VoidType(), mode + 1)
        yield
        e.intrinsic("x86.sse.ldmxcsr", ir.VoidType(), mode)
    elif e.target.is_arm:
        control = e.intrinsic("aarch64.get.fpcr", WORD)
        e.intrinsic("aarch64.set.fpcr", ir.VoidType(), control | _ARM_FLUSH_DENORMALS)
        yield
        e.intrinsic("aarch64.set.fpcr", ir.VoidType(), control)
    else:
        yield

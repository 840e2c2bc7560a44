"""A program on its way to the table: stages of tasks of kernel calls, whose buffers have no addresses yet.

How work is cut never changes a result. Cuts that would change the order of a sum depend on shapes alone, and threads
take whole pieces. With symbolic sizes, the number of calls is fixed and some may turn out to have no work.

Moving data between cores can cost more than computing it. So each thread keeps to the same share of a buffer where it
can: the same part of its slowest axis, which is the batch for activations and the output unit for weights.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.binding import Registers
from flatgrad.backends.cpu.host import processor
from flatgrad.backends.cpu.kernels import data_movement, runtime
from flatgrad.backends.cpu.kernels.bfloat16 import Rounding
from flatgrad.backends.cpu.pool import ANY_FLOAT
from flatgrad.backends.cpu.sparsity import Densities
from flatgrad.core.sizes import Symbolic, highest, lowest, smaller, typical
from flatgrad.core.spans import cut
from flatgrad.core.tensor import Storage, Tensor

T = TypeVar("T")

Word = int | Symbolic | Tensor
"""A tensor stands for the address of its first element, and a symbolic float for its bits."""
KernelCall = list[Word]
"""A kernel's address and its arguments."""
ThreadTask = list[KernelCall]
Stage = list[ThreadTask]
"""Tasks that may run at the same time."""

STEP_NUMBER = Tensor.dense(Storage(0, np.dtype(np.int64)), ())
"""Stands for the word in which the driver counts the steps of a run."""

CYCLES_PER_TASK = 6000
"""Less work than this is done sooner than it is handed to another core."""

BYTES_PER_TASK = 8192
"""Less data than this is fetched from another core sooner than work is handed to it."""


class Section(NamedTuple):
    """Stages that run `rounds` times."""

    rounds: int
    stages: list[Stage]


@dataclass
class Plan:
    """Collects the stages of one program.

    Attributes:
        dtype: The float type of the kernels that are being planned.
        written: The storages that the program writes.
        prologue: If steps are independent, the calls to make once before all of them; otherwise None.
        rounding: How the operands of products are rounded to 16 bits, if they do.
        changing: Inside a loop, the storages that it writes; otherwise None.
        seams: For a flat vector, where the results of products start and end in it.
        writers: Among how many threads the last write to a storage was shared.
        tables: Arrays whose addresses are in the calls, by what they hold.
    """

    dtype: np.dtype
    threads: int
    written: set[Storage]
    densities: Densities
    registers: Registers
    prologue: list[KernelCall] | None = None
    rounding: Rounding | None = None
    sections: list[Section] = field(default_factory=lambda: [Section(1, [])])
    changing: set[Storage] | None = None
    seams: dict[Storage, set[int]] = field(default_factory=dict)
    writers: dict[Storage, int] = field(default_factory=dict)
    tables: dict[Hashable, np.ndarray] = field(default_factory=dict)
    task_scratch: dict[tuple[int, np.dtype], Storage] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        return processor().vector_bytes // self.dtype.itemsize

    def in_type(self, dtype: np.dtype) -> "Plan":
        """The same plan, for kernels of another float type."""
        return self if dtype == self.dtype else replace(self, dtype=dtype, rounding=None)

    def kernel(self, generator: jit.Generator, *options: Hashable) -> int:
        return jit.kernel(generator, self.dtype, *options)

    def add(self, stage: Stage, *, before_loop: bool = False) -> None:
        if stage := [task for task in stage if task]:
            self.sections[-2 if before_loop else -1].stages.append(stage)

    def tasks_for(self, cycles: float, operands: Iterable[Tensor] = ()) -> int:
        """How many threads so much work can keep busy, or more if that leaves operands on the cores that wrote them."""
        tasks = max(1, min(self.threads, int(typical(cycles) // CYCLES_PER_TASK)))
        for operand in operands:
            if (writers := self.writers.get(operand.storage, 1)) > tasks:
                tasks = max(tasks, min(writers, typical(operand.size) * operand.dtype.itemsize // BYTES_PER_TASK))
        return tasks

    def note_writes(self, targets: Iterable[Tensor]) -> None:
        """Remember that the last stage wrote these."""
        for stage in self.sections[-1].stages[-1:]:
            self.writers |= {target.storage: len(stage) for target in targets}

    def repeated(self, count: int, task: ThreadTask, stride: Callable[[Tensor], int]) -> ThreadTask:
        """A task that runs `count` times, while each address in it moves on by its `stride` in elements."""
        words = task_words(task)
        moves = [stride(word) * word.storage.dtype.itemsize if type(word) is Tensor else 0 for word in words]
        return [[self.kernel(runtime.repeat), count, len(words), *words, *moves]]

    def continued(self, count: int, first: ThreadTask, second: ThreadTask) -> ThreadTask:
        """A task that runs `count` times, while each word goes on changing as from its `first` time to its `second`."""
        words = task_words(first)
        moves = [0 if a is b else _distance(a, b) for a, b in zip(words, task_words(second), strict=True)]
        return [[self.kernel(runtime.repeat), count, len(words), *words, *moves]]

    def scratch(self, task: int, size: int) -> Tensor:
        """Memory for use within one task. It is the same for all instructions, so it stays in that core's cache."""
        storage = self.task_scratch.setdefault((task, self.dtype), Storage(0, self.dtype))
        storage.size = max(storage.size, size)
        return Tensor(storage, (size,), (1,))


def task_words(task: ThreadTask) -> list[Word]:
    """See `kernels.runtime` for the layout."""
    words: list[Word] = []
    for call in task:
        words.append(len(call) + 1)
        words += call
    words.append(0)
    return words


def _distance(a: Word, b: Word) -> Word:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (b.offset - a.offset) * a.dtype.itemsize
    return b - a  # type: ignore[return-value]


def with_addresses(task: ThreadTask, change: Callable[[Tensor], Tensor]) -> ThreadTask:
    return [[change(word) if type(word) is Tensor else word for word in call] for call in task]


def unless_empty(kernel: int, *sizes: int) -> int:
    """The kernel's address or, in a call where one of the sizes is 0, that of one that does nothing."""
    for size in sizes:
        if lowest(size) < 1:
            skip = jit.kernel(data_movement.skip, ANY_FLOAT)
            kernel = (kernel - skip) * smaller(size, 1) + skip
    return kernel


def share(pieces: Sequence[T], tasks: int) -> Iterator[Sequence[T]]:
    """Neighbouring pieces for each task."""
    return (pieces[part.start : part.stop] for part in cut(len(pieces), tasks))


def shifted(tensor: Tensor, elements: int) -> Tensor:
    """The address so many elements further on."""
    return Tensor(tensor.storage, (), (), tensor.offset + elements, tensor.advance)


def separates(axes: Sequence[tuple[int, int]], index: int) -> bool:
    """Of a view given as (size, stride) pairs: whether positions that differ on one axis are different elements."""
    own, reach = abs(axes[index][1]), 1
    moves = [(abs(stride), size) for size, stride in axes if highest(size) > 1]
    for stride, size in sorted(moves, key=itemgetter(0)):
        if stride is not reach and own <= stride < reach:
            return False
        reach = stride * size if stride is reach else reach + stride * (size - 1)
    return own > 0

"""Leaves the rows of a gradient that are all zeros out of its products: those of padding, and of ignored labels.

A sum keeps its order and loses only zeros, so its result is the same.
"""

from collections.abc import Callable

import numpy as np

from flatgrad.backends.cpu.kernels import zero_rows
from flatgrad.backends.cpu.offsets import IndexBlock
from flatgrad.backends.cpu.plan import KernelCall, Plan, ThreadTask, task_words, unless_empty
from flatgrad.core.sizes import highest
from flatgrad.core.tensor import Storage, Tensor

_LEAST_ROWS, _LEAST_WORK = 32, 96 * 96

_COUNT = Tensor.dense(Storage(0, np.dtype(np.int64)), ())
"""Stands for the number of rows that stay."""


def repays_search(rows: int, work: int) -> bool:
    """With so many multiply-adds for each row, a look at it costs about 1% where none is zero."""
    return rows >= _LEAST_ROWS and work >= _LEAST_WORK


def without_zero_rows(
    plan: Plan,
    block: IndexBlock,
    name: str,
    gradient: Tensor,
    width: int,
    calls_for: Callable[[IndexBlock], ThreadTask],
    cleared: tuple[Tensor, int] | None = None,
) -> ThreadTask:
    """The calls for what stays of a block of rows.

    Args:
        name: That of the gradient among the block's two operands.
        cleared: The other operand and the width of its rows, if they are results that must become zeros.
    """
    (other,), most = set(block.table) - {name}, highest(block.size)
    storage = Storage(2 * most, np.dtype(np.int64))
    kept = {name: Tensor(storage, (), ()), other: Tensor(storage, (), (), most)}
    words = task_words(calls_for(block._replace(table=kept, given_size=_COUNT)))
    places = [place for place, word in enumerate(words) if word is _COUNT]
    results, columns = cleared or (gradient, 0)
    kernel = unless_empty(plan.kernel(zero_rows.without_zero_rows), block.size, width)
    tables = [block.table[name], block.table[other], *kept.values()]
    arguments: KernelCall = [block.size, width, columns, gradient, results, *tables]
    return [[kernel, *arguments, len(places), *places, *(0 if word is _COUNT else word for word in words)]]

"""Kernels check no addresses, so the views and sizes of a program are checked once, before it is compiled."""

from collections.abc import Iterable
from operator import itemgetter

import numpy as np

from flatgrad.core.garbage import collector_paused
from flatgrad.core.ops import Ops
from flatgrad.core.program import Instruction, Loop, Program
from flatgrad.core.sizes import current
from flatgrad.core.tensor import Tensor, ends
from flatgrad.errors import ShapeError, UnsupportedError

_BEYOND_ANY_MEMORY = 2**58


@collector_paused()
def compile_checked(ops: Ops) -> Program:
    _check_bounds(ops.instructions)
    buffers = (
        (current(view.storage.size), instruction.label)
        for instruction in ops.instructions
        for view in instruction.writes
    )
    size, label = max(buffers, key=itemgetter(0), default=(0, ""))
    try:
        # Planning takes time and memory in proportion to the buffers. Asking for pages, untouched, takes neither.
        np.empty(min(size, _BEYOND_ANY_MEMORY), ops.backend.dtype)
        return ops.compile()
    except MemoryError:
        raise UnsupportedError(
            f"There is no memory for a step that needs {size:,} values in {label!r}. Use smaller batches or inputs."
        ) from None


def _check_bounds(instructions: Iterable[Instruction], rounds: int = 1) -> None:
    """Refuse instructions that would touch memory outside their buffers in any of `rounds` rounds."""
    checked = set()
    for instruction in instructions:
        if isinstance(instruction, Loop):
            _check_bounds(instruction.body, instruction.count)
            continue
        for view in (*instruction.reads, *instruction.writes):
            if (key := view.key) in checked:
                continue
            checked.add(key)
            if all(view.shape) and not _is_inside(view, rounds):
                raise ShapeError(
                    f"In {instruction.label!r}, the view {view} reaches outside its buffer of {view.storage.size} "
                    "values. The layer's sizes do not suit its input, or its code is at fault."
                )


def _is_inside(view: Tensor, rounds: int) -> bool:
    first, last = ends(view)
    if move := (rounds - 1) * view.advance:
        first, last = first + min(move, 0), last + max(move, 0)
    return first >= 0 and last < view.storage.size

"""Kernels check no addresses, so every view of a program is checked once, before it is compiled."""

from collections.abc import Iterable

from flatgrad.errors import ShapeError
from flatgrad.program import Instruction, Loop
from flatgrad.tensor import Tensor


def check_bounds(instructions: Iterable[Instruction], rounds: int = 1) -> None:
    """Refuse instructions that would touch memory outside their buffers in any of `rounds` rounds."""
    for instruction in instructions:
        if isinstance(instruction, Loop):
            check_bounds(instruction.body, instruction.count)
            continue
        for view in (*instruction.reads, *instruction.writes):
            if view.size and not _is_inside(view, rounds):
                raise ShapeError(
                    f"In {instruction.label!r}, the view {view} reaches outside its buffer of {view.storage.size} "
                    "values. The layer's sizes do not suit its input, or its code is at fault."
                )


def _is_inside(view: Tensor, rounds: int) -> bool:
    moves = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    moves.append((rounds - 1) * view.advance)
    first = view.offset + sum(move for move in moves if move < 0)
    last = view.offset + sum(move for move in moves if move > 0)
    return first >= 0 and last < view.storage.size

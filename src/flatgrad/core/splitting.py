"""Cuts a recording into a forward and a backward program, which may run in separate calls."""

from collections.abc import Sequence
from typing import NamedTuple

from flatgrad.core.dead_code import eliminate_dead_code, without_history
from flatgrad.core.program import Instruction
from flatgrad.core.sizes import opaque
from flatgrad.core.tensor import Argument, Storage, Tensor

_ALIGNMENT = 64


class Halves(NamedTuple):
    """Both take the same arguments. The backward half only reads the saved values, so it may run several times.

    Attributes:
        saved_bytes: The size of the argument that carries values from a forward call to its backward calls.
    """

    forward: list[Instruction]
    backward: list[Instruction]
    saved_bytes: int


def split(instructions: Sequence[Instruction], at: int, saved: int) -> Halves:
    """Cut in front of instruction `at`. The scratch that both halves use moves into the argument numbered `saved`."""
    needed: set[Storage] = set()
    backward = eliminate_dead_code(instructions[at:], needed)
    forward = eliminate_dead_code(instructions[:at], needed)
    later = {view.storage for each in backward for view in (*each.reads, *each.writes)}
    homes, end = dict[Storage, Storage](), 0
    for storage in (view.storage for each in forward for view in each.writes):
        if storage.is_scratch and storage in later and storage not in homes:
            homes[storage] = Storage(storage.size, storage.dtype, rounds=storage.rounds, argument=Argument(saved, end))
            end = opaque(end + -(-storage.size * storage.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)

    def moved(view: Tensor) -> Tensor:
        if (home := homes.get(view.storage)) is None:
            return view
        return Tensor(home, view.shape, view.strides, view.offset, view.advance)

    first, second = (without_history([each.with_views(moved) for each in half]) for half in (forward, backward))
    return Halves(first, second, end)

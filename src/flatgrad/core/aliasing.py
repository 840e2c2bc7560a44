"""Alias analysis: which elements views touch, and the check that nothing a gradient depends on is overwritten."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from flatgrad.core.program import Instruction, Loop, Map, Product
from flatgrad.core.sizes import are_static
from flatgrad.core.tensor import Storage, Tensor, ends
from flatgrad.errors import ConfigurationError


def spread(view: Tensor, rounds: int, first: int = 0) -> Tensor:
    """A view that moves in a loop, with an axis in front for its rounds from `first` on."""
    shape, strides = (rounds - first, *view.shape), (view.advance, *view.strides)
    return Tensor(view.storage, shape, strides, view.offset + first * view.advance)


def collapsed(view: Tensor) -> Tensor:
    """With size 1 on the axes along which it is broadcast."""
    return view.restride((n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)), view.strides)


def meet(a: Tensor, b: Tensor) -> bool:
    """Whether two views have an element in common. With symbolic sizes, whether that cannot be ruled out."""
    if a.storage is not b.storage or not (all(a.shape) and all(b.shape)):
        return False
    if _are_apart(_moves(a), _moves(b), ends(b)[0] - ends(a)[0]):
        return False
    if not all(are_static((view.offset, *view.shape, *view.strides)) for view in (a, b)):
        return True
    memory = as_strided(np.empty(1, np.int8), (max(a.offset, b.offset) + 1,), (1,))  # never read
    one, other = (as_strided(memory[view.offset :], view.shape, view.strides) for view in (a, b))
    return np.shares_memory(one, other)


def _moves(view: Tensor) -> list[tuple[int, int]]:
    return [(abs(stride), size) for stride, size in zip(view.strides, view.shape, strict=True) if stride and size > 1]


def _are_apart(a: list[tuple[int, int]], b: list[tuple[int, int]], shift: int) -> bool:
    """A proof for views given by strides and sizes, of which `b` starts `shift` elements after `a`.

    Views that interleave are apart if their parts within one longest stride are.
    """

    if shift >= _reach(a) or -shift >= _reach(b):
        return True
    if not (a or b):
        return False
    pitch = max([stride for stride, _ in (*a, *b)])
    a, b = ([move for move in moves if move[0] != pitch] for moves in (a, b))
    if _reach(a) > pitch or _reach(b) > pitch:
        return False
    return _are_apart(a, b, shift := shift % pitch) and _are_apart(a, b, shift - pitch)


def _reach(moves: list[tuple[int, int]]) -> int:
    reach = 1
    for stride, size in moves:
        reach += stride * (size - 1)
    return reach


class _Write(NamedTuple):
    view: Tensor
    replaces: bool
    loop: Loop | None
    first_round: int


class LaterWrites:
    """What is written after the instruction at which a walk from the end of a program stands."""

    def __init__(self) -> None:
        self._writes: dict[Storage, list[_Write]] = defaultdict(list)

    def note(self, instruction: Instruction, loop: Loop | None, first_round: int = 0) -> None:
        for index, view in enumerate(instruction.writes):
            replaces = isinstance(instruction, Product) and not instruction.accumulate
            replaces |= isinstance(instruction, Map) and instruction.statements[index].combine == "set"
            self._writes[view.storage].append(_Write(view, replaces, loop, first_round))

    def change(self, view: Tensor, loop: Loop | None, *, by_replacing: bool = False) -> bool:
        """Whether they change what the view holds."""
        for write in self._writes.get(view.storage, ()):
            if by_replacing and not write.replaces:
                continue
            in_step = write.loop is loop and write.view.advance == view.advance
            own = view if in_step else spread(view, loop.count if loop else 1)
            other = spread(write.view, write.loop.count if write.loop else 1, write.first_round)
            if meet(own, other):
                return True
        return False

    def check(self, instruction: Instruction, loop: Loop | None) -> None:
        """`note` an instruction that is to be differentiated, unless what it reads or writes does not last."""
        is_replaced = any(self.change(view, loop, by_replacing=True) for view in instruction.writes)
        self.note(instruction, loop)
        if is_replaced or any(self.change(view, loop) for view in instruction.reads):
            raise ConfigurationError(
                "It writes in place over values that its gradient needs. Put each result into a new tensor, "
                "carry a state from step to step with ctx.ops.scan, or give the gradient by hand with Flow."
            )

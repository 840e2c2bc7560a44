"""Dead code elimination, and the contraction of scratch that one round of a loop alone uses."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from flatgrad.core.program import Instruction, Loop, Map, Stop, Store
from flatgrad.core.tensor import Storage, Tensor


def eliminate_dead_code(instructions: Sequence[Instruction], needed: set[Storage] | None = None) -> list[Instruction]:
    """Drop the work whose results nothing reads, so that layers need not ask what is wanted of them."""
    needed = set() if needed is None else needed

    def is_needed(tensor: Tensor) -> bool:
        return not tensor.storage.is_scratch or tensor.storage in needed

    kept = []
    for instruction in reversed(instructions):
        if isinstance(instruction, Loop):
            known = -1
            while known != len(needed):  # a round may read what a later instruction wrote in the round before
                known, body = len(needed), eliminate_dead_code(instruction.body, needed)
            instruction = replace(instruction, body=tuple(body))
        elif isinstance(instruction, Map) and not all(map(is_needed, instruction.writes)):
            statements = tuple(s for s in instruction.statements if is_needed(s.target))
            instruction = replace(instruction, statements=statements)
        if isinstance(instruction, Store | Stop) or any(map(is_needed, instruction.writes)):
            needed.update(tensor.storage for tensor in instruction.reads)
            kept.append(instruction)
    return kept[::-1]


def without_history(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Scratch has a part for each round of its loop. Where no backward pass reads them, the rounds share one."""
    if not any(isinstance(instruction, Loop) for instruction in instructions):
        return list(instructions)
    uses = Counter(
        storage for each in instructions for storage in {view.storage for view in (*each.reads, *each.writes)}
    )
    single = {
        storage: Storage(storage.size // storage.rounds, storage.dtype)
        for storage in uses
        if storage.is_scratch and storage.rounds > 1 == uses[storage]
    }

    def shared(view: Tensor) -> Tensor:
        if (storage := single.get(view.storage)) is None:
            return view
        return Tensor(storage, view.shape, view.strides, view.offset % (storage.size or 1))

    return [each.with_views(shared) if isinstance(each, Loop) else each for each in instructions]

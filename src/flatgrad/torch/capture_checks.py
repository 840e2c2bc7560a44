"""Keeps the tests of tensors that guard a `raise` in Dynamo's graph, where it would stop at them."""

import dis
from collections.abc import Sequence
from typing import Any

from torch._dynamo.variables import (
    ConstantVariable,
    SymNodeVariable,
    TensorVariable,
)

from flatgrad.torch import intrinsics
from flatgrad.torch.variables import Variable, example_of

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def _leads_to_raise(instructions: Sequence[Any], start: int) -> bool:
    for instruction in instructions[start:]:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if instruction.opcode in _JUMPS or instruction.opname.startswith(("RETURN", "YIELD")):
            return False
    return False


def _is_unknown(test: Variable) -> bool:
    """Whether it depends on the values of tensors."""
    if type(test) is TensorVariable:
        return bool(example_of(test).numel() == 1)
    return type(test) is SymNodeVariable and not test.sym_num.node.has_hint()


def keep_check(tx: Any) -> None:
    """A test of tensors that guards a `raise` is taken to pass. The program checks that it does."""
    instruction = tx.instructions[at := tx.instruction_pointer]
    name = instruction.opname
    if not (
        name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")) and _is_unknown(test := tx.stack[-1].realize())
    ):
        return
    for start, jumps in ((at + 1, True), (tx.indexof[instruction.target], False)):
        if _leads_to_raise(tx.instructions, start) and tx.output.is_root_tracer():
            expected = jumps == name.endswith("TRUE")
            message = f"An argument fails the check at {tx.f_code.co_filename}, line {tx.lineno}."
            tx.output.create_proxy("call_function", intrinsics.check, (test.as_proxy(), expected, message), {})
            tx.stack[-1] = ConstantVariable.create(expected)
            return

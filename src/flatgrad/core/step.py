"""What all parts of one program share while it is recorded: its changing numbers, its random draws and its checks."""

import itertools
from typing import NamedTuple

from flatgrad.core.expr import Expr
from flatgrad.core.ops import Ops
from flatgrad.core.program import Statement
from flatgrad.core.step_values import StepValues
from flatgrad.core.tensor import Tensor
from flatgrad.errors import FlatgradError


class Guard(NamedTuple):
    """A flag that stops a run, and the error to raise for it."""

    flag: Tensor
    error: type[FlatgradError]
    message: str


class Step:
    """One program in the making.

    Attributes:
        values: Numbers that change between steps, such as schedules.
        salts: Numbers that keep its random draws apart.
    """

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self.values = StepValues(ops)
        self.guards: list[Guard] = []
        self.salts = itertools.count()

    def guard(self, flag: Tensor, error: type[FlatgradError], message: str) -> None:
        """Stop here with an error if the constant `flag` has been raised."""
        self.guards.append(Guard(flag, error, message))
        self.ops.stop_if(flag)

    def forbid(self, violation: Expr, error: type[FlatgradError], message: str) -> None:
        """Stop here with an error if any element of `violation` is true."""
        flag = self.ops.constant(0)
        self.ops.map(Statement(flag, violation, "flag"))
        self.guard(flag, error, message)

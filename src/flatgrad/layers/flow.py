"""What a forward pass gives, and how gradients by hand and derived ones work inside each other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flatgrad.core.autodiff import derive
from flatgrad.core.expr import Expr, as_expr
from flatgrad.core.ops import Ops, as_tuple
from flatgrad.core.program import Instruction
from flatgrad.core.recorder import CustomVjp
from flatgrad.core.tensor import Storage, Tensor
from flatgrad.errors import ConfigurationError

Backward = Callable[[Tensor], Any]
"""Records the backward pass, given the gradient at the output, which it must not overwrite.

It writes each parameter's gradient to `ctx.grads`, and returns the gradient at the input, or a tuple with one per
input. Each is a formula that broadcasts to its input, or None.
"""


class Flow(Expr):
    """What `forward` returns to give its output a mask of its own, or a gradient by hand. It is also that formula.

    Attributes:
        backward: None to have the gradient derived.
        mask: What goes on with the output. By default it is the input's, as far as that still fits.
    """

    __slots__ = ("backward", "mask", "value")

    def __init__(self, value: Any, backward: Backward | None = None, mask: Any = ...) -> None:
        self.value: Tensor = value
        self.backward: Any = backward
        self.mask: Tensor | None = mask

    @property
    def formula(self) -> Expr:
        return as_expr(self.value)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.value, self.backward, self.mask))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def _replace(self, **changes: Any) -> Flow:
        return Flow(**{"value": self.value, "backward": self.backward, "mask": self.mask, **changes})


@dataclass(frozen=True)
class Recorded:
    """One vertex's part of the tape. Calling it is the `backward` that a pass by hand around this one asks for."""

    ops: Ops
    loss: Tensor
    inputs: Sequence[Tensor]
    params: Mapping[str, Tensor]
    grads: Mapping[str, Tensor]
    gives_tuple: bool
    tape: Sequence[Instruction] = ()
    output: Expr | None = None

    def __call__(self, dy: Expr) -> Any:
        assert self.output is not None
        seeds = [(self.output, dy), (self.loss, as_expr(1))]
        found = derive(self.ops, self.tape, seeds, [*self.inputs, *self.params.values()])
        for key, gradient in zip(self.params, found[len(self.inputs) :], strict=True):
            self.ops.assign(self.grads[key], 0 if gradient is None else gradient)
        keys = [x.key for x in self.inputs]
        dx = tuple(found[i] if key not in keys[:i] else None for i, key in enumerate(keys))
        return dx if self.gives_tuple or len(dx) > 1 else dx[0]

    def settled(self, start: int, flow: Flow, trained: Callable[[], Collection[str]]) -> Flow:
        """`flow`, for the tape from `start` on, after noting its gradient there if it gives one by hand."""
        y = self.ops.compute(flow.value)
        if flow.backward is not None and not isinstance(flow.backward, Recorded):
            y = self._custom_vjp(start, y, flow.backward, trained())
        return Flow(y, replace(self, tape=self.ops.tape[start:], output=y), flow.mask)

    def _custom_vjp(self, start: int, y: Tensor, backward: Backward, trained: Collection[str]) -> Tensor:
        ops, written = self.ops, _written(self.ops.tape[start:])
        if y.storage not in written:  # a view of the input would share its gradient
            y = ops.assign(ops.empty_like(y), y)

        def gradients(dy: Expr | None, d_loss: Expr | None = None) -> list[Any]:
            for view in self.grads.values():
                if view.storage not in written:
                    ops.assign(view, 0)
            first = len(ops.tape)
            dx = as_tuple(backward(ops.compute(as_expr(0) if dy is None else dy).broadcast_to(y.shape)))
            given = written | _written(ops.tape[first:])
            if forgotten := [key for key in trained if self.grads[key].storage not in given]:
                raise ConfigurationError(
                    f"Its backward pass gives no gradient for {', '.join(forgotten)}. Write each to ctx.grads, "
                    "or return the output alone to have all gradients derived."
                )
            return [*(dx or [None] * len(self.inputs)), *(self.grads[key] for key in self.params)]

        outputs = [y, self.loss] if self.loss.storage in written else [y]
        ops.custom_vjp(start, outputs, [*self.inputs, *self.params.values()], gradients)
        return y


def _written(tape: Sequence[Instruction]) -> set[Storage]:
    return {view.storage for instruction in CustomVjp.unfolded(tape) for view in instruction.writes}

"""What a forward pass gives, and how a gradient by hand goes onto the tape as a custom VJP."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from flatgrad.core.expr import Expr, as_expr
from flatgrad.core.ops import Ops, as_tuple
from flatgrad.core.program import Instruction
from flatgrad.core.recorder import CustomVjp
from flatgrad.core.tensor import Storage, Tensor
from flatgrad.errors import ConfigurationError

Backward = Callable[[Tensor], Expr | Sequence[Expr | None] | None]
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
        self.backward = backward
        self.mask: Tensor | None = mask

    @property
    def formula(self) -> Expr:
        if self.backward is not None:
            raise ConfigurationError(
                "A Flow with a backward pass is used in a formula, which would lose that pass. Return it from forward, "
                "or call the apply method of the layer that makes it."
            )
        return as_expr(self.value)


def with_custom_vjp(
    ops: Ops,
    start: int,
    y: Tensor,
    backward: Backward,
    *,
    inputs: Sequence[Tensor],
    params: Mapping[str, Tensor],
    grads: Mapping[str, Tensor],
    trained: Collection[str],
    loss: Tensor,
) -> Tensor:
    """`y`, with `backward` as the gradient of the tape from `start` on. It must write all `trained` grads."""
    written = _written(ops.tape[start:])
    if y.storage not in written:  # a view of the input would share its gradient
        y = ops.assign(ops.empty_like(y), y)

    def gradients(dy: Expr | None, d_loss: Expr | None = None) -> list[Expr | None]:
        for view in grads.values():
            if view.storage not in written:
                ops.assign(view, 0)
        first = len(ops.tape)
        dx = as_tuple(backward(ops.compute(as_expr(0) if dy is None else dy).broadcast_to(y.shape)))
        given = written | _written(ops.tape[first:])
        if forgotten := [key for key in trained if grads[key].storage not in given]:
            raise ConfigurationError(
                f"Its backward pass gives no gradient for {', '.join(forgotten)}. Write each to ctx.grads, "
                "or return the output alone to have all gradients derived."
            )
        return [*(dx or [None] * len(inputs)), *(grads[key] for key in params)]

    ops.custom_vjp(start, [y, loss] if loss.storage in written else [y], [*inputs, *params.values()], gradients)
    return y


def _written(tape: Sequence[Instruction]) -> set[Storage]:
    return {view.storage for instruction in CustomVjp.unfolded(tape) for view in instruction.writes}

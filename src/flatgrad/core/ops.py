"""The operations that layers, losses and updaters are written against."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

from flatgrad.core.autodiff import derive
from flatgrad.core.convolution import ConvolutionOps
from flatgrad.core.expr import Expr, Operand, as_expr, exp, log, stop_gradient, where
from flatgrad.core.recorder import channels_last, shape_of
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, ShapeError

__all__ = ["Ops", "channels_last", "shape_of"]

ScanStep = Callable[[Any, Any], tuple[Any, Any]]
"""From a state and one step of some series to the next state and an output. Each is one array or a tuple of them."""


def as_tuple(arrays: Any) -> tuple[Any, ...]:
    return tuple(arrays) if isinstance(arrays, tuple | list) else () if arrays is None else (arrays,)


def packed_like(model: Any, arrays: Sequence[Any]) -> Any:
    """The inverse of `as_tuple`."""
    return tuple(arrays) if isinstance(model, tuple | list) else None if model is None else arrays[0]


class Ops(ConvolutionOps):
    """Records one program. Calling an operation computes nothing: a backend replays the record for every batch.

    Activations are indexed as in DL4J, `(N, C, *space)`, whatever their order in memory. Results are new scratch
    tensors unless `out` is given, and unused ones cost nothing.

    Args:
        independent: The promise of `Backend.compile`, that no step depends on another.
        symbols: Where its symbolic sizes come from, if it has any.
    """

    def grad(self, value: Expr, x: Tensor) -> Tensor:
        """The gradient of the sum of `value` by `x`. It can itself be differentiated."""
        (gradient,) = derive(self, self.tape, [(value, 1)], [x])
        return self.zeros(*x.shape) if gradient is None else gradient

    def zeros(self, *shape: int) -> Tensor:
        return self.constant(0).broadcast_to(shape)

    def arrange(self, value: Expr, order: Sequence[int] | None = None) -> Tensor:
        """The same values with their axes in this order in memory, slowest first: by default with the channels last."""
        out = self.empty(
            shape := shape_of(value), channels_last(len(shape)) if order is None else order, self.dtype_of(value)
        )
        return value if isinstance(value, Tensor) and value.lies_like(out) else self.assign(out, value)

    def concat(self, values: Sequence[Expr], axis: int = 1) -> Tensor:
        shapes = [shape_of(value) for value in values]
        axis %= len(shapes[0])
        others = [(*shape[:axis], *shape[axis + 1 :], len(shape)) for shape in shapes]
        if any(sizes != others[0] for sizes in others):
            raise ShapeError(f"Arrays of shapes {', '.join(map(str, shapes))} cannot be joined along axis {axis}.")
        ends = list(accumulate(shape[axis] for shape in shapes))
        y = self.activations(
            (*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :]), dtype=self.dtype_of(reduce(operator.add, values))
        )
        for value, shape, end in zip(values, shapes, ends, strict=True):
            self.assign(y[(*[slice(None)] * axis, slice(end - shape[axis], end))], value)
        return y

    def scatter(self, rows: Tensor, indices: Tensor, count: int) -> Tensor:
        """A table of `count` rows, in which each is the sum of the `rows` that have its index."""
        table = self.assign(self.empty((count, rows.shape[1]), dtype=rows.dtype), 0)
        self.add_at(table, indices, rows)
        return table

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`total + a @ b`. It takes over the memory of `total`, which nothing else may read."""
        return self.matmul(a, b, out=total, accumulate=True)

    def softmax(self, z: Expr, axis: int = 1) -> Tensor:
        return softmax(self, z, axis)

    def scan(self, step: ScanStep, state: Any, xs: Any) -> tuple[Any, Any]:
        """Run `step(state, x_t) -> (state, y_t)` along the last axis of `xs`, and return the last state and all y_t.

        `state`, `xs` and y_t are each a tensor, a formula or a tuple of them. `step` is called once.
        """
        series = [self.compute(x) for x in as_tuple(xs)]
        if not series or any(x.shape[-1] != series[0].shape[-1] for x in series):
            raise ShapeError(f"scan needs series of one length, but got shapes {[x.shape for x in series]}.")
        steps = series[0].shape[-1]

        def history(value: Expr, count: int) -> Tensor:
            shape = shape_of(value)
            return self.empty((*shape, count), (len(shape), *channels_last(len(shape))), self.dtype_of(value))

        states = [history(as_expr(first), steps + 1) for first in as_tuple(state)]
        for kept, first in zip(states, as_tuple(state), strict=True):
            self.assign(kept[..., 0], first)
        with self.loop(steps) as t:
            olds = [kept[..., t] for kept in states]
            news, y = stepped(step, packed_like(state, olds), packed_like(xs, [x[..., t] for x in series]))
            writes: list[tuple[Tensor, Expr]] = [
                (kept[..., t + 1], new) for kept, new in zip(states, news, strict=True)
            ]
            known, ys = {new: kept[..., 1:] for kept, new in zip(states, news, strict=True)}, []
            for value in map(as_expr, as_tuple(y)):
                if value not in known:
                    with self.before_loop():
                        known[value] = history(value, steps)
                    writes.append((known[value][..., t], value))
                ys.append(known[value])
            for shape in dict.fromkeys(target.shape for target, _ in writes):
                self.map(*(write for write in writes if write[0].shape == shape))
        return packed_like(state, [kept[..., -1] for kept in states]), packed_like(y, ys)


def stepped(step: ScanStep, state: Any, x: Any) -> tuple[list[Expr], Any]:
    """The next states and the output of one call of a scan's `step`."""
    result = step(state, x)
    if not (isinstance(result, tuple) and len(result) == 2 and len(as_tuple(result[0])) == len(as_tuple(state))):
        raise ConfigurationError("The step of a scan must return (state, output), with a state like the one it got.")
    return [as_expr(new) for new in as_tuple(result[0])], result[1]


def softmax(ops: Ops, z: Expr, axis: int, *, masked: bool = False) -> Tensor:
    """With `masked`, a line that is all minus infinity gives zeros."""
    start, peak = len(ops.tape), ops.max(stop_gradient(z), axis)
    scaled = ops.compute(exp(z - (ops.compute(where(peak == -math.inf, 0, peak)) if masked else peak)))
    sums = ops.sum(scaled, axis)
    a = ops.compute(scaled / (ops.compute(where(sums == 0, 1, sums)) if masked else sums))
    ops.custom_vjp(start, [a], [z], lambda da: [softmax_gradient(ops, a, da, axis)])
    return a


def log_softmax(ops: Ops, z: Expr, axis: int) -> Expr:
    shifted = z - ops.max(stop_gradient(z), axis)
    return shifted - ops.compute(log(ops.sum(exp(shifted), axis)))


def softmax_gradient(ops: Ops, a: Tensor, da: Operand, axis: int) -> Expr:
    """In two passes and from the result alone, where deriving it would take four and keep the exponentials."""
    return a * (da - ops.sum(da * a, axis))

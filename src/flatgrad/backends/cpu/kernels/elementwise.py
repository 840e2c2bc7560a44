"""The kernel of a `Map`: any formulas over strided operands, vectorized along the innermost axis."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from llvmlite import ir

from flatgrad.backends.cpu.emitter import Emitter, Pointer, Value
from flatgrad.backends.cpu.kernels.vector_math import PRIMITIVES, as_number, as_truth

Access = Literal["contiguous", "broadcast", "strided"]
"""How an operand moves along the innermost axis."""

NESTED_AXES = 3
"""The axes that have a loop of their own. Further ones cost a division each."""

START = {"sum": 0.0, "max": -math.inf, "flag": 0.0}
_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "max": Value.at_least,
    "flag": Value.at_least,
}


class Formula(NamedTuple):
    """A `Map` without its sizes, addresses and numbers.

    Attributes:
        steps: Each is ("operand", index), ("constant", index), or a primitive's name with the steps that it uses.
        results: For each statement, its target operand, its step, and how they combine.
    """

    steps: tuple[tuple[str, tuple[int, ...]], ...]
    results: tuple[tuple[int, int, str], ...]


class _Row(NamedTuple):
    """One operand along the innermost axis."""

    start: Pointer
    access: Access
    stride: Value

    def offsets(self, at: Value, count: Value | None) -> list[Value]:
        """Lanes past `count` repeat the last element."""
        lanes = [self.start.e.word(lane) for lane in range(self.start.e.lanes)]
        return [(at + (lane if count is None else lane.at_most(count - 1))) * self.stride for lane in lanes]

    def load(self, at: Value, count: Value | None) -> Value:
        return (
            (self.start + at).load(count) if self.access == "contiguous" else self.start.gather(self.offsets(at, count))
        )

    def store(self, vector: Value, at: Value, count: Value | None) -> None:
        if self.access == "contiguous":
            (self.start + at).store(vector, count)
            return
        for lane, offset in reversed(list(enumerate(self.offsets(at, count)))):  # so that the true last element wins
            self.start[offset] = vector[lane]


def elementwise(e: Emitter, formula: Formula, accesses: Sequence[Access]) -> None:
    """Arguments: the operands; the constants, as bits of doubles; the number of axes and the product of the sizes
    beyond `NESTED_AXES`; then for each axis, innermost first, its size and every operand's stride.
    """
    operands = e.arrays(len(accesses))
    doubles = [
        word.cast("bitcast", ir.DoubleType()) for word in e.words(sum(name == "constant" for name, _ in formula.steps))
    ]
    constants = [double.cast("fptrunc", e.real).splat() for double in doubles]
    far_axes, far_count = e.words(2)
    (size, *strides), *outer = (e.words(1 + len(operands)) for _ in range(NESTED_AXES))
    for starts in _rows(e, operands, outer[::-1], far_axes, far_count):
        _row(e, formula, constants, [_Row(*row) for row in zip(starts, accesses, strides, strict=True)], size)


def _rows(
    e: Emitter, operands: Sequence[Pointer], nested: Sequence[Sequence[Value]], far_axes: Value, far_count: Value
) -> Iterator[Sequence[Pointer]]:
    """Loop over all axes but the innermost, and yield where each operand's row starts."""

    def nest(starts: Sequence[Pointer], axes: Sequence[Sequence[Value]]) -> Iterator[Sequence[Pointer]]:
        if not axes:
            yield starts
            return
        size, *strides = axes[0]
        for i in e.range(size):
            yield from nest([start + i * stride for start, stride in zip(starts, strides, strict=True)], axes[1:])

    for flat in e.range(far_count):
        rest, shifts = e.variable(flat), [e.variable(0) for _ in operands]
        for axis in e.range(far_axes):
            entry = e.args + axis * (1 + len(operands))
            for i, shift in enumerate(shifts, 1):
                shift.value += rest.value % entry[0] * entry[i]
            rest.value //= entry[0]
        yield from nest([operand + shift.value for operand, shift in zip(operands, shifts, strict=True)], nested)


def _row(e: Emitter, formula: Formula, constants: Sequence[Value], rows: Sequence[_Row], size: Value) -> None:
    reduced = {
        i: e.variable(e.zeros.differs(0) if how == "flag" else e.constant(START[how], e.vector))
        for i, (target, _, how) in enumerate(formula.results)
        if how != "set" and rows[target].access == "broadcast"
    }
    read = [args[0] for name, args in formula.steps if name == "operand"]
    fixed = {i: rows[i].start[0].splat() for i in read if rows[i].access == "broadcast"}

    for at, count in e.vectors(size):
        values: list[Value] = []
        for name, args in formula.steps:
            if name == "operand":
                values.append(fixed.get(args[0]) or rows[args[0]].load(at, count))
            else:
                values.append(
                    constants[args[0]] if name == "constant" else PRIMITIVES[name](*(values[i] for i in args))
                )
        for i, (target, step, how) in enumerate(formula.results):
            row = rows[target]
            if i in reduced:
                total = reduced[i]
                new = (
                    total.value | as_truth(values[step])
                    if how == "flag"
                    else _COMBINE[how](total.value, as_number(values[step]))
                )
                total.value = new if count is None else e.first_lanes(count).select(new, total.value)
            else:
                value = as_number(as_truth(values[step]) if how == "flag" else values[step])
                row.store(value if how == "set" else _COMBINE[how](row.load(at, count), value), at, count)

    for i, total in reduced.items():
        target, _, how = formula.results[i]
        cell = rows[target].start
        if how == "flag":  # written only when raised, so that threads can share a flag
            with e.when(total.value.cast("bitcast", ir.IntType(e.lanes)).differs(0)):
                cell[0] = 1
        else:
            cell[0] = _COMBINE[how](cell[0], total.value.fold(_COMBINE[how]))

"""The kernel of a `Map`: any formulas over strided operands, vectorized along the innermost axis."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from llvmlite import ir

from flatgrad.backends.cpu.emitter import WORD, Emitter, IrValue, Pointer, element_type
from flatgrad.backends.cpu.kernels.primitives import apply, as_integer, as_number, as_truth, from_memory, to_memory
from flatgrad.core.dtypes import lowest_value

Access = Literal["contiguous", "broadcast", "strided", "column"]
"""How an operand moves along the innermost axis. A "column" is contiguous, and is reduced along the next axis."""

_BAND_ROWS = 32
_PREFETCH_BYTES = 1024

NESTED_AXES = 3
"""The axes that have a loop of their own. Further ones cost a division each."""

_COMBINE: dict[str, Callable[[IrValue, IrValue], IrValue]] = {
    "sum": operator.add,
    "max": IrValue.at_least,
    "flag": IrValue.at_least,
}


def neutral(how: str, dtype: np.dtype) -> float:
    """What a total starts from."""
    return lowest_value(dtype) if how == "max" else 0


class MapCode(NamedTuple):
    """A `Map` without its sizes, addresses and numbers.

    Attributes:
        steps: Each is ("operand", index), ("constant", index), or a primitive's name with the steps that it uses.
        results: For each statement, its target operand, its step, and how they combine.
        dtypes: Those of the operands.
        integers: The steps that compute on integers.
    """

    steps: tuple[tuple[str, tuple[int, ...]], ...]
    results: tuple[tuple[int, int, str], ...]
    dtypes: tuple[np.dtype, ...]
    integers: tuple[int, ...] = ()


class _Row(NamedTuple):
    """One operand along the innermost axis."""

    start: Pointer
    access: Access
    stride: IrValue
    pitch: IrValue
    dtype: np.dtype

    def down(self, rows: IrValue) -> "_Row":
        return self._replace(start=self.start + rows * self.pitch)

    def offsets(self, at: IrValue, count: IrValue | None) -> list[IrValue]:
        """Lanes past `count` repeat the last element."""
        lanes = [self.start.e.word(lane) for lane in range(self.start.e.lanes)]
        return [(at + (lane if count is None else lane.at_most(count - 1))) * self.stride for lane in lanes]

    def load(self, at: IrValue, count: IrValue | None) -> IrValue:
        if self.access == "broadcast":
            vector = self.start[0].splat()
        elif self.access == "strided":
            vector = self.start.gather(self.offsets(at, count))
        else:
            vector = (self.start + at).load(count)
        return from_memory(vector, self.dtype)

    def widened(self, vector: IrValue) -> IrValue:
        """In the class in which values are combined with this operand."""
        return as_number(vector) if self.dtype.kind == "f" else as_integer(vector)

    def combine(self, how: str, vector: IrValue, at: IrValue, count: IrValue | None) -> None:
        self.store(_COMBINE[how](self.widened(self.load(at, count)), self.widened(vector)), at, count)

    def store(self, vector: IrValue, at: IrValue, count: IrValue | None) -> None:
        vector = to_memory(vector, self.dtype)
        if self.access in ("contiguous", "column"):
            (self.start + at).store(vector, count)
            return
        for lane, offset in reversed(list(enumerate(self.offsets(at, count)))):  # so that the true last element wins
            self.start[offset] = vector[lane]


def elementwise(e: Emitter, formula: MapCode, accesses: Sequence[Access]) -> None:
    """Arguments: the operands; the constants, as integers or bits of doubles; the number of axes and the product of
    the sizes beyond `NESTED_AXES`; then for each axis, innermost first, its size and every operand's stride.
    """
    operands = [e.arrays(1, element_type(dtype))[0] for dtype in formula.dtypes]
    are_integers = [i in formula.integers for i, (name, _) in enumerate(formula.steps) if name == "constant"]
    constants = [
        (word if is_integer else word.cast("bitcast", ir.DoubleType()).cast("fptrunc", e.real)).splat()
        for word, is_integer in zip(e.words(len(are_integers)), are_integers, strict=True)
    ]
    far_axes, far_count = e.words(2)
    (size, *strides), (height, *pitches), *outer = (e.words(1 + len(operands)) for _ in range(NESTED_AXES))

    for starts in _planes(e, operands, outer[::-1], far_axes, far_count):
        plane = [_Row(*row) for row in zip(starts, accesses, strides, pitches, formula.dtypes, strict=True)]
        if "column" in accesses:  # go down a band of rows, so that each column's total stays in a register
            for top in e.range(height, step=_BAND_ROWS):
                for at, count in e.vectors(size):
                    with _Evaluation(e, formula, constants, plane, columns=(at, count)) as evaluation:
                        for i in e.range((top + _BAND_ROWS).at_most(height), start=top):
                            evaluation.run([row.down(i) for row in plane], at, count)
        else:
            for i in e.range(height):
                rows = [row.down(i) for row in plane]
                with _Evaluation(e, formula, constants, rows) as evaluation:
                    for at, count in e.vectors(size):
                        if count is None:
                            _prefetch(rows, at)
                        evaluation.run(rows, at, count)


def _prefetch(rows: Sequence[_Row], at: IrValue) -> None:
    """The processor follows a few streams well by itself, but falls behind with as many as an update has."""
    streams = [row for row in rows if row.access == "contiguous"]
    if len(streams) > 3:
        for row in streams:
            (row.start + at + _PREFETCH_BYTES // row.dtype.itemsize).prefetch()


def _planes(
    e: Emitter, operands: Sequence[Pointer], nested: Sequence[Sequence[IrValue]], far_axes: IrValue, far_count: IrValue
) -> Iterator[Sequence[Pointer]]:
    """Loop over all but the two innermost axes, and yield where each operand's plane starts."""

    def nest(starts: Sequence[Pointer], axes: Sequence[Sequence[IrValue]]) -> Iterator[Sequence[Pointer]]:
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


class _Evaluation:
    """The formula over one row, or with `columns`, down one vector of columns. Totals are stored when it ends."""

    def __init__(
        self,
        e: Emitter,
        formula: MapCode,
        constants: Sequence[IrValue],
        rows: Sequence[_Row],
        columns: tuple[IrValue, IrValue | None] | None = None,
    ) -> None:
        self.e, self.formula, self.constants, self.rows, self.columns = e, formula, constants, rows, columns
        self.totals = {
            i: e.variable(self._start(how, rows[target].dtype))
            for i, (target, _, how) in enumerate(formula.results)
            if how != "set" and rows[target].access in ("broadcast", "column")
        }
        read = [] if columns else [args[0] for name, args in formula.steps if name == "operand"]
        self.hoisted = {i: rows[i].load(e.word(0), None) for i in read if rows[i].access == "broadcast"}

    def _start(self, how: str, dtype: np.dtype) -> IrValue:
        e = self.e
        if how == "flag":
            return e.zeros.differs(0)
        return e.constant(neutral(how, dtype), e.vector if dtype.kind == "f" else e.vector_type(WORD))

    def __enter__(self) -> "_Evaluation":
        return self

    def run(self, rows: Sequence[_Row], at: IrValue, count: IrValue | None) -> None:
        values: list[IrValue] = []
        for step, (name, args) in enumerate(self.formula.steps):
            if name == "operand":
                values.append(self.hoisted.get(args[0]) or rows[args[0]].load(at, count))
            elif name == "constant":
                values.append(self.constants[args[0]])
            else:
                values.append(apply(name, [values[i] for i in args], step in self.formula.integers))
        for i, (target, step, how) in enumerate(self.formula.results):
            row, value = rows[target], as_truth(values[step]) if how == "flag" else values[step]
            if total := self.totals.get(i):
                new = total.value | value if how == "flag" else _COMBINE[how](total.value, row.widened(value))
                total.value = (
                    new if count is None or self.columns else self.e.first_lanes(count).select(new, total.value)
                )
            elif how == "set":
                row.store(value, at, count)
            else:
                row.combine(how, value, at, count)

    def __exit__(self, *_: object) -> None:
        for i, total in self.totals.items():
            target, _step, how = self.formula.results[i]
            row = self.rows[target]
            if self.columns:
                row.combine(how, total.value, *self.columns)
            elif how == "flag":  # written only when raised, so that threads can share a flag
                with self.e.when(total.value.cast("bitcast", ir.IntType(self.e.lanes)).differs(0)):
                    row.start[0] = 1
            else:
                old = row.widened(row.load(self.e.word(0), None))
                row.start[0] = to_memory(_COMBINE[how](old, total.value.fold(_COMBINE[how]).splat()), row.dtype)[0]

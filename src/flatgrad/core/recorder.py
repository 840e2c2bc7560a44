"""Writes instructions down: buffers, element formulas, products, lookups and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flatgrad.core.dead_code import eliminate_dead_code, without_history
from flatgrad.core.dtypes import INT64, dtype_of, lowest_value
from flatgrad.core.expr import Constant, Expr, Operand, as_expr, walk
from flatgrad.core.program import (
    Backend,
    Instruction,
    Load,
    Lookup,
    Loop,
    Map,
    Product,
    Program,
    Random,
    Statement,
    Stop,
    Store,
    Tiling,
)
from flatgrad.core.sizes import Symbolic, Symbols, highest
from flatgrad.core.tensor import Argument, Counter, Storage, Tensor, broadcast_shapes, largest
from flatgrad.errors import ShapeError, UnsupportedError

Axes = int | Sequence[int] | None


def _tensors(*values: Expr) -> list[Tensor]:
    return [node for node in walk(values) if isinstance(node, Tensor)]


def shape_of(*values: Expr) -> tuple[int, ...]:
    """The shape that the tensors in the formulas broadcast to."""
    return _common_shape(_tensors(*values))


def _common_shape(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    shapes = {tensor.shape: None for tensor in tensors}
    if len(shapes) == 1:
        return tensors[0].shape
    if (shape := broadcast_shapes(shapes)) is None:
        raise ShapeError(f"Arrays of shapes {' and '.join(map(str, shapes))} do not fit together.")
    return shape


def channels_last(ndim: int) -> tuple[int, ...]:
    """The memory order of activations: axis 1 is the fastest."""
    return (0, *range(2, ndim), 1)[:ndim]


@dataclass(frozen=True, eq=False)
class CustomVjp(Instruction):
    """On a tape, instructions whose gradient is given.

    Attributes:
        backward: From the gradient at each output, or None, to that at each input, or None.
    """

    body: tuple[Instruction, ...]
    outputs: Sequence[Tensor]
    inputs: Sequence[Expr]
    backward: Callable[..., Sequence[Operand | None]]

    @property
    def writes(self) -> Sequence[Tensor]:
        return self.outputs

    @staticmethod
    def unfolded(tape: Sequence[Instruction]) -> list[Instruction]:
        return [
            part for each in tape for part in (CustomVjp.unfolded(each.body) if isinstance(each, CustomVjp) else [each])
        ]


class Recorder:
    """The part of `Ops` that has one instruction for each call.

    Attributes:
        instructions: What will run.
        tape: The same, as gradients are derived from it.
        rounds: Inside a loop, its count; otherwise None.
    """

    def __init__(self, backend: Backend, *, independent: bool = False, symbols: Symbols | None = None) -> None:
        self.backend, self._independent, self.symbols = backend, independent, symbols
        self.instructions: list[Instruction] = []
        self.tape: list[Instruction] = []
        self.label = ""
        self._tiling: Tiling | None = None
        self.rounds: int | None = None
        self._outer: tuple[list[Instruction], list[Instruction], int | None] = ([], [], None)

    def compile(self) -> Program:
        instructions = without_history(eliminate_dead_code(self.instructions))
        return self.backend.compile(instructions, independent=self._independent, symbols=self.symbols)

    def record(self, instruction: Instruction) -> None:
        if instruction.label != self.label or instruction.tiling is not self._tiling:
            instruction = replace(instruction, label=self.label, tiling=self._tiling)
        if self.rounds is None and any(view.advance for view in instruction.reads):
            instruction = instruction.with_views(_in_last_round)
        self.instructions.append(instruction)
        self.tape.append(instruction)

    def custom_vjp(
        self, start: int, outputs: Sequence[Tensor], inputs: Sequence[Expr], backward: Callable[..., Sequence]
    ) -> None:
        """Give the gradient of the tape from `start` on. If that is nothing, `backward` adds to the derived one."""
        self.tape[start:] = [CustomVjp(tuple(self.tape[start:]), outputs, inputs, backward, label=self.label)]

    # Memory

    def empty(self, shape: Sequence[int], order: Sequence[int] | None = None, dtype: DTypeLike | None = None) -> Tensor:
        """Scratch, row-major unless `order` lists the axes from the slowest to the fastest."""
        size, rounds = math.prod(shape), self.rounds or 1
        scratch = Tensor.dense(Storage(size * rounds, self._dtype(dtype), rounds=rounds), shape, order)
        scratch.advance = 0 if self.rounds is None else size  # a backward pass may need what every round computed
        return scratch

    def empty_like(self, value: Expr, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None) -> Tensor:
        """Scratch in the memory order of the formula's largest tensor, and by default of the formula's shape."""
        tensors = _tensors(value)
        shape = _common_shape(tensors) if shape is None else shape
        model = largest(tensor for tensor in tensors if tensor.ndim == len(shape) and not tensor.overlaps)
        return self.empty(shape, channels_last(len(shape)) if model is None else model.order, dtype)

    def activations(self, shape: Sequence[int], like: Tensor | None = None, dtype: DTypeLike | None = None) -> Tensor:
        """Scratch for `(N, C, *space)` values, channels together in memory. It is time major if `like` is."""
        is_time_major = like is not None and like.ndim == len(shape) == 3 and like.order == (2, 0, 1)
        return self.empty(shape, (2, 0, 1) if is_time_major else channels_last(len(shape)), dtype)

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Values that are set once. Writing to them carries over to the next step."""
        if isinstance(values, Symbolic):
            return self.assign(self.empty((), dtype=dtype), Constant(values))
        array = np.array(values, dtype=self._dtype(dtype), order="C")
        return Tensor.of(self.backend.vector(array.reshape(-1))).reshape(*array.shape)

    def arange(self, count: int, dtype: DTypeLike | None = None) -> Tensor:
        return self.constant(np.arange(highest(count)), dtype)[:count]

    def argument(self, number: int, size: int, dtype: DTypeLike | None = None) -> Tensor:
        """A vector whose address comes with each call. Arguments that a program writes must overlap no others."""
        return Tensor.dense(Storage(size, self._dtype(dtype), argument=Argument(number)), (size,))

    def dtype_of(self, value: Expr) -> np.dtype:
        return dtype_of(value, self.backend.dtype)

    def _dtype(self, dtype: DTypeLike | None) -> np.dtype:
        return self.backend.dtype if dtype is None else np.dtype(dtype)

    def reshape(self, x: Expr, *shape: int) -> Tensor:
        """A row-major reshape: a view if there is one, else a copy."""
        x = self.compute(x)
        view = x.try_reshape(*shape)
        return self.assign(self.empty(x.shape, dtype=x.dtype), x).reshape(*shape) if view is None else view

    # Element formulas

    def map(self, *statements: Statement | tuple[Tensor, Operand]) -> None:
        """Run several `(target, formula)` pairs or combining statements in one pass."""
        full = tuple([Statement(s[0], as_expr(s[1]), *s[2:]) for s in statements])
        shape = shape_of(*[s.target for s in full], *[s.value for s in full])
        for target, _, combine in full:
            if combine == "set" and target.shape is not shape and target.size != math.prod(shape):
                raise ShapeError(f"Values of shape {shape} do not fit into an array of shape {target.shape}.")
        if all(shape):
            self.record(Map(shape, full, label=self.label, tiling=self._tiling))

    def assign(self, out: Tensor, value: Operand) -> Tensor:
        self.map((out, value))
        return out

    def compute(self, value: Expr, dtype: DTypeLike | None = None) -> Tensor:
        """The formula's values as a tensor, by default of its own type. Such a tensor is returned as it is."""
        value = as_expr(value)
        if isinstance(value, Tensor) and (dtype is None or value.dtype == dtype):
            return value
        return self.assign(self.empty_like(value, dtype=self.dtype_of(value) if dtype is None else dtype), value)

    def add_to(self, out: Tensor, value: Expr) -> Tensor:
        """`out += value`, summed over the axes where `out` has size 1. `out` may be overlapping windows."""
        self.map(Statement(out, value, "sum"))
        return out

    def sum(self, value: Expr, axis: Axes = None, *, out: Tensor | None = None) -> Tensor:
        """Sum over `axis`, which stays with size 1, or over the axes where `out` has size 1."""
        return self._reduce(value, axis, out, "sum")

    def max(self, value: Expr, axis: Axes = None, *, out: Tensor | None = None) -> Tensor:
        """Like `sum`, for the maximum."""
        return self._reduce(value, axis, out, "max")

    def _reduce(self, value: Expr, axis: Axes, out: Tensor | None, how: Literal["sum", "max"]) -> Tensor:
        if out is None:
            shape = shape_of(value)
            axes = range(len(shape)) if axis is None else np.atleast_1d(axis) % len(shape)
            dtype = self.dtype_of(value)
            dtype = INT64 if how == "sum" and dtype.kind != "f" else dtype
            out = self.empty_like(value, [1 if i in axes else size for i, size in enumerate(shape)], dtype)
        self.map(Statement(self.assign(out, 0 if how == "sum" else lowest_value(out.dtype)), value, how))
        return out

    # Products and lookups

    def einsum(self, spec: str, a: Expr, b: Expr, *, out: Tensor | None = None, accumulate: bool = False) -> Tensor:
        """NumPy's `einsum` of two views with any strides. "..." must be in the result if it is in an operand.

        With `windows` this is convolution. A new result has axis 1 fastest in memory. The product runs fastest when the
        result's fastest axis is long and belongs to the smaller operand.
        """
        dtype = self.dtype_of(as_expr(a) * b) if out is None else out.dtype
        a, b = self.compute(a, dtype), self.compute(b, dtype)
        inputs, result = spec.split("->")
        terms = [*inputs.split(","), result]
        hidden = max(
            (t.ndim - len(term) + 3 for term, t in zip(terms, (a, b), strict=False) if "..." in term), default=0
        )
        terms = [term.replace("...", "0123456789"[:hidden]) for term in terms]
        if (len(terms[0]), len(terms[1])) != (a.ndim, b.ndim):
            raise ShapeError(f"Shapes {a.shape} and {b.shape} do not fit the product {spec!r}.")
        sizes = dict(zip(terms[0] + terms[1], a.shape + b.shape, strict=True))
        out = self.activations([sizes[name] for name in terms[2]], a, dtype) if out is None else out
        views = []
        for term, tensor in zip(terms, (a, b, out), strict=True):
            if tensor.shape != tuple(sizes[name] for name in term):
                raise ShapeError(f"Shapes {a.shape}, {b.shape} and {out.shape} do not fit the product {spec!r}.")
            strides = dict(zip(term, tensor.strides, strict=True))
            shape = [size if name in strides else 1 for name, size in sizes.items()]
            views.append(tensor.restride(shape, (strides.get(name, 0) for name in sizes)))
        self.record(Product(views[2], views[0], views[1], accumulate))
        return out

    def matmul(self, a: Expr, b: Expr, *, out: Tensor | None = None, accumulate: bool = False) -> Tensor:
        return self.einsum("ik,kj->ij", a, b, out=out, accumulate=accumulate)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        """`table[indices]`, for a matrix and an array of whole numbers."""
        indices = self.compute(indices)
        table = self._indexable(table, indices)
        rows = self.empty((indices.size, table.shape[1]), dtype=table.dtype)
        self.record(Lookup(rows, table, self.reshape(indices, -1), scatter=False))
        return rows.reshape(*indices.shape, table.shape[1])

    def add_at(self, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        """`table[indices] += rows`, where repeated indices add up."""
        rows = self.compute(rows, table.dtype).broadcast_to((*indices.shape, table.shape[1]))
        self.record(Lookup(rows, self._indexable(table, indices), indices, scatter=True))

    def _indexable(self, table: Tensor, indices: Tensor) -> Tensor:
        table, dtype = self.compute(table), indices.dtype
        if dtype.kind == "f" and table.shape[0] > (exact := 2 ** (np.finfo(dtype).nmant + 1)):
            raise UnsupportedError(
                f"It has {table.shape[0]:,} indices, but {dtype} tells only {exact:,} apart. "
                "Give the indices as integers."
            )
        return table

    def random(self, out: Tensor, key: Tensor, salt: int) -> Tensor:
        """Fill fresh scratch with uniform draws from (0, 1), a function of the two numbers in `key` and of `salt`."""
        with self.before_loop(out.storage.rounds > 1):  # each round's part of the scratch gets draws of its own
            flat = Tensor(out.storage, (out.size * out.storage.rounds,), (1,), out.offset)
            self.record(Random(flat, key, salt))
        return out

    # Control flow and ports

    @contextmanager
    def loop(self, count: int, *, reverse: bool = False) -> Iterator[Counter]:
        """Record the block once and run it `count` times. Index tensors with the counter, as in `h[t + 1]`."""
        if self.rounds is not None:
            raise UnsupportedError("Loops and scans do not nest. Write the inner one as a Python loop.")
        self._outer = [], [], count
        self._swap()
        yield Counter(count - 1, -1, count) if reverse else Counter(0, 1, count)
        self._swap()
        if count:
            self.instructions.append(Loop(count, tuple(self._outer[0]), label=self.label))
            self.tape.append(Loop(count, tuple(self._outer[1]), label=self.label))

    @contextmanager
    def tiled(self, axes: int) -> Iterator[None]:
        """Record the block as one `Tiling`."""
        self._tiling = Tiling(axes)
        yield
        self._tiling = None

    @contextmanager
    def before_loop(self, wanted: bool = True) -> Iterator[None]:
        """Inside a loop, record the block in front of it."""
        if wanted:
            self._swap()
        yield
        if wanted:
            self._swap()

    def turn_last_loop(self) -> None:
        """Make the loop that was just recorded run from its last round to its first."""
        loop = self.instructions[-1]
        assert isinstance(loop, Loop)

        def turned(view: Tensor) -> Tensor:
            return Tensor(
                view.storage, view.shape, view.strides, view.offset + (loop.count - 1) * view.advance, -view.advance
            )

        self.instructions[-1] = self.tape[-1] = loop.with_views(turned)

    def _swap(self) -> None:
        self._outer, (self.instructions, self.tape, self.rounds) = (
            (self.instructions, self.tape, self.rounds),
            self._outer,
        )

    def load(self, port: str, shape: Sequence[int], dtype: DTypeLike | None = None) -> Tensor:
        """This step's rows of the feed named `port`."""
        out = self.empty(shape, dtype=dtype)
        self.record(Load(out, port))
        return out

    def store(self, port: str, value: Expr) -> None:
        """Append this step's rows to the feed named `port`."""
        shape = shape_of(value)
        flat = value.try_reshape(-1) if isinstance(value, Tensor) else None
        if flat is None or flat.strides != (1,):
            flat = self.assign(self.empty(shape, dtype=self.dtype_of(value)), value).reshape(-1)
        self.record(Store(flat.reshape(*shape), port))

    def stop_if(self, flag: Expr) -> None:
        """End the run if the single value `flag` is true."""
        self.record(Stop(self.compute(flag, self.backend.dtype)))


def _in_last_round(view: Tensor) -> Tensor:
    """After a loop, its scratch shows what the last round left."""
    return Tensor(view.storage, view.shape, view.strides, view.offset + (view.storage.rounds - 1) * view.advance)

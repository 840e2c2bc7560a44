"""A small language for writing kernels. Running Python code against an `Emitter` writes LLVM IR.

Python's own `for` and `if` act while the kernel is written, so they unroll and specialize. `Emitter.range`, `when` and
`repeat` act when it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from flatgrad.backends.cpu.host import Processor

WORD, INT32, BYTE, BIT, POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(8), ir.IntType(1), ir.PointerType()


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def suffix(vector: ir.VectorType) -> str:
    """A vector type as the names of intrinsics spell it."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def element_type(dtype: np.dtype) -> ir.Type:
    """How memory holds a NumPy type."""
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


_Method = Callable[["IrValue", "IrValue | float"], "IrValue"]


def _arithmetic(on_ints: str, on_floats: str = "", *, swap: bool = False) -> _Method:
    def method(self: IrValue, other: IrValue | float) -> IrValue:
        operands = [self.ir, self.like(other).ir]
        build = getattr(self.e.builder, on_floats if self.is_float else on_ints)
        return IrValue(self.e, build(*(reversed(operands) if swap else operands)))

    return method


def _comparison(symbol: str) -> _Method:
    def method(self: IrValue, other: IrValue | float) -> IrValue:
        builder = self.e.builder
        compare = (
            builder.icmp_signed
            if not self.is_float
            else builder.fcmp_unordered
            if symbol == "!="
            else builder.fcmp_ordered
        )
        return IrValue(self.e, compare(symbol, self.ir, self.like(other).ir))

    return method


class IrValue:
    """A number or vector in a kernel. Python numbers in arithmetic take its type."""

    def __init__(self, e: Emitter, value: ir.Value) -> None:
        self.e, self.ir, self.type = e, value, value.type
        self.is_float = not isinstance(_element(self.type), ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swap=True)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __invert__(self) -> IrValue:
        return self ^ -1

    def __neg__(self) -> IrValue:
        return IrValue(self.e, self.e.builder.fneg(self.ir)) if self.is_float else 0 - self

    def __getitem__(self, lane: int) -> IrValue:
        return IrValue(self.e, self.e.builder.extract_element(self.ir, INT32(lane)))

    def like(self, other: IrValue | float) -> IrValue:
        return other if isinstance(other, IrValue) else self.e.constant(other, self.type)

    def cast(self, how: str, kind: ir.Type) -> IrValue:
        """Convert by an LLVM instruction, such as "bitcast" or "sitofp"."""
        return IrValue(self.e, getattr(self.e.builder, how)(self.ir, kind))

    def select(self, if_true: IrValue | float, if_false: IrValue | float) -> IrValue:
        model = if_true if isinstance(if_true, IrValue) else if_false
        assert isinstance(model, IrValue)
        return IrValue(self.e, self.e.builder.select(self.ir, model.like(if_true).ir, model.like(if_false).ir))

    def at_most(self, limit: IrValue | float) -> IrValue:
        """The minimum; a NaN in this value is kept."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: IrValue | float) -> IrValue:
        return (self < limit).select(limit, self)

    def splat(self) -> IrValue:
        """This number in every lane."""
        first = self.e.builder.insert_element(ir.VectorType(self.type, self.e.lanes)(ir.Undefined), self.ir, INT32(0))
        return IrValue(self.e, first).shuffle([0] * self.e.lanes)

    def shuffle(self, lanes: Sequence[int], other: IrValue | None = None) -> IrValue:
        """Chosen lanes of this vector followed by `other`."""
        mask = ir.VectorType(INT32, len(lanes))(list(lanes))
        return IrValue(self.e, self.e.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def fold(self, combine: Callable[[IrValue, IrValue], IrValue]) -> IrValue:
        """Combine all lanes into one number, pairwise."""
        value, width = self, self.type.count
        while width := width // 2:
            value = combine(value.shuffle(range(width)), value.shuffle(range(width, 2 * width)))
        return value[0]

    def pointer(self, element: ir.Type) -> Pointer:
        return Pointer(self.e, self.e.builder.inttoptr(self.ir, POINTER), element)


def transposed(vectors: list[IrValue]) -> list[IrValue]:
    """Swap the off-diagonal blocks of a square, at every block size."""
    lanes = size = len(vectors)
    while size := size // 2:
        upper = [lanes + j - size if j & size else j for j in range(lanes)]
        lower = [lanes + j if j & size else j + size for j in range(lanes)]
        vectors = [vectors[i & ~size].shuffle(lower if i & size else upper, vectors[i | size]) for i in range(lanes)]
    return vectors


class _Spelled(ir.Instruction):
    """An instruction given as text."""

    def __init__(self, block: ir.Block, result: ir.Type, text: str) -> None:
        super().__init__(block, result, text.split()[0], [])
        self.text = text

    def descr(self, lines: list[str]) -> None:
        lines.append(self.text + "\n")


class Pointer:
    """The address of numbers of one type. Offsets count elements."""

    def __init__(self, e: Emitter, address: ir.Value, element: ir.Type) -> None:
        self.e, self.ir, self.element = e, address, element

    def __add__(self, offset: IrValue | int) -> Pointer:
        address = self.e.builder.gep(self.ir, [self.e.word(offset).ir], source_etype=self.element)
        return Pointer(self.e, address, self.element)

    def __getitem__(self, offset: IrValue | int) -> IrValue:
        return IrValue(self.e, self.e.builder.load((self + offset).ir, typ=self.element))

    def __setitem__(self, offset: IrValue | int, value: IrValue | float) -> None:
        self.e.builder.store(
            (value if isinstance(value, IrValue) else self.e.constant(value, self.element)).ir, (self + offset).ir
        )

    @property
    def address(self) -> IrValue:
        return IrValue(self.e, self.e.builder.ptrtoint(self.ir, WORD))

    def load(self, count: IrValue | None = None) -> IrValue:
        """A vector. With `count`, only so many elements are touched, and the other lanes are 0."""
        e, kind = self.e, self.e.vector_type(self.element)
        if count is None:
            return IrValue(e, e.builder.load(self.ir, typ=kind, align=1))
        mask, zeros = e.first_lanes(count), e.constant(0, kind)
        return e.intrinsic(f"masked.load.{suffix(kind)}.p0", kind, self, e.constant(1, INT32), mask, zeros)

    def store(self, vector: IrValue, count: IrValue | None = None) -> None:
        """Store a vector, or its first `count` lanes, which must be fewer than all."""
        e = self.e
        if count is None:
            # Volatile, or LLVM would turn "keep the old value where..." into a masked store, which is very slow on AMD.
            e.spell("store volatile {}, {}, align 1", ir.VoidType(), vector, self)
        elif e.target.vector_bytes == 64:
            e.intrinsic(
                f"masked.store.{suffix(vector.type)}.p0",
                ir.VoidType(),
                vector,
                self,
                e.constant(1, INT32),
                e.first_lanes(count),
            )
        else:  # AVX2's masked store is very slow on AMD, so store a half, a quarter and so on
            position, width = self, e.lanes
            while width := width // 2:
                is_due = (count & width).differs(0)
                low, high = vector.shuffle(range(width)), vector.shuffle(range(width, 2 * width))
                with e.when(is_due):
                    e.builder.store(low.ir, position.ir, align=1)
                position, vector = position + (count & width), is_due.select(high, low)

    def gather(self, offsets: Sequence[IrValue]) -> IrValue:
        return self.e.vector_of([self[offset] for offset in offsets])

    def prefetch(self) -> None:
        self.e.intrinsic("prefetch.p0", ir.VoidType(), self, *(self.e.constant(n, INT32) for n in (0, 3, 1)))


class Variable:
    """A value that changes while the kernel runs."""

    def __init__(self, e: Emitter, start: IrValue) -> None:
        self._cell = e.stack(start.type, 1)
        self.value = start

    @property
    def value(self) -> IrValue:
        return self._cell[0]

    @value.setter
    def value(self, value: IrValue) -> None:
        self._cell[0] = value


class Emitter:
    """Writes one function, `int64 kernel(int64 *args)`, for a float type and a processor.

    Attributes:
        real, vector: The IR types of a float and of a register full of `lanes` floats.
    """

    def __init__(self, name: str, dtype: np.dtype, target: Processor) -> None:
        self.dtype, self.target = dtype, target
        self.lanes = target.vector_bytes // dtype.itemsize
        self.real = element_type(dtype)
        self.vector = self.vector_type(self.real)
        self.module = ir.Module()
        self.module.triple = target.triple
        self.function = ir.Function(self.module, ir.FunctionType(WORD, [POINTER]), name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block("entry"))
        self._stack = ir.IRBuilder(self.builder.block)
        body = self.function.append_basic_block("body")
        self._stack.position_before(self.builder.branch(body))
        self.builder.position_at_end(body)
        self.args = Pointer(self, self.function.args[0], WORD)
        self.zeros = self.constant(0, self.vector)

    def finish(self) -> str:
        self.builder.ret(WORD(0))
        return str(self.module)

    # Arguments, in the order in which they are asked for

    def words(self, count: int) -> list[IrValue]:
        words = [self.args[i] for i in range(count)]
        self.args += count
        return words

    def arrays(self, count: int, element: ir.Type | None = None) -> list[Pointer]:
        return [word.pointer(element or self.real) for word in self.words(count)]

    # Values

    def constant(self, number: float, kind: ir.Type) -> IrValue:
        element = _element(kind)
        scalar = element(int(number) if isinstance(element, ir.IntType) else float(number))
        return IrValue(self, kind([scalar] * kind.count) if isinstance(kind, ir.VectorType) else scalar)

    def word(self, value: IrValue | int) -> IrValue:
        return value if isinstance(value, IrValue) else self.constant(value, WORD)

    def variable(self, start: IrValue | int) -> Variable:
        return Variable(self, self.word(start))

    def stack(self, element: ir.Type, count: int) -> Pointer:
        cell = self._stack.alloca(element, count)
        cell.type = POINTER
        return Pointer(self, cell, element)

    def vector_type(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes)

    def vector_of(self, numbers: Sequence[IrValue]) -> IrValue:
        """Lanes beyond the numbers are 0."""
        vector = self.constant(0, self.vector_type(numbers[0].type)).ir
        for lane, number in enumerate(numbers):
            vector = self.builder.insert_element(vector, number.ir, INT32(lane))
        return IrValue(self, vector)

    def lane_numbers(self) -> IrValue:
        return IrValue(self, ir.VectorType(INT32, self.lanes)(list(range(self.lanes))))

    def first_lanes(self, count: IrValue) -> IrValue:
        return self.lane_numbers() < count.cast("trunc", INT32).splat()

    def intrinsic(self, name: str, result: ir.Type, *args: IrValue | Pointer) -> IrValue:
        operands = [arg.ir for arg in args]
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = self.module.globals.get("llvm." + name) or ir.Function(self.module, signature, "llvm." + name)
        return IrValue(self, self.builder.call(function, operands))

    def math(self, name: str, *args: IrValue) -> IrValue:
        """A vector intrinsic such as "sqrt", "fabs" or "fmuladd"."""
        return self.intrinsic(f"{name}.{suffix(self.vector)}", self.vector, *args)

    def call(self, address: IrValue, result: ir.Type, *args: IrValue | Pointer) -> IrValue:
        function = address.pointer(BYTE).ir.get_reference()
        return self.spell(f"call {result} {function}({', '.join(['{}'] * len(args))})", result, *args)

    def spell(self, template: str, result: ir.Type, *args: IrValue | Pointer) -> IrValue:
        """An instruction that llvmlite cannot build, or only on typed pointers. Each "{}" becomes a typed operand."""
        text = template.format(*(f"{arg.ir.type} {arg.ir.get_reference()}" for arg in args))
        self.builder._insert(instruction := _Spelled(self.builder.block, result, text))
        return IrValue(self, instruction)

    # Control flow

    @contextmanager
    def when(self, condition: IrValue) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def cases(self, condition: IrValue) -> Iterator[bool]:
        """Write the loop body twice: for when the condition holds, and for when it does not."""
        with self.builder.if_else(condition.ir) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds

    def switch(self, value: IrValue, choices: Sequence[int]) -> Iterator[int]:
        """Write the loop body once per choice; the first that is at least `value` runs, or else the last."""
        if len(choices) == 1:
            yield choices[0]
            return
        for holds in self.cases(value <= choices[0]):
            yield from choices[:1] if holds else self.switch(value, choices[1:])

    @contextmanager
    def repeat(self, condition: Callable[[], IrValue]) -> Iterator[None]:
        """A while loop."""
        test, body, end = (self.function.append_basic_block(name) for name in ("test", "loop", "end"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def range(self, stop: IrValue | int, start: IrValue | int = 0, step: int = 1) -> Iterator[IrValue]:
        index = self.variable(start)
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def vectors(self, size: IrValue) -> Iterator[tuple[IrValue, IrValue | None]]:
        """Cover `size` elements: yields the start of whole vectors with None, then that of the rest with its count."""
        whole = size & -self.lanes
        for start in self.range(whole, step=self.lanes):
            yield start, None
        with self.when(whole < size):
            yield whole, size - whole

    def leave(self, result: IrValue | int) -> None:
        """Return, as the last thing inside a `when`."""
        self.builder.ret(self.word(result).ir)

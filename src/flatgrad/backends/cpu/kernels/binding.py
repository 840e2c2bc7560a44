"""The kernel that binds a program to sizes and addresses. All that it computes lies in an array of registers."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from flatgrad.backends.cpu.emitter import WORD, Emitter, IrValue
from flatgrad.backends.cpu.kernels.primitives import floor_divide

_DOUBLE = ir.DoubleType()


def _on_floats(operation: Callable[[IrValue, IrValue], IrValue]) -> Callable[..., IrValue]:
    def result(a: IrValue, b: IrValue, c: IrValue) -> IrValue:
        value = operation(a.cast("bitcast", _DOUBLE), b.cast("bitcast", _DOUBLE))
        return value.cast("bitcast" if value.is_float else "zext", WORD)

    return result


OPERATIONS: dict[str, Callable[..., IrValue]] = {
    "multiply_add": lambda a, b, c: a * b + c,
    "floor_divide": lambda a, b, c: floor_divide(a, b),
    "minimum": lambda a, b, c: a.at_most(b),
    "maximum": lambda a, b, c: a.at_least(b),
    "less": lambda a, b, c: (a < b).cast("zext", WORD),
    "equal": lambda a, b, c: a.equals(b).cast("zext", WORD),
    "float": lambda a, b, c: a.cast("sitofp", _DOUBLE).cast("bitcast", WORD),
    "float_add": _on_floats(lambda a, b: a + b),
    "float_multiply": _on_floats(lambda a, b: a * b),
    "float_divide": _on_floats(lambda a, b: a / b),
    "float_sqrt": _on_floats(lambda a, b: a.e.intrinsic("sqrt.f64", _DOUBLE, a)),
    "float_less": _on_floats(lambda a, b: a < b),
    "float_equal": _on_floats(IrValue.equals),
}


def bind(e: Emitter) -> None:
    """Arguments: the registers; then the length and the address of each of these lists. Returns 1 if a guard fails.

    - Operations: the number of one of `OPERATIONS`, and the registers of its result and its three arguments.
    - Guards: a register, and the value that it must have.
    - Relocations: the address of a word, how many copies of it a loop has, and their distance in words; the registers
      of its base, its offset, and what it gains from copy to copy.
    - Axes of tables of offsets, fastest first: the table's address; the registers of the entries so far, of those
      with this axis, and of its stride.
    """
    (registers,) = e.arrays(1, WORD)
    operations, guards, relocations, axes = (e.words(2) for _ in range(4))

    def records(listing: list[IrValue], width: int) -> Iterator[list[IrValue]]:
        count, address = listing
        for i in e.range(count):
            yield [address.pointer(WORD)[i * width + j] for j in range(width)]

    for code, result, *args in records(operations, 5):
        values = [registers[arg] for arg in args]
        for chosen in e.switch(code, range(len(OPERATIONS))):
            registers[result] = list(OPERATIONS.values())[chosen](*values)
    for register, expected in records(guards, 2):
        with e.when(registers[register].differs(expected)):
            e.leave(1)
    for address, copies, distance, base, offset, move in records(relocations, 6):
        for copy in e.range(copies):
            word, value = address.pointer(WORD) + copy * distance, registers[base] + registers[offset]
            with e.when(word[0].differs(value := value + copy * registers[move])):  # other cores keep what is unchanged
                word[0] = value
    for address, start, stop, stride in records(axes, 4):
        table, start, stride = address.pointer(WORD), registers[start], registers[stride]
        for i in e.range(registers[stop], start=start):
            table[i] = table[i - start] + stride

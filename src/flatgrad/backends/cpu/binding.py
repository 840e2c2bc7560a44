"""What a program leaves open until it is called: its sizes, its scratch and its arguments.

All are registers. A native pass works out the registers that follow from them, checks the guards, and writes the
results into the program's table. That takes microseconds, where planning takes milliseconds.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import partial

import numpy as np

from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.host import CACHE_LINE
from flatgrad.backends.cpu.kernels import binding
from flatgrad.backends.cpu.pool import ANY_FLOAT, Kernel
from flatgrad.core.sizes import Size, Symbolic, Symbols, are_static
from flatgrad.errors import UnsupportedError

_CODES = {name: code for code, name in enumerate(binding.OPERATIONS)}
ZERO, ARENA, _FIRST_SIZE = range(3)

Relocation = tuple[int, int, int, int, int, int]
"""As `kernels.binding` describes it."""


class Arena:
    """The scratch of all programs of one backend. It grows to the largest need."""

    def __init__(self) -> None:
        self.memory, self.address, self.size = np.empty(0, np.uint8), 0, -1

    def reserve(self, size: int) -> None:
        if size <= self.size:
            return
        size += min(size // 4, 64 << 20)  # so that slowly growing shapes do not move it each time
        try:
            self.memory = np.empty(size + CACHE_LINE, np.uint8)
        except (MemoryError, ValueError):
            raise UnsupportedError(
                f"One step needs {size / 2**30:.1f} GiB, which is not there. Use smaller batches."
            ) from None
        self.address, self.size = -(-self.memory.ctypes.data // CACHE_LINE) * CACHE_LINE, size


class Registers:
    """Numbers the values that binding needs, and lists the operations that give them.

    Attributes:
        relocations: The words of the table that depend on sizes or on the arena.
        per_call: Those that depend on an argument.
        axes: Those of the tables of offsets that depend on sizes.
    """

    def __init__(self, symbols: Symbols, arguments: int) -> None:
        self.symbols = symbols
        self.argument_slots = range(first := _FIRST_SIZE + len(symbols.variables), first + arguments)
        self.values = [0] * self.argument_slots.stop
        self.operations: list[tuple[int, int, int, int, int]] = []
        self.relocations: list[Relocation] = []
        self.per_call: list[Relocation] = []
        self.axes: list[tuple[int, ...]] = []
        self._known: dict[int | Symbolic, int] = {0: ZERO}
        self._known |= {size: number for number, size in enumerate(symbols.variables, _FIRST_SIZE)}
        self._results: dict[tuple[int, ...], int] = {}

    def of(self, number: float | Symbolic) -> int:
        """A float is held as its bits."""
        if not isinstance(number, Symbolic):
            number = float_bits(number) if isinstance(number, float) else int(number)
            if number not in self._known:
                self._known[number] = len(self.values)
                self.values.append(number)
            return self._known[number]
        if number in self._known:
            return self._known[number]
        pending = [number]
        while pending:
            if (node := pending[-1]) in self._known:
                pending.pop()
            elif missing := [part for part in self._parts(node) if part not in self._known]:
                pending += missing
            else:
                self._known[node] = self._compute(node)
        return self._known[number]

    def add(self, a: int, b: int) -> int:
        """Of two registers."""
        return self._apply("multiply_add", a, self.of(1), b)

    def multiply_add(self, a: int, b: int, c: int) -> int:
        """Of three sizes. It is quicker than building their polynomial."""
        if are_static((a, b, c)):
            return self.of(a * b + c)
        return self._apply("multiply_add", self.of(a), self.of(b), self.of(c))

    def _parts(self, node: Symbolic) -> list[Symbolic]:
        if isinstance(node, Size) and node.name == "polynomial":
            return [self.symbols.atoms[atom] for factors in node.terms for atom in factors]
        return [arg for arg in node.args if isinstance(arg, Symbolic)]

    def _compute(self, node: Symbolic) -> int:
        if node.name == "identity":
            return self.of(node.args[0])
        if not (isinstance(node, Size) and node.name == "polynomial"):
            return self._apply(node.name, *map(self.of, node.args))
        total = ZERO
        for factors, coefficient in sorted(node.terms.items(), reverse=True):
            product = self.of(1)
            for number, atom in enumerate(map(self.symbols.atoms.__getitem__, factors)):
                product = self._apply("multiply_add", product, self._known[atom]) if number else self._known[atom]
            total = self._apply("multiply_add", product, self.of(coefficient), total)
        return total

    def _apply(self, name: str, a: int, b: int = ZERO, c: int = ZERO) -> int:
        if (key := (_CODES[name], a, b, c)) not in self._results:
            self._results[key] = len(self.values)
            self.operations.append((key[0], len(self.values), a, b, c))
            self.values.append(0)
        return self._results[key]


class Binder:
    """Binds one program, and then tells the values of the `wanted` sizes."""

    def __init__(self, registers: Registers, wanted: Sequence[int]) -> None:
        self._symbolic = [size for size in dict.fromkeys(wanted) if isinstance(size, Symbolic)]
        self._wanted = np.array(list(map(registers.of, self._symbolic)), np.intp)
        guards = [(registers.of(test), outcome) for test, outcome in registers.symbols.guards.items()]
        self._registers = np.array(registers.values, np.int64)
        lists = (registers.operations, guards, registers.relocations, registers.axes, registers.per_call)
        self._lists = [np.array(each, np.int64) for each in lists]
        *listings, per_call = ((len(each), each.ctypes.data) for each in self._lists)
        start, self._kernel = self._registers.ctypes.data, Kernel(jit.kernel(binding.bind, ANY_FLOAT))
        self._args = (ctypes.c_int64 * 9)(start, *(word for listing in listings for word in listing))
        self._per_call = (ctypes.c_int64 * 9)(start, 0, 0, 0, 0, *per_call, 0, 0)
        slots = registers.argument_slots
        self._set_inputs = partial(struct.Struct(f"{slots.start - ARENA}q").pack_into, self._registers.data, 8 * ARENA)
        self._set_arguments = partial(struct.Struct(f"{len(slots)}q").pack_into, self._registers.data, 8 * slots.start)
        self.arena = 0
        self.sizes: tuple[int, ...] | None = None
        self.nbytes = self._registers.nbytes + sum(each.nbytes for each in self._lists)

    def bind(self, arena: int, sizes: tuple[int, ...]) -> bool:
        """Whether the guards hold. If not, the program must be bound again before it runs."""
        self.sizes = None
        self._set_inputs(arena, *sizes)
        if self._kernel(self._args):
            return False
        self.arena, self.sizes = arena, sizes
        return True

    def wanted(self) -> dict[int, int]:
        """The value of each that is symbolic, at the sizes that are bound."""
        return dict(zip(self._symbolic, self._registers[self._wanted].tolist(), strict=True))

    def pass_arguments(self, addresses: Sequence[int]) -> None:
        self._set_arguments(*addresses)
        self._kernel(self._per_call)


def float_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]

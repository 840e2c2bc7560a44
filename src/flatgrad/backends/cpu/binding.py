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
from flatgrad.backends.cpu.pool import ANY_FLOAT, BriefKernel
from flatgrad.core.sizes import Ratio, Symbolic, Symbols
from flatgrad.errors import UnsupportedError

_CODES = {name: code for code, name in enumerate(binding.OPERATIONS)}
ZERO, ARENA, _FIRST_SIZE = range(3)
_first_byte = ctypes.c_char.from_buffer
_RECORD_WORDS = 5, 2, 6, 4, 6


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


class Registers(dict[float | Symbolic, int]):
    """The register of each whole or symbolic number. Asking for a new one lists the operations that give it.

    Each list holds one record after another, as `kernels.binding` describes them.

    Attributes:
        contents: What each register starts with.
        relocations: The words of the table that depend on sizes or on the arena.
        per_call: Those that depend on an argument.
        axes: Those of the tables of offsets that depend on sizes.
    """

    def __init__(self, symbols: Symbols, arguments: int) -> None:
        self.symbols = symbols
        self.argument_slots = range(first := _FIRST_SIZE + len(symbols.variables), first + arguments)
        self.contents = [0] * self.argument_slots.stop
        self.operations: list[int] = []
        self.relocations: list[int] = []
        self.per_call: list[int] = []
        self.axes: list[int] = []
        self.update({0: ZERO} | {size: number for number, size in enumerate(symbols.variables, _FIRST_SIZE)})
        self._results: dict[tuple[str, int, int, int], int] = {}

    def __missing__(self, number: int | Symbolic) -> int:
        if not isinstance(number, Symbolic):
            register = self[number] = len(self.contents)
            self.contents.append(int(number))
            return register
        pending = [number]  # a running total is too deep for recursion
        while pending:
            for part in (node := pending[-1]).args:
                if part not in self and isinstance(part, Symbolic):
                    pending.append(part)
                    break
            else:
                args = pending.pop().args
                if type(node) is Ratio:  # a float is held as its bits
                    args = tuple(float_bits(arg) if isinstance(arg, float) else arg for arg in args)
                self[node] = (
                    self[args[0]] if node.name == "identity" else self.apply(node.name, *map(self.__getitem__, args))
                )
        return self[number]

    def apply(self, name: str, a: int, b: int = ZERO, c: int = ZERO) -> int:
        """The register of one of `kernels.binding.OPERATIONS` on three others."""
        if (register := self._results.get(key := (name, a, b, c))) is None:
            register = self._results[key] = len(self.contents)
            self.operations += _CODES[name], register, a, b, c
            self.contents.append(0)
        return register


class Binder:
    """Binds one program, and then tells the values of the `wanted` sizes."""

    def __init__(self, registers: Registers, wanted: Sequence[int]) -> None:
        self._symbolic = [size for size in dict.fromkeys(wanted) if isinstance(size, Symbolic)]
        self._wanted = [registers[size] for size in self._symbolic]
        guards = [word for test, outcome in registers.symbols.guards.items() for word in (registers[test], outcome)]
        self._registers = np.array(registers.contents, np.int64)
        lists = (registers.operations, guards, registers.relocations, registers.axes, registers.per_call)
        self._lists = [np.array(each, np.int64) for each in lists]
        *listings, per_call = (
            (len(each) // width, each.ctypes.data) for each, width in zip(self._lists, _RECORD_WORDS, strict=True)
        )
        start, self._kernel = self._registers.ctypes.data, BriefKernel(jit.kernel(binding.bind, ANY_FLOAT))
        self._args = (ctypes.c_int64 * 9)(start, *(word for listing in listings for word in listing))
        self._per_call = (ctypes.c_int64 * 9)(start, 0, 0, 0, 0, *per_call, 0, 0)
        slots = registers.argument_slots
        self._set_inputs = partial(struct.Struct(f"{slots.start - ARENA}q").pack_into, self._registers.data, 8 * ARENA)
        self._set_arguments = partial(struct.Struct(f"{len(slots)}q").pack_into, self._registers.data, 8 * slots.start)
        self._read = self._registers.data.__getitem__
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
        return dict(zip(self._symbolic, map(self._read, self._wanted), strict=True))

    def pass_arguments(self, addresses: Sequence[int]) -> None:
        self._set_arguments(*addresses)
        self._kernel(self._per_call)


def float_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data` takes three times as long, which shows in a prediction on one row."""
    return ctypes.addressof(_first_byte(array)) if array.flags.writeable else array.ctypes.data  # type: ignore[arg-type]

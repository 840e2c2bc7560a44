"""Gives a plan's scratch its places in the arena, and writes the table that the driver walks."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import chain, compress, repeat
from operator import attrgetter, is_not

import numpy as np

from flatgrad.backends.cpu.binding import ARENA, ZERO, Registers
from flatgrad.backends.cpu.host import CACHE_LINE
from flatgrad.backends.cpu.plan import STEP_NUMBER, Section, Stage, Word, task_words
from flatgrad.core.sizes import Symbolic, divide_up, highest, opaque, same
from flatgrad.core.tensor import Storage, Tensor

Lifetimes = dict[Storage, tuple[int, int]]
"""The first and the last stage that uses each storage. A whole loop counts as one stage."""


_is_address = partial(type.__instancecheck__, Tensor)
"""Most words are plain numbers, so they are sifted without running Python code for each."""


class Executable:
    """A table, and where its scratch lies.

    Args:
        start: The first byte of the arena that it may use.
        shared: The places of storages that another executable holds.

    Attributes:
        places: The first byte of each scratch storage in the arena.
        end: The byte after its last.
        threads: The most tasks in any stage.
    """

    def __init__(
        self, sections: Sequence[Section], start: int = 0, shared: Mapping[Storage, int] | None = None
    ) -> None:
        self._sections, self._step_number, shared = list(sections), ctypes.c_int64(), shared or {}
        spans = lifetimes(sections).items()
        own = {each: span for each, span in spans if each.is_scratch and each not in shared}
        own.pop(STEP_NUMBER.storage, None)
        places, self.end = place(own, start)
        self.places = {**shared, **places}

    def append(self, stage: Stage) -> None:
        """Add a last stage, which uses no new storage."""
        self._sections.append(Section(1, [stage]))

    def write(self, registers: Registers) -> None:
        """See `kernels.runtime` for the layout. Loops are written out, with the addresses of each round.

        A loop of symbolic length has room for the most rounds, and starts with a jump over those that it does not need.
        """
        sections = [(rounds, _section_words(stages)) for rounds, stages in self._sections]
        self.threads = max((len(stage) for section in self._sections for stage in section.stages), default=1)
        lengths = [highest(rounds) * len(words) + 2 * isinstance(rounds, Symbolic) for rounds, words in sections]
        self.table, at = np.zeros(sum(lengths) + 1, np.int64), 0
        self._origins: dict[Storage, tuple[int, int]] = {
            STEP_NUMBER.storage: (ZERO, ctypes.addressof(self._step_number))
        }
        for rounds, words in sections:
            skipped = highest(rounds) - rounds
            if isinstance(rounds, Symbolic):
                at = self._write_rounds(registers, at, [-1 - skipped * len(words), 0], 1, 0)
            at = self._write_rounds(registers, at, words, highest(rounds), skipped)
        del self._sections, self._origins

    def _write_rounds(self, registers: Registers, at: int, words: list[Word], copies: int, skipped: int) -> int:
        """`words` are used up."""
        length, table = len(words), self.table.ctypes.data + 8 * at
        moves = np.zeros(length, np.int64)
        for i, word in compress(enumerate(words), map(is_not, map(type, words), repeat(int))):
            if isinstance(word, Symbolic):
                registers.relocations += table + 8 * i, copies, length, ZERO, registers[word], ZERO
                words[i] = 0
            elif isinstance(word, Tensor):
                storage, offset, move = word.storage, word.offset, 0
                itemsize = storage.dtype.itemsize
                base, origin = self._origins.get(storage) or self._origin(registers, storage)
                if copies > 1:
                    offset, move = offset - skipped * word.advance, word.advance * itemsize
                if isinstance(offset, Symbolic):  # quicker than to build the polynomial
                    place = registers.apply("multiply_add", registers[offset], registers[itemsize], registers[origin])
                elif base or isinstance(move, Symbolic):
                    place = registers[origin + offset * itemsize]
                else:
                    words[i], moves[i] = origin + offset * itemsize, move
                    continue
                relocations = registers.per_call if storage.argument else registers.relocations
                relocations += table + 8 * i, copies, length, base, place, registers[move]
                words[i] = 0
        end = at + copies * length
        self.table[at:end] = (np.array(words, np.int64) + np.arange(copies)[:, None] * moves).ravel()
        return end

    def _origin(self, registers: Registers, storage: Storage) -> tuple[int, int]:
        """Its address, as a register and so many bytes more."""
        if storage.argument:
            origin = registers.argument_slots[storage.argument.number], storage.argument.offset
        elif storage.is_scratch:
            origin = registers.apply("multiply_add", registers[self.places[storage]], registers[1], ARENA), 0
        else:
            origin = ZERO, storage.array.ctypes.data
        self._origins[storage] = origin
        return origin

    def drive_arguments(self, progress: "ctypes.Array[ctypes.c_int64]") -> list[int]:
        """For `runtime.drive`, without a work queue."""
        return [0, self.table.ctypes.data, ctypes.addressof(self._step_number), ctypes.addressof(progress)]


def _storages(stage: Stage) -> Iterable[Storage]:
    words = chain.from_iterable(chain.from_iterable(stage))
    return dict.fromkeys(map(attrgetter("storage"), filter(_is_address, words)))


def lifetimes(sections: Sequence[Section]) -> Lifetimes:
    spans: Lifetimes = {}
    time = 0
    for rounds, stages in sections:
        for stage in stages:
            for storage in _storages(stage):
                spans[storage] = spans.get(storage, (time,))[0], time
            time += same(rounds, 1)
        time += 1
    return spans


def place(scratch: Lifetimes, start: int) -> tuple[dict[Storage, int], int]:
    """Offsets in bytes from `start` on at which storages that are alive together do not meet, and the end of the last.

    Only storages of one size take turns in a place. Threads share them alike, so the memory stays with its core.
    """
    offsets: dict[Storage, int] = {}
    places: list[int] = []
    pools: dict[int, tuple[list[tuple[int, int]], list[int]]] = {}  # heaps: busy until when, and free
    end = start
    for storage, (first, last) in scratch.items():
        busy, free = pools.setdefault(size := storage.size * storage.dtype.itemsize, ([], []))
        while busy and busy[0][0] < first:
            heappush(free, heappop(busy)[1])
        number = heappop(free) if free else len(places)
        if number == len(places):
            places.append(end)
            # The extra line keeps equally sized buffers from falling on the same cache sets.
            end = opaque(end + (divide_up(size, CACHE_LINE) + 1) * CACHE_LINE)
        heappush(busy, (last, number))
        offsets[storage] = places[number]
    return offsets, end


def _section_words(stages: Sequence[Stage]) -> list[Word]:
    words: list[Word] = []
    for stage in _joined(stages):
        tasks = list(map(task_words, stage))
        words += len(tasks), *map(len, tasks)
        for task in tasks:
            words += task
    return words


def _joined(stages: Sequence[Stage]) -> list[Stage]:
    """Neighbouring stages of one task each become one."""
    joined: list[Stage] = []
    for stage in stages:
        if joined and len(joined[-1]) == len(stage) == 1:
            joined[-1][0].extend(stage[0])
        else:
            joined.append([list(task) for task in stage])
    return joined

"""Which worker trains on which items, and when.

Every item gets a *slot*. Slots go to the workers in turn, and runs of slots form *blocks*, so that a round needs only
one block of each worker. Nothing here depends on timing: a run can be repeated, repaired or resumed exactly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flatgrad.data.rows import join, take
from flatgrad.distributed.chunks import Chunk
from flatgrad.runtime.validation import count_rows

NumberedChunk = tuple[np.ndarray, Chunk]
"""Items on their way to a block, with their slots."""


@dataclass(frozen=True)
class Round:
    """The `turn`-th round on a block. `items` counts those of all workers."""

    block: int
    turn: int
    items: int


@dataclass(frozen=True)
class WorkPlan:
    """The division of `items` among workers, blocks and rounds.

    Attributes:
        batch_items: The items in one batch.
        frequency: The batches that one worker trains on in a full round.
        shuffle_seed: None keeps the order of the data: the workers' batches, joined, are those of a single machine.
        spare: The last items, if they are too few for batch statistics. They join the batches before them.
    """

    items: int
    workers: int
    batch_items: int
    frequency: int
    rounds_per_block: int = 1
    shuffle_seed: int | None = None
    spare: int = 0

    @property
    def step_items(self) -> int:
        """The items in one batch of every worker."""
        return self.workers * self.batch_items

    @property
    def _round_items(self) -> int:
        return self.batch_items * self.frequency

    @property
    def _block_slots(self) -> int:
        return self.workers * self._round_items * self.rounds_per_block

    @property
    def n_blocks(self) -> int:
        return math.ceil((self.items - self.spare) / self._block_slots)

    def steps(self, items: int) -> int:
        """The batches that the busiest worker makes of a round or a pass with so many items."""
        return items // self.step_items if self.spare else math.ceil(items / self.step_items)

    def parts_of(self, block: int) -> range:
        """A *part* is one worker's share of one block. These are the numbers of a block's parts, in worker order."""
        return range(block * self.workers, (block + 1) * self.workers)

    def deal(self, chunk: Chunk, first: int) -> Iterator[tuple[int, NumberedChunk]]:
        """Split a chunk, whose first item is number `first` of the data, by the number of the part it goes to."""
        slots = np.arange(first, first + count_rows(chunk))
        if self.shuffle_seed is not None:
            slots = scrambled(slots, self.items, self._rng().integers(2**64, size=4, dtype=np.uint64))
        parts = np.minimum(slots // self._block_slots, self.n_blocks - 1) * self.workers + slots % self.workers
        order = np.argsort(parts, kind="stable")
        for items in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1):
            yield int(parts[items[0]]), (slots[items], take(chunk, items))

    def rounds(self, epoch: int) -> Iterator[Round]:
        """The rounds of one pass over the data."""
        full = self.workers * self._round_items
        blocks = np.arange(self.n_blocks) if self.shuffle_seed is None else self._rng(epoch).permutation(self.n_blocks)
        for block in blocks.tolist():
            slots = min(self._block_slots, self.items - self.spare - block * self._block_slots)
            spare = self.spare if block == self.n_blocks - 1 else 0
            for turn, start in enumerate(range(0, slots, full)):
                yield Round(block, turn, full if start + full < slots else slots - start + spare)

    def select(self, part: Chunk, worker: int, epoch: int, round_: Round) -> Chunk:
        """The items of a worker's part that it trains on in this round. At the end of the data there may be none."""
        start = round_.turn * self._round_items
        turn = slice(start, start + math.ceil(round_.items / self.workers))
        if self.shuffle_seed is None:
            return take(part, turn)
        return take(part, self._rng(epoch, round_.block, worker).permutation(count_rows(part))[turn])

    def _rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence((self.shuffle_seed or 0) % 2**64, spawn_key=purpose))


def assemble(numbered_chunks: Sequence[NumberedChunk]) -> Chunk:
    """A part from its chunks, in whatever order they arrived."""
    slots, chunks = zip(*numbered_chunks, strict=True)
    return take(join(chunks), np.argsort(np.concatenate(slots)))


def scrambled(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where a pseudo-random permutation of `range(size)` sends `indices`, without making all of it.

    A Feistel network permutes the next power of four. A result beyond `size` is fed in again until it fits.
    """
    half = (size.bit_length() + 1) // 2
    values = indices.astype(np.uint64)
    unplaced = np.ones(len(values), bool)
    while unplaced.any():
        left, right = np.divmod(values[unplaced], 1 << half)
        for key in keys:
            left, right = right, left ^ (_hashed(right + key) >> (64 - half))
        values[unplaced] = left << half | right
        unplaced = values >= size
    return values.astype(np.int64)


def _hashed(x: np.ndarray) -> np.ndarray:
    golden = np.uint64(0x9E3779B97F4A7C15)
    x = x * golden
    return (x ^ (x >> 32)) * golden

"""All the data of one worker, for as long as it trains."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator

from flatgrad.data.rows import take
from flatgrad.distributed.chunks import Chunk, batches_in
from flatgrad.distributed.plan import NumberedChunk, WorkPlan, assemble
from flatgrad.runtime.validation import Examples, count_rows

_BYTES_IN_MEMORY = 256 << 20


class Shard:
    """A worker's chunks, which arrive in any order. Many go to a temporary file, and come back a block at a time."""

    def __init__(self, plan: WorkPlan, worker: int, numbered_chunks: Iterable[tuple[int, NumberedChunk]]) -> None:
        self._plan, self._worker = plan, worker
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._places: dict[int, list[int]] = defaultdict(list)
        self._latest: tuple[int, Chunk] | None = None
        for part, numbered_chunk in numbered_chunks:
            assert part % plan.workers == worker, "a chunk has reached the wrong worker"
            self._places[part // plan.workers].append(self._file.tell())
            pickle.dump(numbered_chunk, self._file, pickle.HIGHEST_PROTOCOL)

    def batches(self, epoch: int, done: int) -> Iterator[tuple[Examples | None, int]]:
        """For each step after `done` items of an epoch: this worker's batch, if any, and the items done by then."""
        plan, size, first = self._plan, self._plan.batch_items, 0
        for round_ in plan.rounds(epoch):
            end = first + round_.items
            if end > done:
                part = self._part(round_.block)
                chunk = plan.select(part, self._worker, epoch, round_) if part else None
                steps = plan.steps(round_.items)
                for step in range(max(done - first, 0) // plan.step_items, steps):
                    is_last = step == steps - 1
                    items = take(chunk, slice(step * size, None if is_last else (step + 1) * size)) if chunk else None
                    batch = batches_in(items)[0] if items and count_rows(items) else None
                    yield batch, end if is_last else first + (step + 1) * plan.step_items
            first = end

    def _part(self, block: int) -> Chunk | None:
        if block not in self._places:
            return None
        if self._latest is None or self._latest[0] != block:
            self._latest = block, assemble([self._chunk_at(place) for place in self._places[block]])
        return self._latest[1]

    def _chunk_at(self, place: int) -> NumberedChunk:
        self._file.seek(place)
        return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()

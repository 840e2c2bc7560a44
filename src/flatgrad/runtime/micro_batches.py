"""Runs a program over any number of rows, in micro-batches that suit the cache."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from flatgrad.core.program import Feed
from flatgrad.layers.base import Shape
from flatgrad.runtime.program_cache import Run
from flatgrad.runtime.state import NetworkState
from flatgrad.runtime.validation import Examples

_MAX_ROWS = 512
_ROWS_PER_THREAD = 64
_MAX_VALUES = 1 << 22


class MicroBatch(NamedTuple):
    """The rows of one step, or None for the arrays as they are, and whether threads take such steps whole."""

    rows: int | None = None
    independent: bool = False


def choose_micro_batch(state: NetworkState, shapes: Mapping[str, Shape], rows: int) -> MicroBatch:
    """Given the shapes of all that a network computes for one example.

    The number of threads has no say, so that it cannot change a result.
    """
    per_row = sum(map(math.prod, shapes.values()))
    is_small = _ROWS_PER_THREAD * per_row + state.params.size <= _MAX_VALUES
    if is_small and rows >= _MAX_ROWS and state.backend.shares_out_steps:
        return MicroBatch(_ROWS_PER_THREAD, independent=True)
    size = min(_MAX_ROWS, 1 << max(_MAX_VALUES // per_row, 8).bit_length() - 1)
    return MicroBatch(size) if size < rows else MicroBatch()


class MicroBatches:
    """One program for the whole micro-batches and, if rows are left over, another for those."""

    def __init__(self, rows: int, micro_batch: MicroBatch, run_for: Callable[[MicroBatch], Run]) -> None:
        self._steps, rest = divmod(rows, micro_batch.rows) if micro_batch.rows else (1, 0)
        self._first = run_for(micro_batch)
        self._last = run_for(MicroBatch(rest)) if rest else None
        self._shapes = {
            port: (self._steps * shape[0] + (self._last.outputs[port][0] if self._last else 0), *shape[1:])
            for port, shape in self._first.outputs.items()
        }

    @property
    def ports(self) -> list[str]:
        return list(self._shapes)

    def results(self, state: NetworkState, examples: Examples) -> list[np.ndarray]:
        """What the micro-batches store in each port, joined."""
        backend, arrays, results = state.backend, {}, []
        for port in examples:
            arrays[port] = backend.vector(examples[port])
        for port, shape in self._shapes.items():
            arrays[port] = result = np.empty(shape, backend.dtype)
            results.append(result)
        if self._steps == 1 and not self._last:
            if guard := self._first.once(state, arrays):
                raise guard.error(guard.message)
            return results
        feeds = {port: Feed(array) for port, array in arrays.items()}
        self._first.complete(state, self._steps, feeds)
        if self._last:
            self._last.complete(state, 1, self._first.remainder(feeds, self._steps))
        return results

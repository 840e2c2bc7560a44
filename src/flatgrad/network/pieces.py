"""Runs a program over any number of rows, in pieces that suit the cache."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from flatgrad.layers.base import Shape
from flatgrad.network.examples import Examples
from flatgrad.network.runs import Run
from flatgrad.network.state import NetworkState
from flatgrad.program import Feed

_MAX_ROWS = 512
_MAX_ACTIVATIONS = 1 << 22


def rows_per_piece(shapes: Mapping[str, Shape]) -> int:
    """A power of two, given the shapes of all that a network computes for one example."""
    fitting = _MAX_ACTIVATIONS // sum(map(math.prod, shapes.values()))
    return min(_MAX_ROWS, 1 << max(fitting, 8).bit_length() - 1)


class Pieces:
    """One program for the whole pieces and, if rows are left over, another for those.

    Args:
        run_for: Gives the program for so many rows, or with None, for the arrays as they are.
    """

    def __init__(self, rows: int, piece: int, run_for: Callable[[int | None], Run]) -> None:
        self._steps, rest = divmod(rows, piece) if piece < rows else (1, 0)
        self._first = run_for(piece if piece < rows else None)
        self._last = run_for(rest) if rest else None
        self._shapes = {
            port: (self._steps * shape[0] + (self._last.outputs[port][0] if self._last else 0), *shape[1:])
            for port, shape in self._first.outputs.items()
        }

    def results(self, state: NetworkState, examples: Examples) -> list[np.ndarray]:
        """What the pieces store in each port, joined."""
        backend, feeds, results = state.backend, {}, []
        for port, array in examples.items():
            feeds[port] = Feed(backend.vector(array))
        for port, shape in self._shapes.items():
            results.append(np.empty(shape, backend.dtype))
            feeds[port] = Feed(results[-1])
        self._first.complete(state, self._steps, feeds)
        if self._last:
            self._last.complete(state, 1, self._first.remainder(feeds, self._steps))
        return results

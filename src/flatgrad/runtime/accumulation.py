"""Running statistics in a gradient that the user has summed over batches.

Their entries hold one batch's wanted change, which is not divided by the batch size. Summed over twenty batches, they
would overshoot by more in each update.
"""

import numpy as np

from flatgrad.graph.structure import Graph
from flatgrad.runtime.state import NetworkState

_USUAL_ROWS = 32
"""Of a batch that was computed elsewhere. Guessing too few only makes the statistics follow more slowly."""


def running_statistics(graph: Graph) -> np.ndarray:
    """The places whose gradient entry is no sum over rows."""
    runs = [np.arange(p.start, p.stop) for p in graph.params if p.spec.self_updating and not p.spec.averaged]
    return np.concatenate([np.zeros(0, np.intp), *runs])


class Accumulation:
    """Follows the training passes between two updates, to turn the statistics' summed changes into their mean."""

    def __init__(self, state: NetworkState) -> None:
        self._state, self._places = state, running_statistics(state.graph)
        self._iteration, self._passes, self._rows = -1, 0, 0
        self._latest = self._sum = self._weighted_sum = np.zeros(len(self._places))

    def note_pass(self, rows: int) -> None:
        """After the gradient vector was filled from so many rows, in training mode."""
        if not len(self._places):
            return
        if self._iteration != self._state.iteration:
            self._iteration, self._passes, self._rows = self._state.iteration, 0, 0
            self._sum = self._weighted_sum = np.zeros(len(self._places))
        self._passes, self._rows, self._latest = self._passes + 1, self._rows + rows, self._entries()
        self._sum, self._weighted_sum = self._sum + self._latest, self._weighted_sum + rows * self._latest

    def average(self, batch_size: int, batches: int | None) -> None:
        """Make one change of the entries in the gradient vector, which is summed over `batch_size` rows."""
        if not len(self._places) or batches == 1:
            return
        given, is_current = self._entries(), self._iteration == self._state.iteration
        if batches:
            change = given / batches
        elif is_current and np.array_equal(given, self._latest):
            return
        elif is_current and _is_multiple(given, self._sum):  # the user may have scaled or clipped the sum
            change = self._weighted_sum / self._rows
        else:
            change = given / max(batch_size / (self._rows / self._passes if self._passes else _USUAL_ROWS), 1)
        backend = self._state.backend
        self._state.gradients.storage.array[self._places] = backend.vector(change.astype(backend.dtype))

    def _entries(self) -> np.ndarray:
        return self._state.backend.to_numpy(self._state.gradients.storage.array[self._places]).astype(np.float64)


def _is_multiple(a: np.ndarray, b: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return bool((a @ b) ** 2 > (1 - 1e-8) * (a @ a) * (b @ b))

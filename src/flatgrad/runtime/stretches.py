"""Cuts an epoch's order of rows into stretches of equal batches, each of which one program trains on."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from flatgrad.core.program import Feed
from flatgrad.runtime.statistics import last_batch
from flatgrad.runtime.validation import BatchLayout, Examples, layout_of

BlockReader = Callable[[np.ndarray, int], tuple[Examples, Examples, np.ndarray]]
"""From the rows to come and a batch size to examples that hold the next batches, also as the backend's, and where."""


class Stretch(NamedTuple):
    """Batches of one size, whose rows lie at `places` in `examples`. `resident` has those arrays on the device."""

    examples: Examples
    resident: Examples
    places: np.ndarray
    batch_size: int

    @property
    def layout(self) -> BatchLayout:
        return layout_of(self.examples, self.batch_size)

    def feeds(self, first: int = 0) -> dict[str, Feed]:
        return {port: Feed(array, self.places[first:]) for port, array in self.resident.items()}


def stretches(order: np.ndarray, read: BlockReader, batch_size: int, values_per_row: float) -> Iterator[Stretch]:
    """The whole batches, in as many stretches as `read` needs, and then any last batch of another size."""
    while len(order):
        whole = len(order) - last_batch(len(order), batch_size, values_per_row)
        size = batch_size if whole else len(order)
        yield (stretch := Stretch(*read(order[: whole or size], size), size))
        order = order[len(stretch.places) :]

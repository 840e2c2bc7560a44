"""Which rows or batches make an epoch: one pass over the data, or the next so many of pass after pass.

It is a function of the seed and the epoch alone, so that a saved model can go on in the middle of one.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import count, islice
from operator import length_hint
from typing import Any

import numpy as np

from flatgrad.data.fingerprints import is_repeatable
from flatgrad.errors import DataError

NO_BATCHES = "The iterable gave no batches. Give at least one, in every epoch."


class RowOrder:
    """`length` of the `rows` in each epoch."""

    def __init__(self, rows: np.ndarray, length: int, shuffle: bool) -> None:
        self._rows, self.length = len(rows), length
        self._of_pass = lru_cache(1)(
            lambda seed, number: np.random.default_rng([seed, number]).permutation(rows) if shuffle else rows
        )

    def of_epoch(self, seed: int, epoch: int) -> np.ndarray:
        first, last = epoch * self.length, (epoch + 1) * self.length
        parts = [
            self._of_pass(seed % 2**64, number)[max(first - number * self._rows, 0) : last - number * self._rows]
            for number in range(first // self._rows, -(-last // self._rows))
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def one_pass(batches: Iterable[Any], number: int, start: int) -> Iterator[Any]:
    """A loader's pass depends on its `number`, and skips batches without reading them."""
    return batches.of_pass(number, start) if hasattr(batches, "of_pass") else islice(batches, start, None)


class EndlessBatches:
    """Pass after pass, or a generator until it ends. What is not repeatable cannot seek, and just goes on."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches, self._per_pass = batches, length_hint(batches) if is_repeatable(batches) else 0
        self._items, self._place = self._from(0), 0

    def between(self, first: int, last: int) -> Iterator[Any]:
        if self._per_pass and first != self._place:
            self._items = self._from(first)
        for self._place, item in enumerate(islice(self._items, last - first), first + 1):  # noqa: B020
            yield item

    def _from(self, place: int) -> Iterator[Any]:
        first, start = divmod(place, self._per_pass or 1)
        for number in count(first):
            is_empty = True
            for item in one_pass(self._batches, number, start):  # `yield from` would close the user's generator
                is_empty = False
                yield item
            if isinstance(self._batches, Iterator):
                return
            if is_empty and not start:
                raise DataError(NO_BATCHES)
            start = 0

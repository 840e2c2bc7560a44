"""Examples that are made batch by batch, to suit the network that reads them."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.wanted import Wanted

RowReader = Callable[[np.ndarray, np.random.Generator | None], Batch]
"""From row numbers to their examples, on any thread. In training, it gets a generator for its random changes."""

DEFAULT_BATCH_SIZE = 32
_MOST_THREADS = 16
_MOST_ROWS = 256

Item = TypeVar("Item")
Result = TypeVar("Result")


class Loader(ABC):
    """What `ImageFolder` and `Augmented` have in common.

    Attributes:
        batch_size, seed: None leaves them to `fit` and to the network.
    """

    batch_size: int | None = None
    seed: int | None = None

    @property
    @abstractmethod
    def n_examples(self) -> int: ...

    @abstractmethod
    def reader(self, wanted: Wanted, *, labelled: bool) -> RowReader:
        """Images come in the axis order of `wanted`."""

    @abstractmethod
    def example_shape(self, wanted: Wanted) -> tuple[int, ...]:
        """That of an example as it is read, before any crop."""

    @abstractmethod
    def fingerprint_of_examples(self) -> str:
        """Describes the data and the settings."""

    @abstractmethod
    def split(self, fraction: float, seed: int) -> tuple[Self, Self | None]:
        """Examples to train on, and about `fraction` of each class to validate on. Copies stay on one side."""

    @property
    def has_raw_pixels(self) -> bool:
        """Whether the values run from 0 to 255 for certain, as the user has had no chance to scale them."""
        return False

    def metadata_for(self, wanted: Wanted) -> dict[str, Any]:
        """What a model that is trained on these examples must keep, to read others in the same way."""
        return {}

    def __len__(self) -> int:
        """The number of batches."""
        return -(-self.n_examples // (self.batch_size or DEFAULT_BATCH_SIZE))


@dataclass(frozen=True)
class Batches:
    """A loader's batches for one network. Each depends on the seed, the pass and its place in the pass alone.

    Attributes:
        sizes: The rows of each batch.
        epoch: Gives the number of the pass that iterating starts.
    """

    loader: Loader
    read: RowReader
    sizes: Sequence[int]
    training: bool = False
    shuffle: bool = False
    seed: int = 0
    epoch: Callable[[], int] = int
    threads: int | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Batch]:
        return self.of_pass(self.epoch())

    def fingerprint(self) -> str:
        order = f"{self.sizes[0]} {self.shuffle} {self.seed}" if self.training else ""
        return f"{self.loader.fingerprint_of_examples()} {order}"

    def of_pass(self, number: int, start: int = 0) -> Iterator[Batch]:
        """The batches before `start` are not read."""
        key, rows = [self.seed % 2**64, number], self.loader.n_examples
        order = np.random.default_rng(key).permutation(rows) if self.shuffle else np.arange(rows)
        parts = np.split(order, np.cumsum(self.sizes[:-1], dtype=int))

        def batch(index: int) -> Batch:
            return self.read(parts[index], np.random.default_rng([*key, index + 1]) if self.training else None)

        return prefetched(batch, range(start, len(parts)), self.threads)


def batch_sizes(rows: int, size: int, last: int | None = None) -> list[int]:
    """`last` is the size of an odd last batch, if that is to be other than the remainder."""
    last = rows % size if last is None else last
    return [size] * ((rows - last) // size) + [last] * bool(last)


def in_order(loader: Loader, wanted: Wanted, *, labelled: bool, threads: int | None = None) -> Batches:
    """Batches for inference, in the shape that the model takes."""
    read = loader.reader(wanted, labelled=labelled)

    def shaped(rows: np.ndarray, rng: np.random.Generator | None) -> Batch:
        batch = read(rows, rng)
        return batch._replace(x=wanted.shaped(batch.x))

    size = loader.batch_size or min(wanted.rows_per_batch(math.prod(loader.example_shape(wanted))), _MOST_ROWS)
    return Batches(loader, shaped, batch_sizes(loader.n_examples, size), threads=threads)


def prefetched(work: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None) -> Iterator[Result]:
    """`map`, where each thread works one item ahead of the caller."""
    from flatgrad.backends.cpu.cores import default_threads  # with the compiler, which is slow to import

    workers = min(threads or default_threads(), _MOST_THREADS)
    pool, pending = ThreadPoolExecutor(workers, "flatgrad-loader"), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

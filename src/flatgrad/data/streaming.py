"""Holds out validation data, and keeps training data that outgrows memory on disk, to be read in shuffled chunks."""

import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import IO, NamedTuple

import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.rows import arrays_of, map_arrays, rows_of, take
from flatgrad.data.splitting import held_out_rows
from flatgrad.errors import DataError

_VALUES_IN_MEMORY = 1 << 26

Draws = Callable[[Batch], np.ndarray]
"""Gives each example a number from 0 to 1. Those with the lowest are held out."""


class _Records:
    """Converts between batches of one structure and arrays with one record per example."""

    def __init__(self, example: Batch) -> None:
        self._structure = map_arrays(lambda _: True, example)
        arrays = arrays_of(example)
        self.dtype = np.dtype([("", array.dtype, array.shape[1:]) for array in arrays])
        self.values = sum(array[0].size for array in arrays)

    def pack(self, batch: Batch) -> np.ndarray:
        records = np.empty(rows_of(batch), self.dtype)
        for field, array in zip(self.dtype.names or (), arrays_of(batch), strict=True):
            records[field] = array
        return records

    def unpack(self, records: np.ndarray) -> Batch:
        fields = iter(self.dtype.names or ())
        return map_arrays(lambda _: np.ascontiguousarray(records[next(fields)]), self._structure)


class ShuffledChunks:
    """Examples in a file, as runs that were each shuffled when they were written.

    A chunk takes a slice of every run, so it is a fair sample even if the data was sorted by class.
    """

    def __init__(self, file: IO[bytes], records: _Records) -> None:
        self._file, self._records = file, records
        self._runs: list[range] = []
        self.checksum = 0

    def __len__(self) -> int:
        return sum(map(len, self._runs))

    def add_run(self, records: np.ndarray) -> None:
        start = self._runs[-1].stop if self._runs else 0
        self._file.write(records.view(np.uint8).data)
        self.checksum = zlib.crc32(records.view(np.uint8).data, self.checksum)
        self._runs.append(range(start, start + len(records)))

    def hold_out(self, counts: np.ndarray) -> Batch | None:
        """Take so many examples away from the start of each run."""
        held_out = self._read([run[:count] for run, count in zip(self._runs, counts, strict=True)])
        self._runs = [run[count:] for run, count in zip(self._runs, counts, strict=True)]
        return self._records.unpack(held_out) if len(held_out) else None

    def chunks(self, rng: np.random.Generator, multiple: int = 1) -> Iterator[Batch]:
        """Every example once. The rows of all chunks but the last are a multiple of `multiple`."""
        count, left_over = len(self._runs), self._read([])
        slices = [rng.permutation(count) for _ in self._runs]
        for turn in zip(*slices, strict=True):
            pairs = zip(self._runs, turn, strict=True)
            records = self._read([run[len(run) * i // count : len(run) * (i + 1) // count] for run, i in pairs])
            records = np.concatenate([left_over, records])
            spare, order = np.split(rng.permutation(len(records)), [len(records) % multiple])
            left_over, records = records[spare], records[order]
            if len(records):
                yield self._records.unpack(records)
        if len(left_over):
            yield self._records.unpack(left_over)

    def _read(self, ranges: list[range]) -> np.ndarray:
        records = np.empty(sum(map(len, ranges)), self._records.dtype)
        bounds = pairwise(np.cumsum([0, *map(len, ranges)]))
        for rows, (start, stop) in zip(ranges, bounds, strict=True):
            self._file.seek(rows.start * records.itemsize)
            self._file.readinto(records[start:stop].view(np.uint8).data)  # type: ignore[attr-defined]
        return records


class Split(NamedTuple):
    """Data for `fit`. `everything` is training and validation data together, if that fits in memory."""

    training: Batch | ShuffledChunks
    validation: Batch | None
    everything: Batch | None

    @property
    def training_rows(self) -> int:
        return rows_of(self.training) if isinstance(self.training, Batch) else len(self.training)

    def sample(self) -> Batch:
        """The training data, or a fair sample of it."""
        if isinstance(self.training, Batch):
            return self.training
        return next(self.training.chunks(np.random.default_rng(0)))


def default_chunk_rows(values_per_example: int) -> int:
    return max(_VALUES_IN_MEMORY // values_per_example, 1)


@contextmanager
def split(
    batches: Iterable[Batch], fraction: float, seed: int, chunk_rows: int | None = None, draws: Draws | None = None
) -> Iterator[Split]:
    """Read all `batches`, and hold out `fraction` of the examples, but at most one chunk.

    Args:
        chunk_rows: More examples than this go to a temporary file. By default, as many as make 256 MB of float32.
        draws: By default, the examples are chosen at random and, in memory, so that classes keep their shares.
    """
    remaining, rng = iter(batches), np.random.default_rng(seed % 2**64)
    if (first := next(remaining, None)) is None:
        raise DataError("The data has no rows with a target, so there is nothing to learn from.")
    records = _Records(first)
    chunk_rows = chunk_rows or default_chunk_rows(records.values)
    runs = _runs(map(records.pack, chain([first], remaining)), chunk_rows)
    run, is_last = next(runs)
    if is_last:
        everything = records.unpack(run)
        del run
        yield _split_in_memory(everything, fraction, rng, draws)
        return
    with tempfile.TemporaryFile() as file:
        stored, lowest, owners, count = ShuffledChunks(file, records), np.empty(0), np.empty(0, int), 0
        while len(run):
            if draws and fraction:
                drawn = draws(records.unpack(run))
            else:  # evenly spaced, so that each run gives its share
                drawn = (rng.permutation(len(run)) + rng.random()) / len(run)
            stored.add_run(run[np.argsort(drawn, kind="stable")])
            lowest, owners = np.append(lowest, drawn), np.append(owners, np.full(len(run), count))
            kept, count = np.argsort(lowest)[: chunk_rows + 1], count + 1
            lowest, owners, (run, _) = lowest[kept], owners[kept], next(runs, (run[:0].copy(), True))
        counts = np.bincount(owners[lowest < min(fraction, lowest[-1])], minlength=count)
        yield Split(stored, stored.hold_out(counts), None)


def _runs(pieces: Iterable[np.ndarray], rows: int) -> Iterator[tuple[np.ndarray, bool]]:
    """The records in runs of `rows`, each with whether it is the last."""
    waiting: list[np.ndarray] = []
    for piece in pieces:
        waiting.append(piece)
        if sum(map(len, waiting)) > rows:
            joined, waiting = np.concatenate(waiting), []
            while len(joined) > rows:
                yield joined[:rows], False
                joined = joined[rows:]
            waiting, joined = [joined.copy()], joined[:0].copy()
    joined, waiting = np.concatenate(waiting), []
    yield joined, True


def _split_in_memory(everything: Batch, fraction: float, rng: np.random.Generator, draws: Draws | None) -> Split:
    y = everything.y
    has_classes = isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "iu"
    if draws and fraction:
        is_held = draws(everything) < fraction
    else:
        is_held = held_out_rows(y if has_classes else np.zeros(rows_of(everything), int), fraction, rng)
    if not is_held.any() or is_held.all():
        return Split(everything, None, everything)
    return Split(take(everything, np.flatnonzero(~is_held)), take(everything, np.flatnonzero(is_held)), everything)

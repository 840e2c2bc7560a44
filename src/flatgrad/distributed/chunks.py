"""Checked training data in chunks, and statistics of them that are small enough to send to the driver.

An *item* is what is dealt out to workers: a row or, where the user has made the batches, a whole batch.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.fingerprints import fingerprint
from flatgrad.data.rows import join
from flatgrad.errors import ShapeError
from flatgrad.layers.embedding import Embedding
from flatgrad.network.network import Network
from flatgrad.runtime.class_weights import with_class_weights
from flatgrad.runtime.labels import check_assumed_loss, with_checked_labels
from flatgrad.runtime.normalizing import normalized
from flatgrad.runtime.validation import BatchLayout, Examples, InputValidator, count_rows, layout_of

Chunk = dict[str, np.ndarray]
"""Arrays with one entry per item: `Examples`, or under `WHOLE_BATCHES` an object array of `Examples`."""

WHOLE_BATCHES = "batches"


def batches_in(chunk: Chunk) -> Sequence[Examples]:
    return list(chunk[WHOLE_BATCHES]) if WHOLE_BATCHES in chunk else [chunk]


def count_bytes(chunk: Chunk) -> int:
    return sum(array.nbytes for examples in batches_in(chunk) for array in examples.values())


def enlarged(chunks: Iterable[Chunk], min_bytes: int) -> Iterator[Chunk]:
    """The same items in the same order, in chunks of at least `min_bytes` but for the last."""
    waiting: list[Chunk] = []
    size = 0
    for chunk in chunks:
        waiting.append(chunk)
        size += count_bytes(chunk)
        if size >= min_bytes:
            yield join(waiting)
            waiting, size = [], 0
    if waiting:
        yield join(waiting)


def _hashes(chunk: Chunk) -> np.ndarray:
    """One for each item: a sum of its 32-bit words, each times a random factor."""
    if WHOLE_BATCHES in chunk:
        return np.array([int(fingerprint(examples.values()), 16) for examples in batches_in(chunk)], np.uint64)
    hashes, rng = np.zeros(count_rows(chunk), np.uint64), np.random.default_rng(0)
    for array in chunk.values():
        words = np.ascontiguousarray(array).reshape(len(array), math.prod(array.shape[1:])).view(np.uint32)
        hashes += np.einsum("ij,j->i", words, rng.integers(2**64, size=words.shape[1], dtype=np.uint64))
    return hashes


@dataclass(frozen=True)
class DatasetStatistics:
    """The size of some data.

    Attributes:
        multiply_adds: An estimate for one forward pass over all of it.
        row_layout: The shapes of one row, or None if there is none or the items are whole batches.
        hash_sum, checksum: The sum of the items' hashes, and of each times its number. Neither depends on how the
            items are cut into chunks, and the second tells their order.
    """

    items: int = 0
    nbytes: int = 0
    multiply_adds: int = 0
    row_layout: BatchLayout | None = None
    hash_sum: int = 0
    checksum: int = 0

    def __add__(self, other: Self) -> Self:
        if self.row_layout and other.row_layout and self.row_layout != other.row_layout:
            first, second = ({port: shape[1:] for port, shape in rows} for rows in (self.row_layout, other.row_layout))
            raise ShapeError(
                f"All rows must have the same shapes, but some have {first} and others {second}. "
                "Pad sequences to one length and give a mask, or pass whole batches."
            )
        return type(self)(
            self.items + other.items,
            self.nbytes + other.nbytes,
            self.multiply_adds + other.multiply_adds,
            self.row_layout or other.row_layout,
            (self.hash_sum + other.hash_sum) % 2**64,
            (self.checksum + other.checksum + self.items * other.hash_sum) % 2**64,
        )


class Preparation:
    """Checks batches against a network and makes chunks of them. It travels without the network's vectors."""

    def __init__(self, net: Network, *, normalize: bool = False, class_weight: Any = None) -> None:
        self._structure = net.graph, net.dtype, net.channels_last
        self.normalize, self._normalizer, self._class_weight = normalize, net.normalizer, class_weight
        self._learned = net.engine.validator.column_names, net.engine.validator.loss_is_assumed

    @cached_property
    def _validator(self) -> InputValidator:
        validator = InputValidator(*self._structure)
        validator.normalizer, (validator.column_names, validator.loss_is_assumed) = self._normalizer, self._learned
        return validator

    def chunk(self, batch: Batch, *, whole: bool) -> Chunk:
        """The rows of `batch` as items or, with `whole`, the batch as one."""
        examples = self._validator.labelled(batch)
        check_assumed_loss(examples, self._validator)
        if self.normalize:
            examples = normalized(examples, self._validator)
        examples = with_checked_labels(examples, self._validator)
        if self._class_weight is not None:
            examples = with_class_weights(examples, self._class_weight, self._validator)
        return {WHOLE_BATCHES: np.array([examples], object)} if whole else examples

    def statistics(self, chunk: Chunk) -> DatasetStatistics:
        hashes = _hashes(chunk)
        return DatasetStatistics(
            items=count_rows(chunk),
            nbytes=count_bytes(chunk),
            multiply_adds=sum(map(self._multiply_adds, batches_in(chunk))),
            row_layout=None if WHOLE_BATCHES in chunk else layout_of(chunk, rows=1),
            hash_sum=int(hashes.sum()),
            checksum=int(hashes @ np.arange(1, len(hashes) + 1, dtype=np.uint64)),
        )

    def _multiply_adds(self, examples: Examples) -> int:
        """As if each parameter were used once per pixel or time step, which holds for most layers."""
        shapes, per_example = self._validator.shapes(examples), 0
        for name, node in self._validator.graph.nodes.items():
            if not isinstance(node.core, Embedding):
                per_example += sum(param.spec.size for param in node.params) * math.prod(shapes[name][1:])
        return per_example * count_rows(examples)

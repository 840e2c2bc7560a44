"""Labelled data on the executors: from a DataFrame or an RDD to checked NumPy chunks, and on to the workers' parts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, Self, TypeVar

import pyarrow as pa
from pyspark import RDD, StorageLevel, TaskContext
from pyspark.sql import DataFrame

from flatgrad.data.batching import as_batch
from flatgrad.distributed.chunks import Chunk, DatasetStatistics, Preparation, enlarged
from flatgrad.distributed.plan import NumberedChunk, WorkPlan, assemble
from flatgrad.errors import DataError, FlatgradError, UnsupportedError
from flatgrad.runtime.validation import count_rows
from flatgrad.spark.cluster import is_connect
from flatgrad.spark.columns import BatchColumns
from flatgrad.spark.jobs import raising, reduce_partitions
from flatgrad.spark.partitions import PartitionTask, SerializedPartitions

Spread = TypeVar("Spread", RDD, SerializedPartitions)

_BYTES_PER_DEAL = 32 << 20


def is_frame(data: Any) -> bool:
    """Before Spark 4, a DataFrame of Spark Connect is of an unrelated class."""
    return isinstance(data, DataFrame) or (is_connect(data) and type(data).__name__ == "DataFrame")


def is_distributed(data: Any) -> bool:
    return is_frame(data) or isinstance(data, RDD | SparkSource)


@dataclass(frozen=True)
class SparkSource:
    """Batches, or the errors met in making them. Unless they are `whole`, their rows may be regrouped."""

    batches: RDD | SerializedPartitions
    whole: bool

    @classmethod
    def of(cls, data: Any, columns: BatchColumns) -> Self:
        if isinstance(data, cls):
            return data
        if isinstance(data, RDD):
            return cls(data, whole=True)
        if is_frame(data):
            return cls._of_frame(data.select(columns.select(data)), columns)
        raise DataError(
            f"The data must be a Spark DataFrame or an RDD of batches, but is of type {type(data).__name__}. "
            "For local arrays, call net.fit."
        )

    @classmethod
    def _of_frame(cls, frame: DataFrame, columns: BatchColumns) -> Self:
        """`frame` has just the columns that `columns` selects. They are converted a record batch at a time."""

        def batches(tables: Iterator[pa.RecordBatch]) -> Iterator[Any]:
            return (_or_error(columns.batch, table.columns) for table in filter(len, tables))

        if frame.isStreaming:
            raise UnsupportedError("This needs a static DataFrame, not a stream. Call it within foreachBatch.")
        return cls(SerializedPartitions(frame, batches), whole=False)

    def chunks(self, preparation: Preparation, cleanup: ExitStack, level: StorageLevel) -> RDD | SerializedPartitions:
        """Checked chunks, or the errors found, persisted until `cleanup` ends."""
        whole = self.whole

        def prepare(item: Any) -> Chunk:
            return preparation.chunk(as_batch(item), whole=whole)

        return persisted(self.batches.map(lambda item: _or_error(prepare, item)), cleanup, level)


def _or_error(convert: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, FlatgradError):
        return item
    try:
        return convert(item)
    except FlatgradError as error:
        return type(error)(f"In a batch of partition {TaskContext.get().partitionId()}: {error}")


def partition_statistics(chunks: RDD | SerializedPartitions, preparation: Preparation) -> list[DatasetStatistics]:
    """The statistics of each partition. This raises the first error in the data."""

    def count(_: int, items: Iterator[Any]) -> list[DatasetStatistics]:
        return [sum((preparation.statistics(raising(chunk)) for chunk in items), DatasetStatistics())]

    return reduce_partitions(chunks, count, lambda lists: list(chain.from_iterable(lists))) or []


def dealer(plan: WorkPlan, counts: list[int]) -> PartitionTask:
    """A task that splits a partition's chunks by the number of the part that their items go to."""
    starts = [0, *accumulate(counts)]

    def deal(partition: int, items: Iterator[Any]) -> Iterator[tuple[int, NumberedChunk]]:
        first, stop = starts[partition : partition + 2]
        for chunk in enlarged(map(raising, items), _BYTES_PER_DEAL):
            if first + count_rows(chunk) <= stop:
                yield from plan.deal(chunk, first)
            first += count_rows(chunk)
        if first != stop:
            raise DataError(
                f"Partition {partition} had {counts[partition]} rows, but Spark has computed it again and found "
                f"{first - starts[partition]}. Write the data out, or checkpoint it, before training on it."
            )

    return deal


def deal_out(chunks: RDD, counts: list[int], plan: WorkPlan, cleanup: ExitStack) -> RDD:
    """An RDD with each of the plan's parts in a partition of its own. The first round that needs one caches it."""

    def gather(numbered: Iterator[tuple[int, NumberedChunk]]) -> list[Chunk]:
        numbered_chunks = [numbered_chunk for _, numbered_chunk in numbered]
        return [assemble(numbered_chunks)] if numbered_chunks else []

    numbered_chunks = chunks.mapPartitionsWithIndex(dealer(plan, counts)).partitionBy(plan.n_blocks * plan.workers, int)
    return persisted(numbered_chunks.mapPartitions(gather), cleanup, StorageLevel.MEMORY_AND_DISK)


def persisted(data: Spread, cleanup: ExitStack, level: StorageLevel) -> Spread:
    kept = data.persist(level)
    cleanup.callback(kept.unpersist)
    return kept

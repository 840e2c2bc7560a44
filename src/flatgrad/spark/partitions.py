"""Python objects on the executors, through the DataFrame API alone, since Spark Connect has no RDDs."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import pyarrow as pa
from pyspark import RDD, StorageLevel, TaskContext, cloudpickle
from pyspark.sql import DataFrame, SparkSession, functions

PartitionTask = Callable[[int, Iterator[Any]], Iterable[Any]]

_CELL_BYTES = 32 << 10
"""Arrow takes 10,000 rows at a time, whatever their size, and cannot hold 2 GB. So objects are cut into small cells."""
_CELLS_PER_TABLE = 128
_SCHEMA = "address int, origin int, number long, last boolean, data binary"
_ARROW_SCHEMA = pa.schema(
    {"address": pa.int32(), "origin": pa.int32(), "number": pa.int64(), "last": pa.bool_(), "data": pa.binary()}
)


@dataclass(frozen=True)
class SerializedPartitions:
    """A DataFrame of pickles, with as much of an RDD's interface as flatgrad needs.

    Attributes:
        unpack: Makes the objects of a partition from its Arrow tables.
    """

    frame: DataFrame
    unpack: Callable[[Iterator[pa.RecordBatch]], Iterator[Any]]

    @classmethod
    def of(cls, data: "RDD | SerializedPartitions") -> "SerializedPartitions":
        if isinstance(data, SerializedPartitions):
            return data
        cells = data.mapPartitionsWithIndex(lambda index, items: _cells(index, ((0, item) for item in items)))
        return cls(SparkSession(data.context).createDataFrame(cells, _SCHEMA, verifySchema=False), _unpacked)

    def to_rdd(self) -> RDD:
        rows = self.mapPartitionsWithIndex(lambda _, items: items).frame.rdd
        return rows.mapPartitions(lambda cells: _objects((cell.last, cell.data) for cell in cells))

    def map(self, function: Callable[[Any], Any]) -> Self:
        return self.mapPartitionsWithIndex(lambda _, items: map(function, items))

    def mapPartitionsWithIndex(self, task: PartitionTask, *, barrier: bool = False) -> Self:
        """With `barrier`, all tasks run at the same time, and fail together."""
        return type(self)(self._run(lambda *work: ((0, item) for item in task(*work)), barrier), _unpacked)

    def send(self, task: PartitionTask, partitions: int) -> Self:
        """`task` gives pairs of a partition's number and an object, which goes to that partition."""
        # Spark places a row by the hash of its key, so each partition needs a key with the right hash.
        places = self.frame.sparkSession.range(0, 64 * partitions, 1, 1).selectExpr(
            "int(id)", f"pmod(hash(int(id)), {partitions})"
        )
        keys = {place: key for key, place in places.collect()}
        cells = self._run(lambda *work: ((keys[place], item) for place, item in task(*work)), False)
        arrived = cells.repartition(partitions, functions.col("address")).sortWithinPartitions("origin", "number")
        return type(self)(arrived, _unpacked)

    def _run(self, task: PartitionTask, barrier: bool) -> DataFrame:
        # Spark Connect pickles a function anew for each query, and finds its cached result only if the bytes are equal.
        pickled = cloudpickle.dumps((task, self.unpack))

        def run(tables: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            task, unpack = pickle.loads(pickled)
            index = TaskContext.get().partitionId()
            cells = _cells(index, task(index, unpack(tables)))
            while rows := list(islice(cells, _CELLS_PER_TABLE)):
                yield pa.record_batch(list(zip(*rows, strict=True)), schema=_ARROW_SCHEMA)

        return self.frame.mapInArrow(run, _SCHEMA, barrier)

    def persist(self, level: StorageLevel) -> Self:
        return type(self)(self.frame.persist(level), self.unpack)

    def unpersist(self) -> None:
        self.frame.unpersist()

    def collect(self) -> list[Any]:
        cells = sorted(self.frame.collect(), key=lambda cell: (cell.origin, cell.number))
        return list(_objects((cell.last, cell.data) for cell in cells))


def _cells(origin: int, addressed: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, int, int, bool, bytes]]:
    number = 0
    for address, item in addressed:
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        for start in range(0, len(data), _CELL_BYTES):
            yield address, origin, number, start + _CELL_BYTES >= len(data), data[start : start + _CELL_BYTES]
            number += 1


def _objects(cells: Iterable[tuple[bool, Any]]) -> Iterator[Any]:
    frames = []
    for is_last, data in cells:
        frames.append(data)
        if is_last:
            yield pickle.loads(b"".join(frames))
            frames = []


def _unpacked(tables: Iterator[pa.RecordBatch]) -> Iterator[Any]:
    return _objects(
        cell for table in tables for cell in zip(table["last"].to_pylist(), table["data"].to_pylist(), strict=True)
    )

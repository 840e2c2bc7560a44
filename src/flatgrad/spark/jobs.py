"""Running one Spark job quickly and repeatably."""

import sys
import zipimport
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any, TypeVar

from pyspark import RDD, StorageLevel

from flatgrad.errors import FlatgradError
from flatgrad.spark.partitions import SerializedPartitions

T = TypeVar("T")

Reducer = Callable[[int, Iterator[Any]], T | None]
Combiner = Callable[[Sequence[T]], T]

FAN_IN = 4
"""The most results that are merged at once."""
_FETCHED_BYTES = 256 << 20


def reduce_partitions(
    data: RDD | SerializedPartitions, task: Reducer[T], merge: Combiner[T], *, tidy: bool = False
) -> T | None:
    """Run `task(index, items)` on each partition, and merge the results that are not None as a tree.

    Unlike in `RDD.treeReduce`, the tree and the order within it are fixed, so the result has the same bits wherever
    and however often a task ran. A `FlatgradError` travels as a result and is raised here: Spark would retry it in
    vain, and then bury its message in a Java stack trace. Executors merge an RDD's results, and the driver the others.

    Args:
        tidy: Remove the shuffle files back to the nearest persisted RDD now, not at the JVM's next collection.
    """

    def merged(numbered: Iterable[tuple[int, Any]]) -> T | None:
        results = [result for _, result in sorted(numbered, key=itemgetter(0))]
        return _merged_as_tree(results, merge, len(results))

    level = _run_on_each(data, task)
    if isinstance(data, SerializedPartitions):
        return merged(level.collect())
    while (count := level.getNumPartitions()) > FAN_IN:
        groups: RDD = level.partitionBy(-(-count // FAN_IN), lambda index: index // FAN_IN)
        level = _run_on_each(groups, lambda _, numbered: merged(numbered))
    results = level.collect()
    if tidy and data.getNumPartitions() > FAN_IN:
        level.cleanShuffleDependencies()
    return merged(results)


def reduce_some(rdd: RDD, indices: range, task: Reducer[T], merge: Combiner[T], result_bytes: int) -> T | None:
    """`reduce_partitions` over some partitions, which leaves the others unread. `task` counts them from 0.

    A shuffle takes all partitions of an RDD, so here the driver merges. It fetches large results a few at a time.
    """
    if len(indices) == rdd.getNumPartitions():
        return reduce_partitions(rdd, task, merge, tidy=True)
    results = _run_on_each(rdd, lambda index, items: task(index - indices.start, items))
    at_once = max(FAN_IN, _FETCHED_BYTES // result_bytes)
    try:
        if len(indices) > at_once:
            rdd.context.runJob(results.persist(StorageLevel.DISK_ONLY), lambda own: list(own)[:0], list(indices))
        waves = (list(indices[first : first + at_once]) for first in range(0, len(indices), at_once))
        numbered = chain.from_iterable(rdd.context.runJob(results, list, wave) for wave in waves)
        return _merged_as_tree((result for _, result in numbered), merge, len(indices))
    finally:
        if results.is_cached:
            results.unpersist()


def _merged_as_tree(results: Iterable[Any], merge: Combiner[T], count: int) -> T | None:
    """Takes the `count` results as it needs them, so it holds few at a time."""

    def merged(level: Iterator[Any]) -> Iterator[T | None]:
        while group := list(islice(level, FAN_IN)):
            found = [raising(result) for result in group if result is not None]
            yield merge(found) if found else None

    level = merged(iter(results))
    while (count := -(-count // FAN_IN)) > 1:
        level = merged(level)
    return next(level, None)


def _run_on_each(data: Any, task: Reducer[Any]) -> Any:
    def run(index: int, partition: Iterable[Any]) -> list[tuple[int, Any]]:
        items = iter(partition)
        try:
            result = task(index, items)
        except FlatgradError as error:
            result = error
        for _ in items:  # Spark replaces a Python worker that leaves input unread
            pass
        forget_zip_importers()
        return [(index, result)]

    return data.mapPartitionsWithIndex(run)


def forget_zip_importers() -> None:
    """Make the next task of this Python worker start at once.

    PySpark calls `importlib.invalidate_caches` before each task. Up to Python 3.12, every cached importer for
    pyspark.zip or Spark's jar then reads its whole archive's directory again, which takes longer than all the rest of
    a round's overhead. Python makes a new importer when it needs one.
    """
    for path, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimport.zipimporter):
            del sys.path_importer_cache[path]


def raising(result: T | FlatgradError) -> T:
    if isinstance(result, FlatgradError):
        raise result
    return result

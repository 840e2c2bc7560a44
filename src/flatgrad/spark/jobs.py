"""Running one Spark job quickly and repeatably."""

import sys
import zipimport
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from pyspark import RDD, SparkContext

from flatgrad.errors import FlatgradError

T = TypeVar("T")

FAN_IN = 4
"""The most results that one task, or the driver, merges."""


def reduce_partitions(
    rdd: RDD, task: Callable[[int, Iterator[Any]], T | None], merge: Callable[[Sequence[T]], T], *, tidy: bool = False
) -> T | None:
    """Run `task(index, items)` on each partition, and merge the results that are not None as a tree.

    Unlike in `RDD.treeReduce`, the tree and the order within it are fixed, so the result has the same bits wherever
    and however often a task ran. A `FlatgradError` travels as a result and is raised here: Spark would retry it in
    vain, and then bury its message in a Java stack trace.

    Args:
        tidy: Remove the shuffle files back to the nearest persisted RDD now, not at the JVM's next collection.
    """

    def merged(numbered: Iterable[tuple[int, Any]]) -> T | None:
        results = [raising(result) for _, result in sorted(numbered, key=itemgetter(0)) if result is not None]
        return merge(results) if results else None

    level = _run_on_each(rdd, task)
    while (count := level.getNumPartitions()) > FAN_IN:
        groups = level.partitionBy(-(-count // FAN_IN), lambda index: index // FAN_IN)
        level = _run_on_each(groups, lambda _, numbered: merged(numbered))
    results = level.collect()
    if tidy and rdd.getNumPartitions() > FAN_IN:
        level.cleanShuffleDependencies()
    return merged(results)


def _run_on_each(rdd: RDD, task: Callable[[int, Iterator[Any]], Any]) -> RDD:
    def run(index: int, partition: Iterable[Any]) -> list[tuple[int, Any]]:
        items = iter(partition)
        try:
            result = task(index, items)
        except FlatgradError as error:
            result = error
        for _ in items:  # Spark replaces a Python worker that leaves input unread
            pass
        _forget_zip_importers()
        return [(index, result)]

    return rdd.mapPartitionsWithIndex(run)


def _forget_zip_importers() -> None:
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


def some_partitions(rdd: RDD, indices: Sequence[int]) -> RDD:
    """An RDD of only these partitions, which leaves the others unread. Spark has this, but only for the JVM."""
    jvm = rdd.context._jvm
    wanted = jvm.PythonUtils.toSeq(list(indices)).toSet()
    pruned = jvm.org.apache.spark.rdd.PartitionPruningRDD.create(rdd._jrdd.rdd(), wanted)
    return RDD(pruned.toJavaRDD(), rdd.context, rdd._jrdd_deserializer)


def task_slots(context: SparkContext) -> int:
    """How many tasks the executors can run at once. `defaultParallelism` would be whatever the user has set."""
    scala = context._jsc.sc()
    return max(1, scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))

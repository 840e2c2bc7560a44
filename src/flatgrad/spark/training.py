"""What the two ways of training on Spark have in common: their `fit`, its checked data and its validation."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark import RDD, StorageLevel

from flatgrad.distributed.chunks import DatasetStatistics, Preparation
from flatgrad.distributed.trainer import DistributedTrainer, check_network
from flatgrad.errors import DataError
from flatgrad.network.callback import Callback, History
from flatgrad.network.epochs import Validation
from flatgrad.network.network import Network
from flatgrad.network.validating import validation_of
from flatgrad.spark.cluster import session_of, task_slots
from flatgrad.spark.columns import BatchColumns, ColumnNames
from flatgrad.spark.partitions import SerializedPartitions
from flatgrad.spark.source import SparkSource, is_distributed, partition_statistics
from flatgrad.spark.workers import Workers


@dataclass(frozen=True)
class Setup:
    """One `fit` that is ready to train. All that it holds on the cluster lasts until `cleanup` ends.

    Attributes:
        counts: The items in each partition of `chunks`.
        division: The arguments that every plan takes.
        started: When the loading of the data began, by `time.perf_counter`.
    """

    chunks: RDD | SerializedPartitions
    counts: list[int]
    statistics: DatasetStatistics
    division: dict[str, Any]
    workers: Workers
    cleanup: ExitStack
    started: float


class SparkTraining:
    """A way to train on Spark."""

    workers: int | None
    batch_size: int

    def fit(
        self,
        net: Network,
        data: Any,
        epochs: int = 1,
        *,
        features_col: ColumnNames = None,
        label_col: ColumnNames = None,
        mask_col: ColumnNames = None,
        label_mask_col: ColumnNames = None,
        weight_col: ColumnNames = None,
        class_weight: Mapping[int, float] | Sequence[float] | None = None,
        shuffle: bool = True,
        validation_data: Any = None,
        callbacks: Iterable[Callback] = (),
        normalize: bool | None = None,
    ) -> History:
        """Train `net` in place on a DataFrame, or on an RDD of batches such as `(x, y)` tuples.

        The other arguments are those of `Network.fit`. Callbacks run on the driver.

        Args:
            features_col, label_col: By default "features" and "label" or, where a graph has several inputs or
                outputs, their names. They hold numbers, arrays or ML vectors; flat arrays get the network's shapes.
            validation_data: A DataFrame or RDD like `data`, or a local tuple `(x, y)`; scored after each epoch.
        """
        check_network(net)
        normalize = net.preprocessing.should_normalize(normalize)
        trainer = self._trainer(net, epochs, callbacks)
        columns = BatchColumns(net, features_col, mask_col, label_col, label_mask_col, weight_col)
        source = self._suited(SparkSource.of(data, columns))
        session, started = session_of(source.batches), time.perf_counter()
        with ExitStack() as cleanup:
            preparation = Preparation(net, normalize=normalize, class_weight=class_weight)
            chunks = source.chunks(preparation, cleanup, StorageLevel.DISK_ONLY)
            by_partition = partition_statistics(chunks, preparation)
            division = {
                "workers": self.workers or task_slots(session),  # by now, executors have started
                "batch_items": 1 if source.whole else self.batch_size,
                "shuffle": shuffle,
            }
            workers = cleanup.enter_context(closing(Workers(session, net)))
            if validation_data is not None:
                unweighted = Preparation(net, normalize=normalize)
                trainer.validate = _validator(net, validation_data, columns, unweighted, workers, cleanup)
            counts, total = [each.items for each in by_partition], sum(by_partition, DatasetStatistics())
            net.preprocessing.record_normalizing(normalize)
            trainer.checksum = total.checksum
            return self._train(trainer, Setup(chunks, counts, total, division, workers, cleanup, started))

    def _trainer(self, net: Network, epochs: int, callbacks: Iterable[Callback]) -> DistributedTrainer:
        raise NotImplementedError

    def _suited(self, source: SparkSource) -> SparkSource:
        """The data in the form that `_train` takes. This raises if the cluster will not do, before any job runs."""
        raise NotImplementedError

    def _train(self, trainer: Any, setup: Setup) -> History:
        raise NotImplementedError


def _validator(
    net: Network, data: Any, columns: BatchColumns, preparation: Preparation, workers: Workers, cleanup: ExitStack
) -> Validation:
    if not is_distributed(data):
        return validation_of(net.engine, net.preprocessing, data, preparation.normalize)
    chunks = SparkSource.of(data, columns).chunks(preparation, cleanup, StorageLevel.MEMORY_AND_DISK)
    by_partition = partition_statistics(chunks, preparation)
    if not any(each.items for each in by_partition):
        raise DataError("validation_data has no rows. Give at least one example, or leave it out.")
    return Validation(partial(workers.score, chunks), partial(str, sum(each.hash_sum for each in by_partition) % 2**64))

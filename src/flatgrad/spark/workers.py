"""The jobs of one `fit`, as the driver starts them."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
from pyspark import RDD
from pyspark.sql import SparkSession

from flatgrad.distributed.averaging import Contribution, Snapshot, average
from flatgrad.distributed.chunks import Chunk, batches_in
from flatgrad.distributed.scoring import mean_score, score_sums
from flatgrad.distributed.worker import Assignment
from flatgrad.graph.structure import Graph
from flatgrad.network.network import Network
from flatgrad.spark.jobs import raising, reduce_partitions, reduce_some
from flatgrad.spark.partitions import SerializedPartitions
from flatgrad.spark.replicas import Shipment, ShippedNetwork


class Workers:
    """Sends the structure of `net` once, and its flat vectors with every job.

    Tasks have no effect but their result, and Spark keeps one result per partition, so a retry is never counted twice.
    """

    def __init__(self, session: SparkSession, net: Network) -> None:
        self._session, self._net = session, net
        self._shipped: tuple[Graph, ShippedNetwork] | None = None

    def run_round(self, parts: RDD, assignment: Assignment) -> Contribution:
        block, snapshot = assignment.plan.parts_of(assignment.round.block), assignment.snapshot
        shipped = self.shipped()
        with closing(Shipment(self._session, assignment)) as message:

            def train(worker: int, items: Iterator[Chunk]) -> Contribution | None:
                part = next(items, None)
                return None if part is None else message.open().carry_out(shipped.replica(), worker, part)

            mean = reduce_some(parts, block, train, average, len(snapshot.params) + len(snapshot.state))
        assert mean is not None, "a plan has no round without data"
        return mean

    def score(self, chunks: RDD | SerializedPartitions) -> float:
        """The validation score of all of these chunks, of which there is at least one."""
        net, shipped = self._net, self.shipped()
        with closing(Shipment(self._session, (Snapshot.of(net), net.iteration, net.epoch))) as message:

            def add_up(_: int, items: Iterator[Chunk]) -> np.ndarray:
                replica = shipped.replica()
                snapshot, replica.iteration, replica.epoch = message.open()
                snapshot.copy_into(replica)
                batches = (examples for chunk in items for examples in batches_in(raising(chunk)))
                return score_sums(replica, batches)

            totals = reduce_partitions(chunks, add_up, lambda sums: np.sum(sums, axis=0), tidy=True)
        assert totals is not None
        return mean_score(net, totals)

    def shipped(self) -> ShippedNetwork:
        # A callback that sets a learning rate gives the network a new graph, which the workers must get.
        if self._shipped is None or self._shipped[0] is not self._net.graph:
            self.close()
            self._shipped = self._net.graph, ShippedNetwork(self._session, self._net)
        return self._shipped[1]

    def close(self) -> None:
        if self._shipped:
            self._shipped[1].close()
            self._shipped = None

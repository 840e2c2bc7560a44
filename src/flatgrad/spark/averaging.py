"""Parameter averaging with one Spark job per round."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

from flatgrad.core.checks import check_count
from flatgrad.distributed.sizing import make_plan
from flatgrad.distributed.trainer import AveragingTrainer
from flatgrad.errors import UnsupportedError
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network
from flatgrad.spark.cluster import is_connect, session_of
from flatgrad.spark.partitions import SerializedPartitions
from flatgrad.spark.source import SparkSource, deal_out
from flatgrad.spark.training import Setup, SparkTraining


@dataclass(frozen=True)
class ParameterAveraging(SparkTraining):
    """Trains in rounds: each worker fits a copy on its share of the data, and the copies are averaged.

    Parameters and updater state are both averaged. The result depends on the data and its order, on these settings
    and on the network's seed; not on the partitions, the cluster, or tasks that fail on the way.

    Args:
        workers: The number of shares, and of tasks in a round. By default, as many as the cluster can run at once.
        batch_size: The rows in one worker's batch. An RDD's batches are used as they are.
        averaging_frequency: The batches that each worker fits in a round, which ends with the epoch at the latest.
            By default, enough for an estimated ten times as much work as overhead.
        weighted: Weight each worker by its examples. False takes the plain mean, as DL4J does.
    """

    workers: int | None = None
    batch_size: int = 32
    averaging_frequency: int | None = None
    _: KW_ONLY
    weighted: bool = True

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        for name in ("workers", "averaging_frequency"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))

    def _trainer(self, net: Network, epochs: int, callbacks: Iterable[Callback]) -> AveragingTrainer:
        return AveragingTrainer(net, epochs, callbacks)

    def _suited(self, source: SparkSource) -> SparkSource:
        if is_connect(session_of(source.batches)):
            raise UnsupportedError(
                "ParameterAveraging needs RDDs, which Spark Connect lacks. Use GradientSharing, or classic Spark."
            )
        return (
            replace(source, batches=source.batches.to_rdd())
            if isinstance(source.batches, SerializedPartitions)
            else source
        )

    def _train(self, trainer: AveragingTrainer, setup: Setup) -> History:
        plan = make_plan(trainer.net, setup.statistics, frequency=self.averaging_frequency, **setup.division)
        parts = deal_out(setup.chunks, setup.counts, plan, setup.cleanup)
        return trainer.fit_rounds(plan, partial(setup.workers.run_round, parts), weighted=self.weighted)

"""Gradient sharing, with one job in barrier mode for each training segment."""

import importlib.util
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

from pyspark import BarrierTaskContext, StorageLevel

from flatgrad.core.checks import check_count, check_number
from flatgrad.distributed.plan import NumberedChunk, WorkPlan
from flatgrad.distributed.segment import Report, TrainingSegment
from flatgrad.distributed.shard import Shard
from flatgrad.distributed.sharing import SharingTrainer, check_threshold
from flatgrad.distributed.sizing import sharing_plan
from flatgrad.errors import ClusterError, ConfigurationError, FlatgradError, import_extra
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network
from flatgrad.spark.cluster import fixed_slots, require_barrier_mode, session_of, within
from flatgrad.spark.jobs import forget_zip_importers, raising
from flatgrad.spark.partitions import SerializedPartitions
from flatgrad.spark.replicas import ShippedNetwork
from flatgrad.spark.source import SparkSource, dealer, persisted
from flatgrad.spark.training import Setup, SparkTraining

_LEAST_SECONDS = 10.0
_ATTEMPTS = 4
_LOADS_ALLOWED = 3


@dataclass(frozen=True)
class GradientSharing(SparkTraining):
    """Trains with all workers in step: after every batch they add up their gradients. Needs the extra `torch`.

    The result is that of one machine with batches of `workers * batch_size` rows. It depends on the data and its order,
    on `workers`, `batch_size` and `threshold`, and on the network's seed; not on executors that are lost on the way.

    Args:
        workers: The number of shares, and of tasks that must run at once. By default, as many as the cluster can run.
        batch_size: The rows in one worker's batch. An RDD's batches are used as they are.
        threshold: Send sparse updates as DL4J does, from this threshold on, such as 1e-3. By default, exact gradients.
        timeout: The seconds to wait for free task slots, or for a worker that has fallen silent.
    """

    workers: int | None = None
    batch_size: int = 32
    threshold: float | None = None
    _: KW_ONLY
    timeout: float = 120.0

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        if self.workers is not None:
            check_count("workers", self.workers)
        check_threshold(self.threshold)
        check_number("timeout", self.timeout, 1, maximum=1e6)

    def _trainer(self, net: Network, epochs: int, callbacks: Iterable[Callback]) -> SharingTrainer:
        if not importlib.util.find_spec("torch"):  # only the workers need to spend seconds on importing it
            import_extra("torch", "torch")
        return SharingTrainer(net, epochs, callbacks, threshold=self.threshold, least_seconds=_LEAST_SECONDS)

    def _suited(self, source: SparkSource) -> SparkSource:
        require_barrier_mode(session := session_of(source.batches))
        slots = fixed_slots(session)
        if slots and self.workers and self.workers > slots:
            raise ConfigurationError(
                f"Gradient sharing runs all {self.workers} workers at once, but Spark has {slots} task slots. "
                "Lower workers, give Spark more cores, or use ParameterAveraging."
            )
        return replace(source, batches=SerializedPartitions.of(source.batches))

    def _train(self, trainer: SharingTrainer, setup: Setup) -> History:
        plan = sharing_plan(trainer.net, setup.statistics, **setup.division)
        sent = SerializedPartitions.of(setup.chunks).send(partial(_addressed, plan, setup.counts), plan.workers)
        shards = persisted(sent, setup.cleanup, StorageLevel.MEMORY_AND_DISK)
        shards.frame.count()
        # A training segment reads its data first, and after the loss of an executor must make some of it again.
        loading = _LOADS_ALLOWED * (time.perf_counter() - setup.started)

        def run_segment(segment: TrainingSegment) -> list[Report]:
            task = partial(_work, segment, setup.workers.shipped(), self.timeout + loading)
            return self._run_together(shards.mapPartitionsWithIndex(task, barrier=True), segment, loading)

        return trainer.fit_segments(plan, run_segment)

    def _run_together(self, job: SerializedPartitions, segment: TrainingSegment, loading: float) -> list[Report]:
        """Spark does not retry a job whose last stage is in barrier mode."""
        state = f"The network stays as it was at iteration {segment.iteration}, and fit can go on from there."
        seconds = self.timeout + loading + 2 * segment.seconds  # after a fault, the segment is replayed
        for _ in range(_ATTEMPTS):
            try:
                # A DataFrame keeps its plan, and with it the failure of its first action.
                results = within(seconds, session_of(job), replace(job, frame=job.frame.select("*")).collect)
            except TimeoutError:
                raise ClusterError(
                    f"The workers have not answered in {seconds:.0f} s. All {segment.plan.workers} must run at once, "
                    f"so Spark needs as many free task slots. Lower workers, add executors, or raise timeout. {state}"
                ) from None
            except Exception as error:  # its class depends on Spark's version and mode
                failure = error
                if not _is_worth_retrying(error):
                    break
            else:
                return [raising(result) for result in results if result is not None]
        raise ClusterError(f"The workers have failed: {_gist(failure)} {state}") from failure


def _is_worth_retrying(error: Exception) -> bool:
    """Whether a task has failed. Otherwise, Spark has refused the job, or someone has cancelled it."""
    return "failed barrier ResultStage" in str(error)


def _gist(error: Exception) -> str:
    """The cause, out of the Java and Python stack traces around it."""
    text = str(error)
    causes = re.findall(r"^[\w.]+(?:Error|Exception): .*|ExecutorLostFailure.*", text, re.MULTILINE)
    lines = [line for line in causes if not line.startswith(("org.apache.", "java."))]
    return (lines[0] if lines else " ".join(text.strip().splitlines()[:2]))[:500].rstrip(".") + "."


def _addressed(plan: WorkPlan, counts: list[int], partition: int, chunks: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    for part, numbered_chunk in dealer(plan, counts)(partition, chunks):
        yield part % plan.workers, (part, numbered_chunk)


def _work(
    segment: TrainingSegment,
    shipped: ShippedNetwork,
    timeout: float,
    rank: int,
    numbered_chunks: Iterator[tuple[int, NumberedChunk]],
) -> list[Report | FlatgradError | None]:
    """One worker's task. It fails if it loses touch with another, which makes Spark end them all."""
    context, shard = BarrierTaskContext.get(), Shard(segment.plan, rank, numbered_chunks)
    hosts = [info.address.rpartition(":")[0].strip("[]") for info in context.getTaskInfos()]
    addresses = ["127.0.0.1"] * len(hosts) if len(set(hosts)) == 1 else hosts  # one machine opens no port to others
    try:
        from flatgrad.distributed.process_group import device_of, listen, rendezvous
        from flatgrad.distributed.worker_loop import carry_out

        replica = shipped.replica()
    except FlatgradError as error:
        context.allGather("unable")
        return [type(error)(f"Worker {rank} on {hosts[rank]} cannot start. {error}")]
    listener = listen(addresses[0]) if rank == 0 else None
    answers = context.allGather(str(listener.getsockname()[1] if listener else 0))
    if "unable" in answers:
        return [None]
    with closing(shard), rendezvous(rank, addresses, listener or int(answers[0]), device_of(replica), timeout) as group:
        report = carry_out(segment, replica, group, shard)
    forget_zip_importers()
    return [report]

"""Gradient sharing among processes that a launcher such as `torchrun` has started."""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.data.batching import Batch
from flatgrad.distributed.agreement import PlainValue, learning_rates, set_learning_rates, structure_hash
from flatgrad.distributed.chunks import Chunk, Preparation
from flatgrad.distributed.orders import Ending, WorkOrder
from flatgrad.distributed.plan import WorkPlan
from flatgrad.distributed.process_group import ProcessGroup, device_of, world
from flatgrad.distributed.segment import Report, TrainingSegment
from flatgrad.distributed.shard import Shard
from flatgrad.distributed.sharing import SharingTrainer
from flatgrad.distributed.sizing import sharing_plan
from flatgrad.distributed.trainer import check_network
from flatgrad.distributed.worker_loop import carry_out
from flatgrad.errors import ConfigurationError, DataError, FlatgradError, TrainingError
from flatgrad.metrics.choosing import WantedMetrics, chosen_metrics
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network
from flatgrad.network.validating import validation_of
from flatgrad.runtime.class_weights import ClassWeights
from flatgrad.updaters.schedules import Scheduled

_LEAST_SECONDS = 0.5


def fit_shared(
    net: Network,
    x: Any,
    y: Any,
    *,
    epochs: int = 1,
    batch_size: int = 32,
    threshold: float | None = None,
    shuffle: bool = True,
    mask: Any = None,
    label_mask: Any = None,
    sample_weight: Any = None,
    class_weight: ClassWeights | Mapping[str, ClassWeights] | None = None,
    validation_data: Any = None,
    metrics: WantedMetrics = None,
    callbacks: Iterable[Callback] = (),
    normalize: bool | None = None,
    group: Any = None,
) -> History:
    """`Network.fit` by gradient sharing. Every process calls it with the same arrays, and trains on its share of them.

    Each builds the same network. Process 0 gives the starting state, validates, and runs the callbacks.
    All end with its state and its history.

    Args:
        batch_size: The rows in one process's batch.
        threshold: Send sparse updates, starting at this threshold. By default, exact gradients are sent.
        metrics: As for `Network.fit`, but of the `validation_data` alone.
        group: A group of `torch.distributed`. By default the whole world, which is set up if it is not yet.
    """
    check_network(net)
    trainer = SharingTrainer(net, epochs, callbacks, threshold=threshold, least_seconds=_LEAST_SECONDS)
    batch, normalize = Batch(x, y, mask, label_mask, sample_weight), net.preprocessing.should_normalize(normalize)
    with net.preprocessing.training_on(batch, normalize):
        preparation = Preparation(net, normalize=normalize, class_weight=class_weight)
        chunk = preparation.chunk(batch, whole=False)
    chosen = chosen_metrics(net.graph, metrics, has_class_names=bool(net.metadata.get("class_names")))
    if validation_data is not None:
        trainer.validate = validation_of(net.engine, net.preprocessing, validation_data, normalize, metrics=chosen)
    elif chosen:
        raise ConfigurationError("fit_shared takes metrics of the validation data alone. Give validation_data too.")
    statistics, batch_size = preparation.statistics(chunk), check_count("batch_size", batch_size)
    trainer.checksum = statistics.checksum

    group = ProcessGroup(world(device_of(net)) if group is None else group, device_of(net))
    _check_agreement(group, net, chunk)
    plan = sharing_plan(net, statistics, workers=group.size, batch_items=batch_size, shuffle=shuffle)
    plan = group.broadcast(WorkPlan, replace(plan, shuffle_seed=net.seed % 2**64 if shuffle else None))
    with closing(_Process(net, group, plan, chunk)) as process:
        return process.follow() if group.rank else process.lead(trainer, plan)


def _check_agreement(group: ProcessGroup, net: Network, chunk: Chunk) -> None:
    checksum = 0
    for array in chunk.values():
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    hashes = group.all_gather(np.array([structure_hash(net), checksum], np.int64))
    other_networks, other_data = map(np.flatnonzero, (hashes != hashes[0]).T)
    if len(other_networks):
        group.barrier()
        raise ConfigurationError(
            f"Every process must build the same network, but that of process {other_networks[0]} differs from that of "
            "process 0 in its layers or settings. Only parameters, updater state, counters and learning rates are "
            "sent. Build or load it in the same way everywhere."
        )
    if len(other_data):
        group.barrier()
        raise DataError(
            f"Every process must give fit_shared all the data, in the same order, but that of process {other_data[0]} "
            "differs from that of process 0. Seed what is random in loading it."
        )


class _Process:
    """Process 0 is the driver as well as a worker. Each process trains a copy of the network that it has built."""

    def __init__(self, net: Network, group: ProcessGroup, plan: WorkPlan, chunk: Chunk) -> None:
        self._net, self._group, self._replica = net, group, net.copy()
        own = (entry for entry in plan.deal(chunk, 0) if entry[0] % group.size == group.rank)
        self._shard = Shard(plan, group.rank, own)
        self._rates = learning_rates(net)  # as of the last order that all could follow
        self._is_first_order, self._is_in_segment = True, False

    def lead(self, trainer: SharingTrainer, plan: WorkPlan) -> History:
        failure = None
        try:
            self._order(None)  # the rates before any callback, which the others may have built themselves
            return trainer.fit_segments(plan, self._order)
        except BaseException as error:
            failure = error if isinstance(error, FlatgradError) else TrainingError(f"Process 0 has met {error!r}.")
            raise
        finally:
            if not self._is_in_segment:  # or else the others are not listening, and learn of it as this process ends
                self._group.broadcast(
                    WorkOrder, WorkOrder(self._changes(), ending=Ending.of(self._net, trainer.history, failure))
                )
                self._group.barrier()

    def _changes(self) -> list[tuple[str | None, PlainValue]]:
        rates = learning_rates(self._net).items()
        return [
            (name, PlainValue.of(rate)) for name, rate in rates if self._is_first_order or rate is not self._rates[name]
        ]

    def _order(self, segment: TrainingSegment | None) -> list[Report]:
        order = WorkOrder(self._changes(), segment and replace(segment, seed=segment.seed % 2**64))
        self._is_in_segment = True
        reports = self._work(self._group.broadcast(WorkOrder, order))
        self._is_in_segment = False
        if segment is None and (error := next((report.error for report in reports if report.error), None)):
            raise error
        return reports

    def follow(self) -> History:
        while (ending := (order := self._group.broadcast(WorkOrder)).ending) is None:
            self._work(order)
        self._group.barrier()
        try:
            ending.copy_into(self._net, self._rates_after(order))
        finally:
            if ending.failure:
                raise ending.failure
        return ending.history()

    def _rates_after(self, order: WorkOrder) -> dict[str | None, Scheduled]:
        """A schedule that holds code cannot be sent, but this process may have started with the same."""
        if self._group.rank == 0:
            return learning_rates(self._net)
        own = {name: PlainValue.of(rate) for name, rate in self._rates.items()} if self._is_first_order else {}
        return self._rates | {name: rate.built() for name, rate in order.rates if rate != own.get(name)}

    def _work(self, order: WorkOrder) -> list[Report]:
        group, report = self._group, Report()
        try:
            rates = self._rates_after(order)
        except ConfigurationError as error:
            report.error = error
        if not (order.rates and group.all_gather(np.array([report.error is not None], np.int64)).any()):
            self._rates, self._is_first_order = rates, False
            if order.segment:
                self._replica.iteration, self._replica.epoch = order.segment.iteration, order.segment.epochs.start
                set_learning_rates(self._replica, rates)
                report = carry_out(order.segment, self._replica, group, self._shard)
        return [group.broadcast(Report, report, root) for root in range(group.size)]

    def close(self) -> None:
        self._shard.close()

"""A worker's side of a training segment."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from flatgrad.distributed.averaging import Snapshot
from flatgrad.distributed.exchange import EncodedExchange, ExactExchange, Exchange, StepStatus
from flatgrad.distributed.process_group import ProcessGroup
from flatgrad.distributed.scoring import total_score
from flatgrad.distributed.segment import Mark, Report, TrainingSegment
from flatgrad.distributed.shard import Shard
from flatgrad.distributed.worker import seed_of_worker
from flatgrad.errors import FlatgradError, TrainingError
from flatgrad.network.network import Network
from flatgrad.runtime.segments import cut_in_time
from flatgrad.runtime.validation import Examples, count_labelled, count_rows


def carry_out(segment: TrainingSegment, replica: Network, group: ProcessGroup, shard: Shard) -> Report:
    """Train `replica`, whose earlier state plays no part, so a second attempt gives the same result."""
    first = _WorkerLoop(segment, replica, group)
    if first.train(shard):
        return first.report
    # The failed step may have left traces. Going the way again is cheaper than a copy of the state at every step.
    second = _WorkerLoop(replace(segment, seconds=math.inf), replica, group)
    second.train(shard, first.batches)
    return replace(second.report, error=first.report.error)


class _WorkerLoop:
    """One attempt at a training segment.

    Attributes:
        batches: The steps that have succeeded. With truncated sequences, a step has an update for each segment.
    """

    def __init__(self, segment: TrainingSegment, net: Network, group: ProcessGroup) -> None:
        self._segment, self._net, self._group = segment, net, group
        net.iteration, net.seed = segment.iteration, seed_of_worker(segment.seed, group.rank)
        segment.snapshot.copy_into(net)
        self._exchange: Exchange = (
            ExactExchange(net, group)
            if segment.local_states is None
            else EncodedExchange(net, group, segment.local_states[group.rank])
        )
        self._started = time.perf_counter()
        self._updates: list[tuple[float, float, int, float]] = []
        self._stretches: list[tuple[int, np.ndarray]] = []
        self._marks = self.batches = 0
        self.report = Report()

    def train(self, shard: Shard, limit: int | None = None) -> bool:
        """Make the training segment's steps, or `limit` of them. Returns False, on every worker, if one has failed."""
        segment, net = self._segment, self._net
        for batch, done in islice(self._batches(shard), limit):
            before = net.iteration
            status = self._step(batch)
            if status.faults:
                return False
            self.batches += 1
            is_due = any(net.iteration // interval > before // interval for interval in segment.intervals)
            if is_due or status.late or done == segment.plan.items or self.batches == limit:
                self._mark(done)
                if status.late or self._marks == segment.marks:
                    break
        if self._stretches:
            self._note_state()
        self.report.seconds = time.perf_counter() - self._started
        return True

    def _batches(self, shard: Shard) -> Iterator[tuple[Examples | None, int]]:
        for epoch in self._segment.epochs:
            self._net.epoch = epoch
            yield from shard.batches(epoch, self._segment.done if epoch == self._segment.epochs[0] else 0)

    def _step(self, batch: Examples | None) -> StepStatus:
        """The updates for one batch of every worker. Returns the last status."""
        net, exchange, gradients = self._net, self._exchange, self._gradients(batch)
        is_first = True
        while True:
            try:
                own = next(gradients, StepStatus())
                exchange.prepare(int(own.rows))
            except FlatgradError as error:
                self._blame(f"Worker {self._group.rank}", error)
                own = StepStatus(faults=1)
            status = exchange.share(own._replace(late=time.perf_counter() - self._started >= self._segment.seconds))
            if status.faults:
                return status
            self._updates.append(
                (total_score(net, status[:4]), status.rows, exchange.sent_bytes, status.rows * is_first)
            )
            is_first = False
            try:
                exchange.apply(int(status.rows))
            except TrainingError:  # all have the same sum, so all fail here
                self._blame("The update", TrainingError("It is not finite. Try a lower learning rate."))
                return StepStatus(faults=1)
            if not status.unfinished:
                return status

    def _gradients(self, batch: Examples | None) -> Iterator[StepStatus]:
        """Fill the gradient vector from the batch, or from each of its segments in turn."""
        if batch is None:
            return
        engine, segments, carried = self._net.engine, [batch], None
        if length := self._net.tbptt_length:
            segments = list(cut_in_time(batch, engine.validator, length))
            carried = engine.segment_state(count_rows(batch))
        for segment in segments:
            score, rows = engine.gradients(segment, training=True, carried=carried), count_labelled(segment)
            if not math.isfinite(score):
                raise TrainingError("Its loss is not finite. Try a lower learning rate, or scale the features.")
            yield StepStatus(score, score * rows, rows, 1, unfinished=segment is not segments[-1])

    def _blame(self, culprit: str, error: FlatgradError) -> None:
        self.report.error = type(error)(f"{culprit} failed, so the network stays as it was before that step. {error}")

    def _mark(self, done: int) -> None:
        self._stretches.append((done, np.array(self._updates).T))
        self._updates, self._marks = [], self._marks + 1
        if (local_state := self._exchange.local_state()) is not None:
            self.report.thresholds.append(float(local_state[0]))
        if self._segment.is_watched:
            self._note_state()

    def _note_state(self) -> None:
        """Give the present state to the marks that have none yet."""
        if self._group.rank == 0:
            snapshot = Snapshot.of(self._net)
            self.report.marks += [Mark(snapshot, done, *columns) for done, columns in self._stretches]
        if (local_state := self._exchange.local_state()) is not None:
            self.report.local_states += [local_state] * len(self._stretches)
        self._stretches = []

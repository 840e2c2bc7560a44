"""A worker's side of a stint."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from flatgrad.distributed.averaging import Snapshot
from flatgrad.distributed.exchange import EncodedExchange, ExactExchange, Exchange, News
from flatgrad.distributed.process_group import ProcessGroup
from flatgrad.distributed.scoring import total_score
from flatgrad.distributed.segment import Mark, Report, TrainingSegment
from flatgrad.distributed.shard import Shard
from flatgrad.distributed.worker import seed_of_worker
from flatgrad.errors import FlatgradError, TrainingError
from flatgrad.network.network import Network
from flatgrad.runtime.segments import cut_in_time
from flatgrad.runtime.validation import Examples, count_labelled, count_rows


def carry_out(stint: TrainingSegment, replica: Network, team: ProcessGroup, share: Shard) -> Report:
    """Train `replica`, whose earlier state plays no part, so a second attempt gives the same result."""
    first = _WorkerLoop(stint, replica, team)
    if first.train(share):
        return first.report
    # The failed step may have left traces. Going the way again is cheaper than a copy of the state at every step.
    second = _WorkerLoop(replace(stint, seconds=math.inf), replica, team)
    second.train(share, first.batches)
    return replace(second.report, error=first.report.error)


class _WorkerLoop:
    """One attempt at a stint.

    Attributes:
        batches: The steps that have succeeded. With truncated sequences, a step has an update for each segment.
    """

    def __init__(self, stint: TrainingSegment, net: Network, team: ProcessGroup) -> None:
        self._stint, self._net, self._team = stint, net, team
        net.iteration, net.seed = stint.iteration, seed_of_worker(stint.seed, team.rank)
        stint.snapshot.copy_into(net)
        self._exchange: Exchange = (
            ExactExchange(net, team)
            if stint.backlogs is None
            else EncodedExchange(net, team, stint.backlogs[team.rank])
        )
        self._started = time.perf_counter()
        self._updates: list[tuple[float, float, int, float]] = []
        self._stretches: list[tuple[int, np.ndarray]] = []
        self._marks = self.batches = 0
        self.report = Report()

    def train(self, share: Shard, limit: int | None = None) -> bool:
        """Make the stint's steps, or `limit` of them. Returns False, on every worker, if one has failed."""
        stint, net = self._stint, self._net
        for batch, done in islice(self._batches(share), limit):
            before = net.iteration
            news = self._step(batch)
            if news.faults:
                return False
            self.batches += 1
            is_due = any(net.iteration // interval > before // interval for interval in stint.intervals)
            if is_due or news.late or done == stint.plan.items or self.batches == limit:
                self._mark(done)
                if news.late or self._marks == stint.marks:
                    break
        if self._stretches:
            self._note_state()
        self.report.seconds = time.perf_counter() - self._started
        return True

    def _batches(self, share: Shard) -> Iterator[tuple[Examples | None, int]]:
        for epoch in self._stint.epochs:
            self._net.epoch = epoch
            yield from share.batches(epoch, self._stint.done if epoch == self._stint.epochs[0] else 0)

    def _step(self, batch: Examples | None) -> News:
        """The updates for one batch of every worker. Returns the last news."""
        net, exchange, gradients = self._net, self._exchange, self._gradients(batch)
        is_first = True
        while True:
            try:
                own = next(gradients, News())
                exchange.prepare(int(own.rows))
            except FlatgradError as error:
                self._blame(f"Worker {self._team.rank}", error)
                own = News(faults=1)
            news = exchange.share(own._replace(late=time.perf_counter() - self._started >= self._stint.seconds))
            if news.faults:
                return news
            self._updates.append((total_score(net, news[:4]), news.rows, exchange.sent_bytes, news.rows * is_first))
            is_first = False
            try:
                exchange.apply(int(news.rows))
            except TrainingError:  # all have the same sum, so all fail here
                self._blame("The update", TrainingError("It is not finite. Try a lower learning rate."))
                return News(faults=1)
            if not news.unfinished:
                return news

    def _gradients(self, batch: Examples | None) -> Iterator[News]:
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
            yield News(score, score * rows, rows, 1, unfinished=segment is not segments[-1])

    def _blame(self, culprit: str, error: FlatgradError) -> None:
        self.report.error = type(error)(f"{culprit} failed, so the network stays as it was before that step. {error}")

    def _mark(self, done: int) -> None:
        self._stretches.append((done, np.array(self._updates).T))
        self._updates, self._marks = [], self._marks + 1
        if (backlog := self._exchange.backlog()) is not None:
            self.report.thresholds.append(float(backlog[0]))
        if self._stint.is_watched:
            self._note_state()

    def _note_state(self) -> None:
        """Give the present state to the marks that have none yet."""
        if self._team.rank == 0:
            snapshot = Snapshot.of(self._net)
            self.report.marks += [Mark(snapshot, done, *columns) for done, columns in self._stretches]
        if (backlog := self._exchange.backlog()) is not None:
            self.report.backlogs += [backlog] * len(self._stretches)
        self._stretches = []

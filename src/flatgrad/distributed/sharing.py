"""The driver's side of gradient sharing.

Starting the workers takes as long as a thousand steps, so they do not stop for callbacks. They run ahead, and the
driver then passes through the states that they have noted. If a callback changes the network, the later ones are
dropped, so that the result is as if the workers had waited.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from flatgrad.core.checks import check_number
from flatgrad.distributed.averaging import Snapshot
from flatgrad.distributed.plan import WorkPlan
from flatgrad.distributed.residuals import keep_local_states, kept_local_states
from flatgrad.distributed.segment import Mark, Report, TrainingSegment
from flatgrad.distributed.trainer import DistributedTrainer
from flatgrad.errors import ConfigurationError, FlatgradError
from flatgrad.network.callback import Callback, History
from flatgrad.network.interrupts import DeferredInterrupts
from flatgrad.network.network import Network

RunSegment = Callable[[TrainingSegment], Sequence[Report]]
"""Has all workers carry out the training segment together, and returns their reports in order."""

_Stop = tuple[Mark, list[np.ndarray], list[float]]  # with each worker's local state and threshold

_WORK_PER_OVERHEAD = 20
_GROWTH = 4
_LONGEST_SEGMENT = 120.0
_REPORTED_BYTES = 64 << 20


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and check_number("threshold", threshold, 0) == 0:
        raise ConfigurationError("threshold must be above 0, such as 1e-3, or None to share exact gradients.")


class SharingTrainer(DistributedTrainer):
    """One `fit` by gradient sharing.

    Args:
        threshold: Where threshold encoding starts, or None for exact gradients.
        least_seconds: The length of the first training segment. Later ones are longer if their overhead calls for it.
    """

    def __init__(
        self,
        net: Network,
        epochs: int,
        callbacks: Iterable[Callback],
        *,
        threshold: float | None,
        least_seconds: float,
    ) -> None:
        super().__init__(net, epochs, callbacks)
        check_threshold(threshold)
        self._threshold, self._least_seconds, self._seconds = threshold, least_seconds, least_seconds
        self._ahead: deque[_Stop] = deque()
        self._error: FlatgradError | None = None
        self._expected: tuple[Any, ...] = ()
        self._marks_wanted, self._marks_used = _REPORTED_BYTES, 0
        self._sent_bytes: list[np.ndarray] = []
        self._catching_up = ExitStack()

    def fit_segments(self, plan: WorkPlan, run_segment: RunSegment) -> History:
        with self._catching_up:
            return self._follow(plan, lambda: self._pass_over_marks(plan, run_segment))

    def _pass_over_marks(self, plan: WorkPlan, run_segment: RunSegment) -> bool:
        """Go on from the network's position. Returns whether the pass was finished."""
        net, metrics = self.net, self.history.metrics
        while net.position[0] < plan.items:
            if self.is_over:
                return False
            mark, local_states, thresholds = self._next_mark(plan, run_segment)
            with DeferredInterrupts():
                self._adopt(mark.snapshot, mark.scores, (mark.done, plan.items))
                keep_local_states(net, local_states, self._threshold or 0)
                rows, examples = int(mark.rows.sum()), int(mark.examples.sum())
                self.count_scores(float(mark.scores @ mark.rows), rows, len(mark.rows), examples)
            self._expected = self._situation(plan)
            self._sent_bytes.append(mark.sent_bytes)
            if mark.done == plan.items:
                metrics.setdefault("message_bytes", []).append(float(np.concatenate(self._sent_bytes).mean()))
                self._sent_bytes = []
                if thresholds:
                    metrics.setdefault("threshold", []).append(float(np.mean(thresholds)))
            self._tell_callbacks(len(mark.scores))
            if not self._ahead:
                self._catching_up.close()
        return True

    def _next_mark(self, plan: WorkPlan, run_segment: RunSegment) -> _Stop:
        if self._expected and self._expected != self._situation(plan):
            # A callback that has changed the network may well do so again, so less is ventured for a while.
            self._ahead.clear()
            self._error, self._marks_wanted = None, self._marks_used
        elif not self._ahead:
            self._marks_wanted = min(2 * self._marks_wanted, _REPORTED_BYTES)
        if not (self._ahead or self._error):
            self._run_ahead(plan, run_segment)
        if self._error and not self._ahead:
            raise self._error
        self._marks_used += 1
        return self._ahead.popleft()

    def _situation(self, plan: WorkPlan) -> tuple[Any, ...]:
        """All that decides the next steps. It is the same at the end of an epoch as at the start of the next."""
        net = self.net
        return net.graph, net.iteration, net.epoch * plan.items + net.position[0], net.seed, Snapshot.of(net)

    def _run_ahead(self, plan: WorkPlan, run_segment: RunSegment) -> None:
        net, snapshot = self.net, Snapshot.of(self.net)
        local_states = None if self._threshold is None else kept_local_states(net, plan.workers, self._threshold)
        mark_bytes = len(snapshot.params) + len(snapshot.state) + (0 if local_states is None else local_states.nbytes)
        is_watched = bool(self.callbacks or self.validate)
        segment = TrainingSegment(
            plan,
            snapshot,
            local_states,
            net.iteration,
            net.seed,
            epochs=range(net.epoch, net.epoch + (self.epochs or 0) - len(self.history.epoch_scores)),
            done=net.position[0],
            intervals=tuple(callback.step_interval for callback in self.steppers),
            seconds=self._seconds,
            marks=max(1, min(self._marks_wanted, _REPORTED_BYTES // (mark_bytes if is_watched else 1))),
            is_watched=is_watched,
        )
        started = time.perf_counter()
        reports = run_segment(segment)
        overhead = time.perf_counter() - started - reports[0].seconds
        # The first overhead includes imports and compiling, so one measurement is not trusted far.
        wanted = min(_WORK_PER_OVERHEAD * overhead, _GROWTH * self._seconds, _LONGEST_SEGMENT)
        self._seconds = max(self._least_seconds, wanted)
        if reports[0].marks and not is_watched:  # until the last mark, the counters lag behind the parameters
            self._catching_up.enter_context(DeferredInterrupts())
        encoders = [report for report in reports if report.local_states]
        for at, mark in enumerate(reports[0].marks):
            self._ahead.append(
                (mark, [own.local_states[at] for own in encoders], [own.thresholds[at] for own in encoders])
            )
        self._error, self._marks_used = next((report.error for report in reports if report.error), None), 0

"""The driver's side: the fit loop with many steps, made elsewhere, in place of one."""

import warnings
from collections.abc import Callable, Iterable

import numpy as np

from flatgrad.distributed.averaging import Contribution, Snapshot
from flatgrad.distributed.plan import WorkPlan
from flatgrad.distributed.worker import Assignment
from flatgrad.errors import ConfigurationError, FlatgradWarning
from flatgrad.network.callback import Callback, History
from flatgrad.network.epochs import EpochLoop, Validation
from flatgrad.network.interrupts import DeferredInterrupts
from flatgrad.network.network import Network

RunRound = Callable[[Assignment], Contribution]
"""Has every worker carry out the assignment, and returns the mean of their contributions."""


def check_network(net: Network) -> None:
    """For the first argument of a function that the user has called."""
    if not isinstance(net, Network):
        raise ConfigurationError(f"fit takes the network first and then the data, but got {type(net).__name__}.")
    if net.fit_notice:
        warnings.warn(net.fit_notice, FlatgradWarning, stacklevel=3)


class DistributedTrainer(EpochLoop):
    """One distributed `fit`. The network changes only when the workers have all succeeded.

    Attributes:
        checksum: Of the data, so that a run goes on only with the same.
    """

    checksum = 0

    def __init__(
        self,
        net: Network,
        epochs: int,
        callbacks: Iterable[Callback] = (),
        *,
        validate: Validation | None = None,
    ) -> None:
        super().__init__(net, epochs, None, callbacks, validate=validate)

    def _follow(self, plan: WorkPlan, one_pass: Callable[[], bool]) -> History:
        self.take_up(plan.items, lambda: f"{plan.items} {self.checksum}", f"{type(self).__name__} {plan}")
        done = self.state.position[0]
        if self.epochs and not self.net.tbptt_length:
            epoch_steps = plan.steps(plan.items)
            self.history.expected_steps = self.epochs * epoch_steps - done // plan.step_items
        return self.run_epochs(one_pass)

    def _adopt(self, snapshot: Snapshot, scores: np.ndarray, position: tuple[int, int]) -> None:
        """Take on the state after as many updates as there are scores."""
        with DeferredInterrupts():
            snapshot.copy_into(self.net)
            self.net.iteration += len(scores)
            self.move_to(*position)
            self.history.add_scores(scores)

    def _tell_callbacks(self, steps: int) -> None:
        net, before = self.net, self.net.iteration - steps
        for callback in self.steppers:
            if net.iteration // callback.step_interval > before // callback.step_interval:
                callback.on_step(net, self.history)
        for callback in self.callbacks:
            callback.on_progress(net, self.history)


class AveragingTrainer(DistributedTrainer):
    def fit_rounds(self, plan: WorkPlan, run_round: RunRound, *, weighted: bool = True) -> History:
        return self._follow(plan, lambda: self._pass_over_rounds(plan, run_round, weighted))

    def _pass_over_rounds(self, plan: WorkPlan, run_round: RunRound, weighted: bool) -> bool:
        """Go on from the network's position. Returns whether the pass was finished."""
        net, done = self.net, 0
        for round_ in plan.rounds(net.epoch):
            done += round_.items
            if done <= net.position[0]:
                continue
            if self.is_over:
                return False
            mean = run_round(Assignment(plan, round_, Snapshot.of(net), net.iteration, net.epoch, net.seed, weighted))
            with DeferredInterrupts():
                self._adopt(mean.snapshot, mean.step_scores, (done, plan.items))
                self.count_examples(mean.total_score, mean.examples, mean.step_scores)
            self._tell_callbacks(len(mean.step_scores))
        return True

"""Stopping when the score no longer improves."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from flatgrad.core.checks import check_count, check_number
from flatgrad.errors import FormatError
from flatgrad.monitoring.callbacks.monitor import Monitor
from flatgrad.network.bookmark import CallbackState
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network
from flatgrad.runtime.updater import TrainingSnapshot


class EarlyStopping(Callback):
    """Ends `fit` after `patience` epochs without improvement, and goes back to the best epoch's weights.

    A checkpoint holds the best epoch and the wait so far, so a resumed run ends as an unbroken one.

    Args:
        min_delta: The least change that counts as an improvement.
        monitor: "validation_loss", "loss", "validation_score", "score", a name in `history.metrics`, or a function of
            the network. By default, the loss on the validation data if `fit` has some, or else in training. A loss is
            the score without the weight penalty, which in training is taken as the mean of before and after the epoch.
        mode: Whether the "min" or the "max" is best. It is known for the names above and for those of `evaluate`'s
            figures, such as "accuracy", "validation_f1" or "digit_loss". Any other monitor needs it.
        restore_best: However `fit` ends, put the best epoch's parameters and updater state back. Counters stay.

    Attributes:
        best_score, best_epoch: The best value of the last run, and `net.epoch` at that time; None before an epoch.
        stopped_early: Whether the patience ran out.
    """

    def __init__(
        self,
        patience: int = 10,
        *,
        min_delta: float = 0.0,
        monitor: str | Callable[[Network], float] | None = None,
        mode: Literal["min", "max"] | None = None,
        restore_best: bool = True,
    ) -> None:
        self.patience = check_count("patience", patience)
        self.min_delta = check_number("min_delta", min_delta, 0)
        self.monitor, self.restore_best = monitor, restore_best
        self._sign = Monitor.of(monitor, mode).sign
        self._forget()

    def _forget(self) -> None:
        self.best_score: float | None = None
        self.best_epoch: int | None = None
        self.stopped_early = False
        self._monitor = Monitor(self.monitor, self._sign)
        self._to_beat, self._waited = math.inf, 0
        self._best: TrainingSnapshot | None = None

    def on_fit_begin(self, net: Network, history: History) -> None:
        Monitor.require_epochs(self, history)
        self._forget()
        self._monitor.begin(net)

    def on_epoch_end(self, net: Network, history: History) -> None:
        cost = self._sign * self._compare(net, history)
        if cost < self._to_beat - self.min_delta:
            self._to_beat, self._waited = cost, 0
        else:
            self._waited += 1
        self._check_patience(history)

    def on_fit_end(self, net: Network, history: History) -> None:
        try:
            if self._monitor.reads_within_epoch(history):
                self._compare(net, history)
        finally:
            if self._best:
                if not _holds(net, self._best):
                    net.position = (0, 0)  # these weights have not seen the rows of the unfinished epoch
                net.updater.restore(self._best)
                history.mark_best()
                self._best = None

    def on_save(self, net: Network, history: History) -> CallbackState:
        best = self._best and ("current" if _holds(net, self._best) else vars(self._best))
        figures = [self.best_score, self.best_epoch, self._to_beat, self._waited, self._monitor.penalty]
        return {"monitor": self._monitor.key, "figures": figures, "has_best": self.best_epoch is not None, "best": best}

    def on_resume(self, net: Network, history: History, state: CallbackState) -> None:
        lacks_weights = self.restore_best and state.get("has_best") and not state.get("best")
        if state.get("monitor") != self._monitor.key or lacks_weights:
            return
        try:
            self.best_score, self.best_epoch, self._to_beat, self._waited, self._monitor.penalty = state["figures"]
            if self.restore_best and state["best"]:
                self._best = net.updater.snapshot() if state["best"] == "current" else TrainingSnapshot(**state["best"])
            self._check_patience(history)
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"The model's record of early stopping is damaged: {error!r}.") from None

    def _compare(self, net: Network, history: History) -> float:
        """The monitored figure, after keeping the network's state if that is the best so far."""
        score = self._monitor.read(net, history)
        if self._sign * score < (math.inf if self.best_score is None else self._sign * self.best_score):
            best = net.updater.snapshot() if self.restore_best else None
            self.best_score, self.best_epoch, self._best = score, net.epoch, best
            history.mark_best()
        return score

    def _check_patience(self, history: History) -> None:
        if self._waited >= self.patience:
            self.stopped_early = True
            history.stop()


def _holds(net: Network, snapshot: TrainingSnapshot) -> bool:
    return np.array_equal(net.to_numpy(net.params), snapshot.params)

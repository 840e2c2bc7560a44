"""Showing how training is getting on."""

import math
import time

from flatgrad.core.checks import check_number
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network

_SECONDS_PER_FRAME = 0.1


class Progress(Callback):
    """Reports on standard error: a live bar in a terminal, and plain lines in a log or notebook.

    Args:
        log_seconds: The least time between two plain lines. With 0, there is one for every epoch.
    """

    def __init__(self, *, log_seconds: float = 2.0) -> None:
        self.log_seconds = check_number("log_seconds", log_seconds, 0)

    def on_fit_begin(self, net: Network, history: History) -> None:
        from rich import progress
        from rich.console import Console

        self._console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False, emoji=False)
        self._bar = progress.Progress(
            progress.BarColumn(20),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,  # it would send the program's results to standard error
        )
        self._task = self._bar.add_task("starting", total=history.expected_steps or history.expected_epochs)
        self._started = self._shown = time.monotonic()
        self._history, self._epoch_start = history, 0

    def on_progress(self, net: Network, history: History) -> None:
        if self._console.is_interactive or self.log_seconds:
            self._show(history)

    def on_epoch_end(self, net: Network, history: History) -> None:
        if history is self._history:  # and not that of an epoch from before this run was resumed
            self._epoch_start = len(history.scores)
            self._show(history)

    def on_fit_end(self, net: Network, history: History) -> None:
        if math.isnan(history.running_score):  # an interrupt may have kept the epoch's end from being told
            self._epoch_start = len(history.scores)
        if self._bar.live.is_started:
            self._bar.stop()
        if len(history.scores):
            self._console.print(f"{self._status(history)}  in {time.monotonic() - self._started:.1f} s", soft_wrap=True)

    def _show(self, history: History) -> None:
        now, is_live = time.monotonic(), self._console.is_interactive
        if now - self._shown < (_SECONDS_PER_FRAME if is_live else self.log_seconds):
            return
        self._shown = now
        if is_live:
            done = len(history.scores if history.expected_steps else history.epoch_scores)
            self._bar.start()
            self._bar.update(self._task, completed=done, description=self._status(history), refresh=True)
        else:
            self._console.print(self._status(history), soft_wrap=True)

    def _status(self, history: History) -> str:
        running = history.scores[self._epoch_start :]
        epoch = len(history.epoch_scores) + bool(len(running))
        values = {"score": history.running_score if len(running) else history.epoch_scores[-1]}
        series = {"validation": history.validation_scores, **history.metrics}
        values |= {name: scores[-1] for name, scores in series.items() if scores}
        values |= history.running_metrics if len(running) else {}
        counts = [f"epoch {epoch}/{history.expected_epochs}" if history.expected_epochs else f"epoch {epoch}"]
        counts.append(f"step {len(history.scores):,}")
        return "  ".join([*counts, *(f"{name} {value:.4g}" for name, value in values.items())])

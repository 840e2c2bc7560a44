"""Logging for TensorBoard."""

import os

from flatgrad.core.checks import check_count
from flatgrad.errors import import_extra
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network


class TensorBoard(Callback):
    """Writes event files into `folder`, with the iteration count as the step. Needs the extra "tensorboard".

    Args:
        every_steps: The tag "score/steps" gets the mean of this many updates at a time.
        histograms: Also log the distribution of every parameter after each epoch.
    """

    def __init__(self, folder: str | os.PathLike[str], *, every_steps: int = 100, histograms: bool = False) -> None:
        self.folder, self.histograms = os.path.expanduser(folder), histograms
        self.every_steps = check_count("every_steps", every_steps)

    def on_fit_begin(self, net: Network, history: History) -> None:
        # Without the suffix, a fit that starts in the same second would overwrite the last one's file.
        suffix = f".{os.getpid()}.{net.iteration}"
        self._writer = import_extra("tensorboardX", "tensorboard").SummaryWriter(self.folder, filename_suffix=suffix)
        self._logged = 0

    def on_progress(self, net: Network, history: History) -> None:
        while len(history.scores) - self._logged >= self.every_steps:
            self._log_steps(history, self._logged + self.every_steps)

    def on_epoch_end(self, net: Network, history: History) -> None:
        series = {"score/training": history.epoch_scores, "score/validation": history.validation_scores}
        for tag, values in (series | {f"metrics/{name}": values for name, values in history.metrics.items()}).items():
            if values:
                self._writer.add_scalar(tag, values[-1], net.iteration)
        for block in net.updater.blocks:
            if block.updater.has_learning_rate:
                rate = float(block.updater.rate_at(net.iteration, net.epoch))
                self._writer.add_scalar(f"learning_rate/{block.keys[0]}", rate, net.iteration)
        if self.histograms:
            for key, view in net.param_table.items():
                self._writer.add_histogram(f"parameters/{key}", net.to_numpy(view), net.iteration)

    def on_fit_end(self, net: Network, history: History) -> None:
        if len(history.scores) > self._logged:
            self._log_steps(history, len(history.scores))
        if len(history.validation_scores) > len(history.epoch_scores):
            self._writer.add_scalar("score/validation", history.validation_scores[-1], net.iteration)
            for name, values in history.metrics.items():
                if len(values) > len(history.epoch_scores):
                    self._writer.add_scalar(f"metrics/{name}", values[-1], net.iteration)
        self._writer.close()

    def _log_steps(self, history: History, stop: int) -> None:
        mean = history.scores[self._logged : stop].mean()
        self._writer.add_scalar("score/steps", mean, history.first_iteration + stop)
        self._logged = stop

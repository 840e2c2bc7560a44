"""Saving the model while it trains."""

import os
import re
import time
from pathlib import Path

from flatgrad.core.checks import check_count, check_number
from flatgrad.data.fingerprints import fingerprint
from flatgrad.errors import ConfigurationError
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network

_NAMES = {"checkpoint": re.compile(r"checkpoint-(\d+)-iteration-\d+\.zip"), "best": re.compile(r"best-(\d+)\.zip")}


class Checkpoint(Callback):
    """Saves the model into `folder` as training goes on, and when `fit` ends for any reason.

    Files are numbered on from those in the folder, as in "checkpoint-0007-iteration-1200.zip". They hold the
    latest weights and the state of the other callbacks. With `EarlyStopping`, the best weights so far are in a file of
    their own, as in "best-0004.zip".

    Args:
        every_epochs, every_steps, every_seconds: When to save. With none of them, after every epoch.
        keep: How many of its newest files to keep, or None for all. Files of other runs are never deleted.

    Attributes:
        paths: The files that this callback wrote and kept, oldest first.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        every_epochs: int | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = 3,
    ) -> None:
        if every_epochs is None and every_steps is None and every_seconds is None:
            every_epochs = 1
        self.folder = Path(folder).expanduser()
        self.every_epochs = None if every_epochs is None else check_count("every_epochs", every_epochs)
        self.every_seconds = None if every_seconds is None else check_number("every_seconds", every_seconds, 0)
        self.step_interval = 2**62 if every_steps is None else check_count("every_steps", every_steps)
        self.keep = None if keep is None else check_count("keep", keep)
        self.paths: list[Path] = []

    @staticmethod
    def latest(folder: str | os.PathLike[str]) -> Path | None:
        """The newest checkpoint in a folder, or None if there is none."""
        return _newest(Path(folder).expanduser(), "checkpoint")[1]

    @staticmethod
    def best(folder: str | os.PathLike[str]) -> Path | None:
        """The best weights of the newest run in a folder that had `EarlyStopping`, or None if there are none."""
        return _newest(Path(folder).expanduser(), "best")[1]

    def on_fit_begin(self, net: Network, history: History) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigurationError(f"Checkpoints cannot go into {self.folder}: {error.strerror}.") from None
        self._saved_iteration, self._saved_epoch, self._saved_time = net.iteration, net.epoch, time.monotonic()
        self._is_due = False
        self._best: tuple[Path, str] | None = None

    def on_step(self, net: Network, history: History) -> None:
        if net.iteration // self.step_interval > self._saved_iteration // self.step_interval:
            self._save_soon(net)

    def on_progress(self, net: Network, history: History) -> None:
        if self.every_seconds is not None and time.monotonic() - self._saved_time >= self.every_seconds:
            self._save_soon(net)

    def on_epoch_end(self, net: Network, history: History) -> None:
        if self._is_due or (self.every_epochs and net.epoch % self.every_epochs == 0):
            self._save(net)

    def on_best(self, net: Network, history: History) -> None:
        from flatgrad.formats.dl4j import save

        former, weights = self._best, fingerprint([net.to_numpy(net.params)])
        if former and former[1] == weights:
            return
        path = self.folder / f"best-{_newest(self.folder, 'best')[0] + 1:04}.zip"
        save(net, path)
        self._best = path, weights
        if former and self.keep:
            former[0].unlink(missing_ok=True)

    def on_stop(self, net: Network, history: History) -> None:
        self._save(net)

    def _save_soon(self, net: Network) -> None:
        """After an epoch's last step, wait until the epoch is counted."""
        done, total = net.position
        if done == total > 0:
            self._is_due = True
        else:
            self._save(net)

    def _save(self, net: Network) -> None:
        from flatgrad.formats.dl4j import save

        self._is_due = False
        if (net.iteration, net.epoch) == (self._saved_iteration, self._saved_epoch):
            return
        is_last_saved = bool(self.paths) and self.paths[-1].name.endswith(f"-{net.iteration}.zip")
        if is_last_saved and net.iteration == self._saved_iteration:
            path = self.paths.pop()  # the same weights, now with their epoch counted
        else:
            number = _newest(self.folder, "checkpoint")[0] + 1
            path = self.folder / f"checkpoint-{number:04}-iteration-{net.iteration}.zip"
        save(net, path)
        self.paths.append(path)
        self._saved_iteration, self._saved_epoch, self._saved_time = net.iteration, net.epoch, time.monotonic()
        while self.keep and len(self.paths) > self.keep:
            self.paths.pop(0).unlink(missing_ok=True)


def _newest(folder: Path, kind: str) -> tuple[int, Path | None]:
    """The highest number among a folder's files of this kind, and that file."""
    numbered = [
        (int(match[1]), path) for path in folder.glob(f"{kind}-*.zip") if (match := _NAMES[kind].fullmatch(path.name))
    ]
    return max(numbered) if numbered else (0, None)

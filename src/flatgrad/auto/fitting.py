"""Training with early stopping, on data in memory or on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

import flatgrad as fg
from flatgrad.auto.options import TrainingOptions
from flatgrad.auto.summary import REFIT
from flatgrad.data.rows import cut
from flatgrad.data.streaming import ShuffledChunks, Split
from flatgrad.network.bookmark import CallbackState
from flatgrad.runtime.updater import TrainingSnapshot

_EPOCHS = 200
_PATIENT_STEPS = 600
_LEAST_GAIN_IN_LOG_LOSS = 1e-3


@dataclass(frozen=True)
class Regimen:
    """How long to train, and in what batches.

    Attributes:
        count_from_start: Whether `epochs` includes those from before an interrupt, as it does unless the user set it.
    """

    epochs: int
    batch_size: int
    patience: int
    count_from_start: bool = False

    @classmethod
    def of(cls, options: TrainingOptions, rows: int) -> "Regimen":
        batch_size = options.batch_size or (32 if rows <= 20_000 else 128 if rows <= 500_000 else 256)
        # The scores of short epochs are noisy, so they get more of them.
        patience = int(np.clip(_PATIENT_STEPS * batch_size // rows, 4, 40))
        patience = patience if options.patience is None else options.patience
        return cls(options.epochs or _EPOCHS, batch_size, patience, count_from_start=not options.epochs)


class Session(fg.Callback):
    """One run of training, which may span several commands.

    Attributes:
        latest: The network as training left it, with all that the run needs to go on. None until it stops.
    """

    def __init__(self, net: fg.Network, regimen: Regimen, *, validates: bool, quiet: bool) -> None:
        self.net, self.regimen, self._given_epoch = net, regimen, net.epoch
        self.first_epoch, self._first_iteration, self._start = net.epoch, net.iteration, net.updater.snapshot()
        self.latest: fg.Network | None = None
        gain = _LEAST_GAIN_IN_LOG_LOSS if "class_names" in net.metadata else 0
        self.stopping = fg.EarlyStopping(regimen.patience, min_delta=gain) if regimen.patience and validates else None
        self._watchers: list[fg.Callback] = [fg.UpdateRatios(), *([] if quiet else [fg.Progress()])]

    def run(self, fit: Callable[..., object]) -> None:
        """`fit` takes `epochs`, `batch_size` and `callbacks`."""
        callbacks = [*self._watchers, self, *([self.stopping] if self.stopping else [])]
        fit(epochs=self.regimen.epochs, batch_size=self.regimen.batch_size, callbacks=callbacks)

    def on_epoch_end(self, net: fg.Network, history: fg.History) -> None:
        if self.regimen.count_from_start and self.epochs >= self.regimen.epochs:
            history.stop()

    def on_stop(self, net: fg.Network, history: fg.History) -> None:
        self.latest = net.copy()

    def on_save(self, net: fg.Network, history: fg.History) -> CallbackState:
        return {"epoch": self.first_epoch, "iteration": self._first_iteration, "start": vars(self._start)}

    def on_resume(self, net: fg.Network, history: fg.History, state: CallbackState) -> None:
        self.first_epoch, self._first_iteration = state["epoch"], state["iteration"]
        self._start = TrainingSnapshot(**state["start"])
        self.on_epoch_end(net, history)

    def fit(self, data: Split) -> None:
        net, examples = self.net, data.training
        batches = _Epochs(net, examples, self.regimen.batch_size) if isinstance(examples, ShuffledChunks) else examples
        normalize = net.normalizer is not None
        self.run(lambda **plan: net.fit(batches, validation_data=data.validation, normalize=normalize, **plan))

    @property
    def epochs(self) -> int:
        return self.net.epoch - self.first_epoch

    @property
    def epochs_of_this_command(self) -> int:
        return self.net.epoch - self._given_epoch

    @property
    def best_epoch(self) -> int:
        """Counted from the start of this run."""
        best = self.stopping and self.stopping.best_epoch
        return best - self.first_epoch if best else self.epochs

    def refit(self, everything: fg.Batch) -> fg.Network:
        """Train from the start of this run on the held-out examples too, for as many epochs as proved best."""
        start = self.net.copy()
        start.iteration, start.epoch = self._first_iteration, self.first_epoch
        start.updater.restore(self._start)
        normalize = start.normalizer is not None
        start.fit(everything, epochs=self.best_epoch, batch_size=self.regimen.batch_size, normalize=normalize)
        start.metadata = self.net.metadata
        REFIT.put(start, True)
        return start


@dataclass(frozen=True)
class _Epochs:
    """Batches from disk, in an order that follows from the network's seed and epoch."""

    net: fg.Network
    stored: ShuffledChunks
    batch_size: int

    def __len__(self) -> int:
        return -(-len(self.stored) // self.batch_size)

    def fingerprint(self) -> str:
        return f"{self.stored.checksum} {len(self.stored)} {self.batch_size}"

    def __iter__(self) -> Iterator[fg.Batch]:
        rng = np.random.default_rng([self.net.seed % 2**64, self.net.epoch])
        for chunk in self.stored.chunks(rng, self.batch_size):
            yield from cut(chunk, self.batch_size)

"""What process 0 of `fit_shared` tells the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from flatgrad.distributed.agreement import PlainValue, set_learning_rates
from flatgrad.distributed.averaging import Snapshot
from flatgrad.distributed.residuals import keep_entry, kept_entry
from flatgrad.distributed.segment import TrainingSegment
from flatgrad.errors import FlatgradError
from flatgrad.network.callback import History
from flatgrad.network.network import Network
from flatgrad.updaters.schedules import Scheduled


@dataclass(frozen=True)
class Ending:
    """The state and the history with which process 0 has ended, and its error, if any.

    Attributes:
        seed: In digits, as it may have more than 64 bits.
        records: The history's attributes beside `scores`. What is not plain data in them arrives as None.
    """

    snapshot: Snapshot
    iteration: int
    epoch: int
    position: tuple[int, int]
    seed: str
    local_states: bytes
    bookmark: bytes
    scores: np.ndarray
    records: dict[str, PlainValue]
    failure: FlatgradError | None

    @classmethod
    def of(cls, net: Network, history: History, failure: FlatgradError | None) -> Self:
        counters = net.iteration, net.epoch, net.position, str(net.seed)
        records = {name: PlainValue.of(value) for name, value in vars(history).items() if name != "_scores"}
        bookmark = net.engine.state.encoded_bookmark()
        return cls(Snapshot.of(net), *counters, kept_entry(net), bookmark, history.scores, records, failure)

    def copy_into(self, net: Network, rates: Mapping[str | None, Scheduled]) -> None:
        net.iteration, net.epoch, net.position, net.seed = self.iteration, self.epoch, self.position, int(self.seed)
        set_learning_rates(net, rates)  # they decide the layout of the updater state
        self.snapshot.copy_into(net)
        keep_entry(net, self.local_states)
        net.engine.state.bookmark = self.bookmark

    def history(self) -> History:
        history = History()
        history.add_scores(self.scores)
        vars(history).update({name: value.built(strict=False) for name, value in self.records.items()})
        return history


@dataclass(frozen=True)
class WorkOrder:
    """The learning rates that have changed, by layer, and then a training segment to carry out, or else the end."""

    rates: list[tuple[str | None, PlainValue]]
    segment: TrainingSegment | None = None
    ending: Ending | None = None

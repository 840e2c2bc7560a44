"""The solvers "sgd" and "adam", one epoch at a time.

They cut and feed batches as `Network.fit` does, but without its `EpochLoop`: an epoch here can be a single short step,
which bookmarks, callbacks and a history would slow down, and schedules take over the network's epoch counter.
"""

from collections.abc import Callable, Iterator

import numpy as np

from flatgrad.core.expr import Expr
from flatgrad.core.program import Feed
from flatgrad.errors import DataError, TrainingError
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.runtime.program_cache import Run
from flatgrad.runtime.statistics import values_per_row
from flatgrad.runtime.stretches import stretches
from flatgrad.sklearn.arguments import Arguments
from flatgrad.sklearn.rows import TrainingRows
from flatgrad.updaters.rules import Adam, Nesterovs, RuleResult, Updater
from flatgrad.updaters.schedules import ExponentialSchedule, InverseSchedule, Scheduled

NOT_FINITE = (
    "Solver produced non-finite parameter weights. The input data may contain large values: "
    "scale it, or lower learning_rate_init."
)


class DivergedError(DataError):
    """The loss or the gradient is no longer finite."""


class Momentum(Nesterovs):
    """Momentum without the look-ahead."""

    def rule(self, grad: Expr, v: Expr, rate: Expr, momentum: Expr) -> RuleResult:
        v = momentum * v - rate * grad
        return -v, v


def update_rule(settings: Arguments) -> Updater:
    """The solver's rule. Its schedule reads the network's epoch counter, so that a new rate needs no new program.

    The caller sets that counter to the examples seen for "invscaling", and to the slowdowns so far for "adaptive".
    """
    initial = settings.learning_rate_init
    if settings.solver != "sgd":
        return Adam(initial, settings.beta_1, settings.beta_2, settings.epsilon)
    rates: dict[str, Scheduled] = {
        "constant": initial,
        "invscaling": InverseSchedule(initial, 1, settings.power_t, by="epoch"),
        "adaptive": ExponentialSchedule(initial, 1 / 5, by="epoch"),
    }
    return (Nesterovs if settings.nesterovs_momentum else Momentum)(rates[settings.learning_rate], settings.momentum)


def epoch_runner(net: MultiLayerNetwork, rows: TrainingRows, order: np.ndarray, batch_size: int) -> Callable[[], float]:
    """A function that trains on the rows that `order` lists when it is called, and returns their mean score."""
    engine = net.engine
    per_row = values_per_row(net.graph, engine.validator.shapes({}))

    def planned() -> Iterator[tuple[Run, dict[str, Feed], np.ndarray, int]]:
        for stretch in stretches(order, rows.block, batch_size, per_row):
            scores = np.empty(len(stretch.places) // stretch.batch_size, net.dtype)
            run = engine.training(stretch.layout, by_weight=rows.weights is not None)
            yield run, stretch.feeds() | {"score": Feed(scores)}, scores, stretch.batch_size

    resident = rows.whole and list(planned())  # its feeds are views of `order`, which is shuffled in place

    def run_epoch() -> float:
        total = 0.0
        for run, feeds, scores, size in resident or planned():
            try:
                run.complete(engine.state, len(scores), feeds, counted=True)
            except TrainingError:
                raise DivergedError(NOT_FINITE) from None
            total += size * sum(scores.tolist())
        return total / len(order)

    return run_epoch

"""The solvers "sgd" and "adam", one epoch at a time.

`Network.fit` is not used: the order of the rows must be scikit-learn's, and epochs here can be so short that its
bookkeeping would take as long as they do.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from flatgrad.core.expr import Expr
from flatgrad.core.program import Feed
from flatgrad.errors import DataError, TrainingError
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.runtime.program_cache import Run
from flatgrad.runtime.sparse import stays_sparse
from flatgrad.runtime.state import NetworkState
from flatgrad.runtime.statistics import last_batch, values_per_row
from flatgrad.runtime.validation import Examples, layout_of
from flatgrad.sklearn.arguments import Arguments
from flatgrad.sklearn.rows import TrainingRows, pieces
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


@dataclass(frozen=True, slots=True)
class _Stretch:
    """Batches of one size, ready to be trained on."""

    run: Run
    batch_size: int
    feeds: dict[str, Feed]
    scores: np.ndarray

    def train(self, state: NetworkState) -> None:
        try:
            self.run.complete(state, len(self.scores), self.feeds, counted=True)
        except TrainingError:
            raise DivergedError(NOT_FINITE) from None


def epoch_runner(net: MultiLayerNetwork, rows: TrainingRows, order: np.ndarray, batch_size: int) -> Callable[[], float]:
    """A function that trains on the rows that `order` lists when it is called, and returns their mean score."""
    engine = net.engine
    per_row = values_per_row(net.graph, engine.validator.shapes({}))
    last = last_batch(len(order), batch_size, per_row)

    def stretches(examples: Examples, places: np.ndarray) -> Iterator[_Stretch]:
        full = len(places) - last_batch(len(places), batch_size, per_row)
        for part, size in ((places[:full], batch_size), (places[full:], len(places) - full)):
            if not len(part):
                continue
            run = engine.training(layout_of(examples, size), by_weight=rows.weights is not None)
            scores = np.empty(len(part) // size, net.dtype)
            feeds = {port: Feed(array, part) for port, array in examples.items()}
            yield _Stretch(run, size, feeds | {"score": Feed(scores)}, scores)

    def streamed() -> Iterator[_Stretch]:
        is_kept = stays_sparse(net.graph, net.INPUT)
        full = order[: len(order) - last]
        batches = (slice(start, start + batch_size) for start in range(0, len(full), batch_size))
        parts = [full[piece] for piece in (batches if is_kept else pieces(rows.x, len(full), batch_size))]
        for part in filter(len, [*parts, order[len(full) :]]):
            yield from stretches(rows.take(part, keep_sparse=is_kept), np.arange(len(part)))

    resident = rows.whole and list(stretches(rows.whole, order))

    def run_epoch() -> float:
        total = 0.0
        for stretch in resident or streamed():
            stretch.train(engine.state)
            total += stretch.batch_size * sum(stretch.scores.tolist())
        return total / len(order)

    return run_epoch

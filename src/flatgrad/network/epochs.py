"""The epoch loop that all trainers share: its books, its callbacks, and going on with a run that was stopped."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.data.fingerprints import fingerprint
from flatgrad.errors import ConfigurationError
from flatgrad.metrics.tracking import MetricTracker
from flatgrad.network.bookmark import Bookmark, EpochEnd
from flatgrad.network.callback import Callback
from flatgrad.network.history import History
from flatgrad.network.records import HasEngine
from flatgrad.runtime.observing import ObservationBuffer, Observations

_SECONDS_PER_READING = 0.1


class Validation(NamedTuple):
    """`score` is on the scale of the epochs' scores. `fingerprint` tells the data from other data.

    Attributes:
        metrics: The figures that the latest call of `score` has found beside it.
    """

    score: Callable[[], float]
    fingerprint: Callable[[], str]
    metrics: Callable[[], dict[str, float]] = dict


def listed_callbacks(callbacks: Any) -> list[Callback]:
    """One callback, several, or None, as a list."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    if not all(isinstance(callback, Callback) for callback in listed):
        raise ConfigurationError(f"callbacks must be a list of Callback objects, but is {callbacks!r}.")
    return listed


def _append(history: History, figures: dict[str, float]) -> None:
    for name, value in figures.items():
        history.metrics.setdefault(name, []).append(value)


class EpochLoop:
    """One call of `fit` or `pretrain`. A subclass makes the updates: it calls `take_up`, and then `run_epochs`.

    Attributes:
        observed: Where the updates leave what the `tracker` needs, if there is one.
    """

    def __init__(
        self,
        net: HasEngine,
        epochs: int | None,
        max_steps: int | None,
        callbacks: Iterable[Callback],
        *,
        validate: Validation | None = None,
        pretrain: str | None = None,
        tracker: MetricTracker | None = None,
    ) -> None:
        self.net: Any = net
        self.engine = net.engine
        self.state = self.engine.state
        self.max_steps = None if max_steps is None else check_count("max_steps", max_steps, 0)
        self.epochs = check_count("epochs", epochs, 0) if epochs is not None else 1 if max_steps is None else None
        self.callbacks = listed_callbacks(callbacks)
        self.steppers = [callback for callback in self.callbacks if type(callback).on_step is not Callback.on_step]
        self.validate, self.pretrain = validate, pretrain
        self.segment_length: int | None = None if pretrain else self.net.tbptt_length
        self.history = History(self.state.iteration)
        self.history.expected_epochs, self.history.expected_steps = self.epochs, self.max_steps
        self._ending: tuple[EpochEnd, History] | None = None
        self._validated_steps, self._next_running = 0, 0.0
        self._tracker = tracker if tracker and tracker.is_needed else None
        self.observed: ObservationBuffer | None = None
        if self._tracker:
            self.observed = ObservationBuffer(self._tracker.watched, self.state.backend.dtype, self._track)

    @property
    def is_over(self) -> bool:
        return self.history.stopped or (self.max_steps is not None and len(self.history.scores) == self.max_steps)

    # Going on

    def take_up(self, items: int | None, data: Callable[[], str], order: str = "") -> None:
        """Keep the network's position if it is one in this very pass, and else start the epoch afresh.

        Args:
            items: What a position counts up to, or None if a pass can only start from its beginning.
            data: The data's fingerprint. It is taken only for a run that is saved, cut short or taken up.
            order: With the seed and the epoch, what decides the order of the items.
        """
        state, history, (done, total) = self.state, self.history, self.state.position
        self._data, self._order = cache(data), order
        self._validation_data = cache(self.validate.fingerprint) if self.validate else str
        is_nested = callable(state.bookmark)  # a callback trains the network in the middle of another run
        kept = Bookmark.from_bytes(b"" if callable(state.bookmark) else state.bookmark)
        self._resumed = kept if self.callbacks and kept.run_key and kept.run_key == self._run_key() else Bookmark()
        # Files of format version 1 know their data by its size alone.
        if not is_nested and total == items and (not kept.epoch_key or kept.epoch_key == self._epoch_key()):
            history._score_sum, history._score_rows = kept.score_sum, kept.score_rows
            if self._tracker:
                self._tracker.restore(kept.metrics)
        else:
            self._start_pass()
        if not is_nested and done == total > 0:  # saved between an epoch's last step and its end
            if self._resumed.run_key:
                self._resumed.epoch_end = EpochEnd(list(self._keyed()), history.running_score, None, self._metrics())
            state.epoch += 1
            self._start_pass()

    def move_to(self, done: int, items: int) -> None:
        self.state.position, self.state.bookmark = (done, items), self._bookmark

    def _start_pass(self) -> None:
        self.state.position, self.history._score_sum, self.history._score_rows = (0, 0), 0.0, 0.0
        self.state.unfinished_batch = None
        if self._tracker and self.observed:
            self.observed.clear()
            self._tracker.reset()
            self.history.running_metrics = {}

    def _keyed(self) -> dict[str, Callback]:
        """In a resumed run, a callback stands for the one of the same class and rank in that class."""
        ranks: Counter[str] = Counter()
        keyed = {}
        for callback in self.callbacks:
            ranks[name := type(callback).__name__] += 1
            keyed[f"{name} {ranks[name]}"] = callback
        return keyed

    def _epoch_key(self) -> str:
        return f"{self._data()} {self._order} {self.pretrain} {self.state.seed} {self.state.epoch}"

    def _run_key(self) -> str:
        """Other data, other weights or another learning rate make a new run, for which old scores mean nothing."""
        net, rules = self.net, [block.updater for block in self.net.updater.blocks]
        rates = np.unique([rule.rate_at(net.iteration, net.epoch) for rule in rules if rule.has_learning_rate])
        weights = fingerprint(values.astype(np.float32, copy=False) for values in (net.to_numpy(net.params), rates))
        return f"{self._data()} {self._validation_data()} {self.pretrain} {net.iteration} {weights}"

    def _bookmark(self, *, with_callbacks: bool = True) -> bytes:
        mark, history = Bookmark(), self.history
        if self.state.position[1]:
            mark.epoch_key, mark.score_sum, mark.score_rows = self._epoch_key(), history._score_sum, history._score_rows
            if self._tracker and self.observed:
                self.observed.flush()
                mark.metrics = self._tracker.state()
        if with_callbacks:
            states = {key: callback.on_save(self.net, history) for key, callback in self._keyed().items()}
            mark.callbacks = {key: state for key, state in states.items() if state is not None}
            if self._ending and self._ending[0].waiting:
                mark.epoch_end, metrics = self._ending[0], self._ending[1].metrics
                last = {name: values[-1] for name, values in metrics.items() if len(values)}
                mark.epoch_end.metrics = {name: float(value) for name, value in last.items() if isinstance(value, Real)}
            if mark.callbacks or mark.epoch_end:
                mark.run_key = self._run_key()
        return mark.to_bytes()

    def _resume(self) -> None:
        keyed, kept, history = self._keyed(), self._resumed, self.history
        for key, callback in keyed.items():
            if key in kept.callbacks:
                callback.on_resume(self.net, history, kept.callbacks[key])
        if (end := kept.epoch_end) and (waiting := [key for key in keyed if key in end.waiting]):
            past = History(self.state.iteration - 1)  # that epoch is not one of this call's
            past.add_scores((end.score,))
            past.epoch_scores.append(end.score)
            past.metrics = {name: [] for name in history.metrics} | {name: [v] for name, v in end.metrics.items()}
            self._ending = EpochEnd(waiting, end.score, end.validation), past
            self._end_epoch()
            history.stopped |= past.stopped

    # The loop

    def count_scores(self, total: float, rows: float, updates: int, examples: float) -> None:
        """Add some updates to the epoch's score: the mean loss of a whole example, plus the penalty.

        Args:
            total: The sum of their scores, each times the rows of its batch.
            rows: The sum of those rows.
            examples: What they amount to: less than `rows` if the updates are for segments of sequences.
        """
        step_score = total / rows
        if examples != rows or not self.state.minibatch:
            penalty = self.engine.penalty()
            total = (total - penalty * rows) * (1 if self.state.minibatch else updates / rows) + penalty * examples
        self.history._add_to_epoch(total, examples, step_score, updates)

    def count_examples(self, total: float, examples: int, step_scores: np.ndarray) -> None:
        """`count_scores`, for a `total` that is on the epoch's scale already."""
        self.history._add_to_epoch(total, examples, float(step_scores.mean()), len(step_scores))

    def _track(self, seen: Observations, examples: float) -> None:
        assert self._tracker
        self._tracker.add(seen, examples)
        if self.callbacks and time.monotonic() > self._next_running:  # nobody else could read them
            self.history.running_metrics = self._tracker.figures(quick=True)
            self._next_running = time.monotonic() + _SECONDS_PER_READING

    def _metrics(self) -> dict[str, float]:
        """Those of the epoch's updates so far."""
        if not (self._tracker and self.observed):
            return {}
        self.observed.flush()
        return self._tracker.figures()

    def _validated(self, history: History) -> float:
        """The validation score. Its metrics go into the history."""
        assert self.validate
        score = self.validate.score()
        _append(history, {f"validation_{name}": value for name, value in self.validate.metrics().items()})
        return score

    def run_epochs(self, one_pass: Callable[[], bool]) -> History:
        """Call `one_pass`, which says whether it finished its pass, and keep the books and the callbacks around it."""
        net, history = self.net, self.history
        for callback in self.callbacks:
            callback.on_fit_begin(net, history)
        with ExitStack() as endings:  # in reverse, and each even if another fails
            for callback in reversed(self.callbacks):
                endings.callback(self._tell, callback.on_fit_end, history)
            endings.callback(self._leave)
            for callback in reversed(self.callbacks):
                endings.callback(callback.on_stop, net, history)
            endings.callback(self._count_finished_pass)
            self.state.bookmark = self._bookmark
            self._resume()
            while len(history.epoch_scores) != self.epochs and not self.is_over and one_pass():
                self._count_epoch()
                self._end_epoch()
            if self.validate and len(history.scores) > self._validated_steps:
                history.validation_scores.append(self._validated(history))
        return history

    def _count_epoch(self) -> None:
        metrics = self._metrics()
        ending = EpochEnd(list(self._keyed()), score := self.history.running_score), self.history
        self.state.epoch, self.state.position, self._ending = self.state.epoch + 1, (0, 0), ending
        self.history.epoch_scores.append(score)
        _append(self.history, metrics)
        self._start_pass()

    def _count_finished_pass(self) -> None:
        """Ctrl-C may come between the last step of an epoch and its end."""
        if self.state.position[0] == self.state.position[1] > 0:
            self._count_epoch()

    def _end_epoch(self) -> None:
        assert self._ending
        (end, history), keyed = self._ending, self._keyed()
        if self.validate:
            end.validation = self._validated(history) if end.validation is None else end.validation
            history.validation_scores.append(end.validation)
            self._validated_steps = len(self.history.scores)
        while end.waiting:
            self.state.bookmark, key = self._bookmark, end.waiting.pop(0)
            try:
                self._tell(keyed[key].on_epoch_end, history)
            except BaseException:
                end.waiting.insert(0, key)
                raise
        self._ending = None

    def _tell(self, event: Callable[[Any, History], None], history: History) -> None:
        event(self.net, history)
        if history._has_new_best:
            history._has_new_best = False
            for callback in self.callbacks:
                callback.on_best(self.net, history)

    def _leave(self) -> None:
        """The network keeps its place in the epoch. A later `fit` on it is a new run for the callbacks."""
        self.state.bookmark = b""
        try:
            self.state.bookmark = self._bookmark(with_callbacks=False)
        except BaseException:  # a second Ctrl-C
            self.state.position = (0, 0)
            raise

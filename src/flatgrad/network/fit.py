"""The fit loop. It hands the backend as many steps at a time as fit between two looks at the outside world."""

import copy
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from operator import length_hint
from typing import Any

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.core.program import Feed
from flatgrad.data import blocks
from flatgrad.data.batching import Batch
from flatgrad.data.fingerprints import fingerprint, fingerprint_of_batches, is_repeatable
from flatgrad.data.rows import rows_of, take
from flatgrad.errors import DataError, FlatgradWarning
from flatgrad.layers.context import CarriedState
from flatgrad.metrics.tracking import MetricTracker
from flatgrad.network import segmenting
from flatgrad.network.callback import Callback
from flatgrad.network.epochs import EpochLoop, Validation
from flatgrad.network.history import History
from flatgrad.network.interrupts import DeferredInterrupts
from flatgrad.network.passes import NO_BATCHES, EndlessBatches, RowOrder, one_pass
from flatgrad.network.records import HasEngine
from flatgrad.runtime.segments import cut_in_time
from flatgrad.runtime.statistics import last_batch, values_per_row
from flatgrad.runtime.stretches import BlockReader, stretches
from flatgrad.runtime.training_step import training_error
from flatgrad.runtime.updater import BAD_GRADIENT
from flatgrad.runtime.validation import BatchLayout, Examples, count_rows, layout_of


class Trainer(EpochLoop):
    """Makes the updates on this machine. With `steps_per_epoch`, an epoch is so many batches of pass after pass."""

    def __init__(
        self,
        net: HasEngine,
        epochs: int | None,
        max_steps: int | None,
        callbacks: Iterable[Callback],
        *,
        validate: Validation | None = None,
        pretrain: str | None = None,
        by_weight: bool = False,
        tracker: MetricTracker | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__(net, epochs, max_steps, callbacks, validate=validate, pretrain=pretrain, tracker=tracker)
        self.by_weight, self._fast_path = by_weight, net.fast_path
        self.steps_per_epoch = 0 if steps_per_epoch is None else check_count("steps_per_epoch", steps_per_epoch)

    def fit_data(
        self,
        data: Batch,
        prepare: Callable[[Batch], Examples],
        batch_size: int,
        shuffle: bool,
        *,
        copies: bool = False,
        only: np.ndarray | None = None,
    ) -> History:
        """Train on a user's arrays, or on `only` some of their rows.

        Bulky ones are prepared block by block; with `copies`, all large ones are.
        """
        size = blocks.block_rows(data, self.state.backend.dtype, is_copied=copies)
        if size is None:
            return self.fit_arrays(prepare(data), batch_size, shuffle, only)
        data = blocks.indexable(data)
        for checked in blocks.in_blocks(data, size, prepare):  # a fault is found before anything is trained
            per_row = self._values_per_row(checked)

        def block(order: np.ndarray, least: int) -> tuple[Examples, dict[str, Any], np.ndarray]:
            chosen = order[: max(size // least, 1) * least]
            examples = prepare(take(data, chosen))
            return examples, self._resident(examples), np.arange(len(chosen))

        identify = partial(fingerprint_of_batches, [data])
        rows = np.arange(rows_of(data)) if only is None else only
        return self._fit_rows(rows, block, identify, per_row, batch_size, shuffle)

    def fit_arrays(self, examples: Examples, batch_size: int, shuffle: bool, only: np.ndarray | None = None) -> History:
        rows, resident = count_rows(examples), self._resident(examples)
        if any(len(array) != rows for array in examples.values()):
            raise DataError("Arrays with different numbers of rows cannot be cut into batches. Pass a list of batches.")
        per_row = self._values_per_row(examples)
        identify = partial(fingerprint, examples.values())
        return self._fit_rows(
            np.arange(rows) if only is None else only,
            lambda order, _: (examples, resident, order),
            identify,
            per_row,
            batch_size,
            shuffle,
        )

    def _resident(self, examples: Examples) -> dict[str, Any]:
        return {port: self.state.backend.vector(array) for port, array in examples.items()}

    def _values_per_row(self, examples: Examples) -> float:
        return np.inf if self.pretrain else values_per_row(self.state.graph, self.engine.validator.shapes(examples))

    def _fit_rows(
        self,
        rows: np.ndarray,
        block: BlockReader,
        identify: Callable[[], str],
        per_row: float,
        batch_size: int,
        shuffle: bool,
    ) -> History:
        batch_size = check_count("batch_size", batch_size)
        if self.steps_per_epoch:
            batch_size = min(batch_size, len(rows))
        order = RowOrder(rows, self.steps_per_epoch * batch_size or len(rows), shuffle)
        kind = "shuffled rows" if shuffle else "rows"
        self.take_up(order.length, identify, f"{kind} of {len(rows)}" if self.steps_per_epoch else kind)
        last = last_batch(order.length, batch_size, per_row)
        self._expect((order.length - last) // batch_size + bool(last), self.state.position[0] // batch_size)
        return self.run_epochs(lambda: self._pass_over_arrays(order, block, per_row, batch_size))

    def _expect(self, steps_per_epoch: int, done: int) -> None:
        if self.epochs is not None and not self.segment_length:
            steps = max(self.epochs * steps_per_epoch - done, 0)
            self.history.expected_steps = steps if self.max_steps is None else min(steps, self.max_steps)

    def fit_batches(
        self, batches: Iterable[Any], prepare: Callable[[Any], Examples], *, are_plain: bool = False
    ) -> History:
        """Batches `are_plain` if `prepare` only checks them."""
        state, steps, is_generator = self.state, self.steps_per_epoch, isinstance(batches, Iterator)
        if is_generator and not steps:
            if (self.epochs or 1) > 1:
                raise DataError(
                    f"A generator can be read only once, but epochs is {self.epochs}. Give steps_per_epoch, "
                    "or pass a list of batches or an object whose __iter__ starts over."
                )
            self.epochs, self.history.is_single_pass = 1 if self.epochs is None else self.epochs, True
        count = steps or (length_hint(batches) if is_repeatable(batches) else None)
        if not state.bookmark:  # then any position counts rows
            state.position = (0, 0)
        # Nothing tells one generator from another, so only shared validation data makes two runs' scores comparable.
        is_unknown = is_generator and not self.validate
        identify = secrets.token_hex if is_unknown else partial(fingerprint_of_batches, batches)
        self.take_up(count, identify, "endless batches" if steps else "batches")
        if isinstance(batches, Iterator) and self.segment_length and not steps:
            return self.run_epochs(lambda: self._pass_over_stream(batches, prepare))
        if not steps:
            last = None if is_generator else length_hint(batches)
            return self.run_epochs(
                lambda: self._pass_over_batches(
                    partial(one_pass, batches, state.epoch), count, last, prepare, are_plain
                )
            )
        if not is_repeatable(batches):  # the batch that was cut short will not come again
            state.unfinished_batch = None
        endless = EndlessBatches(batches)

        def rest_of_epoch(done: int) -> Iterator[Any]:
            return endless.between(state.epoch * steps + done, (state.epoch + 1) * steps)

        self._expect(steps, state.position[0])
        return self.run_epochs(lambda: self._pass_over_batches(rest_of_epoch, steps, steps, prepare, are_plain))

    def _pass_over_arrays(self, row_order: RowOrder, block: BlockReader, per_row: float, batch_size: int) -> bool:
        """Go on from the network's position. Returns whether the pass was finished."""
        order, rows = row_order.of_epoch(self.state.seed, self.state.epoch), row_order.length
        done = self.state.position[0]  # counted here, as a callback may train the same network on other data
        for stretch in stretches(order[done:], block, batch_size, per_row):
            examples, _, places, size = stretch
            first = 0
            while first < len(places):
                if self.is_over:
                    return False
                self.move_to(done, rows)
                if self.segment_length:
                    used = size * self.train_batch(
                        take(examples, places[first : first + size]), then=(done + size, rows)
                    )
                else:
                    steps = (len(places) - first) // size
                    used = size * self._train(stretch.layout, stretch.feeds(first), steps, total_rows=rows)
                done, first = done + used, first + used
        return True

    def _pass_over_batches(
        self,
        read_from: Callable[[int], Iterable[Any]],
        count: int | None,
        last: int | None,
        prepare: Callable[[Any], Examples],
        are_plain: bool,
    ) -> bool:
        """With a `count`, go on from the network's position. Returns whether the pass was finished.

        Args:
            last: The number of the epoch's last batch, if that is known without reading on.
        """
        done, may_cut_short = self.state.position[0], are_plain and not (self.by_weight or self.segment_length)
        for item in read_from(done):
            then = (done + 1, count) if count else (0, 0)
            self.move_to(done if count else 0, count or 0)
            is_listed = may_cut_short and type(item) in (tuple, list, Batch) and 2 <= len(item) <= len(Batch._fields)
            is_done = is_listed and self._train_unchecked(item, then)
            if not (is_done or self.train_batch(prepare(item), then if count else None)):
                return False
            done += 1
            if self.is_over:  # reading on would take a batch from the caller's generator
                return done == last
        if not (done or (self.steps_per_epoch and self.history.epoch_scores)):
            raise DataError(NO_BATCHES)
        if done < self.steps_per_epoch:
            self.history.stop()
            warnings.warn(
                f"The generator ended after {done} of the {self.steps_per_epoch} batches of epoch "
                f"{len(self.history.epoch_scores) + 1}, so fit stops there.",
                FlatgradWarning,
                stacklevel=6,
            )
        return done > 0

    def _train_unchecked(self, item: Sequence[Any], then: tuple[int, int]) -> bool:
        """The fast path to one update. Returns whether it could be taken."""
        state, before, x = self.state, self.state.iteration, item[0]
        try:
            score = self._fast_path.train(x, item[1], item[2:], self.observed)
        finally:  # Ctrl-C may come between the update and this
            if state.iteration != before:
                state.position = then
        if score is None:
            return False
        self.history.add_scores((score,))
        self.count_scores(score * len(x), len(x), 1, len(x))
        if self.observed:
            self.observed.keep(1, len(x))
        self._tell_of_steps()
        return True

    def _pass_over_stream(self, batches: Iterator[Any], prepare: Callable[[Any], Examples]) -> bool:
        """Truncated BPTT on a generator. It cannot give a batch again, so the network holds one that is unfinished."""
        state, held, self.state.held_batch = self.state, self.state.held_batch, None
        remaining: Iterator[Examples] = map(prepare, batches)
        if held and held[0] is batches:
            remaining, state.unfinished_batch = chain([held[1]], remaining), held[2]
        examples = None
        try:
            for examples in remaining:
                if not self.train_batch(examples, (0, 0)) or self.is_over:
                    return False
            if examples is None:
                raise DataError(NO_BATCHES)
            return True
        finally:
            place, state.unfinished_batch = state.unfinished_batch, None
            if place and examples:
                state.held_batch = batches, copy.deepcopy(examples), place

    def train_batch(self, examples: Examples, then: tuple[int, int] | None = None) -> bool:
        """Returns whether the batch was finished. One with a position for `then` is taken up where it was left."""
        parts, carried, rows, first = [examples], None, count_rows(examples), 0
        if length := self.segment_length:
            parts, carried = list(cut_in_time(examples, self.engine.validator, length)), self.engine.segment_state(rows)
            first = segmenting.resume(self.state, rows, length, carried) if then else 0

        def updated(count: int) -> None:
            if then and carried and count < len(parts):
                segmenting.remember(self.state, count, rows, length, carried)
            elif then:
                self.state.unfinished_batch, self.state.position = None, then

        for count, part in enumerate(parts[first:], first + 1):
            if self.is_over:
                return False
            feeds = {port: Feed(array) for port, array in self._resident(part).items()}
            self._train(layout_of(part), feeds, 1, carried=carried, parts=len(parts), updated=partial(updated, count))
        return True

    def _train(
        self,
        layout: BatchLayout,
        feeds: dict[str, Feed],
        steps: int,
        *,
        total_rows: int = 0,
        carried: CarriedState | None = None,
        parts: int = 1,
        updated: Callable[[], None] | None = None,
    ) -> int:
        """Make up to `steps` updates in one call of the backend, and tell the callbacks. Returns how many were made."""
        state, history, batch_size = self.state, self.history, layout[0][1][0]
        limits = [callback.step_interval - state.iteration % callback.step_interval for callback in self.steppers]
        if self.max_steps is not None:
            limits.append(self.max_steps - len(history.scores))
        with state.lock:
            watched = self.observed.watched if self.observed else None
            run = self.engine.training(
                layout, carried=carried, pretrain=self.pretrain, by_weight=self.by_weight, watched=watched
            )
            steps = min(steps, run.steps_per_call, *limits)
            scores = np.empty(steps, state.backend.dtype)
            feeds["score"] = Feed(scores)
            if self.observed:
                feeds |= {port: Feed(rows) for port, rows in self.observed.space(run.outputs, steps).items()}
            with DeferredInterrupts():
                done, guard = run(state, steps, feeds)
                failed_at = state.iteration + done
                done += guard is not None and guard.message == BAD_GRADIENT
                state.iteration += done
                if total_rows:
                    state.position = (state.position[0] + done * batch_size, total_rows)
                history.add_scores(scores[:done])
                if rows := batch_size * done:
                    self.count_scores(batch_size * float(scores[:done].sum(dtype=np.float64)), rows, done, rows / parts)
                    if self.observed:
                        self.observed.keep(done, rows / parts)
                if updated and done:
                    updated()
        if guard:
            raise training_error(guard, failed_at)
        self._tell_of_steps()
        return steps

    def _tell_of_steps(self) -> None:
        for callback in self.steppers:
            if self.state.iteration % callback.step_interval == 0:
                callback.on_step(self.net, self.history)
        for callback in self.callbacks:
            callback.on_progress(self.net, self.history)

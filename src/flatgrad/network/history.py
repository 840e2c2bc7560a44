"""The scores of a `fit`, as numbers, as a chart and as HTML."""

from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType

import numpy as np

from flatgrad.display.charts import Series, averaged, chart, draw_lines
from flatgrad.display.tables import html_table
from flatgrad.errors import MissingExtraError


class History:
    """What one call of `fit` has done so far.

    Attributes:
        epoch_scores: For each finished epoch, the mean loss of a whole example, plus the regularization terms.
        validation_scores: The same on the validation data: after each epoch, and if `fit` stops within one, there.
        metrics: Further series by name, with a figure per epoch: `fit`'s metrics and, with several outputs, the loss
            of each, also after "validation_". Callbacks may add to them.
        running_metrics: Those of the unfinished epoch so far, as of a tenth of a second ago.
        first_iteration: The network's iteration count when `fit` began.
        expected_steps, expected_epochs: How many are planned, where that is known.
        is_single_pass: Whether the data is a generator, which makes one epoch at most.
        stopped: Whether `stop` was called.
    """

    is_single_pass = _has_new_best = False
    _score_sum = _score_rows = 0.0  # of the unfinished epoch
    _step_total = _rescaled_total = 0.0
    running_metrics: Mapping[str, float] = MappingProxyType({})

    def __init__(self, first_iteration: int = 0) -> None:
        self.first_iteration = first_iteration
        self.expected_steps: int | None = None
        self.expected_epochs: int | None = None
        self.epoch_scores: list[float] = []
        self.validation_scores: list[float] = []
        self.metrics: dict[str, list[float]] = {}
        self.stopped = False
        self._scores = np.empty(64)
        self._steps = 0

    def __repr__(self) -> str:
        last = f", last score {self.scores[-1]:.4g}" if self._steps else ""
        return f"<History: {self._steps} steps, {len(self.epoch_scores)} epochs{last}>"

    @property
    def scores(self) -> np.ndarray:
        """One per update: the batch's mean loss plus the regularization terms, before that update."""
        return self._scores[: self._steps]

    def add_scores(self, scores: np.ndarray | tuple[float, ...]) -> None:
        start, self._steps = self._steps, self._steps + len(scores)
        if self._steps > len(self._scores):
            self._scores = np.concatenate([self._scores[:start], np.empty(self._steps)])
        self._scores[start : self._steps] = scores

    @property
    def running_score(self) -> float:
        """The score of the unfinished epoch so far, or NaN before its first update."""
        return self._score_sum / self._score_rows if self._score_rows else np.nan

    @property
    def step_scale(self) -> float:
        """About what takes `scores` to the epochs' scale: 1, but for truncated BPTT and `minibatch=False`."""
        return self._rescaled_total / self._step_total if self._step_total else 1.0

    def _add_to_epoch(self, total: float, examples: float, step_score: float, updates: int) -> None:
        """`total` is the summed score of so many whole examples. Their updates had a mean score of `step_score`."""
        self._score_sum += total
        self._score_rows += examples
        self._step_total += updates * step_score
        self._rescaled_total += updates * total / examples

    def mark_best(self) -> None:
        """In `on_epoch_end` or `on_fit_end`, say that the weights are the best so far. `Checkpoint` saves them."""
        self._has_new_best = True

    def stop(self) -> None:
        """Ask `fit` to return before its next update."""
        self.stopped = True

    def _repr_html_(self) -> str:
        return _history_html(self)


def _score_series(history: History) -> Series:
    """The training and validation scores by epoch or, while there are too few epochs for a curve, by iteration."""
    if len(history.epoch_scores) < 2:
        return {"training": averaged(history.scores, history.first_iteration + 1)} if len(history.scores) else {}
    scores = {"training": history.epoch_scores, "validation": history.validation_scores}
    return {label: averaged(values) for label, values in scores.items() if values}


def history_chart(history: History) -> str:
    unit = "iteration" if len(history.epoch_scores) < 2 else "epoch"
    return chart(lambda axes: draw_lines(axes, _score_series(history), unit, "score"), width=7, height=2.6)


def _history_html(history: History) -> str:
    """The range of each series, under a chart if Matplotlib is installed."""
    if not len(history.scores):
        return "<p>No updates were made.</p>"
    picture = ""
    with suppress(MissingExtraError):
        picture = history_chart(history)
    training = history.epoch_scores or list(history.scores * history.step_scale)
    series = {"training": training, "validation": history.validation_scores}
    rows = [
        [name, *(f"{value:.4g}" for value in (values[0], min(values), max(values), values[-1]))]
        for name, values in (series | history.metrics).items()
        if values
    ]
    table = html_table([["Score", "First", "Lowest", "Highest", "Last"], *rows], range(1, 5))
    return f"<div>{picture}</div>{table}<p>{len(history.scores):,} steps, {len(history.epoch_scores):,} epochs</p>"

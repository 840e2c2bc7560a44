"""The metrics of an epoch of `fit`, from what its own steps or its validation have computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flatgrad.data.predictions import ClassScores
from flatgrad.errors import ConfigurationError, FormatError
from flatgrad.metrics.accumulators import Accumulator, accumulated, accumulator_for
from flatgrad.metrics.cases import Cases, cases_in
from flatgrad.metrics.choosing import TOP_N, Metric
from flatgrad.metrics.results import Classification, MultiLabel
from flatgrad.metrics.sums import log_losses, mean_auc, ranks
from flatgrad.runtime.normalizing import restored_labels
from flatgrad.runtime.observing import Observations
from flatgrad.runtime.validation import InputValidator

_MOST_SAVED_BYTES = 1 << 24


@dataclass(frozen=True)
class _Totals:
    """Replaced whole, so that Ctrl-C leaves it consistent. Accumulators and cases go by `_reading`.

    Attributes:
        losses: The sum for each head, over so many `examples`.
        means: By a metric's key, a weighted sum and the sum of the weights.
        cases: For the figures that no sum gives.
    """

    losses: np.ndarray
    examples: float = 0.0
    accumulators: dict[str, Accumulator] = field(default_factory=dict)
    means: dict[str, np.ndarray] = field(default_factory=dict)
    cases: dict[str, list[Cases]] = field(default_factory=dict)


def _reading(metric: Metric) -> str:
    return f"{metric.task} {metric.head}"


def _needs_cases(metric: Metric) -> bool:
    return callable(metric.figure) or metric.figure == "roc_auc"


class MetricTracker:
    """Adds up observations. With several heads, it also gives the mean loss of each.

    Args:
        normalize: Whether the labels went through the normalizer. Figures are in the units that they had before.
    """

    def __init__(self, validator: InputValidator, metrics: Sequence[Metric], normalize: bool) -> None:
        self._validator, self._metrics, self._normalize = validator, metrics, normalize
        self.watched = tuple(dict.fromkeys(metric.head for metric in metrics))
        self._thresholds = {head: ClassScores.of(validator.graph.wiring, head).threshold for head in self.watched}
        self.reset()

    @property
    def is_needed(self) -> bool:
        return bool(self.watched) or len(self._validator.graph.heads) > 1

    def reset(self) -> None:
        self._totals = _Totals(np.zeros(len(self._validator.graph.heads)))

    def add(self, seen: Observations, examples: float) -> None:
        old, tables = self._totals, {head: self._cases(head, seen) for head in self.watched}
        accumulators, means, kept = {}, {}, {}
        for metric in self._metrics:
            cases, threshold = tables[metric.head].for_task(metric.task), self._thresholds[metric.head]
            if not len(cases.labels):
                continue
            reading = _reading(metric)
            if _needs_cases(metric):  # copies, as the observations may lie in far larger arrays
                kept[reading] = [*old.cases.get(reading, ()), Cases(*map(np.array, cases))]
            elif (values := _per_case(str(metric.figure), cases, threshold)) is not None:
                sums = np.array([(values * cases.weights).sum(), cases.weights.sum()])
                means[metric.key] = sums + old.means.get(metric.key, 0)
            elif reading not in accumulators:
                new: Any = accumulated(metric.task, cases, threshold)
                accumulators[reading] = old.accumulators[reading] + new if reading in old.accumulators else new
        losses = old.losses + seen["losses"].sum(0, dtype=np.float64)
        self._totals = _Totals(
            losses, old.examples + examples, old.accumulators | accumulators, old.means | means, old.cases | kept
        )

    def _cases(self, head: str, seen: Observations) -> Cases:
        if self._normalize:
            ports = [port for port in ("output/" + head, "y/" + head) if port in seen]
            seen = seen | {port: restored_labels(seen[port], head, self._validator) for port in ports}
        return cases_in(self._validator, head, seen, seen["output/" + head], seen.get("arrived/" + head))

    def figures(self, *, quick: bool = False) -> dict[str, float]:
        """By key, with NaN for what the data leaves undefined. The `quick` ones are those that sums give."""
        totals, heads, found = self._totals, self._validator.graph.heads, {}
        if len(heads) > 1:
            means = totals.losses / (totals.examples or math.nan)
            found = {f"{head}_loss": float(loss) for head, loss in zip(heads, means, strict=True)}
        summed = {reading: accumulator.figures() for reading, accumulator in totals.accumulators.items()}
        for metric in self._metrics:
            if metric.key in totals.means:
                found[metric.key] = float(np.divide(*totals.means[metric.key]))
            elif not _needs_cases(metric):
                found[metric.key] = float(summed.get(_reading(metric), {}).get(str(metric.figure), math.nan))
            elif not quick:
                parts = totals.cases.get(_reading(metric))
                found[metric.key] = self._of_cases(metric, Cases.joined(parts)) if parts else math.nan
        return found

    def _of_cases(self, metric: Metric, cases: Cases) -> float:
        (labels, outputs, _), weights, threshold = cases, cases.unequal_weights, self._thresholds[metric.head]
        if metric.task == MultiLabel.task:
            labels = labels > threshold
        elif metric.task == Classification.task:
            labels, scores = cases.as_classes(threshold)
        if not callable(metric.figure):
            if metric.task == Classification.task:
                labels, outputs = labels[:, None] == np.arange(scores.shape[1]), scores
            return math.nan if (area := mean_auc(labels, outputs, weights)) is None else area
        labels, outputs = (array[:, 0] if array.shape[1:] == (1,) else array for array in (labels, outputs))
        try:
            result = metric.figure(labels, outputs, **({} if weights is None else {"sample_weight": weights}))
        except Exception as error:
            error.add_note(
                f"The metric {metric.key!r} got labels of shape {labels.shape} and the outputs, of shape "
                f"{outputs.shape}{'' if weights is None else ', with sample_weight='}. If it wants predicted classes, "
                "give it outputs.argmax(1)."
            )
            raise
        try:
            return float(result)
        except (TypeError, ValueError):
            raise ConfigurationError(
                f"The metric {metric.key!r} must give a number, but gave {result!r:.60}."
            ) from None

    def state(self) -> dict[str, Any]:
        """JSON values and arrays, from which `restore` goes on. Cases that would bloat a checkpoint are left out."""
        totals = self._totals
        size = sum(array.nbytes for parts in totals.cases.values() for cases in parts for array in cases)
        cases = totals.cases if size <= _MOST_SAVED_BYTES else {}
        return {
            "keys": [metric.key for metric in self._metrics],
            "losses": totals.losses,
            "examples": totals.examples,
            "accumulators": {reading: each.to_values() for reading, each in totals.accumulators.items()},
            "means": totals.means,
            "cases": {reading: list(Cases.joined(parts)) for reading, parts in cases.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        """A state of other metrics is passed over, and the figures are then those of the epoch's remainder."""
        if state.get("keys") != [metric.key for metric in self._metrics]:
            return
        nodes = self._validator.graph.nodes
        kinds = {_reading(each): accumulator_for(each.task, nodes[each.head].shape[0] or 0) for each in self._metrics}
        try:
            accumulators = {name: kinds[name].from_values(*values) for name, values in state["accumulators"].items()}
            cases = {reading: [Cases(*arrays)] for reading, arrays in state["cases"].items()}
            self._totals = _Totals(state["losses"], state["examples"], accumulators, state["means"], cases)
            self.figures(quick=True)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(f"The model's record of its unfinished epoch's metrics is damaged: {error!r}.") from None


def _per_case(figure: str, cases: Cases, threshold: float) -> np.ndarray | None:
    """Of a figure that is a mean over the cases, and that no accumulator has."""
    if top := TOP_N.fullmatch(figure):
        return ranks(*cases.as_classes(threshold)) < int(top[1])
    return log_losses(*cases.as_classes(threshold)) if figure == "log_loss" else None

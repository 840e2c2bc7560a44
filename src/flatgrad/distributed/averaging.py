"""What travels in a round: the model on its way out, and the workers' results, which are averaged on their way back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from flatgrad.distributed.message import ParameterVector
from flatgrad.network.network import Network
from flatgrad.updaters.ages import Clock


@dataclass(frozen=True)
class Snapshot:
    """A network's parameters and updater state as `ParameterVector` bytes, and the ages of that state."""

    params: bytes
    state: bytes
    clock: Clock | None = None

    @classmethod
    def of(cls, net: Network) -> Self:
        vectors = (net.to_numpy(vector) for vector in (net.params, net.updater.state))
        params, state = (ParameterVector(vector).to_bytes() for vector in vectors)
        return cls(params, state, net.updater.clock)

    def copy_into(self, net: Network) -> None:
        """A replica takes the iteration first, as setting that back would change the ages."""
        with net.engine.state.lock:
            net.params = ParameterVector.from_bytes(self.params).values
            net.updater.state = ParameterVector.from_bytes(self.state).values
            net.updater.clock = self.clock or net.updater.clock


@dataclass(frozen=True)
class Contribution:
    """The result of one worker's round, or the mean of several.

    Attributes:
        weight: Its weight in a mean: the number of examples, or of workers.
        examples: The number of examples behind it.
        total_score: The sum of their scores.
        step_scores, step_weights: For each update, the mean score and the weight of the workers that made it.
    """

    snapshot: Snapshot
    weight: int
    examples: int
    total_score: float
    step_scores: np.ndarray
    step_weights: np.ndarray


def average(contributions: Sequence[Contribution]) -> Contribution:
    """The weighted mean. Means of groups can be averaged again; the last bits depend on the order and the grouping."""
    if len(contributions) == 1:
        return contributions[0]
    weights = [part.weight for part in contributions]
    steps = max(len(part.step_scores) for part in contributions)
    step_totals, step_weights = np.zeros(steps), np.zeros(steps)
    for part in contributions:
        made = slice(len(part.step_scores))
        step_totals[made] += part.step_scores * part.step_weights
        step_weights[made] += part.step_weights
    return Contribution(
        Snapshot(
            _mean([part.snapshot.params for part in contributions], weights),
            _mean([part.snapshot.state for part in contributions], weights),
            contributions[0].snapshot.clock,
        ),
        weight=sum(weights),
        examples=sum(part.examples for part in contributions),
        total_score=sum(part.total_score for part in contributions),
        step_scores=step_totals / step_weights,
        step_weights=step_weights,
    )


def _mean(messages: Sequence[bytes], weights: Sequence[int]) -> bytes:
    """A running mean, so that a value on which all workers agree, such as a frozen one, keeps every bit."""
    mean, total = ParameterVector.from_bytes(messages[0]).values, weights[0]
    for message, weight in zip(messages[1:], weights[1:], strict=True):
        total += weight
        change = ParameterVector.from_bytes(message).values
        change -= mean
        change *= weight / total
        mean += change
    return ParameterVector(mean).to_bytes()

"""What travels in gradient sharing between the driver and the workers.

In a training segment, the workers train on their own for some seconds, across epochs. At each *mark*, where a callback
or validation is due, they note their state and go on. Where a segment ends has no effect on the result.
"""

from dataclasses import dataclass, field

import numpy as np

from flatgrad.distributed.averaging import Snapshot
from flatgrad.distributed.plan import WorkPlan
from flatgrad.errors import FlatgradError


@dataclass(frozen=True)
class TrainingSegment:
    """All that the workers need, beside their data and a network of the right structure.

    Attributes:
        local_states: With threshold encoding, a row per worker.
        epochs: The epochs that are left, of which the first has `done` items behind it.
        intervals: A mark is due when the iteration count passes a multiple of one of these, and after each epoch.
        seconds, marks: The training segment ends when it has taken so long, or made so many.
        is_watched: Whether anything looks at the states on the way. If not, all marks share the last one.
    """

    plan: WorkPlan
    snapshot: Snapshot
    local_states: np.ndarray | None
    iteration: int
    seed: int
    epochs: range
    done: int
    intervals: tuple[int, ...]
    seconds: float
    marks: int
    is_watched: bool


@dataclass(frozen=True)
class Mark:
    """The state that all workers have in common, and for each update since the last mark, a score, rows and bytes.

    Attributes:
        examples: Like `rows`, but 0 for the segments of a batch that follow its first.
    """

    snapshot: Snapshot
    done: int
    scores: np.ndarray
    rows: np.ndarray
    sent_bytes: np.ndarray
    examples: np.ndarray


@dataclass
class Report:
    """One worker's result.

    Attributes:
        marks: Those of worker 0 stand for all, so the others give none.
        local_states, thresholds: With threshold encoding, this worker's at each mark.
        error: What kept this worker from making the step after the last mark.
        seconds: The time spent in training.
    """

    marks: list[Mark] = field(default_factory=list)
    local_states: list[np.ndarray] = field(default_factory=list)
    thresholds: list[float] = field(default_factory=list)
    error: FlatgradError | None = None
    seconds: float = 0.0

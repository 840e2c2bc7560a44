"""What validation found out about a table model. It is saved with the model, for the report."""

from typing import Literal

import msgspec

from flatgrad.network.records import HasEngine, Record

Figures = dict[str, float | None]


class Effect(msgspec.Struct, frozen=True):
    """A column's partial dependence: the mean answer if every row had one of `values` there.

    Attributes:
        answers: For each class or target by name, a mean for each value.
    """

    kind: Literal["number", "date", "category"]
    values: list[float | str]
    answers: dict[str, list[float]]


class ValidationFindings(msgspec.Struct, frozen=True):
    """The model's figures on `rows` held-out rows, beside those of a `constant` guess.

    Attributes:
        importance: By column, how much shuffling it raises the loss, over a constant guess's loss. Largest first.
        calibration: For each tenth of the probabilities that were given, their mean and how often they came true.
        errors: For each target, the sizes of its errors in order: all, or evenly spaced ones.
        later_by: The column by which the held-out rows are the latest, or None if they are random.
        within: With `later_by`, the figures on random rows from within the training period.
    """

    figures: Figures = {}
    constant: Figures = {}
    rows: int = 0
    importance: dict[str, float] = {}
    recall: Figures = {}
    calibration: list[list[float]] = []
    errors: list[list[float]] = []
    effects: dict[str, Effect] = {}
    later_by: str | None = None
    within: Figures = {}


FINDINGS = Record("findings", ValidationFindings)


def is_ensemble(net: HasEngine) -> bool:
    """For those who need no more of its record, whose types take long to import."""
    return "ensemble" in net.engine.state.records

"""One minus a number or a schedule."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.updaters.schedules import FixedSchedule, MapSchedule, Schedule
from flatgrad.updaters.shifting import ShiftedSchedule


@dataclass(frozen=True)
class ComplementSchedule(Schedule):
    """1 - `base`: the probability of dropping, where DL4J schedules that of keeping."""

    base: Schedule

    def value_at(self, iteration: ArrayLike, epoch: ArrayLike = 0) -> np.ndarray:
        return 1 - self.base.value_at(iteration, epoch)


def complement(value: Any) -> Any:
    """1 - value, in decimal digits, so that 0.9 gives 0.1."""
    match value:
        case FixedSchedule():
            return replace(value, value=complement(value.value))
        case MapSchedule():
            return replace(value, values={count: complement(entry) for count, entry in dict(value.values).items()})
        case ShiftedSchedule():
            return replace(value, base=complement(value.base))
        case ComplementSchedule():
            return value.base
        case Schedule():
            return ComplementSchedule(value)
    return float(1 - Decimal(repr(float(value))))

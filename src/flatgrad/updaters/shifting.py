"""Schedules that began after their network did, such as one that was given for fine-tuning."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.core.checks import check_count
from flatgrad.updaters.schedules import FixedSchedule, Schedule

Described = TypeVar("Described")


@dataclass(frozen=True)
class ShiftedSchedule(Schedule):
    """`base`, counted from the network's `iteration` and `epoch` on."""

    base: Schedule
    iteration: int
    epoch: int = 0

    def __post_init__(self) -> None:
        for name in ("iteration", "epoch"):
            check_count(name, getattr(self, name), -(2**62))

    def value_at(self, iteration: ArrayLike, epoch: ArrayLike = 0) -> np.ndarray:
        return self.base.value_at(
            np.maximum(np.subtract(iteration, self.iteration), 0), np.maximum(np.subtract(epoch, self.epoch), 0)
        )


def map_schedules(description: Described, change: Callable[[Schedule], Schedule]) -> Described:
    """A layer, rule or setting with `change` applied to each of its schedules; itself, if none changes."""
    if isinstance(description, Schedule):
        return change(description)  # type: ignore[return-value]
    if not is_dataclass(description) or isinstance(description, type):
        return description
    old = {setting.name: getattr(description, setting.name) for setting in fields(description) if setting.init}
    new = {name: map_schedules(value, change) for name, value in old.items() if value is not None}
    changes = {name: value for name, value in new.items() if value is not old[name]}
    return replace(description, **changes) if changes else description


def starting_at(description: Described, iteration: int, epoch: int) -> Described:
    """With all its schedules at their beginning when a network has these counts."""
    return map_schedules(description, lambda schedule: _shifted(schedule, iteration, epoch))


def started_by(description: Described, iteration: int, epoch: int) -> Described:
    """With schedules that would begin after these counts beginning at them, as a network that starts over needs."""

    def change(schedule: Schedule) -> Schedule:
        if isinstance(schedule, ShiftedSchedule) and (schedule.iteration > iteration or schedule.epoch > epoch):
            return _shifted(schedule, min(schedule.iteration, iteration), min(schedule.epoch, epoch))
        return schedule

    return map_schedules(description, change)


def has_run_out(schedule: Schedule, iteration: int, epoch: int) -> bool:
    """Whether it has fallen to a millionth of what it once was, and does not rise with the next counts."""
    shares, ahead = np.linspace(0, 1, 100), np.arange(100)
    past = schedule.value_at(np.floor(shares * iteration), np.floor(shares * epoch))
    return bool(np.max(schedule.value_at(iteration + ahead, epoch + ahead)) < 1e-6 * np.max(past))


def _shifted(schedule: Schedule, iteration: int, epoch: int) -> Schedule:
    base = schedule.base if isinstance(schedule, ShiftedSchedule) else schedule
    if isinstance(base, FixedSchedule) or iteration == epoch == 0:
        return base
    return ShiftedSchedule(base, iteration, epoch, by=base.by)

"""The age of each parameter's updater state: the number of updates that it has seen, which bias correction needs.

Training counts nothing but the network's iteration, so the age of state that trains is kept as its distance from that.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from flatgrad.core.step_values import StepFormula, StepValues
from flatgrad.updaters.rules import Updater
from flatgrad.updaters.shifting import ShiftedSchedule, map_schedules


class Clock(NamedTuple):
    """By parameter key, the age less the iteration for those in `running`, and the age itself for the others."""

    offsets: Mapping[str, int]
    running: frozenset[str]

    @classmethod
    def showing(cls, ages: Mapping[str, int], running: frozenset[str], iteration: int) -> "Clock":
        return cls({key: age - iteration * (key in running) for key, age in ages.items()}, running)

    def ages(self, iteration: int) -> dict[str, int]:
        return {key: offset + iteration * (key in self.running) for key, offset in self.offsets.items()}


class Ages:
    """A clock, and what follows from it for programs.

    Attributes:
        cohorts: By key, a number that neighbours share if their ages have always been equal. They share a pass.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.cohorts = dict.fromkeys(keys, 0)
        self.clock = Clock(dict(self.cohorts), frozenset())
        self._tables: weakref.WeakSet[StepValues] = weakref.WeakSet()

    def set(self, clock: Clock, iteration: int) -> bool:
        """Returns whether a cohort has split, which outdates programs. Cohorts never merge, so that this stays rare."""
        before, self.clock = self.clock, clock
        if clock == before:
            return False
        ages = clock.ages(iteration)
        for table in self._tables:
            table.forget()
        cohorts, number, last = {}, -1, None
        for key, old in self.cohorts.items():
            this = old, ages[key]
            cohorts[key] = number = number + (this != last)
            last = this
        has_split, self.cohorts = cohorts != self.cohorts, cohorts
        return has_split

    def coefficients(self, rule: Updater, key: str, table: StepValues) -> StepFormula:
        """The rule's coefficients at a running parameter's age, with its schedules at the network's count."""
        self._tables.add(table)

        def formula(iteration: np.ndarray, epoch: int) -> tuple[np.ndarray, ...]:
            if not (offset := self.clock.offsets.get(key)):
                return rule.coefficients(iteration, epoch)
            by_age = map_schedules(rule, lambda schedule: ShiftedSchedule(schedule, offset))
            return by_age.coefficients(np.maximum(iteration + offset, 0), epoch)

        return formula

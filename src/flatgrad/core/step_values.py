"""Numbers that change from step to step. They are worked out ahead, so that many steps run without Python."""

from collections.abc import Callable, Hashable
from typing import Protocol, runtime_checkable

import numpy as np

from flatgrad.core.ops import Ops
from flatgrad.core.program import Load
from flatgrad.core.tensor import Storage, Tensor

StepFormula = Callable[[np.ndarray, int], tuple[np.ndarray, ...]]
"""From an array of iterations and the epoch to some values for each iteration."""

_SeededFormula = Callable[[np.ndarray, int, int], tuple[np.ndarray, ...]]

_LOOK_AHEAD = 256


@runtime_checkable
class Changing(Hashable, Protocol):
    """A setting that is a function of the counters."""

    def value_at(self, iteration: np.ndarray, epoch: int) -> np.ndarray: ...


def _random_key(iteration: np.ndarray, epoch: int, seed: int) -> tuple[np.ndarray, ...]:
    """Two 24-bit numbers per iteration, which any float type holds exactly, by SplitMix64's mixing function."""
    x = np.random.SeedSequence(seed % 2**64).generate_state(1, np.uint64) + iteration.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x >> np.uint64(40), x & np.uint64(2**24 - 1)


class StepValues:
    """The table of one program's changing numbers: a row per step, which the program loads as it starts.

    Attributes:
        width: The numbers in a row.
    """

    PORT = "step values"

    def __init__(self, ops: Ops) -> None:
        self._ops, self.width = ops, 0
        self._dtype = ops.backend.dtype
        self._row = Tensor.dense(Storage(0, self._dtype), (1, 0))
        self._formulas: dict[Hashable, tuple[_SeededFormula, Tensor]] = {}
        self._window: tuple[int, int, int, np.ndarray] | None = None

    def define(self, identity: Hashable, formula: StepFormula) -> Tensor:
        """This step's results of `formula`, as a vector. Equal identities share their columns."""
        return self._define(identity, lambda iteration, epoch, seed: formula(iteration, epoch))

    def _define(self, identity: Hashable, formula: _SeededFormula) -> Tensor:
        if identity not in self._formulas:
            start, width = self.width, len(formula(np.zeros(1, np.int64), 0, 0))
            self._row.storage.size = self.width = start + width
            self._formulas[identity] = formula, self._row.restride((width,), (1,), start)
        return self._formulas[identity][1]

    def scheduled(self, setting: Changing | float) -> Tensor | float:
        if not isinstance(setting, Changing):
            return setting
        return self.define(setting, lambda iteration, epoch: (setting.value_at(iteration, epoch),))[0]

    def random_key(self) -> Tensor:
        """The key of this step's random draws, a function of the seed and the iteration alone."""
        return self._define(_random_key, _random_key)

    def finish(self) -> None:
        """Put the load of the row in front of the recorded program."""
        if self.width:
            self._ops.instructions.insert(
                0, Load(Tensor.dense(self._row.storage, (1, self.width)), self.PORT, label="batch")
            )
        del self._ops

    def forget(self) -> None:
        """Drop the rows that were worked out ahead, as a formula gives other values now."""
        self._window = None

    def rows(self, steps: int, iteration: int, epoch: int, seed: int) -> np.ndarray:
        """The rows for `steps` steps from `iteration` on."""
        if self._window is not None:
            first, known_epoch, known_seed, rows = self._window
            if known_epoch == epoch and known_seed == seed and first <= iteration <= first + len(rows) - steps:
                return rows[iteration - first : iteration - first + steps]
        iterations = np.arange(iteration, iteration + max(steps, _LOOK_AHEAD))
        rows = np.empty((len(iterations), self.width), self._dtype)
        for formula, columns in self._formulas.values():
            for column, values in enumerate(formula(iterations, epoch, seed), columns.offset):
                rows[:, column] = values
        self._window = iteration, epoch, seed, rows
        return rows[:steps]

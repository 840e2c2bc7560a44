"""Values that change as training goes on, with DL4J's names and formulas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.core.checks import check_count, check_number, normalize_fields
from flatgrad.errors import ConfigurationError, look_up


@dataclass(frozen=True)
class Schedule:
    """A function of the count x of iterations or, with `by="epoch"`, of epochs. Both start at 0."""

    by: Literal["iteration", "epoch"] = field(default="iteration", kw_only=True)

    def __post_init__(self) -> None:
        normalize_fields(self, by=look_up("schedule type", self.by, {"iteration": "iteration", "epoch": "epoch"}))
        for setting in fields(self):
            if setting.type in ("float", "int") and isinstance(value := getattr(self, setting.name), str):
                check_number(f"{type(self).__name__}'s {setting.name}", value)

    def formula(self, x: np.ndarray) -> np.ndarray:
        """The values for an array of counts."""
        raise NotImplementedError

    def value_at(self, iteration: ArrayLike, epoch: ArrayLike = 0) -> np.ndarray:
        with np.errstate(over="ignore", under="ignore"):
            return self.formula(np.asarray(epoch if self.by == "epoch" else iteration, dtype=np.float64))


Scheduled: TypeAlias = float | Schedule


def value_at(setting: Scheduled, iteration: ArrayLike, epoch: ArrayLike) -> np.ndarray:
    return setting.value_at(iteration, epoch) if isinstance(setting, Schedule) else np.asarray(setting, np.float64)


def check_scheduled(name: str, setting: Scheduled, below: float = np.inf) -> Scheduled:
    """A schedule, or a number from 0 up."""
    return setting if isinstance(setting, Schedule) else check_number(name, setting, 0, below=below)


@dataclass(frozen=True)
class FixedSchedule(Schedule):
    """Always `value`."""

    value: float

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.full_like(x, self.value)


@dataclass(frozen=True)
class MapSchedule(Schedule):
    """The entry of `values` with the greatest key up to x, as in `{0: 0.1, 1000: 0.01}`. Kept as sorted pairs."""

    values: Mapping[int, float] | Sequence[tuple[int, float]]

    def __post_init__(self) -> None:
        super().__post_init__()
        entries = dict(self.values)
        if 0 not in entries:
            raise ConfigurationError(f"A MapSchedule needs a value for 0, but its keys are {list(entries)}.")
        pairs = ((check_count("A key", key, 0), check_number("A value", value)) for key, value in entries.items())
        normalize_fields(self, values=tuple(sorted(pairs)))

    def formula(self, x: np.ndarray) -> np.ndarray:
        keys, values = np.array(self.values).T
        return values[np.searchsorted(keys, x, side="right") - 1]


@dataclass(frozen=True)
class ExponentialSchedule(Schedule):
    """initial_value * gamma^x."""

    initial_value: float
    gamma: float

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.initial_value * self.gamma**x


@dataclass(frozen=True)
class InverseSchedule(Schedule):
    """initial_value / (1 + gamma x)^power."""

    initial_value: float
    gamma: float
    power: float

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.initial_value / (1 + self.gamma * x) ** self.power


@dataclass(frozen=True)
class PolySchedule(Schedule):
    """initial_value * (1 + x / max_iter)^power, and 0 from max_iter on. As in DL4J, it falls only if power < 0."""

    initial_value: float
    power: float
    max_iter: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_iter", self.max_iter)

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.where(x >= self.max_iter, 0, self.initial_value * (1 + x / self.max_iter) ** self.power)


@dataclass(frozen=True)
class SigmoidSchedule(Schedule):
    """initial_value / (1 + exp(-gamma (x - step_size))). It falls if gamma < 0."""

    initial_value: float
    gamma: float
    step_size: int

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.initial_value / (1 + np.exp(-self.gamma * (x - self.step_size)))


@dataclass(frozen=True)
class StepSchedule(Schedule):
    """initial_value * decay_rate^floor(x / step)."""

    initial_value: float
    decay_rate: float
    step: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_number("step", self.step, 0) == 0:
            raise ConfigurationError("The step of a StepSchedule must be above 0, but is 0.")

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.initial_value * self.decay_rate ** np.floor(x / self.step)


@dataclass(frozen=True)
class CycleSchedule(Schedule):
    """In each cycle: up from `initial_value` to `max_value`, down again, and a final exponential decay."""

    initial_value: float
    max_value: float
    cycle_length: int
    annealing_length: int
    annealing_decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("cycle_length", self.cycle_length, check_count("annealing_length", self.annealing_length, 0) + 2)

    @classmethod
    def peaking_at(
        cls, max_value: float, cycle_length: int, by: Literal["iteration", "epoch"] = "iteration"
    ) -> CycleSchedule:
        """DL4J's short form: start at a tenth of the peak, and anneal for a tenth of the cycle."""
        return cls(max_value / 10, max_value, cycle_length, (cycle_length + 5) // 10, by=by)

    @property
    def step_size(self) -> int:
        return (self.cycle_length - self.annealing_length) // 2

    @property
    def increment(self) -> float:
        return (self.max_value - self.initial_value) / self.step_size

    def formula(self, x: np.ndarray) -> np.ndarray:
        position = x % self.cycle_length
        triangle = self.max_value - self.increment * np.abs(position - self.step_size)
        annealed = self.initial_value * self.annealing_decay ** (self.annealing_length - self.cycle_length + position)
        return np.where(position < 2 * self.step_size, triangle, annealed)


@dataclass(frozen=True)
class RampSchedule(Schedule):
    """Warm-up: `base` times min(1, (count + 1) / iterations). With `by="epoch"` it counts epochs."""

    base: Scheduled
    iterations: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("iterations", self.iterations)

    def value_at(self, iteration: ArrayLike, epoch: ArrayLike = 0) -> np.ndarray:
        count = epoch if self.by == "epoch" else iteration
        return value_at(self.base, iteration, epoch) * np.minimum(1, np.add(count, 1) / self.iterations)


@dataclass(frozen=True)
class CosineSchedule(Schedule):
    """Half a cosine wave from `peak_value` down to `final_value` over `length` counts, and that value from then on.

    For `warmup` counts before that, it rises in a straight line from `warmup_value`.
    """

    peak_value: float
    length: int
    final_value: float = 0.0
    warmup: int = field(default=0, kw_only=True)
    warmup_value: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("length", self.length)
        check_count("warmup", self.warmup, 0)

    def formula(self, x: np.ndarray) -> np.ndarray:
        wave = (1 + np.cos(np.pi * np.minimum((x - self.warmup) / self.length, 1))) / 2
        rising = self.warmup_value + (self.peak_value - self.warmup_value) * x / max(self.warmup, 1)
        return np.where(x < self.warmup, rising, self.final_value + (self.peak_value - self.final_value) * wave)


@dataclass(frozen=True)
class PolynomialSchedule(Schedule):
    """From `initial_value` to `final_value` as (1 - x / length)^power. With `cycle`, the length grows by itself."""

    initial_value: float
    length: int
    final_value: float = 0.0
    power: float = 1.0
    cycle: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("length", self.length)

    def formula(self, x: np.ndarray) -> np.ndarray:
        length = self.length * np.maximum(np.ceil(x / self.length), 1) if self.cycle else self.length
        return self.final_value + (self.initial_value - self.final_value) * np.maximum(1 - x / length, 0) ** self.power


@dataclass(frozen=True)
class RestartSchedule(Schedule):
    """Half cosine waves from `peak_value` down to `final_value` (Loshchilov and Hutter, 2017).

    The first lasts `length` counts. Each other is `stretch` times as long as the last, and `decay` times as high.
    """

    peak_value: float
    length: int
    final_value: float = 0.0
    stretch: float = 2.0
    decay: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("length", self.length)
        check_number("stretch", self.stretch, 1)

    def formula(self, x: np.ndarray) -> np.ndarray:
        if self.stretch == 1:
            restarts, done = np.divmod(x / self.length, 1)
        else:
            grown = 1 + x / self.length * (self.stretch - 1)
            restarts = np.floor(np.log(grown) / np.log(self.stretch) + 1e-12)
            done = (grown / self.stretch**restarts - 1) / (self.stretch - 1)
        wave = self.decay**restarts * (1 + np.cos(np.pi * done)) / 2
        return self.final_value + (self.peak_value - self.final_value) * wave


@dataclass(frozen=True)
class InverseStepSchedule(StepSchedule):
    """initial_value / (1 + decay_rate * floor(x / step))."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.initial_value / (1 + self.decay_rate * np.floor(x / self.step))

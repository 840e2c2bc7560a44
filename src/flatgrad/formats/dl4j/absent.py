"""Placeholders for what only training needs, so that a model predicts without it.

That is a user's own class which was not supplied, or a part of an imported model which flatgrad lacks.
Each keeps what the file says of its class, for the next `save`, and refuses as soon as it is asked to compute.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NoReturn

from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.formats.classes import classes
from flatgrad.functions.initializers import Initializer
from flatgrad.functions.losses import Loss
from flatgrad.layers.noise import InputNoise, ParamNoise
from flatgrad.updaters.constraints import Constraint
from flatgrad.updaters.rules import Updater
from flatgrad.updaters.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class Absent:
    """`record` is the object as `flatgrad.json` holds it."""

    record: dict[str, Any] = field(hash=False)

    @property
    def class_name(self) -> str:
        return self.record["@custom"]

    @property
    def reason(self) -> str | None:
        """For a part that flatgrad lacks, what to tell whoever trains."""
        return self.record.get("@reason")

    def __repr__(self) -> str:
        return f"{self.class_name}({'not supported' if self.reason else 'not supplied'})"

    def refuse(self, *arguments: object, **options: object) -> NoReturn:
        if self.reason:
            raise UnsupportedError(self.reason)
        name, family = self.class_name, self.record["@family"].replace("_", " ")
        raise ConfigurationError(
            f"The {family} {name} is user-defined, and a model file holds only its name and settings. The model "
            f"predicts without it. For this, load the model with custom={{{name!r}: {name}}}, or replace the {family} "
            "with Transfer(net).configure(...).build()."
        )


@dataclass(frozen=True, repr=False)
class AbsentUpdater(Absent, Updater):
    """It has the slots of the real one, so that the updater state keeps its layout."""

    rule = coefficients = with_learning_rate = Absent.refuse
    has_learning_rate = True

    @property
    def slots(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self.record.get("@slots", ()))


@dataclass(frozen=True, repr=False)
class AbsentSchedule(Absent, Schedule):
    formula = Absent.refuse


@dataclass(frozen=True, repr=False)
class AbsentLoss(Absent, Loss):
    term = terms_and_slopes = apply = Absent.refuse
    label_width = Loss.label_width

    def __post_init__(self) -> None:
        """It has none of its base class's settings to check."""

    def __reduce__(self) -> tuple[Callable[..., Absent], tuple[object, ...]]:
        return absent_loss, (self.record,)


def absent_loss(record: dict[str, Any]) -> AbsentLoss:
    """It derives from the real one's "@base", which tells whether the outputs are logits or margins."""
    base = classes().get(str(record.get("@base")), Loss)
    return _derived_from(base if issubclass(base, Loss) else Loss)(record=record)  # type: ignore[arg-type]


@cache
def _derived_from(base: type) -> type[AbsentLoss]:
    return type(AbsentLoss.__name__, (AbsentLoss, base), {})


@dataclass(frozen=True, repr=False)
class AbsentInitializer(Absent, Initializer):
    draw = Absent.refuse


@dataclass(frozen=True, repr=False)
class AbsentConstraint(Absent, Constraint):
    constrained = Absent.refuse

    def applies_to(self, spec: object) -> bool:
        """Only the real one could tell."""
        return True


@dataclass(frozen=True, repr=False)
class AbsentInputNoise(Absent, InputNoise):
    draw = Absent.refuse


@dataclass(frozen=True, repr=False)
class AbsentParamNoise(Absent, ParamNoise):
    disturb = Absent.refuse


PLACEHOLDERS: dict[str, Callable[..., Absent]] = {
    "updater": AbsentUpdater,
    "schedule": AbsentSchedule,
    "loss": absent_loss,
    "initializer": AbsentInitializer,
    "constraint": AbsentConstraint,
    "dropout": AbsentInputNoise,
    "weight_noise": AbsentParamNoise,
}
"""By the names of `classes.FAMILIES`."""


def lacking(family: str, name: str, reason: str) -> Any:
    """A member of the family that refuses with `reason`."""
    record = {"@custom": name, "@family": family, "@reason": reason}
    return PLACEHOLDERS[family](record=record | {"@slots": []} if family == "updater" else record)


def hides_its_state(rule: Updater) -> bool:
    """Files from Java, and those of format version 1, do not list an updater's slots."""
    return isinstance(rule, Absent) and "@slots" not in rule.record


@dataclass(frozen=True)
class AbsentNormalizer:
    """A normalizer that only Java can read. Without it, raw features would give wrong answers."""

    data: bytes = field(repr=False)
    reason: str

    def refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise ConfigurationError(
            f"{self.reason} Load the model with normalizer= (on the command line, --normalizer), or scale the "
            "features yourself and pass normalize=False."
        )

    normalize_input = normalize_label = restore_label = refuse

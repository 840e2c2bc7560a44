"""The settings that say how a layer's parameters are updated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flatgrad.core.checks import check_number, normalize_fields
from flatgrad.core.params import Param, ParamSpec
from flatgrad.errors import ConfigurationError, look_up
from flatgrad.updaters.constraints import Constraint
from flatgrad.updaters.rules import NoOp, Sgd, Updater
from flatgrad.updaters.schedules import Scheduled, check_scheduled

GRADIENT_NORMALIZATIONS = (
    "none",
    "renormalize_l2_per_layer",
    "renormalize_l2_per_param_type",
    "clip_element_wise_absolute_value",
    "clip_l2_per_layer",
    "clip_l2_per_param_type",
    "clip_global_norm",
)


class Regularization(NamedTuple):
    """The coefficients that apply to one parameter."""

    l1: Scheduled = 0.0
    l2: Scheduled = 0.0
    weight_decay: Scheduled = 0.0
    decay_by_rate: bool = True
    as_in_keras: bool = False


@dataclass(frozen=True, kw_only=True)
class UpdateSettings:
    """A layer takes each of these from its network unless it has its own. None is unset; 0, "none" and () are off.

    Attributes:
        updater: The rule; `Sgd()` if unset everywhere.
        bias_updater: Another rule for biases.
        l1, l2: Added to the mean gradient of weights, before the rule.
        weight_decay: Added to the step of weights, after the rule.
        l1_bias, l2_bias, weight_decay_bias: The same for biases.
        decay_by_rate: Whether weight decay is multiplied by the learning rate, as in AdamW; it is if unset.
        gradient_normalization: One of `GRADIENT_NORMALIZATIONS`, applied to the mean gradient. "clip_global_norm"
            takes one norm over all the layers that have this mode.
        gradient_normalization_threshold: The limit of the clipping modes; 1 if unset.
        constraints: Applied in order after every update.
        param_penalties: For single parameters, `(key, l1, l2)` in place of the layer's.
        keras_updates: Update as Keras does. The gradient is normalized with l1 and l2 in it, and running statistics are
            not. Weight decay also reaches gains and shifts, and is no part of the score.
    """

    updater: Updater | None = None
    bias_updater: Updater | None = None
    l1: Scheduled | None = None
    l2: Scheduled | None = None
    weight_decay: Scheduled | None = None
    l1_bias: Scheduled | None = None
    l2_bias: Scheduled | None = None
    weight_decay_bias: Scheduled | None = None
    decay_by_rate: bool | None = None
    gradient_normalization: str | None = None
    gradient_normalization_threshold: float | None = None
    constraints: Sequence[Constraint] | None = None
    param_penalties: Sequence[tuple[str, float, float]] | None = None
    keras_updates: bool | None = None

    def __post_init__(self) -> None:
        for name in ("updater", "bias_updater"):
            if not isinstance(rule := getattr(self, name), Updater | None):
                raise ConfigurationError(f"{name} must be a rule such as Adam(1e-3), but is {rule!r}.")
        for name in ("l1", "l2", "weight_decay", "l1_bias", "l2_bias", "weight_decay_bias"):
            if (coefficient := getattr(self, name)) is not None:
                normalize_fields(self, **{name: check_scheduled(name, coefficient)})
        if self.gradient_normalization is not None:
            modes = {mode: mode for mode in GRADIENT_NORMALIZATIONS}
            normalize_fields(
                self, gradient_normalization=look_up("gradient_normalization", self.gradient_normalization, modes)
            )
        if self.gradient_normalization_threshold is not None:
            check_number("gradient_normalization_threshold", self.gradient_normalization_threshold, 0)
        if self.constraints is not None:
            constraints = tuple(self.constraints) if isinstance(self.constraints, Sequence) else (self.constraints,)
            if not all(isinstance(constraint, Constraint) for constraint in constraints):
                raise ConfigurationError(
                    f"constraints must be a list such as [MaxNorm(3)], but is {self.constraints!r}."
                )
            normalize_fields(self, constraints=constraints)
        if self.param_penalties is not None:
            if any(len(entry) != 3 for entry in self.param_penalties):
                raise ConfigurationError(f"param_penalties must list (key, l1, l2), but is {self.param_penalties!r}.")
            own = ((key, check_number("l1", l1, 0), check_number("l2", l2, 0)) for key, l1, l2 in self.param_penalties)
            normalize_fields(self, param_penalties=tuple(own))

    def rule_for(self, spec: ParamSpec) -> Updater:
        if spec.self_updating:
            return NoOp()
        return (self.bias_updater if spec.role == "bias" else None) or self.updater or Sgd()

    def regularization_for(self, spec: ParamSpec) -> Regularization:
        if spec.frozen or spec.self_updating:
            return Regularization()
        if spec.role == "bias":
            l1, l2, decay = self.l1_bias, self.l2_bias, self.weight_decay_bias
        elif spec.role == "weight":
            l1, l2, decay = self.l1, self.l2, self.weight_decay
        else:
            l1, l2, decay = None, None, self.weight_decay if self.keras_updates else None
        l1, l2 = next((entry[1:] for entry in self.param_penalties or () if entry[0] == spec.key), (l1, l2))
        by_rate, as_in_keras = not decay or self.decay_by_rate is not False, self.keras_updates and (l1 or l2 or decay)
        return Regularization(l1 or 0.0, l2 or 0.0, decay or 0.0, by_rate, bool(as_in_keras))


class ParamGroup(NamedTuple):
    """One layer as the updater sees it."""

    name: str
    settings: UpdateSettings
    params: tuple[Param, ...]

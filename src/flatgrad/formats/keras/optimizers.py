"""The optimizer that `compile` was given, with its schedule and its state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.errors import UnsupportedError
from flatgrad.formats.dl4j.absent import lacking
from flatgrad.formats.dl4j.schema import Json, get, located
from flatgrad.formats.keras.call_context import Import
from flatgrad.formats.keras.objects import KerasObject, keras_object
from flatgrad.updaters import keras_rules, rules, schedules
from flatgrad.updaters.rules import Updater
from flatgrad.updaters.schedules import Scheduled

_CLIPPING = {
    "clipvalue": "clip_element_wise_absolute_value",
    "clipnorm": "clip_l2_per_param_type",
    "global_clipnorm": "clip_global_norm",
}
_REFUSED = ("use_ema", "gradient_accumulation_steps", "adaptive_epsilon", "exclude_from_weight_decay")
_WITHOUT_EFFECT = "ema_momentum ema_overwrite_frequency loss_scale_factor jit_compile is_legacy_optimizer"
_COMMON = " ".join(("learning_rate lr decay weight_decay", *_CLIPPING, *_REFUSED, _WITHOUT_EFFECT))
_MOMENTS = f"beta_1 beta_2 epsilon {_COMMON}"

OPTIMIZER_KEYS = {
    "sgd": f"momentum nesterov {_COMMON}",
    **dict.fromkeys(("adam", "adamw"), f"amsgrad {_MOMENTS}"),
    **dict.fromkeys(("adamax", "lion", "lamb"), _MOMENTS),
    "nadam": f"schedule_decay {_MOMENTS}",
    "rmsprop": f"rho momentum centered epsilon {_COMMON}",
    "adagrad": f"initial_accumulator_value epsilon {_COMMON}",
    "adadelta": f"rho epsilon {_COMMON}",
}

SCHEDULE_KEYS = {
    **dict.fromkeys(("exponentialdecay", "inversetimedecay"), "initial_learning_rate decay_steps decay_rate staircase"),
    "piecewiseconstantdecay": "boundaries values",
    "polynomialdecay": "initial_learning_rate decay_steps end_learning_rate power cycle",
    "cosinedecay": "initial_learning_rate decay_steps alpha warmup_target warmup_steps",
    "cosinedecayrestarts": "initial_learning_rate first_decay_steps t_mul m_mul alpha",
}

_MOST_SCALARS = 6
"""In front of the slots are the iteration, the rate, and what a wrapper for mixed precision keeps."""


class Optimizer(NamedTuple):
    """Keras's optimizer in our terms.

    Attributes:
        settings: Options for the network, `updater` among them.
        start: The value of all state before the first step.
        is_interleaved: Whether Keras lists the first two slots weight by weight, and not one after the other.
    """

    name: str
    settings: Json
    start: float = 0.0
    is_interleaved: bool = False

    def refusing(self, why: str) -> "Optimizer":
        """With an updater that refuses to train."""
        reason = (
            f"The model predicts, but cannot train as with Keras's optimizer {self.name!r}. {why} To start afresh, "
            "give from_keras a rule, such as updater=flatgrad.Adam(1e-3)."
        )
        return Optimizer(self.name, self.settings | {"updater": lacking("updater", self.name, reason)})


def compiled_optimizer(file: Import) -> Optimizer:
    if not (stated := file.training.get("optimizer_config") or file.training.get("optimizer")):
        return Optimizer("none", {})
    given = keras_object(stated)
    if given.kind.startswith("lossscaleoptimizer"):  # it only guards 16-bit gradients
        given = keras_object(given.config["inner_optimizer"])
    config, settings = given.config, Json()
    is_legacy = file.release < (3,) and "use_ema" not in config
    try:
        given.require_known(OPTIMIZER_KEYS.get(given.kind))
        if decay := get(config, "weight_decay", float, 0):
            settings |= {"weight_decay": decay, "weight_decay_bias": decay, "keras_updates": True}
        if clips := [key for key in _CLIPPING if config.get(key)]:
            is_global = clips[0] == "clipnorm" and "name" not in config  # as Keras had it before TensorFlow 2
            mode = "clip_global_norm" if is_global else _CLIPPING[clips[0]]
            threshold = config[clips[0]]
            settings |= {"gradient_normalization": mode, "gradient_normalization_threshold": threshold}
            settings["keras_updates"] = True
        if refused := [key for key in _REFUSED if config.get(key)] or clips[1:]:
            raise UnsupportedError(f"Its {refused[0]} is not supported.")
        rule = _rule(given, is_legacy)
    except UnsupportedError as error:
        return Optimizer(given.name, settings).refusing(str(error))
    start = get(config, "initial_accumulator_value", float, 0.0)
    return Optimizer(given.name, settings | {"updater": rule}, start, not is_legacy and given.kind != "rmsprop")


def _rule(given: KerasObject, is_legacy: bool) -> Updater:
    kind, config = given.kind, given.config
    stated, epsilon = get(config, "learning_rate", Any, config.get("lr", 1e-3)), config.get("epsilon") or 1e-7
    rate = _schedule(keras_object(stated)) if isinstance(stated, dict | str) else float(stated)
    if (decay := config.get("decay")) and kind != "nadam":
        if isinstance(rate, schedules.Schedule):
            raise UnsupportedError("Its decay is not supported beside a schedule.")
        rate = schedules.InverseSchedule(rate, decay, 1)
    momentum, betas = config.get("momentum") or 0.0, (config.get("beta_1", 0.9), config.get("beta_2", 0.999))
    match kind:
        case "sgd" if momentum:
            return (rules.Nesterovs if config.get("nesterov") else rules.Momentum)(rate, momentum)
        case "sgd":
            return rules.Sgd(rate)
        case "adam" | "adamw":
            return (rules.AMSGrad if config.get("amsgrad") else rules.Adam)(rate, *betas, epsilon)
        case "adamax":
            return keras_rules.KerasAdaMax(rate, *betas, epsilon)
        case "nadam":
            slowing = get(config, "schedule_decay", float, config.get("decay", 0.004)) if is_legacy else 1.0
            return keras_rules.KerasNadam(rate, *betas, epsilon, slowing)
        case "lion":
            return keras_rules.Lion(rate, *betas)
        case "lamb" if config.get("weight_decay"):
            raise UnsupportedError("Its weight_decay comes before its norms, which is not supported.")
        case "lamb":
            return rules.Lamb(rate, *betas, epsilon)
        case "rmsprop" if is_legacy and not momentum:  # epsilon was outside the root, as it is in DL4J
            if config.get("centered"):
                raise UnsupportedError("In this release, centered is supported with momentum only.")
            return rules.RmsProp(rate, config.get("rho", 0.9), epsilon)
        case "rmsprop":
            centered = get(config, "centered", bool, False)
            return keras_rules.KerasRmsProp(rate, config.get("rho", 0.9), epsilon, momentum, centered)
        case "adagrad" if is_legacy:
            return rules.AdaGrad(rate, epsilon)
        case "adagrad":
            return keras_rules.KerasAdaGrad(rate, epsilon, config.get("initial_accumulator_value", 0.1))
    return keras_rules.KerasAdaDelta(rate, config.get("rho", 0.95), epsilon)


def _schedule(given: KerasObject) -> Scheduled:
    with located(f"Its schedule {given.name!r}"):
        given.require_known(SCHEDULE_KEYS.get(given.kind))
        own = given.config
        start, steps, decay = own.get("initial_learning_rate", 0), own.get("decay_steps", 1), own.get("decay_rate", 1)
        lengths = [own.get(key, 0) for key in ("decay_steps", "first_decay_steps", "warmup_steps")]
        if "decay_rate" not in own and (any(length % 1 for length in lengths) or own.get("t_mul", 1) < 1):
            raise UnsupportedError("It is supported with whole numbers of steps, and cycles that do not shrink.")
        length, first_length, warmup = map(int, lengths)
    match given.kind:
        case "exponentialdecay" if own.get("staircase"):
            return schedules.StepSchedule(start, decay, steps)
        case "exponentialdecay":
            return schedules.ExponentialSchedule(start, decay ** (1 / steps))
        case "inversetimedecay" if own.get("staircase"):
            return schedules.InverseStepSchedule(start, decay, steps)
        case "inversetimedecay":
            return schedules.InverseSchedule(start, decay / steps, 1)
        case "piecewiseconstantdecay":
            starts = [0, *(int(boundary) + 1 for boundary in own["boundaries"])]
            return schedules.MapSchedule(dict(zip(starts, own["values"], strict=True)))
        case "polynomialdecay":
            end, power = own["end_learning_rate"], own["power"]
            return schedules.PolynomialSchedule(start, length, end, power, cycle=get(own, "cycle", bool, False))
        case "cosinedecayrestarts":
            return schedules.RestartSchedule(start, first_length, start * own["alpha"], own["t_mul"], own["m_mul"])
    peak, warmup = (start, 0) if own.get("warmup_target") is None else (own["warmup_target"], warmup)
    return schedules.CosineSchedule(peak, length, peak * own.get("alpha", 0), warmup=warmup, warmup_value=start)


class OptimizerState(NamedTuple):
    """`slots` has, for each trained weight, its arrays in the order of the rule's slots. It is empty if fresh."""

    iteration: int = 0
    slots: Sequence[Sequence[np.ndarray]] = ()


def saved_state(
    optimizer: Optimizer, arrays: Sequence[np.ndarray], shapes: Sequence[tuple[int, ...]]
) -> OptimizerState | None:
    """Keras lists the state by position. None if it does not fit trained weights of these `shapes`."""
    count, weights = len(optimizer.settings["updater"].slots), range(len(shapes))
    iteration = int(arrays[0]) if arrays and not arrays[0].ndim else 0
    if not count or not (iteration or any(array.ndim for array in arrays)):
        return OptimizerState(iteration)
    together = min(count, 2) if optimizer.is_interleaved else 0
    order = [weight for weight in weights for _ in range(together)] + [*weights] * (count - together)
    for first in range(_MOST_SCALARS, -1, -1):
        slots, others = arrays[first : first + len(order)], [*arrays[:first], *arrays[first + len(order) :]]
        if [slot.shape for slot in slots] == [shapes[i] for i in order] and all(other.size == 1 for other in others):
            by_weight: list[list[np.ndarray]] = [[] for _ in weights]
            for weight, slot in zip(order, slots, strict=True):
                by_weight[weight].append(slot)
            return OptimizerState(iteration, by_weight)
    return None

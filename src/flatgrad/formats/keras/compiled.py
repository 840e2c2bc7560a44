"""What `compile` was given, and each layer's penalties and constraints."""

import math
import re
from dataclasses import replace
from typing import Any

from flatgrad.formats.dl4j.schema import Json, get
from flatgrad.formats.keras.call_context import CallContext, Import
from flatgrad.formats.keras.specs import decoded
from flatgrad.functions import losses
from flatgrad.functions.activations import Identity
from flatgrad.updaters import constraints, rules, schedules

_LOSSES: dict[str, Any] = {
    **dict.fromkeys(("meansquarederror", "mse"), losses.MSE),
    **dict.fromkeys(("meanabsoluteerror", "mae"), losses.MAE),
    **dict.fromkeys(("meanabsolutepercentageerror", "mape"), losses.MAPE),
    **dict.fromkeys(("meansquaredlogarithmicerror", "msle"), losses.MSLE),
    **dict.fromkeys(("categoricalcrossentropy", "sparsecategoricalcrossentropy"), losses.MCXENT),
    **dict.fromkeys(("binarycrossentropy", "bce"), losses.BinaryXENT),
    **dict.fromkeys(("kullbackleiblerdivergence", "kldivergence", "kld"), losses.KLD),
    **dict.fromkeys(("cosineproximity", "cosinesimilarity", "cosine"), losses.CosineProximity),
    **dict.fromkeys(("huber", "huberloss"), losses.Huber),
    **{
        "logcosh": losses.LogCosh,
        "poisson": losses.Poisson,
        "hinge": losses.Hinge,
        "squaredhinge": losses.SquaredHinge,
    },
}
_FROM_LOGITS: dict[Any, Any] = {losses.MCXENT: losses.LogitCrossEntropy, losses.BinaryXENT: losses.LogitBinaryXENT}
_MEANS_IN_KERAS = (losses.BinaryXENT, losses.LogitBinaryXENT, losses.Poisson)
"""Keras takes the mean over the outputs where we take the sum."""


def _described(given: Any) -> tuple[str, Json]:
    """The name and the settings of an object, in any of the forms that Keras has written."""
    if not isinstance(given, dict):
        return str(given), {}
    config = given.get("config", given)
    if isinstance(config, str):
        return config, {}
    return str(given.get("class_name") or get(config, "name", str, "")), decoded(config)


def _plain(name: str) -> str:
    return re.sub(".*>|_", "", name.lower())


def layer_settings(site: CallContext, prefix: str = "kernel") -> Json:
    config, settings, limits = site.spec.config, dict[str, Any](), []
    for key, value in config.items():
        part, _, role = key.rpartition("_")
        if not value or role not in ("regularizer", "constraint"):
            continue
        name, own = _described(value)
        if role == "regularizer" and part in (prefix, "bias", "depthwise") and own.keys() & {"l1", "l2"}:
            suffix = "_bias" * (part == "bias")  # Keras's penalty is l2 * w^2, and ours is half of that
            settings |= {
                "l1" + suffix: get(own, "l1", float, 0) or None,
                "l2" + suffix: 2 * get(own, "l2", float, 0) or None,
            }
        elif (
            role == "constraint"
            and (limit := _constraint(site, _plain(name), own, "b" if part == "bias" else "W"))
            and part in (prefix, "bias")
        ):
            limits.append(limit)
        elif value != config.get(f"{prefix}_{role}") or part in (prefix, "activity") or role == "constraint":
            site.file.notices.add(f"a {key} is left out")
    if (
        settings.keys() & {"l1", "l2"}
        and "cell/kernel" in site.spec.weights
        and not config.get("recurrent_regularizer")
    ):
        site.file.notices.add("a kernel_regularizer also acts on the recurrent weights")
    return settings | ({"constraints": limits} if limits else {})


def _constraint(site: CallContext, name: str, config: Json, key: str) -> Any:
    if name == "nonneg":
        return constraints.NonNegative(params=key)
    if site.spec.kind not in ("Dense", "Embedding") or config.get("axis", 0) != 0:
        return None
    where: Any = {"params": key, "axes": (0,) if key == "W" else (1,), "epsilon": 1e-7}
    if name == "maxnorm":
        return constraints.MaxNorm(get(config, "max_value", float, config.get("m", 2)), **where)
    if name == "minmaxnorm":
        return constraints.MinMaxNorm(*(get(config, k, float) for k in ("min_value", "max_value", "rate")), **where)
    return constraints.UnitNorm(**where) if name == "unitnorm" else None


def _for_output(given: Any, name: str, number: int) -> Any:
    if isinstance(given, dict) and "class_name" not in given:
        return given.get(name)
    return given[number] if isinstance(given, list) else given


def output_loss(file: Import, training: Json, name: str, number: int, activation: Any, shape: Any) -> Any:
    """An output's loss, scaled as in Keras. None if that output has none."""
    if "loss" not in training:
        return losses.usual_loss(activation)
    if (given := _for_output(decoded(training["loss"]), name, number)) is None:
        return None
    title, config = _described(given)
    kind = _LOSSES.get(_plain(_described(config["fn"])[0] if "fn" in config else title))
    if title in file.custom:
        return file.custom[title]
    if kind is None or config.get("label_smoothing"):
        file.notices.add(f"the loss {title!r} is not known with these settings, so give loss= or custom=")
        return losses.usual_loss(activation)
    if kind in _FROM_LOGITS and config.get("from_logits") and activation == Identity():
        kind = _FROM_LOGITS[kind]
    loss = kind(get(config, "delta", float, 1.0)) if kind is losses.Huber else kind()
    if None in shape:
        file.notices.add("the loss is summed over the steps, of which Keras takes the mean")
    count = math.prod(size or 1 for size in shape[kind not in _MEANS_IN_KERAS :])
    factor = (_for_output(decoded(training.get("loss_weights")), name, number) or 1) / count
    return loss if factor == 1 or not shape[0] else replace(loss, weights=(factor,) * shape[0])


def _rate(file: Import, config: Json) -> Any:
    given: Any = config.get("learning_rate", config.get("lr", 1e-3))
    if not isinstance(given, dict):
        return schedules.InverseSchedule(given, decay, 1) if (decay := config.get("decay")) else given
    name, own = _described(given)
    start, steps, decay = own.get("initial_learning_rate", 1e-3), own.get("decay_steps", 1), own.get("decay_rate", 1)
    if name == "ExponentialDecay":
        is_stairs = own.get("staircase")
        return (
            schedules.StepSchedule(start, decay, steps)
            if is_stairs
            else schedules.ExponentialSchedule(start, decay ** (1 / steps))
        )
    if name == "InverseTimeDecay" and not own.get("staircase"):
        return schedules.InverseSchedule(start, decay / steps, 1)
    if name == "PiecewiseConstantDecay":
        return schedules.MapSchedule(dict(zip([0, *(b + 1 for b in own["boundaries"])], own["values"], strict=True)))
    if name == "CosineDecay":
        peak, warmup = (start, 0) if own.get("warmup_target") is None else (own["warmup_target"], own["warmup_steps"])
        return schedules.CosineSchedule(peak, steps, peak * own.get("alpha", 0), warmup=warmup, warmup_value=start)
    file.notices.add(f"the learning rate stays as the schedule {name!r} starts it")
    return start


def optimizer_settings(file: Import, training: Json) -> Json:
    """Options for the network. The optimizer's state starts fresh."""
    if not (given := training.get("optimizer_config") or training.get("optimizer")):
        return {}
    name, config = _described(given)
    if "inner_optimizer" in config:
        name, config = _described(config["inner_optimizer"])
    kind, rate, epsilon, momentum = (
        _plain(name),
        _rate(file, config),
        config.get("epsilon") or 1e-7,
        config.get("momentum"),
    )
    moments = (rate, config.get("beta_1", 0.9), config.get("beta_2", 0.999), epsilon)
    makers = {
        "sgd": lambda: (
            (rules.Nesterovs if config.get("nesterov") else rules.Momentum)(rate, momentum)
            if momentum
            else rules.Sgd(rate)
        ),
        **dict.fromkeys(("adam", "adamw"), lambda: (rules.AMSGrad if config.get("amsgrad") else rules.Adam)(*moments)),
        "adamax": lambda: rules.AdaMax(*moments),
        "nadam": lambda: rules.Nadam(*moments),
        "rmsprop": lambda: rules.RmsProp(rate, config.get("rho", 0.9), epsilon),
        "adagrad": lambda: rules.AdaGrad(rate, epsilon),
        "adadelta": lambda: rules.AdaDelta(config.get("rho", 0.95), epsilon),
    }
    if kind not in makers or (kind == "rmsprop" and (momentum or config.get("centered"))):
        file.notices.add(f"the optimizer {name!r} is not known with these settings, so give updater=")
    if (kind == "adadelta" and rate != 1) or (kind == "adagrad" and config.get("initial_accumulator_value")):
        file.notices.add(f"{name} follows DL4J's formula")
    settings: Json = {"updater": makers.get(kind, makers["adam"])()}
    if decay := config.get("weight_decay"):
        settings |= {"weight_decay": decay, "weight_decay_bias": decay}
    modes = {
        "clipvalue": "clip_element_wise_absolute_value",
        "clipnorm": "clip_l2_per_param_type",
        "global_clipnorm": "clip_global_norm",
    }
    for key, mode in modes.items():
        if config.get(key):
            is_global = key == "clipnorm" and "learning_rate" not in config  # as the older releases have it
            settings |= {
                "gradient_normalization": "clip_global_norm" if is_global else mode,
                "gradient_normalization_threshold": config[key],
            }
    return settings

"""The rows of schedules, updaters, constraints and noise, and the training keys that layers share."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.formats.dl4j.functions import DISTRIBUTIONS, INITIALIZER, INITIALIZER_NAME
from flatgrad.formats.dl4j.schema import (
    CLASS,
    ClassCodec,
    ClassTable,
    Codec,
    FieldCodec,
    Json,
    Reading,
    Writing,
    choice,
    class_of,
    converted,
    get,
    key,
    numbers,
    unwritten,
    written,
)
from flatgrad.layers import noise
from flatgrad.layers.base import Layer
from flatgrad.updaters import constraints, keras_rules, rules, schedules
from flatgrad.updaters.complement import ComplementSchedule, complement
from flatgrad.updaters.schedules import FixedSchedule, MapSchedule, RampSchedule, Schedule, Scheduled
from flatgrad.updaters.shifting import ShiftedSchedule

# Schedules

_BY = key("scheduleType", "by", choice({"ITERATION": "iteration", "EPOCH": "epoch"}))
_MAP = converted(dict[int, float], dict, lambda pairs: {str(count): value for count, value in pairs})

SCHEDULES = ClassTable(
    "schedule",
    "org.nd4j.linalg.schedule.",
    Schedule,
    [
        ClassCodec("FixedSchedule", FixedSchedule, [*numbers("value"), unwritten("by")]),
        ClassCodec("MapSchedule", MapSchedule, [_BY, key("values", "values", _MAP)]),
        ClassCodec("ExponentialSchedule", schedules.ExponentialSchedule, [_BY, *numbers("initial_value", "gamma")]),
        ClassCodec("InverseSchedule", schedules.InverseSchedule, [_BY, *numbers("initial_value", "gamma", "power")]),
        ClassCodec("StepSchedule", schedules.StepSchedule, [_BY, *numbers("initial_value", "decay_rate", "step")]),
        ClassCodec(
            "PolySchedule",
            schedules.PolySchedule,
            [_BY, *numbers("initial_value", "power"), key("maxIter", "max_iter", int)],
        ),
        ClassCodec(
            "SigmoidSchedule",
            schedules.SigmoidSchedule,
            [_BY, *numbers("initial_value", "gamma"), key("stepSize", "step_size", int)],
        ),
        ClassCodec(
            "CycleSchedule",
            schedules.CycleSchedule,
            [
                _BY,
                key("initialLearningRate", "initial_value"),
                key("maxLearningRate", "max_value"),
                key("cycleLength", "cycle_length", int),
                key("annealingLength", "annealing_length", int),
                key("annealingDecay", "annealing_decay"),
                written(lambda cycle, _: {"stepSize": cycle.step_size, "increment": cycle.increment}),
            ],
        ),
    ],
)


_TABLE_LENGTH = 1000


def _settles_at(value: Scheduled) -> int | None:
    """For the schedules that DL4J lacks, the count from which the value stays, if there is one."""
    if isinstance(value, schedules.PolynomialSchedule) and not value.cycle:
        return value.length
    if isinstance(value, schedules.CosineSchedule):
        return value.warmup + value.length
    if not isinstance(value, RampSchedule):
        return None
    base = 0 if not isinstance(value.base, Schedule) else _settles_at(value.base) if value.base.by == value.by else None
    return None if base is None else max(base, value.iterations)


def _expressible(value: Scheduled, writing: Writing) -> Scheduled:
    """The nearest thing that DL4J can load."""
    if isinstance(value, ShiftedSchedule):
        base = _expressible(value.base, writing)
        if isinstance(base, MapSchedule):
            start = value.epoch if base.by == "epoch" else value.iteration
            entries = dict(base.values).items()
            return MapSchedule({count and count + start: entry for count, entry in entries}, by=base.by)
        if isinstance(base, Schedule):
            writing.note("DL4J counts a schedule that was given to Transfer from the network's start, not from there")
        return base
    if isinstance(value, Schedule) and (end := _settles_at(value)) is not None:
        if end > _TABLE_LENGTH:
            writing.note(f"DL4J follows a {type(value).__name__} of this length in {_TABLE_LENGTH} stairs")
        counts = [*range(0, end, -(-end // _TABLE_LENGTH)), end]
        return MapSchedule(dict(zip(counts, value.value_at(counts, counts).tolist(), strict=True)), by=value.by)
    if isinstance(value, RampSchedule):
        writing.note("DL4J trains without the warm-up of a RampSchedule, which its files cannot hold")
        return _expressible(value.base, writing)
    if isinstance(value, schedules.PolynomialSchedule | schedules.RestartSchedule | schedules.InverseStepSchedule):
        writing.note(f"DL4J trains with the first value of a {type(value).__name__} throughout")
        return float(value.value_at(0))
    if isinstance(value, ComplementSchedule):
        writing.note("DL4J trains with the first rate of dropping throughout, as it cannot hold this schedule")
        with suppress(ConfigurationError):  # a schedule that was not supplied has no values
            return float(value.value_at(0))
    return value


def scheduled(number: str, schedule: str, attribute: str, *also: str, kept: bool = False) -> FieldCodec:
    """A number and the schedule that wins over it, which is `also` read under other keys.

    With `kept`, the file has the probability of keeping, and the field that of dropping.
    """
    convert = complement if kept else lambda value: value

    def read(source: Json, reading: Reading) -> dict[str, Any]:
        for name in (schedule, *also):
            if CLASS in (found := get(source, name, dict, {})):
                return {attribute: convert(SCHEDULES.read(found, reading))}
        value = get(source, number, float, math.nan)
        return {} if math.isnan(value) else {attribute: convert(value)}

    def write(item: Any, writing: Writing) -> Json:
        value = _expressible(convert(getattr(item, attribute)), writing)
        if isinstance(value, Schedule):
            return {number: math.nan} | dict.fromkeys((schedule, *also), SCHEDULES.write(value, writing))
        return {number: value} | dict.fromkeys((schedule, *also))

    return FieldCodec(read, write, (attribute,))


# Updaters

_RATE = scheduled("learningRate", "learningRateSchedule", "learning_rate")

_MOMENTUM = scheduled("momentum", "momentumISchedule", "momentum")


def _in_place_of(java: str, python: type, *parts: FieldCodec) -> ClassCodec:
    """A rule that DL4J lacks, written as its nearest one with the same slots."""

    def note(rule: rules.Updater, writing: Writing) -> Json:
        writing.note(f"DL4J trains with {java} in place of {python.__name__}")
        return {}

    return ClassCodec(java, python, [*parts, written(note)])


UPDATERS = ClassTable(
    "updater",
    "org.nd4j.linalg.learning.config.",
    rules.Updater,
    [
        ClassCodec("Sgd", rules.Sgd, [_RATE]),
        ClassCodec("NoOp", rules.NoOp),
        ClassCodec("Nesterovs", rules.Nesterovs, [_RATE, _MOMENTUM]),
        _in_place_of("Nesterovs", rules.Momentum, _RATE, _MOMENTUM),
        *(
            ClassCodec(name, getattr(rules, name), [_RATE, *numbers("beta1", "beta2", "epsilon")])
            for name in ("Adam", "AdaMax", "Nadam", "AMSGrad", "AdaBelief")
        ),
        _in_place_of("Adam", rules.Lamb, _RATE, *numbers("beta1", "beta2", "epsilon")),
        ClassCodec("AdaGrad", rules.AdaGrad, [_RATE, *numbers("epsilon")]),
        ClassCodec("AdaDelta", rules.AdaDelta, numbers("rho", "epsilon")),
        ClassCodec("RmsProp", rules.RmsProp, [_RATE, *numbers("rms_decay", "epsilon")]),
        *(
            _in_place_of(java, python, _RATE, *numbers("beta1", "beta2", "epsilon"))
            for java, python in (("Nadam", keras_rules.KerasNadam), ("AdaMax", keras_rules.KerasAdaMax))
        ),
        _in_place_of("AdaGrad", keras_rules.KerasAdaGrad, _RATE, *numbers("epsilon")),
        _in_place_of("AdaDelta", keras_rules.KerasAdaDelta, *numbers("rho", "epsilon")),
        _in_place_of("Nesterovs", keras_rules.Lion, _RATE, key("momentum", "beta1")),
        replace(
            _in_place_of("RmsProp", keras_rules.KerasRmsProp, _RATE, *numbers("rms_decay", "epsilon")),
            only={"momentum": 0, "centered": False},
        ),
    ],
)

# Constraints

_PARAMS = key("params", "params", tuple[str, ...], absent=())
_NORM = [_PARAMS, key("dimensions", "axes", tuple[int, ...], absent=()), *numbers("epsilon")]

CONSTRAINTS = ClassTable(
    "constraint",
    "org.deeplearning4j.nn.conf.constraint.",
    constraints.Constraint,
    [
        ClassCodec("NonNegativeConstraint", constraints.NonNegative, [_PARAMS]),
        ClassCodec("UnitNormConstraint", constraints.UnitNorm, _NORM),
        ClassCodec("MaxNormConstraint", constraints.MaxNorm, [*_NORM, *numbers("max_norm")]),
        ClassCodec("MinMaxNormConstraint", constraints.MinMaxNorm, [*_NORM, *numbers("min", "max", "rate")]),
    ],
)


def _read_constraints(source: Json, reading: Reading) -> dict[str, Any]:
    found = [CONSTRAINTS.read(entry, reading) for entry in get(source, "constraints", list[dict], [])]
    return {"constraints": found or None}


def _write_constraints(layer: Layer, writing: Writing) -> Json:
    specs = layer.param_specs(writing.shape, *writing.more_shapes)
    targets = [(rule, [spec.key for spec in specs if rule.applies_to(spec)]) for rule in layer.constraints or ()]
    entries = [CONSTRAINTS.write(replace(rule, params=keys), writing) for rule, keys in targets if keys]
    return {"constraints": entries or None}


# Noise

_KEPT = scheduled("p", "pschedule", "rate", "pSchedule", kept=True)

DROPOUTS = ClassTable(
    "dropout",
    "org.deeplearning4j.nn.conf.dropout.",
    noise.InputNoise,
    [
        ClassCodec("Dropout", noise.BernoulliDropout, [_KEPT]),
        ClassCodec("SpatialDropout", noise.SpatialDropout, [_KEPT]),
        ClassCodec("Dropout", noise.TiedDropout, [_KEPT]),
        ClassCodec("AlphaDropout", noise.AlphaDropout, [_KEPT, key("alpha", "alpha"), key("lambda", "scale")]),
        ClassCodec("GaussianDropout", noise.GaussianDropout, [scheduled("rate", "rateSchedule", "rate")]),
        ClassCodec("GaussianNoise", noise.GaussianNoise, [scheduled("stddev", "stddevSchedule", "stddev")]),
    ],
)

WEIGHT_NOISES = ClassTable(
    "weight noise",
    "org.deeplearning4j.nn.conf.weightnoise.",
    noise.ParamNoise,
    [
        ClassCodec(
            "DropConnect",
            noise.DropConnect,
            [
                scheduled("weightRetainProb", "weightRetainProbSchedule", "rate", kept=True),
                key("applyToBiases", "apply_to_biases", bool),
            ],
        ),
        ClassCodec(
            "WeightNoise",
            noise.WeightNoise,
            [
                key("distribution", "distribution", DISTRIBUTIONS),
                key("additive", "additive", bool),
                key("applyToBias", "apply_to_biases", bool),
            ],
        ),
    ],
)


def _unless_off(table: ClassTable) -> Codec:
    return Codec(dict, table.read, lambda value, writing: table.write(value, writing) if value else None)


def _read_dropout(source: Json, reading: Reading) -> dict[str, Any]:
    found = get(source, "idropout", dict, None)
    # Keeping with probability 0 is how people switched dropout off in DL4J.
    is_off = found is None or (found.get("p") == 0 and not found.get("pschedule"))
    return {"dropout": None if is_off else DROPOUTS.read(found, reading)}


# A `Dropout` layer's rate is its dropout.
DROPOUT = FieldCodec(_read_dropout, key("idropout", "dropout", _unless_off(DROPOUTS)).write, ("rate",))

# Regularization

REGULARIZATION_PREFIX = "org.nd4j.linalg.learning.regularization."
_PENALTIES = {
    "L1Regularization": ("l1", "l1"),
    "L2Regularization": ("l2", "l2"),
    "WeightDecay": ("coeff", "weight_decay"),
}
_PENALTY_LISTS = {"regularizationBias": "_bias", "regularization": ""}


def penalty(java: str, coefficient: Scheduled, writing: Writing, *, by_rate: bool) -> Json:
    """One entry of a list of regularizations."""
    value = _expressible(coefficient, writing)
    schedule = SCHEDULES.write(value if isinstance(value, Schedule) else FixedSchedule(value), writing)
    entry = {CLASS: REGULARIZATION_PREFIX + java, _PENALTIES[java][0]: schedule}
    return entry | {"applyLR": by_rate} if java == "WeightDecay" else entry


def _read_penalties(source: Json, reading: Reading) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for list_name, suffix in _PENALTY_LISTS.items():
        for entry in get(source, list_name, list[dict], []):
            if (java := class_of(entry).removeprefix(REGULARIZATION_PREFIX)) not in _PENALTIES:
                raise UnsupportedError(f"The regularization {java} is not supported.")
            name, attribute = _PENALTIES[java]
            schedule = SCHEDULES.read(get(entry, name, dict), reading)
            value = schedule.value if isinstance(schedule, FixedSchedule) else schedule
            if (earlier := settings.get(attribute + suffix)) is not None:
                if isinstance(earlier, Schedule) or isinstance(value, Schedule):
                    raise UnsupportedError(f"A layer can have one scheduled {java}, but this has several.")
                value += earlier
            settings[attribute + suffix] = value
            if java == "WeightDecay":
                by_rate = get(entry, "applyLR", bool, False)
                if settings.get("decay_by_rate", by_rate) != by_rate:
                    reading.notices.append("Biases take applyLR of their weight decay from the weights of their layer.")
                settings["decay_by_rate"] = by_rate
    return settings


def _write_penalties(layer: Layer, writing: Writing) -> Json:
    return {
        list_name: [
            penalty(java, coefficient, writing, by_rate=layer.decay_by_rate is not False)
            for java, (_, attribute) in _PENALTIES.items()
            if (coefficient := getattr(layer, attribute + suffix))
        ]
        for list_name, suffix in _PENALTY_LISTS.items()
    }


# The keys of a layer with parameters

_NORMALIZATIONS = {
    "None": "none",
    "RenormalizeL2PerLayer": "renormalize_l2_per_layer",
    "RenormalizeL2PerParamType": "renormalize_l2_per_param_type",
    "ClipElementWiseAbsoluteValue": "clip_element_wise_absolute_value",
    "ClipL2PerLayer": "clip_l2_per_layer",
    "ClipL2PerParamType": "clip_l2_per_param_type",
}


def _setting(name: str, attribute: str, kind: Any, unset: Any) -> FieldCodec:
    """A key that DL4J needs a value for, where a layer may have none."""
    part = key(name, attribute, kind)

    def write(layer: Layer, writing: Writing) -> Json:
        changes: dict[str, Any] = {attribute: unset}
        return part.write(replace(layer, **changes) if getattr(layer, attribute) is None else layer, writing)

    return FieldCodec(part.read, write)


_SHARED = [
    key("biasUpdater", "bias_updater", UPDATERS),
    FieldCodec(_read_penalties, _write_penalties),
    FieldCodec(_read_constraints, _write_constraints),
    _setting("gradientNormalization", "gradient_normalization", choice(_NORMALIZATIONS), "none"),
    _setting("gradientNormalizationThreshold", "gradient_normalization_threshold", float, 1.0),
]

TRAINING = [
    _setting("iupdater", "updater", UPDATERS, rules.Sgd()),
    _setting("weightInitFn", "weight_init", INITIALIZER, "xavier"),
    _setting("biasInit", "bias_init", float, 0.0),
    _setting("gainInit", "gain_init", float, 1.0),
    key("weightNoise", "weight_noise", _unless_off(WEIGHT_NOISES)),
    *_SHARED,
]

SAMEDIFF_TRAINING = [
    _setting("updater", "updater", UPDATERS, rules.Sgd()),
    _setting("weightInit", "weight_init", INITIALIZER_NAME, "xavier"),
    written(lambda layer, _: {"layerParams": None}),  # DL4J works the shapes out again
    *_SHARED,
]
"""The same for the attention layers, which DL4J builds on another base class."""

"""Where each element of Keras's weights goes in the network, and what Keras keeps per weight: penalties, constraints.

Converters transpose, split and reorder weights freely. Converting weights that hold their own numbers shows how.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from flatgrad.core.params import ParamSpec
from flatgrad.errors import UnsupportedError
from flatgrad.formats.dl4j.schema import Json, get, located
from flatgrad.formats.importing.graph_builder import PendingVertex
from flatgrad.formats.keras.objects import KerasObject, keras_object
from flatgrad.formats.keras.specs import Spec
from flatgrad.formats.keras.weights import STATISTICS
from flatgrad.updaters import constraints

REGULARIZER_KEYS = dict.fromkeys(("l1", "l2", "l1l2", "l1l2regularizer", "weightregularizer"), "l1 l2")
REGULARIZER_KEYS["activityregularizer"] = "l1 l2"
CONSTRAINT_KEYS = {
    "nonneg": "",
    "maxnorm": "max_value m axis",
    "unitnorm": "axis",
    "minmaxnorm": "min_value max_value rate axis",
}

_SPAN, _MARK = 2**32, 0.375
"""An element's number is its weight's times the span, plus its place, plus a mark that no constant has."""


class KerasWeight(NamedTuple):
    """One of Keras's weights."""

    spec: Spec
    name: str

    @property
    def values(self) -> np.ndarray:
        return self.spec.weights[self.name]

    def setting(self, role: str) -> tuple[str, object]:
        """The key and the value of its "regularizer" or "constraint"."""
        stem = self.name.rpartition("/")[2].removesuffix("_kernel")
        is_depthwise = stem == "kernel" and self.spec.kind.startswith(("Depthwise", "Separable"))
        key = f"{'depthwise' if is_depthwise else stem}_{role}"
        return key, self.spec.config.get(key)


class WeightOrigin(NamedTuple):
    """For each element of a parameter, its place in the raveled `variable`."""

    variable: KerasWeight
    places: np.ndarray

    def of(self, spec: ParamSpec) -> np.ndarray:
        """The places in the parameter's flat order."""
        return self.places.reshape(spec.shape).ravel(spec.order)


Origins = Mapping[tuple[str, str], WeightOrigin]
"""By the name of a vertex and the key of its parameter. Constants have none."""


def trained_variables(model: Spec, is_frozen: Callable[[Spec], bool]) -> list[KerasWeight]:
    """In the order of Keras's `trainable_weights`."""
    specs = (spec for spec in model.walk() if not is_frozen(spec))
    return [KerasWeight(spec, name) for spec in specs for name in spec.weights if name not in STATISTICS]


def find_origins(model: Spec, convert: Callable[[], Mapping[str, PendingVertex]]) -> Origins:
    """`convert` gives the vertices for the weights that the model has at that moment."""
    real = {spec: spec.weights for spec in model.walk() if spec.kind != "Normalization"}
    variables = [KerasWeight(spec, name) for spec, weights in real.items() for name in weights]
    numbered: dict[Spec, dict[str, np.ndarray]] = {spec: {} for spec in real}
    for number, variable in enumerate(variables, 1):
        places = np.arange(variable.values.size).reshape(variable.values.shape)
        numbered[variable.spec][variable.name] = np.asarray(places + (number * _SPAN + _MARK))
    try:
        for spec in real:
            spec.weights = numbered[spec]
        entries = convert()
    finally:
        for spec in real:
            spec.weights = real[spec]
    origins = {}
    for name, entry in entries.items():
        for key, values in entry.weights.items():
            number = int(np.nan_to_num(values.flat[0]) // _SPAN)
            if 0 < number <= len(variables):
                places, variable = values - (number * _SPAN + _MARK), variables[number - 1]
                if ((places == np.floor(places)) & (places >= 0) & (places < variable.values.size)).all():
                    origins[name, key] = WeightOrigin(variable, places.astype(np.intp))
    return origins


def has_settings_per_weight(model: Spec) -> bool:
    variables = (KerasWeight(spec, name) for spec in model.walk() for name in spec.weights)
    return any(variable.setting(role)[1] for variable in variables for role in ("regularizer", "constraint"))


def coefficients(regularizer: object) -> tuple[float, float]:
    """The factors on |w| and on w^2."""
    given = keras_object(regularizer)
    given.require_known(REGULARIZER_KEYS.get(given.kind))
    return get(given.config, "l1", float, 0.0), get(given.config, "l2", float, 0.0)


def _stated(
    origins: Mapping[ParamSpec, WeightOrigin], role: str
) -> Iterator[tuple[ParamSpec, WeightOrigin, str, object]]:
    for spec, origin in origins.items():
        if (setting := origin.variable.setting(role))[1]:
            yield spec, origin, *setting


def weight_settings(origins: Mapping[ParamSpec, WeightOrigin]) -> Json:
    """A layer's penalties and constraints, from those of the weights that its parameters came from."""
    penalties, limits, settings = dict.fromkeys(origins, (0.0, 0.0)), [], Json()
    for spec, _, key, given in _stated(origins, "regularizer"):
        with located(f"Its {key}"):
            l1, l2 = coefficients(given)
        penalties[spec] = l1, 2 * l2  # our penalty is l2 * w^2 / 2
    for role, suffix in (("weight", ""), ("bias", "_bias")):
        if len(shared := {pair for spec, pair in penalties.items() if spec.role == role}) == 1:
            settings |= {name + suffix: value for name, value in zip(("l1", "l2"), *shared, strict=True) if value}
            penalties = {spec: pair for spec, pair in penalties.items() if spec.role != role}
    if single := [(spec.key, *pair) for spec, pair in penalties.items() if any(pair)]:
        settings["param_penalties"] = single
    for spec, origin, key, given in _stated(origins, "constraint"):
        with located(f"Its {key}"):
            limits.append(_constraint(keras_object(given), spec, origin))
    return settings | ({"constraints": limits} if limits else {})


def _constraint(given: KerasObject, spec: ParamSpec, origin: WeightOrigin) -> constraints.Constraint:
    given.require_known(CONSTRAINT_KEYS.get(given.kind))
    config = given.config
    if given.kind == "nonneg":
        return constraints.NonNegative(params=spec.key)
    where: Json = {"params": spec.key, "axes": _norm_axes(config.get("axis", 0), spec, origin), "epsilon": 1e-7}
    if given.kind == "maxnorm":
        return constraints.MaxNorm(get(config, "max_value", float, config.get("m", 2)), **where)
    if given.kind == "unitnorm":
        return constraints.UnitNorm(**where)
    if get(config, "rate", float, 1) != 1:
        raise UnsupportedError("It is supported with rate=1 only.")
    return constraints.MinMaxNorm(get(config, "min_value", float), get(config, "max_value", float), **where)


def _norm_axes(stated: int | list[int] | None, spec: ParamSpec, origin: WeightOrigin) -> tuple[int, ...]:
    """The axes of our parameter that hold the elements which Keras takes a norm over."""
    shape = origin.variable.values.shape
    summed = range(len(shape)) if stated is None else [axis % len(shape) for axis in np.ravel(stated)]
    kept = [1 if axis in summed else size for axis, size in enumerate(shape)]
    norms = np.broadcast_to(np.arange(np.prod(kept)).reshape(kept), shape).ravel()[origin.places].reshape(spec.shape)
    axes = tuple(axis for axis in range(norms.ndim) if not np.ptp(norms, axis).any())
    each = np.prod([spec.shape[axis] for axis in axes])
    is_whole = len(axes) == norms.ndim
    if not axes or each * np.prod(kept) != np.prod(shape) or not (is_whole or spec.role == "weight"):
        raise UnsupportedError(f"It is not supported with axis={stated} for this weight.")
    return axes

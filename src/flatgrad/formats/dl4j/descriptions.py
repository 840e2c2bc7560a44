"""Layers, updaters and all other descriptions as JSON, field by field, so that they come back equal.

A class is found in the table of flatgrad's own, or among those that the user passes. Failing that, one that only
training needs gets a placeholder.
"""

import dataclasses
import math
import types
import typing
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from flatgrad.errors import FormatError, UnsupportedError
from flatgrad.formats.classes import FAMILIES, classes, names
from flatgrad.formats.dl4j.absent import PLACEHOLDERS, Absent
from flatgrad.formats.dl4j.schema import ClassCodec, Json, Reading, class_of, construct, get, own_fields
from flatgrad.functions.losses import FunctionLoss, Loss
from flatgrad.updaters.rules import Updater

_FAMILY_OF_SETTING = {
    "updater": "updater",
    "bias_updater": "updater",
    "loss": "loss",
    "weight_init": "initializer",
    "constraints": "constraint",
    "dropout": "dropout",
    "weight_noise": "weight_noise",
}
"""Format version 1 does not name the family of a user's class."""


def encode(value: Any) -> Any:
    """Tuples become arrays. Every JSON object stands for a description or for another kind of container."""
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"@float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Absent):
        return value.record
    if isinstance(value, tuple):
        return [encode(entry) for entry in value]
    if isinstance(value, list):
        return {"@list": encode(tuple(value))}
    if isinstance(value, Mapping):
        return {"@dict": encode(tuple(value.items()))}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        raise UnsupportedError(
            f"A {type(value).__name__} cannot be saved as a setting. "
            "Use numbers, text, tuples, lists, dicts and dataclasses of those."
        )
    kind = type(value)
    if isinstance(value, FunctionLoss):
        value = dataclasses.replace(value, function=None)
    tag = {"@type": names()[kind]} if kind in names() else _custom_tag(value)
    settings = [(setting, getattr(value, setting.name)) for setting in dataclasses.fields(value) if setting.init]
    return tag | {s.name: encode(entry) for s, entry in settings if entry is not None or s.default is not None}


def _custom_tag(value: object) -> Json:
    """With all that a placeholder must know."""
    families = (name for name, base in FAMILIES.items() if isinstance(value, base))
    tag = {"@custom": type(value).__name__, "@family": next(families, "")}
    if isinstance(value, Loss):
        return tag | {"@base": next(names()[kind] for kind in type(value).__mro__ if kind in names())}
    return tag | ({"@slots": list(value.slots)} if isinstance(value, Updater) else {})


def decode(source: Any, custom: Mapping[str, type], setting: str = "") -> Any:
    """`setting` names the field that holds the value."""
    if isinstance(source, list):
        return tuple(decode(entry, custom, setting) for entry in source)
    if not isinstance(source, dict):
        return source
    if "@float" in source:
        return get(source, "@float", float)
    if "@list" in source:
        return list(decode(get(source, "@list", list), custom))
    if "@dict" in source:
        pairs = decode([list(pair) for pair in get(source, "@dict", list[tuple[Any, Any]])], custom)
        return construct(lambda pairs: dict(pairs), {"pairs": pairs})
    if "@custom" in source:
        return _custom_object(source, custom, setting)
    settings = _settings(source, custom)
    if (kind := classes().get(name := get(source, "@type", str))) is None:
        raise UnsupportedError(f"This flatgrad does not know {name!r}. A newer one may.")
    for name, value in settings.items():
        if not _fits(value, _hints(kind).get(name, Any)):
            raise FormatError(f"{kind.__name__}'s {name} cannot be {value!r:.60}.")
    if kind is FunctionLoss:
        settings["function"] = custom.get(settings.get("name", ""))
    return construct(kind, settings)


def _settings(source: Json, custom: Mapping[str, type]) -> dict[str, Any]:
    return {name: decode(value, custom, name) for name, value in source.items() if not name.startswith("@")}


def _custom_object(source: Json, custom: Mapping[str, type], setting: str) -> Any:
    """Under "@java" is DL4J's object, if the class was missing when that was read."""
    name, java = get(source, "@custom", str), get(source, "@java", dict, None)
    named = custom.get(name) or (custom.get(class_of(java)) if java else None)
    if kind := named or next((kind for kind in custom.values() if kind.__name__ == name), None):
        if java:
            return ClassCodec(name, kind, own_fields(kind)).read(java, Reading(custom))
        return construct(kind, _settings(source, custom))
    family = get(source, "@family", str, "schedule" if "by" in source else _FAMILY_OF_SETTING.get(setting, ""))
    if family not in PLACEHOLDERS:
        raise UnsupportedError(f"The class {name} is user-defined. Supply it with custom={{{name!r}: {name}}}.")
    slots = get(source, "@slots", list[str], None)
    record = {key: value for key, value in source.items() if key != "@slots"} | {"@family": family}
    return PLACEHOLDERS[family](record=record if slots is None else record | {"@slots": slots})


@cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _fits(value: Any, hint: Any) -> bool:
    """Whether a value is of the kind that a field declares. Ranges are for the class itself to check."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin is typing.Literal:
        return any(_fits(value, type(option)) for option in arguments)
    if hint is bool:
        return isinstance(value, int) and value in (0, 1)
    if hint in (int, float):
        return isinstance(value, int | float)
    if isinstance(origin, type) and issubclass(origin, Iterable):
        entry = arguments[0] if not issubclass(origin, Mapping) and arguments[1:] in ((), (...,)) else Any
        return isinstance(value, tuple | list | dict) and all(_fits(item, entry) for item in value)
    return hint is Any or not isinstance(hint, type) or isinstance(value, hint)

"""Each process builds its own network. They compare hashes of those, and send learning rates as plain data."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from flatgrad.errors import ConfigurationError
from flatgrad.functions.initializers import Initializer
from flatgrad.layers.base import Layer
from flatgrad.network.network import Network
from flatgrad.updaters.rules import Sgd, Updater
from flatgrad.updaters.schedules import Schedule, Scheduled

_OPTIONS = ("minibatch", "tbptt_length", "channels_last")


def structure_hash(net: Network) -> int:
    """Covers what decides a step, but for what process 0 gives: parameters, state, counters and learning rates."""
    graph = net.graph.with_learning_rate(1.0)
    layers = [(name, node.vertex, node.inputs) for name, node in graph.nodes.items()]
    parts = graph.inputs, layers, graph.outputs, net.dtype.name, [net.options[name] for name in _OPTIONS]
    return int.from_bytes(hashlib.sha256(repr(_described(parts)).encode()).digest()[:8], signed=True)


def _described(value: Any) -> object:
    """The same in every process, unlike a `repr` with an address in it. Of code, only the name counts."""
    if isinstance(value, Initializer):  # it has done its work
        return None
    if is_dataclass(value) and not isinstance(value, type):
        settings = (setting.name for setting in fields(value) if setting.compare)
        return type(value).__qualname__, [_described(getattr(value, name, None)) for name in settings]
    match value:
        case None | str() | bytes():
            return value
        case Real():
            return float(value)
        case np.ndarray() if not value.dtype.hasobject:
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        case Mapping():
            return _described(list(value.items()))
        case list() | tuple():
            return [_described(item) for item in value]
    return getattr(value, "__qualname__", type(value).__qualname__)


@dataclass(frozen=True)
class PlainValue:
    """A learning rate, a part of a schedule, or a record of a history.

    Attributes:
        kind: "plain", "tuple", "list", "dict", "array", "schedule", or "code" for what cannot be sent.
        value: A plain value itself, or the name of a schedule's class or of code.
        parts: The items, or for a dict its pairs, or for a schedule the dict of its attributes.
    """

    kind: str
    value: bool | int | float | str | None = None
    parts: tuple["PlainValue", ...] = ()

    @classmethod
    def of(cls, value: Any) -> Self:
        match value:
            case np.generic():
                return cls.of(value.item())
            case None | bool() | str():
                return cls("plain", value)
            case Real():
                return cls("plain", int(value) if isinstance(value, Integral) else float(value))
            case tuple() | list():
                return cls("list" if isinstance(value, list) else "tuple", parts=tuple(map(cls.of, value)))
            case Mapping():
                return cls("dict", parts=tuple(map(cls.of, value.items())))
            case np.ndarray():
                return cls("array", parts=(cls.of(value.tolist()),))
            case Schedule():
                return cls("schedule", _name(type(value)), (cls.of(dict(sorted(vars(value).items()))),))
        return cls("code", getattr(value, "__qualname__", type(value).__qualname__))

    def built(self, *, strict: bool = True) -> Any:
        """A schedule's class must be one that this process has defined itself. Unless `strict`, code becomes None."""
        match self.kind, [part.built(strict=strict) for part in self.parts]:
            case "plain", []:
                return self.value
            case "tuple", parts:
                return tuple(parts)
            case "list", parts:
                return parts
            case "dict", pairs:
                return dict(pairs)
            case "array", [values]:
                return np.array(values)
            case "schedule", [dict() as attributes] if kind := dict(_subclasses(Schedule)).get(str(self.value)):
                schedule = object.__new__(kind)
                vars(schedule).update(attributes)
                return schedule
        if not strict:
            return None
        raise ConfigurationError(
            f"A learning rate of process 0 holds {self.value!r}, but no code is sent between processes. Set that "
            "schedule in every process before fit_shared, or give it a class that all define and numbers as fields."
        )


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(base: type[Schedule]) -> Iterator[tuple[str, type[Schedule]]]:
    for kind in base.__subclasses__():
        yield _name(kind), kind
        yield from _subclasses(kind)


def learning_rates(net: Network) -> dict[str | None, Scheduled]:
    """Those that `set_learning_rate` can change, by layer. That of the network's defaults is under None."""
    rules: dict[str | None, Updater] = {None: net.defaults.updater or Sgd()}
    for name, node in net.graph.nodes.items():
        if isinstance(node.vertex, Layer):
            rules[name] = node.vertex.core.updater or Sgd()
    return {name: rate for name, rule in rules.items() if (rate := getattr(rule, "learning_rate", None)) is not None}


def set_learning_rates(net: Network, rates: Mapping[str | None, Scheduled]) -> None:
    own = learning_rates(net)
    for name, rate in rates.items():
        if name not in own or rate is own[name] or (isinstance(rate, float) and rate == own[name]):
            continue
        if name is None:
            net.defaults = replace(net.defaults, updater=(net.defaults.updater or Sgd()).with_learning_rate(rate))
        else:
            net.set_learning_rate(rate, name)

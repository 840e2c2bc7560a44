"""What flatgrad itself notes about a model, and how that is stored beside the user's `net.metadata`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from flatgrad.errors import ConfigurationError, FormatError
from flatgrad.runtime.engine import Engine
from flatgrad.runtime.fast_path import FastPath
from flatgrad.runtime.state import UnfinishedBatch

T = TypeVar("T")

_SECTION = "@records"
_ONCE_IN_METADATA = {"column_names": dict, "loss_is_assumed": bool, "unfinished_batch": dict, "from_torch": dict}
"""Stored metadata without the section has these records among the user's keys. Values of other types are the user's."""


class HasEngine(Protocol):
    """A network, for the modules that `Network` itself imports."""

    engine: Engine
    fast_path: FastPath
    tbptt_length: int | None


@dataclass(frozen=True)
class Record(Generic[T]):
    """A typed note that copies, pickles, files and transfers keep. The module that defines it owns its key."""

    key: str
    kind: type[T]

    def of(self, net: HasEngine) -> T | None:
        return self.read(net.engine.state.records.get(self.key))

    def put(self, net: HasEngine, value: T) -> None:
        net.engine.state.records[self.key] = msgspec.json.decode(msgspec.json.encode(value))

    def remove(self, net: HasEngine) -> None:
        net.engine.state.records.pop(self.key, None)

    def read(self, stored: object) -> T | None:
        try:
            return None if stored is None else msgspec.convert(stored, self.kind)
        except msgspec.ValidationError as error:
            raise FormatError(f"The model's record {self.key!r} is damaged: {error}.") from None


# The engine reads these in every step, so they are attributes of its parts, and records only when stored.
_COLUMNS = Record("column_names", dict[str, list[str]])
_ASSUMED_LOSS = Record("loss_is_assumed", bool)
_UNFINISHED = Record("unfinished_batch", UnfinishedBatch)


def stored_metadata(engine: Engine) -> dict[str, Any]:
    """The user's metadata, with all records under one more key."""
    state, validator = engine.state, engine.validator
    if not isinstance(state.metadata, dict):
        kind = type(state.metadata).__name__
        raise ConfigurationError(f"net.metadata must be a dict of JSON values, but it is a {kind}.")
    own = {
        _COLUMNS.key: validator.column_names,
        _ASSUMED_LOSS.key: validator.loss_is_assumed,
        _UNFINISHED.key: state.unfinished_batch,
    }
    records = {key: msgspec.to_builtins(value) for key, value in own.items() if value}
    return {**state.metadata, _SECTION: state.records | records}


def _left_by_commands(stored: Mapping[str, Any]) -> list[str]:
    """More records from before the section. A user might have chosen these keys too, so their content must fit."""
    ensemble, marks = stored.get("ensemble"), stored.get("trained_on")
    keys = ["ensemble", "findings"] * (isinstance(ensemble, dict) and {"layout", "parts"} <= ensemble.keys())
    keys += ["trained_on"] * (isinstance(marks, list) and bool(re.fullmatch("[0-9a-f]{16}", str(marks and marks[0]))))
    return [key for key in (*keys, "refit") if keys and key in stored]


def restore_metadata(engine: Engine, stored: Mapping[str, Any]) -> None:
    """The inverse of `stored_metadata`."""
    state, validator, metadata = engine.state, engine.validator, dict(stored)
    if isinstance(metadata.get(_SECTION), dict):
        records = dict(metadata.pop(_SECTION))
    else:
        records = {key: metadata.pop(key) for key, kind in _ONCE_IN_METADATA.items() if type(stored.get(key)) is kind}
        records |= {key: metadata.pop(key) for key in _left_by_commands(stored)}
    validator.column_names = _COLUMNS.read(records.pop(_COLUMNS.key, None)) or {}
    validator.loss_is_assumed = bool(records.pop(_ASSUMED_LOSS.key, False))
    state.unfinished_batch = _UNFINISHED.read(records.pop(_UNFINISHED.key, None))
    state.metadata, state.records = metadata, records

"""The means to state, once for both directions, how a description and DL4J's JSON object correspond.

A `ClassTable` has one `ClassCodec` per class that DL4J has. That is a list of `FieldCodec`s, each of which maps some
JSON keys to some fields. Any other class is written under a name that DL4J cannot load, with a warning, and comes back
from the sidecar.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import msgspec

from flatgrad.errors import ConfigurationError, FormatError, ShapeError, UnsupportedError
from flatgrad.formats.dl4j.absent import PLACEHOLDERS, Absent
from flatgrad.functions.losses import MSE
from flatgrad.layers.base import Layer, Shape
from flatgrad.layers.noise import GaussianNoise
from flatgrad.updaters.constraints import MaxNorm
from flatgrad.updaters.rules import Sgd

Json = dict[str, Any]
CLASS = "@class"
_COMMON = [setting.name for setting in fields(Layer)]
_FOR_TRAINING = ("updater", "schedule", "loss", "constraint", "dropout")
"""The families that DL4J never calls for a prediction."""

_SUBSTITUTES = {"updater": Sgd(), "loss": MSE(), "constraint": MaxNorm(1e30, params=()), "dropout": GaussianNoise(0.0)}
"""What lets DL4J load a model for which flatgrad lacks a part of these families."""


@dataclass
class Reading:
    """What reading one file needs and finds.

    Attributes:
        custom: The user's classes, by the name in the file.
        java_classes: The Java name of each of those that was used, by its Python name.
        notices: What `fit` should warn about.
    """

    custom: Mapping[str, type] = field(default_factory=dict)
    conv1d_layout: str = "kernel_in_out"
    java_classes: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Writing:
    """What writing one vertex needs and finds.

    Attributes:
        notes: Where DL4J would not do the same with the file, by vertex. Copies of this object share it.
        shape, more_shapes: The vertex's first input and its others, channels first.
        last: Whether DL4J holds that input channels last.
    """

    data_type: str = "FLOAT"
    java_classes: Mapping[str, str] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    name: str = ""
    shape: Shape = ()
    last: bool = False
    more_shapes: tuple[Shape, ...] = ()

    def note(self, text: str) -> None:
        self.notes.setdefault(text, []).append(self.name)


class Filler(NamedTuple):
    """A value that DL4J needs and flatgrad does not use. A file that is saved again keeps its own."""

    value: Any


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where in the file an error is. A setting that is invalid there is the file's fault."""
    try:
        yield
    except (FormatError, ConfigurationError, ShapeError, msgspec.ValidationError, UnicodeError) as error:
        raise FormatError(f"{place}: {error}") from None
    except OverflowError as error:
        raise FormatError(f"{place}: A number is far too large ({error}).") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{place}: {error}") from None


def get(source: Any, name: str, kind: Any = Any, absent: Any = MISSING) -> Any:
    """The value of a key, checked against a type. Null is as good as absent, and "NaN" is a number."""
    if not isinstance(source, dict):
        raise FormatError(f"Expected an object with the key {name!r}, but got {source!r:.40}.")
    if (value := source.get(name)) is None:
        if absent is MISSING:
            raise FormatError(f"The key {name!r} is missing.")
        return absent
    with located(f"Key {name!r}"):
        return msgspec.convert(value, kind, strict=False)


def class_of(source: Any, tag: str = CLASS) -> str:
    return get(source, tag, str)


def short_name(java_class: str) -> str:
    return java_class.replace("$", ".").rpartition(".")[2]


class Codec(NamedTuple):
    """Converts one value. `kind` is the type of its JSON form."""

    kind: Any
    read: Callable[[Any, Reading], Any] = lambda value, _: value
    write: Callable[[Any, Writing], Any] = lambda value, _: value


def converted(kind: Any, read: Callable[[Any], Any], write: Callable[[Any], Any]) -> Codec:
    return Codec(kind, lambda value, _: read(value), lambda value, _: write(value))


def choice(names: Mapping[str, Any]) -> Codec:
    """An enumeration, from DL4J's names to values. The first name of a value is written."""

    def read(name: str) -> Any:
        if name not in names:
            raise UnsupportedError(f"{name!r} is not one of {', '.join(names)}.")
        return names[name]

    def write(value: Any, writing: Writing) -> str:
        if value not in names.values():
            writing.note(f"DL4J computes something else, as it has no setting like {value!r}")
        return next((name for name, known in names.items() if known == value), next(iter(names)))

    return Codec(str, lambda name, _: read(name), write)


class FieldCodec(NamedTuple):
    """From a JSON object to keyword arguments, and from a description to JSON keys. `fields` are those it stores."""

    read: Callable[[Json, Reading], dict[str, Any]]
    write: Callable[[Any, Writing], Json]
    fields: tuple[str, ...] = ()


def key(name: str, attribute: str, kind: Any = float, absent: Any = MISSING) -> FieldCodec:
    """One key for one field. `kind` is a type, a `Codec` or a `ClassTable`.

    `absent` is the field's value if the key is missing, null or "NaN"; if it is not given, the field's default is.
    """
    codec = kind if isinstance(kind, Codec) else kind.codec if isinstance(kind, ClassTable) else Codec(kind)

    def read(source: Json, reading: Reading) -> dict[str, Any]:
        if source.get(name) == "NaN" or (value := get(source, name, codec.kind, None)) is None:
            return {} if absent is MISSING else {attribute: absent}
        if isinstance(value, float) and not math.isfinite(value):
            raise FormatError(f"Key {name!r} must be a finite number, but is {value}.")
        return {attribute: codec.read(value, reading)}

    def write(item: Any, writing: Writing) -> Json:
        value = getattr(item, attribute)
        if value is None:
            return {name: None}
        return {name: codec.kind(value) if codec.kind is bool else codec.write(value, writing)}

    return FieldCodec(read, write, (attribute,))


def numbers(*names: str) -> list[FieldCodec]:
    """Numbers whose keys are the fields' names in camel case."""
    return [key(_camel_case(name), name) for name in names]


def _camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(word.capitalize() for word in others)


def written(write: Callable[[Any, Writing], Json], *fields: str) -> FieldCodec:
    """Keys that follow from the rest, and are not read."""
    return FieldCodec(lambda source, reading: {}, write, fields)


def unwritten(*fields: str) -> FieldCodec:
    """Fields that need no key: the writer sees to them, or they change nothing in DL4J."""
    return written(lambda item, writing: {}, *fields)


def fillers(**values: Any) -> FieldCodec:
    return written(lambda item, writing: {name: Filler(value) for name, value in values.items()})


def implied(**values: Any) -> FieldCodec:
    """Fields that have these values in every object read from DL4J."""
    return FieldCodec(lambda source, reading: values, lambda item, writing: {}, tuple(values))


@dataclass(frozen=True)
class ClassCodec:
    """One class. Saving warns of a field that no part stores, unless that has its default.

    Attributes:
        java: Its name, whole or after the table's prefix, followed by other names that are read as the same.
        when: The keys that tell this row from others of the same Java class.
        only: The fields that tell it from others of the same Python class.
    """

    java: str
    python: type
    parts: Sequence[FieldCodec] = ()
    when: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    only: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    def read(self, source: Json, reading: Reading) -> Any:
        arguments = dict(self.only)
        for part in self.parts:
            arguments |= part.read(source, reading)
        return construct(self.python, arguments)

    def write(self, item: Any, writing: Writing) -> Json:
        result = dict(self.when)
        for part in self.parts:
            result |= part.write(item, writing)
        stored = {*_COMMON, *self.only, *(name for part in self.parts for name in part.fields)}
        for setting in fields(item) if is_dataclass(item) else ():
            if setting.init and setting.name not in stored and getattr(item, setting.name) != setting.default:
                writing.note(f"DL4J goes without the {setting.name} of {type(item).__name__}, which has none there")
        return result


def construct(kind: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    try:
        return kind(**arguments)
    except (TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"These are not valid settings for {kind.__name__}: {error}") from None


class ClassTable:
    """The classes of one family, such as the activations. `noun` names the family in errors.

    Args:
        base: The class that a user's own member of the family derives from.
    """

    def __init__(
        self, noun: str, prefix: str, base: type, rows: Iterable[ClassCodec] = (), *, tag: str = CLASS
    ) -> None:
        self.noun, self.prefix, self.base, self.tag = noun, prefix, base, tag
        self.rows: list[Any] = list(rows)
        self.codec = Codec(dict, self.read, self.write)
        self.custom_row: Callable[[str, type], ClassCodec] = lambda java, python: ClassCodec(
            java, python, own_fields(python)
        )

    def whole_name(self, java: str) -> str:
        return java if java.startswith("org.") else self.prefix + java

    def row_named(self, source: Json) -> Any:
        """The row of a JSON object, or None."""
        name = class_of(source, self.tag)
        named = (row for row in self.rows if name in map(self.whole_name, row.java.split()))
        return next((row for row in named if all(source.get(k) == value for k, value in row.when.items())), None)

    def row_of(self, item: Any) -> Any:
        """The row of a description, or None."""
        typed = (row for row in self.rows if row.python is type(item))
        return next((row for row in typed if all(getattr(item, k) == value for k, value in row.only.items())), None)

    def reading_row(self, source: Json, reading: Reading) -> Any:
        """The user's class for a JSON object, or else its row."""
        name = class_of(source, self.tag)
        if python := reading.custom.get(name) or reading.custom.get(short_name(name)):
            if not (isinstance(python, type) and issubclass(python, self.base)):
                raise UnsupportedError(f"custom gives {python.__name__} for {name}, but it is no {self.base.__name__}.")
            reading.java_classes[python.__name__] = name
            return self.custom_row(name, python)
        if row := self.row_named(source):
            return row
        if self.noun in _FOR_TRAINING:
            reading.java_classes[short_name(name)] = name
            record = {"@custom": short_name(name), "@family": self.noun, "@java": source}
            return ClassCodec(name, type(PLACEHOLDERS[self.noun](record=record)), [implied(record=record)])
        keys = {k for row in self.rows if name == self.prefix + row.java.split()[0] for k in row.when}
        variant = "".join(f" with {k} {source.get(k)!r:.40}" for k in sorted(keys))
        raise UnsupportedError(
            f"The {self.noun} {name}{variant} is not supported. "
            f"To supply a class of your own, pass custom={{{short_name(name)!r}: YourClass}}."
        )

    def read(self, source: Json, reading: Reading) -> Any:
        return self.reading_row(source, reading).read(source, reading)

    def writing_row(self, item: Any, writing: Writing) -> tuple[str, Any]:
        """The Java class and the row to write a description with."""
        if row := self.row_of(item):
            return self.whole_name(row.java.split()[0]), row
        name = item.class_name if isinstance(item, Absent) else type(item).__name__
        if name not in writing.java_classes:
            writing.note(f"DL4J cannot load the file, as it has no {self.noun} like {name}")
        java = writing.java_classes.get(name, f"python.{name}")
        return java, self.custom_row(java, type(item))

    def write(self, item: Any, writing: Writing) -> Json:
        if isinstance(item, Absent) and item.reason:
            writing.note(f"DL4J predicts the same, but trains with another {self.noun} in place of {item.class_name}")
            item = _SUBSTITUTES[self.noun]
        java, row = self.writing_row(item, writing)
        return {self.tag: java} | (
            item.record.get("@java", {}) if isinstance(item, Absent) else row.write(item, writing)
        )


def own_fields(python: type, besides: Iterable[str] = (), tables: Sequence[ClassTable] = ()) -> list[FieldCodec]:
    """Parts for a user's class: each field has the key of the same name, whatever its case and underscores.

    Numbers, text and lists are taken as they are, and objects through `tables`.
    """

    def part(name: str) -> FieldCodec:
        def key_in(source: Iterable[str]) -> str | None:
            return next((k for k in source if k.lower() == name.replace("_", "").lower()), None)

        def read(source: Json, reading: Reading) -> dict[str, Any]:
            if (found := key_in(source)) is None or (value := source[found]) is None:
                return {}
            if isinstance(value, dict) and CLASS in value:
                return {name: next((t.read(value, reading) for t in tables if t.row_named(value)), value)}
            return {name: tuple(value) if isinstance(value, list) else value}

        def write(item: Any, writing: Writing) -> Json:
            value = getattr(item, name)
            table = next((table for table in tables if isinstance(value, table.base)), None)
            if table is None and not isinstance(value, bool | int | float | str):
                return {}
            spelling = name.replace("_", "") if name in ("n_in", "n_out") else _camel_case(name)
            return {spelling: table.write(value, writing) if table else value}

        return FieldCodec(read, write, (name,))

    own = [setting.name for setting in fields(python) if setting.init] if is_dataclass(python) else []
    return [part(name) for name in own if name not in besides]

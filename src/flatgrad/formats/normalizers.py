"""DL4J's normalizer format (`NormalizerSerializer`), as a file of its own or as `normalizer.bin` in a model."""

import io
import struct
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.data.normalizers import ImageScaler, MinMaxScaler, MultiNormalizer, Scaler, Standardizer
from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.formats.archive import Archive
from flatgrad.formats.nd4j import put_array, take_array
from flatgrad.formats.sniffing import identify
from flatgrad.formats.streams import FieldReader, Readable, name_of, reading_seekable, text_field

ENTRY = "normalizer.bin"
_MAGIC, _VERSION = "NORMALIZER", 1
_NONE, _STANDARDIZE, _MIN_MAX = 0, 1, 2

Range = tuple[float, float] | None
"""The target of min-max scaling, or None for standardizing."""


def load_normalizer(source: Readable, *, limits: Limits = DEFAULT_LIMITS) -> Scaler | MultiNormalizer:
    """Read a normalizer from its own file, or from the model file that holds it."""
    with reading_seekable(source) as file:
        if identify(file).name == "zip":
            from flatgrad.formats.dl4j import contents, sidecar  # which import this module

            archive = Archive(file, name_of(source), limits)
            normalizer = read_normalizer(archive.read(ENTRY), name_of(source), limits)
            if sidecar.ENTRY in archive.entries and (own := contents.Contents(archive).sidecar):
                own.name_columns(normalizer)
            return normalizer
        return read_normalizer(file, name_of(source), limits)


def read_normalizer(source: Readable, title: str, limits: Limits) -> Scaler | MultiNormalizer:
    with reading_seekable(source) as file:
        fields = FieldReader(file, f"the normalizer in {title}")
        if (kind := identify(file)).name == "java":
            raise UnsupportedError(f"The normalizer in {title} is a Java-serialized object, as before DL4J 0.8.")
        if kind.name != "normalizer":
            raise fields.error(f"it is {kind.description}")
        return _NormalizerReader(fields, limits).normalizer()


class _NormalizerReader:
    def __init__(self, fields: FieldReader, limits: Limits) -> None:
        self.fields, self.limits = fields, limits

    def normalizer(self) -> Scaler | MultiNormalizer:
        _, version, kind = self.fields.text(), self.fields.number("i"), self.fields.text()
        if version != _VERSION:
            raise self.fields.error(f"its format version is {version}, not {_VERSION}")
        try:
            match kind:
                case "STANDARDIZE" | "MIN_MAX":
                    return self.single(ranged=kind == "MIN_MAX")
                case "MULTI_STANDARDIZE" | "MULTI_MIN_MAX":
                    return self.multiple(ranged=kind == "MULTI_MIN_MAX")
                case "MULTI_HYBRID":
                    return self.hybrid()
                case "IMAGE_MIN_MAX":
                    return ImageScaler(*self.range(), self.fields.number("d"))
        except ConfigurationError as error:
            raise self.fields.error(str(error).rstrip(".")) from None
        name = self.fields.text() if kind == "CUSTOM" else kind
        raise UnsupportedError(f"The normalizer is of type {name!r}, which only its Java class can read.")

    def range(self) -> tuple[float, float]:
        return self.fields.number("d"), self.fields.number("d")

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        first, second = (take_array(self.fields, self.limits).ravel() for _ in range(2))
        if first.shape != second.shape or first.dtype.kind != "f" or second.dtype.kind != "f":
            raise self.fields.error("its two arrays of statistics do not match")
        return first, second

    def single(self, *, ranged: bool) -> Scaler:
        has_labels, target = self.fields.number("?"), self.range() if ranged else None
        scaler = _scaler(target, self.statistics())
        scaler.labels = _scaler(target, self.statistics()) if has_labels else None
        return scaler

    def multiple(self, *, ranged: bool) -> MultiNormalizer:
        has_labels, inputs, outputs = (self.fields.number(code) for code in "?ii")
        target = self.range() if ranged else None
        counts = (inputs, outputs if has_labels else 0)
        return MultiNormalizer(*([_scaler(target, self.statistics()) for _ in range(count)] for count in counts))

    def hybrid(self) -> MultiNormalizer:
        statistics = [self.by_index(lambda: (self.fields.number("i"), self.statistics())[1]) for _ in range(2)]
        defaults = [self.strategy() for _ in range(2)]
        strategies = [self.by_index(self.strategy) for _ in range(2)]
        sides = []
        for measured, default, chosen in zip(statistics, defaults, strategies, strict=True):
            scalers: list[Scaler | None] = [None] * (max(measured, default=-1) + 1)
            for index, arrays in measured.items():
                kind, target = chosen.get(index, default)
                scalers[index] = None if kind == _NONE else _scaler(target, arrays)
            sides.append(scalers)
        return MultiNormalizer(*sides)

    def by_index(self, read: Any) -> dict[int, Any]:
        entries = {self.fields.number("I"): read() for _ in range(self.fields.number("i"))}
        self.limits.check("vertices", "The number of a normalized input or output", max(entries, default=0))
        return entries

    def strategy(self) -> tuple[int, Range]:
        if (kind := self.fields.number("i")) not in (_NONE, _STANDARDIZE, _MIN_MAX):
            raise self.fields.error(f"it has the unknown strategy {kind}")
        return kind, self.range() if kind == _MIN_MAX else None


def _scaler(target: Range, statistics: tuple[np.ndarray, np.ndarray]) -> Scaler:
    return Standardizer(*statistics) if target is None else MinMaxScaler(*target, *statistics)


def normalizer_bytes(normalizer: Any) -> bytes:
    """A fitted normalizer in DL4J's format."""
    file = io.BytesIO()

    def header(kind: str) -> None:
        file.write(text_field(_MAGIC) + struct.pack(">i", _VERSION) + text_field(kind))

    if type(normalizer) is ImageScaler and normalizer.labels is None:
        header("IMAGE_MIN_MAX")
        file.write(struct.pack(">3d", normalizer.low, normalizer.high, normalizer.max_pixel))
    elif type(normalizer) is MultiNormalizer:
        _put_multiple(file, header, normalizer)
    elif type(normalizer) in (Standardizer, MinMaxScaler):
        target, labels = _target(normalizer), normalizer.labels
        if labels is not None and _target(labels) != target:
            return normalizer_bytes(MultiNormalizer([normalizer], [labels]))
        header("STANDARDIZE" if target is None else "MIN_MAX")
        file.write(struct.pack(">?", labels is not None) + _range_field(target))
        for scaler in filter(None, (normalizer, labels)):
            _put_statistics(file, scaler)
    else:
        raise _unsavable(normalizer)
    return file.getvalue()


def _put_multiple(file: IO[bytes], header: Any, normalizer: MultiNormalizer) -> None:
    inputs, labels = normalizer.inputs, normalizer.labels
    present = [scaler for scaler in (*inputs, *labels) if scaler is not None]
    targets = {_target(scaler) for scaler in present}
    if len(targets) != 1 or len(present) != len(inputs) + len(labels):
        header("MULTI_HYBRID")
        _put_hybrid(file, [inputs, labels])
        return
    (target,) = targets
    header("MULTI_STANDARDIZE" if target is None else "MULTI_MIN_MAX")
    file.write(struct.pack(">?ii", bool(labels), len(inputs), len(labels) or -1) + _range_field(target))
    for scaler in present:
        _put_statistics(file, scaler)


def _put_hybrid(file: IO[bytes], sides: Sequence[Sequence[Scaler | None]]) -> None:
    tables = [{index: scaler for index, scaler in enumerate(side) if scaler is not None} for side in sides]

    def heading(index: int, scaler: Scaler) -> bytes:
        return struct.pack(">ii", index, _STANDARDIZE if _target(scaler) is None else _MIN_MAX)

    for table in tables:
        file.write(struct.pack(">i", len(table)))
        for index, scaler in table.items():
            file.write(heading(index, scaler))
            _put_statistics(file, scaler)
    file.write(struct.pack(">ii", _NONE, _NONE))  # no default strategies
    for table in tables:
        file.write(struct.pack(">i", len(table)))
        for index, scaler in table.items():
            file.write(heading(index, scaler) + _range_field(_target(scaler)))


def _unsavable(normalizer: Any) -> UnsupportedError:
    return UnsupportedError(
        f"DL4J's format cannot hold this {type(normalizer).__name__} here. Use a Standardizer or a MinMaxScaler, "
        "a MultiNormalizer of those, or an ImageScaler alone."
    )


def _target(scaler: Scaler) -> Range:
    if isinstance(scaler, MinMaxScaler):
        return scaler.low, scaler.high
    if isinstance(scaler, Standardizer):
        return None
    raise _unsavable(scaler)


def _range_field(target: Range) -> bytes:
    return b"" if target is None else struct.pack(">2d", *target)


def _put_statistics(file: IO[bytes], scaler: Any) -> None:
    for values in (scaler.mean, scaler.std) if _target(scaler) is None else (scaler.min, scaler.max):
        if values is None:
            raise ConfigurationError(f"The {type(scaler).__name__} has no statistics to save. Call its fit first.")
        row = np.reshape(values, (1, -1))
        put_array(file, row if row.dtype.kind == "f" else row.astype(np.float64))

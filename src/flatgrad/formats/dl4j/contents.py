"""The entries of a model file, opened but not yet made into a network."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.errors import FormatError
from flatgrad.formats import normalizers
from flatgrad.formats.archive import Archive
from flatgrad.formats.dl4j import sidecar
from flatgrad.formats.dl4j.document import blueprint, parse
from flatgrad.formats.dl4j.legacy import upgrade
from flatgrad.formats.dl4j.schema import Json, get, located
from flatgrad.formats.nd4j import take_array, take_buffer_header, take_shape
from flatgrad.formats.sniffing import identify, identify_zip
from flatgrad.formats.streams import Readable, name_of, reading_seekable

CONFIGURATION, PARAMS, STATE, NO_PARAMS = (
    "configuration.json",
    "coefficients.bin",
    "updaterState.bin",
    "noParams.marker",
)
METADATA, PADDING = "flatgrad-metadata.json", "flatgrad-padding.bin"
BOOKMARK = "flatgrad-resume.msgpack"
UNDERSTOOD = (CONFIGURATION, PARAMS, STATE, NO_PARAMS, normalizers.ENTRY, sidecar.ENTRY, METADATA, PADDING, BOOKMARK)
SHARING_STATE = "sharingState.bin"
"""What the workers of gradient sharing keep to themselves. It passes through `Origin.entries`."""


@dataclass(frozen=True)
class Origin:
    """What `net.origin` keeps of a file, so that saving again loses nothing.

    Attributes:
        release: What wrote it, as far as can be told.
        document: Its configuration in the current dialect, with the keys that flatgrad does not use.
        entries: The entries that flatgrad does not use.
        java_classes: The Java names of the classes that `custom` supplied, by their Python names.
        has_old_state: Whether its updater state was in the layout from before DL4J 0.9.
    """

    release: str = ""
    document: Json = field(default_factory=dict, repr=False)
    entries: dict[str, bytes] = field(default_factory=dict, repr=False)
    java_classes: dict[str, str] = field(default_factory=dict)
    has_old_state: bool = False


class VectorHeader(NamedTuple):
    shape: list[int]
    type_name: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Contents:
    """An open model file. `document` is in the current dialect; `exact` is `sidecar`, unless that is out of date."""

    def __init__(self, archive: Archive) -> None:
        self.archive, self.title, self.limits = archive, archive.title, archive.limits
        self.document = self._json(CONFIGURATION)
        self.sidecar = None
        if sidecar.ENTRY in archive.entries:
            source = self._json(sidecar.ENTRY)
            if METADATA in archive.entries:
                source["metadata"] = self._json(METADATA)
            with self.blaming(sidecar.ENTRY):
                self.sidecar = sidecar.read_sidecar(source)
        self.exact = self.sidecar if self.sidecar and self.sidecar.describes(self.document) else None
        with self.blaming(CONFIGURATION):
            self.dialect = upgrade(self.document)
            self.plan = blueprint(self.document, self.limits)
            self.iteration, self.epoch = (get(self.document, name, int, 0) for name in ("iterationCount", "epochCount"))
        self.release = f"flatgrad {self.sidecar.flatgrad_version}" if self.sidecar else self.dialect.release

    @contextmanager
    def blaming(self, entry: str) -> Iterator[None]:
        with located(f"Cannot load {self.title} ({entry})"):
            yield

    def _json(self, entry: str) -> Json:
        size = self.archive.size(entry)
        # Metadata that is not compressed claims no more than the file holds.
        if entry != METADATA or size > self.archive.entries[entry].compress_size:
            self.limits.check("json_bytes", f"The size of {entry} in {self.title}", size)
        data = self.archive.read(entry)
        with self.blaming(entry):
            return parse(data, self.limits)

    def header(self, entry: str) -> VectorHeader:
        """What an entry says of its vector. An empty or absent entry has an empty one."""
        if not self.archive.size(entry):
            return VectorHeader([0], str(self.document.get("dataType")))
        with self.archive.open(entry) as fields:
            shape, _ = take_shape(fields, self.limits)
            return VectorHeader(shape, take_buffer_header(fields)[1])

    def vector(self, entry: str) -> np.ndarray:
        if not self.archive.size(entry):
            return np.empty(0, np.float32)
        with self.archive.open(entry) as fields:
            array = take_array(fields, self.limits)
            fields.expect_end()
            if array.dtype.kind != "f" or array.size not in array.shape:
                raise fields.error(
                    f"it should be a vector of real numbers, but is {array.dtype} of shape {array.shape}"
                )
            return array.ravel()


@contextmanager
def opened(source: Readable, limits: Limits) -> Iterator[Contents]:
    title = name_of(source)
    with reading_seekable(source) as file:
        if (kind := identify(file)).name != "zip":
            raise FormatError(f"Cannot load {title}, as it is not a model file: it is {kind.description}.")
        archive = Archive(file, title, limits)
        archive.enter_folder_of(CONFIGURATION)
        if CONFIGURATION not in archive.entries:
            raise FormatError(f"Cannot load {title}, as it is not a model file: it is {identify_zip(archive.entries)}.")
        yield Contents(archive)

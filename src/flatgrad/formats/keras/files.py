"""Keras's containers: the `.keras` zip, the HDF5 file, and a JSON configuration beside a file of weights."""

import io
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.errors import ConfigurationError, FlatgradError, FormatError, UnsupportedError, import_extra
from flatgrad.formats.archive import Archive
from flatgrad.formats.dl4j.document import parse
from flatgrad.formats.dl4j.schema import Json, get, located
from flatgrad.formats.sniffing import identify, identify_zip
from flatgrad.formats.streams import Readable, name_of, reading_seekable

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"

_PLAIN_FILTERS = {1, 2, 3}
"""Deflate, shuffle and the checksum. For any other, HDF5 would look for a plug-in to run."""

_STATE_PER_WEIGHT = 5
"""The most that an optimizer keeps: three slots, a moving average and an accumulated gradient."""

NOT_FOLLOWED = "Links in an HDF5 file are not followed."


class Named(NamedTuple):
    name: str
    array: np.ndarray


@dataclass
class Weights:
    """The arrays of an HDF5 file, in one of two forms.

    Attributes:
        by_layer: The older form: for each top-level layer that has any, its weights in Keras's order.
        by_path: The form of `.keras` and `.weights.h5`, with paths such as "layers/dense/vars/0".
        optimizer: The optimizer's variables in Keras's order, in either form.
    """

    by_layer: dict[str, list[Named]] | None = None
    by_path: dict[str, np.ndarray] = field(default_factory=dict)
    optimizer: list[np.ndarray] = field(default_factory=list)


@dataclass
class Saved:
    """What a file says. `version` and `backend` are empty where it does not tell.

    Attributes:
        trained_shapes: Those of the trainable weights, which only a model in memory tells.
    """

    model: Json | None = None
    training: Json | None = None
    weights: Weights | None = None
    version: str = ""
    backend: str = ""
    trained_shapes: list[tuple[int, ...]] | None = None


def is_keras(source: Readable, limits: Limits) -> bool:
    """Whether a file is in one of the containers in which Keras saves whole models."""
    with reading_seekable(source) as file:
        kind = identify(file).name
        return kind == "hdf5" or (kind == "zip" and CONFIG in _archive(file, name_of(source), limits).entries)


def read_saved(source: Readable, weights: Readable | None, limits: Limits) -> Saved:
    saved, title = _read(source, limits), name_of(source)
    if saved.model is None:
        raise FormatError(
            f"{title} holds no Keras model, at most its weights. "
            "Give the JSON that model.to_json() returns, and this file as weights=."
        )
    if weights is not None:
        other = _read(weights, limits)
        if other.weights is None:
            raise ConfigurationError(f"weights must be a file that Keras saved weights in, but is {name_of(weights)}.")
        saved.weights, saved.version = other.weights, saved.version or other.version
        saved.backend = other.backend or saved.backend
    if saved.weights is None:
        raise FormatError(f"{title} has a model's configuration, but no weights. Give their file as weights=.")
    return saved


def _read(source: Readable, limits: Limits) -> Saved:
    title = name_of(source)
    with reading_seekable(source) as file:
        kind = identify(file)
        if kind.name == "zip":
            return _read_zip(_archive(file, title, limits), limits)
        with located(f"Cannot read {title}"):
            if kind.name == "hdf5":
                return _read_hdf5(file, limits)
            if kind.name == "json":
                return _with_model(_json(file.read(limits.json_bytes + 1), limits))
            raise FormatError(f"It is not a Keras model: it is {kind.description}.")


def _archive(file: IO[bytes], title: str, limits: Limits) -> Archive:
    archive = Archive(file, title, limits)
    archive.enter_folder_of(CONFIG)
    return archive


def _json(data: bytes, limits: Limits) -> Json:
    limits.check("json_bytes", "The size of its JSON", len(data))
    return parse(data, limits)


def _with_model(model: Json) -> Saved:
    version, backend = get(model, "keras_version", str, ""), get(model, "backend", str, "")
    return Saved(model, get(model, "compile_config", dict, None), None, version, backend)


def _read_zip(archive: Archive, limits: Limits) -> Saved:
    if CONFIG not in archive.entries:
        is_ours = "configuration.json" in archive.entries
        content = "a DL4J model. Open it with flatgrad.load" if is_ours else identify_zip(archive.entries)
        raise FormatError(f"Cannot read {archive.title}: it is not a Keras model, but {content}.")
    for name in (CONFIG, METADATA):
        limits.check("json_bytes", f"The size of {name} in {archive.title}", archive.size(name))
    texts = {name: archive.read(name) for name in (CONFIG, METADATA) if name in archive.entries}
    data = archive.read(WEIGHTS) if WEIGHTS in archive.entries else None
    with located(f"Cannot read {archive.title}"):
        saved = _with_model(parse(texts[CONFIG], limits))
        saved.version = get(parse(texts.get(METADATA, b"{}"), limits), "keras_version", str, "3")
        saved.weights = None if data is None else _read_hdf5(io.BytesIO(data), limits).weights
    return saved


def _read_hdf5(file: IO[bytes], limits: Limits) -> Saved:
    h5py = import_extra("h5py", "keras")
    packed = file.seek(0, io.SEEK_END)
    with _damage(), h5py.File(file, "r") as root:
        objects = {"": root}

        def collect(path: str, item: Any) -> None:
            objects[path] = item
            limits.check("hdf5_parts", "The number of its groups and datasets", len(objects))
            limits.check("json_depth", "The nesting of its groups", path.count("/"))

        root.visititems(collect)  # this goes along hard links only, and to each object once
        folder = "model_weights" if "model_weights" in objects else ""
        datasets = {path: item for path, item in objects.items() if isinstance(item, h5py.Dataset)}
        slots = {path: datasets.pop(path) for path in list(datasets) if re.match("optimizer(_weights)?/", path)}
        arrays = _arrays(datasets, packed, limits)
        state = _arrays(slots, packed, replace(limits, parameters=_STATE_PER_WEIGHT * limits.parameters))
        optimizer = _in_order(state, objects)
        texts = {name: _text(root.attrs[name]) for name in ("model_config", "training_config") if name in root.attrs}
        model, training = (
            _json(texts[name].encode(), limits) if name in texts else None
            for name in ("model_config", "training_config")
        )
        version, backend = (_text(root.attrs.get(name, "")) for name in ("keras_version", "backend"))
        if not any(name.startswith("layer_names") for name in objects[folder].attrs):
            by_path = {_usual(path): array for path, array in arrays.items()}
            return Saved(model, training, Weights(None, by_path, optimizer), version, backend)
        if own := [path for path in arrays if "top_level_model_weights/" in path]:
            raise UnsupportedError(f"No layer has a use for the weight {own[0]!r}, which is the model's own.")
        by_layer = {}
        for layer in dict.fromkeys(_listed(objects[folder], "layer_names")):
            group = f"{folder}/{layer}".lstrip("/")
            if names := _listed(_at(objects, group), "weight_names"):
                by_layer[layer] = [Named(name, _at(arrays, f"{group}/{name}")) for name in names]
        return Saved(model, training, Weights(by_layer, {}, optimizer), version, backend)


def _in_order(state: dict[str, np.ndarray], objects: dict[str, Any]) -> list[np.ndarray]:
    """The optimizer's variables, or those of the one inside a wrapper."""
    if "optimizer_weights" in objects:
        return [
            _at(state, f"optimizer_weights/{name}") for name in _listed(objects["optimizer_weights"], "weight_names")
        ]
    by_path = {_usual(path): array for path, array in state.items()}
    folder = "optimizer/inner_optimizer/vars" if "optimizer/inner_optimizer/vars/0" in by_path else "optimizer/vars"
    paths = itertools.takewhile(by_path.__contains__, (f"{folder}/{number}" for number in itertools.count()))
    return [by_path[path] for path in paths]


def overwrite(file: str, arrays: dict[str, np.ndarray]) -> None:
    """Put new values into a file of weights, by the paths that `Weights` has."""

    def put(path: str, item: Any) -> None:
        if _usual(path) in arrays:
            item[...] = arrays[_usual(path)]

    with import_extra("h5py", "keras").File(file, "r+") as root:
        root.visititems(put)


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except FlatgradError:
        raise
    except (OSError, RuntimeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"The HDF5 is cut short or damaged ({error}). Copy or download it again.") from None


def _arrays(datasets: dict[str, Any], packed: int, limits: Limits) -> dict[str, np.ndarray]:
    """The datasets of numbers. What they claim is checked before any is read."""
    numeric = {path: data for path, data in datasets.items() if data.dtype.kind in "fiub" and data.shape is not None}
    unpacked = chunks = 0
    for path, data in numeric.items():
        storage = data.id.get_create_plist()
        filters = {storage.get_filter(index)[0] for index in range(storage.get_nfilters())}
        if data.external or data.is_virtual:
            raise FormatError(f"The values of {path!r} are in another file. {NOT_FOLLOWED}")
        if filters - _PLAIN_FILTERS:
            raise UnsupportedError(f"{path!r} is packed with a filter other than gzip. Save it again with Keras.")
        limits.check("array_size", f"The size of {path!r}", math.prod(data.shape))
        # HDF5 unpacks whole chunks, and takes some kilobytes for each, even if it is not in the file.
        count = math.prod(-(-size // step) for size, step in zip(data.shape, data.chunks or (), strict=False))
        unpacked += count * math.prod(data.chunks or data.shape) * data.dtype.itemsize
        chunks += count
    limits.check("hdf5_parts", "The number of its chunks", chunks)
    limits.check("parameters", "The number of weights", sum(math.prod(data.shape) for data in numeric.values()))
    if unpacked > limits.json_bytes:
        limits.check("compression_ratio", "Its compression ratio", -(-unpacked // packed))
    return {path: np.asarray(data[()]) for path, data in numeric.items()}


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _listed(group: Any, key: str) -> list[str]:
    """A list of names, which Keras splits over numbered attributes if it is long."""
    numbered = itertools.takewhile(group.attrs.__contains__, (f"{key}{number}" for number in itertools.count()))
    return [_text(name) for part in ([key] if key in group.attrs else numbered) for name in group.attrs[part]]


def _at(objects: dict[str, Any], path: str) -> Any:
    if (found := objects.get(re.sub("/+", "/", path))) is None:
        raise FormatError(f"It lists {path!r}, but does not hold it. {NOT_FOLLOWED}")
    return found


def _usual(path: str) -> str:
    """A path as Keras 3 writes it on Linux."""
    return path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers").replace("/_", "/")

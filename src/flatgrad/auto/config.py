"""Network files: a network's arguments as TOML or JSON. A table with a "type" is one of flatgrad's classes."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatgrad.core.limits import Limits
from flatgrad.errors import ConfigurationError, FormatError
from flatgrad.formats.classes import find_class
from flatgrad.formats.dl4j.document import children_of, depth_of

_KEY_PART = rb"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_KEY = re.compile(rb"(?:%b)(?:[ \t]*+\.[ \t]*+(?:%b))*+" % (_KEY_PART, _KEY_PART))


@dataclass(frozen=True)
class Config:
    """A chain has `layers`. A graph has `vertices`, and `inputs` and `outputs` among its `settings`."""

    layers: tuple[Any, ...] | None
    vertices: dict[str, tuple[Any, ...]] | None
    settings: dict[str, Any]


def read_config(path: Path, limits: Limits) -> Config:
    with path.open("rb") as file:
        data = file.read(limits.json_bytes + 1)
    limits.check("json_bytes", f"The size of {path}", max(len(data), path.stat().st_size))
    is_toml = path.suffix.lower() == ".toml"
    if is_toml:  # tomllib takes quadratic time and memory for a dotted key
        parts = (len(re.findall(_KEY_PART, key)) for key in _KEY.findall(data))
        limits.check("json_depth", f"The nesting of {path}", max(parts, default=0))
    try:
        text = data.decode("utf-8-sig")
        content = tomllib.loads(text) if is_toml else json.loads(text)
    except RecursionError:
        raise FormatError(f"{path} is nested too deeply to describe a network. Check its brackets.") from None
    except ValueError as error:
        raise FormatError(f"{path} cannot be read: {error}. A network file is JSON, or TOML if named .toml.") from None
    limits.check("json_depth", f"The nesting of {path}", depth_of(content))
    settings = dict(content) if isinstance(content, dict) else {"layers": content}
    layers, vertices = settings.pop("layers", None), settings.pop("vertices", None)
    for members in (layers, vertices):
        limits.check("vertices", f"The number of layers in {path}", len(children_of(members)))
    if "confs" in settings or "networkInputs" in settings:
        raise FormatError(f"{path} is a DL4J configuration. Save the network with ModelSerializer, and give --resume.")
    settings = {key: _built(value, f"{path}, {key}") for key, value in settings.items()}
    if isinstance(layers, list) and vertices is None:
        return Config(_built(layers, f"{path}, layers"), None, settings)
    if isinstance(vertices, dict) and layers is None and {"inputs", "outputs"} <= set(settings):
        wired = {name: _wired(entry, f"{path}, vertex {name!r}") for name, entry in vertices.items()}
        return Config(None, wired, settings)
    raise FormatError(f'{path} must have a list "layers", or for a graph, "inputs", "vertices" and "outputs".')


def _wired(entry: Any, where: str) -> tuple[Any, ...]:
    if not (isinstance(entry, dict) and isinstance(entry.get("inputs"), list)):
        raise FormatError(f'{where}: a vertex needs a "type" and a list "inputs".')
    return _built({key: value for key, value in entry.items() if key != "inputs"}, where), *entry["inputs"]


def _built(value: Any, where: str) -> Any:
    if isinstance(value, list):
        return tuple(_built(item, f"{where}[{index}]") for index, item in enumerate(value))
    if not isinstance(value, dict):
        return value
    fields = {key: _built(item, f"{where}.{key}") for key, item in value.items() if key != "type"}
    if "type" not in value:
        return {int(key) if key.isdecimal() else key: item for key, item in fields.items()}
    try:
        return find_class(str(value["type"]))(**fields)
    except (ConfigurationError, TypeError, ValueError) as error:
        raise ConfigurationError(f"{where}: {error}") from None

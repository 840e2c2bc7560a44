"""What a model file holds, whether or not it can be loaded."""

from dataclasses import dataclass
from typing import Any

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.errors import FlatgradError
from flatgrad.formats.dl4j.contents import PARAMS, STATE, opened
from flatgrad.formats.dl4j.descriptions import decode
from flatgrad.formats.dl4j.document import VertexEntry
from flatgrad.formats.dl4j.layers import unwrapped
from flatgrad.formats.dl4j.schema import CLASS, Json, Reading, short_name
from flatgrad.formats.dl4j.stages import stages_of
from flatgrad.formats.streams import Readable

_DTYPES = {"DOUBLE": "float64", "HALF": "float16", "BFLOAT16": "bfloat16"}


@dataclass(frozen=True)
class LayerInfo:
    """A layer or vertex in DL4J's terms. `kind` is its class, in full if flatgrad does not support it."""

    name: str
    kind: str
    inputs: tuple[str, ...]
    n_in: int | None
    n_out: int | None
    activation: str | None
    updater: str | None
    supported: bool


@dataclass(frozen=True)
class ModelInfo:
    """A model file. `n_params` and `state_size` are the lengths of its vectors; `layers` is in flat order."""

    kind: str
    release: str
    dtype: str
    n_params: int
    state_size: int
    iteration: int
    epoch: int
    entries: tuple[str, ...]
    layers: tuple[LayerInfo, ...]


def describe(source: Readable, *, limits: Limits = DEFAULT_LIMITS) -> ModelInfo:
    """Look into a model file without reading its weights. Its layers need not be supported."""
    with opened(source, limits) as contents:
        params, plan = contents.header(PARAMS), contents.plan
        exact = {vertex.name: vertex.description for vertex in contents.exact.vertices} if contents.exact else {}
        return ModelInfo(
            kind="ComputationGraph" if plan.is_graph else "MultiLayerNetwork",
            release=contents.release,
            dtype=_DTYPES.get(params.type_name, "float32"),
            n_params=params.size,
            state_size=contents.header(STATE).size,
            iteration=contents.iteration,
            epoch=contents.epoch,
            entries=tuple(contents.archive.entries),
            layers=tuple(_layer_info(entry, exact.get(entry.name)) for entry in plan.flat),
        )


def _layer_info(entry: VertexEntry, description: Json | None) -> LayerInfo:
    try:
        stages_of(entry, Reading()) if description is None else decode(description, {})
        is_supported = True
    except FlatgradError:
        is_supported = False
    chain = unwrapped(entry.body) if entry.body else list(entry.preprocessors) or [{}]
    core, kinds = chain[-1], [str(source.get(CLASS)) for source in chain]
    n_in, n_out = (size if isinstance(size := core.get(name), int) and size > 0 else None for name in ("nin", "nout"))
    alias = chain[0].get("layerName")
    return LayerInfo(
        name=alias if isinstance(alias, str) else entry.name,
        kind=" of ".join(map(short_name, kinds) if is_supported else kinds),
        inputs=entry.sources,
        n_in=n_in,
        n_out=n_out,
        activation=_kind_of(core.get("activationFn"), "Activation"),
        updater=_kind_of(core.get("iupdater") or core.get("updater")),
        supported=is_supported,
    )


def _kind_of(source: Any, prefix: str = "") -> str | None:
    return short_name(str(source.get(CLASS))).removeprefix(prefix) if isinstance(source, dict) else None

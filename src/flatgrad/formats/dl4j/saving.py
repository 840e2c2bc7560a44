"""Writing a model file."""

import json
import warnings
import zipfile
from dataclasses import replace

import numpy as np

from flatgrad.core.limits import DEFAULT_LIMITS
from flatgrad.data.normalizers import ImageScaler, MinMaxScaler, MultiNormalizer, Scaler
from flatgrad.errors import ConfigurationError, FlatgradWarning
from flatgrad.formats import normalizers
from flatgrad.formats.dl4j import sidecar
from flatgrad.formats.dl4j.absent import AbsentNormalizer, hides_its_state
from flatgrad.formats.dl4j.bounds import claims, pad, write_unpacked
from flatgrad.formats.dl4j.contents import (
    BOOKMARK,
    CONFIGURATION,
    METADATA,
    NO_PARAMS,
    PARAMS,
    SHARING_STATE,
    STATE,
    Origin,
)
from flatgrad.formats.dl4j.disagreements import note_surprises
from flatgrad.formats.dl4j.document import depth_of, in_java_order, merged
from flatgrad.formats.dl4j.schema import Json, Writing
from flatgrad.formats.dl4j.stand_ins import stand_in
from flatgrad.formats.dl4j.vectors import in_other_block_order, in_other_layout
from flatgrad.formats.dl4j.writer import write_document
from flatgrad.formats.nd4j import put_array, type_name
from flatgrad.formats.streams import Destination, name_of, writing
from flatgrad.functions.losses import FunctionLoss
from flatgrad.network.bookmark import without_callbacks
from flatgrad.network.network import Network
from flatgrad.network.records import stored_metadata
from flatgrad.runtime.normalizing import normalizer_of

_ZIP64_FROM = 2**31 - 2**27
_LARGEST_FOR_JAVA = 2**31 - 1
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")


def save(net: Network, destination: Destination, *, save_updater: bool = True) -> None:
    """Write a network to a path or an open binary file, as a zip that both `load` and DL4J open.

    It holds the parameters, the updater state, the counters, the normalizer and `net.metadata`, so that training goes
    on after `load` exactly as it would have. A path is replaced in one step: on any failure, an earlier file stays
    whole. A `FlatgradWarning` says so if DL4J would compute something else from the file.

    Args:
        save_updater: False leaves the updater state out, which makes a smaller file for prediction.
    """
    if not isinstance(net, Network):
        raise ConfigurationError(f"save takes a network and then a path, but its first argument is {net!r:.60}.")
    check_name(destination)
    functions = {loss for head in net.graph.heads.values() if isinstance(loss := head.loss_function, FunctionLoss)}
    if len({(loss.name, loss.function) for loss in functions}) > len({loss.name for loss in functions}):
        raise ConfigurationError(
            "Two losses are different functions of the same name, which a file cannot tell apart. "
            'Define them with def, or name them with fg.losses.FunctionLoss(function, "name").'
        )
    origin = net.origin if isinstance(net.origin, Origin) else Origin()
    context = Writing(type_name(net.dtype), origin.java_classes)
    with net.engine.state.lock:  # another thread may be training
        held = stand_in(net)
        document = in_java_order(_with_foreign_keys(write_document(held, context), origin.document))
        note_surprises(net, context, with_state=save_updater)
        params, state = in_other_layout(held, *map(held.to_numpy, (held.params, held.updater.state)), for_file=True)
        state = in_other_block_order(held, state, for_file=True)
        vectors = {PARAMS: params} | ({STATE: state} if save_updater and state.size else {})
        others = origin.entries | {sidecar.ENTRY: sidecar.sidecar_bytes(net, document, origin.java_classes)}
        if STATE in others:  # as it was loaded, for an updater that was not supplied
            is_unread = save_updater and any(hides_its_state(block.updater) for block in net.updater.blocks)
            (vectors if is_unread else others).pop(STATE, None)
        bookmark = net.engine.state.encoded_bookmark()
        if bookmark := bookmark if save_updater else without_callbacks(bookmark):
            others[BOOKMARK] = bookmark
        if not save_updater:
            others.pop(SHARING_STATE, None)
        if net.normalizer is not None:
            others[normalizers.ENTRY] = _normalizer_bytes(net)
        configuration, described, metadata = _json_entries(document, others[sidecar.ENTRY])
        others[sidecar.ENTRY] = described
        if not params.size:
            others[NO_PARAMS] = b""
        with writing(destination) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            with archive.open(CONFIGURATION, "w") as entry:
                entry.write(configuration)
            for name, vector in vectors.items():
                with archive.open(name, "w", force_zip64=vector.nbytes > _ZIP64_FROM) as entry:
                    if vector.size:
                        put_array(entry, vector[None])
            for name, data in others.items():
                with archive.open(name, "w", force_zip64=len(data) > _ZIP64_FROM) as entry:
                    entry.write(data)
            if metadata:
                write_unpacked(archive, METADATA, metadata)
            pad(archive)
        needs = [(limit, value) for limit, _, value in claims(held.graph)]
    sizes = {info.filename: info.file_size for info in archive.infolist()}
    needs += [("json_bytes", sizes[name]) for name in (CONFIGURATION, sidecar.ENTRY)]
    needs += [("json_depth", depth_of({"metadata": stored_metadata(net.engine)})), ("entry_bytes", max(sizes.values()))]
    needs += [("array_size", vector.size) for vector in vectors.values()]
    for name in (name for name, size in sizes.items() if size > _LARGEST_FOR_JAVA):
        replace(context, name=name).note("DL4J cannot load the file, as it refuses an entry over 2 GiB")
    _warn(context, {limit: value for limit, value in sorted(needs) if value > getattr(DEFAULT_LIMITS, limit)})


def check_name(destination: Destination) -> None:
    """A model that came from Keras is easily saved over its source, which Keras could then not open."""
    if (name := name_of(destination))[:-1].lower().endswith(_KERAS_SUFFIXES):
        raise ConfigurationError(
            f"{name} is the name of a Keras file, but a model is saved as DL4J's zip, which Keras cannot open. "
            "Choose a name that ends in .zip."
        )


def _warn(context: Writing, limits: dict[str, int]) -> None:
    notes = [f" {text} (in {', '.join(dict.fromkeys(names))})." for text, names in context.notes.items()]
    raised = ", ".join(f"{limit}={value}" for limit, value in limits.items())
    if notes or limits:
        how = f", but it is so large that load needs limits=flatgrad.Limits({raised})" if limits else ""
        message = f"The model is saved, and loads exactly in flatgrad{how}.{''.join(notes)}"
        warnings.warn(message, FlatgradWarning, stacklevel=3)


def _json_entries(document: Json, described: bytes) -> tuple[bytes, bytes, bytes | None]:
    """The configuration and `flatgrad.json` within the limit on JSON, and the metadata that had to leave the latter."""
    if len(configuration := json.dumps(document, indent=1).encode()) > DEFAULT_LIMITS.json_bytes:
        configuration = _compact(document)
    if len(described) <= DEFAULT_LIMITS.json_bytes:
        return configuration, described, None
    content = json.loads(described)
    return configuration, _compact(content | {"metadata": {}}), _compact(content["metadata"])


def _compact(content: Json) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _normalizer_bytes(net: Network) -> bytes:
    """DL4J has an `ImageScaler` only alone. Beside other scalers, it is written as the same map of each channel."""

    def ranged(scaler: Scaler | None, name: str) -> Scaler | None:
        if type(scaler) is not ImageScaler:
            return scaler
        channels = (graph.inputs[name] if name in graph.inputs else graph.nodes[name].shape)[0] or 1
        return MinMaxScaler(scaler.low, scaler.high, np.zeros(channels), np.full(channels, float(scaler.max_pixel)))

    normalizer, graph = normalizer_of(net.engine.validator), net.graph
    if isinstance(normalizer, AbsentNormalizer):
        return normalizer.data
    if isinstance(normalizer, Scaler) and (own := normalizer.labels) and ImageScaler in (type(normalizer), type(own)):
        normalizer = MultiNormalizer([normalizer] * len(graph.inputs), [own] * len(graph.outputs))
    if type(normalizer) is MultiNormalizer and ImageScaler in map(type, (*normalizer.inputs, *normalizer.labels)):
        inputs, labels = map(ranged, normalizer.inputs, graph.inputs), map(ranged, normalizer.labels, graph.outputs)
        normalizer = MultiNormalizer(list(inputs), list(labels))
    return normalizers.normalizer_bytes(normalizer)


def _with_foreign_keys(fresh: Json, old: Json) -> Json:
    """These keys are tables by name, in which an old entry would be a vertex that is gone, not a foreign key."""
    if ("confs" in fresh) != ("confs" in old):
        return merged(fresh, None)
    tables = {
        name: {member: entry for member, entry in old[name].items() if member in fresh[name]}
        for name in ("vertices", "vertexInputs", "inputPreProcessors")
        if name in fresh and isinstance(old.get(name), dict)
    }
    return merged(fresh, old | tables)

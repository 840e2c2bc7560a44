"""A network as an ONNX model: its inputs, its normalizer and its metadata."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

import flatgrad
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.formats.export.network import Blueprint
from flatgrad.formats.export.values import FLOAT, INT64, ExportedArray
from flatgrad.formats.onnx.builder import OPSET, OnnxBuilder, OnnxDims, as_utf8, check_size
from flatgrad.formats.onnx.checks import checked_inputs
from flatgrad.layers.embedding import EmbeddingSequence
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.network.network import Network
from flatgrad.runtime.indices import integer_ports

_AXES = {1: (), 2: ("time",), 3: ("height", "width"), 4: ("depth", "height", "width")}


def build_model(net: Network, *, normalize: bool | None, masks: bool) -> onnx.ModelProto:
    blueprint = Blueprint(net, normalize, "float32")
    check_size(4 * net.n_params)
    dims = {name: _input_dims(net, name) for name in net.graph.inputs}
    mask_names = {name: _own(net, name, "mask") for name in dims if masks and _is_sequence(net, name)}
    if masks and not mask_names:
        raise ConfigurationError("masks=True adds a mask to each input that is a sequence, but this network has none.")
    output_names = ["output"] if isinstance(net, MultiLayerNetwork) else list(net.graph.outputs)
    ports = _distinct([*dims, *output_names, *mask_names.values()])
    output_names, mask_ports = ports[len(dims) :][: len(output_names)], ports[len(dims) + len(output_names) :]
    ops = OnnxBuilder(ports)

    integers = integer_ports(net.graph, np.dtype("float32"))
    arrays = {
        name: ops.input(port, ("batch", *_outer(net, dims[name])), INT64 if "x/" + name in integers else FLOAT)
        for name, port in zip(dims, ports, strict=False)
    }
    given_masks = {
        name: ops.input(port, ("batch", dims[name][-1])) for name, port in zip(mask_names, mask_ports, strict=True)
    }
    checked = checked_inputs(ops, net, arrays, given_masks)
    inputs = {name: blueprint.enter(ops, x, given_masks.get(name)) for name, x in checked.items()}
    tied = {tie.param.key for node in net.graph.nodes.values() for tie in node.ties}

    def weights(name: str) -> tuple[Mapping[str, ExportedArray], bool]:
        ops.prefix, table = name, net.param_table
        return {
            p.spec.key: (ops.shared if p.key in tied else ops.constant)(net.to_numpy(table[p.key]), p.spec.key)
            for p in net.graph.nodes[name].params
        }, False

    results = zip(output_names, blueprint.forward(ops, inputs, weights).values(), strict=True)
    outputs = {name: _described(net, blueprint.outward(y)) for name, y in results}

    graph = ops.graph(type(net).__name__, [*arrays.values(), *given_masks.values()], outputs)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=opsets, producer_name="flatgrad", producer_version=flatgrad.__version__
    )
    onnx.helper.set_model_props(model, _properties(net.metadata))
    return model


def serialized(model: onnx.ModelProto) -> bytes:
    """The size is summed by parts, as protobuf cannot measure a message that is too large."""
    parts = (*model.graph.initializer, *model.graph.node, *model.metadata_props)
    check_size(sum(part.ByteSize() for part in parts))
    check_size(len(content := model.SerializeToString()))
    return content


def _own(net: Network, name: str, word: str) -> str:
    """A name that belongs to one input."""
    return word if len(net.graph.inputs) == 1 else as_utf8(f"{name}_{word}")


def _distinct(names: Iterable[str]) -> list[str]:
    """ONNX takes no name twice, and no empty one. The later of two gets an underscore at its end."""
    wanted, ports = [as_utf8(name) for name in names], list[str]()
    for name in wanted:
        port = name
        while not port or port in ports or (port != name and port in wanted):
            port += "_"
        ports.append(port)
    return ports


def _outer(net: Network, sizes: OnnxDims) -> OnnxDims:
    return (*sizes[1:], sizes[0]) if net.channels_last else sizes


def _is_sequence(net: Network, name: str) -> bool:
    readers = (node.core for node in net.graph.nodes.values() if name in node.inputs)
    return len(net.graph.inputs[name]) == 2 or any(isinstance(reader, EmbeddingSequence) for reader in readers)


def _input_dims(net: Network, name: str) -> OnnxDims:
    """Channels first, with a name for each open axis. Time is left open unless a layer depends on its length."""
    shape = net.graph.inputs[name]
    if not _is_sequence(net, name):
        return (
            shape[0],
            *(size or _own(net, name, axis) for size, axis in zip(shape[1:], _AXES[len(shape)], strict=True)),
        )
    try:
        net.graph.shapes_for(net.graph.inputs | {name: (*shape[:-1], None)})
    except ShapeError:
        return shape
    return (*shape[:-1], _own(net, name, "time"))


def _described(net: Network, y: ExportedArray) -> ExportedArray:
    """Shape inference loses the name of the batch axis where inputs meet."""
    dims = y.handle.dims
    return y if net.graph.changes_batch else ExportedArray(y.builder, replace(y.handle, dims=("batch", *dims[1:])))


def _properties(metadata: Mapping[str, object]) -> dict[str, str]:
    as_json = partial(json.dumps, ensure_ascii=False, default=lambda array: array.tolist())
    try:
        texts = {key: as_json(value) for key, value in metadata.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigurationError(f"net.metadata must hold JSON values and NumPy arrays only: {error}.") from None
    return {as_utf8(str(key)): as_utf8(text) for key, text in texts.items()}

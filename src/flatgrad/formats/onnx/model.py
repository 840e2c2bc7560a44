"""A network as an ONNX model: its inputs, its normalizer and its metadata."""

import json
from collections.abc import Mapping
from dataclasses import replace

import onnx

import flatgrad
from flatgrad.errors import ConfigurationError, ShapeError, UnsupportedError
from flatgrad.formats.export.network import Blueprint
from flatgrad.formats.export.values import Value
from flatgrad.formats.onnx.builder import OPSET, Dims, OnnxBuilder
from flatgrad.layers.embedding import EmbeddingSequence
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.network.network import Network

_AXES = {1: (), 2: ("time",), 3: ("height", "width"), 4: ("depth", "height", "width")}


def build_model(net: Network, *, normalize: bool | None, masks: bool) -> onnx.ModelProto:
    blueprint = Blueprint(net, normalize, "float32")
    if 4 * net.n_params >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedError(f"An ONNX file holds 2 GB, which is too little for {net.n_params:,} parameters.")
    dims = {name: _input_dims(net, name) for name in net.graph.inputs}
    mask_names = {name: _own(net, name, "mask") for name in dims if masks and _is_sequence(net, name)}
    if masks and not mask_names:
        raise ConfigurationError("masks=True adds a mask to each input that is a sequence, but this network has none.")
    output_names = ["output"] if isinstance(net, MultiLayerNetwork) else list(net.graph.outputs)
    ops = OnnxBuilder([*dims, *mask_names.values(), *output_names])

    arrays = {name: ops.input(name, ("batch", *_outer(net, sizes))) for name, sizes in dims.items()}
    given_masks = {name: ops.input(port, ("batch", dims[name][-1])) for name, port in mask_names.items()}
    inputs = {name: blueprint.enter(ops, x, given_masks.get(name)) for name, x in arrays.items()}

    def weights(name: str) -> tuple[Mapping[str, Value], bool]:
        ops.prefix, table = name, net.param_table
        params = net.graph.nodes[name].params
        return {p.spec.key: ops.constant(net.to_numpy(table[p.key]), p.spec.key) for p in params}, False

    results = zip(output_names, blueprint.forward(ops, inputs, weights).values(), strict=True)
    outputs = {name: _described(net, blueprint.outward(y)) for name, y in results}

    graph = ops.graph(type(net).__name__, [*arrays.values(), *given_masks.values()], outputs)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=opsets, producer_name="flatgrad", producer_version=flatgrad.__version__
    )
    onnx.helper.set_model_props(model, _properties(net.metadata))
    return model


def _own(net: Network, name: str, word: str) -> str:
    """A name that belongs to one input."""
    return word if len(net.graph.inputs) == 1 else f"{name}_{word}"


def _outer(net: Network, sizes: Dims) -> Dims:
    return (*sizes[1:], sizes[0]) if net.channels_last else sizes


def _is_sequence(net: Network, name: str) -> bool:
    readers = (node.core for node in net.graph.nodes.values() if name in node.inputs)
    return len(net.graph.inputs[name]) == 2 or any(isinstance(reader, EmbeddingSequence) for reader in readers)


def _input_dims(net: Network, name: str) -> Dims:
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


def _described(net: Network, y: Value) -> Value:
    """Shape inference loses the name of the batch axis where inputs meet."""
    dims = y.handle.dims
    return y if net.graph.changes_batch else Value(y.builder, replace(y.handle, dims=("batch", *dims[1:])))


def _properties(metadata: Mapping[str, object]) -> dict[str, str]:
    try:
        return {str(key): json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}
    except TypeError as error:
        raise ConfigurationError(f"net.metadata must hold JSON values only: {error}.") from None

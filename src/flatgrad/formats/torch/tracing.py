"""Follows a module's `forward` with `torch.fx`, and checks the resulting network against the module."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

import msgspec
import numpy as np
import torch
from torch import fx, nn

from flatgrad.core.checks import check_count
from flatgrad.errors import ConfigurationError, FlatgradError, ShapeError, UnsupportedError
from flatgrad.formats.importing.assembly import assemble
from flatgrad.formats.importing.graph_builder import (
    AxisOrderError,
    GraphBuilder,
    SymbolicTensor,
    channels_first,
    channels_last,
)
from flatgrad.formats.torch.from_functions import FUNCTIONS
from flatgrad.formats.torch.from_modules import MODULES, CellStates, FinalStates, Stored
from flatgrad.formats.torch.module import NetworkModule
from flatgrad.functions.losses import Loss
from flatgrad.layers.base import Shape
from flatgrad.layers.embedding import Embedding
from flatgrad.network.chain_and_graph import MultiLayerNetwork
from flatgrad.network.network import Network
from flatgrad.network.records import Record
from flatgrad.runtime.validation import fits

_PROBE_SIZES = (8, 32, 128, 256)

_KEYS = {"W": "weight", "b": "bias", "gamma": "weight", "beta": "bias"}
"""The parameters that different modules may have in common, with their names in PyTorch."""


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # so that a buffer can be cut to an open length


class _Call(nn.Module):
    """Calls a module with just its inputs, so that its other arguments keep their defaults in the trace."""

    def __init__(self, module: nn.Module, count: int) -> None:
        super().__init__()
        self.module, self.count = module, count

    def forward(self, inputs: Any) -> Any:
        return self.module(*(inputs[i] for i in range(self.count)))


def convert(module: Any, input_shape: Any, loss: Loss | str | None, options: Mapping[str, Any]) -> Network:
    if not isinstance(module, nn.Module):
        raise ConfigurationError(f"from_torch takes a torch.nn.Module, but this is a {type(module).__name__}.")
    given = input_shape if isinstance(input_shape, Mapping) else {MultiLayerNetwork.INPUT: input_shape}
    shapes = {name: _checked_shape(shape) for name, shape in given.items()}
    if isinstance(module, NetworkModule):
        own = list(module.blueprint.inputs.values())
        if loss is not None or len(own) != len(shapes) or not all(map(fits, shapes.values(), own)):
            raise ConfigurationError(f"This module came from to_torch. It keeps its loss and its input shapes, {own}.")
        return module.to_network(options)
    try:
        net = traced(module, shapes, loss, options)
        check(net, module, shapes)
    except UnsupportedError as error:
        raise type(error)(f"{error} To train any module as it is, use flatgrad.torch.TrainStep.") from error.__cause__
    TRACED.put(net, Traced(shapes))
    if loss is None:
        net.engine.validator.loss_is_assumed = True
    return net


def _like(module: nn.Module) -> torch.Tensor:
    return next(module.parameters(), torch.zeros((), dtype=torch.float32))


class Traced(msgspec.Struct):
    """The shapes of the inputs with which a network's module was traced."""

    shapes: dict[str, tuple[int | None, ...]]


TRACED = Record("from_torch", Traced)


def traced(module: nn.Module, shapes: Mapping[str, Shape], loss: Any, options: Mapping[str, Any]) -> Network:
    root = _Call(module, len(shapes))
    with _evaluating(module):
        try:
            graph = _Tracer().trace(root)
        except Exception as error:
            raise UnsupportedError(f"{type(module).__name__} cannot be traced with torch.fx: {error}.") from error
        builder, outputs, is_last = _in_either_order(root, graph, shapes, options.get("channels_last"))
    dtype = "float64" if _like(module).dtype == torch.float64 else "float32"
    settings = {"dtype": dtype, **options, "channels_last": is_last}
    return assemble({name: shape or (1,) for name, shape in shapes.items()}, builder.entries, outputs, loss, settings)


def _checked_shape(shape: Any) -> Shape:
    sizes = (shape,) if isinstance(shape, Integral) else shape
    if not isinstance(sizes, Sequence):
        raise ConfigurationError(f"input_shape must be one example's shape, such as (20,), but is {shape!r}.")
    return tuple(size if size is None else check_count("Each size of input_shape", size) for size in sizes)


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _in_either_order(
    root: _Call, graph: fx.Graph, shapes: Mapping[str, Shape], is_last: bool | None
) -> tuple[GraphBuilder, list[str], bool]:
    """Only the layers show where the channels are. If nothing works, the failure that got furthest tells most."""
    failures = []
    for may_transpose, choice in itertools.product((False, True), (False, True) if is_last is None else (is_last,)):
        walk = _Walk(root, GraphBuilder(list(shapes), may_transpose=may_transpose), shapes, choice)
        try:
            return walk.builder, walk.outputs(graph), choice
        except (UnsupportedError, ShapeError) as error:
            failures.append((len(walk.values), not isinstance(error, AxisOrderError), error))
    raise max(failures, key=lambda failure: failure[:2])[2]


def _tensors(result: Any) -> list[Any]:
    """What a `forward` returns, as a flat list."""
    if isinstance(result, Mapping | tuple | list):
        return [
            leaf for part in (result.values() if isinstance(result, Mapping) else result) for leaf in _tensors(part)
        ]
    return [result]


class _Walk:
    """One pass over the traced graph. `values` has the result of each node so far."""

    def __init__(self, root: _Call, builder: GraphBuilder, shapes: Mapping[str, Shape], is_last: bool) -> None:
        self.root, self.builder, self.order = root, builder, channels_last if is_last else channels_first
        self.inputs = []
        for name, shape in shapes.items():
            inner = (*shape[-1:], *shape[:-1]) if is_last else shape
            self.inputs.append(
                SymbolicTensor(name, inner, self.order(len(shape))) if shape else SymbolicTensor(name, (1,), (0,))
            )
        self.values: dict[fx.Node, Any] = {}

    def outputs(self, graph: fx.Graph) -> list[str]:
        *nodes, end = graph.nodes
        for node in nodes:
            self.values[node] = self.inputs if node.op == "placeholder" else self._converted(node)
        results = _tensors(fx.node.map_arg(end.args[0], self.values.__getitem__))
        return [self._output(result).name for result in results]

    def _output(self, y: Any) -> SymbolicTensor:
        """A network has the channels in the same place in its inputs and its outputs."""
        if not isinstance(y, SymbolicTensor) or y.name not in self.builder.entries:
            raise UnsupportedError(f"The module must return tensors that layers computed, but returns {_kind(y)}.")
        axes, self.builder.hint = self.order(len(y.shape)), "output"
        if y.long_axes == replace(y, axes=axes).long_axes:
            return y
        return self.builder.arranged(y, axes, f"The module returns {y.sizes}, but the batch must be the first axis.")

    def _converted(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        target = getattr(node.target, "__name__", node.target).removeprefix("module.")
        if node.op == "get_attr":
            return Stored(target, operator.attrgetter(node.target)(self.root))
        self.builder.begin(target.replace(".", "_"))
        if node.op == "call_module":
            module = self.root.get_submodule(node.target)
            title = f"Module {target!r} ({type(module).__name__})"
            converter, args = MODULES.get(type(module)), (module, *args)
            tensors = {key: getattr(module, name, None) for key, name in _KEYS.items()}
            tied = {key: id(tensor) for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
            learns = {param.requires_grad for param in module.parameters()}
            self.builder.begin(self.builder.hint, id(module), tied, is_frozen=learns == {False})
            if len(learns) > 1:
                raise UnsupportedError(
                    f"{title} is partly frozen, but a layer is frozen as a whole. Give all its parameters the same "
                    "requires_grad."
                )
        else:
            title = f"The call of {target}" + _place(node)
            converter = FUNCTIONS.get(target.removesuffix("_"))
        if converter is None:
            raise UnsupportedError(
                f"{title} has no counterpart among the layers. The documentation lists what from_torch supports."
            )
        try:
            return converter(self.builder, *args, **kwargs)
        except FlatgradError as error:
            raise type(error)(f"{title} cannot be converted. {error}") from None
        except (TypeError, AttributeError, ValueError, IndexError) as error:
            given = ", ".join([*map(_kind, args), *(f"{name}={_kind(value)}" for name, value in kwargs.items())])
            raise UnsupportedError(f"{title} cannot be converted with these arguments: {given}.") from error


def _place(node: fx.Node) -> str:
    paths = [path.removeprefix("module").removeprefix(".") for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f" in module {paths[-1]!r}" if paths and paths[-1] else ""


def _kind(value: Any) -> str:
    if isinstance(value, SymbolicTensor):
        return f"a tensor {value.sizes}"
    if isinstance(value, Stored):
        return f"the tensor {value.name!r}"
    return {FinalStates: "all final states", CellStates: "an LSTM's cell state"}.get(type(value)) or repr(value)


def check(net: Network, module: nn.Module, shapes: Mapping[str, Shape]) -> None:
    """A trace misses hooks and changes in place, so the two are compared on random inputs."""
    like = _like(module)
    rng, size, arrays, tensors = np.random.default_rng(0), _probe_size(net), {}, []
    for shape, port in zip(shapes.values(), net.graph.inputs, strict=True):
        sizes = (3, *(length or size for length in shape))
        tables = [n.core.n_in for n in net.graph.nodes.values() if port in n.inputs and isinstance(n.core, Embedding)]
        arrays[port] = rng.integers(0, min(tables), sizes) if tables else rng.normal(size=sizes)
        tensors.append(torch.tensor(arrays[port], dtype=torch.int64 if tables else like.dtype, device=like.device))
    with torch.no_grad(), _evaluating(module):
        expected = [tensor.double().cpu().numpy().ravel() for tensor in _tensors(module(*tensors))]
    share = 1e-3 if like.device.type == "cpu" and like.dtype.itemsize > 2 else 0.05  # GPUs may round to TF32
    engine = net.engine  # `predict` would count as the user's, when `backpropagate` asks where an error came from
    outputs = engine.activations(engine.validator.features(arrays), net.graph.outputs)
    for ours, theirs in zip(outputs, expected, strict=True):
        bound = share * np.abs(theirs).max() + 1e-6
        if ours.size != theirs.size or not np.allclose(ours.ravel(), theirs, rtol=0, atol=bound, equal_nan=True):
            raise UnsupportedError(
                f"The traced network does not predict what {type(module).__name__} does. Likely causes: a hook, "
                "a tensor that is changed in place and used again, dropout that is on in evaluation mode, "
                "or an attention mask that is not causal."
            )


def _probe_size(net: Network) -> int:
    """A size for the open axes that is large enough for all windows, and within every table of positions."""
    for size in (*_PROBE_SIZES, 2):
        try:
            net.graph.shapes_for({name: tuple(n or size for n in shape) for name, shape in net.graph.inputs.items()})
        except ShapeError:
            continue
        return size
    return _PROBE_SIZES[-1]

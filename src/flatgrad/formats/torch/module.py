"""A network as a PyTorch module."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from flatgrad.errors import ShapeError
from flatgrad.formats.export.network import Blueprint
from flatgrad.formats.export.values import ExportedArray
from flatgrad.formats.torch.operators import TorchBuilder
from flatgrad.graph.structure import Node
from flatgrad.network.network import Network
from flatgrad.runtime.normalizing import normalizer_of
from flatgrad.runtime.validation import by_name


class LayerWeights(torch.nn.Module):
    """One layer's parameters, with DL4J's keys and shapes. Running statistics are buffers."""

    def __init__(self, net: Network, node: Node) -> None:
        super().__init__()
        self.kind, self.keys = type(node.core).__name__, [param.spec.key for param in node.params]
        for param in node.params:
            spec, values = param.spec, torch.from_numpy(net.to_numpy(net.param_table[param.key]).copy())
            if spec.self_updating:
                self.register_buffer(spec.key, values)
            else:
                self.register_parameter(spec.key, torch.nn.Parameter(values, not (spec.frozen or spec.pretrain_only)))

    def extra_repr(self) -> str:
        return ", ".join([self.kind, *(f"{key}: {tuple(getattr(self, key).shape)}" for key in self.keys)])


class NetworkModule(torch.nn.Module):
    """Takes and returns what `predict` does, as tensors. `layers` holds the parameters by vertex name."""

    _scaling: Mapping[str, Any] = {}  # the default serves pickles of earlier releases

    def __init__(self, net: Network, normalize: bool | None = None) -> None:
        super().__init__()
        self.blueprint = Blueprint(net, normalize)
        if self.blueprint.normalizes:
            self._scaling = {"normalizer": copy.deepcopy(normalizer_of(net.engine.validator)), "normalizes": True}
        self._kind, self._structure, self._options = type(net), net.__getstate__()["structure"], net.options
        self.layers = torch.nn.ModuleDict()
        self.keys: dict[str, str] = {}
        for name, node in net.graph.nodes.items():
            key = name.replace(".", "_")
            while not key or hasattr(self.layers, key):  # such as "update", or a layer that is there already
                key += "_"
            self.keys[name], self.layers[key] = key, LayerWeights(net, node)
        # Follows `to`, so that even a network without parameters knows its type and device.
        self.register_buffer("_like", torch.zeros((), dtype=getattr(torch, net.dtype.name)), persistent=False)

    def forward(self, x: Any, mask: Any = None) -> Any:
        blueprint, ops = self.blueprint, TorchBuilder(self._like.dtype, self._like.device)

        def as_value(array: Any, *, holds_indices: bool = False) -> ExportedArray:
            dtype = torch.int64 if holds_indices else ops.dtype
            return ExportedArray(ops, torch.as_tensor(array, dtype=dtype, device=ops.device))

        def weights(name: str) -> tuple[Mapping[str, ExportedArray], bool]:
            layer = self.layers[self.keys[name]]
            return {key: ExportedArray(ops, getattr(layer, key)) for key in layer.keys}, layer.training

        masks = {
            name: as_value(array) for name, array in by_name("mask", mask, blueprint.inputs, required=False).items()
        }
        inputs = {
            name: blueprint.enter(
                ops,
                self._checked(name, as_value(array, holds_indices=blueprint.feeds_embedding(name))),
                masks.get(name),
            )
            for name, array in by_name("x", x, blueprint.inputs, required=True).items()
        }
        results = blueprint.forward(ops, inputs, weights)
        outputs = {name: blueprint.outward(y).handle.contiguous() for name, y in results.items()}
        return outputs if len(outputs) > 1 else outputs[blueprint.outputs[0]]

    def to_network(self, options: Mapping[str, Any]) -> Network:
        """The network that this was made from, with the module's present parameters and fresh updater state."""
        dtype = "float64" if self._like.dtype == torch.float64 else "float32"
        net = object.__new__(self._kind)
        settings = {**self._options, "device": "cpu", "dtype": dtype, **options}
        attributes = {**copy.deepcopy(self._scaling), "iteration": 0, "epoch": 0}
        net.__setstate__({"structure": self._structure, "options": settings, "attributes": attributes})
        net.engine.state.is_imported = True
        table: Any = net.param_table
        for name, node in net.graph.nodes.items():
            for param in node.params:
                values = getattr(self.layers[self.keys[name]], param.spec.key)
                table[param.key] = values.detach().cpu().double().numpy()
        return net

    def _checked(self, name: str, x: ExportedArray) -> ExportedArray:
        wanted, channels = self.blueprint.inputs[name], -1 if self.blueprint.channels_last else 0
        if x.ndim == len(wanted) and wanted[channels] == 1:
            x = x[..., None] if self.blueprint.channels_last else x[:, None]
        if x.ndim != len(wanted) + 1 or wanted[channels] not in (None, x.shape[1:][channels]):
            raise ShapeError(f"Input {name!r} takes examples of shape {wanted}, but has shape {x.shape}.")
        return x

"""Copies a trained network's weights back into the module that it came from."""

import copy

import numpy as np
import torch
from torch import nn

from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.formats.torch.tracing import TRACED, check, traced
from flatgrad.network.network import Network

_MARK = 0.375
"""Added to each element's number, so that no constant is taken for one."""


def copy_back(net: Network, module: nn.Module) -> None:
    """A twin of the module holds each element's number. Converting that shows where every element went."""
    if (record := TRACED.of(net)) is None or not isinstance(module, nn.Module):
        raise ConfigurationError("copy_to_torch takes a network that from_torch made, and then its module.")
    shapes = record.shapes
    twin = copy.deepcopy(module).cpu().double()
    tensors, summed = _learned(twin)
    values = torch.cat([tensor.detach().ravel() for tensor in tensors]).numpy()
    _fill(tensors, np.arange(len(values)) + _MARK, summed)
    twin.requires_grad_()  # what is frozen has no say in where an element goes
    numbers = traced(twin, shapes, None, {"dtype": "float64", "channels_last": net.channels_last}).params - _MARK
    try:
        if len(numbers) != net.n_params:
            raise UnsupportedError(f"It has {len(numbers):,} parameters, but the network has {net.n_params:,}.")
        is_own = (numbers == np.floor(numbers)) & (numbers >= 0) & (numbers < len(values))
        values[numbers[is_own].astype(np.intp)] = net.to_numpy(net.params)[is_own]
        _fill(tensors, values, summed)
        check(net, twin, shapes)
    except UnsupportedError as error:
        raise UnsupportedError(f"This module cannot take the network's weights, and is unchanged. {error}") from None
    module.load_state_dict(twin.state_dict())


def _learned(module: nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """What training changes, and of that the second biases, which a network adds to the first."""
    statistics = [buffer for name, buffer in module.named_buffers() if name.endswith(("running_mean", "running_var"))]
    cells = [part for part in module.modules() if isinstance(part, nn.RNN | nn.LSTM)]
    summed = [param for cell in cells for name, param in cell.named_parameters() if name.startswith("bias_hh")]
    return [*module.parameters(), *statistics], summed


def _fill(tensors: list[torch.Tensor], values: np.ndarray, zeros: list[torch.Tensor]) -> None:
    for tensor, part in zip(tensors, torch.from_numpy(values).split([t.numel() for t in tensors]), strict=True):
        tensor.data.copy_(part.view_as(tensor))
    for tensor in zeros:
        tensor.data.zero_()

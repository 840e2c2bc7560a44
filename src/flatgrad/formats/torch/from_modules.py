"""PyTorch's modules as layers. A converter takes the builder, the module and the arguments of its call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from flatgrad.errors import UnsupportedError
from flatgrad.formats.importing.graph_builder import GraphBuilder, SymbolicTensor
from flatgrad.functions import activations
from flatgrad.layers import noise
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.dense import ActivationLayer, Dense, Dropout
from flatgrad.layers.embedding import Embedding, EmbeddingSequence
from flatgrad.layers.normalization import GroupNormalization, LayerNormalization
from flatgrad.layers.prelu import PReLU
from flatgrad.layers.sequence.recurrent import GRU, LSTM, SimpleRnn
from flatgrad.layers.sequence.wrappers import Bidirectional
from flatgrad.layers.spatial import convolution, pooling, resize
from flatgrad.layers.vertices.basic import Reshape, Subset
from flatgrad.layers.vertices.flatten import Flatten
from flatgrad.layers.vertices.temporal import LastStep, ReverseTimeSeries

Converter = Callable[..., Any]

MODULES: dict[type, Converter] = {}


class Zeros:
    """A tensor of zeros, which can only be the starting state of a recurrent layer."""


@dataclass(frozen=True)
class FinalStates:
    """A recurrent module's h_n: one tensor for each layer and direction."""

    states: list[SymbolicTensor]


class Positions:
    """The numbers of the steps, from 0."""


@dataclass(frozen=True)
class Stored:
    """A parameter or a buffer that `forward` reads itself, which can be a table of positions or a causal mask."""

    name: str
    tensor: Any


class CellStates:
    """An LSTM's c_n, which no layer puts out."""


def converts(*kinds: type) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        MODULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def require(module: Any, **settings: Any) -> None:
    """Refuse a module unless it has these settings. A setting per axis must have that value on every axis."""
    for name, wanted in settings.items():
        actual = getattr(module, name, wanted)
        if any(value != wanted for value in (actual if isinstance(actual, tuple | list) else [actual])):
            raise UnsupportedError(f"It has {name}={actual!r}, but only {wanted!r} is supported.")


def array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def _bias(module: Any) -> dict[str, Any]:
    return {} if module.bias is None else {"b": array(module.bias)}


def _rank(module: Any) -> int:
    """As in the 2 of MaxPool2d."""
    return int(type(module).__name__[-2])


@converts(nn.Identity)
def _identity(builder: GraphBuilder, module: Any, x: Any) -> Any:
    return x


@converts(nn.Linear)
def _linear(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    x = builder.with_channels_at(x, -1, module.in_features)
    layer = Dense(module.out_features, has_bias=module.bias is not None)
    return builder.add(layer, x, W=array(module.weight).T, **_bias(module))


@converts(nn.Embedding)
def _embedding(builder: GraphBuilder, module: Any, x: SymbolicTensor | Positions) -> SymbolicTensor | Stored:
    require(module, max_norm=None)
    if isinstance(x, Positions):
        return Stored(builder.hint, module.weight)
    kind = Embedding if x.axes == (0,) else EmbeddingSequence
    axes = (*(2 if axis else axis for axis in x.axes), 1)  # the indices' second axis becomes time
    return builder.add(
        kind(module.num_embeddings, module.embedding_dim, padding_index=module.padding_idx),
        x,
        axes=axes,
        W=array(module.weight),
    )


_CONVOLUTIONS: dict[type, type[convolution.Convolution]] = {
    nn.Conv1d: convolution.Conv1D,
    nn.Conv2d: convolution.Conv2D,
    nn.Conv3d: convolution.Conv3D,
    nn.ConvTranspose1d: convolution.Deconv1D,
    nn.ConvTranspose2d: convolution.Deconv2D,
    nn.ConvTranspose3d: convolution.Deconv3D,
}


@converts(*_CONVOLUTIONS)
def _convolution(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    require(module, padding_mode="zeros")
    x, filters = (
        builder.with_channels_at(builder.spatial(x, _rank(module)), 1, module.in_channels),
        array(module.weight),
    )
    window = {name: getattr(module, name) for name in ("kernel_size", "stride", "padding", "dilation")}
    window["has_bias"] = module.bias is not None
    if type(module) is nn.Conv2d and module.groups == module.in_channels > 1:
        depthwise = convolution.DepthwiseConv2D(depth_multiplier=module.out_channels // module.groups, **window)
        by_channel = filters.reshape(module.groups, -1, *module.kernel_size)
        return builder.add(depthwise, x, W=by_channel.transpose(2, 3, 0, 1), **_bias(module))
    layer = _CONVOLUTIONS[type(module)](module.out_channels, groups=module.groups, **window)
    if not any(module.output_padding):
        return builder.convolution(layer, x, filters, **_bias(module))
    margins = tuple((cut, cut - more) for cut, more in zip(module.padding, module.output_padding, strict=True))
    return builder.deconvolution(replace(layer, padding=0), x, filters, margins, **_bias(module))


@converts(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
def _max_pool(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    require(module, ceil_mode=False, return_indices=False)
    kind = getattr(pooling, f"MaxPool{_rank(module)}D")
    layer = kind(module.kernel_size, module.stride or None, padding=module.padding, dilation=module.dilation)
    return builder.add(layer, builder.spatial(x, _rank(module)))


@converts(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
def _average_pool(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    require(module, ceil_mode=False, divisor_override=None)
    kind = getattr(pooling, f"AvgPool{_rank(module)}D")
    counts_padding = bool(module.count_include_pad and np.any(module.padding))
    layer = kind(module.kernel_size, module.stride or None, padding=module.padding, count_include_pad=counts_padding)
    return builder.add(layer, builder.spatial(x, _rank(module)))


@converts(*(getattr(nn, f"Adaptive{kind}Pool{rank}d") for kind in ("Avg", "Max") for rank in (1, 2, 3)))
def _adaptive_pool(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    require(module, return_indices=False)
    rank, kind = _rank(module), "Avg" if "Avg" in type(module).__name__ else "Max"
    x, wanted = builder.spatial(x, rank), np.broadcast_to(module.output_size, rank).tolist()
    if wanted == [1] * rank:
        return builder.add(pooling.GlobalPool("avg" if kind == "Avg" else "max"), x, axes=(0, 1, *[None] * rank))
    pairs = [(size, count or size) for size, count in zip(x.shape[1:], wanted, strict=True)]
    if any(size is None or size % count for size, count in pairs):
        raise UnsupportedError(f"Its output_size, {module.output_size}, must be 1 or divide the size {x.shape[1:]}.")
    return builder.add(getattr(pooling, f"{kind}Pool{rank}D")([size // count for size, count in pairs]), x)


@converts(nn.Upsample, nn.UpsamplingNearest2d)
def _upsample(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    require(module, mode="nearest", size=None)
    x = builder.spatial(x)
    factors = np.broadcast_to(module.scale_factor, len(x.shape) - 1)
    if (factors % 1).any():
        raise UnsupportedError(f"It has scale_factor={module.scale_factor}, but only whole numbers are supported.")
    return builder.add(getattr(resize, f"Upsampling{len(factors)}D")(factors.astype(int).tolist()), x)


@converts(nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d)
def _zero_pad(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    pairs = np.reshape(module.padding, (-1, 2))[::-1].tolist()
    return builder.add(getattr(resize, f"ZeroPadding{_rank(module)}D")(pairs), builder.spatial(x, _rank(module)))


@converts(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
def _batch_norm(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    require(module, track_running_stats=True)
    decay = 0.9 if module.momentum is None else 1 - module.momentum
    layer = BatchNormalization(decay=decay, eps=module.eps, lock_gamma_beta=not module.affine, use_log_std=False)
    tensors = {"gamma": module.weight, "beta": module.bias, "mean": module.running_mean, "var": module.running_var}
    weights: dict[str, Any] = {key: array(tensor) for key, tensor in tensors.items() if tensor is not None}
    return builder.add(layer, builder.with_channels_at(x, 1, module.num_features), **weights)


def affine(module: Any, prefix: str = "") -> dict[str, Any]:
    """The gamma and beta of a normalization, as far as it has them."""
    tensors = {"gamma": module.weight, "beta": getattr(module, "bias", None)}
    return {prefix + key: array(tensor) for key, tensor in tensors.items() if tensor is not None}


@converts(nn.LayerNorm, nn.RMSNorm)
def _layer_norm(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    sizes, weights = module.normalized_shape, affine(module)
    x = builder.with_channels_at(x, -1, sizes[0]) if len(sizes) == 1 else builder.settled(x)
    axes: Any = x.axes[-len(sizes) :]
    settings: dict[str, Any] = {"has_gain": "gamma" in weights, "has_bias": "beta" in weights}
    eps = torch.finfo(getattr(module.weight, "dtype", torch.float32)).eps if module.eps is None else module.eps
    layer = LayerNormalization(axes=axes, eps=eps, centred=isinstance(module, nn.LayerNorm), **settings)
    return builder.add(layer, x, axes=None, **{key: w.transpose(np.argsort(axes)) for key, w in weights.items()})


@converts(nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
def _group_norm(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    require(module, track_running_stats=False)
    x, weights = builder.with_channels_at(x, 1, getattr(module, "num_channels", None)), affine(module)
    groups: Any = getattr(module, "num_groups", x.shape[0])
    layer = GroupNormalization(groups, eps=module.eps, has_gain="gamma" in weights, has_bias="beta" in weights)
    return builder.add(layer, x, **weights)


@converts(nn.PReLU)
def _prelu(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    is_shared = module.num_parameters == 1
    x = x if is_shared else builder.with_channels_at(x, 1, module.num_parameters)
    return builder.add(PReLU(range(1 if is_shared else 2, len(x.shape) + 1)), x, W=array(module.weight))


@converts(nn.Dropout, nn.AlphaDropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
def _dropout(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    kind = {nn.Dropout: noise.BernoulliDropout, nn.AlphaDropout: noise.AlphaDropout}.get(type(module))
    return builder.add(Dropout((kind or noise.SpatialDropout)(module.p)), x) if module.p else x


def _hard_tanh(module: Any) -> activations.Activation:
    if module.min_val == 0:
        return activations.ReLU6() if module.max_val == 6 else activations.ReLU(max=module.max_val)
    require(module, min_val=-1, max_val=1)
    return activations.HardTanh()


def _softplus(module: Any) -> str:
    require(module, beta=1, threshold=20)
    return "softplus"


def _threshold(module: Any) -> activations.Activation:
    require(module, value=0)
    return activations.ThresholdedReLU(module.threshold)


ACTIVATIONS: dict[type, Callable[[Any], activations.Activation | str]] = {
    nn.ReLU: lambda module: "relu",
    nn.ReLU6: lambda module: "relu6",
    nn.Sigmoid: lambda module: "sigmoid",
    nn.Tanh: lambda module: "tanh",
    nn.SELU: lambda module: "selu",
    nn.SiLU: lambda module: "swish",
    nn.GELU: lambda module: activations.ExactGELU(module.approximate == "tanh"),
    nn.Hardswish: lambda module: "hard_swish",
    nn.Hardsigmoid: lambda module: activations.Formula("relu6_sigmoid"),
    nn.Mish: lambda module: "mish",
    nn.Softsign: lambda module: "softsign",
    nn.ELU: lambda module: activations.ELU(module.alpha),
    nn.LeakyReLU: lambda module: activations.LeakyReLU(module.negative_slope),
    nn.RReLU: lambda module: activations.LeakyReLU((module.lower + module.upper) / 2),
    nn.Hardtanh: _hard_tanh,
    nn.Softplus: _softplus,
    nn.Threshold: _threshold,
}


@converts(*ACTIVATIONS)
def _activation(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    return builder.add(ActivationLayer(ACTIVATIONS[type(module)](module)), x)


@converts(nn.Softmax, nn.LogSoftmax)
def _softmax(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    layer = ActivationLayer("softmax" if isinstance(module, nn.Softmax) else "log_softmax")
    return builder.add(layer, builder.with_channels_at(x, 1 if module.dim is None else module.dim))


@converts(nn.Flatten)
def _flatten(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    if module.start_dim % len(x.axes) != 1 or module.end_dim not in (-1, len(x.axes) - 1):
        raise UnsupportedError("It must flatten all axes but the batch, as torch.flatten(x, 1) does.")
    return builder.reshaped(x, Flatten().output_shape(x.shape))


@converts(nn.Unflatten)
def _unflatten(builder: GraphBuilder, module: Any, x: SymbolicTensor) -> SymbolicTensor:
    sizes, at = list(x.sizes), module.dim % len(x.axes)
    sizes[at : at + 1] = module.unflattened_size
    return builder.reshaped(x, Reshape(tuple(size or -1 for size in sizes[1:])).output_shape(x.shape))


def sequences(builder: GraphBuilder, module: Any, x: SymbolicTensor, width: int) -> SymbolicTensor:
    """The input of a module that has the setting `batch_first`."""
    if len(x.axes) != 3 or x.axes.index(0) != (0 if module.batch_first else 1):
        raise UnsupportedError(f"It has batch_first={module.batch_first}, but its input is {x.sizes}.")
    return builder.with_channels_at(x, -1, width)


@converts(nn.LSTM, nn.GRU, nn.RNN)
def _recurrent(builder: GraphBuilder, module: Any, x: SymbolicTensor, hx: Any = None) -> tuple[SymbolicTensor, Any]:
    require(module, proj_size=0)
    if hx is not None and not all(isinstance(state, Zeros) for state in (hx if isinstance(hx, tuple) else [hx])):
        raise UnsupportedError("It is given a starting state, but only zeros are supported.")
    x, outputs = sequences(builder, module, x, module.input_size), []
    for index in range(module.num_layers):
        x = _recurrent_layer(builder, module, index, x)
        outputs.append(x)
    finals = FinalStates([state for output in outputs for state in _final_states(builder, module, output)])
    return x, (finals, CellStates()) if isinstance(module, nn.LSTM) else finals


def _recurrent_layer(builder: GraphBuilder, module: Any, index: int, x: SymbolicTensor) -> SymbolicTensor:
    width, dropout = module.hidden_size, module.dropout if index and module.dropout else None
    kind = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: SimpleRnn}[type(module)]
    layer = kind(width, getattr(module, "nonlinearity", "tanh"), dropout=dropout)
    ahead = _recurrent_weights(module, f"l{index}")
    if not module.bidirectional:
        return builder.add(layer, x, **ahead)
    directions = {"f": ahead, "b": _recurrent_weights(module, f"l{index}_reverse")}
    weights = {prefix + key: values for prefix, own in directions.items() for key, values in own.items()}
    return builder.add(Bidirectional(layer), x, **weights)


def _final_states(builder: GraphBuilder, module: Any, output: SymbolicTensor) -> list[SymbolicTensor]:
    """The backward direction ends at the first step. States that nothing reads are dropped later."""
    width, series = module.hidden_size, [output]
    if module.bidirectional:
        backward = builder.add(ReverseTimeSeries(), builder.add(Subset(width, 2 * width), output))
        series = [builder.add(Subset(0, width), output), backward]
    return [builder.add(LastStep(), steps, axes=(0, 1)) for steps in series]


def _recurrent_weights(module: Any, suffix: str) -> dict[str, Any]:
    w, rw = (array(getattr(module, f"weight_{kind}_{suffix}")) for kind in ("ih", "hh"))
    biases = [array(getattr(module, f"bias_{kind}_{suffix}")) for kind in ("ih", "hh") if module.bias]
    weights = {"W": w, "RW": rw, "b": sum(biases, np.zeros(len(w)))}
    if isinstance(module, nn.LSTM):
        for key, blocks in weights.items():
            input_, forget, candidate, output = np.split(blocks, 4)
            weights[key] = np.concatenate([candidate, forget, output, input_])
    if isinstance(module, nn.GRU):
        for key, blocks in (weights | dict(zip(("b", "rb"), biases, strict=False))).items():
            reset, update, candidate = np.split(blocks, 3)
            weights[key] = np.concatenate([update, reset, candidate])
    return {key: values.T for key, values in weights.items()}

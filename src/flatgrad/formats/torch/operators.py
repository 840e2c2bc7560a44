"""ONNX's operators as calls of PyTorch, as far as the exports of the layers use them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from flatgrad.formats.export.builder import Builder, ScanBody
from flatgrad.formats.export.values import END, INT64, Dimension, ExportedArray


def _function(name: str, x: Tensor) -> Callable[..., Tensor]:
    """PyTorch has one function for each number of spatial axes."""
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _guarded(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, with no gradient where x is 0. Formulas skip that point with `where`, but autograd gives NaN."""
    return function(torch.where(x == 0, x.detach(), x) if x.requires_grad else x)


def _pad(x: Tensor, pads: Sequence[int], fill: Tensor | None = None) -> Tensor:
    """`pads` lists the cells before each of the last axes, then those after. Negative numbers cut cells off."""
    count = len(pads) // 2
    sides = [pads[side + axis] for axis in reversed(range(count)) for side in (0, count)]
    padded = functional.pad(x, sides)
    return padded if fill is None else torch.where(functional.pad(torch.ones_like(x), sides) > 0, padded, fill)


def _conv(x: Tensor, weights: Tensor, *, pads: list[int], group: int, **window: Any) -> Tensor:
    padding = pads[: x.ndim - 2]
    if padding != pads[x.ndim - 2 :]:
        x, padding = _pad(x, pads), [0] * len(padding)
    return _function("conv", x)(x, weights, None, window["strides"], padding, window["dilations"], group)


def _conv_transpose(x: Tensor, weights: Tensor, *, group: int, strides: Any, dilations: Any, **_: Any) -> Tensor:
    return _function("conv_transpose", x)(x, weights, None, strides, groups=group, dilation=dilations)


def _max_pool(x: Tensor, *, kernel_shape: Any, strides: Any, dilations: Any) -> Tensor:
    return _function("max_pool", x)(x, kernel_shape, strides, 0, dilations)


def _resize(x: Tensor, region: None, scales: np.ndarray, **nearest: str) -> Tensor:
    for axis, factor in enumerate(scales.tolist()):
        x = x.repeat_interleave(int(factor), axis) if factor > 1 else x
    return x


def _slice(x: Tensor, *columns: list[int]) -> Tensor:
    for start, end, axis, step in zip(*columns, strict=True):
        cut = slice(start, None if end == END else end, step)
        x = x.flip(axis) if step < 0 else x[(*[slice(None)] * axis, cut)]
    return x


def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


def _lstm(x: Tensor, w: Tensor, r: Tensor, b: Tensor, *, hidden_size: int) -> Tensor:
    def reordered(blocks: Tensor) -> Tensor:
        input_, output, forget, candidate = blocks.chunk(4)
        return torch.cat([input_, forget, candidate, output])

    weights = [reordered(blocks) for blocks in (w[0], r[0], *b[0].chunk(2))]
    start = x.new_zeros(1, x.shape[1], hidden_size)
    options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": False}
    return torch.lstm(x, (start, start), weights, train=torch.is_grad_enabled(), **options)[0][:, None]


def _batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float) -> Tensor:
    return torch.batch_norm(x, gamma, beta, mean, variance, False, 0.0, epsilon, torch.backends.cudnn.enabled)


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ["Add", "Sub", "Mul", "Neg", "Abs", "Exp", "Tanh", "Where"]},
    **{name: getattr(torch, name.lower()) for name in ["Sin", "Cos", "Erf", "Floor"]},
    **{name: getattr(functional, name.lower()) for name in ["Relu", "Elu", "Selu", "Sigmoid", "Softplus"]},
    "Div": lambda a, b: _guarded(partial(torch.div, a), b),
    "Sqrt": partial(_guarded, torch.sqrt),
    "Log": partial(_guarded, torch.log),
    "Max": lambda a, b: torch.where(a < b, b, a),
    "Min": lambda a, b: torch.where(b < a, b, a),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Equal": torch.eq,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slopes: torch.where(x >= 0, x, slopes * x),
    "Softmax": lambda x, axis: x.softmax(axis),
    "ReduceSum": lambda x, axes: x.sum(axes, keepdim=True),
    "ReduceMax": lambda x, axes: x.amax(axes, keepdim=True),
    "CumSum": torch.cumsum,
    "MatMul": torch.matmul,
    "Einsum": lambda a, b, equation: torch.einsum(equation, a, b),
    "Transpose": lambda x, perm: x.permute(perm),
    "Reshape": torch.reshape,
    "Expand": lambda x, shape: x.expand(shape),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Pad": _pad,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Gather": lambda table, indices: functional.embedding(indices, table),
    "ScatterElements": lambda x, indices, values, reduction: x.scatter_add(0, indices, values),
    "Resize": _resize,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": lambda x, kernel_shape, strides: _function("avg_pool", x)(x, kernel_shape, strides),
    "LRN": lambda x, size, alpha, beta, bias: functional.local_response_norm(x, size, alpha, beta, bias),
    "BatchNormalization": _batch_norm,
    "LSTM": _lstm,
    "RandomUniformLike": torch.rand_like,
    "RandomNormalLike": torch.randn_like,
    # These two are not ONNX's. Only training needs them.
    "Detach": Tensor.detach,
    "Assign": lambda buffer, values: buffer.copy_(values.detach()),
}


class TorchBuilder(Builder):
    """Runs each operator at once, so autograd sees ordinary PyTorch code."""

    has_peepholes = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device

    def apply(
        self, name: str, inputs: list[Any], attributes: dict[str, Any], shape: Sequence[Dimension] | None
    ) -> Tensor:
        if name == "Cast":
            return inputs[0].to(torch.int64 if attributes["to"] == INT64 else self.dtype)
        return _OPERATORS[name](*inputs, **attributes)

    def shape_of(self, handle: Tensor) -> tuple[Dimension, ...]:
        return tuple(handle.shape)

    def constant(self, values: ArrayLike) -> ExportedArray:
        if isinstance(values, float | int):  # filled on the device, with nothing to send there
            return ExportedArray(self, torch.full((), values, dtype=self.dtype, device=self.device))
        return ExportedArray(self, torch.tensor(np.array(values), dtype=self.dtype, device=self.device))

    def integer(self, value: int) -> ExportedArray:
        return ExportedArray(self, torch.full((), value, dtype=torch.int64, device=self.device))

    def is_integer(self, value: ExportedArray) -> bool:
        return value.handle.dtype == torch.int64

    def repeat_round(
        self, run: ScanBody, states: Sequence[ExportedArray], series: Sequence[ExportedArray]
    ) -> list[ExportedArray]:
        outputs = []
        for items in zip(*(values.handle.unbind() for values in series), strict=True):
            results = run(list(states), [ExportedArray(self, item) for item in items])
            states = results[: len(states)]
            outputs.append([y.handle for y in results[len(states) :]])
        return [*states, *(ExportedArray(self, torch.stack(ys)) for ys in zip(*outputs, strict=True))]

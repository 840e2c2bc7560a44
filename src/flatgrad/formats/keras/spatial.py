"""Convolution, pooling, padding and the layers that only rearrange."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from flatgrad.errors import FormatError, UnsupportedError
from flatgrad.formats.importing.graph_builder import SymbolicTensor, channels_first, channels_last
from flatgrad.formats.keras.call_context import CallContext, Seen, converts
from flatgrad.functions.activations import Identity, LogSoftmax, Softmax
from flatgrad.layers.sequence.wrappers import RepeatVector
from flatgrad.layers.spatial import convolution, local, pooling, resize
from flatgrad.layers.spatial.interpolation import KERNELS, Resize
from flatgrad.layers.vertices.combine import Add
from flatgrad.layers.vertices.tensors import MaskedBy, Slice


def _ranks(*stems: str, ranks: str = "123") -> str:
    return " ".join(stem.format(rank) for stem in stems for rank in ranks)


def _input(context: CallContext, x: Seen) -> tuple[SymbolicTensor, int]:
    rank = int(re.search(r"\d", context.spec.kind)[0])  # type: ignore[index]
    return context.laid(x.tensor, first=context.is_first, rank=rank), rank


def _window(context: CallContext, x: SymbolicTensor, rank: int) -> tuple[SymbolicTensor, dict[str, Any]]:
    """The settings of a sliding window, and the input with any padding that those cannot express."""
    size = context.sizes("pool_size" if "Pool" in context.spec.kind else "kernel_size", rank)
    stride = context.sizes("strides", rank, size if "Pool" in context.spec.kind else 1)
    dilation, padding = context.sizes("dilation_rate", rank, 1), context.get("padding", str, "valid")
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    if padding == "full":
        padding = [span - 1 for span in spans]
    elif padding == "same" and "Transpose" not in context.spec.kind and any(map(int.__lt__, spans, stride)):
        # With gaps between the windows, DL4J's "same" skips cells at the start, and Keras's does not.
        if all(
            length is None or (length - 1) % step >= span - 1
            for length, step, span in zip(x.shape[1:], stride, spans, strict=True)
        ):
            padding = "valid"
        elif "Pool" not in context.spec.kind:
            missing = [
                max(span - 1 - (n - 1) % step, 0) for n, step, span in zip(x.shape[1:], stride, spans, strict=True)
            ]
            x, padding = (
                context.add(getattr(resize, f"ZeroPadding{rank}D")([(m // 2, m - m // 2) for m in missing]), x),
                "valid",
            )
    return x, {"kernel_size": size, "stride": stride, "dilation": dilation, "padding": padding}


def _kernel(context: CallContext, rank: int, name: str = "kernel") -> np.ndarray:
    """Theano convolves, where the others correlate."""
    kernel = context.weight(name)
    if kernel.ndim != rank + 2:
        raise FormatError(f"Its {name} has shape {kernel.shape}, but must have {rank + 2} axes.")
    return np.flip(kernel, tuple(range(rank))) if context.file.is_theano else kernel


def _filtering(context: CallContext) -> tuple[dict[str, Any], Any]:
    """The settings of a layer with filters, and a softmax to take after it: Keras takes that over its last axis."""
    activation = context.activation()
    own, later = (Identity(), activation) if isinstance(activation, Softmax | LogSoftmax) else (activation, Identity())
    return {"activation": own, "has_bias": bool(context.bias())}, later


@converts(_ranks("Conv{}D"))
def _convolution(context: CallContext, x: Seen) -> SymbolicTensor:
    (tensor, rank), (settings, later) = _input(context, x), _filtering(context)
    tensor, window = _window(context, tensor, rank)
    layer = getattr(convolution, f"Conv{rank}D")(
        context.get("filters", int), groups=context.get("groups", int, 1), **window, **settings
    )
    filters = np.moveaxis(_kernel(context, rank), (-1, -2), (0, 1))
    return context.activated(context.file.builder.convolution(layer, tensor, filters, **context.bias()), later)


@converts(_ranks("Conv{}DTranspose"))
def _deconvolution(context: CallContext, x: Seen) -> SymbolicTensor:
    (tensor, rank), (settings, later) = _input(context, x), _filtering(context)
    _, window = _window(context, tensor, rank)
    layer = getattr(convolution, f"Deconv{rank}D")(context.get("filters", int), **window | {"padding": 0}, **settings)
    margins, extras = [], context.get("output_padding", int | list[int | None], None)
    for span, step, extra in zip(layer.window.spans, window["stride"], np.broadcast_to(extras, rank), strict=True):
        is_same = window["padding"] == "same"
        cut = (span - step if is_same else min(span - step, 0)) if extra is None else span // 2 * 2 * is_same - extra
        before = max(cut, 0) // 2 * is_same
        margins.append((int(before), int(cut - before)))
    filters = np.moveaxis(_kernel(context, rank), (-1, -2), (0, 1))
    return context.activated(
        context.file.builder.deconvolution(layer, tensor, filters, tuple(margins), **context.bias()), later
    )


@converts(_ranks("DepthwiseConv{}D", "SeparableConv{}D", ranks="12"))
def _channelwise(context: CallContext, x: Seen) -> SymbolicTensor:
    (tensor, rank), (settings, later) = _input(context, x), _filtering(context)
    tensor, window = _window(context, tensor, rank)
    kernel, builder, bias = _kernel(context, rank), context.file.builder, context.bias()
    multiplier, is_separable = kernel.shape[-1], context.spec.kind.startswith("Separable")
    mixing = (
        _kernel(context, rank, "pointwise_kernel").reshape(kernel[(0,) * rank].size, -1).T if is_separable else None
    )
    if rank == 2 and mixing is None:
        y = context.add(
            convolution.DepthwiseConv2D(depth_multiplier=multiplier, **window, **settings), tensor, W=kernel, **bias
        )
    elif rank == 2 and mixing is not None:
        layer = convolution.SeparableConv2D(len(mixing), depth_multiplier=multiplier, **window, **settings)
        y = context.add(layer, tensor, W=kernel.transpose(3, 2, 0, 1), pW=mixing, **bias)
    else:
        filters, own = kernel.reshape(len(kernel), 1, -1).T, settings if mixing is None else {"has_bias": False}
        grouped = convolution.Conv1D(len(filters), groups=tensor.shape[0], **window, **own)
        y = builder.convolution(grouped, tensor, filters, **bias if mixing is None else {})
        if mixing is not None:
            y = builder.convolution(convolution.Conv1D(len(mixing), 1, **settings), y, mixing[..., None], **bias)
    return context.activated(y, later)


@converts(_ranks("LocallyConnected{}D", ranks="12"))
def _locally_connected(context: CallContext, x: Seen) -> SymbolicTensor:
    tensor, rank = _input(context, x)
    tensor, window = _window(context, tensor, rank)
    kernel, layer = (
        context.weight("kernel"),
        getattr(local, context.spec.kind)(context.get("filters", int), has_bias=False, **window),
    )
    if not context.is_first:
        kernel = kernel.reshape(len(kernel), -1, tensor.shape[0], kernel.shape[-1]).swapaxes(1, 2)
    y = context.add(layer, tensor, W=kernel)
    if context.bias():  # each position has its own
        y = context.add(Add(), y, context.constant(context.weight("bias", *y.sizes[1:]), y, learns=True))
    return context.activated(y, context.activation())


@converts(_ranks("MaxPooling{}D", "AveragePooling{}D"))
def _pooling(context: CallContext, x: Seen) -> SymbolicTensor:
    tensor, rank = _input(context, x)
    tensor, window = _window(context, tensor, rank)
    return context.add(
        getattr(pooling, f"{'Max' if 'Max' in context.spec.kind else 'Avg'}Pool{rank}D")(**window), tensor
    )


@converts(_ranks("GlobalMaxPooling{}D", "GlobalAveragePooling{}D"))
def _global_pooling(context: CallContext, x: Seen, mask: Any = None) -> SymbolicTensor:
    (tensor, _), keeps = _input(context, x), context.get("keepdims", bool, False)
    layer = pooling.GlobalPool("max" if "Max" in context.spec.kind else "avg", keep_dims=keeps)
    axes = tensor.axes if keeps else channels_first(1)
    if x.mask and context.spec.kind == "GlobalAveragePooling1D":
        return context.add(MaskedBy(layer), tensor, x.mask, axes=axes)
    return context.add(layer, tensor, axes=axes)


@converts(_ranks("ZeroPadding{}D", "Cropping{}D"))
def _margins(context: CallContext, x: Seen) -> SymbolicTensor:
    tensor, rank = _input(context, x)
    given = np.array(context.get("padding" if "Zero" in context.spec.kind else "cropping", Any), int)
    pairs = np.broadcast_to(given[:, None] if given.ndim == 1 < rank else given, (rank, 2))
    return context.add(getattr(resize, context.spec.kind)([tuple(pair) for pair in pairs.tolist()]), tensor)


@converts(_ranks("UpSampling{}D"))
def _upsampling(context: CallContext, x: Seen) -> SymbolicTensor:
    tensor, rank = _input(context, x)
    factors = context.sizes("size", rank)
    if (method := context.get("interpolation", str, "nearest")) == "nearest":
        return context.add(getattr(resize, f"Upsampling{rank}D")(factors), tensor)
    return context.add(Resize(factors, _method(method), by_factor=True), tensor)


def _method(name: str) -> str:
    if name not in KERNELS:
        raise UnsupportedError(f"Its interpolation {name!r} is not supported. These are: {', '.join(KERNELS)}.")
    return name


@converts("Resizing")
def _resizing(context: CallContext, x: Seen) -> SymbolicTensor:
    tensor, size = (
        context.laid(x.tensor, first=context.is_first, rank=2),
        (context.get("height", int), context.get("width", int)),
    )
    if tensor.shape[1:] == size:
        return tensor
    method, rounds = _method(context.get("interpolation", str, "bilinear")), x.tensor.name in context.file.integers
    if rounds and method not in ("nearest", "bilinear"):
        raise UnsupportedError(f"Its interpolation {method!r} is supported for an input of floats only.")
    antialias, crop = (context.get(key, bool, False) for key in ("antialias", "crop_to_aspect_ratio"))
    return context.add(Resize(size, method, antialias=antialias, crop=crop, rounds=rounds), tensor)


@converts("CenterCrop")
def _center_crop(context: CallContext, x: Seen) -> SymbolicTensor:
    tensor, sizes = (
        context.laid(x.tensor, first=context.is_first, rank=2),
        (context.get("height", int), context.get("width", int)),
    )
    starts = [(have - size) // 2 for have, size in zip(tensor.shape[1:], sizes, strict=True)]
    if min(starts) < 0:
        context.require(height=tensor.shape[1], width=tensor.shape[2])
    return context.add(
        Slice([(None,) * 3, *((start, start + n, 1) for start, n in zip(starts, sizes, strict=True))]), tensor
    )


@converts("Flatten")
def _flatten(context: CallContext, x: Seen) -> SymbolicTensor:
    tensor = context.permuted(x.tensor, (0, *range(2, len(x.tensor.axes)), 1)) if context.is_first else x.tensor
    return context.reshaped(tensor, (-1,))


@converts("Reshape")
def _reshape(context: CallContext, x: Seen) -> SymbolicTensor:
    return context.reshaped(x.tensor, context.get("target_shape", list[int]))


@converts("Permute")
def _permute(context: CallContext, x: Seen) -> SymbolicTensor:
    return context.permuted(x.tensor, (0, *context.get("dims", list[int])))


@converts("RepeatVector")
def _repeat(context: CallContext, x: Seen) -> SymbolicTensor:
    return replace(context.add(RepeatVector(context.get("n", int)), x.tensor), axes=channels_last(2))

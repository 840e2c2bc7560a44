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


def _input(site: CallContext, x: Seen) -> tuple[SymbolicTensor, int]:
    rank = int(re.search(r"\d", site.spec.kind)[0])  # type: ignore[index]
    return site.laid(x.wire, first=site.is_first, rank=rank), rank


def _window(site: CallContext, x: SymbolicTensor, rank: int) -> tuple[SymbolicTensor, dict[str, Any]]:
    """The settings of a sliding window, and the input with any padding that those cannot express."""
    size = site.sizes("pool_size" if "Pool" in site.spec.kind else "kernel_size", rank)
    stride = site.sizes("strides", rank, size if "Pool" in site.spec.kind else 1)
    dilation, padding = site.sizes("dilation_rate", rank, 1), site.get("padding", str, "valid")
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    if padding == "full":
        padding = [span - 1 for span in spans]
    elif padding == "same" and "Transpose" not in site.spec.kind and any(map(int.__lt__, spans, stride)):
        # With gaps between the windows, DL4J's "same" skips cells at the start, and Keras's does not.
        if all(
            length is None or (length - 1) % step >= span - 1
            for length, step, span in zip(x.shape[1:], stride, spans, strict=True)
        ):
            padding = "valid"
        elif "Pool" not in site.spec.kind:
            missing = [
                max(span - 1 - (n - 1) % step, 0) for n, step, span in zip(x.shape[1:], stride, spans, strict=True)
            ]
            x, padding = (
                site.add(getattr(resize, f"ZeroPadding{rank}D")([(m // 2, m - m // 2) for m in missing]), x),
                "valid",
            )
    return x, {"kernel_size": size, "stride": stride, "dilation": dilation, "padding": padding}


def _kernel(site: CallContext, rank: int, name: str = "kernel") -> np.ndarray:
    """Theano convolves, where the others correlate."""
    kernel = site.weight(name)
    if kernel.ndim != rank + 2:
        raise FormatError(f"Its {name} has shape {kernel.shape}, but must have {rank + 2} axes.")
    return np.flip(kernel, tuple(range(rank))) if site.file.is_theano else kernel


def _filtering(site: CallContext) -> tuple[dict[str, Any], Any]:
    """The settings of a layer with filters, and a softmax to take after it: Keras takes that over its last axis."""
    activation = site.activation()
    own, later = (Identity(), activation) if isinstance(activation, Softmax | LogSoftmax) else (activation, Identity())
    return {"activation": own, "has_bias": bool(site.bias())}, later


@converts(_ranks("Conv{}D"))
def _convolution(site: CallContext, x: Seen) -> SymbolicTensor:
    (wire, rank), (settings, later) = _input(site, x), _filtering(site)
    wire, window = _window(site, wire, rank)
    layer = getattr(convolution, f"Conv{rank}D")(
        site.get("filters", int), groups=site.get("groups", int, 1), **window, **settings
    )
    filters = np.moveaxis(_kernel(site, rank), (-1, -2), (0, 1))
    return site.activated(site.file.draft.convolution(layer, wire, filters, **site.bias()), later)


@converts(_ranks("Conv{}DTranspose"))
def _deconvolution(site: CallContext, x: Seen) -> SymbolicTensor:
    (wire, rank), (settings, later) = _input(site, x), _filtering(site)
    _, window = _window(site, wire, rank)
    layer = getattr(convolution, f"Deconv{rank}D")(site.get("filters", int), **window | {"padding": 0}, **settings)
    margins, extras = [], site.get("output_padding", int | list[int | None], None)
    for span, step, extra in zip(layer.window.spans, window["stride"], np.broadcast_to(extras, rank), strict=True):
        is_same = window["padding"] == "same"
        cut = (span - step if is_same else min(span - step, 0)) if extra is None else span // 2 * 2 * is_same - extra
        before = max(cut, 0) // 2 * is_same
        margins.append((int(before), int(cut - before)))
    filters = np.moveaxis(_kernel(site, rank), (-1, -2), (0, 1))
    return site.activated(site.file.draft.deconvolution(layer, wire, filters, tuple(margins), **site.bias()), later)


@converts(_ranks("DepthwiseConv{}D", "SeparableConv{}D", ranks="12"))
def _channelwise(site: CallContext, x: Seen) -> SymbolicTensor:
    (wire, rank), (settings, later) = _input(site, x), _filtering(site)
    wire, window = _window(site, wire, rank)
    kernel, draft, bias = _kernel(site, rank), site.file.draft, site.bias()
    multiplier, is_separable = kernel.shape[-1], site.spec.kind.startswith("Separable")
    mixing = _kernel(site, rank, "pointwise_kernel").reshape(kernel[(0,) * rank].size, -1).T if is_separable else None
    if rank == 2 and mixing is None:
        y = site.add(
            convolution.DepthwiseConv2D(depth_multiplier=multiplier, **window, **settings), wire, W=kernel, **bias
        )
    elif rank == 2 and mixing is not None:
        layer = convolution.SeparableConv2D(len(mixing), depth_multiplier=multiplier, **window, **settings)
        y = site.add(layer, wire, W=kernel.transpose(3, 2, 0, 1), pW=mixing, **bias)
    else:
        filters, own = kernel.reshape(len(kernel), 1, -1).T, settings if mixing is None else {"has_bias": False}
        grouped = convolution.Conv1D(len(filters), groups=wire.shape[0], **window, **own)
        y = draft.convolution(grouped, wire, filters, **bias if mixing is None else {})
        if mixing is not None:
            y = draft.convolution(convolution.Conv1D(len(mixing), 1, **settings), y, mixing[..., None], **bias)
    return site.activated(y, later)


@converts(_ranks("LocallyConnected{}D", ranks="12"))
def _locally_connected(site: CallContext, x: Seen) -> SymbolicTensor:
    wire, rank = _input(site, x)
    wire, window = _window(site, wire, rank)
    kernel, layer = (
        site.weight("kernel"),
        getattr(local, site.spec.kind)(site.get("filters", int), has_bias=False, **window),
    )
    if not site.is_first:
        kernel = kernel.reshape(len(kernel), -1, wire.shape[0], kernel.shape[-1]).swapaxes(1, 2)
    y = site.add(layer, wire, W=kernel)
    if site.bias():  # each position has its own
        y = site.add(Add(), y, site.constant(site.weight("bias", *y.sizes[1:]), y, learns=True))
    return site.activated(y, site.activation())


@converts(_ranks("MaxPooling{}D", "AveragePooling{}D"))
def _pooling(site: CallContext, x: Seen) -> SymbolicTensor:
    wire, rank = _input(site, x)
    wire, window = _window(site, wire, rank)
    return site.add(getattr(pooling, f"{'Max' if 'Max' in site.spec.kind else 'Avg'}Pool{rank}D")(**window), wire)


@converts(_ranks("GlobalMaxPooling{}D", "GlobalAveragePooling{}D"))
def _global_pooling(site: CallContext, x: Seen, mask: Any = None) -> SymbolicTensor:
    (wire, _), keeps = _input(site, x), site.get("keepdims", bool, False)
    layer = pooling.GlobalPool("max" if "Max" in site.spec.kind else "avg", keep_dims=keeps)
    axes = wire.axes if keeps else channels_first(1)
    if x.mask and site.spec.kind == "GlobalAveragePooling1D":
        return site.add(MaskedBy(layer), wire, x.mask, axes=axes)
    return site.add(layer, wire, axes=axes)


@converts(_ranks("ZeroPadding{}D", "Cropping{}D"))
def _margins(site: CallContext, x: Seen) -> SymbolicTensor:
    wire, rank = _input(site, x)
    given = np.array(site.get("padding" if "Zero" in site.spec.kind else "cropping", Any), int)
    pairs = np.broadcast_to(given[:, None] if given.ndim == 1 < rank else given, (rank, 2))
    return site.add(getattr(resize, site.spec.kind)([tuple(pair) for pair in pairs.tolist()]), wire)


@converts(_ranks("UpSampling{}D"))
def _upsampling(site: CallContext, x: Seen) -> SymbolicTensor:
    wire, rank = _input(site, x)
    factors = site.sizes("size", rank)
    if (method := site.get("interpolation", str, "nearest")) == "nearest":
        return site.add(getattr(resize, f"Upsampling{rank}D")(factors), wire)
    return site.add(Resize(factors, _method(method), by_factor=True), wire)


def _method(name: str) -> str:
    if name not in KERNELS:
        raise UnsupportedError(f"Its interpolation {name!r} is not supported. These are: {', '.join(KERNELS)}.")
    return name


@converts("Resizing")
def _resizing(site: CallContext, x: Seen) -> SymbolicTensor:
    wire, size = site.laid(x.wire, first=site.is_first, rank=2), (site.get("height", int), site.get("width", int))
    if wire.shape[1:] == size:
        return wire
    method, rounds = _method(site.get("interpolation", str, "bilinear")), x.wire.name in site.file.integers
    if rounds and method not in ("nearest", "bilinear"):
        raise UnsupportedError(f"Its interpolation {method!r} is supported for an input of floats only.")
    antialias, crop = (site.get(key, bool, False) for key in ("antialias", "crop_to_aspect_ratio"))
    return site.add(Resize(size, method, antialias=antialias, crop=crop, rounds=rounds), wire)


@converts("CenterCrop")
def _center_crop(site: CallContext, x: Seen) -> SymbolicTensor:
    wire, sizes = site.laid(x.wire, first=site.is_first, rank=2), (site.get("height", int), site.get("width", int))
    starts = [(have - size) // 2 for have, size in zip(wire.shape[1:], sizes, strict=True)]
    if min(starts) < 0:
        site.require(height=wire.shape[1], width=wire.shape[2])
    return site.add(
        Slice([(None,) * 3, *((start, start + n, 1) for start, n in zip(starts, sizes, strict=True))]), wire
    )


@converts("Flatten")
def _flatten(site: CallContext, x: Seen) -> SymbolicTensor:
    wire = site.permuted(x.wire, (0, *range(2, len(x.wire.axes)), 1)) if site.is_first else x.wire
    return site.reshaped(wire, (-1,))


@converts("Reshape")
def _reshape(site: CallContext, x: Seen) -> SymbolicTensor:
    return site.reshaped(x.wire, site.get("target_shape", list[int]))


@converts("Permute")
def _permute(site: CallContext, x: Seen) -> SymbolicTensor:
    return site.permuted(x.wire, (0, *site.get("dims", list[int])))


@converts("RepeatVector")
def _repeat(site: CallContext, x: Seen) -> SymbolicTensor:
    return replace(site.add(RepeatVector(site.get("n", int)), x.wire), axes=channels_last(2))

"""Dense layers, activations, noise, normalization and embeddings."""

from typing import Any

import numpy as np

from flatgrad.errors import UnsupportedError
from flatgrad.formats.importing.graph_builder import SymbolicTensor, channels_last
from flatgrad.formats.keras.call_context import CallContext, Seen, activation_of_layer, converts
from flatgrad.formats.keras.operations import arithmetic, masked_softmax
from flatgrad.formats.keras.specs import as_array
from flatgrad.layers import noise
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.dense import Dense, Dropout
from flatgrad.layers.embedding import EmbeddingSequence
from flatgrad.layers.normalization import GroupNormalization, LayerNormalization
from flatgrad.layers.prelu import PReLU
from flatgrad.layers.spatial.convolution import Conv2D, Conv3D
from flatgrad.layers.vertices.basic import L2Normalize
from flatgrad.layers.vertices.combine import Multiply
from flatgrad.layers.vertices.tensors import Differs, MaskedBy, Reduce


@converts("Dense")
def _dense(context: CallContext, x: Seen) -> Seen:
    tensor, units, bias = context.laid(x.tensor), context.get("units", int), context.bias()
    kernel = context.weight("kernel", tensor.shape[0] or 0, units)
    settings: Any = {"activation": context.activation(), "has_bias": bool(bias)}
    if len(tensor.shape) <= 2:
        return Seen(context.add(Dense(units, **settings), tensor, W=kernel, **bias), x.mask)
    layer = (Conv2D if len(tensor.shape) == 3 else Conv3D)(units, 1, **settings)
    return Seen(
        context.file.builder.convolution(layer, tensor, kernel.T.reshape(units, -1, *[1] * layer.rank), **bias), x.mask
    )


@converts("Activation")
def _activation(context: CallContext, x: Seen) -> Seen:
    return Seen(context.activated(x.tensor, context.activation()), x.mask)


@converts("ReLU LeakyReLU ELU ThresholdedReLU")
def _rectifier(context: CallContext, x: Seen) -> Seen:
    return Seen(context.activated(x.tensor, activation_of_layer(context.spec.kind, context.spec.config)), x.mask)


@converts("Softmax")
def _softmax(context: CallContext, x: Seen, mask: Seen | None = None) -> Seen:
    axis, *others = context.sizes("axis", 1, -1)
    if others:
        raise UnsupportedError("It is supported with one axis only.")
    if (len(mask.tensor.shape) != len(x.tensor.shape)) if mask else x.mask:
        raise UnsupportedError("Its mask would broadcast along the batch. Give one of the rank of its input.")
    allowed = mask and context.add(Differs(0), mask.tensor)
    zeroes = context.file.zeroes_masked_softmax or context.get("robust_masking", bool, False)
    return Seen(masked_softmax(context, x.tensor, allowed, axis, zeroes=zeroes))


@converts("PReLU")
def _prelu(context: CallContext, x: Seen) -> Seen:
    shared = [
        x.tensor.axes[context.axis(x.tensor, axis)] for axis in context.get("shared_axes", list[int | None], ()) if axis
    ]
    slopes = context.weight("alpha").transpose(np.argsort(x.tensor.axes[1:]))  # type: ignore[arg-type]
    return Seen(context.add(PReLU(shared), x.tensor, W=slopes), x.mask)  # type: ignore[arg-type]


@converts("Identity ActivityRegularization InputLayer")
def _identity(context: CallContext, x: Seen) -> Seen:
    return x


@converts("Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout GaussianDropout GaussianNoise")
def _noise(context: CallContext, x: Seen) -> Seen:
    kind, tensor = context.spec.kind, x.tensor
    if not (amount := context.get("stddev" if kind == "GaussianNoise" else "rate", float)):
        return x
    dropout = getattr(noise, kind, noise.BernoulliDropout)(amount)
    if kind.startswith("Spatial"):
        dropout, tensor = noise.SpatialDropout(amount), context.laid(tensor, first=context.is_first)
    elif shape := context.get("noise_shape", list[int | None], None):
        if kind != "Dropout":
            return Seen(context.lacking(tensor, "noise_shape"), x.mask)
        sizes = zip(tensor.axes, [1] * (len(tensor.axes) - len(shape)) + shape, strict=True)
        dropout = noise.TiedDropout(amount, sorted(axis or 0 for axis, size in sizes if size == 1))
    return Seen(context.add(Dropout(dropout=dropout), tensor), x.mask)


@converts("BatchNormalization")
def _batch_norm(context: CallContext, x: Seen, mask: Seen | None = None) -> Seen:
    context.require(mode=2 if context.get("mode", int, 0) == 2 and not context.spec.weights else 0)
    (axis,), weights = context.sizes("axis", 1, -1), context.spec.weights
    tensor, mean = context.with_channels_at(x.tensor, axis), weights["moving_mean"]
    fixed = {key: np.full(mean.shape, value) for key, value in (("gamma", 1.0), ("beta", 0.0)) if key not in weights}
    layer = BatchNormalization(
        decay=context.get("momentum", float, 0.99),
        eps=context.get("epsilon", float, 1e-3),
        lock_gamma_beta=len(fixed) == 2,
        use_log_std=False,
    )
    learned = {key: fixed[key] if key in fixed else weights[key] for key in ("gamma", "beta") if len(fixed) < 2}
    learned |= {"mean": mean, "var": weights["moving_variance"]}
    takes_statistics = context.mode is None and context.spec not in context.file.frozen
    is_masked = takes_statistics and x.mask and context.file.release >= (2, 12)
    if x.mask and is_masked and tensor.axes == x.mask.axes:
        y = context.add(MaskedBy(layer), tensor, x.mask, **learned)
    else:
        tensor = context.lacking(tensor, "mask with this axis") if is_masked else tensor
        y = context.add(layer, tensor, **learned)
    context.file.builder.entries[y.name].frozen_keys = tuple(fixed.keys() & learned)
    if takes_statistics and context.get("virtual_batch_size", int, 0):
        y = context.lacking(y, "virtual_batch_size")
    return Seen(y, x.mask)


@converts("LayerNormalization RMSNormalization")
def _layer_norm(context: CallContext, x: Seen) -> Seen:
    axes, is_rms = (
        sorted(context.axis(x.tensor, axis) for axis in context.sizes("axis", 1, -1)),
        context.spec.kind[0] == "R",
    )
    tensor = context.with_channels_at(x.tensor, axes[-1])
    inner: Any = [tensor.axes[axis] for axis in axes]
    learned = {
        "gamma" if name == "scale" else name: array.transpose(np.argsort(inner))
        for name, array in context.spec.weights.items()
    }
    layer = LayerNormalization(
        eps=context.get("epsilon", float, 1e-3),
        has_gain="gamma" in learned,
        has_bias="beta" in learned,
        centred=not is_rms,
        axes=sorted(inner),
    )
    return Seen(context.add(layer, tensor, **learned), x.mask)


@converts("GroupNormalization")
def _group_norm(context: CallContext, x: Seen) -> Seen:
    tensor, weights, groups = (
        context.with_channels_at(x.tensor, context.get("axis", int, -1)),
        context.spec.weights,
        context.get("groups", int),
    )
    has: Any = {"has_gain": "gamma" in weights, "has_bias": "beta" in weights}
    layer = GroupNormalization(
        tensor.shape[0] if groups == -1 else groups, eps=context.get("epsilon", float, 1e-3), **has
    )
    return Seen(context.add(layer, tensor, **weights), x.mask)


@converts("UnitNormalization")
def _unit_norm(context: CallContext, x: Seen) -> Seen:
    axes: Any = [x.tensor.axes[context.axis(x.tensor, axis)] for axis in context.sizes("axis", 1, -1)]
    return Seen(context.add(L2Normalize(axes=sorted(axes), eps=1e-7), x.tensor), x.mask)


def _affine(context: CallContext, x: SymbolicTensor, factor: np.ndarray, shift: np.ndarray) -> SymbolicTensor:
    """Numbers per channel become frozen batch normalization, which DL4J has."""
    factor, shift = np.broadcast_arrays(factor, shift)
    long = [axis - factor.ndim for axis, size in enumerate(factor.shape) if size > 1]
    if len(long) != 1:
        return arithmetic(context, "add", arithmetic(context, "multiply", x, factor), shift)
    layer, ones = BatchNormalization(eps=2**-10, use_log_std=False), np.ones(factor.size)
    y = context.add(
        layer, context.with_channels_at(x, long[0]), gamma=factor, beta=shift, mean=ones * 0, var=ones - 2**-10
    )
    context.file.builder.entries[y.name].is_frozen = True
    return y


@converts("Rescaling")
def _rescaling(context: CallContext, x: Seen) -> Seen:
    factor, shift = (as_array(context.spec.config.get(key, 0)) for key in ("scale", "offset"))
    spread = [1] * (len(x.tensor.shape) - 1) * (not context.file.is_last)
    return Seen(
        _affine(context, x.tensor, *(a.reshape(-1, *spread) if a.ndim == 1 else a for a in (factor, shift))), x.mask
    )


@converts("Normalization")
def _normalization(context: CallContext, x: Seen) -> Seen:
    kept = [context.axis(x.tensor, axis) for axis in context.sizes("axis", 1, ())]
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.tensor.sizes)][1:]
    given = (context.spec.weights.get(key, context.spec.config.get(key)) for key in ("mean", "variance"))
    mean, variance = (a.reshape(shape) if a.size > 1 else a.reshape(()) for a in map(as_array, given))
    spread = np.maximum(np.sqrt(variance), 1e-7)
    parts = (spread, mean) if context.get("invert", bool, False) else (1 / spread, -mean / spread)
    return Seen(_affine(context, x.tensor, *parts), x.mask)


@converts("Embedding")
def _embedding(context: CallContext, x: Seen) -> Seen:
    count, width, sizes = context.get("input_dim", int), context.get("output_dim", int), x.tensor.sizes[1:]
    indices = context.reshaped(x.tensor, (-1,)) if len(sizes) > 1 else x.tensor
    layer = EmbeddingSequence(count, width)
    y = context.add(layer, indices, axes=channels_last(2), W=context.weight("embeddings", count, width))
    if context.get("dropout", float, 0):
        y = context.lacking(y, "dropout")
    if len(sizes) > 1 or indices.name in context.file.scalars:
        y = context.reshaped(y, (*sizes, width) if len(sizes) > 1 else (width,))
    return context.with_mask(Seen(y), Seen(x.tensor) if context.get("mask_zero", bool, False) else None)


@converts("Masking")
def _masking(context: CallContext, x: Seen) -> Seen:
    tensor = context.laid(x.tensor)
    mask = context.add(Reduce("max", (1,)), context.add(Differs(context.get("mask_value", float, 0.0)), tensor))
    return Seen(context.add(Multiply(), tensor, mask), mask)

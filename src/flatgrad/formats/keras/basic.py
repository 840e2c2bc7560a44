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
def _dense(site: CallContext, x: Seen) -> Seen:
    wire, units, bias = site.laid(x.wire), site.get("units", int), site.bias()
    kernel = site.weight("kernel", wire.shape[0] or 0, units)
    settings: Any = {"activation": site.activation(), "has_bias": bool(bias)}
    if len(wire.shape) <= 2:
        return Seen(site.add(Dense(units, **settings), wire, W=kernel, **bias), x.mask)
    layer = (Conv2D if len(wire.shape) == 3 else Conv3D)(units, 1, **settings)
    return Seen(
        site.file.draft.convolution(layer, wire, kernel.T.reshape(units, -1, *[1] * layer.rank), **bias), x.mask
    )


@converts("Activation")
def _activation(site: CallContext, x: Seen) -> Seen:
    return Seen(site.activated(x.wire, site.activation()), x.mask)


@converts("ReLU LeakyReLU ELU ThresholdedReLU")
def _rectifier(site: CallContext, x: Seen) -> Seen:
    return Seen(site.activated(x.wire, activation_of_layer(site.spec.kind, site.spec.config)), x.mask)


@converts("Softmax")
def _softmax(site: CallContext, x: Seen, mask: Seen | None = None) -> Seen:
    axis, *others = site.sizes("axis", 1, -1)
    if others:
        raise UnsupportedError("It is supported with one axis only.")
    if (len(mask.wire.shape) != len(x.wire.shape)) if mask else x.mask:
        raise UnsupportedError("Its mask would broadcast along the batch. Give one of the rank of its input.")
    allowed = mask and site.add(Differs(0), mask.wire)
    zeroes = site.file.zeroes_masked_softmax or site.get("robust_masking", bool, False)
    return Seen(masked_softmax(site, x.wire, allowed, axis, zeroes=zeroes))


@converts("PReLU")
def _prelu(site: CallContext, x: Seen) -> Seen:
    shared = [x.wire.axes[site.axis(x.wire, axis)] for axis in site.get("shared_axes", list[int | None], ()) if axis]
    slopes = site.weight("alpha").transpose(np.argsort(x.wire.axes[1:]))  # type: ignore[arg-type]
    return Seen(site.add(PReLU(shared), x.wire, W=slopes), x.mask)  # type: ignore[arg-type]


@converts("Identity ActivityRegularization InputLayer")
def _identity(site: CallContext, x: Seen) -> Seen:
    return x


@converts("Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout GaussianDropout GaussianNoise")
def _noise(site: CallContext, x: Seen) -> Seen:
    kind, wire = site.spec.kind, x.wire
    if not (amount := site.get("stddev" if kind == "GaussianNoise" else "rate", float)):
        return x
    dropout = getattr(noise, kind, noise.BernoulliDropout)(amount)
    if kind.startswith("Spatial"):
        dropout, wire = noise.SpatialDropout(amount), site.laid(wire, first=site.is_first)
    elif shape := site.get("noise_shape", list[int | None], None):
        if kind != "Dropout":
            return Seen(site.lacking(wire, "noise_shape"), x.mask)
        sizes = zip(wire.axes, [1] * (len(wire.axes) - len(shape)) + shape, strict=True)
        dropout = noise.TiedDropout(amount, sorted(axis or 0 for axis, size in sizes if size == 1))
    return Seen(site.add(Dropout(dropout=dropout), wire), x.mask)


@converts("BatchNormalization")
def _batch_norm(site: CallContext, x: Seen, mask: Seen | None = None) -> Seen:
    site.require(mode=2 if site.get("mode", int, 0) == 2 and not site.spec.weights else 0)
    (axis,), weights = site.sizes("axis", 1, -1), site.spec.weights
    wire, mean = site.with_channels_at(x.wire, axis), weights["moving_mean"]
    fixed = {key: np.full(mean.shape, value) for key, value in (("gamma", 1.0), ("beta", 0.0)) if key not in weights}
    layer = BatchNormalization(
        decay=site.get("momentum", float, 0.99),
        eps=site.get("epsilon", float, 1e-3),
        lock_gamma_beta=len(fixed) == 2,
        use_log_std=False,
    )
    learned = {key: fixed[key] if key in fixed else weights[key] for key in ("gamma", "beta") if len(fixed) < 2}
    learned |= {"mean": mean, "var": weights["moving_variance"]}
    takes_statistics = site.mode is None and site.spec not in site.file.frozen
    is_masked = takes_statistics and x.mask and site.file.release >= (2, 12)
    if x.mask and is_masked and wire.axes == x.mask.axes:
        y = site.add(MaskedBy(layer), wire, x.mask, **learned)
    else:
        wire = site.lacking(wire, "mask with this axis") if is_masked else wire
        y = site.add(layer, wire, **learned)
    site.file.draft.entries[y.name].frozen_keys = tuple(fixed.keys() & learned)
    if takes_statistics and site.get("virtual_batch_size", int, 0):
        y = site.lacking(y, "virtual_batch_size")
    return Seen(y, x.mask)


@converts("LayerNormalization RMSNormalization")
def _layer_norm(site: CallContext, x: Seen) -> Seen:
    axes, is_rms = sorted(site.axis(x.wire, axis) for axis in site.sizes("axis", 1, -1)), site.spec.kind[0] == "R"
    wire = site.with_channels_at(x.wire, axes[-1])
    inner: Any = [wire.axes[axis] for axis in axes]
    learned = {
        "gamma" if name == "scale" else name: array.transpose(np.argsort(inner))
        for name, array in site.spec.weights.items()
    }
    layer = LayerNormalization(
        eps=site.get("epsilon", float, 1e-3),
        has_gain="gamma" in learned,
        has_bias="beta" in learned,
        centred=not is_rms,
        axes=sorted(inner),
    )
    return Seen(site.add(layer, wire, **learned), x.mask)


@converts("GroupNormalization")
def _group_norm(site: CallContext, x: Seen) -> Seen:
    wire, weights, groups = (
        site.with_channels_at(x.wire, site.get("axis", int, -1)),
        site.spec.weights,
        site.get("groups", int),
    )
    has: Any = {"has_gain": "gamma" in weights, "has_bias": "beta" in weights}
    layer = GroupNormalization(wire.shape[0] if groups == -1 else groups, eps=site.get("epsilon", float, 1e-3), **has)
    return Seen(site.add(layer, wire, **weights), x.mask)


@converts("UnitNormalization")
def _unit_norm(site: CallContext, x: Seen) -> Seen:
    axes: Any = [x.wire.axes[site.axis(x.wire, axis)] for axis in site.sizes("axis", 1, -1)]
    return Seen(site.add(L2Normalize(axes=sorted(axes), eps=1e-7), x.wire), x.mask)


def _affine(site: CallContext, x: SymbolicTensor, factor: np.ndarray, shift: np.ndarray) -> SymbolicTensor:
    """Numbers per channel become frozen batch normalization, which DL4J has."""
    factor, shift = np.broadcast_arrays(factor, shift)
    long = [axis - factor.ndim for axis, size in enumerate(factor.shape) if size > 1]
    if len(long) != 1:
        return arithmetic(site, "add", arithmetic(site, "multiply", x, factor), shift)
    layer, ones = BatchNormalization(eps=2**-10, use_log_std=False), np.ones(factor.size)
    y = site.add(layer, site.with_channels_at(x, long[0]), gamma=factor, beta=shift, mean=ones * 0, var=ones - 2**-10)
    site.file.draft.entries[y.name].is_frozen = True
    return y


@converts("Rescaling")
def _rescaling(site: CallContext, x: Seen) -> Seen:
    factor, shift = (as_array(site.spec.config.get(key, 0)) for key in ("scale", "offset"))
    spread = [1] * (len(x.wire.shape) - 1) * (not site.file.is_last)
    return Seen(_affine(site, x.wire, *(a.reshape(-1, *spread) if a.ndim == 1 else a for a in (factor, shift))), x.mask)


@converts("Normalization")
def _normalization(site: CallContext, x: Seen) -> Seen:
    kept = [site.axis(x.wire, axis) for axis in site.sizes("axis", 1, ())]
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.wire.sizes)][1:]
    given = (site.spec.weights.get(key, site.spec.config.get(key)) for key in ("mean", "variance"))
    mean, variance = (a.reshape(shape) if a.size > 1 else a.reshape(()) for a in map(as_array, given))
    spread = np.maximum(np.sqrt(variance), 1e-7)
    parts = (spread, mean) if site.get("invert", bool, False) else (1 / spread, -mean / spread)
    return Seen(_affine(site, x.wire, *parts), x.mask)


@converts("Embedding")
def _embedding(site: CallContext, x: Seen) -> Seen:
    count, width, sizes = site.get("input_dim", int), site.get("output_dim", int), x.wire.sizes[1:]
    indices = site.reshaped(x.wire, (-1,)) if len(sizes) > 1 else x.wire
    layer = EmbeddingSequence(count, width)
    y = site.add(layer, indices, axes=channels_last(2), W=site.weight("embeddings", count, width))
    if site.get("dropout", float, 0):
        y = site.lacking(y, "dropout")
    if len(sizes) > 1 or indices.name in site.file.scalars:
        y = site.reshaped(y, (*sizes, width) if len(sizes) > 1 else (width,))
    return site.with_mask(Seen(y), Seen(x.wire) if site.get("mask_zero", bool, False) else None)


@converts("Masking")
def _masking(site: CallContext, x: Seen) -> Seen:
    wire = site.laid(x.wire)
    mask = site.add(Reduce("max", (1,)), site.add(Differs(site.get("mask_value", float, 0.0)), wire))
    return Seen(site.add(Multiply(), wire, mask), mask)

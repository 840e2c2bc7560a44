"""Dense layers, activations, noise, normalization and embeddings."""

from dataclasses import replace
from typing import Any

import numpy as np

from flatgrad.formats.importing.graph_builder import SymbolicTensor, channels_last
from flatgrad.formats.keras.call_context import CallContext, Seen, converts
from flatgrad.formats.keras.compiled import layer_settings
from flatgrad.formats.keras.operations import arithmetic
from flatgrad.formats.keras.specs import as_array
from flatgrad.functions import activations
from flatgrad.layers import noise
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.dense import Dense, Dropout
from flatgrad.layers.embedding import EmbeddingSequence
from flatgrad.layers.normalization import GroupNormalization, LayerNormalization
from flatgrad.layers.prelu import PReLU
from flatgrad.layers.spatial.convolution import Conv2D, Conv3D
from flatgrad.layers.vertices.basic import L2Normalize
from flatgrad.layers.vertices.combine import Multiply
from flatgrad.layers.vertices.tensors import Differs, Reduce


@converts("Dense")
def _dense(site: CallContext, x: Seen) -> Seen:
    wire, units, bias = site.laid(x.wire), site.get("units", int), site.bias()
    kernel = site.weight("kernel", wire.shape[0] or 0, units)
    settings = {"activation": site.activation(), "has_bias": bool(bias), **layer_settings(site)}
    if len(wire.shape) <= 2:
        return Seen(site.add(Dense(units, **settings), wire, W=kernel, **bias), x.mask)
    settings["constraints"] = None
    layer = (Conv2D if len(wire.shape) == 3 else Conv3D)(units, 1, **settings)
    return Seen(
        site.file.draft.convolution(layer, wire, kernel.T.reshape(units, -1, *[1] * layer.rank), **bias), x.mask
    )


@converts("Activation ReLU LeakyReLU ELU ThresholdedReLU Softmax")
def _activation(site: CallContext, x: Seen, mask: Any = None) -> Seen:
    kind, function, axis = site.spec.kind, site.activation(), -1
    if kind == "ReLU":
        slope, threshold = (site.get(key, float, 0) or None for key in ("negative_slope", "threshold"))
        function = activations.ReLU(site.get("max_value", float, None), threshold, slope)
    elif kind == "LeakyReLU":
        function = activations.LeakyReLU(site.get("negative_slope", float, site.get("alpha", float, 0.3)))
    elif kind == "ELU":
        function = activations.ELU(site.get("alpha", float, 1.0))
    elif kind == "ThresholdedReLU":
        function = activations.ThresholdedReLU(site.get("theta", float, 1.0))
    elif kind == "Softmax":
        function, (axis,) = activations.Softmax(), site.sizes("axis", 1, -1)
    return Seen(site.activated(x.wire, function, axis), x.mask)


@converts("PReLU")
def _prelu(site: CallContext, x: Seen) -> Seen:
    shared = [x.wire.axes[site.axis(x.wire, axis)] for axis in site.get("shared_axes", list[int | None], ()) if axis]
    slopes = site.weight("alpha").transpose(np.argsort(x.wire.axes[1:]))  # type: ignore[arg-type]
    return Seen(site.add(PReLU(shared), x.wire, W=slopes), x.mask)  # type: ignore[arg-type]


@converts("Identity ActivityRegularization InputLayer")
def _identity(site: CallContext, x: Seen) -> Seen:
    if site.spec.kind == "ActivityRegularization":
        site.file.notices.add("penalties on activations are left out")
    return x


@converts("RandomFlip RandomCrop RandomRotation RandomZoom RandomTranslation RandomContrast RandomBrightness")
def _augmentation(site: CallContext, x: Seen) -> Seen:
    if site.spec.kind == "RandomCrop":
        site.require(height=x.wire.sizes[1], width=x.wire.sizes[2])
    site.file.notices.add("layers that change images at random are left out")
    return x


@converts("Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout GaussianDropout GaussianNoise")
def _noise(site: CallContext, x: Seen) -> Seen:
    kind, wire = site.spec.kind, x.wire
    if not (amount := site.get("stddev" if kind == "GaussianNoise" else "rate", float)):
        return x
    if kind.startswith("Spatial"):
        kind, wire = "SpatialDropout", site.laid(wire, first=site.is_first)
    elif site.spec.config.get("noise_shape"):
        site.file.notices.add("dropout ignores its noise_shape")
    return Seen(site.add(Dropout(dropout=getattr(noise, kind, noise.BernoulliDropout)(amount)), wire), x.mask)


@converts("BatchNormalization")
def _batch_norm(site: CallContext, x: Seen, mask: Any = None) -> Seen:
    site.require(mode=2 if site.get("mode", int, 0) == 2 and not site.spec.weights else 0, renorm=False)
    (axis,), weights = site.sizes("axis", 1, -1), site.spec.weights
    wire, mean = site.with_channels_at(x.wire, axis), weights["moving_mean"]
    learned = {"gamma": weights.get("gamma", mean * 0 + 1), "beta": weights.get("beta", mean * 0)}
    if ("gamma" in weights) != ("beta" in weights):
        site.file.notices.add("batch normalization learns both a scale and a shift")
    if x.mask:
        site.file.notices.add("batch statistics include the masked steps")
    is_locked = not weights.keys() & learned
    layer = BatchNormalization(
        decay=site.get("momentum", float, 0.99),
        eps=site.get("epsilon", float, 1e-3),
        lock_gamma_beta=is_locked,
        use_log_std=False,
    )
    return Seen(
        site.add(layer, wire, mean=mean, var=weights["moving_variance"], **{} if is_locked else learned), x.mask
    )


@converts("LayerNormalization RMSNormalization")
def _layer_norm(site: CallContext, x: Seen) -> Seen:
    site.require(rms_scaling=False)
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
    layer = EmbeddingSequence(count, width, **layer_settings(site, "embeddings"))
    y = site.add(layer, indices, axes=channels_last(2), W=site.weight("embeddings", count, width))
    if len(sizes) > 1 or indices.name in site.file.scalars:
        return Seen(site.reshaped(y, (*sizes, width) if len(sizes) > 1 else (width,)))
    if not site.get("mask_zero", bool, False):
        return Seen(y)
    return Seen(y, replace(site.reshaped(site.add(Differs(0), indices), (1, *sizes)), axes=channels_last(2)))


@converts("Masking")
def _masking(site: CallContext, x: Seen) -> Seen:
    wire = site.laid(x.wire)
    mask = site.add(Reduce("max", (1,)), site.add(Differs(site.get("mask_value", float, 0.0)), wire))
    return Seen(site.add(Multiply(), wire, mask), mask)

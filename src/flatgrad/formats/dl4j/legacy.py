"""Rewrites the JSON of every earlier release, from 0.4 on, to the current dialect. No other module knows of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatgrad.formats.dl4j.document import children_of
from flatgrad.formats.dl4j.functions import (
    DISTRIBUTIONS,
    FROM_DISTRIBUTION,
    LOSS_NAMES,
    LOSSES,
    RECONSTRUCTIONS,
    activation_named,
    initializer_named,
)
from flatgrad.formats.dl4j.layers import INNER_KEYS, LAYERS
from flatgrad.formats.dl4j.schema import CLASS, ClassTable, Json, Writing, get, short_name
from flatgrad.formats.dl4j.training import DROPOUTS, UPDATERS, WEIGHT_NOISES, penalty
from flatgrad.formats.dl4j.vertices import COMPOSED, LAYER_VERTEX, PREPROCESSOR_VERTEX, PREPROCESSORS, VERTICES
from flatgrad.network.network import Network
from flatgrad.updaters.blocks import state_ranges

RELEASES = ("0.8 or earlier", "0.9", "1.0.0-alpha", "1.0.0-beta to beta3", "1.0.0-beta4 or later")
_BEFORE_BLOCKS, _BEFORE_ALPHA, _WRAPPED, _LOOSE_PENALTIES, _CURRENT = range(len(RELEASES))

_RENAMED = {
    "ElementWiseMult": "ElementWiseMultiplicationLayer",
    "zeroPadding1d": "ZeroPadding1DLayer",
    "LossWrapper": "LossFunctionWrapper",
}
_SUFFIXES = ("", "Layer", "PreProcessor", "Distribution", "ReconstructionDistribution")
_UPDATER_KEYS = {
    "learningRate": "learningRate",
    "momentum": "momentum",
    "rho": "rho",
    "rmsDecay": "rmsDecay",
    "epsilon": "epsilon",
    "adamMeanDecay": "beta1",
    "adamVarDecay": "beta2",
}
_PENALTY_KEYS = {"regularization": ("l1", "l2"), "regularizationBias": ("l1Bias", "l2Bias")}


@dataclass(frozen=True)
class Dialect:
    """The generation of a file, as an index into `RELEASES`."""

    generation: int

    @property
    def release(self) -> str:
        return f"DL4J {RELEASES[self.generation]}"

    @property
    def has_blocks(self) -> bool:
        """Whether its updater state is laid out as today."""
        return self.generation > _BEFORE_BLOCKS

    @property
    def is_current(self) -> bool:
        return self.generation == _CURRENT


def upgrade(document: Json) -> Dialect:
    """Rewrite a configuration in place. What cannot be understood stays, for the reader to refuse or to ignore."""
    rewriter = _Rewriter()
    for conf in _objects(document.get("confs")):
        rewriter.conf(conf)
    _rewrite_all(document.get("inputPreProcessors"), _preprocessor)
    _rewrite_all(document.get("vertices"), rewriter.vertex)
    return Dialect(rewriter.generation)


def _objects(values: Any) -> Iterator[Json]:
    return (value for value in (values if isinstance(values, list) else ()) if isinstance(value, dict))


def _rewrite_all(container: Any, rewrite: Callable[[Json], Json]) -> None:
    if isinstance(container, dict | list):
        for place in container if isinstance(container, dict) else range(len(container)):
            if isinstance(container[place], dict):
                container[place] = rewrite(container[place])


def _rewrite(source: Json, name: str, rewrite: Callable[[Json], Json]) -> None:
    if isinstance(source.get(name), dict):
        source[name] = rewrite(source[name])


def _wrapper(source: Json, tag: str = CLASS) -> tuple[str, Json] | None:
    """The two halves of `{"dense": {...}}`, as types were written before 1.0.0-beta."""
    if len(source) == 1 and tag not in source and isinstance((pair := next(iter(source.items())))[1], dict):
        return pair
    return None


def _tagged(source: Json, table: ClassTable, *others: str) -> Json:
    """An object with its class under the table's tag. An unknown short name stands for itself."""
    if (wrapper := _wrapper(source, table.tag)) is None:
        return source
    name, body = wrapper
    known = [*(table.prefix + java for row in table.rows for java in row.java.split()), *others]
    by_short_name = {short_name(java.removeprefix(table.prefix)).lower(): java for java in known}
    spellings = ((_RENAMED.get(name, name) + suffix).lower() for suffix in _SUFFIXES)
    return {table.tag: next((by_short_name[word] for word in spellings if word in by_short_name), name)} | body


def _preprocessor(source: Json) -> Json:
    source = _tagged(source, PREPROCESSORS, COMPOSED)
    _rewrite_all(source.get("inputPreProcessors"), _preprocessor)
    return source


def _activation(source: Json) -> Json:
    return source if (wrapper := _wrapper(source)) is None else activation_named(wrapper[0]) | wrapper[1]


def _activations(source: Json) -> None:
    for old, new in (("activationFunction", "activationFn"), ("pzxActivationFunction", "pzxActivationFn")):
        if isinstance(name := source.pop(old, None), str) and source.get(new) is None:
            source[new] = activation_named(name)
    for name in ("activationFn", "gateActivationFn", "pzxActivationFn"):
        _rewrite(source, name, _activation)


def _loss(source: Json) -> Json:
    return _tagged(source, LOSSES)


def _reconstruction(source: Json) -> Json:
    source = _tagged(source, RECONSTRUCTIONS)
    _activations(source)
    _rewrite(source, "lossFunction", _loss)
    _rewrite_all(source.get("reconstructionDistributions"), _reconstruction)
    return source


def _number(source: Json, name: str) -> float:
    """Take a loose number out of a layer. Unused ones are NaN."""
    value = get(source, name, float, math.nan)
    source.pop(name, None)
    return value


class _Rewriter:
    """Remembers the oldest generation that it has met."""

    def __init__(self) -> None:
        self.generation = _CURRENT

    def met(self, generation: int) -> None:
        self.generation = min(self.generation, generation)

    def vertex(self, source: Json) -> Json:
        source = _tagged(source, VERTICES, LAYER_VERTEX, PREPROCESSOR_VERTEX)
        _rewrite(source, "preProcessor", _preprocessor)
        _rewrite(source, "underlying", self.vertex)
        _rewrite(source, "layerConf", self.conf)
        return source

    def conf(self, conf: Json) -> Json:
        _rewrite(conf, "layer", lambda layer: self.layer(layer, conf))
        conf.pop("useDropConnect", None)
        return conf

    def layer(self, source: Json, conf: Json) -> Json:
        if _wrapper(source):
            self.met(_WRAPPED)
        layer = _tagged(source, LAYERS)
        for name in (*INNER_KEYS, "bwd"):
            _rewrite(layer, name, lambda inner: self.layer(inner, conf))
        for spelling in [
            name for name in layer if name in ("nIn", "nOut", "nHeads", "nQueries", "iUpdater", "iDropout")
        ]:
            layer[spelling.lower()] = layer.pop(spelling)
        _activations(layer)
        _rewrite(layer, "outputDistribution", _reconstruction)
        self.loss(layer)
        self.updater(layer)
        self.penalties(layer)
        self.dropout(layer, conf)
        self.initializers(layer)
        # The names of the stored parameters outrank the key, as in DL4J.
        if short_name(str(layer.get(CLASS))) == "BatchNormalization" and (names := get(conf, "variables", list, [])):
            layer["useLogStd"] = any(str(name).endswith("log10stdev") for name in names)
        return layer

    def loss(self, layer: Json) -> None:
        _rewrite(layer, "lossFn", _loss)
        is_head = short_name(str(layer.get(CLASS))).endswith(("OutputLayer", "LossLayer"))
        if is_head and isinstance(name := layer.pop("lossFunction", None), str) and layer.get("lossFn") is None:
            java = (LOSS_NAMES | {"SQUARED_LOSS": "L2", "RECONSTRUCTION_CROSSENTROPY": "KLD"}).get(name)
            layer["lossFn"] = {CLASS: LOSSES.prefix + java if java else layer.get("customLossFunction") or name}

    def updater(self, layer: Json) -> None:
        # Attention layers have an object under this key in every release.
        if not isinstance(name := layer.get("updater"), str):
            return
        del layer["updater"]
        loose = {new: _number(layer, old) for old, new in _UPDATER_KEYS.items()}
        if layer.get("iupdater") is not None:
            self.met(_BEFORE_ALPHA)
            return
        self.met(_BEFORE_BLOCKS)
        classes = {row.java.upper(): row for row in reversed(UPDATERS.rows)}  # the first row is the one that is read
        if (row := classes.get("NOOP" if name == "NONE" else name)) is None:
            layer["iupdater"] = {CLASS: name}
            return
        defaults = UPDATERS.write(row.python(), Writing())
        layer["iupdater"] = defaults | {
            k: value for k, value in loose.items() if k in defaults and math.isfinite(value)
        }

    def penalties(self, layer: Json) -> None:
        if "l1" not in layer or layer.get("regularization") is not None:
            return
        self.met(_LOOSE_PENALTIES)
        for name, keys in _PENALTY_KEYS.items():
            # Old releases added L2 after the updater, which is weight decay today.
            values = zip(("L1Regularization", "WeightDecay"), (_number(layer, k) for k in keys), strict=True)
            layer[name] = [penalty(java, value, Writing(), by_rate=False) for java, value in values if value > 0]

    def dropout(self, layer: Json, conf: Json) -> None:
        if not 0 < (kept := _number(layer, "dropOut")) < 1 or layer.get("idropout") is not None:
            return
        if conf.get("useDropConnect"):
            layer["weightNoise"] = {CLASS: WEIGHT_NOISES.prefix + "DropConnect", "weightRetainProb": kept}
        else:
            layer["idropout"] = {CLASS: DROPOUTS.prefix + "Dropout", "p": kept}

    def initializers(self, layer: Json) -> None:
        if "dist" not in layer:  # attention layers still have the enumeration, but never had this key
            return
        for suffix in ("", "Recurrent"):
            name, distribution = layer.pop("weightInit" + suffix, None), layer.pop("dist" + suffix, None)
            if name == "DISTRIBUTION" and isinstance(distribution, dict):
                initializer = {CLASS: FROM_DISTRIBUTION, "distribution": _tagged(distribution, DISTRIBUTIONS)}
                layer["weightInitFn" + suffix] = initializer
            elif isinstance(name, str):
                layer["weightInitFn" + suffix] = initializer_named(name)


def regrouped_state(state: np.ndarray, net: Network) -> np.ndarray:
    """Updater state from before 0.9, which has each parameter's slots together, in today's blocks."""
    ranges = {param.key: slots for param, slots in state_ranges(net.updater.blocks)}
    result, position = np.empty_like(state), 0
    for name in net.graph.wiring:  # in the order of declaration, not the flat one
        for param in net.graph.nodes[name].params:
            for place in ranges[param.key].values():
                result[place] = state[position : position + param.spec.size]
                position += param.spec.size
    return result


def conv1d_layout(document: Json, *, has_flat_vector: bool) -> tuple[str, bool]:
    """How a file's 1-D convolution weights are laid out, and whether that is certain.

    The layout changed between 1.0.0-beta7 and M1, with nothing to mark it but keys that came at about the same time.
    Only M2.1 writes the parameters as a flat vector, not as a row.
    """
    objects = list(_all_objects(document))
    kinds = [(short_name(str(source.get(CLASS))), source) for source in objects]
    convolutions = [source for kind, source in kinds if kind in ("Convolution1DLayer", "Convolution1D")]
    merges = [source for kind, source in kinds if kind == "MergeVertex"]
    is_old = any("rnnDataFormat" not in source for source in convolutions)
    if is_old or (not has_flat_vector and any("mergeAxis" not in source for source in merges)):
        return "out_in_kernel", True
    signs = [has_flat_vector, not convolutions, *("modified" in source for source in merges)]
    signs += [source.get("cnn2dDataFormat") == "NHWC" for source in convolutions]
    return "kernel_in_out", any(signs)


def _all_objects(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
    for child in children_of(value):
        yield from _all_objects(child)

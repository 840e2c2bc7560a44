"""Keras models in memory. They are read and written through Keras's own files, so that one reader serves both."""

import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.core.params import Param
from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.formats.importing.assembly import with_sharing
from flatgrad.formats.keras.files import WEIGHTS, Saved, overwrite, read_saved
from flatgrad.formats.keras.models import Conversion
from flatgrad.formats.keras.walk import odd_settings
from flatgrad.network.network import Network


def is_model(source: object) -> bool:
    return all(hasattr(source, name) for name in ("layers", "save", "load_weights"))


@contextmanager
def _as_file(model: Any) -> Iterator[Path]:
    if not model.built:
        raise ConfigurationError("The Keras model has no weights yet. Begin it with keras.Input, or call it once.")
    with tempfile.TemporaryDirectory() as folder:
        with warnings.catch_warnings(action="ignore"):  # those are about loading the file in Keras
            model.save(path := Path(folder, "model.keras"))
        yield path


def read_model(model: Any, weights: Any, limits: Limits) -> Saved:
    """With what Keras leaves out of its files, although it changes training."""
    with _as_file(model) as path:
        saved = read_saved(path, weights, limits)
    saved.trained_shapes = [tuple(variable.shape) for variable in model.trainable_weights]
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    excluded = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern", "_exclude_from_weight_decay_names")
    is_partial = any(getattr(optimizer, name, None) for name in excluded) and getattr(optimizer, "weight_decay", None)
    if saved.training and is_partial:
        config = saved.training["optimizer"]["config"]
        config.get("inner_optimizer", {"config": config})["config"]["exclude_from_weight_decay"] = True
    return saved


def copy_back(net: Network, model: Any, custom: Mapping[str, Any], limits: Limits) -> None:
    if not (isinstance(net, Network) and is_model(model)):
        raise ConfigurationError("copy_to_keras takes a network that from_keras made, and then its Keras model.")
    with _as_file(model) as path:
        try:
            with odd_settings():
                changed = _trained_weights(net, read_saved(path, None, limits), custom, limits)
        except UnsupportedError as error:
            raise UnsupportedError(f"This model cannot take the network's weights, and is unchanged. {error}") from None
        with zipfile.ZipFile(path) as archive:
            weights = archive.extract(WEIGHTS, path.parent)
        overwrite(weights, changed)
        with warnings.catch_warnings(action="ignore"):
            model.load_weights(weights)


def _trained_weights(net: Network, saved: Saved, custom: Mapping[str, Any], limits: Limits) -> dict[str, np.ndarray]:
    """By their paths in the model's file. Converting them again must give the network's parameters."""
    saved.training = None
    conversion = Conversion(saved, custom, None, None, limits)
    if len(conversion.shapes) == len(net.graph.inputs):  # from_keras may have been given sizes that the model lacks
        for (name, stated), given in zip(conversion.shapes.items(), map(net.shape_of, net.graph.inputs), strict=True):
            conversion.shapes[name] = given if None in stated else stated
    # Names may differ between two builds of a model, but the order of its layers does not.
    ours: list[Param] = [param for name in net.graph.wiring for param in net.graph.nodes[name].params]
    entries = with_sharing(conversion.vertices()[0])
    theirs = [(name, spec) for name, entry in entries.items() for spec in entry.specs if spec.key in entry.weights]
    for param, (name, spec) in zip(ours, theirs, strict=False):
        if (param.spec.key, param.spec.shape) != (spec.key, spec.shape):
            raise UnsupportedError(
                f"Its layer {name!r} has a {spec.key} of shape {spec.shape}, where the network has {param.key} of "
                f"shape {param.spec.shape}."
            )
    if len(ours) != len(theirs):
        raise UnsupportedError(f"It converts to {len(theirs)} parameter arrays, but the network has {len(ours)}.")
    values, origins, changed = net.to_numpy(net.params).copy(), conversion.origins, {}
    for param, (name, spec) in zip(ours, theirs, strict=True):
        if origin := origins.get((name, spec.key)):
            variable = origin.variable
            variable.values.flat[origin.of(spec)] = values[param.start : param.stop]
            changed[variable.spec.paths[variable.name]] = variable.values
    entries = conversion.vertices()[0]
    for param, (name, spec) in zip(ours, theirs, strict=True):
        again = entries[name].weights[spec.key].reshape(spec.shape).ravel(spec.order)
        if not np.allclose(again, values[param.start : param.stop], rtol=1e-3, atol=1e-7, equal_nan=True):
            raise UnsupportedError(
                f"The network's {param.key} is not what layer {name!r} gives, and Keras has no weight that holds it."
            )
    return changed

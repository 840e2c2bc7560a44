"""Keras's models, from the files of any release without Keras, or from memory. Nothing in a file is run."""

from collections.abc import Mapping
from typing import Any

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.formats.streams import Readable, name_of
from flatgrad.network.network import Network

__all__ = ["copy_to_keras", "from_keras"]


def from_keras(
    source: Readable | Any,
    weights: Readable | None = None,
    *,
    custom: Mapping[str, Any] | None = None,
    loss: Any = None,
    input_shape: Any = None,
    limits: Limits = DEFAULT_LIMITS,
    **options: Any,
) -> Network:
    """Convert a Keras model, or its `.keras` or `.h5` file. Its arrays keep Keras's layouts.

    Training goes on with the compiled loss, and with the optimizer where it stopped. What would change predictions and
    is not supported is refused here; what would change training only, by `fit`.

    Args:
        weights: A file of weights, for a `source` that is the JSON of `model.to_json()`.
        custom: By the name of a layer, class, activation or loss that Keras does not have, what stands for it. For a
            layer that is a vertex, or a function of its configuration and its list of weights that returns a vertex
            or a pair of a layer and its weights by key.
        loss: In place of the compiled one.
        input_shape: One example's, or a dict of them by input, where the file does not tell or leaves sizes open.
        options: Those of `Network`, such as `threads`. An `updater` replaces the optimizer's rule, and starts fresh.
    """
    from flatgrad.formats.dl4j.schema import located
    from flatgrad.formats.keras import files, live, models

    is_live = live.is_model(source)
    saved = (live.read_model if is_live else files.read_saved)(source, weights, limits)
    with located(f"Cannot {'convert' if is_live else 'read'} {name_of(source)}"):
        return models.convert_saved(saved, custom or {}, loss, input_shape, limits, options)


def copy_to_keras(
    net: Network, model: Any, *, custom: Mapping[str, Any] | None = None, limits: Limits = DEFAULT_LIMITS
) -> None:
    """Put the weights and running statistics of a network from `from_keras` into its Keras model, or one like it.

    If they do not fit, the model stays unchanged. Its optimizer always does. The options are those of `from_keras`.
    """
    from flatgrad.formats.keras.live import copy_back

    copy_back(net, model, custom or {}, limits)

"""Keras's models, from the files of any release, without Keras. Nothing in a file is run."""

from collections.abc import Mapping
from typing import Any

from flatgrad.core.limits import DEFAULT_LIMITS, Limits
from flatgrad.formats.streams import Readable
from flatgrad.network.network import Network

__all__ = ["from_keras"]


def from_keras(
    source: Readable,
    weights: Readable | None = None,
    *,
    custom: Mapping[str, Any] | None = None,
    loss: Any = None,
    input_shape: Any = None,
    limits: Limits = DEFAULT_LIMITS,
    **options: Any,
) -> Network:
    """Open a `.keras` or `.h5` model, with its compiled loss and optimizer. Its arrays keep Keras's layouts.

    Args:
        weights: A file of weights, for a `source` that is the JSON of `model.to_json()`.
        custom: By the name of a layer, class, activation or loss that Keras does not have, what stands for it. For a
            layer that is a vertex, or a function of its configuration and its list of weights that returns a vertex
            or a pair of a layer and its weights by key.
        loss: In place of the compiled one.
        input_shape: One example's, or a dict of them by input, where the file does not tell or leaves sizes open.
        options: Those of `Network`, such as `updater` and `threads`.
    """
    from flatgrad.formats.keras.models import convert

    return convert(source, weights, custom or {}, loss, input_shape, limits, options)

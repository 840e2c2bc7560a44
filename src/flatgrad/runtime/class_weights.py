"""Turns the weights of classes into those of examples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flatgrad.data.batching import (
    as_rows,
    check_weights,
)
from flatgrad.errors import DataError
from flatgrad.functions.losses import (
    L1,
    L2,
    MAPE,
    MSLE,
    Huber,
    LogCosh,
    Poisson,
    Quantile,
    Tweedie,
)
from flatgrad.layers.output import Head
from flatgrad.runtime.validation import Examples, InputValidator, by_name

ClassWeights = Mapping[int, float] | Sequence[float]


def with_class_weights(
    examples: Examples,
    given_weights: ClassWeights | Mapping[str, ClassWeights],
    validator: InputValidator,
    watched: Iterable[str] = (),
) -> Examples:
    """Fold one weight per class, a sequence or a dict by class index, into the sample weights.

    In a dict by name, each output has its own. The metrics of the `watched` outputs keep the former weights.
    """
    heads = validator.graph.heads
    names = [name for name, head in heads.items() if _has_classes(examples, name, head)]
    is_by_name = isinstance(given_weights, Mapping) and any(isinstance(key, str) for key in given_weights)
    wanted = by_name("class_weight", given_weights, heads, required=False) if is_by_name else {}
    if not names or wanted.keys() - names:
        whose = f" of {(wanted.keys() - names).pop()!r}" if wanted else ""
        raise DataError(f"class_weight needs classes, but the labels{whose} are quantities. Use sample_weight.")
    result = dict(examples)
    for name, class_weight in (wanted if is_by_name else dict.fromkeys(names, given_weights)).items():
        if isinstance(class_weight, str) or not isinstance(class_weight, Iterable):
            raise DataError(f"class_weight must be one weight per class, as a list or a dict, but is {class_weight!r}.")
        width, axis = validator.graph.nodes[name].shape[0], -1 if validator.channels_last else 1
        if (classes := examples.get("classes/" + name)) is None:
            dense = examples["y/" + name]
            classes = dense.argmax(axis) if width > 1 else dense.squeeze(axis) > 0.5
        known = range(max(width, 2))
        table: dict[Any, Any] = dict(class_weight if isinstance(class_weight, Mapping) else enumerate(class_weight))
        if not set(table) <= set(known) or (len(table) < len(known) and not isinstance(class_weight, Mapping)):
            advice = f" Output {name!r} can have its own, in a dict by name." if len(heads) > 1 else ""
            raise DataError(f"class_weight must be for the classes 0 to {known[-1]}, but has {list(table)}.{advice}")
        by_class = as_rows("class_weight", [table.get(i, 1) for i in known], validator.dtype)
        check_weights("class_weight", by_class)
        weights = by_class[classes.astype(np.intp)]
        weights = weights[:, None] if weights.ndim == 1 else weights
        given = examples.get("sample_weight/" + name, np.ones(1, validator.dtype))
        result["sample_weight/" + name] = weights * given.reshape(given.shape + (1,) * (weights.ndim - given.ndim))
        if name in watched:
            result["metric_weight/" + name] = given if given.ndim > 1 else np.ones((len(weights), 1), weights.dtype)
    return result


def _has_classes(examples: Examples, name: str, head: Head) -> bool:
    """A loss for quantities may serve for classes too, and then its labels are 0 or 1."""
    is_for_quantities = isinstance(
        head.loss_function, L1 | L2 | MAPE | MSLE | Poisson | Huber | LogCosh | Quantile | Tweedie
    )
    return not is_for_quantities or bool(np.isin(examples.get("y/" + name, 0), (0, 1)).all())

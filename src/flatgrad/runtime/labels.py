"""Refuses labels that an output's loss cannot take."""

from collections.abc import Iterable

import numpy as np

from flatgrad.data.batching import hidden_by
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.functions.losses import L2
from flatgrad.layers.output import Head
from flatgrad.runtime.validation import Examples, InputValidator


def check_range(name: str, head: Head, y: np.ndarray, factors: Iterable[np.ndarray] = (), axis: int = 1) -> None:
    """Of dense labels with the outputs along `axis`, 1 or -1. Those for which a mask or weight is 0 may be anything."""
    loss = head.loss_function
    if (wanted := loss.label_range) is None or not wanted.doubtful(y).any():
        return
    counts = np.ones(y.shape, bool)
    for factor in factors:
        if (hidden := hidden_by(factor, y.shape, axis == -1)) is not None:
            counts &= ~hidden
    if (wrong := wanted.refused(y, counts, axis)).any():
        place = np.unravel_index(wrong.argmax(), y.shape)
        raise DataError(
            f"Output {name!r} has the loss {type(loss).__name__}, which takes {wanted.wanted}, but row {place[0]} of "
            f"its labels has {y[place]:g}. {wanted.advice}"
        )


def with_checked_labels(examples: Examples, validator: InputValidator) -> Examples:
    """The examples, whose labels must be as the losses will see them: after any normalizer."""
    for name, head in validator.graph.heads.items():
        if head.loss_function.label_range and (y := examples.get("y/" + name)) is not None:
            masks = (
                ["label_mask/" + name]
                if "label_mask/" + name in examples
                else ["mask/" + x for x in validator.graph.inputs]
            )
            factors = [examples[port] for port in (*masks, "sample_weight/" + name) if port in examples]
            check_range(name, head, y, factors, -1 if validator.channels_last else 1)
    return examples


def check_assumed_loss(examples: Examples, validator: InputValidator) -> None:
    """A model that was imported without a loss got the squared error, which would spoil a classifier's logits.

    The first labels that are quantities settle it.
    """
    if not validator.loss_is_assumed:
        return
    is_settled = True
    for name in (name for name, head in validator.graph.heads.items() if isinstance(head.loss_function, L2)):
        y = examples.get("y/" + name)
        if y is not None and not ((y == 0) | (y == 1)).all():
            continue
        if y is None or y.min() < y.max():
            raise ConfigurationError(
                f"Output {name!r} was converted without a loss, and its labels are classes. Convert it again with "
                'loss="mcxent" for one class of several, loss="xent" for yes or no, or loss="mse" for quantities.'
            )
        is_settled = False
    validator.loss_is_assumed = not is_settled

"""The checks of a batch's values, inside a program. The fast path leaves them to it."""

from flatgrad.core.expr import Expr, equal, floor, is_finite, where
from flatgrad.core.tensor import Tensor
from flatgrad.data.batching import aligned_mask
from flatgrad.errors import DataError
from flatgrad.functions.labels import DISTRIBUTIONS
from flatgrad.runtime.recording import Pass
from flatgrad.runtime.validation import Examples, InputValidator

DOUBT = "The data needs a closer look."
"""What the checks inside a program say. The checked path then names the fault."""

_HIDDEN_BY = {"x": "mask", "y": "label_mask", "classes": "label_mask"}


def has_advantages(examples: Examples, validator: InputValidator) -> bool:
    """Whether checked labels of a cross-entropy are a policy gradient's."""
    heads = validator.graph.heads
    ports = ["y/" + name for name, head in heads.items() if head.loss_function.label_range is DISTRIBUTIONS]
    return any(DISTRIBUTIONS.doubtful(examples[port]).any() for port in ports if port in examples)


def check_in_program(recording: Pass, validator: InputValidator, *, advantages: bool = False) -> None:
    """Record what `InputValidator` does to values: it clears those that masks hide, and checks the others.

    With `advantages`, a row's only label may be any number. Finding those rows takes a pass that others are spared.
    """
    _clear_hidden(recording)
    for port, values in recording.loaded.items():
        role, name = port.split("/", 1)
        is_fine = _is_fine(role, name, values, validator)
        if advantages and role == "y":
            entries = recording.ops.sum(where(equal(values, 0), 0.0, 1.0), -1 if recording.channels_last else 1)
            is_fine = is_fine | (is_finite(values) & (entries <= 1))
        recording.step.forbid(~is_fine, DataError, DOUBT)


def _is_fine(role: str, name: str, values: Tensor, validator: InputValidator) -> Expr:
    if role == "mask":
        return (values >= 0) & (values <= 1)
    if role in ("label_mask", "sample_weight"):
        return (values >= 0) & is_finite(values)
    limit = validator.index_limits.get(name) if role == "x" else None
    if role == "classes":
        limit = validator.graph.heads[name].loss_function.label_width(validator.graph.nodes[name].shape[0])
    if limit is not None:
        return (values >= 0) & (values < limit) & equal(values, floor(values))
    label_range = validator.graph.heads[name].loss_function.label_range if role == "y" else None
    return is_finite(values) & ~label_range.doubtful(values) if label_range else is_finite(values)


def _clear_hidden(recording: Pass) -> None:
    ops, loaded, is_last = recording.ops, recording.loaded, recording.channels_last
    for port, values in loaded.items():
        role, name = port.split("/", 1)
        mask = loaded.get(f"{_HIDDEN_BY.get(role)}/{name}")
        if mask is None or (role == "x" and recording.graph.reads_padding):
            continue
        loaded[port] = cleared = ops.empty(values.shape)
        if role == "classes":  # with an axis for the outputs
            values, cleared = (each[..., None] if is_last else each[:, None] for each in (values, cleared))
        mask = aligned_mask(mask, values.shape, is_last)
        ops.assign(cleared, values if mask is None else where(equal(mask, 0), 0, values))
        if role == "x":
            recording.connect_inputs()

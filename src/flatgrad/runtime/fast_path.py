"""The short way for plain arrays. On a small network, checking them in Python would take longer than the step."""

from typing import Any

import numpy as np

from flatgrad.core.expr import equal, floor, is_finite
from flatgrad.errors import DataError
from flatgrad.runtime.recording import Pass
from flatgrad.runtime.validation import InputValidator

DOUBT = "The data needs a closer look."
"""What the checks inside a program say. The long way then names the fault."""


def as_it_is(array: Any, dtype: np.dtype) -> np.ndarray | None:
    """An array of real numbers as row-major `dtype`, unchecked, or None for anything else."""
    if type(array) is not np.ndarray:
        return None
    if (given := array.dtype) is dtype and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    if given.kind not in "biuf":
        return None
    if given.kind != "f" or given.itemsize <= dtype.itemsize:
        return array.astype(dtype, "C")
    with np.errstate(over="ignore"):
        return array.astype(dtype, "C")


def check_in_program(recording: Pass, validator: InputValidator) -> None:
    """Record the checks on values that `InputValidator` makes."""
    for port, values in recording.loaded.items():
        role, name = port.split("/", 1)
        limit = validator.index_limits.get(name) if role == "x" else None
        if role == "classes":
            limit = validator.graph.heads[name].loss_function.label_width(validator.graph.nodes[name].shape[0])
        is_fine = (
            is_finite(values) if limit is None else (values >= 0) & (values < limit) & equal(values, floor(values))
        )
        if role == "y" and (label_range := validator.graph.heads[name].loss_function.label_range):
            is_fine = is_fine & ~label_range.doubtful(values)
        recording.step.forbid(~is_fine, DataError, DOUBT)

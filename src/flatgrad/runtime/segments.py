"""Truncated backpropagation through time: a batch of long sequences as a series of short ones."""

from collections.abc import Iterator

import numpy as np

from flatgrad.errors import ShapeError
from flatgrad.runtime.validation import Examples, InputValidator


def cut_in_time(examples: Examples, validator: InputValidator, length: int) -> Iterator[Examples]:
    """Segments of `length` steps; the last may be shorter. Arrays without a time axis go into every segment."""
    shapes = validator.shapes(examples)
    lengths = {shapes[name][1] if len(shapes[name]) == 2 else None for name in validator.graph.heads}
    axes = {port: _time_axis(port, array, validator) for port, array in examples.items()}
    lengths |= {examples[port].shape[axis] for port, axis in axes.items() if axis}
    if len(lengths) > 1 or not (steps := lengths.pop()):
        found = ", ".join(f"{port} {array.shape}" for port, array in examples.items())
        raise ShapeError(
            f"Truncated BPTT needs sequences of one length with a label for every step, but got {found}. "
            "End the network with RnnOutput, or set tbptt_length to None."
        )
    for start in range(0, steps, length):
        span = np.arange(start, min(start + length, steps))
        yield {port: array.take(span, axis) if (axis := axes[port]) else array for port, array in examples.items()}


def _time_axis(port: str, array: np.ndarray, validator: InputValidator) -> int | None:
    if array.ndim == 3:
        return 1 if validator.channels_last else 2
    role, name = port.split("/", 1)
    is_series = role != "y" and (role != "x" or name in validator.index_limits)
    return 1 if array.ndim == 2 and array.shape[1] > 1 and is_series else None

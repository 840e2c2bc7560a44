"""Applies a model's own normalizer to checked examples, to predictions and to gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.data.normalizers import for_columns, settle_layout
from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.layers.base import Shape
from flatgrad.runtime.validation import Examples, InputValidator, Normalizer


class Affine(NamedTuple):
    """(x - origin) * scale + offset for each feature, shaped to broadcast against a batch with the channels first."""

    origin: np.ndarray
    scale: np.ndarray
    offset: np.ndarray


def normalizer_of(validator: InputValidator) -> Normalizer:
    """The network's normalizer, for columns in the network's order."""
    if validator.normalizer is None:
        raise ConfigurationError("normalize=True needs a normalizer, but this network has none. Set net.normalizer.")
    settle_normalizer(validator)  # it may have been fitted since it was assigned
    return for_columns(validator.normalizer, validator.trained_columns())


def settle_normalizer(validator: InputValidator) -> None:
    graph = validator.graph
    outputs = [graph.nodes[name].shape for name in graph.outputs]
    settle_layout(validator.normalizer, list(graph.inputs.values()), outputs, validator.channels_last)


def normalized(examples: Examples, validator: InputValidator) -> Examples:
    normalizer, result = normalizer_of(validator), dict(examples)
    for role, mask_role, names, convert in (
        ("x", "mask", validator.graph.inputs, normalizer.normalize_input),
        ("y", "label_mask", validator.graph.outputs, normalizer.normalize_label),
    ):
        for index, name in enumerate(names):
            if (array := examples.get(f"{role}/{name}")) is not None:
                mask = examples.get(f"{mask_role}/{name}")
                if mask is not None and mask.ndim == array.ndim:
                    mask = _inward(mask, validator)
                scaled = convert(index, given := _inward(array, validator), mask)
                if f"{role}/{name}" not in validator.integer_ports:
                    result[f"{role}/{name}"] = _outward(scaled, validator)
                elif not np.array_equal(scaled, given):
                    raise ConfigurationError(
                        f"Input {name!r} holds an embedding's indices, but the normalizer scales it. "
                        "Give a MultiNormalizer with None for that input."
                    )
    return result


def restored(outputs: Sequence[np.ndarray], validator: InputValidator) -> list[np.ndarray]:
    return [restored_labels(y, name, validator) for y, name in zip(outputs, validator.graph.outputs, strict=True)]


def restored_labels(y: np.ndarray, output: str, validator: InputValidator) -> np.ndarray:
    index = validator.graph.outputs.index(output)
    return _outward(normalizer_of(validator).restore_label(index, _inward(y, validator)), validator)


def input_maps(validator: InputValidator, dtype: DTypeLike) -> dict[str, Affine]:
    """What normalizes each input that changes, with the rounding of `dtype`."""
    return _maps(normalizer_of(validator).normalize_input, validator.graph.inputs, dtype)


def output_maps(validator: InputValidator, dtype: DTypeLike) -> dict[str, Affine]:
    """What takes each output that changes back to the labels' units."""
    shapes = {name: validator.graph.nodes[name].shape for name in validator.graph.outputs}
    return _maps(normalizer_of(validator).restore_label, shapes, dtype)


def pulled_back(gradient: np.ndarray, through: Affine | None, validator: InputValidator) -> np.ndarray:
    """The gradient in front of a map, from that behind it."""
    return gradient if through is None else _outward(_inward(gradient, validator) * through.scale, validator)


def _maps(convert: Callable[..., np.ndarray], shapes: dict[str, Shape], dtype: DTypeLike) -> dict[str, Affine]:
    found = {name: _measured(partial(convert, i), shape, dtype) for i, (name, shape) in enumerate(shapes.items())}
    return {name: affine for name, affine in found.items() if affine}


def _measured(function: Callable[[np.ndarray], np.ndarray], shape: Shape, dtype: DTypeLike) -> Affine | None:
    """A linear map of each feature, found by probing, or None for the identity."""
    zeros = np.zeros((1, shape[0] or 1, *[1] * (len(shape) - 1)))
    slope, intercept = function(zeros + 1) - function(zeros), function(zeros)
    if not intercept.any() and (slope == 1).all():
        return None
    # Subtracting the root first keeps the digits of features whose mean is far greater than their spread.
    root = np.divide(-intercept, slope, out=zeros.copy(), where=slope != 0).astype(dtype).astype(np.float64)
    slope = function(root + 1) - function(root)
    if not all(np.allclose(function(root + step), function(root) + step * slope) for step in (-1000, 1000)):
        raise UnsupportedError(
            "Only a normalizer that maps each feature linearly can be exported or differentiated. "
            "Scale the data yourself, and pass normalize=False."
        )
    return Affine(root, slope, function(root.astype(dtype)))  # rounded as it is in `predict`


def _inward(array: np.ndarray, validator: InputValidator) -> np.ndarray:
    return np.moveaxis(array, -1, 1) if validator.channels_last else array


def _outward(array: np.ndarray, validator: InputValidator) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(array, 1, -1) if validator.channels_last else array, validator.dtype)

"""The scaling of features and labels that suits some data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import flatgrad as fg
from flatgrad.data.normalizers import SMALLEST_SPREAD, Scaler
from flatgrad.monitoring.evaluation import task_of


def normalizer_for(net: fg.Network, sample: fg.Batch, classes: int) -> Any:
    """Scales every input but indices for an embedding, and the labels of linear regression outputs."""

    def part(arrays: Any, name: str) -> Any:
        return arrays.get(name) if isinstance(arrays, Mapping) else arrays

    def channels_first(array: np.ndarray, name: str) -> np.ndarray:
        if array.ndim == len(net.shape_of(name)):  # a single channel may lack its axis
            return array[:, None]
        return np.moveaxis(array, -1, 1) if net.channels_last else array

    nodes = net.graph.nodes.values()
    indices = {node.inputs[0] for node in nodes if isinstance(node.core, fg.Embedding)}
    inputs = [
        None if name in indices else _scaler(channels_first(part(sample.x, name), name), part(sample.mask, name))
        for name in net.graph.inputs
    ]
    labels = [
        _standardizer(channels_first(part(sample.y, name), name), part(sample.label_mask, name))
        if not classes and _is_linear_regression(net, name)
        else None
        for name in net.graph.outputs
    ]
    if len(inputs) == len(labels) == 1 and inputs[0]:
        return replace(inputs[0], labels=labels[0])
    return fg.MultiNormalizer(inputs, labels) if any((*inputs, *labels)) else None


def _is_linear_regression(net: fg.Network, output: str) -> bool:
    head = net.graph.nodes[output].head
    if head is None or task_of(net, output) != "regression":
        return False
    is_distance = isinstance(head.loss_function, fg.losses.L1 | fg.losses.L2)
    return is_distance and isinstance(vars(head)["activation"], fg.activations.Identity)


def _standardizer(x: np.ndarray, mask: Any) -> fg.Standardizer:
    scaler = fg.Standardizer().fit(x, mask=mask, channels_last=False)
    # A feature that was constant in training must not explode when it varies later. One in tiny units is not constant.
    others = (0, *range(2, x.ndim))
    is_tiny = (x.min(others) < x.max(others)) & (np.abs(scaler.mean) < 100 * SMALLEST_SPREAD)
    scaler.std[(scaler.std <= SMALLEST_SPREAD) & ~is_tiny] = 1
    return scaler


def _scaler(x: np.ndarray, mask: Any) -> Scaler:
    """Standardizes, but does not blow up rare values: flags keep their size, and pixels share one scale."""
    if x.ndim > 2 and x.dtype == np.uint8:
        return fg.Standardizer(*np.broadcast_to([[128.0], [64.0]], (2, x.shape[1])).copy())
    scaler = _standardizer(x, mask)
    if x.ndim == 2:
        low, high = x.min(axis=0), x.max(axis=0)
        is_flag = ((x == 0) | (x == 1)).all(axis=0)
        are_pixels = x.shape[1] >= 16 and (low == 0).mean() > 0.9 and (~is_flag & (high == high.max())).mean() > 0.5
        if are_pixels:
            scaler.std[:] = np.sqrt(np.mean(np.where(high > low, scaler.std, 0) ** 2))
        else:
            scaler.std[is_flag] = 1
    return scaler

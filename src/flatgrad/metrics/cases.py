"""An output's labels and predictions as a table of cases, and the task that they are for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flatgrad.data.predictions import ClassScores
from flatgrad.errors import ShapeError
from flatgrad.functions import activations, losses
from flatgrad.graph.structure import Graph
from flatgrad.metrics.results import Classification, MultiLabel, Regression
from flatgrad.runtime.validation import Examples, InputValidator


class Cases(NamedTuple):
    """One row for each example, step or pixel that is not masked. Labels are dense, and logits are probabilities.

    Attributes:
        weights: One per row or, where the outputs of a row count differently, one per output.
    """

    labels: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray

    def by_column(self) -> np.ndarray:
        """The weights in the shape of the outputs."""
        return np.broadcast_to(self.weights if self.weights.ndim == 2 else self.weights[:, None], self.outputs.shape)

    def for_task(self, task: str) -> "Cases":
        """With one weight per case, if that will do. Among classes, it is the weight of the case's own."""
        labels, outputs, weights = self
        if weights.shape[1] == 1 or (weights == weights[:, :1]).all():
            return Cases(labels, outputs, weights[:, 0])
        if task != Classification.task:
            return self
        own: np.ndarray = weights[np.arange(len(labels)), labels.argmax(1)] * (labels.max(1) > 0)
        return Cases(labels[own > 0], outputs[own > 0], own[own > 0])

    @staticmethod
    def joined(parts: Sequence["Cases"]) -> "Cases":
        labels, outputs, weights = zip(*parts, strict=True)
        if any(part.ndim == 2 for part in weights):
            weights = tuple(part.by_column() for part in parts)
        return Cases(*map(np.concatenate, (labels, outputs, weights)))

    def as_classes(self, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """The true classes, and a score for each class. A single output is that of the second of two."""
        if self.outputs.shape[1] > 1:
            return self.labels.argmax(1), self.outputs
        return (self.labels[:, 0] > threshold).astype(int), np.hstack([2 * threshold - self.outputs, self.outputs])

    @property
    def unequal_weights(self) -> np.ndarray | None:
        return None if (self.weights == 1).all() else self.weights


def predicts_labels(graph: Graph, output: str) -> bool:
    """Whether the output has a value for each label, and not, say, the parameters of their distribution."""
    width = graph.nodes[output].shape[0]
    return graph.heads[output].loss_function.label_width(width) == width


def usual_task(graph: Graph, output: str, *, has_class_names: bool) -> str:
    """The task that the output's loss suggests: "classification", "multilabel" or "regression"."""
    head = graph.heads[output]
    loss = head.loss_function
    binary = (losses.BinaryXENT, losses.LogitBinaryXENT)
    if isinstance(loss, (*binary, losses.MultiLabel)) and graph.nodes[output].shape[0] > 1:
        return MultiLabel.task
    class_losses = (
        losses.MCXENT,
        losses.LogitCrossEntropy,
        losses.FMeasure,
        *binary,
        losses.Hinge,
        losses.SquaredHinge,
    )
    if isinstance(loss, class_losses) or isinstance(
        vars(head).get("activation"), activations.Softmax | activations.LogSoftmax
    ):
        return Classification.task
    # Class names make a classifier of a network with a loss such as the squared error.
    return Classification.task if len(graph.outputs) == 1 and has_class_names else Regression.task


def cases_in(
    validator: InputValidator, name: str, examples: Examples, outputs: np.ndarray, arrived: np.ndarray | None
) -> Cases:
    """Those of one output, with a column of weights at least. `arrived` is the mask that came with the features."""
    graph, is_last = validator.graph, validator.channels_last

    def channels_last(array: np.ndarray) -> np.ndarray:
        return array if is_last else np.moveaxis(array, 1, -1)

    outputs = channels_last(outputs)
    if (classes := examples.get("classes/" + name)) is not None:
        labels = np.zeros((*classes.shape, graph.heads[name].loss_function.label_width(outputs.shape[-1])), bool)
        np.put_along_axis(labels, classes[..., None].astype(np.intp), True, -1)
    else:
        labels = channels_last(examples["y/" + name])

    shape = (len(outputs), outputs.shape[-1], *outputs.shape[1:-1])
    if (mask := examples.get("label_mask/" + name)) is not None:
        weights = _aligned(mask, shape, is_last)
    elif graph.heads[name].dl4j_masks and (steps := _input_mask(examples, outputs.shape[:-1])) is not None:
        weights = steps[:, None]  # DL4J trains on padding that has no label mask, but it is no case
    else:
        weights = np.ones((1,) * len(shape)) if arrived is None else arrived
    if (sample_weight := examples.get("sample_weight/" + name)) is not None:
        weights = weights * _aligned(sample_weight, shape, is_last)
    weights = np.broadcast_to(np.moveaxis(weights, 1, -1), (*outputs.shape[:-1], weights.shape[1])).astype(np.float64)
    counted = weights.any(-1)
    labels, outputs, weights = (
        array.reshape(-1, array.shape[-1]) if counted.all() else array[counted] for array in (labels, outputs, weights)
    )
    return Cases(labels, ClassScores.of(graph.wiring, name).scores(outputs), weights)


def _input_mask(examples: Examples, places: tuple[int, ...]) -> np.ndarray | None:
    return next((mask for port, mask in examples.items() if port.startswith("mask/") and mask.shape == places), None)


def _aligned(factor: np.ndarray, shape: tuple[int, ...], channels_last: bool) -> np.ndarray:
    """A mask or weight as training reads it: with the channels first, and the rank of the outputs' `shape`."""
    aligned = np.moveaxis(factor, -1 if channels_last else 1, 1) if factor.ndim == len(shape) else factor[:, None]
    while aligned.ndim > len(shape) and aligned.shape[-1] == 1:
        aligned = aligned[..., 0]
    aligned = aligned.reshape(aligned.shape + (1,) * (len(shape) - aligned.ndim))
    if aligned.ndim != len(shape) or any(aligned.shape[i] not in (1, size) for i, size in enumerate(shape)):
        raise ShapeError(
            f"A mask or weight of shape {factor.shape} does not fit outputs of shape {shape}, with the channels first. "
            "Give one entry per example, step or output."
        )
    return aligned

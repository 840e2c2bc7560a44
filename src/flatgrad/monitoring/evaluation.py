"""Judging a network on labelled data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.predictions import ClassScores
from flatgrad.errors import DataError, ShapeError, UnsupportedError, look_up
from flatgrad.functions import activations, losses
from flatgrad.monitoring.metrics import Classification, Evaluation, MultiLabel, Regression
from flatgrad.network.network import Network
from flatgrad.runtime.head_masks import head_masks, makes_masks
from flatgrad.runtime.labels import with_checked_labels
from flatgrad.runtime.validation import Examples

NOTHING_TO_EVALUATE = "There is nothing to evaluate: the data has no rows, or all are masked or have weight 0."

NamesByOutput = Sequence[Any] | Mapping[str, Sequence[Any]] | None

_TASKS = {kind.task: kind.task for kind in (Classification, MultiLabel, Regression)}
_MARGIN_LOSSES = (losses.Hinge, losses.SquaredHinge)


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


def evaluate(
    net: Network,
    x: Any,
    y: Any = None,
    *,
    mask: Any = None,
    label_mask: Any = None,
    sample_weight: Any = None,
    normalize: bool | None = None,
    task: str | None = None,
    names: NamesByOutput = None,
) -> Any:
    """Compare the network's predictions with labels, given as for `fit`: arrays, or an iterable of batches.

    Every step of a sequence and every pixel of an image is a case of its own, unless it is masked. A mask with an
    entry per output leaves single labels out.

    Args:
        normalize: Apply `net.normalizer` to `x`; by default, as training did. Figures are in the units of `y`.
        task: "classification", "multilabel" or "regression". By default, class names or the loss decide.
        names: Of the classes or output columns; by default those that the model holds, or else numbers.

    Returns:
        An `Evaluation`, which prints as tables and has `to_dict`. With several outputs, a dict of them by name.
    """
    normalize = net.preprocessing.should_normalize(normalize)
    data = net.preprocessing.data_for("evaluate", Batch(x, y, mask, label_mask, sample_weight))
    parts = net.preprocessing.over_blocks(
        data, lambda batch: cases_of(net, batch, normalize, task), is_copied=normalize
    )
    results = {}
    for name in net.graph.heads:
        if not any(len(part[name].labels) for part in parts):
            raise DataError(NOTHING_TO_EVALUATE)
        cases = _joined([part[name] for part in parts])
        kind = task_of(net, name, task)
        results[name] = _judge(kind, cases, names_of(net, name, kind, names), threshold_of(net, name))
    return next(iter(results.values())) if len(results) == 1 else results


def cases_of(net: Network, batch: Batch, normalize: bool, task: str | None = None) -> dict[str, Cases]:
    """One batch's labels and predictions, by output."""
    examples = net.engine.validator.labelled(batch)
    if not (normalize and getattr(net.normalizer, "labels", None)):
        with_checked_labels(examples, net.engine.validator)
    outputs = net.predict(batch.x, mask=batch.mask, normalize=normalize)
    outputs = outputs if isinstance(outputs, dict) else {net.graph.outputs[0]: outputs}
    arrived = {}
    if batch.mask is not None or any(makes_masks(node.vertex) for node in net.graph.nodes.values()):
        arrived = head_masks(net.engine, net.preprocessing.features(batch.x, batch.mask, normalize))
    return {
        name: _for_task(_cases(net, name, examples, outputs[name], arrived.get(name)), task_of(net, name, task))
        for name in net.graph.heads
    }


def names_of(net: Network, output: str, task: str, names: NamesByOutput) -> Sequence[Any] | None:
    """The given names of an output's classes or columns, or else those that the model holds."""
    given = names.get(output) if isinstance(names, Mapping) else names
    if given is not None or len(net.graph.heads) > 1:
        return given
    if task != Regression.task:
        return net.metadata.get("class_names")
    targets = net.metadata.get("table", {}).get("targets", ())
    return targets if (len(targets),) == net.shape_of(output) else None


def threshold_of(net: Network, output: str) -> float:
    """The value above which a single output of `Cases` means "yes"."""
    return ClassScores.of(net.graph.wiring, output).threshold


def _cases(net: Network, name: str, examples: Examples, outputs: np.ndarray, arrived: np.ndarray | None) -> Cases:
    """`arrived` is the mask that reached the output with the features."""

    def channels_last(array: np.ndarray) -> np.ndarray:
        return array if net.channels_last else np.moveaxis(array, 1, -1)

    outputs = channels_last(outputs)
    if (classes := examples.get("classes/" + name)) is not None:
        labels = classes[..., None] == np.arange(outputs.shape[-1])
    else:
        labels = channels_last(examples["y/" + name])
    if labels.shape != outputs.shape:
        raise UnsupportedError(f"Output {name!r} does not predict its labels directly. Use net.score to judge it.")
    if not np.isfinite(outputs).all():
        raise DataError(f"Output {name!r} is not finite on this data. Check the scale of the features.")

    shape = (len(outputs), outputs.shape[-1], *outputs.shape[1:-1])
    if (mask := examples.get("label_mask/" + name)) is not None:
        weights = _aligned(mask, shape, net.channels_last)
    elif net.graph.heads[name].dl4j_masks and (steps := _input_mask(examples, outputs.shape[:-1])) is not None:
        weights = steps[:, None]  # DL4J trains on padding that has no label mask, but it is no case
    else:
        weights = np.ones((1,) * len(shape)) if arrived is None else arrived
    if (sample_weight := examples.get("sample_weight/" + name)) is not None:
        weights = weights * _aligned(sample_weight, shape, net.channels_last)
    weights = np.broadcast_to(np.moveaxis(weights, 1, -1), (*outputs.shape[:-1], weights.shape[1])).astype(np.float64)
    counted = weights.any(-1)
    return Cases(labels[counted], ClassScores.of(net.graph.wiring, name).scores(outputs[counted]), weights[counted])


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


def _for_task(cases: Cases, task: str) -> Cases:
    """With one weight per case, if that will do. Among classes, it is the weight of the case's own."""
    labels, outputs, weights = cases
    if (weights == weights[:, :1]).all():
        return Cases(labels, outputs, weights[:, 0])
    if task != Classification.task:
        return cases
    own: np.ndarray = weights[np.arange(len(labels)), labels.argmax(1)] * (labels.max(1) > 0)
    return Cases(labels[own > 0], outputs[own > 0], own[own > 0])


def _joined(parts: Sequence[Cases]) -> Cases:
    labels, outputs, weights = zip(*parts, strict=True)
    if any(part.ndim == 2 for part in weights):
        weights = tuple(part.by_column() for part in parts)
    return Cases(*map(np.concatenate, (labels, outputs, weights)))


def task_of(net: Network, output: str, task: str | None = None) -> str:
    """The given task, or the one that the model suggests: "classification", "multilabel" or "regression"."""
    if task is not None:
        return look_up("task", task, _TASKS)
    head = net.graph.heads[output]
    loss = head.loss_function
    binary = (losses.BinaryXENT, losses.LogitBinaryXENT)
    if isinstance(loss, (*binary, losses.MultiLabel)) and net.graph.nodes[output].shape[0] > 1:
        return MultiLabel.task
    class_losses = (losses.MCXENT, losses.LogitCrossEntropy, losses.FMeasure, *binary, *_MARGIN_LOSSES)
    if isinstance(loss, class_losses) or isinstance(
        vars(head).get("activation"), activations.Softmax | activations.LogSoftmax
    ):
        return Classification.task
    # Class names make a classifier of a network with a loss such as the squared error.
    return Classification.task if len(net.graph.outputs) == 1 and net.metadata.get("class_names") else Regression.task


def _judge(task: str, cases: Cases, names: Sequence[Any] | None, threshold: float) -> Evaluation:
    labels, outputs, weights = cases.labels, cases.outputs, None if (cases.weights == 1).all() else cases.weights
    if task == Regression.task:
        return Regression.of(labels, outputs, names, weights)
    if outputs.shape[1] == 1:
        both = np.hstack([2 * threshold - outputs, outputs])
        return Classification.of((labels[:, 0] > threshold).astype(int), both, names, weights)
    if task == MultiLabel.task:
        return MultiLabel.of(labels > threshold, outputs, names, weights, threshold)
    return Classification.of(labels.argmax(1), outputs, names, weights)

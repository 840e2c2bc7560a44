"""Judging a network on labelled data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.predictions import ClassScores
from flatgrad.errors import DataError, ShapeError, UnsupportedError, look_up
from flatgrad.functions import activations, losses
from flatgrad.network.model import engine_of
from flatgrad.network.network import Network, data_for, over_blocks
from flatgrad.network.scaling import should_normalize
from flatgrad.runtime.intake import Examples
from flatgrad.training.metrics import Classification, Evaluation, MultiLabel, Regression

NOTHING_TO_EVALUATE = "There is nothing to evaluate: the data has no rows, or all are masked or have weight 0."

Names = Sequence[Any] | Mapping[str, Sequence[Any]] | None

_TASKS = {kind.task: kind.task for kind in (Classification, MultiLabel, Regression)}
_MARGIN_LOSSES = (losses.Hinge, losses.SquaredHinge)


class Cases(NamedTuple):
    """One row for each example, step or pixel that is not masked. Labels are dense, and logits are probabilities."""

    labels: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray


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
    names: Names = None,
) -> Any:
    """Compare the network's predictions with labels, given as for `fit`: arrays, or an iterable of batches.

    Every step of a sequence and every pixel of an image is a case of its own, unless it is masked.

    Args:
        normalize: Apply `net.normalizer` to `x`; by default, as training did. Figures are in the units of `y`.
        task: "classification", "multilabel" or "regression". By default, class names or the loss decide.
        names: Of the classes or output columns; by default those that the model holds, or else numbers.

    Returns:
        An `Evaluation`, which prints as tables and has `to_dict`. With several outputs, a dict of them by name.
    """
    normalize = should_normalize(net, normalize)
    data = data_for(net, "evaluate", Batch(x, y, mask, label_mask, sample_weight))
    parts = over_blocks(net, data, lambda batch: cases_of(net, batch, normalize), is_copied=normalize)
    results = {}
    for name in net.graph.heads:
        if not any(len(part[name].labels) for part in parts):
            raise DataError(NOTHING_TO_EVALUATE)
        cases = Cases(*map(np.concatenate, zip(*(part[name] for part in parts), strict=True)))
        kind = task_of(net, name, task)
        results[name] = _judge(kind, cases, names_of(net, name, kind, names), threshold_of(net, name))
    return next(iter(results.values())) if len(results) == 1 else results


def cases_of(net: Network, batch: Batch, normalize: bool) -> dict[str, Cases]:
    """One batch's labels and predictions, by output."""
    examples = engine_of(net).intake.labelled(batch)
    outputs = net.predict(batch.x, mask=batch.mask, normalize=normalize)
    outputs = outputs if isinstance(outputs, dict) else {net.graph.outputs[0]: outputs}
    return {name: _cases(net, name, examples, outputs[name]) for name in net.graph.heads}


def names_of(net: Network, output: str, task: str, names: Names) -> Sequence[Any] | None:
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


def _cases(net: Network, name: str, examples: Examples, outputs: np.ndarray) -> Cases:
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

    places, weights = outputs.shape[:-1], np.ones(outputs.shape[:-1])
    mask = examples.get("label_mask/" + name)
    if mask is None:
        input_masks = (array for port, array in examples.items() if port.startswith("mask/"))
        mask = next((array for array in input_masks if array.shape == places), None)
    for factor in (mask, examples.get("sample_weight/" + name)):
        if factor is not None:
            weights *= _per_case(channels_last(factor) if factor.ndim == outputs.ndim else factor, places)
    counted = weights > 0
    return Cases(labels[counted], ClassScores.of(net.graph.wiring, name).scores(outputs[counted]), weights[counted])


def _per_case(factor: np.ndarray, places: tuple[int, ...]) -> np.ndarray:
    """A mask or weight, with any channel axis last, in a shape that broadcasts to `places`."""
    if factor.size == len(factor):
        return factor.reshape(-1, *[1] * (len(places) - 1))
    if factor.shape not in (places, (*places, 1)):
        raise ShapeError(
            f"evaluate takes one mask value or weight per example or step, {places}, but got shape {factor.shape}."
        )
    return factor.reshape(places)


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

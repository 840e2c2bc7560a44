"""Judging a network on labelled data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.data.predictions import ClassScores
from flatgrad.errors import DataError, UnsupportedError, look_up
from flatgrad.metrics.cases import Cases, cases_in, predicts_labels, usual_task
from flatgrad.metrics.results import Classification, Evaluation, MultiLabel, Regression
from flatgrad.network.network import Network
from flatgrad.runtime.head_masks import head_masks, makes_masks
from flatgrad.runtime.labels import with_checked_labels
from flatgrad.tables.answers.thresholds import class_scores

NOTHING_TO_EVALUATE = "There is nothing to evaluate: the data has no rows, or all are masked or have weight 0."

NamesByOutput = Sequence[Any] | Mapping[str, Sequence[Any]] | None

_TASKS = {kind.task: kind.task for kind in (Classification, MultiLabel, Regression)}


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
        cases = Cases.joined([part[name] for part in parts])
        kind = task_of(net, name, task)
        results[name] = _judge(kind, cases, names_of(net, name, kind, names), class_scores(net, name))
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
    for name in net.graph.heads:
        if not predicts_labels(net.graph, name):
            raise UnsupportedError(f"Output {name!r} does not predict its labels directly. Use net.score to judge it.")
        if not np.isfinite(outputs[name]).all():
            raise DataError(f"Output {name!r} is not finite on this data. Check the scale of the features.")
    found = {
        name: cases_in(net.engine.validator, name, examples, outputs[name], arrived.get(name))
        for name in net.graph.heads
    }
    return {name: cases.for_task(task_of(net, name, task)) for name, cases in found.items()}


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


def task_of(net: Network, output: str, task: str | None = None) -> str:
    """The given task, or the one that the model suggests: "classification", "multilabel" or "regression"."""
    if task is not None:
        return look_up("task", task, _TASKS)
    return usual_task(net.graph, output, has_class_names=bool(net.metadata.get("class_names")))


def _judge(task: str, cases: Cases, names: Sequence[Any] | None, reading: ClassScores) -> Evaluation:
    labels, outputs, weights = cases.labels, cases.outputs, cases.unequal_weights
    if task == Regression.task:
        return Regression.of(labels, outputs, names, weights)
    if task == MultiLabel.task and outputs.shape[1] > 1:
        return MultiLabel.of(labels > reading.threshold, outputs, names, weights, reading.threshold)
    classes, scores = cases.as_classes(reading.threshold)
    return Classification.of(classes, scores, names, weights, reading.chosen(scores))

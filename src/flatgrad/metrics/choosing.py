"""What `fit`'s argument `metrics` asks of each output."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from flatgrad.data.predictions import ClassScores
from flatgrad.errors import ConfigurationError
from flatgrad.graph.structure import Graph
from flatgrad.metrics.cases import predicts_labels, usual_task
from flatgrad.metrics.results import Classification, MultiLabel, Regression

MetricLike = str | Callable[..., float]
WantedMetrics = MetricLike | Iterable[MetricLike] | Mapping[str, MetricLike | Iterable[MetricLike]] | None

TOP_N = re.compile(r"top_([1-9]\d*)_accuracy")

_FIGURES = {
    Classification.task: ("accuracy", "precision", "recall", "f1", "roc_auc", "log_loss", "top_5_accuracy"),
    MultiLabel.task: ("accuracy", "label_accuracy", "precision", "recall", "f1", "roc_auc"),
    Regression.task: ("r2", "rmse", "mae", "mse"),
}


class Metric(NamedTuple):
    """One series of a history, which has it under `key`. `figure` is a name from `evaluate`, or the user's function."""

    key: str
    head: str
    task: str
    figure: MetricLike


def chosen_metrics(graph: Graph, wanted: WantedMetrics, *, has_class_names: bool) -> list[Metric]:
    """A metric that is given for no particular output goes to all whose task has it."""
    usual = {head: usual_task(graph, head, has_class_names=has_class_names) for head in graph.heads}
    if isinstance(wanted, Mapping) and (unknown := [name for name in wanted if name not in usual]):
        raise ConfigurationError(f"metrics may have the keys {list(usual)}, but has {unknown[0]!r}.")
    asked = [([head], own) for head, own in wanted.items()] if isinstance(wanted, Mapping) else [(list(usual), wanted)]
    chosen: dict[str, Metric] = {}
    for heads, figures in asked:
        for figure in _listed(figures):
            tasks = {head: task for head in heads if (task := _task_with(figure, graph, head, usual[head]))}
            if not tasks:
                described = " and ".join(f"{head!r} is for {usual[head]}" for head in heads)
                raise ConfigurationError(
                    f"The metric {figure!r} does not suit the output: {described}. {_advice(graph, heads, usual)}"
                )
            name = figure if isinstance(figure, str) else _name_of(figure)
            for head in [head for head in tasks if tasks[head] == usual[head]] or tasks:
                metric = Metric(name if len(usual) == 1 else f"{head}_{name}", head, tasks[head], figure)
                if chosen.setdefault(metric.key, metric) != metric or name in ("loss", "score"):
                    raise ConfigurationError(f"The name {metric.key!r} is taken. Define the metric as another one.")
    return list(chosen.values())


def _listed(figures: WantedMetrics) -> list[MetricLike]:
    if figures is None:
        return []
    listed = [figures] if isinstance(figures, str) or not isinstance(figures, Iterable) else list(figures)
    for figure in listed:
        if not (callable(figure) or any(_has(task, figure) for task in _FIGURES)):
            known = dict.fromkeys(name for names in _FIGURES.values() for name in names)
            raise ConfigurationError(
                f"Unknown metric {figure!r:.60}. Give a function of the labels and the outputs, or one of: "
                f"{', '.join(known)}."
            )
    return listed


def _name_of(function: object) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _has(task: str, figure: object) -> bool:
    return isinstance(figure, str) and TOP_N.sub("top_5_accuracy", figure) in _FIGURES[task]


def _task_with(figure: MetricLike, graph: Graph, head: str, usual: str) -> str | None:
    """The first task with this figure that the output can be read for. The user's own loss may well be for classes."""
    if callable(figure):
        return usual
    link, width = ClassScores.of(graph.wiring, head).link, graph.nodes[head].shape[0]
    if not predicts_labels(graph, head) or (figure == "log_loss" and not link):
        return None
    tasks = [usual, Regression.task]
    if usual == Regression.task and (link or graph.heads[head].loss_function.usual_activation is None):
        tasks.append(MultiLabel.task if link and width != 1 else Classification.task)
    return next((task for task in tasks if _has(task, figure)), None)


def _advice(graph: Graph, heads: list[str], usual: Mapping[str, str]) -> str:
    suited = [name for head in heads for name in _FIGURES[usual[head]] if _task_with(name, graph, head, usual[head])]
    if not suited:
        return "Its values are not its labels, so give a function of the labels and the outputs."
    return f"Choose from: {', '.join(dict.fromkeys(suited))}."

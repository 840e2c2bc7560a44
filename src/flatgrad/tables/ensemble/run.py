"""The one way from a table to a model, which the command line and the estimators both take."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

import flatgrad as fg
from flatgrad.auto.options import TableModelOptions, TrainingOptions
from flatgrad.tables.ensemble import findings
from flatgrad.tables.ensemble.rows import NEVER, TableRows, read_rows
from flatgrad.tables.ensemble.training import Training
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.table import Table

FINDINGS = "findings"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the model so far."""

    def __init__(self, net: fg.Network) -> None:
        self.net = net


def train_table_model(
    table: Table,
    metadata: dict[str, Any],
    options: TableModelOptions,
    plan: TrainingOptions,
    placement: dict[str, Any],
    *,
    validation: Table | None = None,
    resumed: fg.Network | None = None,
    started: float | None = None,
) -> tuple[fg.Network, dict[str, Any]]:
    """The model, and a summary of its training.

    Args:
        metadata: Has the "table" of a compact encoder, and any "class_names".
        placement: The seed, the threads, the device and the precision.
        started: When the time limit began, by `time.monotonic`.
    """
    started, class_names = started or time.monotonic(), metadata.get("class_names")
    encoder, share = TableEncoder.from_metadata(metadata), 0 if validation else plan.validation
    assert encoder is not None
    rows = read_rows(table, encoder, class_names, options, share, placement["seed"])
    if validation:
        rows = _with_outside(rows, read_rows(validation, encoder, class_names, TableModelOptions(), 0, 0))
    training = Training(encoder, rows, len(class_names or ()), options, plan, placement, resumed)
    kept = {key: value for key, value in metadata.items() if key in ("table", "class_names", "trained_on")}
    refits = bool(plan.refit or (plan.refit is None and options.split_by_time)) and not validation
    try:
        with _progress_bar(plan.quiet) as advance:
            training.run(advance, started)
            shares, judged, answers = training.judged()
            found = _findings(training, encoder, shares, judged, answers, class_names) if len(judged) else {}
            if refits := refits and len(judged) > 0:
                training.refit()
    except KeyboardInterrupt:
        net = training.network(training.judged()[0])
        net.metadata |= kept
        raise Interrupted(net) from None
    net, members = training.network(shares), training.trained
    net.metadata |= kept | {FINDINGS: found} | ({"refit": True} if refits else {})
    return net, {
        "task": "classification" if class_names else "regression",
        "class_names": class_names,
        "training_rows": training.size,
        "validation_rows": len(judged),
        "epochs": max(member.epochs for member in members),
        "best_epoch": max(member.best_epoch for member in members),
        "validation": found.get("figures"),
        "refit": refits,
        "members": len(net.metadata["ensemble"]["parts"]),
        **{key: found.get(key) for key in ("constant", "recall", "importance")},
    }


def _with_outside(own: TableRows, other: TableRows) -> TableRows:
    is_outside = np.arange(len(own.x) + len(other.x)) >= len(own.x)
    weights = None if own.weights is None else np.append(own.weights, np.ones(len(other.x), np.float32))
    x, y = np.concatenate([own.x, other.x]), np.concatenate([own.y, other.y])
    return replace(own, x=x, y=y, weights=weights, folds=np.where(is_outside, 0, NEVER), is_outside=is_outside)


def _findings(
    training: Training, encoder: TableEncoder, shares: Any, judged: np.ndarray, answers: np.ndarray, class_names: Any
) -> dict[str, Any]:
    rows, first = training.rows, [member for member in training.trained if member.fold == training.trained[0].fold]
    weights = None if rows.weights is None or not rows.weights[judged].any() else rows.weights[judged]
    found = findings.figures_of(rows.y[judged], answers, weights, class_names)
    unseen, fold = first[0].held_out, training.network(shares, first)
    importance = findings.importance_of(fold.predict, encoder, rows.x[unseen], rows.y[unseen], bool(class_names))
    return found | {"importance": importance, "rows": len(judged)}


@contextmanager
def _progress_bar(is_quiet: bool) -> Iterator[Callable[[float], object]]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, force_jupyter=False)
    columns = progress.BarColumn(30), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    is_hidden = is_quiet or not console.is_interactive
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=is_hidden) as bar:
        task = bar.add_task("", total=1)
        yield lambda share: bar.update(task, completed=share)

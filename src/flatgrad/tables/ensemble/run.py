"""The one way from a table to an ensemble, which the command line and the estimators both take."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

import flatgrad as fg
from flatgrad.auto.findings import HeldOut, importance_of, in_own_units, padded, record_findings
from flatgrad.auto.folds import NEVER, LaterRows
from flatgrad.auto.options import TableModelOptions, TrainingOptions
from flatgrad.auto.summary import REFIT, Summary
from flatgrad.data.notices import notify, option
from flatgrad.tables.answers.explanations import BACKGROUND, Predict, background_of, feature_spans
from flatgrad.tables.answers.findings import FINDINGS
from flatgrad.tables.answers.intervals import Horizon, KnownRange
from flatgrad.tables.answers.thresholds import THRESHOLD, parse_metric
from flatgrad.tables.ensemble.members import Recipe
from flatgrad.tables.ensemble.merging import ENSEMBLE
from flatgrad.tables.ensemble.rows import TableRows
from flatgrad.tables.ensemble.training import Training
from flatgrad.tables.ensemble.trends import beyond
from flatgrad.tables.reading.columns import DateColumn, NumberColumn
from flatgrad.tables.reading.encoder import TableEncoder

_SHARE_OF_TIME, _SHARE_BEFORE_BACKTEST = 0.85, 0.6
_MOST_TRENDS = 20


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the model so far."""

    def __init__(self, net: fg.Network) -> None:
        self.net = net


def train_table_model(
    rows: TableRows,
    encoder: TableEncoder,
    class_names: list[str] | None,
    options: TableModelOptions,
    plan: TrainingOptions,
    placement: dict[str, Any],
    started: float,
    resumed: fg.Network | None = None,
) -> tuple[fg.Network, Summary]:
    """The model, and a summary of its training.

    Args:
        placement: The seed, the threads, the device and the precision.
        started: When the time limit began, by `time.monotonic`.
    """
    classes, limit = len(class_names or ()), math.inf if options.time_limit is None else options.time_limit
    if options.threshold_for:
        parse_metric(options.threshold_for, classes)
    training = Training(encoder, rows, classes, options, plan, placement, resumed)
    holds_out = (rows.folds != NEVER).any() and not rows.is_outside.any()
    later = rows.later if holds_out and not options.split_by_group else None  # later rows may be of known groups
    refits = bool(plan.refit and holds_out)
    own = rows.x[~rows.is_outside] if rows.is_outside.any() else rows.x
    metadata = (_with_spans(encoder, own) if resumed else encoder).to_metadata()
    metadata |= {"class_names": class_names} if class_names else {}
    try:
        with _progress_bar(plan.quiet) as advance:
            training.run(advance, started + limit * (_SHARE_BEFORE_BACKTEST if later else _SHARE_OF_TIME))
            shares, judged, answers = training.judged()
            first = [member for member in training.trained if member.fold == training.trained[0].fold]
            probe, unseen = training.network(shares, first).predict, rows.take(first[0].held_out)
            importance = importance_of(probe, encoder, unseen.x, unseen.y) if len(judged) else {}
            backtest = later and _backtest(
                training, encoder, later, list(shares), importance, started + limit * _SHARE_OF_TIME
            )
            if refits:
                training.refit()
    except KeyboardInterrupt:
        net = training.network(training.judged()[0])
        net.metadata |= metadata
        raise Interrupted(net) from None
    net, ranges = _with_trends(training, encoder, shares, importance, probe)
    net.metadata |= metadata
    BACKGROUND.put(net, background_of(encoder, own))
    REFIT.put(net, refits)
    if len(judged):
        held_out = HeldOut(
            rows.x[judged], rows.y[judged], None if rows.weights is None else rows.weights[judged], answers
        )
        horizon = _horizon(rows.x, later) if later else None
        more: dict[str, Any] = {"later": backtest, "horizon": horizon, "ranges": ranges}
        record_findings(net, encoder, held_out, importance, **more, threshold_for=options.threshold_for)
    if training.was_too_short:
        notify(
            f"The time limit of {limit:g} seconds ran out before a single member had finished, so the model has "
            f"learned less than it could, if anything. Raise {option('time_limit')}, or leave it out."
        )
    if options.threshold_for and not THRESHOLD.of(net):
        notify("No threshold is chosen, as that needs held-out rows of both classes. The likelier class is predicted.")
    found, record, members = FINDINGS.of(net), ENSEMBLE.of(net), training.descended
    return net, Summary(
        "classification" if classes else "regression",
        training.size,
        found.rows if found else 0,
        max(member.epochs for member in members),
        max(member.best_epoch for member in members),
        found.figures if found else None,
        refits or bool(backtest),
        len(record.parts) if record else None,
    )


def _with_trends(
    training: Training, encoder: TableEncoder, shares: dict[Recipe, float], importance: dict[str, float], probe: Predict
) -> tuple[fg.ComputationGraph, list[KnownRange]]:
    """The network, in which the trends of the main columns go on past their ranges, and those ranges.

    Args:
        probe: The blend of one fold's members, which is far cheaper to ask than the whole.
    """
    if training.target.classifies:
        return training.network(shares), []
    places = feature_spans(encoder)
    spans = {span.source: span for span in training.layout.spans if span.low < span.high}
    main = [spans[source] for name in importance or places if (source := places[name].start) in spans][:_MOST_TRENDS]
    found = [beyond(probe, training.rows.x, span) for span in main]
    trends = [trend for _, own in found for trend in own if training.target.is_linear]
    return training.network(shares, trends=trends), [known for known, _ in found]


def _backtest(
    training: Training,
    encoder: TableEncoder,
    later: LaterRows,
    recipes: Sequence[Recipe],
    importance: dict[str, float],
    deadline: float,
) -> HeldOut:
    """What the later rows get from a model that is made in the same way from the earlier ones, on one fold."""
    earlier, unseen, plan = training.rows.take(~later.chosen), training.rows.take(later.chosen), training.plan
    first = earlier.folds == training.folds[0]
    earlier = replace(earlier, folds=np.where(first & ~first.all(), 0, NEVER))
    classes = len(training.target.start) * training.target.classifies
    trial = Training(encoder, earlier, classes, training.options, plan, training.placement, recipes=recipes)
    trial.run(lambda share: None, deadline)
    shares = trial.judged()[0]
    net, _ = _with_trends(trial, encoder, shares, importance, trial.network(shares).predict)
    return HeldOut(unseen.x, unseen.y, unseen.weights, padded(net.predict, unseen.x).astype(np.float64), later.column)


def _horizon(x: np.ndarray, later: LaterRows) -> Horizon | None:
    if later.source is None:
        return None
    times = x[:, later.source]
    length = float(times.max() - times[times < times[later.chosen].min()].max(initial=times.min()))
    return Horizon(later.source, float(times.max()), length) if length > 0 else None


def _with_spans(encoder: TableEncoder, x: np.ndarray) -> TableEncoder:
    """After resuming, what the new rows have shown is no longer far outside the range of training."""
    columns = list[Any]()
    for column, place in zip(encoder.columns, feature_spans(encoder).values(), strict=True):
        if isinstance(column, NumberColumn | DateColumn) and (span := column.span):
            values = in_own_units(column, x[:, place.start])
            column = msgspec.structs.replace(
                column, span=(min(span[0], values.min().item()), max(span[1], values.max().item()))
            )
        columns.append(column)
    return msgspec.structs.replace(encoder, columns=columns)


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

"""A `Job` on a table: when it gets an ensemble and how, and what a single network shares with one."""

from collections.abc import Mapping
from dataclasses import astuple, fields, replace
from functools import partial
from typing import Any

import numpy as np

import flatgrad as fg
from flatgrad.auto.findings import HeldOut, importance_of, record_findings
from flatgrad.auto.folds import drifting_rows, make_folds, tame_rows
from flatgrad.auto.job import Job, task_in_words
from flatgrad.auto.provenance import TRAINED_ON
from flatgrad.auto.sources import open_data
from flatgrad.auto.sources.tables import TableSource
from flatgrad.auto.summary import Summary
from flatgrad.data.notices import counted
from flatgrad.data.rows import take
from flatgrad.data.streaming import Split
from flatgrad.errors import ConfigurationError
from flatgrad.tables.answers.columns import answers_for
from flatgrad.tables.answers.explanations import BACKGROUND, background_of
from flatgrad.tables.answers.findings import FINDINGS, Figures
from flatgrad.tables.ensemble.merging import ENSEMBLE
from flatgrad.tables.ensemble.rows import read_rows
from flatgrad.tables.ensemble.run import Interrupted, train_table_model
from flatgrad.tables.reading.encoder import TableEncoder

_MOST_VALUES = 1 << 26


def metadata_for_ensemble(job: Job, source: TableSource) -> dict[str, Any] | None:
    """None where the job is for a single network: one that its flags describe, or one that the table streams to."""
    if job.net:
        return job.net.metadata if ENSEMBLE.of(job.net) and not _describes_network(job) else None
    if _describes_network(job):
        return None
    survey = source.surveyed(job.roles, job.columns.task)
    if survey.rows > (job.training.chunk_rows or _MOST_VALUES // len(survey.compact.features)):
        return None
    return survey.compact.to_metadata() | ({"class_names": survey.class_names} if survey.class_names else {})


def _describes_network(job: Job) -> bool:
    return any(value is not None for value in astuple(job.network))


def train_ensemble(job: Job, source: TableSource, metadata: dict[str, Any]) -> Summary:
    plan, options, validation = job.training, job.table, None
    if plan.validation_data:
        if not isinstance(other := open_data(plan.validation_data, job.reading, metadata), TableSource):
            raise ConfigurationError(f"--validation-data must be a table like DATA, but is {plan.validation_data}.")
        validation = other.table
    if old := job.net and ENSEMBLE.of(job.net):
        names = [option.name for option in fields(options) if getattr(options, option.name) is None]
        options = replace(options, **{name: old.options.get(name) for name in names if name != "time_limit"})
    encoder, class_names, resumed = _encoder(metadata), metadata.get("class_names"), job.net
    job.tell(task_in_words("classification" if class_names else "regression", metadata))
    rows = read_rows(source.table, encoder, class_names, options, plan.validation, job.seed, validation)
    placement = {"seed": job.seed, "threads": job.threads, "device": job.device, "precision": job.precision}
    try:
        job.net, summary = train_table_model(rows, encoder, class_names, options, plan, placement, job.started, resumed)
    except Interrupted as interruption:
        job.net, job.epochs_done = interruption.net, 0
        raise
    finally:
        if resumed and job.net is not resumed:
            job.net.metadata = resumed.metadata | job.net.metadata
            TRAINED_ON.put(job.net, TRAINED_ON.of(resumed) or [])
    if not plan.quiet:
        job.tell(f"Data: {counted(summary.training_rows, 'example')}")
        members = counted(summary.members or 0, "member")
        job.tell(f"Network: an ensemble of {members}; {counted(job.net.n_params, 'parameter')}")
    return summary


def _encoder(metadata: Mapping[str, Any]) -> TableEncoder:
    encoder = TableEncoder.from_metadata(metadata)
    assert encoder is not None
    return encoder


def split_rows(rows: fg.Batch, metadata: Mapping[str, Any], share: float, seed: int) -> tuple[Split, str | None]:
    """A single network holds out an ensemble's first fold, or the latest rows. Then it also gives their column."""
    encoder = _encoder(metadata)
    if not (kept := tame_rows(rows.y, encoder.targets)).all():
        rows = take(rows, kept)
    later = drifting_rows(encoder, rows.x, rows.y, share)
    is_held = later.chosen if later else make_folds(rows.x, rows.y, share, seed) == 0
    if not is_held.any():
        return Split(rows, None, rows), None
    return Split(take(rows, ~is_held), take(rows, is_held), rows), later.column if later else None


def judge_single_network(net: fg.Network, data: Split, later_by: str | None) -> Figures | None:
    """Give it the findings that an ensemble gets. Returns its figures, if it has one answer for each held-out row."""
    encoder, own, predict = _encoder(net.metadata), data.sample().x, partial(answers_for, net)
    if len(net.graph.outputs) > 1 or len(net.shape_of(net.graph.outputs[0])) > 1:
        return None
    BACKGROUND.put(net, background_of(encoder, own.reshape(len(own), -1)))
    if not data.validation:
        return None
    x, y = np.reshape(data.validation.x, (-1, len(encoder.features))), data.validation.y
    record_findings(net, encoder, HeldOut(x, y, None, predict(x), later_by), importance_of(predict, encoder, x, y))
    return found.figures if (found := FINDINGS.of(net)) else None

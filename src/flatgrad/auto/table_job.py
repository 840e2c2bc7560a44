"""When a `Job` gets an ensemble, and how."""

from dataclasses import astuple, fields, replace
from typing import Any

from flatgrad.auto.job import Job, task_in_words
from flatgrad.auto.sources import open_data
from flatgrad.auto.sources.tables import TableSource
from flatgrad.data.notices import counted
from flatgrad.errors import ConfigurationError
from flatgrad.tables.ensemble.merging import EnsembleRecord
from flatgrad.tables.ensemble.run import Interrupted, train_table_model

_MOST_VALUES = 1 << 26


def metadata_for_ensemble(job: Job, source: TableSource) -> dict[str, Any] | None:
    """None where the job is for a single network: one that its flags describe, or one that the table streams to."""
    if job.net:
        return job.net.metadata if "ensemble" in job.net.metadata and not _describes_network(job) else None
    if _describes_network(job):
        return None
    survey = source.surveyed(job.roles, job.columns.task)
    if survey.rows > (job.training.chunk_rows or _MOST_VALUES // len(survey.compact.features)):
        return None
    return survey.compact.to_metadata() | ({"class_names": survey.class_names} if survey.class_names else {})


def _describes_network(job: Job) -> bool:
    return any(value is not None for value in astuple(job.network))


def train_ensemble(job: Job, source: TableSource, metadata: dict[str, Any]) -> dict[str, Any]:
    plan, options, validation = job.training, job.table, None
    if plan.validation_data:
        if not isinstance(other := open_data(plan.validation_data, job.reading, metadata), TableSource):
            raise ConfigurationError(f"--validation-data must be a table like DATA, but is {plan.validation_data}.")
        validation = other.table
    if job.net:
        old, names = EnsembleRecord.of(job.net).options, [option.name for option in fields(options)]
        options = replace(
            options, **{n: old.get(n) for n in names if getattr(options, n) is None and n != "time_limit"}
        )
    job.tell(task_in_words("classification" if metadata.get("class_names") else "regression", metadata))
    placement = {"seed": job.seed, "threads": job.threads, "device": job.device, "precision": job.precision}
    more: dict[str, Any] = {"validation": validation, "resumed": job.net, "started": job.started}
    try:
        job.net, summary = train_table_model(source.table, metadata, options, plan, placement, **more)
    except Interrupted as interruption:
        job.net, job.epochs_done = interruption.net, 0
        raise
    if not plan.quiet:
        job.tell(f"Data: {counted(summary['training_rows'], 'example')}")
        job.tell(
            f"Network: an ensemble of {counted(summary['members'], 'member')}; {counted(job.net.n_params, 'parameter')}"
        )
    return summary

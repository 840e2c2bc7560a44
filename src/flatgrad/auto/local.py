"""Training on this machine."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from flatgrad.auto.job import Job
from flatgrad.auto.sources import Source, Wanted, open_data
from flatgrad.auto.sources.arrays import ArraySource
from flatgrad.auto.sources.images import ImageSource
from flatgrad.auto.summary import REFIT, Summary, held_out_figures, in_words
from flatgrad.data.digits import load_digits
from flatgrad.data.notices import notify
from flatgrad.data.rows import rows_of
from flatgrad.data.streaming import Draws, Split, split
from flatgrad.errors import ConfigurationError
from flatgrad.network.network import Network

_MOST_ROWS_TO_REFIT = 10_000


def train_here(job: Job) -> Summary:
    options, source = job.training, _open(job, job.data)
    if options.refit and options.validation_data:
        notify("--refit has no effect with --validation-data, as all of DATA is trained on anyway.")
    if is_table := hasattr(source, "surveyed"):
        from flatgrad.auto import folds, table_job

        if metadata := table_job.metadata_for_ensemble(job, cast(Any, source)):
            return table_job.train_ensemble(job, cast(Any, source), metadata)
    wanted = replace(job.wanted_from(source), chunk_rows=options.chunk_rows)
    fraction = 0 if options.validation_data else options.validation
    is_table, later_by = is_table and "table" in wanted.metadata, None
    draws = partial(folds.draws_by_content, seed=job.seed) if is_table else None
    with _split(source, wanted, fraction, job.seed, draws) as data:
        if is_table and data.everything:
            data, later_by = table_job.split_rows(data.everything, wanted.metadata, fraction, job.seed)
        if options.validation_data:
            data = _validating_on(job, options.validation_data, data, wanted)
        if data.everything is None and not options.validation_data and not options.quiet:
            job.tell("The data is large, so it streams from a temporary file in shuffled chunks")
        held_out = rows_of(data.validation) if data.validation else 0
        if held_out and job.net and REFIT.of(job.net) and not options.validation_data:
            notify("This model was refitted on all of its data. If this is the same data, no example is new to it.")
        before = job.net and data.validation and held_out_figures(job.net, data.validation)
        session = job.begin(wanted, data.sample(), data.training_rows, held_out)
        if before and not options.quiet:
            job.tell(f"Before training, held-out {in_words(before)}")
        refits = bool(data.everything and held_out and _refits(job, rows_of(data.everything), bool(later_by)))
        session.fit(data)
        figures = data.validation and held_out_figures(job.net, data.validation)
        if is_table:
            figures = table_job.judge_single_network(job.net, data, later_by) or figures
        summary = job.summary(session, data.training_rows, held_out, figures)
        if refits and data.everything:
            job.net = session.refit(data.everything)
    return replace(summary, refit=refits)


def _split(
    source: Source, wanted: Wanted, fraction: float, seed: int, draws: Draws | None
) -> AbstractContextManager[Split]:
    if isinstance(source, ImageSource):
        return source.split(wanted, fraction, seed)
    return split(source.batches(wanted), fraction, seed, wanted.chunk_rows, draws)


def _open(job: Job, path: Path | None) -> Source:
    if path is not None:
        return open_data(path, job.reading, job.net.metadata if job.net else {})
    digits = load_digits()
    if job.net and not _could_take(job.net, digits.x[0].size):
        raise ConfigurationError("--resume needs the data to train on, as in: flatgrad train DATA --resume MODEL")
    job.tell("No data was given, so this trains on the handwritten digits that come with scikit-learn")
    return ArraySource("The digits", digits.x, job.reading, digits.y)


def _could_take(net: Network, n_features: int) -> bool:
    """Whether a model may have been made for plain rows of this size, and not for named columns or image files."""
    shape = Wanted.by(net).shape
    fits = shape is not None and None not in shape and math.prod(shape) == n_features
    return fits and not {"table", "images"} & set(net.metadata)


def _validating_on(job: Job, path: Path, data: Split, wanted: Wanted) -> Split:
    if job.reading.labels:
        raise ConfigurationError("--labels is for DATA alone. Save features and labels together, in npz files.")
    source = open_data(path, job.reading, wanted.metadata)
    with split(source.batches(wanted), 0, job.seed, job.training.chunk_rows) as held_out:
        if held_out.everything is None:
            notify(f"{path} is larger than one chunk, so a sample of it is used to validate.")
        return Split(data.training, held_out.sample(), None)


def _refits(job: Job, rows: int, are_latest: bool) -> bool:
    """Unasked, only where the held-out examples are missed: the latest, or some of few if no epochs are given."""
    if job.training.refit is not None:
        return job.training.refit
    return are_latest or (job.data is not None and job.training.epochs is None and rows <= _MOST_ROWS_TO_REFIT)

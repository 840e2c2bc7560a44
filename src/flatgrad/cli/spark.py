"""`flatgrad train --spark`. Executors read the table with the reader of every other command, so no cell differs."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flatgrad.auto.folds import draws_by_content
from flatgrad.auto.job import Job
from flatgrad.auto.options import SparkOptions
from flatgrad.auto.sources import ReadOptions, Wanted, open_data
from flatgrad.auto.sources.tables import TableSource
from flatgrad.auto.summary import Summary, headline_figures
from flatgrad.data.batching import Batch
from flatgrad.data.notices import naming_flags, notify
from flatgrad.data.rows import cut, rows_of, take
from flatgrad.data.streaming import split
from flatgrad.errors import ConfigurationError, DataError, FlatgradError, FlatgradWarning, UnsupportedError
from flatgrad.spark import GradientSharing, evaluate
from flatgrad.spark.cluster import is_connect, require_barrier_mode, session_of
from flatgrad.spark.source import SparkSource
from flatgrad.spark.strategies import chosen_training
from flatgrad.tables.reading.parquet import parquet_files

_VALUES_PER_PIECE = 1 << 20
_VALUES_IN_SAMPLE = 1 << 24
_MOST_NOTICES = 20


def train_on_spark(job: Job, cluster: SparkOptions) -> Summary:
    options = job.training
    if options.refit:
        raise ConfigurationError("--refit does not work with --spark. To train on all rows, give --validation 0.")
    strategy = chosen_training(cluster.strategy, cluster.workers, 1, cluster.averaging_frequency, cluster.threshold)
    table = _open_table(job.data, job.reading, job.net.metadata if job.net else {})
    wanted = job.wanted_from(table)
    with _spark_context(str(cluster.spark)) as context, ExitStack() as cleanup:
        if isinstance(strategy, GradientSharing):
            require_barrier_mode(session_of(context.emptyRDD()))
        read = partial(_read, context, cleanup, job, wanted)
        training, held_out = read(job.data, table, 0 if options.validation_data else options.validation)
        if path := options.validation_data:
            held_out, _ = read(path, _open_table(path, job.reading, wanted.metadata), 0)
        session = job.begin(wanted, training.sample(job.seed), training.rows, held_out.rows)
        net, validation = job.net, held_out.source if held_out.rows else None
        normalize = net.normalizer is not None

        def fit(epochs: int, batch_size: int, callbacks: list[Any]) -> None:
            replace(strategy, batch_size=batch_size).fit(
                net, training.source, epochs, validation_data=validation, callbacks=callbacks, normalize=normalize
            )

        session.run(fit)
        task = "classification" if wanted.class_names else None
        result = evaluate(net, validation, normalize=normalize, task=task) if validation else None
    figures = headline_figures(result) if result else None
    return job.summary(session, training.rows, held_out.rows, figures)


def _open_table(path: Any, reading: ReadOptions, metadata: Any) -> TableSource:
    source = open_data(path, reading, metadata)
    if not isinstance(source, TableSource):
        raise DataError(f"--spark takes a table, such as a Parquet or CSV file, but {path} is none. Leave --spark out.")
    return source


@contextmanager
def _spark_context(master: str) -> Iterator[Any]:
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException
    from pyspark.sql import SparkSession

    running = SparkSession.getActiveSession()
    if master.startswith("sc://") or is_connect(running):
        raise UnsupportedError(
            "--spark needs classic Spark, not Spark Connect. Give a master such as spark://HOST:7077, or use "
            "flatgrad.spark.GradientSharing from Python."
        )
    if running:
        yield running.sparkContext
        return
    settings = {"spark.locality.wait": "0", "spark.ui.showConsoleProgress": "false", "spark.log.level": "ERROR"}
    if master.startswith("local"):
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        settings |= {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1"}
    try:
        session = SparkSession.builder.master(master).appName("flatgrad train").config(map=settings).getOrCreate()
    except (Py4JError, PySparkException) as error:
        raise ConfigurationError(
            f"Spark did not start with the master {master!r}; its own message is above. It needs Java 17 or later, and "
            'a master such as "local[4]", "spark://HOST:7077" or "yarn".'
        ) from error
    with session:
        yield session.sparkContext


@dataclass(frozen=True)
class _Rows:
    """Encoded rows on the executors."""

    source: SparkSource
    rows: int

    def sample(self, seed: int) -> Batch:
        """All rows or a fair share of them, from which the network takes its sizes and its scaling."""
        batches: Any = self.source.batches
        share = min(1, _VALUES_IN_SAMPLE / batches.map(lambda batch: batch.x.size).sum())

        def some(batch: Batch) -> Batch:
            rows = np.random.default_rng(seed % 2**64).permutation(rows_of(batch))
            return take(batch, rows[: int(np.ceil(share * len(rows)))])

        parts = batches.map(some).collect()
        return Batch(np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts]))


def _read(
    context: Any, cleanup: ExitStack, job: Job, wanted: Wanted, path: Any, table: TableSource, fraction: float
) -> tuple[_Rows, _Rows]:
    """The rows to train on and those held out. Each file is read by one task."""
    from pyspark import StorageLevel

    files = _files_of(path.absolute())
    reader = _Reader(job.reading, table.table.styles, wanted, fraction, job.seed, job.training.chunk_rows)
    pieces = context.parallelize(files, len(files)).flatMap(reader.pieces).persist(StorageLevel.DISK_ONLY)
    cleanup.callback(pieces.unpersist)
    report = pieces.mapValues(lambda value: rows_of(value) if isinstance(value, Batch) else value).collect()

    def reported(kind: str) -> list[Any]:
        return [value for key, value in report if key == kind]

    def rows(kind: str) -> _Rows:
        return _Rows(
            SparkSource(pieces.filter(lambda piece: piece[0] == kind).values(), whole=False), sum(reported(kind))
        )

    if errors := reported("error"):
        raise errors[0]
    notices = list(dict.fromkeys(reported("notice")))
    for notice in notices[:_MOST_NOTICES]:
        notify(notice)
    if len(notices) > _MOST_NOTICES:
        notify(f"There are {len(notices) - _MOST_NOTICES:,} more notices on the cells of {path}.")
    return rows("training"), rows("held out")


def _files_of(path: Path) -> list[Path]:
    from pyarrow.parquet import read_metadata

    return [file for file in parquet_files(path) if read_metadata(file).num_rows] if path.is_dir() else [path]


@dataclass(frozen=True)
class _Reader:
    """Runs on the executors. `styles` makes all files of a folder read their numbers alike."""

    reading: ReadOptions
    styles: list[Any]
    wanted: Wanted
    fraction: float
    seed: int
    chunk_rows: int | None

    def pieces(self, file: Path) -> Iterator[tuple[str, Any]]:
        """Batches marked "training" or "held out", and then each "notice", or an "error"."""
        with naming_flags(), warnings.catch_warnings(record=True, action="always", category=FlatgradWarning) as caught:
            try:
                yield from self._batches(file)
            except FlatgradError as error:
                yield "error", error
        yield from (("notice", str(notice.message)) for notice in caught if notice.category is FlatgradWarning)

    def _batches(self, file: Path) -> Iterator[tuple[str, Batch]]:
        if not file.exists():
            raise DataError(f"An executor cannot see {file}. Put it on storage that all machines mount at this path.")
        source = _open_table(file, self.reading, self.wanted.metadata)
        source.table.styles = self.styles
        draws = partial(draws_by_content, seed=self.seed)
        with split(source.batches(self.wanted), self.fraction, self.seed, self.chunk_rows, draws) as data:
            stored, rng = data.training, np.random.default_rng(self.seed % 2**64)
            training = [stored] if isinstance(stored, Batch) else stored.chunks(rng)
            for kind, batches in (("training", training), ("held out", filter(None, [data.validation]))):
                for batch in batches:
                    yield from ((kind, piece) for piece in cut(batch, max(1, _VALUES_PER_PIECE // batch.x[0].size)))

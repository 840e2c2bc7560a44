"""`flatgrad train`."""

import warnings
from contextlib import nullcontext
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

import flatgrad as fg
from flatgrad.auto.job import Job
from flatgrad.auto.local import train_here
from flatgrad.auto.options import ColumnOptions, NetworkOptions, SparkOptions, TableModelOptions, TrainingOptions
from flatgrad.auto.provenance import note_training_data
from flatgrad.cli import console
from flatgrad.cli.models import open_model
from flatgrad.cli.options import DATA_HELP, AsJson, DataOptions, ModelOptions, check_destination
from flatgrad.errors import ConfigurationError
from flatgrad.formats.dl4j.saving import check_name
from flatgrad.tables.answers.findings import is_ensemble

_FIXED_BY_A_MODEL = ("layers", "activation", "dropout", "config", "task", "categorical", "numeric", "loss")
_SAVED_WITH_A_MODEL = ("updater", "learning_rate", "l2", "normalizer", "max_pixel", "classes", "conv1d_layout", "seed")


def train(
    context: typer.Context,
    data: Annotated[Path | None, typer.Argument(metavar="DATA", help=f"{DATA_HELP} By default, digits.")] = None,
    *,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The model file.")] = Path("model.zip"),
    resume: Annotated[Path | None, typer.Option(metavar="MODEL", help="Go on training this model.")] = None,
    as_json: AsJson = False,
    reading: DataOptions,
    columns: ColumnOptions,
    network: NetworkOptions,
    training: TrainingOptions,
    table: TableModelOptions,
    running: ModelOptions,
    cluster: SparkOptions,
) -> None:
    """Train a network, and save it in one file with its preprocessing and class names."""
    check_name(out)
    check_destination(out, data, reading.labels, training.validation_data, network.config)
    given = [name for name, value in context.params.items() if value not in (None, (), [])]
    _check_combination(given, data=data, resume=resume, cluster=cluster)
    job = Job(
        data,
        reading.for_reader(running.limits),
        columns,
        network,
        training,
        running.threads,
        running.device,
        console.tell,
        running.precision,
        table,
    )
    if resume:
        job.resume(open_model(resume, running))
    try:
        if cluster.spark:
            from flatgrad.cli.spark import train_on_spark

            summary = train_on_spark(job, cluster)
        else:
            summary = train_here(job)
    except KeyboardInterrupt:
        if (done := job.session.epochs_of_this_command if job.session else job.epochs_done) is not None:
            _save_checkpoint(context, job, done, out)
        raise typer.Exit(130) from None
    note_training_data(job.net, data)
    _save(job.net, out)
    if as_json:
        console.show_json({"model": str(out), **summary.to_dict(job.net)})
        return
    for line in summary.lines(job.net):
        console.show(line)
    console.show(f"Saved {out}" + ", trained once more on all examples" * summary.refit)


def _save(net: fg.Network, path: Path) -> None:
    """The manual says that DL4J has no layers for an ensemble, so not every training repeats it."""
    with warnings.catch_warnings(action="ignore") if is_ensemble(net) else nullcontext():
        fg.save(net, path)


def _check_combination(given: list[str], *, data: Path | None, resume: Path | None, cluster: SparkOptions) -> None:
    def refuse(names: Any, reason: str) -> None:
        if wrong := [name for name in names if name in given]:
            raise ConfigurationError(f"--{wrong[0].replace('_', '-')} {reason}.")

    if resume:
        refuse(_FIXED_BY_A_MODEL, "cannot change a model that is resumed. Leave it out, or leave out --resume")
    else:
        refuse(
            ("normalizer", "max_pixel", "classes", "conv1d_layout"), "describes an existing model, so it needs --resume"
        )
    if data is None:
        refuse(("target", "labels", "ignore", "spark"), "needs data, as in: flatgrad train table.csv --target price")
    if not cluster.spark:
        refuse((option.name for option in fields(cluster)), "needs --spark")


def _save_checkpoint(context: typer.Context, job: Job, epochs_done: int, out: Path) -> None:
    """Also prints the command that was given, without what the checkpoint now holds."""
    names = (out.with_name(f"{out.stem}.checkpoint{f'-{n}' * (n > 1)}.zip") for n in count(1))
    checkpoint = next(name for name in names if not name.exists())
    _save((job.session and job.session.latest) or job.net, checkpoint)
    left = job.training.epochs and max(job.training.epochs - epochs_done, 1)
    values = context.params | {"resume": checkpoint, "epochs": left}
    words = ["flatgrad", "train", *([str(job.data)] if job.data else [])]
    for option in context.command.params:
        value = values[option.name or ""]
        if option.name in ("data", *_FIXED_BY_A_MODEL, *_SAVED_WITH_A_MODEL) or value in (None, option.default):
            continue
        if isinstance(value, bool):
            words.append(option.opts[0] if value else option.secondary_opts[0])
        else:
            items = value if isinstance(value, list | tuple) else [value]
            words += [word for item in items for word in (option.opts[0], str(item))]
    console.tell(
        f"\nInterrupted at step {job.net.iteration:,}. Saved {checkpoint}. To resume:\n  {console.as_typed(words)}"
    )

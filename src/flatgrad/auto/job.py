"""One request to train: the steps that training here and on Spark share."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, cast

import flatgrad as fg
from flatgrad.auto.config import read_config
from flatgrad.auto.design import adjusted, new_network
from flatgrad.auto.fitting import Regimen, Session
from flatgrad.auto.options import ColumnOptions, NetworkOptions, TableModelOptions, TrainingOptions
from flatgrad.auto.sources import ReadOptions, Source, Wanted
from flatgrad.auto.summary import Summary
from flatgrad.core.checks import check_count
from flatgrad.data.notices import counted, some_of
from flatgrad.errors import ConfigurationError
from flatgrad.monitoring.evaluation import task_of
from flatgrad.tables.answers.findings import FINDINGS, Figures
from flatgrad.tables.answers.intervals import INTERVALS
from flatgrad.tables.answers.thresholds import THRESHOLD
from flatgrad.tables.reading.options import Roles


@dataclass
class Job:
    """What the user asked for.

    Attributes:
        tell: Takes the lines that say what is going on.
        net: The resumed model, or None until `begin` builds one.
        session: The run that `begin` started.
        epochs_done: After Ctrl-C in an ensemble, 0: its members start their cycles again.
    """

    data: Path | None
    reading: ReadOptions
    columns: ColumnOptions
    network: NetworkOptions
    training: TrainingOptions
    threads: int | None = None
    device: str = "cpu"
    tell: Callable[[str], object] = lambda line: None
    precision: str | None = None
    table: TableModelOptions = field(default_factory=TableModelOptions)

    def __post_init__(self) -> None:
        self.started, self.epochs_done = time.monotonic(), cast(int | None, None)
        self.net: Any = None
        self.session: Session | None = None
        self.config = read_config(self.network.config, self.reading.limits) if self.network.config else None
        default_seed = self.config.settings.get("seed", 0) if self.config else 0
        self.seed = check_count("seed", default_seed if self.training.seed is None else self.training.seed, 0)

    def resume(self, net: fg.Network) -> None:
        self.net = adjusted(net, self.network)
        if self.training.seed is not None:
            self.net.seed = self.training.seed
        self.seed = self.net.seed

    @property
    def roles(self) -> Roles:
        return Roles(
            targets=self.reading.target or (),
            ignore=[*(self.reading.ignore or ()), *filter(None, (self.table.weight, self.table.split_by_group))],
            categorical=self.columns.categorical or (),
            numeric=self.columns.numeric or (),
        )

    def wanted_from(self, source: Source) -> Wanted:
        """What the resumed model takes, or what a new one will, once the data has been studied."""
        if given := [option.name for option in fields(self.table) if getattr(self.table, option.name) is not None]:
            raise ConfigurationError(
                f"--{given[0].replace('_', '-')} is for the ensemble that a table in memory gets. This job trains a "
                "single network, as its data, its size or a flag such as --layers or --spark asks. Leave one out."
            )
        if self.net:
            return Wanted.by(self.net)
        settings = self.config.settings if self.config else {}
        inputs = settings.get("inputs") or ({"x": settings["input_shape"]} if "input_shape" in settings else {})
        shapes = {name: tuple(shape) if isinstance(shape, tuple) else (shape,) for name, shape in inputs.items()}
        outputs = dict.fromkeys(settings.get("outputs", ()), ())
        metadata = {} if len(shapes) > 1 or len(outputs) > 1 else source.study(self.roles, self.columns.task)
        return Wanted(metadata, shapes, outputs, settings.get("channels_last", False), settings.get("dtype", "float32"))

    def begin(self, wanted: Wanted, sample: fg.Batch, rows: int, held_out: int) -> Session:
        """Build the network if there is none, and say what is about to happen."""
        placement = {"seed": self.seed, "threads": self.threads, "device": self.device, "precision": self.precision}
        self.net = self.net or new_network(sample, wanted.metadata, self.network, self.config, **placement)
        _check_trainable(self.net)
        for record in (FINDINGS, INTERVALS, THRESHOLD):  # they hold for the weights as they were
            record.remove(self.net)
        self.tell(task_in_words(_task(self.net), self.net.metadata))
        if not self.training.quiet:
            self.tell(f"Data: {counted(rows, 'example')} to train on and {held_out:,} to validate")
            layers = ", ".join(type(node.vertex).__name__ for node in self.net.graph.nodes.values())
            shown = layers if len(self.net.graph.nodes) <= 10 else counted(len(self.net.graph.nodes), "layer")
            self.tell(f"Network: {shown}; {counted(self.net.n_params, 'parameter')}")
        regimen = Regimen.of(self.training, rows)
        self.session = Session(self.net, regimen, validates=held_out > 0, quiet=self.training.quiet)
        return self.session

    def summary(self, session: Session, rows: int, held_out: int, figures: Figures | None) -> Summary:
        if session.stopping and not self.training.quiet:
            is_last = session.best_epoch == session.epochs
            ending = "Stopped early" if session.stopping.stopped_early else "Finished"
            best = "the last was the best" if is_last else f"the best was epoch {session.best_epoch}"
            reason = ", as the gains had become too small" * (is_last and session.stopping.stopped_early)
            self.tell(f"{ending} after {counted(session.epochs, 'epoch')}{reason}; {best}")
        return Summary(_task(self.net), rows, held_out, session.epochs, session.best_epoch, figures)


def _check_trainable(net: fg.Network) -> None:
    if not net.graph.heads:
        raise ConfigurationError("The network has no output layer with a loss, so it can predict, but not train.")


def _task(net: fg.Network) -> str:
    return " and ".join(dict.fromkeys(task_of(net, name) for name in net.graph.heads))


def task_in_words(task: str, metadata: dict[str, Any]) -> str:
    text, table = f"Task: {task}", metadata.get("table")
    if table:
        text += f" of {some_of(table['targets'])} from {counted(len(table['columns']), 'column')}"
    if names := metadata.get("class_names"):
        text += f", with {len(names)} classes: {some_of(names, 10)}"
    return text

"""What a user may wish of a training, each with the words that a door shows for it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from flatgrad.data.task import Task


class Help:
    """Describes an option: a placeholder for its value, its meaning, its names as a flag, and its bounds."""

    def __init__(self, group: str, placeholder: str | None, text: str, *flags: str, **rules: object) -> None:
        self.group, self.words, self.rules = group, (placeholder, text, *flags), rules


_columns, _network, _training, _spark = (partial(Help, g) for g in ("Columns", "The network", "Training", "Spark"))
_table = partial(Help, "A table's ensemble")


@dataclass(frozen=True)
class ColumnOptions:
    task: Annotated[Task | None, _columns(None, "By default, the target's values decide.", case_sensitive=False)] = None
    categorical: Annotated[list[str] | None, _columns("COLUMN", "Take a column as categories. May be repeated.")] = None
    numeric: Annotated[list[str] | None, _columns("COLUMN", "Take a column as numbers. May be repeated.")] = None


@dataclass(frozen=True)
class NetworkOptions:
    layers: Annotated[str | None, _network("N,N,...", 'The widths of the hidden layers, or "none".')] = None
    activation: Annotated[str | None, _network("NAME", "That of the hidden layers, such as relu or tanh.")] = None
    config: Annotated[Path | None, _network("FILE", "A TOML or JSON file that describes the network.")] = None
    updater: Annotated[str | None, _network("NAME", "Such as sgd or nesterovs; by default adam.")] = None
    learning_rate: Annotated[float | None, _network("X", "The updater's rate.", "--learning-rate", "--lr")] = None
    dropout: Annotated[float | None, _network("P", "The probability of dropping a hidden value.", min=0)] = None
    l2: Annotated[float | None, _network("X", "The L2 penalty on weights.", min=0)] = None


@dataclass(frozen=True)
class TrainingOptions:
    epochs: Annotated[
        int | None, _training("N", "The most passes over the data; by default 200, or what suits an ensemble.", min=1)
    ] = None
    batch_size: Annotated[int | None, _training("N", "By default 32, and more for much data.", min=1)] = None
    validation: Annotated[float, _training("SHARE", "The share of examples to hold out.", min=0, max=0.9)] = 0.2
    validation_data: Annotated[Path | None, _training("DATA", "Validate on this, and hold nothing out.")] = None
    patience: Annotated[
        int | None, _training("N", "Stop after this many epochs without progress; 0 never stops early.", min=0)
    ] = None
    refit: Annotated[
        bool | None, _training(None, "Train once more, on the held-out examples too. The default for small data.")
    ] = None
    seed: Annotated[int | None, _training("N", "Decides weights, split and shuffling; by default 0.", min=0)] = None
    chunk_rows: Annotated[int | None, _training("N", "Stream data with more rows in chunks of this size.", min=2)] = (
        None
    )
    quiet: Annotated[bool, _training(None, "Show no progress.", "--quiet", "-q")] = False


@dataclass(frozen=True)
class TableModelOptions:
    time_limit: Annotated[float | None, _table("SECONDS", "Make do with what is trained by then.", min=0)] = None
    loss: Annotated[str | None, _table("NAME", "For regression: mse, huber, quantile:0.9 or tweedie:1.5.")] = None
    weight: Annotated[str | None, _table("COLUMN", "The column that holds each row's weight.")] = None
    class_weight: Annotated[list[str] | None, _table("CLASS=X", 'May be repeated, or be "balanced".')] = None
    split_by_time: Annotated[str | None, _table("COLUMN", "Validate on the latest rows by this.")] = None
    split_by_group: Annotated[str | None, _table("COLUMN", "Keep rows that agree in it in one fold.")] = None
    threshold_for: Annotated[
        str | None, _table("METRIC", "For two classes: f1, accuracy, balanced_accuracy, mcc, precision:X or recall:X.")
    ] = None


@dataclass(frozen=True)
class SparkOptions:
    spark: Annotated[str | None, _spark("MASTER", 'Train on a table with Spark, as in "local[4]".')] = None
    workers: Annotated[int | None, _spark("N", "How many models train side by side.", min=1)] = None
    averaging_frequency: Annotated[int | None, _spark("N", "The steps between two averagings.", min=1)] = None
    strategy: Annotated[str | None, _spark("NAME", "averaging, the default, or sharing of every gradient.")] = None
    threshold: Annotated[float | None, _spark("X", "Share sparse updates, from this threshold on.")] = None

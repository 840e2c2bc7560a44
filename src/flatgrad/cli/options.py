"""Options that several commands share."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from flatgrad.auto.options import Help
from flatgrad.auto.sources import ReadOptions
from flatgrad.core.limits import Limits
from flatgrad.errors import ConfigurationError, look_up
from flatgrad.formats.data_files import read_binary
from flatgrad.tables.reading.options import TableOptions

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file from flatgrad or Deeplearning4j.")]
DATA_HELP = "A table (CSV, Parquet, xlsx, ARFF, libsvm), arrays (npy, npz, IDX, DL4J's files) or a folder of images."
Data = Annotated[Path, typer.Argument(metavar="DATA", help=DATA_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def option_in(panel: str) -> Callable[..., Any]:
    """Makes options that `--help` lists under one heading."""

    def option(metavar: str | None, text: str, *flags: str, **settings: Any) -> Any:
        return typer.Option(*flags, metavar=metavar, help=text, rich_help_panel=panel, **settings)

    return option


_data, _model = option_in("Reading the data"), option_in("Running the model")


@dataclass(frozen=True)
class DataOptions:
    target: Annotated[
        list[str] | None, _data("COLUMN", 'What to predict: a name, a position from 1, "last", or an npz key.')
    ] = None
    ignore: Annotated[list[str] | None, _data("COLUMN", "A column to leave out. May be repeated.")] = None
    labels: Annotated[Path | None, _data("FILE", "The labels of arrays, if they are in a file of their own.")] = None
    features: Annotated[str | None, _data("KEY", "The array of an npz file that holds the features.")] = None
    missing: Annotated[list[str] | None, _data("TEXT", "One more spelling of a missing value. May be repeated.")] = None
    header_row: Annotated[int | None, _data("N", "The row with the column names, or 0 for none.", min=0)] = None
    separator: Annotated[str | None, _data("CHAR", 'The character between fields, "tab" or "space".')] = None
    decimal: Annotated[str | None, _data("MARK", 'The decimal mark: "." or ",".')] = None
    date_order: Annotated[str | None, _data("ORDER", 'How to read 03/04/2024: "dmy" or "mdy".')] = None
    encoding: Annotated[str | None, _data("NAME", "The encoding of a text file that is not UTF-8.")] = None
    sheet: Annotated[str | None, _data("NAME", "The sheet of a workbook, if not the largest.")] = None
    image_size: Annotated[int | None, _data("N", "The longer side to resize images to.", min=1)] = None
    bgr: Annotated[bool, _data(None, "Give colours as blue, green, red, as DL4J's image loader does.", "--bgr")] = False

    def for_reader(self, limits: Limits) -> ReadOptions:
        table = TableOptions(
            header_row=self.header_row,
            separator={"tab": "\t", "\\t": "\t", "space": " "}.get(self.separator or "", self.separator),
            decimal=self.decimal,
            date_order=self.date_order,
            encoding=self.encoding or TableOptions.encoding,
            sheet=self.sheet,
            missing=tuple(self.missing or ()),
            limits=limits,
        )
        target, ignore = self.target or (), self.ignore or ()
        return ReadOptions(target, ignore, self.labels, self.features, self.image_size, self.bgr, table, read_binary)


@dataclass(frozen=True)
class ModelOptions:
    normalizer: Annotated[Path | None, _model("FILE", "A DL4J normalizer that was saved beside the model.")] = None
    max_pixel: Annotated[float | None, _model("N", "Divide features by this, for a model without a normalizer.")] = None
    classes: Annotated[str | None, _model("A,B,...", "Class names in output order, for a model without them.")] = None
    conv1d_layout: Annotated[
        str | None, _model("NAME", '"out_in_kernel" (DL4J 1.0.0-beta7) or "kernel_in_out", if the file does not tell.')
    ] = None
    threads: Annotated[int | None, _model("N", "CPU threads; by default all.", min=1)] = None
    device: Annotated[str, _model("NAME", '"cpu" or "cuda".')] = "cpu"
    precision: Annotated[str | None, _model("NAME", '"mixed" or "bfloat16": large products in 16 bits.')] = None
    limit: Annotated[list[str] | None, _model("NAME=N", "Change a limit on the size of files. May be repeated.")] = None

    @property
    def limits(self) -> Limits:
        names, changed = {field.name: field.name for field in dataclasses.fields(Limits)}, {}
        for text in self.limit or ():
            name, _, value = text.partition("=")
            if not value.strip().isdecimal():
                raise ConfigurationError(
                    f"--limit takes a name and a whole number, as in columns=200000, not {text!r}."
                )
            changed[look_up("limit", name.strip().replace("-", "_"), names)] = int(value)
        return Limits(**changed)


def _as_flags(group: type) -> dict[str, inspect.Parameter]:
    """A dataclass's fields. The library describes its options without Typer."""
    members = dict(inspect.signature(group).parameters)
    for name, member in members.items():
        kind, about = get_args(member.annotation)
        if isinstance(about, Help):
            option = option_in(about.group)(*about.words, **about.rules)
            members[name] = member.replace(annotation=Annotated[kind, option])
    return members


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take dataclasses of options. Typer sees their fields as parameters."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {one.name: one.annotation for one in own if dataclasses.is_dataclass(one.annotation)}
    members = {name: _as_flags(group) for name, group in groups.items()}

    def run(**arguments: Any) -> None:
        grouped = {name: groups[name](**{key: arguments.pop(key) for key in keys}) for name, keys in members.items()}
        command(**arguments, **grouped)

    flat = [member for one in own for member in (members[one.name].values() if one.name in groups else [one])]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {one.name: one.annotation for one in flat}
    vars(run)["__signature__"] = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in flat])
    return run


def check_destination(out: Path, *inputs: Path | None) -> None:
    """Fail before the work is done, and never write over an input."""
    if out.is_dir():
        raise ConfigurationError(f"--out must name a file, but {out} is a folder.")
    if not out.parent.is_dir():
        raise ConfigurationError(f"Cannot write {out}: the folder {out.parent} does not exist. Create it first.")
    if not os.access(out if out.exists() and not out.is_file() else out.parent, os.W_OK):
        raise ConfigurationError(f"Cannot write {out}: permission denied. Choose another --out.")
    for source in inputs:
        if source and source.exists() and out.exists() and out.samefile(source):
            raise ConfigurationError(f"Writing {out} would destroy an input of this command. Choose another --out.")

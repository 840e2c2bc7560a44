"""`flatgrad predict`."""

import codecs
import csv
import json
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, cycle
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Annotated, Any

import numpy as np
import typer

from flatgrad.auto.sources import Wanted, open_data
from flatgrad.cli import console
from flatgrad.cli.models import open_model, outputs_by_name
from flatgrad.cli.options import Data, DataOptions, ModelOptions, ModelPath, check_destination
from flatgrad.data.notices import counted, notify, shorten
from flatgrad.data.predictions import ClassScores, OutputColumns, class_columns, joined, score_columns, value_columns
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.formats.streams import writing
from flatgrad.functions.activations import LogSoftmax, Softmax
from flatgrad.monitoring.evaluation import task_of
from flatgrad.network.network import Network
from flatgrad.tables.answers.thresholds import class_scores

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20].|[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def predict(
    model: ModelPath,
    data: Data,
    *,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="Write here; .npy and .npz get the raw outputs.")
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add a column for each class.")] = False,
    interval: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Add the ends of an interval that holds this share, such as 0.9."),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add what each column of a table adds to the answer.")
    ] = False,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Copy a column, such as an id.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write a JSON list with one object per example.")] = False,
    guard_formulas: Annotated[
        bool, typer.Option(help="In CSV, put an apostrophe before text that a spreadsheet would run as a formula.")
    ] = True,
    reading: DataOptions,
    running: ModelOptions,
) -> None:
    """Write a CSV table of predictions, with one row per example."""
    if out:
        check_destination(out, model, data)
        if out.suffix.lower() in (".xlsx", ".xls", ".parquet"):
            raise ConfigurationError(f"predict writes CSV, JSON, npy or npz, but not {out.suffix}. Change --out.")
        if out.suffix.lower() in (".npy", ".npz") and (explain or interval is not None):
            raise ConfigurationError(f"{out.suffix} gets the raw outputs alone. For more columns, write CSV or JSON.")
    net = open_model(model, running)
    if probabilities:
        _tell_of_missing_probabilities(net)
    examples = open_data(data, reading.for_reader(running.limits), net.metadata).features(Wanted.by(net), keep or ())
    results = ((_finite(outputs_by_name(net, batch)), batch, kept) for batch, kept in examples)
    suffix = out.suffix.lower() if out else ""
    with writing(out) if out else nullcontext(sys.stdout.buffer) as file:
        if suffix in (".npy", ".npz"):
            _write_arrays(file, [outputs for outputs, _, _ in results], suffix)
        else:
            tables = (
                _beside(
                    kept,
                    _with_extras(_columns(net, outputs, batch.mask, probabilities), net, batch.x, interval, explain),
                )
                for outputs, batch, kept in results
            )
            is_json = as_json or suffix == ".json"
            if out and not is_json and sys.platform == "win32":
                file.write(codecs.BOM_UTF8)  # without it, Excel reads the system's own code page
            for text in _as_json(tables) if is_json else _as_csv(tables, guard_formulas):
                file.write(text.encode(errors="surrogateescape"))
        file.flush()
    if out:
        console.tell(f"Wrote {out}")


def _tell_of_missing_probabilities(net: Network) -> None:
    links = {name: ClassScores.of(net.graph.wiring, name).link for name in net.graph.outputs}
    choosing = [name for name in links if _gives_classes(net, name)]
    if not choosing and "sigmoid" not in links.values():
        notify("The model does not choose among classes, so --probabilities adds nothing.")
    elif not all(links[name] for name in choosing):
        notify("The model gives no probabilities, so --probabilities adds its scores, as score(name).")


def _finite(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if not all(np.isfinite(values).all() for values in outputs.values()):
        raise DataError("The model's outputs are not finite. Check the scale of the data, and the model's weights.")
    return outputs


def _columns(net: Network, outputs: Mapping[str, np.ndarray], mask: Any, probabilities: bool) -> OutputColumns:
    is_single = len(outputs) == 1
    class_names = Wanted.by(net).class_names if is_single else None
    targets = net.metadata.get("table", {}).get("targets") if is_single else None
    if len({len(values) for values in outputs.values()}) > 1:
        raise ConfigurationError("The model's outputs differ in their number of rows, so --out must end in .npz.")
    columns: OutputColumns = {}
    for name, values in outputs.items():
        others = outputs.keys() - {name}  # an output's name never heads another's values
        values = np.moveaxis(values, -1, 1) if net.channels_last else values
        heading = name if not is_single else targets[0] if targets else "prediction"
        if class_names and len(class_names) not in (values.shape[1], max(values.shape[1], 2)):
            raise ConfigurationError(f"The model has {values.shape[1]} outputs, but the class names {class_names}.")
        reading = class_scores(net, name)
        if _gives_classes(net, name):
            own = class_columns(heading, values, class_names, reading, probabilities=probabilities)
        else:
            plain = _without_padding(value_columns(heading, values, targets or class_names), values, mask)
            columns = joined(columns, plain.items(), others)
            are_logits = probabilities and reading.link == "sigmoid"
            own = score_columns(reading.scores(values), class_names, reading) if are_logits else {}
        own = _without_padding(own, values, mask)
        named = ((key if is_single or key.startswith(name) else f"{name} {key}", own[key]) for key in own)
        columns = joined(columns, named, others)
    return columns


def _with_extras(columns: OutputColumns, net: Network, x: Any, interval: float | None, explain: bool) -> OutputColumns:
    if interval is None and not explain:
        return columns
    from flatgrad.tables.answers.columns import with_extras

    return with_extras(columns, net, x, interval, explain)


def _without_padding(columns: OutputColumns, outputs: np.ndarray, mask: Any) -> OutputColumns:
    """Empties the cells of masked steps, which would read as 0 or the first class. Columns run through the steps."""
    if not isinstance(mask, np.ndarray) or outputs.ndim != 3 or mask.shape != outputs.shape[::2]:
        return columns
    steps = zip(columns.items(), cycle(mask.T != 0), strict=False)
    empty = np.array(None)
    return {name: np.where(is_real, np.array(list(cells), object), empty) for (name, cells), is_real in steps}


def _gives_classes(net: Network, output: str) -> bool:
    if output not in net.graph.heads:
        return isinstance(getattr(net.graph.nodes[output].core, "activation", None), Softmax | LogSoftmax)
    return task_of(net, output) == "classification"


def _beside(kept: Mapping[str, Any], predicted: OutputColumns) -> dict[str, Any]:
    return joined(dict(kept), ((f"predicted {name}" if name in kept else name, predicted[name]) for name in predicted))


def _as_csv(tables: Iterable[Mapping[str, Any]], guard_formulas: bool) -> Iterator[str]:
    guard, lines = _FormulaGuard(), list[str]()
    # The writer quotes a carriage return only if its lines end in one.
    writer = csv.writer(SimpleNamespace(write=lambda line: lines.append(line[:-2] + "\n")), lineterminator="\r\n")
    for number, table in enumerate(tables):
        for row in chain([table] * (number == 0), zip(*table.values(), strict=True)):
            writer.writerow(map(guard.inert, row) if guard_formulas else row)
        yield "".join(lines)
        lines.clear()
    guard.report()


@dataclass
class _FormulaGuard:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    count: int = 0
    first: str = ""

    def inert(self, cell: Any) -> Any:
        if not (isinstance(cell, str) and _FORMULA.match(cell)) or _NUMBER.fullmatch(cell):
            return cell
        self.count, self.first = self.count + 1, self.first or cell
        return "'" + cell

    def report(self) -> None:
        if self.count:
            notify(
                f"{counted(self.count, 'cell')}, first {shorten(self.first)}, got an apostrophe in front, so that no "
                "spreadsheet runs it as a formula. For the text as it is, give --no-guard-formulas or --json."
            )


def _as_json(tables: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    separator = "[\n"
    for table in tables:
        columns = [column.tolist() if isinstance(column, np.ndarray) else column for column in table.values()]
        for row in zip(*columns, strict=True):
            yield separator + json.dumps(dict(zip(table, row, strict=True)), default=np.generic.item)
            separator = ",\n"
    yield "\n]\n"


def _write_arrays(file: IO[bytes], results: list[dict[str, np.ndarray]], suffix: str) -> None:
    arrays: dict[str, Any] = {name: np.concatenate([outputs[name] for outputs in results]) for name in results[0]}
    if suffix == ".npz":
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take "file" or "allow_pickle" for its own argument
            for name, array in arrays.items():
                member = f"{name}.npy".encode(errors="backslashreplace").decode()
                with archive.open(member, "w", force_zip64=True) as entry:
                    np.save(entry, array)
    elif len(arrays) == 1:
        np.save(file, *arrays.values())
    else:
        raise ConfigurationError(f"The model has the outputs {list(arrays)}, so --out must end in .npz.")

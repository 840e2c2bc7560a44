"""`flatgrad evaluate` and `flatgrad report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import flatgrad as fg
from flatgrad.auto.provenance import was_trained_on
from flatgrad.auto.sources import ReadOptions, Wanted, open_data
from flatgrad.cli import console
from flatgrad.cli.models import open_model
from flatgrad.cli.options import DATA_HELP, AsJson, Data, DataOptions, ModelOptions, ModelPath, check_destination
from flatgrad.data.notices import notify
from flatgrad.network.network import Network


def evaluate(
    model: ModelPath, data: Data, *, as_json: AsJson = False, reading: DataOptions, running: ModelOptions
) -> None:
    """Compare a model's predictions with the labels in the data."""
    net = open_model(model, running)
    result = _evaluation_on(net, data, reading.for_reader(running.limits))
    if as_json:
        console.show_json(as_plain(result))
    elif isinstance(result, dict):
        console.show("\n\n".join(f"Output {name}\n{evaluation}" for name, evaluation in result.items()))
    else:
        console.show(str(result))


def report(
    model: ModelPath,
    data: Annotated[Path | None, typer.Argument(metavar="DATA", help=DATA_HELP)] = None,
    *,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    as_json: AsJson = False,
    reading: DataOptions,
    running: ModelOptions,
) -> None:
    """Write an HTML page with the network, its training curves and, given data, its evaluation."""
    check_destination(out, model, data)
    net = open_model(model, running)
    result = _evaluation_on(net, data, reading.for_reader(running.limits)) if data else None
    title, held_out = f"{model.name} on {data.name}" if data else model.name, None
    if data and was_trained_on(net, data):
        held_out = False
    fg.write_report(net, out, evaluation=result, title=title, held_out=held_out)
    if as_json:
        console.show_json({"report": str(out), "evaluation": result and as_plain(result)})
    else:
        console.show(f"Wrote {out}")


def _evaluation_on(net: Network, data: Path, reading: ReadOptions) -> Any:
    if was_trained_on(net, data):
        notify(f"The model was trained on {data.name}, so these figures are not held out.")
    batches = open_data(data, reading, net.metadata).batches(Wanted.by(net))
    return fg.evaluate(net, batches, normalize=net.normalizer is not None)


def as_plain(result: Any) -> dict[str, Any]:
    return {name: one.to_dict() for name, one in result.items()} if isinstance(result, dict) else result.to_dict()

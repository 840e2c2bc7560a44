"""`flatgrad export`."""

from pathlib import Path
from typing import Annotated

import typer

import flatgrad as fg
from flatgrad.cli import console
from flatgrad.cli.models import open_model
from flatgrad.cli.options import AsJson, ModelOptions, ModelPath, check_destination
from flatgrad.data.notices import some_of
from flatgrad.errors import ConfigurationError


def export(
    model: ModelPath,
    destination: Annotated[Path | None, typer.Argument(metavar="FILE", help="By default MODEL, as .onnx.")] = None,
    *,
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="FILE", help="The same as FILE.")] = None,
    normalize: Annotated[bool, typer.Option(help="Build the model's normalizer into the graph.")] = True,
    raw_columns: Annotated[bool, typer.Option("--raw-columns", help="Take a table's columns by name.")] = False,
    as_json: AsJson = False,
    running: ModelOptions,
) -> None:
    """Write a model as ONNX or, to a name that ends in .zip, as DL4J's file."""
    out = out or destination or model.with_suffix(".onnx")
    if out.suffix.lower() not in (".onnx", ".zip"):
        raise ConfigurationError(f"The file's name must end in .onnx, or for DL4J in .zip, but it is {out}.")
    check_destination(out, model)
    net = open_model(model, running)
    if out.suffix.lower() == ".zip":
        fg.save(net, out)
        return console.show_json({"model": str(out)}) if as_json else console.show(f"Wrote {out}")
    normalize = normalize and net.normalizer is not None
    fg.to_onnx(net, out, normalize=normalize, raw_columns=raw_columns)
    features = None if raw_columns else _table_features(net)
    if as_json:
        console.show_json({"onnx": str(out), "normalizer": normalize, "features": features})
        return None
    if features:
        console.tell(
            f"Note: the graph takes numbers, and fills in no missing values. Its features are {some_of(features, 50)}."
        )
    console.show(f"Wrote {out}" + ", with the normalizer built in" * normalize)


def _table_features(net: fg.Network) -> list[str] | None:
    if "table" not in net.metadata:
        return None
    from flatgrad.tables.reading.encoder import TableEncoder

    encoder = TableEncoder.from_metadata(net.metadata)
    return encoder.features if encoder else None

"""`flatgrad verify`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from flatgrad.auto.sources import ReadOptions, Wanted
from flatgrad.auto.sources.arrays import ArraySource, read_arrays, read_one_array
from flatgrad.cli import console
from flatgrad.cli.models import open_model, outputs_by_name
from flatgrad.cli.options import AsJson, DataOptions, ModelOptions, ModelPath
from flatgrad.data.batching import Batch
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.network.network import Network

_FORMS = "ND4J's binary format, npy or CSV. Repeat it for each of a graph's"


def verify(
    model: ModelPath,
    *,
    inputs: Annotated[list[Path], typer.Option("--input", metavar="FILE", help=f"The features, in {_FORMS} inputs.")],
    expected: Annotated[list[Path], typer.Option(metavar="FILE", help=f"What Java gave, in {_FORMS} outputs.")],
    mask: Annotated[Path | None, typer.Option(metavar="FILE", help="The mask of padded sequences.")] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="X", min=0, help="The error allowed; for values above 1, in proportion.")
    ] = 1e-5,
    normalize: Annotated[
        bool, typer.Option(help="Apply the model's normalizer. Turn this off if Java applied it before saving.")
    ] = True,
    as_json: AsJson = False,
    running: ModelOptions,
) -> None:
    """Compare a model's outputs with those saved from Java. Exits with 1 if they differ."""
    net = open_model(model, running)
    reading = DataOptions().for_reader(running.limits)
    batch = _read_inputs(net, inputs, reading)
    if mask:
        batch = batch._replace(mask=read_one_array(mask, reading))
    targets = _by_name("--expected", expected, net.graph.outputs, reading)
    errors = _compare(outputs_by_name(net, batch, normalize=normalize), targets, tolerance)
    matches = all(error["matches"] for error in errors.values())
    if net.normalizer is not None and not matches:
        _advise_on_normalizer(net, batch, targets, tolerance, normalize=normalize)
    if as_json:
        largest = [error["largest_error"] for error in errors.values()]
        overall = None if None in largest else max(largest)
        console.show_json({"matches": matches, "largest_error": overall, "tolerance": tolerance, "outputs": errors})
    else:
        for name, error in errors.items():
            console.show(_describe(f" of output {name!r}" if len(errors) > 1 else "", error))
        console.show(f"The outputs {'match' if matches else 'DO NOT match'} within {tolerance:g}.")
    if not matches:
        raise typer.Exit(1)


def _read_inputs(net: Network, paths: list[Path], reading: ReadOptions) -> Batch:
    wanted = Wanted.by(net)
    if len(paths) == 1 and isinstance(arrays := read_arrays(paths[0], reading), Batch | dict):
        return ArraySource(str(paths[0]), arrays, reading).whole(wanted, labelled=False)
    # ND4J saves a single example as a vector.
    inputs = _by_name("--input", paths, wanted.inputs, reading)
    return Batch({name: wanted.shaped(_as_rows(x, wanted)) for name, x in inputs.items()})


def _as_rows(x: np.ndarray, wanted: Wanted) -> np.ndarray:
    return x[None] if x.ndim == 1 and x.shape == wanted.shape else x


def _by_name(flag: str, paths: list[Path], names: Any, reading: ReadOptions) -> dict[str, np.ndarray]:
    if len(paths) != len(names):
        raise ConfigurationError(f"Give {flag} once for each of {list(names)}, in that order.")
    return {name: read_one_array(path, reading) for name, path in zip(names, paths, strict=True)}


def _compare(outputs: dict[str, np.ndarray], targets: dict[str, np.ndarray], tolerance: float) -> dict[str, Any]:
    errors = {}
    for name, ours in outputs.items():
        theirs = targets[name]
        if theirs.dtype.kind not in "biuf" or theirs.squeeze().shape != ours.squeeze().shape:
            raise ShapeError(
                f"The model's output has shape {ours.shape}, but --expected has shape {theirs.shape} and type "
                f"{theirs.dtype}. Save the result of net.output for the same input."
            )
        theirs = theirs.reshape(ours.shape).astype(np.float64)
        error = np.abs(ours - theirs)
        at = np.unravel_index(error.argmax(), error.shape)  # argmax finds a NaN first
        values = {"largest_error": error[at], "flatgrad": ours[at], "expected": theirs[at]}
        errors[name] = {key: float(value) if np.isfinite(value) else None for key, value in values.items()} | {
            "index": [int(index) for index in at],
            "matches": bool(np.isfinite(error).all() and (error <= tolerance * np.maximum(np.abs(theirs), 1)).all()),
        }
    return errors


def _describe(which: str, error: dict[str, Any]) -> str:
    size, ours, theirs = (
        "not finite" if error[key] is None else f"{error[key]:.{digits}g}"
        for key, digits in (("largest_error", 3), ("flatgrad", 8), ("expected", 8))
    )
    return f"Largest error{which}: {size} at {error['index']} (flatgrad {ours}, expected {theirs})"


def _advise_on_normalizer(
    net: Network, batch: Batch, targets: dict[str, np.ndarray], tolerance: float, *, normalize: bool
) -> None:
    other = _compare(outputs_by_name(net, batch, normalize=not normalize), targets, tolerance)
    if all(error["matches"] for error in other.values()):
        state, flag = ("is", "--no-normalize") if normalize else ("is not", "--normalize")
        console.tell(f"Note: the input {state} normalized already: the outputs match with {flag}.")

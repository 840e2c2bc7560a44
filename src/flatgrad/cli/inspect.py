"""`flatgrad inspect`."""

import io
import warnings
from dataclasses import asdict, replace
from typing import Any

import flatgrad as fg
from flatgrad.cli import console
from flatgrad.cli.models import open_model
from flatgrad.cli.options import AsJson, ModelOptions, ModelPath
from flatgrad.data.notices import some_of
from flatgrad.display.tables import text_table
from flatgrad.errors import UnsupportedError
from flatgrad.formats.keras.files import is_keras
from flatgrad.network.network import Network


def inspect(model: ModelPath, *, as_json: AsJson = False, running: ModelOptions) -> None:
    """Show a model's layers, updater blocks and counters, and where flatgrad differs from DL4J on it."""
    from flatgrad.formats.dl4j import describe

    is_foreign, held = is_keras(model, running.limits), io.BytesIO()
    if is_foreign:
        with warnings.catch_warnings(action="ignore"):
            fg.save(open_model(model, running), held)
    info = describe(held.getvalue() if is_foreign else model, limits=running.limits)
    info = replace(info, release="Keras") if is_foreign else info
    facts = asdict(info)
    try:
        net = open_model(model, running)
    except UnsupportedError as error:
        facts["unsupported"] = str(error)
        sections = [_layers_in_file(facts["layers"]), f"flatgrad cannot load this model. {error}"]
    else:
        facts |= _facts_of(net)
        sections = [net.summary(), *_sections(facts)]
    if as_json:
        console.show_json(facts)
        return
    heading = (
        f"{model}: {info.kind}, written by {info.release}\n"
        f"Iteration {info.iteration:,}, epoch {info.epoch:,}; {info.n_params:,} {info.dtype} parameters, "
        f"{info.state_size:,} values of updater state"
    )
    console.show("\n\n".join([heading, *sections]))


def _facts_of(net: Network) -> dict[str, Any]:
    from flatgrad.formats.dl4j import differences

    wanted = {"inputs": net.graph.inputs, "outputs": net.graph.outputs}
    return {role: {name: net.shape_of(name) for name in names} for role, names in wanted.items()} | {
        "blocks": [
            {
                "updater": repr(block.updater),
                "keys": block.keys,
                "params": [block.start, block.stop],
                "state": [block.state_start, block.state_stop],
            }
            for block in net.updater.blocks
        ],
        "normalizer": net.normalizer and type(net.normalizer).__name__,
        "class_names": net.metadata.get("class_names"),
        "table": net.metadata.get("table"),
        "differences": differences(net),
    }


def _sections(facts: dict[str, Any]) -> list[str]:
    rows: list[tuple[str, ...]] = [("Block", "Parameters", "Range", "State", "Updater")]
    for index, block in enumerate(facts["blocks"]):
        keys = block["keys"]
        span = ", ".join(keys) if len(keys) <= 2 else f"{keys[0]} to {keys[-1]}"
        ranges = (f"{start}:{stop}" if stop > start else "none" for start, stop in (block["params"], block["state"]))
        rows.append((str(index), span, *ranges, block["updater"]))
    data = [f"Normalizer: {facts['normalizer'] or 'none'}"]
    if table := facts["table"]:
        data.append(f"Columns: {some_of([column['name'] for column in table['columns']], 30)}")
        data.append(f"Target: {some_of(table['targets'])}")
    if names := facts["class_names"]:
        data.append(f"Classes: {some_of(names, 30)}")
    differences = "".join(f"\n- {sentence}" for sentence in facts["differences"]) or " none"
    return [text_table(rows), "\n".join(data), f"Deliberate differences from DL4J in this model:{differences}"]


def _layers_in_file(layers: list[dict[str, Any]]) -> str:
    columns = {
        "name": "Name",
        "kind": "Type",
        "n_in": "In",
        "n_out": "Out",
        "activation": "Activation",
        "updater": "Updater",
    }
    rows = [(*columns.values(), "")]
    for layer in layers:
        cells = ("" if layer[key] is None else str(layer[key]) for key in columns)
        rows.append((*cells, "" if layer["supported"] else "not supported"))
    return text_table(rows)

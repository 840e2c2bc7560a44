"""Files that a release writes, with what they must go on giving in every later one."""

from pathlib import Path

import numpy as np
from typer.testing import CliRunner

import flatgrad as fg
from flatgrad.cli.app import app

FOLDER = Path(__file__).with_name("stored")
MESSAGE = [0.0, -1.5, 0.1, 1e-30, 3e38, np.inf, np.nan]
METADATA = {"class_names": ["low", "middle", "high"]}
ROWS = 12


def _dense():
    layers = [fg.Dense(5), fg.BatchNormalization(), fg.PReLU(), fg.Dense(4, "tanh", updater=fg.Nesterovs(0.05))]
    updater = fg.Adam(fg.ExponentialSchedule(0.01, 0.9))
    return fg.MultiLayerNetwork([*layers, fg.Output(3)], input_shape=(4,), updater=updater, l2=1e-3, seed=1)


def _images():
    layers = [fg.Conv2D(3, 3, activation="relu"), fg.MaxPool2D(2), fg.Output(3)]
    return fg.MultiLayerNetwork(layers, input_shape=(6, 6, 2), channels_last=True, updater=fg.RmsProp(0.01), seed=2)


def _sequences():
    layers = [fg.Conv1D(3, 2), fg.LSTM(2), fg.GlobalPool(), fg.Output(3)]
    return fg.MultiLayerNetwork(layers, input_shape=(2, None), updater=fg.AdaGrad(0.1), dtype="float64", seed=3)


def _graph():
    branches = {name: (fg.Dense(4, "tanh"), "x") for name in ("right", "left")}
    vertices = branches | {"gap": (fg.Subtract(), "left", "right"), "out": (fg.Output(3), "gap", "x")}
    return fg.ComputationGraph({"x": (4,)}, vertices, ["out"], updater=fg.Adam(0.01), seed=4)


def _transferred():
    """Its new head's updater state is younger than the rest."""
    base = fg.MultiLayerNetwork([fg.Dense(5, "tanh"), fg.Output(2)], input_shape=(4,), updater=fg.Adam(0.01), seed=5)
    base.fit(np.random.default_rng(1).normal(size=(ROWS, 4)), np.arange(ROWS) % 2, batch_size=4)
    return fg.Transfer(base).replace(1, fg.Output(3)).build()


MODELS = {"dense": _dense, "images": _images, "sequences": _sequences, "graph": _graph, "transferred": _transferred}


def names_in(folder):
    return [name for name in MODELS if (folder / f"{name}.npz").exists()]


def results(net, x, y):
    """Predictions, and the scores of further training, which starts in the middle of a pass."""
    predictions = net.predict(x, normalize=net.normalizer is not None)
    return {
        "predictions": predictions,
        "scores": net.fit(x, y, batch_size=4, shuffle=False, max_steps=4, normalize=False).scores,
    }


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for name, build in MODELS.items():
        net = build()
        (shape,) = map(net.shape_of, net.graph.inputs)
        x, y = rng.normal(size=(ROWS, *(size or 5 for size in shape))), rng.integers(3, size=ROWS)
        net.fit(x, y, batch_size=4, shuffle=False, max_steps=4 - net.iteration)
        net.metadata = METADATA
        net.normalizer = fg.Standardizer().fit(x) if name == "dense" else None
        fg.save(net, folder / f"{name}.zip")
        np.savez(folder / f"{name}.npz", x=x, y=y, **results(net, x, y))
    for dtype in ("float32", "float64"):
        message = fg.ParameterVector(np.array(MESSAGE, dtype))
        (folder / f"message-{dtype}.bin").write_bytes(message.to_bytes())
        (folder / f"message-{dtype}.txt").write_text(message.to_string())
    _write_table_model(folder, rng)


def _write_table_model(folder, rng):
    """The command line also stores how it encodes columns: numbers with gaps, categories and class names."""
    table, lines = folder / "table.csv", ["size,colour,kind"]
    for row in range(40):
        size, colour = rng.normal(), rng.choice(["red", "green", "blue"])
        lines.append(f"{round(size, 2) if row % 9 else ''},{colour},{'big' if size > 0 else 'small'}")
    table.write_text("\n".join(lines) + "\n")
    (folder / "table.zip").unlink(missing_ok=True)
    command("train", table, "--target", "kind", "--layers", "4", "--lr", "0.05", "--out", folder / "table.zip")
    (folder / "table-predictions.csv").write_text(command("predict", folder / "table.zip", table))

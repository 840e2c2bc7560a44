import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import flatgrad as fg
from benchmarks.default_accuracy import SPLITS, scores
from tests.support import ROOT, SHARED, needs_shared

KIND = "train homes.csv --target kind --ignore price"


def test_without_data_it_learns_the_digits_and_loads_nothing_heavy(tmp_path):
    program = (
        "import sys, flatgrad.cli\n"
        "try: flatgrad.cli.main(['train', '--out', 'digits.zip'])\n"
        "finally: print('loaded', {'sklearn', 'scipy', 'polars', 'matplotlib', 'torch'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    accuracy, saved, loaded = done.stdout.splitlines()
    assert float(accuracy.split()[2].rstrip("%")) >= 96
    assert (saved, loaded) == ("Saved digits.zip", "loaded set()")
    assert "epoch" in done.stderr
    x, y = load_digits(return_X_y=True)
    assert (fg.load(tmp_path / "digits.zip").predict(x, normalize=True).argmax(1) == y).mean() > 0.98


def test_classification_is_chosen_and_said(flatgrad, homes):
    run = flatgrad(KIND)
    assert "Task: classification of 'kind' from 2 columns, with 3 classes: 'flat', 'house', 'loft'" in run.err
    assert "column 'id' looks like an identifier" in run.err
    assert run.out.startswith("Held-out accuracy: 100.00% on 120 examples\n")
    assert flatgrad("predict model.zip homes.csv").rows == [[row[3]] for row in homes]


def test_regression_is_chosen_and_predicts_in_the_targets_units(flatgrad, homes):
    result = flatgrad("train homes.csv --target PRICE --json").json
    assert (result["task"], result["class_names"]) == ("regression", None)
    assert result["validation"]["r2"] > 0.98
    heading, *predicted = flatgrad("predict model.zip homes.csv").rows
    assert heading == ["price"]
    np.testing.assert_allclose(np.array(predicted, float)[:, 0], [row[4] for row in homes[1:]], atol=15_000)


def test_several_targets_are_one_regression(flatgrad, homes):
    flatgrad("train homes.csv --target price --target area --epochs 2")
    assert flatgrad("predict model.zip homes.csv").rows[0] == ["price", "area"]
    assert list(flatgrad("evaluate model.zip homes.csv --json").json["per_output"]) == ["price", "area"]


def test_the_same_command_gives_the_same_model(flatgrad, homes):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        flatgrad(f"{KIND} --epochs 2 --seed {seed} --out {name}.zip")
    a, b, c = (fg.load(f"{name}.zip").params for name in "abc")
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)


def test_it_stops_early_on_noise(flatgrad, write):
    rng = np.random.default_rng(0)
    write("noise.csv", [[*"abcdefgh", "y"], *([*rng.normal(size=8), rng.choice(["p", "q"])] for _ in range(100))])
    result = flatgrad("train noise.csv --target y --updater adam --patience 3 --json").json
    assert result["epochs"] == result["best_epoch"] + 3 < 30
    assert result["refit"]
    assert fg.load("model.zip").iteration == result["best_epoch"] * 4  # all 100 rows, in batches of 32


def test_flags_set_the_network(flatgrad, homes):
    flatgrad(
        f"{KIND} --layers 7,5 --activation tanh --updater nesterovs --lr 0.02 --epochs 3 --batch-size 60 --validation 0"
    )
    net = fg.load("model.zip")
    assert [layer.n_out for layer in net.layers] == [7, 5, 3]
    assert net.layers[1].activation == fg.activations.Tanh()
    assert [block.updater for block in net.updater.blocks] == [fg.Nesterovs(0.02)]
    assert (net.epoch, net.iteration) == (3, 6)


def test_a_toml_file_describes_a_chain_and_gets_its_output_layer(flatgrad, homes):
    Path("net.toml").write_text("""
        l2 = 1e-4
        updater = { type = "RmsProp", learning_rate = { type = "FixedSchedule", value = 0.01 } }
        layers = [{ type = "Dense", n_out = 6 }, { type = "PReLU" }]
    """)
    flatgrad(f"{KIND} --config net.toml --epochs 1")
    net = fg.load("model.zip")
    assert [type(layer) for layer in net.layers] == [fg.Dense, fg.PReLU, fg.Output]
    assert net.layers[0].updater == fg.RmsProp(fg.FixedSchedule(0.01))
    assert net.layers[0].l2 == 1e-4


def test_a_network_file_knows_every_class_that_a_model_file_does(flatgrad, homes):
    layers = """[{"type": "VariationalAutoencoder", "n_out": 2, "distribution": {"type": "Bernoulli"}}]"""
    Path("net.json").write_text(layers, "utf-8")
    flatgrad(f"{KIND} --config net.json --epochs 1")
    assert type(fg.load("model.zip").layers[0].distribution).__name__ == "Bernoulli"


def test_a_json_file_describes_a_graph(flatgrad, homes):
    Path("net.json").write_text("""{"inputs": {"x": [3]}, "outputs": ["out"], "vertices": {
        "a": {"type": "Dense", "n_out": 3, "inputs": ["x"]},
        "sum": {"type": "Add", "inputs": ["a", "x"]},
        "out": {"type": "Output", "n_out": 3, "inputs": ["sum"]}}}""")
    flatgrad(f"{KIND} --config net.json --epochs 1")
    assert fg.load("model.zip").topological_order == ["x", "a", "sum", "out"]
    assert len(flatgrad("predict model.zip homes.csv").rows) == len(homes)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('[{"type": "Dens", "n_out": 3}]', "layers[0]: Unknown type 'Dens'"),
        ('[{"type": "os.system"}]', "Unknown type 'os.system'"),
        ('[{"type": "Dense", "units": 3}]', "unexpected keyword argument 'units'"),
        ('[{"type": "Output", "n_out": 5}]', "The data has 3 classes, but layer '0' has 5 outputs"),
        ('{"layers": [], "learning": 1}', "Unknown network setting 'learning'"),
        ('{"layers": ', "cannot be read"),
    ],
)
def test_a_wrong_network_file_is_explained(flatgrad, homes, config, message):
    Path("net.json").write_text(config)
    assert message in flatgrad(f"{KIND} --config net.json", code=1).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train homes.csv", "Say which column to predict, as in --target 'price'"),
        ("train homes.csv --target knid", "Did you mean 'kind'?"),
        ("train homes.csv --target id", "too many different values to be classes"),
        ("train absent.csv --target kind", "There is no file or folder absent.csv"),
        ("train --target kind", "--target needs data"),
        (f"{KIND} --out homes.csv", "would destroy an input"),
        (f"{KIND} --out absent/model.zip", "the folder absent does not exist"),
        (f"{KIND} --layers 8,x", "--layers must list widths"),
        (f"{KIND} --updater adamw", "Unknown updater 'adamw'. Choose one of: adam"),
        (f"{KIND} --resume homes.csv --layers 8", "--layers cannot change a model that is resumed"),
        (f"{KIND} --workers 2", "--workers needs --spark"),
        (f"{KIND} --updater sgd --lr 1e30", "too high a learning rate"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(flatgrad, homes, line, message):
    run = flatgrad(line, code=1)
    assert run.err.splitlines()[-1].startswith("Error: ")
    assert message in run.err
    assert (run.out, os.listdir()) == ("", ["homes.csv"])


def test_resuming_equals_not_stopping(flatgrad, homes):
    flatgrad(f"{KIND} --updater adam --patience 0 --epochs 5 --out whole.zip")
    flatgrad(f"{KIND} --updater adam --patience 0 --epochs 2 --out part.zip")
    flatgrad("train homes.csv --resume part.zip --patience 0 --epochs 3 --out resumed.zip")
    assert np.array_equal(fg.load("resumed.zip").params, fg.load("whole.zip").params)


@pytest.mark.parametrize("flags", ["", "--chunk-rows 50"])
def test_an_interrupted_command_ends_as_the_unbroken_one(flatgrad, homes, monkeypatch, flags):
    """Past the best epoch and within another, with a refit in memory or batches from disk."""
    command = f"{KIND} --layers 32 --lr 0.05 --patience 3 --json {flags}"
    whole = flatgrad(f"{command} --out whole.zip").json
    steps = -(-whole["training_rows"] // 32)

    def interrupt(self, net, history):
        self.step_interval = 1
        if net.iteration == (whole["epochs"] - 1) * steps + 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fg.UpdateRatios, "on_step", interrupt)
        resume = flatgrad(command, code=130).err.splitlines()[-1].split()
    assert flatgrad(shlex.join(resume[1:])).json == whole | {"model": "model.zip"}
    assert np.array_equal(fg.load("model.zip").params, fg.load("whole.zip").params)


def test_resuming_can_change_the_updater(flatgrad, homes):
    flatgrad(f"{KIND} --epochs 1 --layers 8")
    flatgrad("train homes.csv --resume model.zip --epochs 1 --updater sgd --lr 0.5")
    net = fg.load("model.zip")
    assert [block.updater for block in net.updater.blocks] == [fg.Sgd(0.5)]
    assert (net.epoch, net.metadata["class_names"]) == (2, ["flat", "house", "loft"])


@needs_shared
def test_a_model_from_java_goes_on_training(flatgrad):
    model, data = SHARED / "user-models/dl4j-tutorials__SingleLayerModel.zip", SHARED / "recordings/mnist-1664.npz"
    assert flatgrad(f"evaluate {model} {data} --max-pixel 255 --json").json["accuracy"] == pytest.approx(1640 / 1664)
    flatgrad(f"train {data} --resume {model} --max-pixel 255 --epochs 1")
    assert fg.load("model.zip").iteration == fg.load(model).iteration + 42
    assert flatgrad(f"evaluate model.zip {data} --json").json["accuracy"] > 0.95


def test_validation_data_takes_the_place_of_a_split(flatgrad, homes, write):
    write("check.csv", [row[::-1] for row in homes[:11]])
    result = flatgrad(f"{KIND} --validation-data check.csv --epochs 1 --refit --json")
    assert (result.json["training_rows"], result.json["validation_rows"]) == (120, 10)
    assert "--refit has no effect" in result.err


def test_ctrl_c_saves_a_checkpoint_and_its_command_resumes(flatgrad, homes):
    Path("model.zip").write_bytes(b"an earlier model")
    command = [
        sys.executable,
        "-m",
        "flatgrad",
        *KIND.split(),
        *["--layers", "8", "--patience", "0", "--epochs", "10000000"],
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch"))
        process.send_signal(signal.SIGINT)
        messages = process.stderr.read()
    assert process.returncode == 130
    assert "Traceback" not in messages
    assert Path("model.zip").read_bytes() == b"an earlier model"
    stopped = fg.load("model.checkpoint.zip")
    resume = messages.splitlines()[-1].split()
    assert resume[resume.index("--epochs") + 1] == str(10_000_000 - stopped.epoch)
    flatgrad(shlex.join([*resume[1:], "--epochs", "2"]))
    assert fg.load("model.zip").epoch == stopped.epoch + 2
    assert stopped.iteration > 0


@pytest.mark.parametrize("name", ["iris", "diabetes"])
@pytest.mark.thorough
def test_the_defaults_keep_up_with_scikit_learn(tmp_path, name):
    """The quick part of the benchmark."""
    ours, theirs = np.mean([scores(name, seed, tmp_path) for seed in range(SPLITS)], axis=0)
    assert ours >= theirs


def test_the_network_files_in_the_manual_work(flatgrad):
    np.savez("d.npz", x=np.random.default_rng(0).normal(size=(30, 4)), y=np.arange(30) % 3)
    chain, graph = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/command-line.md").read_text("utf-8"), re.DOTALL)
    for config, layer in ((chain, "BatchNormalization"), (graph, "Add")):
        Path("net.toml").write_text(config)
        assert layer in flatgrad("train d.npz --config net.toml --epochs 1").err


def test_numbers_in_tiny_units_are_not_taken_for_constants(flatgrad, write):
    write("waves.csv", [["metres", "delay"], *([i * 7 % 200 * 1e-7, i * 7 % 200 * 1e-7] for i in range(200))])
    assert flatgrad("train waves.csv --target delay --epochs 30 --json").json["validation"]["r2"] > 0.95


def test_a_configured_output_must_suit_a_regression(flatgrad, homes, tmp_path):
    (tmp_path / "net.toml").write_text('layers = [{ type = "Output", n_out = 3 }]')
    assert "but the network has 3 outputs" in flatgrad("train homes.csv --target price --config net.toml", 1).err


def test_one_output_with_a_hinge_loss_takes_two_classes(flatgrad, homes, tmp_path):
    (tmp_path / "net.toml").write_text('layers = [{ type = "Output", n_out = 1, activation = "tanh", loss = "hinge" }]')
    (tmp_path / "signs.csv").write_text(
        "x,side\n" + "".join(f"{x},{'up' if x > 0 else 'down'}\n" for x in range(-200, 200))
    )
    flatgrad("train signs.csv --target side --config net.toml --learning-rate 0.1 --out signs.zip")
    assert fg.predict_table(fg.load(tmp_path / "signs.zip"), {"x": [-150, 150]})["side"].to_list() == ["down", "up"]

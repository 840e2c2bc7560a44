"""inspect, verify and export."""

import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import flatgrad as fg
from tests.support import SHARED, needs_shared

X = np.array([[1, 2], [3, -4]], np.float32)
Y = np.array([[0.5], [-1.5]], np.float32)  # of X by hand: (a - 1) / 2 + b / 2 - 0.5


@pytest.fixture
def linear(flatgrad):
    net = fg.MultiLayerNetwork([fg.Output(1, "identity", "mse")], (2,), updater=fg.Adam(0.01))
    net.params[:] = [1, 0.5, -0.5]
    net.normalizer, net.iteration = fg.Standardizer([1, 0], [2, 1]), 17
    fg.save(net, "linear.zip")
    fg.write_array(X, "x.bin")
    fg.write_array(Y, "y.bin")


def test_version_and_help(flatgrad):
    assert flatgrad("--version").out == f"flatgrad {fg.__version__}\n"
    for command in ("train", "predict", "evaluate", "report", "inspect", "verify", "export"):
        assert "Usage" in flatgrad(f"{command} --help").out


def test_inspect_shows_layers_blocks_and_counters(flatgrad, linear):
    text = flatgrad("inspect linear.zip").out
    for part in ("Iteration 17", "Output", "0_W, 0_b", "0:6", "Adam(learning_rate=0.01", "Standardizer"):
        assert part in text
    facts = flatgrad("inspect linear.zip --json").json
    assert (facts["n_params"], facts["blocks"][0]["state"], facts["inputs"]) == (3, [0, 6], {"input": [2]})


def test_inspect_describes_a_file_that_cannot_be_loaded(flatgrad, linear):
    with zipfile.ZipFile("linear.zip") as old, zipfile.ZipFile("custom.zip", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"org.deeplearning4j.nn.conf.layers.OutputLayer", b"my.Layer"))
    assert "not supported" in flatgrad("inspect custom.zip").out
    assert "my.Layer" in flatgrad("predict custom.zip x.bin", code=1).err


def test_a_file_that_is_no_model_is_named(flatgrad, linear):
    assert "ND4J array" in flatgrad("inspect x.bin", code=1).err


def test_verify_passes_on_equal_outputs_in_any_format(flatgrad, linear):
    np.save("x.npy", X)
    Path("y.csv").write_text("0.5\n-1.5\n")
    assert "Largest error: 0 " in flatgrad("verify linear.zip --input x.bin --expected y.bin").out
    assert flatgrad("verify linear.zip --input x.npy --expected y.csv --json").json["matches"]


@pytest.mark.parametrize(("wrong", "shown"), [(-1.25, "0.25 at [1, 0]"), (np.nan, "not finite at [1, 0]")])
def test_verify_fails_and_shows_the_largest_error(flatgrad, linear, wrong, shown):
    np.save("y.npy", [[0.5], [wrong]])
    assert shown in flatgrad("verify linear.zip --input x.bin --expected y.npy", code=1).out


def test_verify_tells_when_the_input_was_normalized_already(flatgrad, linear):
    np.save("scaled.npy", (X - [1, 0]) / [2, 1])
    line = "verify linear.zip --input scaled.npy --expected y.bin"
    assert "match with --no-normalize" in flatgrad(line, code=1).err
    flatgrad(f"{line} --no-normalize")


def test_verify_does_not_broadcast(flatgrad, linear):
    assert "--expected has shape (2, 2)" in flatgrad("verify linear.zip --input x.bin --expected x.bin", code=1).err


def test_export_builds_the_normalizer_in(flatgrad, linear):
    assert flatgrad("export linear.zip").out == "Wrote linear.onnx, with the normalizer built in\n"
    session = onnxruntime.InferenceSession("linear.onnx")
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: X})[0], Y)


def test_export_lists_the_features_of_a_table(flatgrad, homes):
    flatgrad("train homes.csv --target kind --ignore price --epochs 1")
    assert flatgrad("export model.zip -o m.onnx --json").json["features"] == ["area", "city is Oslo", "city is Rome"]


@needs_shared
@pytest.mark.parametrize("case", ["mlp-moon", "lstm-control-charts", "rnn-graph-beta6"])
def test_verify_accepts_what_java_recorded(flatgrad, case):
    with np.load(SHARED / "recordings" / case / "expected.npz") as recorded:
        fg.write_array(recorded["predict_x"], "x.bin")
        fg.write_array(recorded["predict_y"], "y.bin")
    assert flatgrad(f"verify {SHARED}/recordings/{case}/model.zip --input x.bin --expected y.bin --json").json[
        "matches"
    ]

"""Every output reaches CSV, JSON and npz, whatever it is called, and no wrong one does."""

import numpy as np
import pytest

import flatgrad as fg
from tests.formats.dl4j.support import as_from_java, saved


def save_graph(values):
    """Each output gives its `values` for any input."""
    vertices = {name: (fg.Output(len(own), "identity", "mse"), "x") for name, own in values.items()}
    net = fg.ComputationGraph({"x": (1,)}, vertices, list(values), weight_init="zero")
    for name, own in values.items():
        net.param_table[f"{name}_b"] = [own]
    fg.save(net, "model.zip")
    np.save("x.npy", np.ones((1, 1)))


def test_outputs_keep_their_names_and_values(flatgrad):
    values = {"y": [1, 2], "y_1": [3], "file": [4], "allow_pickle": [5], "a/b": [6], "=SUM(A1)": [7]}
    save_graph(values)
    names = ["y_0", "y_1 (2)", "y_1", "file", "allow_pickle", "a/b", "=SUM(A1)"]
    header, row = flatgrad("predict model.zip x.npy").rows
    assert (header, list(map(float, row))) == ([*names[:-1], "'=SUM(A1)"], [1, 2, 3, 4, 5, 6, 7])
    assert flatgrad("predict model.zip x.npy --json").json == [dict(zip(names, range(1, 8), strict=True))]
    flatgrad("predict model.zip x.npy -o out.npz")
    with np.load("out.npz") as stored:
        assert {name: stored[name][0].tolist() for name in stored} == values


def test_classes_of_the_same_name_each_have_a_column(flatgrad):
    net = fg.MultiLayerNetwork([fg.Output(3)], (1,), weight_init="zero")
    net.param_table["0_b"] = np.log([[0.2, 0.3, 0.5]])
    net.metadata["class_names"] = ["crane", "maillot", "crane"]  # as in ImageNet
    fg.save(net, "model.zip")
    np.save("x.npy", np.ones((1, 1)))
    header, row = flatgrad("predict model.zip x.npy --probabilities").rows
    assert header == ["prediction", "p(crane)", "p(maillot)", "p(crane) (2)"]
    assert list(map(float, row[1:])) == pytest.approx([0.2, 0.3, 0.5])


def test_a_prediction_never_replaces_a_kept_column(flatgrad, write):
    write("old.csv", [["x", "y"], *([n, 1.5 * n] for n in range(40))])
    flatgrad("train old.csv --target y --layers none --epochs 1 -q")
    write("new.csv", [["x", "y", "predicted y"], [1, "true", "earlier"]])
    header, row = flatgrad("predict model.zip new.csv --keep y --keep 'predicted y'").rows
    assert (header, row[:2]) == (["y", "predicted y", "predicted y (2)"], ["true", "earlier"])


def test_a_file_that_hides_its_layout_predicts_only_once_that_is_given(flatgrad, tmp_path):
    net, x = fg.MultiLayerNetwork([fg.Conv1D(2, 3)], (4, None), seed=0), np.arange(20.0).reshape(1, 4, 5)
    (tmp_path / "model.zip").write_bytes(as_from_java(saved(net)))
    np.save("x.npy", x)
    assert "--conv1d-layout" in flatgrad("predict model.zip x.npy", code=1).err
    flatgrad("predict model.zip x.npy --conv1d-layout kernel_in_out -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), net.predict(x))


def test_the_name_of_a_keras_file_is_refused_before_the_data_is_read(flatgrad):
    assert "Keras cannot open" in flatgrad("train absent.csv -o model.keras", code=1).err


class Focal(fg.losses.LogitBinaryXENT):
    def term(self, a, y):
        return super().term(a, y) * (y - fg.expr.sigmoid(a)) ** 2


class Signed(fg.Sgd):
    def rule(self, grad, rate):
        return (rate * fg.expr.sign(grad),)


def test_the_commands_need_no_class_that_only_trains_and_still_know_logits(flatgrad, tmp_path):
    net = fg.MultiLayerNetwork([fg.Output(1, "identity", Focal())], (1,), updater=Signed())
    net.params, net.metadata["class_names"] = [1, 0], ["no", "yes"]
    (tmp_path / "model.zip").write_bytes(saved(net))
    np.savez("data.npz", x=[[0.25], [-0.25]], y=[1, 0])
    rows = flatgrad("predict model.zip data.npz --probabilities --json").json
    assert [row["prediction"] for row in rows] == ["yes", "no"]
    assert rows[0]["p(yes)"] == pytest.approx(1 / (1 + np.exp(-0.25)))
    assert flatgrad("evaluate model.zip data.npz --json").json["accuracy"] == 1
    assert "Signed(not supplied)" in flatgrad("inspect model.zip").out
    assert "user-defined" in flatgrad("train data.npz --resume model.zip -o new.zip --validation 0", code=1).err

"""The networks here return their input, so that every figure can be worked out by hand."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import flatgrad as fg

PROBABILITIES = np.array([[0.7, 0.2, 0.1], [0.4, 0.5, 0.1], [0.1, 0.8, 0.1], [0.2, 0.6, 0.2]])
CLASSES = np.array([0, 0, 1, 1])


def passing(shape, loss, **options):
    return fg.MultiLayerNetwork([fg.LossLayer("identity", loss)], shape, dtype="float64", **options)


@pytest.mark.parametrize("y", [CLASSES, np.eye(3)[CLASSES]], ids=["indices", "one-hot"])
def test_classes(y):
    net = passing(3, "mcxent")
    net.metadata["class_names"] = ["cat", "dog", "eel"]
    result = fg.evaluate(net, PROBABILITIES, y)
    assert_array_equal(result.confusion_matrix, [[1, 1, 0], [0, 2, 0], [0, 0, 0]])
    loss = -np.log([0.7, 0.4, 0.8, 0.6]).mean()
    expected = {"accuracy": 0.75, "precision": 5 / 6, "recall": 0.75, "f1": 11 / 15, "roc_auc": 1, "log_loss": loss}
    assert result.metrics == pytest.approx(expected)
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert plain["per_class"]["eel"] == {"precision": None, "recall": None, "f1": None, "support": 0}
    assert "dog 0.6667 1.0000 0.8000 2" in " ".join(str(result).split())


def test_the_names_that_a_model_holds_decide_what_a_squared_error_means():
    net = passing(3, "mse")
    net.metadata["table"] = {"targets": ["a", "b", "c"]}
    assert list(fg.evaluate(net, PROBABILITIES, PROBABILITIES).details) == ["a", "b", "c"]
    net.metadata = {"table": {"targets": ["pet"]}, "class_names": ["cat", "dog", "eel"]}
    assert fg.evaluate(net, PROBABILITIES, CLASSES).accuracy == 0.75
    assert list(fg.evaluate(net, PROBABILITIES, PROBABILITIES, task="regression").details) == ["0", "1", "2"]


def test_batches_and_weights():
    net = passing(3, "mcxent")
    batches = [(PROBABILITIES[:1], CLASSES[:1]), fg.Batch(PROBABILITIES[1:], CLASSES[1:])]
    assert fg.evaluate(net, iter(batches)) == fg.evaluate(net, PROBABILITIES, CLASSES)
    assert fg.evaluate(net, PROBABILITIES, CLASSES, sample_weight=[1, 3, 0.5, 0.5]).accuracy == pytest.approx(0.4)


@pytest.mark.parametrize(("loss", "outputs"), [("xent", [0.1, 0.6, 0.7, 0.9]), ("hinge", [-2, 0.1, 0.2, 3])])
def test_one_output_is_two_classes(loss, outputs):
    result = fg.evaluate(passing(1, loss), np.c_[outputs], CLASSES if loss == "xent" else 2 * CLASSES - 1)
    assert_array_equal(result.confusion_matrix, [[1, 1], [0, 2]])
    assert result.roc_auc == 1


def test_several_labels():
    result = fg.evaluate(passing(2, "xent"), [[0.9, 0.8], [0.2, 0.7]], [[1, 1], [0, 0]], names=["a", "b"])
    assert (result.task, result.accuracy, result.label_accuracy) == ("multilabel", 0.5, 0.75)
    assert result.details["b"]["precision"] == 0.5


def test_several_labels_with_a_hinge_loss_are_split_at_zero():
    result = fg.evaluate(passing(2, "hinge"), [[0.2, 3], [-0.2, 0.1]], [[1, 1], [-1, -1]], task="multilabel")
    assert (result.accuracy, result.label_accuracy) == (0.5, 0.75)
    assert result.details["0"]["recall"] == 1


@pytest.mark.parametrize("role", ["mask", "label_mask"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_masked_steps_do_not_count(role, channels_last):
    steps, mask = PROBABILITIES.reshape(2, 2, 3), np.array([[1, 0], [1, 1]])
    net = passing((None, 3) if channels_last else (3, None), "mcxent", channels_last=channels_last)
    result = fg.evaluate(net, steps if channels_last else steps.swapaxes(1, 2), CLASSES.reshape(2, 2), **{role: mask})
    assert (result.count, result.accuracy) == (3, 1)


def test_regression():
    result = fg.evaluate(passing(2, "mse"), [[1, 0], [2, 2], [6, 4]], [[1, 0], [2, 2], [3, 4]], names=["u", "v"])
    assert result.details["u"] == pytest.approx({"r2": -3.5, "rmse": 3**0.5, "mae": 1, "mse": 3})
    assert (result.r2, result.mse) == (-1.25, 1.5)
    assert fg.evaluate(passing(2, "mse"), [[1, 0]], [[1, 1]]).to_dict()["r2"] is None


def test_figures_are_in_the_units_of_the_labels():
    x, net = np.c_[[1.0, 2, 3]], passing(1, "mse")
    net.normalizer = fg.Standardizer().fit(x, 100 * x)
    assert fg.evaluate(net, x, 100 * x + 5, normalize=True).mae == pytest.approx(5, abs=1e-2)


def test_several_outputs():
    vertices = {"kind": (fg.LossLayer("identity", "mcxent"), "x"), "size": (fg.LossLayer(), "x")}
    net = fg.ComputationGraph({"x": 3}, vertices, ["kind", "size"], dtype="float64")
    results = fg.evaluate(net, PROBABILITIES, {"kind": CLASSES, "size": PROBABILITIES + 2}, names={"kind": "abc"})
    assert list(results["kind"].details) == ["a", "b", "c"]
    assert results["size"].mae == pytest.approx(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": None}, "needs labels"),
        ({"y": [0, 1, 2, 3]}, "from 0 to 2"),
        ({"names": ["a", "b"]}, "3 different class names"),
        ({"task": "guess"}, "Unknown task"),
        ({"label_mask": np.zeros(4)}, "nothing to evaluate"),
        ({"x": [], "y": None}, "nothing to evaluate"),
    ],
)
def test_mistakes_are_explained(arguments, message):
    with pytest.raises(fg.FlatgradError, match=message):
        fg.evaluate(passing(3, "mcxent"), **{"x": PROBABILITIES, "y": CLASSES} | arguments)

"""Mistakes in the arrays that a network is given, or in how its outputs suit them."""

import numpy as np
import pytest

import flatgrad as fg


@pytest.mark.parametrize("settings", [{}, {"activation": "softmax", "loss": "mse"}, {"loss": "logit_cross_entropy"}])
def test_one_output_with_the_defaults_for_classes_is_refused(settings):
    net = fg.MultiLayerNetwork([fg.Output(1, **settings)], (2,))
    with pytest.raises(fg.ConfigurationError, match="has one unit"):
        net.fit(np.eye(2), [0, 1])


def test_a_single_example_needs_a_batch_axis():
    with pytest.raises(fg.ShapeError, match=r"x\[None\]"):
        fg.MultiLayerNetwork([fg.Output(2)], (3,)).predict([1, 2, 3])


@pytest.mark.parametrize("loss", ["mse", "huber"])
def test_class_weights_leave_a_regression_output_alone(loss):
    vertices = {"kind": (fg.Output(2), "x"), "size": (fg.Output(1, "identity", loss), "x")}
    plain, weighted = (fg.ComputationGraph({"x": 2}, vertices, ["kind", "size"], seed=0) for _ in range(2))
    x, y = np.eye(2), {"kind": [0, 1], "size": [0.25, 3]}
    plain.fit(x, y)
    weighted.fit(x, y, class_weight=[1, 5])
    np.testing.assert_array_equal(weighted.param_table["size_W"], plain.param_table["size_W"])
    assert (weighted.param_table["kind_W"] != plain.param_table["kind_W"]).any()


@pytest.mark.parametrize("weights", ["balanced", [1, 2]], ids=str)
def test_class_weights_that_cannot_apply(weights):
    net = fg.MultiLayerNetwork([fg.Output(1, "identity", "mse")], (2,))
    with pytest.raises(fg.DataError, match="are quantities"):
        net.fit(np.eye(2), [0.25, 3], class_weight=weights)


@pytest.mark.parametrize("argument", ["sample_weight", "class_weight"])
def test_negative_weights_are_refused(argument):
    net = fg.MultiLayerNetwork([fg.Output(2)], (2,))
    with pytest.raises(fg.DataError, match=f"{argument} must not be negative, but row 1 is -0.5"):
        net.fit(np.eye(2), [0, 1], **{argument: [0, -0.5]})
    assert net.iteration == 0


def test_descriptions_in_the_wrong_container():
    with pytest.raises(fg.ConfigurationError, match="must be a list"):
        fg.MultiLayerNetwork(fg.Output(2), 3)
    with pytest.raises(fg.ConfigurationError, match="must be dicts"):
        fg.ComputationGraph(["x"], {"out": (fg.Output(2), "x")}, ["out"])

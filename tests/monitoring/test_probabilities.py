"""What is called a probability is one, also where a network returns logits or margins."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import flatgrad as fg
from flatgrad.data.predictions import ClassScores, class_columns
from flatgrad.sklearn import FlatClassifier

rng = np.random.default_rng(0)
Z, CLASSES = 3 * rng.normal(size=(40, 3)), np.arange(40) % 3
BINARY = np.c_[expit(-Z[:, 0]), expit(Z[:, 0])]


def judging(activation, loss, width):
    return fg.MultiLayerNetwork([fg.LossLayer(activation, loss)], (width,), dtype="float64")


def columns(net, z):
    reading = ClassScores.of(net.graph.wiring, net.graph.outputs[0])
    return class_columns("class", net.predict(z), None, reading, probabilities=True)


@pytest.mark.parametrize(
    ("activation", "loss", "width", "expected"),
    [
        ("identity", "logit_cross_entropy", 3, softmax(Z, 1)),
        ("log_softmax", None, 3, softmax(Z, 1)),
        ("identity", "logit_xent", 1, BINARY),
        ("sigmoid", "xent", 1, BINARY),
    ],
    ids=["logits", "logarithms", "logit", "sigmoid"],
)
def test_tables_and_figures_have_the_probabilities(activation, loss, width, expected):
    net, z, y = judging(activation, loss, width), Z[:, :width], CLASSES % expected.shape[1]
    found, result = columns(net, z), fg.evaluate(net, z, y)
    np.testing.assert_array_equal(found.pop("class"), expected.argmax(1))
    np.testing.assert_allclose(np.transpose([found[f"p({i})"] for i in range(len(found))]), expected, atol=1e-12)
    assert result.log_loss == pytest.approx(log_loss(y, expected))
    assert result.accuracy == (expected.argmax(1) == y).mean()


@pytest.mark.parametrize("loss", ["logit_xent", "multi_label"])
def test_several_labels_without_an_activation_are_yes_above_zero(loss):
    assert fg.evaluate(judging("identity", loss, 3), Z, Z > 0).accuracy == 1


def test_margins_are_not_called_probabilities():
    assert list(columns(judging("identity", "hinge", 3), Z)) == ["class", "score(0)", "score(1)", "score(2)"]


def test_sigmoids_that_choose_one_class_add_up_to_one():
    found = columns(judging("sigmoid", "mse", 3), Z)
    np.testing.assert_allclose(found["p(1)"], expit(Z[:, 1]) / expit(Z).sum(1))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("loss", ["logit_cross_entropy", "logit_xent"])
def test_a_classifier_with_a_loss_on_logits_is_the_one_with_the_plain_loss(loss):
    models = (
        FlatClassifier((4,), loss=name, max_iter=20, learning_rate_init=0.05, random_state=0).fit(Z, Z.argmax(1))
        for name in (loss, loss.removeprefix("logit_"))
    )
    np.testing.assert_allclose(*(model.predict_proba(Z) for model in models), atol=1e-4)

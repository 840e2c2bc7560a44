"""Sums over parts of the data give scikit-learn's figures for the whole."""

import json

import numpy as np
import pytest
from sklearn import metrics

from flatgrad.errors import ConfigurationError
from flatgrad.metrics.accumulators import accumulated
from flatgrad.metrics.cases import Cases


@pytest.fixture(params=["plain", "weighted"])
def weights(request):
    return np.ones(60) if request.param == "plain" else np.random.default_rng(1).uniform(0.1, 2, 60)


def evaluated(task, labels, outputs, weights):
    a, b, c = (
        accumulated(task, Cases(labels[part], outputs[part], weights[part]), 0.5)
        for part in (slice(1), slice(1, 25), slice(25, None))
    )
    result = (a + b + c).evaluation(None)
    assert json.loads(json.dumps(result.to_dict()))["count"] == 60
    return result


@pytest.mark.parametrize("width", [1, 4])
def test_classification(weights, width):
    rng = np.random.default_rng(0)
    true, outputs = rng.integers(max(width, 2), size=60), rng.random((60, width))
    labels, predicted = (true[:, None], outputs[:, 0] > 0.5) if width == 1 else (np.eye(4)[true], outputs.argmax(1))
    result = evaluated("classification", labels, outputs, weights)
    np.testing.assert_allclose(
        result.confusion_matrix, metrics.confusion_matrix(true, predicted, sample_weight=weights)
    )
    assert result.f1 == pytest.approx(metrics.f1_score(true, predicted, average="macro", sample_weight=weights))


def test_multilabel(weights):
    rng = np.random.default_rng(0)
    labels, outputs = rng.integers(2, size=(60, 3)), rng.random((60, 3))
    result, given = evaluated("multilabel", labels, outputs, weights), (labels, outputs > 0.5)
    assert result.accuracy == pytest.approx(metrics.accuracy_score(*given, sample_weight=weights))
    assert result.label_accuracy == pytest.approx(1 - metrics.hamming_loss(*given, sample_weight=weights))
    expected = metrics.precision_recall_fscore_support(*given, average="macro", sample_weight=weights)
    assert (result.precision, result.recall, result.f1) == pytest.approx(expected[:3])


def test_the_names_of_labels_are_checked():
    total = accumulated("multilabel", Cases(np.eye(2), np.eye(2), np.ones(2)), 0.5)
    assert list(total.evaluation(np.array(["a", "b"])).details) == ["a", "b"]
    for names in (["a"], ["a", "a"]):
        with pytest.raises(ConfigurationError, match="2 different label names"):
            total.evaluation(names)


def test_regression_with_a_large_offset(weights):
    rng = np.random.default_rng(0)
    labels = 1e8 + rng.normal(size=(60, 2))
    outputs = labels + rng.normal(0, 0.3, (60, 2))
    result = evaluated("regression", labels, outputs, weights)
    for name, function in {
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    }.items():
        assert result.metrics[name] == pytest.approx(function(labels, outputs, sample_weight=weights))

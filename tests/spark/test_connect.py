"""Spark Connect, which has DataFrames but no RDDs, broadcasts or SparkContext."""

import os
import uuid

import numpy as np
import pytest
from sklearn import metrics

import flatgrad as fg
from tests.spark.support import X, Y, classifier

pytest.importorskip("pyspark", reason="PySpark is not installed")
pytest.importorskip("torch", reason="PyTorch is not installed")

from flatgrad.spark import GradientSharing, ParameterAveraging, evaluate, predict
from flatgrad.spark.cluster import _default_parallelism

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("spark")]


@pytest.fixture(scope="module")
def frame(remote, make_frame):
    return make_frame(remote, features=X, label=Y)


def test_predict_and_evaluate(frame):
    net = classifier()
    result, expected = predict(net, frame), net.predict(X)
    confusion_matrix = evaluate(net, frame).confusion_matrix
    np.testing.assert_array_equal(confusion_matrix, metrics.confusion_matrix(Y, expected.argmax(1)))
    net.params[:] = 0
    np.testing.assert_allclose([row.prediction for row in result.collect()], expected, rtol=1e-12)


def test_gradient_sharing_equals_one_machine_and_reads_its_data_once(frame, tmp_path):
    def noted(tables):
        open(os.path.join(tmp_path, uuid.uuid4().hex), "x").close()
        yield from tables

    net, alone = classifier(fg.Adam(0.01)), classifier(fg.Adam(0.01))
    watched = frame.coalesce(1).mapInArrow(noted, frame.schema)
    history = GradientSharing(batch_size=10).fit(net, watched, shuffle=False, validation_data=frame)
    expected = alone.fit(X, Y, batch_size=20, shuffle=False, validation_data=(X, Y))
    np.testing.assert_allclose(net.params, alone.params, rtol=1e-10)
    np.testing.assert_allclose(history.validation_scores, expected.validation_scores, rtol=1e-10)
    assert len(list(tmp_path.iterdir())) == 1


def test_the_cores_are_found_without_a_context(remote):
    assert _default_parallelism(remote) == 2


def test_averaging_says_that_it_cannot_work(frame):
    with pytest.raises(fg.UnsupportedError, match=r"Spark Connect.*Use GradientSharing"):
        ParameterAveraging().fit(classifier(), frame)

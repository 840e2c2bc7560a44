import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import flatgrad as fg

pytest.importorskip("pyspark", reason="PySpark is not installed")

from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler

from flatgrad.spark import NetworkEstimator, NetworkModel, evaluate, predict

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("spark")]

X = np.random.default_rng(0).normal(size=(80, 2))
Y = (X[:, 0] > X[:, 1]).astype(float)


def single_layer(*arguments, **settings):
    return fg.MultiLayerNetwork([fg.Output(*arguments, **settings)], (2,), seed=0)


def test_predict_adds_a_column_from_the_network_as_it_was(make_frame):
    net, frame = single_layer(3), make_frame(id=np.arange(80), features=X)
    result, expected = predict(net, frame), net.predict(X)
    net.params[:] = 0
    assert result.columns == ["id", "features", "prediction"]
    rows = result.collect()
    assert [row.id for row in rows] == list(range(80))
    np.testing.assert_allclose([row.prediction for row in rows], expected, rtol=1e-6)
    with pytest.raises(fg.ConfigurationError, match="already has a column"):
        predict(net, result)


def test_a_model_that_was_trained_through_its_normalizer_goes_on_applying_it(make_frame):
    net, raw = single_layer(2), X * 100 + 900
    net.normalizer, frame = fg.Standardizer().fit(raw), make_frame(features=raw, label=Y)
    net = NetworkEstimator(net, normalize=True, workers=1).fit(frame).network
    expected = net.predict((raw - raw.mean(0)) / raw.std(0), normalize=False)
    np.testing.assert_allclose([row.prediction for row in predict(net, frame).collect()], expected, atol=1e-5)
    assert evaluate(net, frame).accuracy == (expected.argmax(1) == Y).mean()
    assert [row.prediction for row in NetworkModel(net).transform(frame).collect()] == expected.argmax(1).tolist()


def test_evaluate_gives_the_figures_of_the_whole(spark, make_frame):
    net = single_layer(2)
    net.metadata["class_names"] = ["below", "above"]
    result = evaluate(net, make_frame(features=X, label=Y))
    np.testing.assert_array_equal(result.confusion_matrix, metrics.confusion_matrix(Y, net.predict(X).argmax(1)))
    assert list(result.details) == ["below", "above"]

    net = single_layer(1, activation="identity", loss="mse")
    result = evaluate(net, spark.sparkContext.parallelize([(X[:7], Y[:7]), (X[7:], Y[7:])], 3))
    assert result.r2 == pytest.approx(metrics.r2_score(Y, net.predict(X)), rel=1e-5)
    with pytest.raises(fg.DataError, match="nothing to evaluate"):
        evaluate(net, spark.sparkContext.parallelize([], 1))


def test_a_pipeline_trains_saves_and_loads(make_frame, tmp_path):
    net, frame = single_layer(2), make_frame(a=X[:, 0], b=X[:, 1], truth=Y)
    before = net.params.copy()
    estimator = NetworkEstimator(net, labelCol="truth", predictionCol="guess", batchSize=4, workers=2, epochs=2)
    estimator.save(str(tmp_path / "estimator"))
    estimator = NetworkEstimator.load(str(tmp_path / "estimator"))
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), estimator])
    model = pipeline.fit(frame, {estimator.learningRate: 0.5})
    np.testing.assert_array_equal(estimator.network.params, before)
    trained = model.stages[-1].network
    assert trained.iteration == 20

    model.save(str(tmp_path / "model"))
    result = PipelineModel.load(str(tmp_path / "model")).transform(frame)
    assert result.columns == [*frame.columns, "features", "rawPrediction", "probability", "guess"]
    np.testing.assert_allclose([row.probability for row in result.collect()], trained.predict(X), rtol=1e-6)
    judge = MulticlassClassificationEvaluator(labelCol="truth", predictionCol="guess", metricName="accuracy")
    assert judge.evaluate(result) > 0.9
    with pytest.raises(fg.ConfigurationError, match="not a NetworkModel"):
        NetworkModel.load(str(tmp_path / "estimator"))


def test_models_with_one_output_value(make_frame):
    binary = single_layer(1, activation="sigmoid", loss="xent")
    regressor = single_layer(1, activation="identity", loss="mse")
    stages = [NetworkModel(binary, rawPredictionCol=""), NetworkModel(regressor, predictionCol="number")]
    rows = PipelineModel(stages).transform(make_frame(features=X)).collect()
    assert list(rows[0].asDict()) == ["features", "probability", "prediction", "number"]
    np.testing.assert_array_equal([row.prediction for row in rows], binary.predict(X)[:, 0] > 0.5)
    np.testing.assert_allclose([row.probability[1] for row in rows], binary.predict(X)[:, 0], rtol=1e-6)
    np.testing.assert_allclose([row.number for row in rows], regressor.predict(X)[:, 0], rtol=1e-6)


def test_logits_become_probabilities_and_margins_do_not(make_frame):
    nets = {
        loss: single_layer(n, loss=loss) for loss, n in (("logit_cross_entropy", 3), ("logit_xent", 1), ("hinge", 3))
    }
    stages = [
        NetworkModel(net, rawPredictionCol="", predictionCol="", probabilityCol=loss) for loss, net in nets.items()
    ]
    rows = PipelineModel(stages).transform(make_frame(features=X)).collect()
    assert "hinge" not in rows[0].asDict()
    logits, logit = nets["logit_cross_entropy"].predict(X), nets["logit_xent"].predict(X)
    np.testing.assert_allclose([row.logit_cross_entropy.toArray() for row in rows], softmax(logits, 1), rtol=1e-5)
    np.testing.assert_allclose([row.logit_xent.toArray() for row in rows], expit(logit * [-1, 1]), rtol=1e-5)


def test_an_unknown_param_is_named():
    with pytest.raises(fg.ConfigurationError, match=r"no param 'batch_size'.*batchSize"):
        NetworkEstimator(single_layer(2), batch_size=8)

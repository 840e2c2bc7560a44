"""A network as a stage of a `pyspark.ml` Pipeline."""

import io
import json
import posixpath
from typing import Any, Self

from pyspark.ml import Estimator, Model
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Param, Params, TypeConverters, shared
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLReader, MLWritable
from pyspark.sql import Column, DataFrame, functions

from flatgrad.data.predictions import ClassScores
from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.metrics.results import Classification
from flatgrad.monitoring.evaluation import task_of
from flatgrad.network.network import Network
from flatgrad.spark.cluster import context_of
from flatgrad.spark.columns import column_named
from flatgrad.spark.inference import predict
from flatgrad.spark.strategies import chosen_training


def _param(name: str, doc: str, converter: Any) -> Param:
    return Param(Params._dummy(), name, doc, converter)


class _PipelineStage(
    shared.HasFeaturesCol,
    shared.HasPredictionCol,
    shared.HasProbabilityCol,
    shared.HasRawPredictionCol,
    MLReadable,
    MLWritable,
):
    """A stage with a network, which is saved as a model file beside the stage's params."""

    normalize = _param("normalize", "whether to apply the normalizer, by default as trained", TypeConverters.toBoolean)

    def __init__(self, network: Network, **params: Any) -> None:
        super().__init__()
        if not isinstance(network, Network):
            raise ConfigurationError(f"network must be a flatgrad network, but is {type(network).__name__}.")
        if len(network.graph.inputs) > 1 or len(network.graph.outputs) > 1:
            raise UnsupportedError(
                "A Pipeline stage has one input and one output. For other graphs, call fit and predict."
            )
        self.network = network
        self.setParams(**params)

    def setParams(self, **params: Any) -> Self:
        if unknown := [name for name in params if not self.hasParam(name)]:
            known = ", ".join(param.name for param in self.params)
            raise ConfigurationError(f"{type(self).__name__} has no param {unknown[0]!r}. It has: {known}.")
        return self._set(**params)

    def _value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def write(self) -> "_StageWriter":
        return _StageWriter(self)

    @classmethod
    def read(cls) -> "_StageReader":
        return _StageReader(cls)


class NetworkEstimator(_PipelineStage, shared.HasLabelCol, shared.HasWeightCol, Estimator):
    """Trains a copy of `network`, and returns it in a `NetworkModel`.

    Its params are featuresCol, labelCol, weightCol, epochs, strategy, workers, batchSize, averagingFrequency, weighted,
    threshold, shuffle, learningRate and normalize, and the model's output columns. The strategy is "averaging" for
    `ParameterAveraging`, or "sharing" for `GradientSharing`.
    """

    epochs = _param("epochs", "passes over the data", TypeConverters.toInt)
    strategy = _param("strategy", "'averaging' or, as with a threshold, 'sharing'", TypeConverters.toString)
    threshold = _param("threshold", "where the encoding of sparse updates starts", TypeConverters.toFloat)
    workers = _param("workers", "tasks side by side; by default, all that can run at once", TypeConverters.toInt)
    batchSize = _param("batchSize", "rows in one worker's batch", TypeConverters.toInt)
    averagingFrequency = _param("averagingFrequency", "batches per worker and round", TypeConverters.toInt)
    weighted = _param("weighted", "whether to weight workers by their examples", TypeConverters.toBoolean)
    shuffle = _param("shuffle", "whether to shuffle the rows", TypeConverters.toBoolean)
    learningRate = _param("learningRate", "replaces the network's learning rates", TypeConverters.toFloat)

    def __init__(self, network: Network, **params: Any) -> None:
        super().__init__(network, **params)
        self._setDefault(epochs=1, batchSize=32, weighted=True, shuffle=True)

    def _fit(self, dataset: DataFrame) -> "NetworkModel":
        net, value = self.network.copy(), self._value
        if value("learningRate") is not None:
            net.set_learning_rate(value("learningRate"))
        strategy, workers, batch_size = value("strategy"), value("workers"), value("batchSize")
        frequency, threshold = value("averagingFrequency"), value("threshold")
        chosen_training(strategy, workers, batch_size, frequency, threshold, weighted=value("weighted")).fit(
            net,
            dataset,
            value("epochs"),
            features_col=value("featuresCol"),
            label_col=value("labelCol"),
            weight_col=value("weightCol"),
            shuffle=value("shuffle"),
            normalize=value("normalize"),
        )
        return self._copyValues(NetworkModel(net))


class NetworkModel(_PipelineStage, Model):
    """Adds the predictions of `network` in the columns that Spark's evaluators read.

    A classifier adds the class index as `predictionCol`, a vector with a score per class as `rawPredictionCol`, and
    unless its scores are mere margins, their probabilities as `probabilityCol`. Any other network adds its output as
    `predictionCol`: a number, or else a vector. A column whose name is set to "" is left out.
    """

    def _transform(self, dataset: DataFrame) -> DataFrame:
        temporary = f"{self.uid}_output"
        wanted = {self._value(param): column for param, column in self._columns(column_named(temporary)).items()}
        wanted.pop("", None)
        if taken := [name for name in wanted if name in dataset.columns]:
            raise ConfigurationError(f"The DataFrame already has a column {taken[0]!r}. Choose another output name.")
        options = {"features_col": self._value("featuresCol"), "normalize": self._value("normalize")}
        return predict(self.network, dataset, output_col=temporary, **options).withColumns(wanted).drop(temporary)

    def _columns(self, output: Column) -> dict[str, Column]:
        net, (name,) = self.network, self.network.graph.outputs
        shape = net.shape_of(name)
        if len(shape) > 1 or name not in net.graph.heads or task_of(net, name) != Classification.task:
            return {"predictionCol": output[0].cast("double") if shape == (1,) else array_to_vector(output)}
        reading = ClassScores.of(net.graph.wiring, name)
        if shape == (1,):
            middle = 0.0 if reading.link == "sigmoid" else reading.threshold
            output = functions.array(2 * middle - output[0], output[0])
        best = functions.call_function("array_position", output, functions.array_max(output)) - 1
        columns = {"rawPredictionCol": array_to_vector(output), "predictionCol": best.cast("double")}
        if reading.link:
            columns["probabilityCol"] = array_to_vector(_probabilities(output, reading.link))
        return dict(sorted(columns.items(), reverse=True))


def _probabilities(scores: Column, link: str) -> Column:
    """`ClassScores.per_class`, for an array with a score per class."""

    def sigmoid(score: Column) -> Column:
        return 1 / (1 + functions.exp(-score))

    if link == "softmax":  # an aggregate over nothing names the peak, which would otherwise be found for each class
        shares = functions.aggregate(
            functions.slice(scores, 1, 0),
            functions.array_max(scores).cast("double"),
            lambda peak, _: peak,
            lambda peak: functions.transform(scores, lambda score: functions.exp(score - peak)),
        )
    else:
        shares = functions.transform(scores, sigmoid if link == "sigmoid" else lambda p: p + 1e-300)
    return functions.aggregate(
        shares, functions.lit(0.0), lambda a, b: a + b, lambda total: functions.transform(shares, lambda p: p / total)
    )


class _StageWriter(DefaultParamsWriter):
    """The model file goes into a Parquet cell, so that every file system that Spark knows will do."""

    def saveImpl(self, path: str) -> None:
        from flatgrad.formats.dl4j import save

        file = io.BytesIO()
        save(self.instance.network, file)
        super().saveImpl(path)
        cell = [(file.getvalue(),)]
        if context := context_of(self.sparkSession):
            cell = context.parallelize(cell, 1)  # or else the file would be part of the query's plan
        self.sparkSession.createDataFrame(cell, "model binary").write.parquet(posixpath.join(path, "network"))


class _StageReader(MLReader):
    def __init__(self, stage_class: type[_PipelineStage]) -> None:
        super().__init__()
        self._stage_class = stage_class

    def load(self, path: str) -> _PipelineStage:
        from flatgrad.formats.dl4j import load

        metadata = json.loads(self.sparkSession.read.text(posixpath.join(path, "metadata")).first().value)
        if not metadata["class"].endswith("." + self._stage_class.__name__):
            raise ConfigurationError(f"{path} holds a {metadata['class']}, not a {self._stage_class.__name__}.")
        row = self.sparkSession.read.parquet(posixpath.join(path, "network")).first()
        stage = self._stage_class(load(io.BytesIO(row.model)))
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage

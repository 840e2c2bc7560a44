"""Training, prediction and evaluation on Apache Spark. Needs the extra `spark`."""

from flatgrad.errors import import_extra

import_extra("pyspark", "spark")
import_extra("pyarrow", "spark")

from flatgrad.spark.averaging import ParameterAveraging  # noqa: E402
from flatgrad.spark.inference import evaluate, predict  # noqa: E402
from flatgrad.spark.ml import NetworkEstimator, NetworkModel  # noqa: E402

__all__ = ["NetworkEstimator", "NetworkModel", "ParameterAveraging", "evaluate", "predict"]

"""Estimators for raw data frames. They train the model that `flatgrad train` does."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from flatgrad.auto.options import TableModelOptions, TrainingOptions
from flatgrad.core.checks import check_count
from flatgrad.data.columns import column_names
from flatgrad.data.task import Task
from flatgrad.errors import DataError, ShapeError
from flatgrad.sklearn.rows import read_weights
from flatgrad.tables.ensemble.run import FINDINGS, train_table_model
from flatgrad.tables.reading.frames import as_polars
from flatgrad.tables.reading.intervals import half_widths
from flatgrad.tables.reading.options import Roles
from flatgrad.tables.reading.predicting import table_outputs
from flatgrad.tables.reading.schema_inference import infer_schema
from flatgrad.tables.reading.table import Table

_TARGET, _WEIGHT = "the target", "the row's weight"


@dataclass(repr=False, eq=False, kw_only=True)
class _TableEstimator(BaseEstimator):
    """The arguments that both take. Columns are given by name.

    Args:
        time_limit: The most seconds to train for. Without one, the result follows from `random_state` alone.
        categorical, numeric, ignore: Columns to take as categories, to take as numbers, and to leave out.
        split_by_time: Validate on the latest rows by this column, and then train on all.
        split_by_group: Keep the rows that agree in this column in one fold. It is no feature.
        threads: How many members train side by side; by default one for each core.

    Attributes:
        network_: The model, for `flatgrad.save`, `predict_table` and the commands.
        validation_: Out-of-fold figures.
        feature_importances_: For each column, how much shuffling it raises the loss, over a constant guess's loss.
    """

    time_limit: float | None = None
    categorical: Sequence[str] | None = None
    numeric: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    split_by_time: str | None = None
    split_by_group: str | None = None
    random_state: int | None = 0
    threads: int | None = None
    verbose: bool = False

    def _fit(self, x: Any, targets: dict[str, Any], sample_weight: Any, names: Any, **options: Any) -> Self:
        started, frame = time.monotonic(), as_polars(self._named(x)).lazy().collect()
        if {len(values) for values in targets.values()} != {len(frame)}:
            raise ShapeError(f"X has {len(frame)} rows, but y has {len(next(iter(targets.values())))}.")
        self.n_features_in_ = frame.width
        if column_names(x):
            self.feature_names_in_ = np.array(frame.columns, object)
        targets = {f"{name} (target)" if name in frame.columns else name: values for name, values in targets.items()}
        extra = {} if sample_weight is None else {_WEIGHT: read_weights(sample_weight, np.empty((len(frame), 0)))}
        table = Table(frame.with_columns(pl.Series(name, v) for name, v in (targets | extra).items()), title="X")
        typed = (
            [str(name) for name, kind in getattr(x, "dtypes", {}).items() if kind == "category"]
            if hasattr(x, "iloc")
            else []
        )
        listed = [
            [given] if isinstance(given, str) else list(given or ())
            for given in (self.ignore, self.categorical, self.numeric)
        ]
        roles = Roles(
            targets=list(targets),
            ignore=[*listed[0], *extra, *filter(None, [self.split_by_group])],
            categorical=[*listed[1], *(name for name in typed if name not in listed[2]), *(targets if names else ())],
            numeric=listed[2],
        )
        metadata = infer_schema(table, roles, Task.CLASSIFICATION if names else Task.REGRESSION).compact.to_metadata()
        metadata |= {"class_names": [str(number) for number in range(len(names))]} if names else {}
        own = {
            "time_limit": self.time_limit,
            "split_by_time": self.split_by_time,
            "split_by_group": self.split_by_group,
        }
        wishes = TableModelOptions(weight=next(iter(extra), None), **own, **options)  # type: ignore[arg-type]
        seed = (
            np.random.randint(2**31) if self.random_state is None else check_count("random_state", self.random_state, 0)
        )
        placement = {"seed": seed, "threads": self.threads, "device": "cpu", "precision": None}
        plan = TrainingOptions(quiet=not self.verbose)
        self.network_, summary = train_table_model(table, metadata, wishes, plan, placement, started=started)
        self.validation_, importance = summary["validation"], summary["importance"] or {}
        self.feature_importances_ = np.array([importance.get(name.strip(), 0.0) for name in frame.columns])
        if names:
            self.network_.metadata["class_names"] = names
            if recall := self.network_.metadata[FINDINGS].get("recall"):
                self.network_.metadata[FINDINGS]["recall"] = dict(zip(names, recall.values(), strict=True))
        return self

    def _named(self, x: Any) -> Any:
        """An array's columns get the names that the frame had in `fit`, or else numbers."""
        if (
            column_names(x)
            or isinstance(x, Mapping | pl.LazyFrame)
            or (isinstance(x, list) and x and isinstance(x[0], Mapping))
        ):
            return x
        array = check_array(x, dtype=None, ensure_all_finite=False)
        names = getattr(self, "feature_names_in_", [f"x{number}" for number in range(array.shape[1])])
        if array.shape[1] != (wanted := getattr(self, "n_features_in_", array.shape[1])):
            raise ShapeError(
                f"X has {array.shape[1]} features, but {type(self).__name__} is expecting {wanted} features as input."
            )
        return dict(zip(names, array.T.tolist() if array.dtype == object else array.T, strict=True))

    def _forget(self) -> None:
        for name in ("feature_names_in_", "n_features_in_"):
            self.__dict__.pop(name, None)

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self, "network_")
        return table_outputs(self.network_, self._named(x)).astype(np.float64)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags


@dataclass(repr=False, eq=False, kw_only=True)
class TableClassifier(ClassifierMixin, _TableEstimator):
    """Classifies the rows of a pandas or Polars frame with numbers, categories, dates, text and gaps.

    It also takes `time_limit`, `categorical`, `numeric`, `ignore`, `split_by_time`, `split_by_group`, `random_state`,
    `threads` and `verbose`.

    Args:
        class_weight: "balanced", or a weight by label. Probabilities are then calibrated for the weighted rows.
    """

    class_weight: Mapping[Any, float] | str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._forget()
        labels = column_or_1d(y, warn=True)
        if labels.dtype == object and (
            absent := [i for i, label in enumerate(labels) if not isinstance(label, str | int)]
        ):
            raise DataError(f"y must have a label in every row, but row {absent[0]} has {labels[absent[0]]!r}.")
        labels = np.array(labels.tolist()) if labels.dtype == object and not isinstance(labels[0], str) else labels
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise DataError(f"y has only one class, {self.classes_[0]!r}, so there is nothing to learn.")
        wishes: Any = self.class_weight and [self.class_weight]
        if isinstance(self.class_weight, Mapping):
            if unknown := set(self.class_weight) - set(self.classes_.tolist()):
                raise DataError(f"class_weight names {unknown}, but the classes are {self.classes_.tolist()}.")
            wishes = [f"{code}={self.class_weight.get(label, 1)}" for code, label in enumerate(self.classes_.tolist())]
        target = {str(getattr(y, "name", None) or _TARGET): codes}
        return self._fit(X, target, sample_weight, list(map(str, self.classes_)), class_weight=wishes or None)

    def predict_proba(self, X: Any) -> np.ndarray:
        """A calibrated probability for each of `classes_`."""
        outputs = self._outputs(X)
        return outputs / outputs.sum(1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self._outputs(X).argmax(1)
        return self.classes_[likeliest]


@dataclass(repr=False, eq=False, kw_only=True)
class TableRegressor(RegressorMixin, _TableEstimator):
    """Predicts one number or several for the rows of a frame. It takes the arguments of `TableClassifier`.

    Args:
        loss: "mse", "huber", "quantile:0.9" with any level, or "tweedie:1.5" with any power between 1 and 2.
    """

    loss: str = "mse"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._forget()
        values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        columns = values.reshape(len(values), -1).T
        lone = [str(getattr(y, "name", None) or _TARGET)] * (len(columns) == 1)
        names = column_names(y) or lone or [f"{_TARGET} {number}" for number in range(len(columns))]
        return self._fit(X, dict(zip(names, columns, strict=True)), sample_weight, None, loss=self.loss)

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """For each row, and each of several targets, the two ends between which that share of new rows falls."""
        predictions = self.predict(X)
        reach = half_widths(self.network_.metadata, coverage).squeeze()
        return np.stack([predictions - reach, predictions + reach], -1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

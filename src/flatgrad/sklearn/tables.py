"""Estimators for raw data frames. They train the model that `flatgrad train` does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from flatgrad.auto.options import TableModelOptions, TrainingOptions
from flatgrad.data.columns import column_names
from flatgrad.data.predictions import joined
from flatgrad.errors import ConfigurationError, DataError
from flatgrad.sklearn.rows import read_weights
from flatgrad.sklearn.table_inputs import checked_labels, chosen_columns, eval_pair, required, seed_from, with_names
from flatgrad.tables.answers.columns import explained, outputs_for
from flatgrad.tables.answers.findings import FINDINGS, ValidationFindings
from flatgrad.tables.answers.intervals import Intervals
from flatgrad.tables.answers.thresholds import THRESHOLD, class_scores
from flatgrad.tables.ensemble.frames import train_on_frame
from flatgrad.tables.reading.options import Roles
from flatgrad.tables.reading.predicting import table_features
from flatgrad.tables.reading.values import as_polars

_TARGET = "the target"
ColumnChoice = Sequence[str | int | bool] | str | int | None


@dataclass(repr=False, eq=False, kw_only=True)
class _TableEstimator(BaseEstimator):
    """The arguments that both take. Columns are given by name, by position from 0, or as a boolean mask.

    Args:
        time_limit: The most seconds to train for. Without one, the result follows from `random_state` alone.
        categorical, numeric, ignore: Columns to take as categories, to take as numbers, and to leave out.
        split_by_time: Validate on the latest rows by this column. By default, by a date with which the target drifts.
        split_by_group: Keep the rows that agree in this column in one fold. It is no feature.
        threads: How many members train side by side; by default one for each core.

    Attributes:
        network_: The model, for `flatgrad.save`, `predict_table` and the commands.
        validation_: Figures on held-out rows.
        split_by_time_: The column by which those rows are the latest, or None if they are not.
        feature_importances_: For each column, how much shuffling it raises the loss, over a constant guess's loss.
    """

    time_limit: float | None = None
    categorical: ColumnChoice = None
    numeric: ColumnChoice = None
    ignore: ColumnChoice = None
    split_by_time: str | int | None = None
    split_by_group: str | int | None = None
    random_state: int | np.random.RandomState | None = 0
    threads: int | None = None
    verbose: bool = False

    def _targets(self, y: Any) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def _fit(self, x: Any, y: Any, sample_weight: Any, eval_set: Any, names: list[str] | None, **options: Any) -> Self:
        for name in ("feature_names_in_", "n_features_in_"):
            self.__dict__.pop(name, None)
        frame = self._frame(x)
        self.n_features_in_ = frame.width
        if column_names(x):
            self.feature_names_in_ = np.array(frame.columns, object)
        ignore, categorical, numeric, by_time, by_group = (
            chosen_columns(name, getattr(self, name), frame.columns)
            for name in ("ignore", "categorical", "numeric", "split_by_time", "split_by_group")
        )
        typed = [str(name) for name, kind in x.dtypes.items() if kind == "category"] if hasattr(x, "iloc") else []
        categorical += [name for name in typed if name in frame.columns and name not in numeric]
        options |= {"split_by_time": next(iter(by_time), None), "split_by_group": next(iter(by_group), None)}
        pair = None if eval_set is None else eval_pair(eval_set)
        self.network_ = train_on_frame(
            (frame, self._targets(y)),
            None if sample_weight is None else read_weights(sample_weight, np.empty((len(frame), 0))),
            (self._frame(pair[0]), self._targets(pair[1])) if pair else None,
            names,
            Roles(ignore=ignore, categorical=categorical, numeric=numeric),
            TableModelOptions(self.time_limit, **options),
            TrainingOptions(seed=seed_from(self.random_state), quiet=not self.verbose),
            self.threads,
        )
        found = FINDINGS.of(self.network_) or ValidationFindings()
        self.validation_, self.split_by_time_ = found.figures or None, found.later_by
        self.feature_importances_ = np.array([found.importance.get(name.strip(), 0.0) for name in frame.columns])
        return self

    def _frame(self, x: Any) -> pl.DataFrame:
        return as_polars(with_names(x, self)).lazy().collect()

    def _per_chunk(self, x: Any, work: Any) -> np.ndarray:
        check_is_fitted(self, "network_")
        return np.concatenate(
            [work(part) for part in table_features(self.network_, with_names(x, self))], dtype=np.float64
        )

    def _outputs(self, x: Any) -> np.ndarray:
        return self._per_chunk(x, lambda part: outputs_for(self.network_, part))

    def _explain(self, x: Any, output: int | None) -> Any:
        parts = self._per_chunk(x, lambda part: explained(self.network_, part, output)[..., 0])
        used = dict(
            zip((column["name"] for column in self.network_.metadata["table"]["columns"]), parts.T, strict=False)
        )
        names = getattr(self, "feature_names_in_", self.network_.metadata["table"]["header"][: self.n_features_in_])
        columns = joined(
            {name: used.get(name.strip(), np.zeros(len(parts))) for name in names}, [("baseline", parts[:, -1])]
        )
        return type(x)(columns, index=x.index) if hasattr(x, "iloc") else pl.DataFrame(columns)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.allow_nan = inputs.string = inputs.categorical = inputs.sparse = True
        return tags


@dataclass(repr=False, eq=False, kw_only=True)
class TableClassifier(ClassifierMixin, _TableEstimator):
    """Classifies the rows of a pandas or Polars frame with numbers, categories, dates, text and gaps.

    It also takes `time_limit`, `categorical`, `numeric`, `ignore`, `split_by_time`, `split_by_group`, `random_state`,
    `threads` and `verbose`.

    Args:
        class_weight: "balanced", or a weight by label. Probabilities are then calibrated for the weighted rows.
        threshold_for: Of two classes, `predict` takes the positive one from the probability that is best on held-out
            rows for "f1", "accuracy", "balanced_accuracy" or "mcc", or that reaches "precision:0.9" or "recall:0.9".
            The positive class is 1, True or "yes", or else the rarer.

    Attributes:
        threshold_: That probability, or None.
    """

    class_weight: Mapping[Any, float] | str | None = None
    threshold_for: str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, eval_set: Any = None) -> Self:
        """With an `eval_set` of rows and labels, that validates, and all of X is trained on."""
        self.classes_ = np.unique(checked_labels(column_or_1d(required(y), warn=True)))
        if len(classes := self.classes_.tolist()) < 2:
            raise DataError(
                f"y has {'only one class' if classes else 'no class'}, {classes}, so there is nothing to learn."
            )
        wishes: Any = self.class_weight and [self.class_weight]
        if isinstance(self.class_weight, Mapping):
            if unknown := set(self.class_weight) - set(classes):
                raise DataError(f"class_weight names {unknown}, but the classes are {classes}.")
            wishes = [f"{code}={self.class_weight.get(label, 1)}" for code, label in enumerate(classes)]
        names = list(map(str, self.classes_))
        self._fit(X, y, sample_weight, eval_set, names, class_weight=wishes or None, threshold_for=self.threshold_for)
        self.threshold_ = threshold.probability if (threshold := THRESHOLD.of(self.network_)) else None
        return self

    def _targets(self, y: Any) -> dict[str, np.ndarray]:
        if not (known := np.isin(labels := checked_labels(column_or_1d(y)), self.classes_)).all():
            raise DataError(
                f"eval_set has the label {labels[~known].tolist()[0]!r}, but y has {self.classes_.tolist()}."
            )
        return {str(getattr(y, "name", None) or _TARGET): np.searchsorted(self.classes_, labels)}

    def predict_proba(self, X: Any) -> np.ndarray:
        """A calibrated probability for each of `classes_`."""
        outputs = self._outputs(X)
        return outputs / outputs.sum(1, keepdims=True)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return self.classes_[class_scores(self.network_, self.network_.graph.outputs[0]).chosen(outputs)]

    def explain(self, X: Any, label: Any = None) -> Any:
        """A frame of what each column adds to each row's probability, and last the "baseline" that they add to.

        It is the probability of `label`: by default the second of two classes, or each row's likeliest of more.
        """
        check_is_fitted(self, "network_")
        if label is not None and label not in self.classes_.tolist():
            raise ConfigurationError(f"label must be one of the classes {self.classes_.tolist()}, but is {label!r}.")
        return self._explain(X, None if label is None else self.classes_.tolist().index(label))


@dataclass(repr=False, eq=False, kw_only=True)
class TableRegressor(RegressorMixin, _TableEstimator):
    """Predicts one number or several for the rows of a frame. It takes the arguments of `TableClassifier`.

    Args:
        loss: "mse", "huber", "quantile:0.9" with any level, or "tweedie:1.5" with any power between 1 and 2.
    """

    loss: str = "mse"

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, eval_set: Any = None) -> Self:
        """With an `eval_set` of rows and targets, that validates, and all of X is trained on."""
        return self._fit(X, required(y), sample_weight, eval_set, None, loss=self.loss)

    def _targets(self, y: Any) -> dict[str, np.ndarray]:
        values = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        columns = values.reshape(len(values), -1).T
        lone = [str(getattr(y, "name", None) or _TARGET)] * (len(columns) == 1)
        names = column_names(y) or lone or [f"{_TARGET} {number}" for number in range(len(columns))]
        return dict(zip(names, columns, strict=True))

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """For each row, and each of several targets, the two ends between which that share of new rows falls."""
        ends = self._per_chunk(
            X, lambda x: Intervals.of(self.network_).ends(x, outputs_for(self.network_, x), coverage)
        )
        return ends[:, 0] if ends.shape[1] == 1 else ends

    def explain(self, X: Any, target: str | int | None = None) -> Any:
        """A frame of what each column adds to each row's prediction, and last the "baseline" that they add to.

        Of several targets, `target` names one, or gives its position.
        """
        check_is_fitted(self, "network_")
        targets = self.network_.metadata["table"]["targets"]
        chosen = targets if target is None else chosen_columns("target", target, targets)
        if len(chosen) != 1 or chosen[0] not in targets:
            raise ConfigurationError(f"target must be one of {targets}, but is {target!r}.")
        return self._explain(X, targets.index(chosen[0]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

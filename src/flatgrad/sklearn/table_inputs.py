"""What scikit-learn's estimators take, as the table trainer needs it."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array

from flatgrad.core.checks import check_count
from flatgrad.data.columns import column_names
from flatgrad.errors import ConfigurationError, DataError, ShapeError


def with_names(x: Any, estimator: BaseEstimator) -> Any:
    """An array's columns get the names that the frame had in `fit`, or else numbers."""
    are_records = isinstance(x, list) and x and isinstance(x[0], Mapping)
    if not sparse.issparse(x) and (column_names(x) or isinstance(x, Mapping | pl.LazyFrame) or are_records):
        return x
    if hasattr(x, "iloc") and x.ndim == 2 and len(x):  # its columns keep their types
        columns = [x.iloc[:, index] for index in range(x.shape[1])]
    else:
        array = check_array(x.toarray() if sparse.issparse(x) else x, dtype=None, ensure_all_finite=False)
        columns = array.T.tolist() if array.dtype == object else list(array.T)
    if len(columns) != (wanted := getattr(estimator, "n_features_in_", len(columns))):
        raise ShapeError(
            f"X has {len(columns)} features, but {type(estimator).__name__} is expecting {wanted} features as input."
        )
    names = list(getattr(estimator, "feature_names_in_", (f"x{number}" for number in range(wanted))))
    return x.set_axis(names, axis=1) if hasattr(x, "iloc") else dict(zip(names, columns, strict=True))


def chosen_columns(argument: str, given: Any, columns: list[str]) -> list[str]:
    items = [] if given is None else [given] if isinstance(given, str | Integral) else list(given)
    if len(items) == len(columns) and all(isinstance(item, bool | np.bool_) for item in items):
        return [name for name, is_chosen in zip(columns, items, strict=True) if is_chosen]
    if wrong := [
        item for item in items if not isinstance(item, str) and item not in range(-len(columns), len(columns))
    ]:
        raise ConfigurationError(f"{argument} takes names, or positions below {len(columns)}, but has {wrong[0]!r}.")
    return [item if isinstance(item, str) else columns[item] for item in items]


def eval_pair(eval_set: Any) -> Sequence[Any]:
    """XGBoost and LightGBM take a list of pairs, and CatBoost one pair."""
    are_pairs = isinstance(eval_set, list) and all(isinstance(item, tuple) for item in eval_set)
    pairs = eval_set if are_pairs else [eval_set]
    if not (len(pairs) == 1 and isinstance(pairs[0], tuple | list) and len(pairs[0]) == 2):
        raise ConfigurationError(f"eval_set must be one pair (X, y) of rows to validate on, but is {eval_set!r:.80}.")
    return pairs[0]


def seed_from(random_state: Any) -> int:
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31))
    return check_count("random_state", random_state, 0)


def required(y: Any) -> Any:
    if y is None:
        raise DataError("fit requires y to be passed, but the target y is None.")
    return y


def checked_labels(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object and len(labels):
        is_label = [
            isinstance(label, str | Integral | np.bool_) or (isinstance(label, float) and label == label)
            for label in labels
        ]
        if not all(is_label):
            row = is_label.index(False)
            raise DataError(f"y must have a label in every row, but row {row} has {labels[row]!r}.")
        labels = labels if isinstance(labels[0], str) else np.array(labels.tolist())
    check_classification_targets(labels)
    return labels

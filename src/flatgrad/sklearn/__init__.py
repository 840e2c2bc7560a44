"""Estimators that take the place of scikit-learn's `MLPClassifier` and `MLPRegressor`."""

from flatgrad.sklearn.classifier import FlatClassifier
from flatgrad.sklearn.regressor import FlatRegressor

__all__ = ["FlatClassifier", "FlatRegressor"]

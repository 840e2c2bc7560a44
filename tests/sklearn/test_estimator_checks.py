import pytest
from sklearn.utils import estimator_checks

from flatgrad.sklearn import FlatClassifier, FlatRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ESTIMATORS = [FlatClassifier(), FlatRegressor()]


@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_check(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or the array API check skips itself
    if check.func is estimator_checks.check_classifiers_multilabel_output_format_decision_function:
        estimator = FlatClassifier(loss="squared_hinge")  # like MLPClassifier, the default has no such method
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
    ],
)
def test_checks_that_scikit_learn_runs_only_on_its_own_estimators(estimator, check):
    check(type(estimator).__name__, estimator)

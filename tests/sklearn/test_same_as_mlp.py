"""With the same arguments and random state, training takes the same steps as scikit-learn's MLP."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neural_network import MLPClassifier, MLPRegressor

from flatgrad.sklearn import FlatClassifier, FlatRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 5))
WEIGHTS = RNG.uniform(0.1, 3, 70)
CLASSIFIERS, REGRESSORS = (FlatClassifier, MLPClassifier), (FlatRegressor, MLPRegressor)
TASKS = {
    "binary": (CLASSIFIERS, np.where(X[:, 0] > 0.3, "yes", "no"), {}),
    "classes": (CLASSIFIERS, X[:, :3].argmax(1) * 10, {}),
    "labels": (CLASSIFIERS, (X[:, :3] > 0).astype(int), {}),
    "number": (REGRESSORS, X[:, 0] * X[:, 1], {}),
    "numbers": (REGRESSORS, X[:, :3] ** 2, {}),
    "counts": (REGRESSORS, RNG.poisson(np.exp(X[:, 0] / 2)), {"loss": "poisson"}),
}
BASE = {"hidden_layer_sizes": (6,), "alpha": 0.3, "batch_size": 16, "learning_rate_init": 0.02, "max_iter": 12}
ATTRIBUTES = ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_", "classes_", "n_features_in_")
CURVES = ("loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_")


def pair(task, **settings):
    kinds, y, own = TASKS[task]
    return *(kind(**BASE | own | settings, random_state=1) for kind in kinds), y


def assert_alike(ours, theirs, tolerance):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert_allclose(ours, theirs, atol=tolerance)


def assert_same(ours, theirs, tolerance=1e-9):
    for name in ATTRIBUTES:
        assert_array_equal(getattr(ours, name, "absent"), getattr(theirs, name, "absent"), name)
    for name in CURVES:
        assert hasattr(ours, name) == hasattr(theirs, name)
        if getattr(theirs, name, None) is None:
            assert getattr(ours, name, None) is None
        else:
            assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=tolerance, err_msg=name)
    for mine, other in zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True):
        assert_alike(mine, other, tolerance)
    x = X.astype(theirs.coefs_[0].dtype)
    if hasattr(theirs, "predict_proba"):
        assert_alike(ours.predict_proba(x), theirs.predict_proba(x), tolerance)
        assert_array_equal(ours.predict(x), theirs.predict(x), strict=True)
    else:
        assert_alike(ours.predict(x), theirs.predict(x), tolerance)


@pytest.mark.parametrize("kinds", [CLASSIFIERS, REGRESSORS])
def test_every_argument_has_the_same_default(kinds):
    ours, theirs = (kind().get_params() for kind in kinds)
    assert theirs.items() <= ours.items()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    "settings", [{}, {"solver": "lbfgs"}, {"early_stopping": True, "n_iter_no_change": 2}], ids=str
)
def test_every_kind_of_target(task, weights, settings):
    ours, theirs, y = pair(task, **settings)
    ours.fit(X, y, weights)
    if theirs.early_stopping and y.dtype.kind == "U" and sklearn.__version__.startswith("1.7."):
        pytest.skip("scikit-learn 1.7's own MLP cannot stop early on text labels")
    assert_same(ours, theirs.fit(X, y, weights))


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "sgd"},
        {"solver": "sgd", "nesterovs_momentum": False, "momentum": 0.5},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.05, "n_iter_no_change": 1, "max_iter": 100},
        {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3, "shuffle": False},
        {"tol": 0.02, "n_iter_no_change": 3, "max_iter": 100},
        {"activation": "logistic", "hidden_layer_sizes": (6, 4)},
        {"activation": "tanh", "hidden_layer_sizes": 6, "alpha": 0, "batch_size": "auto"},
        {"activation": "identity", "hidden_layer_sizes": ()},
    ],
    ids=str,
)
def test_every_setting(settings):
    ours, theirs, y = pair("classes", **settings)
    assert_same(ours.fit(X, y), theirs.fit(X, y))


def test_float32_stays_float32():
    ours, theirs, y = pair("classes")
    assert_same(ours.fit(X.astype("f"), y), theirs.fit(X.astype("f"), y), tolerance=1e-4)


@pytest.mark.parametrize("settings", [{}, {"solver": "sgd", "learning_rate": "invscaling"}], ids=str)
def test_partial_fit(settings):
    *both, y = pair("classes", **settings)
    for estimator in both:
        for rows in (slice(0, 20), slice(20, 70), slice(0, 32)):
            estimator.partial_fit(X[rows], y[rows], classes=[0, 10, 20, 30])
        estimator.set_params(alpha=2.0).partial_fit(X, y)
    assert_same(*both)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_warm_start_from_assigned_weights(solver):
    *both, y = pair("number", warm_start=True, solver=solver)
    for estimator in both:
        estimator.fit(X, y)
        estimator.coefs_ = [weights / 2 for weights in estimator.coefs_]
        estimator.intercepts_[0] = np.ones(6)
        estimator.fit(X, y)
    assert_same(*both)

"""What the estimators add to scikit-learn's MLP, and how they fit into its tools."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

import flatgrad as fg
from flatgrad.sklearn import FlatClassifier, FlatRegressor, rows

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RAW, Y = load_iris(return_X_y=True)
X = scale(RAW)


def classifier(**settings):
    return FlatClassifier(**{"hidden_layer_sizes": (8,), "learning_rate_init": 0.02, "random_state": 0} | settings)


def test_dropout_batch_norm_and_activations_per_layer():
    model = classifier(hidden_layer_sizes=(8, 6), activation=["gelu", "tanh"], dropout=[0.2, 0], batch_norm=True)
    assert model.fit(X, Y).score(X, Y) > 0.9
    block = [fg.Dense, fg.BatchNormalization, fg.ActivationLayer]
    assert [type(layer) for layer in model.network_.layers] == [*block, fg.Dropout, *block, fg.Output]
    assert model.network_.layers[6].activation == fg.activations.Tanh()
    assert [weights.shape for weights in model.coefs_] == [(4, 8), (8, 6), (6, 3)]
    first = model.loss_curve_
    assert model.fit(X, Y).loss_curve_ == first


def test_class_weights_are_sample_weights_by_label():
    names = np.array(["a", "b", "c"])[Y]
    by_class = classifier(class_weight={"b": 5}, max_iter=5).fit(X, names)
    by_row = classifier(max_iter=5).fit(X, names, sample_weight=np.where(Y == 1, 5, 1))
    assert_array_equal(by_class.network_.params, by_row.network_.params)


def test_negative_weights_are_refused():
    with pytest.raises(fg.DataError, match="sample_weight must not be negative, but row 50 is -1"):
        classifier().fit(X, Y, sample_weight=np.where(Y == 1, -1, 1))
    with pytest.raises(fg.DataError, match="class_weight must not be negative, but row 50 is -1"):
        classifier(class_weight={1: -1}).fit(X, Y)


def test_one_number_weights_all_rows():
    by_number, by_row = (classifier(max_iter=2).fit(X, Y, sample_weight=each) for each in (2, np.full(len(X), 2)))
    assert_array_equal(by_number.network_.params, by_row.network_.params)


def test_balanced_class_weights_level_the_prior():
    x, y = np.zeros((100, 1)), np.arange(100) < 10
    assert classifier(solver="lbfgs").fit(x, y).predict_proba(x)[0, 1] == pytest.approx(0.1, abs=1e-3)
    balanced = classifier(solver="lbfgs", class_weight="balanced").fit(x, y)
    assert balanced.predict_proba(x)[0, 1] == pytest.approx(0.5, abs=1e-3)
    assert not balanced.fit(x, y, sample_weight=~y).predict(x).any()


@pytest.mark.parametrize("y", [Y, Y == 2], ids=["three", "two"])
@pytest.mark.parametrize("loss", ["squared_hinge", "xent", fg.losses.MSE()], ids=str)
def test_other_losses_classify(loss, y):
    model = classifier(loss=loss).fit(X, y)
    assert model.score(X, y) > 0.9
    assert hasattr(model, "predict_proba") != hasattr(model, "decision_function")
    if loss == "squared_hinge":
        margins = model.decision_function(X)
        assert_array_equal(margins > 0 if margins.ndim == 1 else margins.argmax(1), model.predict(X))
    else:
        assert_allclose(model.predict_proba(X).sum(1), 1)


def test_absolute_error_finds_the_median():
    x, y = np.zeros((5, 1)), [1, 1, 1, 1, 100]
    model = FlatRegressor((), loss="mae", learning_rate_init=0.02, random_state=0).fit(x, y)
    assert model.predict(x)[0] == pytest.approx(1, abs=0.1)


def test_any_layers():
    model = classifier(layers=[fg.Unflatten((1, 2, 2)), fg.Conv2D(6, 2), fg.PReLU()]).fit(X, Y)
    assert model.score(X, Y) > 0.9
    assert model.transform(X).shape == (150, 6)


def test_layers_may_end_in_their_own_output():
    model = classifier(layers=[fg.Dense(8, "relu"), fg.Output(2)]).fit(X, Y == 0)
    assert model.score(X, Y == 0) == 1
    assert model.predict_proba(X).shape == (150, 2)
    with pytest.raises(fg.ShapeError, match="takes 2 label"):
        model.fit(X, Y)


def test_transform_gives_the_last_hidden_layer():
    model = classifier(max_iter=3).fit(X, Y)
    assert_allclose(model.transform(X), np.maximum(X @ model.coefs_[0] + model.intercepts_[0], 0), atol=1e-12)
    assert_array_equal(classifier(hidden_layer_sizes=(), max_iter=1).fit_transform(X, Y), X)


@pytest.mark.parametrize("settings", [{"batch_size": 16}, {"early_stopping": True}, {"solver": "lbfgs"}], ids=str)
def test_a_large_sparse_matrix_is_taken_in_pieces(settings, monkeypatch):
    x = np.maximum(X, 0)
    dense = classifier(max_iter=5, **settings).fit(x, Y)
    monkeypatch.setattr(rows, "MAX_DENSE_VALUES", 200)
    streamed = classifier(max_iter=5, **settings).fit(sparse.csc_array(x), Y)
    assert_allclose(streamed.predict_proba(sparse.coo_matrix(x)), dense.predict_proba(x), atol=1e-10)


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_frames(library):
    frame = library.DataFrame(dict(zip("abcd", X.T, strict=True)))
    names = np.array(["x", "y", "z"])[Y]
    model = classifier(max_iter=5).fit(frame, library.Series(names))
    assert list(model.feature_names_in_) == list("abcd")
    assert_array_equal(model.predict(frame), classifier(max_iter=5).fit(X, names).predict(X))


def test_a_pickled_estimator_goes_on_training_with_live_weights():
    model = classifier(dropout=0.1).partial_fit(X, Y, classes=[0, 1, 2])
    twin = pickle.loads(pickle.dumps(model))
    for each in (model, twin):
        each.partial_fit(X, Y).partial_fit(X, Y)
    assert_array_equal(twin.coefs_[0], model.coefs_[0])
    twin.coefs_[1][...] = twin.intercepts_[1][...] = 0
    assert_allclose(twin.predict_proba(X), 1 / 3)


def test_a_parallel_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), classifier(threads=1))
    search = GridSearchCV(pipeline, {"flatclassifier__alpha": [1e-3, 1e4]}, cv=2, n_jobs=2).fit(RAW, Y)
    assert search.best_params_ == {"flatclassifier__alpha": 1e-3}
    assert search.best_score_ > 0.9


def test_the_fitted_network_can_be_saved(tmp_path):
    model = classifier(max_iter=5).fit(X, Y)
    fg.save(model.network_, tmp_path / "model.zip")
    assert_allclose(fg.load(tmp_path / "model.zip").predict(X), model.predict_proba(X), atol=1e-12)


@pytest.mark.parametrize(("labels", "names"), [([3.0, 1.0, 2.0], ["1", "2", "3"]), (["yes", "no"], ["no", "yes"])])
def test_the_saved_network_names_its_classes(labels, names, tmp_path):
    fg.save(classifier(max_iter=1).fit(X, np.resize(labels, len(X))).network_, tmp_path / "model.zip")
    assert fg.load(tmp_path / "model.zip").metadata["class_names"] == names


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_running_out_of_iterations_warns_the_caller(solver):
    with pytest.warns(ConvergenceWarning) as caught:
        classifier(solver=solver, max_iter=2).fit(X, Y)
    assert caught[0].filename == __file__


def test_divergence_is_a_value_error():
    with pytest.raises(ValueError, match="non-finite"):
        FlatRegressor(activation="identity", solver="sgd", learning_rate_init=10, random_state=0).fit(RAW * 1e3, Y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "rellu"}, "Unknown activation"),
        ({"activation": ["relu", "tanh"]}, "one for each of 1 hidden"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden_layer_sizes"),
        ({"dropout": 1.5}, "probability of dropping"),
        ({"loss": "nope"}, "Unknown loss"),
        ({"alpha": -1}, "alpha"),
        ({"solver": "lbfgs", "dropout": 0.1}, "dropout or noise"),
        ({"solver": "lbfgs", "batch_norm": True}, "running statistics"),
        ({"layers": [fg.Dense(3)], "dropout": 0.1}, "into that list"),
        ({"early_stopping": True, "validation_fraction": 0.001}, "too small"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        classifier(**settings).fit(X, Y)


def test_partial_fit_checks_its_classes():
    with pytest.raises(ValueError, match="classes must be passed"):
        classifier().partial_fit(X, Y)
    with pytest.raises(ValueError, match="not in classes_"):
        classifier().partial_fit(X, Y, classes=[0, 1])
    with pytest.raises(ValueError, match="same as on the first call"):
        classifier().partial_fit(X, Y, classes=[0, 1, 2]).partial_fit(X, Y, classes=[0, 1, 2, 3])
    assert not hasattr(classifier(solver="lbfgs"), "partial_fit")


def test_an_output_layer_for_classes_is_refused_for_one_quantity():
    with pytest.raises(fg.ConfigurationError, match="has one unit"):
        FlatRegressor(layers=[fg.Output(1)]).fit(np.eye(2), [0.5, 3])


@pytest.mark.filterwarnings("ignore:Stochastic")
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_wide_sparse_rows_train_as_dense_ones_do(solver):
    x = sparse.random(450, 20000, density=0.001, format="lil", random_state=np.random.default_rng(0))
    x[7, ::3], x[8] = 1, 0  # a crowded row and an empty one
    y = np.arange(450) % 3
    kept, dense = (FlatClassifier((5,), solver=solver, max_iter=3, random_state=0).fit(v, y) for v in (x, x.toarray()))
    np.testing.assert_allclose(kept.network_.params, dense.network_.params, atol=1e-9)

"""Boosted trees as a layer give what scikit-learn's give."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import flatgrad as fg
from flatgrad.layers.tabular import Forest
from flatgrad.sklearn import TableClassifier, TableRegressor
from flatgrad.tables.ensemble import boosting
from flatgrad.tables.ensemble.extra_trees import boost_extra_trees
from flatgrad.tables.ensemble.merging import ENSEMBLE
from flatgrad.tables.ensemble.targets import TargetTransform


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_the_layer_gives_scikit_learns_outputs(classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 4)).round(1).astype(np.float32)
    signal = x[:, :1] * x[:, 1:2] + (x[:, 2:3] > 0.3)
    y = np.digitize(signal[:, 0], [0, 1][: classes - 1]) if classes else signal
    own, pace = fg.Batch(x, y), SimpleNamespace(deadline=np.inf, is_over=lambda: False)
    target = TargetTransform.of(y, None, classes, None)
    trees = boosting.boost(own, fg.Batch(x[:0], y[:0]), target, {"random_state": 0}, 6, pace)
    net = fg.MultiLayerNetwork([Forest(trees.levels, max(classes, 1))], (4,))
    for key, values in trees.params.items():
        net.param_table[f"0_{key}"] = values
    outputs = net.predict(x) + trees.bias

    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    peer = kind(**boosting._SETTINGS, max_iter=6, random_state=0).fit(x, y.ravel())
    expected = peer.predict_proba(x) if classes else peer.predict(x)[:, None]
    np.testing.assert_allclose(target.answers(x, outputs) if classes else outputs, expected, atol=1e-5)


def test_the_installed_scikit_learn_has_trees_that_can_be_read():
    assert boosting.can_read_trees()


@pytest.mark.parametrize("change", ["gone", "rescaled"])
def test_a_scikit_learn_that_keeps_its_trees_otherwise_gives_a_model_without_them(change, monkeypatch, request):
    read = boosting._read
    other = {"gone": lambda model, *_: model.renamed, "rescaled": lambda model, rounds, to: read(model, rounds, 2 * to)}
    monkeypatch.setattr(boosting, "_read", other[change])
    boosting.can_read_trees.cache_clear()
    request.addfinalizer(boosting.can_read_trees.cache_clear)
    x = np.random.default_rng(0).normal(size=(60, 2))
    with pytest.warns(fg.FlatgradWarning, match="trees of this version of scikit-learn cannot be read"):
        model = TableRegressor().fit(x, x.sum(1))
    assert not any(part.recipe.leaves for part in ENSEMBLE.of(model.network_).parts)
    assert model.score(x, x.sum(1)) > 0.95


def test_randomized_trees_learn_a_grid_of_classes_and_follow_the_weights():
    x = np.random.default_rng(0).random((900, 2), np.float32)
    y = (x[:, 0] * 3).astype(int) + 3 * (x[:, 1] > 0.4)
    # Each row comes again with a wrong class, and no weight.
    own = fg.Batch(np.tile(x[:600], (2, 1)), np.r_[y[:600], (y[:600] + 1) % 6], sample_weight=np.repeat([1.0, 0], 600))
    target, pace = TargetTransform.of(y, None, 6, None), SimpleNamespace(deadline=np.inf, is_over=lambda: False)
    settings = {"random_state": 0, "learning_rate": 0.2, "max_leaf_nodes": 16, "max_features": 1.0}
    trees = boost_extra_trees(own, fg.Batch(x[:0], y[:0]), target, settings, 40, pace)
    net = fg.MultiLayerNetwork([Forest(trees.levels, 6)], (2,))
    for key, values in trees.params.items():
        net.param_table[f"0_{key}"] = values
    answers = target.answers(x[600:], net.predict(x[600:]) + trees.bias)
    assert answers[np.arange(300), y[600:]].mean() > 0.95


def test_a_model_of_many_classes_has_randomized_trees_and_keeps_them_in_its_file(tmp_path):
    x = np.random.default_rng(0).random((240, 2))
    y = (x[:, 0] * 4).astype(int) + 4 * (x[:, 1] * 3).astype(int)
    model = TableClassifier().fit(x, y, eval_set=(x[:40], y[:40]))
    fg.save(model.network_, tmp_path / "model.zip")
    net = fg.load(tmp_path / "model.zip")
    assert any(part.recipe.is_randomized for part in ENSEMBLE.of(net).parts)
    np.testing.assert_allclose(net.predict(x), model.predict_proba(x), atol=1e-5)
    assert model.score(x, y) > 0.95

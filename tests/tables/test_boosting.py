"""Boosted trees as a layer give what scikit-learn's give."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import flatgrad as fg
from flatgrad.layers.tabular import Forest
from flatgrad.tables.ensemble import boosting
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

"""For three or more classes, boosted trees whose thresholds are drawn at random (Geurts et al., 2006).

Each tree serves all classes, so they share its splits, and a round costs the same for any number of them.
"""

from typing import Any

import numpy as np
from scipy import sparse, special
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor

import flatgrad as fg
from flatgrad.tables.ensemble.forests import OVERSHOOT, Stoppable, Tree, Trees, as_layer
from flatgrad.tables.ensemble.targets import TargetTransform

_PATIENCE, _L2 = 20, 0.3
_ROWS_PER_TREE, _MOST_CHANCE = 1000, 0.7


def boost_extra_trees(
    own: fg.Batch, held_out: fg.Batch, target: TargetTransform, settings: dict[str, Any], rounds: int, pace: Stoppable
) -> Trees:
    """As `boost`. A sample of the rows shapes each tree, and all of them set its leaves by a Newton step."""
    x, count = np.ascontiguousarray(np.vstack([own.x, held_out.x]), np.float32), len(own.x)
    truth = np.concatenate([own.y, held_out.y])[:, None] == np.arange(len(target.start))
    weights, held_weights = (np.ones(len(b.x)) if b.sample_weight is None else b.sample_weight for b in (own, held_out))
    logits, rng = np.tile(target.start, (len(x), 1)), np.random.RandomState(settings["random_state"])
    shape = {key: settings[key] for key in ("max_leaf_nodes", "max_features")}
    trees, best, least = list[Tree](), 0, np.inf
    while True:
        answers = special.softmax(logits, 1)
        if (loss := -np.log(answers[truth][count:] + 1e-30) @ held_weights) <= least:
            best, least = len(trees), loss
        if len(trees) >= min(rounds, best + _PATIENCE) or (trees and pace.is_over()):
            break
        residuals, curvatures = (truth - answers)[:count], (answers * (1 - answers))[:count]
        grown = _grown(x[:count], residuals, weights, shape, rng)
        leaves = grown.apply(x)
        sums = sparse.csc_array((weights, leaves[:count], np.arange(count + 1)), (grown.node_count, count))
        values = settings["learning_rate"] * (sums @ residuals) / (sums @ curvatures + _L2)
        logits += values[leaves]
        left, right = grown.children_left, grown.children_right
        trees.append(Tree(left < 0, grown.feature, grown.threshold, left, right, values))
    kept = trees[: int(OVERSHOOT * best)]
    return as_layer(kept, own.x, np.array(target.start), len(kept))


def _grown(
    x: np.ndarray, residuals: np.ndarray, weights: np.ndarray, shape: dict[str, Any], rng: np.random.RandomState
) -> Any:
    """scikit-learn's tree for a sample that favours the rows which are still in doubt."""
    doubts = np.abs(residuals).sum(1) + 1e-9
    chances = np.sqrt(doubts) * weights + 1e-30
    chances = np.minimum(chances * min(_ROWS_PER_TREE, _MOST_CHANCE * len(x)) / chances.sum(), _MOST_CHANCE)
    rows = np.union1d(np.flatnonzero(rng.random(len(x)) < chances), chances.argmax())
    model = ExtraTreeRegressor(max_depth=10, min_samples_leaf=2, random_state=rng, **shape)
    labels, counts = residuals[rows] / doubts[rows, None], (doubts * weights / chances)[rows] + 1e-30
    with config_context(skip_parameter_validation=True):
        return model.fit(x[rows], labels, counts, check_input=False).tree_

"""The member that is boosted trees. It finds the sharp thresholds that gradient descent blurs.

scikit-learn grows the trees, and they become the parameters of a `Forest` layer.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import ThreadpoolController

import flatgrad as fg
from flatgrad.functions import losses
from flatgrad.tables.ensemble.forests import OVERSHOOT, Stoppable, Tree, Trees, as_layer
from flatgrad.tables.ensemble.targets import TargetTransform

_SETTINGS = {"max_depth": 10, "l2_regularization": 1.0, "n_iter_no_change": 15, "tol": 1e-9}
_VALUES_BETWEEN_CHECKS, _ROUNDS_UNDER_A_DEADLINE = 3e8, 25
_ABSENT_LOGIT = -10.0


def boost(
    own: fg.Batch,
    held_out: fg.Batch,
    target: TargetTransform,
    settings: dict[str, Any],
    rounds: int,
    pace: Stoppable,
) -> Trees:
    """Up to `rounds` trees for each output: fewer if the rows that are held out stop gaining."""
    width, units = len(target.start), np.eye(len(target.start))
    trees, bias, most = list[Tree](), np.zeros(width), 0
    for output in range(1 if target.classifies else width):
        if target.classifies:
            if len(classes := np.unique(own.y)) < 2:
                return as_layer([], own.x, np.array(target.start), 0)
            model, labels = HistGradientBoostingClassifier(**_SETTINGS | settings), (own.y, held_out.y)
            directions = units[classes] if len(classes) > 2 else (units[classes[1:]] - units[classes[:1]]) / 2
            bias[np.setdiff1d(np.arange(width), classes)], known = _ABSENT_LOGIT, np.isin(held_out.y, classes)
        else:
            model = HistGradientBoostingRegressor(**_SETTINGS | settings, **_loss_of(target))
            labels, directions, known = (
                (own.y[:, output], held_out.y[:, output]),
                units[[output]],
                np.ones(len(held_out.y), bool),
            )
            if target.is_logarithmic and not labels[0].any():
                continue
        weights = None if held_out.sample_weight is None else held_out.sample_weight[known]
        validation = {"X_val": held_out.x[known], "y_val": labels[1][known], "sample_weight_val": weights}
        validates = len(validation["y_val"]) > 0 and (weights is None or weights.any())
        best = _fit(model, own._replace(y=labels[0]), validation if validates else {}, rounds, width, pace)
        grown, start = _read(model, best, directions)
        trees, bias, most = trees + grown, bias + start, max(most, best)
    return as_layer(trees, own.x, bias, most)


def _read(model: Any, rounds: int, directions: np.ndarray) -> tuple[list[Tree], np.ndarray]:
    """The trees of the first rounds, and the outputs before them. scikit-learn has no public way to either."""
    pairs = ((tree.nodes, to) for each in model._predictors[:rounds] for tree, to in zip(each, directions, strict=True))
    trees = [
        Tree(n["is_leaf"] > 0, n["feature_idx"], n["num_threshold"], n["left"], n["right"], np.outer(n["value"], to))
        for n, to in pairs
    ]
    return trees, model._baseline_prediction.ravel() @ directions


@cache
def can_read_trees() -> bool:
    """Whether this scikit-learn keeps its trees where `_read` looks, and they mean what its own predictions say."""
    x = np.arange(48, dtype=np.float32).reshape(-1, 2) * (1, 7) % 23
    model = HistGradientBoostingClassifier(max_iter=2, min_samples_leaf=2)
    with _thread_pools().limit(limits=1, user_api="openmp"):
        expected = model.fit(x, np.arange(len(x)) % 3).decision_function(x)
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        trees, bias = _read(model, model.n_iter_, np.eye(3))
        if np.allclose(bias + sum(tree.outputs(x) for tree in trees), expected):
            return True
    return False


def _loss_of(target: TargetTransform) -> dict[str, Any]:
    """The nearest that scikit-learn has."""
    loss = target.loss_function
    if isinstance(loss, losses.Quantile):
        return {"loss": "quantile", "quantile": loss.level}
    return {"loss": {losses.Huber: "absolute_error", losses.Tweedie: "poisson"}.get(type(loss), "squared_error")}


def _fit(model: Any, own: fg.Batch, validation: dict[str, Any], rounds: int, width: int, pace: Stoppable) -> int:
    """Returns the number of rounds to keep. A large table is fitted in stages, between which it may be ended."""
    stage, x = max(int(_VALUES_BETWEEN_CHECKS / own.x.size / width), 10), own.x.astype(np.float64)
    stage = min(stage, _ROUNDS_UNDER_A_DEADLINE) if pace.deadline < np.inf else stage
    with _thread_pools().limit(limits=1, user_api="openmp"):  # members train side by side
        for done in range(0, rounds, stage):
            model.set_params(max_iter=min(done + stage, rounds), warm_start=True, early_stopping=bool(validation))
            model.fit(x, own.y, own.sample_weight, **validation)
            if model.n_iter_ < model.max_iter or pace.is_over():
                break
    return min(int(OVERSHOOT * np.argmax(model.validation_score_)), model.n_iter_) if validation else model.n_iter_


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()

"""The member that is boosted trees. It finds the sharp thresholds that gradient descent blurs.

scikit-learn grows the trees, and they become the parameters of a `Forest` layer.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import ThreadpoolController

import flatgrad as fg
from flatgrad.functions import losses
from flatgrad.tables.ensemble.targets import TargetTransform

_SETTINGS = {"max_depth": 10, "l2_regularization": 1.0, "n_iter_no_change": 15, "tol": 1e-9}
_VALUES_BETWEEN_CHECKS, _ROUNDS_UNDER_A_DEADLINE = 3e8, 25
_ABSENT_LOGIT = -10.0
_OVERSHOOT = 1.4
"""The folds' mean evens out some overfitting, so it is best after more rounds than one fold is."""


class Stoppable(Protocol):
    deadline: float

    def is_over(self) -> bool: ...


class Trees(NamedTuple):
    """The `levels` and `params` of a `Forest`, what to add to its outputs, and the rounds of boosting."""

    levels: tuple[int, ...]
    params: dict[str, np.ndarray]
    bias: np.ndarray
    rounds: int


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
    trees, bias, most = list[tuple[np.ndarray, np.ndarray]](), np.zeros(width), 0
    for output in range(1 if target.classifies else width):
        if target.classifies:
            if len(classes := np.unique(own.y)) < 2:
                return _as_layer([], own.x, np.array(target.start), 0)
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
        # scikit-learn has no public way to its trees.
        trees += [
            (tree.nodes, to) for each in model._predictors[:best] for tree, to in zip(each, directions, strict=True)
        ]
        bias, most = bias + model._baseline_prediction.ravel() @ directions, max(most, best)
    return _as_layer(trees, own.x, bias, most)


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
    return min(int(_OVERSHOOT * np.argmax(model.validation_score_)), model.n_iter_) if validation else model.n_iter_


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _as_layer(trees: Sequence[tuple[np.ndarray, np.ndarray]], x: np.ndarray, bias: np.ndarray, rounds: int) -> Trees:
    """From each tree's nodes, and the outputs to which its value goes."""
    if not (trees := [tree for tree in trees if len(tree[0]) > 1]):
        return Trees((1,), {}, bias, rounds)
    sizes = [len(nodes) for nodes, _ in trees]
    nodes, roots = np.concatenate([nodes for nodes, _ in trees]), np.cumsum([0, *sizes[:-1]])
    directions, is_leaf = np.repeat([to for _, to in trees], sizes, 0), nodes["is_leaf"] > 0
    left, right = (nodes[side] + np.repeat(roots, sizes) for side in ("left", "right"))
    levels, parents = [roots], [np.zeros(len(roots), np.intp)]
    while not is_leaf[children := np.concatenate([left[levels[-1]], right[levels[-1]]])].all():
        levels.append(children[~is_leaf[children]])
        parents.append(np.flatnonzero(~is_leaf[children]))
    leftmost = nodes["value"].copy()  # the leaf that a row ends in unless it turns right again
    for level in reversed(levels):
        leftmost[level] = leftmost[left[level]]
    splits = np.concatenate(levels)
    params = {
        "source": nodes["feature_idx"][splits][None],
        "threshold": _between_values(x, nodes["feature_idx"][splits], nodes["num_threshold"][splits])[None],
        "parent": np.concatenate(parents)[None],
        "W": (leftmost[right[splits]] - leftmost[left[splits]])[:, None] * directions[splits],
    }
    return Trees(tuple(map(len, levels)), params, bias + leftmost[roots] @ directions[roots], rounds)


def _between_values(x: np.ndarray, sources: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Thresholds off every value and round fraction between two, where another runtime's rounding could turn a row."""
    moved = np.empty(len(thresholds))
    for source in np.unique(sources):
        values, own = np.unique(x[:, source]).astype(np.float64), sources == source
        above = np.searchsorted(values, thresholds[own], "right").clip(1, len(values) - 1)
        moved[own] = values[above - 1] + 0.4871 * (values[above] - values[above - 1])
    return moved

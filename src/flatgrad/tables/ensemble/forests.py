"""Decision trees as the parameters of a `Forest` layer."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

OVERSHOOT = 1.4
"""The folds' mean evens out some overfitting, so it is best after more rounds than one fold is."""


class Stoppable(Protocol):
    deadline: float

    def is_over(self) -> bool: ...


class Tree(NamedTuple):
    """An entry for each node, the root first. A row turns right if its `source` is above the `threshold`.

    Attributes:
        values: What a leaf adds to each output.
    """

    is_leaf: np.ndarray
    source: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    values: np.ndarray

    def outputs(self, x: np.ndarray) -> np.ndarray:
        nodes = np.zeros(len(x), np.intp)
        for _ in self.is_leaf:  # no path is longer
            is_above = x[np.arange(len(x)), self.source[nodes]] > self.threshold[nodes]
            nodes = np.where(self.is_leaf[nodes], nodes, np.where(is_above, self.right[nodes], self.left[nodes]))
        return self.values[nodes]


class Trees(NamedTuple):
    """The `levels` and `params` of a `Forest`, what to add to its outputs, and the rounds of boosting."""

    levels: tuple[int, ...]
    params: dict[str, np.ndarray]
    bias: np.ndarray
    rounds: int


def as_layer(trees: Sequence[Tree], x: np.ndarray, bias: np.ndarray, rounds: int) -> Trees:
    """The sum of some trees that were grown on `x`."""
    bias = bias + sum(tree.values[0] for tree in trees if tree.is_leaf[0])
    if not (trees := [tree for tree in trees if not tree.is_leaf[0]]):
        return Trees((1,), {}, bias, rounds)
    sizes = [len(tree.is_leaf) for tree in trees]
    nodes, roots = Tree(*map(np.concatenate, zip(*trees, strict=True))), np.cumsum([0, *sizes[:-1]])
    left, right = (side + np.repeat(roots, sizes) for side in (nodes.left, nodes.right))
    levels, parents = [roots], [np.zeros(len(roots), np.intp)]
    while not nodes.is_leaf[children := np.concatenate([left[levels[-1]], right[levels[-1]]])].all():
        levels.append(children[~nodes.is_leaf[children]])
        parents.append(np.flatnonzero(~nodes.is_leaf[children]))
    leftmost = nodes.values  # the leaf that a row ends in unless it turns right again
    for level in reversed(levels):
        leftmost[level] = leftmost[left[level]]
    splits = np.concatenate(levels)
    params = {
        "source": nodes.source[splits][None],
        "threshold": _between_values(x, nodes.source[splits], nodes.threshold[splits])[None],
        "parent": np.concatenate(parents)[None],
        "W": leftmost[right[splits]] - leftmost[left[splits]],
    }
    return Trees(tuple(map(len, levels)), params, bias + leftmost[roots].sum(0), rounds)


def _between_values(x: np.ndarray, sources: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Thresholds off every value and round fraction between two, where another runtime's rounding could turn a row."""
    moved = np.empty(len(thresholds))
    for source in np.unique(sources):
        values, own = np.unique(x[:, source]).astype(np.float64), sources == source
        above = np.searchsorted(values, thresholds[own], "right").clip(1, len(values) - 1)
        moved[own] = values[above - 1] + 0.4871 * (values[above] - values[above - 1])
    return moved

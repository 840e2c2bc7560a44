"""Chooses the examples to validate on."""

from collections.abc import Hashable, Iterable

import numpy as np


def held_out_rows(classes: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of every so many rows of a shuffled order, sorted by class. Each class keeps one for training."""
    order = rng.permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    is_chosen = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 1e-9)) > 0
    is_chosen[np.unique(classes[order], return_index=True)[1]] = False
    is_held = np.empty(len(order), bool)
    is_held[order] = is_chosen
    return is_held


def held_out_groups(keys: Iterable[Hashable], classes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """`held_out_rows`, where rows with equal keys stay together, and count as one of the first one's class."""
    numbers: dict[Hashable, int] = {}
    groups = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    firsts = np.unique(groups, return_index=True)[1]
    return held_out_rows(classes[firsts], fraction, np.random.default_rng(seed % 2**64))[groups]

"""A network's score from sums that can be added up over parts of the data."""

from collections.abc import Iterable

import numpy as np

from flatgrad.network.network import Network
from flatgrad.runtime.validation import Examples, count_rows


def score_sums(net: Network, batches: Iterable[Examples]) -> np.ndarray:
    """The sums of the batches' scores, of their scores times their rows, and of their rows; and their number."""
    sums = np.zeros(4)
    for examples in batches:
        score, rows = net.engine.score(examples), count_rows(examples)
        sums += (score, score * rows, rows, 1)
    return sums


def mean_score(net: Network, sums: Iterable[float]) -> float:
    """The mean loss of an example, plus the regularization terms: the scale of a `History`."""
    *_, rows, _ = sums = list(sums)
    penalty = net.engine.penalty()
    return total_score(net, sums) if net.updater.minibatch else (total_score(net, sums) - penalty) / rows + penalty


def total_score(net: Network, sums: Iterable[float]) -> float:
    """What `net.score` gives for all the batches behind `sums` at once."""
    plain, weighted, rows, batches = sums
    if net.updater.minibatch:
        return float(weighted / rows)
    return float(plain - (batches - 1) * net.engine.penalty())  # each batch's score has the regularization terms

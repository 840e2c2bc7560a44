"""Batches that are too small for the statistics that batch normalization takes of them."""

import math
from collections.abc import Mapping

from flatgrad.core.tensor import Tensor
from flatgrad.errors import DataError
from flatgrad.graph.structure import Graph
from flatgrad.layers.base import Shape
from flatgrad.layers.batch_norm import BatchNormalization
from flatgrad.layers.modes import fixed_mode

_ENOUGH = 16
"""With a last batch of 1, 4, 8 and 12 rows, a small regression reached an R² of 0.66, 0.95, 0.97 and 0.99."""

_LEAST_TO_LEARN = 3
"""One value is normalized to 0 and two to -1 and 1, whatever they were, so no gradient passes."""


def values_per_row(graph: Graph, shapes: Mapping[str, Shape]) -> float:
    """How many values an example adds to the smallest sample that a layer in training takes statistics of."""
    nodes = [node for node in graph.nodes.values() if isinstance(node.core, BatchNormalization)]
    nodes = [node for node in nodes if fixed_mode(node.vertex) is not False]
    learning = [node for node in nodes if not all(param.spec.frozen for param in node.params)]
    return min((math.prod(shapes[node.name][1:]) for node in learning), default=math.inf)


def smallest_sample(graph: Graph, values: Mapping[str, Tensor]) -> float:
    """In a recorded pass, whose layers may see other rows than the input has."""
    return values_per_row(graph, {name: (1, value.shape[0], *value.shape[2:]) for name, value in values.items()})


def last_batch(rows: int, batch_size: int, per_row: float) -> int:
    """The rows of a pass's odd last batch, or 0. A few that are left over join the batch before them."""
    rest = rows % batch_size
    joins = 0 < rest < rows and rest * per_row < (_ENOUGH if rest < batch_size / 2 else _LEAST_TO_LEARN)
    return rest + batch_size * joins


def check_sample(values: float, *, is_usual: bool = True) -> None:
    """Of the smallest sample in a batch. One of an unusual size, as at the end of a pass, needs only a variance."""
    if values < (_LEAST_TO_LEARN if is_usual else 2):
        raise DataError(
            f"BatchNormalization would take its statistics from a batch of {values}, which is too few examples to "
            "learn from. Use larger batches, leave out a short last one, or use LayerNormalization."
        )

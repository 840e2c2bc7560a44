"""Where DL4J keeps an example's axes.

Here tensors are always indexed channels first. In DL4J each layer reads its input by its own format key, whatever came
before it. So reader and writer follow an `Permutation` along every connection, and reconcile it with each layer.
"""

from typing import Any

from flatgrad.layers.vertices.adapters import Transpose

Permutation = tuple[int, ...]
"""For each axis of DL4J's example, the axis of ours that it is. Both count from 0, without the batch."""


def order_for(rank: int, last: bool) -> Permutation:
    return (*range(1, rank), 0) if last else tuple(range(rank))


def is_last(order: Permutation) -> bool:
    return len(order) > 1 and order == order_for(len(order), last=True)


def in_order(shape: tuple[Any, ...], order: Permutation) -> tuple[Any, ...]:
    return tuple(shape[axis] for axis in order)


def reinterpretation(order: Permutation, wanted: Permutation) -> Transpose:
    """What to do to our tensor where DL4J takes its array, as it is, to be in the `wanted` order."""
    return Transpose(tuple(order[wanted.index(axis)] + 1 for axis in range(len(order))))


def swaps(order: Permutation, wanted: Permutation) -> list[Transpose]:
    """What DL4J must do to its array to get it in the `wanted` order.

    It is done two axes at a time, because DL4J's backward pass repeats a permutation instead of inverting it.
    """
    current, result = list(order), []
    for place, axis in enumerate(wanted):
        if (other := current.index(axis)) != place:
            axes = list(range(1, len(order) + 1))
            for sequence in (current, axes):
                sequence[place], sequence[other] = sequence[other], sequence[place]
            result.append(Transpose(tuple(axes)))
    return result

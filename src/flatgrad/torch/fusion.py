"""Finds runs of operators that have a better lowering as a whole."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from flatgrad.core import cross_entropy
from flatgrad.core.sizes import typical
from flatgrad.torch.graph import AtenCall, Value

_KEEPING_ROWS = ("view", "_unsafe_view", "alias", "clone", "_to_copy")


def fuse_cross_entropy(nodes: Sequence[AtenCall], uses: Mapping[Value, int]) -> list[AtenCall]:
    """A large product whose result goes into a cross-entropy, and nowhere else, becomes a part of that."""
    producers = {value: node for node in nodes for value in filter(None, node.results)}
    fused: dict[AtenCall, AtenCall | None] = {}
    for loss in nodes:
        if loss.name == "nll_loss_forward" and (chain := _chain(loss, producers, uses)):
            *bias, x, weights = chain[-1].args
            operands = (x, weights, next(iter(bias), None), *loss.args[1:])
            fused |= dict.fromkeys(chain) | {loss: replace(loss, name="linear_cross_entropy", args=operands)}
    return [kept for node in nodes if (kept := fused.get(node, node))]


def _chain(loss: AtenCall, producers: Mapping[Value, AtenCall], uses: Mapping[Value, int]) -> list[AtenCall]:
    """The nodes from the log-softmax back to the product, or none."""
    chain, value = list[AtenCall](), loss.args[0]
    shape, dtype = value.shape, value.dtype
    if len(shape) != 2 or typical(math.prod(shape)) <= cross_entropy.MOST_STORED_LOGITS:
        return []
    while (node := producers.get(value)) and uses[value] == 1 and not value.is_variable:
        if (value.shape[-1], value.dtype, node.is_frozen) != (shape[-1], dtype, loss.is_frozen):
            break
        if not chain and (node.name != "_log_softmax" or node.args[1] not in (1, -1)):
            break
        if chain and node.name not in _KEEPING_ROWS:
            has_bias = node.name == "addmm" and node.args[0].shape == shape[1:]
            return [*chain, node] if (node.name == "mm" or has_bias) and not node.kwargs else []
        chain.append(node)
        value = node.args[0]
    return []

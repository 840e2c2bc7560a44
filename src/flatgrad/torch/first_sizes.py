"""Leaves the sizes of sequences open from the first call on. Dynamo would wait for a change, and trace all again.

Other inputs seldom change in size, and their steps may be short enough for guards on open sizes to show.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.variables import builder
from torch.utils._pytree import tree_leaves


def _is_sequence(x: torch.Tensor) -> bool:
    """Tokens, masks and lists of edges are whole numbers on two axes, and features have a third."""
    return x.ndim == (3 if x.is_floating_point() else 2) and x.shape[1] > 1


def open_sequences(stack: ExitStack, arguments: Mapping[str, Any]) -> bool:
    """If a frame is given a sequence, open its length and all first axes until the stack closes. Says if it is."""
    leaves = tree_leaves(dict(arguments))
    leaves += [item for leaf in leaves if isinstance(leaf, Mapping) for item in leaf.values()]  # a tokenizer's result
    given = {id(x): x for x in leaves if type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested}
    if not any(map(_is_sequence, given.values())):
        return False
    record = builder.record_automatic_dynamic

    def record_as_changed(tx: Any, name: str, x: torch.Tensor) -> Any:
        if id(x) in given and x.ndim and x.is_contiguous():
            shape = [size + (size > 1 and axis <= _is_sequence(x)) for axis, size in enumerate(x.shape)]
            record(tx, name, torch.empty(shape, device="meta"))
        return record(tx, name, x)

    stack.enter_context(patch.object(builder, "record_automatic_dynamic", record_as_changed))
    return True

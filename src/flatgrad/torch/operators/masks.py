"""Indexing by masks. The number of true elements is a shape, so a program checks it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from flatgrad.torch.lowering import rewrites

aten = torch.ops.aten


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_indices(indices: Sequence[Any]) -> list[Any]:
    return [part for index in indices for part in (index.nonzero().unbind(1) if _is_mask(index) else [index])]


@rewrites("nonzero")
def _nonzero(x: Any) -> Any:
    is_true = (x != 0).reshape(-1)
    count: Any = is_true.sum().item()
    slots = torch.where(is_true, is_true.cumsum(0) - 1, count)
    places = slots.new_zeros(count + 1).scatter(0, slots, torch.arange(slots.shape[0]))[:count]
    axes = [places // math.prod(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape)]
    return torch.stack(axes, 1) if axes else places.new_zeros(count, 0)


@rewrites("index _unsafe_index")
def _masked_index(x: Any, indices: Sequence[Any]) -> Any:
    return aten.index(x, _as_indices(indices)) if any(map(_is_mask, indices)) else NotImplemented


@rewrites("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[places].reshape(x.shape), x)


@rewrites("diagonal_scatter")
def _diagonal_scatter(x: Any, values: Any, *settings: Any) -> Any:
    result = x.clone()
    result.diagonal(*settings).copy_(values)
    return result


@rewrites("masked_select")
def _masked_select(x: Any, mask: Any) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return aten.index(x.reshape(-1), [mask.reshape(-1)])


@rewrites("index_put _unsafe_index_put _index_put_impl")
def _masked_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False, *_: Any) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    if len(indices) == 1 and (values.numel() == 1 or values.ndim <= x.ndim - indices[0].ndim):
        mask = indices[0].bool().reshape(*indices[0].shape, *[1] * (x.ndim - indices[0].ndim))
        values = values.reshape(()) if values.numel() == 1 else values
        return torch.where(mask, x + values if accumulate else values, x)
    return aten.index_put(x, _as_indices(indices), values, accumulate)

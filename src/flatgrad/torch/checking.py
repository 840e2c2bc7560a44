"""The comparison of a new program with PyTorch, which is our only check for a miscompile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from flatgrad.torch.memory import return_freed_memory, snapshot
from flatgrad.torch.results import TracedCall

Observation = dict[str, list[Any]]
_MOVES = "moves"
_MOST_MOVES = 2**20
_KEPT = 2**15
"""Both runs' copies of all gradients and moments would take eight times the model, so large ones are condensed."""


def difference(
    graph: TracedCall, args: Sequence[Any], eager: Callable[..., Any], ours: Callable[..., Any], tolerance: float
) -> str | None:
    """Run both, and take back what they change. Says what differs, if anything does."""
    expected = _observe(graph, args, eager)
    return_freed_memory()
    found = _observe(graph, args, ours)
    # Adam makes a whole step of the rounding that is left where a gradient cancels. So only most elements must agree.
    moves = list(zip(expected.pop(_MOVES), found[_MOVES], strict=True))
    strays = sum(int((~torch.isclose(own, move, 10 * tolerance, 1e-6, equal_nan=True)).sum()) for move, own in moves)
    if strays > 0.6 * sum(move.numel() for move, _ in moves) + 8:
        return "the update of the parameters differs"
    for subject, references in expected.items():
        sizes = [_norm(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else 0.0 for x in references]
        floor = max((size for size in sizes if size < float("inf")), default=0) / 10 + 1e-4
        for own, reference, size in zip(found[subject], references, sizes, strict=True):
            if not isinstance(own, torch.Tensor) or not isinstance(reference, torch.Tensor):
                if (own is None) != (reference is None) and _norm(reference if own is None else own):
                    return f"{subject} is missing"
            elif own.shape != reference.shape or own.dtype != reference.dtype:
                return f"{subject} has shape {tuple(own.shape)} and {own.dtype}"
            elif own.is_floating_point():
                gap = _norm(torch.where(own == reference, 0, own - reference).masked_fill(~reference.isfinite(), 0))
                if not gap <= tolerance * (_norm(reference.nan_to_num(0, 0, 0)) + floor) and size == size:
                    return f"{subject} of shape {tuple(own.shape)} is off by {gap:.3g}, at a size of {size:.3g}"
            elif (own != reference).sum() > own.numel() / 2 + 4:  # rounding may turn a few ties
                return f"{subject} of shape {tuple(own.shape)} has other values"
    return None


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _observe(graph: TracedCall, args: Sequence[Any], run: Callable[..., Any]) -> Observation:
    written = [live.tensor for live in graph.live if live.last is not live.first]
    counted = [tensor for tensor in written if not tensor.is_inference()]
    versions, grad_mode = [tensor._version for tensor in counted], torch.is_grad_enabled()
    contents = [(tensor.data, snapshot(tensor.data)) for tensor in written]
    attributes = [(owner, name, getattr(owner, name)) for owner, name, _ in graph.assignments]
    is_node = any(each.sources for each in graph.allocations) and not (graph.optimizers or graph.differentiated)
    sources = {id(source) for each in graph.allocations for source in each.sources}
    # Copies of the leaves, so that no hook of the user's sees this backward pass.
    given = [x.detach().requires_grad_() if is_node and id(x) in sources else x for x in args]
    given = [x.detach() if _gains_history(x, written) else x for x in given]
    stride = sum(x.numel() for x in written if x.requires_grad) // _MOST_MOVES | 1
    try:
        results = [torch.tensor(x) if isinstance(x, int | float) else x for x in run(*given)]
        seen = {
            "a result": [_copy(x) for x in results],
            "a tensor that it writes": [
                *(_sketch(x, x) for x in written if not x.requires_grad),
                *(_copy(x) for x, name, _ in attributes if name == "data"),
            ],
            _MOVES: [
                _flat(now, now)[::stride] - _flat(before, now)[::stride]
                for x, (now, before) in zip(written, contents, strict=True)
                if x.requires_grad
            ],
            "a gradient": [_sketch(owner.grad, owner) for owner, name, _ in attributes if name == "grad"],
        }
        if is_node:
            seen["a gradient"] += _gradients(
                results, [x for x, arg in zip(given, args, strict=True) if id(arg) in sources]
            )
        return seen
    finally:
        torch.set_grad_enabled(grad_mode)
        for owner, name, before in attributes:
            setattr(owner, name, before)
        for alias, before in contents:
            alias.copy_(before)
        torch._C._autograd._unsafe_set_version_counter(counted, versions)


def _gains_history(arg: Any, written: Sequence[torch.Tensor]) -> bool:
    return type(arg) is torch.Tensor and not arg.requires_grad and any(arg is tensor for tensor in written)


def _copy(result: Any) -> Any:
    return result.detach().clone() if isinstance(result, torch.Tensor) else None


def _flat(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """In the order in which `like` lies in memory, so that channels last need no copy."""
    return tensor.detach().permute(sorted(range(like.ndim), key=like.stride, reverse=True)).flatten()


def _sketch(tensor: Any, like: torch.Tensor) -> Any:
    """A copy or, of many finite floats, sums with mixed signs, to which all contribute and which keep distances."""
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel() >= 2 * _KEPT):
        return _copy(tensor)
    flat, (count, rest) = _flat(tensor, like), divmod(tensor.numel(), _KEPT)
    signs = torch.arange(1, count + 1, dtype=flat.dtype).square().sin().sign()
    sums = torch.cat([signs @ flat[rest:].view(count, _KEPT), flat[:rest]])
    return sums if sums.isfinite().all() else _copy(tensor)


def _gradients(results: Sequence[Any], sources: Sequence[torch.Tensor]) -> Sequence[torch.Tensor | None]:
    outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    seeds = [torch.arange(1, x.numel() + 1).sin().reshape(x.shape).to(x.dtype) for x in outputs]
    try:
        return torch.autograd.grad(outputs, sources, seeds, allow_unused=True)
    except RuntimeError:  # PyTorch cannot go back through this, and the user may never ask it to
        return [None] * len(sources)

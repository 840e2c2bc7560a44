"""A node's backward pass in PyTorch, for what its program cannot give. The function runs again for it."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch._C import _has_storage

from flatgrad.errors import UnsupportedError
from flatgrad.torch.memory import picker
from flatgrad.torch.recording import refusal
from flatgrad.torch.results import Allocation, TracedCall
from flatgrad.torch.session import Session

Gradients = Sequence[torch.Tensor | None]
_version = attrgetter("_version")


class InnerResult(NamedTuple):
    """One from which another follows. Autograd sees only the part of its gradient that comes from outside."""

    tensor: "weakref.ref[torch.Tensor]"
    hooks: dict[int, Callable[..., Any]]

    def is_observed(self) -> bool:
        return bool(self.hooks) or getattr(self.tensor(), "retains_grad", False)


class ForwardCall(NamedTuple):
    """
    Attributes:
        watched, versions: The inputs that must be as they were, and their version counters then.
    """

    eager: Callable[..., Any]
    args: Sequence[Any]
    sources: Sequence[torch.Tensor]
    watched: Sequence[torch.Tensor]
    versions: list[int]
    inner: list[InnerResult]


class Recomputation:
    """Is possible where a second run gives the same values."""

    def __init__(
        self,
        graph: TracedCall,
        tensors: Sequence[torch.Tensor],
        outputs: Sequence[Allocation],
        session: Session,
        place: str,
    ) -> None:
        self._session, self._place, self._inner = session, place, graph.inner
        bases = [getattr(result, "base", None) for result in graph.results]
        self._returned = [next((i for i, base in enumerate(bases) if base is each), None) for each in outputs]
        is_whole = all(i is not None and graph.results[i].view is None for i in self._returned)
        has_effects = graph.assignments or any(live.last is not live.first for live in graph.live)
        self._is_possible = is_whole and not (graph.is_random or has_effects)
        self._watched = picker(i for i, x in enumerate(tensors) if self._is_possible and not x.is_inference())

    def note(
        self,
        eager: Callable[..., Any],
        args: Sequence[Any],
        tensors: Sequence[torch.Tensor],
        sources: Sequence[torch.Tensor],
        results: Sequence[Any],
    ) -> ForwardCall:
        inner, watched = [], self._watched(tensors)
        for position in self._inner:
            # `register_hook` now fills this, and does not tell autograd, which would call them with a part.
            hooks = results[position]._backward_hooks = OrderedDict[int, Any]()
            inner.append(InnerResult(weakref.ref(results[position]), hooks))
        return ForwardCall(eager, args, sources, watched, list(map(_version, watched)), inner)

    def reason(self, call: ForwardCall, given: Gradients) -> UnsupportedError | None:
        """Why the program will not do for this backward pass."""
        if torch.is_grad_enabled():
            advice = "Compile a function that holds the whole loss, with its call of torch.autograd.grad."
            return refusal("create_graph=True from outside the compiled function", advice, self._place)
        if any(map(InnerResult.is_observed, call.inner)):
            advice = "Compile the parts before and after that tensor on their own."
            return refusal("a hook or retain_grad on a result from which another follows", advice, self._place)
        if not all(gradient is None or _has_storage(gradient) for gradient in given):
            return refusal("a batch of backward passes", "Leave out vectorize or is_grads_batched.", self._place)
        return None

    def backward(self, call: ForwardCall, given: Gradients, reason: UnsupportedError) -> Gradients:
        if not self._is_possible or list(map(_version, call.watched)) != call.versions:
            raise reason
        self._session.fall_back(reason)
        with torch.enable_grad():
            # Views, so that a gradient ends here even where one argument was computed from another.
            views = {id(source): source.view_as(source) for source in call.sources}
            results = call.eager(*(views.get(id(arg), arg) for arg in call.args))
        seeds = {i: dy for i, dy in zip(self._returned, given, strict=True) if i is not None and dy is not None}
        for position, inner in zip(self._inner, call.inner, strict=True):
            for hook in inner.hooks.values():
                results[position].register_hook(hook)
            if (tensor := inner.tensor()) is not None and tensor.retains_grad:
                results[position].register_hook(partial(_retain, tensor, seeds.get(position, 0)))
        ends = [views[id(x)] if any(x is arg for arg in call.args) else x for x in call.sources]
        outputs = [results[position] for position in seeds]
        return torch.autograd.grad(
            outputs, ends, list(seeds.values()), create_graph=torch.is_grad_enabled(), allow_unused=True
        )


def _retain(tensor: torch.Tensor, outer: torch.Tensor | int, gradient: torch.Tensor) -> None:
    """Autograd has added the `outer` part already."""
    tensor.grad = (0 if tensor.grad is None else tensor.grad - outer) + gradient

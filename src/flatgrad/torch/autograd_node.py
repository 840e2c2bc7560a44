"""A program's backward half as one node of PyTorch's autograd."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress, starmap
from time import perf_counter
from typing import Any, Self

import torch

from flatgrad.core.program import Program
from flatgrad.torch.assembly import Assembly, tripped
from flatgrad.torch.dynamo import never_trace
from flatgrad.torch.memory import Layout, address, allocate, layout_of, picker, resolved, span
from flatgrad.torch.recording import refusal
from flatgrad.torch.results import Allocation, TracedCall
from flatgrad.torch.session import ProgramRecord, Session

Gradients = Sequence[torch.Tensor | None]
_MOST_KEPT_ZEROS = 1 << 14


class AutogradNode:
    """Each forward call has saved values of its own, so that several may wait for their backward pass."""

    def __init__(
        self,
        assembly: Assembly,
        graph: TracedCall,
        tensors: Sequence[torch.Tensor],
        fresh: Sequence[Allocation],
        session: Session,
        record: ProgramRecord,
    ) -> None:
        assert assembly.backward is not None
        self._native, self._saved_bytes, sources, self._source_layouts, self._kept_numbers = assembly.backward
        self._guards, self._session, self._record = assembly.guards, session, record
        self._outputs = picker(number for number, each in enumerate(fresh) if each.sources)
        self._sources, self._kept = picker(sources), picker(self._kept_numbers)
        outputs = self._outputs(fresh)
        self._output_layouts = [(each.value.shape, each.strides, each.value.dtype) for each in outputs]
        self._kept_layouts = list(map(layout_of, self._kept(tensors)))
        self._source_ids = list(map(id, self._sources(tensors)))
        self._reaches = [set(map(id, output.sources)) for output in outputs]

        # A second derivative runs the function again, in PyTorch. That must give the same values.
        bases = [getattr(result, "base", None) for result in graph.results]
        self._returned = [next((i for i, base in enumerate(bases) if base is each), None) for each in outputs]
        is_whole = all(i is not None and graph.results[i].view is None for i in self._returned)
        has_effects = graph.assignments or any(live.last is not live.first for live in graph.live)
        self._can_repeat = is_whole and not (graph.is_random or has_effects)
        record.is_node = True

    def bind(self, sizes: Sequence[int], forward: Program) -> Self:
        """With the sizes of its forward half, which has checked the guards of both."""
        bound, native = copy.copy(self), self._native.bind(sizes)
        assert native is not None
        bound._native, (bound._saved_bytes,) = native, forward.resolve([self._saved_bytes])
        bound._output_layouts = resolved(forward, self._output_layouts)
        bound._source_layouts = resolved(forward, self._source_layouts)
        return bound

    def saved_values(self) -> torch.Tensor:
        return allocate((self._saved_bytes,), (1,), torch.uint8)

    def record(
        self, tensors: Sequence[Any], fresh: list[Any], saved: torch.Tensor, addresses: list[int], *call: Any
    ) -> None:
        """Give the outputs among the `fresh` tensors their place in autograd's graph."""
        sources = self._sources(tensors)
        _apply((self, self._outputs(fresh), (saved, *self._kept(tensors)), addresses, (*call, sources)), *sources)

    def backward(self, saved: Sequence[torch.Tensor], addresses: list[int], given: Gradients) -> Gradients:
        addresses = list(addresses)
        for number, tensor, layout in zip(self._kept_numbers, saved[1:], self._kept_layouts, strict=True):
            if address(tensor) != addresses[number]:
                if layout_of(tensor) != layout:
                    raise RuntimeError("A parameter changed its shape or type between the forward and backward pass.")
                addresses[number] = address(tensor)
        addresses[-1] = address(saved[0])
        seeds = list(map(_laid_out, given, self._output_layouts))
        gradients: list[Any] = list(starmap(allocate, self._source_layouts))
        with self._session.lock:
            started = perf_counter()
            if not self._native.call([*addresses, *map(address, seeds), *map(address, gradients)]):
                guard = tripped(self._guards)
                raise guard.error(guard.message)
            self._record.backward_seconds += perf_counter() - started
        if not all(is_used := [gradient is not None for gradient in given]):
            reached = set[int]().union(*compress(self._reaches, is_used))  # an unused output gives no gradient
            return [x if key in reached else None for key, x in zip(self._source_ids, gradients, strict=True)]
        return gradients

    def differentiable_backward(
        self, given: Gradients, eager: Callable[..., Any], args: Sequence[Any], sources: Sequence[torch.Tensor]
    ) -> Gradients:
        advice = "Compile a function that holds the whole loss, with its call of torch.autograd.grad."
        error = refusal("create_graph=True from outside the compiled function", advice, self._record.place)
        if not self._can_repeat:
            raise error
        self._session.fall_back(error)
        # Views, so that a gradient ends here even where one argument was computed from another.
        views = {id(source): source.view_as(source) for source in sources}
        results = eager(*(views.get(id(arg), arg) for arg in args))
        pairs = [(results[i], dy) for i, dy in zip(self._returned, given, strict=True) if dy is not None]
        ends = [views[id(x)] if any(x is arg for arg in args) else x for x in sources]
        outputs, seeds = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, ends, seeds, create_graph=True, allow_unused=True)


@lru_cache(32)
def _zeros(layout: Layout) -> torch.Tensor:
    """Programs only read the gradients that they are given."""
    return allocate(*layout).zero_()


def _laid_out(gradient: torch.Tensor | None, layout: Any) -> torch.Tensor:
    if gradient is None:
        return _zeros(layout) if span(*layout[:2]) <= _MOST_KEPT_ZEROS else allocate(*layout).zero_()
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    is_ready = gradient.stride() == layout[1] and not (gradient.is_neg() or gradient._is_zerotensor())
    return gradient if is_ready else allocate(*layout).copy_(gradient)


class Compiled(torch.autograd.Function):
    """The program has run already, since a guard may have sent the call elsewhere."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.node, outputs, saved, ctx.addresses, ctx.call = call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @never_trace
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *ctx.node.differentiable_backward(given, *ctx.call)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call = None
        return None, *ctx.node.backward(saved, ctx.addresses, given)


_apply = super(torch.autograd.Function, Compiled).apply  # without the wrapper for functorch, which Dynamo has ruled out

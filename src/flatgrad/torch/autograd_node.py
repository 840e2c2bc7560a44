"""A program's backward half as one node of PyTorch's autograd."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from itertools import starmap
from time import perf_counter
from typing import Any, Self

import torch

from flatgrad.core.program import Program
from flatgrad.torch.assembly import Assembly, tripped
from flatgrad.torch.dynamo import never_trace
from flatgrad.torch.memory import Layout, address, allocate, layout_of, picker, resolved, span
from flatgrad.torch.recomputation import Gradients, Recomputation
from flatgrad.torch.results import Allocation, TracedCall
from flatgrad.torch.session import ProgramRecord, Session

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
        self.sources, self._kept = picker(sources), picker(self._kept_numbers)
        outputs = self._outputs(fresh)
        self._output_layouts = [(each.value.shape, each.strides, each.value.dtype) for each in outputs]
        self._kept_layouts = list(map(layout_of, self._kept(tensors)))
        self._source_ids = list(map(id, self.sources(tensors)))
        self._reaches = [{id(output.sources[i]) for i in output.reached} for output in outputs]

        self.recomputation = Recomputation(graph, tensors, outputs, session, record.place)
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

    def record(self, tensors: Sequence[Any], fresh: list[Any], saved: torch.Tensor, addresses: list[int]) -> Any:
        """Give the outputs among the `fresh` tensors their place in autograd's graph, and return that."""
        call = self, self._outputs(fresh), (saved, *self._kept(tensors)), addresses
        return _apply(call, *self.sources(tensors))[0].grad_fn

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
        used = [reached for reached, gradient in zip(self._reaches, given, strict=True) if gradient is not None]
        if len(reached := set[int]().union(*used)) < len(gradients):  # the others get None, as in PyTorch
            return [x if key in reached else None for key, x in zip(self._source_ids, gradients, strict=True)]
        return gradients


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
        ctx.node, outputs, saved, ctx.addresses = call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @never_trace
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        if reason := ctx.node.recomputation.reason(ctx.call, given):
            return None, *ctx.node.recomputation.backward(ctx.call, given, reason)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.call = None
        return None, *ctx.node.backward(saved, ctx.addresses, given)


_apply = super(torch.autograd.Function, Compiled).apply  # without the wrapper for functorch, which Dynamo has ruled out

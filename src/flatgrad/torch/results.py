"""A traced call as a whole: where its tensors come from, and what it hands back to Python."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import GlobalStateGuard

from flatgrad.core.sizes import Symbols
from flatgrad.torch.fake_tensors import concrete
from flatgrad.torch.graph import AtenCall, Geometry, Live, Memory, Value
from flatgrad.torch.optimizers import OptimizerInputs
from flatgrad.torch.recording import refusal
from flatgrad.torch.scalars import Scalar
from flatgrad.torch.tracing import Tracer, leaves_of, origins_of


@dataclass(eq=False)
class Allocation:
    """A tensor that is new in each call.

    Attributes:
        sources: The tensors from outside that its gradient reaches, if it is an output of a node of autograd.
        reached: The numbers of those whose gradient is not None.
    """

    value: Value
    strides: tuple[int, ...]
    sources: list[torch.Tensor] = field(default_factory=list)
    reached: list[int] = field(default_factory=list)


class Alias(NamedTuple):
    """A tensor in the memory of another: one from outside, or a new one. Without a `view` it is that tensor itself."""

    base: Allocation | torch.Tensor
    view: Geometry | None = None
    is_detached: bool = False
    is_leaf: bool = False


class AttributeWrite(NamedTuple):
    """`setattr(owner, name, result)`, after the program."""

    owner: torch.Tensor
    name: str
    result: Alias | None


@dataclass
class TracedCall:
    """All tensors in it are those of the call that was traced.

    Attributes:
        live: The tensors from outside.
        strides: Those of each, by its first value.
        versioned: Those whose version counters move.
        numbers: The value for each Python number among the arguments, by its position.
        optimizers: Each with a value for each of its numbers.
        first_gradients: The tensors whose `grad` is read, each with what it was.
        differentiated: The tensors from outside at which its own backward passes end.
        results: For each that the function returns, an `Alias`, the `Value` of a Python number, or a constant.
        inner: The positions of the results through which the gradient of another passes.
        grad_mode: What it leaves autograd's switch at, if it changes that.
        symbols: Those of its sizes, if they are open.
    """

    nodes: list[AtenCall]
    live: list[Live]
    strides: dict[Value, tuple[int, ...]]
    versioned: list[torch.Tensor]
    numbers: dict[int, Value]
    optimizers: list[tuple[OptimizerInputs, list[Value]]]
    first_gradients: list[tuple[torch.Tensor, torch.Tensor | None]]
    differentiated: list[torch.Tensor]
    allocations: list[Allocation]
    results: list[Any]
    inner: list[int]
    assignments: list[AttributeWrite]
    is_random: bool
    grad_mode: bool | None
    symbols: Symbols | None = None


def trace(function: Callable[[Sequence[Any]], Sequence[Any]], tracer: Tracer) -> TracedCall:
    """Leaves all tensors as they were, also if it fails."""
    recording, grad_mode, settings = tracer.recording, torch.is_grad_enabled(), GlobalStateGuard()
    try:
        with tracer.tracing():
            returned = function(tracer.given)
            last_grad_mode = torch.is_grad_enabled()
            with torch._C.DisableTorchFunction():
                with tracer.operators.paused():
                    outputs = _Outputs(tracer, returned)
                if any(allocation.sources for allocation in outputs.allocations):
                    tracer.trace_backward_functions()
                    outputs.note_reached()
    finally:
        torch.set_grad_enabled(grad_mode)
        versioned = recording.undo_writes()
    if not settings.check():
        raise refusal("a lasting change of PyTorch's global settings", "Make it outside.")
    real = tracer.real
    for own, arg in zip(tracer.given, tracer.args, strict=True):
        if concrete(own) is not own and (recording.is_known(arg) or id(arg) in tracer.gradients):
            raise refusal("a tensor that reaches the function in two ways", "Pass it once.")
    return TracedCall(
        recording.nodes,
        [Live(real(tensor), first, last) for tensor, first, last in recording.live],
        {live.first: live.tensor.stride() for live in recording.live},
        [real(live.tensor) for live in recording.live if id(live.tensor) in versioned],
        {position: x.value for position, x in enumerate(tracer.given) if isinstance(x, Scalar)},
        [(inputs, [x.value for x in numbers]) for inputs, numbers in tracer.optimizers.values()],
        [(real(x), first) for x, first in tracer.first_gradients.values() if outputs.is_outside(x)],
        [real(x) for x in tracer.differentiated.values() if recording.is_live(x)],
        outputs.allocations,
        outputs.results,
        outputs.inner,
        outputs.assignments,
        tracer.operators.is_random,
        None if last_grad_mode == grad_mode else last_grad_mode,
    )


def _is_output(alias: Alias) -> bool:
    """Of a node of autograd."""
    return isinstance(alias.base, Allocation) and bool(alias.base.sources) and not alias.is_detached


class _Outputs:
    """Results that share memory in PyTorch share it here too."""

    def __init__(self, tracer: Tracer, returned: Sequence[Any]) -> None:
        self._tracer, self._recording = tracer, tracer.recording
        recording, first = tracer.recording, tracer.first_gradients
        gradients = [
            (owner, "grad", gradient)
            for owner, gradient in tracer.gradients.values()
            if id(owner) not in first or first[id(owner)][1] is not gradient
        ]
        changes = [change for change in gradients if self.is_outside(change[0])]
        changes += [(owner, "data", data) for owner, _, data in recording.rebound.values()]
        tensors = {id(x): x for x in (*returned, *(new for *_, new in changes)) if isinstance(x, torch.Tensor)}
        if any(id(owner) in tensors and new is not None for owner, _, new in gradients if not self.is_outside(owner)):
            raise refusal("a result that has a `grad` of its own", "Return the gradient, and detach the tensor.")
        self._returned = set(tensors)
        for tensor in tensors.values():
            recording.note_origin(tensor)
        self._sharers = Counter(recording.memory(tensor) for tensor in tensors.values())
        self._bases: dict[Memory, Allocation] = {}
        self.allocations: list[Allocation] = []
        self._allocated: list[torch.Tensor] = []
        aliases = {key: self._alias(tensor) for key, tensor in tensors.items()}
        self.results = [x.value if isinstance(x, Scalar) else aliases.get(id(x), x) for x in returned]
        ends = [tensors[key] for key, alias in aliases.items() if alias.view is None and _is_output(alias)]
        edges = {edge for origin in origins_of(ends) for edge in origin.next_functions}
        inner = {key for key, x in tensors.items() if _is_output(aliases[key]) and (x.grad_fn, x.output_nr) in edges}
        self.inner = list({id(x): position for position, x in enumerate(returned) if id(x) in inner}.values())
        self.assignments = [
            AttributeWrite(tracer.real(owner), name, aliases.get(id(new))) for owner, name, new in changes
        ]
        for tensor, first_value, last in recording.live:
            if last is not first_value and not tensor.is_leaf and self._sources(tensor):
                raise refusal("a write with a gradient into a tensor from outside", "Detach what is written.")

    def is_outside(self, tensor: torch.Tensor) -> bool:
        return self._recording.is_live(tensor) or not self._recording.is_known(tensor)

    def _alias(self, tensor: torch.Tensor) -> Alias:
        recording, memory = self._recording, self._recording.memory(tensor)
        if recording.is_live(tensor):
            return Alias(self._tracer.real(tensor))
        is_leaf = tensor.is_leaf and tensor.requires_grad
        is_shared = recording.is_live(memory.base) or self._sharers[memory] > 1
        if not is_shared or (tensor.requires_grad and recording.has_own_origin(memory)):
            return Alias(self._allocate(tensor, torch.empty_like(tensor, device="meta").stride()), is_leaf=is_leaf)
        view = Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - memory.geometry.offset)
        if recording.is_live(memory.base):
            return Alias(self._tracer.real(memory.base), view, not tensor.requires_grad)
        if memory not in self._bases:
            if Geometry.of(memory.base) != memory.geometry:
                raise refusal("a result whose shape was changed in place", "Use the operator without the underscore.")
            self._bases[memory] = self._allocate(memory.base, memory.geometry.strides)
        return Alias(self._bases[memory], None if tensor is memory.base else view, not tensor.requires_grad)

    def _allocate(self, tensor: torch.Tensor, strides: tuple[int, ...]) -> Allocation:
        self.allocations.append(Allocation(self._recording.value(tensor), strides, self._sources(tensor)))
        self._allocated.append(tensor)
        return self.allocations[-1]

    def note_reached(self) -> None:
        for allocation, tensor in zip(self.allocations, self._allocated, strict=True):
            if allocation.sources:
                leaves = {id(self._tracer.real(leaf)) for leaf in leaves_of([tensor], self._tracer.taken)}
                allocation.reached = [i for i, source in enumerate(allocation.sources) if id(source) in leaves]

    def _sources(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """None where the function's own backward pass has freed the way."""
        if tensor.is_leaf or not self._tracer.spent.isdisjoint(origins_of([tensor])):
            return []
        leaves = leaves_of([tensor])
        if any(id(leaf) in self._returned and not self._recording.is_live(leaf) for leaf in leaves):
            raise refusal("a result that depends on a leaf made in the same call", "Call requires_grad_ before it.")
        return [self._tracer.real(leaf) for leaf in leaves if self._recording.is_live(leaf)]

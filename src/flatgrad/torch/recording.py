"""Follows PyTorch's tensors through views and writes in place, and writes operators down on their values."""

import os
import sys
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

import flatgrad
from flatgrad.errors import UnsupportedError
from flatgrad.torch.fake_tensors import concrete
from flatgrad.torch.graph import AtenCall, Backward, Geometry, Live, Memory, Value, instances_in, with_instances
from flatgrad.torch.memory import snapshot

_OWN = os.path.dirname(flatgrad.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep

current_place = ContextVar[str | None]("current_place", default=None)
"""The user's line for the node of Dynamo's graph that is being traced. Its frame is not on the stack."""


def is_internal(filename: str) -> bool:
    return filename.startswith((_OWN, _TORCH))


def place() -> str:
    """The innermost line that is neither ours nor PyTorch's."""
    if known := current_place.get():
        return known
    frame = sys._getframe(1)
    while frame.f_back and (is_internal(frame.f_code.co_filename) or frame.f_code.co_filename.startswith("<eval")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def refusal(what: str, advice: str, where: str | None = None) -> UnsupportedError:
    return UnsupportedError(f"flatgrad cannot compile {what}, at {where or place()}. {advice}")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return instances_in(torch.Tensor, tree)


def is_plain_parameter(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    return issubclass(kind, torch.nn.Parameter) and kind.__torch_function__ is torch.nn.Parameter.__torch_function__


def _is_empty(tensor: torch.Tensor) -> bool:
    """Only an empty fake tensor is asked, and gets a guard. The lowering of the others has its own."""
    return not concrete(tensor).numel() and not tensor.numel()


class _Binding(NamedTuple):
    """
    Attributes:
        version: That of the memory when the tensor had this `value`.
        base: A view keeps it alive.
    """

    tensor: weakref.ref[torch.Tensor]
    memory: Memory
    version: int
    value: Value | None
    base: torch.Tensor | None


class Recording:
    """The values of all tensors that a function has touched. A tensor that it did not make is `live`.

    Other tensors go when the function and autograd let go of them, as in a plain call.

    Attributes:
        blocked: The ids of the present operator's arguments that PyTorch sends no gradient to.
        functions: Uses of `torch.autograd.Function` whose backward pass is still to be traced.
        rebound: Each live tensor whose `data` was assigned, with its first and its last `data`.
    """

    def __init__(self) -> None:
        self.nodes: list[AtenCall] = []
        self.blocked: set[int] = set()
        self.functions: list[tuple[Any, int, Backward]] = []
        self.rebound: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self._known: dict[int, _Binding] = {}
        self._kept: list[torch.Tensor] = []
        self._recent: list[torch.Tensor] = []
        self._live: dict[int, tuple[Memory, Value]] = {}
        self._leaves: dict[int, Value] = {}
        self._versions: dict[int, int] = {}
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._origins: dict[int, Any] = {}
        self._stopped: dict[Value, Value] = {}

    # Values

    def bind(self, tensor: torch.Tensor, value: Value | None, viewing: torch.Tensor | None = None) -> None:
        """None stands for a constant."""
        known, key = self._known, id(tensor)
        weak = weakref.ref(tensor, lambda _: known.pop(key, None))
        memory = Memory(weak, Geometry.of(tensor), value) if viewing is None else self.memory(viewing)
        known[key] = _Binding(weak, memory, memory.version, value, None if memory.base is tensor else memory.base)
        if torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled():  # both are off in a Function's forward
            self._recent.append(tensor)

    def release(self, operands: Iterable[Any]) -> None:
        """After a call. If that used a `torch.autograd.Function`, its inputs must still be found later."""
        recent, self._recent = self._recent, []
        with torch._C.DisableTorchFunction():
            if any(isinstance(tensor.grad_fn, BackwardCFunction) for tensor in recent):
                self._kept += [*recent, *tensors_in(list(operands))]

    def close(self) -> None:
        """Each binding's callback makes a cycle, which would keep the bases of views until the next collection."""
        self._known.clear()
        self._kept, self._recent = [], []

    def is_constant(self, tensor: torch.Tensor) -> bool:
        return _is_empty(tensor) or (self.memory(tensor).whole is None and id(tensor) not in self._origins)

    def is_known(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._known

    def value(self, tensor: torch.Tensor) -> Value:
        """What it holds now."""
        if self.is_constant(tensor):
            return Value.fixed(tensor)
        _, memory, version, value, _ = self._known[id(tensor)]
        if version != memory.version or value is None:
            value, geometry = memory.whole, Geometry.of(tensor)
            if geometry != memory.geometry:
                value = self.add("viewed", (value, memory.geometry, geometry), {}, tensor)[0]
            self.bind(tensor, value, tensor)
        assert value is not None
        return value

    def add(self, name: str, args: Any, kwargs: Any, results: Any) -> list[Any]:
        """Write an operator down, and return a value for each of the tensors that it gave."""
        node = AtenCall(name, args, kwargs, [], place())
        varies = any(value.varies for value in node.inputs)
        node.results = [
            None if y is None else Value.like(y, varies=varies and y.is_floating_point()) for y in tree_leaves(results)
        ]
        self.nodes.append(node)
        return node.results

    def operands(self, args: Any, kwargs: Any) -> tuple[Any, Any, bool]:
        """The arguments with values for tensors, and whether a gradient passes to none of them."""
        passing = [t for t in tensors_in((args, kwargs)) if id(t) not in self.blocked and not self.is_constant(t)]
        is_frozen = not any(self.value(tensor).varies for tensor in passing)
        convert = self.value if is_frozen else self.operand
        args, kwargs = with_instances(torch.Tensor, convert, (args, kwargs))
        return args, kwargs, is_frozen

    def operand(self, tensor: torch.Tensor) -> Value:
        value = self.value(tensor)
        if not (value.varies and id(tensor) in self.blocked):
            return value
        if value not in self._stopped:
            (self._stopped[value],) = self.add("stop", (value,), {}, tensor)
            self._stopped[value].varies = False
        return self._stopped[value]

    def add_operator(self, name: str, operands: tuple[Any, Any, bool], results: Any) -> list[Any]:
        args, kwargs, is_frozen = operands
        values = self.add(name, args, kwargs, results)
        if is_frozen:
            self.nodes[-1].is_frozen = any(value.varies for value in self.nodes[-1].inputs)
            for value in filter(None, values):
                value.varies = False
        return values

    def memory(self, tensor: torch.Tensor) -> Memory:
        if id(tensor) not in self._known:
            if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_complex() or tensor.is_neg():
                raise refusal(
                    f"a tensor of {tensor.dtype} and {tensor.layout} on {tensor.device}",
                    "It takes dense, real tensors on the CPU.",
                )
            if type(concrete(tensor)) is not torch.Tensor and not is_plain_parameter(tensor):
                raise refusal(f"a {type(tensor).__name__}", "It takes plain tensors and parameters.")
            self.bind(tensor, first := Value.like(tensor, varies=tensor.requires_grad))
            self._kept.append(tensor)
            self._live[id(tensor)] = self._known[id(tensor)].memory, first
            self._versions[id(tensor)] = 0 if tensor.is_inference() else tensor._version
        return self._known[id(tensor)].memory

    def is_live(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._live

    def first_value(self, tensor: torch.Tensor) -> Value:
        """What its gradient is taken by: a live tensor as the call began, or a leaf that the function made."""
        self.note_origin(tensor)
        return self._live[id(tensor)][1] if self.is_live(tensor) else self._leaves[id(tensor)]

    def has_own_origin(self, memory: Memory) -> bool:
        """Whether a tensor in it is a new leaf, or has a backward pass of the user's."""
        return any(self._known[each].memory is memory for each in self._origins)

    # Gradients

    def note_origin(self, tensor: torch.Tensor) -> None:
        """Where PyTorch's backward pass ends at a tensor, or is the user's own, ours must do the same."""
        origin = tensor.grad_fn
        is_custom = isinstance(origin, BackwardCFunction)
        if not tensor.requires_grad or (origin is not None and not is_custom) or _is_empty(tensor):
            return
        self.memory(tensor)
        if id(tensor) in self._live or self._origins.get(id(tensor), False) is origin:
            return
        if is_custom:
            edges = [self._at_edge(*edge) for edge in origin.next_functions]
            inputs = [None if edge is None else self.value(edge) for edge in edges]
            self.functions.append((origin, tensor.output_nr, backward := Backward(Value.like(tensor))))
            (value,) = self.add("function", (self.value(tensor), inputs, backward), {}, tensor)
        else:
            (value,) = self.add("leaf", (self.value(tensor),), {}, tensor)
            self._leaves[id(tensor)] = value
        value.varies, self._origins[id(tensor)] = True, origin
        self._kept.append(tensor)
        memory = self.memory(tensor)
        self.bind(tensor, value, None if memory.base is tensor or memory.whole is None else tensor)

    def _at_edge(self, origin: Any, number: int) -> torch.Tensor | None:
        if origin is None:
            return None
        if hasattr(origin, "variable"):
            tensor = origin.variable
        else:
            tensor = next(t for t in self._kept + self._recent if t.grad_fn is origin and t.output_nr == number)
        self.note_origin(tensor)
        return tensor

    def before_view(self, tensor: torch.Tensor) -> None:
        """A view of a constant that is written down follows a size. So their memory is a constant no more."""
        if self.memory(tensor).whole is None:
            self.before_write(tensor)

    # Writes

    def before_write(self, tensor: torch.Tensor) -> None:
        """Keep what a write that is not constant is about to destroy."""
        memory = self.memory(tensor)
        if memory.whole is None:
            memory.whole = Value.fixed(memory.base)
        elif id(memory.base) in self._live and not memory.version:
            self._originals.append((alias := concrete(memory.base).data, snapshot(alias)))

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        memory, geometry, whole = self.memory(tensor), Geometry.of(tensor), value
        assert memory.whole is not None
        if id(tensor) in self.blocked and memory.base.requires_grad:  # PyTorch's backward pass does not see the change
            (whole,) = self.add("replaced", (self.value(tensor), value), {}, tensor)
            value = whole
        if geometry != memory.geometry:
            (whole,) = self.add("written", (memory.whole, value, memory.geometry, geometry), {}, memory.base)
            whole.shape = memory.geometry.shape
        memory.whole, memory.version = whole, memory.version + 1
        self.bind(tensor, value, tensor)

    def rebind(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """`tensor.data = data`. Views of its former memory keep what they have."""
        if self.memory(data) is self.memory(tensor) and Geometry.of(data) == Geometry.of(tensor):
            return  # as after `tensor.data -= step`
        if (
            not self.is_live(tensor)
            or concrete(tensor) is not tensor
            or (tensor.shape, tensor.dtype) != (data.shape, data.dtype)
        ):
            raise refusal("this assignment to Tensor.data", "Use copy_.")
        value = self.operand(data)
        if tensor.requires_grad:
            (value,) = self.add("replaced", (self.value(tensor), value), {}, tensor)
        first = self.rebound[id(tensor)][1] if id(tensor) in self.rebound else tensor.data
        self.rebound[id(tensor)] = tensor, first, data
        if self.memory(data).whole is None:
            self.memory(data).whole = Value.fixed(self.memory(data).base)
        tensor.data = data
        self.bind(tensor, value, data)

    def undo_writes(self) -> set[int]:
        """Returns the ids of the live tensors whose version counters had moved."""
        for tensor, first, _ in self.rebound.values():
            tensor.data = first
        while self._originals:
            torch.Tensor.copy_(*self._originals.pop())
        tensors = [memory.base for memory, _ in self._live.values() if not memory.base.is_inference()]
        moved = [tensor for tensor in tensors if tensor._version != self._versions[id(tensor)]]
        torch._C._autograd._unsafe_set_version_counter(moved, [self._versions[id(tensor)] for tensor in moved])
        return set(map(id, moved))

    @property
    def live(self) -> list[Live]:
        return [Live(memory.base, first, memory.whole or first) for memory, first in self._live.values()]

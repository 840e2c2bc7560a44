"""One traced call as a native program, with all that must hold before it runs and be done after it."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, repeat, starmap
from operator import attrgetter, is_, itemgetter
from time import perf_counter
from typing import Any, Self

import torch
from torch._C import _increment_version, _set_grad_enabled

from flatgrad.core.garbage import collector_paused
from flatgrad.core.program import Program
from flatgrad.core.sizes import Ratio, Size, are_static
from flatgrad.core.step import Guard
from flatgrad.torch.assembly import Assembly, tripped
from flatgrad.torch.autograd_node import AutogradNode
from flatgrad.torch.graph import Value
from flatgrad.torch.hooks import have_hooks
from flatgrad.torch.memory import (
    AliasGuard,
    Layout,
    address,
    allocate,
    grad_of,
    have_layouts,
    kind_of,
    picker,
    resolved,
    sizes_in,
)
from flatgrad.torch.recording import refusal
from flatgrad.torch.results import Alias, Allocation, AttributeWrite, TracedCall
from flatgrad.torch.session import ProgramRecord, Session

_Tensor = torch.Tensor
_origin = attrgetter("grad_fn")

Getter = Callable[[list[Any], Program], Any]
"""From a call's objects and its bound program."""


def _layout(allocation: Allocation) -> Layout:
    return allocation.value.shape, allocation.strides, allocation.value.dtype


class CallProgram:
    """A call gathers its objects in one list: arguments, optimizer state, other tensors, gradients, new tensors and
    the results that are none of those.

    If the graph's sizes are open, only the copies that `bind` gives can run.
    """

    @collector_paused()
    def __init__(self, graph: TracedCall, args: Sequence[Any], session: Session, record: ProgramRecord) -> None:
        self.is_random, self.record, self._grad_mode = graph.is_random, record, graph.grad_mode
        self.origin: CallProgram | None = None
        self._session = session
        self._optimizers = [inputs for inputs, _ in graph.optimizers]
        places = self._find_places(graph, args)
        tensors = self._take_tensors(graph, args, places)

        pooled, gradients = _plain_gradients(graph)
        fresh = [each for each in graph.allocations if each not in set(gradients)]
        self._layouts, self._owners = list(map(_layout, fresh)), picker(places[id(a.owner)] for a in pooled)
        self._pool = session.pool([a.owner for a in pooled], list(map(_layout, gradients))) if pooled else None

        if graph.symbols:
            graph.symbols.wanted += [*sizes_in(self._layouts), *_returned_sizes(graph)]
        assembly = Assembly(graph, tensors, fresh + gradients, session.backend(tensors), session.key)
        self._native, self._guards, self._integers = assembly.program, assembly.guards, assembly.integers
        self._numbers, record.instructions = picker(graph.numbers), assembly.size
        self.nbytes = assembly.program.nbytes
        self._node = assembly.backward and AutogradNode(assembly, graph, tensors, fresh, session, record)
        self._items = assembly.items
        if self._node and self._grad_mode is None:  # its node needs autograd, which the function may have turned on
            self._grad_mode = torch.is_grad_enabled()

        places |= {id(each): place for place, each in enumerate(fresh, self._known)}
        is_plain = [isinstance(x, Alias) and x.view is None and not x.is_leaf for x in graph.results]
        others = [x for x, plain in zip(graph.results, is_plain, strict=True) if not plain]
        self._getters, later = [self._getter(x, places) for x in others], count(self._known + len(fresh))
        self._results = picker(
            places[id(x.base)] if plain else next(later) for x, plain in zip(graph.results, is_plain, strict=True)
        )
        rest = [a for a in graph.assignments if not any(a is each for each in pooled)]
        self._rebinds = any(each.name == "data" for each in graph.assignments)
        self._cleared = picker(places[id(a.owner)] for a in rest if a.result is None)
        self._assignments = [(places[id(a.owner)], a.name, self._getter(a.result, places)) for a in rest if a.result]

    def _find_places(self, graph: TracedCall, args: Sequence[Any]) -> dict[int, int]:
        """The place of each tensor in a call's list, by its id."""
        state = [tensor for inputs in self._optimizers for tensor in inputs.state]
        gradients = [(owner, gradient) for owner, gradient in graph.first_gradients if gradient is not None]
        known = set(map(id, (*args, *state, *(gradient for _, gradient in gradients))))
        others = [live.tensor for live in graph.live] + [a.owner for a in graph.assignments]
        others += [owner for owner, _ in graph.first_gradients]
        self._held = list({id(tensor): tensor for tensor in others if id(tensor) not in known}.values())
        everything = [*args, *state, *self._held, *(gradient for _, gradient in gradients)]
        places = {id(thing): place for place, thing in reversed(list(enumerate(everything)))}
        if len({id(x) for x in everything if isinstance(x, _Tensor)}) < sum(isinstance(x, _Tensor) for x in everything):
            raise refusal("a tensor that reaches the function in two ways", "Pass it once.", self.record.place)
        self._known = len(everything)

        # An argument that is one of an optimizer's parameters must be the same one in each call.
        members = {id(x) for inputs in self._optimizers for x in inputs.members}
        self._pinned = picker(place for place, arg in enumerate(args) if id(arg) in members)
        self._pinned_ids = list(map(id, self._pinned(args)))
        self._with_gradient = picker(places[id(owner)] for owner, _ in gradients)
        self._gradient_layouts = [kind_of(x) for _, x in gradients], [x.stride() for _, x in gradients]
        self._without_gradient = picker(places[id(x)] for x, gradient in graph.first_gradients if gradient is None)
        self._differentiated = picker(places[id(x)] for x in graph.differentiated)
        self._maybe_inner = picker(places[id(x)] for x in graph.differentiated if type(x) is _Tensor and x.is_leaf)
        self._reads_gradients = bool(graph.first_gradients)
        return places

    def _take_tensors(self, graph: TracedCall, args: Sequence[Any], places: dict[int, int]) -> list[torch.Tensor]:
        """Those from outside, in the order of the program's arguments."""
        written = {id(live.tensor) for live in graph.live if live.last is not live.first}
        first_gradient = self._known - len(self._gradient_layouts[0])

        def is_passing(x: torch.Tensor) -> bool:
            is_given = not len(args) <= places[id(x)] < first_gradient
            return is_given and id(x) not in written and not isinstance(x, torch.nn.Parameter)

        tensors = sorted((live.tensor for live in graph.live), key=is_passing)
        self._tensors = picker(places[id(x)] for x in tensors)
        self._versioned = picker(places[id(x)] for x in graph.versioned)
        self.written = picker(places[key] for key in written)
        numbers = {number for number, x in enumerate(tensors) if id(x) in written}
        varying = {id(x) for x, first, _ in graph.live if not are_static((*first.shape, *graph.strides[first]))}
        self._varying = [number for number, x in enumerate(tensors) if id(x) in varying]
        self._alias_guard = AliasGuard(tensors, sum(not is_passing(x) for x in tensors), numbers)
        if not self._alias_guard.holds(tensors, list(map(address, tensors))):
            advice = "Clone one of them."
            raise refusal("a write into a tensor that shares its memory with another", advice, self.record.place)
        return tensors

    def _getter(self, result: Any, places: dict[int, int]) -> Getter:
        if isinstance(result, Value):
            return lambda *_, item=self._items[result].item: item()
        if not isinstance(result, Alias):
            is_size = type(result) is Size
            return lambda _, native: native.resolve([result])[0] if is_size else result
        base, view, is_detached, is_leaf = itemgetter(places[id(result.base)]), *result[1:]
        if is_leaf:
            return lambda things, _: base(things).requires_grad_()
        if view is None:
            return lambda things, _: base(things)

        def viewed(things: list[Any], native: Program) -> torch.Tensor:
            whole = base(things).detach() if is_detached else base(things)
            shape, strides, (offset,) = map(native.resolve, (view.shape, view.strides, [view.offset]))
            return whole.as_strided(shape, strides, whole.storage_offset() + offset)

        return viewed

    def bind(self, sizes: Sequence[int], args: Sequence[Any]) -> Self | None:
        """The program for a call's open sizes, or None if it does not hold for that call."""
        if (native := self._native.bind(sizes := [size for size in sizes if size > 1])) is None or (
            things := self.gather(args)
        ) is None:
            return None
        tensors = self._tensors(things)
        self._alias_guard = self._alias_guard.resized(tensors, self._varying)
        self._alias_guard.holds(tensors, list(map(address, tensors)))  # so that later copies know where all others lie
        bound = copy.copy(self)
        bound._native, bound._layouts = native, resolved(native, self._layouts)
        bound._node, bound.origin = self._node and self._node.bind(sizes, native), self
        return bound

    def gather(self, args: Sequence[Any]) -> list[Any] | None:
        """A call's objects, or None if the program does not hold for them."""
        things = list(args)
        for optimizer in self._optimizers:
            if not optimizer.follow():
                return None
            things += optimizer.state
        things += self._held
        if self._pinned_ids and list(map(id, self._pinned(args))) != self._pinned_ids:
            return None
        if self._reads_gradients:
            if not all(map(is_, map(grad_of, self._without_gradient(things)), repeat(None))):
                return None
            gradients = list(map(grad_of, self._with_gradient(things)))
            if not have_layouts(gradients, *self._gradient_layouts):
                return None
            things += gradients
        if (leaves := self._differentiated(things)) and (
            have_hooks(leaves) or any(map(_origin, self._maybe_inner(things)))
        ):
            return None
        return things

    def __call__(self, args: Sequence[Any], eager: Callable[..., Any]) -> list[Any] | Guard | None:
        """The results, or the guard that stopped it before any write, or None if it does not hold."""
        if (things := self.gather(args)) is None:
            return None
        tensors = self._tensors(things)
        addresses = list(map(address, tensors))
        if not self._alias_guard.holds(tensors, addresses):
            return None
        if len(self._integers):
            try:
                self._integers[:] = self._numbers(args)
            except OverflowError:
                return None
        fresh = list(starmap(allocate, self._layouts))
        addresses += map(address, fresh)
        if pool := self._pool:
            is_attached = pool.claim(owners := self._owners(things))
            addresses += pool.addresses
        if node := self._node:
            addresses.append(address(saved := node.saved_values()))

        record, started = self.record, perf_counter()
        if not self._native.call(addresses):
            return tripped(self._guards)
        record.seconds += perf_counter() - started
        record.calls += 1

        if versioned := self._versioned(things):
            _increment_version(versioned)
        if pool and not is_attached:
            pool.attach(owners)
        if node:
            _set_grad_enabled(True)
            origin = node.record(tensors, fresh, saved, addresses)
        things += fresh
        for owner in self._cleared(things):
            owner.grad = None
        for get in self._getters:
            things.append(get(things, self._native))
        for place, name, get in self._assignments:
            setattr(things[place], name, get(things, self._native))
        if self._grad_mode is not None:
            _set_grad_enabled(self._grad_mode)
        if (repeats := self._session.repeats) is not None:
            is_closed = not (node or self._reads_gradients or self._items or self._rebinds)
            repeats.append(partial(self._repeat, addresses, things) if is_closed else None)
        results = list(self._results(things))
        if node:
            origin.call = node.recomputation.note(eager, args, tensors, node.sources(tensors), results)
        return results

    def _repeat(self, addresses: list[int], kept: list[Any]) -> bool:
        """Only for as long as no Python has run that could change what the call depended on."""
        with self._session.lock:
            if self.is_random:
                self._session.draw_key()
            started = perf_counter()
            if not self._native.call(addresses):
                tripped(self._guards)
                return False
        self.record.seconds += (seconds := perf_counter() - started)
        self._session.seconds += seconds
        self.record.calls += 1
        self._session.calls += 1
        return True


def _returned_sizes(graph: TracedCall) -> list[int]:
    """Those that a call hands back to Python, as numbers or in views."""
    results = [*graph.results, *(each.result for each in graph.assignments)]
    views = [x.view for x in results if isinstance(x, Alias) and x.view]
    graph.results = [x.pinned() if type(x) is Ratio else x for x in graph.results]
    sizes: list[Any] = [x for x in results if type(x) is Size]
    return [*sizes, *(n for x in views for n in (*x.shape, *x.strides, x.offset))]


def _plain_gradients(graph: TracedCall) -> tuple[list[AttributeWrite], list[Allocation]]:
    """The assignments of a `grad` of fixed size whose memory no other result shares, and that memory."""
    results = (*graph.results, *(each.result for each in graph.assignments))
    uses = Counter(id(result.base) for result in results if isinstance(result, Alias))
    assignments, allocations = [], []
    for each in graph.assignments:
        if each.name == "grad" and each.result and isinstance(base := each.result.base, Allocation):
            is_alone = uses[id(base)] == 1 and each.result == Alias(base) and not base.sources
            if is_alone and are_static(sizes_in([_layout(base)])):
                assignments.append(each)
                allocations.append(base)
    return assignments, allocations

"""Gradient buffers, in which cotangents add up. Each has its storage's layout, so views need no derivative rule."""

import bisect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from operator import attrgetter
from typing import Literal

from flatgrad.core.aliasing import collapsed, meet, spread
from flatgrad.core.expr import Call, Constant, Expr, rewritten
from flatgrad.core.program import Lookup, Loop, Map, Product, Statement
from flatgrad.core.recorder import Recorder
from flatgrad.core.sizes import same
from flatgrad.core.spans import Span
from flatgrad.core.tensor import Storage, Tensor

Cotangent = tuple[Tensor, Expr]
"""A tensor, and what is to be added to its gradient."""


@dataclass(eq=False)
class _GradientBuffer:
    """The gradient of a storage's elements from `start` on, in the vector `memory`.

    Attributes:
        deferred: Its whole value, while that is not stored yet. Further cotangents then join it in one pass, and a
            plain copy is never made.
    """

    start: int
    memory: Tensor
    may_defer: bool
    is_written: bool = False
    deferred: Cotangent | None = None

    def view(self, tensor: Tensor) -> Tensor:
        memory = self.memory
        offset = memory.offset + tensor.offset - self.start
        return Tensor(memory.storage, tensor.shape, tensor.strides, offset, memory.advance or tensor.advance)


class GradientBuffers:
    """The gradients of one backward pass. The first write that covers a buffer overwrites it, so few are zeroed."""

    def __init__(self, ops: Recorder) -> None:
        self._ops, self._is_per_round = ops, ops.rounds is not None
        self._by_storage: dict[Storage, list[_GradientBuffer]] = {}
        self._loop: Loop | None = None
        self._hoisted: list[Map | Product] = []

    def include(self, tensor: Tensor, *, alone: bool = False, into: Tensor | None = None) -> None:
        """Give a gradient to a tensor's storage, or to its part `alone`: in the vector `into`, or in new scratch."""
        if tensor.dtype.kind != "f" or self.find(tensor):
            return
        storage, buffers = tensor.storage, self._by_storage.setdefault(tensor.storage, [])
        extent = tensor.extent if alone else Span(0, storage.size)
        if self._is_per_round:
            memory = self._ops.empty((extent.size if alone else storage.size // storage.rounds,), dtype=storage.dtype)
        else:
            memory = Tensor.dense(Storage(extent.size, storage.dtype, rounds=storage.rounds), (extent.size,))
        buffer = _GradientBuffer(extent.start, memory if into is None else into, may_defer=into is None)
        bisect.insort(buffers, buffer, key=attrgetter("start"))

    def find(self, node: Expr) -> _GradientBuffer | None:
        if not (isinstance(node, Tensor) and (buffers := self._by_storage.get(node.storage))):
            return None
        buffer = buffers[bisect.bisect(buffers, node.offset, key=attrgetter("start")) - 1]
        return buffer if 0 <= node.offset - buffer.start < buffer.memory.size else None

    def has_gradient(self, tensor: Tensor) -> bool:
        return (buffer := self.find(tensor)) is not None and (buffer.is_written or buffer.deferred is not None)

    def formula(self, tensor: Tensor) -> Expr:
        """The gradient of a tensor that has one."""
        buffer = self._of(tensor)
        if buffer.deferred is not None:
            whole, value = buffer.deferred
            if isinstance(value, Constant):
                return value
            if isinstance(value, Tensor) and value.lies_like(whole) and value.dtype == whole.dtype:
                return value.restride(tensor.shape, tensor.strides, tensor.offset - whole.offset)
        self._store(buffer)
        return buffer.view(tensor)

    def tensor(self, tensor: Tensor) -> Tensor:
        value = self.formula(tensor)
        if isinstance(value, Constant):
            return self._ops.constant(value.value, tensor.dtype).broadcast_to(tensor.shape)
        return self._ops.compute(value)

    def start_at_zero(self, tensor: Tensor) -> None:
        """Make sure that there is something to add to."""
        self._may_set([tensor], at_all=False)

    @contextmanager
    def reversing(self, loop: Loop) -> Iterator[None]:
        """Record one round of the reversed loop. What adds to the same place in all rounds is hoisted behind it."""
        for buffer in filter(None, map(self.find, (*loop.reads, *loop.writes))):
            self._store(buffer)
        self._loop = loop
        with self._ops.loop(loop.count):
            yield
        self._ops.turn_last_loop()
        self._loop, hoisted, self._hoisted = None, self._hoisted, []
        for instruction in hoisted:
            rank = len(instruction.shape) if isinstance(instruction, Map) else instruction.out.ndim

            def in_all_rounds(view: Tensor, rank: int = rank) -> Tensor:
                return spread(view[(None,) * (rank - view.ndim)], loop.count if view.advance else 1)

            whole = instruction.with_views(in_all_rounds)
            if isinstance(whole, Map):
                self.add((loop.count, *whole.shape), [(target, value) for target, value, _ in whole.statements])
            else:
                self.add_product(
                    whole.out, whole.a.broadcast_to((loop.count, *whole.a.shape[1:])), whole.b, whole.cotangent
                )

    # Cotangents

    def add(self, shape: tuple[int, ...], cotangents: Sequence[Cotangent]) -> None:
        """Add formulas over `shape` to gradients. A cotangent is summed over the axes that its tensor lacks."""
        full: list[Cotangent] = []
        reduced: dict[tuple[tuple[int, ...], bool], list[Cotangent]] = {}
        for tensor, value in cotangents:
            target = collapsed(tensor)
            if target.size == math.prod(shape) and not self._is_hoisted(target):
                full.append((target, value))
            else:
                reduced.setdefault((target.shape, self._is_hoisted(target)), []).append((target, value))
        summed = {value for group in reduced.values() for _, value in group}
        at_once = [
            (target, value)
            for target, value in full
            if (isinstance(value, Call) and (len(full) > 1 or value in summed)) or not self._defers(target, value)
        ]
        stored: dict[Expr, Expr] = {}
        for group in _disjoint_groups(at_once):
            statements = self._record(shape, group, may_set=True)
            stored |= {value: target for target, value, how in statements if how == "set" and isinstance(value, Call)}
        for (_, is_hoisted), alike in reduced.items():
            targets, values = zip(*alike, strict=True)
            pairs = list(zip(targets, rewritten(values, stored.get), strict=True))
            if is_hoisted:
                self._hoisted.append(Map(shape, tuple(Statement(*pair) for pair in pairs)))
                continue
            for group in _disjoint_groups(pairs):
                self._record(shape, group, may_set=False)

    def add_product(self, tensor: Tensor, a: Tensor, b: Tensor, cotangent: Literal["a", "b"] | None) -> None:
        target = collapsed(tensor)
        if self._is_hoisted(target):
            self._hoisted.append(Product(target, a, b, True, cotangent))
        else:
            accumulate = not self._may_set([target])
            self._ops.record(Product(self._of(target).view(target), a, b, accumulate, cotangent))

    def add_rows(self, lookup: Lookup) -> None:
        """The opposite of a lookup."""
        if lookup.scatter:
            self.add(lookup.rows.shape, [(lookup.rows, self._ops.take(self.tensor(lookup.table), lookup.indices))])
        else:
            self.start_at_zero(lookup.table)
            table = self._of(lookup.table).view(lookup.table)
            self._ops.record(replace(lookup, rows=self.tensor(lookup.rows), table=table, scatter=True))

    def _of(self, tensor: Tensor) -> _GradientBuffer:
        buffer = self.find(tensor)
        assert buffer is not None
        return buffer

    def _is_hoisted(self, target: Tensor) -> bool:
        loop = self._loop
        return (
            loop is not None and not target.advance and all(view.storage is not target.storage for view in loop.writes)
        )

    def _defers(self, target: Tensor, value: Expr) -> bool:
        buffer = self._of(target)
        if not buffer.may_defer or buffer.is_written or self._ops.rounds is not None or not self._cover([target]):
            return False
        if buffer.deferred is not None:
            whole, earlier = buffer.deferred
            if (
                not (all(map(same, whole.shape, target.shape)) and whole.lies_like(target))
                or whole.offset != target.offset
            ):
                return False
            value = earlier + value
        buffer.deferred = target, value
        return True

    def _store(self, buffer: _GradientBuffer) -> None:
        if buffer.deferred is not None:
            (whole, value), buffer.deferred, buffer.is_written = buffer.deferred, None, True
            self._ops.assign(buffer.view(whole), value)

    def _cover(self, targets: Sequence[Tensor]) -> bool:
        """Whether the views, over all rounds, hold each element of their buffer once."""
        size, first = self._of(targets[0]).memory.size, targets[0]
        if loop := self._loop:
            if any(view.storage is first.storage and view.advance != first.advance for view in loop.reads):
                return False
            targets = [spread(target, loop.count) for target in targets]
        if sum(target.size for target in targets) != size or any(target.overlaps for target in targets):
            return False
        return not loop or not any(meet(*pair) for pair in combinations(targets, 2))

    def _may_set(self, targets: Sequence[Tensor], *, at_all: bool = True) -> bool:
        buffer = self._of(targets[0])
        self._store(buffer)
        if buffer.is_written:
            return False
        buffer.is_written = True
        if at_all and self._cover(targets):
            return True
        with self._ops.before_loop(self._loop is not None):
            self._ops.assign(buffer.memory, 0)
        return False

    def _record(self, shape: tuple[int, ...], cotangents: Sequence[Cotangent], *, may_set: bool) -> list[Statement]:
        by_buffer: dict[_GradientBuffer, list[Cotangent]] = {}
        for cotangent in cotangents:
            by_buffer.setdefault(self._of(cotangent[0]), []).append(cotangent)
        statements = []
        for buffer, own in by_buffer.items():
            sets = self._may_set([target for target, _ in own], at_all=may_set)
            statements += [Statement(buffer.view(target), value, "set" if sets else "sum") for target, value in own]
        self._ops.record(Map(shape, tuple(statements)))
        return statements


def _disjoint_groups(cotangents: Sequence[Cotangent]) -> list[list[Cotangent]]:
    """Groups whose targets have no element in common, so that one pass can write them."""

    def clash(a: Tensor, b: Tensor) -> bool:
        return a.overlaps or b.overlaps or (a.storage is b.storage and (a.advance != b.advance or meet(a, b)))

    groups: list[list[Cotangent]] = []
    for cotangent in cotangents:
        group = next((group for group in groups if not any(clash(cotangent[0], other) for other, _ in group)), None)
        if group is None:
            groups.append(group := [])
        group.append(cotangent)
    return groups

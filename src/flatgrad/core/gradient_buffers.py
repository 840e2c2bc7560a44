"""Where gradients add up. A buffer's gradient lies in a shadow with the same layout, so views need no rule."""

import bisect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from operator import attrgetter

from flatgrad.core.aliasing import collapsed, meet, spread
from flatgrad.core.expr import Call, Constant, Expr, rewritten
from flatgrad.core.program import Lookup, Loop, Map, Product, Statement
from flatgrad.core.recorder import Recorder
from flatgrad.core.sizes import Span
from flatgrad.core.tensor import Storage, Tensor

Cotangent = tuple[Tensor, Expr]
"""A tensor, and what is to be added to its gradient."""


@dataclass(eq=False)
class _GradientBuffer:
    """The gradient of a storage's elements from `start` on, in the vector `home`.

    Attributes:
        waiting: Its whole value, while that is not stored yet. Further shares then join it in one pass, and a plain
            copy is never made.
    """

    start: int
    home: Tensor
    may_wait: bool
    is_written: bool = False
    waiting: Cotangent | None = None

    def view(self, tensor: Tensor) -> Tensor:
        home = self.home
        offset = home.offset + tensor.offset - self.start
        return Tensor(home.storage, tensor.shape, tensor.strides, offset, home.advance or tensor.advance)


class GradientBuffers:
    """The gradients of one backward pass. The first share that covers a shadow sets it; other shadows start at 0."""

    def __init__(self, ops: Recorder) -> None:
        self._ops, self._is_per_round = ops, ops.rounds is not None
        self._shadows: dict[Storage, list[_GradientBuffer]] = {}
        self._loop: Loop | None = None
        self._hoisted: list[Map | Product] = []

    def include(self, tensor: Tensor, *, alone: bool = False, into: Tensor | None = None) -> None:
        """Give a gradient to a tensor's storage, or to its part `alone`: in the vector `into`, or in new scratch."""
        if tensor.dtype.kind != "f" or self.find(tensor):
            return
        storage, shadows = tensor.storage, self._shadows.setdefault(tensor.storage, [])
        extent = tensor.extent if alone else Span(0, storage.size)
        if self._is_per_round:
            home = self._ops.empty((extent.size if alone else storage.size // storage.rounds,), dtype=storage.dtype)
        else:
            home = Tensor.dense(Storage(extent.size, storage.dtype, rounds=storage.rounds), (extent.size,))
        shadow = _GradientBuffer(extent.start, home if into is None else into, may_wait=into is None)
        bisect.insort(shadows, shadow, key=attrgetter("start"))

    def find(self, node: Expr) -> _GradientBuffer | None:
        if not (isinstance(node, Tensor) and (shadows := self._shadows.get(node.storage))):
            return None
        shadow = shadows[bisect.bisect(shadows, node.offset, key=attrgetter("start")) - 1]
        return shadow if 0 <= node.offset - shadow.start < shadow.home.size else None

    def has_gradient(self, tensor: Tensor) -> bool:
        return (shadow := self.find(tensor)) is not None and (shadow.is_written or shadow.waiting is not None)

    def formula(self, tensor: Tensor) -> Expr:
        """The gradient of a tensor that has one."""
        shadow = self._of(tensor)
        if shadow.waiting is not None:
            whole, value = shadow.waiting
            if isinstance(value, Constant):
                return value
            if isinstance(value, Tensor) and value.lies_like(whole) and value.dtype == whole.dtype:
                return value.restride(tensor.shape, tensor.strides, tensor.offset - whole.offset)
        self._store(shadow)
        return shadow.view(tensor)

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
        """Record the way back through one round. What adds to the same place in all rounds is done once, after them."""
        for shadow in filter(None, map(self.find, (*loop.reads, *loop.writes))):
            self._store(shadow)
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
                self.add_product(whole.out, whole.a.broadcast_to((loop.count, *whole.a.shape[1:])), whole.b)

    # Shares

    def add(self, shape: tuple[int, ...], shares: Sequence[Cotangent]) -> None:
        """Add formulas over `shape` to gradients. A share is summed over the axes that its tensor lacks."""
        full: list[Cotangent] = []
        reduced: dict[tuple[tuple[int, ...], bool], list[Cotangent]] = {}
        for tensor, value in shares:
            target = collapsed(tensor)
            if target.size == math.prod(shape) and not self._is_hoisted(target):
                full.append((target, value))
            else:
                reduced.setdefault((target.shape, self._is_hoisted(target)), []).append((target, value))
        summed = {value for group in reduced.values() for _, value in group}
        at_once = [
            (target, value)
            for target, value in full
            if (isinstance(value, Call) and (len(full) > 1 or value in summed)) or not self._waits(target, value)
        ]
        stored: dict[Expr, Expr] = {}
        for group in _apart(at_once):
            statements = self._record(shape, group, may_set=True)
            stored |= {value: target for target, value, how in statements if how == "set" and isinstance(value, Call)}
        for (_, is_hoisted), alike in reduced.items():
            targets, values = zip(*alike, strict=True)
            pairs = list(zip(targets, rewritten(values, stored.get), strict=True))
            if is_hoisted:
                self._hoisted.append(Map(shape, tuple(Statement(*pair) for pair in pairs)))
                continue
            for group in _apart(pairs):
                self._record(shape, group, may_set=False)

    def add_product(self, tensor: Tensor, a: Tensor, b: Tensor) -> None:
        target = collapsed(tensor)
        if self._is_hoisted(target):
            self._hoisted.append(Product(target, a, b, True))
        else:
            accumulate = not self._may_set([target])
            self._ops.record(Product(self._of(target).view(target), a, b, accumulate))

    def add_rows(self, lookup: Lookup) -> None:
        """The opposite of a lookup."""
        if lookup.scatter:
            self.add(lookup.rows.shape, [(lookup.rows, self._ops.take(self.tensor(lookup.table), lookup.indices))])
        else:
            self.start_at_zero(lookup.table)
            table = self._of(lookup.table).view(lookup.table)
            self._ops.record(replace(lookup, rows=self.tensor(lookup.rows), table=table, scatter=True))

    def _of(self, tensor: Tensor) -> _GradientBuffer:
        shadow = self.find(tensor)
        assert shadow is not None
        return shadow

    def _is_hoisted(self, target: Tensor) -> bool:
        loop = self._loop
        return (
            loop is not None and not target.advance and all(view.storage is not target.storage for view in loop.writes)
        )

    def _waits(self, target: Tensor, value: Expr) -> bool:
        shadow = self._of(target)
        if not shadow.may_wait or shadow.is_written or self._ops.rounds is not None or not self._cover([target]):
            return False
        if shadow.waiting is not None:
            whole, earlier = shadow.waiting
            if not whole.lies_like(target) or whole.offset != target.offset:
                return False
            value = earlier + value
        shadow.waiting = target, value
        return True

    def _store(self, shadow: _GradientBuffer) -> None:
        if shadow.waiting is not None:
            (whole, value), shadow.waiting, shadow.is_written = shadow.waiting, None, True
            self._ops.assign(shadow.view(whole), value)

    def _cover(self, targets: Sequence[Tensor]) -> bool:
        """Whether the views, over all rounds, hold each element of their shadow once."""
        size, first = self._of(targets[0]).home.size, targets[0]
        if loop := self._loop:
            if any(view.storage is first.storage and view.advance != first.advance for view in loop.reads):
                return False
            targets = [spread(target, loop.count) for target in targets]
        if sum(target.size for target in targets) != size or any(target.overlaps for target in targets):
            return False
        return not loop or not any(meet(*pair) for pair in combinations(targets, 2))

    def _may_set(self, targets: Sequence[Tensor], *, at_all: bool = True) -> bool:
        shadow = self._of(targets[0])
        self._store(shadow)
        if shadow.is_written:
            return False
        shadow.is_written = True
        if at_all and self._cover(targets):
            return True
        with self._ops.before_loop(self._loop is not None):
            self._ops.assign(shadow.home, 0)
        return False

    def _record(self, shape: tuple[int, ...], shares: Sequence[Cotangent], *, may_set: bool) -> list[Statement]:
        by_shadow: dict[_GradientBuffer, list[Cotangent]] = {}
        for share in shares:
            by_shadow.setdefault(self._of(share[0]), []).append(share)
        statements = []
        for shadow, own in by_shadow.items():
            sets = self._may_set([target for target, _ in own], at_all=may_set)
            statements += [Statement(shadow.view(target), value, "set" if sets else "sum") for target, value in own]
        self._ops.record(Map(shape, tuple(statements)))
        return statements


def _apart(shares: Sequence[Cotangent]) -> list[list[Cotangent]]:
    """Groups whose targets have no element in common, so that one pass can write them."""

    def clash(a: Tensor, b: Tensor) -> bool:
        return a.overlaps or b.overlaps or (a.storage is b.storage and (a.advance != b.advance or meet(a, b)))

    groups: list[list[Cotangent]] = []
    for share in shares:
        group = next((group for group in groups if not any(clash(share[0], other) for other, _ in group)), None)
        if group is None:
            groups.append(group := [])
        group.append(share)
    return groups

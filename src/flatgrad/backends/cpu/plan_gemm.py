"""Plans a product of rows and columns: how it is blocked for the cache, and which thread does what."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from flatgrad.backends.cpu.host import CACHE_LINE, processor
from flatgrad.backends.cpu.kernels import product as kernels
from flatgrad.backends.cpu.kernels.bfloat16 import Rounding
from flatgrad.backends.cpu.offsets import Index, IndexBlock, ProductAxis, size_of
from flatgrad.backends.cpu.plan import (
    CYCLES_PER_TASK,
    Plan,
    ThreadTask,
    separates,
    share,
    shifted,
    unless_empty,
    with_addresses,
)
from flatgrad.backends.cpu.plan_map import plan_map
from flatgrad.backends.cpu.plan_zero_rows import repays_search, without_zero_rows
from flatgrad.core.program import Map, Product, Statement
from flatgrad.core.sizes import divide_up, highest, larger, same, smaller, typical
from flatgrad.core.spans import Span, cut, longest_part
from flatgrad.core.tensor import Storage, Tensor

PANEL_BYTES = 256 << 10
"""The packed part of `b` that all rows pass over. It should stay in the second-level cache."""

DEPTH = 256
"""The values of k per call. A strip of `a` and one panel should stay in the first-level cache."""

_FIXED_PIECES = 8
_MAX_OVERLAPPING_PIECES = 64
_LEAST_ROUNDED_DEPTH = 16
_MAX_DOT_ROWS = 16
_FEW_ROWS = 64
_PACKING_COST, _FETCHING_COST = 8, 32
_COMPACT_BYTES = 448
_CACHE_WAY_BYTES = 4096
_CACHED_BYTES = 2 << 20


class GemmPiece(NamedTuple):
    """A part of the product that one task computes without waiting for another.

    Attributes:
        outer: Axes along which it is repeated.
        seams: Rows at which a new call must start.
    """

    out: Tensor
    a: Tensor
    b: Tensor
    rows: Span
    columns: Span
    depth: Span
    accumulate: bool
    outer: Sequence[ProductAxis]
    seams: Sequence[int] = ()

    def moved(self, axis: ProductAxis, steps: int) -> "GemmPiece":
        out, a, b = (shifted(getattr(self, name), steps * getattr(axis, name)) for name in ("out", "a", "b"))
        return self._replace(out=out, a=a, b=b)


class _Sizes(NamedTuple):
    rows: int
    columns: int
    depth: int


class Gemm:
    """A product as rows times columns over a depth, repeated along `outer` axes."""

    def __init__(
        self,
        plan: Plan,
        product: Product,
        rows: Sequence[ProductAxis],
        columns: Sequence[ProductAxis],
        depth: Sequence[ProductAxis],
        outer: Sequence[ProductAxis],
    ) -> None:
        self.plan, self.product, self.outer = plan, product, outer
        self.tile = kernels.Tile.of(processor())
        self.width = self.tile.vectors * plan.lanes
        self.rows = Index(plan, sorted(rows, key=lambda axis: -abs(typical(axis.out))), ("a", "out"))
        self.columns = Index(plan, columns, ("b",))
        self.depth = Index(
            plan, sorted(depth, key=lambda axis: (-abs(typical(axis.a)), -abs(typical(axis.b)))), ("a", "b")
        )
        self.typical = _Sizes(*(typical(index.size) for index in (self.rows, self.columns, self.depth)))
        padded = -(-self.typical.columns // plan.lanes)
        self.cycles = typical(size_of(outer)) * (self.typical.rows / 2 + 2) * padded * self.typical.depth
        self.tasks = plan.tasks_for(self.cycles, (product.a, product.b))
        # Panels that never change are packed once: before all steps, or else before the loop.
        self.prologue = None if product.b.storage in plan.written else plan.prologue
        is_fixed_in_loop = plan.changing is not None and product.b.storage not in plan.changing
        self.packs_once = not (product.b.advance or outer) and (self.prologue is not None or is_fixed_in_loop)
        # Rounding takes a pass over both operands, which a product with few rows or terms does not repay.
        is_large = self.typical.rows > self.tile.rows and self.typical.depth >= _LEAST_ROUNDED_DEPTH
        rounds = is_large and plan.rounding != "scaled" and not self._suits_dots()
        self.rounding: Rounding | None = plan.rounding if rounds else None
        # A strip that takes a cache line per k, and is used too little to be copied, must be shorter.
        is_spread = abs(typical(self.depth.axes[-1].a)) * plan.dtype.itemsize >= CACHE_LINE
        is_short = is_spread and self.typical.columns <= kernels.MANY_PANELS * self.width
        self._longest_depth = (DEPTH // 2 if is_short else DEPTH) * (2 if self.rounding else 1)
        self._zero_rows = self._index_of_zero_rows()

    def _index_of_zero_rows(self) -> Index | None:
        """The index that counts the rows of a gradient, if they are costly enough to look for those that are zeros."""
        product, (rows, columns, depth) = self.product, self.typical
        if product.cotangent is None or any(view.overlaps for view in (product.out, product.a, product.b)):
            return None
        if product.cotangent == "a" and self.depth.is_contiguous("a"):
            return self.rows if repays_search(rows, columns * depth) else None
        are_whole_rows = self.rows.is_contiguous("a") and self.columns.is_contiguous("b") and not self.packs_once
        return self.depth if are_whole_rows and repays_search(depth, rows * columns) else None

    def repays_scaling(self) -> bool:
        """Each operand is scaled once, and must then be used often."""
        rows, columns, depth = (max(size, 1) for size in self.typical)
        overhead = 24 / rows * (not self.packs_once) + 24 / columns + 12 / depth  # fitted on Zen 3
        return rows >= self.tile.rows and overhead < 0.55

    def plan_stages(self, spans: Sequence[Span]) -> None:
        if (out := self.product.out).storage.array is not None and self.tasks > 1:
            self.plan.seams.setdefault(out.storage, set()).update((out.offset, out.offset + out.size))
        if spans:
            self._add([[self._whole()._replace(rows=span)] for span in spans])
        elif (layers := self._layers()) > 1:
            self._plan_partial_sums(layers)
        else:
            self._add(self._overlapping_pieces() if self.product.out.overlaps else self._separate_pieces())

    def _add(self, groups: Sequence[Sequence[GemmPiece]]) -> None:
        tasks = [[self._calls(piece, task) for piece in group] for task, group in enumerate(groups)]
        packing = [[call for early, _ in task for call in early] for task in tasks]
        if self.prologue is None:
            self.plan.add(packing, before_loop=self.packs_once)
        else:
            self.prologue.extend(itertools.chain(*packing))
        self.plan.add([[call for _, calls in task for call in calls] for task in tasks])

    # Cutting

    def _whole(self) -> GemmPiece:
        product, (rows, columns, depth) = self.product, (Span(0, i.size) for i in (self.rows, self.columns, self.depth))
        return GemmPiece(product.out, product.a, product.b, rows, columns, depth, product.accumulate, self.outer)

    def _separate_pieces(self) -> list[Sequence[GemmPiece]]:
        whole, tasks = self._whole(), self.tasks
        if tasks == 1:
            return [[whole]]
        if typical(size_of(self.outer)) < 2 * tasks:
            return [[whole._replace(rows=down, columns=over)] for down, over in self._grid(tasks)]
        pieces = [whole]
        for index, axis in enumerate(self.outer):  # the slowest axes are cut, until there are enough pieces
            spans = cut(axis.size, -(-tasks // len(pieces)))
            pieces = [
                piece.moved(axis, span.start)._replace(
                    outer=[*piece.outer[:index], axis._replace(size=span.size), *piece.outer[index + 1 :]],
                )
                for piece in pieces
                for span in spans
            ]
        return list(share(pieces, tasks))

    def _grid(self, tasks: int) -> list[tuple[Span, Span]]:
        """The rows and columns of each task."""
        (rows, columns, depth), written = self.typical, self._written_operands()

        def cost(across: int) -> float:
            """The slowest task's multiply-adds, with its packing and what it fetches from other cores in that unit."""
            down = tasks // across
            height, width = longest_part(rows, down, 2), longest_part(columns, across, self._column_grain())
            work = (height + _PACKING_COST * (not self.packs_once)) * width * depth
            parts = {self.rows: down, self.columns: across, self.depth: 1}
            foreign = [size / (parts[slow] * parts[fast]) * (1 - parts[slow] / tasks) for size, slow, fast in written]
            return work + _FETCHING_COST * sum(foreign)

        across = min((n for n in range(1, tasks + 1) if tasks % n == 0), key=cost) if tasks > 1 else 1
        spans = cut(self.rows.size, tasks // across, 2), cut(self.columns.size, across, self._column_grain())
        return list(itertools.product(*spans))

    def _column_grain(self) -> int:
        return self.plan.lanes

    def _written_operands(self) -> list[tuple[int, Index, Index]]:
        """The size of each that the program writes, and its indices. Threads hold it in shares of the first."""
        found = []
        operands = {"a": (self.rows, self.depth), "b": (self.columns, self.depth), "out": (self.rows, self.columns)}
        for name, (one, other) in operands.items():
            view = getattr(self.product, name)
            if view.storage in self.plan.written and not (name == "b" and self.packs_once):
                size = min(typical(view.size), typical(view.storage.size))
                is_slower = one.largest_stride(name) >= other.largest_stride(name)
                found.append((size, one, other) if is_slower else (size, other, one))
        return found

    def _overlapping_pieces(self) -> list[Sequence[GemmPiece]]:
        """Rows that add to the same elements stay together, in pieces that do not depend on the threads."""
        axes = [*self.rows.axes, *self.columns.axes, *self.outer]
        spans = [Span(0, self.rows.axes[0].size)]
        if separates([(axis.size, axis.out) for axis in axes], 0):
            spans = cut(spans[0].size, max(1, min(_MAX_OVERLAPPING_PIECES, self.typical.rows // 128)))
        whole, item = self._whole(), self.rows.item
        return [
            [
                whole._replace(
                    rows=Span(own[0].start * item, own[-1].stop * item), seams=[s.start * item for s in own[1:]]
                )
            ]
            for own in share(spans, self.tasks)
        ]

    def _layers(self) -> int:
        """Into how many sums the depth is cut.

        A weight gradient sums over the batch. If it is small beside its operands, threads had better exchange partial
        sums than their examples.
        """
        (rows, columns, depth), out = self.typical, self.product.out
        dense = Tensor.dense(out.storage, out.shape, out.order)
        is_dense = all(a == b or size == 1 for a, b, size in zip(out.strides, dense.strides, out.shape, strict=True))
        if not is_dense or not self._may_cut_depth() or self.plan.changing is not None:
            return 1
        if depth >= max(2048, 4 * rows, 4 * columns) and self.cycles > 1e5:
            return _FIXED_PIECES
        row, column, k = (index.axes[0] for index in (self.rows, self.columns, self.depth))
        is_over_batch = abs(typical(k.a)) > abs(typical(row.a)) and abs(typical(k.b)) > abs(typical(column.b))
        is_small = depth * (rows + columns) >= 3 * rows * columns
        return 2 if is_over_batch and is_small and depth > 1 and self.cycles >= 2 * CYCLES_PER_TASK else 1

    def _may_cut_depth(self) -> bool:
        return not self.outer

    def _plan_partial_sums(self, layers: int) -> None:
        """The first sum goes into the result. The others get buffers, which a second stage adds to it in order."""
        whole, out = self._whole(), self.product.out
        first, *spans = (span for span in cut(self.depth.size, layers) if span.size)
        sums = Tensor.dense(Storage(len(spans) * out.size, out.dtype), (len(spans), out.size))
        parts = [whole._replace(depth=first)]
        parts += [whole._replace(out=sums[i], depth=span, accumulate=False) for i, span in enumerate(spans)]
        grid = self._grid(self.tasks // math.gcd(self.tasks, layers))
        self._add(list(share([p._replace(rows=down, columns=over) for p in parts for down, over in grid], self.tasks)))
        self.plan.note_writes([sums])
        plan_map(self.plan, Map(sums.shape, (Statement(out.restride((1, out.size), (0, 1)), sums, "sum"),)))

    # Calls

    def _calls(self, piece: GemmPiece, task: int) -> tuple[ThreadTask, ThreadTask]:
        """The calls that pack once, and those to make in place."""
        if piece.outer:
            return [], self._repeated_calls(piece, task)
        if self._suits_dots():
            return [], self._dot_calls(piece)
        early, calls = ThreadTask(), ThreadTask()
        edges = itertools.pairwise([piece.rows.start, *piece.seams, piece.rows.stop])
        spans = itertools.starmap(Span, edges) if piece.seams else [piece.rows]
        strips = [rows for span in spans for rows in self.rows.periods(span)]

        def layer(ks: IndexBlock) -> ThreadTask:
            calls_for = partial(self._layer, piece, task, strips, early, piece.accumulate or bool(calls))
            if self._zero_rows is not self.depth or (name := self.product.cotangent) is None:
                return calls_for(ks)
            gradient, width = (
                shifted(getattr(piece, name), ks.shift[name]),
                (self.rows if name == "a" else self.columns).size,
            )
            return without_zero_rows(self.plan, ks, name, gradient, width, calls_for)

        for period in self.depth.periods(piece.depth):
            # All blocks but the last are equal, so they can be a loop. The last comes first, as it may overwrite.
            count, step = self._equal_blocks(period.size)
            calls += layer(period.part(equal := count * step, smaller(period.size - equal, self._longest_depth)))
            if highest(count) > 2 and self._blocks_are_alike():
                calls += self.plan.continued(count, *[layer(period.part(start, step, equal)) for start in (0, step)])
                continue
            for i in range(highest(count)):
                calls += layer(period.part(i * step, step * smaller(larger(count - i, 0), 1)))
        return early, calls

    def _repeated_calls(self, piece: GemmPiece, task: int) -> ThreadTask:
        """Operands may share a storage and yet move differently, so each is planned with a stand-in for it."""
        views = piece.out, piece.a, piece.b
        out, a, b = own = [Tensor(Storage(0, view.dtype), (), (), view.offset, view.advance) for view in views]
        stand_ins = [view.storage for view in own]
        _, calls = self._calls(piece._replace(out=out, a=a, b=b, outer=()), task)
        for size, *steps in reversed(piece.outer):
            strides = dict(zip(stand_ins, steps, strict=True))
            calls = self.plan.repeated(size, calls, lambda view: strides.get(view.storage, 0))  # noqa: B023
        real = dict(zip(stand_ins, [view.storage for view in views], strict=True))
        return with_addresses(calls, lambda x: Tensor(real.get(x.storage, x.storage), (), (), x.offset, x.advance))

    def _equal_blocks(self, depth: int) -> tuple[int, int]:
        """How many come before the last block, and their size."""
        if highest(depth) <= (longest := self._longest_depth):
            return 0, 0
        count, grain = larger(depth - 1, 0) // longest, self.plan.lanes * (2 if self.rounding else 1)
        return count, smaller(divide_up(depth, (count + 1) * grain) * grain, longest)

    def _blocks_are_alike(self) -> bool:
        """Whether the words of their calls change by the same amount from each to the next."""
        run = self.depth.run("a")
        return not self.packs_once and (not self.rounding or same(run, 1) or same(run, self.depth.size))

    def _layer(
        self, piece: GemmPiece, task: int, strips: Sequence[IndexBlock], early: ThreadTask, adds: bool, ks: IndexBlock
    ) -> ThreadTask:
        """The calls for one block of the depth. Those that pack once are added to `early`."""
        calls = ThreadTask()
        for js in self._column_blocks(piece.columns, ks):
            panels, pitch = self._panels(piece, js, ks, task, early if self.packs_once else calls)
            for rows in strips:
                a = shifted(piece.a, rows.shift["a"] + ks.shift["a"])
                out = shifted(piece.out, rows.shift["out"] + js.start)
                multiply = partial(self._multiply, js, ks, (a, panels, out), pitch, adds)
                if self._zero_rows is self.rows:
                    gradient, cleared = shifted(piece.a, rows.shift["a"] + ks.start), None if adds else (out, js.size)
                    calls += without_zero_rows(self.plan, rows, "a", gradient, ks.size, multiply, cleared)
                else:
                    calls += multiply(rows)
        return calls

    def _multiply(
        self, js: IndexBlock, ks: IndexBlock, views: Sequence[Tensor], pitch: int, adds: bool, rows: IndexBlock
    ) -> ThreadTask:
        kernel, *options = self._kernel(typical(js.size), pitch)
        sizes, tables = (rows.given_size, js.size, ks.given_size), (rows.table["a"], ks.table["a"], rows.table["out"])
        runs = (run := self.depth.run("a"), run - ks.start % run) if self.rounding else ()
        return [
            [unless_empty(kernel, js.size, ks.size, rows.size), *sizes, int(adds), *options, *views, *tables, *runs]
        ]

    def _column_blocks(self, columns: Span, ks: IndexBlock) -> Iterator[IndexBlock]:
        panels = PANEL_BYTES // self.plan.dtype.itemsize // self._terms(highest(ks.size)) // self.width
        return self.columns.blocks(columns, max(panels, 1) * self.width, self.width)

    def _kernel(self, columns: int, pitch: int) -> tuple[int, ...]:
        """Its address, and the arguments that are its own."""
        return self.plan.kernel(kernels.multiply, not pitch, self.rounding), self._strip_copy(columns), pitch

    def _terms(self, depth: int) -> int:
        return divide_up(depth, 2) if self.rounding else depth

    def _strip_copy(self, columns: int) -> kernels.Copy:
        """A strip is copied if it is used often, and its parts would evict each other from the first-level cache."""
        per_row, per_k = (
            abs(typical(index.axes[-1].a)) * self.plan.dtype.itemsize for index in (self.rows, self.depth)
        )
        if self.rounding:
            run = typical(self.depth.run("a"))
            is_along = run >= min(typical(self.rows.run("a")), self.plan.lanes) and run > 1
            return kernels.Copy.ALONG if is_along else kernels.Copy.ACROSS
        if columns > kernels.MANY_PANELS * self.width:
            if self.rows.is_contiguous("a") and per_k >= 512:
                return kernels.Copy.ACROSS
            if self.depth.is_contiguous("a") and per_row % _CACHE_WAY_BYTES == 0:
                return kernels.Copy.ALONG
        a = self.product.a
        is_streamed = self.depth.is_contiguous("a") and typical(a.size) * a.dtype.itemsize > _CACHED_BYTES
        return kernels.Copy.PREFETCHED if is_streamed and not a.overlaps else kernels.Copy.NONE

    def _panels(
        self, piece: GemmPiece, js: IndexBlock, ks: IndexBlock, task: int, calls: ThreadTask
    ) -> tuple[Tensor, int]:
        """A block of `b` where it lies, with its step by k; or its panels, with 0, after adding to `calls` to pack."""
        plan, pitch = self.plan, self.depth.axes[-1].b
        is_straight = self.columns.is_contiguous("b")
        is_plain = is_straight and not self.rounding and self._zero_rows is not self.depth
        if is_plain and pitch > 0 and self.depth.is_contiguous("b", pitch):
            # Packing does not pay for one strip of rows, or for a few if `b` is compact as it is.
            is_compact = (
                typical(pitch) * plan.dtype.itemsize <= _COMPACT_BYTES and typical(piece.rows.size) <= _FEW_ROWS
            )
            if (is_compact or typical(piece.rows.size) <= self.tile.rows) and self._stays_inside(piece.b, js, ks):
                return shifted(piece.b, ks.start * pitch + js.start), pitch
        return self._pack(piece, js, ks, task, calls), 0

    def _stays_inside(self, b: Tensor, js: IndexBlock, ks: IndexBlock) -> bool:
        """The kernel reads whole vectors."""
        lanes, pitch = self.plan.lanes, self.depth.axes[-1].b
        if same(js.size % lanes, 0):
            return True
        end = b.offset + (ks.reach - 1) * pitch + js.start + divide_up(js.size, lanes) * lanes
        return not (b.advance or self.outer) and highest(end - b.storage.size) <= 0

    def _pack(self, piece: GemmPiece, js: IndexBlock, ks: IndexBlock, task: int, calls: ThreadTask) -> Tensor:
        plan, is_straight = self.plan, self.columns.is_contiguous("b")
        packing = "straight" if is_straight else "transposed" if self.depth.is_contiguous("b") else "gathered"
        size = self._panels_size(divide_up(highest(js.size), self.width) * self.width, highest(ks.size))
        panels = Tensor.dense(Storage(size, plan.dtype), (size,)) if self.packs_once else plan.scratch(task, size)
        source = shifted(piece.b, ks.shift["b"] + js.shift["b"])
        pack = plan.kernel(kernels.pack, packing, None if self.rounding == "scaled" else self.rounding)
        calls.append(
            [unless_empty(pack, js.size, ks.size), js.size, ks.given_size, source, panels, js.table["b"], ks.table["b"]]
        )
        return panels

    def _panels_size(self, columns: int, depth: int) -> int:
        return columns * self._terms(depth)

    def _suits_dots(self) -> bool:
        """Whether transposing `b` into panels would take longer than adding up the lanes of each result."""
        depth = self.depth
        is_low = self.typical.rows <= (2 if self.packs_once else min(_MAX_DOT_ROWS, 2 + self.typical.depth // 16))
        return is_low and depth.size > 1 and depth.is_contiguous("a") and depth.is_contiguous("b")

    def _dot_calls(self, piece: GemmPiece) -> ThreadTask:
        calls: ThreadTask = []
        first = piece.depth.start
        for rows, js in itertools.product(self.rows.periods(piece.rows), self.columns.periods(piece.columns)):
            a, b = shifted(piece.a, first + rows.shift["a"]), shifted(piece.b, first + js.shift["b"])
            views = a, b, shifted(piece.out, js.start + rows.shift["out"])
            sizes = (rows.size, js.size, piece.depth.size, int(piece.accumulate))
            kernel = unless_empty(self.plan.kernel(kernels.dots), rows.size, js.size)
            calls.append([kernel, *sizes, *views, rows.table["a"], js.table["b"], rows.table["out"]])
        return calls

"""Products that are planned like any other, but have kernels of their own: in 16-bit integers, or skipping zeros."""

from collections.abc import Iterator, Sequence

from flatgrad.backends.cpu.kernels import scaled, skipping
from flatgrad.backends.cpu.offsets import IndexBlock, ProductAxis
from flatgrad.backends.cpu.plan import Plan, ThreadTask, unless_empty
from flatgrad.backends.cpu.plan_gemm import PANEL_BYTES, Gemm, GemmPiece
from flatgrad.core.program import Product
from flatgrad.core.sizes import divide_up, larger, same
from flatgrad.core.spans import Span, cut
from flatgrad.core.tensor import Tensor


class ScaledGemm(Gemm):
    """In scaled 16-bit integers. Balancing looks at a whole block of columns, so those do not depend on the threads."""

    def __init__(self, plan: Plan, product: Product, *axes: Sequence[ProductAxis]) -> None:
        super().__init__(plan, product, *axes)
        self.rounding, self._longest_depth = "scaled", scaled.DEPTH

    def _column_grain(self) -> int:
        """An even number of blocks, where that leaves them wide enough."""
        columns, widest = self.typical.columns, PANEL_BYTES // self.plan.dtype.itemsize // scaled.DEPTH
        blocks = 2 * -(-columns // (2 * widest)) if columns >= widest else 1
        return -(-columns // (blocks * self.width)) * self.width

    def _column_blocks(self, columns: Span, ks: IndexBlock) -> Iterator[IndexBlock]:
        grain = self._column_grain()
        for span in cut(columns.size, larger(divide_up(columns.size, grain), 1), grain):
            yield from self.columns.blocks(span + columns.start, grain, grain)

    def _suits_dots(self) -> bool:
        return False

    def _panels_size(self, columns: int, depth: int) -> int:
        return columns * depth + scaled.extra_size(columns, depth, self.plan.lanes)

    def _pack(self, piece: GemmPiece, js: IndexBlock, ks: IndexBlock, task: int, calls: ThreadTask) -> Tensor:
        panels, quantize = super()._pack(piece, js, ks, task, calls), self.plan.kernel(scaled.quantize, self.width)
        calls.append([unless_empty(quantize, js.size, ks.size), js.size, ks.given_size, panels])
        return panels


class SkippingGemm(Gemm):
    """For an `a` that is mostly zeros."""

    def __init__(self, plan: Plan, product: Product, *axes: Sequence[ProductAxis]) -> None:
        super().__init__(plan, product, *axes)
        self.rounding, self.is_across = None, self.rows.is_contiguous("a")
        self._longest_depth, self._zero_rows = skipping.DEPTH, None

    def can_find_zeros(self) -> bool:
        """The kernel compares whole vectors."""
        return self.is_across or self.depth.is_contiguous("a") or same(self.depth.run("a") % self.plan.lanes, 0)

    def _may_cut_depth(self) -> bool:
        return self.is_across

    def _suits_dots(self) -> bool:
        return False

    def _kernel(self, columns: int, pitch: int) -> tuple[int, ...]:
        return self.plan.kernel(skipping.multiply), int(self.is_across)

    def _panels(
        self, piece: GemmPiece, js: IndexBlock, ks: IndexBlock, task: int, calls: ThreadTask
    ) -> tuple[Tensor, int]:
        return self._pack(piece, js, ks, task, calls), 0

"""Operands of products in bfloat16. Neighbours along k share the room of one float32, and are multiplied at once."""

from typing import Literal

from llvmlite import ir

from flatgrad.backends.cpu.emitter import INT32, Emitter, IrValue

Rounding = Literal["native", "emulated", "scaled"]
"""To bfloat16 by AVX-512's instructions, or by plain ones for tests; or to the integers of `scaled.py`."""

HALF = ir.IntType(16)


class _BfloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BfloatType)

    def __hash__(self) -> int:
        return hash(_BfloatType)


class Pairs:
    """Vectors of pairs have the type of float32 vectors, so that they are loaded, stored and shuffled as those are."""

    def __init__(self, e: Emitter, rounding: Rounding) -> None:
        self._e, self._is_native = e, rounding == "native"
        self._bfloats, self._words = ir.VectorType(_BfloatType(), 2 * e.lanes), ir.VectorType(INT32, e.lanes)

    def in_a_row(self, first: IrValue, second: IrValue) -> IrValue:
        """The lanes of `first` and then those of `second`."""
        return self._halves(first, second).cast("bitcast", self._e.vector)

    def zipped(self, first: IrValue, second: IrValue) -> IrValue:
        """Each lane of `first` with that of `second`."""
        lanes = self._e.lanes
        order = [lane + side for lane in range(lanes) for side in (0, lanes)]
        return self._halves(first, second).shuffle(order).cast("bitcast", self._e.vector)

    def multiply_add(self, a: IrValue, b: IrValue, total: IrValue) -> IrValue:
        e = self._e
        if self._is_native:
            operands = (x.cast("bitcast", self._bfloats) for x in (a, b))
            return e.intrinsic("x86.avx512bf16.dpbf16ps.512", e.vector, total, *operands)
        words = [x.cast("bitcast", self._words) for x in (a, b)]
        for halves in ([x >> 16 << 16 for x in words], [x << 16 for x in words]):
            total = e.math("fmuladd", *(x.cast("bitcast", e.vector) for x in halves), total)
        return total

    def _halves(self, first: IrValue, second: IrValue) -> IrValue:
        e = self._e
        if self._is_native:
            both = e.intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", self._bfloats, second, first)
            return both.cast("bitcast", ir.VectorType(HALF, 2 * e.lanes))
        return self._rounded(first).shuffle(range(2 * e.lanes), self._rounded(second))

    def _rounded(self, x: IrValue) -> IrValue:
        """To the nearest, and on a tie to the even one."""
        bits = x.cast("bitcast", self._words)
        nearest = x.equals(x).select((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return nearest.cast("trunc", ir.VectorType(HALF, self._e.lanes))

"""Tensors that follow from sizes alone. With fixed sizes they are constants, and never get here."""

from numbers import Integral
from typing import Any

from flatgrad.core.dtypes import INT64
from flatgrad.core.expr import Expr, Operand, where
from flatgrad.torch.lowering import Lowering, lowers


@lowers("zeros zeros_like new_zeros zero empty empty_like empty_strided new_empty new_empty_strided", "formulas")
def _zeros(cx: Lowering, *args: Any, **options: Any) -> int:
    return 0


@lowers("ones ones_like new_ones", "formulas")
def _ones(cx: Lowering, *args: Any, **options: Any) -> int:
    return 1


@lowers("full full_like new_full scalar_tensor", "formulas")
def _full(cx: Lowering, *args: Any, **options: Any) -> Operand:
    return args[-1]


@lowers("arange", "formulas")
def _arange(cx: Lowering, *bounds: Any, **options: Any) -> Expr:
    (count,) = cx.result.shape
    if len(bounds) == 1:
        return cx.ops.arange(count, cx.dtype)
    start, _, step = (*bounds, 1)[:3]
    are_whole = isinstance(start, Integral) and isinstance(step, Integral)
    return cx.hold(cx.ops.arange(count, INT64 if are_whole else "float64") * step + start, cx.dtype)


def _above_diagonal(cx: Lowering) -> Expr:
    """By how many places each element of the result's matrices lies to the right of their diagonal."""
    return cx.positions(cx.result.shape[-2:], 1) - cx.positions(cx.result.shape[-2:], 0)


@lowers("eye", "formulas")
def _eye(cx: Lowering, *sizes: Any, **options: Any) -> Expr:
    return _above_diagonal(cx) == 0


@lowers("tril", "formulas")
def _lower_triangle(cx: Lowering, x: Expr, diagonal: int = 0) -> Expr:
    return where(_above_diagonal(cx) <= diagonal, x, 0)


@lowers("triu", "formulas")
def _upper_triangle(cx: Lowering, x: Expr, diagonal: int = 0) -> Expr:
    return where(_above_diagonal(cx) >= diagonal, x, 0)

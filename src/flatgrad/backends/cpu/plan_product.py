"""Plans a `Product`: which axes are rows, columns and depth, and which kind of kernel suits them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, get_args

import numpy as np

from flatgrad.backends.cpu import jit
from flatgrad.backends.cpu.host import processor
from flatgrad.backends.cpu.kernels import product as kernels
from flatgrad.backends.cpu.kernels import runtime, scaled, zero_rows
from flatgrad.backends.cpu.kernels.bfloat16 import Rounding
from flatgrad.backends.cpu.offsets import ProductAxis, size_of
from flatgrad.backends.cpu.plan import Plan
from flatgrad.backends.cpu.plan_gemm import Gemm
from flatgrad.backends.cpu.plan_gemm_variants import ScaledGemm, SkippingGemm
from flatgrad.backends.cpu.plan_map import plan_map, prepare_partial_results
from flatgrad.core.expr import Constant, Expr
from flatgrad.core.program import Map, Product, Statement
from flatgrad.core.sizes import same, typical
from flatgrad.core.spans import Span
from flatgrad.core.tensor import Storage, Tensor, broadcast_shapes

_SKIPPING_DENSITY, _SKIPPING_VECTORS = 0.27, 4
"""Skipping zeros pays up to this share of other values, if each is multiplied by at least so many vectors."""


class _Roles(NamedTuple):
    """The axes of the result that only `a` has, only `b` has, or both have; and the axes that are summed."""

    of_a: list[ProductAxis]
    of_b: list[ProductAxis]
    batch: list[ProductAxis]
    depth: list[ProductAxis]

    @classmethod
    def of(cls, product: Product, shape: tuple[int, ...]) -> "_Roles":
        roles, out, a, b = cls([], [], [], []), product.out, product.a, product.b
        for i, size in enumerate(shape):
            if size > 1:
                in_out, in_a, in_b = out.shape[i] > 1, a.shape[i] > 1, b.shape[i] > 1
                role = (roles.batch if in_a and in_b else roles.of_a if in_a else roles.of_b) if in_out else roles.depth
                role.append(
                    ProductAxis(size, out.strides[i] * int(in_out), a.strides[i] * int(in_a), b.strides[i] * int(in_b))
                )
        return roles


def plan_product(plan: Plan, product: Product, spans: Sequence[Span] = ()) -> None:
    """With `spans`, it is one stage with a task for each of these spans of its rows."""
    out, a, b = product.out, product.a, product.b
    shape = broadcast_shapes((out.shape, a.shape, b.shape))
    assert shape is not None
    has_kernels = out.dtype.kind == "f" and out.dtype == a.dtype == b.dtype
    if has_kernels:
        plan = plan.in_type(out.dtype)
        _load_kernels(plan.dtype, plan.rounding, plan.lanes)
    if not math.prod(shape):
        if not product.accumulate and out.size:
            _assign(plan, out, Constant(0))
        return
    of_a, of_b, batch, depth = _Roles.of(product, shape)
    if not has_kernels or (batch and not (of_a and of_b)):  # where no value is used twice, tiles gain nothing
        if not product.accumulate:
            _assign(plan, out, Constant(0))
        plan_map(plan, Map(shape, (Statement(out, a * b, "sum"),)))
        return
    if not (spans or batch) and any(_plans_skipping(plan, each, shape) for each in (product, product.swapped)):
        return
    from_a, from_b = _contiguous_run(of_a), _contiguous_run(of_b)
    if from_a and (not from_b or typical(a.size) < typical(b.size)):
        plan_product(plan, product.swapped, spans)
    elif from_b or not (of_a or of_b):
        outer = batch + [axis for axis in of_b if axis not in from_b]
        gemm = Gemm(plan, product, of_a, from_b, depth, outer)
        if plan.rounding == "scaled" and gemm.repays_scaling():
            gemm = ScaledGemm(plan, product, of_a, from_b, depth, outer)
        gemm.plan_stages(spans)
    else:
        # No axis of the result is contiguous, so compute a copy in which the longer operand's axes are.
        longer, other = (b, a) if typical(size_of(of_b)) >= typical(size_of(of_a)) else (a, b)
        copy = _into_copy(product, sorted(out.order, key=lambda i: longer.shape[i] > 1 == other.shape[i]))
        plan_product(plan, copy)
        _copy_back(plan, product, copy)


def _plans_skipping(plan: Plan, product: Product, shape: tuple[int, ...]) -> bool:
    """Plan a product that skips the zeros of `a`, if that pays."""
    out, b, least = product.out, product.b, _SKIPPING_VECTORS * plan.lanes
    if typical(b.size) < least or plan.changing is not None or plan.densities.of(product.a) > _SKIPPING_DENSITY:
        return False
    own, of_b = product, _Roles.of(product, shape).of_b
    if typical(size_of(_contiguous_run(of_b))) < least and not out.overlaps:
        # Compute a copy whose columns are those that lie together in `b`. The rows come next, to end their run.
        run = size_of(_contiguous_run(of_b, "b"))
        ranks = [1 if b.shape[i] == 1 else 2 * (0 < b.strides[i] < run) for i in range(out.ndim)]
        own = _into_copy(product, sorted(b.order, key=ranks.__getitem__))
    rows, of_b, _, depth = _Roles.of(own, shape)
    columns = _contiguous_run(of_b)
    gemm = SkippingGemm(plan, own, rows, columns, depth, [axis for axis in of_b if axis not in columns])
    if typical(size_of(columns)) < least or not gemm.can_find_zeros():
        return False
    gemm.plan_stages(())
    if own is not product:
        _copy_back(plan, product, own)
    return True


def _into_copy(product: Product, order: Sequence[int]) -> Product:
    return replace(
        product,
        out=Tensor.dense(Storage(product.out.size, product.out.dtype), product.out.shape, order),
        accumulate=False,
    )


def _copy_back(plan: Plan, product: Product, copy: Product) -> None:
    plan_map(plan, Map(copy.out.shape, (Statement(product.out, copy.out, "sum" if product.accumulate else "set"),)))


@cache
def _load_kernels(dtype: np.dtype, rounding: Rounding | None, lanes: int) -> None:
    """Which of them a product needs depends on the batch size, and a new batch size must not have to compile."""
    for each in {None, rounding}:
        for packing in get_args(kernels.Packing):
            jit.kernel(kernels.pack, dtype, packing, None if each == "scaled" else each)
        jit.kernel(kernels.multiply, dtype, True, each)
    if rounding == "scaled":
        jit.kernel(scaled.quantize, dtype, kernels.Tile.of(processor()).vectors * lanes)
    jit.kernel(kernels.multiply, dtype, False, None)
    jit.kernel(runtime.repeat, dtype)
    jit.kernel(kernels.dots, dtype)
    jit.kernel(zero_rows.without_zero_rows, dtype)
    prepare_partial_results(dtype, "sum", dtype)


def _assign(plan: Plan, target: Tensor, value: Expr) -> None:
    plan_map(plan, Map(target.shape, (Statement(target, value),)))


def _contiguous_run(axes: Sequence[ProductAxis], operand: str = "out") -> list[ProductAxis]:
    """Those of the axes that together are contiguous in an operand, slowest first."""
    run: list[ProductAxis] = []
    while found := next((axis for axis in axes if same(getattr(axis, operand), size_of(run))), None):
        run.insert(0, found)
    return run

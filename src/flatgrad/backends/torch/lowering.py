"""Rewrites programs so that every product is a plain matrix product and no target overlaps itself."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from flatgrad.backends.torch.formulas import padded
from flatgrad.core.program import Instruction, Loop, Map, Product, Statement
from flatgrad.core.tensor import Storage, Tensor

MAX_PACKED = 1 << 23
"""The most elements of an operand that are copied at once. Larger convolutions run in pieces."""

Groups = Sequence[Sequence[int]]
"""The axes of a product that make up the batch, the rows and the columns of one of its matrices."""


@dataclass(frozen=True, eq=False)
class Matmul(Instruction):
    """`out = a @ b` (or `+=`) for stacks of matrices with strides that a BLAS takes."""

    out: Tensor
    a: Tensor
    b: Tensor
    accumulate: bool


class Workspace:
    """Scratch that instructions use one after another. It grows to the largest request."""

    def __init__(self) -> None:
        self._storages: dict[np.dtype, Storage] = {}

    def take(self, like: Tensor, order: Sequence[int] | None = None) -> Tensor:
        storage = self._storages.setdefault(like.dtype, Storage(0, like.dtype))
        storage.size = max(storage.size, like.size)
        return Tensor.dense(storage, like.shape, order)


def lower(instructions: Sequence[Instruction]) -> list[Instruction]:
    workspaces = [Workspace() for _ in range(3)]

    def lowered(instruction: Instruction) -> Iterator[Instruction]:
        if isinstance(instruction, Loop):
            body = itertools.chain.from_iterable(map(lowered, instruction.body))
            yield replace(instruction, body=tuple(body))
        elif isinstance(instruction, Product):
            for part in _matrix_products(instruction, workspaces):
                yield from lowered(part)
        elif isinstance(instruction, Map):
            yield from _without_overlap(instruction)
        else:
            yield instruction

    return [part for instruction in instructions for part in lowered(instruction)]


def _cut(tensor: Tensor, cuts: dict[int, slice], ndim: int) -> Tensor:
    """The part of a view that broadcasts to rank `ndim`."""
    tensor = padded(tensor, ndim)
    return tensor[tuple(cuts[axis] if axis in cuts and n > 1 else slice(None) for axis, n in enumerate(tensor.shape))]


def _without_overlap(instruction: Map) -> Iterator[Map]:
    """Sliding windows are written one tap at a time: the order of sums is then fixed, as with atomics it is not."""
    shape, ndim = instruction.shape, len(instruction.shape)
    overlapping = [target for target in instruction.writes if target.overlaps]
    if not overlapping:
        yield instruction
        return
    long_axes = [axis for axis in range(ndim) if shape[axis] > 1]
    choices = (axes for count in range(ndim) for axes in itertools.combinations(long_axes, count + 1))
    peeled = next(
        axes
        for axes in sorted(choices, key=lambda axes: math.prod(shape[axis] for axis in axes))
        if not any(_cut(target, dict.fromkeys(axes, slice(1)), ndim).overlaps for target in overlapping)
    )
    rest = tuple(1 if axis in peeled else size for axis, size in enumerate(shape))
    for position in itertools.product(*(range(shape[axis]) for axis in peeled)):
        cuts = {axis: slice(index, index + 1) for axis, index in zip(peeled, position, strict=True)}
        yield replace(instruction.with_views(partial(_cut, cuts=cuts, ndim=ndim)), shape=rest)


def _matrix_products(product: Product, workspaces: Sequence[Workspace]) -> Iterator[Instruction]:
    """A `Matmul`, with copies around it for the views that are not matrices. For windows, that is im2col."""
    if not product.out.size:
        return
    views, groups = _grouped(product)
    is_direct = [_suits_blas(view, axes) for view, axes in zip(views, groups, strict=True)]
    to_copy = [view for view, direct in zip(views, is_direct, strict=True) if not direct]
    if to_copy and (largest := max(to_copy, key=lambda view: view.size)).size > MAX_PACKED:
        for piece in _pieces(Product(*views, product.accumulate), largest):
            yield from _matrix_products(piece, workspaces)
        return

    out, a, b = (
        view if direct else _packed(view, axes, workspace)
        for view, direct, axes, workspace in zip(views, is_direct, groups, workspaces, strict=True)
    )
    for operand, view in ((a, views[1]), (b, views[2])):
        if operand is not view:
            yield Map(view.shape, (Statement(operand, view),))
    accumulate = product.accumulate and is_direct[0]
    yield Matmul(_matrices(out, groups[0]), _matrices(a, groups[1]), _matrices(b, groups[2]), accumulate)
    if not is_direct[0]:
        yield Map(out.shape, (Statement(views[0], out, "sum" if product.accumulate else "set"),))


def _grouped(product: Product) -> tuple[tuple[Tensor, Tensor, Tensor], list[Groups]]:
    """The views `out`, `a` and `b`, and the groups of each. A group is ordered as in the largest view that has it."""
    out, a, b = product.out, product.a, product.b
    shapes = [list(a.shape), list(b.shape)]
    batch, rows, columns, inner = [], [], [], []
    for axis, sizes in enumerate(zip(out.shape, a.shape, b.shape, strict=True)):
        in_out, in_a, in_b = (size != 1 for size in sizes)
        if in_out and in_a and in_b:
            batch.append(axis)
        elif in_out and in_b:
            columns.append(axis)
        elif in_out:
            rows.append(axis)
            shapes[0][axis] = sizes[0]
        elif in_a or in_b:
            inner.append(axis)
            shapes[0][axis] = shapes[1][axis] = sizes[1] if in_a else sizes[2]
    a, b = a.broadcast_to(shapes[0]), b.broadcast_to(shapes[1])
    for group, owners in ((batch, (out, a, b)), (rows, (out, a)), (columns, (out, b)), (inner, (a, b))):
        group.sort(key=max(owners, key=lambda view: view.size).order.index)
    return (out, a, b), [(batch, rows, columns), (batch, rows, inner), (batch, inner, columns)]


def _matrices(view: Tensor, groups: Groups) -> Tensor:
    """The view with each group as one axis."""
    sizes = [math.prod(view.shape[axis] for axis in group) for group in groups]
    return view.transpose(*itertools.chain(*groups)).reshape(*sizes)


def _suits_blas(view: Tensor, groups: Groups) -> bool:
    pairs = [pair for group in groups for pair in itertools.pairwise(group)]
    if any(view.strides[outer] != view.strides[inner] * view.shape[inner] for outer, inner in pairs):
        return False
    matrices = _matrices(view, groups)
    has_unit_stride = 1 in matrices.strides[1:] or 1 in matrices.shape[1:]
    return has_unit_stride and not matrices.overlaps and min(matrices.strides) >= 0


def _packed(view: Tensor, groups: Groups, workspace: Workspace) -> Tensor:
    """Scratch in the view's shape that is a stack of matrices, transposed if that is nearer to the view's order."""
    batch, rows, columns = groups
    fastest = next((axis for axis in reversed(view.order) if axis in (*rows, *columns)), None)
    order = [*batch, *columns, *rows] if fastest in rows else [*batch, *rows, *columns]
    return workspace.take(view, [*(axis for axis in range(view.ndim) if axis not in order), *order])


def _pieces(product: Product, largest: Tensor) -> Iterator[Product]:
    """Cut along the slowest axis of the `largest` view, which for a convolution is the batch."""
    axis = next(axis for axis in largest.order if largest.shape[axis] > 1)
    length = max(1, MAX_PACKED * largest.shape[axis] // largest.size)
    for start in range(0, largest.shape[axis], length):
        cuts = {axis: slice(start, start + length)}
        out, a, b = (_cut(view, cuts, largest.ndim) for view in (product.out, product.a, product.b))
        yield Product(out, a, b, product.accumulate or (start > 0 and product.out.shape[axis] == 1))

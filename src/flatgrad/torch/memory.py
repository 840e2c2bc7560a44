"""PyTorch's tensors as arguments of a program. They stay where they are, so each call must see where that is."""

import copy
import ctypes
import math
import platform
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter, is_, itemgetter
from sys import getrefcount
from typing import Any, Self

import torch
from torch._C import _storage_Use_Count
from torch._C._dynamo.guards import _empty_strided_cpu as allocate

from flatgrad.core.program import Program
from flatgrad.core.sizes import are_static

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""The arguments of `allocate`."""

address, strides_of = torch.Tensor.data_ptr, torch.Tensor.stride
kind_of = attrgetter("shape", "dtype", "layout", "is_cpu")
grad_of = attrgetter("grad")
holders = torch.Tensor._use_count


def picker(places: Iterable[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    places = list(places)
    return (
        itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
    )


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def layout_of(tensor: torch.Tensor) -> Layout | None:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided
    return (tuple(tensor.shape), tensor.stride(), tensor.dtype) if is_plain else None


def have_layouts(tensors: Sequence[Any], kinds: list[Any], strides: list[Any]) -> bool:
    """As comparing each `layout_of`, without a call of Python for each. A tensor may be None."""
    try:
        return list(map(kind_of, tensors)) == kinds and list(map(strides_of, tensors)) == strides
    except AttributeError:
        return False


def are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def dense_strides(tensor: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Those of `empty_like`, for the tensor's shape with its open sizes."""
    own = torch.empty_like(tensor, device="meta").stride()
    if are_static(shape):
        return own
    order = sorted(range(len(own)), key=lambda axis: (own[axis], tensor.shape[axis]))
    return tuple(math.prod(shape[inner] for inner in order[: order.index(axis)]) for axis in range(len(own)))


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """What `copy_` restores it from. An optimizer's new state is twice the model, and all zeros."""
    is_zero = tensor.numel() > 2**12 and not (tensor[(-1,) * tensor.ndim] or tensor.any() or tensor.signbit().any())
    return tensor.new_zeros(()).expand_as(tensor) if is_zero else tensor.clone()


def return_freed_memory() -> None:
    """glibc keeps what PyTorch has freed for later tensors, which a compiled step never makes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def sizes_in(layouts: Iterable[Layout]) -> list[int]:
    return [size for shape, strides, _ in layouts for size in (*shape, *strides)]


def resolved(program: Program, layouts: Iterable[Layout]) -> list[Layout]:
    """At the sizes that the program is bound to."""
    return [(program.resolve(shape), program.resolve(strides), dtype) for shape, strides, dtype in layouts]


class AliasGuard:
    """Tells whether a call's tensors lie as a program needs them: as traced, and those that it writes apart from all.

    The first `resident` of them seldom move, so they are looked at only when one has.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], resident: int, written: Collection[int]) -> None:
        self.layouts, self._resident, self._written = list(map(layout_of, tensors)), resident, written
        self._bytes = [span(x.shape, x.stride()) * x.element_size() for x in tensors]
        self._seen, self._edges = [-1] * resident, list[int]()
        self._passing = self._bytes[resident:] if written else []

    def resized(self, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> Self:
        """The same for a call in which the tensors with these numbers have other sizes."""
        twin = copy.copy(self)
        twin.layouts, twin._bytes = list(self.layouts), list(self._bytes)
        for number in numbers:
            x = tensors[number]
            twin.layouts[number], twin._bytes[number] = layout_of(x), span(x.shape, x.stride()) * x.element_size()
            if number < self._resident:
                twin._seen = [-1] * self._resident
        twin._passing = twin._bytes[self._resident :] if self._written else []
        return twin

    def holds(self, tensors: Sequence[torch.Tensor], addresses: list[int]) -> bool:
        if (resident := addresses[: self._resident]) != self._seen and not self._settle(tensors, resident):
            return False
        if not self._passing:
            return True
        for start, size in zip(addresses[self._resident :], self._passing, strict=False):
            at = bisect_right(self._edges, start)
            if at & 1 or self._edges[at] < start + size:
                return False
        return True

    def _settle(self, tensors: Sequence[torch.Tensor], addresses: list[int]) -> bool:
        moved = (number for number, pair in enumerate(zip(addresses, self._seen, strict=True)) if pair[0] != pair[1])
        if any(layout_of(tensors[number]) != self.layouts[number] for number in moved):
            return False
        edges, end, written_end = [], 0, 0
        for start, number in sorted(zip(addresses, range(len(addresses)), strict=True)):
            if size := self._bytes[number]:
                if start < (end if number in self._written else written_end):
                    return False
                end = max(end, start + size)
                if number in self._written:
                    edges += [start, written_end := start + size]
        self._seen, self._edges = addresses, [*edges, 1 << 64]
        return True


class GradientPool:
    """The new gradients of some tensors. Those of the last call are used again, unless the user has kept one."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._layouts = layouts
        self._renew()

    def _renew(self) -> None:
        self._tensors = [allocate(*layout) for layout in self._layouts]
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._handles = [storage._cdata for storage in self._storages]
        self.addresses = list(map(address, self._tensors))
        self._when_free, self._when_attached = self._references(), list[int]()

    def _references(self) -> list[int]:
        tensors = self._tensors
        return [*map(getrefcount, tensors), *map(holders, tensors), *map(_storage_Use_Count, self._handles)]

    def claim(self, owners: Sequence[torch.Tensor]) -> bool:
        """Make `addresses` safe to write. Returns whether the owners have these tensors as their `grad` already."""
        if all(map(is_, map(grad_of, owners), self._tensors)):
            if self._references() == self._when_attached:
                return True
        elif self._references() == self._when_free:
            return False
        self._renew()
        return False

    def attach(self, owners: Sequence[torch.Tensor]) -> None:
        for number, owner in enumerate(owners):
            owner.grad = self._tensors[number]
        self._when_attached = self._when_attached or self._references()

"""Traced tensor work as a list of operators on values that never change, although PyTorch's tensors do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx.node import map_aggregate

T = TypeVar("T")


def instances_in(kind: type[T], arguments: Any) -> list[T]:
    """In nested tuples, lists and dicts. FX walks them in C++, several times as fast as pytrees do."""
    found: list[T] = []
    map_aggregate(arguments, lambda x: found.append(x) if isinstance(x, kind) else None)
    return found


def with_instances(kind: type[T], change: Callable[[T], Any], arguments: Any) -> Any:
    return map_aggregate(arguments, lambda x: change(x) if isinstance(x, kind) else x)


@dataclass(eq=False)
class Value:
    """What a tensor held at one time.

    Attributes:
        constant: Its numbers, if they are the same in every step.
        varies: Whether a gradient may pass through it.
        is_variable: Whether `torch.autograd.grad` differentiates by it, so that it needs memory of its own.
        is_inlined: Whether it stays a formula however often it is used, since all its uses end in one pass.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    constant: torch.Tensor | None = None
    varies: bool = False
    is_variable: bool = False
    is_inlined: bool = False

    @classmethod
    def like(cls, tensor: torch.Tensor, **traits: Any) -> Value:
        return cls(tuple(tensor.shape), tensor.dtype, **traits)

    @classmethod
    def fixed(cls, tensor: torch.Tensor) -> Value:
        return cls.like(tensor, constant=tensor.detach().clone())


@dataclass(eq=False)
class AtenCall:
    """One operator.

    Attributes:
        place: The user's line that led to it.
        is_frozen: Whether no gradient passes through it, as under `no_grad`.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value | None]
    place: str
    is_frozen: bool = False
    is_in_place: bool = False

    @property
    def inputs(self) -> list[Value]:
        return instances_in(Value, (self.args, self.kwargs))


@dataclass(eq=False)
class Backward:
    """The traced `backward` of a `torch.autograd.Function`: from `gradient` at an output to `shares` at the inputs."""

    gradient: Value
    nodes: list[AtenCall] = field(default_factory=list)
    shares: list[Value | None] = field(default_factory=list)


@dataclass(frozen=True)
class Geometry:
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


@dataclass(eq=False)
class Memory:
    """A tensor and all its views. A write through any of them gives `whole` a new value.

    Attributes:
        whole: The value of `base`, or None while it is a constant.
    """

    weak_base: Callable[[], Any]
    geometry: Geometry
    whole: Value | None
    version: int = 0

    @property
    def base(self) -> torch.Tensor:
        return self.weak_base()


class Live(NamedTuple):
    """A tensor that outlives the call, with its value as the call begins and as it ends."""

    tensor: torch.Tensor
    first: Value
    last: Value

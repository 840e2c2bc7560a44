"""Runs a trace on symbolic sizes and on real values at once.

A tensor whose shape varies is one of PyTorch's fake tensors, and carries a real one. PyTorch's own rules give
its shape, and note a guard for all that they or a decomposition assume. Other tensors stay real, and cost nothing more.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map

from flatgrad.torch.memory import span
from flatgrad.torch.open_sizes import SYMBOLIC, OpenSizes, evaluate
from flatgrad.torch.shape_rules import QuickFakeMode

_OPEN = {FakeTensor, *SYMBOLIC}


def concrete(thing: Any) -> Any:
    """What a fake tensor or a symbolic number is in the call that is being traced."""
    if type(thing) is FakeTensor:
        return thing.concrete
    return thing.node.hint if isinstance(thing, SYMBOLIC) else thing


def is_open(things: Any, kinds: Any = _OPEN) -> bool:
    """Whether there is a fake tensor or a symbolic number among them, or in a list among them."""
    return any(type(x) in kinds or (isinstance(x, list | tuple) and is_open(x, kinds)) for x in things)


class FakeTensors:
    """The symbolic side of one trace.

    Attributes:
        variables: For each of the graph's open sizes a symbol or, for 0 and 1, that number.
    """

    def __init__(self, sizes: OpenSizes, args: Sequence[Any]) -> None:
        self._shapes = ShapeEnv(duck_shape=False, should_record_events=False)
        self._mode, self._wants_shapes = QuickFakeMode(shape_env=self._shapes, allow_fallback_kernels=False), True
        self._stand_ins: dict[Any, torch.Tensor] = {}
        self._sizes = sizes
        self._values = dict(zip(sizes.symbols, map(self._variable, sizes.symbols, sizes.read(args)), strict=True))
        self.variables = [x if type(x) is int else x.node.expr for x in self._values.values()]

    def _variable(self, symbol: sympy.Symbol, value: int) -> Any:
        if value < 2:
            return value
        source = ConstantSource(symbol.name)
        own = self._shapes.create_symbol(value, source, DimDynamic.DYNAMIC)
        return self._shapes.create_symintnode(own, hint=value, source=source)

    def arguments(self, args: Sequence[Any]) -> dict[int, Any]:
        """What stands in for those that vary, by position."""
        found = {position: evaluate(size, self._values) for position, size in self._sizes.integers.items()}
        for position, layout in self._sizes.layouts.items():
            arg = args[position]
            shape, strides = ([evaluate(size, self._values) for size in sizes] for sizes in layout)
            if type(arg) is not torch.Tensor or arg.is_neg() or not _lies_as(arg, shape, strides):
                raise TypeError(f"Argument {position} is no plain tensor of Dynamo's layout.")
            with self._mode:
                found[position] = torch.empty_strided(shape, strides, dtype=arg.dtype, requires_grad=arg.requires_grad)
            found[position].concrete = arg.data
        return found

    def count(self, number: int) -> Any:
        """The open size that forecast this count of a mask, if one did."""
        return next((size for size in map(self._values.get, self._sizes.counts) if concrete(size) == number), number)

    def guards(self) -> list[Any]:
        """All that has been assumed of the variables."""
        shapes = self._shapes
        tests = [guard.expr for guard in shapes.guards]
        tests += [each.expr for group in shapes.deferred_runtime_asserts.values() for each in group]
        tests += [sympy.Eq(symbol, formula, evaluate=False) for symbol, formula in shapes.replacements.items()]
        for symbol, bounds in shapes.var_to_range.items():
            ends = (sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)
            tests += [test(symbol, end, evaluate=False) for test, end in ends if end.is_Integer and abs(end) < 2**62]
        return list(dict.fromkeys(tests))

    @contextmanager
    def values_only(self) -> Iterator[None]:
        """For work that is not written down, such as PyTorch's backward pass. It assumes nothing."""
        before, self._wants_shapes = self._wants_shapes, False
        try:
            with self._shapes.suppress_guards():
                yield
        finally:
            self._wants_shapes = before

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An ATen operator, below autograd."""
        if not is_open((args, *kwargs.values())):
            return func(*args, **kwargs)
        real_args, real_kwargs = map_aggregate((args, kwargs), concrete)
        real = func(*real_args, **real_kwargs)
        given = {id(concrete(x)): x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)}
        if torch.Tag.inplace_view not in func.tags and id(real) in given:
            return given[id(real)]
        if not (self._wants_shapes and any(isinstance(x, torch.Tensor) for x in tree_leaves(real))):
            return real
        if torch.Tag.dynamic_output_shape in func.tags and func.overloadpacket.__name__ != "index":
            raise TypeError(f"The shape of the result of {func} depends on values.")
        fake_args, fake_kwargs = map_aggregate((args, kwargs), self._fake)
        with self._mode:
            fake = func(*fake_args, **fake_kwargs)
        is_view = type(args[0]) is FakeTensor and (func.is_view or torch.Tag.inplace_view in func.tags)
        if isinstance(real, list | tuple):
            return type(real)([_joined(*pair, is_view) for pair in zip(fake, real, strict=True)])
        return _joined(fake, real, is_view)

    def _fake(self, x: Any) -> Any:
        if type(x) is FakeTensor or not isinstance(x, torch.Tensor):
            return x
        if (key := (x.shape, x.stride(), x.storage_offset(), x.dtype)) not in self._stand_ins:
            whole = torch.empty(key[2] + span(*key[:2]), dtype=x.dtype, device="meta")
            self._stand_ins[key] = FakeTensor(self._mode, whole.as_strided(*key[:3]), x.device)
        return self._stand_ins[key]


def _lies_as(real: torch.Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    own = zip(real.shape, real.stride(), map(concrete, strides), strict=True)
    return real.shape == tuple(map(concrete, shape)) and all(size < 2 or a == b for size, a, b in own)


def _joined(fake: Any, real: Any, is_view: bool) -> Any:
    """The fake tensor for a result, or the result itself if nothing about it varies."""
    if not isinstance(real, torch.Tensor) or not (is_view or fake._has_symbolic_sizes_strides):
        return real
    shape, strides = tree_map(concrete, (list(fake.shape), list(fake.stride())))
    if not _lies_as(real, shape, strides):  # a kernel may choose other strides than its rule, and views follow the rule
        real = real.new_empty_strided(shape, strides).copy_(real.reshape(shape))
    fake.concrete = real
    return fake

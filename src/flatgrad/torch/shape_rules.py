"""Symbolic shapes for the commonest operators without SymPy, which takes milliseconds for each.

These operators only pass sizes on, and ask no more of them than that some are equal. So one runs on meta tensors, with
a large prime for each symbol. Polynomials that agree there are the same one, and need no guard. Whatever fails on the
primes is left to PyTorch's own rules.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import _disable_current_modes

_VIEWS = {"view", "_unsafe_view", "expand", "permute", "transpose", "t", "unsqueeze", "alias", "detach"}
_OTHERS = {
    *("mm", "bmm", "addmm", "embedding", "triu", "tril", "_to_copy", "native_dropout", "native_layer_norm"),
    *("_softmax", "_safe_softmax", "_log_softmax", "nll_loss_forward", "nll_loss2d_forward", "mse_loss"),
    *("sum", "mean", "var_mean", "empty_like", "zeros_like", "ones_like", "rand_like", "randn_like", "masked_fill"),
}
_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.memory_format, torch.layout}
_LIKELIHOOD = torch.ops.aten.nll_loss_forward.default
_dispatch = FakeTensorMode.dispatch


class _Probe(NamedTuple):
    """A tensor's layout at the primes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def dispatch(mode: FakeTensorMode, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """`FakeTensorMode.dispatch`."""
    if func is _LIKELIHOOD and args[1].dtype == torch.uint8:  # its kernel takes such labels, and its rule does not
        with mode:
            args = args[0], args[1].long(), *args[2:]
    if _passes_sizes_on(func) and any(type(x) is FakeTensor and x._has_symbolic_sizes_strides for x in args):
        try:
            return _Inference(mode).run(func, args, kwargs or {})
        except LookupError:
            pass
    return _dispatch(mode, func, types, args, kwargs)


class QuickFakeMode(FakeTensorMode):
    dispatch = dispatch


@cache
def _passes_sizes_on(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten" or func._schema.is_mutable:
        return False
    name = func.overloadpacket.__name__
    if name in _VIEWS:
        return bool(func._overloadname != "dtype")
    gives_new_tensors = not func.is_view and all(str(each.type) == "Tensor" for each in func._schema.returns)
    return gives_new_tensors and (name in _OTHERS or torch.Tag.pointwise in func.tags)


class _Inference:
    """Raises `LookupError` for what it does not cover."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._primes: dict[Any, int] = {}
        self._sizes: dict[int, Any] = {0: 0, 1: 1}
        self._strides: dict[int, Any] = {}

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_view = func.overloadpacket.__name__ in _VIEWS
        if not is_view and any(isinstance(x, torch.SymInt) for x in (*args, *kwargs.values())):
            raise LookupError
        named = tuple((name, self._probe(x)) for name, x in kwargs.items())
        found = _on_meta(func, torch.get_default_dtype(), named, *map(self._probe, args))
        if found is None:
            raise LookupError
        if is_view:
            return self._view(args[0], found[0])
        results = tuple(self._tensor(partial(torch.empty_strided, dtype=x.dtype, device="meta"), x) for x in found)
        return results if len(func._schema.returns) > 1 else results[0]

    def _probe(self, x: Any) -> Any:
        if type(x) is FakeTensor and x.fake_mode is self._mode and x.fake_device.type == "cpu":
            with torch._C.DisableTorchFunction():
                if x.layout != torch.strided or x.is_nested or x.is_conj() or x.is_neg():
                    raise LookupError
                return _Probe(tuple(map(self._size, x.shape)), tuple(map(self._stride, x.stride())), x.dtype)
        if isinstance(x, list | tuple):
            return tuple(self._size(each) if type(each) in (int, torch.SymInt) else self._probe(each) for each in x)
        if type(x) not in _PLAIN:
            raise LookupError
        return x

    def _size(self, size: Any) -> int:
        number = size if type(size) is int else self._value(_formula(size))
        if _formula(self._sizes.setdefault(number, size)) != _formula(size):
            raise LookupError
        return number

    def _stride(self, stride: Any) -> int:
        number = stride if type(stride) is int else self._value(_without_maxima(_formula(stride)))
        self._strides[number] = stride
        return number

    def _value(self, formula: Any) -> int:
        if formula.is_Integer:
            return int(formula)
        if formula.is_Add or formula.is_Mul:
            return (sum if formula.is_Add else math.prod)(map(self._value, formula.args))
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            return self._value(formula.base) ** int(formula.exp)
        if formula.is_number:
            raise LookupError
        return self._primes.setdefault(formula, _prime(len(self._primes)))

    def _view(self, x: FakeTensor, probe: _Probe) -> FakeTensor:
        for missing in set(probe.shape) - set(self._sizes):  # a -1 splits a fixed axis, or joins axes
            if math.prod(size for size in x.shape if type(size) is int) % missing == 0:
                self._size(missing)
            for first, last in combinations(range(x.ndim + 1), 2):
                if math.prod(map(self._size, x.shape[first:last])) == missing:
                    self._size(math.prod(x.shape[first:last]))
        return self._tensor(lambda shape, strides: x.as_strided(shape, strides, x.storage_offset()), probe)

    def _tensor(self, make: Callable[..., torch.Tensor], probe: _Probe) -> FakeTensor:
        known = self._strides | self._sizes
        for stride, size in sorted(zip(probe.strides, probe.shape, strict=True)):
            if stride * size not in known and stride * size in probe.strides:
                known[stride * size] = known[stride] * known[size]
        shape, strides = [self._sizes[size] for size in probe.shape], [known[stride] for stride in probe.strides]
        assert self._mode.shape_env is not None
        with in_kernel_invocation_manager(self._mode), self._mode.shape_env.suppress_guards(), torch.no_grad():
            return FakeTensor(self._mode, make(shape, strides), torch.device("cpu"))


def _formula(size: Any) -> Any:
    if type(size) is int:
        return size
    if not size.node.has_hint():  # it depends on values
        raise LookupError
    return size.node.expr


@lru_cache(1024)
def _without_maxima(stride: Any) -> Any:
    """PyTorch multiplies strides by max(1, size). That differs from the size only in an empty tensor."""
    return stride.replace(
        lambda x: type(x).__name__ == "Max" and len(x.args) == 2 and x.args[0] == 1, lambda x: x.args[1]
    )


@cache
def _prime(number: int) -> int:
    return int(sympy.nextprime(10_000 + 3_001 * number**2))


@lru_cache(4096, typed=True)
def _on_meta(func: Any, default_dtype: torch.dtype, named: Any, *args: Any) -> list[_Probe] | None:
    def made(x: Any) -> Any:
        return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta") if type(x) is _Probe else x

    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            results = func(*map(made, args), **{name: made(x) for name, x in named})
    except Exception:  # PyTorch's rule finds the guard that it needs, or says what is wrong
        return None
    return [_Probe(tuple(x.shape), x.stride(), x.dtype) for x in (results if type(results) is tuple else [results])]

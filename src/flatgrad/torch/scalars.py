"""Python numbers that change between calls. Their arithmetic is traced, so that a new value needs no new program."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from flatgrad.torch.graph import AtenCall, Value
from flatgrad.torch.recording import Recording, place

Plain = bool | int | float
_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _binary(name: str, function: Callable[[Any, Any], Any], *, swap: bool = False) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        if not isinstance(other, Scalar | Plain):
            return NotImplemented
        return self.scalars.apply(name, function, *((other, self) if swap else (self, other)))

    return method


class Scalar:
    """Stands in for a number. Where Python needs the number itself, the program holds for that value only.

    Attributes:
        number: What it is in the call that is being traced.
    """

    def __init__(self, scalars: Scalars, value: Value, number: Plain) -> None:
        self.scalars, self.value, self.number = scalars, value, number

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """With this, PyTorch's functions accept it, and hand it to the tracer's mode."""
        args, kwargs = pinned((args, kwargs or {}))
        return func(*args, **kwargs)

    def pin(self) -> Plain:
        self.scalars.assume(self.value, self.number)
        return self.number

    def __bool__(self) -> bool:
        return bool((self if isinstance(self.number, bool) else self != 0).pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __index__(self) -> int:
        return operator.index(self.pin())  # type: ignore[arg-type]

    def __neg__(self) -> Scalar:
        return self.scalars.apply("neg", operator.neg, self)

    def __pos__(self) -> Scalar:
        return self

    def __abs__(self) -> Scalar:
        return self.scalars.apply("abs", abs, self)

    __add__, __radd__ = _binary("add", operator.add), _binary("add", operator.add, swap=True)
    __sub__, __rsub__ = _binary("sub", operator.sub), _binary("sub", operator.sub, swap=True)
    __mul__, __rmul__ = _binary("mul", operator.mul), _binary("mul", operator.mul, swap=True)
    __pow__, __rpow__ = _binary("pow", operator.pow), _binary("pow", operator.pow, swap=True)
    __mod__, __rmod__ = _binary("remainder", operator.mod), _binary("remainder", operator.mod, swap=True)
    __truediv__, __rtruediv__ = _binary("div", operator.truediv), _binary("div", operator.truediv, swap=True)
    __floordiv__ = _binary("floor_divide", operator.floordiv)
    __rfloordiv__ = _binary("floor_divide", operator.floordiv, swap=True)
    __and__ = __rand__ = _binary("bitwise_and", operator.and_)
    __or__ = __ror__ = _binary("bitwise_or", operator.or_)
    __lt__, __le__ = _binary("lt", operator.lt), _binary("le", operator.le)
    __gt__, __ge__ = _binary("gt", operator.gt), _binary("ge", operator.ge)
    __eq__, __ne__ = _binary("eq", operator.eq), _binary("ne", operator.ne)
    __hash__ = None  # type: ignore[assignment]


def pinned(tree: Any) -> Any:
    return tree_map_only(Scalar, Scalar.pin, tree)


def has_scalars(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return Scalar in map(type, args) or Scalar in map(type, kwargs.values())


class Scalars:
    """The numbers of one recording. Equal formulas are written down once."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._known = recording, dict[Hashable, Value]()

    def new(self, number: Plain) -> Scalar:
        return Scalar(self, Value((), _TYPES[type(number)]), number)

    def item(self, value: Value, number: Plain) -> Scalar:
        """The one element of a tensor."""
        if value.shape:
            value = self._node("view", (value, ()), value.dtype)
        return Scalar(self, self.cast(value, _TYPES[type(number)]), number)

    def of_size(self, size: torch.SymInt | torch.SymFloat) -> Scalar:
        result = self.new(size.node.hint)
        self._recording.nodes.append(AtenCall("scalar_tensor", (size,), {}, [result.value], place()))
        return result

    def assume(self, value: Value, answer: Plain) -> None:
        self._node("assume", (value, answer), None)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return value if value.dtype == dtype else self._node("_to_copy", (value,), dtype)

    def apply(self, name: str, function: Callable[..., Any], *operands: Scalar | Plain) -> Any:
        """Python's own arithmetic gives the number, and with it the type and any error."""
        numbers = [x.number if isinstance(x, Scalar) else x for x in operands]
        result = function(*numbers)
        if type(result) not in _TYPES or (isinstance(result, int) and abs(result) >= 2**63):
            return function(*pinned(operands))
        inner = torch.float64 if float in map(type, (*numbers, result)) else torch.int64
        args = tuple(self.cast(x.value, inner) if isinstance(x, Scalar) else x for x in operands)
        value = self._node(name, args, torch.bool if isinstance(result, bool) else inner)
        return Scalar(self, self.cast(value, _TYPES[type(result)]), result)

    def _node(self, name: str, args: tuple[Any, ...], dtype: torch.dtype | None) -> Any:
        key = name, args, tuple(map(type, args)), dtype
        if key not in self._known:
            self._known[key] = result = Value((), dtype or torch.bool)
            is_frozen = any(isinstance(arg, Value) and arg.varies for arg in args)
            self._recording.nodes.append(AtenCall(name, args, {}, [result] if dtype else [], place(), is_frozen))
        return self._known[key]


def _of(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*operands: Any) -> Any:
        scalar = next((x for x in operands if isinstance(x, Scalar)), None)
        return function(*operands) if scalar is None else scalar.scalars.apply(name, function, *operands)

    return traced


def _extreme(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An int beside a float counts as a float, so that the type does not depend on which of them wins."""

    def typed(*numbers: Any) -> Any:
        return float(function(*numbers)) if float in map(type, numbers) else function(*numbers)

    return lambda *xs: _of(name, typed)(*xs) if Scalar in map(type, xs) else function(*xs)


maximum, minimum = _extreme("maximum", max), _extreme("minimum", min)
_MATH = ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _of(name, getattr(math, name)) for name in (*_MATH, "floor", "ceil", "trunc")},
    "float": lambda x: x * 1.0,
    "int": _of("trunc", int),
    "max": maximum,
    "min": minimum,
    "not": lambda x: x == 0,
}
"""The functions of numbers in Dynamo's graphs, by their names without `sym_`."""

_ARITHMETIC = {
    *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "truediv", "pow", "addcmul"),
    *("floordiv", "floor_divide", "mod", "remainder", "fmod", "lt", "le", "gt", "ge", "eq", "ne", "addcdiv", "where"),
}
_STORING = {"clamp", "clamp_min", "clamp_max", "clip", "lerp", "masked_fill", "fill", "setitem"}
_FILLED = {"full": 1, "full_like": 1, "new_full": 2, "new_tensor": 1, "tensor": 0, "as_tensor": 0, "scalar_tensor": 0}


def call_with_tensors(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensor_of: Callable[[Any, torch.dtype], torch.Tensor]
) -> Any:
    """One of PyTorch's functions, with a tensor for each `Scalar`. NotImplemented where that would not do."""
    full_name = getattr(func, "__name__", "")
    name = full_name.strip("_")
    if name[:1] in ("r", "i") and name[1:] in _ARITHMETIC:
        name = name[1:]
    if name in _FILLED and len(args) > (at := _FILLED[name]) and isinstance(scalar := args[at], Scalar):
        result = func(
            *pinned(args[:at]),
            scalar.number,
            *args[at + 1 :],
            **kwargs | {"requires_grad": False} if kwargs.get("requires_grad") else kwargs,
        )
        return result.copy_(tensor_of(scalar, result.dtype)).requires_grad_(kwargs.get("requires_grad", False))
    if name in ("where", "setitem", "masked_fill") and any(
        isinstance(x, Scalar) for x in args[: 1 + (name != "where")]
    ):
        return NotImplemented
    operands = (*args[name == "where" :], *kwargs.values())
    model = next((x for x in operands if isinstance(x, torch.Tensor)), None)
    if model is None or name not in _ARITHMETIC | _STORING:
        return NotImplemented

    def converted(x: Any) -> Any:
        is_bound = name.startswith("cl") and isinstance(x, Plain)  # clamp takes two numbers or two tensors
        if not (isinstance(x, Scalar) or is_bound):
            return x
        dtype = torch.result_type(model, x.number if isinstance(x, Scalar) else x)
        is_kept = name in _STORING and not name.startswith("cl")
        is_wide = not dtype.is_floating_point and model.ndim > 0 and dtype != torch.bool  # compared before it wraps
        return tensor_of(x, model.dtype if is_kept else torch.int64 if is_wide else dtype)

    arguments, kwargs = list(map(converted, args)), dict(kwargs)
    if isinstance(kwargs.get(factor := "value" if name.startswith("addc") else "alpha"), Scalar):
        if len(arguments) < 2:
            return NotImplemented
        arguments[1] = arguments[1] * converted(kwargs.pop(factor))
    return func(*arguments, **{key: converted(x) for key, x in kwargs.items()})

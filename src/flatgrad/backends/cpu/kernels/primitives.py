"""The primitives of formulas on vectors of three classes: the kernel's floats, 64-bit integers, and truth values."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from flatgrad.backends.cpu.emitter import BIT, WORD, IrValue, element_type, suffix
from flatgrad.backends.cpu.kernels.vector_math import erf, exp, log, sine, tanh
from flatgrad.core.dtypes import DTYPES


def as_truth(x: IrValue) -> IrValue:
    return x if x.type.element == BIT else x.differs(0)


def as_number(x: IrValue) -> IrValue:
    if x.is_float:
        return x
    return x.select(1, x.e.zeros) if x.type.element == BIT else x.cast("sitofp", x.e.vector)


def as_integer(x: IrValue) -> IrValue:
    """Floats beyond the range go to its ends, and NaN to 0."""
    kind = x.e.vector_type(WORD)
    return x.e.intrinsic(f"fptosi.sat.{suffix(kind)}.{suffix(x.type)}", kind, x) if x.is_float else x.cast("zext", kind)


def from_memory(x: IrValue, dtype: np.dtype) -> IrValue:
    if dtype.kind == "b":
        return x.differs(0)
    if dtype.kind == "f":
        return x.cast("fpext", x.e.vector)
    return x.cast("zext" if dtype.kind == "u" else "sext", x.e.vector_type(WORD))


def to_memory(x: IrValue, dtype: np.dtype) -> IrValue:
    kind = x.e.vector_type(element_type(dtype))
    if dtype.kind == "b":
        return as_truth(x).cast("zext", kind)
    return as_number(x).cast("fptrunc", kind) if dtype.kind == "f" else as_integer(x).cast("trunc", kind)


def floor_divide(a: IrValue, b: IrValue) -> IrValue:
    """Of integers. Division by 0 gives 0, and nothing traps."""
    is_special = b.equals(0) | b.equals(-1)
    quotient = IrValue(a.e, a.e.builder.sdiv(a.ir, is_special.select(1, b).ir))
    is_rounded_up = (quotient * b).differs(a) & ((a ^ b) < 0)
    return is_special.select(a * b, is_rounded_up.select(quotient - 1, quotient))


def _shifted_right(a: IrValue, b: IrValue) -> IrValue:
    return IrValue(a.e, a.e.builder.ashr(a.ir, (b < 0).select(63, b.at_most(63)).ir))


def _softplus(x: IrValue) -> IrValue:
    """What rounding takes from `1 + small` is added back, which is all of it in the left tail."""
    small = exp(-x.e.math("fabs", x))
    return x.at_least(0) + (log(1 + small) + (small - ((1 + small) - 1)))


_SHARED: dict[str, Callable[..., IrValue]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "identity": lambda x: x,
    "maximum": IrValue.at_least,
    "minimum": IrValue.at_most,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": IrValue.equals,
}
_ON_FLOATS: dict[str, Callable[..., IrValue]] = _SHARED | {
    "divide": operator.truediv,
    "abs": lambda x: x.e.math("fabs", x),
    "sqrt": lambda x: x.e.math("sqrt", x),
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "sigmoid": lambda x: x.like(1) / (1 + exp(-x)),
    "softplus": _softplus,
    "sin": partial(sine, shift=0),
    "cos": partial(sine, shift=0.5),
    "erf": erf,
    "floor": lambda x: x.e.math("floor", x),
}
_ON_INTEGERS: dict[str, Callable[..., IrValue]] = _SHARED | {
    "abs": lambda x: x.at_least(-x),
    "floor": lambda x: x,
    "floor_divide": floor_divide,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": lambda a, b: ((b < 0) | (b > 63)).select(0, a << (b & 63)),
    "right_shift": _shifted_right,
}
_ON_TRUTHS: dict[str, Callable[..., IrValue]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
}


def apply(name: str, args: list[IrValue], on_integers: bool) -> IrValue:
    if name in DTYPES:
        return from_memory(to_memory(args[0], DTYPES[name]), DTYPES[name])
    if name in _ON_TRUTHS:
        return _ON_TRUTHS[name](*map(as_truth, args))
    convert = as_integer if on_integers else as_number
    if name == "where":
        return as_truth(args[0]).select(*map(convert, args[1:]))
    return (_ON_INTEGERS if on_integers else _ON_FLOATS)[name](*map(convert, args))

"""The sizes that Dynamo leaves open in a graph, and its formulas of them in the terms of `core.sizes`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx

from flatgrad.core.sizes import larger, smaller
from flatgrad.torch.mask_counts import MaskCounts

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_WHOLE: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "ToFloat": lambda x: x * 1.0,
    "OpaqueUnaryFn_sqrt": lambda x: x**0.5,
    "Abs": abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Not": operator.not_,
}
_ROUNDED = {"FloorToInt": lambda a, b: a // b, "CeilToInt": lambda a, b: -(-a // b)}


def evaluate(formula: Any, values: Mapping[sympy.Symbol, Any]) -> Any:
    """A SymPy formula of numbers or `Size`s. A function that sizes do not have pins its arguments."""
    if formula.is_Symbol:
        return values[formula]
    if not formula.free_symbols:
        return _number(formula)
    name, parts = type(formula).__name__, (evaluate(arg, values) for arg in formula.args)
    if name in ("And", "Or"):
        return all(parts) if name == "And" else any(parts)
    if name in _WHOLE:
        return _WHOLE[name](*parts)
    if name in ("Max", "Min") and formula.is_integer:
        return reduce(larger if name == "Max" else smaller, parts)
    if name in _ROUNDED and type(ratio := formula.args[0]).__name__ == "IntTrueDiv":
        return _ROUNDED[name](*(evaluate(arg, values) for arg in ratio.args))
    return _number(formula.xreplace({each: sympy.Integer(int(values[each])) for each in formula.free_symbols}))


def _number(formula: Any) -> bool | int | float:
    if isinstance(formula, sympy.logic.boolalg.BooleanAtom):
        return bool(formula)
    return int(formula) if formula.is_Integer else float(formula)


def _formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class OpenSizes:
    """What varies among the arguments of one of Dynamo's graphs. Its guards hold each to its formula.

    Attributes:
        layouts: The formulas of the shape and the strides of each tensor that varies, by its position.
        integers: Those of the integers that follow from sizes.
        numbers: The positions of the other integers.
        counts: A symbol for each of the `masks`.
        symbols: Dynamo's, and then the `counts`. Empty unless a call's arguments show all of them.
    """

    def __init__(self, module: fx.GraphModule | None) -> None:
        examples = [x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")] if module else []
        self.layouts: dict[int, tuple[list[Any], list[Any]]] = {}
        places: dict[sympy.Symbol, tuple[int, int]] = {}
        used: set[sympy.Symbol] = set()
        are_plain = True
        for position, x in enumerate(examples):
            if isinstance(x, torch.Tensor):
                shape, strides = (list(map(_formula, each)) for each in (x.shape, _strides(x)))
                if found := {symbol for size in (*shape, *strides) for symbol in size.free_symbols}:
                    self.layouts[position], used = (shape, strides), used | found
                    places = {size: (position, i) for i, size in enumerate(shape + strides) if size.is_Symbol} | places
                    are_plain &= x.layout == torch.strided and x.device.type == "cpu"
        integers = {position: x.node.expr for position, x in enumerate(examples) if isinstance(x, torch.SymInt)}
        self.integers = {position: size for position, size in integers.items() if size.free_symbols <= used}
        self.numbers = [position for position in integers if position not in self.integers]
        places |= {size: (position, -1) for position, size in self.integers.items() if size.is_Symbol}
        self._places = places if are_plain and used <= set(places) else {}
        masks = MaskCounts(module) if module and (self._places or not used) else None
        self.masks = masks if masks and masks.count else None
        self.counts = list(sympy.symbols(f"count:{masks.count}")) if masks and masks.count else []
        self.symbols = [*self._places, *self.counts]

    def read(self, args: Sequence[Any]) -> tuple[int, ...]:
        """The value of each symbol in a call."""
        own = (args[at] if i < 0 else (*args[at].shape, *args[at].stride())[i] for at, i in self._places.values())
        return (*own, *(self.masks.read(args) if self.masks else ()))


def _strides(example: torch.Tensor) -> Sequence[Any]:
    return example.stride() if example.layout == torch.strided else ()

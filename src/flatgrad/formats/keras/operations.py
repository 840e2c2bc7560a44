"""Merging layers, and the arithmetic that Keras records between layers: `keras.ops`, and TensorFlow's functions."""

import math
import re
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from flatgrad.errors import UnsupportedError
from flatgrad.formats.importing.graph_builder import SymbolicTensor, channels_first
from flatgrad.formats.keras.call_context import CONVERTERS, CallContext, Seen, converts
from flatgrad.formats.keras.legacy import KERAS_1
from flatgrad.formats.keras.specs import as_array
from flatgrad.functions import activations
from flatgrad.layers.vertices import combine
from flatgrad.layers.vertices.basic import L2Normalize, Scale, Shift
from flatgrad.layers.vertices.tensors import Contract, Differs, Divide, Minimum, Power, Reduce, Slice

_BINARY = {
    "add": combine.Add,
    "subtract": combine.Subtract,
    "multiply": combine.Multiply,
    "divide": Divide,
    "maximum": combine.Maximum,
    "minimum": Minimum,
}
_SYNONYMS = {
    "truedivide": "divide",
    "truediv": "divide",
    "absolute": "abs",
    "amax": "max",
    "amin": "min",
    "pow": "power",
}
_SYNONYMS |= {"concat": "concatenate", "swish": "silu", "clipbyvalue": "clip", "average": "mean"}


def operation_name(kind: str) -> str:
    """One name for "ops.TrueDivide" and "tf.math.truediv"."""
    name = re.sub("^reduce|_", "", kind.rpartition(".")[2].lower())
    return "ops." + _SYNONYMS.get(name, name)


def arithmetic(site: CallContext, name: str, a: Any, b: Any) -> SymbolicTensor:
    """Each operand is a tensor, a number or an array."""
    a, b = (x.wire if isinstance(x, Seen) else x if isinstance(x, SymbolicTensor) else as_array(x) for x in (a, b))
    if not isinstance(a, SymbolicTensor) and a.size == 1 and name in ("add", "multiply", "subtract"):
        a, b, name = (site.add(Scale(-1), b), a, "add") if name == "subtract" else (b, a, name)
    if not isinstance(b, SymbolicTensor) and b.size == 1 and name not in ("maximum", "minimum"):
        number = {"subtract": -b, "divide": 1 / b if b else b * np.inf}.get(name, b).item()
        vertex = Shift(number) if name in ("add", "subtract") else Scale(number)
        return a if vertex in (Shift(0), Scale(1)) else site.add(vertex, a)
    like = a if isinstance(a, SymbolicTensor) else b
    return site.add(
        _BINARY[name](), *_alike(site, [x if isinstance(x, SymbolicTensor) else site.constant(x, like) for x in (a, b)])
    )


def _alike(site: CallContext, wires: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
    """In one layout. A tensor of lower rank gains axes after the batch, as in Keras's merging layers."""
    model = max(wires, key=lambda wire: len(wire.shape))
    wires = [site.reshaped(x, (1,) * (len(model.shape) - len(x.shape)) + x.sizes[1:]) for x in wires]
    return [site.like(x, model.axes) for x in wires]


def masked_softmax(
    site: CallContext, x: SymbolicTensor, allowed: SymbolicTensor | None, axis: int, *, zeroes: bool
) -> SymbolicTensor:
    """Where nothing is `allowed`, it gives equal shares, or `zeroes`."""
    if allowed is None:
        return site.activated(x, activations.Softmax(), axis)
    penalty = arithmetic(site, "multiply", arithmetic(site, "add", allowed, -1), 1e9)
    scores = arithmetic(site, "add", arithmetic(site, "multiply", x, allowed), penalty)
    shares = site.activated(scores, activations.Softmax(), axis)
    return arithmetic(site, "multiply", shares, allowed) if zeroes else shares


def joined(site: CallContext, kind: str, wires: Sequence[SymbolicTensor], axis: int = -1) -> SymbolicTensor:
    wires = _alike(site, wires)
    if len(wires) == 1:
        return wires[0]
    if kind == "Concatenate":
        return site.add(combine.Merge(wires[0].axes[site.axis(wires[0], axis)] or 0), *wires)
    return (
        reduce(partial(site.add, Minimum()), wires) if kind == "Minimum" else site.add(getattr(combine, kind)(), *wires)
    )


@converts("Add Subtract Multiply Average Maximum Minimum Concatenate")
def _merge(site: CallContext, inputs: list[Seen]) -> Seen:
    kind, axis, wires = site.spec.kind, site.get("axis", int, -1), [x.wire for x in inputs]
    masks, is_old = [x.mask for x in inputs if x.mask], site.file.major < 3
    if masks and kind in ("Multiply", "Maximum", "Minimum") and not is_old and len({x.mask for x in inputs}) > 1:
        raise UnsupportedError("It is supported where all its inputs have the same mask, or none.")
    y = joined(site, kind, wires, axis)
    if masks and kind == "Concatenate" and site.axis(y, axis) < len(y.shape):
        ones = (
            x.mask or site.add(Shift(1), site.add(Scale(0), site.add(Reduce("max", (1,)), site.laid(x.wire))))
            for x in inputs
        )
        return Seen(y, joined(site, kind, list(ones), axis))
    if not masks or (len(masks) < len(inputs) and not is_old):
        return Seen(y)
    mask = joined(site, "Multiply" if is_old else "Maximum", list(dict.fromkeys(masks)))
    if kind == "Multiply" and not is_old:
        y = arithmetic(site, "multiply", y, mask)
    elif kind in ("Maximum", "Minimum") and not is_old:  # a masked step gives the first input
        change = arithmetic(site, "multiply", arithmetic(site, "subtract", y, wires[0]), mask)
        y = arithmetic(site, "add", wires[0], change)
    return Seen(y, mask)


def _product(
    site: CallContext, a: SymbolicTensor, b: SymbolicTensor, terms: Sequence[str], result: str
) -> SymbolicTensor:
    """`terms` name Keras's axes of an example. A result without axes has one value."""
    if not result:
        a, terms, result = site.reshaped(a, (*a.sizes[1:], 1)), [terms[0] + "y", terms[1]], "y"
    inner = [
        "".join(term[x.axes.index(i + 1) - 1] for i in range(len(x.shape)))
        for term, x in zip(terms, (a, b), strict=True)
    ]
    return site.add(Contract(f"{','.join(inner)}->{result}"), a, b, axes=channels_first(len(result)))


@converts("Dot")
def _dot(site: CallContext, inputs: list[Seen]) -> SymbolicTensor:
    wires, terms = [x.wire for x in inputs], []
    for number, (letters, axis) in enumerate(zip(("abcd", "efgh"), site.sizes("axes", 2), strict=True)):
        x, position = wires[number], site.axis(wires[number], axis)
        terms.append("".join("k" if i == position else letters[i - 1] for i in range(1, len(x.axes))))
        if site.get("normalize", bool, False):
            wires[number] = site.add(L2Normalize(axes=(x.axes[position] or 0,), eps=1e-7), x)
    y = _product(site, wires[0], wires[1], terms, "".join(terms).replace("k", ""))
    return site.reshaped(y, (1, *y.sizes[1:])) if site.spec.config.get(KERAS_1) else y


@converts("ops.matmul")
def _matmul(site: CallContext, a: Seen, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> SymbolicTensor:
    lead = "abcd"[: max(len(a.wire.shape) - 2, 0)]
    first = lead + ("ki" if transpose_a else "ik" if len(a.wire.shape) > 1 else "k")
    second, result = "jk" if transpose_b else "kj", first.replace("k", "") + "j"
    if isinstance(b, Seen):
        return _product(site, a.wire, b.wire, [first, lead + second], result)
    matrix = site.constant(as_array(b), SymbolicTensor(a.wire.name, (1, 1), (0, 1, 2)))
    return _product(site, a.wire, matrix, [first, second], result)


def _setting(site: CallContext, given: Sequence[Any], options: dict[str, Any], *names: str, absent: Any = None) -> Any:
    """Keras 3 keeps an operation's settings in its configuration, and TensorFlow's functions among their arguments."""
    known = site.spec.config | options
    return given[0] if given else next((known[name] for name in names if name in known), absent)


def _binary(name: str, site: CallContext, /, *operands: Any, **named: Any) -> SymbolicTensor:
    a, b = (*operands, *(value for key, value in named.items() if key != "name"))
    if all(isinstance(x, Seen) for x in (a, b)) and len(a.wire.shape) != len(b.wire.shape):
        raise UnsupportedError(f"Its inputs, {a.wire.sizes} and {b.wire.sizes}, would broadcast along the batch.")
    return arithmetic(site, name, a, b)


def _function(name: str, site: CallContext, x: Seen, /, *given: Any, **options: Any) -> SymbolicTensor:
    function: Any = site.activation("", name)
    if name == "gelu":
        function = activations.ExactGELU(bool(_setting(site, given, options, "approximate", absent=False)))
    elif name in ("elu", "leaky_relu"):
        alpha = _setting(site, given, options, "alpha", "negative_slope")
        function = function if alpha is None else type(function)(alpha)
    return site.activated(x.wire, function, _setting(site, given, options, "axis") or -1 if "softmax" in name else -1)


CONVERTERS.update({f"ops.{name}": partial(_binary, name) for name in _BINARY})
_FUNCTIONS = "relu relu6 sigmoid tanh softmax log_softmax softplus softsign elu selu silu gelu leaky_relu hard_sigmoid"
for _name in (*_FUNCTIONS.split(), "hard_silu", "hard_tanh", *activations.FORMULAS):
    CONVERTERS["ops." + _name.replace("_", "")] = partial(_function, _name)


@converts("ops.negative")
def _negative(site: CallContext, x: Seen, **options: Any) -> SymbolicTensor:
    return site.add(Scale(-1), x.wire)


@converts("ops.cast ops.identity ops.copy")
def _cast(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    dtype = str(_setting(site, given, options, "dtype", absent="float"))
    if "float" not in dtype and dtype != "bool":
        raise UnsupportedError("It is supported for casts to floats and to bool only.")
    return site.add(Differs(0), x.wire) if dtype == "bool" else x.wire


# Truth values are 0 and 1.


def _negated(site: CallContext, x: SymbolicTensor) -> SymbolicTensor:
    return site.add(Differs(1), x)


@converts("ops.notequal ops.equal")
def _equality(site: CallContext, /, *operands: Any, **named: Any) -> SymbolicTensor:
    differs = site.add(Differs(0), _binary("subtract", site, *operands, **named))
    return differs if operation_name(site.spec.kind) == "ops.notequal" else _negated(site, differs)


@converts("ops.logicaland ops.logicalor")
def _logical(site: CallContext, /, *operands: Any, **named: Any) -> SymbolicTensor:
    given = (*operands, *(value for key, value in named.items() if key != "name"))
    truths = (Seen(site.add(Differs(0), x.wire)) for x in given)
    return _binary("multiply" if "and" in site.spec.kind.lower() else "maximum", site, *truths)


@converts("ops.logicalnot")
def _not(site: CallContext, x: Seen, **options: Any) -> SymbolicTensor:
    return _negated(site, site.add(Differs(0), x.wire))


@converts("ops.zeroslike ops.oneslike")
def _filled(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    zeros = site.add(Scale(0), site.add(Differs(0), x.wire))
    return site.add(Shift(1), zeros) if "ones" in site.spec.kind.lower() else zeros


@converts("ops.broadcastto")
def _broadcast(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    pairs = list(zip(_setting(site, given, options, "shape")[1:], x.wire.sizes[1:], strict=True))
    if any(size is None and have == 1 for size, have in pairs):
        raise UnsupportedError("It is supported for fixed sizes only. Give input_shape.")
    sizes = [size if have == 1 else 1 for size, have in pairs]
    site.file.limits.check("activation_size", "The size of one example", math.prod(sizes))
    return arithmetic(site, "multiply", x, np.ones(sizes))


@converts("ops.power")
def _power(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    return site.add(Power(as_array(_setting(site, given, options, "y", "x2")).item()), x.wire)


@converts("ops.clip")
def _clip(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    low, high = (
        _setting(site, given[i:], options, f"x_{end}", f"clip_value_{end}") for i, end in enumerate(("min", "max"))
    )
    return arithmetic(site, "minimum", arithmetic(site, "maximum", x, low), high)


@converts("ops.sum ops.mean ops.max ops.min ops.any ops.all")
def _reduce(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    kind, wire, stated = operation_name(site.spec.kind)[4:], x.wire, _setting(site, given, options, "axis")
    axes = [site.axis(wire, axis) for axis in (stated if isinstance(stated, list) else [stated or 0])]
    if kind in ("any", "all"):
        kind, wire = "max" if kind == "any" else "min", site.add(Differs(0), wire)
    sign = -1 if kind == "min" else 1
    reduction = Reduce("max" if kind == "min" else kind, sorted(wire.axes[axis] or 0 for axis in axes))
    y = arithmetic(site, "multiply", site.add(reduction, arithmetic(site, "multiply", wire, sign)), sign)
    kept = [size for axis, size in enumerate(wire.sizes) if axis and axis not in axes]
    return y if _setting(site, given[1:], options, "keepdims") else site.reshaped(y, kept)


@converts("ops.concatenate ops.stack")
def _concatenate(site: CallContext, inputs: list[Seen], *given: Any, **options: Any) -> SymbolicTensor:
    axis, is_stack = _setting(site, given, options, "axis", absent=0), "stack" in site.spec.kind.lower()
    return joined(site, "Concatenate", [_expand(site, x, axis) if is_stack else x.wire for x in inputs], axis)


@converts("ops.expanddims")
def _expand(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    sizes, position = list(x.wire.sizes), _setting(site, given, options, "axis") % (len(x.wire.axes) + 1)
    sizes.insert(position or site.axis(x.wire, 0), 1)
    return site.reshaped(x.wire, sizes[1:])


@converts("ops.squeeze")
def _squeeze(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    stated = _setting(site, given, options, "axis")
    axes = range(len(x.wire.axes)) if stated is None else [site.axis(x.wire, int(axis)) for axis in np.ravel(stated)]
    return site.reshaped(x.wire, [n for axis, n in enumerate(x.wire.sizes) if axis and not (n == 1 and axis in axes)])


@converts("ops.reshape")
def _reshape(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    first, *sizes = _setting(site, given, options, "newshape", "shape")
    if first not in (-1, None):
        raise UnsupportedError(f"Its first size must be -1, for the batch, but is {first}.")
    return site.reshaped(x.wire, sizes)


@converts("ops.transpose")
def _transpose(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    return site.permuted(x.wire, [axis % len(x.wire.axes) for axis in _setting(site, given, options, "axes", "perm")])


@converts("ops.getitem")
def _getitem(site: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    key, wire = _setting(site, given, options, "key", "slice_spec"), x.wire
    listed = key if isinstance(key, list) else [key]
    items = [slice(*map(item.get, ("start", "stop", "step"))) if isinstance(item, dict) else item for item in listed]
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (len(wire.axes) - sum(item not in (None, ...) for item in items))
    if items[0] != slice(None) or not all(isinstance(item, int | slice | None) for item in items):
        raise UnsupportedError("It is supported with numbers and slices as indices, and all of the batch.")
    used = [slice(item, item + 1 or None) if isinstance(item, int) else item for item in items if item is not None]
    spans = [used[wire.axes.index(axis)] for axis in range(1, len(wire.axes))]
    y = site.add(Slice([(span.start, span.stop, span.step) for span in spans]), wire)
    sizes = iter(y.sizes)
    kept = [(item, 1 if item is None else next(sizes)) for item in items]
    return site.reshaped(y, [size for item, size in kept[1:] if not isinstance(item, int)])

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


def arithmetic(context: CallContext, name: str, a: Any, b: Any) -> SymbolicTensor:
    """Each operand is a tensor, a number or an array."""
    a, b = (x.tensor if isinstance(x, Seen) else x if isinstance(x, SymbolicTensor) else as_array(x) for x in (a, b))
    if not isinstance(a, SymbolicTensor) and a.size == 1 and name in ("add", "multiply", "subtract"):
        a, b, name = (context.add(Scale(-1), b), a, "add") if name == "subtract" else (b, a, name)
    if not isinstance(b, SymbolicTensor) and b.size == 1 and name not in ("maximum", "minimum"):
        number = {"subtract": -b, "divide": 1 / b if b else b * np.inf}.get(name, b).item()
        vertex = Shift(number) if name in ("add", "subtract") else Scale(number)
        return a if vertex in (Shift(0), Scale(1)) else context.add(vertex, a)
    like = a if isinstance(a, SymbolicTensor) else b
    return context.add(
        _BINARY[name](),
        *_alike(context, [x if isinstance(x, SymbolicTensor) else context.constant(x, like) for x in (a, b)]),
    )


def _alike(context: CallContext, tensors: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
    """In one layout. A tensor of lower rank gains axes after the batch, as in Keras's merging layers."""
    model = max(tensors, key=lambda tensor: len(tensor.shape))
    tensors = [context.reshaped(x, (1,) * (len(model.shape) - len(x.shape)) + x.sizes[1:]) for x in tensors]
    return [context.like(x, model.axes) for x in tensors]


def masked_softmax(
    context: CallContext, x: SymbolicTensor, allowed: SymbolicTensor | None, axis: int, *, zeroes: bool
) -> SymbolicTensor:
    """Where nothing is `allowed`, it gives equal shares, or `zeroes`."""
    if allowed is None:
        return context.activated(x, activations.Softmax(), axis)
    penalty = arithmetic(context, "multiply", arithmetic(context, "add", allowed, -1), 1e9)
    scores = arithmetic(context, "add", arithmetic(context, "multiply", x, allowed), penalty)
    shares = context.activated(scores, activations.Softmax(), axis)
    return arithmetic(context, "multiply", shares, allowed) if zeroes else shares


def joined(context: CallContext, kind: str, tensors: Sequence[SymbolicTensor], axis: int = -1) -> SymbolicTensor:
    tensors = _alike(context, tensors)
    if len(tensors) == 1:
        return tensors[0]
    if kind == "Concatenate":
        return context.add(combine.Merge(tensors[0].axes[context.axis(tensors[0], axis)] or 0), *tensors)
    return (
        reduce(partial(context.add, Minimum()), tensors)
        if kind == "Minimum"
        else context.add(getattr(combine, kind)(), *tensors)
    )


@converts("Add Subtract Multiply Average Maximum Minimum Concatenate")
def _merge(context: CallContext, inputs: list[Seen]) -> Seen:
    kind, axis, tensors = context.spec.kind, context.get("axis", int, -1), [x.tensor for x in inputs]
    masks, is_old = [x.mask for x in inputs if x.mask], context.file.major < 3
    if masks and kind in ("Multiply", "Maximum", "Minimum") and not is_old and len({x.mask for x in inputs}) > 1:
        raise UnsupportedError("It is supported where all its inputs have the same mask, or none.")
    y = joined(context, kind, tensors, axis)
    if masks and kind == "Concatenate" and context.axis(y, axis) < len(y.shape):
        ones = (
            x.mask
            or context.add(Shift(1), context.add(Scale(0), context.add(Reduce("max", (1,)), context.laid(x.tensor))))
            for x in inputs
        )
        return Seen(y, joined(context, kind, list(ones), axis))
    if not masks or (len(masks) < len(inputs) and not is_old):
        return Seen(y)
    mask = joined(context, "Multiply" if is_old else "Maximum", list(dict.fromkeys(masks)))
    if kind == "Multiply" and not is_old:
        y = arithmetic(context, "multiply", y, mask)
    elif kind in ("Maximum", "Minimum") and not is_old:  # a masked step gives the first input
        change = arithmetic(context, "multiply", arithmetic(context, "subtract", y, tensors[0]), mask)
        y = arithmetic(context, "add", tensors[0], change)
    return Seen(y, mask)


def _product(
    context: CallContext, a: SymbolicTensor, b: SymbolicTensor, terms: Sequence[str], result: str
) -> SymbolicTensor:
    """`terms` name Keras's axes of an example. A result without axes has one value."""
    if not result:
        a, terms, result = context.reshaped(a, (*a.sizes[1:], 1)), [terms[0] + "y", terms[1]], "y"
    inner = [
        "".join(term[x.axes.index(i + 1) - 1] for i in range(len(x.shape)))
        for term, x in zip(terms, (a, b), strict=True)
    ]
    return context.add(Contract(f"{','.join(inner)}->{result}"), a, b, axes=channels_first(len(result)))


@converts("Dot")
def _dot(context: CallContext, inputs: list[Seen]) -> SymbolicTensor:
    tensors, terms = [x.tensor for x in inputs], []
    for number, (letters, axis) in enumerate(zip(("abcd", "efgh"), context.sizes("axes", 2), strict=True)):
        x, position = tensors[number], context.axis(tensors[number], axis)
        terms.append("".join("k" if i == position else letters[i - 1] for i in range(1, len(x.axes))))
        if context.get("normalize", bool, False):
            tensors[number] = context.add(L2Normalize(axes=(x.axes[position] or 0,), eps=1e-7), x)
    y = _product(context, tensors[0], tensors[1], terms, "".join(terms).replace("k", ""))
    return context.reshaped(y, (1, *y.sizes[1:])) if context.spec.config.get(KERAS_1) else y


@converts("ops.matmul")
def _matmul(
    context: CallContext, a: Seen, b: Any, transpose_a: bool = False, transpose_b: bool = False
) -> SymbolicTensor:
    lead = "abcd"[: max(len(a.tensor.shape) - 2, 0)]
    first = lead + ("ki" if transpose_a else "ik" if len(a.tensor.shape) > 1 else "k")
    second, result = "jk" if transpose_b else "kj", first.replace("k", "") + "j"
    if isinstance(b, Seen):
        return _product(context, a.tensor, b.tensor, [first, lead + second], result)
    matrix = context.constant(as_array(b), SymbolicTensor(a.tensor.name, (1, 1), (0, 1, 2)))
    return _product(context, a.tensor, matrix, [first, second], result)


def _setting(
    context: CallContext, given: Sequence[Any], options: dict[str, Any], *names: str, absent: Any = None
) -> Any:
    """Keras 3 keeps an operation's settings in its configuration, and TensorFlow's functions among their arguments."""
    known = context.spec.config | options
    return given[0] if given else next((known[name] for name in names if name in known), absent)


def _binary(name: str, context: CallContext, /, *operands: Any, **named: Any) -> SymbolicTensor:
    a, b = (*operands, *(value for key, value in named.items() if key != "name"))
    if all(isinstance(x, Seen) for x in (a, b)) and len(a.tensor.shape) != len(b.tensor.shape):
        raise UnsupportedError(f"Its inputs, {a.tensor.sizes} and {b.tensor.sizes}, would broadcast along the batch.")
    return arithmetic(context, name, a, b)


def _function(name: str, context: CallContext, x: Seen, /, *given: Any, **options: Any) -> SymbolicTensor:
    function: Any = context.activation("", name)
    if name == "gelu":
        function = activations.ExactGELU(bool(_setting(context, given, options, "approximate", absent=False)))
    elif name in ("elu", "leaky_relu"):
        alpha = _setting(context, given, options, "alpha", "negative_slope")
        function = function if alpha is None else type(function)(alpha)
    return context.activated(
        x.tensor, function, _setting(context, given, options, "axis") or -1 if "softmax" in name else -1
    )


CONVERTERS.update({f"ops.{name}": partial(_binary, name) for name in _BINARY})
_FUNCTIONS = "relu relu6 sigmoid tanh softmax log_softmax softplus softsign elu selu silu gelu leaky_relu hard_sigmoid"
for _name in (*_FUNCTIONS.split(), "hard_silu", "hard_tanh", *activations.FORMULAS):
    CONVERTERS["ops." + _name.replace("_", "")] = partial(_function, _name)


@converts("ops.negative")
def _negative(context: CallContext, x: Seen, **options: Any) -> SymbolicTensor:
    return context.add(Scale(-1), x.tensor)


@converts("ops.cast ops.identity ops.copy")
def _cast(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    dtype = str(_setting(context, given, options, "dtype", absent="float"))
    if "float" not in dtype and dtype != "bool":
        raise UnsupportedError("It is supported for casts to floats and to bool only.")
    return context.add(Differs(0), x.tensor) if dtype == "bool" else x.tensor


# Truth values are 0 and 1.


def _negated(context: CallContext, x: SymbolicTensor) -> SymbolicTensor:
    return context.add(Differs(1), x)


@converts("ops.notequal ops.equal")
def _equality(context: CallContext, /, *operands: Any, **named: Any) -> SymbolicTensor:
    differs = context.add(Differs(0), _binary("subtract", context, *operands, **named))
    return differs if operation_name(context.spec.kind) == "ops.notequal" else _negated(context, differs)


@converts("ops.logicaland ops.logicalor")
def _logical(context: CallContext, /, *operands: Any, **named: Any) -> SymbolicTensor:
    given = (*operands, *(value for key, value in named.items() if key != "name"))
    truths = (Seen(context.add(Differs(0), x.tensor)) for x in given)
    return _binary("multiply" if "and" in context.spec.kind.lower() else "maximum", context, *truths)


@converts("ops.logicalnot")
def _not(context: CallContext, x: Seen, **options: Any) -> SymbolicTensor:
    return _negated(context, context.add(Differs(0), x.tensor))


@converts("ops.zeroslike ops.oneslike")
def _filled(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    zeros = context.add(Scale(0), context.add(Differs(0), x.tensor))
    return context.add(Shift(1), zeros) if "ones" in context.spec.kind.lower() else zeros


@converts("ops.broadcastto")
def _broadcast(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    pairs = list(zip(_setting(context, given, options, "shape")[1:], x.tensor.sizes[1:], strict=True))
    if any(size is None and have == 1 for size, have in pairs):
        raise UnsupportedError("It is supported for fixed sizes only. Give input_shape.")
    sizes = [size if have == 1 else 1 for size, have in pairs]
    context.file.limits.check("activation_size", "The size of one example", math.prod(sizes))
    return arithmetic(context, "multiply", x, np.ones(sizes))


@converts("ops.power")
def _power(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    return context.add(Power(as_array(_setting(context, given, options, "y", "x2")).item()), x.tensor)


@converts("ops.clip")
def _clip(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    low, high = (
        _setting(context, given[i:], options, f"x_{end}", f"clip_value_{end}") for i, end in enumerate(("min", "max"))
    )
    return arithmetic(context, "minimum", arithmetic(context, "maximum", x, low), high)


@converts("ops.sum ops.mean ops.max ops.min ops.any ops.all")
def _reduce(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    kind, tensor, stated = operation_name(context.spec.kind)[4:], x.tensor, _setting(context, given, options, "axis")
    axes = [context.axis(tensor, axis) for axis in (stated if isinstance(stated, list) else [stated or 0])]
    if kind in ("any", "all"):
        kind, tensor = "max" if kind == "any" else "min", context.add(Differs(0), tensor)
    sign = -1 if kind == "min" else 1
    reduction = Reduce("max" if kind == "min" else kind, sorted(tensor.axes[axis] or 0 for axis in axes))
    y = arithmetic(context, "multiply", context.add(reduction, arithmetic(context, "multiply", tensor, sign)), sign)
    kept = [size for axis, size in enumerate(tensor.sizes) if axis and axis not in axes]
    return y if _setting(context, given[1:], options, "keepdims") else context.reshaped(y, kept)


@converts("ops.concatenate ops.stack")
def _concatenate(context: CallContext, inputs: list[Seen], *given: Any, **options: Any) -> SymbolicTensor:
    axis, is_stack = _setting(context, given, options, "axis", absent=0), "stack" in context.spec.kind.lower()
    return joined(context, "Concatenate", [_expand(context, x, axis) if is_stack else x.tensor for x in inputs], axis)


@converts("ops.expanddims")
def _expand(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    sizes, position = list(x.tensor.sizes), _setting(context, given, options, "axis") % (len(x.tensor.axes) + 1)
    sizes.insert(position or context.axis(x.tensor, 0), 1)
    return context.reshaped(x.tensor, sizes[1:])


@converts("ops.squeeze")
def _squeeze(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    stated = _setting(context, given, options, "axis")
    axes = (
        range(len(x.tensor.axes))
        if stated is None
        else [context.axis(x.tensor, int(axis)) for axis in np.ravel(stated)]
    )
    return context.reshaped(
        x.tensor, [n for axis, n in enumerate(x.tensor.sizes) if axis and not (n == 1 and axis in axes)]
    )


@converts("ops.reshape")
def _reshape(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    first, *sizes = _setting(context, given, options, "newshape", "shape")
    if first not in (-1, None):
        raise UnsupportedError(f"Its first size must be -1, for the batch, but is {first}.")
    return context.reshaped(x.tensor, sizes)


@converts("ops.transpose")
def _transpose(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    return context.permuted(
        x.tensor, [axis % len(x.tensor.axes) for axis in _setting(context, given, options, "axes", "perm")]
    )


@converts("ops.getitem")
def _getitem(context: CallContext, x: Seen, *given: Any, **options: Any) -> SymbolicTensor:
    key, tensor = _setting(context, given, options, "key", "slice_spec"), x.tensor
    listed = key if isinstance(key, list) else [key]
    items = [slice(*map(item.get, ("start", "stop", "step"))) if isinstance(item, dict) else item for item in listed]
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (len(tensor.axes) - sum(item not in (None, ...) for item in items))
    if items[0] != slice(None) or not all(isinstance(item, int | slice | None) for item in items):
        raise UnsupportedError("It is supported with numbers and slices as indices, and all of the batch.")
    used = [slice(item, item + 1 or None) if isinstance(item, int) else item for item in items if item is not None]
    spans = [used[tensor.axes.index(axis)] for axis in range(1, len(tensor.axes))]
    y = context.add(Slice([(span.start, span.stop, span.step) for span in spans]), tensor)
    sizes = iter(y.sizes)
    kept = [(item, 1 if item is None else next(sizes)) for item in items]
    return context.reshaped(y, [size for item, size in kept[1:] if not isinstance(item, int)])

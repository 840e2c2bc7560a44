"""PyTorch's functions, tensor methods and operators as layers. Each converter takes a builder and the arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from flatgrad.errors import UnsupportedError
from flatgrad.formats.importing.graph_builder import BATCH, AxisOrderError, GraphBuilder, SymbolicTensor
from flatgrad.formats.torch.from_modules import MODULES, Converter, FinalStates, Positions, Stored, Zeros
from flatgrad.formats.torch.from_transformers import with_positions
from flatgrad.layers.spatial.pooling import GlobalPool
from flatgrad.layers.vertices.basic import Scale, Shift, StopGradient, Subset
from flatgrad.layers.vertices.combine import Add, ElementWise, Maximum, Merge, Multiply, Subtract
from flatgrad.layers.vertices.temporal import LastStep


def _like(make_module: Callable[..., nn.Module]) -> Converter:
    """For a function that takes the same settings as a module."""

    def convert(builder: GraphBuilder, x: SymbolicTensor, *args: Any, **settings: Any) -> Any:
        ignored = ("training", "_stacklevel")
        module = make_module(*args, **{k: v for k, v in settings.items() if k not in ignored and v is not None})
        return MODULES[type(module)](builder, module, x)

    return convert


def _zero_padding(pad: Sequence[int], mode: str = "constant", value: float = 0) -> nn.Module:
    if (mode, value) != ("constant", 0):
        raise UnsupportedError(f"It has mode={mode!r} and value={value!r}, but only padding with zeros is supported.")
    return getattr(nn, f"ZeroPad{len(pad) // 2}d")(pad)


def _same(builder: GraphBuilder, x: Any, *args: Any, **options: Any) -> Any:
    return x


def _zeros(builder: GraphBuilder, *args: Any, **options: Any) -> Zeros:
    return Zeros()


class _Triangle:
    """A square that `forward` fills itself, which can only be a causal mask."""


def _arange(builder: GraphBuilder, *bounds: Any, **options: Any) -> Positions:
    return Positions()


def _listed(values: Sequence[Any]) -> tuple[Any, ...]:
    """Sizes and axes may come one by one or as a tuple."""
    return tuple(values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values)


# Shapes


def _size(builder: GraphBuilder, x: SymbolicTensor, dim: int | None = None) -> Any:
    return x.sizes if dim is None else x.sizes[dim]


def _attribute(builder: GraphBuilder, x: Any, name: str) -> Any:
    if name == "shape":
        return x.sizes
    if name in ("device", "dtype"):
        return None
    if name == "values" and isinstance(x, _Maxima):
        return x.values
    raise UnsupportedError(f"The attribute {name!r} is not supported.")


def _permute(builder: GraphBuilder, x: SymbolicTensor, *order: Any, dims: Sequence[int] = ()) -> SymbolicTensor:
    return replace(x, axes=tuple(x.axes[axis] for axis in dims or _listed(order)))


def _transpose(builder: GraphBuilder, x: SymbolicTensor, dim0: int, dim1: int) -> SymbolicTensor:
    axes = list(x.axes)
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return replace(x, axes=tuple(axes))


def _squeeze(
    builder: GraphBuilder, x: SymbolicTensor | FinalStates, dim: int | Sequence[int] | None = None
) -> SymbolicTensor:
    if isinstance(x, FinalStates):
        (only,) = x.states
        return only
    chosen = range(len(x.axes)) if dim is None else [axis % len(x.axes) for axis in _listed([dim])]
    return replace(x, axes=tuple(axis for at, axis in enumerate(x.axes) if at not in chosen or x.sizes[at] != 1))


def _unsqueeze(builder: GraphBuilder, x: Any, dim: int) -> Any:
    if isinstance(x, Positions | Stored):
        return x
    at = dim % (len(x.axes) + 1)
    return replace(x, axes=(*x.axes[:at], None, *x.axes[at:]))


def _reshape(builder: GraphBuilder, x: SymbolicTensor | FinalStates, *shape: Any) -> SymbolicTensor:
    x = _squeeze(builder, x) if isinstance(x, FinalStates) else x
    rows, *sizes = _listed(shape)
    if not sizes and x.shape == (1,):
        return _squeeze(builder, x)
    count = None if None in x.shape else math.prod(x.shape)
    if -1 in sizes:
        sizes[sizes.index(-1)] = None if count is None else count // -math.prod(sizes)
    if rows not in (BATCH, -1) or (count is not None and math.prod(sizes) != count):
        raise UnsupportedError(f"It reshapes {x.sizes} to {_listed(shape)}, but each example must stay one row.")
    return builder.reshaped(x, tuple(sizes))


def _item(builder: GraphBuilder, x: Any, key: Any) -> Any:
    if isinstance(x, Positions | Stored):  # as many of their first steps as the sequences have
        return x
    if not isinstance(x, SymbolicTensor | FinalStates):
        return x[key]
    items = list(key) if isinstance(key, tuple) else [key]
    if isinstance(x, FinalStates):
        return _item(builder, x.states[items[0]], tuple(items[1:]))
    if ... in items:
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (len(x.axes) - sum(item is not None for item in items) + 1)
    position = 0
    for item in items:
        x = _unsqueeze(builder, x, position) if item is None else _cut(builder, x, position, item)
        position += not isinstance(item, int)
    return x


def _cut(builder: GraphBuilder, x: SymbolicTensor, position: int, item: Any) -> SymbolicTensor:
    axis = x.axes[position]
    if item == slice(None):
        return x
    if item in (0, -1) and x.sizes[position] == 1:
        return _squeeze(builder, x, position)
    if item == -1 and axis == 2 and len(x.shape) == 2:
        return builder.add(LastStep(), x, axes=tuple(other for other in x.axes if other != 2))
    if axis == 1 and isinstance(item, slice) and item.step in (None, 1):
        return builder.add(Subset(*item.indices(x.shape[0])[:2]), x)
    raise AxisOrderError(
        f"It takes {item} of axis {position}, but only the last step and runs of channels are supported."
    )


# Reductions and joins


class _Maxima(NamedTuple):
    values: SymbolicTensor
    indices: None = None


def _pool(kind: Any, builder: GraphBuilder, x: SymbolicTensor, dim: Any = (), keepdim: bool = False) -> SymbolicTensor:
    chosen = [x.axes[axis] for axis in _listed([dim])]
    if set(chosen) != set(range(2, len(x.shape) + 1)) or not chosen:
        raise AxisOrderError("It must reduce over all of time or space, and over neither the batch nor the channels.")
    axes = tuple(None if axis in chosen else axis for axis in x.axes if keepdim or axis not in chosen)
    return builder.add(GlobalPool(kind), x, axes=axes)


def _max(
    builder: GraphBuilder, x: SymbolicTensor, dim: int | SymbolicTensor, keepdim: bool = False
) -> SymbolicTensor | _Maxima:
    return (
        _join(builder, Maximum(), [x, dim])
        if isinstance(dim, SymbolicTensor)
        else _Maxima(_pool("max", builder, x, dim, keepdim))
    )


def _join(builder: GraphBuilder, vertex: ElementWise | Merge, tensors: Sequence[SymbolicTensor]) -> SymbolicTensor:
    if len({tensor.axes for tensor in tensors}) > 1:
        tensors = [builder.settled(tensor) for tensor in tensors]
    complaint = f"Its inputs, {' and '.join(str(tensor.sizes) for tensor in tensors)}, differ in their axes."
    return builder.add(vertex, *(builder.arranged(tensor, tensors[0].axes, complaint) for tensor in tensors))


def _concatenate(builder: GraphBuilder, tensors: Sequence[SymbolicTensor], dim: int = 0) -> SymbolicTensor:
    tensors = tensors if tensors[0].axes[dim] is not None else [builder.settled(tensor) for tensor in tensors]
    if not (axis := tensors[0].axes[dim]):
        raise UnsupportedError("It concatenates along the batch.")
    return _join(builder, Merge(axis), tensors)


def _arithmetic(operation: Callable[[Any, Any], Any], builder: GraphBuilder, a: Any, b: Any) -> Any:
    if tables := [item for item in (a, b) if isinstance(item, Stored)]:
        if operation is not operator.add:
            raise UnsupportedError(f"The tensor {tables[0].name!r} cannot be converted: only positions are added.")
        return with_positions(builder, b if a is tables[0] else a, tables[0])
    if isinstance(a, SymbolicTensor) and isinstance(b, SymbolicTensor):
        joins = {operator.add: Add, operator.sub: Subtract, operator.mul: Multiply}
        if operation not in joins:
            raise UnsupportedError("No layer divides one tensor by another.")
        return _join(builder, joins[operation](), [a, b])
    if not isinstance(a, SymbolicTensor) and not isinstance(b, SymbolicTensor):
        return operation(a, b) if isinstance(a, int | float) and isinstance(b, int | float) else None
    x, number = (a, b) if isinstance(a, SymbolicTensor) else (b, a)
    if operation is operator.mul or (operation is operator.truediv and x is a):
        return builder.add(Scale(operation(1, number)), x)
    if operation is operator.add or (operation is operator.sub and x is a):
        return builder.add(Shift(operation(0, number)), x)
    if operation is operator.sub:
        return builder.add(Shift(number), builder.add(Scale(-1), x))
    raise UnsupportedError("No layer divides by a tensor.")


_POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for rank in (1, 2, 3)]
_WITH_MODULE = "relu relu6 leaky_relu elu selu silu mish sigmoid tanh hardtanh softplus softsign softmax unflatten"
_WITH_MODULE += " gelu log_softmax hardswish hardsigmoid"
_WITH_MODULE += " dropout dropout1d dropout2d dropout3d alpha_dropout"
_MODULE_BY_NAME = {kind.__name__.lower(): kind for kind in MODULES}

FUNCTIONS: dict[str, Converter] = {
    **{name: _like(_MODULE_BY_NAME[name.replace("_", "")]) for name in (*_WITH_MODULE.split(), *_POOLS)},
    **{name: partial(_arithmetic, getattr(operator, name)) for name in ("add", "sub", "mul", "truediv")},
    **dict.fromkeys(
        ["contiguous", "clone", "to", "float", "double", "long", "type_as", "requires_grad", "bool"], _same
    ),
    **dict.fromkeys(["full", "ones", "triu"], lambda *args, **options: _Triangle()),
    "arange": _arange,
    **dict.fromkeys(["zeros", "new_zeros"], _zeros),
    **dict.fromkeys(["view", "reshape"], _reshape),
    **dict.fromkeys(["cat", "concat", "concatenate"], _concatenate),
    "detach": lambda builder, x: x if isinstance(x, Zeros) else builder.add(StopGradient(), x),
    "flatten": _like(lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim)),
    "interpolate": _like(lambda antialias=False, **settings: nn.Upsample(**settings)),
    "pad": _like(_zero_padding),
    "div": partial(_arithmetic, operator.truediv),
    "maximum": _max,
    "max": _max,
    "amax": partial(_pool, "max"),
    "mean": partial(_pool, "avg"),
    "sum": partial(_pool, "sum"),
    "size": _size,
    "getattr": _attribute,
    "getitem": _item,
    "permute": _permute,
    "transpose": _transpose,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
}
"""By the name of the function or method, without the underscore of one that works in place."""

"""General operations on tensors, for the arithmetic that imported models have between their layers."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from flatgrad.core.checks import check_count, check_number, normalize_fields
from flatgrad.core.expr import Expr, minimum, where
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, ShapeError, look_up
from flatgrad.layers.axes import as_axes, require_axes
from flatgrad.layers.base import Flow, Layer, Shape, Vertex, Wrapper
from flatgrad.layers.context import Context, Masking, count
from flatgrad.layers.vertices.combine import ElementWise


class Divide(ElementWise):
    """The first input over the second."""

    n_inputs = 2

    def value(self, inputs: Sequence[Expr]) -> Expr:
        return inputs[0] / inputs[1]


class Minimum(ElementWise):
    """The least of two inputs. On a tie, the first gets the gradient."""

    n_inputs = 2

    def value(self, inputs: Sequence[Expr]) -> Expr:
        return minimum(*inputs)


@dataclass(frozen=True)
class Power(Vertex):
    """Each value to a fixed power."""

    exponent: float

    def __post_init__(self) -> None:
        normalize_fields(self, exponent=check_number("exponent", self.exponent, -64, maximum=64))

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        return x**self.exponent if self.exponent else x * 0 + 1


@dataclass(frozen=True)
class Slice(Vertex):
    """For each axis of an example, Python's `start:stop:step`."""

    spans: Sequence[Sequence[int | None]]

    def __post_init__(self) -> None:
        normalize_fields(self, spans=tuple(map(tuple, self.spans)))
        if any(len(span) != 3 or span[2] == 0 for span in self.spans):
            raise ConfigurationError(f"Each span must be a start, a stop and a step that is not 0: {self.spans}.")

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != len(self.spans):
            raise ShapeError(f"It has {len(self.spans)} spans, but its input has shape {shape}.")
        sizes = []
        for size, span in zip(shape, self.spans, strict=True):
            lengths = {len(range(n)[slice(*span)]) for n in ([size] if size else (2**40, 2**41))}
            sizes.append(lengths.pop() if len(lengths) == 1 else None)
        if 0 in sizes:
            raise ShapeError(f"The spans {self.spans} leave nothing of the shape {shape}.")
        return tuple(sizes)

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        return Flow(x[(slice(None), *(slice(*span) for span in self.spans))], mask=None)


@dataclass(frozen=True)
class Reduce(Vertex):
    """The "sum", "mean" or "max" over some axes, which stay with size 1. The batch is axis 0."""

    kind: str
    axes: Sequence[int]

    def __post_init__(self) -> None:
        look_up("reduction", self.kind, dict.fromkeys(("sum", "mean", "max")))
        normalize_fields(self, axes=as_axes("Reduce's axes", self.axes))

    def output_shape(self, shape: Shape) -> Shape:
        require_axes(shape, "axes", self.axes)
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape, 1))

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        y = ctx.ops.max(x, self.axes) if self.kind == "max" else ctx.ops.sum(x, self.axes)
        return Flow(y / count(ctx.ops, None, x.shape, self.axes) if self.kind == "mean" else y, mask=None)


@dataclass(frozen=True)
class Contract(Vertex):
    """NumPy's `einsum` of two inputs, example by example, as in "ct,cs->ts"."""

    spec: str
    n_inputs = 2

    def __post_init__(self) -> None:
        terms = re.fullmatch("([a-y]+),([a-y]+)->([a-y]+)", self.spec)
        if (
            not terms
            or any(len(set(term)) < len(term) for term in terms.groups())
            or set(terms[3]) - {*terms[1], *terms[2]}
        ):
            raise ConfigurationError(f'Contract takes letters from a to y, as in "ct,cs->ts", but got {self.spec!r}.')

    def output_shape(self, *shapes: Shape) -> Shape:
        *terms, result = re.split(",|->", self.spec)
        sizes: dict[str, int | None] = {}
        for term, shape in zip(terms, shapes, strict=True):
            if len(term) != len(shape) or any(
                n and sizes.get(k) not in (None, n) for k, n in zip(term, shape, strict=True)
            ):
                raise ShapeError(f"Inputs of shapes {shapes} do not fit the product {self.spec!r}.")
            sizes |= {letter: size or sizes.get(letter) for letter, size in zip(term, shape, strict=True)}
        return tuple(sizes[letter] for letter in result)

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Flow:
        return Flow(ctx.ops.einsum("z" + self.spec.replace(",", ",z").replace(">", ">z"), a, b), mask=None)


@dataclass(frozen=True)
class Parameter(Layer):
    """Gives its own W, of `shape`, for every example. Its input only says how many there are."""

    shape: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, shape=tuple(check_count("A size", size) for size in self.shape), dropout=0.0)

    def output_shape(self, shape: Shape) -> Shape:
        return tuple(self.shape)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        return [ParamSpec("W", (1, math.prod(self.shape)))]

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        return Flow(ctx.params["W"].reshape(1, *self.shape).broadcast_to((x.shape[0], *self.shape)), mask=None)


@dataclass(frozen=True)
class Differs(Vertex):
    """1 where a value is not `value`, and otherwise 0."""

    value: float = 0.0

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        return where(x == self.value, 0, 1)


@dataclass(frozen=True)
class MaskedBy(Wrapper):
    """A layer whose masks are inputs: after its own come masks, as `(1, T)`, for those that `masked` numbers.

    As in Keras, a masked step does not give 0: a recurrent layer repeats its state, and attention takes a mean.
    """

    masked: Sequence[int] = (0,)
    n_inputs = None

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, masked=tuple(check_count("A masked input", number, 0) for number in self.masked))

    def output_shape(self, *shapes: Shape) -> Shape:
        own = shapes[: -len(self.masked)]
        if not self.masked or max(self.masked) >= len(own):
            raise ShapeError(f"It needs its layer's inputs, and then masks for {self.masked}, but has {len(shapes)}.")
        return self.layer.output_shape(*own)

    def param_specs(self, *shapes: Shape) -> Sequence[ParamSpec]:
        return self.layer.param_specs(*shapes[: -len(self.masked)])

    def forward(self, ctx: Context, *inputs: Tensor) -> Flow:
        own = inputs[: -len(self.masked)]
        masks = dict(zip(self.masked, inputs[len(own) :], strict=True))
        inner = replace(ctx, masks=tuple(map(masks.get, range(len(own))))).with_masking(Masking.KEEPS_OUTPUTS)
        return Flow(self.layer.apply(inner, *own).value, mask=None)

"""The layers of a network for a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.expr import Expr, clip, cos, sqrt, stop_gradient, where
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ShapeError
from flatgrad.functions.initializers import Normal
from flatgrad.layers.base import Layer, Shape, require_rank
from flatgrad.layers.context import Context

RAMP_KEYS = ("source", "other", "share", "centre", "scale", "cap", "softness", "shift")
_BOUND_KEYS = ("low", "high")


@dataclass(frozen=True)
class Ramps(Layer):
    """Fixed features, each of one input or the difference of two. Its parameters are set from data, and never trained.

    With z = (x[source] - share * x[other] - centre) * scale, held between -cap and cap, it gives
    shift + z / sqrt(1 + (softness * z)^2): a copy, a piece of a piecewise-linear code, a smooth clip or a constant.

    Attributes:
        bounded: First hold the input or the difference between the parameters low and high.
    """

    n_out: int
    bounded: bool = field(default=False, kw_only=True)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 1)
        return (self.n_out,)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        keys = RAMP_KEYS + _BOUND_KEYS * self.bounded
        return [ParamSpec(key, (1, self.n_out), self_updating=True, frozen=True) for key in keys]

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        ops, own = ctx.ops, ctx.params
        columns = ops.arrange(x.T, (0, 1))
        first, second = (ops.take(columns, own[key][0]).T for key in ("source", "other"))
        value = first - own["share"] * second
        value = clip(value, own["low"], own["high"]) if self.bounded else value
        z = clip((value - own["centre"]) * own["scale"], -own["cap"], own["cap"])
        return ops.arrange(stop_gradient(own["shift"] + z / sqrt(1 + (own["softness"] * z) ** 2)))


@dataclass(frozen=True)
class Forest(Layer):
    """A sum of decision trees, with so many splits at each of their `levels`. Its parameters are never trained.

    A row that reaches a split turns right if x[source] > threshold, and then adds the split's row of W. A split's
    `parent` counts through the left turns of the level above, and then through its right turns.
    """

    levels: tuple[int, ...]
    n_out: int

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, levels=tuple(check_count("levels", count) for count in self.levels or (0,)))

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 1)
        return (self.n_out,)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        count = sum(self.levels)
        shapes = dict.fromkeys(("source", "threshold", "parent"), (1, count)) | {"W": (count, self.n_out)}
        return [ParamSpec(key, own, self_updating=True, frozen=True) for key, own in shapes.items()]

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        ops, own = ctx.ops, ctx.params
        columns, start, turns, sums = ops.arrange(stop_gradient(x.T), (0, 1)), 0, None, []
        for count in self.levels:
            splits, start = slice(start, start + count), start + count
            reached = 1.0 if turns is None else ops.take(turns, own["parent"][0, splits])
            is_above = ops.take(columns, own["source"][0, splits]) > own["threshold"][:, splits].T
            right = ops.arrange(where(is_above, reached, 0.0), (0, 1))
            turns = ops.concat([reached - right, right], 0)
            sums.append(ops.matmul(own["W"][splits].T, right))
        return ops.arrange(stop_gradient(ops.compute(sum(sums[1:], sums[0])).T))


@dataclass(frozen=True)
class Tokens(Layer):
    """The sum of some rows of W, each times its weight. The input has `count` row numbers, and then their weights.

    The weights are multiplied by the fixed `rarity` of their rows, and scaled to length 1: with counts, TF-IDF.
    """

    n_in: int
    n_out: int

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 1)
        if shape[0] % 2:
            raise ShapeError(f"It takes row numbers and as many weights, but its input has shape {shape}.")
        return (self.n_out,)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        matrix = (self.n_in, self.n_out)
        rarity = ParamSpec("rarity", (self.n_in, 1), 1.0, self_updating=True, frozen=True)
        return [self.weight("W", matrix, matrix, "C", self.weight_init or Normal(0, 0.02)), rarity]

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        ops, count = ctx.ops, x.shape[1] // 2
        rows = ops.arrange(x[:, :count])
        weights = ops.compute(stop_gradient(x[:, count:, None] * ops.take(ctx.params["rarity"], rows)))
        sums = ops.sum(ops.take(ctx.params["W"], rows) * weights, 1)
        return sums[:, 0] / sqrt(ops.sum(weights * weights, 1)[:, 0] + 1e-12)


@dataclass(frozen=True)
class Waves(Layer):
    """A learned periodic code: cos(2 pi (w x + b)), `count` times for each feature (Gorishniy et al., 2022).

    Attributes:
        spread: The deviation of the starting frequencies.
    """

    count: int = 8
    spread: float = field(default=0.1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, count=check_count("count", self.count))

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 1)
        return (shape[0] * self.count,)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        size = shape[0] * self.count
        return [
            ParamSpec("w", (1, size), lambda rng: rng.normal(0, self.spread, size)),
            ParamSpec("b", (1, size), lambda rng: rng.random(size)),
        ]

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        repeated = ctx.ops.concat([x] * self.count)
        return cos(2 * math.pi * (ctx.params["w"] * repeated + ctx.params["b"]))

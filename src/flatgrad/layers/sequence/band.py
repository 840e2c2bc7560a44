"""Which keys a query may attend to, by their distance."""

from dataclasses import dataclass

from flatgrad.core.checks import check_count
from flatgrad.core.expr import Expr, where
from flatgrad.core.tensor import Tensor
from flatgrad.layers.base import Flow, Shape, Vertex, require_rank
from flatgrad.layers.context import Context


@dataclass(frozen=True)
class AttentionBand(Vertex):
    """For scores `(keys, queries)` or `(keys, heads, queries)`, 1 where a query may attend to a key, and otherwise 0.

    Attributes:
        causal: No step attends to a later one.
        window: No step attends to one that is so many steps away, or more.
    """

    causal: bool = False
    window: int | None = None

    def __post_init__(self) -> None:
        if self.window is not None:
            check_count("window", self.window)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank((1, *shape[1:]), 2, 3)
        return (shape[0], *[1] * (len(shape) - 2), shape[-1])

    def forward(self, ctx: Context, scores: Tensor) -> Flow:
        ops, (rows, keys, *heads, queries) = ctx.ops, scores.shape
        between = [None] * len(heads)
        ahead = ops.arange(keys)[None, :, *between, None] - ops.arange(queries)[None, None, *between]
        allowed: Expr = where(ahead > 0, float(not self.causal), 1)
        if self.window:
            allowed = where(abs(ahead) < self.window, allowed, 0)
        return Flow(ops.compute(allowed).broadcast_to((rows, keys, *[1] * len(heads), queries)), mask=None)

"""Multi-head scaled dot-product attention over the steps of a sequence (Vaswani et al., 2017)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from flatgrad.core.attention import attend
from flatgrad.core.checks import check_count, normalize_fields
from flatgrad.core.expr import Expr, maximum
from flatgrad.core.ops import Ops
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.functions.activations import Activation, as_activation
from flatgrad.layers.base import Flow, Layer, Shape, Vertex, require_rank
from flatgrad.layers.context import Context, masked
from flatgrad.layers.dense import add_bias, linear
from flatgrad.layers.sequence.recurrent import cell_activation
from flatgrad.layers.sequence.timeline import MaskedSteps, recur, step_mask, time_major
from flatgrad.layers.vertices.temporal import into_sequences

MASKED_SCORE = -1e9


@dataclass(frozen=True)
class Attention(Layer):
    """What the attention layers share. Masked steps get no attention.

    Attributes:
        head_size: The width of each head's queries, keys and values; by default n_out / n_heads.
        project_input: Whether there are projections Wq, Wk, Wv and Wo. Without them there is one head, and `n_out`
            must be the number of input features.
    """

    n_out: int
    n_heads: int = field(default=1, kw_only=True)
    head_size: int | None = field(default=None, kw_only=True)
    project_input: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, n_heads=check_count("n_heads", self.n_heads))
        if self.n_heads > 1 and not self.project_input:
            raise ConfigurationError(f"{self.n_heads} heads need projections. Set project_input=True, or use one head.")
        if self.head_size is not None:
            normalize_fields(self, head_size=check_count("head_size", self.head_size))
        elif self.n_out % self.n_heads:
            raise ConfigurationError(f"{self.n_heads} heads cannot share {self.n_out} outputs evenly. Give head_size.")

    @property
    def head_width(self) -> int:
        """`head_size`, or its default."""
        return self.head_size or self.n_out // self.n_heads

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return into_sequences(shape)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        if not self.project_input and shape[0] != self.n_out:
            raise ShapeError(
                f"Without projections it keeps the {shape[0]} features of its input, but n_out is {self.n_out}. "
                "Make them equal, or set project_input=True."
            )
        return (self.n_out, shape[1])

    def _projection_specs(self, n_in: int, query_width: int, value_width: int | None = None) -> list[ParamSpec]:
        if not self.project_input:
            return []
        heads, size = self.n_heads, self.head_width
        fans = (heads * size, self.n_out)  # DL4J's choice, here and for Wo
        return [
            self.weight("Wq", (heads, size, query_width), fans, "C"),
            self.weight("Wk", (heads, size, n_in), fans, "C"),
            self.weight("Wv", (heads, size, value_width or n_in), fans, "C"),
            self.weight("Wo", (heads * size, self.n_out), (n_in, size), "C"),
        ]


def attend_by_heads(
    ops: Ops,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: int,
    bias: Expr | None,
    *,
    causal: bool = False,
    dropout: Callable[[Tensor], Expr] | None = None,
) -> Tensor:
    """Each head's weighted sums of the values, side by side. All are `(N, heads * size, steps)`. See `attend`."""
    q, k, v = (
        x.reshape(x.shape[0], heads, x.shape[1] // heads, x.shape[2]).transpose(0, 1, 3, 2)
        for x in (queries, keys, values)
    )
    mixed = attend(ops, q, k, v, q.shape[3] ** -0.5, bias=bias, causal=causal, dropout=dropout)
    return ops.reshape(mixed.transpose(0, 1, 3, 2), *values.shape[:2], queries.shape[2])


def key_bias(mask: Tensor | None) -> Expr | None:
    """On scores of shape `(N, head, key, query)`: what keeps the masked steps of `(N, 1, T)` from getting attention."""
    return None if mask is None else (1 - mask[..., None]) * MASKED_SCORE


class _Heads:
    """The keys and values of one batch.

    Attributes:
        padding: The mask of the steps that must not reach any result; None with `dl4j_masks`.
        x: The input, with zeros at those steps.
    """

    def __init__(self, layer: Attention, ctx: Context, x: Tensor, values: Tensor | None = None) -> None:
        self.layer, self.ctx, mask = layer, ctx, step_mask(ctx.mask, x)
        self.bias = key_bias(mask)
        self.padding = None if layer.dl4j_masks else mask
        self.x = ctx.ops.compute(masked(x, self.padding))
        self.keys, self.values = self._project("Wk", self.x), self._project("Wv", self.x if values is None else values)

    def _project(self, key: str, x: Tensor) -> Tensor:
        if not self.layer.project_input:
            return x
        w = self.ctx.params[key]
        return linear(self.ctx, x, w if key == "Wo" else w.reshape(w.shape[0] * w.shape[1], w.shape[2]).T)

    def answer(self, questions: Tensor) -> Tensor:
        """The projected attention for each step of `questions`."""
        queries = self._project("Wq", questions)
        mixed = attend_by_heads(self.ctx.ops, queries, self.keys, self.values, self.layer.n_heads, self.bias)
        return self._project("Wo", mixed)


class SelfAttention(Attention):
    """Each step attends to all, from `(n_in, T)` to `(n_out, T)`, with no bias or activation. See `Attention`."""

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        return self._projection_specs(shape[0], shape[0])

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        heads = _Heads(self, ctx, x)
        return masked(heads.answer(heads.x), heads.padding)


class AttentionVertex(Attention):
    """Attention between three sequences of a graph: queries, keys and values. It gives `(n_out, the queries' T)`."""

    n_inputs = 3

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return None

    def output_shape(self, *shapes: Shape) -> Shape:
        queries, keys, values = shapes
        for shape in shapes:
            require_rank(shape, 2)
        if len({keys[1], values[1]} - {None}) > 1 or not (self.project_input or queries[0] == keys[0]):
            raise ShapeError(f"Its keys, {keys}, do not suit its queries, {queries}, and its values, {values}.")
        return (super().output_shape(values)[0], queries[1])

    def param_specs(self, queries: Shape, keys: Shape, values: Shape) -> Sequence[ParamSpec]:
        return self._projection_specs(keys[0], queries[0], values[0])

    def forward(self, ctx: Context, queries: Tensor, keys: Tensor, values: Tensor) -> Flow:
        of_keys, of_values = (step_mask(mask, keys) for mask in ctx.masks[1:])
        mask = of_values if of_keys is None else ctx.ops.compute(masked(of_keys, of_values))
        answer = _Heads(self, ctx.with_mask(mask), keys, values).answer(queries)
        return Flow(masked(answer, step_mask(ctx.mask, queries)), mask=ctx.mask)


@dataclass(frozen=True)
class LearnedSelfAttention(Attention):
    """`n_queries` learned queries attend to all steps, from `(n_in, T)` to `(n_out, n_queries)`. See `Attention`."""

    n_queries: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, n_queries=check_count("n_queries", self.n_queries))

    def output_shape(self, shape: Shape) -> Shape:
        return (super().output_shape(shape)[0], self.n_queries)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        matrix = (shape[0], self.n_queries)
        return [self.weight("Q", (1, *matrix), matrix, "C"), *self._projection_specs(shape[0], shape[0])]

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        questions = ctx.ops.arrange(ctx.params["Q"].broadcast_to((*x.shape[:2], self.n_queries)))
        return Flow(_Heads(self, ctx, x).answer(questions), mask=None)


@dataclass(frozen=True)
class RecurrentAttention(Attention):
    """h = activation(x W + b + attention RW), from `(n_in, T)` to `(n_out, T)`. See `Attention`.

    The query is the previous h, and it attends to all steps of x. The first step has no attention term.
    """

    activation: Activation | str = "tanh"
    has_bias: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        cell_activation(self.activation)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        matrix, square = (shape[0], self.n_out), (self.n_out, self.n_out)
        return [
            self.weight("W", matrix, matrix, "C"),
            self.weight("RW", square, square, "C"),
            *self._projection_specs(shape[0], self.n_out),
            *[self.bias(self.n_out)] * self.has_bias,
        ]

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        ops, heads = ctx.ops, _Heads(self, ctx, x)

        def cell(from_input: Tensor, h: Tensor, has_begun: Tensor) -> list[Expr]:
            attended = ops.matmul(heads.answer(h[..., None])[..., 0], ctx.params["RW"]) * has_begun
            return [
                as_activation(self.activation).formula(add_bias(ctx, from_input + attended, 2)),
                maximum(has_begun, 1),
            ]

        inputs = linear(ctx, time_major(ops, heads.x), ctx.params["W"])
        padding = MaskedSteps.IS_IGNORED if self.dl4j_masks else MaskedSteps.HOLDS
        return recur(ctx, cell, inputs, {"h": self.n_out, "has begun": 1}, padding, carries=False)

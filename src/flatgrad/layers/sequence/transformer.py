"""The parts of a transformer (Vaswani et al., 2017), for `(features, T)` sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from flatgrad.core.checks import check_count, check_number, normalize_fields
from flatgrad.core.expr import Expr, as_expr, maximum, where
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, ShapeError, UnsupportedError
from flatgrad.functions.activations import Activation
from flatgrad.functions.initializers import Normal
from flatgrad.layers.base import Flow, Layer, Shape, require_rank
from flatgrad.layers.context import Context, masked
from flatgrad.layers.dense import Dense, add_bias, linear
from flatgrad.layers.noise import BernoulliDropout
from flatgrad.layers.normalization import LayerNormalization
from flatgrad.layers.scope import scoped
from flatgrad.layers.sequence.attention import MASKED_SCORE, attend_by_heads, key_bias
from flatgrad.layers.sequence.timeline import step_mask


def _require_whole_sequences(ctx: Context) -> None:
    if ctx.step.carried is not None:
        raise UnsupportedError(
            "It keeps no memory of earlier steps, so it needs whole sequences. "
            "Set tbptt_length to None, and call predict instead of rnn_time_step."
        )


def _dropped(ctx: Context, x: Tensor, rate: float) -> Expr:
    return x * BernoulliDropout(rate).draw(ctx, x)[0] if rate and ctx.training else x


@dataclass(frozen=True)
class PositionEmbedding(Layer):
    """Adds a learned vector to each of up to `max_length` steps. W is `(max_length, features)`.

    It starts as normal draws with a deviation of 0.02, unless `weight_init` is set.
    """

    max_length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, max_length=check_count("max_length", self.max_length))

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        if (shape[1] or 0) > self.max_length:
            raise ShapeError(f"It has {self.max_length} positions, but gets {shape[1]} steps. Cut the sequences.")
        return shape

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        matrix = (self.max_length, shape[0])
        return [self.weight("W", matrix, matrix, "C", self.weight_init or Normal(0, 0.02))]

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        _require_whole_sequences(ctx)
        return masked(x + ctx.ops.take(ctx.params["W"], ctx.ops.arange(x.shape[2])).T[None], ctx.mask_for(x))


@dataclass(frozen=True)
class MultiHeadAttention(Layer):
    """Scaled dot-product attention with biases, as in PyTorch and Keras, from `(n_in, T)` to `(n_out, T)`.

    With one input, each step attends to the steps of its own sequence. In a graph, the inputs may also be
    `(queries, memory)` or `(queries, keys, values)`. Masked steps get no attention, and give 0.

    Wq, Wk, Wv and Wo are matrices as in `Dense`, in which each head has a run of columns, or in Wo of rows.

    Attributes:
        head_size: The width of each head's queries and keys; by default n_out / n_heads.
        value_size: That of its values; by default the same.
        causal: No step attends to a later one.
        attention_dropout: The probability of dropping each attention weight in training.
    """

    n_out: int
    n_heads: int = 1
    head_size: int | None = field(default=None, kw_only=True)
    value_size: int | None = field(default=None, kw_only=True)
    causal: bool = field(default=False, kw_only=True)
    has_bias: bool = field(default=True, kw_only=True)
    attention_dropout: float = field(default=0.0, kw_only=True)

    n_inputs = None

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, n_heads=check_count("n_heads", self.n_heads))
        for name in ("head_size", "value_size"):
            if getattr(self, name) is not None:
                normalize_fields(self, **{name: check_count(name, getattr(self, name))})
        if self.head_size is None and self.n_out % self.n_heads:
            raise ConfigurationError(f"{self.n_heads} heads cannot share {self.n_out} outputs evenly. Give head_size.")
        check_number("attention_dropout", self.attention_dropout, 0, below=1)

    def output_shape(self, *shapes: Shape) -> Shape:
        for shape in shapes:
            require_rank(shape, 2)
        if len(shapes) > 3 or len({shape[1] for shape in shapes[1:]} - {None}) > 1:
            raise ShapeError(f"It takes queries, and keys and values of one length, but is given {list(shapes)}.")
        return (self.n_out, shapes[0][1])

    def param_specs(self, *shapes: Shape) -> Sequence[ParamSpec]:
        size = self.head_size or self.n_out // self.n_heads
        widths = [self.n_heads * each for each in (size, size, self.value_size or size)]
        matrices = [(shape[0], width) for shape, width in zip(_three(shapes), widths, strict=True)]
        parts = dict(zip("qkvo", [*matrices, (widths[2], self.n_out)], strict=True))
        weights = [self.weight(f"W{part}", matrix, matrix) for part, matrix in parts.items()]
        return weights + [self.bias(matrix[1], f"b{part}") for part, matrix in parts.items() if self.has_bias]

    def forward(self, ctx: Context, *inputs: Tensor) -> Flow:
        _require_whole_sequences(ctx)
        ops, masks = ctx.ops, [step_mask(mask, x) for mask, x in zip(ctx.masks, inputs, strict=True)]

        def projected(part: str, x: Tensor) -> Tensor:
            return ops.compute(add_bias(ctx, linear(ctx, x, ctx.params[f"W{part}"]), 3, f"b{part}"))

        q, k, v = map(projected, "qkv", _three(inputs))
        biases = [bias for bias in map(key_bias, masks[1:] or masks) if bias is not None]
        hides_queries = ctx.shows_masked and masks[0] is not None
        # A query that sees no key attends to all steps alike, later ones too, as rounding swallows its scores.
        may_see_none = hides_queries or (len(inputs) > 1 and bool(biases))
        if self.causal and may_see_none:
            is_later = ops.arange(k.shape[2])[None, None, :, None] > ops.arange(q.shape[2])[None, None, None]
            biases.append(where(is_later, MASKED_SCORE, 0))
        if hides_queries and masks[0] is not None:
            q = ops.compute(q * masks[0])  # or the swallowed scores would still pass a gradient
            biases = [maximum(sum(biases, (1 - masks[0][:, :, None]) * MASKED_SCORE), MASKED_SCORE)]
        bias = ops.compute(sum(biases[1:], biases[0])) if biases else None

        def factors(weights: Tensor) -> Expr:
            return as_expr(BernoulliDropout(self.attention_dropout).draw(ctx, weights)[0])

        dropout = factors if self.attention_dropout and ctx.training else None
        mixed = attend_by_heads(
            ops, q, k, v, self.n_heads, bias, causal=self.causal and not may_see_none, dropout=dropout
        )
        return Flow(masked(projected("o", mixed), None if ctx.shows_masked else masks[0]), mask=ctx.mask)


def _three(given: Sequence) -> Sequence:
    """Queries, keys and values, of which the last one given stands for the rest."""
    return [*given, given[-1], given[-1]][:3]


@dataclass(frozen=True)
class TransformerBlock(Layer):
    """Self-attention and then two dense layers, each added to its input. The output has the input's shape.

    Its parameters are those of its parts, after "attention_", "hidden_", "out_", "norm1_" and "norm2_".

    Attributes:
        hidden: The width between the dense layers; by default four times the input's.
        causal: No step attends to a later one.
        norm_first: Layer normalization acts on what goes into each half, as in GPT. If False it acts on the sums.
        inner_dropout: The probability of dropping attention weights, hidden values and each half's result.
    """

    n_heads: int
    hidden: int | None = None
    activation: Activation | str = "gelu_exact"
    causal: bool = field(default=False, kw_only=True)
    norm_first: bool = field(default=True, kw_only=True)
    has_bias: bool = field(default=True, kw_only=True)
    eps: float = field(default=1e-5, kw_only=True)
    inner_dropout: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._parts(check_count("n_heads", self.n_heads))  # checks the other settings

    def _parts(self, width: int) -> dict[str, Layer]:
        starts = {"weight_init": self.weight_init, "bias_init": self.bias_init, "has_bias": self.has_bias}
        parts: dict[str, Layer] = {
            "attention": MultiHeadAttention(
                width, self.n_heads, causal=self.causal, attention_dropout=self.inner_dropout
            ),
            "hidden": Dense(4 * width if self.hidden is None else self.hidden, self.activation),
            "out": Dense(width),
            **dict.fromkeys(("norm1", "norm2"), LayerNormalization(eps=self.eps)),
        }
        return {name: part.with_core(**starts) for name, part in parts.items()}

    def _specs(self, width: int) -> dict[str, Sequence[ParamSpec]]:
        widths = {"out": self.hidden or 4 * width}
        return {name: part.param_specs((widths.get(name, width), None)) for name, part in self._parts(width).items()}

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        if shape[0] % self.n_heads:
            raise ShapeError(f"{self.n_heads} heads cannot share {shape[0]} features evenly. Choose a divisor.")
        return shape

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        return [replace(spec, key=f"{name}_{spec.key}") for name, own in self._specs(shape[0]).items() for spec in own]

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        parts, specs = self._parts(x.shape[1]), self._specs(x.shape[1])

        def through(name: str, value: Expr) -> Tensor:
            inner = scoped(ctx, {spec.key: f"{name}_{spec.key}" for spec in specs[name]})
            return parts[name].apply(inner, ctx.ops.compute(value)).value

        for norm, half in (("norm1", ["attention"]), ("norm2", ["hidden", "out"])):
            branch: Expr = through(norm, x) if self.norm_first else x
            for name in half:
                branch = _dropped(ctx, through(name, branch), self.inner_dropout)
            x = ctx.ops.compute(x + branch) if self.norm_first else through(norm, x + branch)
        return masked(x, ctx.mask_for(x))

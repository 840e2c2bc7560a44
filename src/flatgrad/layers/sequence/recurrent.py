"""Recurrent layers, from `(n_in, T)` to `(n_out, T)`.

Only the product with the previous state and the cell itself run step by step. Everything else is done for all steps
at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from flatgrad.core.checks import check_count, check_number, normalize_fields
from flatgrad.core.expr import Expr
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError
from flatgrad.functions.activations import Activation, Softmax, as_activation
from flatgrad.functions.initializers import Initializer, as_initializer
from flatgrad.layers.base import Flow, Layer, Shape, Vertex, require_rank
from flatgrad.layers.context import Context, Masking
from flatgrad.layers.dense import layer_norm, linear
from flatgrad.layers.noise import BernoulliDropout
from flatgrad.layers.scope import scoped
from flatgrad.layers.sequence.timeline import MaskedSteps, both_directions, recur, time_major
from flatgrad.layers.vertices.combine import Add
from flatgrad.layers.vertices.temporal import into_sequences

Recurrence = tuple[Callable[..., Sequence[Expr]], Tensor]
"""A cell, from one step of its inputs and the states to the next states, and those inputs for all steps."""


def cell_activation(activation: Activation | str) -> Activation:
    """An activation that can be part of a recurrent cell's formula."""
    function = as_activation(activation)
    if isinstance(function, Softmax):
        raise ConfigurationError("A recurrent layer needs an element-wise activation, such as tanh, but got softmax.")
    return function


@dataclass(frozen=True)
class Recurrent(Layer):
    """A layer with a state that goes from step to step. A masked step holds the state and gives 0.

    Attributes:
        recurrent_weight_init: How the weights on the previous state start; by default as `weight_init` says.
        recurrent_dropout: The probability of dropping a value of the previous state in training. Each gate drops its
            own, and the same ones in every step (Gal and Ghahramani, 2016).
        stateful_rows: Makes it stateful, for batches of this size: each row goes on from the state that the same row
            of the last batch left, in `fit` and `predict`, until `rnn_clear_state`.
    """

    n_out: int
    activation: Activation | str = "tanh"
    recurrent_weight_init: Initializer | str | None = field(default=None, kw_only=True)
    recurrent_dropout: float = field(default=0.0, kw_only=True)
    stateful_rows: int | None = field(default=None, kw_only=True)

    n_states: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        cell_activation(self.activation)
        check_number("recurrent_dropout", self.recurrent_dropout, 0, below=1)
        if self.stateful_rows is not None:
            normalize_fields(self, stateful_rows=check_count("stateful_rows", self.stateful_rows))
        if self.recurrent_weight_init is not None:
            normalize_fields(self, recurrent_weight_init=as_initializer(self.recurrent_weight_init))

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return into_sequences(shape)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        return (self.n_out, shape[1])

    def padding(self, ctx: Context) -> MaskedSteps:
        """What a masked step does to the state."""
        return MaskedSteps.RESETS if self.dl4j_masks else MaskedSteps.HOLDS

    def recurrence(self, ctx: Context, x: Tensor) -> Recurrence:
        """Record what is done for all steps at once, and give what is left to do step by step."""
        raise NotImplementedError

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        return self.states(ctx, x)

    def states(self, ctx: Context, x: Tensor, start: tuple[Tensor, ...] = (), *, gives_all: bool = False) -> Expr:
        """h after each step, or all states. See `recur`."""
        (cell, inputs), widths = self.recurrence(ctx, x), dict.fromkeys("hc"[: self.n_states], self.n_out)
        return recur(
            ctx,
            cell,
            inputs,
            widths,
            self.padding(ctx),
            stateful_rows=self.stateful_rows,
            start=start,
            gives_all=gives_all,
        )

    def _dropped_product(self, ctx: Context, inputs: Tensor) -> Callable[[Expr, int, int], Tensor] | None:
        """If recurrent dropout acts, what multiplies a state by the blocks of RW from `first` up to `stop`."""
        if not (self.recurrent_dropout and ctx.training):
            return None
        ops, width = ctx.ops, self.n_out
        factors = ops.compute(BernoulliDropout(self.recurrent_dropout).draw(ctx, inputs[:, :, 0])[0])  # type: ignore[arg-type]

        def product(h: Expr, first: int, stop: int) -> Tensor:
            blocks = (slice(i * width, (i + 1) * width) for i in range(first, stop))
            parts = [ops.matmul(h * factors[:, block], ctx.params["RW"][:, block]) for block in blocks]
            return ops.concat(parts) if parts[1:] else parts[0]

        return product


@dataclass(frozen=True)
class SimpleRnn(Recurrent):
    """h = activation(x W + h RW + b).

    With `layer_norm`, each of the two products is normalized and multiplied by its half of the gain g.
    """

    layer_norm: bool = field(default=False, kw_only=True)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        matrix, square = (shape[0], self.n_out), (self.n_out, self.n_out)
        return [
            self.weight("W", matrix, matrix),
            self.weight("RW", square, square, init=self.recurrent_weight_init),
            self.bias(self.n_out),
            *[self.gain(2 * self.n_out)] * self.layer_norm,
        ]

    def recurrence(self, ctx: Context, x: Tensor) -> Recurrence:
        ops, params, width = ctx.ops, ctx.params, self.n_out

        def normalized(u: Tensor, half: int) -> Expr:
            return layer_norm(ops, u) * params["g"][:, half * width : (half + 1) * width].with_rank(u.ndim)

        def cell(from_input: Tensor, h: Tensor) -> list[Expr]:
            if self.layer_norm or dropped:
                product = dropped(h, 0, 1) if dropped else ops.matmul(h, params["RW"])
                z = from_input + (normalized(product, 1) if self.layer_norm else product)
            else:
                z = ops.add_product(from_input, h, params["RW"])
            return [as_activation(self.activation).formula(z + params["b"])]

        u = linear(ctx, time_major(ops, x), params["W"])
        dropped = self._dropped_product(ctx, u)
        return cell, ops.compute(normalized(u, 0)) if self.layer_norm else u


@dataclass(frozen=True)
class GRU(Recurrent):
    """The gated recurrent unit (Cho et al., 2014): h = update * h + (1 - update) * candidate.

    x W + b and h RW give the two gates and the candidate, in Keras's order of column blocks: update, reset, candidate.

    Attributes:
        reset_after: As in PyTorch and Keras, the reset gate scales the candidate's part of h RW + rb, where rb is a
            second bias. If False, it scales h before the product, as in the paper.
    """

    gate_activation: Activation | str = field(default="sigmoid", kw_only=True)
    reset_after: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, gate_activation=cell_activation(self.gate_activation))

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        width, fans = self.n_out, (self.n_out, shape[0] + self.n_out)
        return [
            self.weight("W", (shape[0], 3 * width), fans),
            self.weight("RW", (width, 3 * width), fans, init=self.recurrent_weight_init),
            self.bias(3 * width),
            *[self.bias(3 * width, "rb")] * self.reset_after,
        ]

    def recurrence(self, ctx: Context, x: Tensor) -> Recurrence:
        ops, params, width, weights = ctx.ops, ctx.params, self.n_out, ctx.params["RW"]
        squash, gate = as_activation(self.activation).formula, as_activation(self.gate_activation).formula
        update, reset, candidate = (slice(i * width, (i + 1) * width) for i in range(3))

        inputs = linear(ctx, time_major(ops, x), params["W"])
        times = self._dropped_product(ctx, inputs) or (lambda h, i, j: ops.matmul(h, weights[:, i * width : j * width]))

        def cell(from_input: Tensor, h: Tensor) -> list[Expr]:
            product = times(h, 0, 3 if self.reset_after else 2)

            def given(block: slice) -> Expr:
                return from_input[:, block] + params["b"][:, block]

            def kept(block: slice) -> Expr:
                return product[:, block] + params["rb"][:, block] if self.reset_after else product[:, block]

            z, r = (gate(given(block) + kept(block)) for block in (update, reset))
            memory = r * kept(candidate) if self.reset_after else times(r * h, 2, 3)
            return [z * h + (1 - z) * squash(given(candidate) + memory)]

        return cell, inputs


@dataclass(frozen=True)
class LSTM(Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997, with the forget gate of Gers et al., 2000).

    x W + h RW + b gives a candidate, through `activation`, and three gates, through `gate_activation`. Then
    c = forget * c + input * candidate, and h = output * activation(c). The column blocks are in
    DL4J's order: candidate, forget, output, input.

    Attributes:
        forget_bias: Where the forget gate's bias starts. The other biases start at 0, whatever `bias_init` says.
    """

    gate_activation: Activation | str = field(default="sigmoid", kw_only=True)
    forget_bias: float = field(default=1.0, kw_only=True)

    has_peepholes: ClassVar[bool] = False
    n_states = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(
            self,
            gate_activation=cell_activation(self.gate_activation),
            forget_bias=check_number("forget_bias", self.forget_bias),
        )

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        width, fans = self.n_out, (self.n_out, shape[0] + self.n_out)
        return [
            self.weight("W", (shape[0], 4 * width), fans),
            self.weight("RW", (width, 4 * width + 3 * self.has_peepholes), fans, init=self.recurrent_weight_init),
            replace(self.bias(4 * width), initial=lambda rng: np.repeat([0, self.forget_bias, 0, 0], width)),
        ]

    def padding(self, ctx: Context) -> MaskedSteps:
        is_ignored = self.dl4j_masks and Masking.ENFORCED not in ctx.masking
        return MaskedSteps.IS_IGNORED if is_ignored else super().padding(ctx)

    def recurrence(self, ctx: Context, x: Tensor) -> Recurrence:
        ops, width, weights = ctx.ops, self.n_out, ctx.params["RW"]
        squash, gate = as_activation(self.activation).formula, as_activation(self.gate_activation).formula

        def cell(from_input: Tensor, h: Tensor, c: Tensor) -> list[Expr]:
            def peep(z: Expr, column: int, through: Expr) -> Expr:
                return z + through * weights[:, 4 * width + column] if self.has_peepholes else z

            if dropped:
                total = ops.compute(from_input + dropped(h, 0, 4))
            else:
                total = ops.add_product(from_input, h, weights[:, : 4 * width])
            blocks = (slice(i * width, (i + 1) * width) for i in range(4))
            candidate, forget, output, input_ = (total[:, block] + ctx.params["b"][:, block] for block in blocks)
            new_c = gate(peep(forget, 0, c)) * c + gate(peep(input_, 2, c)) * squash(candidate)
            return [gate(peep(output, 1, new_c)) * squash(new_c), new_c]

        inputs = linear(ctx, time_major(ops, x), ctx.params["W"])
        dropped = self._dropped_product(ctx, inputs)
        return cell, inputs


class GravesLSTM(LSTM):
    """An `LSTM` whose gates also see c, through peephole weights in the last three columns of RW (Graves, 2012)."""

    has_peepholes = True


class GravesBidirectionalLSTM(GravesLSTM):
    """The sum of a `GravesLSTM` in each direction. For new networks, `Bidirectional` offers more."""

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        specs = super().param_specs(shape)
        return [replace(spec, key=spec.key + direction) for direction in "FB" for spec in specs]

    def padding(self, ctx: Context) -> MaskedSteps:
        return Recurrent.padding(self, ctx)

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        contexts = [scoped(ctx, {key: key + direction for key in ("W", "RW", "b")}) for direction in "FB"]
        return both_directions(lambda one, x: one.follow(Recurrent.forward, self, [x]), contexts, x, Add())

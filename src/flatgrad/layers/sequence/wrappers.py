"""Wrappers around sequence layers, and small layers that make or mask sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from flatgrad.core.checks import check_count, check_number, normalize_fields
from flatgrad.core.expr import Expr, equal
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, ShapeError, look_up
from flatgrad.layers.base import Flow, Layer, Shape, Vertex, Wrapper, require_rank
from flatgrad.layers.context import Context, Masking, masked
from flatgrad.layers.output import Head
from flatgrad.layers.scope import in_series, scoped
from flatgrad.layers.sequence.recurrent import Recurrent
from flatgrad.layers.sequence.timeline import both_directions, by_step, step_mask
from flatgrad.layers.shared import sharing
from flatgrad.layers.vertices.combine import Add, Average, Merge, Multiply
from flatgrad.layers.vertices.flatten import into_features
from flatgrad.layers.vertices.temporal import LastStep, fold_time, into_sequences, repeated, unfold_time

JOINS: dict[str, Callable[[], Vertex]] = {"concat": Merge, "add": Add, "mul": Multiply, "average": Average}


@dataclass(frozen=True)
class SequenceWrapper(Wrapper):
    """A wrapper whose input is a sequence."""

    n_inputs: ClassVar[int | None] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if sharing(self.layer):
            raise ConfigurationError(f"Shared goes outside, as in Shared({type(self).__name__}(layer), source).")
        if isinstance(self.core, Head):
            raise ConfigurationError(
                f"{type(self).__name__} cannot wrap {type(self.core).__name__}, which has a loss. "
                "Put the output layer after it; RnnOutput works on every step."
            )

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return self.layer.preprocessor or into_sequences(shape)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        return self.layer.output_shape(shape)


@dataclass(frozen=True)
class Bidirectional(SequenceWrapper):
    """Two copies of a layer, of which the second reads the sequence backwards. Their keys start with "f" and "b".

    `Bidirectional(LastTimeStep(LSTM(n)))` gives each direction's state after it has read the whole sequence.

    Attributes:
        mode: How the two outputs are joined: "concat", with the forward features first, "add", "mul" or "average".
    """

    mode: str = "concat"

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, mode=look_up("mode", self.mode, {name: name for name in JOINS}))

    def output_shape(self, shape: Shape) -> Shape:
        one_way = super().output_shape(shape)
        return JOINS[self.mode]().output_shape(one_way, one_way)

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        specs = self.layer.param_specs(shape)
        return [replace(spec, key=direction + spec.key) for direction in "fb" for spec in specs]

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        keys = [spec.key for spec in self.layer.param_specs(x.shape[1:])]
        contexts = [scoped(ctx, {key: direction + key for key in keys}) for direction in "fb"]
        return both_directions(self.layer.apply, contexts, x, JOINS[self.mode]())


class LastTimeStep(SequenceWrapper):
    """A layer's output at each sequence's last real step, from `(n_in, T)` to `(n_out,)`."""

    def output_shape(self, shape: Shape) -> Shape:
        return LastStep().output_shape(super().output_shape(shape))

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        return in_series(ctx.with_masking(Masking.ENFORCED), x, [self.layer.apply, LastStep().apply])


@dataclass(frozen=True)
class WithState(SequenceWrapper):
    """A recurrent layer whose state is open to the graph, as between an encoder and a decoder.

    After the sequence, it takes the states to start from, or none for zeros: h, and for an LSTM then c. It gives them
    for every step, joined along the features, so an LSTM has `(2 * n_out, T)`.
    """

    n_inputs = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.layer).forward is not Recurrent.forward:
            raise ConfigurationError(f"WithState wraps a SimpleRnn, GRU or LSTM, but got {type(self.layer).__name__}.")

    def output_shape(self, shape: Shape, *states: Shape) -> Shape:
        assert isinstance(self.layer, Recurrent)
        (width, steps), count = super().output_shape(shape), self.layer.n_states
        if states not in ((), ((width,),) * count):
            raise ShapeError(f"It starts from {count} state(s) of shape {(width,)}, but is given {list(states)}.")
        return (count * width, steps)

    def param_specs(self, shape: Shape, *states: Shape) -> Sequence[ParamSpec]:
        return self.layer.param_specs(shape)

    def forward(self, ctx: Context, x: Tensor, *states: Tensor) -> Flow:
        layer = self.layer
        assert isinstance(layer, Recurrent)
        ctx, x, _ = layer.disturbed(ctx.with_mask(ctx.mask), x)
        return Flow(layer.states(ctx, x, states, gives_all=True), mask=ctx.mask)


@dataclass(frozen=True)
class MaskZero(SequenceWrapper):
    """Masks the steps at which every feature equals `value`, for the layer inside and for those after it.

    With `dl4j_masks`, this mask replaces the one that came with the input, and only an enclosing `LastTimeStep`
    gets to see it.
    """

    value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, value=check_number("MaskZero's value", self.value))

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        as_dl4j = self.core.dl4j_masks
        is_real = ctx.ops.max(~equal(x, self.value), 1)
        mask = ctx.ops.compute(masked(is_real, None if as_dl4j else step_mask(ctx.mask, x)))
        flow = self.layer.apply(ctx.with_mask(mask).with_masking(Masking.ENFORCED), x)
        return Flow(flow.value, mask=None) if as_dl4j and Masking.ENFORCED not in ctx.masking else flow


class TimeDistributed(SequenceWrapper):
    """Runs a layer for flat features on every step. `Dense` does that by itself."""

    @property
    def changes_batch(self) -> bool:  # type: ignore[override]
        """DL4J puts a mask's entries on other examples' steps, so a result depends on the rest of its batch."""
        return bool(self.core.dl4j_masks)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 2)
        per_step = self.layer.output_shape(shape[:1])
        if len(per_step) != 1:
            raise ShapeError(f"Its layer must give flat features for each step, but gives shape {per_step}.")
        return (*per_step, shape[1])

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        return self.layer.param_specs(shape[:1])

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        mask = step_mask(ctx.mask, x)
        if mask is not None and self.core.dl4j_masks:  # flattened step by step, but read example by example
            mask = ctx.ops.reshape(by_step(mask), *mask.shape)
        rows = in_series(ctx.with_mask(mask), x, [fold_time, self.layer.apply]).value
        return Flow(unfold_time(ctx.with_mask(None), rows, x.shape[0]), mask=ctx.mask)


@dataclass(frozen=True)
class RepeatVector(Layer):
    """The same features at each of `n` steps, from `(C,)` to `(C, n)`."""

    n: int

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(self, n=check_count("RepeatVector's n", self.n))

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return into_features(shape)

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, 1, advice="To get one vector per sequence, use LastTimeStep.")
        return (shape[0], self.n)

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        y = repeated(ctx.ops, x, self.n)
        return Flow(y, mask=step_mask(ctx.mask_for(x), y))


class MaskLayer(Layer):
    """Multiplies its input by the mask that comes with it."""

    def forward(self, ctx: Context, x: Tensor) -> Expr:
        return masked(x, ctx.mask_for(x))

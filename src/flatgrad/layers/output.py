"""Layers that end in a loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from flatgrad.core.checks import check_count, check_number, normalize_fields
from flatgrad.core.expr import Expr, as_expr, where
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, look_up
from flatgrad.functions.activations import (
    Activation,
    HardSigmoid,
    Identity,
    LogSoftmax,
    Sigmoid,
    Softmax,
    as_activation,
)
from flatgrad.functions.labels import DISTRIBUTIONS, PROBABILITIES
from flatgrad.functions.losses import BinaryXENT, FMeasure, LogitBinaryXENT, Loss, LossLike, as_loss, usual_loss
from flatgrad.layers.base import Flow, Layer, Shape, Vertex, require_rank
from flatgrad.layers.context import Context, Target, count, fit_mask, masked
from flatgrad.layers.dense import add_bias, linear
from flatgrad.layers.vertices.flatten import into_features
from flatgrad.layers.vertices.temporal import into_sequences

Wiring = Mapping[str, tuple[Vertex, tuple[str, ...]]]
"""Each vertex by name, with the names of its inputs."""

_REDUCTIONS = ("mean", "weighted_mean", "sum")


@dataclass(frozen=True)
class Head(Layer):
    """A layer with an `activation` and a `loss`, judged on each example, step or pixel.

    Attributes:
        loss_weight: The factor on this output's loss in the network's.
        label_smoothing: The share of each label that is spread evenly over the classes, or over yes and no.
        reduction: How a batch's loss follows from those of its examples, steps or pixels, as in Keras: their "mean"
            under the mask, their "weighted_mean", or their "sum". By default, it is the mean of each example's sum.
        ignore_class: A class index that stands for no label, such as -1 or 255.
    """

    loss_weight: float = field(default=1.0, kw_only=True)
    label_smoothing: float = field(default=0.0, kw_only=True)
    reduction: str | None = field(default=None, kw_only=True)
    ignore_class: int | None = field(default=None, kw_only=True)

    input_ranks: ClassVar[tuple[int, ...]] = (1, 2, 3, 4)
    advice: ClassVar[str] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        normalize_fields(
            self,
            loss=self.loss_function,
            loss_weight=check_number("loss_weight", self.loss_weight, 0),
            label_smoothing=check_number("label_smoothing", self.label_smoothing, 0, maximum=1),
        )
        if self.reduction is not None:
            normalize_fields(self, reduction=look_up("reduction", self.reduction, {name: name for name in _REDUCTIONS}))
        if self.ignore_class is not None:
            normalize_fields(self, ignore_class=check_count("ignore_class", self.ignore_class, -(2**24)))
        if self.label_smoothing and not self._label_kind:
            raise ConfigurationError(
                f"label_smoothing is for classes, but this {type(self).__name__} has the loss "
                f'{type(self.loss_function).__name__}. Use a cross-entropy, such as "mcxent" or "xent".'
            )

    @property
    def _label_kind(self) -> Literal["one of several", "yes or no"] | None:
        """What the labels are probabilities of, if they are any."""
        loss, activation = self.loss_function, vars(self).get("activation")
        if type(loss) is Loss or loss.label_range not in (None, DISTRIBUTIONS, PROBABILITIES):
            return None
        if loss.label_range is DISTRIBUTIONS:
            return "one of several"
        if isinstance(activation, Sigmoid | HardSigmoid) or isinstance(loss, BinaryXENT | LogitBinaryXENT):
            return "yes or no"
        is_softmax = isinstance(activation, Softmax | LogSoftmax) or loss.usual_activation == "softmax"
        return "one of several" if is_softmax else None

    def _smoothed(self, ctx: Context, target: Target) -> Target:
        """A row of labels keeps its sum, so one that is all 0 still adds no loss."""
        y, even = target.labels, as_expr(0.5)
        if self._label_kind == "one of several":
            even = (as_expr(1) if target.are_classes else ctx.ops.sum(y, 1)) / y.shape[1]
        return target._replace(labels=ctx.ops.compute(y + self.label_smoothing * (even - y)))

    def _reduced(self, ctx: Context, weight: Expr | None, mask: Tensor | None, like: Tensor) -> Expr:
        """The weight that gives `reduction`, once the engine has divided by the examples."""
        ops, factor = ctx.ops, as_expr(like.shape[0])
        if self.reduction != "sum":
            counted = ops.compute(weight) if self.reduction == "weighted_mean" and weight is not None else mask
            places = count(ops, counted, like.shape, range(like.ndim)) / like.shape[1]
            factor = where(places > 0, factor / places, 0)
        return masked(ops.assign(ops.empty((1,) * like.ndim), factor), weight)

    @property
    def loss_function(self) -> Loss:
        return as_loss(vars(self)["loss"])

    def output_shape(self, shape: Shape) -> Shape:
        require_rank(shape, *self.input_ranks, advice=self.advice)
        return shape

    def input_mask(self, ctx: Context, x: Tensor) -> Tensor | None:
        """The mask that arrived with the features, which counts where there is no label mask."""
        return ctx.mask_for(x)

    @property
    def zeroes_masked_outputs(self) -> bool:
        return True

    def judge(self, ctx: Context, z: Expr, like: Tensor, x: Tensor) -> Flow:
        """The activation of `z`, which is shaped `like` that, and given labels, the loss."""
        target, activation = ctx.target, vars(self)["activation"]
        mask = self.input_mask(ctx, x) if target is None or target.mask is None else fit_mask(target.mask, like.shape)
        if target is None:
            a = ctx.activate(activation, z)
        else:
            weight = mask if target.sample_weight is None else masked(fit_mask(target.sample_weight, like.shape), mask)
            if self.reduction:
                weight = self._reduced(ctx, weight, mask, like)
            if self.label_smoothing:
                ctx = replace(ctx, target=(target := self._smoothed(ctx, target)))
            a = ctx.judge(z, activation, self.loss_function, target.labels, weight)
        return Flow(masked(a, mask if self.zeroes_masked_outputs else None), mask=None)


@dataclass(frozen=True)
class LossLayer(Head):
    """An activation and a loss with no parameters, for inputs of any shape.

    Either follows from the other, as in `Output`. With neither, they are "identity" and "mse". A missing activation is
    decided when the network is built, as the layers before this one may have applied it already.
    """

    activation: Activation | str | None = None
    loss: LossLike | None = None

    def __post_init__(self) -> None:
        normalize_fields(self, loss=usual_loss(self.activation or "identity") if self.loss is None else self.loss)
        is_open = self.activation is None and self.loss_function.usual_activation not in (None, "identity")
        normalize_fields(self, activation="identity" if self.activation is None else self.activation)
        super().__post_init__()
        if is_open:
            normalize_fields(self, activation=None)

    def activation_after(self, earlier: Activation | None, width: int) -> str:
        """The missing activation, for values that came through the `earlier` one, or with None, from an input."""
        wanted = _activation_for(self.loss_function, width)
        is_applied = (
            earlier != Identity() if wanted == "softplus" else isinstance(earlier, Softmax | Sigmoid | HardSigmoid)
        )
        return "identity" if earlier is None or is_applied else wanted

    @property
    def zeroes_masked_outputs(self) -> bool:
        """DL4J's losses on steps, pixels and voxels use a mask for the loss alone."""
        return not self.dl4j_masks or 1 in self.input_ranks

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        return self.judge(ctx, x, x, x)


class RnnLoss(LossLayer):
    """A loss on every step of `(C, T)` sequences."""

    input_ranks = (2,)


class CnnLoss(LossLayer):
    """A loss on every pixel of `(C, H, W)` images."""

    input_ranks = (3,)


class Cnn3DLoss(LossLayer):
    """A loss on every voxel of `(C, D, H, W)` volumes."""

    input_ranks = (4,)


@dataclass(frozen=True)
class Output(Head):
    """A dense layer with a loss, from `(n_in,)` to `(n_out,)`. Images are flattened.

    With neither `activation` nor `loss`, they are "softmax" and "mcxent". Given one, the other follows from it:
    `Output(n, loss="mse")` is linear, and `Output(n, "sigmoid")` has binary cross-entropy.
    """

    n_out: int
    activation: Activation | str | None = None
    loss: LossLike | None = None
    has_bias: bool = field(default=True, kw_only=True)

    input_ranks = (1,)
    advice = "Use RnnOutput for a result per step, or put LastTimeStep or global pooling first for one per sequence."

    def __post_init__(self) -> None:
        normalize_fields(self, loss=usual_loss(self.activation or "softmax") if self.loss is None else self.loss)
        if self.activation is None:
            normalize_fields(self, activation=_activation_for(self.loss_function, self.n_out))
        super().__post_init__()

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return into_features(shape)

    def output_shape(self, shape: Shape) -> Shape:
        return (self.n_out, *super().output_shape(shape)[1:])

    def param_specs(self, shape: Shape) -> Sequence[ParamSpec]:
        matrix = (shape[0], self.n_out)
        return [self.weight("W", matrix, matrix), *[self.bias(self.n_out)] * self.has_bias]

    def forward(self, ctx: Context, x: Tensor) -> Flow:
        u = linear(ctx, x, ctx.params["W"])
        return self.judge(ctx, add_bias(ctx, u, x.ndim), u, x)


class RnnOutput(Output):
    """`Output` on every step, from `(n_in, T)` to `(n_out, T)`. Masked steps give 0 and add no loss."""

    input_ranks = (2,)
    advice = "Use Output for flat features."

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return into_sequences(shape)

    def input_mask(self, ctx: Context, x: Tensor) -> Tensor | None:
        return None if self.dl4j_masks else super().input_mask(ctx, x)


def _activation_for(loss: Loss, width: int) -> str:
    if loss.usual_activation is None and width != 1:
        raise ConfigurationError(
            f"No activation follows from the loss {getattr(loss, 'name', type(loss).__name__)}. Give the output layer "
            'one: activation="softmax" to choose a class, "sigmoid" for yes or no, or "identity" for quantities.'
        )
    return "sigmoid" if isinstance(loss, FMeasure) and width == 1 else loss.usual_activation or "identity"


def core_of(vertex: Vertex) -> Vertex:
    return vertex.core if isinstance(vertex, Layer) else vertex


def last_activation(wiring: Wiring, name: str) -> Activation | None:
    """The activation that decides the range of a vertex's values, or None if they come from an input without one.

    What only moves, pools or averages values is looked through.
    """
    while name in wiring:
        own = vars(core_of(wiring[name][0]))
        activation = as_activation(own.get("activation") or "identity")
        if activation != Identity() or own.keys() & {"n_out", "gamma"}:
            return activation
        name = wiring[name][1][0]
    return None

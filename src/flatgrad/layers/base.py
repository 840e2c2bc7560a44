"""What every vertex and layer is: a frozen description with shapes, parameters and a forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from flatgrad.core.checks import check_count, check_number, normalize_fields
from flatgrad.core.expr import Expr, with_slope
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import Shape
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.functions.activations import as_activation
from flatgrad.functions.initializers import Initializer, as_initializer
from flatgrad.layers.context import Context
from flatgrad.layers.flow import Flow
from flatgrad.layers.noise import BernoulliDropout, InputNoise, ParamNoise
from flatgrad.updaters.schedules import Scheduled
from flatgrad.updaters.settings import UpdateSettings

__all__ = ["Flow", "Layer", "LayerSettings", "Pretrainable", "Shape", "Vertex", "Wrapper", "require_rank"]


@dataclass(frozen=True)
class Vertex:
    """A step of a graph with no parameters or training settings. A subclass defines `output_shape` and `forward`."""

    n_inputs: ClassVar[int | None] = 1
    """None for any number."""

    changes_batch: ClassVar[bool] = False
    """Whether the output's rows are not the input's examples, so that a batch cannot be cut in pieces."""

    def output_shape(self, *shapes: Any, **_: Any) -> Shape:
        """The output's shape from each input's. Raises `ShapeError` if they do not suit; the caller adds the name."""
        return shapes[0]

    def batch_shape(self, steps: Any, *shapes: Shape) -> tuple[Any, Shape]:
        """`output_shape` for one batch. `steps` is how many rows each sequence is folded into, before and after."""
        return steps, self.output_shape(*shapes)

    def forward(self, *args: Any, **kwargs: Any) -> Expr:
        """`forward(ctx, x, ...)` gives the output for `(N, *shape)` inputs: a tensor, a formula or a `Flow`."""
        raise NotImplementedError

    def apply(self, ctx: Context, *inputs: Tensor) -> Flow:
        """`forward` as networks and wrappers call it: the value is a tensor, and its mask and gradient are settled."""
        return ctx.follow(type(self).forward, self, inputs)


@dataclass(frozen=True, kw_only=True)
class LayerSettings(UpdateSettings):
    """All that a layer takes from its network unless it has its own. See also `UpdateSettings`.

    Attributes:
        weight_init: A name from `INITIALIZERS` or an initializer; "xavier" if unset.
        bias_init, gain_init: Starting values; 0 and 1 if unset.
        dropout: The probability of dropping each input value in training, or a variant such as `AlphaDropout`.
        weight_noise: `DropConnect` or `WeightNoise`; False for none.
        dl4j_masks: Treat masks as DL4J does, where padding can reach the result. Set for models loaded from Java.
    """

    weight_init: Initializer | str | None = None
    bias_init: float | None = None
    gain_init: float | None = None
    dropout: InputNoise | Scheduled | None = None
    weight_noise: ParamNoise | Literal[False] | None = None
    dl4j_masks: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight_init is not None:
            normalize_fields(self, weight_init=as_initializer(self.weight_init))
        for name in ("bias_init", "gain_init"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if self.dropout and not isinstance(self.dropout, InputNoise):
            normalize_fields(self, dropout=BernoulliDropout(self.dropout))
        if self.weight_noise and not isinstance(self.weight_noise, ParamNoise):
            raise ConfigurationError(f"weight_noise must be DropConnect or WeightNoise, but is {self.weight_noise!r}.")

    def inherit(self, defaults: LayerSettings) -> Self:
        """A copy whose unset settings are taken from `defaults`."""
        unset = (setting.name for setting in fields(LayerSettings) if getattr(self, setting.name) is None)
        return replace(self, **{name: getattr(defaults, name) for name in unset})


@dataclass(frozen=True, kw_only=True)
class Layer(Vertex, LayerSettings):
    """A vertex with training settings and, usually, parameters, which `param_specs` declares.

    It has one input, unless `n_inputs` says otherwise. Dropout and the preprocessor act on the first.
    Fields named `n_out` and `activation` in a subclass are checked here, and activation names become objects.

    Attributes:
        name: Another way to refer to the layer in a `MultiLayerNetwork`, besides its index.
        preprocessor: A reshape to run first. If unset, `default_preprocessor` chooses.
    """

    name: str | None = None
    preprocessor: Vertex | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        own = vars(self)
        if "n_out" in own:
            normalize_fields(self, n_out=check_count(f"{type(self).__name__}'s n_out", own["n_out"]))
        if "activation" in own:
            normalize_fields(self, activation=as_activation(own["activation"]))

    @property
    def core(self) -> Layer:
        """The layer inside all wrappers. Its settings are the ones that count."""
        return self

    def with_core(self, **changes: Any) -> Self:
        """A copy with changes to the fields of `core`."""
        return replace(self, **changes)

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        """The reshape that this layer needs in front of it, for an input from another family of layers."""
        return None

    def param_specs(self, *shapes: Any, **_: Any) -> Sequence[ParamSpec]:
        """The parameters in flat order, for an input of this shape."""
        return ()

    def weight(
        self,
        key: str,
        shape: tuple[int, ...],
        fans: tuple[float, float],
        order: Literal["C", "F"] = "F",
        init: Initializer | str | None = None,
    ) -> ParamSpec:
        """The spec of a weight that starts as `init` says, by default the layer's `weight_init`."""
        initializer = as_initializer(init or self.weight_init or "xavier")

        def initial(rng: np.random.Generator) -> np.ndarray:
            return initializer.draw(rng, shape, *fans)

        return ParamSpec(key, shape, initial, order, "weight")

    def bias(self, size: int, key: str = "b") -> ParamSpec:
        return ParamSpec(key, (1, size), self.bias_init or 0.0, role="bias")

    def gain(self, size: int) -> ParamSpec:
        return ParamSpec("g", (1, size), 1.0 if self.gain_init is None else self.gain_init, role="weight")

    def apply(self, ctx: Context, *inputs: Tensor) -> Flow:
        """`forward`, with the dropout and weight noise of training around it."""
        return super().apply(*self.disturbed(ctx, *inputs)[:2], *inputs[1:])

    def disturbed(self, ctx: Context, x: Tensor, *others: Tensor) -> tuple[Context, Tensor, Expr | float | None]:
        """The context with this step's weights, the first input after dropout, and the factor that dropout applied."""
        if ctx.training and (noise := self.weight_noise):
            params, roles = ctx.params, ("weight", "bias") if noise.apply_to_biases else ("weight",)
            specs = self.param_specs(*(given.shape[1:] for given in (x, *others)))
            keys = [spec.key for spec in specs if spec.role in roles]
            noisy = {key: ctx.ops.compute(with_slope(noise.disturb(ctx, params[key]), params[key], 1)) for key in keys}
            ctx = replace(ctx, params={**params, **noisy})
        if not (ctx.training and isinstance(self.dropout, InputNoise)):
            return ctx, x, None
        factor, shift = self.dropout.draw(ctx, x)
        return ctx, ctx.ops.compute(x * factor if shift is None else x * factor + shift), factor


@dataclass(frozen=True)
class Wrapper(Layer):
    """A layer around another, which keeps the parameters and settings. `forward` calls `self.layer.apply`."""

    layer: Layer = field(kw_only=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.layer, Layer):
            raise ConfigurationError(f"{type(self).__name__} wraps a layer, but got {self.layer!r}.")

    @property
    def core(self) -> Layer:
        return self.layer.core

    def with_core(self, **changes: Any) -> Self:
        return replace(self, layer=self.layer.with_core(**changes))

    def inherit(self, defaults: LayerSettings) -> Self:
        inner = self.layer.inherit(LayerSettings.inherit(self, defaults))
        unset: dict[str, Any] = {setting.name: None for setting in fields(LayerSettings)}
        return replace(self, layer=inner, name=self.name or inner.name, **unset)

    @property
    def n_inputs(self) -> int | None:  # type: ignore[override]
        return self.layer.n_inputs

    def default_preprocessor(self, shape: Shape) -> Vertex | None:
        return self.layer.preprocessor or self.layer.default_preprocessor(shape)

    def output_shape(self, *shapes: Any, **_: Any) -> Shape:
        return self.layer.output_shape(*shapes)

    def param_specs(self, *shapes: Any, **_: Any) -> Sequence[ParamSpec]:
        return self.layer.param_specs(*shapes)


class Pretrainable(Layer):
    """A layer that `pretrain` can train alone, without labels."""

    def pretrain(self, ctx: Context, x: Tensor) -> None:
        """Add the summed loss to `ctx.step.loss`."""
        raise NotImplementedError


_KINDS = {1: "features (F,)", 2: "sequences (F, T)", 3: "images (C, H, W)", 4: "volumes (C, D, H, W)"}


def require_rank(shape: Shape, *ranks: int, advice: str = "") -> None:
    """Check the kind of an input: rank 1 for features, 2 for sequences, 3 for images, 4 for volumes."""
    if len(shape) not in ranks or shape[0] is None:
        wanted = " or ".join(_KINDS[rank] for rank in ranks)
        raise ShapeError(f"It takes {wanted}, but its input has shape {shape}. {advice}".strip())

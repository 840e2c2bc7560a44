"""Wrappers that change what training means for one layer, and leave its formula alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from flatgrad.core.checks import normalize_fields
from flatgrad.core.params import ParamSpec
from flatgrad.core.tensor import Tensor
from flatgrad.layers.base import Flow, Shape, Vertex, Wrapper
from flatgrad.layers.context import Context
from flatgrad.layers.frozen import Frozen


@dataclass(frozen=True)
class FixedMode(Wrapper):
    """Runs a layer always as in training, or always as at inference. Its parameters train either way.

    `FixedMode(Dropout(0.1), True)` is Monte Carlo dropout: every call of `predict` has other noise.
    """

    training: bool

    def forward(self, ctx: Context, *inputs: Tensor) -> Flow:
        return self.layer.apply(replace(ctx, training=self.training), *inputs)


def fixed_mode(vertex: Vertex) -> bool | None:
    """The mode that a vertex always runs in, if it has one."""
    if isinstance(vertex, FixedMode):
        return vertex.training
    return fixed_mode(vertex.layer) if isinstance(vertex, Wrapper) else None


@dataclass(frozen=True)
class FrozenParams(Frozen):
    """Keeps the parameters named in `keys`, by default all, as they are. Unlike in `Frozen`, dropout goes on."""

    keys: Sequence[str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keys is not None:
            normalize_fields(self, keys=tuple(self.keys))

    def param_specs(self, *shapes: Shape) -> Sequence[ParamSpec]:
        specs = self.layer.param_specs(*shapes)
        return [replace(spec, frozen=True) if self.keys is None or spec.key in self.keys else spec for spec in specs]

    def forward(self, ctx: Context, *inputs: Tensor) -> Flow:
        return self.layer.apply(ctx, *inputs)

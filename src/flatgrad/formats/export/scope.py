"""What a layer is handed while it is exported: a context in which its own `forward` runs on a builder's values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flatgrad.core.expr import Expr
from flatgrad.errors import UnsupportedError
from flatgrad.formats.export.builder import Builder
from flatgrad.formats.export.native import ACTIVATIONS, LAYERS
from flatgrad.formats.export.values import Dimension, ExportedArray
from flatgrad.functions.activations import Activation, as_activation
from flatgrad.layers.context import Context
from flatgrad.layers.flow import Flow
from flatgrad.updaters.schedules import Schedule, Scheduled


@dataclass
class ExportPass:
    """What all layers of one pass share: the counterpart of `Step`. Schedules stand at the network's counters."""

    ops: Builder
    batch_size: Dimension
    input_masks: Mapping[str, ExportedArray | None]
    counters: tuple[int, int]
    carried: None = None
    memory: None = None
    sparse: tuple[()] = ()

    @property
    def values(self) -> ExportPass:
        return self

    def scheduled(self, setting: Scheduled) -> float:
        return float(setting.value_at(*self.counters)) if isinstance(setting, Schedule) else setting

    def forbid(self, violation: Expr, error: type[Exception], message: str) -> None:
        self.ops.forbid(violation, message)


class Scope(Context):
    """A `Context` whose step is an `ExportPass`, and whose tensors are values."""

    @property
    def ops(self) -> Any:
        return self.step.ops

    def uniform(self, like: Expr, shape: Sequence[int] | None = None) -> Any:
        return self.ops.op("RandomUniformLike", like if shape is None else self.ops.zeros(*shape))

    def normal(self, like: Expr) -> Any:
        return self.ops.op("RandomNormalLike", like)

    def activate(self, activation: Activation | str, z: Expr) -> Any:
        function = as_activation(activation)
        native = ACTIVATIONS[type(function)](function, self.ops, z) if type(function) in ACTIVATIONS else None
        return function.apply(self.ops, z, self.uniform if self.training else None)[0] if native is None else native

    def move(self, key: str, change: Expr, output: Any) -> None:
        self.ops.op("Assign", self.params[key], self.params[key] + change)

    def follow(self, forward: Callable[..., Expr], vertex: Any, inputs: Sequence[Any]) -> Flow:
        try:
            native = LAYERS[forward](vertex, self, *inputs) if forward in LAYERS else None
            flow = self.as_flow(forward(vertex, self, *inputs) if native is None else native, inputs[0])
            return Flow(flow.value, mask=flow.mask)
        except (AttributeError, TypeError) as error:
            raise UnsupportedError(
                "It cannot be exported: only a forward pass that writes into no buffer, with `out`, `assign` or "
                f"`loop`, can be followed. This one failed with: {error}"
            ) from error

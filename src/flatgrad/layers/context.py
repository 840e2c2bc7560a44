"""What a layer is handed while its forward pass is recorded."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from flatgrad.core.expr import Expr, as_expr, log, maximum, sin, sqrt
from flatgrad.core.ops import Ops
from flatgrad.core.program import Backend
from flatgrad.core.step import Step
from flatgrad.core.tensor import Tensor
from flatgrad.core.window import known
from flatgrad.errors import ConfigurationError, ShapeError
from flatgrad.functions.activations import Activation, as_activation
from flatgrad.functions.losses import Loss, Outputs
from flatgrad.layers.flow import Flow, with_custom_vjp


class Target(NamedTuple):
    """An output layer's labels, and the factors of their terms, shaped to broadcast against them."""

    labels: Tensor
    mask: Tensor | None
    sample_weight: Tensor | None
    are_classes: bool = False
    dl4j_masks: bool = False


class Masking(Flag):
    """How the masks of a `Context` differ from those that come along the graph's edges."""

    USUAL = 0
    ENFORCED = auto()
    """They count even for DL4J's LSTMs, which ignore the graph's."""
    KEEPS_OUTPUTS = auto()
    """Masked steps give what they do in Keras, and not 0."""


class CarriedState:
    """Recurrent state that outlives a run: between calls of `rnn_time_step`, or segments of a long sequence.

    Attributes:
        is_stream: For `rnn_time_step`, where windows and pooling over time remember earlier steps too.
    """

    def __init__(self, backend: Backend, *, is_stream: bool = False) -> None:
        self.backend, self.is_stream = backend, is_stream
        self.tensors: dict[tuple[str, str], Tensor] = {}

    def tensor(self, layer: str, slot: str, shape: Sequence[int]) -> Tensor:
        if (layer, slot) not in self.tensors:
            zeros = self.backend.vector(np.zeros(math.prod(shape), self.backend.dtype))
            self.tensors[layer, slot] = Tensor.of(zeros).reshape(*map(int, shape))
        if (held := self.tensors[layer, slot]).shape != tuple(shape):
            raise ShapeError(f"Its state {slot!r} must have shape {tuple(shape)}, but the stored one has {held.shape}.")
        return held

    def reset(self) -> None:
        for tensor in self.tensors.values():
            tensor.storage.array[...] = 0


class NetworkStep(Step):
    """What all layers of one program share.

    Attributes:
        batch_size: The number of examples in the network's input.
        memory: Where stateful layers keep their state from batch to batch.
        inputs, input_masks: The network's inputs and their masks by name.
        sparse: For a tensor that only stands in for sparse features, each row's columns and their values.
        loss: The sum of all loss terms so far; output layers add to it.
    """

    def __init__(self, ops: Ops, batch_size: int, carried: CarriedState | None = None) -> None:
        super().__init__(ops)
        self.batch_size = batch_size
        self.carried = carried
        self.memory: CarriedState | None = None
        self.inputs: dict[str, Tensor] = {}
        self.input_masks: dict[str, Tensor | None] = {}
        self.sparse: dict[Expr, tuple[Tensor, Tensor]] = {}
        self.loss = ops.assign(ops.empty((1,)), 0)


@dataclass(frozen=True)
class Context:
    """One layer's view of a step.

    Attributes:
        params: Views by key.
        grads: Where a backward pass by hand writes the gradient of each.
        masks: One per input: None, or a tensor with axis 1 of size 1, such as `(N, 1, T)`.
        target: The labels, for an output layer in a pass that has them. In pretraining, the input before dropout.
    """

    step: NetworkStep
    name: str
    training: bool
    params: Mapping[str, Tensor] = field(default_factory=dict)
    grads: Mapping[str, Tensor] = field(default_factory=dict)
    masks: tuple[Tensor | None, ...] = (None,)
    target: Target | None = None
    masking: Masking = Masking.USUAL

    @property
    def ops(self) -> Ops:
        return self.step.ops

    @property
    def mask(self) -> Tensor | None:
        return self.masks[0]

    def mask_for(self, x: Tensor) -> Tensor | None:
        """The first mask, shaped to broadcast against `x`."""
        return None if self.mask is None else fit_mask(self.mask, x.shape)

    def with_mask(self, mask: Tensor | None) -> Self:
        return replace(self, masks=(mask,))

    @property
    def shows_masked(self) -> bool:
        return Masking.KEEPS_OUTPUTS in self.masking

    def with_masking(self, masking: Masking) -> Self:
        return replace(self, masking=self.masking | masking)

    def activate(self, activation: Activation | str, z: Expr) -> Tensor:
        """An activation function of `(N, C, ...)` values."""
        return self._outputs(as_activation(activation), z).a

    def judge(self, z: Expr, activation: Activation | str, loss: Loss, labels: Tensor, weight: Expr | None) -> Tensor:
        """`activate`, and add the result's loss to the step's. `weight` is a factor on the terms."""
        outputs, start = self._outputs(as_activation(activation), z), len(self.ops.tape)
        if self.target and labels is self.target.labels:
            outputs = outputs._replace(are_classes=self.target.are_classes, dl4j_masks=self.target.dl4j_masks)
        terms, delta = loss.apply(self.ops, outputs, labels, weight)
        self.ops.custom_vjp(start, [self.ops.add_to(self.step.loss, terms)], [z], lambda d_loss: [d_loss * delta])
        return outputs.a

    def move(self, key: str, change: Expr, output: Tensor) -> None:
        """Add to a `self_updating` parameter, such as a running mean, in each step whose gradient reaches `output`."""
        self.ops.custom_vjp(len(self.ops.tape), [output], [self.params[key]], lambda dy: [-change])

    def _outputs(self, activation: Activation, z: Expr) -> Outputs:
        ops, start = self.ops, len(self.ops.tape)
        a, pullback = activation.apply(ops, z := as_expr(z), self.uniform if self.training else None)
        if a is not z:
            ops.custom_vjp(start, [a], [z], lambda da: [pullback(da)])
        return Outputs(a, activation, pullback, forbid=self.step.forbid)

    def follow(self, forward: Callable[..., Expr], vertex: Any, inputs: Sequence[Tensor]) -> Flow:
        """Record a vertex's `forward`, and any gradient by hand that it gives. `Vertex.apply` does this."""
        start = len(self.ops.tape)
        flow = self.as_flow(forward(vertex, self, *inputs), inputs[0])
        if flow.backward is None:
            return flow
        specs = vertex.param_specs(*(x.shape[1:] for x in inputs)) if self.params else ()
        trained = [s.key for s in specs if s.key in self.grads and not (s.self_updating or s.pretrain_only or s.frozen)]
        y = with_custom_vjp(
            self.ops,
            start,
            flow.value,
            flow.backward,
            inputs=inputs,
            params=self.params,
            grads=self.grads,
            trained=trained,
            loss=self.step.loss,
        )
        return Flow(y, mask=flow.mask)

    def as_flow(self, result: object, x: Tensor) -> Flow:
        """What a pass on `x` returned, with its value computed and its mask decided."""
        if not isinstance(result, Expr):
            raise ConfigurationError(f"Its forward must return a tensor, a formula or a Flow, but gave {result!r:.60}.")
        flow = result if isinstance(result, Flow) else Flow(result)
        y, mask = self.ops.compute(flow.value), flow.mask
        if mask is ...:
            same_rows, same_places = (known(y.shape)[part] == known(x.shape)[part] for part in (0, slice(2, None)))
            mask = None if not same_rows else any_mask(self) if same_places else example_mask(any_mask(self))
        return Flow(y, flow.backward, mask)

    def carried(self, slot: str, shape: Sequence[int]) -> Tensor | None:
        """Where this layer keeps a recurrent state between runs, or None if sequences start from zero."""
        return None if self.step.carried is None else self.step.carried.tensor(self.name, slot, shape)

    def streams(self, x: Tensor) -> bool:
        """Whether `x` is the next part of the sequences that `rnn_time_step` is being given."""
        carried = self.step.carried
        return carried is not None and carried.is_stream and x.ndim == 3 and x.shape[0] == self.step.batch_size

    def kept(self, slot: str, shape: Sequence[int]) -> Tensor:
        """`carried`, where there is known to be a stream. It starts as zeros."""
        assert self.step.carried is not None
        return self.step.carried.tensor(self.name, slot, shape)

    def with_history(self, x: Expr, steps: int, slot: str = "history") -> Tensor:
        """A part of a stream behind the `steps` that came before it, which at its start are zeros."""
        x = self.ops.compute(x)
        if not steps:
            return x
        history = self.kept(slot, (*x.shape[:2], steps))
        joined = self.ops.concat([history, x], 2)
        self.ops.assign(history, joined[:, :, -steps:])
        return joined

    def uniform(self, like: Expr, shape: Sequence[int] | None = None) -> Tensor:
        """Draws from (0, 1), new in every iteration, laid out as `like` and by default in its shape."""
        return self.ops.random(self.ops.empty_like(like, shape), self.step.values.random_key(), next(self.step.salts))

    def normal(self, like: Expr) -> Tensor:
        """Standard normal draws, by the Box-Muller method."""
        sine = sin(math.pi * (self.uniform(like) - 0.5))
        return self.ops.compute(sqrt(-2 * log(self.uniform(like))) * sine)


def fit_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`mask` with the rank of `shape`, which it must broadcast to."""
    while mask.ndim > len(shape) and mask.shape[-1] == 1:
        mask = mask[..., 0]
    mask = mask.with_rank(len(shape))
    if mask.ndim != len(shape) or any(
        m and n and m not in (1, n) for m, n in zip(known(mask.shape), known(shape), strict=True)
    ):
        raise ShapeError(
            f"A mask of shape {mask.shape} does not fit values of shape {shape}. Give one entry per example or step."
        )
    return mask


def example_mask(mask: Tensor | None) -> Tensor | None:
    """`mask` as `(N, 1)` if it has one entry per example. No other mask outlives a change of the examples' shape."""
    return mask.reshape(mask.shape[0], 1) if mask is not None and all(n == 1 for n in mask.shape[1:]) else None


def any_mask(ctx: Context) -> Tensor | None:
    """A position counts if it does in any input; an input without a mask counts everywhere."""
    masks = [mask for mask in ctx.masks if mask is not None]
    if len(masks) < len(ctx.masks):
        return None
    ndim = max(mask.ndim for mask in masks)
    aligned: list[Expr] = [mask.with_rank(ndim) for mask in masks]
    return ctx.ops.compute(reduce(maximum, aligned))


def count(ops: Ops, mask: Tensor | None, shape: Sequence[int], axes: Sequence[int]) -> Expr:
    """How many positions count along some axes of an array of `shape`."""
    sizes = [shape[axis] for axis in axes]
    if mask is None and None not in known(tuple(sizes)):
        return as_expr(math.prod(sizes))
    present = ops.constant(1).with_rank(len(shape)) if mask is None else mask
    return ops.sum(present.broadcast_to([shape[i] if i in axes else n for i, n in enumerate(present.shape)]), axes)


def masked(value: Expr, mask: Expr | None) -> Expr:
    return value if mask is None else value * mask

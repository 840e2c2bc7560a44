"""One call of a Keras layer while it is converted, and the ways to lay its tensors out."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from flatgrad.core.limits import Limits
from flatgrad.errors import FormatError, UnsupportedError
from flatgrad.formats.dl4j.absent import lacking
from flatgrad.formats.dl4j.schema import Json, get
from flatgrad.formats.importing.graph_builder import GraphBuilder, SymbolicTensor, channels_first, channels_last
from flatgrad.formats.keras.keys import check_settings
from flatgrad.formats.keras.objects import keras_object
from flatgrad.formats.keras.specs import Spec
from flatgrad.functions import activations
from flatgrad.functions.activations import Activation
from flatgrad.layers.base import Vertex
from flatgrad.layers.dense import ActivationLayer, Dropout
from flatgrad.layers.vertices.basic import Reshape
from flatgrad.layers.vertices.tensors import Differs, Parameter

_SAME = ("linear", "relu", "relu6", "sigmoid", "tanh", "softmax", "log_softmax", "softplus", "softsign", "elu", "selu")
_ACTIVATIONS: dict[str, Any] = {
    **{name: name for name in (*_SAME, "silu", "swish", "mish", "hard_tanh")},
    **{name: activations.Formula(name) for name in activations.FORMULAS},
    "gelu": "gelu_exact",
    "leaky_relu": activations.LeakyReLU(0.2),
    "celu": "elu",
    "exponential": activations.Formula("exp"),
    "hard_silu": "hard_swish",
}


class Seen(NamedTuple):
    """A tensor of the model and its mask, which is a tensor too: `(1, T)` for a sequence."""

    tensor: SymbolicTensor
    mask: SymbolicTensor | None = None


@dataclass
class Import:
    """What all layers of one file share.

    Attributes:
        training: What `compile` was given.
        release: The first two numbers of the `version`, as far as they are known.
        scalars, integers: The inputs that have one number per example and no axis for it, and those of whole numbers.
        batch_size: That of the inputs, if it is fixed.
        frozen, stepped: The layers that do not train, and those directly inside `TimeDistributed`.
        calls: By the name of a vertex, the layer that it stands for and the `training` of that call.
    """

    builder: GraphBuilder
    custom: Mapping[str, Any]
    limits: Limits
    training: Json
    version: str
    release: tuple[int, ...]
    is_theano: bool
    is_last: bool
    scalars: set[str]
    integers: set[str]
    batch_size: int | None
    frozen: set[Spec]
    stepped: set[Spec]
    calls: dict[str, tuple[Spec, bool | None]] = field(default_factory=dict)

    @property
    def major(self) -> int:
        return self.release[0]

    @property
    def zeroes_masked_softmax(self) -> bool:
        """Whether a softmax of which all is masked gives zeros, and not equal shares."""
        return self.release >= (3, 10)


def activation_of_layer(kind: str, config: Json) -> Activation:
    if kind == "ReLU":
        slope, threshold = (get(config, key, float, 0) or None for key in ("negative_slope", "threshold"))
        return activations.ReLU(get(config, "max_value", float, None), threshold, slope)
    if kind == "LeakyReLU":
        return activations.LeakyReLU(get(config, "negative_slope", float, get(config, "alpha", float, 0.3)))
    if kind == "ELU":
        return activations.ELU(get(config, "alpha", float, 1.0))
    return activations.ThresholdedReLU(get(config, "theta", float, 1.0))


CONVERTERS: dict[str, Callable[..., Any]] = {}
"""By class. Each takes the `CallContext` and the call's arguments, and returns a tensor, a `Seen` or a list of them."""


def converts(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        CONVERTERS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@dataclass
class CallContext:
    """A layer at the place where it is called.

    Attributes:
        call: Converts another layer on some arguments, as a wrapper needs.
        mode: The call's `training`, or None for that of `fit` or `predict`.
    """

    file: Import
    spec: Spec
    call: Callable[[Spec, list[Any], Json, bool | None], list[Seen]]
    mode: bool | None

    def get(self, key: str, kind: Any, *absent: Any) -> Any:
        return get(self.spec.config, key, kind, *absent)

    def sizes(self, key: str, rank: int, *absent: Any) -> tuple[int, ...]:
        given = self.get(key, int | list[int], *absent)
        return (given,) * rank if isinstance(given, int) else tuple(given)

    def require(self, **allowed: Any) -> None:
        for key, value in allowed.items():
            if self.spec.config.get(key) not in (None, value):
                raise UnsupportedError(f"It is supported with {key}={value!r} only.")

    def weight(self, name: str, *shape: int) -> np.ndarray:
        array = self.spec.weights[name]
        if shape and array.size != np.prod(shape):
            raise FormatError(f"Its {name} has shape {array.shape}, but its settings and input call for {shape}.")
        return array.reshape(shape) if shape else array

    def bias(self, name: str = "bias") -> dict[str, np.ndarray]:
        return {"b": self.weight(name)} if name in self.spec.weights else {}

    @property
    def is_first(self) -> bool:
        return self.get("data_format", str, "") == "channels_first"

    # Adding to the network

    def add(self, vertex: Vertex, *tensors: SymbolicTensor, **more: Any) -> SymbolicTensor:
        builder, limits = self.file.builder, self.file.limits
        limits.check("vertices", "The number of vertices", len(builder.entries))
        tensor = builder.add(vertex, *tensors, **more)
        limits.check(
            "activation_size", "The size of one example", int(np.prod([n or 1 for n in tensor.shape], dtype=object))
        )
        return tensor

    def constant(self, values: np.ndarray, like: SymbolicTensor, *, learns: bool = False) -> SymbolicTensor:
        """An array that broadcasts against `like` in Keras."""
        values = values.reshape(values.shape[1:]) if values.ndim == len(like.axes) and len(values) == 1 else values
        if values.ndim >= len(like.axes):
            raise UnsupportedError(f"A constant of shape {values.shape} would broadcast along the batch.")
        values = values.reshape((1,) * (len(like.shape) - values.ndim) + values.shape)
        inner = values.transpose(np.argsort(like.axes[1:]))  # type: ignore[arg-type]
        tensor = self.add(Parameter(inner.shape), like, W=inner)
        self.file.builder.entries[tensor.name].is_frozen |= not learns
        return tensor

    def lacking(self, x: SymbolicTensor, what: str, *, in_any_mode: bool = False) -> SymbolicTensor:
        """`x` behind a layer that refuses to train, for something that we lack and that acts in training only."""
        if self.mode is not None and not in_any_mode:
            if self.mode:
                raise UnsupportedError(f"Its {what} is not supported, and with training=True it changes predictions.")
            return x
        y = self.add(Dropout(), x)
        reason = (
            f"The model predicts, but cannot train as in Keras. {self.spec.title}: Its {what} is not supported. "
            f"To train without that, use Transfer(net).remove({y.name!r}).build()."
        )
        self.file.builder.entries[y.name].vertex = Dropout(lacking("dropout", self.spec.name, reason))
        self.file.calls[y.name] = self.spec, None
        return y

    def with_mask(self, x: Seen, mask: Seen | None) -> Seen:
        """`x` under a tensor that is given as its mask, which lacks the last axis."""
        if mask is None:
            return x
        if not isinstance(mask, Seen):
            raise UnsupportedError("Its mask is supported as a tensor of the model only.")
        sizes = mask.tensor.sizes[1:] if len(x.tensor.shape) > 1 else ()
        return Seen(
            x.tensor,
            replace(self.reshaped(self.add(Differs(0), mask.tensor), (1, *sizes)), axes=channels_last(1 + len(sizes))),
        )

    def activation(self, key: str = "activation", absent: str = "linear") -> Activation:
        name, config, module = given = keras_object(self.spec.config.get(key) or absent)
        if name in self.file.custom:
            return activations.as_activation(self.file.custom[name])
        if not given.kind:
            raise UnsupportedError(f"The activation {name!r} is your own. Supply it as custom={{{name!r}: ...}}.")
        if name in ("ReLU", "LeakyReLU", "ELU"):
            check_settings(name, config)
            return activation_of_layer(name, config)
        if name == "gelu" and re.match(r"keras(\.src)?\.ops", module):  # whose default is the approximation
            return activations.ExactGELU(tanh_form=True)
        if name == "hard_sigmoid":  # Keras 3 changed its slope
            return activations.Formula("relu6_sigmoid") if self.file.major >= 3 else activations.HardSigmoid()
        if (known := _ACTIVATIONS.get(name.removesuffix("_v2"))) is None:
            raise UnsupportedError(f"The activation {name!r} is not known. Supply it as custom={{{name!r}: ...}}.")
        return activations.as_activation(known)

    def activated(self, x: SymbolicTensor, activation: Activation, axis: int = -1) -> SymbolicTensor:
        if isinstance(activation, activations.Softmax | activations.LogSoftmax):
            x = self.with_channels_at(x, axis)
        return x if activation == activations.Identity() else self.add(ActivationLayer(activation), x)

    # Layouts

    def axis(self, x: SymbolicTensor, axis: Any) -> int:
        """One of Keras's axes, counted from the front. The batch is refused."""
        if not isinstance(axis, int) or not -len(x.axes) <= axis < len(x.axes):
            raise FormatError(f"Its input has no axis {axis!r}.")
        if not axis % len(x.axes):
            raise UnsupportedError("It works along the batch, but each example must stay one row.")
        return axis % len(x.axes)

    def laid(self, x: SymbolicTensor, *, first: bool = False, rank: int | None = None) -> SymbolicTensor:
        """With Keras's last axis as the channels, or its `first`. `rank` counts the other axes of an example."""
        if rank not in (None, len(x.shape) - 1):
            raise FormatError(f"It takes {rank} spatial or time axes, but its input has shape {x.sizes}.")
        return self.like(x, (channels_first if first else channels_last)(len(x.shape)))

    def like(self, x: SymbolicTensor, axes: Any) -> SymbolicTensor:
        return self.file.builder.arranged(x, axes, "Its axes cannot be reordered.")

    def with_channels_at(self, x: SymbolicTensor, axis: int) -> SymbolicTensor:
        position, others = self.axis(x, axis), iter(range(2, len(x.axes)))
        if x.axes[position] == 1:
            return x
        return self.like(x, (0, *(1 if i == position else next(others) for i in range(1, len(x.axes)))))

    def reshaped(self, x: SymbolicTensor, sizes: Any) -> SymbolicTensor:
        """Row-major, as Keras sees it. One size may be -1 or None."""
        sizes = tuple(None if size == -1 else size for size in sizes) or (1,)
        if None in sizes and None not in x.shape:
            sizes = Reshape(tuple(size or -1 for size in sizes)).output_shape(x.shape)
        return x if sizes == x.sizes[1:] else self.file.builder.reshaped(x, sizes)

    def permuted(self, x: SymbolicTensor, order: Any) -> SymbolicTensor:
        if sorted(order) != list(range(len(x.axes))) or order[0]:
            raise UnsupportedError(f"The order {order} must keep the batch first, and list each axis of {x.sizes}.")
        return replace(x, axes=tuple(x.axes[axis] for axis in order))

"""The walk through a whole network."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from flatgrad.core.expr import Expr, where
from flatgrad.core.window import known
from flatgrad.errors import ConfigurationError
from flatgrad.formats.export.builder import Builder
from flatgrad.formats.export.scope import ExportPass, Scope
from flatgrad.formats.export.values import ExportedArray
from flatgrad.graph.structure import TiedParameter, blaming
from flatgrad.graph.walking import enter, tied_params
from flatgrad.layers.base import Vertex
from flatgrad.layers.context import masked
from flatgrad.layers.embedding import Embedding
from flatgrad.layers.output import core_of
from flatgrad.network.network import Network
from flatgrad.runtime.normalizing import Affine, input_maps, output_maps


class Result(NamedTuple):
    """An input, and the mask that goes with it."""

    value: ExportedArray
    mask: ExportedArray | None


class _Place(NamedTuple):
    vertex: Vertex
    preprocessor: Vertex | None
    inputs: tuple[str, ...]
    ties: tuple[TiedParameter, ...] = ()


def _picklable(tie: TiedParameter) -> TiedParameter:
    """Without the closure that drew the parameter's starting values."""
    return tie._replace(param=replace(tie.param, spec=replace(tie.param.spec, initial=0.0)))


WeightSource = Callable[[str], tuple[Mapping[str, ExportedArray], bool]]
"""From a vertex's name to its parameters, and whether it runs as in training."""


class Blueprint:
    """A network's structure, without its vectors. Inputs and outputs are in the network's axis order.

    Attributes:
        normalizes: Whether it scales its inputs and restores its outputs, with the rounding of `dtype`.
    """

    normalizes = False  # these defaults serve pickles of earlier releases
    input_maps: Mapping[str, Affine] = {}
    output_maps: Mapping[str, Affine] = {}

    def __init__(self, net: Network, normalize: bool | None = None, dtype: DTypeLike | None = None) -> None:
        if not isinstance(net, Network):
            raise ConfigurationError(f"Only a flatgrad network can be exported, but this is a {type(net).__name__}.")
        self.inputs = {name: net.shape_of(name) for name in net.graph.inputs}
        self.outputs, self.channels_last = net.graph.outputs, net.channels_last
        self.places = {
            name: _Place(n.vertex, n.preprocessor, n.inputs, tuple(map(_picklable, n.ties)))
            for name, n in net.graph.nodes.items()
        }
        self.reads_padding = net.graph.reads_padding
        self.counters = (net.iteration, net.epoch)
        if net.preprocessing.should_normalize(normalize):
            validator, dtype, self.normalizes = net.engine.validator, dtype or net.dtype, True
            self.input_maps, self.output_maps = input_maps(validator, dtype), output_maps(validator, dtype)

    def feeds_embedding(self, name: str) -> bool:
        return any(
            place.inputs[0] == name and isinstance(core_of(place.vertex), Embedding) for place in self.places.values()
        )

    def inward(self, x: ExportedArray) -> ExportedArray:
        return x.moveaxis(-1, 1) if self.channels_last else x

    def outward(self, x: ExportedArray) -> ExportedArray:
        return x.moveaxis(1, -1) if self.channels_last else x

    def enter(self, ops: Builder, x: ExportedArray, mask: ExportedArray | None) -> Result:
        """An input and its mask with the channels first. A mask without channels gains that axis."""
        if mask is not None and all(size == 1 for size in mask.shape[1:]):
            mask = mask.with_rank(x.ndim)
        elif mask is not None:
            mask = self.inward(mask) if mask.ndim == x.ndim > 2 else mask[:, None]
        x = self.inward(x)
        fits = mask is not None and all(
            m == 1 or m == n for m, n in zip(known(mask.shape), known(x.shape), strict=False)
        )
        if mask is not None and fits and mask.ndim == x.ndim and not self.reads_padding:
            x = ops.compute(where(mask == 0, 0, x))
        return Result(x, mask)

    def forward(self, ops: Builder, inputs: Mapping[str, Result], weights: WeightSource) -> dict[str, ExportedArray]:
        """From inputs to outputs, both with the channels first."""
        values: dict[str, Any] = {name: ops.as_floats(given.value) for name, given in inputs.items()}
        indices: dict[str, Any] = {
            name: x for name, (x, _) in inputs.items() if ops.is_integer(x) and name not in self.input_maps
        }
        masks: dict[str, Any] = {name: given.mask for name, given in inputs.items()}
        step: Any = ExportPass(ops, next(iter(values.values())).shape[0], dict(masks), self.counters)
        for name, affine in self.input_maps.items():
            values[name] = ops.compute(masked(_mapped(ops, affine, values[name]), masks[name]))
        weights_of: Any = cache(weights)  # a tied parameter is exported once
        for name, place in self.places.items():
            tied, (own, training) = tied_params(place, lambda source: weights_of(source)[0]), weights_of(name)
            with blaming(name, place.vertex):
                ctx, given = enter(
                    Scope(step, name, training, params := {**own, **tied}, params), place, values, masks, indices
                )
                flow = place.vertex.apply(ctx, *given)
            values[name], masks[name] = flow.value, flow.mask
        restored = {name: ops.compute(_mapped(ops, by, values[name])) for name, by in self.output_maps.items()}
        return {name: values[name] for name in self.outputs} | restored


def _mapped(ops: Builder, affine: Affine, x: ExportedArray) -> Expr:
    origin, scale, offset = map(ops.constant, affine)
    return (x - origin) * scale + offset

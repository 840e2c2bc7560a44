"""The two ways to describe a network: as a chain of layers, or as a graph."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

from flatgrad.errors import ConfigurationError
from flatgrad.graph.structure import needs_merge
from flatgrad.layers.base import Layer, Shape, Vertex
from flatgrad.layers.vertices.combine import Merge
from flatgrad.network.network import Network
from flatgrad.network.updaters import ComputationGraphUpdater, MultiLayerUpdater


class MultiLayerNetwork(Network):
    """A chain of layers for examples of `input_shape`, whose sizes after the channels may be None.

    A reshape in the list, such as `Flatten()`, becomes the preprocessor of the next layer and has no index of its own.
    See `Network` for the options.
    """

    INPUT = "input"
    updater_class = MultiLayerUpdater

    def __init__(self, layers: Iterable[Vertex], input_shape: Sequence[int | None] | int, **options: Any) -> None:
        if not isinstance(layers, Iterable):
            raise ConfigurationError(f"layers must be a list, as in [Dense(10), Output(3)], but is {layers!r:.40}.")
        chain = _with_preprocessors(layers)
        aliases = Counter(layer.name or layer.core.name for layer in chain)
        if repeated := [alias for alias, count in aliases.items() if alias is not None and count > 1]:
            raise ConfigurationError(f"Two layers are named {repeated[0]!r}. Rename one of them.")
        names = [self.INPUT, *map(str, range(len(chain)))]
        wiring = {names[i + 1]: (layer, (names[i],)) for i, layer in enumerate(chain)}
        super().__init__({self.INPUT: input_shape}, wiring, names[-1:], **options)

    @property
    def layers(self) -> list[Any]:
        """The layers, with the network's settings filled in."""
        return [node.vertex for node in self.graph.nodes.values()]

    @property
    def input_shape(self) -> Shape:
        return self.shape_of(self.INPUT)

    @property
    def output_shape(self) -> Shape:
        return self.shape_of(self.graph.outputs[0])

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {vertex.name: str(index) for index, vertex in enumerate(self.layers) if vertex.name}

    def vertex_name(self, layer: int | str) -> str:
        names, aliases = self.graph.nodes, self._aliases
        if isinstance(layer, Integral) and -len(names) <= int(layer) < len(names):
            return str(int(layer) % len(names))
        if isinstance(layer, str) and (layer in names or layer in aliases):
            return layer if layer in names else aliases[layer]
        named = f", or one of the names {list(aliases)}" if aliases else ""
        raise ConfigurationError(f"There is no layer {layer!r}. Give an index from 0 to {len(names) - 1}{named}.")


def _with_preprocessors(items: Iterable[Vertex]) -> list[Layer]:
    layers: list[Layer] = []
    pending: Vertex | None = None
    for item in items:
        if isinstance(item, Layer) and not (pending and item.preprocessor):
            layers.append(replace(item, preprocessor=pending) if pending else item)
            pending = None
        elif isinstance(item, Vertex) and not isinstance(item, Layer) and item.n_inputs == 1 and pending is None:
            pending = item
        else:
            raise ConfigurationError(
                f"Layer {len(layers)} must be a layer such as Dense(10), with at most one reshape in front of it, "
                f"but is {type(item).__name__}. For other vertices, use a ComputationGraph."
            )
    if pending:
        raise ConfigurationError(
            f"{type(pending).__name__} needs a layer after it. To end on it, use a ComputationGraph."
        )
    return layers


class ComputationGraph(Network):
    """A network of named vertices with any number of inputs and outputs. See `Network` for the options.

    Args:
        inputs: The shape of one example by input name.
        vertices: By name, a tuple of the vertex and the names of its inputs. A layer with several inputs gets them
            concatenated, through a `Merge` named "<layer>-merge".
        order: All names in flat order. By default, DL4J's topological order.
    """

    updater_class = ComputationGraphUpdater

    def __init__(
        self,
        inputs: Mapping[str, Sequence[int | None] | int],
        vertices: Mapping[str, Sequence[Any]],
        outputs: Sequence[str],
        *,
        order: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        if not (isinstance(inputs, Mapping) and isinstance(vertices, Mapping)):
            raise ConfigurationError(
                'inputs and vertices must be dicts by name, such as {"x": (20,)} and {"out": (Output(3), "x")}.'
            )
        wiring: dict[str, tuple[Vertex, tuple[str, ...]]] = {}
        for name, entry in vertices.items():
            if not (
                isinstance(entry, tuple | list) and entry and all(isinstance(text, str) for text in (name, *entry[1:]))
            ):
                raise ConfigurationError(f'Vertex {name!r} must be a tuple such as (Dense(10), "x"), but is {entry!r}.')
            vertex, sources = entry[0], tuple(entry[1:])
            if needs_merge(vertex, sources) and f"{name}-merge" not in vertices:
                wiring[f"{name}-merge"], sources = (Merge(), sources), (f"{name}-merge",)
            wiring[name] = vertex, sources
        super().__init__(inputs, wiring, [outputs] if isinstance(outputs, str) else outputs, order, **options)

    @property
    def inputs(self) -> dict[str, Shape]:
        return {name: self.shape_of(name) for name in self.graph.inputs}

    @property
    def vertices(self) -> dict[str, tuple[Any, ...]]:
        """The vertices as they were given, with the network's settings filled in."""
        return {name: (vertex, *sources) for name, (vertex, sources) in self.graph.wiring.items()}

    @property
    def outputs(self) -> list[str]:
        return list(self.graph.outputs)

    @property
    def topological_order(self) -> list[str]:
        """The inputs and vertices in flat order."""
        return list(self.graph.order)

"""Networks that DL4J can hold only with more parameters: copies of shared ones, and grouped filters among zeros.

A file then has the configuration and the vectors of such a stand-in, and `flatgrad.json` describes the real network.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flatgrad.core.params import Param
from flatgrad.formats.classes import names
from flatgrad.graph.structure import Graph, Node
from flatgrad.layers.shared import unshared
from flatgrad.layers.spatial.convolution import Convolution
from flatgrad.network.network import Network
from flatgrad.runtime.state import aligned_zeros
from flatgrad.updaters.blocks import state_ranges

SavedWiring = dict[str, tuple[Any, tuple[str, ...]]]


def _groups(node: Node) -> int:
    """A user's own class keeps its parameters as they are."""
    return node.core.groups if isinstance(node.core, Convolution) and type(node.core) in names() else 1


def stand_in_wiring(graph: Graph) -> SavedWiring | None:
    """None if DL4J can hold the graph's parameters as they are."""
    wiring: SavedWiring = {}
    for name, (vertex, sources) in graph.wiring.items():
        own = unshared(vertex)
        wiring[name] = own.with_core(groups=1) if _groups(graph.nodes[name]) > 1 else own, sources
    return None if wiring == graph.wiring else wiring


def stand_in(net: Network) -> Network:
    """A network that predicts the same and that DL4J can hold: `net` itself, if that will do."""
    if (wiring := stand_in_wiring(net.graph)) is None:
        return net
    state, twin = net.__getstate__(), object.__new__(type(net))
    shapes, _, outputs, order = state["structure"]
    blank = aligned_zeros(Graph(net.graph.inputs, wiring, outputs, order).n_params, net.dtype)
    options = state["options"] | {"params": blank, "updater_state": None, "device": "cpu", "backend": "cpu"}
    twin.__setstate__(state | {"structure": (shapes, wiring, outputs, order), "options": options})
    real = state["options"]["params"], state["options"]["updater_state"]
    for ours, theirs, places, _ in _counterparts(net, real, twin):
        theirs[:] = np.where(places < 0, 0, ours[places])
    return twin


def take_back(net: Network, twin: Network) -> None:
    """Give a network the parameters and the updater state of its stand-in."""
    real = net.to_numpy(net.params).copy(), net.to_numpy(net.updater.state).copy()
    for ours, theirs, places, is_own in _counterparts(net, real, twin):
        if is_own:
            ours[places[places >= 0]] = theirs[places >= 0]
    net.params, net.updater.state = real


def _counterparts(
    net: Network, real: tuple[np.ndarray, np.ndarray], twin: Network
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, bool]]:
    """Runs of the real vectors and of the stand-in's, the `_places` between them, and whether that is no copy."""
    ours, theirs = ({p.key: slots for p, slots in state_ranges(n.updater.blocks)} for n in (net, twin))
    for node in net.graph.nodes.values():
        sources = {param.spec.key: (param, False) for param in node.params}
        sources |= {tie.param.spec.key: tie for tie in node.ties}
        for copy in twin.graph.nodes[node.name].params:
            source, transposed = sources[copy.spec.key]
            rest = _places(node, source, transposed, copy), source.key == copy.key
            yield real[0][source.start : source.stop], twin.params[copy.start : copy.stop], *rest
            for slot in ours[source.key].keys() & theirs[copy.key].keys():
                yield real[1][ours[source.key][slot]], twin.updater.state[theirs[copy.key][slot]], *rest


def _places(node: Node, source: Param, transposed: bool, copy: Param) -> np.ndarray:
    """For each element of `copy` in flat order, where it lies in `source`, or -1 for a zero."""
    places = np.arange(source.spec.size).reshape(source.spec.shape, order=source.spec.order)
    places = places.T if transposed else places
    if places.shape == copy.spec.shape:
        return places.ravel(copy.spec.order)
    assert isinstance(node.core, Convolution)
    grouped, spread = node.core.filters(places), np.full(copy.spec.shape, -1)
    rows, columns = len(grouped) // _groups(node), grouped.shape[1]
    for group in range(_groups(node)):
        run = slice(group * rows, (group + 1) * rows)
        node.core.filters(spread)[run, group * columns : (group + 1) * columns] = grouped[run]
    return spread.ravel(copy.spec.order)

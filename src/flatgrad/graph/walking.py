"""One step of a walk through a graph, whether that records a program or exports it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

from flatgrad.core.tensor import Tensor
from flatgrad.graph.structure import TiedParameter
from flatgrad.layers.base import Vertex
from flatgrad.layers.context import Context
from flatgrad.layers.embedding import Embedding
from flatgrad.layers.output import core_of


class Wired(Protocol):
    """What a walk reads of a `Node`."""

    @property
    def vertex(self) -> Vertex: ...

    @property
    def preprocessor(self) -> Vertex | None: ...

    @property
    def inputs(self) -> tuple[str, ...]: ...

    @property
    def ties(self) -> tuple[TiedParameter, ...]: ...


def tied_params(node: Wired, params_of: Callable[[str], Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The parameters that a node takes from other vertices, given each vertex's own by key."""
    return {tie.param.spec.key: tie.seen(params_of(tie.param.layer)[tie.param.spec.key]) for tie in node.ties}


def enter(
    ctx: Context,
    node: Wired,
    values: Mapping[str, Tensor],
    masks: Mapping[str, Tensor | None],
    indices: Mapping[str, Tensor],
) -> tuple[Context, list[Tensor]]:
    """The context with the masks of a node's inputs, and those inputs, after its preprocessor.

    Args:
        indices: The `values` that also exist as integers, which is how an embedding takes them.
    """
    inputs, given = [values[source] for source in node.inputs], [masks[source] for source in node.inputs]
    if indices and isinstance(core_of(node.vertex), Embedding):
        inputs[0] = indices.get(node.inputs[0], inputs[0])
    if node.preprocessor is not None:
        flow = node.preprocessor.apply(ctx.with_mask(given[0]), inputs[0])
        inputs[0], given[0] = flow.value, flow.mask
    return replace(ctx, masks=tuple(given)), inputs

"""Lets a layer that is made of other layers hand each of them its share of the parameters."""

from collections.abc import Mapping
from dataclasses import replace

from flatgrad.layers.context import Context


def scoped(ctx: Context, keys: Mapping[str, str]) -> Context:
    """The context of an inner layer. `keys` gives the outer layer's key for each of the inner one's."""
    return replace(
        ctx,
        params={inner: ctx.params[outer] for inner, outer in keys.items()},
        grads={inner: ctx.grads[outer] for inner, outer in keys.items()},
    )

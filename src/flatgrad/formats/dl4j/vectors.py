"""The two places where a file's flat vectors are not laid out as the network's."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from flatgrad.layers.spatial.convolution import Channelwise, Conv1D
from flatgrad.network.network import Network
from flatgrad.updaters.blocks import form_blocks, state_ranges
from flatgrad.updaters.settings import ParamGroup


def in_other_layout(
    net: Network, params: np.ndarray, state: np.ndarray, *, for_file: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Both vectors with 1-D convolutions as DL4J reads them from 1.0.0-M1 on, or back."""
    old = {
        name
        for name, node in net.graph.nodes.items()
        if isinstance(node.core, Conv1D) and node.core.weight_layout == "out_in_kernel"
    }
    if old:
        params, state = params.copy(), state.copy()
    for param, slots in state_ranges(net.updater.blocks if old else ()):
        if param.layer in old and param.spec.role == "weight":
            shape = param.spec.shape[:3]
            for run in (params[param.start : param.stop], *(state[place] for place in slots.values())):
                run[:] = run.reshape(shape if for_file else shape[::-1]).T.ravel()
    return params, state


def in_other_block_order(net: Network, state: np.ndarray, *, for_file: bool) -> np.ndarray:
    """The updater state in the order of DL4J's blocks, or back. It is copied only if it changes.

    DL4J forms its blocks as if the bias of a depthwise or separable convolution came last, although it is stored first.
    That matters once the bias has a rule of its own.
    """
    groups = net.graph.groups
    listed = [_with_bias_last(group) if _has_bias_apart(net, group) else group for group in groups]
    if listed == groups:
        return state
    in_file = {param.key: slots for param, slots in state_ranges(form_blocks(listed))}
    result = np.empty_like(state)
    for param, slots in state_ranges(net.updater.blocks):
        for slot, ours in slots.items():
            source, target = (ours, in_file[param.key][slot]) if for_file else (in_file[param.key][slot], ours)
            result[target] = state[source]
    return result


def _has_bias_apart(net: Network, group: ParamGroup) -> bool:
    rules = [group.settings.rule_for(param.spec) for param in group.params]  # a user's rule need not be hashable
    return isinstance(net.graph.nodes[group.name].core, Channelwise) and any(rule != rules[0] for rule in rules)


def _with_bias_last(group: ParamGroup) -> ParamGroup:
    params = [*group.params[1:], group.params[0]]
    starts = accumulate((param.spec.size for param in params), initial=group.params[0].start)
    return group._replace(params=tuple(replace(p, start=start) for p, start in zip(params, starts, strict=False)))

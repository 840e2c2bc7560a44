"""Whether Python wants to see a tensor's gradient. A backward pass inside a program could not call it."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch.utils._python_dispatch import _disable_current_modes

from flatgrad.torch.memory import holders

_hooks, _late_hooks = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def have_hooks(tensors: Sequence[torch.Tensor]) -> bool:
    if any(map(_hooks, tensors)) or any(map(_late_hooks, tensors)):
        return True
    # A leaf's accumulator holds the leaf, and lives only while something holds it in turn.
    return sum(map(holders, tensors)) > len(tensors) and any(map(_has_hooked_accumulator, tensors))


def _has_hooked_accumulator(tensor: torch.Tensor) -> bool:
    """A node shows its hooks only through the handle of another."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        if holders(tensor) == 1 or not (tensor.is_leaf and tensor.requires_grad):
            return False
        node = torch.autograd.graph.get_gradient_edge(tensor).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return len(after.hooks_dict_ref() or ()) + len(before.hooks_dict_ref() or ()) > 2

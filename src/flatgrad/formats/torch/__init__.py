"""Networks to and from PyTorch modules."""

from collections.abc import Mapping, Sequence
from typing import Any

from flatgrad.errors import import_extra
from flatgrad.functions.losses import Loss
from flatgrad.network.network import Network

__all__ = ["copy_to_torch", "from_torch", "to_torch"]


def to_torch(net: Network, *, normalize: bool | None = None) -> Any:
    """A trainable `nn.Module` on the CPU, with a copy of the parameters, that computes what `net.predict` does.

    It starts in evaluation mode. `train()` turns on dropout, weight noise and batch statistics.

    Args:
        normalize: Build `net.normalizer` into the module, as `predict` applies it. By default, as training did.
    """
    import_extra("torch", "torch")
    from flatgrad.formats.torch.module import NetworkModule

    return NetworkModule(net, normalize).eval()


def from_torch(
    module: Any,
    input_shape: Sequence[int | None] | Mapping[str, Sequence[int | None]],
    *,
    loss: Loss | str | None = None,
    **options: Any,
) -> Network:
    """Trace a module of common layers into a network that predicts what the module does in evaluation mode.

    The network's arrays are in the module's axis order. It is a `MultiLayerNetwork` if the module is a chain.

    Args:
        input_shape: One example's shape as the module takes it, with None for open sizes. For several inputs, a dict
            of shapes in the order of the arguments of `forward`.
        loss: Of the outputs; "mcxent" and "xent" take logits too. By default, a linear layer at the end gets
            cross-entropy after softmax or sigmoid, and otherwise "mse".
        options: Those of `Network`, such as `updater`.
    """
    import_extra("torch", "torch")
    from flatgrad.formats.torch.tracing import convert

    return convert(module, input_shape, loss, options)


def copy_to_torch(net: Network, module: Any) -> None:
    """Put the weights and running statistics of a network from `from_torch` back into its module."""
    import_extra("torch", "torch")
    from flatgrad.formats.torch.copying import copy_back

    copy_back(net, module)

"""PyTorch's tensors as memory of a program. They stay where they are."""

import torch

from flatgrad.core.tensor import Storage, Tensor
from flatgrad.torch.lowering import numpy_type


def span_of(view: Tensor) -> Tensor:
    """The vector from a view's first element to its last."""
    return view.restride((view.extent.size,), (1,))


class Bindings:
    """One program's views of tensors that outlive it."""

    def __init__(self) -> None:
        self._storages: dict[tuple[int, torch.dtype], Storage] = {}

    def view(self, tensor: torch.Tensor) -> Tensor:
        memory = tensor.untyped_storage()
        if (key := (memory.data_ptr(), tensor.dtype)) not in self._storages:
            dtype, array = numpy_type(tensor.dtype), torch.empty(0, dtype=tensor.dtype).set_(memory).numpy()
            self._storages[key] = Storage(len(array), dtype, array)
        return Tensor(self._storages[key], tensor.shape, tensor.stride(), tensor.storage_offset())

"""PyTorch's tensors as memory of a program. They stay where they are."""

from typing import Any

import numpy as np
import torch

from flatgrad.core.tensor import Storage, Tensor


def numpy_type(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype).numpy().dtype


def span_of(view: Tensor) -> Tensor:
    """The vector from a view's first element to its last."""
    return view.restride((view.extent.size,), (1,))


class Bindings:
    """One program's views of tensors that outlive it.

    Attributes:
        copies: For tensors of other types than the program's: their memory, its copy, and whether the step writes it.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.copies: dict[int, list[Any]] = {}
        self._storages: dict[int, Storage] = {}

    def view(self, tensor: torch.Tensor, *, is_written: bool = False) -> Tensor:
        if tensor.dtype != self.dtype:
            source = tensor.detach().numpy()
            entry = self.copies.setdefault(id(tensor), [source, np.empty(source.shape, numpy_type(self.dtype)), False])
            entry[2] |= is_written
            tensor = torch.from_numpy(entry[1])
        memory = tensor.untyped_storage()
        if memory.data_ptr() not in self._storages:
            array = torch.empty(0, dtype=self.dtype).set_(memory).numpy()
            self._storages[memory.data_ptr()] = Storage(len(array), array.dtype, array)
        return Tensor(self._storages[memory.data_ptr()], tensor.shape, tensor.stride(), tensor.storage_offset())

    def read(self) -> None:
        for source, copy, _ in self.copies.values():
            copy[...] = source

    def write(self) -> None:
        for source, copy, is_written in self.copies.values():
            if is_written:
                source[...] = copy

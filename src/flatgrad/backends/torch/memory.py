"""The PyTorch tensors behind a program's storages."""

import warnings
from typing import NamedTuple

import numpy as np
import torch

from flatgrad.core.tensor import Storage, Tensor
from flatgrad.errors import ConfigurationError


def torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def as_tensor(array: np.ndarray | torch.Tensor) -> torch.Tensor:
    """A tensor on the memory of a NumPy array, or a tensor as it is."""
    if not isinstance(array, np.ndarray):
        return array
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # read-only arrays are feeds, which are only read
        return torch.from_numpy(array)


class View(NamedTuple):
    """PyTorch has no negative strides, so a view is its `data` with the axes in `flips` reversed."""

    data: torch.Tensor
    flips: tuple[int, ...]

    @classmethod
    def on(cls, flat: torch.Tensor, tensor: Tensor, shift: int = 0) -> "View":
        flips = tuple(axis for axis, stride in enumerate(tensor.strides) if stride < 0)
        forward = tensor.flip(*flips) if flips else tensor
        offset = flat.storage_offset() + forward.offset + shift if tensor.size else 0
        return cls(flat.as_strided(forward.shape, forward.strides, offset), flips)

    def read(self) -> torch.Tensor:
        return self.aligned(self.data)

    def aligned(self, values: torch.Tensor) -> torch.Tensor:
        """`values` of the view's rank, in the order of `data`."""
        return values.flip(self.flips) if self.flips else values


class DeviceMemory:
    """Allocates each scratch storage when it is first used. `nbytes` counts what was allocated."""

    def __init__(self, dtype: np.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.nbytes = 0
        self._flats: dict[Storage, torch.Tensor] = {}

    def allocate(self, dtype: np.dtype, *shape: int) -> torch.Tensor:
        """Floats start as NaN, so that reading before writing shows."""
        tensor = torch.full(shape, torch.nan if dtype.kind == "f" else 1, dtype=torch_type(dtype), device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def flat(self, storage: Storage) -> torch.Tensor:
        if storage not in self._flats:
            flat = self.allocate(storage.dtype, storage.size) if storage.is_scratch else as_tensor(storage.array)
            if flat.device != self.device:
                raise ConfigurationError(
                    f"A vector of {flat.nbytes / 2**20:,.0f} MiB does not fit on {self.device}. "
                    "Free memory there, or use a smaller network."
                )
            self._flats[storage] = flat
        return self._flats[storage]

    def view(self, tensor: Tensor, turn: int = 0) -> View:
        """The view as it is in round `turn` of its loop."""
        return View.on(self.flat(tensor.storage), tensor, turn * tensor.advance)

    def pointer(self, tensor: Tensor, turn: int = 0) -> torch.Tensor:
        """A tensor that starts at the view's first element."""
        return self.flat(tensor.storage)[tensor.offset + turn * tensor.advance :]

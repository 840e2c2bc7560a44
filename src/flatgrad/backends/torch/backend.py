"""Flat vectors and programs on the CPU or on a GPU."""

from collections.abc import Sequence

import numpy as np
import torch

from flatgrad.backends.torch.gpu import find_gpu
from flatgrad.backends.torch.host import HostProgram
from flatgrad.backends.torch.memory import View, as_tensor
from flatgrad.backends.torch.replay import ReplayedProgram
from flatgrad.core.program import Instruction, Program
from flatgrad.core.sizes import Symbols
from flatgrad.core.tensor import Tensor


class TorchBackend:
    """On the CPU its vectors are NumPy arrays, whose memory PyTorch shares. On a GPU they are tensors there."""

    shares_out_steps = runs_tiles = trades_products = binds_per_call = False

    def __init__(self, dtype: np.dtype, device: str) -> None:
        self.dtype, self.gpu = dtype, find_gpu(device)

    def vector(self, values: np.ndarray) -> np.ndarray | torch.Tensor:
        """Data that would take more than half of the GPU's free memory stays here, and is sent as it is needed."""
        if self.gpu is None or not self.gpu.has_room_for(values.nbytes):
            return values
        with torch.inference_mode(False):  # else the caller's mode would decide whether the vector can be written to
            return as_tensor(values).to(self.gpu.device, copy=True)

    def view(self, tensor: Tensor) -> np.ndarray | torch.Tensor:
        array = tensor.storage.array
        if not isinstance(array, np.ndarray):
            return View.on(array, tensor).data
        strides = [stride * array.itemsize for stride in tensor.strides]
        return np.lib.stride_tricks.as_strided(array[tensor.offset :], tensor.shape, strides)

    def to_numpy(self, array: np.ndarray | torch.Tensor) -> np.ndarray:
        return np.asarray(array.numpy(force=True) if isinstance(array, torch.Tensor) else array)

    def compile(
        self, instructions: Sequence[Instruction], *, independent: bool = False, symbols: Symbols | None = None
    ) -> Program:
        if self.gpu is None:
            return HostProgram(instructions, self.dtype)
        return ReplayedProgram(instructions, self.dtype, self.gpu)

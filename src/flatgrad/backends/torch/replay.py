"""Programs on a GPU. A step touches fixed addresses only, so it is captured once and replayed without the host."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from flatgrad.backends.torch.gating import Gate
from flatgrad.backends.torch.gpu import Gpu
from flatgrad.backends.torch.kernels import Kernels, TorchKernel
from flatgrad.backends.torch.lowering import lower
from flatgrad.backends.torch.memory import DeviceMemory, as_tensor
from flatgrad.core.program import Feed, Instruction, Load, Program, Store
from flatgrad.core.tensor import Tensor

MAX_STEPS = 256
MAX_STAGED_BYTES = 32 << 20


class ReplayedProgram(Program):
    """Runs in bursts of up to `MAX_STEPS` steps. The host waits for the device only between bursts.

    Each port has a staging buffer with one slot per step of a burst, which a counter on the device points into.
    """

    steps_at_once = 1

    @torch.inference_mode()
    def __init__(self, instructions: Sequence[Instruction], dtype: np.dtype, gpu: Gpu) -> None:
        self._gpu, memory = gpu, DeviceMemory(dtype, gpu.device)
        self._loads = {load.port: load.out.shape for load in instructions if isinstance(load, Load)}
        stores = {place: store for place, store in enumerate(instructions) if isinstance(store, Store)}
        self._store_places = {store.port: place for place, store in stores.items()}
        ports = {load.port: load.out for load in instructions if isinstance(load, Load)}
        ports |= {store.port: store.value for store in stores.values()}
        step_bytes = sum(view.size * view.dtype.itemsize for view in ports.values())
        self._burst = min(MAX_STEPS, max(1, MAX_STAGED_BYTES // max(step_bytes, 1)))
        self._staged = {port: memory.allocate(view.dtype, self._burst, *view.shape) for port, view in ports.items()}
        self._slot = torch.zeros(1, dtype=torch.int64, device=gpu.device)
        self._status = memory.allocate(dtype, 2)

        make_kernels = Kernels
        if gpu.has_triton:
            from flatgrad.backends.torch.fused import FusedKernels

            make_kernels = FusedKernels
        lowered = lower(Gate(Tensor.of(self._status)).rewrite(instructions))
        self._kernels = list(make_kernels(memory, partial(self._transfer, memory)).unrolled(lowered))
        self._kernels.append(partial(self._slot.add_, 1))
        self._has_run = False
        self._replay: Callable[[], None] | None = None
        self.nbytes = memory.nbytes

    def _transfer(self, memory: DeviceMemory, instruction: Load | Store, turn: int) -> TorchKernel:
        staged = self._staged[instruction.port]
        if isinstance(instruction, Load):
            return partial(torch.index_select, staged, 0, self._slot, out=memory.view(instruction.out).data[None])
        return partial(staged.index_copy_, 0, self._slot, memory.view(instruction.value).data[None])

    @torch.inference_mode()
    def run(self, steps: int = 1, feeds: Mapping[str, Feed] = {}) -> int:
        with self._gpu.selected():
            for first in range(0, steps, self._burst):
                count = min(self._burst, steps - first)
                self._stage(feeds, first, count)
                self._slot.zero_()
                self._status.zero_()
                for _ in range(count):
                    self._step()
                stopped_at, done = map(int, self._status.tolist())
                for port, place in self._store_places.items():
                    # The step that stopped made the stores in front of its `Stop`.
                    self._deliver(self._staged[port][: done + (place < stopped_at)], feeds[port], first)
                if stopped_at:
                    return first + done
        return steps

    def _step(self) -> None:
        if self._replay is not None:
            self._replay()
        elif self._has_run:
            self._replay = self._gpu.capture(self._launch)
        else:  # a batch shape that comes only once is not worth a capture
            self._launch()
            self._has_run = True

    @torch.inference_mode()
    def _launch(self) -> None:
        for kernel in self._kernels:
            kernel()

    def _stage(self, feeds: Mapping[str, Feed], first: int, count: int) -> None:
        """Gather the rows of a burst where they lie: on the device or, if they did not fit there, on the host."""
        for port, (batch_size, *_) in self._loads.items():
            rows, order = as_tensor(feeds[port].rows), feeds[port].order
            span = slice(first * batch_size, (first + count) * batch_size)
            chosen = rows[span] if order is None else rows[torch.tensor(order[span], device=rows.device)]
            staged = self._staged[port][:count]
            staged.copy_(chosen.reshape(staged.shape))

    @staticmethod
    def _deliver(results: torch.Tensor, feed: Feed, first: int) -> None:
        steps, batch_size = results.shape[:2]
        rows = as_tensor(feed.rows)[first * batch_size : (first + steps) * batch_size]
        rows.copy_(results.reshape(rows.shape))

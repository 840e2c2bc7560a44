"""Formulas as Triton kernels: each `Map`, and so each block of the update, is one pass over the GPU's memory."""

import hashlib
import linecache
from functools import lru_cache, partial

import triton
import triton.language as tl

from flatgrad.backends.torch.kernels import KernelByRound, Kernels, TorchKernel
from flatgrad.backends.torch.triton_source import Launch, map_launches, random_launch
from flatgrad.core.program import Map, Random


@lru_cache(maxsize=4096)
def jit(source: str) -> triton.JITFunction:
    """The function `kernel` of generated source. Triton reads source through `inspect`, hence the line cache."""
    filename = f"<flatgrad kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": __name__, "tl": tl}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace["kernel"])


class FusedKernels(Kernels):
    def map(self, instruction: Map) -> KernelByRound:
        launches = map_launches(instruction, self.memory.dtype)
        return super().map(instruction) if launches is None else partial(self._bind, launches)

    def random(self, instruction: Random) -> KernelByRound:
        return partial(self._bind, [random_launch(instruction)])

    def _bind(self, launches: list[Launch], turn: int) -> TorchKernel:
        calls: list[TorchKernel] = [
            partial(jit(source)[grid], *(self.memory.pointer(view, turn) for view in views))
            for source, grid, views in launches
        ]
        return lambda: [call() for call in calls]

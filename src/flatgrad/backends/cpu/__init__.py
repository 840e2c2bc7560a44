"""The CPU backend: programs become tables of calls to generated SIMD kernels, which native threads walk."""

from flatgrad.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]

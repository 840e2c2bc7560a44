"""Backends run programs. They know instructions, never layers."""

import warnings
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.core.checks import check_count
from flatgrad.core.program import Backend
from flatgrad.errors import ConfigurationError, FlatgradWarning, import_extra, look_up


def make_backend(
    dtype: DTypeLike,
    threads: int | None = None,
    device: str = "cpu",
    backend: str | None = None,
    precision: str | None = None,
) -> Backend:
    """The backend for a network's options. Each is imported when it is first used."""
    try:
        float_type = np.dtype(dtype)
    except TypeError:
        float_type = np.dtype(object)
    if float_type not in (np.float32, np.float64):
        raise ConfigurationError(f"dtype must be float32 or float64, but is {dtype!r}.")
    threads = None if threads is None else check_count("threads", threads)
    rounds = precision is not None and look_up(
        "precision", precision, {"float32": False, "bfloat16": True, "mixed": True}
    )
    if rounds and float_type != np.float32:
        raise ConfigurationError(f'precision="{precision}" keeps its numbers in float32, but dtype is {float_type}.')
    if backend in (None, "cpu") and device == "cpu":
        from flatgrad.backends.cpu import CpuBackend
        from flatgrad.backends.cpu.host import bfloat16_rounding, fastest_rounding

        rounding = fastest_rounding() if precision == "mixed" else bfloat16_rounding() if rounds else None
        if precision == "bfloat16" and not rounding:
            _announce_float32("This processor has no AVX-512 bfloat16 products")
        return CpuBackend(float_type, threads, rounding)
    if backend not in (None, "torch"):
        raise ConfigurationError(
            f'backend must be "torch", or "cpu" on device "cpu", but is {backend!r} on {device!r}.'
        )
    import_extra("torch", "torch")
    from flatgrad.backends.torch import TorchBackend

    if precision == "bfloat16":
        _announce_float32("The torch backend does not round to bfloat16")
    return TorchBackend(float_type, device)


@cache
def _announce_float32(reason: str) -> None:
    warnings.warn(f'{reason}, so precision="bfloat16" runs in float32.', FlatgradWarning, stacklevel=5)

"""What the backend needs to know about the processor."""

import os
from functools import cache
from typing import Literal, NamedTuple

import llvmlite.binding as llvm

from flatgrad.errors import look_up

CACHE_LINE = 64


class Processor(NamedTuple):
    """The target of code generation."""

    triple: str
    name: str
    features: str
    vector_bytes: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.vector_bytes == 64 else 16


@cache
def processor() -> Processor:
    """The host. FLATGRAD_VECTOR_BITS picks another vector width; wider ones than the host has are emulated."""
    features = llvm.get_host_cpu_features()
    bits = 512 if features.get("avx512f") else 256 if features.get("avx2") else 128
    if chosen := os.environ.get("FLATGRAD_VECTOR_BITS"):
        bits = look_up("FLATGRAD_VECTOR_BITS", chosen, {"128": 128, "256": 256, "512": 512})
        wider = {128: ("avx", "fma", "f16c", "vaes", "vpclmul"), 256: ("avx512", "avx10"), 512: ()}[bits]
        features.update({name: False for name in features if name.startswith(wider)})
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), bits // 8)


def bfloat16_rounding() -> Literal["native", "emulated"] | None:
    """How the host multiplies bfloat16, if it does. FLATGRAD_BFLOAT16=emulate makes any do it, slowly, for tests."""
    if chosen := os.environ.get("FLATGRAD_BFLOAT16"):
        return look_up("FLATGRAD_BFLOAT16", chosen, {"emulate": "emulated"})
    return "native" if "+avx512bf16" in processor().features.split(",") else None


def fastest_rounding() -> Literal["native", "scaled"] | None:
    """The host's fastest 16-bit products. Scaled integers have run with 256-bit vectors only, so others go without."""
    features = processor().features.split(",")
    if "+avx512bf16" in features:
        return "native"
    return "scaled" if "+avx2" in features and processor().vector_bytes == 32 else None

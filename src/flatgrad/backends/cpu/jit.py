"""Compiles kernels on first use, and keeps their machine code in memory and on disk."""

import ctypes
import hashlib
import mmap
import os
import sys
import threading
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from flatgrad.backends.cpu import kernel_cache
from flatgrad.backends.cpu.emitter import Emitter
from flatgrad.backends.cpu.host import Processor, processor
from flatgrad.errors import UnsupportedError

Generator = Callable[..., None]
"""Writes one kernel's body, given an `Emitter` and the options that the kernel is specialized on."""

compilations = 0
"""How many kernels this process had to compile."""

_CORE_SOURCES = ("dtypes.py", "program.py")
"""What kernels import from `core/`. The planners only choose options, which are part of the key."""

_addresses: dict[Hashable, int] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(generator: Generator, dtype: np.dtype, *options: Hashable) -> int:
    """The address of `int64 kernel(int64 *args)`. Options must have a `repr` that says all about them."""
    key = (generator, dtype, options)
    if key not in _addresses:
        with _lock:
            if key not in _addresses:
                _addresses[key] = _load(generator, dtype, options)
    return _addresses[key]


def _load(generator: Generator, dtype: np.dtype, options: tuple[Hashable, ...]) -> int:
    _require_executable_memory()
    compiler = _SOURCE_DIGEST, llvmlite.__version__, llvm.llvm_version_info, processor()
    identity = repr((compiler, generator.__module__, generator.__qualname__, dtype.name, options))
    name = f"{generator.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    code = kernel_cache.read(name)
    if code is None:
        global compilations
        compilations += 1
        code = compile_kernel(name, generator, dtype, options, processor())
        kernel_cache.write(name, code)
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name)


def _require_executable_memory() -> None:
    """LLVM does not report that it was refused, and the first call of the kernel would crash."""
    if sys.platform == "win32":
        return
    protect = ctypes.CDLL(None).mprotect
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        if protect(address, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC):
            raise UnsupportedError(
                "flatgrad compiles its kernels as it runs, but this process may not make memory executable. Allow "
                "that (MemoryDenyWriteExecute=no in systemd, execmem in SELinux), give the network or fg.load "
                'backend="torch", or serve an ONNX export.'
            )


def compile_kernel(
    name: str, generator: Generator, dtype: np.dtype, options: tuple[Hashable, ...], target: Processor
) -> bytes:
    emitter = Emitter(name, dtype, target)
    generator(emitter, *options)
    module = llvm.parse_assembly(emitter.finish())
    machine = _machine(target)
    module.data_layout = str(machine.target_data)
    # The kernels are vectorized and unrolled as they are written.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _machine(target: Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.name, target.features, reloc="default", codemodel="jitdefault", jit=True)


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(processor()))


def _source_digest() -> str:
    """Changes with any edit that could change a kernel, so that no release runs another's code."""
    here = Path(__file__).parent
    writers = [here / f"{name}.py" for name in ("emitter", "host", "jit")]
    sources = [
        *writers,
        *sorted(here.glob("kernels/*.py")),
        *(here.parents[1] / "core" / name for name in _CORE_SOURCES),
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


_SOURCE_DIGEST = _source_digest()
"""Taken on import: an upgrade may replace the files while this process goes on with the old code."""

"""All that is particular to CUDA. The rest of the GPU path also runs on the CPU, which is how it is tested."""

import gc
import importlib.util
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from flatgrad.errors import ConfigurationError

_SMALL_BYTES = 16 << 20
_capture_lock = threading.Lock()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """PyTorch allows one capture at a time in a process, and one fails if the collector frees a graph during it."""
    with _capture_lock:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


class Gpu:
    """One CUDA device. Without Triton, formulas run there as a call of PyTorch per operation."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_triton = importlib.util.find_spec("triton") is not None

    def has_room_for(self, nbytes: int) -> bool:
        """Whether as much again would be left free. Small arrays are not worth the question to the driver."""
        if nbytes < _SMALL_BYTES:
            return True
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return bool(2 * nbytes <= torch.cuda.mem_get_info(self.device)[0] + cached)

    def selected(self) -> AbstractContextManager[object]:
        """Triton and CUDA graphs launch on the current device."""
        return torch.cuda.device(self.device)

    @_undisturbed()
    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step` once, and return what replays it as a CUDA graph."""
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        with torch.cuda.stream(side):
            step()  # cuBLAS sets up its workspace per stream, which must not happen during the capture
        current.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # A capture creates state that all later ones in the process write to, whatever their mode.
        with torch.inference_mode(False), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            step()
        return graph.replay


def find_gpu(device: object) -> Gpu | None:
    """The GPU that `device` names, or None for "cpu"."""
    name = str(device)
    if name == "cpu":
        return None
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ConfigurationError(f'device must be "cpu", "cuda" or a numbered GPU such as "cuda:1", but is {device!r}.')
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA, so it can use no GPU"
        raise ConfigurationError(
            f'device is {name!r}, but PyTorch {torch.__version__} {cause}. Check the installation, or use device="cpu".'
        )
    index, count = int(match[1]) if match[1] else torch.cuda.current_device(), torch.cuda.device_count()
    if index >= count:
        raise ConfigurationError(f'device is {name!r}, but the last GPU of this machine is "cuda:{count - 1}".')
    return Gpu(torch.device("cuda", index))

"""Workers that are alive at the same time, and talk through `torch.distributed`."""

import atexit
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np

from flatgrad.distributed import records
from flatgrad.errors import ClusterError, ConfigurationError, import_extra
from flatgrad.network.network import Network

torch: Any = import_extra("torch", "torch")
T = TypeVar("T")
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


@dataclass(frozen=True)
class ProcessGroup:
    """One worker's end of a process group. Every worker must make the same calls in the same order."""

    group: Any
    device: Any

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return self.group.size()

    def all_reduce(self, tensor: Any) -> None:
        """Replace a tensor by the sum over all workers. They get the same bits, whatever the timing."""
        self._call(self.group.allreduce, [tensor])

    def all_gather(self, vector: np.ndarray) -> np.ndarray:
        """Every worker's vector, as rows. All have one length."""
        own = torch.from_numpy(vector).to(self.device)
        rows = own.new_empty((self.size, len(own)))
        self._call(self.group.allgather, [list(rows)], [own])
        return rows.cpu().numpy()

    def broadcast(self, kind: type[T], record: T | None = None, root: int = 0) -> T:
        """The record that worker `root` gives. PyTorch's collectives for objects would unpickle it."""
        data = records.encode(record) if self.rank == root else b""
        size = int(self.all_gather(np.array([len(data)], np.int64))[root, 0])
        own = np.frombuffer(data, np.uint8).copy() if self.rank == root else np.empty(size, np.uint8)
        tensor = torch.from_numpy(own).to(self.device)
        self._call(self.group.broadcast, tensor, root)
        return records.decode(tensor.cpu().numpy().tobytes(), kind)

    def barrier(self) -> None:
        """Wait until all have finished. A worker that leaves resets its connections, and data on its way is lost."""
        with suppress(ClusterError):  # which can now befall only this last message
            self.all_gather(np.zeros(1))

    def _call(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            collective(*arguments).wait()
        except RuntimeError as error:
            raise ClusterError(f"Worker {self.rank} has lost touch with another worker: {error}") from error


def device_of(net: Network) -> Any:
    return torch.as_tensor(net.params).device


def listen(host: str, port: int = 0) -> socket.socket:
    """Where worker 0 awaits the others: a port, by default a free one, at this address alone.

    PyTorch would open all interfaces.
    """
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def world(device: Any) -> Any:
    """PyTorch's default group. Unless the program has set it up, that is done from the launcher's variables."""
    distributed = torch.distributed
    if not distributed.is_initialized():
        if "RANK" not in os.environ:
            raise ConfigurationError(
                "fit_shared needs a group of processes, but this one runs alone. Start the script as in "
                "`torchrun --nproc-per-node 4 train.py`, or call torch.distributed.init_process_group first."
            )
        with _store_on_loopback(), _gloo_on_loopback(), yielding_threads():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return distributed.group.WORLD


@contextmanager
def _store_on_loopback() -> Iterator[None]:
    """Under a launcher that has no store, process 0 opens one. PyTorch joins a store that is on that port already."""
    host, port, store = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"), None
    is_host = os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if is_host and host in _LOOPBACK and port:
        with suppress(OSError):  # the program has a store there, or else PyTorch will say that the port is taken
            listener = listen(host, int(port)).detach()
            store = torch.distributed.TCPStore(
                host, int(port), is_master=True, multi_tenant=True, master_listen_fd=listener
            )
    yield
    del store


@contextmanager
def _gloo_on_loopback() -> Iterator[None]:
    """If all processes are on this machine. Gloo would listen at the address of the machine's name."""
    local, size = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
    is_one_node = local == size if local else os.environ.get("MASTER_ADDR") in _LOOPBACK
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if not (is_one_node and names) or "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = names[0]
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]


@contextmanager
def rendezvous(
    rank: int, hosts: Sequence[str], endpoint: socket.socket | int, device: Any, timeout: float
) -> Iterator[ProcessGroup]:
    """A group of its own, which leaves PyTorch's default group alone: with NCCL on GPUs, and otherwise with Gloo.

    Args:
        hosts: The address of each worker's machine.
        endpoint: For worker 0 the socket from `listen`, and for the others its port.
        timeout: The seconds after which a worker stops waiting for another, and raises a `ClusterError`.
    """
    port, listener = (endpoint, None) if isinstance(endpoint, int) else (endpoint.getsockname()[1], endpoint.detach())
    patience = timedelta(seconds=timeout)
    try:
        store = torch.distributed.TCPStore(hosts[0], port, len(hosts), rank == 0, patience, master_listen_fd=listener)
        with yielding_threads():
            backend = _group(store, rank, hosts, device, patience)
    except RuntimeError as error:
        raise ClusterError(
            f"Worker {rank} on {hosts[rank]} could not reach the others, which must accept connections on any port: "
            f"{error}"
        ) from error
    group = ProcessGroup(backend, device)
    yield group
    group.barrier()


def _group(store: Any, rank: int, hosts: Sequence[str], device: Any, patience: timedelta) -> Any:
    if device.type == "cuda":
        return torch.distributed.ProcessGroupNCCL(store, rank, len(hosts), patience)
    gloo = torch.distributed.ProcessGroupGloo
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo(store, rank, len(hosts), patience)
    # Gloo would go by the machine's name, which often stands for loopback or for another network than the cluster's.
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=hosts[rank])], patience
    return gloo(store, rank, len(hosts), options)


@contextmanager
def yielding_threads() -> Iterator[None]:
    """Threads that start in this block do not take a core from another thread when they wake up.

    Gloo's event loop otherwise pushes aside the thread whose lock it needs, and spins until the scheduler's next tick.
    With a core per worker, that makes an exchange several times slower.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

"""Gradient sharing among processes that a launcher such as `torchrun` has started."""

import atexit
import os
import pickle
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from flatgrad.core.checks import check_count
from flatgrad.data.batching import Batch
from flatgrad.distributed.averaging import Snapshot
from flatgrad.distributed.chunks import Chunk, Preparation
from flatgrad.distributed.plan import Plan
from flatgrad.distributed.share import Share
from flatgrad.distributed.sharing import SharingTrainer
from flatgrad.distributed.sizing import sharing_plan
from flatgrad.distributed.stint import Report, Stint
from flatgrad.distributed.team import Team, device_of, torch, yielding_threads
from flatgrad.distributed.teammate import carry_out
from flatgrad.distributed.trainer import check_network
from flatgrad.errors import ConfigurationError, DataError, FlatgradError, TrainingError, import_extra
from flatgrad.graph.structure import Graph
from flatgrad.network.callback import Callback, History
from flatgrad.network.model import engine_of
from flatgrad.network.network import Network, training_on, validator
from flatgrad.network.scaling import should_normalize

_LEAST_SECONDS = 0.5


def fit_shared(
    net: Network,
    x: Any,
    y: Any,
    *,
    epochs: int = 1,
    batch_size: int = 32,
    threshold: float | None = None,
    shuffle: bool = True,
    mask: Any = None,
    label_mask: Any = None,
    sample_weight: Any = None,
    class_weight: Mapping[int, float] | Sequence[float] | None = None,
    validation_data: Any = None,
    callbacks: Iterable[Callback] = (),
    normalize: bool | None = None,
    group: Any = None,
) -> History:
    """`Network.fit` by gradient sharing. Every process calls it with the same arrays, and trains on its share of them.

    Process 0 gives the starting state, validates, and runs the callbacks. All end with its state and its history.

    Args:
        batch_size: The rows in one process's batch.
        threshold: Send sparse updates, starting at this threshold. By default, exact gradients are sent.
        group: A group of `torch.distributed`. By default the whole world, which is set up if it is not yet.
    """
    check_network(net)
    trainer = SharingTrainer(net, epochs, callbacks, threshold=threshold, least_seconds=_LEAST_SECONDS)
    batch, normalize = Batch(x, y, mask, label_mask, sample_weight), should_normalize(net, normalize)
    with training_on(net, batch, normalize):
        preparation = Preparation(net, normalize=normalize, class_weight=class_weight)
        chunk = preparation.chunk(batch, whole=False)
    if validation_data is not None:
        trainer.validate = validator(net, validation_data, normalize)
    census, batch_size = preparation.census(chunk), check_count("batch_size", batch_size)

    team = Team(_world(net) if group is None else group, device_of(net))
    _check_same_data(team, chunk)
    plan = _spread(team, sharing_plan(net, census, workers=team.size, batch_items=batch_size, shuffle=shuffle))
    with closing(_Process(net, team, plan, chunk)) as process:
        return process.follow() if team.rank else process.lead(trainer, plan)


def _world(net: Network) -> Any:
    distributed = torch.distributed
    if not distributed.is_initialized():
        if "RANK" not in os.environ:
            raise ConfigurationError(
                "fit_shared needs a group of processes, but this one runs alone. Start the script as in "
                "`torchrun --nproc-per-node 4 train.py`, or call torch.distributed.init_process_group first."
            )
        with yielding_threads():
            distributed.init_process_group("nccl" if device_of(net).type == "cuda" else "gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return distributed.group.WORLD


def _check_same_data(team: Team, chunk: Chunk) -> None:
    checksum = 0
    for array in chunk.values():
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    checksums = team.gather(np.array([checksum], np.int64))[:, 0]
    if len(others := np.flatnonzero(checksums != checksums[0])):
        team.part()
        raise DataError(
            f"Every process must give fit_shared all the data, in the same order, but that of process {others[0]} "
            "differs from that of process 0. Seed what is random in loading it."
        )


def _spread(team: Team, value: Any, root: int = 0) -> Any:
    """The value that process `root` gives. Plain pickle could not send a layer class or a loss from a script."""
    data = import_extra("cloudpickle", "torch").dumps(value) if team.rank == root else b""
    return pickle.loads(team.broadcast(data, root))


def _catch_up(net: Network, leader: Network) -> None:
    """Take on another process's state in place, with the learning rates that its callbacks have set."""
    engine_of(net).state.graph = leader.graph
    net.updater = net.updater  # drops the programs of the former graph
    for name in ("iteration", "epoch", "position", "seed", "defaults", "origin"):
        setattr(net, name, getattr(leader, name))
    Snapshot.of(leader).copy_into(net)


class _Process:
    """Process 0 is the driver as well as a worker. Its orders are a stint and perhaps a network, or else the end."""

    def __init__(self, net: Network, team: Team, plan: Plan, chunk: Chunk) -> None:
        self._net, self._team, self._replica = net, team, net
        own = (entry for entry in plan.deal(chunk, 0) if entry[0] % team.size == team.rank)
        self._share = Share(plan, team.rank, own)
        self._sent_graph: Graph | None = None
        self._is_in_stint = False

    def lead(self, trainer: SharingTrainer, plan: Plan) -> History:
        net, failure = self._net, None
        try:
            return trainer.fit_stints(plan, self._order)
        except BaseException as error:
            failure = error if isinstance(error, FlatgradError) else TrainingError(f"Process 0 has met {error!r}.")
            raise
        finally:
            if not self._is_in_stint:  # or else the others are not listening, and learn of it as this process ends
                _spread(self._team, (net, trainer.history, failure))
                self._team.part()

    def _order(self, stint: Stint) -> list[Report]:
        # A callback that sets a learning rate gives the network a new graph, which the others must get.
        changed, self._sent_graph = None if self._sent_graph is self._net.graph else self._net, self._net.graph
        self._is_in_stint = True
        reports = self._work(*_spread(self._team, (stint, changed)))
        self._is_in_stint = False
        return reports

    def follow(self) -> History:
        while isinstance((order := _spread(self._team, None))[0], Stint):
            self._work(*order)
        self._team.part()
        leader, history, failure = order
        _catch_up(self._net, leader)
        if failure:
            raise failure
        return history

    def _work(self, stint: Stint, changed: Network | None) -> list[Report]:
        if changed is not None:
            self._replica = changed.copy(**{name: self._net.options[name] for name in ("threads", "device", "backend")})
        report = carry_out(stint, self._replica, self._team, self._share)
        return [_spread(self._team, report, root) for root in range(self._team.size)]

    def close(self) -> None:
        self._share.close()

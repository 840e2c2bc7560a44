"""`fit_shared` with a thread for each process: what they agree on, what they send, and where they listen."""

import os
import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pytest

import flatgrad as fg

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from flatgrad.distributed import fit_shared, records  # noqa: E402
from flatgrad.distributed.process_group import listen, rendezvous, world  # noqa: E402
from flatgrad.distributed.segment import Report  # noqa: E402

X = np.random.default_rng(0).normal(size=(48, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Halving(fg.Schedule):
    start: float

    def formula(self, x):
        return self.start / 2 ** (x // 2)


@dataclass(frozen=True)
class Computed(fg.Schedule):
    function: object

    def formula(self, x):
        return self.function(x)


class SetsRate(fg.Callback):
    def __init__(self, *arguments):
        self.arguments = arguments

    def on_epoch_end(self, net, history):
        net.set_learning_rate(*self.arguments)
        history.metrics.setdefault("epoch", []).append(np.float32(net.epoch))


def network(rate=0.01, activation="tanh", **options):
    layers = [fg.Dense(5, activation), fg.Output(3)]
    options = {"updater": fg.Adam(rate), "seed": 2**100, "threads": 1} | options
    return fg.MultiLayerNetwork(layers, input_shape=(4,), **options)


@pytest.fixture
def together(monkeypatch):
    """Each process's history or error."""
    monkeypatch.delattr(pickle, "loads")

    def run(nets, **options):
        listener = listen("127.0.0.1")

        def work(net, rank, endpoint):
            with rendezvous(rank, ["127.0.0.1"] * 2, endpoint, CPU, 60) as group:
                try:
                    return fit_shared(net, X, Y, batch_size=8, group=group.group, **options)
                except fg.FlatgradError as error:
                    return error

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(work, nets, range(2), [listener, listener.getsockname()[1]]))

    return run


def state(net):
    counters = net.iteration, net.epoch, net.position, net.seed
    return net.params.tolist(), net.updater.state.tolist(), net.updater.ages, counters


@pytest.mark.parametrize(
    "change", [(0.002,), (Halving(0.02), 0), (fg.RampSchedule(fg.MapSchedule({0: 0.1, 5: 0.01}), 9), 1)]
)
def test_all_follow_the_state_and_rates_of_process_0(together, change):
    first, second, alone = network(), network(0.5, seed=1, weight_init="relu"), network()
    for net in (first, alone):
        net.fit(X, Y, batch_size=16, shuffle=False)
    options = {"epochs": 3, "shuffle": False, "callbacks": [SetsRate(*change)]}
    expected = alone.fit(X, Y, batch_size=16, **options)
    for history in together([first, second], **options):
        np.testing.assert_allclose(history.scores, expected.scores, rtol=1e-5)
        np.testing.assert_allclose(history.epoch_scores, expected.epoch_scores, rtol=1e-5)
        assert (history.metrics["epoch"], history.first_iteration) == ([2, 3, 4], 3)
    np.testing.assert_allclose(first.params, alone.params, atol=1e-5)
    assert state(second) == state(first)
    assert second.defaults.updater == alone.defaults.updater
    assert [block.updater for block in second.updater.blocks] == [block.updater for block in alone.updater.blocks]


def test_validation_metrics_a_plateau_and_lamb_are_those_of_one_process(together):
    def options():
        plateau = fg.ReduceOnPlateau(1, monitor="validation_accuracy", min_delta=1)
        return {"epochs": 4, "shuffle": False, "validation_data": (X, Y), "metrics": "accuracy", "callbacks": [plateau]}

    *nets, alone = (network(updater=fg.Lamb(0.04)) for _ in range(3))
    expected = alone.fit(X, Y, batch_size=16, **options()).metrics
    for net, history in zip(nets, together(nets, **options()), strict=True):
        assert history.metrics["validation_accuracy"] == expected["validation_accuracy"]
        assert history.metrics["learning_rate"] == [0.04, 0.04, 0.02, 0.01]
        np.testing.assert_allclose(net.params, alone.params, atol=1e-5)
    with pytest.raises(fg.ConfigurationError, match="validation data alone"):
        fit_shared(alone, X, Y, metrics=["accuracy"])


def test_all_end_with_the_residuals(together):
    nets = [network(), network()]
    together(nets, threshold=1e-2)
    assert nets[0].origin.entries
    assert (state(nets[1]), nets[1].origin.entries) == (state(nets[0]), nets[0].origin.entries)


@pytest.mark.parametrize("difference", [{"activation": "relu"}, {"l2": 0.1}, {"updater": fg.Adam(beta1=0.8)}])
def test_networks_of_one_size_that_differ_are_refused_by_all(together, difference):
    for error in together([network(), network(**difference)]):
        assert isinstance(error, fg.ConfigurationError)
        assert "that of process 1 differs" in str(error)


def test_a_schedule_with_code_works_if_all_have_built_it_and_is_never_sent(together):
    def schedule(start):
        return Computed(lambda x: start / (1 + x))

    nets = [network(schedule(0.1)), network(schedule(0.1))]
    for error in together(nets, epochs=2, callbacks=[SetsRate(schedule(0.2))]):
        assert isinstance(error, fg.ConfigurationError)
        assert "no code is sent" in str(error)
    assert [net.iteration for net in nets] == [3, 0]  # the layout of the updater state depends on the rates


@pytest.mark.parametrize(
    "message",
    [
        pickle.dumps(Report()),
        msgspec.msgpack.encode({"seconds": "1"}),
        msgspec.msgpack.encode({"local_states": [["|O", [1], bytes(8)]]}),
        msgspec.msgpack.encode({"local_states": [["<f4", [2**40], bytes(8)]]}),
        records.encode(Report(local_states=[np.ones(3)]))[:-9],
    ],
)
def test_a_message_of_another_type_is_refused(message):
    with pytest.raises(fg.ClusterError, match="expected Report"):
        records.decode(message, Report)


def listening_addresses():
    sockets = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            sockets.add(os.readlink(link))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_on_one_machine_the_store_and_gloo_listen_on_loopback(monkeypatch):
    with listen("127.0.0.1") as free:
        port = free.getsockname()[1]
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    start, interfaces = torch.distributed.init_process_group, []

    def noting_start(backend):  # the machine's name may stand for loopback anyway
        interfaces.append(os.environ["GLOO_SOCKET_IFNAME"])
        start(backend)

    monkeypatch.setattr(torch.distributed, "init_process_group", noting_start)
    before = listening_addresses()
    world(CPU)
    try:
        opened = listening_addresses() - before
    finally:
        torch.distributed.destroy_process_group()
    assert [address.partition(":")[0] for address in opened] == ["0100007F"] * 2
    assert (interfaces, os.environ.get("GLOO_SOCKET_IFNAME")) == ([socket.if_indextoname(1)], None)

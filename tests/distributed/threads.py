"""Gradient sharing with a thread for each worker. They talk through Gloo on loopback, as processes would."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import flatgrad as fg
from flatgrad.distributed.chunks import DatasetStatistics, Preparation
from flatgrad.distributed.plan import WorkPlan
from flatgrad.distributed.process_group import device_of, listen, rendezvous
from flatgrad.distributed.shard import Shard
from flatgrad.distributed.sharing import SharingTrainer
from flatgrad.distributed.worker_loop import carry_out
from flatgrad.network.epochs import Validation


def fit(
    net, data, workers, batch_size=1, epochs=1, *, threshold=None, shuffle=False, seconds=60, segments=None, **options
):
    """`data` is a tuple of a batch's arrays, or a list of such batches. Blocks are three steps long."""
    preparation, whole = Preparation(net), isinstance(data, list)
    chunks = [preparation.chunk(fg.Batch(*batch), whole=whole) for batch in (data if whole else [data])]
    statistics = sum(map(preparation.statistics, chunks), DatasetStatistics())
    plan = WorkPlan(statistics.items, workers, batch_size, 3, shuffle_seed=net.seed if shuffle else None)
    dealt = [entry for first, chunk in enumerate(chunks) for entry in plan.deal(chunk, first)]

    def work(segment, listener, port, rank):
        replica = net.copy(threads=1)
        shard = Shard(plan, rank, [entry for entry in dealt if entry[0] % workers == rank])
        with rendezvous(rank, ["127.0.0.1"] * workers, port if rank else listener, device_of(replica), 60) as group:
            return pickle.loads(pickle.dumps(carry_out(segment, replica, group, shard)))

    def run_segment(segment):
        if segments is not None:
            segments.append(segment)
        listener = listen("127.0.0.1")
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(partial(work, segment, listener, listener.getsockname()[1]), range(workers)))

    trainer = SharingTrainer(net, epochs, options.pop("callbacks", ()), threshold=threshold, least_seconds=seconds)
    trainer.checksum = statistics.checksum
    if validate := options.pop("validate", None):
        trainer.validate = Validation(validate, str)
    assert not options
    return trainer.fit_segments(plan, run_segment)

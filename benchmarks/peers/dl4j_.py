"""Real DL4J on the file that flatgrad saves. Its batches are cut beforehand, which spares it the gathering."""

import tempfile
import time
from pathlib import Path

import numpy as np

import flatgrad as fg
from benchmarks.peers.flatgrad_ import build
from conformance.client import Jvm, data_set
from conformance.expressions import java

WARM_UP_SECONDS = 4


def trainer(workload, threads):
    jvm = Jvm(threads=threads, timing=True)  # it ends with this process, as its input closes
    with tempfile.TemporaryDirectory() as folder:
        fg.save(build(workload), Path(folder, "model.zip"))
        spare, net = (jvm.run(java.Net.load(str(Path(folder, "model.zip")))) for _ in range(2))
    x, y = workload.data()
    one_hot = np.moveaxis(np.eye(workload.classes, dtype=np.float32)[y], -1, 1)
    pairs = zip(np.split(x, workload.batches), np.split(one_hot, workload.batches), strict=True)
    batches = [jvm.run(data_set(*pair)) for pair in pairs]
    started = time.perf_counter()
    while time.perf_counter() - started < WARM_UP_SECONDS:
        jvm.run(spare.fitEpoch(batches[: 1 + len(batches) // 10]))

    def train(epochs):
        scores = [jvm.run(net.fitEpoch(batches)) for _ in range(epochs)]
        return float(np.mean(scores[-1])) / workload.steps

    return train

"""Real DL4J on the file that flatgrad saves. Its batches are cut beforehand, which spares it the gathering."""

import atexit
import tempfile
from pathlib import Path

import numpy as np

import flatgrad as fg
from benchmarks.peers.flatgrad_ import build
from conformance.client import Jvm

WARM_UP_SECONDS = 6


def trainer(workload, threads):
    jvm = Jvm(threads=threads, timing=True)
    atexit.register(jvm.close)
    with tempfile.TemporaryDirectory() as folder:
        fg.save(build(workload), Path(folder, "model.zip"))
        net = jvm.load(Path(folder, "model.zip"))
    x, y = workload.data()
    one_hot = np.moveaxis(np.eye(workload.classes, dtype=np.float32)[y], -1, 1)
    batches = list(zip(np.split(x, workload.batches), np.split(one_hot, workload.batches), strict=True))
    return net, batches

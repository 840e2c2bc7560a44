"""`predict` against ONNX Runtime on the exported network, at the better of one and two threads for the peer."""

import tempfile
from pathlib import Path

import numpy as np

import flatgrad as fg
from benchmarks.harness import THREADS, Contestant, print_table, race, repeating
from benchmarks.peers.flatgrad_ import build
from benchmarks.workloads import WORKLOADS


def network_and_rows(name, rows):
    if name in WORKLOADS:
        net, shape = build(WORKLOADS[name]), WORKLOADS[name].shape
    else:
        import torchvision

        net = fg.from_torch(torchvision.models.get_model(name).eval(), shape := (3, 224, 224))
    return net, np.random.default_rng(0).standard_normal((rows, *shape), np.float32)


def ours(name, rows):
    net, x = network_and_rows(name, rows)
    return repeating(lambda: net.predict(x))


def onnx_runtime(name, rows, threads):
    import onnxruntime

    (net, x), options = network_and_rows(name, rows), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        fg.to_onnx(net, Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)
    feeds, outputs = {session.get_inputs()[0].name: x}, [session.get_outputs()[0].name]
    np.testing.assert_allclose(session.run(outputs, feeds)[0], net.predict(x), atol=1e-5)
    return repeating(lambda: session.run(outputs, feeds))


def table_row():
    """The default table model, on 60 columns of numbers and 20 of categories."""
    import polars as pl

    from flatgrad.sklearn import TableClassifier

    rng = np.random.default_rng(0)
    numbers = {f"number {i}": rng.normal(size=1000) for i in range(60)}
    frame = pl.DataFrame(numbers | {f"kind {i}": rng.choice(["red", "green", "blue"], 1000) for i in range(20)})
    net, row = (
        TableClassifier().fit(frame, numbers["number 0"] > numbers["number 1"]).network_,
        frame.head(1).to_dicts(),
    )
    return repeating(lambda: fg.predict_table(net, row))


def main(names=(*WORKLOADS, "resnet18")):
    table = []
    with Contestant() as flat, Contestant() as narrow, Contestant() as wide:
        for name in names:
            for rows in (1, 1024) if name in WORKLOADS else (1,):
                flat.prepare("inference:ours", name, rows).run(1)
                narrow.prepare("inference:onnx_runtime", name, rows, 1)
                wide.prepare("inference:onnx_runtime", name, rows, THREADS)
                own, *peers = race({"flatgrad": flat, "one": narrow, "two": wide}, rounds=9).values()
                peer = min(peers, key=lambda timing: timing.median)
                table.append([name, rows, own, peer, f"{peer.median / own.median:.2f}x"])
        one_row = race({"flatgrad": flat.prepare("inference:table_row")})["flatgrad"]
    print_table(["predict", "Rows", "flatgrad", "ONNX Runtime", "Speed-up"], *table)
    print(f"`predict_table`, one row of 80 columns: {one_row}\n")

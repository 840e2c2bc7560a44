"""What DL4J does with every case, recorded so that the tests can check it without Java.

To record again: python -m tests.conformance.recording
"""

import io
import json
import tarfile
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conformance.client import JavaNetwork, Jvm
from conformance.expressions import JavaClass
from tests.conformance.cases import CASES

RECORDS = Path(__file__).with_name("records.tar.xz")
SEEDS_BEFORE_SAVING, SEEDS = (0, 1), (2, 3, 4)


class Record(NamedTuple):
    """A file that DL4J trained and saved, and the `results` of loading it again."""

    model: bytes
    results: dict[str, np.ndarray]


def output_shapes(results):
    return [values.shape for key, values in results.items() if key.startswith("output ")]


def java_results(jvm, net, case):
    """A network's outputs in both precisions, and its scores, parameters and updater state after one more epoch."""
    x, mask = case.features(SEEDS[0])
    single = JavaNetwork.of(jvm, net.model.convertDataType("FLOAT"))
    results = numbered("output", net.predict(x, mask))
    results |= numbered("float32 output", single.predict(as_float32(x), as_float32(mask)))
    if not case.untrainable:
        results["scores"] = net.fit([case.batch(seed, output_shapes(results)) for seed in SEEDS])
        results |= {"params": net.params, "updater state": net.updater_state}
    return results


def numbered(name, arrays):
    return {f"{name} {index}": array for index, array in enumerate(arrays)}


def as_float32(arrays):
    return arrays and [None if array is None else array.astype(np.float32) for array in arrays]


def record(jvm, case, folder):
    path = Path(folder) / "java.zip"
    net = jvm.build(case.configuration)
    randomize(jvm, net)
    if not case.untrainable:
        shapes = [y.shape for y in net.predict(*case.features(0))]
        net.fit([case.batch(seed, shapes) for seed in SEEDS_BEFORE_SAVING])
    net.save(path, updater=not case.untrainable)
    path.write_bytes(_repacked(path, case.without_order))
    return Record(path.read_bytes(), java_results(jvm, jvm.load(path), case))


def randomize(jvm, net):
    """Move every parameter off its starting value, keeping variances positive."""
    net.params = np.random.RandomState(0).normal(0, 0.5, net.params.size)
    table = net.model.paramTable()
    for key in jvm.run(JavaClass("java.util.ArrayList")(table.keySet())):
        if key.endswith("_var"):
            jvm.run(table.get(key).muli(table.get(key)).addi(0.5))


def _repacked(path, without_order):
    """The same entries, uncompressed and undated, so that the records compress well and come out the same again."""
    result = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if without_order and name == "configuration.json":
                content = json.dumps({k: v for k, v in json.loads(content).items() if "topological" not in k})
            target.writestr(zipfile.ZipInfo(name), content)
    return result.getvalue()


def write_records(records):
    with tarfile.open(RECORDS, "w:xz") as archive:
        for name, (model, results) in records.items():
            arrays = io.BytesIO()
            np.savez(arrays, **results)
            for suffix, content in {".zip": model, ".npz": arrays.getvalue()}.items():
                member = tarfile.TarInfo(name + suffix)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


@cache
def _recorded_files():
    with tarfile.open(RECORDS) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def read_record(name):
    files = _recorded_files()
    return Record(files[name + ".zip"], dict(np.load(io.BytesIO(files[name + ".npz"]))))


def record_all():
    records = {}
    for release in sorted({case.release for case in CASES.values()}):
        with Jvm(release) as jvm, tempfile.TemporaryDirectory() as folder:
            records |= {name: record(jvm, case, folder) for name, case in CASES.items() if case.release == release}
    return records


if __name__ == "__main__":
    write_records(record_all())

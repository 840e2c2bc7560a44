"""Sound files, for the fuzzer to start from."""

import io
import tarfile
import zipfile
from functools import cache

import numpy as np

import flatgrad as fg
from flatgrad.formats.normalizers import normalizer_bytes
from tests.conformance.recording import RECORDS
from tests.support import SHARED

Entries = dict[str, bytes]


def array_bytes(array):
    fg.write_array(array, file := io.BytesIO())
    return file.getvalue()


def model_bytes(net):
    fg.save(net, file := io.BytesIO())
    return file.getvalue()


def unzipped(model: bytes) -> Entries:
    with zipfile.ZipFile(io.BytesIO(model)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(entries: Entries, compression=zipfile.ZIP_STORED) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return file.getvalue()


def arrays():
    shapes, types = [(), (3,), (1, 4), (2, 3, 2), (0, 2)], ["f2", "f4", "f8", "i4", "u1", "?"]
    return [array_bytes(np.ones(shape, dtype)) for shape in shapes for dtype in types]


def data_sets():
    x, y, mask = (array_bytes(np.ones(shape, "f4")) for shape in ((2, 3, 2), (2, 1, 2), (2, 2)))
    counts = np.array([2, 1, 2, 1], ">u4").tobytes()
    return [b"\x03" + x + y, b"\x05" + x, b"\x1b" + x + y + mask + mask, counts + x + x + y + mask * 3]


def normalizers():
    low, high = np.zeros(3, "f4"), np.ones(3, "f4")
    standard, ranged = fg.Standardizer(low, high), fg.MinMaxScaler(0, 1, low, high)
    several = [([standard] * 2, [standard]), ([ranged], []), ([standard, None, ranged], [ranged])]
    kinds = [standard, ranged, fg.ImageScaler(), *(fg.MultiNormalizer(*sides) for sides in several)]
    return [normalizer_bytes(normalizer) for normalizer in kinds]


def messages():
    vectors = [fg.ParameterVector(np.array([0, -1.5, 1e-30, np.inf, np.nan], dtype)) for dtype in ("f4", "f8")]
    return [form for vector in vectors for form in (vector.to_bytes(), vector.to_string().encode())]


def zips():
    net = fg.MultiLayerNetwork([fg.Output(2)], input_shape=(3,), updater=fg.Adam(), seed=0)
    net.normalizer = fg.load_normalizer(normalizers()[0])
    return [saved := model_bytes(net), zipped(unzipped(saved))]


@cache
def models() -> list[Entries]:
    """DL4J's file for every conformance case and, where they are at hand, small files of its old releases."""
    old = [path.read_bytes() for path in sorted(SHARED.glob("recordings/old-releases/*.zip"))]
    with tarfile.open(RECORDS) as records:
        current = [records.extractfile(member).read() for member in records if member.name.endswith(".zip")]
    return [unzipped(model) for model in (*current, *(model for model in old if len(model) < 40_000))]


@cache
def network(number: int):
    return fg.load(zipped(models()[number]))


@cache
def saved_again(number: int) -> Entries:
    """One of `models` as flatgrad writes it."""
    return unzipped(model_bytes(network(number)))

"""Small files that claim to be huge are refused within a little memory and processor time."""

import json
import os
import resource
import struct
import time
import zipfile

import numpy as np
import pytest

import flatgrad as fg
from fuzz import seeds
from tests.reliability.support import network, run_python

MEMORY_CAP, SECONDS_CAP = 100 << 20, 20


def array_claiming(shape, strides, count):
    """An ND4J array of four floats whose headers say something else."""
    description = [len(shape), *shape, *strides, 0, 1, ord("c")]

    def header(count, kind):
        return b"\x00\x10MIXED_DATA_TYPES" + struct.pack(">qH", count, len(kind)) + kind

    return (
        header(len(description), b"LONG") + np.array(description, ">i8").tobytes() + header(count, b"FLOAT") + bytes(16)
    )


def model_with(entries=(), edit=lambda document: None):
    sound = seeds.unzipped(seeds.model_bytes(network()))
    edit(document := json.loads(sound["configuration.json"]))
    return seeds.zipped(sound | {"configuration.json": json.dumps(document)} | dict(entries), zipfile.ZIP_DEFLATED)


def many_layers(document):
    document["confs"] = [{"layer": {"@class": "org.deeplearning4j.nn.conf.layers.ActivationLayer"}}] * 20_000


def claims():
    """The reader, the file, and words that the refusal must have."""
    huge, short = array_claiming([2**40], [1], 2**40), array_claiming([1, 2**30], [1, 1], 2**30)
    normalizer = b"\x00\x0aNORMALIZER\x00\x00\x00\x01\x00\x11MULTI_STANDARDIZE" + struct.pack(">?ii", 1, 2**31 - 1, 1)
    return [
        (fg.read_array, huge, "array_size"),
        (fg.read_array, short, "cut short"),
        (fg.read_array, array_claiming([2**15, 2**15], [0, 0], 4), "strides"),
        (fg.read_array, array_claiming([2, 2], [2**40, 1], 4), "strides"),
        (fg.read_array, array_claiming([2, 2], [-2, 1], 4), "strides"),
        (fg.ParameterVector.from_bytes, short, "cut short"),
        (fg.load_dataset, b"\x01" + huge, "array_size"),
        (fg.load_normalizer, normalizer + short, "cut short"),
        (fg.load, model_with({"coefficients.bin": huge}), "array_size"),
        (fg.load, model_with({"coefficients.bin": short}), "holds 1,073,741,824"),
        (fg.load, model_with({"updaterState.bin": short}), "1,073,741,824 values of updater state"),
        (fg.load, model_with({"notes.txt": bytes(2 * MEMORY_CAP)}), "compression_ratio"),
        (fg.load, model_with({"configuration.json": "[" * 10**6}), "JSON"),
        (fg.load, model_with({"configuration.json": '{"a":' * 100 + "1" + "}" * 100}), "json_depth"),
        (fg.load, model_with(edit=many_layers), "vertices"),
        (fg.load, model_with(edit=lambda d: d["confs"][1]["layer"].update(nout=10**12)), "parameters"),
        (fg.load, model_with(edit=lambda d: d["confs"][1]["layer"].update(nout=10**8)), "describes 900,000,040"),
    ]


def refuse_under_caps():
    cases = claims()
    with open("/proc/self/statm") as file:
        mapped = int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_CAP,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS_CAP,) * 2)
    for read, data, words in cases:
        with pytest.raises(fg.FormatError, match=words):
            read(data)
    print(len(cases))


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_huge_claims_are_refused_before_they_cost_anything():
    assert run_python("from tests.reliability.test_limits import *\nrefuse_under_caps()") == "17"

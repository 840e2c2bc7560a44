"""Files from earlier releases: those that people saved, and the two layouts of 1-D convolutions."""

from contextlib import nullcontext

import numpy as np
import pytest

import flatgrad as fg
from conformance.client import JavaError, JavaNetwork
from flatgrad.formats.dl4j import differences
from tests.conformance.agreement import FLOAT32_BOUND, as_batch, assert_agree, assert_close, load_record, predict
from tests.conformance.cases import CASES
from tests.conformance.cases.case import LABELS
from tests.conformance.recording import SEEDS, java_results, read_record
from tests.support import SHARED, needs_shared

CONVOLUTIONS = [name for name in CASES if name.startswith("release/")]
MODELS = sorted([*SHARED.glob("user-models/*__*"), *SHARED.glob("recordings/old-releases/*.zip")])
FAILING_IN_JAVA = {
    "050_ModelSerializer_Regression_CNN_1.zip",
    "080_ModelSerializer_Regression_CNN_1.zip",
    "S_M__MyComputationGraph.zip",
    "alpha-zero-learning__convolutionalModel.bin",
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_loading_refuses_exactly_where_the_layout_cannot_be_told(name):
    with pytest.raises(fg.UnsupportedError, match="conv1d_layout") if CASES[name].conv1d_layout else nullcontext():
        fg.load(read_record(name).model)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_saving_brings_convolutions_and_their_state_into_the_current_layout(name, jvm, tmp_path):
    fg.save(load_record(name), tmp_path / "again.zip")
    results = java_results(jvm, jvm.load(tmp_path / "again.zip"), CASES[name])
    assert_agree({key: results[key] for key in ("output 0", "scores")}, read_record(name).results)


def test_dl4j_itself_misreads_an_old_convolution(jvm, tmp_path):
    name = "release/conv1d_beta4"
    (tmp_path / "old.zip").write_bytes(read_record(name).model)
    (outputs,) = jvm.load(tmp_path / "old.zip").predict(*CASES[name].features(SEEDS[0]))
    assert np.abs(outputs - read_record(name).results["output 0"]).max() > 0.01


def features_for(net, path):
    open_size = 3 if "CNN" not in path.name else 26 if path.name.startswith("080") else 28
    shapes = [[size or open_size for size in net.shape_of(name)] for name in net.graph.inputs]
    return [np.random.RandomState(0).uniform(size=(4, *shape)).astype(net.dtype) for shape in shapes]


def assert_same_predictions(net, theirs, x):
    """The weights of the old releases' samples are 1, 2, 3, ..., so some outputs are in the thousands."""
    for ours, expected in zip(predict(net, x), theirs.predict(x), strict=True):
        assert_close(ours, expected, FLOAT32_BOUND * max(1, np.abs(expected).max()))


def trains_repeatably_as_in_dl4j(net):
    layers = [node.core for node in net.graph.nodes.values() if isinstance(node.vertex, fg.Layer)]
    return net.graph.heads and not differences(net) and not any(one.dropout or one.weight_noise for one in layers)


@needs_shared
@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.name)
def test_other_peoples_models_in_both_libraries(path, jvm, tmp_path):
    net = fg.load(path, threads=1)
    x = features_for(net, path)
    fg.save(net, tmp_path / "again.zip")
    theirs = jvm.load(tmp_path / "again.zip")
    assert_same_predictions(net, theirs, x)
    if path.name in FAILING_IN_JAVA:
        with pytest.raises(JavaError):
            jvm.load(path).predict(x)
    else:
        theirs = jvm.load(path)
        assert_same_predictions(net, theirs, x)

    if trains_repeatably_as_in_dl4j(net):
        net, theirs = net.copy(dtype="float64"), JavaNetwork.of(jvm, theirs.model.convertDataType("DOUBLE"))
        x = [features.astype(np.float64) for features in x]
        y = [LABELS["one_hot"](np.random.RandomState(0), outputs.shape) for outputs in predict(net, x)]
        net.fit([as_batch(net, x, y)], normalize=False)
        theirs.fit([(x, y)])
        assert_close(net.params, theirs.params)

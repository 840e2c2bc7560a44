"""Every case in both directions: DL4J's files here, and ours in DL4J."""

import numpy as np
import pytest

import flatgrad as fg
from conformance.client import RELEASE
from conformance.expressions import java, layer
from flatgrad.formats.dl4j import describe
from tests.conformance.agreement import assert_agree, fit, load_record, our_results
from tests.conformance.cases import CASES
from tests.conformance.cases.case import FLAT, IMAGE, SEQUENCE, input_type, pointwise, rnn_output, stack
from tests.conformance.recording import java_results, output_shapes, read_record, record

pytestmark = pytest.mark.filterwarnings("ignore:The model is saved")

REFERENCE_CASES = [name for name, case in CASES.items() if case.release == RELEASE]


@pytest.mark.parametrize("name", CASES)
def test_we_predict_and_go_on_training_as_dl4j_does(name):
    assert_agree(our_results(load_record(name), CASES[name]), read_record(name).results)


@pytest.mark.parametrize("name", REFERENCE_CASES)
def test_dl4j_predicts_and_goes_on_training_as_we_do(name, jvm, tmp_path):
    case, net = CASES[name], load_record(name)
    fit(net, case, output_shapes(read_record(name).results), seeds=(5, 6))
    net.origin = None  # so that the JSON is ours, not DL4J's kept from loading
    fg.save(net, tmp_path / "ours.zip", save_updater=not case.untrainable)
    assert_agree(our_results(net, case), java_results(jvm, jvm.load(tmp_path / "ours.zip"), case))


@pytest.mark.parametrize("name", REFERENCE_CASES[::10])
def test_the_records_are_what_dl4j_does(name, jvm, tmp_path):
    assert_agree(record(jvm, CASES[name], tmp_path).results, read_record(name).results)


UNSUPPORTED = {
    "LocallyConnected1D": stack(SEQUENCE, layer("LocallyConnected1D", nOut=2)),
    "LocallyConnected2D": stack(IMAGE, layer("LocallyConnected2D", nOut=2)),
    "PrimaryCapsules": stack(IMAGE, layer("PrimaryCapsules", 2, 2, kernelSize=(2, 2))),
    "OCNNOutputLayer": stack(FLAT, layer("org.deeplearning4j.nn.conf.ocnn.OCNNOutputLayer", hiddenLayerSize=2)),
    "Yolo2OutputLayer": stack(
        (7, 2, 2),
        pointwise(7),
        layer("org.deeplearning4j.nn.conf.layers.objdetect.Yolo2OutputLayer", boundingBoxPriors=np.ones((1, 2))),
    ),
}


@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_unsupported_layers_are_refused_by_name_but_described(kind, jvm, tmp_path):
    jvm.build(UNSUPPORTED[kind].configuration).save(tmp_path / "java.zip")
    with pytest.raises(fg.UnsupportedError, match=kind):
        fg.load(tmp_path / "java.zip")
    assert describe(tmp_path / "java.zip").layers[-1].kind.endswith(kind)


def test_an_attention_vertex_is_refused_by_name_but_described(jvm, tmp_path):
    attention = layer("AttentionVertex", nInQueries=2, nInKeys=2, nInValues=2, nOut=2, nHeads=1, projectInput=True)
    builder = java.NeuralNetConfiguration.Builder().graphBuilder().addInputs("x").setInputTypes([input_type(SEQUENCE)])
    builder = builder.addVertex("focus", attention, ["x"] * 3).addLayer("out", rnn_output(), ["focus"])
    jvm.build(builder.setOutputs("out").build()).save(tmp_path / "java.zip")
    with pytest.raises(fg.UnsupportedError, match=r"'focus'.*AttentionVertex"):
        fg.load(tmp_path / "java.zip")
    first = describe(tmp_path / "java.zip").layers[0]
    assert (first.kind, first.supported) == ("org.deeplearning4j.nn.conf.graph.AttentionVertex", False)

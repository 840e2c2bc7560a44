"""Every case in both directions: DL4J's files here, and ours in DL4J."""

import pytest

import flatgrad as fg
from conformance.client import RELEASE
from tests.conformance.agreement import assert_agree, fit, load_record, our_results
from tests.conformance.cases import CASES
from tests.conformance.recording import java_results, output_shapes, read_record, record

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:The model is saved")]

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

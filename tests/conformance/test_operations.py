"""What one does with a network besides fitting and predicting."""

import numpy as np
import pytest

import flatgrad as fg
from conformance.client import JavaNetwork
from conformance.expressions import JavaClass, java
from tests.conformance.agreement import assert_agree, assert_close, fit, our_results, random_twins
from tests.conformance.cases import CASES
from tests.conformance.cases.case import FLAT, dense, output, stack
from tests.conformance.cases.feed_forward import COMPOSITE, batch_norm, variational
from tests.conformance.recording import java_results, randomize

NO_WORKSPACES = JavaClass("org.deeplearning4j.nn.workspace.LayerWorkspaceMgr").noWorkspaces()


@pytest.mark.parametrize("cell", ["simple_rnn", "lstm", "graves_lstm"])
def test_stepping_through_time(cell, jvm, tmp_path):
    case = CASES[f"recurrent/{cell}"]
    ours, theirs = random_twins(jvm, case, tmp_path)
    (x,), _ = case.features(0)
    for part in (x[:, :, :2], x[:, :, 2], x[:, :, 3:]):
        assert_close(ours.rnn_time_step(part), jvm.run(theirs.model.rnnTimeStep(part)))


def test_external_errors(jvm, tmp_path):
    ours, theirs = random_twins(
        jvm, stack(FLAT, dense(), batch_norm(), dense(2), trainingWorkspaceMode="NONE"), tmp_path
    )
    rng = np.random.RandomState(0)
    x, error = rng.normal(size=(4, 3)), rng.normal(size=(4, 2))
    jvm.run(theirs.model.setInput(x))
    jvm.run(theirs.model.feedForward(True, False))
    result = jvm.run(theirs.model.backpropGradient(error, NO_WORKSPACES))
    assert_close(ours.backpropagate(x, error), jvm.run(result.getSecond()))
    assert_close(ours.gradients, jvm.run(result.getFirst().gradient()))


@pytest.mark.parametrize(
    ("name", "rate"), [("layer/dense", 0.05), ("updater/mixed_rates", 0.01), ("updater/bias_adam", 0.05)]
)
def test_a_new_learning_rate_regroups_the_state(name, rate, jvm, tmp_path):
    case, shapes = CASES[name], [(4, 2)]
    ours, theirs = random_twins(jvm, case, tmp_path)
    fit(ours, case, shapes, [0])
    theirs.fit([case.batch(0, shapes)])
    ours.set_learning_rate(rate, layer=1)
    jvm.run(theirs.model.setLearningRate(1, rate))
    fg.save(ours, tmp_path / "changed.zip")
    results = our_results(ours, case)
    assert_agree(results, java_results(jvm, theirs, case))
    assert_agree(results, java_results(jvm, jvm.load(tmp_path / "changed.zip"), case))


@pytest.mark.parametrize(
    "settings",
    [
        {"distribution": java.GaussianReconstructionDistribution("TANH")},
        {"distribution": java.BernoulliReconstructionDistribution()},
        {"distribution": java.ExponentialReconstructionDistribution()},
        {"distribution": COMPOSITE},
        {"lossFunction": ("SIGMOID", "MSE")},
        {"distribution": java.BernoulliReconstructionDistribution(), "numSamples": 3},
    ],
    ids=["gaussian", "bernoulli", "exponential", "composite", "loss", "three_samples"],
)
def test_variational_pretraining(settings, jvm, tmp_path):
    ours, theirs = random_twins(jvm, stack(FLAT, variational(**settings), output(), l2=0.1), tmp_path)
    ours.param_table["0_pZXLogStd2b"][...] = -70  # leaves the samples no spread
    theirs.params = ours.params
    x = np.random.RandomState(0).randint(0, 2, (4, 3)).astype(float)
    ours.pretrain(x, shuffle=False)
    jvm.run(theirs.model.pretrainLayer(0, x))
    assert_close(ours.params, theirs.params)


def transferred_chain(model):
    return java.TransferLearning.Builder(model).setFeatureExtractor(1).nOutReplace(2, 4, "XAVIER").build()


def transferred_graph(model):
    return java.TransferLearning.GraphBuilder(model).setFeatureExtractor("v").build().convertDataType("DOUBLE")


@pytest.mark.parametrize(
    ("name", "transfer"),
    [
        ("updater/mixed", transferred_chain),
        ("layer/batch_norm_variance", transferred_chain),
        ("vertex/add", transferred_graph),
    ],
)
def test_files_from_transfer_learning(name, transfer, jvm, tmp_path):
    source = jvm.build(CASES[name].configuration)
    randomize(jvm, source)
    JavaNetwork.of(jvm, transfer(source.model)).save(tmp_path / "transferred.zip")
    ours = our_results(fg.load(tmp_path / "transferred.zip"), CASES[name])
    assert_agree(ours, java_results(jvm, jvm.load(tmp_path / "transferred.zip"), CASES[name]))

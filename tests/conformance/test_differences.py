"""The deliberate differences: DL4J really does something else, we do the right thing, and users are told."""

import re
from dataclasses import replace

import numpy as np
import pytest

import flatgrad as fg
from conformance.client import JavaError
from conformance.expressions import java, layer
from flatgrad.formats.dl4j import differences, disagreements
from tests.conformance.agreement import assert_agree, assert_close, fit, load_record, our_results, random_twins
from tests.conformance.cases import CASES
from tests.conformance.cases.case import FLAT, IMAGE, SEQUENCE, Vertex, dense, graph, output, rnn, rnn_output, stack
from tests.conformance.cases.differing import SCORES, TRAINING, UNLISTED, WRONG_GRADIENTS
from tests.conformance.cases.feed_forward import CRASH, batch_norm
from tests.conformance.cases.spatial import pool2d
from tests.conformance.recording import SEEDS, output_shapes, read_record
from tests.support import ROOT, check_gradients

PAGE = " ".join((ROOT / "docs" / "dl4j-differences.md").read_text(encoding="utf-8").split())


def names_in(table):
    return [name for names in table.values() for name in names]


def one_batch(name):
    """As DL4J takes it, and as the keywords of `compute_gradients`."""
    batch = CASES[name].batch(SEEDS[0], output_shapes(read_record(name).results))
    keys = ("x", "y", "mask", "label_mask")
    return batch, {key: arrays and arrays[0] for key, arrays in zip(keys, batch, strict=True)}


def trained(name, net=None):
    return our_results(net or load_record(name), replace(CASES[name], differs=None, score_differs=None))


def with_layers(net, change):
    """A network in the same state, with `change` applied to every layer."""
    twin = fg.MultiLayerNetwork(
        map(change, net.layers), net.input_shape, params=net.params, updater_state=net.updater.state, **net.options
    )
    twin.iteration, twin.epoch = net.iteration, net.epoch
    return twin


def in_java(jvm, name, folder):
    (folder / "java.zip").write_bytes(read_record(name).model)
    return jvm.load(folder / "java.zip")


# Users are told


def test_the_page_has_every_sentence_that_inspect_prints():
    for sentence in disagreements._DELIBERATE:
        assert sentence in PAGE


def test_the_page_names_tests_that_exist():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", PAGE)
    assert named
    assert [name for name in named if f"def {name}(" not in sources] == []


@pytest.mark.parametrize("phrase", TRAINING | SCORES)
def test_every_exempted_case_is_on_the_page_and_in_inspect(phrase):
    assert phrase in PAGE
    for name in [] if phrase in UNLISTED else (TRAINING | SCORES)[phrase]:
        assert any(phrase in sentence for sentence in differences(load_record(name))), name


@pytest.mark.parametrize("name", names_in(TRAINING | SCORES))
def test_no_case_is_exempted_without_need(name):
    key = "scores" if CASES[name].score_differs else "params"
    assert np.abs(trained(name)[key] - read_record(name).results[key]).max() > 1e-8


# Gradients and scores


@pytest.mark.parametrize("name", names_in(WRONG_GRADIENTS | SCORES))
def test_our_gradient_is_the_derivative_of_our_score(name):
    net = load_record(name)
    if "regularized" in name:  # the gradient vector leaves the penalty out
        net = with_layers(net, lambda one: one.with_core(l2=0))
    check_gradients(net, **one_batch(name)[1])


@pytest.mark.parametrize("name", TRAINING["Attention"])
def test_dl4j_doubles_the_gradient_at_attention(name, jvm, tmp_path):
    net, (batch, keywords) = load_record(name), one_batch(name)
    net.compute_gradients(**keywords)
    net.gradients[: net.graph.nodes["2"].params[0].start] *= 2
    assert_close(net.gradients, in_java(jvm, name, tmp_path).gradients(*batch)[1])


def test_truncated_bptt_differs_only_where_state_is_carried():
    ours, theirs = trained("recurrent/tbptt")["scores"], read_record("recurrent/tbptt").results["scores"]
    assert_close(ours[:2], theirs[:2])  # the second segment's score comes before its update
    assert abs(ours[2] - theirs[2]) > 1e-6


def test_autoencoder_pretraining_lowers_its_loss_where_dl4j_raises_it(jvm, tmp_path):
    first = layer("AutoEncoder", nOut=4, corruptionLevel=0.0, activation="SIGMOID")
    ours, theirs = random_twins(jvm, stack(FLAT, first, output(), updater=java.Sgd(0.5)), tmp_path)
    x = np.random.RandomState(0).uniform(size=(8, 3))
    from_java = ours.copy()
    for _ in range(10):
        jvm.run(theirs.model.pretrainLayer(0, x))
    from_java.params = theirs.params
    scores = ours.pretrain(x, epochs=11).scores
    assert scores[-1] < scores[0] < from_java.pretrain(x).scores[0]


# Updates


@pytest.mark.parametrize("name", TRAINING["Constraints"])
def test_listing_a_constraint_twice_gives_dl4js_numbers(name):
    net = with_layers(load_record(name), lambda one: replace(one, constraints=[*one.constraints] * 2))
    assert_agree(trained(name, net), read_record(name).results)


def test_frozen_parameters_do_not_drift():
    name = "layer/frozen_regularized"
    net = load_record(name)
    before, frozen = net.params.copy(), net.graph.nodes["1"].params[0]
    place = slice(frozen.start, frozen.stop)
    assert_close(trained(name, net)["params"][place], before[place], 0)
    assert (read_record(name).results["params"][place] != before[place]).all()


def test_a_layer_below_a_frozen_one_feels_its_regularization_alone():
    name = "layer/frozen_between_regularized"
    net = load_record(name)
    state, weights = net.updater.state_of("0_W"), net.param_table["0_W"].ravel("F").copy()
    expected = 0.9 * state["m"] + 0.1 * (0.1 * weights)
    fit(net, CASES[name], [(4, 2)], SEEDS[:1])
    assert_close(state["m"], expected)


def test_separable_convolutions_regularize_their_weights_and_not_their_bias():
    name = "updater/l2_separable"
    net = load_record(name)
    expected = {key: 0.9 * net.updater.state_of(key)["m"] for key in net.param_table}
    for key in ("0_W", "0_pW"):
        expected[key] += 0.1 * (0.1 * net.param_table[key].ravel())
    net.apply_gradients(np.zeros(net.n_params))
    for key, moment in expected.items():
        assert_close(net.updater.state_of(key)["m"], moment, what=key)


def test_the_state_of_a_separable_convolution_with_a_bias_updater_stays_with_its_rule(jvm, tmp_path):
    name = "updater/bias_separable"
    net, theirs = load_record(name), in_java(jvm, name, tmp_path).updater_state
    assert_close(net.updater.state_of("0_b")["v"], theirs[-2:], 0)
    fg.save(net, tmp_path / "again.zip")
    assert_close(jvm.load(tmp_path / "again.zip").updater_state, theirs, 0)


# Noise


def test_dropout_acts_where_dl4j_ignores_it(jvm, tmp_path):
    ours, theirs = random_twins(jvm, stack(FLAT, batch_norm(dropOut=0.5), output()), tmp_path)
    (x,), (y,), *_ = CASES["layer/dense"].batch(0, [(4, 2)])
    score = theirs.gradients(x, y)[0]
    assert_close(ours.compute_gradients(x, y), score)  # a loaded model keeps DL4J's behaviour
    dropping = with_layers(ours, lambda one: replace(one, dropout=0.5 * isinstance(one, fg.BatchNormalization)))
    assert abs(dropping.compute_gradients(x, y) - score) > 1e-3
    assert any("Dropout acts" in sentence for sentence in differences(dropping))


def test_biases_are_not_disturbed_at_inference(jvm, tmp_path):
    noisy = dense(20, weightNoise=java.DropConnect(0.5, True))
    ours, theirs = random_twins(jvm, stack(FLAT, noisy, output()), tmp_path)
    x = np.ones((1, 3))
    assert (theirs.predict(x)[0] != theirs.predict(x)[0]).all()
    assert_close(ours.predict(x), with_layers(ours, lambda one: replace(one, weight_noise=False)).predict(x), 0)


# Edges


def test_a_window_of_padding_alone_gives_zero(jvm, tmp_path):
    pool = pool2d("MAX", kernelSize=(1, 1), stride=(1, 1), padding=(1, 0))
    ours, theirs = random_twins(jvm, stack(IMAGE, layer("ConvolutionLayer", 1, 1, nOut=1), pool), tmp_path)
    x = np.ones((1, *IMAGE))
    assert not ours.predict(x)[:, :, 0].any()
    assert (theirs.predict(x)[0][:, :, 0] < -1e30).all()


def test_unit_norm_leaves_a_zero_vector(jvm, tmp_path):
    head = output(weightInit="ZERO", constrainWeights=java.UnitNormConstraint(0))
    ours, theirs = random_twins(jvm, stack(FLAT, head), tmp_path)
    ours.params = theirs.params = np.zeros(ours.n_params)
    batch = (np.zeros((1, 3)), np.array([[1.0, 0.0]]))
    ours.fit([batch])
    theirs.fit([batch])
    assert not ours.param_table["0_W"].any()
    assert np.isnan(theirs.params[:6]).all()


def test_wrappers_stay_in_effect_when_stepping_through_time(jvm, tmp_path):
    case = stack(SEQUENCE, java.MaskZeroLayer(rnn(), 0.0), rnn_output())
    ours, theirs = random_twins(jvm, case, tmp_path)
    (x,), _ = case.having(mask="zero_steps").features(0)
    (whole,) = theirs.predict(x)
    assert_close(ours.rnn_time_step(x), whole)
    assert np.abs(jvm.run(theirs.model.rnnTimeStep(x)) - whole).max() > 1e-3


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.untrainable == CRASH])
def test_we_train_what_dl4j_cannot(name, jvm, tmp_path):
    batch, keywords = one_batch(name)
    check_gradients(load_record(name), **keywords)
    with pytest.raises(JavaError):
        in_java(jvm, name, tmp_path).fit([batch])


@pytest.mark.parametrize("name", ["attention/learned_beta7", "recurrent/simple_rnn_layer_norm", "updater/ada_belief"])
def test_saving_warns_of_what_the_reference_release_cannot_run(name, jvm, tmp_path):
    with pytest.warns(fg.FlatgradWarning, match="M2.1 cannot"):
        fg.save(load_record(name), tmp_path / "ours.zip")
    with pytest.raises(JavaError):
        jvm.load(tmp_path / "ours.zip").predict(*CASES[name].features(0))


def test_short_vectors_are_normalized_with_their_true_gradient(jvm, tmp_path):
    vertices = {"a": (dense(), "x"), "short": (Vertex("ScaleVertex", 1e-3), "a")}
    vertices |= {"unit": (Vertex("L2NormalizeVertex"), "short"), "out": (output(), "unit")}
    ours, theirs = random_twins(jvm, graph({"x": FLAT}, vertices), tmp_path)
    (x,), (y,), *_ = CASES["layer/dense"].batch(0, [(4, 2)])
    check_gradients(ours, x, y)
    ours.compute_gradients(x, y)
    assert np.abs(ours.gradients - theirs.gradients(x, y)[1]).max() > 1e-3


def test_a_loss_that_is_not_finite_spares_the_parameters(jvm, tmp_path):
    ours, theirs = random_twins(jvm, stack(FLAT, output(1, "IDENTITY", lossFunction=java.LossMAPE())), tmp_path)
    before, batch = ours.params.copy(), (np.ones((1, 3)), np.full((1, 1), 1e-320))  # whose inverse is infinite
    with pytest.raises(fg.TrainingError):
        ours.fit([batch])
    theirs.fit([batch])
    assert_close(ours.params, before, 0)
    assert not np.isfinite(theirs.params).any()


def test_the_guide_names_only_what_exists():
    guide = (ROOT / "docs" / "coming-from-dl4j.md").read_text(encoding="utf-8")
    assert [name for name in re.findall(r"`fg\.(\w+)", guide) if not hasattr(fg, name)] == []
    net = load_record("layer/dense")
    assert [name for name in re.findall(r"`net\.(\w+)", guide) if not hasattr(net, name)] == []

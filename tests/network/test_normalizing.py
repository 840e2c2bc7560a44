"""Without `normalize=`, every call does as training did; and columns go by name."""

import io
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest

import flatgrad as fg

rng = np.random.default_rng(0)
X = (rng.normal(size=(40, 3)) * [1, 10, 100] + [0, 50, 900]).astype("float32")
Y = (X[:, :2] @ [[30, 1], [2, -5]] + 400).astype("float32")
SCALED_X, SCALED_Y = (X - X.mean(0)) / X.std(0), (Y - Y.mean(0)) / Y.std(0)
FRAME, LABELS = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(Y, columns=list("uv"))


def network(normalizer=None):
    layers = [fg.Dense(4, "tanh"), fg.Output(2, "identity", "mse")]
    net = fg.MultiLayerNetwork(layers, (3,), updater=fg.Sgd(0.05), seed=0)
    net.normalizer = normalizer
    return net


def saved(net):
    fg.save(net, file := io.BytesIO())
    return file.getvalue()


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-4)


def answer(bare):
    return bare.predict(SCALED_X) * Y.std(0) + Y.mean(0)


@pytest.fixture
def pair():
    """One network trained through its normalizer, and one on data that was scaled by hand."""
    net, bare = network(fg.Standardizer().fit(X, Y)), network()
    net.fit(X, Y, normalize=True)
    bare.fit(SCALED_X, SCALED_Y)
    return net, bare


def test_calls_do_as_training_did(pair):
    net, bare = pair
    net.fit(X, Y)
    bare.fit(SCALED_X, SCALED_Y)
    close(net.train_batch(X, Y), bare.train_batch(SCALED_X, SCALED_Y))
    close(net.predict(X), answer(bare))
    close(net.predict(SCALED_X, normalize=False), bare.predict(SCALED_X))
    close(net.activations(X, 0), bare.activations(SCALED_X, 0))
    close(net.score(X, Y), bare.score(SCALED_X, SCALED_Y))
    close(net.score_examples(X, Y), bare.score_examples(SCALED_X, SCALED_Y))
    close(fg.evaluate(net, X, Y).mae, abs(answer(bare) - Y).mean())
    close(net.compute_gradients(X, Y), bare.compute_gradients(SCALED_X, SCALED_Y))


def test_gradients_are_in_the_units_of_the_data(pair):
    net, bare = pair
    close(net.input_gradient(X, Y) * X.std(0), bare.input_gradient(SCALED_X, SCALED_Y))
    error = rng.normal(size=Y.shape)
    close(net.backpropagate(X, error) * X.std(0), bare.backpropagate(SCALED_X, error * Y.std(0)))
    close(net.gradients, bare.gradients)


def test_the_record_goes_with_the_weights(pair):
    net, bare = pair
    for twin in (net.copy(), pickle.loads(pickle.dumps(net)), fg.load(saved(net)), fg.Transfer(net).build()):
        close(twin.predict(X), answer(bare))
    net.fit(SCALED_X, SCALED_Y, normalize=False)
    bare.fit(SCALED_X, SCALED_Y)
    close(fg.load(saved(net)).predict(SCALED_X), bare.predict(SCALED_X))


def test_exports_do_as_training_did(pair):
    torch, runtime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
    net, bare = pair
    fg.to_onnx(net, file := io.BytesIO())
    close(runtime.InferenceSession(file.getvalue()).run(None, {"input": X})[0], answer(bare))
    module = fg.to_torch(net)
    close(module(torch.from_numpy(X)).detach(), answer(bare))
    close(fg.from_torch(module, (3,)).predict(X), answer(bare))
    close(fg.to_torch(net, normalize=False)(torch.from_numpy(SCALED_X)).detach(), bare.predict(SCALED_X))


def test_without_a_record_the_call_is_refused(pair):
    net, bare = pair
    wanted, file = answer(bare), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved(net))) as ours, zipfile.ZipFile(file, "w") as as_from_java:
        for name in set(ours.namelist()) - {"flatgrad.json"}:
            as_from_java.writestr(name, ours.read(name))
    bare.normalizer = net.normalizer  # assigned after training
    for unknown in (fg.load(file.getvalue()), bare):
        for call in (unknown.fit, unknown.train_batch, unknown.score, lambda x, y, net=unknown: net.predict(x)):
            with pytest.raises(fg.ConfigurationError, match=r"normalize=True.*normalize=False"):
                call(X, Y)
        close(unknown.predict(X, normalize=True), wanted)
        unknown.normalizes = True
        close(unknown.predict(X), wanted)


def test_an_autoencoder_pretrains_and_decodes_in_the_units_of_the_data():
    net, bare = (fg.MultiLayerNetwork([fg.VariationalAutoencoder(2)], (3,), seed=0) for _ in range(2))
    net.normalizer, codes = fg.Standardizer().fit(X), rng.normal(size=(5, 2))
    net.pretrain(X, normalize=True)
    bare.pretrain(SCALED_X)
    close(fg.reconstruction_log_probability(net, X), fg.reconstruction_log_probability(bare, SCALED_X))
    close(fg.decode(net, codes), fg.decode(bare, codes) * X.std(0) + X.mean(0))


def test_a_normalizer_fitted_in_another_order_scales_by_name(pair):
    _, bare = pair
    other, labels = FRAME[list("cab")], LABELS[list("vu")]
    net = network(fg.Standardizer().fit(other, labels))
    history = net.fit(FRAME, LABELS, normalize=True, validation_data=(other, labels))
    close(history.validation_scores[-1], bare.score(SCALED_X, SCALED_Y))
    for twin in (net, fg.load(saved(net))):
        for x in (X, FRAME, other):
            close(twin.predict(x), answer(bare))
    close(twin.normalizer.transform(other), SCALED_X)
    close(fg.load_normalizer(saved(net)).transform(other), SCALED_X)


def test_arrays_have_the_columns_of_the_normalizer_that_they_went_through(pair):
    net = network(fg.Standardizer().fit(FRAME, LABELS))
    net.fit(X, Y, normalize=True)
    close(net.predict(FRAME[list("cab")]), answer(pair[1]))


@pytest.mark.parametrize("names", ["abd", "CAB", "ab", "abcd", "aab"])
def test_names_that_partly_match_are_refused(names):
    net, frame = network(), pd.DataFrame(np.ones((2, len(names))), columns=list(names))
    net.fit(FRAME / 1000, SCALED_Y)
    for call in (net.predict, fg.Standardizer().fit(FRAME).transform):
        with pytest.raises(fg.DataError, match="must have the columns of fitting, 'a', 'b', 'c'"):
            call(frame)


def test_names_of_a_refused_batch_or_a_replaced_output_are_not_kept():
    net = network()
    with pytest.raises(fg.ShapeError):
        net.fit(FRAME.assign(d=1), LABELS)
    net.fit(FRAME / 1000, LABELS / 1000)
    net = fg.Transfer(net).replace(1, fg.Output(1, "identity", "mse")).build()
    net.fit(FRAME / 1000, LABELS[["v"]] / 1000)
    assert net.engine.validator.column_names == {"x/input": ["a", "b", "c"], "y/1": ["v"]}

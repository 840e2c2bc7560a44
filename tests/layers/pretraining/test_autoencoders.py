import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits

import flatgrad as fg
from flatgrad.layers.pretraining.reconstructions import Bernoulli, Composite, Exponential, Gaussian, LossReconstruction
from tests.layers.sequence.support import MASK, assert_close, check_all_gradients, network, params_of, sigmoid

WIDTH = 5
X = np.random.default_rng(0).uniform(0.05, 0.95, (len(MASK), WIDTH))
STEPS = np.random.default_rng(0).uniform(0.05, 0.95, (len(MASK), WIDTH, MASK.shape[1]))
ROW_MASK = np.array([1.0, 0.0, 1.0, 1.0])
MIXED = Composite([(2, "gaussian"), (1, "exponential"), (2, "bernoulli")])


def vae(distribution="gaussian", **options):
    return fg.VariationalAutoencoder(
        2, "tanh", encoder_sizes=(4, 3), decoder_sizes=[3], distribution=distribution, **options
    )


def pretraining_loss(net, x, mask=None):
    """The summed loss, always with the first iteration's noise. The network must have a learning rate of 0."""
    net.iteration = 0
    return len(x) * net.pretrain(x, batch_size=len(x), shuffle=False, mask=mask).scores[0]


def still(layer, backend, x=X):
    return network([layer], backend, x.shape[1:], updater=fg.Sgd(0))


PRETRAINED = {
    "plain": (fg.AutoEncoder(3, "tanh", corruption=0), X, None),
    "corrupted": (fg.AutoEncoder(3, "sigmoid", loss="xent", dropout=0.2), X, ROW_MASK),
    "sparse": (fg.AutoEncoder(3, "sigmoid", sparsity=0.1), X, None),
    "sparse steps": (fg.AutoEncoder(3, "sigmoid", sparsity=0.1), STEPS, MASK),
    "gaussian": (vae(Gaussian("tanh"), latent_activation="softsign"), X, None),
    "bernoulli": (vae("bernoulli", n_samples=3), X, ROW_MASK),
    "bernoulli, other activation": (vae(Bernoulli("hard_sigmoid")), X, None),
    "exponential": (vae(Exponential("tanh")), X, None),
    "loss": (vae(LossReconstruction("sigmoid", "l2"), n_samples=2), X, ROW_MASK),
    "composite steps": (vae(MIXED, n_samples=2), STEPS, MASK),
    "no hidden layers": (fg.VariationalAutoencoder(2, encoder_sizes=(), decoder_sizes=()), X, None),
}


@pytest.mark.parametrize("layer", [fg.AutoEncoder(3, loss="l2"), vae(LossReconstruction(loss="l2"))])
def test_dropout_leaves_what_is_to_be_rebuilt(layer):
    net = still(layer.with_core(dropout=0.5), "cpu")
    net.params[:] = 0
    assert pretraining_loss(net, X) == pytest.approx((X**2).sum())


@pytest.mark.parametrize(("layer", "x", "mask"), PRETRAINED.values(), ids=PRETRAINED)
def test_pretraining_takes_the_true_gradient(backend, layer, x, mask):
    net = still(layer, backend, x)
    net.gradients[:] = np.nan
    pretraining_loss(net, x, mask)
    analytic, start, h = net.gradients.copy(), net.params.copy(), 1e-6
    for param in net.graph.params:
        direction = np.zeros_like(start)
        direction[param.start : param.stop] = np.random.default_rng(0).normal(size=param.spec.size)
        losses = []
        for step in (h, -h):
            net.params = start + step * direction
            losses.append(pretraining_loss(net, x, mask))
        assert analytic @ direction == pytest.approx((losses[0] - losses[1]) / (2 * h), rel=1e-5), param.key


def test_the_autoencoders_loss(backend):
    net = still(fg.AutoEncoder(3, "sigmoid", corruption=0, loss="l2", sparsity=0.1), backend)
    p, real = params_of(net), X[ROW_MASK > 0]
    code = sigmoid(real @ p["W"] + p["b"])
    error = sigmoid(code @ p["W"].T + p["vb"]) - real
    assert_close(net.predict(real), code)
    assert_close(pretraining_loss(net, X, ROW_MASK), (error**2).sum() + 3 * ((code.mean(axis=0) - 0.1) ** 2).sum())


def test_corruption_zeroes_inputs_but_not_targets(backend):
    ones = np.ones((2000, WIDTH))
    net = still(fg.AutoEncoder(WIDTH, corruption=0.3), backend)
    net.params[:] = 0
    net.param_table["0_W"][...] = np.eye(WIDTH)
    assert pretraining_loss(net, ones) / len(ones) == pytest.approx(0.3, abs=0.02)


def mixed_likelihood(z, x):
    gaussian = stats.norm.logpdf(x[:, :2], z[:, :2], np.exp(z[:, 2:4] / 2))
    exponential = stats.expon.logpdf(x[:, 2:3], scale=np.exp(-z[:, 4:5]))
    bernoulli = stats.bernoulli.logpmf(x[:, 3:], sigmoid(z[:, 5:]))
    return gaussian.sum() + exponential.sum() + bernoulli.sum()


def test_the_variational_loss_is_divergence_minus_expected_likelihood(backend):
    x = np.concatenate([X[:, :3], X[:, 3:].round()], axis=1)
    net = still(vae(MIXED, n_samples=20_000), backend)
    p = params_of(net)
    hidden = np.tanh(np.tanh(x @ p["e0W"] + p["e0b"]) @ p["e1W"] + p["e1b"])
    mean, log_variance = (hidden @ p[name + "W"] + p[name + "b"] for name in ("pZXMean", "pZXLogStd2"))
    assert_close(net.predict(x), mean)

    def likelihood(noise):
        codes = mean + np.exp(log_variance / 2) * noise
        return mixed_likelihood(np.tanh(codes @ p["d0W"] + p["d0b"]) @ p["pXZW"] + p["pXZb"], x)

    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    rule = list(zip(nodes, weights / weights.sum(), strict=True))
    expected = sum(u * v * likelihood(np.array([a, b])) for a, u in rule for b, v in rule)
    divergence = -0.5 * (1 + log_variance - mean**2 - np.exp(log_variance)).sum()
    assert pretraining_loss(net, x) == pytest.approx(divergence - expected, rel=2e-3)


@pytest.mark.parametrize("layer", [fg.AutoEncoder(3, "tanh"), vae()], ids=["denoising", "variational"])
class TestUnderSupervision:
    @pytest.mark.parametrize("dl4j_masks", [False, True])
    def test_gradients(self, backend, layer, dl4j_masks):
        net = network([layer, fg.LossLayer()], backend, (WIDTH,), dl4j_masks=dl4j_masks)
        assert net.activations(X, 0, mask=ROW_MASK)[1].any() == dl4j_masks
        check_all_gradients(net, X, ROW_MASK)

    def test_each_kind_of_training_moves_only_its_own_parameters_and_state(self, backend, layer):
        options = {"updater": fg.Nesterovs(0.05), "l1": 0.01, "l2": 0.01, "weight_decay": 0.01}
        net = network([fg.Dense(4), layer, fg.Output(2)], backend, (WIDTH,), **options)
        net.updater.state[:] = 0.01  # one value per parameter, in the same order

        def moved_by(train):
            before = net.params.copy(), net.updater.state.copy()
            train()
            return [
                {param.key for param in net.graph.params if (old != new)[param.start : param.stop].any()}
                for old, new in zip(before, (net.params, net.updater.state), strict=True)
            ]

        keys = set(net.param_table)
        decoding = {key for key in keys if key.startswith(("1_vb", "1_pZXLogStd2", "1_d", "1_pXZ"))}
        assert moved_by(lambda: net.pretrain(X)) == [{key for key in keys if key.startswith("1_")}] * 2
        assert moved_by(lambda: net.fit(X, [0, 1, 1, 0])) == [keys - decoding] * 2


@pytest.mark.parametrize(
    "layer",
    [fg.AutoEncoder(24, "sigmoid"), fg.VariationalAutoencoder(4, "relu", distribution="bernoulli")],
    ids=["denoising", "variational"],
)
def test_pretraining_learns_the_digits(layer):
    images = load_digits().images[:, None] / 16
    net = fg.MultiLayerNetwork([layer], (1, 8, 8), updater=fg.Adam(0.01), seed=0)
    history = net.pretrain(images, epochs=5)
    assert history.epoch_scores[-1] < 0.6 * history.scores[0]


def test_variational_parameters_are_in_dl4j_order():
    table = fg.MultiLayerNetwork([vae()], (WIDTH,)).param_table
    shapes = {"e0": (5, 4), "e1": (4, 3), "pZXMean": (3, 2), "pZXLogStd2": (3, 2), "d0": (2, 3), "pXZ": (3, 10)}
    assert list(table) == [f"0_{name}{kind}" for name in shapes for kind in "Wb"]
    assert {name: table[f"0_{name}W"].shape for name in shapes} == shapes


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: fg.AutoEncoder(2, corruption=1.5), fg.ConfigurationError, "corruption"),
        (lambda: vae("poisson"), fg.ConfigurationError, "gaussian, bernoulli, exponential"),
        (lambda: fg.VariationalAutoencoder(2, encoder_sizes=[3, 0]), fg.ConfigurationError, "encoder_sizes"),
        (lambda: Composite(["gaussian"]), fg.ConfigurationError, "pairs"),
        (lambda: fg.MultiLayerNetwork([vae(MIXED)], (6,)), fg.ShapeError, "cover 5 features, but there are 6"),
    ],
)
def test_mistakes(build, error, message):
    with pytest.raises(error, match=message):
        build()

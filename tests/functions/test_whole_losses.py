"""Losses on whole tensors, label smoothing and `loss_weight`, beside PyTorch."""

import io

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.expr import log, softplus

torch = pytest.importorskip("torch")
F = torch.nn.functional
RNG = np.random.default_rng(0)


class Dice(fg.losses.Loss):
    def per_example(self, ops, output, label):
        axes = range(1, output.ndim)
        return 1 - (2 * ops.sum(output * label, axes) + 1) / (ops.sum(output + label, axes) + 1)


class Gaussian(fg.losses.Loss):
    def label_width(self, n_out):
        return n_out // 2

    def per_example(self, ops, output, label):
        mean, variance = output[:, :1], softplus(output[:, 1:])
        return (log(variance) + (label - mean) ** 2 / variance) / 2


def check(head, z, y, expected, **factors):
    """The score and the gradient of a lone output layer, against the sum that `expected` gives for a tensor."""
    net = fg.MultiLayerNetwork([head], z.shape[1:])
    total = expected(given := torch.tensor(z, requires_grad=True)).sum()
    total.backward()
    assert net.score(z, y, **factors) == pytest.approx(total.item() / len(z), rel=1e-5)
    if "sample_weight" not in factors:
        np.testing.assert_allclose(net.input_gradient(z, y, **factors), given.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("factors", [(), ("label_mask",), ("label_mask", "sample_weight")], ids="+".join)
def test_dice_leaves_masked_pixels_out(factors):
    z, y = RNG.normal(size=(5, 3, 4, 6)), RNG.integers(3, size=(5, 4, 6))
    given = {"label_mask": RNG.integers(2, size=y.shape), "sample_weight": RNG.uniform(size=5)}
    given = {name: given[name] for name in factors}
    shown = torch.tensor(given.get("label_mask", np.ones(y.shape)))[:, None]

    def expected(z):
        a, labels = z.softmax(1) * shown, F.one_hot(torch.tensor(y)).movedim(-1, 1) * shown
        dice = 1 - (2 * (a * labels).sum((1, 2, 3)) + 1) / ((a + labels).sum((1, 2, 3)) + 1)
        return dice * torch.tensor(given.get("sample_weight", 1))

    check(fg.CnnLoss("softmax", Dice()), z, y, expected, **given)


def test_a_gaussian_likelihood_per_step_takes_any_weights():
    z, y, mask = RNG.normal(size=(5, 2, 7)), RNG.normal(size=(5, 7)), RNG.choice([0, 0.5, 1], (5, 7))

    def expected(z):
        return F.gaussian_nll_loss(z[:, 0], torch.tensor(y), F.softplus(z[:, 1]), reduction="none") * torch.tensor(mask)

    check(fg.RnnLoss("identity", Gaussian()), z, y, expected, label_mask=mask)


def test_a_subclass_of_a_built_in_loss_follows_its_own_formula():
    class WithEntropy(fg.losses.MCXENT):
        def per_example(self, ops, output, label):
            return ops.sum((0.1 * output - label) * log(output), 1)

    z, actions, advantages = RNG.normal(size=(6, 3)), RNG.integers(3, size=6), RNG.normal(size=6)

    def expected(z):
        policy = torch.distributions.Categorical(logits=z)
        return -policy.log_prob(torch.tensor(actions)) * torch.tensor(advantages) - 0.1 * policy.entropy()

    check(fg.LossLayer("softmax", WithEntropy()), z, np.eye(3)[actions] * advantages[:, None], expected)


def test_what_a_whole_loss_cannot_mean_is_refused():
    class Total(fg.losses.Loss):
        def per_example(self, ops, output, label):
            return ops.sum(output * label)

    z = RNG.uniform(size=(4, 3))
    for loss, factors, message in [
        (Total(), {}, r"must give shape \(4, 1\)"),
        (Dice(weights=[1, 2, 3]), {}, "a column for each"),
        (Dice(), {"label_mask": z}, "whose weights differ"),
        (lambda output, label: ((output - label) ** 2).sum(), {}, "define per_example"),
    ]:
        with pytest.raises(fg.FlatgradError, match=message):
            fg.MultiLayerNetwork([fg.LossLayer("sigmoid", loss)], (3,)).score(z, z, **factors)


@pytest.mark.parametrize("loss", ["mcxent", "logit_cross_entropy", fg.losses.MCXENT(weights=[1, 2, 0.5])], ids=repr)
@pytest.mark.parametrize("is_dense", [False, True])
def test_label_smoothing_among_classes(loss, is_dense):
    z, y = RNG.normal(size=(6, 3)), RNG.integers(3, size=6)
    weight = None if isinstance(loss, str) else torch.tensor(loss.weights, dtype=torch.float64)
    check(
        fg.LossLayer("identity" if "logit" in str(loss) else "softmax", loss, label_smoothing=0.2, loss_weight=0.5),
        z,
        np.eye(3)[y] if is_dense else y,
        lambda z: 0.5 * F.cross_entropy(z, torch.tensor(y), weight, label_smoothing=0.2, reduction="sum"),
    )


def test_label_smoothing_of_yes_and_no():
    z, y = RNG.normal(size=(6, 3)), RNG.integers(2, size=(6, 3))
    smoothed = torch.tensor(np.where(y, 0.9, 0.1))
    head = fg.LossLayer("sigmoid", label_smoothing=0.2)
    check(head, z, y, lambda z: F.binary_cross_entropy_with_logits(z, smoothed, reduction="sum"))
    with pytest.raises(fg.ConfigurationError, match="label_smoothing is for classes"):
        fg.Output(3, loss="mse", label_smoothing=0.1)


def test_loss_weights_scale_each_heads_share_of_the_gradient():
    x, y = RNG.normal(size=(8, 4)), {"kind": RNG.integers(3, size=8), "size": RNG.normal(size=(8, 1))}
    vertices = {
        "trunk": (fg.Dense(5, "tanh"), "x"),
        "kind": (fg.Output(3, loss_weight=2), "trunk"),
        "size": (fg.Output(1, loss="mse", loss_weight=0.3), "trunk"),
    }
    net = fg.ComputationGraph({"x": (4,)}, vertices, ["kind", "size"], seed=0)
    params = {key: torch.tensor(view, dtype=torch.float64, requires_grad=True) for key, view in net.param_table.items()}
    trunk = (torch.tensor(x) @ params["trunk_W"] + params["trunk_b"]).tanh()
    kind, size = (trunk @ params[f"{name}_W"] + params[f"{name}_b"] for name in y)
    total = 2 * F.cross_entropy(kind, torch.tensor(y["kind"])) + 0.3 * F.mse_loss(size, torch.tensor(y["size"]))
    total.backward()
    assert net.compute_gradients(x, y) == pytest.approx(total.item(), rel=1e-5)
    for key, param in params.items():
        np.testing.assert_allclose(net.gradient_table[key] / 8, param.grad, rtol=1e-4, atol=1e-6)


def test_a_file_keeps_all_three_and_warns_of_each():
    net = fg.MultiLayerNetwork([fg.Output(3, "softmax", Dice(), loss_weight=0.3, label_smoothing=0.1)], (4,))
    with pytest.warns(fg.FlatgradWarning) as caught:
        fg.save(net, file := io.BytesIO())
    assert all(word in " ".join(str(each.message) for each in caught) for word in ("Dice", "weight", "smoothing"))
    assert fg.load(io.BytesIO(file.getvalue()), custom=[Dice]).layers == net.layers

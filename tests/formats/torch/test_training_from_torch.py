"""A network from `from_torch` trains as its module would, and hands its weights back."""

import numpy as np
import pytest

import flatgrad as fg

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
RNG = np.random.default_rng(0)


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.words, self.cells = nn.Embedding(7, 4, padding_idx=0), kind(4, 4, batch_first=True)
        self.frozen, self.out = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.frozen(self.cells(self.words(x))[0][:, -1]))


def test_frozen_weights_padding_and_logits_train_as_in_pytorch():
    module, twin, x, y = Tagger(nn.GRU), Tagger(nn.GRU), RNG.integers(7, size=(9, 5)), RNG.integers(3, size=9)
    net = fg.from_torch(module, (5,), loss="mcxent", updater=fg.Sgd(0.5))
    score, loss = net.train_batch(x, y), F.cross_entropy(module(torch.tensor(x)), torch.tensor(y))
    loss.backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    twin.frozen.load_state_dict(module.frozen.state_dict())
    fg.copy_to_torch(net, twin)
    assert score == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(twin.state_dict(), module.state_dict())


def test_weights_go_back_through_summed_biases_and_statistics():
    images = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 3))
    for module, x in ((Tagger(nn.LSTM), RNG.integers(7, size=(9, 5))), (images, RNG.random((9, 2, 3, 3), "f"))):
        net = fg.from_torch(module, x.shape[1:], loss="mcxent")
        net.fit(x, np.arange(9) % 3, epochs=5)
        fg.copy_to_torch(net, module)
        np.testing.assert_allclose(module.eval()(torch.tensor(x)).detach(), net.predict(x), atol=1e-5)


@pytest.mark.parametrize(("width", "y"), [(3, [0, 1, 2, 1]), (3, np.eye(3)[[0, 1, 2, 1]]), (1, [0, 1, 1, 0])])
def test_classes_under_the_assumed_loss_are_refused(width, y):
    net, x = fg.from_torch(nn.Linear(2, width), (2,)), np.ones((4, 2))
    for train in (net.fit, net.train_batch, net.compute_gradients):
        with pytest.raises(fg.ConfigurationError, match='loss="mcxent"'):
            train(x, np.array(y))
    net.fit(x, RNG.normal(size=(4, width)))
    net.fit(x, y)  # it is known to be a regression now
    assert net.iteration == 2


def test_a_partly_frozen_module_is_refused():
    module = nn.Linear(2, 3)
    module.weight.requires_grad_(False)
    with pytest.raises(fg.UnsupportedError, match="partly frozen"):
        fg.from_torch(module, (2,))


def test_a_module_that_ends_in_a_convolution_gets_its_loss():
    module, x, y = nn.Conv2d(1, 2, 3), RNG.random((4, 1, 5, 5), "f"), RNG.integers(2, size=(4, 3, 3))
    expected = F.cross_entropy(module(torch.tensor(x)), torch.tensor(y), reduction="sum").item() / 4
    assert fg.from_torch(module, (1, 5, 5), loss="mcxent").score(x, y) == pytest.approx(expected, rel=1e-5)


def test_a_refusal_points_to_train_step():
    with pytest.raises(fg.UnsupportedError, match="TrainStep"):
        fg.from_torch(nn.Sequential(nn.Linear(2, 4), nn.GLU()), (2,))

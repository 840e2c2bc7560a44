"""TrainStep beside eager PyTorch, on twin modules in float64."""

import copy
import io
import math
import random
import warnings
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import flatgrad as fg
from flatgrad.torch import TrainStep
from tests.torch.support import programs


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def batch(rows=8):
    return torch.randn(rows, 4, dtype=torch.float64), torch.randint(3, (rows,))


def classify(module, x, y):
    return F.cross_entropy(module(x), y)


def momentum(params):
    return optim.SGD(params, 0.1, momentum=0.9)


class Twins:
    """Iterating gives our module and optimizer, and then PyTorch's."""

    def __init__(self, loss=classify, make=mlp, optimizer=momentum, clip=None, strict=True):
        torch.manual_seed(0)
        self.module, self.loss, self.clip = make().double(), loss, clip
        self.twin = copy.deepcopy(self.module)
        self.optimizer, self.twin_optimizer = optimizer(self.module.parameters()), optimizer(self.twin.parameters())
        self.step = TrainStep(
            self.module, self.optimizer, lambda *a, **k: loss(self.module, *a, **k), clip, strict=strict
        )

    def __iter__(self):
        return iter([(self.module, self.optimizer), (self.twin, self.twin_optimizer)])

    def eager(self, *args, **kwargs):
        self.twin_optimizer.zero_grad()
        (value := self.loss(self.twin, *args, **kwargs)).backward()
        if self.clip:
            nn.utils.clip_grad_norm_(self.twin.parameters(), self.clip)
        self.twin_optimizer.step()
        return value.detach()

    def __call__(self, *args, **kwargs):
        torch.testing.assert_close(self.step(*args, **kwargs), self.eager(*args, **kwargs))
        self.agree()

    def agree(self):
        torch.testing.assert_close(self.module.state_dict(), self.twin.state_dict())
        torch.testing.assert_close(*([p.grad for p in module.parameters()] for module, _ in self))
        torch.testing.assert_close(*(optimizer.state_dict()["state"] for _, optimizer in self), check_dtype=False)

    def run(self, steps=3):
        for _ in range(steps):
            self(*batch())
        return self


OPTIMIZERS = [
    (optim.SGD, {"lr": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "betas": (0.0, 0.5)}),
    (optim.Adam, {"weight_decay": 0.1, "lr": torch.tensor(0.0625, dtype=torch.float64)}),
    (optim.AdamW, {"weight_decay": 0.3, "eps": 1e-3}),
    (optim.RMSprop, {"eps": 1e-3}),
    (optim.RMSprop, {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2, "weight_decay": 0.1}),
    (optim.Adadelta, {"rho": 0.5, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
@pytest.mark.thorough
def test_optimizers(kind, options):
    def grouped(params):
        first, *rest = params
        return kind([{"params": [first], "lr": 0.03}, {"params": rest}], **options)

    Twins(optimizer=grouped, clip=0.5).run(5)


def test_tensors_stay_where_they_are_and_share_no_memory():
    twins = Twins(optimizer=optim.Adam, clip=0.5)
    places = [p.data_ptr() for p in twins.module.share_memory().parameters()]
    params = list(twins.run(2).module.parameters())
    assert [p.data_ptr() for p in params] == places
    assert all(p.is_shared() for p in params)
    moments = [state[name] for state in twins.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    for tensor in (*params, *(p.grad for p in params), *moments):  # torch.save writes a tensor's whole storage
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@pytest.mark.thorough
def test_parameters_keep_their_memory_format():
    def make():
        return nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten()).to(memory_format=torch.channels_last)

    twins = Twins(make=make, clip=0.5)
    for _ in range(3):
        twins(torch.randn(4, 2, 3, 3, dtype=torch.float64), torch.randint(3, (4,)))
    assert twins.module[0].weight.is_contiguous(memory_format=torch.channels_last)


def reload(module, optimizer):
    torch.save([module.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    for holder, state in zip((module, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        holder.load_state_dict(state)


CHANGES = {
    "eval": lambda m, o: m.eval(),
    "freeze": lambda m, o: m[0].requires_grad_(False),
    "in place": lambda m, o: m[0].weight.data.mul_(2),
    "new data": lambda m, o: setattr(m[0].weight, "data", m[0].weight.data.clamp(-0.1, 0.1)),
    "new buffer": lambda m, o: setattr(m[1], "running_mean", torch.ones(6).double()),
    "new layer": lambda m, o: m.__setitem__(2, nn.Sigmoid()),
    "rate": lambda m, o: o.param_groups[0].update(lr=0.5),
    "option": lambda m, o: o.param_groups[0].update(weight_decay=0.5),
    "cleared state": lambda m, o: o.state.clear(),
    "zero_grad": lambda m, o: o.zero_grad(),
    "eager step": lambda m, o: o.step(),
    "reload": reload,
    "new group": lambda m, o: o.add_param_group({"params": [nn.Parameter(torch.ones(2).double())]}),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.thorough
def test_changes_are_noticed(change):
    twins = Twins().run(2)
    for pair in twins:
        change(*pair)
    twins.run(2)


@pytest.mark.thorough
def test_a_scheduler_needs_no_new_program():
    twins = Twins()
    schedulers = [optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 6) for _, optimizer in twins]
    with warnings.catch_warnings(action="error"):
        for _ in range(5):
            twins.run(1)
            for scheduler in schedulers:
                scheduler.step()
    assert len(programs(twins.step)) == 1


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient * ctx.saved_tensors[0].cos(), None


def written_through_views(m, x, y):
    out = x.new_zeros(len(x), 5)
    column = out[:, 2]
    out[:, 1:4] = m(x)
    out[::2, 2:].mul_(3)
    out[out > 0.5] = 0.25
    return (out.sum(1) * column.exp()).mean()


def penalized(m, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(m(x).square().sum(), x, create_graph=True)
    return slope.square().mean()


def with_target(m, x, y):
    with torch.no_grad():
        target = m(x.flip(0))
    return F.mse_loss(m(x), target) + (m(x).detach() * m(x)).mean()


def with_state(m, x, y):
    m[1].running_mean = 0.5 * m[1].running_mean + m[0](x).mean(0).detach()
    with torch.no_grad():
        m[3].weight.clamp_(-0.2, 0.2)
    return (m[3](m[0](x) - m[1].running_mean) * m[1].weight[:3]).square().mean()


def aligned(m, x, y):
    targets, lengths = torch.stack([y[:2] % 2 + 1, y[2:4] % 2 + 1]), torch.tensor([2, 1])
    return F.ctc_loss(m(x).view(4, 2, 3).log_softmax(2), targets, y[:2] % 2 + 3, lengths)


LOSSES = {
    "views": written_through_views,
    "inner gradient": penalized,
    "no_grad": with_target,
    "state": with_state,
    "ctc": aligned,
    "cumulative average": lambda m, x, y: setattr(m[1], "momentum", None) or classify(m, x, y),
    "own function": lambda m, x, y: Reversal.apply(m(x) * 3, 0.5).square().mean(),
    "mask": lambda m, x, y: m(x)[y > 0].sum(),
    "one_hot": lambda m, x, y: (F.one_hot(y, 3) * m(x)).mean(),
    "checked by torch": lambda m, x, y: F.gaussian_nll_loss(m(x), x[:, :3], m(x).exp()),
    "distributions": lambda m, x, y: -torch.distributions.Dirichlet(m(x).exp()).log_prob(x[:, :3].softmax(1)).mean(),
    "einsum": lambda m, x, y: torch.einsum("bi,bj,bk->ijk", m(x), x, m(x)).square().mean(),
    "checkpoint": lambda m, x, y: torch.utils.checkpoint.checkpoint(m[0], x, use_reentrant=False).square().mean(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.thorough
def test_losses(loss):
    import torch.utils.checkpoint  # noqa: F401

    Twins(loss).run()


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM, lambda *a, **k: nn.LSTM(*a, proj_size=2, **k)])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True, "bias": False}])
@pytest.mark.thorough
def test_recurrent_layers(kind, options):
    def loss(m, x, y):
        outputs, state = m(x.view(4, 2, 4))
        return m(x.view(4, 2, 4), state)[0].square().mean() + outputs.sin().mean()

    Twins(loss, lambda: kind(4, 3, **options)).run(2)


def test_numbers_and_structures_as_arguments():
    twins = Twins(lambda m, data, *, weight, step: classify(m, **data) * weight * min(1.0, step / 3))
    for step in range(1, 6):
        twins(dict(zip("xy", batch(), strict=True)), weight=step / 7, step=step)
    assert len(programs(twins.step)) == 2


@pytest.mark.thorough
def test_numbers_that_python_needs_choose_the_program():
    twins = Twins(lambda m, x, y, count, rate: sum(m(x)[i].sum() for i in range(count)) * math.exp(rate))
    for count in (2, 3, 2):
        twins(*batch(), count, count / 10)


@pytest.mark.thorough
def test_two_steps_share_a_module():
    twins = Twins(optimizer=lambda params: momentum(list(params)[:2]))
    others = [optim.Adam(module[3].parameters(), 0.1) for module, _ in twins]
    second = TrainStep(twins.module, others[0], lambda x, y: -classify(twins.module, x, y))
    for _ in range(3):
        twins.step(*(data := batch()))
        twins.eager(*data)
        second(*data)
        others[1].zero_grad()
        (-classify(twins.twin, *data)).backward()
        others[1].step()
    torch.testing.assert_close(twins.module.state_dict(), twins.twin.state_dict())
    assert len(programs(twins.step)) == len(programs(second)) == 1


@pytest.mark.filterwarnings("ignore:flatgrad cannot compile with PyTorch")
def test_any_declared_pytorch_trains_compiled_or_not():
    twins = Twins(strict=False)
    for _ in range(2):
        twins(*batch())


def test_fit_is_the_loop_over_batches():
    twins, (x, y) = Twins(), batch(45)
    torch.manual_seed(1)
    history = twins.step.fit(x, y, epochs=2, batch_size=8)
    torch.manual_seed(1)
    losses = [twins.eager(x[rows], y[rows]).item() for _ in range(2) for rows in torch.randperm(45).split(8)]
    assert history.scores == pytest.approx(losses)
    twins.agree()


def test_fit_repeats_a_step_without_python_and_draws_as_single_calls_do():
    def dropping():
        return nn.Sequential(nn.Dropout(0.3), mlp())

    (x, y), whole, single = batch(84), Twins(make=dropping, clip=0.5), Twins(make=dropping, clip=0.5)
    torch.manual_seed(1)
    with mock.patch.object(whole.step, "_train", wraps=whole.step._train) as calls:
        history = whole.step.fit(x, y, epochs=2, batch_size=8)
    torch.manual_seed(1)
    losses = [single.step(x[rows], y[rows]).item() for _ in range(2) for rows in torch.randperm(84).split(8)]
    assert calls.call_count == 4  # each epoch's first batch, and its short last one
    assert history.scores == pytest.approx(losses)
    for own, other in zip(whole.module.parameters(), single.module.parameters(), strict=True):
        torch.testing.assert_close((own, own.grad), (other, other.grad))


@pytest.mark.parametrize("effect", ["counter", "log", "draw", "split"])
def test_fit_runs_the_python_of_every_step(effect):
    def loss(module, x, y):
        value = classify(module, x, y)
        if effect == "counter":
            module.count += 1
            return value / module.count
        if effect == "log":
            module.seen.append(value.detach())
        if effect == "split" and value > 1.1:
            return value * 2
        return value * random.random() if effect == "draw" else value

    twins, (x, y) = Twins(loss), batch(64)
    for module, _ in twins:
        module.count, module.seen = 0, []
    random.seed(0)
    history = twins.step.fit(x, y, batch_size=8, shuffle=False)
    random.seed(0)
    assert history.scores == pytest.approx(
        [twins.eager(*pair).item() for pair in zip(x.split(8), y.split(8), strict=True)]
    )
    torch.testing.assert_close((twins.module.count, twins.module.seen), (twins.twin.count, twins.twin.seen))


def test_fit_stops_before_a_bad_batch():
    twins, (x, y) = Twins(), batch(64)
    x[42, 0] = math.nan
    with pytest.raises(fg.TrainingError):
        twins.step.fit(x, y, batch_size=8, shuffle=False)
    for rows in torch.arange(40).split(8):
        twins.eager(x[rows], y[rows])
    torch.testing.assert_close(twins.module.state_dict(), twins.twin.state_dict())


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [(lambda x, y: (x * math.nan, y), fg.TrainingError), (lambda x, y: (x, y + 3), fg.DataError)],
)
def test_a_bad_batch_changes_nothing(spoil, error, is_first):
    twins = Twins().run(0 if is_first else 1)
    with pytest.raises(error):
        twins.step(*spoil(*batch()))
    twins.agree()
    twins.run(1)


@pytest.mark.parametrize(
    ("loss", "named"),
    [
        (lambda m, x, y: torch.linalg.svdvals(m(x)).sum(), "svd"),
        (lambda m, x, y: m(x + torch.rand(4, generator=torch.Generator().manual_seed(1))).square().sum(), "rand"),
    ],
)
def test_a_fallback_names_the_operator_and_the_line(loss, named):
    pattern = rf"{named}.*test_step\.py, line {loss.__code__.co_firstlineno}\."
    with pytest.warns(fg.FlatgradWarning, match=pattern) as warned:
        Twins(loss, strict=False).run(2)
    assert sum(each.category is fg.FlatgradWarning for each in warned) == 1
    twins = Twins(loss)
    for _ in range(2):
        with pytest.raises(fg.UnsupportedError, match=pattern):
            twins.step(*batch())
    twins.agree()


D = torch.distributions
DRAWS = {
    "dropout": (lambda one: F.dropout(one, 0.2), 1, 0.5),
    "channels": (lambda one: F.dropout1d(one[:, None], 0.5), 1, 1),
    "normal": (lambda one: D.Normal(2 * one, 3).rsample(), 2, 3),
    "sample": (lambda one: D.Normal(2 * one, 3).sample(), 2, 3),
    "uniform": (lambda one: torch.empty_like(one).uniform_(1, 3), 2, 3**-0.5),
    "integers": (lambda one: torch.randint(2, 4, one.shape), 2.5, 0.5),
    "bernoulli": (lambda one: torch.bernoulli(one * 0.2), 0.2, 0.4),
    "categorical": (lambda one: D.Categorical(torch.stack([one, 4 * one], 1)).sample(), 0.8, 0.4),
    "gumbel": (lambda one: F.gumbel_softmax(torch.stack([one, 4 * one], 1).log(), hard=True)[:, 1], 0.8, 0.4),
    "gamma": (lambda one: D.Gamma(one / 2, 1).sample(), 0.5, 0.5**0.5),
    "beta": (lambda one: D.Beta(2 * one, 2 * one).sample(), 0.5, 0.05**0.5),
    "permutation": (lambda one: torch.randperm(len(one)) / len(one), 0.5, 12**-0.5),
}


@pytest.mark.parametrize(("draw", "mean", "deviation"), DRAWS.values(), ids=DRAWS)
@pytest.mark.thorough
def test_draws_have_their_distribution_and_are_new_in_each_step(draw, mean, deviation):
    weights = nn.Parameter(torch.zeros(8000))
    step = TrainStep(nn.Module(), optim.SGD([weights], 0), lambda one: (draw(one).ravel() * weights).sum(), strict=True)
    first, second = [(step(torch.ones(8000)), weights.grad.clone())[1] for _ in range(2)]
    assert (first.mean().item(), first.std().item()) == pytest.approx((mean, deviation), abs=0.08 * deviation)
    assert abs(torch.corrcoef(torch.stack([first, second]))[0, 1]) < 0.05

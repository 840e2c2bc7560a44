"""The PyTorch module against `predict`, and its autograd against the network's own gradients."""

import copy
import io
import pickle

import numpy as np
import pytest

import flatgrad as fg
from tests.formats.export.cases import CASES, VARIANTS, as_dict, assert_same_outputs
from tests.support import randomize

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
Y = (X[:, 0] * X[:, 1] > 0).astype(int)


def chain(layers, shape=4, **options):
    return fg.MultiLayerNetwork(layers, shape, seed=0, **options)


def as_arrays(net, outputs):
    return {name: y.detach().numpy() for name, y in as_dict(net, outputs).items()}


@pytest.mark.parametrize(("name", "masks"), VARIANTS)
@pytest.mark.thorough
def test_every_layer_has_the_same_outputs_and_gradients(name, masks):
    case = CASES[name]
    net = case.build(dl4j_masks=masks == "DL4J's masks", dtype="float64")
    module, (x, mask) = fg.to_torch(net), case.inputs(net, 3, 7, masks != "no masks")
    tensors = {key: torch.tensor(values, requires_grad=True) for key, values in x.items()}
    outputs = as_dict(net, module(tensors, mask))
    assert_same_outputs(net, as_arrays(net, outputs), net.predict(x, mask=mask))
    single = net.copy(dtype="float32")
    assert_same_outputs(net, as_arrays(net, fg.to_torch(net).float()(x, mask)), single.predict(x, mask=mask))

    errors = {key: np.random.default_rng(0).normal(size=y.shape) for key, y in outputs.items()}
    sum((y * torch.tensor(errors[key])).sum() for key, y in outputs.items()).backward()
    dx = net.backpropagate(x, errors, mask=mask, training=False)
    for key, parameter in module.named_parameters():
        if parameter.requires_grad:
            ours = net.gradient_table["_".join(key.split(".")[1:])]
            np.testing.assert_allclose(
                0 if parameter.grad is None else parameter.grad, ours, rtol=1e-7, atol=1e-9, err_msg=key
            )
    if not case.indices:
        for key, ours in (dx if isinstance(dx, dict) else dict.fromkeys(x, dx)).items():
            np.testing.assert_allclose(tensors[key].grad, ours, rtol=1e-7, atol=1e-9, err_msg=key)


def test_an_optimizer_trains_the_module_and_leaves_the_network_alone():
    net = chain([fg.Frozen(fg.Dense(16)), fg.Dense(16, "relu", dropout=0.05), fg.BatchNormalization(), fg.Output(2)])
    before, module = net.params.copy(), fg.to_torch(net).train()
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(module(torch.tensor(X)).log(), torch.tensor(Y)).backward()
        optimizer.step()
    assert (module.eval()(torch.tensor(X)).argmax(1).numpy() == Y).mean() > 0.95
    np.testing.assert_array_equal(module.layers["0"].W, net.param_table["0_W"])
    np.testing.assert_array_equal(net.params, before)


@pytest.mark.parametrize("use_log_std", [True, False])
def test_a_training_step_is_the_networks_own(use_log_std):
    layers = [fg.Dense(3), fg.BatchNormalization(use_log_std=use_log_std), fg.Output(2)]
    net = randomize(chain(layers, updater=fg.Sgd(0.1), dtype="float64"))
    module = fg.to_torch(net).train()
    torch.nn.functional.nll_loss(module(X).log(), torch.tensor(Y)).backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    net.fit(X, Y, batch_size=len(X))
    for key, values in module.state_dict().items():
        np.testing.assert_allclose(values, net.param_table["_".join(key.split(".")[1:])], atol=1e-9, err_msg=key)


@pytest.mark.parametrize(
    ("layer", "mean", "variance"),
    [
        (fg.Dropout(0.2), 1, 0.25),
        (fg.Dropout(fg.MapSchedule({0: 0.5})), 1, 1),
        (fg.Dropout(fg.SpatialDropout(0.2)), 1, 0.25),
        (fg.Dropout(fg.GaussianDropout(0.2)), 1, 0.25),
        (fg.Dropout(fg.GaussianNoise(2)), 1, 4),
        (fg.ElementWiseMultiplication(weight_init="ones", weight_noise=fg.DropConnect(0.2)), 0.8, 0.16),
        (fg.Frozen(fg.Dropout(0.5)), 1, 0),
    ],
)
def test_noise_acts_in_training_only(layer, mean, variance):
    module, ones = fg.to_torch(chain([layer], (5000, 2))), torch.ones(2, 5000, 2)
    assert torch.equal(module(ones), ones)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        y = module.train()(ones).detach()
    assert (y.mean().item(), y.var().item()) == pytest.approx((mean, variance), rel=0.08)


def test_gradients_stay_finite_where_formulas_overflow():
    for name in ("sigmoid", "elu", "selu", "swish", "mish", "gelu", "softplus"):
        x = torch.tensor([[-200.0, 0, 200]], requires_grad=True)
        fg.to_torch(chain([fg.ActivationLayer(name)], 3))(x).sum().backward()
        assert x.grad.isfinite().all(), name


def test_the_module_copies_saves_and_traces_like_any_other():
    layers = [fg.Conv1D(3, 2, activation="relu"), fg.BatchNormalization(), fg.LastTimeStep(fg.LSTM(2)), fg.Output(2)]
    module, x = fg.to_torch(randomize(chain(layers, (4, None)))), torch.tensor(X).reshape(8, 4, 5)
    file, other = io.BytesIO(), fg.to_torch(chain(layers, (4, None)))
    torch.save(module, file)
    file.seek(0)
    other.load_state_dict(module.state_dict())
    exported = torch.export.export(module, (x,)).module()
    for twin in (copy.deepcopy(module), torch.load(file, weights_only=False), other, exported):
        torch.testing.assert_close(twin(x), module(x))
    assert module.to("meta")(x.to("meta")).device.type == "meta"


def test_any_vertex_name_will_do():
    names = ["a.b", "a_b", "update", ""]
    vertices = {name: (fg.Dense(2), source) for name, source in zip(names, ["x", *names], strict=False)}
    net = fg.ComputationGraph({"x": 4}, vertices, [""], seed=0)
    assert_same_outputs(net, as_arrays(net, fg.to_torch(net)(X)), net.predict(X))


def test_a_wrong_shape_is_a_clear_error():
    with pytest.raises(fg.ShapeError, match=r"examples of shape \(4,\), but has shape \(2, 5\)"):
        fg.to_torch(chain([fg.Output(2)]))(torch.zeros(2, 5))


@pytest.mark.parametrize("name", CASES)
def test_every_module_pickles(name):
    module = fg.to_torch(net := CASES[name].build())
    x, _ = CASES[name].inputs(net, 3, 7)
    again = pickle.loads(pickle.dumps(module))
    assert_same_outputs(net, as_arrays(net, again(x)), as_arrays(net, module(x)))

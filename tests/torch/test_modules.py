"""Compiled modules and methods, for inference and as a node of PyTorch's autograd."""

import copy
import pickle
import tomllib
from importlib.metadata import EntryPoint

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import flatgrad as fg
import flatgrad.torch as ft
from tests.support import ROOT
from tests.torch.support import agree, batch, programs, small_network


def test_several_forward_calls_wait_for_one_backward_pass():
    def scenario(wrap, model, optimizer):
        network, (x, _), (other, _) = wrap(model), batch(), batch()
        x.requires_grad_()
        for _ in range(2):
            scratch = other * 1
            loss = (network(x) * network(scratch).sin()).sum()
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
        with torch.inference_mode():
            return x.grad, network(other)

    assert [program.is_node for program in programs(agree(scenario))] == [True, True, False]


def test_an_unused_result_gives_its_parameters_no_gradient():
    def scenario(wrap, model, optimizer):
        heads = wrap(lambda x, h: (model[0](x), model[2](h)))
        heads(torch.randn(4, 6), torch.randn(4, 8))[1].sum().backward()
        optimizer.step()

    agree(scenario)


def test_backward_sees_an_input_as_it_was_and_refuses_a_changed_parameter():
    x, weight = torch.tensor([1.0, -1.0], requires_grad=True), nn.Parameter(torch.ones(2))
    given = x * 1
    result = ft.compile(lambda given: given.relu(), strict=True)(given)
    given.neg_()
    result.sum().backward()
    assert x.grad.tolist() == [1, 0]
    result = ft.compile(lambda x: x * weight, strict=True)(x)
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.thorough
def test_a_second_derivative_from_outside_runs_in_pytorch():
    def scenario(wrap, model, optimizer):
        x = torch.randn(4, 6, requires_grad=True)
        (slope,) = torch.autograd.grad(wrap(model)(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad

    with pytest.warns(fg.FlatgradWarning, match="create_graph"):
        agree(scenario, strict=False)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
def test_a_hook_and_retain_grad_see_the_whole_gradient_of_an_activation():
    def scenario(wrap, model, optimizer):
        activations, seen = [], []
        model[1].register_forward_hook(lambda module, inputs, output: activations.append(output))
        logits = wrap(model)(batch()[0])
        activations[0].retain_grad()
        activations[0].register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        (logits.square().sum() + activations[0].sum()).backward()
        return seen, activations[0].grad

    agree(scenario, strict=False)


@pytest.mark.parametrize("is_random", [True, False], ids=["dropout", "refilled"])
def test_such_a_hook_is_refused_where_a_second_run_would_differ(is_random):
    weight, x = nn.Parameter(torch.ones(4)), torch.ones(4)
    hidden, result = ft.compile(lambda x: (h := (x + weight).sin(), nn.functional.dropout(h, 0.5, is_random) * 2))(x)
    hidden.register_hook(print)
    if not is_random:
        x.zero_()
    with pytest.raises(fg.UnsupportedError, match="a hook or retain_grad on a result from which another follows"):
        result.sum().backward()


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
def test_a_vectorized_jacobian():
    agree(lambda wrap, model, _: jacobian(wrap(model), batch(2)[0], vectorize=True), strict=False)


class FirstOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second):
        return first + second.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
@pytest.mark.parametrize("is_whole", [True, False], ids=["whole", "node"])
def test_a_backward_that_returns_none_gives_no_gradient(is_whole):
    def scenario(wrap, model, optimizer):
        def forward():
            return FirstOnly.apply(model[0].bias, model[2].bias)

        def step(forward):
            forward().sum().backward()
            return model[2].bias.grad is None

        return wrap(step)(forward) if is_whole else step(wrap(forward))

    agree(scenario, strict=not is_whole)


def test_a_checkpoint_around_the_first_call_recomputes_the_same_dropout():
    x = torch.randn(4, 50, requires_grad=True)
    result = checkpoint(ft.compile(nn.Dropout(0.5), strict=True), x, use_reentrant=False)
    result.sum().backward()
    torch.testing.assert_close(x.grad * x, result)


def test_a_function_that_turns_autograd_on_gives_results_with_a_gradient():
    def scenario(wrap, model, optimizer):
        network = wrap(torch.enable_grad()(lambda x: (logits := model(x), logits[:, 0])))
        with torch.no_grad():
            logits, first = network(batch()[0])
            assert not torch.is_grad_enabled()
        (logits.square().sum() + first.sum()).backward()

    agree(scenario)


def test_other_tracers_see_the_plain_module():
    model, x, other = small_network(), batch()[0], batch()[0]
    (network := ft.compile(model, strict=True))(x)
    for traced in (torch.export.export(network, (x,)).module(), torch.fx.symbolic_trace(network)):
        torch.testing.assert_close(traced(other), model(other))


def test_a_compiled_module_is_the_same_module_and_its_copies_are_not():
    model, (x, _) = small_network(), batch()
    compiled = ft.compile(model, strict=True)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert not compiled.eval().training | model.training
    copies, before = [copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))], model(x)
    nn.init.zeros_(model[2].weight)
    torch.testing.assert_close([each(x) for each in (compiled, *copies)], [model(x), before, before])


@pytest.mark.thorough
def test_parameters_can_be_swapped_after_a_call():
    model, (x, _) = small_network(), batch()
    network = ft.compile(model, strict=True)
    network(x).sum().backward()
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.ones(8, 6)))
    torch.testing.assert_close(network(x), model(x))


def test_an_attribute_that_a_base_class_gains_later_is_followed():
    class Base(nn.Module):
        pass

    class Scaled(Base):
        def forward(self, x):
            return x * self.factor

    model = Scaled()
    model.factor = nn.Parameter(torch.tensor(2.0))
    network = ft.compile(model, strict=True)
    assert network(torch.ones(2)).tolist() == [2, 2]
    Base.factor = 3.0
    assert network(torch.ones(2)).tolist() == [3, 3]


def test_a_compiled_method_follows_its_object_into_a_copy():
    model, (x, _) = small_network(), batch()
    model.forward = ft.compile(model.forward, strict=True)
    twin, before = copy.deepcopy(model), model(x)
    nn.init.zeros_(model[2].weight)
    torch.testing.assert_close(twin(x), before)


@pytest.mark.thorough
def test_the_backend_of_torch_compile(monkeypatch):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
    backend = EntryPoint("flatgrad", declared["torch_dynamo_backends"]["flatgrad"], "").load()
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # torch.compile turns them off
    model, (x, _) = small_network(), batch()
    compiled = torch.compile(model, backend=backend, options={"strict": True})
    for convert in (torch.Tensor.float, torch.Tensor.double):
        x = convert(x)
        model.to(x.dtype)
        result = compiled(x)
        assert type(result.grad_fn).__name__ == "CompiledBackward"
        gradients = (torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in (result, model(x)))
        torch.testing.assert_close(*gradients)
    model[0].register_forward_hook(lambda module, inputs, output: -output)
    torch.testing.assert_close(compiled(x), model(x))

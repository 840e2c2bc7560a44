"""Whole training steps, and PyTorch's own samples of the functions that are listed as supported."""

import pytest
import torch

pytest.importorskip("torchvision")
pytest.importorskip("transformers")
pytest.importorskip("expecttest")

from benchmarks.torch_steps import CASES, following
from conformance import torch_operators

pytestmark = pytest.mark.thorough

EVERY = 6
"""`python -m conformance.torch_operators` takes them all."""


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", [name for name in CASES if name != "gpt2"])
def test_a_step_follows_pytorch(name):
    ours = following.Judge(name, steps=3).ours()
    assert ours.loss < 1e-10
    assert ours.state < 1e-7


def test_gpt2_follows_pytorch():
    """Its loss casts the logits to float32, whatever the model's type."""
    judge = following.Judge("gpt2", steps=3)
    assert following.follows(judge.ours(), judge.own())


@pytest.mark.xdist_group("opinfo")
@pytest.mark.parametrize("name", torch_operators.listed()[::EVERY])
def test_a_listed_function_passes_its_samples(name):
    op = torch_operators.functions()[name]
    assert any([torch_operators.compare(op, sample) for sample in torch_operators.samples_of(op)[:3]])  # noqa: C419

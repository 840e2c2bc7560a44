"""Calls that Dynamo is made to leave whole in its graphs. Called as they are, they do what the user's code does."""

import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from flatgrad.errors import FlatgradError, TrainingError

_STOCK = ("SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "Adafactor")
STEPS = {inspect.unwrap(getattr(torch.optim, name).step) for name in _STOCK}
"""The updates, without hooks, that depend on nothing but the optimizer's groups and state. AdamW's is Adam's."""


class FailedCheckError(FlatgradError, ValueError):
    """A test that guards a `raise` came out the other way."""


class OptimizerCall:
    """One of `STEPS` or, without one, `zero_grad`. The graph does not keep the optimizer alive."""

    def __init__(self, optimizer: torch.optim.Optimizer, step: Callable[..., Any] | None) -> None:
        self.optimizer, self.step = weakref.ref(optimizer), step
        self.__name__ = "zero_grad" if step is None else "optimizer_step"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OptimizerCall) and (other.optimizer, other.step) == (self.optimizer, self.step)

    def __hash__(self) -> int:
        return hash(self.step)

    def __call__(self, set_to_none: bool = True) -> None:
        optimizer: Any = self.optimizer()
        if self.step is not None:
            with torch.no_grad():
                self.step(optimizer)
            return
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                (param.grad.detach_() if param.grad.requires_grad else param.grad).zero_()


def get_grad(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad


def set_grad(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
    tensor.grad = gradient


def backward(*args: Any, **kwargs: Any) -> None:
    torch.autograd.backward(*args, **kwargs)


def clip_grad_norm(parameters: list[torch.Tensor], max_norm: Any, norm_type: float = 2.0) -> torch.Tensor:
    """PyTorch's, which would need `max_norm` as a plain float."""
    gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
    with torch.no_grad():
        total = torch.nn.utils.get_total_norm(gradients, norm_type, foreach=False)
        factor = torch.clamp(max_norm / (total + 1e-6), max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)
    return total


def clip_grad_value(parameters: list[torch.Tensor], clip_value: Any) -> None:
    with torch.no_grad():
        for gradient in (p.grad for p in parameters):
            if gradient is not None:
                gradient.clamp_(min=-clip_value, max=clip_value)


def check(test: Any, expected: bool, message: str, error: type[FlatgradError] = FailedCheckError) -> None:
    """A test that stays inside the program."""
    if bool(test) != expected:
        raise error(message)


def check_finite(loss: torch.Tensor, check: Callable[..., None] = check) -> None:
    message = (
        "The loss is not finite, so nothing was updated. Likely causes: too high a learning rate, a NaN in the batch, "
        "or the logarithm of 0."
    )
    check(loss.detach().abs() < math.inf, True, message, TrainingError)

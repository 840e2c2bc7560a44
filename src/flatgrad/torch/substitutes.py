"""Plain Python that Dynamo traces in place of functions at which it would stop, or which it would guard in vain."""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.__future__ import get_swap_module_params_on_conversion as _swaps_tensors
from torch.nn import functional as F
from torch.optim import swa_utils


def _zero_grad(module: torch.nn.Module, set_to_none: bool = True) -> None:
    for param in module.parameters():
        if set_to_none:
            param.grad = None
        elif param.grad is not None:
            param.grad.zero_()


def scheduled_step(optimizer_ref: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
    """The wrapper that a scheduler puts on its optimizer. Dynamo leaves all of that file alone."""
    optimizer = optimizer_ref()
    optimizer._opt_called = True
    return step(optimizer, *args, **kwargs)


def closure_loss(closure: Any) -> Any:
    with torch.enable_grad():
        return closure()


def as_list(parameters: Any) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _is_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    """PyTorch looks at the mask's values for this hint. Without it the mask is used, with the same result."""
    return is_causal is True


def _is_dependent(constraint: Any) -> bool:
    return isinstance(constraint, torch.distributions.constraints._Dependent)


def batch_norm(
    input: Any, mean: Any, var: Any, weight: Any, bias: Any, training: bool, momentum: Any, eps: float
) -> torch.Tensor:
    """With a `momentum` that changes, as for a cumulative average."""
    if not training or mean is None:
        return F.batch_norm(input, mean, var, weight, bias, training, 0.0, eps)
    new_mean, new_var = torch.zeros_like(mean), torch.zeros_like(var)
    result = F.batch_norm(input, new_mean, new_var, weight, bias, True, 1.0, eps)
    mean.mul_(1 - momentum).add_(new_mean * momentum)
    var.mul_(1 - momentum).add_(new_var * momentum)
    return result


RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def empty_like_recurrent(x: Any, states: Any, *settings: Any) -> list[torch.Tensor]:
    """The results of one of `RECURRENT` on padded sequences. PyTorch would unroll them, which fixes their length."""
    states, (is_two_way, batch_first) = as_list(states), settings[-2:]
    first, second, width = x.shape[0], x.shape[1], states[0].shape[2] * (1 + is_two_way)
    strides = (width, first * width, 1) if batch_first else (second * width, width, 1)
    return [x.new_empty_strided((first, second, width), strides), *(x.new_empty(state.shape) for state in states)]


def like_ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """A tensor of its shape and origin. PyTorch cannot tell these without the values of the lengths."""
    return log_probs.sum((0, -1)) if reduction == "none" else log_probs.sum()


_running_mean = swa_utils.get_swa_multi_avg_fn()


def update_average(self: Any, model: torch.nn.Module) -> None:
    """`AveragedModel.update_parameters`, which branches on its count. Here the first update averages, then copies."""
    pairs = list(zip(self.parameters(), model.parameters(), strict=False))
    buffers = list(zip(self.module.buffers(), model.buffers(), strict=True))
    for kept, given in (pairs + buffers) if self.use_buffers else pairs:
        average, current = kept.detach(), given.detach()
        if self.avg_fn is not None:
            average.copy_(self.avg_fn(average, current, self.n_averaged))
        elif self.multi_avg_fn is not None:
            self.multi_avg_fn([average], [current], self.n_averaged)
        elif average.is_floating_point():
            average.lerp_(current, 1 / (self.n_averaged + 1).to(average.dtype))
        else:
            _running_mean([average], [current], self.n_averaged)
        average.copy_(torch.where(self.n_averaged == 0, current, average))
    for kept, given in () if self.use_buffers else buffers:
        kept.detach().copy_(given.detach())
    self.n_averaged.add_(1)


_Scaler = torch.amp.GradScaler  # loops that also serve a GPU keep one, turned off


def _opened(function: Any) -> Callable[..., Any]:
    """A copy that Dynamo steps into, so that it sees the checks of the arguments for what they are."""
    code = function.__code__.replace(co_filename=__file__)
    return FunctionType(code, function.__globals__, None, function.__defaults__)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.gaussian_nll_loss: _opened(F.gaussian_nll_loss),
    **{method: _opened(method) for method in (_Scaler.scale, _Scaler.unscale_, _Scaler.step, _Scaler.update)},
    **{asked: _opened(asked) for asked in (_swaps_tensors, torch.nn.parameter.is_lazy)},  # by load_state_dict
    torch.nn.Module.zero_grad: _zero_grad,
    torch.nn.modules.transformer._detect_is_causal_mask: _is_causal,
    torch.distributions.constraints.is_dependent: _is_dependent,
}

MATH: dict[Any, Callable[..., Any]] = {
    math.exp: lambda x: math.e**x,
    math.log: lambda x, base=math.e: math.log2(x) / math.log2(base),
    math.log10: lambda x: math.log2(x) / math.log2(10),
    math.pow: lambda x, y: (x * 1.0) ** y,
}
"""For numbers that change. Dynamo would trace the function again for each value."""

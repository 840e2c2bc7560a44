"""`TrainStep`: the usual training step, written for you and compiled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from flatgrad.core.checks import check_count, check_number
from flatgrad.errors import ConfigurationError, DataError, ShapeError, TrainingError, UnsupportedError
from flatgrad.network.history import History
from flatgrad.torch.compiler import compiled_function
from flatgrad.torch.intrinsics import check_finite
from flatgrad.torch.session import Repeat, Session

_PLAIN = {torch.Tensor, int, float}


def _train(self: "TrainStep", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    optimizer = self.optimizer
    optimizer.zero_grad()
    result = self.loss(*args, **kwargs)
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point()):
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {type(loss)}"
        raise ConfigurationError(f"The loss must return one float in a tensor, but its result {found}.")
    params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if not (params and loss.requires_grad):
        raise ConfigurationError("The loss depends on none of the optimizer's parameters that require a gradient.")
    check_finite(loss)
    loss.backward(inputs=params)
    if self.clip_grad_norm is not None:
        torch.nn.utils.clip_grad_norm_(params, self.clip_grad_norm)
    optimizer.step()
    return loss.detach().reshape(()) if loss is result else (loss.detach().reshape(()), *result[1:])


class TrainStep:
    """`zero_grad`, the loss, `backward`, clipping and `optimizer.step` under `compile`.

    A loss that is not finite, or an index out of range, raises before the update. Only the optimizer's parameters get
    a gradient.

    Args:
        module: Holds the parameters and buffers.
        loss: Takes a step's arguments, and returns a tensor with one number, or a tuple that begins with one.
        clip_grad_norm: The largest norm of the gradient of all the optimizer's parameters.
        strict, threads, precision: As for `compile`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[..., Any],
        clip_grad_norm: float | None = None,
        *,
        strict: bool = False,
        threads: int | None = None,
        precision: str | None = None,
    ) -> None:
        if not (isinstance(module, torch.nn.Module) and hasattr(optimizer, "param_groups") and callable(loss)):
            found = ", ".join(type(each).__name__ for each in (module, optimizer, loss))
            raise ConfigurationError(f"TrainStep takes a module, an optimizer and a function, but got {found}.")
        self.module, self.optimizer, self.loss = module, optimizer, loss
        self.clip_grad_norm = None if clip_grad_norm is None else check_number("clip_grad_norm", clip_grad_norm, 0)
        session = Session(strict=strict, threads=threads, precision=precision, raises=(DataError, TrainingError))
        self._flatgrad_session, self._train = session, compiled_function(_train, session)

    def __reduce__(self) -> Any:
        raise UnsupportedError(
            "A TrainStep cannot be copied or pickled. Save its module and optimizer, and make a new one."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Make one update, and return what the loss returned before it."""
        if kwargs or not _PLAIN.issuperset(map(type, args)):
            args, kwargs = _without_numpy((args, kwargs))
        if torch.is_grad_enabled():
            return self._train(self, args, kwargs)
        with torch.enable_grad():
            return self._train(self, args, kwargs)

    def fit(self, *data: Any, epochs: int = 1, batch_size: int = 32, shuffle: bool = True) -> History:
        """Train on batches of the rows of some tensors, which are the arguments of the loss.

        The order of the rows comes from PyTorch's generator.
        """
        tensors = [torch.as_tensor(part) for part in data]
        rows = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
        if len(rows) != 1 or 0 in rows:
            raise ShapeError(
                f"fit needs tensors with one row per example, but got {[tuple(t.shape) for t in tensors]}."
            )
        history, batch_size, (count,) = (
            History(self._flatgrad_session.calls),
            check_count("batch_size", batch_size),
            rows,
        )
        for _ in range(check_count("epochs", epochs, 0)):
            batches = (torch.randperm(count) if shuffle else torch.arange(count)).split(batch_size)
            losses = np.array(self._epoch(tensors, batches))
            history.add_scores(losses)
            history.epoch_scores.append(float(np.average(losses, weights=list(map(len, batches)))))
        return history

    def _epoch(self, tensors: list[torch.Tensor], batches: Sequence[torch.Tensor]) -> list[float]:
        """After a step that has no effect on Python, no guard can fail. The next one only refills its batch."""
        session, losses, args = self._flatgrad_session, [], list[torch.Tensor]()
        repeat: Repeat | None = None
        for batch in batches:
            if is_refilled := repeat and batch.shape[0] == args[0].shape[0]:
                for tensor, arg in zip(tensors, args, strict=True):
                    torch.index_select(tensor, 0, batch, out=arg)
            if not (is_refilled and repeat and repeat()):
                args = [tensor.index_select(0, batch) for tensor in tensors]
                result, repeat = session.repeatable(partial(self, *args))
                loss = result[0] if isinstance(result, tuple) else result
                repeat = None if any(arg.requires_grad for arg in args) else repeat
            losses.append(loss.item())
        return losses


def _without_numpy(tree: Any) -> Any:
    return tree_map_only(
        (np.ndarray, np.number), lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x.item(), tree
    )

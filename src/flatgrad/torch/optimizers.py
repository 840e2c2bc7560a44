"""The optimizers of `torch.optim` in a program: their own `step` is traced, with their numbers as inputs."""

import inspect
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from flatgrad.torch import scalars
from flatgrad.torch.memory import Layout, are_same, layout_of
from flatgrad.torch.recording import refusal

_params = itemgetter("params")
_flat = chain.from_iterable
_Array = torch.Tensor | np.ndarray
_UNSEEN = (object(),)
_PLAIN_PATH = {"foreach": False, "fused": False, "capturable": False}
_UNREAD = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", *_PLAIN_PATH}


class FirstStepError(Exception):
    """This update starts its state from the gradient, so it is unlike all later ones and is not worth a program."""


def _is_number(setting: Any) -> bool:
    return isinstance(setting, float | np.floating) or (isinstance(setting, _Array) and math.prod(setting.shape) == 1)


def _is_mutable(setting: Any) -> bool:
    return isinstance(setting, _Array | list) or (isinstance(setting, tuple) and any(map(_is_mutable, setting)))


def _with_numbers(group: dict[str, Any], names: list[str], change: Callable[[Any], Any]) -> list[Any]:
    """The settings with these names, each changing number replaced."""
    return [
        change(setting)
        if _is_number(setting)
        else tuple(change(x) if _is_number(x) else x for x in setting)
        if isinstance(setting, tuple | list)
        else setting
        for setting in map(group.get, names)
    ]


class OptimizerInputs:
    """What a program takes from one optimizer, and a quick test of whether that is still there.

    Attributes:
        numbers: The floats among its settings, which the program reads.
        state: The tensors of its state. The list is replaced when one of them is.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self.is_stepped = weakref.ref(optimizer), False
        self.name = type(optimizer).__name__
        self.members = list(_flat(map(_params, optimizer.param_groups)))
        self._lengths = list(map(len, map(_params, optimizer.param_groups)))
        self._names = [name for name in optimizer.defaults if name not in _UNREAD]
        with _disable_current_modes():  # a rate may be a tensor, and reading it is no part of the trace
            self._options, found = self._read_settings(optimizer)
        self.numbers, self.state = np.array(found, np.float64), list[torch.Tensor]()
        self._keys: list[tuple[torch.Tensor, str]] = []
        self._layouts: list[Layout | None] = []
        self._settings: Sequence[object] = _UNSEEN
        self._whole_state: Sequence[object] = _UNSEEN

    def _read_settings(self, optimizer: Any) -> tuple[list[Hashable], list[float]]:
        """What a program is made for, and the numbers that it reads."""
        found: list[float] = []

        def taken(number: Any) -> type[float]:
            found.append(float(number))
            return float

        return [tuple(_with_numbers(group, self._names, taken)) for group in optimizer.param_groups], found

    def follow(self) -> bool:
        """Take up new numbers and loaded state. False if anything else has changed."""
        optimizer: Any = self._optimizer()
        groups = optimizer.param_groups
        lists = list(map(_params, groups))
        if list(map(len, lists)) != self._lengths or not are_same(list(_flat(lists)), self.members):
            return False
        if not self.is_stepped:
            return True
        settings = list(_flat(map(dict.values, groups)))
        if not are_same(settings, self._settings):
            options, found = self._read_settings(optimizer)
            if options != self._options:
                return False
            self.numbers[:] = found
            is_mutable = any(_is_mutable(group.get(name)) for group in groups for name in self._names)
            self._settings = _UNSEEN if is_mutable else settings
        state = [*optimizer.state, *_flat(map(dict.values, optimizer.state.values()))]
        if not are_same(state, self._whole_state):
            tensors = [optimizer.state.get(param, {}).get(name) for param, name in self._keys]
            if [isinstance(x, torch.Tensor) and layout_of(x) for x in tensors] != self._layouts:
                return False
            self.state, self._whole_state = tensors, state
        return True

    # Tracing

    def stand_in(self, inputs: list[scalars.Scalar]) -> Any:
        """The optimizer, with a `Scalar` for each of the `numbers`, and on its path of one tensor at a time."""
        optimizer: Any = self._optimizer()
        if any(group.get("differentiable") for group in optimizer.param_groups):
            raise refusal("an optimizer with differentiable=True", "Leave that option out.")
        if getattr(optimizer, "found_inf", None) is not None:
            raise refusal("a fused optimizer under a GradScaler", "Leave the scaler out: float32 needs none.")
        twin, pending, self.is_stepped = object.__new__(type(optimizer)), iter(inputs), True
        vars(twin).update(vars(optimizer))
        names = self._names
        twin.param_groups = [
            group | dict(zip(names, _with_numbers(group, names, lambda _: next(pending)), strict=True)) | _PLAIN_PATH
            for group in optimizer.param_groups
        ]
        return twin

    def start_state(self, started: list[tuple[Any, torch.Tensor]]) -> list[torch.Tensor]:
        """Make the state that the first update would, so that it runs the same program. Returns the step counters."""
        optimizer: Any = self._optimizer()
        lists = len(inspect.signature(optimizer._init_group).parameters) - 1
        for group in optimizer.param_groups:
            trained = [p for p in group["params"] if p.grad is not None]
            fresh = [p for p in trained if not optimizer.state.get(p)]
            started += [(optimizer, p) for p in fresh]
            optimizer._init_group(group, *([] for _ in range(lists)))
            if isinstance(optimizer, torch.optim.SGD) and group["momentum"] != 0:
                for param in (p for p in trained if optimizer.state[p].get("momentum_buffer") is None):
                    if group["dampening"] != 0:
                        raise FirstStepError
                    optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param, requires_grad=False)
            for param in trained:
                names = (name for name, x in optimizer.state.get(param, {}).items() if isinstance(x, torch.Tensor))
                self._keys += [(param, name) for name in names]
        self.state = [optimizer.state[param][name] for param, name in self._keys]
        self._layouts = list(map(layout_of, self.state))
        return [tensor for tensor, (_, name) in zip(self.state, self._keys, strict=True) if name == "step"]


@contextmanager
def traced_extremes(step: Callable[..., Any]) -> Iterator[None]:
    """Python's `max` and `min` would ask which number wins, and need a program for each answer."""
    names = vars(sys.modules[step.__module__])
    names.update(max=scalars.maximum, min=scalars.minimum)
    try:
        yield
    finally:
        names.pop("max", None)
        names.pop("min", None)

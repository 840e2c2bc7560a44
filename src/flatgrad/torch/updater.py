"""A PyTorch optimizer as part of a program. Every gradient and piece of state is a tensor of its own, as in PyTorch."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from flatgrad.core.expr import Expr, minimum, sqrt
from flatgrad.core.ops import Ops
from flatgrad.core.tensor import Tensor
from flatgrad.errors import ConfigurationError, UnsupportedError
from flatgrad.torch import rules
from flatgrad.torch.memory import Bindings

_INNER = ("lr", "betas")
"""Settings that may be tensors or lists, which change in place."""

_grad = attrgetter("grad")
_updaters = weakref.WeakKeyDictionary[Any, "Updater"]()


def rule_of(optimizer: Any) -> rules.Rule:
    """A subclass counts if it leaves `step` alone."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigurationError(f"TrainStep takes a module, an optimizer and a loss, but got {optimizer!r:.60}.")
    for kind in type(optimizer).__mro__:
        if kind in rules.RULES:
            return rules.RULES[kind]
        if "step" in vars(kind) and not _wraps_an_inherited_step(kind):
            break
    names = ", ".join(kind.__name__ for kind in rules.RULES)
    raise UnsupportedError(f"TrainStep has no rule for the optimizer {type(optimizer).__name__}. Use one of: {names}.")


def _wraps_an_inherited_step(kind: Any) -> bool:
    """PyTorch puts a profiling wrapper into every class of optimizer."""
    return getattr(kind.step, "__module__", "").startswith("torch.optim") and not kind.__module__.startswith("torch")


def updater_for(optimizer: Any) -> "Updater":
    """Steps that share an optimizer share its state."""
    if optimizer not in _updaters or not _updaters[optimizer].suits(optimizer):
        _updaters[optimizer] = Updater(optimizer)
    return _updaters[optimizer]


class Updater:
    """Holds no reference to its optimizer, and so lives no longer than that.

    Attributes:
        options: For each group, the settings that programs are made for.
    """

    def __init__(self, optimizer: Any) -> None:
        self.rule, groups = rule_of(optimizer), optimizer.param_groups
        self._members = [list(group["params"]) for group in groups]
        self.params = list(chain(*self._members))
        types = {(p.dtype, p.device.type) for p in self.params}
        if types not in ({(torch.float32, "cpu")}, {(torch.float64, "cpu")}):
            raise UnsupportedError(
                "TrainStep takes parameters on the CPU, all float32 or all float64, but they are "
                f"{sorted(map(str, types))}. Call module.float().cpu()."
            )
        self.dtype, self._layouts = self.params[0].dtype, [(p.shape, p.stride()) for p in self.params]
        self.gradients = [torch.empty_strided(*layout, dtype=self.dtype).zero_() for layout in self._layouts]
        self._counts = torch.zeros(len(self.params), dtype=self.dtype)
        self._slots: dict[str, Sequence[torch.Tensor]] = {"step": self._counts.unbind()}
        self._names = ("lr", "weight_decay", *self.rule.numbers)
        self._numbers = torch.zeros(len(groups), len(self._names), 3, dtype=self.dtype)
        self.options: Any = None
        self._seen_settings: list[int] | None = None
        self._seen_state: list[int] | None = None

    def suits(self, optimizer: Any) -> bool:
        members = [list(map(id, group["params"])) for group in optimizer.param_groups]
        same_arrays = all(
            p.dtype == self.dtype and (p.shape, p.stride()) == layout
            for p, layout in zip(self.params, self._layouts, strict=True)
        )
        return same_arrays and members == [list(map(id, own)) for own in self._members]

    # Before a step

    def follow(self, optimizer: Any) -> bool:
        """Take up changed settings and loaded state. False if the optimizer has other parameters now."""
        groups = optimizer.param_groups
        settings = [*chain.from_iterable(map(dict.values, groups))]
        seen = [*map(id, settings), *map(id, chain.from_iterable([group["params"] for group in groups]))]
        if seen != self._seen_settings:
            if not self.suits(optimizer):
                return False
            self._read_settings(groups)
            may_change_inside = any(isinstance(group.get(n), torch.Tensor | list) for group in groups for n in _INNER)
            self._seen_settings, self._settings = None if may_change_inside else seen, settings
        if self._state_ids(optimizer) != self._seen_state:
            self._adopt(optimizer)
        return True

    def _read_settings(self, groups: Sequence[Mapping[str, Any]]) -> None:
        values = [[rules.number(group, name) for name in self._names] for group in groups]
        self._numbers.numpy()[...] = [[(x, 1 - x, math.log(x) if x > 0 else -200) for x in row] for row in values]
        options = tuple(tuple(bool(group.get(name)) for name in rules.OPTIONS) for group in groups)
        if options != self.options:
            self.options, self._seen_state = options, None

    @staticmethod
    def _state_ids(optimizer: Any) -> list[int]:
        return list(map(id, chain.from_iterable(map(dict.values, optimizer.state.values()))))

    def _slot(self, name: str) -> Sequence[torch.Tensor]:
        if name not in self._slots:
            self._slots[name] = [torch.zeros_like(p) for p in self.params]
        return self._slots[name]

    def _slot_names(self, group: int) -> list[str]:
        on = dict(zip(rules.OPTIONS, self.options[group], strict=True))
        return [name for name, option in self.rule.slots.items() if option is None or on[option]]

    def _adopt(self, optimizer: Any) -> None:
        """Copy loaded state into the tensors that programs work on, and put those in its place."""
        for index, group in enumerate(self._groups()):
            state = optimizer.state.get(self.params[index], {})
            for name in self._slot_names(group):
                home, given = self._slot(name)[index], state.get(name)
                if given is None:
                    home.zero_()
                elif given is not home:
                    state[name] = home.copy_(torch.as_tensor(given))
            if "step" not in self.rule.slots:
                self._counts[index] = state.get("momentum_buffer") is not None
        self._remember(optimizer)

    def _remember(self, optimizer: Any) -> None:
        self._kept = [list(state.values()) for state in optimizer.state.values()]
        self._seen_state = self._state_ids(optimizer)

    def _groups(self) -> list[int]:
        return [group for group, members in enumerate(self._members) for _ in members]

    # After a step

    def publisher(self, trained: Sequence[int]) -> Callable[[Any], None]:
        """What shows a step's gradients and state in PyTorch's objects."""
        shown = [self.gradients[index] if index in trained else None for index in range(len(self.params))]
        ids, groups, changed = list(map(id, shown)), self._groups(), [self.params[index] for index in trained]
        settled = None

        def publish(optimizer: Any) -> None:
            nonlocal settled
            if list(map(id, map(_grad, self.params))) != ids:
                for param, gradient in zip(self.params, shown, strict=True):
                    param.grad = gradient
            if settled is not self._seen_state:
                for index in trained:
                    for name in self._slot_names(groups[index]):
                        optimizer.state[self.params[index]][name] = self._slot(name)[index]
                if self._state_ids(optimizer) != self._seen_state:
                    self._remember(optimizer)
                settled, optimizer._opt_called = self._seen_state, True  # schedulers warn without it
            torch.autograd.graph.increment_version(changed)

        return publish

    # In the program

    def record(self, ops: Ops, bindings: Bindings, trained: Sequence[int], clip: float | None) -> None:
        """The update of the parameters with these indices."""
        gradients = {index: bindings.view(self.gradients[index]) for index in trained}
        if clip is not None:
            total = ops.assign(ops.empty(()), 0)
            for gradient in gradients.values():
                ops.add_to(total, gradient * gradient)
            factor = ops.compute(minimum(clip / (sqrt(total) + 1e-6), 1))
            for gradient in gradients.values():
                ops.assign(gradient, gradient * factor)
        counts = bindings.view(self._counts)
        ops.assign(counts, counts + ops.constant(np.isin(np.arange(len(self.params)), trained)))
        numbers, groups, shared = bindings.view(self._numbers), self._groups(), dict[Any, Tensor]()
        for index in trained:
            group = groups[index]

            def each(name: str, formula: Callable[[Expr], Expr], index: int = index, group: int = group) -> Expr:
                if (group, name) not in shared:
                    shared[group, name] = ops.assign(ops.empty(counts.shape), formula(counts))
                return shared[group, name][index]

            param, slots = bindings.view(self.params[index]), [n for n in self._slot_names(group) if n != "step"]
            homes = {name: bindings.view(self._slot(name)[index]) for name in slots}
            settings = {
                name: rules.Setting(*(numbers[group, i, j] for j in range(3))) for i, name in enumerate(self._names)
            }
            on = dict(zip(rules.OPTIONS, self.options[group], strict=True))
            new = rules.apply(self.rule, rules.Given(param, gradients[index], homes, settings, on, each))
            ops.map(*((home, new[name]) for name, home in (homes | {"param": param}).items()))

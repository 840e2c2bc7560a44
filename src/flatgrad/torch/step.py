"""`TrainStep`: finds or compiles the program for a batch, and runs it."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from flatgrad.backends import make_backend
from flatgrad.core.checks import check_count, check_number
from flatgrad.core.program import Feed
from flatgrad.errors import ConfigurationError, FlatgradWarning, ShapeError, UnsupportedError
from flatgrad.network.history import History
from flatgrad.network.interrupts import DeferredInterrupts
from flatgrad.runtime.program_cache import MAX_IDLE_BYTES
from flatgrad.torch.calls import Call
from flatgrad.torch.graph import Graph
from flatgrad.torch.holders import Holders
from flatgrad.torch.lowering import numpy_type
from flatgrad.torch.operators.autograd import OutdatedError
from flatgrad.torch.program import StepProgram
from flatgrad.torch.tracing import leaves_of, trace
from flatgrad.torch.updater import rule_of, updater_for

_MOST_PROGRAMS = 256
_MANY_TRACES = 50
_steps: "weakref.WeakSet[TrainStep]" = weakref.WeakSet()


def _after_fork() -> None:
    """As for networks: a step that another thread was in the middle of gets a new lock and new programs."""
    for step in _steps:
        if step._lock.acquire(blocking=False):
            step._lock.release()
        else:
            step._lock, step._programs = threading.RLock(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class TrainStep:
    """`zero_grad`, the loss, `backward`, clipping and `optimizer.step` as one native program.

    The first call with each batch shape traces `loss`. Tensors stay live; other Python values that it reads are fixed
    then, unless they are arguments.

    Args:
        module: Holds the parameters and buffers.
        optimizer: `SGD`, `Adam`, `AdamW`, `RMSprop`, `Adagrad` or `Adadelta`.
        loss: Takes a step's arguments, and returns a tensor with one number.
        clip_grad_norm: The largest norm of the gradient of all the optimizer's parameters.
        threads: By default, `torch.get_num_threads()`.
        precision: "bfloat16" rounds the operands of large products.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[..., torch.Tensor],
        clip_grad_norm: float | None = None,
        *,
        threads: int | None = None,
        precision: str | None = None,
    ) -> None:
        rule_of(optimizer)
        if not (isinstance(module, torch.nn.Module) and callable(loss)):
            raise ConfigurationError(
                f"TrainStep takes a module, an optimizer and a function, but got {type(module).__name__} first and "
                f"{type(loss).__name__} third."
            )
        self.module, self.optimizer, self.loss = module, optimizer, loss
        self.clip_grad_norm = None if clip_grad_norm is None else check_number("clip_grad_norm", clip_grad_norm, 0)
        self._backend_for = partial(make_backend, threads=threads or torch.get_num_threads(), precision=precision)
        self._tolerance = 0.3 if precision == "bfloat16" else 0.03
        self._counters: Any = SimpleNamespace(iteration=0, epoch=0, seed=None)
        self._lock, self._traces, self._fixes_numbers = threading.RLock(), 0, False
        self._start_over()
        _steps.add(self)

    def _start_over(self) -> None:
        self._updater = updater_for(self.optimizer)
        self._backend = self._backend_for(numpy_type(self._updater.dtype))
        self._programs: dict[Hashable, list[StepProgram]] = {}

    def __reduce__(self) -> Any:
        raise UnsupportedError(
            "A TrainStep cannot be copied or pickled. Save its module and optimizer, and make a new one."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Make one update, and return the loss before it."""
        with self._lock:
            return torch.from_numpy(self._step(args, kwargs)[0])

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[np.ndarray, StepProgram]:
        while not self._updater.follow(self.optimizer):
            self._start_over()
        call = Call(args, kwargs, fixes_numbers=self._fixes_numbers)
        arrays, known = call.arrays(), self._programs.get((call.key, self.clip_grad_norm), [])
        for program in known:
            if program.options == self._updater.options and program.watch.holds():
                try:
                    result = self._run(program, arrays)
                except OutdatedError:
                    continue
                if program is not known[0]:
                    known.sort(key=lambda other: other is not program)
                return result, program
        if not self._updater.suits(self.optimizer):
            self._start_over()
            return self._step(args, kwargs)
        call, program = self._compile(call, args, kwargs)
        try:
            return self._run(program, call.arrays()), program
        except OutdatedError as error:
            raise UnsupportedError(
                f"TrainStep cannot compile a shape or a choice that depends on random numbers, at {error}. "
                "Use torch.where, or draw them outside the loss."
            ) from None

    def _run(self, program: StepProgram, arrays: list[np.ndarray]) -> np.ndarray:
        loss = program.once(self._counters, arrays)
        self._counters.iteration += 1
        program.publish(self.optimizer)
        return loss

    def _compile(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, StepProgram]:
        with torch.random.fork_rng(devices=[]):
            try:
                graph, holders = self._trace(call)
            except Exception:
                if not call.has_numbers:
                    raise
                call = Call(args, kwargs, fixes_numbers=True)  # the loss needs them as Python's numbers
                graph, holders = self._trace(call)
                self._fixes_numbers = True
            program = StepProgram(graph, self._updater, holders, self._backend, self.clip_grad_norm)
            if not graph.is_random:
                eager = partial(self._eager, call, graph, holders)
                program.check(self._counters, call.arrays(), eager, self._tolerance)
        if graph.is_random and self._counters.seed is None:
            self._counters.seed = int(torch.randint(2**62, ()))
        self._keep((call.key, self.clip_grad_norm), program)
        return call, program

    def _trace(self, call: Call) -> tuple[Graph, Holders]:
        holders, fed, own = Holders(self.module, self.loss), call.stand_ins(), self._updater.params
        kinds = [(tensor, not isinstance(x, torch.Tensor)) for tensor, x in zip(fed, call.fed, strict=True)]
        graph = trace(lambda: call.apply(self.loss, fed), kinds, holders)
        ids, given = set(map(id, own)), [x for x in call.fed if isinstance(x, torch.Tensor)]
        made_earlier = [x for x in (*given, *(live.tensor for live in graph.live)) if not x.is_leaf]
        if any(id(leaf) in ids for x in made_earlier for leaf in leaves_of(x)) or ids & set(map(id, given)):
            raise UnsupportedError(
                "The loss uses a tensor that was computed from the optimizer's parameters before the step, so its "
                "gradient would be lost. Compute it inside the loss, or detach it."
            )
        if ids.isdisjoint(map(id, graph.leaves)):
            raise ConfigurationError("The loss depends on none of the optimizer's parameters that require a gradient.")
        hooks = [self.optimizer._optimizer_step_pre_hooks, self.optimizer._optimizer_step_post_hooks]
        if any(hooks) or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in own):
            raise UnsupportedError("TrainStep cannot run the hooks of an optimizer or of a parameter. Remove them.")
        return graph, holders

    def _eager(self, call: Call, graph: Graph, holders: Holders, params: list[torch.Tensor]) -> list[torch.Tensor]:
        """PyTorch's own loss and gradients. What the loss changes is put back."""
        kept = [(live.tensor, live.tensor.detach().clone()) for live in graph.live if live.last is not live.first]
        copies = call.stand_ins()
        fed = [copy if isinstance(x, torch.Tensor) else x for copy, x in zip(copies, call.fed, strict=True)]
        try:
            with holders.watching(), torch.enable_grad():
                loss = call.apply(self.loss, fed)
                return [loss.detach().clone(), *torch.autograd.grad(loss, params, materialize_grads=True)]
        finally:
            for tensor, values in kept:
                tensor.data.copy_(values)

    def _keep(self, key: Hashable, program: StepProgram) -> None:
        self._programs[key] = [program, *self._programs.pop(key, [])]
        while True:
            kept = [each for programs in self._programs.values() for each in programs if each is not program]
            if len(kept) < _MOST_PROGRAMS and sum(each.run.program.nbytes for each in kept[:-1]) <= MAX_IDLE_BYTES:
                break
            oldest = next(programs for programs in self._programs.values() if programs)
            oldest.pop()
        self._traces += 1
        if self._traces == _MANY_TRACES and self._counters.iteration < 4 * _MANY_TRACES:
            warnings.warn(
                f"TrainStep has traced the loss {_MANY_TRACES} times, which is slow. Keep batch shapes and the number "
                "of elements that a mask selects few, change tensors in place, and use number arguments in "
                "arithmetic only.",
                FlatgradWarning,
                stacklevel=5,
            )

    def fit(self, *data: Any, epochs: int = 1, batch_size: int = 32, shuffle: bool = True) -> History:
        """Train on batches of the rows of some tensors, which are the arguments of the loss, in native code.

        The order of the rows comes from PyTorch's generator.
        """
        tensors = [torch.as_tensor(part) for part in data]
        rows = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
        if len(rows) != 1 or 0 in rows:
            raise ShapeError(
                f"fit needs tensors with one row per example, but got {[tuple(t.shape) for t in tensors]}."
            )
        history, batch_size, (count,) = History(self._counters.iteration), check_count("batch_size", batch_size), rows
        with self._lock:
            for _ in range(check_count("epochs", epochs, 0)):
                order, start = torch.randperm(count) if shuffle else torch.arange(count), len(history.scores)
                self._epoch(tensors, order, batch_size, history)
                sizes = np.diff([*range(0, count, batch_size), count])
                history.epoch_scores.append(float(np.average(history.scores[start:], weights=sizes)))
        return history

    def _epoch(self, tensors: list[torch.Tensor], order: torch.Tensor, batch_size: int, history: History) -> None:
        arrays = None
        while len(order):  # an ordinary step finds the program, which then runs on for as long as it holds
            loss, program = self._step(tuple(tensor[order[:batch_size]] for tensor in tensors), {})
            history.add_scores(loss[None])
            order, arrays = order[batch_size:], arrays or Call(tuple(tensors), {}).arrays()
            while steps := min(len(order) // batch_size, program.run.steps_per_call):
                losses = np.empty(steps, self._backend.dtype)
                feeds = {port: Feed(x, order.numpy()) for port, x in zip(program.ports, arrays, strict=True) if port}
                with DeferredInterrupts():
                    done, guard = program.run(self._counters, steps, feeds | {"loss": Feed(losses)})
                    self._counters.iteration += done
                    history.add_scores(losses[:done])
                order = order[done * batch_size :]
                if guard:
                    break

"""Runs one graph of tensor work: finds or compiles its program, or leaves it to PyTorch."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from flatgrad.core.step import Guard
from flatgrad.errors import UnsupportedError
from flatgrad.runtime.program_cache import MAX_IDLE_BYTES
from flatgrad.torch import intrinsics
from flatgrad.torch.checking import difference
from flatgrad.torch.interpreter import Interpreter, place_of
from flatgrad.torch.operators.autograd import OutdatedError
from flatgrad.torch.optimizers import FirstStepError
from flatgrad.torch.program import CallProgram
from flatgrad.torch.recording import place, refusal
from flatgrad.torch.results import trace
from flatgrad.torch.session import ProgramRecord, Session
from flatgrad.torch.tracing import Tracer, has_hooks

MOST_PROGRAMS = 256
_FREE_PROGRAMS = 8
"""So many are made as soon as they are needed."""
_CALLS_PER_PROGRAM = 30
"""Each further one waits until so many calls have lacked it, which is about what it costs."""
_MOST_VARIANTS = 16
"""Of programs for one set of shapes, which a call may have to try in turn."""


class RestartError(Exception):
    """A check failed before anything had happened, so the plain function can run from its start and raise."""


class Runner:
    """Takes tensors and integers, and returns a tuple. Any other change of Python state is the caller's to notice.

    Args:
        is_guarded: Whether the caller has checked all of each tensor that Dynamo's graph shows as fixed.
        can_restart: Whether the caller catches `RestartError`.
    """

    def __init__(
        self, function: Callable[..., Any], session: Session, *, is_guarded: bool = False, can_restart: bool = False
    ) -> None:
        self._session, self._can_restart, self._is_random = session, can_restart, False
        self._module = function if isinstance(function, fx.GraphModule) else None
        self._programs: dict[Hashable, list[CallProgram]] = {}
        self._refusals: dict[Hashable, UnsupportedError] = {}
        self._misses, self._made = Counter[Hashable](), 0
        self._open: Sequence[int] | None = None
        self._numbers: Sequence[int] = ()
        if self._module is None:
            self._eager, self._place = function, place()
            return
        self._eager = lambda *args: function.forward(*args)  # type: ignore[attr-defined]
        self._place = next(filter(None, map(place_of, self._module.graph.nodes)), None) or place()
        examples = [node.meta.get("example_value") for node in self._module.graph.find_nodes(op="placeholder")]
        sizes = [_symbols(x) if isinstance(x, torch.Tensor) else set() for x in examples]
        symbols = set[Any]().union(*sizes)
        integers = [i for i, x in enumerate(examples) if isinstance(x, torch.SymInt)]
        self._numbers = [i for i in integers if not examples[i].node.expr.free_symbols <= symbols]
        if is_guarded:
            self._open = [i for i, found in enumerate(sizes) if found] + [i for i in integers if i not in self._numbers]

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._open is None:
            key: Hashable = (torch.is_grad_enabled(), *(_kind(x) for i, x in enumerate(args) if i not in self._numbers))
        else:
            key = (self._open and tuple([_kind(args[i]) for i in self._open])) or ()
        with self._session.lock:
            if self._is_random:
                self._session.draw_key()
            for program in (programs := self._programs.get(key, ())):
                result = program(args, self._eager)
                if result.__class__ is list:
                    if program is not programs[0]:
                        programs.sort(key=lambda other: other is not program)  # type: ignore[union-attr]
                    return result  # type: ignore[return-value]
                if isinstance(result, Guard) and result.error is not OutdatedError:
                    return self._failed(result.error(result.message), args)
            with _disable_current_modes():
                return self._miss(key, args)

    def _failed(self, error: Exception, args: Sequence[Any]) -> Sequence[Any]:
        """Nothing has been written. PyTorch now does its part of the work, and raises its own error."""
        if isinstance(error, self._session.raises):
            raise error
        if self._can_restart:
            raise RestartError
        with _disable_current_modes():
            return self._eager(*args)

    def _in_pytorch(self, reason: UnsupportedError, args: Sequence[Any]) -> Sequence[Any]:
        self._session.fall_back(reason)
        try:
            return self._eager(*args)
        except intrinsics.FailedCheckError:
            if self._can_restart:
                raise RestartError from None
            raise

    def _miss(self, key: Hashable, args: Sequence[Any]) -> Sequence[Any]:
        if reason := self._refusals.get(key) or self._refusals.get(None) or self._reason_to_wait(key, args):
            return self._in_pytorch(reason, args)
        tracer, started = Tracer(args, self._numbers), perf_counter()
        shapes = [tuple(x.shape) for x in args if type(x) is torch.Tensor and x.ndim]
        record = ProgramRecord(self._place, shapes)
        try:
            program = self._compile(tracer, record, args)
        except Exception as error:
            tracer.forget_started_state()
            return self._not_compiled(error, key, args)
        record.calls, record.seconds, record.backward_seconds = 0, 0, 0
        record.compile_seconds = perf_counter() - started
        if program.is_random and not self._is_random:
            self._is_random = True
            self._session.draw_key()
        result = program(args, self._eager)
        if isinstance(result, list):
            self._keep(key, program)
            return result
        tracer.forget_started_state()
        if result is not None and result.error is not OutdatedError:
            return self._failed(result.error(result.message), args)
        advice = "Use torch.where, or draw them outside."
        reason = refusal("a shape or a choice that depends on random numbers", advice, result and result.message)
        return self._not_compiled(reason, key, args)

    def _reason_to_wait(self, key: Hashable, args: Sequence[Any]) -> UnsupportedError | None:
        """Compiling must not make a run slower than PyTorch's."""
        variants = self._programs.get(key, [])
        if variants and any(isinstance(x, torch.Tensor) and x.requires_grad and has_hooks(x) for x in args):
            return refusal("a backward pass to a tensor with hooks", "Remove the hooks.", self._place)
        self._misses[key] += 1
        is_due = self._session.strict or self._made < _FREE_PROGRAMS or self._misses[key] >= _CALLS_PER_PROGRAM
        if is_due and self._made < MOST_PROGRAMS and len(variants) < _MOST_VARIANTS:
            del self._misses[key]
            return None
        advice = "Keep the shapes, and the number of elements that a mask selects, to a few."
        return refusal("a function that keeps needing new programs", advice, self._place)

    def _compile(self, tracer: Tracer, record: ProgramRecord, args: Sequence[Any]) -> CallProgram:
        function = Interpreter(self._module, tracer).trace if self._module else lambda given: self._eager(*given)
        graph = trace(function, tracer)
        program = CallProgram(graph, args, self._session, record)
        record.contents = ["backward"] * bool(graph.differentiated)
        record.contents += [inputs.name for inputs, _ in graph.optimizers if inputs.is_stepped]
        if graph.is_random or not graph.nodes:
            return program

        def ours(*given: Any) -> Sequence[Any]:
            if isinstance(result := program(given, self._eager), list):
                return result
            raise refusal("a program that fails a check which PyTorch passes", str(result), self._place)

        if found := difference(graph, args, self._eager, ours, 0.3 if self._session.precision else 0.03):
            advice = f"In the first call, {found}. This is a fault of flatgrad, unless rounding decides a choice."
            raise refusal("this function to PyTorch's results", advice, self._place)
        return program

    def _not_compiled(self, error: Exception, key: Hashable, args: Sequence[Any]) -> Sequence[Any]:
        if isinstance(error, FirstStepError):
            return self._eager(*args)
        if isinstance(error, self._session.raises):
            raise error
        if isinstance(error, UnsupportedError):
            self._refusals[None if len(self._refusals) >= 2 else key] = error.with_traceback(None)
            return self._in_pytorch(error, args)
        if isinstance(error, intrinsics.FailedCheckError):
            return self._failed(error, args)
        # Either the user's error, which PyTorch will raise too, or the tracer's, which it will not.
        results = self._eager(*args)
        reason = f"Tracing it raised {error!r:.300}."
        self._refusals[key] = refusal("this function", reason, self._place)
        self._session.fall_back(self._refusals[key])
        return results

    def _keep(self, key: Hashable, program: CallProgram) -> None:
        self._programs[key] = [program, *self._programs.pop(key, [])]
        self._session.programs.append(program.record)
        self._made += 1
        while sum(each.nbytes for known in list(self._programs.values())[:-2] for each in known) > MAX_IDLE_BYTES:
            del self._programs[next(iter(self._programs))]


def _kind(arg: Any) -> Hashable:
    if not isinstance(arg, torch.Tensor):
        return arg
    return arg.shape, arg.layout == torch.strided and arg.stride(), arg.dtype, arg.requires_grad, arg.is_cpu


def _symbols(example: torch.Tensor) -> set[Any]:
    sizes = (*example.shape, *(example.stride() if example.layout == torch.strided else ()))
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}

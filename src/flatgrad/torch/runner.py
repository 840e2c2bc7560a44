"""Runs one graph of tensor work: finds or compiles its program, or leaves it to PyTorch."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import _disable_current_modes

from flatgrad.core.program import MAX_IDLE_BYTES, MAX_PROGRAMS
from flatgrad.core.sizes import range_of
from flatgrad.core.step import Guard
from flatgrad.errors import DataError, UnsupportedError
from flatgrad.torch import intrinsics
from flatgrad.torch.call_compiler import CallCompiler
from flatgrad.torch.hooks import have_hooks
from flatgrad.torch.interpreter import place_of
from flatgrad.torch.memory import return_freed_memory
from flatgrad.torch.open_sizes import OpenSizes
from flatgrad.torch.operators.autograd import OutdatedError
from flatgrad.torch.optimizers import FirstStepError
from flatgrad.torch.program import CallProgram
from flatgrad.torch.recording import place, refusal
from flatgrad.torch.session import ProgramRecord, Session
from flatgrad.torch.template import Template

MOST_PROGRAMS = 256
_FREE_PROGRAMS = 8
"""So many are made as soon as they are needed."""
_FREE_PER_RANGE = 3
"""And so many for each range of the open sizes."""
_CALLS_PER_PROGRAM = 30
"""Each further one waits until so many calls have lacked it, which is about what it costs."""
_FREE_STOPS = 50
_MOST_VARIANTS = 16
"""Of programs for one set of shapes, which a call may have to try in turn."""


class RestartError(Exception):
    """Nothing has been written, so the plain code can run in place of the graph."""


class Runner:
    """Takes tensors and integers, and returns a tuple. Any other change of Python state is the caller's to notice.

    Args:
        is_guarded: Whether the caller has checked all of each tensor that Dynamo's graph shows as fixed.
        can_restart: Whether the caller catches `RestartError`.
        are_sizes_guessed: Whether the open sizes may well never change. The first plan is then made for them alone.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        session: Session,
        *,
        is_guarded: bool = False,
        can_restart: bool = False,
        are_sizes_guessed: bool = False,
    ) -> None:
        self._session, self._can_restart, self._is_random = session, can_restart, False
        module = function if isinstance(function, fx.GraphModule) else None
        self._programs: dict[Hashable, list[CallProgram]] = {}
        self._refusals: dict[Hashable, UnsupportedError] = {}
        self._misses, self._stops, self._records = Counter[Hashable](), 0, list[ProgramRecord]()
        self._origins = WeakKeyDictionary[CallProgram, tuple[Hashable, Template]]()
        self._templates: dict[Hashable, list[Template]] = {}
        self._made_in, self._traces_in_vain = Counter[Hashable](), 0
        if module is None:
            self._eager, self._place, self._sizes = function, place(), OpenSizes(None)
        else:
            self._eager = partial(_run_graph, module)
            self._place = next(filter(None, map(place_of, module.graph.nodes)), None) or place()
            self._sizes = OpenSizes(module)
        self._numbers = self._sizes.numbers
        self._open = [*self._sizes.layouts, *self._sizes.integers] if is_guarded and module else None
        self._compiler = CallCompiler(module, self._eager, self._sizes, session, are_sizes_guessed)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if forward_ad._current_level >= 0 or (torch.is_anomaly_enabled() and torch.is_grad_enabled()):
            reason = refusal("under anomaly detection or forward-mode autodiff", "Turn that off.", self._place)
            return self._in_pytorch(reason, args)
        if self._open is None:
            key: Hashable = (torch.is_grad_enabled(), *(_kind(x) for i, x in enumerate(args) if i not in self._numbers))
        else:
            key = (self._open and tuple([_kind(args[i]) for i in self._open])) or ()
        if masks := self._sizes.masks:
            key = key, masks.read(args)
        with self._session.lock:
            if self._is_random:
                self._session.draw_key()
            for program in (programs := self._programs.get(key, [])):
                result = program(args, self._eager)
                if result.__class__ is list:
                    if program is not programs[0]:
                        programs.sort(key=lambda other: other is not program)
                    return result
                if isinstance(result, Guard) and not self._is_outdated(result, key):
                    return self._failed(result.error(result.message), args)
            with _disable_current_modes():
                return self._miss(key, args)

    def _is_outdated(self, guard: Guard, key: Hashable) -> bool:
        """Each program that stops for this has done work in vain. Too much of that is slower than PyTorch."""
        if guard.error is not OutdatedError:
            return False
        self._stops += 1
        if not self._session.strict and self._stops > _FREE_STOPS + 2 * sum(each.calls for each in self._records):
            self._programs.pop(key, None)
            self._origins.clear()
            self._refusals[None if len(self._refusals) >= 2 else key] = self._restless()
        return True

    def _restless(self) -> UnsupportedError:
        advice = "Keep the shapes, and the number of elements that a mask selects, to a few."
        return refusal("a function that keeps needing new programs", advice, self._place)

    def _plainly(self, args: Sequence[Any]) -> Sequence[Any]:
        """Nothing has been written. PyTorch now does the work, and raises its own errors."""
        if self._can_restart:
            raise RestartError
        with _disable_current_modes():
            return self._eager(*args)

    def _failed(self, error: Exception, args: Sequence[Any]) -> Sequence[Any]:
        if isinstance(error, self._session.raises):
            raise error
        return self._plainly(args)

    def _in_pytorch(self, reason: UnsupportedError, args: Sequence[Any]) -> Sequence[Any]:
        self._session.fall_back(reason)
        return self._plainly(args)

    def _miss(self, key: Hashable, args: Sequence[Any]) -> Sequence[Any]:
        sizes, known = self._sizes.read(args), self._programs.get(key, [])
        rest = () if self._open is not None or not sizes else self._kinds(args)
        tried = [program.origin or program for program in known]
        ranges = rest, *map(range_of, sizes)
        for origin, (own_ranges, _) in list(self._origins.items()):
            if own_ranges == ranges and origin not in tried and (program := origin.bind(sizes, args)):
                tried.append(origin)
                if isinstance(result := program(args, self._eager), list):
                    self._remember(key, program)
                    return result
                if result is not None and not self._is_outdated(result, key):
                    return self._failed(result.error(result.message), args)
        if reason := self._refusals.get(key) or self._refusals.get(None) or self._reason_to_wait(key, ranges, args):
            return self._in_pytorch(reason, args)
        outdated = [self._origins[origin][1] for origin in tried if origin in self._origins]
        template = next((x for x in self._templates.get(rest, ()) if x not in outdated and x.suits(sizes, args)), None)
        return self._run_new(key, ranges, args, template)

    def _kinds(self, args: Sequence[Any]) -> Hashable:
        """All of a key but the open sizes."""
        sizes = self._sizes
        kinds = {i: _kind(x) for i, x in enumerate(args) if i not in sizes.numbers and i not in sizes.integers}
        return torch.is_grad_enabled(), *(kind[2:] if i in sizes.layouts else kind for i, kind in kinds.items())

    def _run_new(self, key: Hashable, ranges: Any, args: Sequence[Any], template: Template | None) -> Sequence[Any]:
        started, is_traced = perf_counter(), template is None
        record = ProgramRecord(self._place, [tuple(x.shape) for x in args if type(x) is torch.Tensor and x.ndim])
        try:
            with _disable_saved_tensors_hooks_during_tracing():  # a checkpoint around the call counts what is saved
                program, template, forget = self._compiler.compile(args, record, template)
        except Exception as error:
            return self._not_compiled(error, key, args)
        return_freed_memory()
        record.calls, record.seconds, record.backward_seconds = 0, 0, 0
        record.compile_seconds = perf_counter() - started
        if program.is_random and not self._is_random:
            self._is_random = True
            self._session.draw_key()
        result = program(args, self._eager)
        if isinstance(result, list):
            if template:
                self._origins[program.origin or program] = ranges if program.origin else None, template
                if is_traced:
                    self._templates[ranges[0]] = [template, *self._templates.get(ranges[0], [])][:_MOST_VARIANTS]
            self._keep(key, program)
            self._made_in[ranges] += 1
            return result
        forget()
        if result is not None and result.error is not OutdatedError:
            return self._failed(result.error(result.message), args)
        if not is_traced:
            return self._run_new(key, ranges, args, None)
        advice = "Use torch.where, or draw them outside."
        reason = refusal("a shape or a choice that depends on random numbers", advice, result and result.message)
        return self._not_compiled(reason, key, args)

    def _reason_to_wait(self, key: Hashable, ranges: Hashable, args: Sequence[Any]) -> UnsupportedError | None:
        """Compiling must not make a run slower than PyTorch's."""
        variants = self._programs.get(key, [])
        if variants and have_hooks([x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]):
            return refusal("a backward pass to a tensor with hooks", "Remove the hooks.", self._place)
        self._misses[key] += 1
        made = len(self._records) + min(self._traces_in_vain, _FREE_PROGRAMS)
        is_due = self._session.strict or made < _FREE_PROGRAMS or self._misses[key] >= _CALLS_PER_PROGRAM
        is_due |= bool(self._templates) and self._made_in[ranges] < _FREE_PER_RANGE
        if is_due and made < MOST_PROGRAMS and len(variants) < _MOST_VARIANTS:
            del self._misses[key]
            return None
        return self._restless()

    def _not_compiled(self, error: Exception, key: Hashable, args: Sequence[Any]) -> Sequence[Any]:
        if isinstance(error, FirstStepError):
            return self._plainly(args)
        if isinstance(error, self._session.raises):
            raise error
        if isinstance(error, UnsupportedError):
            self._refusals[None if len(self._refusals) >= 2 else key] = error.with_traceback(None)
            return self._in_pytorch(error, args)
        if isinstance(error, intrinsics.FailedCheckError | DataError | torch.linalg.LinAlgError):
            self._traces_in_vain += 1
            return self._failed(error, args)
        if self._session.strict:  # if it is the user's error, PyTorch raises it too
            self._eager(*args)
        reason = self._refusals[key] = refusal("this function", f"Tracing it raised {error!r:.300}.", self._place)
        return self._in_pytorch(reason, args)

    def _remember(self, key: Hashable, program: CallProgram) -> None:
        self._programs[key] = [program, *self._programs.pop(key, [])]
        if len(self._programs) > MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]

    def _keep(self, key: Hashable, program: CallProgram) -> None:
        self._remember(key, program)
        self._session.programs.append(program.record)
        self._records.append(program.record)
        while sum(each.nbytes for each in self._planned()[:-2]) > MAX_IDLE_BYTES:
            del self._programs[next(iter(self._programs))]

    def _planned(self) -> list[CallProgram]:
        latest_first = (each.origin or each for known in reversed(self._programs.values()) for each in known)
        return list(dict.fromkeys(latest_first))[::-1]


def _run_graph(module: fx.GraphModule, *args: Any) -> Any:
    _LazyGraphModule.force_recompile(module)  # or its first run would call the hooks that are set for all modules
    return module.forward(*args)


def _kind(arg: Any) -> Any:
    if not isinstance(arg, torch.Tensor):
        return arg
    return arg.shape, arg.layout == torch.strided and arg.stride(), arg.dtype, arg.requires_grad, arg.is_cpu

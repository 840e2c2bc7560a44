"""A frame whose graph cannot run starts again as plain Python, which then raises, catches and logs as it would.

That is sound because Dynamo's code runs its graph before any change of Python state, but for random draws.
"""

import inspect
import random
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import CellType, CodeType, FunctionType
from typing import Any
from unittest.mock import patch

from torch._C._dynamo.eval_frame import set_code_exec_strategy, set_eval_frame
from torch._dynamo import decorators, output_graph
from torch._dynamo.bytecode_transformation import create_call_function, create_copy, create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.utils._python_dispatch import _disable_current_modes

from flatgrad.torch.dynamo import never_trace
from flatgrad.torch.runner import RestartError

_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_JUMP_IF_RESULTS = "POP_JUMP_IF_NOT_NONE" if sys.version_info >= (3, 12) else "POP_JUMP_FORWARD_IF_NOT_NONE"
_call_graph, _make_drawer = PyCodegen.make_call_generated_code, output_graph._get_gen_rand_values_fn
_disable = decorators.disable


class _Draws(threading.local):
    """The states of Python's generators before this thread's last draws."""

    states: Sequence[tuple[random.Random, tuple[Any, ...]]] = ()


_draws = _Draws()


def install(stack: ExitStack) -> None:
    """Until the stack closes."""
    stack.enter_context(patch.object(PyCodegen, "make_call_generated_code", _call_or_restart))
    stack.enter_context(patch.object(output_graph, "_get_gen_rand_values_fn", _drawer))
    stack.enter_context(patch.object(decorators, "disable", _disable_others))


def graph_function(run: Callable[..., Any], *, has_draws: bool, is_last: bool) -> Callable[..., Any]:
    """What Dynamo's code calls. It returns None for a restart.

    Args:
        is_last: Whether it ends a compiled call, so that no later frame needs Dynamo.
    """

    def graph(*args: Any) -> Any:
        outer = set_eval_frame(None)
        try:
            return run(*args)
        except RestartError:
            for generator, state in _draws.states if has_draws else ():
                generator.setstate(state)
            return None
        finally:
            if not is_last:
                set_eval_frame(outer)

    return graph


_GRAPH = graph_function(print, has_draws=False, is_last=False).__code__
# Not with all that it calls: Dynamo would then switch itself back on behind it.
set_code_exec_strategy(_GRAPH, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))


def _disable_others(function: Any = None, *args: Any, **kwargs: Any) -> Any:
    return function if getattr(function, "__code__", None) is _GRAPH else _disable(function, *args, **kwargs)


def _drawer(calls: list[Any]) -> Callable[..., list[Any]]:
    draw = _make_drawer(calls)
    known = {function.__self__ for function, *_ in calls if hasattr(function, "__self__")}

    def remembering(*given: random.Random) -> list[Any]:
        _draws.states = [(generator, generator.getstate()) for generator in {*known, *given}]
        return draw(*given)

    return remembering


def _call_or_restart(codegen: Any, name: str) -> None:
    """Writes `if graph(...) is None: return _rerun(code, closure, *arguments)`."""
    _call_graph(codegen, name)
    code, goes_on = codegen.tx.output.root_tx.f_code, create_instruction("NOP")
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()
    positional = code.replace(
        co_argcount=count, co_posonlyargcount=0, co_kwonlyargcount=0, co_flags=code.co_flags & ~_STARRED
    )
    jump = create_instruction(_JUMP_IF_RESULTS, target=goes_on)
    codegen.extend_output([*create_copy(1), jump, create_instruction("POP_TOP")])
    codegen.add_push_null(lambda: codegen.append_output(codegen.create_load_const_unchecked(_rerun)))
    codegen.append_output(codegen.create_load_const_unchecked(positional))
    codegen.extend_output(list(map(codegen.create_load_closure, code.co_freevars)))
    codegen.append_output(create_instruction("BUILD_TUPLE", arg=len(code.co_freevars)))
    for argument in code.co_varnames[:count]:
        load = codegen.create_load_deref if argument in code.co_cellvars else codegen.create_load
        codegen.append_output(load(argument))
    codegen.extend_output([*create_call_function(2 + count, False), create_instruction("RETURN_VALUE"), goes_on])


@never_trace
def _rerun(code: CodeType, closure: tuple[CellType, ...], *arguments: Any) -> Any:
    plain = FunctionType(code, sys._getframe(1).f_globals, closure=closure)
    with _disable_current_modes():  # the watcher would take it for code that Dynamo has left out
        return plain(*arguments)

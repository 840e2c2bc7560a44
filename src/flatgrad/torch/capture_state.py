"""Python state that Dynamo would freeze at the trace, or pass by: random generators, caches and finalizers."""

import functools
import inspect
import random
from typing import Any

from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker
from torch._dynamo.variables.functions import LruCacheWrapperVariable
from torch._dynamo.variables.misc import RandomClassVariable, RandomVariable
from torch.utils._python_dispatch import _disable_current_modes

from flatgrad.torch.variables import Variable, graph_break

_call_generator, _call_through_cache = RandomVariable.call_method, LruCacheWrapperVariable.call_function


def call_generator(generator: Variable, tx: Any, name: str, args: Any, kwargs: Any) -> Variable:
    """Only single numbers are drawn anew in each call. A shuffle or a sample would stay that of the trace."""
    if name not in RandomVariable._supported_fn_names:
        graph_break(f"Python's random generator is asked to {name}.")
    return _call_generator(generator, tx, name, args, kwargs)


def split_at_construction(callee: Variable) -> None:
    """Dynamo makes no object that does not outlive the graph."""
    if isinstance(kind := getattr(callee, "value", None), type) and inspect.isfunction(getattr(kind, "__del__", None)):
        graph_break("An object with a finalizer is made.")
    if type(callee) is RandomClassVariable or kind is random.Random:
        graph_break("A random generator of Python's is made.")


def call_cached(callee: Variable, tx: Any, args: list[Variable], kwargs: Any) -> Variable:
    """What the cache holds becomes an input. Dynamo would run the function's body in each call."""
    if (function := callee.wrapper_obj).__module__.partition(".")[0] == "torch":  # those caches only save time
        return _call_through_cache(callee, tx, args, kwargs)
    call = functools.partial(function, *map(_fixed, args), **{name: _fixed(x) for name, x in kwargs.items()})
    if callee.source:  # by an attribute, since a method is bound anew each time
        install_guard(sources.AttrSource(callee.source, "cache_parameters").make_guard(GuardBuilder.ID_MATCH))
    source = sources.GlobalSource(tx.output.install_global_by_id("__cached", call))
    with _disable_current_modes():  # filling a cache is no fallback
        result = call()
    return VariableTracker.build(tx, result, sources.CallFunctionNoArgsSource(source))


def _fixed(argument: Variable) -> object:
    argument = argument.realize()
    if isinstance(argument, UserDefinedObjectVariable) and argument.source:
        install_guard(argument.source.make_guard(GuardBuilder.ID_MATCH))
        return argument.value
    if not argument.is_python_constant():
        graph_break("A function with a cache is given a tensor, a new object or a number that changes.")
    return argument.as_python_constant()

"""Dynamo's stand-ins for Python objects, and how our handlers add to its graph."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import unimplemented
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable

Variable = Any
"""Dynamo's stand-in for a Python object."""

NONE = ConstantVariable.create(None)


def graph_break(reason: str) -> None:
    unimplemented(gb_type="flatgrad", context="", explanation=reason, hints=[])


def inline(tx: Any, function: Callable[..., Any], *args: Variable, **kwargs: Variable) -> Variable:
    return tx.inline_user_function_return(UserFunctionVariable(function), list(args), kwargs)


def emit(tx: Any, function: Callable[..., Any], *args: Variable, **kwargs: Variable) -> Any:
    if not tx.output.is_root_tracer():
        graph_break("Gradients are used inside a function that Dynamo traces on its own.")
    return tx.output.create_proxy("call_function", function, *proxy_args_kwargs(args, kwargs))


def example_of(variable: Variable) -> Any:
    return variable.as_proxy().node.meta["example_value"]

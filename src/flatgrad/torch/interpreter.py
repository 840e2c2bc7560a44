"""Runs one of Dynamo's graphs for the tracer, node by node."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from flatgrad.torch import intrinsics
from flatgrad.torch.recording import current_place, is_internal, refusal
from flatgrad.torch.scalars import FUNCTIONS, Scalar, has_scalars, pinned
from flatgrad.torch.tracing import Tracer

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod, operator.itruediv, operator.ifloordiv, operator.imod)
_CONTEXTS = {
    torch.amp._enter_autocast: torch.amp._exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode: torch.autograd.grad_mode._exit_inference_mode,
}


def place_of(node: fx.Node) -> str | None:
    """The innermost of the user's lines that led to it."""
    frames = [frame for frame in _FRAME.findall(node.meta.get("stack_trace") or "") if not is_internal(frame[0])]
    return "{}, line {}".format(*frames[-1]) if frames else None


class Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, tracer: Tracer) -> None:
        super().__init__(module)
        self._tracer, self._open, self.extra_traceback = tracer, list[tuple[Any, Any]](), False

    def trace(self, args: Sequence[Any]) -> Any:
        try:
            return self.run(*args, enable_io_processing=False)
        finally:
            for leave, context in reversed(self._open):
                leave(context)

    def run_node(self, n: fx.Node) -> Any:
        token = current_place.set(place_of(n) or current_place.get())
        try:
            result = super().run_node(n)
            with self._tracer.operators.paused():
                self._tracer.recording.release(map(self.env.get, n.all_input_nodes))
            return result
        finally:
            current_place.reset(token)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(target, "__name__", "")
        if isinstance(target, intrinsics.OptimizerCall):
            return self._tracer.optimizer_call(target, *args)
        if target is intrinsics.check:
            return self._tracer.check(*args, **kwargs)
        if target is intrinsics.check_finite:
            return intrinsics.check_finite(args[0], self._tracer.check)
        if isinstance(target, torch._ops.HigherOrderOperator):
            if name == "tag_activation_checkpoint":  # which values are kept is the program's own choice
                return Interpreter(args[0], self._tracer).trace(args[1:])
            if name != "autograd_function_apply":
                raise refusal(f"the operator {name}", "Write it with plain Python and tensor functions.")
        if target is operator.getitem or target is operator.setitem:
            args = (args[0], _pinned_index(args[1]), *args[2:])
        if has_scalars(args, kwargs) and not any(isinstance(arg, torch.Tensor | list | tuple) for arg in args):
            args = tree_map_only((torch.SymInt, torch.SymFloat), self._tracer.scalars.of_size, args)
            if target in _DIVISIONS and isinstance(args[1], Scalar) and args[1] == 0:
                raise ZeroDivisionError
            name = name.removeprefix("_").removeprefix("sym_").removesuffix("_")
            if name in FUNCTIONS and not kwargs:
                return FUNCTIONS[name](*args)
            if target.__module__ != "_operator" and name not in ("tensor", "as_tensor", "scalar_tensor"):
                args, kwargs = pinned((args, kwargs))
        result = target(*args, **kwargs)
        if target in _CONTEXTS:
            self._open.append((_CONTEXTS[target], result))
        elif target in _CONTEXTS.values() and self._open:
            self._open.pop()
        return result

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super().call_method(target, pinned(args) if isinstance(args[0], Scalar) else args, kwargs)


def _pinned_index(index: Any) -> Any:
    return fx.node.map_aggregate(index, lambda part: part.pin() if isinstance(part, Scalar) else part)

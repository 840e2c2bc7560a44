"""Runs one of Dynamo's graphs for the tracer, node by node."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from flatgrad.torch import intrinsics
from flatgrad.torch.recording import current_place, is_internal, refusal
from flatgrad.torch.scalars import FUNCTIONS, Scalar, has_scalars, pinned
from flatgrad.torch.tracing import Tracer

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NUMBERS = {Scalar, bool, int, float}
_DIVISIONS = ("truediv", "floordiv", "mod", "itruediv", "ifloordiv", "imod")
_PARTIAL = ("pow", "ipow", "sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "asin", "acos")
_GROWING = ("mul", "imul", "pow", "ipow", "int", "trunc", "floor", "ceil")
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
            if name == "tag_activation_checkpoint":
                return self._checkpointed(args[0], args[1:])
            if name != "autograd_function_apply":
                raise refusal(f"the operator {name}", "Write it with plain Python and tensor functions.")
        if target is torch._refs.tensor and {Scalar} <= set(map(type, tree_leaves(args))) <= _NUMBERS:
            return self._tracer.tensor_of_list(*args, **kwargs)
        if target is operator.getitem or target is operator.setitem:
            args = (args[0], _pinned_index(args[1]), *args[2:])
        if has_scalars(args, kwargs) and not any(isinstance(arg, torch.Tensor | list | tuple) for arg in args):
            args = tree_map_only((torch.SymInt, torch.SymFloat), self._tracer.scalars.of_size, args)
            name = name.removeprefix("_").removeprefix("sym_").removesuffix("_")
            if (name in FUNCTIONS or target.__module__ == "_operator") and not kwargs:
                return self._arithmetic(name, FUNCTIONS.get(name, target), args)
            if name not in ("tensor", "as_tensor", "scalar_tensor"):
                args, kwargs = pinned((args, kwargs))
        result = target(*args, **kwargs)
        if target is intrinsics.get_grad and result is None:  # Dynamo has taken it for a tensor
            raise refusal("a read of a `grad` that the backward pass leaves out", "Return zeros from your `backward`.")
        if target in _CONTEXTS:
            self._open.append((_CONTEXTS[target], result))
        elif target in _CONTEXTS.values() and self._open:
            self._open.pop()
        return result

    def _checkpointed(self, module: fx.GraphModule, args: Sequence[Any]) -> Any:
        """Which values are kept is the program's own choice. PyTorch runs the code twice, and so its writes."""
        recording = self._tracer.recording
        before = {live.first: live.last for live in recording.live}
        results = Interpreter(module, self._tracer).trace(args)
        if torch.is_grad_enabled() and any(last is not before.get(first, first) for _, first, last in recording.live):
            raise refusal("a checkpoint that writes tensors, such as running statistics", "Leave the checkpoint out.")
        return results

    def _arithmetic(self, name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Where Python raises or has a larger integer, a program would go on with NaN, an infinity or a wrong one."""
        check = partial(self._tracer.check, expected=True, message=f"The result of {name} is out of range.")
        if name in _DIVISIONS:
            check(args[1] != 0)
        for x in args if name in ("max", "min") else ():  # beside a NaN, Python's answer depends on the order
            check(x == x)
        try:
            result = function(*args)
        except (ArithmeticError, ValueError) as error:
            raise intrinsics.FailedCheckError(str(error)) from None
        if type(result) is Scalar and type(result.number) is float and name in _PARTIAL:
            check(abs(result) < math.inf)
        elif type(result) is Scalar and type(result.number) is int and name in _GROWING:
            exact = function(*(x * 1.0 for x in args)) if len(args) == 2 else args[0]
            check(abs(exact) < 2.0**62)
        return result

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super().call_method(target, pinned(args) if isinstance(args[0], Scalar) else args, kwargs)


def _pinned_index(index: Any) -> Any:
    return fx.node.map_aggregate(index, lambda part: part.pin() if isinstance(part, Scalar) else part)

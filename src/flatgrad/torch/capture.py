"""Teaches Dynamo to keep a whole training step in one graph.

Gradients, optimizers and argument checks become calls of `intrinsics`. They work on real tensors when the graph runs,
so that Dynamo need not trace them or guard all that they read.
"""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import (
    SymNodeVariable,
    TensorVariable,
    UnspecializedPythonVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    UserMethodVariable,
    VariableTracker,
    builder,
    ctx_manager,
)
from torch._dynamo.variables.functions import LruCacheWrapperVariable
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable, RandomVariable
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributions import kl
from torch.nn import functional as F
from torch.optim import swa_utils

from flatgrad.torch import capture_state, intrinsics, shape_rules, substitutes
from flatgrad.torch.capture_checks import keep_check
from flatgrad.torch.capture_gradients import (
    OptimizerVariable,
    backward,
    clip_grad_norm,
    clip_grad_value,
    gradients_of,
    optimizer_step,
    optimizer_zero_grad,
    tensor_backward,
)
from flatgrad.torch.logs import Logs, defer_message
from flatgrad.torch.recording import is_internal, tensors_in
from flatgrad.torch.session import Session
from flatgrad.torch.variables import NONE, Variable, emit, example_of, graph_break, inline

_ZERO_GRAD = inspect.unwrap(torch.optim.Optimizer.zero_grad)


def _check_finite(tx: Any, loss: Variable) -> Variable:
    emit(tx, intrinsics.check_finite, loss)
    return NONE


def _ctc_loss(tx: Any, *args: Variable, **kwargs: Variable) -> Variable:
    example = example_of(inline(tx, substitutes.like_ctc_loss, *args, **kwargs))
    return builder.wrap_fx_proxy(tx, emit(tx, F.ctc_loss, *args, **kwargs), example_value=example)


def _recurrent(tx: Any, function: Callable[..., Any], *args: Variable) -> Variable:
    proxy = emit(tx, function, *args)
    examples = torch.fx.node.map_arg(proxy.node.args, lambda node: node.meta["example_value"])
    with tx.fake_mode:
        origin = sum(x.sum() for x in tensors_in(examples))
        results = tuple(x.copy_(origin) for x in substitutes.empty_like_recurrent(*examples))
    return builder.wrap_fx_proxy(tx, proxy, example_value=results)


def _batch_norm(tx: Any, *args: Variable, **kwargs: Variable) -> Variable | None:
    is_changing = len(args) == 8 and type(args[6].realize()) is SymNodeVariable
    return inline(tx, substitutes.batch_norm, *args) if is_changing else None


def _update_average(tx: Any, averaged: Variable, *args: Variable, **kwargs: Variable) -> Variable | None:
    """Not with the user's own rule, which might count its calls."""
    rules = (getattr(averaged.realize().value, name, None) for name in ("avg_fn", "multi_avg_fn"))
    if any(rule is not None and getattr(rule, "__module__", None) != swa_utils.__name__ for rule in rules):
        return None
    return inline(tx, substitutes.update_average, averaged, *args, **kwargs)


def _is_lazy(callee: Variable) -> bool:
    """Whether it is a module whose parameters get their shapes in its first call."""
    module = getattr(callee, "value", None)
    if not isinstance(module, torch.nn.Module) or not module._forward_pre_hooks:
        return False
    return any(map(torch.nn.parameter.is_lazy, (*module._parameters.values(), *module._buffers.values())))


_BUILTINS = {print, *substitutes.MATH}
_HANDLERS: dict[Any, Callable[..., Variable]] = {
    F.batch_norm: _batch_norm,
    F.ctc_loss: _ctc_loss,
    torch.autograd.backward: backward,
    swa_utils.AveragedModel.update_parameters: _update_average,
    intrinsics.check_finite: _check_finite,
    torch.nn.utils.clip_grad_norm_: clip_grad_norm,
    torch.nn.utils.clip_grad_value_: clip_grad_value,
}


def _intercept(tx: Any, callee: Variable, args: list[Variable], kwargs: dict[str, Variable]) -> Variable | None:
    """The result of a call that we stand in for, or None."""
    capture_state.split_at_construction(callee)
    if isinstance(callee, UserMethodVariable):
        callee, args = callee.im_func, [callee.im_self, *args]
    function = getattr(callee, "fn", None) or getattr(callee, "wrapper_obj", None) or getattr(callee, "value", None)
    if inspect.isbuiltin(function):
        return _intercept_builtin(
            tx, function, callee, [arg.realize() for arg in args] if function in _BUILTINS else args, kwargs
        )
    if not inspect.isfunction(function):
        return None
    if function is kl.kl_divergence and len(args) == 2:  # it would fill its cache with code that Dynamo cannot trace
        kinds = tuple(arg.python_type() for arg in args)
        kl._KL_MEMOIZE.setdefault(kinds, kl._dispatch_kl(*kinds))
    if function in _HANDLERS:
        return _HANDLERS[function](tx, *args, **kwargs)
    if function in substitutes.FUNCTIONS:
        return inline(tx, substitutes.FUNCTIONS[function], *args, **kwargs)
    code, inner = function.__code__, getattr(function, "__wrapped__", None)
    if code.co_filename == torch.optim.lr_scheduler.__file__ and "opt_ref" in code.co_freevars and callee.source:
        return inline(
            tx,
            substitutes.scheduled_step,
            *(_cell(tx, callee, function, n) for n in ("opt_ref", "func")),
            *args,
            **kwargs,
        )
    if args and isinstance(optimizer := args[0].realize(), OptimizerVariable):
        if (step := inner if inner and code.co_name == "_use_grad" else function) in intrinsics.STEPS:
            return optimizer_step(tx, step, optimizer, *args[1:], **kwargs)
        if _ZERO_GRAD in (function, inner):
            return optimizer_zero_grad(tx, optimizer, *args[1:], **kwargs)
    return None


def _intercept_builtin(tx: Any, function: Any, callee: Variable, args: list[Variable], kwargs: Any) -> Variable | None:
    if function in substitutes.MATH and SymNodeVariable in map(type, args):
        return inline(tx, substitutes.MATH[function], *args)
    is_padded = function in substitutes.RECURRENT and len(args) == 9 and args[3].is_python_constant()
    if is_padded and tx.output.is_root_tracer() and not torch.is_autocast_enabled("cpu"):
        return _recurrent(tx, function, *args)
    if function is print and callee.source:
        return defer_message(tx, callee, args, kwargs)
    return None


def _lazy_property(kind: Variable, name: str) -> Variable | None:
    """Dynamo's own guard on what such a property gives for its class fails."""
    found = inspect.getattr_static(kind.value, name, None)
    return UserDefinedObjectVariable(found) if type(found) is torch.distributions.utils.lazy_property else None


def _cell(tx: Any, callee: Variable, function: Any, name: str) -> Variable:
    index = function.__code__.co_freevars.index(name)
    cell = sources.GetItemSource(sources.ClosureSource(callee.source), index)
    return VariableTracker.build(
        tx, function.__closure__[index].cell_contents, sources.AttrSource(cell, "cell_contents")
    )


def _user_line(frames: Iterable[Any]) -> str | None:
    own = [frame for frame in frames if not is_internal(frame.filename)]
    return f"{own[-1].filename}, line {own[-1].lineno}" if own else None


class Capture:
    """The changes to Dynamo, for the frames of one compiled function."""

    def __init__(self, session: Session) -> None:
        self._session, self._logs = session, Logs()

    def install(self, stack: ExitStack, retraces: int) -> None:
        """Until the stack closes. The caller holds Dynamo's lock."""
        self.has_met_lazy_module = False
        call, step, log = Translator.call_function, Translator.step, Translator.log_graph_break
        getattribute, method = TensorVariable.tp_getattro_impl, TensorVariable.call_method
        class_attribute, logger_method = UserDefinedClassVariable.tp_getattro_impl, LoggingLoggerVariable.call_method
        store = SideEffects.store_attr
        specializes, build = builder.is_int_specialization_case, builder.VariableBuilder._wrap

        def wrap(maker: Any, value: object) -> Variable:
            if isinstance(value, torch.optim.Optimizer):
                maker.install_guards(GuardBuilder.TYPE_MATCH)
                return maker.tx.output.side_effects.track_object_existing(
                    value, OptimizerVariable(value, source=maker.source)
                )
            if inspect.isgenerator(value):  # Dynamo would run a copy, and never use it up
                return maker.wrap_user_defined(value)
            return self._logs.wrap(maker, value) or build(maker, value)

        def call_function(tx: Any, callee: Variable, args: list[Variable], kwargs: dict[str, Variable]) -> None:
            if _is_lazy(callee.realize()):
                self.has_met_lazy_module = True
                raise RuntimeError("A lazy module has no parameters yet.")  # no graph break: Dynamo would remember that
            self._logs.note_call(callee.realize())
            draws = len(tx.output.random_calls)
            if (result := _intercept(tx, callee.realize(), args, kwargs)) is not None:
                return tx.push(result)
            call(tx, callee, args, kwargs)
            if len(tx.output.random_calls) > draws and type(tx.stack[-1]) is UnspecializedPythonVariable:
                tx.push(tx.pop().call_method(tx, "item", [], {}))  # a draw of Python's is no tensor of float64
            return None

        def call_method(tensor: Variable, tx: Any, name: str, args: Any, kwargs: Any) -> Variable:
            if name == "backward":
                return tensor_backward(tx, tensor, *args, **kwargs)
            if name in ("register_hook", "register_post_accumulate_grad_hook"):  # Dynamo would do it after the graph
                graph_break("A hook is put on a tensor.")
            return method(tensor, tx, name, args, kwargs)

        def get_attribute(tensor: Variable, tx: Any, name: str) -> Variable:
            return gradients_of(tx).read(tx, tensor) if name == "grad" else getattribute(tensor, tx, name)

        def store_attribute(effects: Any, owner: Variable, name: str, *args: Any, **kwargs: Any) -> None:
            """Dynamo's own note that a new leaf has no `grad` would outlast our `backward`."""
            if not (name == "grad" and isinstance(owner, TensorVariable)):
                store(effects, owner, name, *args, **kwargs)

        def get_class_attribute(kind: Variable, tx: Any, name: str) -> Variable:
            return _lazy_property(kind, name) or class_attribute(kind, tx, name)

        def call_logger(logger: Variable, tx: Any, name: str, args: Any, kwargs: Any) -> Variable:
            if logger.source and name.removesuffix("_once") in ("debug", "info", "warning", "error"):
                call = DebuggingVariable(getattr(logger.value, name), source=sources.AttrSource(logger.source, name))
                return defer_message(tx, call, args, kwargs) or logger_method(logger, tx, name, args, kwargs)
            return logger_method(logger, tx, name, args, kwargs)

        def step_with_checks(tx: Any) -> bool:
            if tx.instruction_pointer is None:
                return False
            if tx.stack:
                keep_check(tx)
            return self._logs.step(tx, step, retraces) if tx.parent is None else step(tx)

        def log_graph_break(tx: Any, code_options: Any, reason: str, exc: Exception) -> None:
            self.note_break(exc)
            log(tx, code_options, reason, exc)

        def is_fixed(value: int, source: Any) -> bool:
            """A global counter is an input like any other."""
            return source.guard_source.is_local() and specializes(value, source)

        setter = type(TensorVariable.tp_getset["grad"])(
            TensorVariable.tp_getset["grad"].getter, lambda tensor, tx, new: gradients_of(tx).write(tx, tensor, new)
        )
        stack.enter_context(patch.dict(TensorVariable.tp_getset, grad=setter, _grad=setter))
        for owner, name, replacement in (
            (Translator, "call_function", call_function),
            (Translator, "step", step_with_checks),
            (Translator, "log_graph_break", log_graph_break),
            (TensorVariable, "call_method", call_method),
            (TensorVariable, "tp_getattro_impl", get_attribute),
            (SideEffects, "store_attr", store_attribute),
            (UserDefinedClassVariable, "tp_getattro_impl", get_class_attribute),
            (LoggingLoggerVariable, "call_method", call_logger),
            (LruCacheWrapperVariable, "call_function", capture_state.call_cached),
            (RandomVariable, "call_method", capture_state.call_generator),
            (builder.VariableBuilder, "_wrap", wrap),
            (torch._dynamo.utils, "warn_once", lambda *_, **__: None),  # we say ourselves what runs in PyTorch
            (ctx_manager, "warning_once", lambda *_: None),  # of the profiler's mark on each optimizer step
            (FakeTensorMode, "dispatch", shape_rules.dispatch),
            (builder, "is_int_specialization_case", is_fixed),
            # These protect AOTAutograd. Our tracer looks at what a graph returns itself.
            (OutputGraph, "_check_requires_grad_intermediate_outputs", lambda *_: None),
            (OutputGraph, "_validate_outputs_safe_for_autograd_nodes", lambda *_: None),
        ):
            stack.enter_context(patch.object(owner, name, replacement))

    def note_break(self, error: Exception) -> None:
        if where := _user_line(getattr(error, "real_stack", None) or ()):
            lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
            found = next((line for line in lines if line.startswith("Explanation: ")), lines[0])
            self._session.breaks.setdefault(where, found.removeprefix("Explanation: ")[:300])

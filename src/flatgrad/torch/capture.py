"""Teaches Dynamo to keep a whole training step in one graph.

Gradients, optimizers and argument checks become calls of `intrinsics`. They work on real tensors when the graph runs,
so that Dynamo need not trace them or guard all that they read.
"""

import dis
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import source as sources
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import (
    ConstantVariable,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    UnspecializedPythonVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    UserMethodVariable,
    VariableTracker,
    builder,
    ctx_manager,
)
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributions import kl
from torch.nn import functional as F
from torch.optim import swa_utils

from flatgrad.torch import intrinsics, shape_rules, substitutes
from flatgrad.torch.logs import Logs, defer_message
from flatgrad.torch.recording import is_internal, tensors_in
from flatgrad.torch.session import Session
from flatgrad.torch.tracing import has_hooks, leaves_of, origins_of

Variable = Any
"""Dynamo's stand-in for a Python object."""

_NONE = ConstantVariable.create(None)
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ZERO_GRAD = inspect.unwrap(torch.optim.Optimizer.zero_grad)


class _Optimizer(UserDefinedObjectVariable):
    """Dynamo's own stand-in would fix the addresses of the parameters and every number of the groups."""

    has_stepped = False

    def tp_getattro_impl(self, tx: Any, name: str) -> Variable:
        if name == "state" and self.has_stepped:
            _break("The optimizer's state is read after its step.")
        return super().tp_getattro_impl(tx, name)


def _break(reason: str) -> None:
    unimplemented(gb_type="flatgrad", context="", explanation=reason, hints=[])


def _inline(tx: Any, function: Callable[..., Any], *args: Variable, **kwargs: Variable) -> Variable:
    return tx.inline_user_function_return(UserFunctionVariable(function), list(args), kwargs)


def _emit(tx: Any, function: Callable[..., Any], *args: Variable, **kwargs: Variable) -> Any:
    if not tx.output.is_root_tracer():
        _break("Gradients are used inside a function that Dynamo traces on its own.")
    return tx.output.create_proxy("call_function", function, *proxy_args_kwargs(args, kwargs))


def _example(variable: Variable) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def _tensors(tx: Any, variable: Variable) -> list[Variable]:
    return [item.realize() for item in _inline(tx, substitutes.as_list, variable).items]


def _inputs(tx: Any) -> dict[int, Any]:
    """The graph's tensor inputs, by the ids of their fake tensors."""
    return {id(arg.fake_tensor): arg for arg in tx.output.graphargs if arg.fake_tensor is not None}


class _Gradients:
    """Which tensors have a `grad` at this point of one graph. Whatever is not known is guarded when it is read."""

    def __init__(self) -> None:
        self.is_set: dict[int, bool] = {}
        self.cleared_by: dict[int, Variable] = {}

    def key(self, tx: Any, example: Any) -> int:
        arg = _inputs(tx).get(id(example))
        return id(example if arg is None else arg.example)

    def read(self, tx: Any, tensor: Variable) -> Variable:
        example = _example(tensor)
        if (arg := _inputs(tx).get(id(example))) is None and not example.is_leaf:
            _break("The `grad` of a tensor that is no leaf is read.")
        key = id(example if arg is None else arg.example)
        if (optimizer := self.cleared_by.pop(key, None)) is not None:
            list(
                map(_example, _inline(tx, substitutes.parameters_of, optimizer).items)
            )  # guards that it still has this one
        if key not in self.is_set and arg is not None:
            self.is_set[key] = arg.example.grad is not None
            kind = GuardBuilder.NOT_NONE_MATCH if self.is_set[key] else GuardBuilder.NONE_MATCH
            install_guard(sources.AttrSource(arg.source, "grad").make_guard(kind))
        if not self.is_set.get(key):
            return _NONE
        with tx.fake_mode:
            gradient = torch.empty_like(example, requires_grad=False)
        return builder.wrap_fx_proxy(tx, _emit(tx, intrinsics.get_grad, tensor), example_value=gradient)

    def write(self, tx: Any, tensor: Variable, gradient: Variable | None) -> Variable:
        gradient = _NONE if gradient is None else gradient
        _emit(tx, intrinsics.set_grad, tensor, gradient)
        self.note(self.key(tx, _example(tensor)), is_set=gradient.is_tensor())
        return _NONE

    def note(self, key: int, *, is_set: bool) -> None:
        self.is_set[key] = is_set
        self.cleared_by.pop(key, None)


def _gradients(tx: Any) -> _Gradients:
    return vars(tx.output).setdefault("_flatgrad_gradients", _Gradients())


def _backward(
    tx: Any,
    tensors: Variable,
    grad_tensors: Variable = _NONE,
    retain_graph: Variable = _NONE,
    create_graph: Variable = _NONE,
    inputs: Variable = _NONE,
    **others: Variable,
) -> Variable:
    """Stays in the graph if all of the backward pass does. Otherwise PyTorch's autograd runs it, node by node."""
    outputs, known = list(map(_example, _tensors(tx, tensors))), _inputs(tx)
    wanted = None if inputs.is_constant_none() else _tensors(tx, inputs)
    leaves, origins = leaves_of(outputs), origins_of(outputs)
    made = {id(_example(variable)) for variable in tx.output.leaf_var_creation_order}
    if (
        others
        or create_graph.as_python_constant()
        or not all(output.requires_grad for output in outputs)
        or any(arg.fake_tensor.grad_fn in origins for arg in known.values())
        or not all(
            id(leaf) in made or (id(leaf) in known and not has_hooks(known[id(leaf)].example)) for leaf in leaves
        )
    ):
        _break("The backward pass has hooks, or goes on outside this graph.")
    named = {} if wanted is None else {"inputs": ListVariable(wanted)}
    _emit(tx, intrinsics.backward, tensors, grad_tensors, retain_graph=retain_graph, **named)
    chosen = set(map(id, leaves if wanted is None else map(_example, wanted)))
    for leaf in (leaf for leaf in leaves if id(leaf) in chosen):
        _gradients(tx).note(id(known[id(leaf)].example if id(leaf) in known else leaf), is_set=True)
    return _NONE


def _tensor_backward(tx: Any, tensor: Variable, *args: Variable, gradient: Variable = None, **kwargs: Any) -> Variable:
    return _backward(tx, tensor, *([] if gradient is None else [gradient]), *args, **kwargs)


def _is_changed(tx: Any, optimizer: Any) -> bool:
    """Whether the function has changed its settings or state. Python's side effects follow the graph."""
    effects, groups = tx.output.side_effects, optimizer.param_groups
    holders = (groups, *groups, *(group["params"] for group in groups), optimizer.state, *optimizer.state.values())
    variables = (effects.id_to_variable.get(id(holder)) for holder in holders)
    settings = (setting for group in groups for setting in group.values() if isinstance(setting, torch.Tensor))
    return any(variable is not None and effects.is_modified(variable) for variable in variables) or any(
        id(setting) in effects.id_to_variable for setting in settings
    )


def _call_on(tx: Any, optimizer: Variable, step: Callable[..., Any] | None) -> intrinsics.OptimizerCall:
    if _is_changed(tx, optimizer.value):
        _break("The optimizer's settings are changed inside the function.")
    install_guard(optimizer.source.make_guard(GuardBuilder.ID_MATCH))
    return intrinsics.OptimizerCall(optimizer.value, step)


def _optimizer_zero_grad(tx: Any, optimizer: Variable, set_to_none: Variable = None) -> Variable:
    to_none = ConstantVariable.create(set_to_none is None or bool(set_to_none.as_python_constant()))
    _emit(tx, _call_on(tx, optimizer, None), to_none)
    for param in substitutes.parameters_of(optimizer.value) if to_none.value else ():
        _gradients(tx).note(id(param), is_set=False)
        _gradients(tx).cleared_by[id(param)] = optimizer
    return _NONE


def _optimizer_step(tx: Any, step: Callable[..., Any], optimizer: Variable, closure: Variable = _NONE) -> Variable:
    loss = closure if closure.is_constant_none() else _inline(tx, substitutes.closure_loss, closure)
    _emit(tx, _call_on(tx, optimizer, step))
    optimizer.has_stepped = True
    return loss


def _clip_grad_norm(
    tx: Any,
    parameters: Variable,
    max_norm: Variable,
    norm_type: Variable = None,
    error_if_nonfinite: Variable = _NONE,
    foreach: Variable = None,
) -> Variable:
    listed = _inline(tx, substitutes.as_list, parameters)
    if error_if_nonfinite.as_python_constant() or len({_example(x).dtype for x in listed.items}) != 1:
        _break("The gradients to clip are of several types, or must be finite.")
    order = [] if norm_type is None else [ConstantVariable.create(float(norm_type.as_python_constant()))]
    with tx.fake_mode:
        total = torch.empty((), dtype=_example(listed.items[0]).dtype)
    return builder.wrap_fx_proxy(
        tx, _emit(tx, intrinsics.clip_grad_norm, listed, max_norm, *order), example_value=total
    )


def _clip_grad_value(tx: Any, parameters: Variable, clip_value: Variable, foreach: Variable = None) -> Variable:
    _emit(tx, intrinsics.clip_grad_value, _inline(tx, substitutes.as_list, parameters), clip_value)
    return _NONE


def _check_finite(tx: Any, loss: Variable) -> Variable:
    _emit(tx, intrinsics.check_finite, loss)
    return _NONE


def _ctc_loss(tx: Any, *args: Variable, **kwargs: Variable) -> Variable:
    example = _example(_inline(tx, substitutes.like_ctc_loss, *args, **kwargs))
    return builder.wrap_fx_proxy(tx, _emit(tx, F.ctc_loss, *args, **kwargs), example_value=example)


def _recurrent(tx: Any, function: Callable[..., Any], *args: Variable) -> Variable:
    proxy = _emit(tx, function, *args)
    examples = torch.fx.node.map_arg(proxy.node.args, lambda node: node.meta["example_value"])
    with tx.fake_mode:
        origin = sum(x.sum() for x in tensors_in(examples))
        results = tuple(x.copy_(origin) for x in substitutes.empty_like_recurrent(*examples))
    return builder.wrap_fx_proxy(tx, proxy, example_value=results)


def _batch_norm(tx: Any, *args: Variable, **kwargs: Variable) -> Variable | None:
    is_changing = len(args) == 8 and type(args[6].realize()) is SymNodeVariable
    return _inline(tx, substitutes.batch_norm, *args) if is_changing else None


def _update_average(tx: Any, averaged: Variable, *args: Variable, **kwargs: Variable) -> Variable | None:
    """Not with the user's own rule, which might count its calls."""
    rules = (getattr(averaged.realize().value, name, None) for name in ("avg_fn", "multi_avg_fn"))
    if any(rule is not None and getattr(rule, "__module__", None) != swa_utils.__name__ for rule in rules):
        return None
    return _inline(tx, substitutes.update_average, averaged, *args, **kwargs)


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
    torch.autograd.backward: _backward,
    swa_utils.AveragedModel.update_parameters: _update_average,
    intrinsics.check_finite: _check_finite,
    torch.nn.utils.clip_grad_norm_: _clip_grad_norm,
    torch.nn.utils.clip_grad_value_: _clip_grad_value,
}


def _intercept(tx: Any, callee: Variable, args: list[Variable], kwargs: dict[str, Variable]) -> Variable | None:
    """The result of a call that we stand in for, or None."""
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
        return _inline(tx, substitutes.FUNCTIONS[function], *args, **kwargs)
    code, inner = function.__code__, getattr(function, "__wrapped__", None)
    if code.co_filename == torch.optim.lr_scheduler.__file__ and "opt_ref" in code.co_freevars and callee.source:
        return _inline(
            tx,
            substitutes.scheduled_step,
            *(_cell(tx, callee, function, n) for n in ("opt_ref", "func")),
            *args,
            **kwargs,
        )
    if args and isinstance(optimizer := args[0].realize(), _Optimizer):
        if (step := inner if inner and code.co_name == "_use_grad" else function) in intrinsics.STEPS:
            return _optimizer_step(tx, step, optimizer, *args[1:], **kwargs)
        if _ZERO_GRAD in (function, inner):
            return _optimizer_zero_grad(tx, optimizer, *args[1:], **kwargs)
    return None


def _intercept_builtin(tx: Any, function: Any, callee: Variable, args: list[Variable], kwargs: Any) -> Variable | None:
    if function in substitutes.MATH and SymNodeVariable in map(type, args):
        return _inline(tx, substitutes.MATH[function], *args)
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


def _leads_to_raise(instructions: Sequence[Any], start: int) -> bool:
    for instruction in instructions[start:]:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if instruction.opcode in _JUMPS or instruction.opname.startswith(("RETURN", "YIELD")):
            return False
    return False


def _is_pytorchs_own_check(tx: Any) -> bool:
    return is_internal(tx.f_code.co_filename) and "ValueError" in tx.f_code.co_names


def _is_unknown(test: Variable) -> bool:
    """Whether it depends on the values of tensors."""
    if type(test) is TensorVariable:
        return bool(_example(test).numel() == 1)
    return type(test) is SymNodeVariable and not test.sym_num.node.has_hint()


def _user_line(frames: Iterable[Any]) -> str | None:
    own = [frame for frame in frames if not is_internal(frame.filename)]
    return f"{own[-1].filename}, line {own[-1].lineno}" if own else None


class Capture:
    """The changes to Dynamo, for the frames of one compiled function."""

    def __init__(self, session: Session, entry: CodeType) -> None:
        self._session, self._entry, self._logs = session, entry, Logs()

    def install(self, stack: ExitStack, retraces: int) -> None:
        """Until the stack closes. The caller holds Dynamo's lock."""
        self.has_met_lazy_module = False
        call, step, log = Translator.call_function, Translator.step, Translator.log_graph_break
        getattribute, method = TensorVariable.tp_getattro_impl, TensorVariable.call_method
        class_attribute, logger_method = UserDefinedClassVariable.tp_getattro_impl, LoggingLoggerVariable.call_method
        specializes, build = builder.is_int_specialization_case, builder.VariableBuilder._wrap

        def wrap(maker: Any, value: object) -> Variable:
            if isinstance(value, torch.optim.Optimizer):
                maker.install_guards(GuardBuilder.TYPE_MATCH)
                return maker.tx.output.side_effects.track_object_existing(value, _Optimizer(value, source=maker.source))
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
                return _tensor_backward(tx, tensor, *args, **kwargs)
            return method(tensor, tx, name, args, kwargs)

        def get_attribute(tensor: Variable, tx: Any, name: str) -> Variable:
            return _gradients(tx).read(tx, tensor) if name == "grad" else getattribute(tensor, tx, name)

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
                self._keep_check(tx)
            return self._logs.step(tx, step, retraces) if tx.parent is None else step(tx)

        def log_graph_break(tx: Any, code_options: Any, reason: str, exc: Exception) -> None:
            self.note_break(exc)
            log(tx, code_options, reason, exc)

        def is_fixed(value: int, source: Any) -> bool:
            """A global counter is an input like any other."""
            return source.guard_source.is_local() and specializes(value, source)

        setter = type(TensorVariable.tp_getset["grad"])(
            TensorVariable.tp_getset["grad"].getter, lambda tensor, tx, new: _gradients(tx).write(tx, tensor, new)
        )
        stack.enter_context(patch.dict(TensorVariable.tp_getset, grad=setter, _grad=setter))
        for owner, name, replacement in (
            (Translator, "call_function", call_function),
            (Translator, "step", step_with_checks),
            (Translator, "log_graph_break", log_graph_break),
            (TensorVariable, "call_method", call_method),
            (TensorVariable, "tp_getattro_impl", get_attribute),
            (UserDefinedClassVariable, "tp_getattro_impl", get_class_attribute),
            (LoggingLoggerVariable, "call_method", call_logger),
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

    def _keep_check(self, tx: Any) -> None:
        """A test of tensors that guards a `raise` is taken to pass. The program checks that it does."""
        instruction = tx.instructions[at := tx.instruction_pointer]
        name = instruction.opname
        if not (
            name.startswith("POP_JUMP")
            and name.endswith(("TRUE", "FALSE"))
            and _is_unknown(test := tx.stack[-1].realize())
        ):
            return
        # After a failure the plain function runs from its start. Further on it is too late for that.
        if tx.output.root_tx.f_code is not self._entry and not _is_pytorchs_own_check(tx):
            return
        for start, jumps in ((at + 1, True), (tx.indexof[instruction.target], False)):
            if _leads_to_raise(tx.instructions, start) and tx.output.is_root_tracer():
                expected = jumps == name.endswith("TRUE")
                message = f"An argument fails the check at {tx.f_code.co_filename}, line {tx.lineno}."
                tx.output.create_proxy("call_function", intrinsics.check, (test.as_proxy(), expected, message), {})
                tx.stack[-1] = ConstantVariable.create(expected)
                return

    def note_break(self, error: Exception) -> None:
        if where := _user_line(getattr(error, "real_stack", None) or ()):
            lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
            found = next((line for line in lines if line.startswith("Explanation: ")), lines[0])
            self._session.breaks.setdefault(where, found.removeprefix("Explanation: ")[:300])

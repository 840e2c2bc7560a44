"""Keeps `grad`, `backward`, clipping and optimizers in Dynamo's graph, as calls of `intrinsics`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import (
    ConstantVariable,
    ListVariable,
    UserDefinedObjectVariable,
    builder,
)

from flatgrad.torch import intrinsics, substitutes
from flatgrad.torch.hooks import have_hooks
from flatgrad.torch.tracing import leaves_of, origins_of
from flatgrad.torch.variables import NONE, Variable, emit, example_of, graph_break, inline


class OptimizerVariable(UserDefinedObjectVariable):
    """Dynamo's own stand-in would fix the addresses of the parameters and every number of the groups."""

    has_stepped = False

    def tp_getattro_impl(self, tx: Any, name: str) -> Variable:
        if name == "state" and self.has_stepped:
            graph_break("The optimizer's state is read after its step.")
        return super().tp_getattro_impl(tx, name)


def _tensors(tx: Any, variable: Variable) -> list[Variable]:
    return [item.realize() for item in inline(tx, substitutes.as_list, variable).items]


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
        example = example_of(tensor)
        if (arg := _inputs(tx).get(id(example))) is None and not example.is_leaf:
            graph_break("The `grad` of a tensor that is no leaf is read.")
        key = id(example if arg is None else arg.example)
        if (optimizer := self.cleared_by.pop(key, None)) is not None:
            list(
                map(example_of, inline(tx, substitutes.parameters_of, optimizer).items)
            )  # guards that it still has this one
        if key not in self.is_set and arg is not None:
            self.is_set[key] = arg.example.grad is not None
            kind = GuardBuilder.NOT_NONE_MATCH if self.is_set[key] else GuardBuilder.NONE_MATCH
            install_guard(sources.AttrSource(arg.source, "grad").make_guard(kind))
        if not self.is_set.get(key):
            return NONE
        with tx.fake_mode:
            gradient = torch.empty_like(example, requires_grad=False)
        return builder.wrap_fx_proxy(tx, emit(tx, intrinsics.get_grad, tensor), example_value=gradient)

    def write(self, tx: Any, tensor: Variable, gradient: Variable | None) -> Variable:
        gradient = NONE if gradient is None else gradient
        emit(tx, intrinsics.set_grad, tensor, gradient)
        self.note(self.key(tx, example_of(tensor)), is_set=gradient.is_tensor())
        return NONE

    def note(self, key: int, *, is_set: bool) -> None:
        self.is_set[key] = is_set
        self.cleared_by.pop(key, None)


def gradients_of(tx: Any) -> _Gradients:
    return vars(tx.output).setdefault("_flatgrad_gradients", _Gradients())


def backward(
    tx: Any,
    tensors: Variable,
    grad_tensors: Variable = NONE,
    retain_graph: Variable = NONE,
    create_graph: Variable = NONE,
    inputs: Variable = NONE,
    **others: Variable,
) -> Variable:
    """Stays in the graph if all of the backward pass does. Otherwise PyTorch's autograd runs it, node by node."""
    outputs, known = list(map(example_of, _tensors(tx, tensors))), _inputs(tx)
    wanted = None if inputs.is_constant_none() else _tensors(tx, inputs)
    leaves, origins = leaves_of(outputs), origins_of(outputs)
    made = {id(example_of(variable)) for variable in tx.output.leaf_var_creation_order}
    named = {} if wanted is None else {"inputs": ListVariable(wanted)}
    if create_graph.as_python_constant():  # our tracer refuses it, so that the forward pass runs in PyTorch too
        named["create_graph"] = create_graph
    elif (
        others
        or not all(output.requires_grad for output in outputs)
        or any(arg.fake_tensor.grad_fn in origins for arg in known.values())
        or not all(
            id(leaf) in made or (id(leaf) in known and not have_hooks([known[id(leaf)].example])) for leaf in leaves
        )
    ):
        graph_break("The backward pass has hooks, or goes on outside this graph.")
    emit(tx, intrinsics.backward, tensors, grad_tensors, retain_graph=retain_graph, **named)
    chosen = set(map(id, leaves if wanted is None else map(example_of, wanted)))
    for leaf in (leaf for leaf in leaves if id(leaf) in chosen):
        gradients_of(tx).note(id(known[id(leaf)].example if id(leaf) in known else leaf), is_set=True)
    return NONE


def tensor_backward(tx: Any, tensor: Variable, *args: Variable, gradient: Variable = None, **kwargs: Any) -> Variable:
    return backward(tx, tensor, *([] if gradient is None else [gradient]), *args, **kwargs)


def _is_changed(tx: Any, stand_in: Variable) -> bool:
    """Whether the function has changed its settings or state. Python's side effects follow the graph."""
    effects, groups = tx.output.side_effects, (optimizer := stand_in.value).param_groups
    if any(effects.has_pending_mutation_of_attr(stand_in, name) for name in ("param_groups", "state")):
        return True
    holders = (groups, *groups, *(group["params"] for group in groups), optimizer.state, *optimizer.state.values())
    variables = (effects.id_to_variable.get(id(holder)) for holder in holders)
    settings = (setting for group in groups for setting in group.values() if isinstance(setting, torch.Tensor))
    return any(variable is not None and effects.is_modified(variable) for variable in variables) or any(
        id(setting) in effects.id_to_variable for setting in settings
    )


def _call_on(tx: Any, optimizer: Variable, step: Callable[..., Any] | None) -> intrinsics.OptimizerCall:
    if _is_changed(tx, optimizer):
        graph_break("The optimizer's settings are changed inside the function.")
    install_guard(optimizer.source.make_guard(GuardBuilder.ID_MATCH))
    return intrinsics.OptimizerCall(optimizer.value, step)


def optimizer_zero_grad(tx: Any, optimizer: Variable, set_to_none: Variable = None) -> Variable:
    to_none = ConstantVariable.create(set_to_none is None or bool(set_to_none.as_python_constant()))
    emit(tx, _call_on(tx, optimizer, None), to_none)
    for param in substitutes.parameters_of(optimizer.value) if to_none.value else ():
        gradients_of(tx).note(id(param), is_set=False)
        gradients_of(tx).cleared_by[id(param)] = optimizer
    return NONE


def optimizer_step(tx: Any, step: Callable[..., Any], optimizer: Variable, closure: Variable = NONE) -> Variable:
    loss = closure if closure.is_constant_none() else inline(tx, substitutes.closure_loss, closure)
    emit(tx, _call_on(tx, optimizer, step))
    optimizer.has_stepped = True
    return loss


def clip_grad_norm(
    tx: Any,
    parameters: Variable,
    max_norm: Variable,
    norm_type: Variable = None,
    error_if_nonfinite: Variable = NONE,
    foreach: Variable = None,
) -> Variable:
    listed = inline(tx, substitutes.as_list, parameters)
    if error_if_nonfinite.as_python_constant() or len({example_of(x).dtype for x in listed.items}) != 1:
        graph_break("The gradients to clip are of several types, or must be finite.")
    order = [] if norm_type is None else [ConstantVariable.create(float(norm_type.as_python_constant()))]
    with tx.fake_mode:
        total = torch.empty((), dtype=example_of(listed.items[0]).dtype)
    return builder.wrap_fx_proxy(tx, emit(tx, intrinsics.clip_grad_norm, listed, max_norm, *order), example_value=total)


def clip_grad_value(tx: Any, parameters: Variable, clip_value: Variable, foreach: Variable = None) -> Variable:
    emit(tx, intrinsics.clip_grad_value, inline(tx, substitutes.as_list, parameters), clip_value)
    return NONE

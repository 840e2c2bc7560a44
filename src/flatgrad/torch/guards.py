"""Corrects Dynamo's guards on the frame that it has just traced."""

import re
from collections import OrderedDict
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import UnspecializedNNModuleVariable

_GLOBAL_HOOKS = re.compile(r".*\._global_(forward|backward)(_pre)?_hooks")
_OWN_ALIAS = re.compile(r"G\['__import_\w+'\]")


def add_hook_guards(output: Any) -> None:
    """By its own settings, Dynamo would miss a hook that is added to a module later."""
    for variable in output.side_effects.id_to_variable.values():
        if isinstance(variable, UnspecializedNNModuleVariable) and variable.source:
            for name in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
                install_guard(AttrSource(variable.source, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))


def add_missing_guards(output: Any) -> None:
    """By any settings, it misses the first hook for all modules, and a `move_to_end` under a loop over values."""
    for source in {guard.originating_source for guard in output.guards if _GLOBAL_HOOKS.fullmatch(guard.name)}:
        install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    for variable in output.side_effects.id_to_variable.values():
        is_ordered = getattr(type(variable), "_cpython_type", None) is OrderedDict
        if is_ordered and variable.source in output.guard_on_key_order and len(variable.items) > 1:
            install_guard(variable.source.make_guard(GuardBuilder.ORDERED_DICT_ORDER_MATCH))


def drop_implied_guards(output: Any) -> None:
    """Dynamo never rebinds its own names for modules. How hooks are called does not matter where there are none."""
    things = (vars(each).get("value") for each in output.side_effects.id_to_variable.values())
    has_hooks = any(isinstance(x, torch.nn.Module) and (x._forward_hooks or x._forward_pre_hooks) for x in things)
    for guard in list(output.guards.inner):
        is_alias = guard.create_fn is GuardBuilder.MODULE_MATCH and _OWN_ALIAS.fullmatch(guard.name)
        if is_alias or (guard.name.endswith("_hooks_with_kwargs") and not has_hooks):
            output.guards.inner.remove(guard)

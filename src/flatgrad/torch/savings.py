"""What Dynamo would do only for its logs, for export or for other backends. Nothing here changes a result."""

import sys
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch._C._dynamo.guards import GuardManager
from torch._dynamo import guards, output_graph
from torch._dynamo import symbolic_convert as convert
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import object_protocol
from torch._dynamo.variables.higher_order_ops import LocalMapWrappedHigherOrderVariable as LocalMap
from torch.fx.experimental import symbolic_shapes


def spare_work(stack: ExitStack) -> None:
    """Until the stack closes."""
    guard_absent = object_protocol.guard_mro_absent

    def guard_changeable(tx: Any, kind: type, source: Any, name: str, stop: int) -> None:
        """`object`, the last base of every class, cannot gain an attribute."""
        guard_absent(tx, kind, source, name, stop - (kind.__mro__[stop - 1 : stop] == (object,)))

    replacements: list[tuple[Any, str, Any]] = [
        # These would take time in every call.
        (GuardManager, "add_dimension_marking_guard", _nothing),
        (GuardBuilder, "AUTOGRAD_SAVED_TENSORS_HOOKS", _nothing),
        (GuardBuilder, "FX_ANNOTATION", _nothing),
        (object_protocol, "guard_mro_absent", guard_changeable),
        (guards, "profile_guard_manager", lambda *_: 0.0),  # it flushes the processor's caches to time the guards
        (convert, "get_funcname", _nothing),  # it tokenizes whole files
        # These would import Inductor or AOTAutograd.
        (output_graph, "uninteresting_files", set),
        (symbolic_shapes, "uninteresting_files", set),
        (output_graph, "GraphRegionTracker", _nothing),
        (output_graph.OutputGraph, "get_replayed_side_effect_source_refs", lambda *_, **__: []),
    ]
    if "torch.distributed.tensor.experimental._func_map" not in sys.modules:
        replacements.append((LocalMap, "should_wrap_in_hop", _nothing))
    if torch._C._functorch.peek_interpreter_stack() is None:
        replacements.append((convert.InstructionTranslator, "_throw_if_in_functorch", _nothing))
    for replacement in replacements:
        stack.enter_context(patch.object(*replacement))


def _nothing(*_: Any) -> None:
    pass

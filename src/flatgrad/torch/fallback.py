"""Notices tensor work that Dynamo leaves to PyTorch. Python that does none, such as a log, is no fallback."""

import os
import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flatgrad.errors import UnsupportedError
from flatgrad.torch.dynamo import never_trace
from flatgrad.torch.recording import place, refusal, tensors_in
from flatgrad.torch.session import Session

_MAY_BE_THE_USERS_ERROR = "failed to run FX node with fake tensors"
_BOOKKEEPING = (
    os.path.join(os.path.dirname(__file__), "session.py"),
    torch.storage.__file__,  # the bytes of a deep copy or a checkpoint
    *(os.path.dirname(package.__file__ or "") for package in (torch.nn.parallel, torch.distributed)),
)


class EagerWatcher(TorchDispatchMode):
    """Is active for the rest of each call in which Dynamo has seen new code."""

    supports_higher_order_operators = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._seen = session, set[str]()
        self._waiting: list[UnsupportedError] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @never_trace
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_work(func, args, kwargs) and (where := place()) not in self._seen:
            self._seen.add(where)
            breaks = self._session.breaks
            cause = where if where in breaks else next(reversed(breaks), None)
            advice = f"Dynamo stops at {cause}: {breaks[cause]}" if cause else "Dynamo does not trace that code."
            self._waiting.append(refusal(f"the operator {func}", advice, where))
            if _MAY_BE_THE_USERS_ERROR not in advice:
                self._session.fall_back(self._waiting.pop())
        return func(*args, **kwargs)

    def finish(self, *, has_returned: bool) -> None:
        """A call that fails in PyTorch too is no fallback."""
        self.__exit__(None, None, None)
        for reason in self._waiting if has_returned else ():
            self._session.fall_back(reason)


def _is_work(func: Any, args: Any, kwargs: Any) -> bool:
    """Autograd's own part is not: it joins our nodes, or follows a forward pass that has been noticed."""
    if getattr(func, "namespace", "") != "aten" or func.is_view or torch._C._current_graph_task_id() != -1:
        return False
    sizes = [tensor.numel() for tensor in tensors_in((args, kwargs))]
    is_draw = not sizes and torch.Tag.nondeterministic_seeded in func.tags
    caller = sys._getframe(2).f_code
    is_bookkeeping = caller.co_name == "__deepcopy__" or caller.co_filename.startswith(_BOOKKEEPING)
    return (is_draw or max(sizes, default=0) > 1) and not is_bookkeeping

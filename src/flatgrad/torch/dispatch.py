"""Sees a function's ATen operators as it runs, and decomposes them into those that have a lowering."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flatgrad.errors import DataError
from flatgrad.torch.fake_tensors import FakeTensors, concrete, is_open
from flatgrad.torch.graph import with_instances
from flatgrad.torch.intrinsics import FailedCheckError
from flatgrad.torch.operators import LOWERINGS, REWRITES
from flatgrad.torch.recording import Recording, place, refusal, tensors_in

aten = torch.ops.aten

_DEEPEST = 6
"""How often a decomposition may come back to its own operator."""

_DEVICE = torch.ops.prim.device.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SHAPE_ONLY = {f"{name}_like" for name in ("empty", "zeros", "ones", "full")}
_SHAPE_ONLY |= {f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")}
_SAVING = ("_ctc_loss", "_embedding_bag.", "_scaled_dot_product_")
"""Their further results are for PyTorch's backward kernels, which run in a trace too. Decompositions leave them out."""
NO_VALUES = "A program runs without Python, so values cannot leave it. Use torch.where, or do this outside."
_UNKNOWN = "The manual's page on PyTorch lists the operators that it has. Write this with those."


class OperatorMode(TorchDispatchMode):
    """Sees every ATen operator, below autograd."""

    def __init__(self, recording: Recording, fakes: FakeTensors | None) -> None:
        super().__init__()
        self.recording, self.is_paused, self.is_random = recording, False, False
        self._open: list[Any] = []
        self._fakes = fakes
        self._run = fakes.run if fakes else lambda func, args, kwargs: func(*args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the compiler, which takes seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def enter_call(self, tensors: Sequence[torch.Tensor]) -> None:
        """Only the user's own calls know where gradients go: within a decomposition, autograd is off."""
        is_on = torch.is_grad_enabled()
        for tensor in tensors if is_on else ():
            self.recording.note_origin(tensor)
        self.recording.blocked = {id(tensor) for tensor in tensors if not (is_on and tensor.requires_grad)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _DEVICE:  # a fake tensor is asked for it through the dispatcher
            return args[0].fake_device
        try:
            return self._run(func, args, kwargs) if self.is_paused else self._traced(func, args, kwargs)
        except (IndexError, RuntimeError) as error:
            if re.search("(index|Target).* out of", str(error)):
                raise DataError(f"In {func} at {place()}, an index lies outside its range: {error}") from None
            if not (self._open or self._fakes) and _fails_in_pytorch(func, args, kwargs):
                raise FailedCheckError(str(error)) from None
            raise

    def _traced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            if not self._open:
                self.enter_call(tensors_in((args, kwargs)))
            result = self._call(func, args, kwargs)
            is_saving = not self._open and func.__name__.startswith(_SAVING) and torch.is_grad_enabled()
            if is_saving and isinstance(result, tuple):
                return result[0], *self._run(func, args, kwargs)[1:]
            return result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recording, name = self.recording, func.overloadpacket.__name__
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise refusal(f"{func} with a generator of its own", "Draw outside, or from PyTorch's default generator.")
        may_fold = not is_random and func.namespace in ("aten", "prims")
        is_fixed = name in ("lift_fresh", *_SHAPE_ONLY) or (
            may_fold and all(map(recording.is_constant, tensors_in((args, kwargs))))
        )
        if is_fixed and not is_open((*args[name.startswith("new_") :], *kwargs.values())):
            result = self._run(func, args, kwargs)
            for tensor in tensors_in(result):
                if not recording.is_known(tensor):
                    recording.bind(tensor, None, args[0] if func.is_view and tensor is not args[0] else None)
            return result
        if name in ("_is_all_true", "_is_any_true"):
            return self._inside(func, getattr(torch, name.split("_")[2]), args, kwargs)
        if name.startswith("_foreach_"):
            return self._inside(func, _one_by_one, (name.removeprefix("_foreach_"), *args), kwargs)
        if self._open and func.has_kernel_for_dispatch_key(_COMPOSITE):  # autograd would have done this
            return self._decomposed(func, args, kwargs)
        if name == "_local_scalar_dense":
            return self._scalar(args[0])
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            if "out" in kwargs:
                return self._inside(func, _into_out, (func.overloadpacket, *args), kwargs)
            if name.endswith("_"):
                return self._in_place(func, name[:-1], args, kwargs)
        is_our_detach = name == "detach" and self._open and self._open[-1].overloadpacket.__name__ in REWRITES
        name = "stop" if is_our_detach else name.removesuffix("_")
        rewrite = REWRITES.get(name) if func.namespace == "aten" and func not in self._open else None
        if rewrite and (result := self._inside(func, rewrite, args, kwargs)) is not NotImplemented:
            return result
        if name not in LOWERINGS or func.namespace != "aten":
            return self._decomposed(func, args, kwargs)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view and not self._open:  # whether such a view passes a gradient shows where it is used
            operands = (*with_instances(torch.Tensor, recording.value, (args, kwargs)), False)
        else:
            operands = recording.operands(args, kwargs)
        if is_view:
            recording.before_view(args[0])
        result = self._run(func, args, kwargs)
        if any(tensor.is_complex() for tensor in tensors_in(result)):
            raise refusal(f"{func} on complex numbers", "Keep the real and imaginary parts in tensors of their own.")
        for tensor, value in zip(tree_leaves(result), self._note(name, operands, result), strict=True):
            if tensor is not None:
                recording.bind(tensor, value, args[0] if is_view else None)
        return result

    def _note(self, name: str, operands: Any, result: Any) -> list[Any]:
        self.is_random |= LOWERINGS[name].is_random
        return self.recording.add_operator(name, operands, result)

    def _inside(self, func: Any, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._open.append(func)
        try:
            with self:
                return body(*args, **kwargs)
        finally:
            self._open.pop()

    def _decomposed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._open.count(func) < _DEEPEST:
            own = func.impl_aten if func.namespace == "prims" else decomposition_table.get(func)
            for body in filter(None, (func.decompose, own)):
                if (result := self._inside(func, body, args, kwargs)) is not NotImplemented:
                    return result
        raise refusal(f"the operator {[*self._open, func][0]}", _UNKNOWN)

    def _in_place(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        recording, target = self.recording, args[0]
        if name in LOWERINGS and name not in REWRITES:
            operands = recording.operands(args, kwargs)
            recording.before_write(target)
            self._run(func, args, kwargs)
            (value,) = self._note(name, operands, target)
            recording.nodes[-1].is_in_place = True
            recording.write(target, value)
            return target
        if not hasattr(aten, name):
            raise refusal(f"the operator {func}", _UNKNOWN)
        return self._inside(func, lambda: target.copy_(getattr(aten, name)(*args, **kwargs)), (), {})

    def _scalar(self, tensor: torch.Tensor) -> Any:
        """An answer that the program checks in every call. A library's test of its arguments is one."""
        value, answer = self.recording.value(tensor), concrete(tensor).item()
        if tensor.is_floating_point():
            raise refusal("a tensor that is used as a Python float", NO_VALUES)
        if self._fakes and aten.nonzero.default in self._open:
            answer = self._fakes.count(int(answer))
        self.recording.add("assume", (value, answer), {}, [])
        return answer


def _fails_in_pytorch(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Then the error is the user's, and not the tracer's."""
    try:
        with torch._C.DisableTorchFunction():
            args, kwargs = with_instances(torch.Tensor, torch.clone, (args, kwargs))
            func(*args, **kwargs)
    except (IndexError, RuntimeError):
        return True
    return False


def _into_out(operator: Any, *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    return out.copy_(operator(*args, **kwargs))


def _one_by_one(name: str, *args: Any, **kwargs: Any) -> Any:
    """A `_foreach_` operator. Lists hold an argument for each tensor; the rest is the same for all."""
    if name == "norm":
        return [torch.linalg.vector_norm(x, *args[1:], **kwargs) for x in args[0]]
    rows = ([arg[i] if isinstance(arg, list | tuple) else arg for arg in args] for i in range(len(args[0])))
    if name.startswith("addc"):
        results = [getattr(aten, name)(*row[:3], value=(*row, 1)[3]) for row in rows]
    else:
        results = [getattr(aten, name)(*row, **kwargs) for row in rows]
    return None if name.endswith("_") else results

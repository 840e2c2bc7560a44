"""Runs a function once in PyTorch, writes down its tensor work and its gradients, and takes back what it changed."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress, pairwise, repeat
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from flatgrad.torch import intrinsics
from flatgrad.torch.dispatch import NO_VALUES, OperatorMode
from flatgrad.torch.fake_tensors import FakeTensors, concrete
from flatgrad.torch.graph import Value
from flatgrad.torch.hooks import have_hooks
from flatgrad.torch.optimizers import OptimizerInputs, traced_extremes
from flatgrad.torch.recording import Recording, refusal, tensors_in
from flatgrad.torch.scalars import Plain, Scalar, Scalars, call_with_tensors, has_scalars, pinned
from flatgrad.torch.substitutes import RECURRENT, empty_like_recurrent

_Tensor = torch.Tensor
_attention = torch.nn.functional.scaled_dot_product_attention
_WHOLE = {function: function.__name__ for function in (*RECURRENT, torch.nn.functional.one_hot)}
_SPLITS = (torch.tensor_split, _Tensor.tensor_split)
"""They read a tensor of indices where the dispatcher does not see it."""
_READS = (_Tensor.numpy, _Tensor.tolist, _Tensor.__array__, _Tensor.data_ptr, _Tensor.untyped_storage)
_HOOKS = (_Tensor.register_hook, _Tensor.register_post_accumulate_grad_hook, _Tensor.retain_grad)
_LEAVES_OUT = "Compute it inside the compiled function, or detach it."


def origins_of(tensors: Sequence[torch.Tensor], taken: Mapping[Any, Sequence[bool]] = {}) -> set[Any]:
    """The nodes of autograd that a backward pass from them would visit, if some pass it on only by `taken` edges."""
    seen, pending = set(), [tensor.grad_fn for tensor in tensors]
    while pending:
        if (origin := pending.pop()) is not None and origin not in seen:
            seen.add(origin)
            pending += compress((source for source, _ in origin.next_functions), taken.get(origin, repeat(True)))
    return seen


def leaves_of(tensors: Sequence[torch.Tensor], taken: Mapping[Any, Sequence[bool]] = {}) -> list[torch.Tensor]:
    """The tensors at which their backward pass ends."""
    ends = [origin.variable for origin in origins_of(tensors, taken) if hasattr(origin, "variable")]
    return list({id(leaf): leaf for leaf in (*ends, *(x for x in tensors if x.is_leaf and x.requires_grad))}.values())


class Tracer(TorchFunctionMode):
    """Sees the calls that must stay whole, and those that would get round the dispatcher.

    No real tensor's `grad` changes while it traces.

    Attributes:
        given: The function's arguments. A tensor that is no leaf of autograd is replaced by one, on the same memory.
            With `fakes`, those that vary in size are symbolic.
        first_gradients: By the id of a tensor whose `grad` the function reads before it sets it: both.
        gradients: The same, for `grad` as the function has left it so far.
        differentiated: The tensors at which the function's own backward passes end.
        spent: The nodes of autograd whose saved tensors these have freed.
        taken: For each `torch.autograd.Function`, the edges along which its `backward` gives a gradient.
        started: The parameters whose optimizer state was made for the trace, each with its optimizer.
    """

    def __init__(self, args: Sequence[Any], numbers: Sequence[int], fakes: FakeTensors | None = None) -> None:
        super().__init__()
        self.recording = recording = Recording()
        self.operators, self.scalars = OperatorMode(recording, fakes), Scalars(recording)
        self._fakes, symbolic = fakes, fakes.arguments(args) if fakes else {}
        self.args, self.given = args, [symbolic[i] if i in symbolic else _stand_in(x) for i, x in enumerate(args)]
        for position in numbers:
            self.given[position] = self.scalars.new(args[position])
        self._real = {id(own): arg for own, arg in zip(self.given, args, strict=True)}
        self.first_gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self.gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self.differentiated: dict[int, torch.Tensor] = {}
        self.spent: set[Any] = set()
        self.taken: dict[Any, list[bool]] = {}
        self.optimizers: dict[int, tuple[OptimizerInputs, list[Scalar]]] = {}
        self.started: list[tuple[Any, torch.Tensor]] = []
        self._counters: dict[int, Any] = {}
        self._counts: dict[Plain, Scalar] = {}
        self._tensors: dict[Value, torch.Tensor] = {}

    def real(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._real.get(id(tensor), tensor)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        rules = enable_python_dispatcher() if self._fakes else nullcontext()  # some in C++ take no symbolic sizes
        with torch.random.fork_rng(devices=[]), rules, self.operators, self:
            yield

    def close(self) -> None:
        """Let go of the trace's own tensors."""
        self.recording.close()
        self.gradients.clear()

    def forget_started_state(self) -> None:
        for optimizer, param in self.started:
            optimizer.state.pop(param, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recording = kwargs or {}, self.recording
        if handler := _HANDLERS.get(func):
            return handler(self, *args, **kwargs)
        if func in _HOOKS:
            raise refusal(f"Tensor.{func.__name__}", "Use a torch.autograd.Function.")
        if func in _READS and not recording.is_constant(args[0]):
            if func is _Tensor.tolist:
                with self:
                    return [row.tolist() for row in args[0]] if args[0].ndim else args[0].item()
            raise refusal(f"Tensor.{func.__name__}", NO_VALUES)
        if func in _SPLITS and not all(map(recording.is_constant, tensors_in((args[1:], kwargs)))):
            raise refusal("tensor_split at places that a tensor holds", "Give them as a list.")
        if func is torch._pad_packed_sequence or (func in RECURRENT and not (len(args) == 9 and type(args[3]) is bool)):
            raise refusal("a PackedSequence", "Pad the sequences, and mask the loss.")
        if func in (_Tensor.__repr__, _Tensor.__format__):
            with self.operators.paused():
                return func(*args, **kwargs)
        if has_scalars(args, kwargs):
            if inspect.isfunction(func) and func.__module__ == "torch.nn.functional":
                with self:
                    return torch.overrides.redispatch_function(func, types, args, kwargs)
            if (result := call_with_tensors(func, args, kwargs, self._tensor_of)) is not NotImplemented:
                return result
            args, kwargs = pinned((args, kwargs))
        if func is _attention:
            return self._attention(*args, **kwargs)
        if func not in _WHOLE or all(map(recording.is_constant, tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        if _WHOLE[func] != "one_hot":  # dropout between the layers, in training
            self.operators.is_random |= any(type(a) is float and a > 0 and b is True for a, b in pairwise(args))
        run = partial(self._recurrent, self._fakes, func) if func in RECURRENT and self._fakes else func
        return self._whole(_WHOLE[func], run, *args, **kwargs)

    def _recurrent(self, fakes: FakeTensors, func: Any, x: torch.Tensor, states: Any, *settings: Any) -> Any:
        homes = empty_like_recurrent(x, states, *settings)
        with fakes.values_only():
            results = func(*tree_map_only(_Tensor, _Tensor.clone, (x, states)), *settings)
            return tuple(map(_Tensor.copy_, homes, results))

    def _whole(self, name: str, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Write a call down as one operator."""
        recording = self.recording
        with self.operators.paused():
            self.operators.enter_call(tensors_in((args, kwargs)))
            operands = recording.operands(args, kwargs)
            try:
                result = func(*args, **kwargs)
            except RuntimeError as error:  # PyTorch's own code has refused its arguments
                raise intrinsics.FailedCheckError(str(error)) from None
            values = recording.add_operator(name, operands, result)
        for tensor, value in zip(tensors_in(result), values, strict=True):
            recording.bind(tensor, value)
        return result

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        """With dropout, PyTorch would decompose it before the dispatcher sees it."""
        if not (
            type(dropout_p) is float
            and 0 < dropout_p < 1
            and query.ndim == key.ndim == value.ndim == 4
            and query.shape[0] == key.shape[0] == value.shape[0]
            and key.shape[1] == value.shape[1] <= query.shape[1]
            and all(concrete(x).numel() for x in (query, key, value))
            and not torch.is_autocast_enabled("cpu")
        ):
            return _attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
        self.operators.is_random = True
        options |= {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
        return self._whole("_scaled_dot_product_flash_attention_for_cpu", _attention, query, key, value, **options)

    # Numbers

    def _item(self, tensor: torch.Tensor) -> Scalar | Plain:
        with self.operators.paused():
            number = concrete(tensor).item()
            if self.recording.is_constant(tensor):
                return number
            scalar = self.scalars.item(self.recording.value(tensor), number)
        if id(tensor) not in self._counters:
            return scalar
        # Parameters nearly always agree on the number of their updates. What follows from it is then computed once.
        first = self._counts.setdefault(number, scalar)
        return first if first is scalar or first == scalar else scalar

    def tensor_of_list(self, data: Any, **options: Any) -> torch.Tensor:
        """`torch.tensor` on nested numbers, of which some change."""
        plain = torch.tensor(tree_map_only(Scalar, lambda x: x.number, data), **options)
        parts = [self._tensor_of(x, plain.dtype) for x in tree_leaves(data)]
        return torch.stack(parts).view(plain.shape).clone().requires_grad_(plain.requires_grad)

    def _tensor_of(self, number: Scalar | Plain, dtype: torch.dtype) -> torch.Tensor:
        if not isinstance(number, Scalar):
            return torch.scalar_tensor(number, dtype=dtype)
        if (value := self.scalars.cast(number.value, dtype)) not in self._tensors:
            with self.operators.paused():
                self._tensors[value] = torch.scalar_tensor(number.number, dtype=dtype)
            self.recording.bind(self._tensors[value], value)
        return self._tensors[value]

    def check(self, test: Any, expected: bool, message: str, error: Any = intrinsics.FailedCheckError) -> None:
        """`intrinsics.check`."""
        test = test.item() if isinstance(test, _Tensor) else test
        intrinsics.check(test.number if isinstance(test, Scalar) else test, expected, message, error)
        if isinstance(test, Scalar):
            truth = test if isinstance(test.number, bool) else test != 0
            self.recording.add("assume", (truth.value, expected), {"error": error, "message": message}, [])

    # Gradients

    def _get_grad(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if id(tensor) not in self.gradients:
            self.gradients[id(tensor)] = self.first_gradients[id(tensor)] = tensor, self.real(tensor).grad
        return self.gradients[id(tensor)][1]

    def _set_grad(self, tensor: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
        if gradient is not None and (gradient.shape, gradient.dtype) != (tensor.shape, tensor.dtype):
            raise RuntimeError("The assigned grad has another size or type than its tensor.")
        self.gradients[id(tensor)] = tensor, gradient

    def _set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        with self.operators.paused():
            self.recording.blocked = {id(data)}
            self.recording.rebind(tensor, data)
        return tensor

    def _tensor_backward(self, tensor: Any, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
        named = dict(zip(("retain_graph", "create_graph", "inputs"), args, strict=False))
        self._backward(tensor, gradient, **named, **kwargs)

    def _backward(self, tensors: Any, grad_tensors: Any = None, *, inputs: Any = None, **options: Any) -> None:
        outputs = tensors_in(tensors)
        leaves = leaves_of(outputs) if inputs is None else tensors_in(inputs)
        if options.get("create_graph"):
            raise refusal("backward with create_graph=True", "Use torch.autograd.grad.")
        if not all(self.real(leaf).is_leaf for leaf in leaves):
            raise refusal("a backward pass that goes on outside the function", _LEAVES_OUT)
        found = self._grad(outputs, leaves, grad_tensors, retain_graph=options.get("retain_graph"), allow_unused=True)
        with torch.no_grad():
            for leaf, gradient in zip(leaves, found, strict=True):
                if gradient is not None and (total := self._get_grad(leaf)) is not None:
                    total.add_(gradient)
                elif gradient is not None:
                    self._set_grad(leaf, gradient)

    def _grad(self, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
        if options.get("is_grads_batched"):
            raise refusal("torch.autograd.grad with is_grads_batched", "Call it once for each row.")
        recording, (ys, xs) = self.recording, map(tensors_in, (outputs, inputs))
        weights = [None] * len(ys) if grad_outputs is None else tree_leaves(grad_outputs)
        wanted = set(map(id, xs))
        if any(not self.real(leaf).is_leaf and wanted != {id(leaf)} for leaf in leaves_of(ys)):
            raise refusal("a gradient through a tensor that was computed before the call", _LEAVES_OUT)
        if have_hooks(list(map(self.real, xs))):
            raise refusal("a backward pass to a tensor with hooks", "Remove the hooks.")
        with self.operators.paused():
            self.operators.enter_call(tensors_in((ys, xs, weights)))
            (args, *_) = recording.operands((ys, weights), {})
            variables = [recording.first_value(x) if x.is_leaf and x.requires_grad else recording.value(x) for x in xs]
        self.trace_backward_functions()
        with self.operators.paused():
            values_only: Any = self._fakes.values_only if self._fakes else nullcontext
            with values_only():
                result = list(torch.autograd.grad(ys, xs, grad_outputs, **options))
            for number, x in enumerate(xs):  # PyTorch may hand one tensor out twice, or one that it was given
                if result[number] is not None:
                    home = torch.empty_like(x, requires_grad=False)
                    with values_only():
                        result[number] = home.copy_(result[number])
            values = recording.add("grad", (*args, variables), {}, result)
        recording.nodes[-1].is_frozen = not options.get("create_graph")
        for x, variable, tensor, value in zip(xs, variables, result, values, strict=True):
            variable.is_variable, self.differentiated[id(x)] = True, x
            if tensor is not None:
                value.varies = tensor.requires_grad
                recording.bind(tensor, value)
        if not (options.get("create_graph") if options.get("retain_graph") is None else options["retain_graph"]):
            self.spent.update(origin for origin in origins_of(ys) if _saves_tensors(type(origin)))
        return tuple(result)

    def trace_backward_functions(self) -> None:
        """Those of the `torch.autograd.Function`s so far, while the tensors that they saved are unchanged."""
        recording, forward = self.recording, self.recording.nodes
        pending, recording.functions = recording.functions, []
        for origin, number, backward in pending:
            recording.nodes = backward.nodes
            gradients = [torch.zeros(about.shape, dtype=about.dtype) for about in origin._input_metadata]
            recording.bind(gradients[number], backward.gradient)
            with torch.no_grad():
                shares = origin.apply(*gradients)
            shares = shares if isinstance(shares, tuple) else (shares,)
            wanted = iter([share for share, needed in zip(shares, origin.needs_input_grad, strict=False) if needed])
            with self.operators.paused():
                found = [None if source is None else next(wanted) for source, _ in origin.next_functions]
                backward.shares = [None if share is None else recording.value(share) for share in found]
            earlier = self.taken.get(origin, [False] * len(found))
            self.taken[origin] = [was or share is not None for was, share in zip(earlier, found, strict=True)]
        recording.nodes = forward

    # Optimizers

    def optimizer_call(self, call: intrinsics.OptimizerCall, *args: Any) -> None:
        optimizer = call.optimizer()
        if id(optimizer) not in self.optimizers:
            with self.operators.paused():  # a learning rate may be a tensor
                inputs = OptimizerInputs(optimizer)
            self.optimizers[id(optimizer)] = inputs, list(map(self.scalars.new, inputs.numbers.tolist()))
        if call.step is None:
            return call(*args)
        inputs, numbers = self.optimizers[id(optimizer)]
        stand_in = inputs.stand_in(numbers)
        with self.operators.paused():
            self._counters, self._counts = {id(x): x for x in inputs.start_state(self.started)}, {}
        with torch.no_grad(), traced_extremes(call.step):
            call.step(stand_in)
        self._counters = {}
        return None


_HANDLERS: dict[Any, Callable[..., Any]] = {
    _Tensor.item: Tracer._item,
    _Tensor.grad.__get__: Tracer._get_grad,
    _Tensor.grad.__set__: Tracer._set_grad,
    _Tensor.data.__set__: Tracer._set_data,
    getattr(torch.ops.aten, "shallow_copy_data_", None): Tracer._set_data,  # this module must import in older PyTorch
    _Tensor.backward: Tracer._tensor_backward,
    torch.autograd.backward: Tracer._backward,
    torch.autograd.grad: Tracer._grad,
}


def _stand_in(arg: Any) -> Any:
    """Whatever the trace does to its history in autograd then leaves the caller's tensor alone."""
    if type(arg) is not _Tensor or (arg.is_leaf and arg.requires_grad):
        return arg
    return arg.detach().requires_grad_(arg.requires_grad)


def _saves_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved") for name in dir(kind))

"""TorchDynamo, set up for one function. Each change lasts while a frame is traced, so `torch.compile` is as it was."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from types import CodeType
from typing import Any, TypeVar
from unittest.mock import patch

import torch._dynamo
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import convert_frame, pgo, symbolic_convert
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from flatgrad.core.garbage import collector_paused
from flatgrad.torch import guards
from flatgrad.torch.recording import is_internal, place, refusal
from flatgrad.torch.session import Session

F = TypeVar("F", bound=Callable[..., Any])

SETTINGS = {
    # Changes that Dynamo would otherwise miss
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    # What it would otherwise do differently from Python: NumPy's random numbers, and the type of a failed assert
    "trace_numpy": False,
    "replay_side_effects": True,
    "rewrite_assert_with_torch_assert": False,
    # What it would otherwise leave out of its graphs
    "allow_rnn": True,
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "trace_autograd_ops": True,
    "allow_unspec_int_on_nn_module": True,
    "specialize_float": False,
    # What we do ourselves, or have no use for
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
    "do_not_emit_runtime_asserts": True,
    "optimize_ddp": False,
    "invalidate_compile_context_weakrefs": True,  # they would keep PyTorch from swapping a parameter
    "use_graph_deduplication": False,
    "track_nodes_for_deduplication": False,
    "automatic_dynamic_local_pgo": False,
    "record_runtime_overhead": False,
    "log_compilation_metrics": False,
}
_FREE_TRACES = 12
_CALLS_PER_TRACE = 200
_MOST_TRACES = 256
_PLAIN = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)


def never_trace(function: F) -> F:
    """Dynamo leaves its frames alone, and all that they call."""
    set_code_exec_strategy(function.__code__, _PLAIN)
    return function


def _has_effects(tx: Any) -> bool:
    """Whether the frame that has just been traced does more than run its graph."""
    output = tx.output
    effects, new = output.side_effects, (AttributeMutationNew, ValueMutationNew)
    older = (each for each in effects.id_to_variable.values() if not isinstance(each.mutation_type, new))
    return bool(output.random_calls or tx.debug_locals or any(map(effects.is_modified, older)))


class FrameCompiler:
    """What Python's evaluation of frames calls where none of Dynamo's cached code holds.

    Args:
        make_runner: From a graph and the options of `Runner`, to what runs it.
        entry: The code of the function itself.
        on_trace: Is called whenever code is seen anew.
    """

    def __init__(
        self, session: Session, make_runner: Callable[..., Any], entry: CodeType, on_trace: Callable[[], None]
    ) -> None:
        # These use private parts of Dynamo, which other versions may lack.
        from flatgrad.torch import restart, savings
        from flatgrad.torch.capture import Capture
        from flatgrad.torch.first_sizes import open_sequences
        from flatgrad.torch.runner_cache import RunnerCache

        self._session, self._entry, self._on_trace = session, entry, on_trace
        self._capture, self._traces = Capture(session), Counter[tuple[str, int, str]]()
        self._dynamic, self._open_sequences = defaultdict[Any, Any](pgo.CodeState), open_sequences
        opening = self._opening = threading.local()
        runners, self._patches = RunnerCache(make_runner), (savings.spare_work, restart.install)
        with self._set_up(0):
            pass

        def flatgrad(module: torch.fx.GraphModule, _: Any) -> Any:
            tx = symbolic_convert.InstructionTranslator.current_tx()
            is_whole = not tx.output.compile_subgraph_reason.graph_break
            opening.is_pure = is_whole and not _has_effects(tx)
            guards.drop_implied_guards(tx.output)
            guards.add_missing_guards(tx.output)
            runner = runners.runner(module, are_sizes_guessed=opening.are_sizes_guessed)
            has_draws, is_last = bool(tx.output.random_calls), is_whole and tx.f_code is entry
            return restart.graph_function(runner.__call__, has_draws=has_draws, is_last=is_last)

        self._torchdynamo_orig_backend = flatgrad  # by this Dynamo tells its cached code from that of other functions
        self._convert = convert_frame.catch_errors_wrapper(convert_frame.convert_frame(flatgrad, Hooks()), Hooks())

    @contextmanager
    def _set_up(self, retraces: int) -> Iterator[ExitStack]:
        with convert_frame.compile_lock, collector_paused(), ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(SETTINGS))
            stack.enter_context(patch.object(pgo, "_CODE_STATE", self._dynamic))  # which sizes and numbers have changed
            for install in self._patches:
                install(stack)
            self._capture.install(stack, retraces)
            yield stack

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> ConvertFrameReturn:
        code, session, started = frame.f_code, self._session, perf_counter()
        if torch.compiler.is_exporting() or is_fx_symbolic_tracing():  # another tracer wants the plain code
            return ConvertFrameReturn(_PLAIN, apply_to_code=False)
        name = code.co_filename, code.co_firstlineno, code.co_name
        if self._traces[name] >= min(_FREE_TRACES + session.calls // _CALLS_PER_TRACE, _MOST_TRACES):
            if (
                any(isinstance(x, torch.Tensor | torch.nn.Module) for x in frame.f_locals.values())
                or code is self._entry
            ):
                where = place() if is_internal(code.co_filename) else f"{code.co_filename}, line {code.co_firstlineno}"
                advice = (
                    "Dynamo traces it again for each new Python value that it needs. TORCH_LOGS=recompiles names them."
                )
                session.fall_back(refusal("a function that keeps needing new programs", advice, where))
            return ConvertFrameReturn(_PLAIN, apply_to_code=False)
        with self._set_up(self._traces[name]) as stack:
            self._opening.are_sizes_guessed = not self._traces[name] and self._open_sequences(stack, frame.f_locals)
            self._opening.is_pure = False
            try:
                result = self._convert(frame, cache_entry, frame_state)
            except Exception as error:  # also the user's own, which the plain code will now raise as it does
                self._traces[name] += 1
                if self._capture.has_met_lazy_module:  # its first call makes its parameters, and is no fallback
                    return ConvertFrameReturn(_PLAIN, apply_to_code=False)
                self._capture.note_break(error)
                result = ConvertFrameReturn(apply_to_code=False)
        session.is_pure &= code is not self._entry or (self._opening.is_pure and result.guarded_code is not None)
        self._traces[name] += result.guarded_code is not None
        session.dynamo_seconds += perf_counter() - started
        self._on_trace()
        return result

"""Dynamo draws Python's random numbers before their graph. A call that restarts must draw the same ones again."""

import random
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch._dynamo import output_graph
from torch._dynamo.symbolic_convert import InstructionTranslator

from flatgrad.torch.runner import RestartError

_make_drawer = output_graph._get_gen_rand_values_fn


class PythonDraws(threading.local):
    """The states of the generators before this thread's last draws."""

    states: Sequence[tuple[random.Random, tuple[Any, ...]]] = ()

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(patch.object(output_graph, "_get_gen_rand_values_fn", self._drawer))

    def _drawer(self, calls: list[Any]) -> Callable[..., list[Any]]:
        draw = _make_drawer(calls)
        known = {function.__self__ for function, *_ in calls if hasattr(function, "__self__")}

        def remembering(*given: random.Random) -> list[Any]:
            self.states = [(generator, generator.getstate()) for generator in {*known, *given}]
            return draw(*given)

        return remembering

    def undone_at_restart(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """`run` is for the graph that is being traced."""

        def undoing(*args: Any) -> Any:
            try:
                return run(*args)
            except RestartError:
                for generator, state in self.states:
                    generator.setstate(state)
                raise

        return undoing if InstructionTranslator.current_tx().output.random_calls else run

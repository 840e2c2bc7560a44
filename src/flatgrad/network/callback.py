"""How `fit` reports to, and is steered by, code outside it."""

from typing import Any

from flatgrad.network.bookmark import CallbackState
from flatgrad.network.history import History


class Callback:
    """Override the events you need. The `Network` is consistent in each, and may be read, saved or changed."""

    step_interval: int = 1
    """`on_step` is called when the iteration count is a multiple of this. Steps between calls run without Python."""

    def on_fit_begin(self, net: Any, history: History) -> None:
        """Before the first update."""

    def on_resume(self, net: Any, history: History, state: CallbackState) -> None:
        """After `on_fit_begin`, if this `fit` goes on with a saved run: `state` is what `on_save` gave."""

    def on_step(self, net: Any, history: History) -> None:
        """After an update."""

    def on_progress(self, net: Any, history: History) -> None:
        """After some updates, about ten times a second or more often. This does not slow training down."""

    def on_epoch_end(self, net: Any, history: History) -> None:
        """After a whole pass over the data has been counted and validated."""

    def on_best(self, net: Any, history: History) -> None:
        """After a callback has called `history.mark_best`: the network has the best weights so far."""

    def on_save(self, net: Any, history: History) -> CallbackState | None:
        """When the network is saved or copied during `fit`. What this returns, JSON values and arrays, goes with it."""

    def on_stop(self, net: Any, history: History) -> None:
        """After the last update, also after an error or Ctrl-C, and before any `on_fit_end` can change the network."""

    def on_fit_end(self, net: Any, history: History) -> None:
        """At the end, also after an error or Ctrl-C."""

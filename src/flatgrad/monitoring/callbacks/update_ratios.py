"""Recording the curves that the report draws."""

import numpy as np

from flatgrad.monitoring.curves import Curves, add_point
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network

_LEAST_GAP = 4
_SAMPLES_PER_SPAN = 100


class UpdateRatios(Callback):
    """Records mean |update| / mean |parameter| for every trained weight, and the scores, for `write_report`.

    A ratio near 1e-3 is a rule of thumb for a good learning rate. Single updates are sampled, ever more rarely as
    training goes on. The curves go into `net.metadata`, so they are saved with the model; a later `fit` extends them.

    Attributes:
        curves: Has `ratios` by parameter key, `score` and `validation`, each a list of (iteration, value).
    """

    def __init__(self) -> None:
        self.curves = Curves()
        self._before: np.ndarray | None = None

    def on_fit_begin(self, net: Network, history: History) -> None:
        self.curves = Curves.of(net)
        self.curves.attach(net)
        self._watched = [
            param
            for param in net.graph.params
            if not (param.spec.frozen or param.spec.self_updating or param.spec.role == "bias")
            and param.spec.key != "beta"
        ]
        self._first = int(self.curves.score[0][0]) if self.curves.score else net.iteration
        self._scored = 0
        self._remember(net)

    def on_step(self, net: Network, history: History) -> None:
        if net.iteration < self.step_interval:
            return
        if self._before is None:
            self._remember(net)
            return
        self._add_ratios(net, self._before)
        self._add_score(net, history)
        self._before = None
        self.step_interval = net.iteration + self._gap(net)

    def on_epoch_end(self, net: Network, history: History) -> None:
        if history.validation_scores:
            add_point(self.curves.validation, net.iteration, history.validation_scores[-1])

    def on_fit_end(self, net: Network, history: History) -> None:
        self._add_score(net, history)
        if len(history.validation_scores) > len(history.epoch_scores):
            add_point(self.curves.validation, net.iteration, history.validation_scores[-1])
        self._before = None

    def _gap(self, net: Network) -> int:
        return max(_LEAST_GAP, (net.iteration - self._first) // _SAMPLES_PER_SPAN)

    def _remember(self, net: Network) -> None:
        self._before = net.to_numpy(net.params).copy()
        self._remembered_at = net.iteration
        # The next multiple of a count that lies ahead is that count itself.
        self.step_interval = net.iteration + 1

    def _add_ratios(self, net: Network, before: np.ndarray) -> None:
        # A distributed trainer reports whole rounds of steps.
        change = np.abs(net.to_numpy(net.params) - before) / (net.iteration - self._remembered_at)
        for param in self._watched:
            run = slice(param.start, param.stop)
            if size := np.abs(before[run]).sum():
                add_point(self.curves.ratios.setdefault(param.key, []), net.iteration, change[run].sum() / size)

    def _add_score(self, net: Network, history: History) -> None:
        if len(history.scores) > self._scored:
            steps = max(len(history.scores) - self._scored, self._gap(net))  # or the last point would be noisier
            add_point(self.curves.score, net.iteration, history.scores[-steps:].mean() * history.step_scale)
            self._scored = len(history.scores)

"""Lowering the learning rate when the score no longer improves."""

import math
import warnings

from flatgrad.core.checks import check_count, check_number
from flatgrad.errors import ConfigurationError, FlatgradWarning, FormatError
from flatgrad.layers.base import Layer
from flatgrad.monitoring.callbacks.monitor import Figure, Mode, Monitor
from flatgrad.network.bookmark import CallbackState
from flatgrad.network.callback import Callback, History
from flatgrad.network.network import Network
from flatgrad.updaters.rules import Sgd, Updater
from flatgrad.updaters.schedules import FixedSchedule, Schedule


class ReduceOnPlateau(Callback):
    """Multiplies each layer's learning rate by `factor` after `patience` epochs without improvement.

    The network keeps the new rates. `history.metrics["learning_rate"]` has the highest rate of each epoch.

    Args:
        monitor, mode, min_delta: As for `EarlyStopping`.
        cooldown: After a reduction, so many epochs do not count towards the next one.
        min_rate: No rate is lowered beyond this.
    """

    def __init__(
        self,
        patience: int = 5,
        *,
        factor: float = 0.5,
        min_delta: float = 0.0,
        monitor: Figure = None,
        mode: Mode | None = None,
        cooldown: int = 0,
        min_rate: float = 0.0,
    ) -> None:
        self.patience, self.cooldown = check_count("patience", patience), check_count("cooldown", cooldown, 0)
        self.factor, self.min_rate = check_number("factor", factor), check_number("min_rate", min_rate, 0)
        if not 0 < self.factor < 1:
            raise ConfigurationError(f"factor must lie between 0 and 1, such as 0.5, but is {factor}.")
        self.min_delta, self.monitor = check_number("min_delta", min_delta, 0), monitor
        self._sign = Monitor.of(monitor, mode).sign

    def on_fit_begin(self, net: Network, history: History) -> None:
        Monitor.require_epochs(self, history)
        _rates(net)
        if any(group.settings.bias_updater for group in net.updater.layers):
            warnings.warn("ReduceOnPlateau leaves the rate of a bias_updater as it is.", FlatgradWarning, stacklevel=2)
        self._monitor = Monitor(self.monitor, self._sign)
        self._monitor.begin(net)
        self._to_beat, self._waited = math.inf, 0

    def on_epoch_end(self, net: Network, history: History) -> None:
        cost, rates = self._sign * self._monitor.read(net, history), _rates(net)
        history.metrics.setdefault("learning_rate", []).append(max(rates.values()))
        if cost < self._to_beat - self.min_delta:
            self._to_beat, self._waited = cost, min(self._waited + 1, 0)
        else:
            self._waited += 1
        if self._waited >= self.patience:
            self._waited = -self.cooldown
            lowered = {name: max(rate * self.factor, min(rate, self.min_rate)) for name, rate in rates.items()}
            if len(set(rates.values())) == 1 and rates.keys() == _rules(net, frozen=True).keys():
                net.set_learning_rate(max(lowered.values()))
            else:
                for name, rate in lowered.items():
                    net.set_learning_rate(rate, name)

    def on_save(self, net: Network, history: History) -> CallbackState:
        return {"monitor": self._monitor.key, "figures": [self._to_beat, self._waited, self._monitor.penalty]}

    def on_resume(self, net: Network, history: History, state: CallbackState) -> None:
        if state.get("monitor") == self._monitor.key:
            try:
                self._to_beat, self._waited, self._monitor.penalty = map(float, state["figures"])  # type: ignore[assignment]
            except (KeyError, TypeError, ValueError) as error:
                raise FormatError(f"The model's record of ReduceOnPlateau is damaged: {error!r}.") from None


def _rules(net: Network, *, frozen: bool = False) -> dict[str, Updater]:
    """Those that have a rate, by layer."""
    rules = {
        name: node.vertex.core.updater or Sgd()
        for name, node in net.graph.nodes.items()
        if isinstance(node.vertex, Layer) and any(frozen or not param.spec.frozen for param in node.params)
    }
    return {name: rule for name, rule in rules.items() if rule.has_learning_rate}


def _rates(net: Network) -> dict[str, float]:
    if not (rules := _rules(net)):
        raise ConfigurationError("ReduceOnPlateau needs a learning rate, but no layer trains under a rule with one.")
    for name, rule in rules.items():
        if isinstance(rate := getattr(rule, "learning_rate", None), Schedule) and not isinstance(rate, FixedSchedule):
            raise ConfigurationError(
                f"ReduceOnPlateau sets the learning rate, but that of layer {name!r} follows a {type(rate).__name__}. "
                "Give it a number with net.set_learning_rate, or leave the callback out."
            )
    return {name: float(rule.rate_at(0)) for name, rule in rules.items()}

"""The figure that a callback watches, and which way is better."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from flatgrad.errors import ConfigurationError, look_up
from flatgrad.network.history import History
from flatgrad.network.network import Network

Figure = str | Callable[[Network], float] | None
Mode = Literal["min", "max"]

_LOWER_IS_BETTER = ("loss", "score", "log_loss", "rmse", "mae", "mse")
_HIGHER_IS_BETTER = ("accuracy", "label_accuracy", "precision", "recall", "f1", "roc_auc", "r2")
_MODES = dict.fromkeys(_LOWER_IS_BETTER, "min") | dict.fromkeys(_HIGHER_IS_BETTER, "max")


@dataclass
class Monitor:
    """Reads one figure after each epoch. `EarlyStopping` documents the choices.

    Attributes:
        sign: Times the figure, this gives a cost: lower is better.
        penalty: The regularization terms at the last reading, from which the next epoch's loss is told from its score.
    """

    figure: Figure
    sign: int
    penalty: float = 0.0

    @classmethod
    def of(cls, figure: Figure, mode: Mode | None) -> "Monitor":
        if not (figure is None or isinstance(figure, str) or callable(figure)):
            raise ConfigurationError(f"monitor must be a name or a function of the network, but is {figure!r:.60}.")
        known = None if callable(figure) else _MODES.get((figure or "loss").removeprefix("validation_"))
        if not (chosen := known if mode is None else mode):
            shown = "a function" if callable(figure) else repr(figure)
            raise ConfigurationError(
                f'The monitor is {shown}, of which it is unknown whether less or more is better. Give mode="min" or '
                f'mode="max". Known names are {", ".join(_MODES)}, also after "validation_".'
            )
        return cls(figure, look_up("mode", chosen, {"min": 1, "max": -1}))

    @property
    def key(self) -> str:
        """Equal for monitors whose readings can be compared."""
        name = getattr(self.figure, "__name__", "function") if callable(self.figure) else self.figure
        return f"{self.sign} {name or 'validation_loss'}"

    def begin(self, net: Network) -> None:
        self.penalty = net.engine.penalty()

    def reads_within_epoch(self, history: History) -> bool:
        """Whether `fit` has stopped within an epoch, and the figure is known for that moment too."""
        is_validated = len(history.validation_scores) > len(history.epoch_scores)
        return is_validated and (callable(self.figure) or self.figure in (None, "validation_loss", "validation_score"))

    def read(self, net: Network, history: History) -> float:
        if callable(self.figure):
            return _number(self.figure(net))
        before, self.penalty = self.penalty, net.engine.penalty()
        series = {
            "validation_loss": [score - self.penalty for score in history.validation_scores[-1:]],
            "loss": [score - (before + self.penalty) / 2 for score in history.epoch_scores[-1:]],
            "validation_score": history.validation_scores,
            "score": history.epoch_scores,
            **history.metrics,
        }
        available = [name for name, values in series.items() if values]
        name = self.figure or available[0]
        if name not in available:
            raise ConfigurationError(
                f"The monitor is {name!r}, but the history has only {available}. "
                "Give fit validation_data, or list the callback that adds the metric first."
            )
        return _number(series[name][-1])


def _number(value: float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ConfigurationError(
            f"The monitor must give a number, but gave {value!r:.60}. A metric is None where the "
            "data leaves it undefined, as roc_auc is for one class; a function needs a return statement."
        ) from None

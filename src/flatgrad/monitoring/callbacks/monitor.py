"""The figure that a callback watches, and which way is better."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from flatgrad.errors import ConfigurationError, DataError, look_up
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
        known = None if callable(figure) else _mode_of(figure or "loss")
        if not (chosen := known if mode is None else mode):
            shown = "a function" if callable(figure) else repr(figure)
            raise ConfigurationError(
                f'The monitor is {shown}, of which it is unknown whether less or more is better. Give mode="min" or '
                f'mode="max". Known names are {", ".join(_MODES)}, also after "validation_" or an output\'s name.'
            )
        return cls(figure, look_up("mode", chosen, {"min": 1, "max": -1}))

    @staticmethod
    def require_epochs(callback: object, history: History) -> None:
        if history.is_single_pass and history.expected_steps is not None:
            raise ConfigurationError(
                f"{type(callback).__name__} compares epochs, but a generator makes only one, so it would never act. "
                "Cut the stream into epochs: give fit steps_per_epoch."
            )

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
        if callable(self.figure) or self.figure in (None, "validation_loss", "validation_score"):
            return is_validated
        is_read = len(history.metrics.get(name := str(self.figure), ())) == len(history.validation_scores)
        return is_validated and is_read and name.startswith("validation_")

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
                "Give fit validation_data or metrics, or list the callback that adds the metric first."
            )
        if name.endswith("roc_auc") and math.isnan(_number(series[name][-1])):
            raise DataError(f"The monitor is {name!r}, which is undefined, as the data has only one class.")
        return _number(series[name][-1])


def _mode_of(name: str) -> str | None:
    """A function's name that ends in "score" may mean either."""
    name = name.removeprefix("validation_")
    endings = (mode for known, mode in _MODES.items() if known != "score" and name.endswith("_" + known))
    return _MODES.get(name) or next(endings, None)


def _number(value: float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ConfigurationError(
            f"The monitor must give a number, but gave {value!r:.60}. A metric is None where the "
            "data leaves it undefined, as roc_auc is for one class; a function needs a return statement."
        ) from None

"""The probability from which a model of two classes chooses one of them, set for a metric on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from flatgrad.data.notices import notify, option
from flatgrad.data.predictions import ClassScores
from flatgrad.errors import ConfigurationError
from flatgrad.network.network import Network
from flatgrad.network.records import Record

_YES = ("1", "1.0", "true", "yes", "y")

_METRICS: dict[str, Callable[..., np.ndarray]] = {
    "f1": lambda tp, fp, fn, tn: 2 * tp / (2 * tp + fp + fn),
    "accuracy": lambda tp, fp, fn, tn: (tp + tn) / (tp + fp + fn + tn),
    "balanced_accuracy": lambda tp, fp, fn, tn: (tp / (tp + fn) + tn / (tn + fp)) / 2,
    "mcc": lambda tp, fp, fn, tn: (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)),
    "precision": lambda tp, fp, fn, tn: tp / (tp + fp),
    "recall": lambda tp, fp, fn, tn: tp / (tp + fn),
}
_TRADED_FOR = {"precision": "recall", "recall": "precision"}


class Threshold(msgspec.Struct, frozen=True):
    """The class `positive` is chosen from this `probability` on. Held-out rows then had `value` of `metric`."""

    metric: str
    positive: int
    probability: float
    value: float


THRESHOLD = Record("threshold", Threshold)


def class_scores(net: Network, output: str) -> ClassScores:
    """How to read an output, with the model's threshold if it has one."""
    reading, threshold = ClassScores.of(net.graph.wiring, output), THRESHOLD.of(net)
    return replace(reading, decision=(threshold.positive, threshold.probability)) if threshold else reading


def parse_metric(text: str, classes: int) -> tuple[str, float | None]:
    """A metric's name and, for precision and recall, the least value that will do."""
    given = option("threshold_for", text)
    if classes != 2:
        task = f"has {classes} classes" if classes else "is a quantity"
        raise ConfigurationError(f"{given} needs a target of two classes, but this one {task}. Leave it out.")
    name, _, number = str(text).lower().partition(":")
    if name in _TRADED_FOR and number.replace(".", "", 1).isdecimal() and 0 < float(number) <= 1:
        return name, float(number)
    if name in _METRICS and name not in _TRADED_FOR and not number:
        return name, None
    raise ConfigurationError(
        f'{given} names no metric. Give "f1", "accuracy", "balanced_accuracy", "mcc", or a level to reach, as in '
        '"precision:0.9" or "recall:0.9".'
    )


def choose_threshold(
    metric: str, y: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None, class_names: Sequence[str]
) -> Threshold | None:
    """None if the rows lack a class. The positive one is called 1, true or yes, or else is the rarer."""
    from sklearn.metrics import roc_curve

    (name, level), totals = parse_metric(metric, len(class_names)), np.bincount(y, weights, 2)
    if not totals.all():
        return None
    positive = 1 if class_names[1].lower() in _YES else int(np.bincount(y).argmin())
    scores = probabilities[:, positive].astype(np.float64)
    rates = roc_curve(y == positive, scores, sample_weight=weights, drop_intermediate=False)
    fp, tp, cuts = rates[0][1:] * totals[1 - positive], rates[1][1:] * totals[positive], rates[2][1:]
    counts = tp, fp, totals[positive] - tp, totals[1 - positive] - fp
    with np.errstate(all="ignore"):
        merits = values = np.nan_to_num(_METRICS[name](*counts))
        if level is not None and values.max() >= level:
            merits = np.where(values >= level, np.nan_to_num(_METRICS[_TRADED_FOR[name]](*counts)), -1)
        elif level is not None:
            notify(
                f"No threshold gives a {name} of {level:g} on held-out rows, so the best is taken: {values.max():.3g}."
            )
    best = int(merits.argmax())
    return Threshold(metric, positive, float(cuts[best] + np.append(cuts, 0)[best + 1]) / 2, float(values[best]))

"""What a training tells at its end, whichever trainer it took."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

import flatgrad as fg
from flatgrad.data.notices import counted, shorten
from flatgrad.network.records import Record
from flatgrad.tables.answers.findings import FINDINGS, Figures
from flatgrad.tables.answers.thresholds import THRESHOLD

REFIT = Record("refit", bool)
"""Says that a model was trained once more, on its held-out examples too."""

_BY_PROBABILITY = ("log_loss", "roc_auc")


@dataclass(frozen=True)
class Summary:
    """The course of a training. What held-out rows said about a table model is in the model itself.

    Attributes:
        figures: On the held-out examples.
        members: Of an ensemble.
    """

    task: str
    training_rows: int
    validation_rows: int
    epochs: int
    best_epoch: int
    figures: Figures | None
    refit: bool = False
    members: int | None = None

    def to_dict(self, net: fg.Network) -> dict[str, Any]:
        own, found = vars(self) | {"class_names": net.metadata.get("class_names")}, FINDINGS.of(net)
        own["validation"] = own.pop("figures")
        own |= {
            key: getattr(found, key, None) or None for key in ("constant", "recall", "importance", "later_by", "within")
        }
        return own | {"threshold": msgspec.to_builtins(THRESHOLD.of(net))}

    def lines(self, net: fg.Network) -> Iterator[str]:
        found, figures = FINDINGS.of(net), self.figures or {}
        if figures:
            rows = counted(self.validation_rows, "example")
            rows = f"the latest {rows} by {shorten(found.later_by)}" if found and found.later_by else rows
            yield f"Held-out {in_words(_plain(figures))} on {rows}"
        if not found:
            return
        if further := in_words({key: figures.get(key) for key in _BY_PROBABILITY}):
            yield f"Its probabilities have {further}"
        yield f"A constant guess has {in_words(found.constant)}"
        if found.within:
            yield f"Rows from within the training period get {in_words(_plain(found.within))}"
        if threshold := THRESHOLD.of(net):
            name, metric = shorten(net.metadata["class_names"][threshold.positive]), threshold.metric.partition(":")[0]
            figure = f"{metric} {threshold.value:.4g}"
            yield f"It predicts {name} from a probability of {threshold.probability:.3g}, for {figure}"
        if recall := [(name, value) for name, value in found.recall.items() if value is not None]:
            lowest = sorted(recall, key=lambda entry: entry[1])[:10]
            yield "Recall: " + ", ".join(f"{shorten(name)} {value:.1%}" for name, value in lowest)
        if columns := [shorten(name) for name, growth in found.importance.items() if growth > 0][:5]:
            yield f"Columns that matter most: {', '.join(columns)}"


def _plain(figures: Figures) -> Figures:
    return {key: value for key, value in figures.items() if key not in _BY_PROBABILITY}


def held_out_figures(net: fg.Network, held_out: fg.Batch) -> Figures:
    """Accuracy, or errors. The common case does without scikit-learn, which takes longer to import than to train."""
    y, names = held_out.y, net.metadata.get("class_names", ())
    if isinstance(y, np.ndarray) and y.ndim == 1 and net.shape_of(net.graph.outputs[0]) == (len(names),):
        outputs = net.predict(held_out.x, mask=held_out.mask, normalize=net.normalizer is not None)
        return {"accuracy": float((outputs.argmax(axis=1) == y).mean())}
    return headline_figures(fg.evaluate(net, held_out, normalize=net.normalizer is not None))


def headline_figures(result: Any) -> Figures:
    named = {f"{name} ": one for name, one in result.items()} if isinstance(result, dict) else {"": result}
    keys = ("accuracy", "rmse", "mae", "r2")
    return {prefix + key: one.metrics[key] for prefix, one in named.items() for key in keys if key in one.metrics}


def in_words(figures: Mapping[str, float | None]) -> str:
    known = {name: value for name, value in figures.items() if value is not None}
    return ", ".join(f"{name}: {value:{'.2%' if 'accuracy' in name else '.4g'}}" for name, value in known.items())
